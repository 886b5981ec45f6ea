"""Coverage of 90% intervals for stochastic simulators, at designs that are not random subsets.

Run as `python examples/benchmarks/coverage.py [kikwit] [walk]`.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from common import EVALUATION_SEED, load_or_train_from_task, start_benchmark
from result_tables import save_table
from torch import Tensor
from torch.distributions import LogNormal, Uniform

from sbi_cfmtr import SetPosterior, Task
from sbi_cfmtr.numerics.random import seed_globals

sys.path.append(str(Path(__file__).parents[1]))
from kikwit_chain import simulate_onsets

KIKWIT_DAYS = torch.arange(54.0, 192.0)[:, None]


def create_kikwit_task(days: Tensor = KIKWIT_DAYS, num_rows: tuple[int, int] = (60, 138)) -> Task:
    """Create the task whose sets hold `num_rows` of the outbreak's `days`."""
    durations = [LogNormal(median.log(), 0.2) for median in torch.tensor([9.0, 7.0])]
    return Task(
        [Uniform(1.0, 3.0), LogNormal(-2.3, 0.7), *durations],
        simulator=simulate_onsets,
        design=days,
        num_rows=num_rows,
        parameter_names=["R0", "q", "incubation", "infectious_period"],
        design_names=["day"],
        measured_names=["onsets"],
    )


def simulate_centered_walk(theta: Tensor, design: Tensor) -> Tensor:
    """Simulate a random walk with one step for each row, minus its mean over the set."""
    walk = (theta[:, :1] + theta[:, 1:] * torch.randn(design.shape[:2])).cumsum(1)
    return walk - walk.mean(1, keepdim=True)


def create_walk_task(max_row_count: int = 40) -> Task:
    """Create the task of a centered walk of 4 to `max_row_count` steps."""
    return Task(
        [Uniform(-1.0, 1.0), Uniform(0.2, 2.0)],
        simulator=simulate_centered_walk,
        design=lambda set_count, row_count: torch.arange(row_count).expand(set_count, row_count),
        num_rows=(4, max_row_count),
        parameter_names=["drift", "step_sd"],
        design_names=["step"],
        measured_names=["position"],
    )


@torch.no_grad()
def measure_coverage(
    posterior: SetPosterior, task: Task, design: Tensor, set_count: int = 2000
) -> pd.Series:
    """Return how often each parameter's central 90% interval contains θ, at one design."""
    with seed_globals(EVALUATION_SEED):
        theta = task.get_prior().sample(torch.Size([set_count]))
        x = task.simulate(theta, design)
        draws = posterior.sample_batched((199,), x, show_progress_bars=False)
    ranks = (draws < theta).sum(0)
    is_covered = (ranks >= 10) & (ranks < 190)  # 180 of the 200 equally likely ranks.
    return pd.Series(is_covered.float().mean(0).tolist(), task.parameter_names)


CASES = {
    "kikwit": (
        create_kikwit_task,
        {
            "first 82 days": KIKWIT_DAYS[:82],
            "last 70 days": KIKWIT_DAYS[-70:],
            "every second day": KIKWIT_DAYS[::2],
        },
    ),
    "walk": (
        create_walk_task,
        {f"{count} rows": torch.arange(count)[:, None] for count in (6, 20, 40)},
    ),
}


def main() -> None:
    start_benchmark()
    rows = []
    for name in sys.argv[1:] or CASES:
        create_task, designs = CASES[name]
        task = create_task()
        posterior, _ = load_or_train_from_task(name, task, 10_000)
        for label, design in designs.items():
            coverage = measure_coverage(posterior, task, design)
            entry = f"{coverage.min():.0%} to {coverage.max():.0%}"
            rows.append({"Simulator": name, "Design": label, "Coverage": entry})
    save_table("coverage", rows)


if __name__ == "__main__":
    main()
