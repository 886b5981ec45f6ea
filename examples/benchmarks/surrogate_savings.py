"""Count the true solves of design and of model checks, with and without the surrogate."""

import argparse
import time
from functools import partial

import torch
from common import load_standard_model, start_benchmark
from result_tables import save_table
from torch import Tensor

from sbi_cfmtr import SetPosterior, Task, check_observation, choose_designs, rank_designs

CANDIDATE_COUNT = 20
SECONDS_PER_SOLVE = 0.003


def create_slow_task(task: Task, seconds_per_solve: float) -> Task:
    """Return a copy of `task` whose model also sleeps for each solve."""

    def solve_slowly(theta: Tensor, design: Tensor) -> Tensor:
        time.sleep(seconds_per_solve * len(theta))
        return task.forward(theta, design)

    return Task(
        task.get_prior(),
        solve_slowly,
        task.sample_design,
        task.noise,
        num_rows=task.num_rows,
        parameter_names=task.parameter_names,
        design_names=task.design_names,
        measured_names=task.measured_names,
        constant_design=task.schema.constant,
    )


def compare_solve_counts(posterior: SetPosterior, task: Task) -> list[dict[str, str]]:
    """Return each call's solves, and the largest change of its result due to the surrogate."""
    x_o = task.get_observation(3)
    torch.manual_seed(0)
    candidates = task.sample_design(1, CANDIDATE_COUNT)[0]
    options = {"candidates": candidates, "x_o": x_o}
    calls = {
        "`rank_designs`, before any data": partial(rank_designs, candidates=candidates),
        "`rank_designs`": partial(rank_designs, **options),
        "`rank_designs` for one parameter": partial(
            rank_designs, parameters=task.parameter_names[0], **options
        ),
        "`rank_designs` with `exact=False`": partial(rank_designs, exact=False, **options),
        "`choose_designs` with `k=2`": partial(choose_designs, k=2, **options),
        "`check_observation`": partial(check_observation, x_o=x_o),
    }
    rows = []
    for name, call in calls.items():
        # Without the surrogate, the count does not depend on the cost, so there is no delay.
        fast_task = create_slow_task(task, 0.0)
        slow_task = create_slow_task(task, SECONDS_PER_SOLVE)
        expected = call(posterior, fast_task, surrogate=False, seed=0)
        actual = call(posterior, slow_task, seed=0)
        field = "p_value" if call.func is check_observation else "gain"
        change = torch.as_tensor(getattr(actual, field) - getattr(expected, field))
        rows.append(
            {
                "Call": name,
                "With `surrogate=False`": f"{fast_task.solve_count:,}",
                "By default": f"{slow_task.solve_count:,}",
                "Used the surrogate": "Yes" if actual.used_surrogate else "No",
                "Largest change": f"{change.abs().max():.3f}",
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["seir", "darcy"])
    task_name = parser.parse_args().task
    start_benchmark()
    task, posterior, _ = load_standard_model(task_name)
    save_table(f"surrogate-savings-{task_name}", compare_solve_counts(posterior, task))


if __name__ == "__main__":
    main()
