"""`fit_population` against quadrature and closed forms, which share no code with it."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from problems import FunctionSurrogate, attach_surrogate, create_line_task, predict_line
from scipy import special, stats
from torch.distributions import Dirichlet, HalfCauchy, HalfNormal, LogNormal, Normal, Uniform

from sbi_cfmtr import (
    ConvergenceError,
    GaussianNoise,
    PoissonNoise,
    Population,
    StudentTNoise,
    Task,
    fit_population,
)
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.population.bounded_normal import BoundedNormal
from sbi_cfmtr.population.corrected_likelihood import CorrectedLikelihood
from sbi_cfmtr.population.hierarchy import Hierarchy
from sbi_cfmtr.surrogates.substitution import substitute_surrogate

LEVELS = (np.arange(80) + 0.5) / 80


def create_constant_task(prior, noise, transform=lambda theta: theta, column="y"):
    def predict_values(theta, design):
        return transform(theta).expand(-1, design.shape[1])

    return Task(
        {"m": prior}, predict_values, None, noise, design_names=["e"], measured_names=[column]
    )


def create_table(values, errors=1.0):
    return pd.DataFrame({"site": range(len(values)), "e": errors, "y": values})


def assert_matches_weights(draws, points, weights):
    """Require a mean within 0.1 sd and a width within 10% of the weighted `points`."""
    points, weights = np.broadcast_arrays(points, weights)
    mean = np.average(points, weights=weights)
    sd = np.average((points - mean) ** 2, weights=weights) ** 0.5
    assert float(draws.mean()) == pytest.approx(mean, abs=0.1 * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=0.1)


def assert_matches_quadrature(result, centers, sds, values, likelihoods, link=lambda draws: draws):
    """Integrate each group over `values`, at equally likely `centers` and `sds` of the prior.

    The population's density is renormalized over `values`, which therefore span its bounds.
    """
    densities = special.softmax(
        stats.norm.logpdf(values, centers[:, None, None], sds[:, None]), axis=2
    )
    marginals = densities @ likelihoods.T + 1e-300
    weights = special.softmax(np.log(marginals).sum(2))
    assert_matches_weights(link(result.samples[:, 0]), centers[:, None], weights)
    assert_matches_weights(result.sd_samples[:, 0], sds, weights)
    for index, likelihood in enumerate(likelihoods):
        masses = np.tensordot(weights / marginals[..., index], densities) * likelihood
        assert_matches_weights(link(result.group_samples[:, index, 0]), values, masses)


def test_eight_schools_match_closed_form():
    values = np.array([28, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])
    task = create_constant_task(Normal(0.0, 5.0), GaussianNoise("e"))
    population = Population(task, {"m": HalfCauchy(5.0)})
    result = fit_population(population, create_table(values, errors), "site", seed=0)
    means = np.linspace(-20, 30, 200)[:, None]
    sds = stats.halfcauchy(scale=5).ppf((np.arange(2000) + 0.5) / 2000)
    log_likelihood = stats.norm.logpdf(values, means[..., None], np.hypot(errors, sds[:, None]))
    weights = special.softmax(log_likelihood.sum(2) + stats.norm.logpdf(means, 0, 5))
    assert_matches_weights(result.samples[:, 0], means, weights)
    assert_matches_weights(result.sd_samples[:, 0], sds, weights)
    expected = np.interp(0.05, weights.sum(0).cumsum(), sds)
    assert float(result.sd_samples.quantile(0.05)) == pytest.approx(expected, rel=0.25)
    assert result.r_hat <= 1.01 and result.ess >= 2000


def test_groups_at_bound_of_prior_match_quadrature():
    measured = np.array([-0.15, 0.02, 0.1, -0.05, 0.3, 0.0])
    task = create_constant_task(Uniform(0.0, 1.0), GaussianNoise(0.08))
    population = Population(task, {"m": HalfNormal(0.3)})
    result = fit_population(population, create_table(measured), "site", seed=0)
    values = (np.arange(300) + 0.5) / 300
    likelihoods = stats.norm.pdf(measured[:, None], values, 0.08)
    assert_matches_quadrature(
        result, values, stats.halfnorm(0, 0.3).ppf(LEVELS), values, likelihoods
    )


@pytest.mark.analysis
def test_groups_with_two_modes_match_quadrature():
    measured = np.array([1.0, 1.4])
    task = create_constant_task(Normal(0.3, 0.5), GaussianNoise(0.3), torch.square)
    population = Population(task, {"m": LogNormal(0.0, 0.3)})
    result = fit_population(population, create_table(measured), "site", seed=0)
    values = np.linspace(-9, 9, 900)
    likelihoods = stats.norm.pdf(measured[:, None], values**2, 0.3)
    centers = stats.norm(0.3, 0.5).ppf(LEVELS)
    assert_matches_quadrature(result, centers, stats.lognorm(0.3).ppf(LEVELS), values, likelihoods)


def test_counts_on_log_scale_match_quadrature():
    measured = np.array([0, 3, 40, 7, 0, 12])
    task = create_constant_task(LogNormal(1.0, 1.0), PoissonNoise())
    population = Population(task, {"m": HalfNormal(1.0)}, log_scale="m")
    result = fit_population(population, create_table(measured), "site", seed=0)
    values = np.linspace(-16, 18, 800)
    likelihoods = stats.poisson.pmf(measured[:, None], np.exp(values))
    centers = stats.norm(1, 1).ppf(LEVELS)
    sds = stats.halfnorm.ppf(LEVELS)
    assert_matches_quadrature(result, centers, sds, values, likelihoods, torch.log)


def test_correlated_effects_with_covariate_and_shared_parameter_match_importance_sampling():
    """The reference integrates the linear parameters in closed form. Group sizes are unequal."""
    generator = np.random.default_rng(0)
    sites = np.repeat(np.arange(8), [1, 2, 3, 3, 4, 5, 6, 12])
    ages = generator.normal(size=8)[sites]
    times = generator.uniform(-1, 1, len(sites))
    effects = generator.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 8)[sites]
    basis = np.stack([np.ones_like(times), times, times**2, ages], 1)
    measured = basis @ [0.5, -1, 1, 0.7] + (effects * basis[:, :2]).sum(1)
    measured += 0.3 * generator.normal(size=len(sites))
    task = Task(
        dict.fromkeys(["offset", "slope", "curvature"], Normal(0.0, 1.0)),
        lambda theta, t: predict_line(theta[:, :2], t) + theta[:, 2:] * t[..., 0] ** 2,
        noise=GaussianNoise(0.3),
        design_names=["t"],
        measured_names=["y"],
    )
    population = Population(
        task,
        {"slope": HalfNormal(1.0), "offset": HalfNormal(1.0)},
        correlated=True,
        covariates={"offset": {"age": Normal(0.0, 1.0)}},
    )
    table = pd.DataFrame({"site": sites, "t": times, "y": measured, "age": ages})
    result = fit_population(population, table.sample(frac=1, random_state=0), "site", seed=0)

    points = stats.qmc.Sobol(3, rng=0).random(4096).T
    slope_sd, offset_sd = stats.halfnorm.ppf(points[:2])[..., None, None]
    correlation = 2 * stats.beta(2, 2).ppf(points[2]) - 1
    covariance = offset_sd**2 + slope_sd**2 * np.outer(times, times)
    covariance += correlation[:, None, None] * offset_sd * slope_sd * np.add.outer(times, times)
    covariance = covariance * np.equal.outer(sites, sites) + basis @ basis.T
    precision = np.linalg.inv(covariance + 0.3**2 * np.eye(len(sites)))
    log_weights = np.linalg.slogdet(precision)[1] - precision @ measured @ measured
    weights = special.softmax(log_weights / 2)
    assert_matches_weights(result.sd_samples[:, 0], slope_sd.ravel(), weights)
    assert_matches_weights(result.sd_samples[:, 1], offset_sd.ravel(), weights)
    assert_matches_weights(result.correlation_samples[:, 0, 1], correlation, weights)
    means = precision @ measured @ basis
    sds = np.sqrt(1 - (basis * (precision @ basis)).sum(1))
    linear_draws = [*result.samples.T, result.coefficient_samples["offset", "age"]]
    for draws, mean, sd in zip(linear_draws, means.T, sds.T, strict=True):
        assert_matches_weights(draws, np.stack([mean - sd, mean + sd]), weights)


def test_sd_below_rounding_error_does_not_attract_chains():
    """The prior has mass below 1e-13, where an effect on 1,000 is rounded to 0."""
    task = create_constant_task(Normal(1000.0, 1.0), GaussianNoise(1.0))
    measured = 1000 + 2 * stats.norm.ppf(LEVELS[4::8])
    population = Population(task, {"m": stats.loguniform(1e-15, 3.0)})
    result = fit_population(population, create_table(measured), "site", num_samples=2000, seed=0)
    sds = stats.loguniform(1e-15, 3.0).ppf((np.arange(1000) + 0.5) / 1000)
    covariances = 1 + (1 + sds[:, None, None] ** 2) * np.eye(len(measured))
    densities = [stats.multivariate_normal.pdf(measured - 1000, cov=cov) for cov in covariances]
    assert_matches_weights(result.sd_samples[:, 0], sds, np.array(densities))


@pytest.mark.analysis
def test_outlying_group_widens_population_instead_of_its_noise():
    """Tempering alone ends at an sd of 0.3, where the outlier is explained by the heavy tails."""
    generator = np.random.default_rng(0)
    centers = np.append(generator.normal(0, 0.3, 29), 12)
    measured = centers[:, None] + 0.2 * generator.standard_t(4, (30, 8))
    table = pd.DataFrame({"site": np.arange(30).repeat(8), "e": 1.0, "y": measured.ravel()})
    task = create_constant_task(Normal(0.0, 10.0), StudentTNoise(0.2, 4.0))
    result = fit_population(
        Population(task, {"m": HalfCauchy(1.0)}), table, "site", num_samples=2000, seed=0
    )
    values = np.linspace(-12, 14, 1000)
    likelihoods = stats.t.pdf(measured[..., None], 4, values, 0.2).prod(1)
    means = np.linspace(-1.5, 2.5, 40)[:, None]
    sds = np.geomspace(0.1, 5, 100)
    marginals = stats.norm.pdf(values, means[..., None], sds[:, None]) @ likelihoods.T
    log_priors = stats.norm.logpdf(means, 0, 10) + np.log(sds / (1 + sds**2))
    weights = special.softmax(np.log(marginals + 1e-300).sum(2) + log_priors)
    assert_matches_weights(result.sd_samples[:, 0], sds, weights)


def test_curved_ridge_of_shared_parameters_matches_quadrature():
    """With times of -1 and 1, the data determine the slope a b independently of the offsets."""
    task = Task(
        {"m": Normal(0.0, 1.0), "a": Uniform(0.5, 2.0), "b": Uniform(0.5, 3.0)},
        lambda theta, t: theta[:, :1] + theta[:, 1:2] * theta[:, 2:] * t[..., 0],
        noise=GaussianNoise(0.1),
        design_names=["t"],
        measured_names=["y"],
    )
    table = pd.DataFrame({"site": np.arange(4).repeat(2), "t": [-1, 1] * 4})
    table["y"] = 0.3 * table["site"] + 2 * table["t"]
    result = fit_population(Population(task, {"m": HalfNormal(1.0)}), table, "site", seed=0)
    a, b = np.meshgrid(np.linspace(0.5, 2, 500), np.linspace(0.5, 3, 500))
    weights = stats.norm.pdf(a * b, 2, 0.1 / 8**0.5)
    assert_matches_weights(result.samples[:, 1], a, weights)
    assert_matches_weights(result.samples[:, 2], b, weights)
    assert_matches_weights(result.samples[:, 1:].prod(1), a * b, weights)
    assert result.num_solves < 4 * 150_000


def fit_with_surrogate(posterior, monkeypatch, transform, approximation, measured):
    """Fit the toy task's parameter, with a surrogate that counts as cheaper than the model."""
    monkeypatch.setattr("sbi_cfmtr.surrogates.substitution.is_expensive", lambda *_: True)
    task = create_constant_task(Uniform(0.0, 1.0), GaussianNoise(0.05), transform, "d")
    surrogate = FunctionSurrogate(lambda m, design: approximation(m).expand(-1, design.shape[1]))
    surrogate.normalizer = task.normalizer
    result = fit_population(
        Population(task, {"m": Uniform(0.1, 0.3)}),
        create_table(measured).rename(columns={"y": "d"}),
        "site",
        attach_surrogate(posterior, surrogate),
        num_samples=2000,
        seed=0,
    )
    values = (np.arange(300) + 0.5) / 300
    likelihoods = stats.norm.pdf(measured[:, None], transform(values), 0.05)
    assert_matches_quadrature(result, values, 0.1 + 0.2 * LEVELS, values, likelihoods)
    return result


