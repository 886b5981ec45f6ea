"""The summaries, predictions, LOO and new groups of a fitted population, against quadrature."""

import pickle
import warnings

import arviz_stats
import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from torch.distributions import Dirichlet, HalfNormal, LogNormal, Normal, Uniform

from sbi_cfmtr import (
    GaussianNoise,
    Population,
    PopulationPosterior,
    Task,
    choose_designs,
    fit_population,
    predict,
    rank_designs,
    read_table,
    sample_posterior,
    to_arviz,
)
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.population.hierarchy import Hierarchy
from sbi_cfmtr.population.predictive_prior import create_predictive_prior
from sbi_cfmtr.population.sampler import ChainDraws
from sbi_cfmtr.population.study import parse_study
from sbi_cfmtr.priors import Normalizer, deserialize_prior, serialize_prior
from sbi_cfmtr.problem.group_likelihood import GroupLikelihood

NOISE_SD = 0.5
SITES = np.repeat(np.arange(7), [1, 2, 2, 3, 3, 4, 6])
LABELS = list("ABCDEFG")
AGES = np.array([-1.2, 0.3, 1.0, -0.4, 0.8, -0.9, 0.1])
TIMES = np.random.default_rng(0).uniform(-1, 1, len(SITES))
MEASURED = np.array([0.1, 1.5, 0.2, -0.6, 1.9, -1.0, 0.9])[SITES] + 0.7 * TIMES
MEASURED += NOISE_SD * np.random.default_rng(1).normal(size=len(SITES))
TABLE = pd.DataFrame(
    {"site": np.array(LABELS)[SITES], "t": TIMES, "y": MEASURED, "age": AGES[SITES]}
)
SDS = np.geomspace(1e-3, 30, 300)


def predict_line(theta, design):
    return theta[:, :1] + theta[:, 1:2] * design[..., 0]


@pytest.fixture(scope="module")
def result():
    """The offset varies and depends on the age. The slope is shared."""
    task = Task(
        {"offset": Normal(0.0, 2.0), "slope": Normal(0.0, 2.0)},
        predict_line,
        noise=GaussianNoise(NOISE_SD),
        design_names=["t"],
        measured_names=["y"],
        derived={"sum": lambda theta: theta.sum(1), "is_steep": lambda theta: theta[:, 1] > 0.7},
    )
    covariates = {"offset": {"age": Normal(0.0, 2.0)}}
    population = Population(task, {"offset": LogNormal(0.0, 1.0)}, covariates=covariates)
    return fit_population(population, TABLE, "site", num_samples=2000, seed=0)


def compute_covariances(sites, times, ages):
    """Return the prior covariance of the noise-free line at these rows, for each of `SDS`."""
    basis = np.stack([np.ones_like(times), times, ages], 1)
    return 4 * basis @ basis.T + SDS[:, None, None] ** 2 * np.equal.outer(sites, sites)


def compute_log_joint(covariances, measured):
    """Return the log density of the measurements and of each of the log-spaced `SDS`."""
    covariances = covariances + NOISE_SD**2 * np.eye(len(measured))
    distances = np.linalg.inv(covariances) @ measured @ measured
    log_determinants = np.linalg.slogdet(2 * np.pi * covariances)[1]
    return stats.norm.logpdf(np.log(SDS)) - (distances + log_determinants) / 2


def assert_matches_line(draws, site, age, time, new_rows=()):
    """Compare `draws` with the line of `site` at `time`, given also its rows (t, y), `new_rows`."""
    new_times, new_measured = np.reshape(new_rows, (-1, 2)).T
    added = np.ones(len(new_times) + 1)
    covariances = compute_covariances(
        np.r_[SITES, site * added], np.r_[TIMES, new_times, time], np.r_[AGES[SITES], age * added]
    )
    measured = np.r_[MEASURED, new_measured]
    weights = special.softmax(compute_log_joint(covariances[:, :-1, :-1], measured))
    noisy = covariances[:, :-1, :-1] + NOISE_SD**2 * np.eye(len(measured))
    gains = np.linalg.solve(noisy, covariances[:, :-1, -1:])[..., 0]
    means = gains @ measured
    variances = covariances[:, -1, -1] - (gains * covariances[:, -1, :-1]).sum(1)
    sd = np.sqrt(weights @ (variances + (means - weights @ means) ** 2))
    assert float(draws.mean()) == pytest.approx(weights @ means, abs=0.1 * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=0.1)


