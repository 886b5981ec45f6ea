"""Triangular and lazy maps: their density, their basis, their diagnostics and `MapPosterior`."""

import pytest
import torch
from problems import assert_close_to, compute_line_posterior
from torch.distributions import Normal, Uniform
from transport_problems import compute_lag, create_rotated_banana, create_stochastic_volatility
from transport_support import create_first_parameter_task, fit_converged, fit_unconverged

from sbi_cfmtr import check_observation, refine
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.transport.maps.composition import ComposedMap
from sbi_cfmtr.transport.maps.terms import list_full_basis
from sbi_cfmtr.transport.maps.triangular import TriangularMap


@pytest.mark.parametrize("seed", range(4))
def test_composed_map_density_matches_jacobian(seed):
    torch.manual_seed(seed)
    q = ComposedMap.create_identity(4)
    for rank in (3, 1, 2):
        directions = torch.linalg.qr(torch.randn(4, rank).double()).Q
        q = q.append_layer(directions, TriangularMap.create_identity(rank, order=4))
    q = q.shift_coefficients(0.1 * torch.randn_like(q.coefficients))
    noise = torch.randn(20, 4).double()
    z, log_q = q.transform_noise(noise)
    jacobians = torch.autograd.functional.jacobian(
        lambda points: q.transform_noise(points)[0].sum(0), noise
    ).transpose(0, 1)
    noise_log_prob = Normal(0.0, 1.0).log_prob(noise).sum(1)
    assert torch.allclose(log_q, noise_log_prob - jacobians.logdet(), atol=1e-3)
    assert torch.allclose(log_q, q.log_prob(z), atol=1e-3)
    assert not q.log_prob(1e4 * noise).isnan().any()


@pytest.mark.analysis
def test_rank_one_layers_fit_banana_and_affine_map_does_not():
    task, x_o = create_rotated_banana(0.7)
    result = fit_converged(task, x_o, "lazy", rank=1, tolerance=0.05)
    theta = result.sample((5000,))
    log_joint = task.log_likelihood(theta, x_o) + task.get_prior().log_prob(theta)
    kl_divergence = (result.log_prob(theta) - log_joint).mean()  # The evidence is 1.
    assert -0.005 < kl_divergence < 0.05
    affine = fit_unconverged(task, x_o, "triangular", "refine", order=1)
    assert affine.variance_diagnostic > 0.15 and affine.missed_mass > 0.02


def test_map_diagnostics_match_closed_form():
    # The identity meets the tolerance, so the map is N(0, 1) for the posterior N(0.05, 1 / 1.01).
    result = fit_converged(create_first_parameter_task(Normal(0.0, 1.0), 10.0), [5.0], "triangular")
    assert result.iterations == 0
    assert result.variance_diagnostic == pytest.approx((0.05**2 + 0.01**2 / 2) / 2, rel=0.05)
    assert result.trace_diagnostic == pytest.approx((0.05**2 + 0.01**2) / 2, rel=0.05)


@pytest.mark.analysis
def test_adaptive_basis_is_sparse_for_markov_chain():
    task, x_o = create_stochastic_volatility(8, seed=1)
    q = fit_converged(task, x_o, "triangular", tolerance=1e-3).transport
    (layer,) = q.layers
    lags = [compute_lag(term.component, term.inputs) for term in layer.terms]
    assert len(layer.terms) < len(list_full_basis(8, order=3)) / 5
    assert sum(lag <= 1 for lag in lags) > 0.7 * len(lags)
    z, log_q = q.sample_and_log_prob(100, RandomStream(0))
    assert torch.allclose(q.log_prob(z), log_q, atol=1e-3)


@pytest.mark.parametrize("method", ["triangular", "lazy"])
def test_refine_corrects_unconverged_map(method, task, x_o):
    exact = refine(fit_unconverged(task, x_o, method, max_iterations=1), task, seed=0)
    expected, log_evidence = compute_line_posterior(x_o)
    assert_close_to(exact.samples, expected, mean=0.1, sd=0.07)
    assert exact.log_evidence == pytest.approx(log_evidence, abs=0.08)


@pytest.fixture(scope="module")
def bounded_map():
    return fit_converged(create_first_parameter_task(Uniform(0.0, 1.0), 0.2), [0.1], "triangular")


def test_map_density_is_normalized_under_bounded_prior(bounded_map):
    grid = torch.linspace(-0.5, 1.5, 4000)[:, None]
    assert bounded_map.log_prob(grid).exp().sum() / 2000 == pytest.approx(1, abs=0.01)


def test_map_sample_supports_scalar_and_empty_shapes(bounded_map):
    assert bounded_map.sample().shape == (1,)
    assert bounded_map.sample((0,)).shape == (0, 1)


def test_map_sample_accepts_only_fitted_set(bounded_map):
    expected = bounded_map.sample((2, 3), seed=1)
    assert torch.equal(bounded_map.sample((2, 3), [0.1], seed=1), expected)
    with pytest.raises(ValueError, match="another set"):
        bounded_map.sample((1,), [0.5])


def test_map_rejects_operations_of_amortized_posterior(bounded_map):
    with pytest.raises(NotImplementedError, match="to_arviz"):
        bounded_map.save("map")
    with pytest.raises(NotImplementedError, match="FMPE_Transformer"):
        bounded_map.sample_batched((1,), [[0.1]])
    with pytest.raises(TypeError, match="FMPE_Transformer"):
        check_observation(bounded_map, bounded_map.problem.task, [0.1])


def test_map_potential_tracks_gradients_on_request_under_no_grad():
    task = create_first_parameter_task(Normal(0.0, 1.0), 10.0)
    with torch.inference_mode():
        result = fit_converged(task, [5.0], "triangular", num_points=300)  # The identity suffices.
    theta = torch.tensor([[0.7]], requires_grad=True)
    with torch.no_grad():
        values = [
            function(theta, track_gradients=True)
            for function in (result.potential_fn, result.log_prob)
        ]
        assert not result.potential_fn(theta).requires_grad
    for value in values:
        assert torch.autograd.grad(value, theta)[0].item() == pytest.approx(-0.7, abs=1e-4)
