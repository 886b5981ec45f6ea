"""Compare SVN and the triangular map with grid draws of the double banana, and SVN's convergence
time with that of BlackJAX's SVGD."""

import subprocess
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from common import OUTPUT_DIRECTORY, compute_c2st, start_benchmark, time_call
from peers import BAYESFLOW_PYTHON
from result_tables import format_number, format_range, save_table
from torch import Tensor
from transport_problems import sample_grid_posterior

from sbi_cfmtr import Task, get_task, transport

LEARNING_RATES = (0.01, 0.03, 0.1)
PARTICLE_COUNT = 500
MMD_BANDWIDTHS = (0.1, 0.3, 1)


class Trajectory(NamedTuple):
    """The `particles` of a run, (T, n, 2), and the CPU `seconds` until each of the T states."""

    particles: Tensor
    seconds: list[float]


def compute_upper_fraction(draws: Tensor) -> float:
    """Compute the fraction of (n, 2) `draws` on the upper branch."""
    return float((draws[:, 1] > draws[:, 0] ** 2).float().mean())


def compute_kernel_mean(first: Tensor, second: Tensor) -> float:
    """Average a sum of Gaussian kernels over all pairs of points."""
    distances = torch.cdist(first, second).square()
    return sum(
        float((distances / (-2 * bandwidth**2)).clamp(min=-30).exp().mean())
        for bandwidth in MMD_BANDWIDTHS
    )


def run_svn(task: Task) -> Trajectory:
    particles = []
    seconds = []

    def record_state(theta: Tensor) -> None:
        particles.append(theta)
        seconds.append(time.process_time() - start_time)

    start_time = time.process_time()
    transport.fit(
        task, task.x_o, "svn", seed=0, num_particles=PARTICLE_COUNT, callback=record_state
    )
    return Trajectory(torch.stack(particles), seconds)


def run_blackjax(task: Task, initial_particles: Tensor, learning_rate: float) -> Trajectory:
    input_path = OUTPUT_DIRECTORY / "banana-start.npy"
    output_path = OUTPUT_DIRECTORY / "banana-path.npz"
    np.save(input_path, initial_particles.numpy())
    script = Path(__file__).with_name("blackjax_worker.py")
    arguments = [input_path, str(float(task.x_o)), str(learning_rate), output_path]
    subprocess.run([BAYESFLOW_PYTHON, script, *arguments], check=True)
    output = np.load(output_path)
    return Trajectory(torch.from_numpy(output["particles"]), output["seconds"].tolist())


def compare_convergence_times(task: Task, exact_draws: Tensor) -> None:
    """Report each run's final MMD, and its time to come within 10% of that."""
    exact_mean = compute_kernel_mean(exact_draws, exact_draws)

    def compute_mmd(draws: Tensor) -> float:
        cross_mean = compute_kernel_mean(draws, exact_draws)
        return (compute_kernel_mean(draws, draws) - 2 * cross_mean + exact_mean) ** 0.5

    run_svn(task)  # The first run includes imports and other one-time costs.
    svn = run_svn(task)
    starts = {"prior": torch.randn(PARTICLE_COUNT, 2), "SVN's initial particles": svn.particles[0]}
    trajectories = {"SVN": svn} | {
        f"BlackJAX from {name}, rate {rate}": run_blackjax(task, initial_particles, rate)
        for name, initial_particles in starts.items()
        for rate in LEARNING_RATES
    }
    curves = {
        name: pd.Series(map(compute_mmd, particles), seconds)
        for name, (particles, seconds) in trajectories.items()
    }
    rows = [
        {
            "Method": name,
            "Final MMD": format_number(curve.iloc[-1]),
            "Seconds to converge": format_number(curve[curve <= 1.1 * curve.iloc[-1]].index.min()),
        }
        for name, curve in curves.items()
    ]
    exact_mmd = compute_mmd(sample_grid_posterior(task, task.x_o, PARTICLE_COUNT))
    rows.append({"Method": f"{PARTICLE_COUNT} exact draws", "Final MMD": format_number(exact_mmd)})
    save_table("banana-convergence", rows)


def measure_accuracy(
    task: Task, exact_draws: Tensor, method: str, **settings: int
) -> dict[str, str]:
    """Return the range of each score over three seeds."""
    scores = []
    for seed in range(3):
        result, seconds = time_call(
            partial(transport.fit, task, task.x_o, method, seed=seed, **settings)
        )
        draws = result.sample((settings.get("num_particles", len(exact_draws)),))
        c2st = compute_c2st(draws, exact_draws[: len(draws)])
        scores.append((c2st, compute_upper_fraction(draws), seconds))
    c2sts, fractions, durations = zip(*scores, strict=True)
    return {
        "C2ST": format_range(c2sts, 3),
        "Probability of the upper branch": format_range(fractions, 3),
        "Seconds": format_range(durations),
    }


def main() -> None:
    start_benchmark()
    task = get_task("double_banana")
    torch.manual_seed(0)
    exact_draws = sample_grid_posterior(task, task.x_o, 10_000)
    print(f"The mass of the upper branch is {compute_upper_fraction(exact_draws):.3f}")
    measure = partial(measure_accuracy, task, exact_draws)
    rows = [
        {"Method": "SVN, 2,000 particles"} | measure("svn", num_particles=2000),
        {"Method": "Triangular map"} | measure("triangular"),
    ]
    save_table("banana-accuracy", rows)
    compare_convergence_times(task, exact_draws[:5000])


if __name__ == "__main__":
    main()
