"""The Stein methods: their kernel, their particles and the subspace of projected SVN."""

import pytest
import torch
from problems import create_line_task, predict_line
from scipy import stats
from torch.distributions import Uniform
from transport_support import create_first_parameter_task, fit_converged, fit_unconverged

from sbi_cfmtr import get_task
from sbi_cfmtr.transport.stein.kernel import SteinField


def create_truncated_line_task(min_slope):
    """Create the line task with a model that returns NaN below `min_slope`."""
    return create_line_task(
        lambda theta, t: predict_line(theta, t) + 0 * (theta[:, 1:] - min_slope).sqrt()
    )


def test_newton_step_matches_autograd():
    points, scores = torch.randn(2, 6, 3).double()
    hessians = torch.rand(6, 3).double().diag_embed()
    steps = SteinField.from_particles(points, scores, bandwidth=2.0).compute_newton_step(hessians)
    for point, step in zip(points, steps, strict=True):
        sources = points.clone().requires_grad_()
        kernel = (-(sources - point).square().sum(1) / 4).exp()
        (kernel_gradients,) = torch.autograd.grad(kernel.sum(), sources)
        gradient = kernel @ scores + kernel_gradients.sum(0)
        block = (kernel[:, None, None] * hessians).sum(0) + kernel_gradients.T @ kernel_gradients
        assert torch.allclose(step, torch.linalg.solve(block, gradient))


def test_psvn_matches_field_posterior_where_svgd_reports_collapse():
    task = get_task("elliptic_linear")
    x_o = task.get_observation(3)
    mean, variance = task.exact_moments(x_o)
    result = fit_converged(task, x_o, "psvn", max_iterations=10)
    assert result.subspace.rank == 5
    assert (result.samples.mean(0) - mean).norm() < 0.15 * variance.sum().sqrt()
    assert (result.samples.var(0) - variance).norm() < 0.2 * variance.norm()
    fit_unconverged(task, x_o, "svgd", "of the variance", num_particles=32, max_iterations=60)


def test_psvn_matches_half_normal_at_prior_bound():
    task = create_first_parameter_task(Uniform(torch.zeros(100), torch.ones(100)), 1e-3)
    distances = 1e3 * (1 - fit_converged(task, [1.0], "psvn").samples[:, 0])
    assert distances.mean() == pytest.approx(stats.halfnorm.mean(), abs=0.06)
    assert distances.std() == pytest.approx(stats.halfnorm.std(), abs=0.06)


def test_sample_returns_each_particle_once(task, x_o):
    result = fit_converged(task, x_o, "svn", num_particles=100)
    assert len(torch.cat([result.sample((60,)), result.sample(40)]).unique(dim=0)) == 100
    with pytest.raises(ValueError, match="0 of 100 particles are left"):
        result.sample()


@pytest.mark.parametrize("method", ["svgd", "svn", "psvn"])
def test_particles_stay_outside_failure_region(method, x_o):
    result = fit_unconverged(create_truncated_line_task(0.6), x_o, method, max_iterations=20)
    assert result.samples[:, 1].min() > 0.6


@pytest.mark.parametrize("method", ["svn", "psvn"])
def test_particles_at_failure_boundary_are_not_converged(method, x_o):
    fit_unconverged(create_truncated_line_task(0.55), x_o, method, "where the model fails")


@pytest.mark.usefixtures("forked_workers")
def test_particles_do_not_depend_on_worker_count(task, x_o):
    serial = fit_converged(task, x_o, "psvn", num_workers=1)
    parallel = fit_converged(task, x_o, "psvn", num_workers=2)
    assert torch.allclose(serial.samples, parallel.samples, atol=1e-4)
