"""One small task for each kind of prior, with a grid that uses only NumPy and SciPy."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch.distributions import Dirichlet, Normal

from sbi_cfmtr import GaussianNoise, Task

NOISE_SD = 0.3
_MIDPOINTS = (np.arange(400) + 0.5) / 400
_FIRST, _SECOND = (axis.ravel() for axis in np.meshgrid(_MIDPOINTS, _MIDPOINTS))


class Grid(NamedTuple):
    """Points, (G, D), and the log of the prior's mass at each, up to a constant."""

    theta: np.ndarray
    log_mass: np.ndarray


def predict_line(theta, t):
    return theta[:, :1] + theta[:, 1:2] * t[..., 0]


def create_task(prior, noise_sd=NOISE_SD, forward=predict_line, **settings):
    design = torch.linspace(-1, 1, 9)
    return Task(prior, forward, design, GaussianNoise(noise_sd), num_rows=4, **settings)


def create_box_grid(first, second, first_range, second_range):
    """Create the grid of two SciPy marginals. The ranges must contain all of their mass."""
    a = np.interp(_FIRST, [0, 1], first_range)
    b = np.interp(_SECOND, [0, 1], second_range)
    return Grid(np.stack([a, b], 1), first.logpdf(a) + second.logpdf(b))


def create_fixed_grid(first, value, first_range):
    a = np.interp(_MIDPOINTS, [0, 1], first_range)
    return Grid(np.stack([a, np.full_like(a, value)], 1), first.logpdf(a))


def create_scipy_case():
    # The data put the first parameter at its bound, and the second 4 sds into its tail.
    first = stats.truncnorm(0, math.inf, loc=0.8, scale=0.5)
    second = stats.truncate(stats.Normal(mu=0, sigma=0.1), lb=-0.2)
    return create_task([first, second]), create_box_grid(first, second, (0.8, 3.8), (-0.2, 1))


def create_fixed_case():
    task = create_task({"offset": Normal(0.0, 1.0), "slope": 0.7})
    return task, create_fixed_grid(stats.norm(), 0.7, (-6, 6))


def create_constrained_case():
    def predict_if_ordered(theta, t):
        assert (theta[:, 0] <= theta[:, 1] + 0.01).all()
        return predict_line(theta, t)

    task = create_task(
        [Normal(0.0, 1.0), stats.norm(-1, 1)],
        forward=predict_if_ordered,
        constraint=lambda theta: theta[:, 0] < theta[:, 1],
    )
    a = np.interp(_FIRST, [0, 1], (-5, 4))
    b = a + 6 * _SECOND
    return task, Grid(np.stack([a, b], 1), stats.norm.logpdf(a) + stats.norm.logpdf(b, -1))


def create_simplex_case():
    task = create_task(Dirichlet(torch.tensor([1.0, 2.0, 3.0])))
    theta = np.stack([_FIRST, (1 - _FIRST) * _SECOND, (1 - _FIRST) * (1 - _SECOND)])
    return task, Grid(theta.T, stats.dirichlet([1, 2, 3]).logpdf(theta) + np.log1p(-_FIRST))


CASES = {
    "scipy": create_scipy_case,
    "fixed": create_fixed_case,
    "constraint": create_constrained_case,
    "simplex": create_simplex_case,
}


def compute_grid_weights(grid, x_o, noise_sd=NOISE_SD):
    """Return the posterior's mass at each point, and the log evidence."""
    t, y = x_o.double().numpy().T
    log_likelihood = stats.norm.logpdf(y, grid.theta[:, :1] + grid.theta[:, 1:2] * t, noise_sd)
    log_weights = special.log_softmax(grid.log_mass) + log_likelihood.sum(1)
    return special.softmax(log_weights), special.logsumexp(log_weights)


def assert_draws_match_grid(draws, grid, x_o, noise_sd=NOISE_SD, tolerance=0.1):
    """Assert that means and sds agree within `tolerance` sds, and fixed values to float32."""
    weights, _ = compute_grid_weights(grid, x_o, noise_sd)
    mean = weights @ grid.theta
    sd = np.sqrt(weights @ (grid.theta - mean) ** 2)
    values = draws.double().numpy()
    assert (abs(values.mean(0) - mean) <= tolerance * sd + 1e-7).all()
    assert (abs(values.std(0) - sd) <= tolerance * sd + 1e-7).all()


def assert_result_matches_grid(result, grid, x_o, noise_sd=NOISE_SD):
    assert_draws_match_grid(result.samples, grid, x_o, noise_sd)
    assert abs(result.log_evidence - compute_grid_weights(grid, x_o, noise_sd)[1]) < 0.1
