"""Stochastic processes whose forecasts have closed forms, or are restarts of a Markov chain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal, Uniform

from sbi_cfmtr import Task, predict
from sbi_cfmtr.numerics.random import seed_globals
from sbi_cfmtr.posteriors.base import StoredSamplesResult
from sbi_cfmtr.problem.observed_problem import ObservedProblem

NOISE_SD = 0.3
#: The mean and the sd of the normal distribution from which `create_draws` samples θ.
DRAW_MEAN = (0.1, 0.6)
DRAW_SD = (0.2, 0.07)


@dataclass(frozen=True)
class GivenDraws(StoredSamplesResult):
    """Draws of θ that replace a posterior, so that its error does not enter a comparison."""

    samples: Tensor
    problem: ObservedProblem


class Process(NamedTuple):
    """A simulator, and the moments of its Gaussian values, or of their logarithms.

    `compute_moments` maps θ, (2,), and times, (N,), to the mean and the covariance.
    """

    simulate: Callable[[Tensor, Tensor], Tensor]
    compute_moments: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    is_logarithmic: bool = False


def compute_intervals(design: Tensor) -> Tensor:
    """Return the time since the previous row, which assumes ascending times."""
    return design[..., 0].diff(prepend=torch.zeros_like(design[:, :1, 0]))


def simulate_geometric_brownian_motion(theta: Tensor, design: Tensor) -> Tensor:
    intervals = compute_intervals(design)
    steps = theta[:, :1] * intervals + theta[:, 1:] * intervals.sqrt() * torch.randn_like(intervals)
    return steps.cumsum(1).exp()


def simulate_ornstein_uhlenbeck(theta: Tensor, design: Tensor) -> Tensor:
    """Measure, with noise, a stationary process with unit variance and the rate exp(θ₀)."""
    state = torch.randn(len(theta))
    states = []
    for decay in (-theta[:, :1].exp() * compute_intervals(design)).exp().T:
        state = decay * state + (1 - decay**2).sqrt() * torch.randn_like(state)
        states.append(state)
    return torch.stack(states, 1) + theta[:, 1:] / 2 * torch.randn(design.shape[:2])


def simulate_shared_effect(theta: Tensor, design: Tensor) -> Tensor:
    effect = theta[:, 1:] * torch.randn(len(theta), 1)
    return theta[:, :1] * design[..., 0] + effect + NOISE_SD * torch.randn(design.shape[:2])


def simulate_independent_rows(theta: Tensor, design: Tensor) -> Tensor:
    return theta[:, :1] * design[..., 0] + theta[:, 1:] * torch.randn(design.shape[:2])


PROCESSES = {
    "geometric Brownian motion": Process(
        simulate_geometric_brownian_motion,
        lambda theta, t: (theta[0] * t, theta[1] ** 2 * np.minimum.outer(t, t)),
        is_logarithmic=True,
    ),
    "Ornstein-Uhlenbeck with noise": Process(
        simulate_ornstein_uhlenbeck,
        lambda theta, t: (
            0 * t,
            np.exp(-np.exp(theta[0]) * abs(t - t[:, None])) + theta[1] ** 2 / 4 * np.eye(len(t)),
        ),
    ),
    "shared effect": Process(
        simulate_shared_effect,
        lambda theta, t: (theta[0] * t, theta[1] ** 2 + NOISE_SD**2 * np.eye(len(t))),
    ),
    "independent rows": Process(
        simulate_independent_rows, lambda theta, t: (theta[0] * t, theta[1] ** 2 * np.eye(len(t)))
    ),
}


def create_task(simulator: Callable, measured_names: tuple[str, ...] = ("y",), **options) -> Task:
    """Create a task with two parameters and ascending times from 0 to 4."""
    return Task(
        [Normal(0.0, 1.0), Uniform(0.1, 1.0)],
        simulator=simulator,
        design=lambda set_count, row_count: 4 * torch.rand(set_count, row_count).sort().values,
        design_names=["t"],
        measured_names=measured_names,
        **options,
    )


def create_draws(task: Task, x_o: Tensor | np.ndarray, draw_count: int) -> GivenDraws:
    """Sample θ. A forecast given θ and the observed rows is valid for any distribution of θ."""
    theta = np.random.default_rng(0).normal(DRAW_MEAN, DRAW_SD, (draw_count, 2))
    return GivenDraws(torch.tensor(theta).float(), ObservedProblem.from_task(task, x_o))


def whiten_forecast(
    process: Process, draws: GivenDraws, times: np.ndarray, forecast: Tensor
) -> np.ndarray:
    """Return (M, P) residuals, which are independent standard normals for an exact forecast."""
    observed_times, observed = draws.problem.x_o.double().numpy().T
    values = np.hstack([np.tile(observed, (len(forecast), 1)), forecast[..., 0]])
    values = np.log(values) if process.is_logarithmic else values
    residuals = []
    for theta, row in zip(draws.samples.double().numpy(), values, strict=True):
        mean, covariance = process.compute_moments(theta, np.hstack([observed_times, times]))
        residuals.append(np.linalg.solve(np.linalg.cholesky(covariance), row - mean))
    return np.array(residuals)[:, len(observed) :]


class MarkovChain(NamedTuple):
    """A chain that does not depend on θ. A restart from its last value is an exact forecast."""

    step: Callable[[Tensor], Tensor]
    sample_initial_state: Callable[[int], Tensor]

    def simulate_from(self, state: Tensor, step_count: int) -> Tensor:
        """Return `state`, (B,), and the states after it, (B, 1 + `step_count`)."""
        states = [state]
        for _ in range(step_count):
            states.append(self.step(states[-1]))
        return torch.stack(states, 1)

    def simulate(self, theta: Tensor, design: Tensor) -> Tensor:
        states = self.simulate_from(self.sample_initial_state(len(theta)), int(design.max()))
        return states.gather(1, design[..., 0].long())


MARKOV_CHAINS = {
    "chaotic": MarkovChain(
        lambda y: y * (2.8 * (1 - y) + 0.03 * torch.randn_like(y)).exp(),
        lambda count: 0.2 + 1.3 * torch.rand(count),
    ),
    "bistable": MarkovChain(
        lambda y: y + 0.3 * (y - y**3) + 0.12 * torch.randn_like(y),
        lambda count: 0.05 * torch.randn(count),
    ),
    "branching": MarkovChain(torch.poisson, lambda count: torch.full((count,), 2.0)),
}


def measure_restart_errors(chain: MarkovChain, observed: Tensor) -> tuple[float, float]:
    """Return the largest errors of the means and of the sds, relative to the exact sds.

    They are over a forecast of 8 steps after the `observed` values, and the sum of its first 5.
    """
    x_o = np.column_stack([np.arange(len(observed)), observed])
    draws = create_draws(create_task(chain.simulate), x_o, 2000)
    actual = predict(draws, len(observed) + np.arange(8), seed=0)[..., 0]
    with seed_globals(0):
        expected = chain.simulate_from(observed[-1].expand(20_000), 8)[:, 1:]
    actual, expected = (torch.cat([y, y[:, :5].sum(1, True)], 1) for y in (actual, expected))
    errors = torch.stack([actual.mean(0) - expected.mean(0), actual.std(0) - expected.std(0)])
    mean_error, sd_error = (errors / expected.std(0)).abs().amax(1).tolist()
    return mean_error, sd_error
