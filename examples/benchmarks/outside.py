"""The sbibm benchmark: C2ST against its reference draws, over its ten observations."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import product

import torch
from common import load_or_compute, load_or_train_model, start_benchmark, time_call
from result_tables import format_number, save_table
from sbi.inference import FlowMatchingSimformer
from sbi.utils.metrics import c2st
from sbibm_tasks import PROBLEMS, load_reference
from torch import Tensor

from sbi_cfmtr import FMPE_Transformer
from sbi_cfmtr.training.progress import NullTracker

MAX_TRAINING_SECONDS = 1800
MAX_EPOCH_COUNT = 10_000
BUDGETS = (1000, 10_000, 100_000)
#: The best published C2ST of an amortized method that we found, for each of `BUDGETS`.
PUBLISHED_SCORES = {
    "two_moons": (0.570, 0.513, 0.502),
    "gaussian_linear": (0.538, 0.505, 0.500),
    "gaussian_mixture": (0.547, 0.511, 0.501),
    "slcp": (0.831, 0.620, 0.535),
    "lotka_volterra": (0.994, 0.956, 0.952),
}
#: The tasks whose published scores are those of sbibm's MLP, and not of a random forest.
MLP_TASKS = ("lotka_volterra",)
#: Maps a number of draws and a flattened observation to posterior draws.
type Sampler = Callable[[int, Tensor], Tensor]


def compute_sbibm_c2st(reference: Tensor, draws: Tensor) -> float:
    """Return the C2ST of sbibm's MLP which, unlike sbi's, trains without early stopping."""
    layer_sizes = (10 * reference.shape[1],) * 2
    settings = {"hidden_layer_sizes": layer_sizes, "max_iter": 10_000}
    return float(c2st(reference, draws, classifier="mlp", classifier_kwargs=settings))


def train_plugin(task_name: str, theta: Tensor, x: Tensor) -> tuple[Sampler, float]:
    """Load or train a model with default settings, and return its sampler and CPU seconds."""
    prior, _, design = PROBLEMS[task_name]
    design = torch.empty(x.shape[1], 0) if design is None else design
    sets = torch.cat([design.expand(len(x), -1, -1), x], -1)
    inference = FMPE_Transformer(prior, design_columns=design.shape[1], show_progress_bars=False)
    posterior, seconds = load_or_train_model(
        f"{task_name}-default-{len(x)}", lambda: inference.append_simulations(theta, sets), None
    )

    def sample_posterior(draw_count: int, x_o: Tensor) -> Tensor:
        rows = torch.cat([design, x_o.view(x.shape[1:])], -1)
        return posterior.sample((draw_count,), rows, show_progress_bars=False)

    return sample_posterior, seconds


def train_simformer(task_name: str, theta: Tensor, x: Tensor) -> tuple[Sampler, float]:
    """Train with default settings, one epoch at a time, until early stopping or the time limit."""
    joint = torch.cat([theta, x.flatten(1)], 1)
    parameter_count = theta.shape[1]
    inference = FlowMatchingSimformer(
        list(range(parameter_count)),
        list(range(parameter_count, joint.shape[1])),
        PROBLEMS[task_name].prior,
        tracker=NullTracker(),
        show_progress_bars=False,
    )

    def train_model() -> None:
        inference.append_simulations(joint[..., None])
        deadline = time.process_time() + MAX_TRAINING_SECONDS
        for epoch in range(1, MAX_EPOCH_COUNT):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Maximum number of epochs")
                inference.train(max_num_epochs=epoch, resume_training=epoch > 1)
            if inference.epoch < epoch or time.process_time() > deadline:
                return

    _, seconds = time_call(train_model)
    posterior = inference.build_posterior()

    def sample_posterior(draw_count: int, x_o: Tensor) -> Tensor:
        return posterior.sample((draw_count,), x_o[None], show_progress_bars=False)

    return sample_posterior, seconds


METHODS = {"default": train_plugin, "simformer": train_simformer}


def measure_run(task_name: str, method: str, budget: int, observation_count: int) -> dict:
    """Return a row of the table. Each score may take minutes, so each is cached."""

    @cache
    def train_model() -> tuple[Sampler, float]:
        torch.manual_seed(0)
        theta = PROBLEMS[task_name].prior.sample((budget,))
        return METHODS[method](task_name, theta, PROBLEMS[task_name].simulate(theta))

    def score_observation(index: int) -> float:
        sample_posterior, _ = train_model()
        x_o, reference = load_reference(task_name, index)
        torch.manual_seed(index)
        draws = sample_posterior(len(reference), x_o)
        if task_name in MLP_TASKS:
            return compute_sbibm_c2st(reference, draws)
        return float(c2st(reference, draws, classifier="rf"))

    name = f"sbibm/{task_name}-{method}-{budget}"
    seconds = load_or_compute(f"{name}-seconds", lambda: train_model()[1])
    scores = [
        load_or_compute(f"{name}-{index}", partial(score_observation, index))
        for index in range(1, observation_count + 1)
    ]
    return {
        "Task": task_name,
        "Simulations": f"{budget:,}",
        "Observations": len(scores),
        "C2ST": f"{statistics.fmean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})",
        "Best published": f"{PUBLISHED_SCORES[task_name][BUDGETS.index(budget)]:.3f}",
        "CPU minutes": format_number(seconds / 60),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", choices=PROBLEMS, nargs="+", default=list(PROBLEMS))
    parser.add_argument("--budgets", type=int, choices=BUDGETS, nargs="+", default=BUDGETS[:2])
    parser.add_argument("--method", choices=METHODS, default="default")
    parser.add_argument(
        "--observations",
        type=int,
        choices=range(1, 11),
        default=10,
        help="the number of observations to score",
    )
    options = parser.parse_args()
    start_benchmark()
    rows = [
        measure_run(task_name, options.method, budget, options.observations)
        for task_name, budget in product(options.tasks, options.budgets)
    ]
    save_table("sbibm" if options.method == "default" else f"sbibm-{options.method}", rows)


if __name__ == "__main__":
    main()
