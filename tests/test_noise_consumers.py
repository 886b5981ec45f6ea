"""Censored, binomial and per-column noise in the network, surrogates, design and diagnostics."""

import math

import numpy as np
import pytest
import torch
from noise_problems import create_task, measure_errors
from problems import create_trainer_from_task, train_posterior
from scipy import integrate, special, stats
from torch.distributions import Normal

from sbi_cfmtr import (
    BinomialNoise,
    CensoredNoise,
    GaussianNoise,
    Task,
    load_posterior,
    sample_posterior,
)
from sbi_cfmtr.design.information_gain import estimate_gain_from_likelihood
from sbi_cfmtr.diagnostics.fixed_design import parse_template
from sbi_cfmtr.diagnostics.misspecification import compute_likelihood_p_value
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.problem.derivatives import compute_derivatives
from sbi_cfmtr.problem.predictive import create_predictive
from sbi_cfmtr.surrogates.regression_network import RegressionNetwork, fit_output_scale

#: A grid of the standard normal prior, and the probability of each point.
LEVELS = np.linspace(-7, 7, 701)
LEVEL_WEIGHTS = special.softmax(-(LEVELS**2) / 2)


def create_scalar_task(noise, link=torch.clone):
    """Create a task whose one design column, `setting`, affects only the noise."""
    return Task(
        [Normal(0.0, 1.0)],
        lambda theta, design: link(theta).expand(-1, design.shape[1]),
        torch.arange(1.0, 41.0)[:, None],
        noise,
        num_rows=(1, 4),
        design_names=["setting"],
    )


def test_network_flags_censored_cells_also_after_loading(tmp_path):
    task = create_task(["row_limit", "binomial", "fixed_limits"])
    train_posterior(task, 50, 1).save(tmp_path / "model")
    posterior = load_posterior(tmp_path / "model")
    design = [0.5, 0.3, 10, 0.7]
    rows = [[*design, 0.7, 3, 2.0], [*design, 0.700001, 3, 1.99999], [*design, math.nan, 3, 0.75]]
    features = posterior.estimator.embedding_net.features(torch.tensor([rows]))
    assert features[0, :, -2:].tolist() == [[-1, 1], [0, 0], [0, -1]]


def test_trainer_rejects_simulations_with_other_limits():
    first, second = (create_scalar_task(CensoredNoise(GaussianNoise(1), limit)) for limit in (0, 1))
    dataset = create_trainer_from_task(first, 20, seed=0)._dataset
    with pytest.raises(ValueError, match="censoring limits"):
        dataset.add_simulations(second, dataset.task_parts[0].simulations, 1)


def test_design_without_measurements_is_a_template_for_censored_noise():
    schema = create_task(["row_limit"]).schema
    assert parse_template([[0.5, 0.3, 10, 0.75]], schema).rows[0, -1] == 0.75


def test_output_scale_bounds_each_column_and_ignores_censoring():
    task = create_task(["binomial", "fixed_limits", "censored_count"])
    torch.manual_seed(0)
    theta = task.sample_prior(40)
    design = task.sample_design(40, 5)
    values = task.forward(theta, design).double()
    scale = fit_output_scale(task, values, theta, design)
    weights = RegressionNetwork(3, design[0], scale, 4, 1).state_dict()
    scale = RegressionNetwork.from_weights(weights, 3, 4).output_scale
    assert torch.allclose(scale.decode_outputs(scale.encode_values(values)), values)
    low, high = scale.decode_outputs(torch.tensor([[-1e3], [1e3]]).double()).float()
    assert 0 < low[0] < high[0] < 1 and low[1] < 0 < low[2]
    # A step of one weight is worth one sd of the uncensored noise.
    step = 1e-6 / scale.compute_weights(task, values, theta, design)
    changes = (scale.decode_outputs(scale.encode_values(values) + step) - values) / 1e-6
    binomial_sd = (values[..., 0] * (1 - values[..., 0]) / design[..., 2]).sqrt()
    assert torch.allclose(changes[..., 0], binomial_sd, rtol=0.02)
    assert changes[..., 1].numpy() == pytest.approx(0.3, rel=1e-4)


