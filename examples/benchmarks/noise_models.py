"""The accuracy of the default network and of `refine` for each kind of noise, against grids.

By default each kind gets its own task and training. With `--combined`, one task has a measured
column for each kind, and one training covers them all.
"""

import argparse
from collections.abc import Sequence

import numpy as np
import torch
from common import EVALUATION_SEED, load_or_train_from_task, start_benchmark
from noise_problems import PROBLEMS, create_task, integrate_posterior, measure_errors
from result_tables import save_table
from torch import Tensor

from sbi_cfmtr import SetPosterior, Task, refine

SAMPLE_COUNT = 4000
REFINED_SET_COUNT = 3


def measure_refinement(posterior: SetPosterior, task: Task, sets: Sequence[Tensor]) -> None:
    """Print the largest errors of `refine` over `sets` and over the kinds of noise in `task`."""
    errors = []
    for x_o in sets:
        result = refine(posterior, task, x_o, SAMPLE_COUNT, seed=0)
        names = task.schema.measured
        log_evidence = sum(integrate_posterior(task, x_o, name).log_evidence for name in names)
        error = max(measure_errors(task, x_o, name, result.samples).max() for name in names)
        errors.append([error, abs(result.log_evidence - log_evidence)])
    print("`refine` is within {:.3f} sd and {:.3f} nats.".format(*np.max(errors, 0)), flush=True)


def measure_network(names: Sequence[str], solve_count: int, set_count: int) -> None:
    """Print a row of errors for each of the problems `names`, which share one task."""
    task = create_task(names)
    label = "all" if names == list(PROBLEMS) else "-".join(names)
    posterior, seconds = load_or_train_from_task(f"noise-{label}", task, solve_count)
    print(f"Training on {label} took {seconds:.0f} s.")
    padded_sets = task.get_data(set_count, seed=EVALUATION_SEED)[1]
    sets = [rows[~rows[:, 0].isnan()] for rows in padded_sets]
    torch.manual_seed(EVALUATION_SEED)
    samples = [posterior.sample((SAMPLE_COUNT,), x_o, show_progress_bars=False) for x_o in sets]
    rows = []
    for name in names:
        pairs = zip(sets, samples, strict=True)
        errors = np.stack([measure_errors(task, x_o, name, draws) for x_o, draws in pairs])
        mean_errors, sd_errors = (
            f"{np.median(column):.2f}; {column.max():.2f}" for column in errors.T
        )
        rows.append(
            {
                "Noise": f"`{name}`",
                "Error of the mean": mean_errors,
                "Error of the sd": sd_errors,
                "Sets within 0.3 sd": f"{(errors.max(1) <= 0.3).sum()} of {set_count}",
            }
        )
    save_table(f"noise-{label}", rows)
    measure_refinement(posterior, task, sets[:REFINED_SET_COUNT])


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(PROBLEMS), help="by default all")
    parser.add_argument("--combined", action="store_true")
    parser.add_argument("--solves", type=int, default=1000)
    parser.add_argument("--sets", type=int, default=20)
    arguments = parser.parse_args()
    names = arguments.names or list(PROBLEMS)
    start_benchmark()
    for group in [names] if arguments.combined else [[name] for name in names]:
        measure_network(group, arguments.solves, arguments.sets)


if __name__ == "__main__":
    main()
