"""Evaluate lazy maps on the rotated banana, and sparse and full maps on stochastic volatility."""

import argparse
import warnings
from functools import partial

import torch
from common import start_benchmark, time_call
from full_cubic import FullCubicMap
from result_tables import format_number, save_table
from torch import Tensor
from transport_problems import compute_lag, create_rotated_banana, create_stochastic_volatility

from sbi_cfmtr import Task, transport

EVALUATION_POINT_COUNT = 100_000
EVALUATION_BATCH_COUNT = 20
TIME_STEP_COUNT = 20


def evaluate_map(
    label: str, task: Task, x_o: Tensor, method: str, **settings: float
) -> dict[str, str]:
    """Fit a map, and return its cost and the variance diagnostic at new draws."""
    initial_solve_count = task.solve_count
    result, seconds = time_call(
        lambda: transport.fit(task, x_o, method, show_progress_bars=False, **settings)
    )
    solve_count = task.solve_count - initial_solve_count
    theta = result.sample((EVALUATION_POINT_COUNT,), seed=1)
    log_joint = task.log_likelihood(theta, x_o) + task.get_prior().log_prob(theta)
    layers = result.transport.layers
    size = f"{len(layers)} layers"
    if method == "triangular":
        lags = torch.tensor([compute_lag(term.component, term.inputs) for term in layers[0].terms])
        size = f"{len(lags)} coefficients, {(lags <= 2).double().mean():.0%} with lags up to 2"
    return create_row(label, log_joint - result.log_prob(theta), size, solve_count, seconds)


def create_row(
    label: str, residuals: Tensor, size: str, solve_count: int, seconds: float
) -> dict[str, str]:
    return {
        "Map": label,
        "Variance diagnostic": format_number(float(residuals.var() / 2)),
        "Size": size,
        "Solves": format_number(solve_count),
        "Seconds": format_number(seconds),
    }


def evaluate_lazy_maps() -> None:
    rows = []
    for seed, angle in enumerate([1.0, 2.0, 3.0, 4.0, 5.0]):
        task, x_o = create_rotated_banana(angle)
        label = f"Rotated by {angle:.0f} rad"
        rows.append(evaluate_map(label, task, x_o, "lazy", rank=1, tolerance=3e-3, seed=seed))
    save_table("lazy-maps", rows)


def evaluate_sparse_maps() -> None:
    task, x_o = create_stochastic_volatility(TIME_STEP_COUNT, seed=0)
    evaluate = partial(evaluate_map, task=task, x_o=x_o, method="triangular", seed=0)
    rows = [
        evaluate("Adaptive, at the default tolerance"),
        evaluate("Adaptive, until it stops improving", tolerance=3e-5),
        evaluate_cubic_map(task, x_o),
    ]
    save_table("sparse-maps", rows)


def evaluate_cubic_map(task: Task, x_o: Tensor) -> dict[str, str]:
    torch.manual_seed(0)
    cubic = FullCubicMap(TIME_STEP_COUNT)
    initial_solve_count = task.solve_count
    _, seconds = time_call(lambda: cubic.fit(task, x_o))
    solve_count = task.solve_count - initial_solve_count
    batch_size = EVALUATION_POINT_COUNT // EVALUATION_BATCH_COUNT
    with torch.no_grad():
        residuals = torch.cat(
            [cubic.sample_residuals(task, x_o, batch_size) for _ in range(EVALUATION_BATCH_COUNT)]
        )
    size = f"{cubic.coefficient_count:,} coefficients"
    return create_row("Full cubic, with gradients", residuals, size, solve_count, seconds)


def main() -> None:
    studies = {"lazy": evaluate_lazy_maps, "sparse": evaluate_sparse_maps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(studies))
    run_study = studies[parser.parse_args().study]
    start_benchmark()
    warnings.simplefilter("ignore", transport.NotConvergedWarning)
    run_study()


if __name__ == "__main__":
    main()