def test_biased_surrogate_saves_solves_and_keeps_result_exact(surrogate_posterior, monkeypatch):
    """Without the true model's test, each group would be shifted by 0.18 of its sd."""
    monkeypatch.setattr(
        "sbi_cfmtr.population.surrogate_sampling.CorrectedLikelihood", lambda first, *_: first
    )
    measured = np.array([0.3, 0.5, 0.6, 0.45])
    result = fit_with_surrogate(
        surrogate_posterior, monkeypatch, lambda m: m, lambda m: m + 0.009, measured
    )
    assert result.num_solves < 4 * 5000


def test_correction_recovers_quadratic_error_of_each_group():
    generator = torch.Generator().manual_seed(0)
    theta = 1e3 + torch.randn(200, 3, 2, generator=generator, dtype=torch.float64)
    errors = (theta[..., 0] - theta[..., 1]).square() * torch.tensor([1.0, -2.0, 0.0])
    errors[0, 1] = -math.inf
    corrected = CorrectedLikelihood(lambda *_: 0.0, theta, errors)
    assert (corrected(theta[1:], None) - errors[1:]).std(0).max() < 1e-3


@pytest.mark.analysis
def test_mode_that_surrogate_lacks_is_sampled(surrogate_posterior, monkeypatch):
    def predict_with_dip(m):
        return m - 0.3 * ((m > 0.73) & (m < 0.77))

    monkeypatch.setattr(
        "sbi_cfmtr.population.surrogate_sampling.select_model",
        lambda task, surrogate, *_: substitute_surrogate(task, surrogate),
    )
    measured = np.array([0.45, 0.85])
    fit_with_surrogate(surrogate_posterior, monkeypatch, predict_with_dip, lambda m: m, measured)


