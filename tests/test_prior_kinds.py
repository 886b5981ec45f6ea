"""Fixed parameters, constraints, simplices and named priors, through each kind of posterior."""

import math

import pytest
import torch
from prior_cases import CASES, assert_draws_match_grid, assert_result_matches_grid, create_task
from problems import train_posterior
from scipy import stats
from torch.distributions import Dirichlet, Normal, Uniform
from transport_support import fit_converged

from sbi_cfmtr import check_calibration, load_posterior, rank_designs, sample_posterior
from sbi_cfmtr.diagnostics.prior_conflict import compare_with_prior
from sbi_cfmtr.numerics.random import RandomStream

UNIT = Uniform(0.0, 1.0)
MIXED_PRIOR = {("p", "q"): Dirichlet(torch.tensor([2.0, 3.0])), "k": 0.1, "a": stats.beta(2, 2)}


def create_mixed_task():
    return create_task(MIXED_PRIOR, constraint=lambda theta: theta[:, 0] < theta[:, 3])


@pytest.fixture(scope="module")
def mixed_posterior():
    return train_posterior(create_mixed_task(), 200, 10)


@pytest.mark.parametrize("kind", CASES)
def test_exact_posterior_matches_grid(kind, x_o):
    task, grid = CASES[kind]()
    assert_result_matches_grid(sample_posterior(task, x_o, seed=0), grid, x_o)


@pytest.mark.parametrize("kind", ["scipy", "fixed", "simplex"])
def test_stein_particles_match_grid(kind, x_o):
    task, grid = CASES[kind]()
    assert_draws_match_grid(fit_converged(task, x_o, "svn").samples, grid, x_o, tolerance=0.15)


def test_mapping_names_parameters():
    simplex = stats.dirichlet([1, 1])
    task = create_task({"a": UNIT, "w": simplex, ("u", "v"): simplex, "n": 5_364_500})
    assert task.parameter_names == ("a", "w_0", "w_1", "u", "v", "n")
    assert task.dtype == torch.float32
    with pytest.raises(ValueError, match="Omit parameter_names"):
        create_task({"a": UNIT, "b": UNIT}, parameter_names=["b", "a"])
    with pytest.raises(ValueError, match="tuple of 2 names"):
        create_task({("u", "v", "w"): simplex})
    with pytest.raises(TypeError, match="at least one parameter needs a distribution"):
        create_task({"a": 1, "b": 2})


def test_fixed_value_that_float32_rounds_selects_float64():
    task = create_task([UNIT, UNIT, 2451545.3])
    assert task.sample_prior(1)[0, 2].item() == 2451545.3


def test_constrained_density_is_renormalized():
    prior = create_task(3 * [UNIT], constraint=lambda theta: (theta.diff() > 0).all(1)).get_prior()
    log_prob = prior.log_prob(torch.tensor([[0.1, 0.2, 0.3], [0.2, 0.1, 0.3]]))
    assert log_prob.tolist() == pytest.approx([math.log(6), -math.inf], abs=0.012)
    assert prior.sample((4000,)).mean(0).tolist() == pytest.approx([0.25, 0.5, 0.75], abs=0.02)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (lambda theta: theta.sum(1) == 1, "allows [0-9] of .* at least 0.1%"),
        (lambda theta: theta[:, 0] - theta[:, 1], "booleans"),
        (lambda theta: theta[0] < theta[1], "booleans"),
        (lambda theta: theta[:, 0] < theta[:, 1].mean(), "each row of theta separately"),
    ],
)
def test_invalid_constraint_is_rejected(constraint, message):
    with pytest.raises(ValueError, match=message):
        create_task([UNIT, Normal(0.5, 1.0)], constraint=constraint)


def test_network_density_integrates_to_one_over_free_parameters(mixed_posterior, x_o):
    midpoints = (torch.arange(40) + 0.5) / 40
    p, a = torch.cartesian_prod(midpoints, midpoints + 1e-3).T
    theta = torch.stack([p, 1 - p, torch.full_like(p, 0.1), a], 1)
    # The constraint halves the cells on the diagonal.
    areas = torch.where((a - p).abs() < 0.01, 0.5, 1.0) / len(theta)
    assert mixed_posterior.log_prob(theta, x_o).exp() @ areas == pytest.approx(1, abs=0.04)
    outside = [[0.2, 0.7, 0.1, 0.5], [0.2, 0.8, 0.11, 0.5], [0.2, 0.8, 0.1, 0.1]]
    assert mixed_posterior.log_prob(outside, x_o).isneginf().all()


def test_network_draws_and_map_lie_in_support(mixed_posterior, x_o):
    draws = mixed_posterior.sample((200,), x_o, seed=0)
    p, q, k, a = torch.cat([draws, mixed_posterior.map(x_o, num_iter=2)]).T
    assert torch.allclose(p + q, torch.ones(())) and (k == 0.1).all() and (p < a).all()


def test_diagnostics_skip_fixed_parameter(mixed_posterior, x_o):
    task = create_mixed_task()
    calibration = check_calibration(mixed_posterior, task, 100, 100, seed=0)
    assert calibration.parameter_names == ("p", "q", "a")
    assert calibration.table.drop(columns="verdict").notna().all(axis=None)
    draws = task.sample_prior(500)[:, None]
    comparison = compare_with_prior(task.normalizer, draws, RandomStream(0))
    assert not comparison.is_at_edge.any()
    assert comparison.is_uninformed.tolist() == [True, True, False, True]
    with pytest.raises(ValueError, match="'k', which the prior fixes"):
        rank_designs(mixed_posterior, task, parameters="k")


def test_model_file_needs_same_constraint(mixed_posterior, x_o):
    mixed_posterior.save("model")
    loaded = load_posterior("model", create_mixed_task().get_prior())
    assert torch.equal(loaded.sample((9,), x_o, seed=0), mixed_posterior.sample((9,), x_o, seed=0))
    with pytest.raises(ValueError, match=r"constraint.*task\.get_prior"):
        load_posterior("model")
    with pytest.raises(ValueError, match="not the one"):
        load_posterior("model", MIXED_PRIOR)
