"""The default Darcy solver against Firedrake. Run it with `make firedrake-run SCRIPT=...`."""

import torch
from common import measure_median_seconds, start_benchmark
from result_tables import format_number, save_table
from torch import Tensor

from sbi_cfmtr import Task, get_task


def measure_solve_seconds(task: Task, theta: Tensor, sensors: Tensor, repeat_count: int) -> float:
    """Return the CPU time per solve of one call with all of `theta`."""
    return measure_median_seconds(lambda: task.forward(theta, sensors), repeat_count) / len(theta)


def main() -> None:
    start_benchmark()
    torch.manual_seed(0)
    spectral = get_task("darcy")
    firedrake = get_task("darcy", backend="firedrake")
    theta = torch.randn(10_000, 16)
    # With one set of sensors for all solves, Firedrake locates their cells only once.
    sensors = spectral.sample_design(1, 8)[0]
    spectral_seconds = measure_solve_seconds(spectral, theta, sensors, repeat_count=3)
    firedrake_seconds = measure_solve_seconds(firedrake, theta[:30], sensors, repeat_count=3)
    unbatched_seconds = measure_solve_seconds(spectral, theta[:1], sensors, repeat_count=5)

    errors = torch.empty(100)
    for index, boundary_centers in enumerate(torch.rand(len(errors), 2)):
        actual = spectral.fields(theta[index], boundary_centers)["pressure"]
        expected = firedrake.fields(theta[index], boundary_centers)["pressure"]
        errors[index] = (actual - expected).norm() / expected.norm()
    entries = {
        "Spectral solver, µs for each solve in a batch": format_number(1e6 * spectral_seconds),
        "Spectral solver, ms for a single solve": format_number(1e3 * unbatched_seconds),
        "Firedrake, ms for each solve": format_number(1e3 * firedrake_seconds),
        "Ratio of the times in a batch": format_number(firedrake_seconds / spectral_seconds),
        "Median relative L² distance": f"{errors.median():.1e}",
        "Largest relative L² distance": f"{errors.max():.1e}",
    }
    save_table(
        "darcy-solvers", ({"Quantity": key, "Value": value} for key, value in entries.items())
    )


if __name__ == "__main__":
    main()