def test_summaries_match_draws(result):
    summary = result.summary()
    assert list(summary.index) == [
        "offset",
        "slope",
        "sum",
        "is_steep",
        "sd(offset)",
        "coefficient(offset, age)",
    ]
    assert summary.loc["sum", "mean"] == pytest.approx(float(result.samples.sum(1).mean()))
    assert summary.loc["sd(offset)", "q95"] == pytest.approx(
        float(result.sd_samples.quantile(0.95))
    )
    expected = arviz_stats.ess(to_arviz(result, log_likelihood=False))["slope"]
    assert summary.loc["slope", "ess"] == pytest.approx(float(expected))
    groups = result.group_summary()
    assert list(groups.index[:3]) == [("A", "offset"), ("A", "sum"), ("A", "is_steep")]
    np.testing.assert_allclose(groups.xs("sum", level=1)["sd"], result.group_samples.sum(2).std(0))
    for row in (summary.loc["is_steep"], groups.loc["B", "is_steep"]):
        assert row["mean"] == pytest.approx(np.mean(result.samples[:, 1].numpy() > 0.7))
        assert row[["sd", "q05", "median", "q95"]].isna().all()
    assert "7 groups by 'site'" in repr(result)


def test_predictions_of_fitted_and_new_groups_match_closed_form(result):
    fitted = predict(result, [2.0], group="E")
    assert_matches_line(fitted, 4, AGES[4], 2.0)
    assert_matches_line(predict(result, [2.0], covariates={"age": 1.5}, seed=0), 7, 1.5, 2.0)
    noise = predict(result, [2.0], noise=True, group="E", seed=0) - fitted
    assert float(noise.std()) == pytest.approx(NOISE_SD, rel=0.1)


def test_covariate_offset_changes_only_its_reference(result):
    """The ages have a mean near 0, so both fits have nearly the same prior."""
    table = TABLE.assign(age=TABLE["age"] + 1e6)
    shifted = fit_population(result.population, table, "site", num_samples=2000, seed=0)
    assert result.covariate_references == {"age": 0.0}
    assert shifted.covariate_references["age"] == pytest.approx(1e6 + AGES.mean(), abs=1e-6)
    for summarize in (PopulationPosterior.summary, PopulationPosterior.group_summary):
        actual, expected = (summarize(fit).dropna() for fit in (shifted, result))
        assert ((actual["mean"] - expected["mean"]) / expected["sd"]).abs().max() < 0.2
        np.testing.assert_allclose(actual["sd"], expected["sd"], rtol=0.15)
    assert_matches_line(predict(shifted, [2.0], covariates={"age": 1e6 + 1.5}, seed=0), 7, 1.5, 2.0)
    with pytest.raises(ValueError, match="another 'age'"):
        predict(shifted, pd.DataFrame({"t": [0.0], "age": 1e6 + AGES[0] + 0.1}), group="A")


def test_design_columns_select_groups(result):
    design = pd.DataFrame({"t": [2.0, 0.0, 1.0], "Site": ["E", "A", "E"]}, index=[0, 0, 5])
    fitted = predict(result, design)
    torch.testing.assert_close(fitted[:, [0, 2]], predict(result, [2.0, 1.0], group="E"))
    torch.testing.assert_close(fitted[:, [1]], predict(result, design[1:2], group="A"))
    new = predict(result, pd.DataFrame({"t": [2.0, 2.0, 0.0], "age": [1.5, -1.0, 1.5]}), seed=0)
    assert_matches_line(new[:, 0], 7, 1.5, 2.0)
    assert_matches_line(new[:, 1], 7, -1.0, 2.0)
    torch.testing.assert_close(new[:, 0] - new[:, 2], 2 * result.samples[:, 1:])


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"site": ["A", "B"]}, {"group": "A"}, "Row 1 names the site 'B'.*group='A'"),
        ({"site": "A"}, {"covariates": {"age": 0}}, "contradicts covariates"),
        ({"age": [0, 1]}, {"covariates": {"age": 0}}, "Row 1 has another 'age' than covariates"),
        ({"age": [AGES[0], 1]}, {"group": "A"}, "Row 1 has another 'age' than its site"),
        ({"age": [0, None]}, {}, "Row 1 needs a value of the covariate 'age'"),
    ],
)
def test_design_columns_that_contradict_arguments_raise(result, columns, arguments, message):
    with pytest.raises(ValueError, match=message):
        predict(result, pd.DataFrame({"t": [0.0, 1.0]} | columns), **arguments)


