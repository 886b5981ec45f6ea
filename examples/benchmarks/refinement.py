"""The cost of `refine` for the numbered observations, with and without the surrogate."""

import statistics
from functools import partial

from common import STANDARD_BUDGETS, load_standard_model, start_benchmark, time_call
from result_tables import format_number, format_range, save_table

from sbi_cfmtr import refine

DRAW_COUNT = 1000
OBSERVATION_INDICES = range(1, 11)


def format_costs(costs: list[float]) -> str:
    """Format the median and the range."""
    return f"{format_number(statistics.median(costs), 3)} ({format_range(costs)})"


def measure_refinement(task_name: str, *, surrogate: bool) -> dict[str, object]:
    """Return the table's row for a task's standard model."""
    task, posterior, _ = load_standard_model(task_name)
    refine_set = partial(refine, posterior, task, surrogate=surrogate)
    refine_set(task.get_observation(1), 100, seed=0)  # Excludes imports from the times.
    runs = [
        time_call(partial(refine_set, task.get_observation(index), DRAW_COUNT, seed=index))
        for index in OBSERVATION_INDICES
    ]
    for result, seconds in runs:
        print(result, f"{seconds:.1f} s", flush=True)
    return {
        "Task": task_name,
        "`surrogate`": surrogate,
        "Solves": format_costs([result.num_solves for result, _ in runs]),
        "Seconds": format_costs([seconds for _, seconds in runs]),
    }


def main() -> None:
    start_benchmark()
    rows = [
        measure_refinement(task_name, surrogate=surrogate)
        for task_name in STANDARD_BUDGETS
        for surrogate in (False, True)
    ]
    save_table("refinement", rows)


if __name__ == "__main__":
    main()
