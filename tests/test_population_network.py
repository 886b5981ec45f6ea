"""Populations without a likelihood, against the closed form of a linear Gaussian simulator."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from problems import NOISE_SD, PRIOR, create_line_task, predict_line, sample_times
from scipy import special, stats
from torch.distributions import HalfNormal, Normal, Uniform

from sbi_cfmtr import Population, Task, fit_population
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.population.gaussian_mixtures import fit_gaussian_mixtures
from sbi_cfmtr.population.network_checks import (
    check_group_draws,
    check_prior_tails,
    check_training_prior,
)
from sbi_cfmtr.population.network_likelihood import NetworkLikelihood
from sbi_cfmtr.population.sampler import sample_chains
from sbi_cfmtr.population.study import parse_study

#: The task's prior is narrower than the network's, which is standard normal.
PRIOR_SD = 0.5
SD_SCALE = 0.4


def create_population(shift=0.0, slope_sd=0.0, **overrides):
    """Return lines whose offset varies. The network does not know `shift` and `slope_sd`."""

    def simulate_line(theta, t):
        extra_slope = shift + slope_sd * torch.randn(len(t), 1)
        return torch.normal(predict_line(theta, t) + extra_slope * t[..., 0], NOISE_SD)

    settings = {
        "prior": {"offset": Normal(0.0, PRIOR_SD), "slope": Normal(0.0, PRIOR_SD)},
        "simulator": simulate_line,
        "design_names": ["t"],
        "measured_names": ["y"],
    }
    return Population(Task(**settings | overrides), {"offset": HalfNormal(SD_SCALE)})


def create_table(group_count=10, offset=0.3, slope=-0.4, sd=0.3):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(group_count), rng.integers(2, 7, group_count))
    t = rng.uniform(-1, 1, len(groups))
    y = rng.normal(rng.normal(offset, sd, group_count)[groups] + slope * t, NOISE_SD)
    return pd.DataFrame({"group": groups, "t": t, "y": y})


def fit_table(population, table, posterior):
    return fit_population(population, table, "group", posterior, num_samples=2000, seed=0)


def compute_exact_moments(table, shift):
    """Return the means and sds of the typical offset, the slope, the sd, and each group's offset.

    Given the sd, the model is linear and Gaussian, and the sd is integrated on a grid.
    """
    indicators = np.eye(table["group"].max() + 1)[table["group"]]
    group_count = indicators.shape[1]
    basis = np.column_stack([np.ones(len(table)), table["t"], indicators])
    y = (table["y"] - shift * table["t"]).to_numpy()
    log_weights = []
    moments = []
    for sd in stats.halfnorm(0, SD_SCALE).ppf((np.arange(100) + 0.5) / 100):
        prior = np.diag([PRIOR_SD**2] * 2 + [sd**2] * group_count)
        marginal = basis @ prior @ basis.T + NOISE_SD**2 * np.eye(len(y))
        log_weights.append(stats.multivariate_normal.logpdf(y, cov=marginal))
        gain = prior @ basis.T @ np.linalg.inv(marginal)
        to_offsets = np.eye(group_count + 2)
        to_offsets[2:, 0] = 1
        mean = np.insert(to_offsets @ gain @ y, 2, sd)
        covariance = to_offsets @ (prior - gain @ basis @ prior) @ to_offsets.T
        moments.append([mean, mean**2 + np.insert(covariance.diagonal(), 2, 0)])
    mean, square = np.tensordot(special.softmax(log_weights), moments, 1)
    return mean, np.sqrt(square - mean**2)


def assert_matches_moments(draws, exact_mean, exact_sd):
    np.testing.assert_allclose((draws.numpy().mean(0) - exact_mean) / exact_sd, 0, atol=0.35)
    np.testing.assert_allclose(draws.numpy().std(0) / exact_sd, 1, atol=0.2)


@pytest.mark.analysis
@patch("sbi_cfmtr.population.network_error._ROUND_COUNT", 1)
def test_bias_of_population_parameters_is_corrected(posterior):
    table = create_table()
    result = fit_table(create_population(shift=0.11), table, posterior)
    exact_mean, exact_sd = compute_exact_moments(table, shift=0.11)
    assert exact_sd[1] < 0.11
    draws = torch.cat([result.samples, result.sd_samples], 1)
    assert_matches_moments(draws, exact_mean[:3], exact_sd[:3])


def simulate_failures(theta, t):
    return predict_line(theta, t).masked_fill(torch.rand(len(t), 1) < 0.5, torch.nan)


def test_network_is_accepted_only_for_its_own_simulator(posterior):
    """The sd is tiny. The chains do not depend on the simulator, so they run only once."""
    table = create_table(sd=0.02)
    draws = []

    def sample_once(*arguments):
        if not draws:
            draws.append(sample_chains(*arguments))
        return draws[0]

    with patch("sbi_cfmtr.population.fitting.sample_chains", sample_once):
        result = fit_table(create_population(), table, posterior)
        for settings, message in [
            ({"shift": 0.4}, "too many groups .* shifts the shared 'slope'"),
            ({"slope_sd": 0.3}, r"resolves the shared 'slope' too poorly.* 1\.\d\d times as wide"),
            ({"simulator": simulate_failures}, r"simulator fails for \d\d% of the groups"),
        ]:
            with pytest.raises(ValueError, match=message):
                fit_table(create_population(**settings), table, posterior)
    assert not result.is_exact
    assert result.num_solves in (400, 800, 1200, 1600)
    parts = [result.samples, result.sd_samples, result.group_samples[..., 0]]
    assert_matches_moments(torch.cat(parts, 1), *compute_exact_moments(table, shift=0.0))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (create_table(offset=4.5), "outside the network's prior: .*'offset' near .* wider prior"),
        (create_table(offset=100), "outside the network's prior: .*training covered"),
        (create_table().assign(t=5.0), "outside the network's training data: .*`design`"),
        (create_table().eval("group = group % 2"), r"training data: .* has \d\d rows.*`num_rows`"),
    ],
)
def test_groups_outside_training_are_refused(posterior, table, message):
    with pytest.raises(ValueError, match=message):
        fit_table(create_population(), table, posterior)


def test_group_draws_are_checked_against_network(posterior):
    sets = parse_study(create_population(), create_table(), "group").sets
    likelihood = NetworkLikelihood(posterior, sets, RandomStream(0))
    theta = likelihood.draws.transpose(0, 1).clone()
    check_group_draws(likelihood, sets, theta)
    with pytest.raises(ValueError, match=r"outside the network's prior: .* draws of 'offset'"):
        check_prior_tails(create_population(), likelihood, theta + torch.tensor([3.0, 0.0]))
    conflicting = theta.clone()
    conflicting[:, 4, 0] -= 2
    with pytest.raises(ValueError, match=r"conflicts with the population: .*4"):
        check_group_draws(likelihood, sets, conflicting)
    likelihood.mixtures.whitening[7] *= 2.2
    with pytest.raises(ValueError, match=r"the weights of .*7.* have an effective size"):
        check_group_draws(likelihood, sets, theta)


def test_draws_at_bound_of_only_the_training_prior_are_refused(surrogate_posterior):
    """The toy task's network was trained on m from 0 to 1."""
    sets = surrogate_posterior.schema.parse_observation([[0.2, 0.5]])
    likelihood = NetworkLikelihood(surrogate_posterior, sets, RandomStream(0))
    theta = torch.full((10, 1, 1), 0.99, dtype=torch.float64)
    same, wider = (
        Population(Task({"m": Uniform(0.0, high)}, simulator=predict_line), {"m": 0.1})
        for high in (1.0, 2.0)
    )
    check_prior_tails(same, likelihood, theta)
    with pytest.raises(ValueError, match="outside the network's prior: 100% of"):
        check_prior_tails(wider, likelihood, theta)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": [Normal(0.0, 1.0), 0.5]}, "'slope' was fixed at 0.5 in training"),
        ({"prior": PRIOR, "constraint": lambda theta: theta[:, 1] > 0}, "a constraint excluded"),
    ],
)
def test_narrower_training_support_is_refused(arguments, message):
    training_task = Task(**arguments, simulator=predict_line, design=sample_times)
    with pytest.raises(ValueError, match=message):
        check_training_prior(create_population(), training_task.normalizer)