def test_extrapolated_covariate_warns(result, monkeypatch):
    monkeypatch.setattr(
        "sbi_cfmtr.population.result.create_predictive_prior",
        lambda *_: result.population.task.get_prior(),
    )
    with warnings.catch_warnings(action="error"):
        result.sample_new_groups({"age": 2.0})
    with pytest.warns(UserWarning, match="'age' = 2.2, far outside the fitted range of -1.2 to 1"):
        predict(result, [0.0], covariates={"age": 2.2})
    with pytest.warns(UserWarning, match="'age' = -9, far outside"):
        result.create_task({"age": -9})


def test_read_table_keeps_covariates_of_population(result):
    population = result.population
    assert read_table(TABLE, population, group="site")["age"].tolist() == AGES[SITES].tolist()
    with pytest.raises(ValueError, match="given the Population instead of the task"):
        fit_population(population, read_table(TABLE, population.task, group="site"), "site")
    with pytest.raises(ValueError, match=r"'old', but .* must be numeric\. [^.]* of 0 and 1\.$"):
        read_table(TABLE.assign(age="old"), population, group="site")


@pytest.mark.parametrize(
    "arguments", [{"log_scale": True}, {"covariates": ["age"]}, {"covariates": {"offset": True}}]
)
def test_argument_without_names_raises(result, arguments):
    with pytest.raises(TypeError, match=f"^{next(iter(arguments))}.* must .* names of"):
        Population(result.population.task, {"offset": 1.0}, **arguments)


def test_simulated_study_has_new_effects_at_own_designs(result):
    replicates = result.simulate_study(2000, seed=0)[..., 0]
    residuals = replicates - result.samples[:, :1] - result.samples[:, 1:] * torch.tensor(TIMES)
    residuals -= result.coefficient_samples["offset", "age"][:, None] * torch.tensor(AGES[SITES])
    expected = float(result.sd_samples.square().mean()) * np.equal.outer(SITES, SITES)
    np.testing.assert_allclose(residuals.mean(0), 0, atol=0.12)
    np.testing.assert_allclose(
        residuals.T.cov(), expected + NOISE_SD**2 * np.eye(len(SITES)), atol=0.15, rtol=0.15
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either group, such as group='A'.*covariates={'age': ...}"),
        ({"group": "A", "covariates": {"age": 0}}, "either group"),
        ({"group": 0}, "label of a fitted site; got 0. The choices are 'A', 'B'"),
        ({"covariates": {}}, r"covariates, \['age'\]; got \[\]"),
        ({"covariates": {"age": 0, "site": 1}}, "exactly the population's covariates"),
        ({"covariates": {"age": np.nan}}, "'age' must be a finite number"),
        ({"group": "A", "x_o": [[0.0, 0.0]]}, "takes no x_o"),
    ],
)
def test_ambiguous_prediction_raises(result, arguments, message):
    with pytest.raises(ValueError, match=message):
        predict(result, [0.0], **arguments)


