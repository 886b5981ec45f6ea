"""Table 2 of arXiv:2503.01375: the error of the reconstructed solution, for N = 2 to 8 rows.

The error is the relative L² distance between the true solution and the mean of the
solutions of 10 posterior draws. Test data have no noise. Each cell has 20 repeats,
and the error of the exact posterior is listed as a lower bound.
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
import torch
from common import load_or_train_from_task, start_benchmark
from result_tables import save_table
from torch import Tensor

from sbi_cfmtr import SetPosterior, Task, get_task, sample_reference

ROW_COUNTS = range(2, 9)
REPEAT_COUNT = 20
DRAW_COUNT = 10
#: The published errors in percent, for each row count.
PAPER_ERRORS = {
    "seir": [10.88, 3.31, 2.80, 2.15, 1.97, 1.59, 1.48],
    "darcy": [28.84, 16.23, 17.80, 16.86, 7.21, 7.48, 2.75],
}
SOLVE_COUNT = 10_000


class Case(NamedTuple):
    """The true parameters and the design of one repeat, and the map from θ to the solution."""

    true_theta: Tensor
    design: Tensor
    solve: Callable[[Tensor], Tensor]


def create_seir_case(task: Task, row_count: int, repeat: int) -> Case:
    """Use a fixed θ and equispaced times. The solution is all compartments at 50 times."""
    true_theta = torch.tensor([[0.4, 0.3, 0.3, 0.1, 0.15, 0.6]])
    times = torch.linspace(0, 4, 50)
    design = torch.linspace(1, 3, row_count)[:, None]
    return Case(true_theta, design, lambda theta: task.model(theta, times.expand(len(theta), -1)))


def create_darcy_case(task: Task, row_count: int, repeat: int) -> Case:
    """Use a prior draw, and sensors at the centers of distinct cells of a 3 by 3 partition."""
    generator = torch.Generator().manual_seed(repeat)
    true_theta = torch.randn(1, 16, generator=generator)
    boundary_centers = torch.tensor([0.9, 0.1])
    centers = torch.cartesian_prod(*[(torch.arange(3) + 0.5) / 3] * 2)
    sensors = centers[torch.randperm(9, generator=generator)[:row_count]]
    design = torch.cat([sensors, boundary_centers.expand(row_count, 2)], 1)
    return Case(true_theta, design, lambda theta: task.fields(theta, boundary_centers)["pressure"])


def sample_network(posterior: SetPosterior, x_o: Tensor, repeat: int) -> Tensor:
    return posterior.sample((DRAW_COUNT,), x_o, seed=repeat)


def measure_errors(
    task: Task,
    create_case: Callable[[Task, int, int], Case],
    row_count: int,
    sample_posterior: Callable[[Tensor, int], Tensor],
) -> list[float]:
    """Return the error of each repeat, in percent."""
    errors = []
    for repeat in range(REPEAT_COUNT):
        true_theta, design, solve = create_case(task, row_count, repeat)
        x_o = torch.cat([design, task.forward(true_theta, design)[0]], 1)
        solution = solve(true_theta)[0]
        reconstruction = solve(sample_posterior(x_o, repeat)).mean(0)
        error = (reconstruction - solution).norm() / solution.norm()
        errors.append(100 * float(error))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=PAPER_ERRORS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="training seeds")
    parser.add_argument("--skip-exact", action="store_true", help="omit the slow exact posterior")
    options = parser.parse_args()
    name = options.task
    start_benchmark()
    if name == "seir":
        task = get_task(name, noise_sd=(0.02, 0.01))
        create_case = create_seir_case
        model_name = "seir-precise"
    else:
        task = get_task(name)
        create_case = create_darcy_case
        model_name = name
    samplers = {}
    for seed in options.seeds:
        posterior, seconds = load_or_train_from_task(model_name, task, SOLVE_COUNT, seed=seed)
        print(f"Simulation and training with seed {seed}: {seconds / 60:.1f} CPU-minutes")
        samplers[f"Seed {seed}"] = functools.partial(sample_network, posterior)

    @functools.cache  # All repeats of SEIR have the same data.
    def sample_reference_draws(rows: tuple) -> Tensor:
        return sample_reference(task, rows, REPEAT_COUNT * DRAW_COUNT, seed=0).samples

    def sample_exact(x_o: Tensor, repeat: int) -> Tensor:
        return sample_reference_draws(tuple(map(tuple, x_o.tolist()))).split(DRAW_COUNT)[repeat]

    if not options.skip_exact:
        samplers["Exact"] = sample_exact
    table = pd.DataFrame({"Sherki et al.": PAPER_ERRORS[name]}, index=ROW_COUNTS)
    for label, sampler in samplers.items():
        errors = [measure_errors(task, create_case, count, sampler) for count in ROW_COUNTS]
        table[label] = torch.tensor(errors).mean(1)
    entries = table.map("{:.2f}".format).reset_index(names="N")
    save_table(f"table2-{name}", entries.to_dict("records"))


if __name__ == "__main__":
    main()
