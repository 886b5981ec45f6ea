"""A transport result is either correct or not `converged`, on problems with known posteriors."""

import numpy as np
import pytest
import torch
from torch.distributions import Gamma, Normal
from transport_support import create_first_parameter_task, fit_converged, fit_unconverged

from sbi_cfmtr import GaussianNoise, Task
from sbi_cfmtr.numerics.optimization import maximize_batch
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.sampling.target import Target
from sbi_cfmtr.transport import fitting
from sbi_cfmtr.transport.maps.composition import ComposedMap
from sbi_cfmtr.transport.maps.tempering import MapIterate
from sbi_cfmtr.transport.maps.triangular import TriangularMap
from sbi_cfmtr.transport.verification.comparison import describe_discrepancy
from sbi_cfmtr.transport.verification.nested_modes import has_nested_mode

#: P(θ > 0) for θ ~ N(0.3, 1), given θ² = 1.
POSITIVE_MASS = 1 / (1 + np.exp(-0.6))


def create_square_task(dim):
    return create_first_parameter_task(Normal(torch.full((dim,), 0.3), 1.0), 0.02, torch.square)


def create_cell_problem(dim, noise_sd):
    """Return a task that measures each of `dim` standard normal cells once, and its data."""

    def predict(theta, design):
        return theta.gather(1, design[..., 0].long())

    prior = Normal(torch.zeros(dim), 1.0)
    task = Task(prior, predict, torch.arange(dim), GaussianNoise(noise_sd), num_rows=dim)
    measured = torch.randn(dim) * (1 + noise_sd**2) ** 0.5
    return task, torch.stack([torch.arange(dim), measured], 1)


def test_psvn_mean_reflects_many_weak_measurements():
    task, x_o = create_cell_problem(2000, noise_sd=6.0)
    result = fit_converged(task, x_o, "psvn")
    norm = float(x_o[:, 1].norm())
    projections = result.samples @ x_o[:, 1] / norm
    assert result.subspace.kl_bound < 1
    assert projections.mean() == pytest.approx(norm / 37, abs=0.2)
    assert projections.std() == pytest.approx((36 / 37) ** 0.5, abs=0.12)


def test_psvn_reports_variance_error_outside_subspace():
    task, x_o = create_cell_problem(200, noise_sd=2.0)
    result = fit_unconverged(task, x_o, "psvn", "directions kept", subspace=0.5)
    assert result.subspace.rank < 10 and result.subspace.kl_bound > 1


def test_psvn_reports_rank_that_omits_informed_direction(task, x_o):
    fit_unconverged(task, x_o, "psvn", "more than the 1 directions", subspace=1)


def test_psvn_reports_non_normal_prior_outside_subspace():
    task = create_first_parameter_task(Gamma(torch.ones(100), 1.0), 0.1)
    fit_unconverged(task, [1.0], "psvn", "directions kept", max_iterations=3)


@pytest.mark.parametrize("dim", [1, 300])
def test_psvn_reports_second_mode(dim):
    fit_unconverged(create_square_task(dim), [1.0], "psvn", "optimization finds 2")


def create_nested_log_likelihood(measured, wide_sd):
    """Return the likelihood of 8 parameters whose noise has the sd 0.05 or `wide_sd`, with the
    weights that give both modes equal mass under a standard normal prior."""
    sds = torch.tensor([[0.05], [wide_sd]])
    log_weights = -8 * Normal(0.0, (1 + sds[:, 0] ** 2).sqrt()).log_prob(torch.tensor(measured))

    def compute_log_likelihood(theta):
        log_probs = Normal(measured, sds).log_prob(theta[:, None, :8]).sum(2)
        return (log_weights + log_probs).logsumexp(1)

    return compute_log_likelihood


@pytest.mark.parametrize(("dim", "reason"), [(8, "differs"), (100, "narrower mode")])
def test_psvn_reports_nested_narrow_mode(dim, reason):
    compute_log_likelihood = create_nested_log_likelihood(0.7, wide_sd=1.0)
    upper_bound = compute_log_likelihood(torch.full((1, 8), 0.7)) + 5

    def predict(theta, design):
        return (2 * (upper_bound - compute_log_likelihood(theta))).sqrt()[:, None]

    task = Task(Normal(torch.zeros(dim), 1.0), predict, None, GaussianNoise(1.0), num_rows=1)
    fit_unconverged(task, [0.0], "psvn", reason)