def test_stochastic_task_conditions_on_rows_of_fitted_group_only(result):
    def simulate(theta, design):
        return predict_line(theta, design) + 3 * torch.randn(len(theta), 1)

    task = Task(
        result.population.task.get_prior(),
        simulator=simulate,
        parameter_names=["offset", "slope"],
        design_names=["t"],
        measured_names=["y"],
    )
    fitted = predict(result, [2.0], group="A", task=task, num_simulations=4000, seed=0)
    expected = MEASURED[0] + result.samples[:, 1] * (2.0 - TIMES[0])
    assert (fitted[:, 0, 0] - expected).std() < 0.05
    new = predict(result, [2.0], covariates={"age": 0.0}, task=task, seed=0)
    assert new.std() > 3


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_matches_exact_refits(result):
    tree = to_arviz(result, seed=0)
    assert tree["posterior"]["group(offset)"].shape == (result.num_chains, 125, 7)
    assert list(tree["log_likelihood"]["group"]) == LABELS
    assert list(tree["observed_data"]["row_group"]) == list(np.array(LABELS)[SITES])
    covariances = compute_covariances(SITES, TIMES, AGES[SITES])
    log_evidences = [
        special.logsumexp(compute_log_joint(covariances[:, mask][..., mask], MEASURED[mask]))
        for mask in np.arange(8)[:, None] != SITES
    ]
    loo = arviz_stats.loo(tree, pointwise=True)
    errors = loo.elpd_i.values - (log_evidences[7] - log_evidences[:7])
    # Site C is an outlier that changes the posterior, so its importance weights are heavy-tailed.
    np.testing.assert_allclose(np.delete(errors, 2), 0, atol=0.15)
    assert abs(errors[2]) < 0.6 and float(loo.pareto_k.median()) < 0.6


def test_marginal_likelihood_matches_closed_form(result):
    estimates = to_arviz(result, seed=0)["log_likelihood"]["y"].values.reshape(-1, 7)
    residuals = (
        MEASURED - (result.samples[:, :1] + result.samples[:, 1:] * torch.tensor(TIMES)).numpy()
    )
    residuals -= np.outer(result.coefficient_samples["offset", "age"].numpy(), AGES[SITES])
    for site, estimate in enumerate(estimates.T):
        rows = residuals[:, site == SITES]
        count = rows.shape[1]
        # The mean of the rows is independent of their deviations from it.
        variance = NOISE_SD**2 + count * result.sd_samples[:, 0].numpy() ** 2
        expected = stats.norm.logpdf(rows - rows.mean(1, keepdims=True), 0, NOISE_SD).sum(1)
        expected -= (count * rows.mean(1) ** 2 / variance + np.log(variance / NOISE_SD**2)) / 2
        assert abs((estimate - expected).mean()) < 0.015 and (estimate - expected).std() < 0.12


def test_marginal_likelihood_with_two_modes_and_bounds_matches_quadrature():
    task = Task(
        {"m": Uniform(-1.0, 1.5)},
        lambda theta, design: theta.square().expand(-1, design.shape[1]),
        noise=GaussianNoise(0.2),
        design_names=["t"],
        measured_names=["y"],
    )
    measured = np.array([0.0, 0.8, 1.1])
    table = pd.DataFrame({"site": range(3), "t": 0.0, "y": measured})
    population = Population(task, {"m": 0.7})
    study = parse_study(population, table, "site")
    # Each group is drawn exactly given the typical value, whose own distribution is irrelevant.
    z = torch.linspace(-2, 2, 1000, dtype=torch.float64)
    values = torch.linspace(-1, 1.5, 1002, dtype=torch.float64)[1:-1]
    densities = special.softmax(
        stats.norm.logpdf(values, 2.5 * stats.norm.cdf(z)[:, None] - 1, 0.7), 1
    )
    masses = torch.tensor(densities[:, None] * stats.norm.pdf(measured[:, None], values**2, 0.2))
    indices = masses.flatten(0, 1).multinomial(1, generator=RandomStream(0).generator)
    ones = torch.ones(1)
    draws = ChainDraws(
        z.view(-1, 1, 1), torch.zeros(1, 3).double(), values[indices].view(-1, 1, 1, 3), *[ones] * 3
    )
    result = PopulationPosterior(
        Hierarchy(population, study.covariates), study, draws, GroupLikelihood(task, study.sets)
    )
    estimates = to_arviz(result, seed=0)["log_likelihood"]
    ratios = masses.sum(2).numpy() / np.exp(estimates["y"].values[0])
    np.testing.assert_allclose(ratios.mean(0), 1, atol=0.025)
    assert estimates.attrs["p_loo_bias"] == pytest.approx(ratios.var(0).sum(), rel=0.3)
    assert ratios.var(0).max() < 0.05


