"""The flow's solvers and densities, against finer solvers and numerical derivatives."""

import copy
from functools import partial

import pytest
import torch

from sbi_cfmtr import Architecture, SetPosterior, get_task, load_posterior
from sbi_cfmtr.data.sets import Sets
from sbi_cfmtr.flow.density import Flow
from sbi_cfmtr.flow.estimator import SetFlowEstimator
from sbi_cfmtr.flow.folded_field import FoldedField
from sbi_cfmtr.flow.solvers import Solvers, create_time_grid
from sbi_cfmtr.flow.velocity import PATH_ANGLE
from sbi_cfmtr.numerics.random import RandomStream


def create_two_step_tableau():
    """Return the tableau that equals two midpoint steps toward noise."""
    grid = create_time_grid(2, to_noise=True)
    first_angle, second_angle = (torch.tensor(grid).diff() * PATH_ANGLE).tolist()
    return [
        [0.0, first_angle / 2],
        [grid[1] / 2, 0.0, first_angle],
        [grid[1], 0.0, first_angle, second_angle / 2],
        [(1 + grid[1]) / 2, 0.0, first_angle, 0.0, second_angle],
    ]


def test_midpoint_solver_matches_adaptive_solver(seir_posterior):
    x = get_task("seir").get_observation(6)
    expected_draws = seir_posterior.sample((300,), x=x, seed=0, solver="adaptive")
    draws = seir_posterior.sample((300,), x=x, seed=0)
    assert ((draws - expected_draws) / expected_draws.std(0)).square().mean().sqrt() < 0.1
    expected = seir_posterior.log_prob(expected_draws, x=x, solver="adaptive")
    errors = {
        solver: (seir_posterior.log_prob(expected_draws, x, solver=solver) - expected).abs().mean()
        for solver in (None, 8, 16)
    }
    assert errors[None] < 0.05
    assert errors[16] < errors[8] / 2.5  # The midpoint rule has order two.


@pytest.mark.analysis
def test_fitted_tableaus_match_adaptive_solver_with_fewer_evaluations(seir_posterior):
    task = get_task("seir")
    estimator = copy.deepcopy(seir_posterior.estimator)
    estimator.calibrate_solver(task.get_data(64)[1], fit=True, stream=RandomStream(None))
    assert len(estimator.solvers.sampling) < 2 * seir_posterior.estimator.solvers.sampling
    SetPosterior(estimator).save("model")
    posterior = load_posterior("model").set_default_x(task.get_observation(7))
    draws = posterior.sample((300,), seed=0)
    expected_draws = posterior.sample((300,), seed=0, solver="adaptive")
    assert ((draws - expected_draws) / expected_draws.std(0)).abs().mean() < 0.04
    expected = posterior.log_prob(expected_draws, solver="adaptive")
    errors = posterior.log_prob(expected_draws) - expected
    assert errors.mean().abs() < 0.02
    assert errors.abs().mean() < 0.06  # Twice the documented error of a fully trained network.


def test_calibration_of_straight_flow_skips_fine_reference(posterior, task, monkeypatch):
    estimator = copy.deepcopy(posterior.estimator)
    estimator.apply_scale(0.0)
    evaluations = []
    evaluate_field = FoldedField.__call__

    def record_evaluation(*args, **kwargs):
        evaluations.append(None)
        return evaluate_field(*args, **kwargs)

    monkeypatch.setattr(FoldedField, "__call__", record_evaluation)
    estimator.calibrate_solver(task.get_data(8)[1], fit=False, stream=RandomStream(0))
    assert estimator.solvers == Solvers(2, 2)
    assert 0 < len(evaluations) < 50  # One integration on the fine grid has 96.


def test_density_solver_replaces_coarse_solver_at_invalid_points(seir_posterior, monkeypatch):
    estimator = seir_posterior.estimator
    sets = Sets.from_padded(get_task("seir").get_data(6)[1])
    gaussian = estimator.encode(sets.to_padded(), padded=True).gaussian
    tail_points = gaussian.from_whitened(1.5 * torch.randn(6, 100, 6))
    draws = Flow(estimator, sets, 16).sample(torch.randn(6, 100, 6))
    z = torch.cat([tail_points, draws], 1)
    fine_log_prob = Flow(estimator, sets, 16).log_prob(z)
    coarse_log_prob = Flow(estimator, sets, 2).log_prob(z)

    monkeypatch.setattr(estimator, "solvers", Solvers(8, 16, create_two_step_tableau()))
    log_prob = Flow(estimator, sets).log_prob(z)
    is_coarse = (log_prob - coarse_log_prob).abs() < 1e-2
    is_fine = (log_prob - fine_log_prob).abs() < 1e-2
    assert (is_coarse | is_fine).all()
    assert is_coarse[:, 100:].float().mean() > 0.8
    is_overestimated = coarse_log_prob > fine_log_prob + 5
    assert is_overestimated.sum() > 5
    assert is_fine[is_overestimated].float().mean() > 0.9


def test_sample_and_log_prob_uses_determinant_of_discrete_map(seir_posterior):
    sets = seir_posterior.schema.parse_observation(get_task("seir").get_observation(6))
    flow = Flow(seir_posterior.estimator, sets, 2)
    noise = torch.randn(1, 1, 6)
    step = 1e-2 * torch.eye(6)
    z, log_prob = flow.sample_and_log_prob(torch.cat([noise, noise + step, noise - step], 1))
    log_det = ((z[0, 1:7] - z[0, 7:]) / 2e-2).slogdet()[1]
    expected = torch.distributions.Normal(0, 1).log_prob(noise).sum() - log_det
    assert float(log_prob[0, 0]) == pytest.approx(float(expected), abs=0.03)


@pytest.mark.parametrize(("width", "depth"), [(1, 1), (7, 1), (16, 3)])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_folded_field_equals_network_and_its_derivatives(
    seir_posterior, width, depth, requires_grad
):
    trained = seir_posterior.estimator
    x = get_task("seir").get_data(3)[1]
    architecture = Architecture(width=width, depth=depth)
    estimator = SetFlowEstimator(
        trained.normalizer, trained.metadata, Sets.from_padded(x), architecture
    ).eval()
    estimator.requires_grad_(False).net.readout.normal_()
    condition = estimator.encode(x, padded=True)
    field = FoldedField(estimator.net, condition)
    u = torch.randn(3, 20, 6, requires_grad=requires_grad)
    tangents = torch.randn(3, 2, 20, 6)
    t = torch.tensor(0.3)
    velocity, derivatives = field.propagate_tangents(u, tangents, t, mixed_precision=False)
    expected_velocity, expected_derivatives = torch.autograd.functional.jvp(
        lambda u: estimator.net(u, t, condition), u, tangents[:, 1]
    )
    assert expected_derivatives.abs().mean() > 1e-3
    assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
    assert_close((velocity, field(u, t)), (expected_velocity, expected_velocity))
    assert_close(derivatives[:, 1], expected_derivatives)
    if requires_grad:
        (gradient,) = torch.autograd.grad(field(u, t).sum(), u)
        assert_close((gradient * tangents[:, 1]).sum(-1), expected_derivatives.sum(-1))
