"""Five problems of sbibm (Lueckmann et al. 2021), and their published reference draws.

sbibm pins an old sbi, so it is never imported: the draws are read from its wheel.
"""

import math
import subprocess
import sys
import zipfile
from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
import torch
from common import OUTPUT_DIRECTORY
from sbi.utils import BoxUniform
from torch import Tensor
from torch.distributions import Distribution, Independent, LogNormal, MultivariateNormal

from sbi_cfmtr import solve_ode

SBIBM_VERSION = "1.1.0"
_CENSUS_TIMES = 2.1 * torch.arange(10.0)


class Problem(NamedTuple):
    """A prior, and a simulator of (B, rows, columns) measurements at the rows of `design`."""

    prior: Distribution
    simulate: Callable[[Tensor], Tensor]
    design: Tensor | None = None


def _simulate_two_moons(theta: Tensor) -> Tensor:
    angle = math.pi * (torch.rand(len(theta)) - 0.5)
    radius = 0.1 + 0.01 * torch.randn(len(theta))
    theta_1, theta_2 = theta.T / math.sqrt(2)
    x_1 = 0.25 + radius * angle.cos() - (theta_1 + theta_2).abs()
    x_2 = radius * angle.sin() + theta_2 - theta_1
    return torch.stack([x_1, x_2], -1)[:, None]


def _simulate_gaussian_linear(theta: Tensor) -> Tensor:
    return (theta + math.sqrt(0.1) * torch.randn_like(theta))[:, None]


def _simulate_gaussian_mixture(theta: Tensor) -> Tensor:
    sd = torch.where(torch.rand(len(theta), 1) < 0.5, 1.0, 0.1)
    return (theta + sd * torch.randn_like(theta))[:, None]


def _compute_growth_rates(t: Tensor, state: Tensor, theta: Tensor) -> list[Tensor]:
    prey, predators = state.T
    alpha, beta, gamma, delta = theta.T
    return [(alpha - beta * predators) * prey, (delta * prey - gamma) * predators]


def _simulate_lotka_volterra(theta: Tensor) -> Tensor:
    states = solve_ode(_compute_growth_rates, [30.0, 1.0], _CENSUS_TIMES, theta).float()
    return states.clamp(1e-10, 1e4) * (0.1 * torch.randn_like(states)).exp()


def _simulate_slcp(theta: Tensor) -> Tensor:
    mean = theta[:, None, :2]
    sd = theta[:, None, 2:4] ** 2
    correlation = theta[:, 4:].tanh()
    noise_1, independent_noise = torch.randn(2, len(theta), 4)
    noise_2 = correlation * noise_1 + (1 - correlation**2).sqrt() * independent_noise
    return mean + sd * torch.stack([noise_1, noise_2], -1) + 1e-3 * torch.randn(len(theta), 4, 2)


PROBLEMS = {
    "two_moons": Problem(BoxUniform(-torch.ones(2), torch.ones(2)), _simulate_two_moons),
    "gaussian_linear": Problem(
        MultivariateNormal(torch.zeros(10), 0.1 * torch.eye(10)), _simulate_gaussian_linear
    ),
    "gaussian_mixture": Problem(
        BoxUniform(-10 * torch.ones(2), 10 * torch.ones(2)), _simulate_gaussian_mixture
    ),
    "slcp": Problem(BoxUniform(-3 * torch.ones(5), 3 * torch.ones(5)), _simulate_slcp),
    "lotka_volterra": Problem(
        Independent(LogNormal(torch.tensor([-0.125, -3, -0.125, -3]), 0.5), 1),
        _simulate_lotka_volterra,
        _CENSUS_TIMES[:, None],
    ),
}


def load_reference(name: str, index: int) -> tuple[Tensor, Tensor]:
    """Return the flattened observation `index`, from 1 to 10, and its 10,000 reference draws."""
    wheel_path = OUTPUT_DIRECTORY / f"sbibm-{SBIBM_VERSION}-py2.py3-none-any.whl"
    if not wheel_path.exists():
        arguments = [
            "pip",
            "download",
            "-q",
            "--no-deps",
            "-d",
            OUTPUT_DIRECTORY,
            f"sbibm=={SBIBM_VERSION}",
        ]
        subprocess.run([sys.executable, "-m", *arguments], check=True)
    directory = zipfile.Path(wheel_path, f"sbibm/tasks/{name}/files/num_observation_{index}/")

    def read_csv(file_name: str, compression: str | None) -> Tensor:
        with (directory / file_name).open("rb") as stream:
            return torch.tensor(pd.read_csv(stream, compression=compression).to_numpy()).float()

    x_o = read_csv("observation.csv", None)[0]
    if name == "lotka_volterra":  # The file lists all prey before all predators.
        x_o = x_o.view(2, -1).T.flatten()
    return x_o, read_csv("reference_posterior_samples.csv.bz2", "bz2")