def test_approximate_result_exports_no_log_likelihood(result):
    parts = (result.hierarchy, result.study, result._draws, result.likelihood)
    tree = to_arviz(PopulationPosterior(*parts, is_exact=False))
    assert "log_likelihood" not in tree.children and tree["posterior"].attrs["is_exact"] == 0


@pytest.fixture(scope="module")
def new_task(result):
    """Use independent exact draws, since a far tail rests on about one in a hundred of them."""
    generator = np.random.default_rng(0)
    log_joint = compute_log_joint(compute_covariances(SITES, TIMES, AGES[SITES]), MEASURED)
    indices = generator.choice(len(SDS), 1 << 15, p=special.softmax(log_joint))
    basis = np.column_stack([np.ones_like(TIMES), TIMES, AGES[SITES], np.eye(7)[SITES]])
    variances = np.where(np.arange(10) < 3, 4, SDS[:, None] ** 2)
    covariances = np.linalg.inv(np.eye(10) / variances[:, None] + basis.T @ basis / NOISE_SD**2)
    noise = generator.normal(size=(len(indices), 10, 1))
    linear = (covariances @ basis.T @ MEASURED / NOISE_SD**2)[indices]
    linear += (np.linalg.cholesky(covariances)[indices] @ noise)[..., 0]
    z = np.column_stack([linear[:, :2] / 2, np.log(SDS[indices]), linear[:, 2] / 2])
    values = linear[:, :1] + linear[:, 2:3] * AGES + linear[:, 3:]
    draws = ChainDraws(
        torch.tensor(z[:, None]),
        torch.zeros(1, 7).double(),
        torch.tensor(values[:, None, None]),
        *[torch.ones(1)] * 3,
    )
    exact = PopulationPosterior(result.hierarchy, result.study, draws, result.likelihood)
    return exact.create_task({"age": 0.5})


@pytest.mark.parametrize("rows", [[[0.0, 1.0], [3.0, 4.0]], [[0.5, 12.0]]], ids=["bulk", "tail"])
def test_new_group_matches_joint_posterior(new_task, rows):
    posterior = sample_posterior(new_task, rows, seed=0)
    for time in (0.0, 3.0):
        assert_matches_line(predict(posterior, [time]), 7, 0.5, time, rows)
    summary = posterior.summary()
    assert list(summary.index) == ["offset", "slope", "sum", "is_steep"]
    assert summary.loc["sum", "sd"] == pytest.approx(float(posterior.samples.sum(1).std()), 1e-5)


def test_designs_of_new_group_need_no_network(result, new_task):
    """After one row, the posterior is nearly normal, so the gain has a closed form."""
    posterior = sample_posterior(new_task, [[0.0, 1.0]], seed=0)
    ranking = rank_designs(posterior, new_task, candidates=[0.0, 8.0], num_samples=2048, seed=0)
    variances = predict(posterior, [0.0, 8.0]).var(0)[:, 0]
    np.testing.assert_allclose(ranking.gain, (variances / NOISE_SD**2).log1p() / 2, atol=0.08)
    plan = choose_designs(
        None, new_task, None, [0.0, 8.0], parameters="slope", num_samples=512, seed=0
    )
    assert plan.designs.tolist() == [[8.0]]
    with pytest.raises(ValueError, match="must be a trained network"):
        rank_designs(None, new_task, None, [0.0], exact=False)
    for select in (rank_designs, choose_designs):
        with pytest.raises(ValueError, match="under another prior"):
            select(posterior, result.population.task, candidates=[0.0])
        with pytest.raises(ValueError, match="as `candidates=`"):
            select(posterior, new_task, [0.0, 4.0, 8.0])


