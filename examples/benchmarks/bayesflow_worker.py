"""BayesFlow with its set transformer or its time-series network. It runs in a separate environment.

Usage: bayesflow_worker.py train|train-series|score|sample MODEL REQUEST.npz RESPONSE.npz
"""

import os
import sys
import time

os.environ["KERAS_BACKEND"] = "jax"
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # XLA starts one thread per core.

import bayesflow as bf  # noqa: E402
import keras  # noqa: E402
import numpy as np  # noqa: E402

MAX_EPOCH_COUNT = 100
BATCH_SIZE = 128
#: The limit on the number of epochs times the number of sets.
MAX_PROCESSED_SET_COUNT = 3_000_000
SERIES_EPOCH_COUNT = 25
VALIDATION_COUNT = 512


def train_model(model_path: str, data: dict[str, np.ndarray]) -> dict:
    """Train on `data`, and save the model."""
    set_count, parameter_count = data["inference_variables"].shape
    workflow = bf.BasicWorkflow(
        adapter=bf.Adapter().convert_dtype("float64", "float32"),
        inference_network=bf.networks.FlowMatching(),
        summary_network=bf.networks.SetTransformer(summary_dim=max(16, 2 * parameter_count)),
    )
    epoch_count = min(MAX_EPOCH_COUNT, MAX_PROCESSED_SET_COUNT // set_count)
    workflow.fit_offline(data, epoch_count, BATCH_SIZE, verbose=0)
    workflow.estimator.save(model_path)
    return {}


def train_series_model(model_path: str, data: dict[str, np.ndarray]) -> dict:
    """Train on ordered rows, and save the validated weights. A coupling flow converges quickly."""
    workflow = bf.BasicWorkflow(
        adapter=bf.Adapter().convert_dtype("float64", "float32"),
        inference_network=bf.networks.CouplingFlow(depth=4, subnet_kwargs={"widths": (64, 64)}),
        summary_network=bf.networks.TimeSeriesNetwork(
            filters=(32, 32), kernel_sizes=(2, 4), strides=(1, 4), recurrent_dim=32
        ),
        initial_learning_rate=3e-3,
    )
    workflow.fit_offline(
        {key: array[VALIDATION_COUNT:] for key, array in data.items()},
        SERIES_EPOCH_COUNT,
        BATCH_SIZE // 2,
        validation_data={key: array[:VALIDATION_COUNT] for key, array in data.items()},
        callbacks=[keras.callbacks.EarlyStopping(patience=8, restore_best_weights=True)],
        verbose=2,
    )
    workflow.estimator.save(model_path)
    return {}


def score_pairs(model_path: str, data: dict[str, np.ndarray]) -> dict:
    """Return the log density of each pair in `data`."""
    return {"log_q": keras.saving.load_model(model_path).log_prob(data)}


def sample_posterior(model_path: str, data: dict[str, np.ndarray]) -> dict:
    """Return the draws and the CPU seconds of a second call, which excludes compilation."""
    estimator = keras.saving.load_model(model_path)
    draw_count = int(data.pop("count"))
    for _ in range(2):
        start_time = time.process_time()
        draws = estimator.sample(num_samples=draw_count, conditions=data)["inference_variables"]
    return {"draws": draws[0], "seconds": time.process_time() - start_time}


ACTIONS = {
    "train": train_model,
    "train-series": train_series_model,
    "score": score_pairs,
    "sample": sample_posterior,
}


def main() -> None:
    action, model_path, request_path, response_path = sys.argv[1:]
    keras.utils.set_random_seed(0)
    start_time = time.process_time()
    result = ACTIONS[action](model_path, dict(np.load(request_path)))
    np.savez(response_path, **{"seconds": time.process_time() - start_time, **result})


if __name__ == "__main__":
    main()
