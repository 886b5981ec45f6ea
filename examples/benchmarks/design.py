"""Compare sequentially chosen measurements with random ones, starting from two random rows."""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import torch
from common import (
    EVALUATION_SEED,
    OUTPUT_DIRECTORY,
    load_or_compute,
    load_standard_model,
    measure_median_seconds,
    start_benchmark,
)
from result_tables import format_estimate, format_number, save_table
from torch import Tensor

from sbi_cfmtr import SetPosterior, Task, rank_designs, refine

INITIAL_ROW_COUNT = 2
CHOSEN_ROW_COUNT = 6


def compute_information(posterior: SetPosterior, task: Task, x: Tensor) -> float:
    """Compute the Kullback-Leibler divergence of the exact posterior of `x` from the prior."""
    exact = refine(posterior, task, x, num_samples=500)
    return float(task.log_likelihood(exact.samples, x).mean()) - exact.log_evidence


def run_trial(
    posterior: SetPosterior, task: Task, index: int, random_counts: list[int]
) -> dict[str, float]:
    """Return the information of the chosen rows and of each count of random rows, for one θ."""
    torch.manual_seed(EVALUATION_SEED + index)
    theta = task.get_prior().sample((1,))
    random_design = task.sample_design(1, INITIAL_ROW_COUNT + max(random_counts))
    random_rows = task.simulate(theta, random_design)[0]
    x = random_rows[:INITIAL_ROW_COUNT]
    for _ in range(CHOSEN_ROW_COUNT):
        best = rank_designs(posterior, task, x, num_samples=2048, exact=False).best
        x = torch.cat([x, task.simulate(theta, best[None])[0]])
    sets = {"chosen": x} | {
        str(count): random_rows[: INITIAL_ROW_COUNT + count] for count in random_counts
    }
    return {name: compute_information(posterior, task, rows) for name, rows in sets.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["seir", "darcy"])
    parser.add_argument("--random", type=int, nargs="+", default=[CHOSEN_ROW_COUNT, 10, 16])
    parser.add_argument("--trials", type=int, default=50, help="the number of true θ")
    options = parser.parse_args()
    start_benchmark()
    task, posterior, _ = load_standard_model(options.task)
    x_o = task.get_observation(3)
    seconds = measure_median_seconds(lambda: rank_designs(posterior, task, x_o, exact=False))
    figure = rank_designs(posterior, task, x_o, seed=0).plot()
    figure.savefig(OUTPUT_DIRECTORY / f"design-{options.task}.png", dpi=75)
    table = pd.DataFrame(
        load_or_compute(
            f"design/{options.task}-{index}-{options.random}",
            partial(run_trial, posterior, task, index, options.random),
        )
        for index in range(options.trials)
    )
    log_equivalent_count = np.interp(
        table["chosen"].mean(), table.mean()[1:], np.log(options.random), right=np.nan
    )
    advantages = table["chosen"] - table[str(options.random[0])]
    row = {
        "Task": options.task,
        "Trials": options.trials,
        f"{CHOSEN_ROW_COUNT} chosen rows": f"{table['chosen'].mean():.2f}",
        **{f"{count} random": f"{table[str(count)].mean():.2f}" for count in options.random},
        "Advantage": format_estimate(advantages.mean(), advantages.sem()),
        "Equivalent random rows": f"{np.exp(log_equivalent_count):.1f}",
        "Seconds": format_number(seconds),
    }
    save_table(f"design-{options.task}", [row])


if __name__ == "__main__":
    main()