@pytest.mark.distributed
def test_workers_give_same_draws():
    population = Population(create_line_task(), {"offset": HalfNormal(1.0)})
    table = pd.DataFrame({"site": list("ABBC"), "t": [0, 0, 1, 1], "y": [0.1, 0.5, 0.9, 0.3]})
    first, second = (
        fit_population(population, table, "site", num_samples=1000, num_workers=count, seed=0)
        for count in (1, 2)
    )
    torch.testing.assert_close(first.group_samples, second.group_samples)


def test_chains_that_cannot_mix_raise(monkeypatch):
    monkeypatch.setattr(
        "sbi_cfmtr.population.kernel.PopulationKernel.run_sweep", lambda *_, **__: 0
    )
    monkeypatch.setattr("sbi_cfmtr.population.warmup._MAX_WINDOW_COUNT", 1)
    population = Population(create_line_task(), {"offset": HalfNormal(1.0)})
    table = pd.DataFrame({"site": [0, 1], "t": 0.0, "y": 0.0})
    with pytest.raises(ConvergenceError, match="did not converge: its parameters have an R-hat"):
        fit_population(population, table, "site", num_samples=1000, seed=0)


@pytest.mark.parametrize("bounds", [(0, 1), (30, math.inf), (-math.inf, -30), (9, 9.5), (-6, -5)])
def test_bounded_normal_equals_truncated_normal(bounds):
    ones = torch.ones(1, 1, dtype=torch.float64)
    distribution = BoundedNormal(0.2 * ones, 4 * ones[None], 0.4 * ones, [bounds])
    expected = stats.truncnorm(*(np.array(bounds) - 0.3) / 0.5, 0.3, 0.5)
    noise = torch.linspace(-4, 4, 9, dtype=torch.float64)[None]
    values, log_prob = distribution.from_normal(noise)
    np.testing.assert_allclose(expected.cdf(values), stats.norm.cdf(noise), rtol=1e-5)
    np.testing.assert_allclose(log_prob, expected.logpdf(values[0]), atol=1e-8)
    torch.testing.assert_close(distribution.to_normal(values), (noise, log_prob), atol=1e-5, rtol=0)


