"""Minor modes that tempering loses and importance sampling rarely hits, against quadrature."""

import math

import numpy as np
import pytest
import torch
from problems import train_posterior
from scipy import stats
from torch.distributions import Normal

from sbi_cfmtr import GaussianNoise, Task, refine, refine_batched, sample_posterior
from sbi_cfmtr.numerics.errors import ConvergenceError

DRAW_COUNT = 2000
#: The minor mode is the part of the posterior with a larger radius.
BOUNDARY_RADIUS = 1.0


def compute_residuals(radius, sd, log_odds):
    """Return two residuals, which fit a peak at radius 0 and a shell at radius 1.5.

    The second one multiplies the odds of the shell by exp(`log_odds`).
    """
    is_outer = radius > BOUNDARY_RADIUS
    offset = math.sqrt(2 * abs(log_odds)) * (is_outer == (log_odds < 0))
    return (radius - 1.5) / sd * is_outer + radius / 0.15 * ~is_outer, offset


class ShellProblem:
    """A peak inside a thin shell in `shell_dim` parameters, and linear ones up to `dim`."""

    def __init__(self, shell_dim, dim, sd, mass=0.06):
        self.shell_dim = shell_dim
        self.mass = mass
        radius = np.linspace(0, 2, 2_000_001)
        weights = radius ** (shell_dim - 1) * np.exp(-(radius**2) / 2)
        weights *= np.exp(-(compute_residuals(radius, sd, 0)[0] ** 2) / 2)
        inner, outer = (weights[(radius > BOUNDARY_RADIUS) == flag].sum() for flag in (False, True))
        log_odds = math.log(inner / outer * mass / (1 - mass))

        def predict(theta, design):
            residuals = compute_residuals(theta[:, :shell_dim].norm(dim=1), sd, log_odds)
            values = torch.cat([torch.stack(residuals, 1), 3 * theta[:, shell_dim:]], 1)
            return values[:, None].expand(-1, design.shape[1], -1)

        self.task = Task([Normal(0.0, 1.0)] * dim, predict, None, GaussianNoise(1.0), num_rows=1)
        self.x_o = torch.zeros(1, 2 + dim - shell_dim)

    def assert_mass_is_correct(self, result):
        points = result.samples[:, : self.shell_dim]
        points = points[points.norm(dim=1) > BOUNDARY_RADIUS]
        assert len(points) / DRAW_COUNT == pytest.approx(self.mass, abs=0.018)
        assert points.mean(0).abs().max() < 0.45  # The draws surround the origin.


@pytest.mark.parametrize(("dim", "seed"), [(2, 0), (5, 1), (14, 2)])
def test_sample_posterior_gives_thin_ring_its_mass(dim, seed):
    problem = ShellProblem(2, dim, sd=0.0004)
    result = sample_posterior(problem.task, problem.x_o, DRAW_COUNT, seed=seed, surrogate=False)
    problem.assert_mass_is_correct(result)


def test_narrow_mode_with_poorly_fitting_basin_is_found():
    centers = torch.tensor([-0.8, 0.9])
    sds = torch.tensor([0.15, 0.002])
    masses = torch.tensor([0.95, 0.05])
    variances = 1 + sds**2
    log_volumes = 2 * (sds.log() - variances.log() / 2 - centers**2 / variances / 2)
    log_heights = masses.log() - log_volumes
    offsets = (2 * (log_heights.max() - log_heights)).sqrt()

    def predict(theta, design):
        index = (theta[:, :1] > 0).long()
        residuals = (theta[:, :2] - centers[index]) / sds[index]
        values = torch.cat([residuals, offsets[index], 3 * theta[:, 2:]], 1)
        return values[:, None].expand(-1, design.shape[1], -1)

    task = Task([Normal(0.0, 1.0)] * 5, predict, None, GaussianNoise(1.0), num_rows=1)
    result = sample_posterior(task, torch.zeros(1, 6), DRAW_COUNT, seed=0, surrogate=False)
    assert (result.samples[:, 0] > 0).double().mean() == pytest.approx(0.05, abs=0.016)


@pytest.mark.parametrize("dim", [5, 8])
def test_shell_that_cannot_be_traced_raises_error(dim, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.sampling.checked._EFFORT_FACTORS", (1,))
    problem = ShellProblem(dim, dim, sd=0.0004)
    with pytest.raises(ConvergenceError, match="thin mode with too few draws"):
        sample_posterior(problem.task, problem.x_o, DRAW_COUNT, seed=1, surrogate=False)


def test_curved_surface_that_is_the_only_mode_is_accepted():
    def predict_radius(theta, design):
        return theta.norm(dim=1)[:, None, None].expand(-1, design.shape[1], 1)

    task = Task([Normal(0.0, 1.0)] * 6, predict_radius, None, GaussianNoise(0.05), num_rows=1)
    result = sample_posterior(task, [[2.0]], DRAW_COUNT, seed=0, surrogate=False)
    radius = np.linspace(1.5, 2.5, 10_001)
    evidence = np.trapezoid(stats.chi(6).pdf(radius) * stats.norm(2, 0.05).pdf(radius), radius)
    assert result.log_evidence == pytest.approx(math.log(evidence), abs=0.1)


@pytest.mark.analysis
def test_refinement_restores_ring_that_network_lacks():
    problem = ShellProblem(2, 4, sd=0.0004)

    def predict_peak(theta, design):
        residuals = torch.cat([theta[:, :2].norm(dim=1, keepdim=True) / 0.15, 0 * theta[:, :1]], 1)
        return torch.cat([residuals, 3 * theta[:, 2:]], 1)[:, None].expand(-1, design.shape[1], -1)

    task = Task([Normal(0.0, 1.0)] * 4, predict_peak, None, GaussianNoise(1.0), num_rows=1)
    posterior = train_posterior(task, 3000, 150)
    problem.assert_mass_is_correct(refine(posterior, problem.task, problem.x_o, DRAW_COUNT, seed=0))
    for result in refine_batched(posterior, problem.task, [problem.x_o] * 8, DRAW_COUNT, seed=0):
        problem.assert_mass_is_correct(result)