def test_predictive_prior_keeps_support_and_is_serializable():
    prior = {
        "fixed": 3.0,
        "rate": Uniform(0.1, 2.0),
        ("a", "b"): Dirichlet(torch.tensor([2.0, 6.0])),
        "low": HalfNormal(1.0),
    }
    task = Task(
        prior,
        predict_line,
        None,
        GaussianNoise(1.0),
        constraint=lambda theta: theta[:, 4] < theta[:, 3],
    )
    covariates = torch.empty(2, 0)
    hierarchy = Hierarchy(Population(task, {"rate": 0.5}, log_scale="rate"), covariates)
    z = hierarchy.sample_prior(2000, RandomStream(0))
    predictive = create_predictive_prior(hierarchy, z, None, covariates, covariates[:1])
    theta = task.replace_prior(predictive).normalizer.sample_theta(2000, RandomStream(0))
    assert task.normalizer.is_in_support(theta).all()
    expected = hierarchy.to_parameters(z).typical
    torch.testing.assert_close(theta[:, 2:].mean(0), expected[:, 2:].mean(0), atol=0.025, rtol=0)
    restored = deserialize_prior(serialize_prior(predictive)).unconstrained
    assert restored.log_prob(theta).equal(predictive.unconstrained.log_prob(theta))


@pytest.mark.parametrize("prior", [HalfNormal(20.0), Uniform(0.0, 1000.0)])
def test_predictive_prior_has_normal_tails_away_from_bounds(prior):
    task = Task({"offset": prior, "slope": 0.0}, predict_line, None, GaussianNoise(1.0))
    covariates = torch.empty(2, 0)
    hierarchy = Hierarchy(Population(task, {"offset": 1.5}), covariates)
    typical = torch.tensor([[10.0, 0.0]], dtype=torch.float64)
    z = task.normalizer.to_normal(typical)[:, :1].expand(1000, 1)
    predictive = create_predictive_prior(hierarchy, z, None, covariates, covariates[:1])
    restored = Normalizer(deserialize_prior(serialize_prior(predictive)))
    theta = typical + torch.tensor([[-4.0, 0.0], [0.0, 0.0], [4.0, 0.0], [6.0, 0.0]])
    expected = stats.norm.logpdf(theta[:, 0], 10, 1.5)
    np.testing.assert_allclose(restored.compute_theta_log_prior(theta), expected, atol=0.3)


def test_predictive_prior_keeps_upper_limit_of_diffuse_sd():
    task = Task({"offset": 0.0, "slope": Normal(0.0, 1.0)}, predict_line, None, GaussianNoise(1.0))
    covariates = torch.empty(2, 0)
    hierarchy = Hierarchy(Population(task, {"offset": LogNormal(0.0, 1.0)}), covariates)
    z = hierarchy.sample_prior(2000, RandomStream(0))
    z[:, 1] = torch.linspace(-8, 0, 2000)
    predictive = create_predictive_prior(hierarchy, z, None, covariates, covariates[:1])
    theta = task.replace_prior(predictive).normalizer.sample_theta(200_000, RandomStream(0))
    expected = 2 * stats.norm.sf(2, scale=z[:, 1].exp()).mean()
    assert float((theta[:, 0].abs() > 2).double().mean()) == pytest.approx(expected, rel=0.25)


def test_reversed_columns_and_rows_are_parsed(result):
    values = np.column_stack([np.arange(3.0), [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]])
    table = pd.DataFrame(values, [3, 8, 4], ["site", "y", "t"])[::-1]
    study = parse_study(Population(result.population.task, {"offset": 1.0}), table, "site")
    assert study.sets.rows.tolist() == [[9, 6], [8, 5], [7, 4]]
    expected = predict(result, [9.0, 8.0, 7.0], group="A")
    torch.testing.assert_close(predict(result, table[["t"]], group="A"), expected)


def test_pickled_result_omits_cached_draws(result):
    expected = result.group_samples
    restored = pickle.loads(cloudpickle.dumps(result))
    assert "group_samples" not in vars(restored) and restored.group_samples.equal(expected)