def test_correlations_have_marginals_of_lkj_prior():
    names = list("abcd")
    task = Task(dict.fromkeys(names, Normal(0.0, 1.0)), predict_line, None, GaussianNoise(1.0))
    population = Population(task, dict.fromkeys(names, 1.0), correlated=True)
    hierarchy = Hierarchy(population, torch.empty(2, 0))
    z = hierarchy.sample_prior(4000, RandomStream(0))
    roots = hierarchy.to_parameters(z).correlation_roots
    rows, columns = torch.tril_indices(4, 4, -1)
    for draws in (roots @ roots.mT)[:, rows, columns].T:
        assert stats.kstest((draws + 1) / 2, stats.beta(3, 3).cdf).statistic < 0.035


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sds": {"ofset": 1.0}}, "'ofset', which is not a parameter.*offset, slope"),
        ({"sds": {"offset": Normal(0.0, 1.0)}}, "sd of 'offset' must be positive"),
        ({"log_scale": ["offset"]}, "'offset' cannot vary on the log scale"),
        ({"covariates": {"slope": ["age"]}}, "'slope', which is not a varying parameter"),
    ],
)
def test_invalid_population_names_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        Population(create_line_task(), **{"sds": {"offset": HalfNormal(1.0)}} | settings)


def test_component_of_simplex_cannot_vary():
    task = Task({("a", "b"): Dirichlet(torch.ones(2))}, predict_line, None, GaussianNoise(1.0))
    with pytest.raises(ValueError, match="'a' cannot vary between groups"):
        Population(task, {"a": HalfNormal(1.0)})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"site": "A"}, "only one group, site 'A'"),
        ({"site": ["A", None, "B"]}, "row 1 has no value of 'site'"),
        ({"age": [30, 31, 40]}, "site 'A': the covariate 'age' varies from 30 to 31"),
        ({"age": [30, 30, math.nan]}, "site 'B' has no finite value of the covariate 'age'"),
        ({"age": ["old", "old", "young"]}, "'age' must be numeric"),
        ({"age": 30}, "covariate is equal in all groups"),
        ({"age": None}, "The covariate 'age' is missing"),
    ],
)
def test_invalid_table_names_cause(columns, message):
    population = Population(create_line_task(), {"offset": 1.0}, covariates={"offset": "age"})
    table = pd.DataFrame({"site": list("AAB"), "t": 0.0, "y": 0.0, "age": [30, 30, 40]} | columns)
    with pytest.raises(ValueError, match=message):
        fit_population(population, table.dropna(axis=1, how="all"), "site")