def test_local_surrogate_matches_grid_with_mixed_columns():
    names = ["binomial", "fixed_limits"]
    task = create_task(names)
    x_o = torch.tensor([[0.1, 0.3, 20, 1, 20, math.nan], [0.9, 0.3, 7, 1, 6, 0.75]])
    result = sample_posterior(task, x_o, seed=0, surrogate=True)
    assert result.method == "surrogate"
    assert max(measure_errors(task, x_o, name, result.samples).max() for name in names) < 0.1


def estimate_gain(task, setting):
    theta = torch.special.ndtri((torch.arange(8192) + 0.5) / 8192)[:, None]
    candidate = torch.tensor([setting])
    prediction = task.forward(theta, candidate[None])[:, 0]
    return estimate_gain_from_likelihood(task, theta, candidate, prediction, seed=0).gain


def compute_information_terms(likelihood):
    """Return each outcome's term of the mutual information, from (levels, outcomes) likelihoods."""
    return LEVEL_WEIGHTS @ special.rel_entr(likelihood, LEVEL_WEIGHTS @ likelihood)


@pytest.mark.parametrize("limit", [-0.1, 1.3])
def test_gain_includes_the_point_mass_of_a_limit(limit):
    noise = stats.norm(LEVELS[:, None], 0.3)
    outcomes = np.linspace(limit, 6, 400)
    expected = integrate.trapezoid(compute_information_terms(noise.pdf(outcomes)), outcomes)
    expected += compute_information_terms(noise.cdf(limit))[0]
    task = create_scalar_task(CensoredNoise(GaussianNoise(0.3), lower="setting"))
    assert estimate_gain(task, limit) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("trials", "offset"), [(1.0, 0), (12.0, 0), (1e7, -15)])
def test_binomial_gain_matches_sum_over_outcomes(trials, offset):
    noise = stats.binom(trials, special.expit(LEVELS[:, None] + offset))
    expected = compute_information_terms(noise.pmf(np.arange(300))).sum()
    task = create_scalar_task(BinomialNoise("setting"), lambda theta: (theta + offset).sigmoid())
    assert estimate_gain(task, trials) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("value", [1.0, 1.2])
def test_jacobian_rows_give_the_curvature_of_censored_and_measured_cells(value):
    task = create_scalar_task(CensoredNoise(GaussianNoise(0.5), lower="setting"))
    z = torch.tensor([[-3.0], [0.9], [3.0]])
    derivatives = compute_derivatives(
        task, z, torch.ones(1, 1), torch.tensor([[value]]), 1, RandomStream(0)
    )
    noise = stats.norm(z.double().numpy() + np.array([-1e-3, 0, 1e-3]), 0.5)
    left, center, right = (noise.logcdf(1) if value == 1 else noise.logpdf(value)).T
    assert derivatives.gradient[:, 0].numpy() == pytest.approx((right - left) / 2e-3, abs=1e-4)
    curvature = derivatives.rows.square().sum((1, 2)).numpy()
    assert curvature == pytest.approx((2 * center - left - right) / 1e-6, abs=1e-3)


def test_mostly_censored_column_selects_float64_for_its_other_cells():
    noise = CensoredNoise(GaussianNoise(0.01), lower=1e6 + 1.5)
    assert create_scalar_task(noise, lambda theta: theta + 1e6).dtype == torch.float64


def test_likelihood_p_value_of_censored_set_does_not_depend_on_the_unit():
    torch.manual_seed(0)
    residuals = 1.8 * torch.randn(30, 1).double()
    theta = torch.zeros(500, 1).double()
    design = torch.ones(30, 1).double()
    p_values = []
    for unit in (1.0, 2.0**-30):
        task = create_scalar_task(CensoredNoise(GaussianNoise(unit), lower=0))
        predictive = create_predictive(task, theta, design, RandomStream(0))
        rows = torch.cat([design, unit * residuals.relu()], 1)
        p_values.append(compute_likelihood_p_value(predictive, rows))
    assert p_values[0] == p_values[1] < 0.1
