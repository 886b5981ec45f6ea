"""The Darcy task and its spectral solver, against closed forms and independent solvers."""

from importlib.util import find_spec

import pytest
import torch
from darcy_cases import (
    KAPPA_REFERENCE,
    KAPPA_SIGMA_W,
    THETA_CASES,
    compute_log_kappa,
    compute_max_error,
    compute_relative_errors,
)
from sbi_cfmtr_simulators.darcy import spectral
from sbi_cfmtr_simulators.darcy.field import KarhunenLoeve, compute_boundary_pressure
from sbi_cfmtr_simulators.darcy.galerkin import GalerkinSpace, evaluate_legendre

from sbi_cfmtr import get_task


def compute_pressure(order, log_kappa_function, boundary_function, points):
    space = GalerkinSpace(order, order, torch.float64, torch.device("cpu"))
    log_kappa = log_kappa_function(space.points)[:, None]
    series = space.compute_series(log_kappa, boundary_function(space.y)[None])[0]
    basis = evaluate_legendre(points.double(), order)
    return ((basis[:, 0] @ series) * basis[:, 1]).sum(1)


def test_field_and_pressure_match_independent_solver():
    task = get_task("darcy")
    assert compute_max_error(task) < 2e-4
    for case in THETA_CASES:
        field = task.field(torch.tensor([case["theta"]]), torch.tensor([case["x"], case["y"]]).T)
        assert torch.allclose(field[0], torch.tensor(case["log_kappa"]), atol=1e-5)


@pytest.mark.parametrize("case", KAPPA_REFERENCE["cases"])
def test_pressure_for_fixed_kappa_matches_firedrake(case):
    centers = torch.tensor([case["e1"], case["e2"]])
    points = torch.tensor(KAPPA_REFERENCE["points"])
    actual = compute_pressure(
        32,
        compute_log_kappa,
        lambda y: compute_boundary_pressure(y, centers, KAPPA_SIGMA_W),
        points,
    )
    assert torch.allclose(actual.float(), torch.tensor(case["u"]), atol=5e-5)


def test_convergence_is_exponential_for_smooth_solution():
    # With κ = exp(ax), exp(rx) cos(πy) is a solution if r² + ar = π².
    a = 3.0
    r = (-a + (a**2 + 4 * torch.pi**2) ** 0.5) / 2
    points = torch.rand(200, 2, dtype=torch.float64)
    expected = (r * points[:, 0]).exp() * (torch.pi * points[:, 1]).cos()

    def compute_boundary_values(y):
        return torch.outer(y.new_tensor([0, r]).exp(), (torch.pi * y).cos())

    def compute_error(order):
        actual = compute_pressure(order, lambda xy: a * xy[:, 0], compute_boundary_values, points)
        return (actual - expected).norm()

    errors = torch.stack([compute_error(order) for order in (4, 6, 8, 10, 12)])
    assert (errors[:-1] / errors[1:] > 25).all()
    assert errors[-1] < 1e-6


def test_modes_reproduce_kernel():
    points = torch.rand(30, 2, dtype=torch.float64)
    modes = KarhunenLoeve(300, 0.2, 2.0).evaluate_modes(points)
    kernel = 2.0 * torch.exp(-torch.cdist(points, points).square() / (2 * 0.2**2))
    assert torch.allclose(modes @ modes.T, kernel, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"sigma_w": 0.0025}, {"variance": 6.0}, {"length_scale": 0.1, "num_modes": 100}],
    ids=str,
)
def test_adaptive_order_meets_tolerance(settings):
    task = get_task("darcy", **settings)
    reference_task = get_task("darcy", **settings, tolerance=1.0)
    reference_task.solver.orders = [(72, 96)]
    theta = task.get_prior().sample((12,))
    assert compute_relative_errors(task, reference_task, theta).max() < 1e-3


def test_unreachable_tolerance_is_rejected(monkeypatch):
    with pytest.raises(ValueError, match="cannot reach"):
        get_task("darcy", sigma_w=1e-6)
    monkeypatch.setattr(spectral, "MAX_ORDER", 20)  # This leaves two inexpensive levels.
    with pytest.raises(ValueError, match="cannot reach"):
        get_task("darcy", tolerance=1e-9).get_data(1)


def test_unresolved_solution_far_in_tail_fails_alone(monkeypatch):
    monkeypatch.setattr(spectral, "MAX_ORDER", 20)
    task = get_task("darcy")
    theta = torch.stack([torch.zeros(16), torch.full((16,), 8.0)])
    pressure = task.forward(theta, task.sample_design(1, 3)[0])
    assert pressure[0].isfinite().all() and pressure[1].isnan().all()


def test_sensor_outside_unit_square_is_rejected():
    with pytest.raises(ValueError, match="unit square"):
        get_task("darcy").forward(torch.zeros(16), [[1.2, 0.5, 0.5, 0.5]])


def test_gradients_pass_gradcheck():
    task = get_task("darcy")
    theta = torch.randn(2, 16, dtype=torch.float64, requires_grad=True)
    design = torch.rand(2, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(task.forward, (theta, design))
    assert torch.autograd.gradgradcheck(task.forward, (theta, design), fast_mode=True)


def test_prediction_is_independent_of_batch():
    task = get_task("darcy")
    theta = torch.randn(400, 16)
    design = torch.rand(400, 2, 4)
    batched = task.forward(theta, design)
    for index in (0, 399):
        unbatched = task.forward(theta[index], design[index, 1:])[0]
        assert torch.allclose(unbatched, batched[index, 1:], atol=1e-4)


def test_posterior_fields_are_moments_over_draws():
    task = get_task("darcy")
    theta = torch.randn(300, 16)
    x_o = task.get_observation(5)
    fields = task.fields(theta, x_o[0, 2:4])
    summaries = task.posterior_fields(theta, x_o)
    for name in ("kappa", "pressure"):
        assert torch.allclose(summaries[name].mean, fields[name].mean(0), atol=1e-3)
        assert torch.allclose(summaries[name].sd, fields[name].std(0), rtol=5e-3, atol=1e-3)
    left_pressure = torch.exp(-((torch.linspace(0, 1, 64) - x_o[0, 2]) ** 2) / 2)
    assert torch.allclose(summaries["pressure"].mean[0], left_pressure, atol=1e-3)


@pytest.mark.skipif(find_spec("firedrake") is not None, reason="Firedrake is installed")
def test_missing_firedrake_error_names_install_command():
    with pytest.raises(ImportError, match="make firedrake-env"):
        get_task("darcy", backend="firedrake")