@pytest.mark.parametrize(("wide_sd", "expected"), [(1.0, True), (0.05, False)])
def test_nested_mode_search_detects_wide_mode_around_narrow_mode(wide_sd, expected):
    normalizer = create_first_parameter_task(Normal(torch.zeros(8), 1.0), 1.0).normalizer
    log_likelihood = create_nested_log_likelihood(0.0, wide_sd)
    with Target(normalizer, log_likelihood, stream=RandomStream(0)) as target:
        assert has_nested_mode(target, torch.zeros(8).double(), torch.tensor(0.0)) == expected


def test_svn_mode_weights_match_closed_form():
    result = fit_converged(create_square_task(1), [1.0], "svn")
    assert (result.samples > 0).float().mean() == pytest.approx(POSITIVE_MASS, abs=0.05)


@pytest.mark.parametrize(("method", "dim"), [("triangular", 1), ("lazy", 100)])
def test_map_missed_mass_equals_mass_of_omitted_mode(method, dim, monkeypatch):
    # Whether the fit misses a mode depends on the seed, so it is replaced by θ ~ N(1, 0.01²).
    layer = TriangularMap.create_identity(1).shift_coefficients(torch.tensor([0.7, np.log(0.01)]))
    q = ComposedMap.create_identity(dim).append_layer(torch.eye(dim, 1).double(), layer)
    monkeypatch.setattr(fitting, "iterate_map", lambda target, settings: [MapIterate(q, 0.0, 0.0)])
    result = fit_unconverged(create_square_task(dim), [1.0], method, "missed mass", num_points=300)
    assert result.variance_diagnostic < 0.01
    assert result.missed_mass == pytest.approx(1 - POSITIVE_MASS, abs=0.03)


def test_psvn_reports_light_tails_under_theta_dependent_noise():
    def predict(theta, design):
        return theta[:, :1].expand(-1, 2)

    noise = GaussianNoise(lambda theta: (2 * theta[:, 1] - 2).exp())
    task = Task(Normal(torch.zeros(100), 1.0), predict, None, noise, num_rows=2)
    # The particles are stationary at a standard deviation of 0.06; quadrature gives 0.13.
    fit_unconverged(task, [0.5, 0.55], "psvn", "sample_reference")


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda x: x + 0.4, "mean"),
        (lambda x: 0.7 * x, "standard deviation differs"),
        (torch.sign, "cumulative"),
    ],
)
def test_discrepancy_names_differing_statistic(transform, expected):
    particles, reference = torch.randn(4500, 3).double().tensor_split([500])
    weights = (-1.5 * reference[:, 0] ** 2).softmax(0)
    reference[:, 0] *= 2  # Its weighted distribution is standard normal too.
    assert describe_discrepancy(particles, reference, weights, variance_ratio=1.0) is None
    assert expected in describe_discrepancy(
        transform(particles), reference, weights, variance_ratio=1.0
    )


def test_discrepancy_detects_incorrect_mode_weight():
    def sample_modes(count, positive_mass):
        return (torch.arange(count) < positive_mass * count)[:, None] + 0.01 * torch.randn(count, 1)

    reference = sample_modes(2000, 0.65).double()
    weights = torch.full((2000,), 1 / 2000).double()
    accurate, inaccurate = (
        describe_discrepancy(sample_modes(100, mass).double(), reference, weights, variance_ratio=1)
        for mass in (0.63, 0.57)
    )
    assert accurate is None
    assert inaccurate == "the probability of a mode differs by 0.08"


def test_maximize_batch_converges_within_basin_of_each_start():
    def compute_value_and_gradient(points):
        first, second = points.T
        values = -100 * (first**2 - 1) ** 2 - 1e4 * (second - first) ** 2
        coupling = 2e4 * (second - first)
        return values, torch.stack([coupling - 400 * first * (first**2 - 1), -coupling], 1)

    starts = torch.tensor([[2.0, 1.5], [-0.4, -0.6], [1.0, 1.0]], dtype=torch.float64)
    maxima, values = maximize_batch(
        compute_value_and_gradient, starts, torch.clone, max_step_norm=0.3
    )
    assert torch.allclose(maxima, starts.sign(), atol=0.01)
    assert values.min() > -0.02