@pytest.mark.analysis
def test_theophylline_matches_nuts(find_real_data):
    """The reference is 12,000 draws of NumPyro's NUTS."""

    def predict_concentration(theta, design):
        ke, ka, clearance = theta[:, :3, None].exp().unbind(1)
        hours, dose = design.unbind(2)
        decay = (-ke * hours).exp() - (-ka * hours).exp()
        return dose * ke * ka / (clearance * (ka - ke)) * decay

    typical = {"lKe": Normal(-2.5, 0.5), "lKa": Normal(0.5, 1.0), "lCl": Normal(-3.0, 0.5)}
    task = Task(
        typical | {"sd": LogNormal(-0.5, 0.5)},
        predict_concentration,
        noise=GaussianNoise("sd"),
        design_names=["Time", "Dose"],
        measured_names=["conc"],
    )
    table = pd.read_csv(find_real_data("theophylline.csv"))
    population = Population(task, dict.fromkeys(typical, HalfNormal(0.5)))
    result = fit_population(population, table, "Subject", seed=0)
    means = [-2.458, 0.480, -3.223, 0.711, 0.068, 0.688, 0.209]
    sds = [0.058, 0.205, 0.071, 0.050, 0.052, 0.150, 0.057]
    for draws, mean, sd in zip([*result.samples.T, *result.sd_samples.T], means, sds, strict=True):
        assert_matches_weights(draws, np.array([mean - sd, mean + sd]), 1.0)
