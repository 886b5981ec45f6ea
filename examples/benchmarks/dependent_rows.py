"""Compare the network with exact posteriors, and with the peers, on rows that depend on each other.

All methods train on the same stored sets. sbi_cfmtr receives them as they are. The peers receive
help that a careful user would give: the rows in the order of a nearest-neighbor path, which for
times is the sorted order; the logarithm of the distance to the previous row; and log y for
geometric Brownian motion.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    EVALUATION_SEED,
    OUTPUT_DIRECTORY,
    load_or_compute,
    load_or_train_model,
    start_benchmark,
    time_call,
)
from dependent_processes import PROCESSES, Process
from methods import PluginModel
from peers import BayesFlowSeriesModel, SbiSeriesModel
from result_tables import format_estimate, format_number, save_table
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.distributions import Uniform

from sbi_cfmtr import FMPE_Transformer, Task, get_task
from sbi_cfmtr.data.sets import Sets
from sbi_cfmtr.training.row_dependence import detect_row_dependence
from sbi_cfmtr.training.set_source import SetSource

ROW_COUNTS = (5, 10, 20, 50, 100)
SETS_PER_ROW_COUNT = 200
SIMULATION_COUNT = 10_000
DRAW_COUNT = 500
PEERS = {"npe": SbiSeriesModel, "bayesflow": BayesFlowSeriesModel}
METHODS = {"ours": "`sbi_cfmtr`", "npe": "sbi's NPE", "bayesflow": "BayesFlow"}
INDEPENDENT_TASKS = ("toy", "seir", "darcy")


def create_task(process: Process) -> Task:
    """Return a task that holds only the prior, since all methods train on stored sets."""
    prior = [Uniform(float(low), float(high)) for low, high in process.bounds.values()]
    return Task(prior, simulator=lambda theta, design: theta[:, None, 0], design=None)


def simulate_training_sets(process: Process) -> tuple[np.ndarray, np.ndarray]:
    row_counts = np.random.default_rng(0).integers(
        min(ROW_COUNTS), max(ROW_COUNTS) + 1, SIMULATION_COUNT
    )
    return process.simulate_sets(row_counts, seed=1)


def convert_to_series(name: str, x: np.ndarray) -> Tensor:
    """Convert sorted sets to the input of the peers, with the padding before the rows."""
    series = np.full((*x.shape[:2], x.shape[2] + 1), np.nan)
    for padded_rows, output in zip(x, series, strict=True):
        rows = remove_padding(padded_rows)
        distances = cdist(rows[:, :-1], rows[:, :-1])
        path = [0]
        gaps = [np.linalg.norm(rows[0, :-1])]
        for _ in range(len(rows) - 1):
            distances[:, path[-1]] = np.inf
            gaps.append(distances[path[-1]].min())
            path.append(distances[path[-1]].argmin())
        values = np.log(rows[path, -1]) if name == "gbm" else rows[path, -1]
        output[-len(rows) :] = np.column_stack([rows[path, :-1], np.log(gaps), values])
    return torch.from_numpy(series).float()


def remove_padding(rows: np.ndarray) -> np.ndarray:
    return rows[~np.isnan(rows[:, 0])]


def compute_references(process: Process, theta: np.ndarray, x: np.ndarray) -> dict[str, list]:
    posteriors = list(map(process.compute_posterior, theta, map(remove_padding, x)))
    return {
        "log_prob": [posterior.log_prob for posterior in posteriors],
        "sd": [posterior.sd.tolist() for posterior in posteriors],
    }


def train_plugin(name: str, steps: int | None) -> PluginModel:
    def create_trainer() -> FMPE_Transformer:
        trainer = FMPE_Transformer(
            create_task(process).get_prior(),
            design_columns=len(process.design_extent),
            show_progress_bars=False,
        )
        return trainer.append_simulations(*map(torch.from_numpy, (theta, x.astype(np.float32))))

    process = PROCESSES[name]
    theta, x = simulate_training_sets(process)
    cache_key = f"{name}-ours-{steps or 'default'}"
    return PluginModel(*load_or_train_model(cache_key, create_trainer, steps))


def evaluate_method(name: str, method: str, steps: int | None) -> dict:
    """Return the CPU seconds of training, the KL and, for sbi_cfmtr, the median width ratios."""
    process = PROCESSES[name]
    theta, x = process.simulate_sets(np.repeat(ROW_COUNTS, SETS_PER_ROW_COUNT), EVALUATION_SEED)
    exact = load_or_compute(f"{name}-exact", partial(compute_references, process, theta, x))
    result = {}
    if method in PEERS:
        training_theta, training_x = simulate_training_sets(process)
        model = PEERS[method](
            f"{name}-{method}",
            create_task(process),
            torch.from_numpy(training_theta).float(),
            convert_to_series(name, training_x),
        )
        inputs = convert_to_series(name, x)
    else:
        model = train_plugin(name, steps)
        inputs = torch.from_numpy(x).float()
        draws = model.posterior.sample_batched(
            (DRAW_COUNT,), inputs, show_progress_bars=False, seed=0
        )
        ratios = (draws.std(0).numpy() / exact["sd"]).reshape(len(ROW_COUNTS), -1, theta.shape[1])
        medians = np.median(ratios, axis=1).T.round(3).tolist()
        result["width_ratios"] = dict(zip(process.bounds, medians, strict=True))
    log_q = model.score_pairs(torch.from_numpy(theta).float(), inputs).double().numpy()
    log_ratios = exact["log_prob"] - log_q
    return result | {
        "row_counts": ROW_COUNTS,
        "kl_by_row_count": log_ratios.reshape(len(ROW_COUNTS), -1).mean(1).round(3).tolist(),
        "kl": round(log_ratios.mean(), 4),
        "kl_standard_error": round(log_ratios.std() / len(log_ratios) ** 0.5, 4),
        "training_seconds": round(model.training_seconds),
    }


def measure_detection(name: str) -> dict:
    """Test stored sets of independent rows. Without a detection, the network is unchanged."""
    task = get_task(name, num_rows=(min(ROW_COUNTS), max(ROW_COUNTS)))
    theta, x = task.get_data(2000, seed=0)
    source = SetSource(task.normalizer.to_normal(theta).float(), Sets.from_padded(x))
    axis_weights, seconds = time_call(lambda: detect_row_dependence(task.schema, [source]))
    return {"is_detected": axis_weights is not None, "seconds": round(seconds, 2)}


def format_result(result: dict) -> dict[str, str]:
    """Return the table's entries for a result of `evaluate_method`."""
    entries = {
        "KL": format_estimate(result["kl"], result["kl_standard_error"]),
        f"KL at {ROW_COUNTS[-1]} rows": f"{result['kl_by_row_count'][-1]:.2f}",
        "CPU seconds": format_number(result["training_seconds"]),
    }
    if "width_ratios" in result:
        ratios = np.array(list(result["width_ratios"].values()))
        entries["Widths"] = f"{ratios.min():.2f} to {ratios.max():.2f}"
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", choices=PROCESSES, nargs="*", default=list(PROCESSES))
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS))
    parser.add_argument("--steps", type=int, help="training steps of sbi_cfmtr")
    parser.add_argument(
        "--results",
        type=Path,
        default=OUTPUT_DIRECTORY / "results",
        help="the directory for JSON files",
    )
    options = parser.parse_args()
    start_benchmark()
    directory = options.results / "dependent_rows"
    for name in INDEPENDENT_TASKS:
        detection = load_or_compute(
            f"{name}-detection", partial(measure_detection, name), directory
        )
        print(name, detection, flush=True)
    rows = []
    for name in options.processes:
        for method in options.methods:
            suffix = f"-{options.steps}" if options.steps and method not in PEERS else ""
            result = load_or_compute(
                f"{name}-{method}{suffix}",
                partial(evaluate_method, name, method, options.steps),
                directory,
            )
            rows.append({"Process": f"`{name}`", "Method": METHODS[method]} | format_result(result))
    save_table("dependent-rows", rows)


if __name__ == "__main__":
    main()
