"""Measure sbi's multi-round loop, in which each posterior is the proposal of the next round.

It is compared with the closed form of conjugate Gaussian models, and on sbibm's two_moons with one
round of as many simulations.
"""

import argparse
from functools import partial

import torch
from common import load_or_compute, load_or_train_model, start_benchmark
from outside import compute_sbibm_c2st
from result_tables import format_number, format_range, save_table
from sbibm_tasks import PROBLEMS, Problem, load_reference
from torch import Tensor
from torch.distributions import MultivariateNormal

from sbi_cfmtr import FMPE_Transformer, SetPosterior
from sbi_cfmtr.numerics.random import seed_globals

ROUND_COUNT = 3
DRAW_COUNT = 10_000
#: The noise's standard deviation for each parameter count. The prior is standard normal.
GAUSSIAN_NOISE_SDS = {2: 0.1, 5: 0.3}


def train_rounds(
    name: str,
    problem: Problem,
    round_sizes: list[int],
    x_o: Tensor,
    label: str,
    step_count: int | None = None,
) -> tuple[SetPosterior, float]:
    """Return the last posterior, and the CPU seconds of all rounds.

    The model of each round is cached, and that of the first is shared by all observations.
    """
    history: list[tuple[Tensor, Tensor, SetPosterior | None]] = []
    posterior = None
    total_seconds = 0.0

    def create_trainer() -> FMPE_Transformer:
        inference = FMPE_Transformer(problem.prior, pretrained=posterior, show_progress_bars=False)
        for simulations in history:
            inference.append_simulations(*simulations)
        return inference

    for index, size in enumerate(round_sizes):
        with seed_globals(index):
            theta = (posterior or problem.prior).sample((size,))
            history.append((theta, problem.simulate(theta), posterior))
        cache_key = f"rounds-{name}-{size}" + (f"-{label}-{index}" if index else "")
        posterior, seconds = load_or_train_model(cache_key, create_trainer, step_count)
        posterior.set_default_x(x_o)
        total_seconds += seconds
    return posterior, total_seconds


def measure_gaussian(dim: int, round_size: int, step_count: int | None) -> dict[str, float]:
    """Return the errors of the draws in units of the exact posterior's standard deviation."""
    noise_sd = GAUSSIAN_NOISE_SDS[dim]
    problem = Problem(
        MultivariateNormal(torch.zeros(dim), torch.eye(dim)),
        lambda theta: theta + noise_sd * torch.randn_like(theta),
    )
    x_o = torch.linspace(-1.5, 1.0, dim)
    sizes = [round_size] * ROUND_COUNT
    posterior, seconds = train_rounds(
        f"gaussian-{dim}-{step_count}", problem, sizes, x_o, "x_o", step_count
    )
    exact_mean = x_o / (1 + noise_sd**2)
    exact_sd = noise_sd / (1 + noise_sd**2) ** 0.5
    whitened = (posterior.sample((DRAW_COUNT,), seed=0) - exact_mean) / exact_sd
    widths = torch.linalg.eigvalsh(whitened.T.cov()).sqrt()
    return {
        "mean_error": float(whitened.mean(0).abs().max()),
        "min_width": float(widths.min()),
        "max_width": float(widths.max()),
        "seconds": seconds,
    }


def measure_two_moons(observation_index: int, round_sizes: list[int]) -> dict[str, float]:
    """Return the C2ST against sbibm's reference draws."""
    x_o, reference = load_reference("two_moons", observation_index)
    problem = PROBLEMS["two_moons"]
    posterior, seconds = train_rounds("moons", problem, round_sizes, x_o, str(observation_index))
    draws = posterior.sample((len(reference),), seed=0)
    return {"c2st": compute_sbibm_c2st(reference, draws), "seconds": seconds}


def create_row(
    problem: str, round_sizes: list[int], summary: str, seconds: float
) -> dict[str, str]:
    return {
        "Problem": problem,
        "Rounds × simulations": f"{len(round_sizes)} × {round_sizes[0]:,}",
        "Result": summary,
        "CPU seconds": format_number(seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-size", type=int, default=1000)
    parser.add_argument("--dims", type=int, nargs="*", choices=GAUSSIAN_NOISE_SDS, default=[2, 5])
    parser.add_argument("--gaussian-steps", type=int, help="by default, those of `train`")
    parser.add_argument("--observations", type=int, nargs="*", default=[1, 2, 3])
    options = parser.parse_args()
    start_benchmark()
    size = options.round_size
    step_count = options.gaussian_steps
    rows = []
    for dim in options.dims:
        name = f"rounds-gaussian-{dim}-{ROUND_COUNT}x{size}-{step_count or 'default'}"
        result = load_or_compute(name, partial(measure_gaussian, dim, size, step_count))
        widths = format_range([result["min_width"], result["max_width"]], 3)
        summary = f"Mean within {result['mean_error']:.2f} sd; widths {widths} times the exact ones"
        problem = f"Conjugate Gaussian, {dim} parameters"
        rows.append(create_row(problem, [size] * ROUND_COUNT, summary, result["seconds"]))
    for index in options.observations:
        for sizes in ([size] * ROUND_COUNT, [ROUND_COUNT * size]):
            name = f"rounds-two_moons-{index}-{len(sizes)}x{sizes[0]}"
            result = load_or_compute(name, partial(measure_two_moons, index, sizes))
            problem = f"two_moons, observation {index}"
            rows.append(create_row(problem, sizes, f"C2ST {result['c2st']:.3f}", result["seconds"]))
    save_table("rounds", rows)


if __name__ == "__main__":
    main()
