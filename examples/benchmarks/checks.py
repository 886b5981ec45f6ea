"""The cost of SBC, and how often `check_observation` flags sets of 8 rows."""

import torch
from common import (
    EVALUATION_SEED,
    OUTPUT_DIRECTORY,
    STANDARD_BUDGETS,
    load_standard_model,
    start_benchmark,
    time_call,
)
from result_tables import format_number, save_table

from sbi_cfmtr import SetPosterior, Task, check_calibration, check_observation

ROW_COUNT = 8


def measure_calibration(posterior: SetPosterior, task: Task, task_name: str) -> dict[str, str]:
    """Return the verdict and the time of `check_calibration`, and save its plot."""
    calibration, seconds = time_call(lambda: check_calibration(posterior, task, 1000, 1000))
    print(calibration)
    calibration.plot().savefig(OUTPUT_DIRECTORY / f"calibration-{task_name}.png", dpi=90)
    return {"Calibrated": "Yes" if calibration.passed else "No", "Seconds": format_number(seconds)}


def count_rejections(posterior: SetPosterior, task: Task, noise_factor: int, set_count: int) -> str:
    """Return how many sets with `noise_factor` times the task's noise have p <= 0.05."""
    theta = task.get_prior().sample((set_count,))
    design = task.sample_design(set_count, ROW_COUNT)
    predictions = task.forward(theta, design)
    noise = task.sample_measurements(predictions, theta, design) - predictions
    sets = torch.cat([design, predictions + noise_factor * noise], -1)
    count = sum(check_observation(posterior, task, x_o).p_value <= 0.05 for x_o in sets)
    return f"{count} of {set_count}"


def measure_checks(task_name: str) -> dict[str, str]:
    """Return the table's row for a task's standard model."""
    task, posterior, _ = load_standard_model(task_name)
    torch.manual_seed(EVALUATION_SEED)
    return {
        "Task": task_name,
        **measure_calibration(posterior, task, task_name),
        "False alarms": count_rejections(posterior, task, noise_factor=1, set_count=400),
        "Detections": count_rejections(posterior, task, noise_factor=5, set_count=100),
    }


def main() -> None:
    start_benchmark()
    save_table("checks", [measure_checks(task_name) for task_name in STANDARD_BUDGETS])


if __name__ == "__main__":
    main()