def test_posterior_argument_is_validated(posterior):
    table = create_table()
    with pytest.raises(ValueError, match=r"no likelihood\. Train a network"):
        fit_table(create_population(), table, None)
    with pytest.raises(TypeError, match=r"posterior must be a trained network.*got str"):
        fit_table(create_population(), table, "model.safetensors")
    other = Population(create_line_task(parameter_names=["a", "b"]), {"a": HalfNormal(1.0)})
    with pytest.raises(ValueError, match="offset"):
        fit_table(other, table, posterior)


def test_gaussian_mixtures_match_scipy_density():
    rng = np.random.default_rng(0)
    means = 1e4 + np.array([[0.0, 0.0], [6e-3, 2e-3]])
    covariances = 1e-6 * np.array([[[1.0, 0.8], [0.8, 1.0]], [[0.3, 0.0], [0.0, 2.0]]])
    components = list(map(stats.multivariate_normal, means, covariances))
    points = np.concatenate([components[0].rvs((5, 300), rng), components[1].rvs((5, 700), rng)], 1)
    expected = np.log(0.3 * components[0].pdf(points) + 0.7 * components[1].pdf(points))
    mixtures = fit_gaussian_mixtures(torch.from_numpy(points), 4, RandomStream(0))
    errors = mixtures.compute_log_prob(torch.from_numpy(points)).numpy() - expected
    assert np.abs(errors.mean(1)).max() < 0.03
    assert errors.std(1).max() < 0.25
