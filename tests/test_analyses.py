"""The manual's worked analyses on real data, against references that use only NumPy and SciPy."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from analysis_pages import ROOT, follow_page, read_blocks
from scipy import optimize, special, stats

#: The mean and the sd of posteriordb's reference posterior `hudson_lynx_hare-lotka_volterra`.
LYNX_HARE_REFERENCE = {
    "alpha": (0.547, 0.063),
    "beta": (0.02775, 0.00415),
    "gamma": (0.800, 0.089),
    "delta": (0.02409, 0.00353),
    "hare_1900": (34.04, 2.92),
    "lynx_1900": (5.936, 0.531),
    "hare_sd": (0.248, 0.043),
    "lynx_sd": (0.251, 0.044),
}
#: The mean and the sd of 12,000 draws of NumPyro's NUTS.
THEOPHYLLINE_REFERENCE = {
    "lKe": (-2.458, 0.058),
    "lKa": (0.480, 0.205),
    "lCl": (-3.223, 0.071),
    "sigma": (0.711, 0.050),
    "sd(lKe)": (0.068, 0.052),
    "sd(lKa)": (0.688, 0.150),
    "sd(lCl)": (0.209, 0.057),
}
#: The `QUANTILE_LEVELS` of the further cases, from the particle filter in benchmarks/forecasts.py.
KIKWIT_CHAIN_REFERENCE = (29, 52, 116)
DRAW_COUNT = 20_000
MIN_REFERENCE_ESS = 3000
QUANTILE_LEVELS = [0.05, 0.5, 0.95]


@pytest.mark.parametrize("page_name", ["lynx-hare.md", "theophylline.md", "kikwit.md"])
def test_listed_model_equals_example_file(page_name):
    blocks = [block for block in read_blocks(page_name) if block.file_name]
    assert blocks
    for block in blocks:
        assert block.code == (ROOT / "examples" / block.file_name).read_text(encoding="utf-8")


def sample_by_importance(compute_log_joint, dimension, generator):
    """Resample adaptive Student-t importance draws from a density of z, (M, dimension)."""
    optimum = optimize.minimize(lambda z: -compute_log_joint(z[None])[0], np.zeros(dimension))
    mean = optimum.x
    covariance = optimum.hess_inv
    for count in [DRAW_COUNT // 5] * 3 + [DRAW_COUNT]:
        proposal = stats.multivariate_t(mean, 1.2 * covariance, df=5, seed=generator)
        z = proposal.rvs(count)
        weights = special.softmax(compute_log_joint(z) - proposal.logpdf(z))
        mean = weights @ z
        covariance = np.cov(z.T, aweights=weights)
    assert 1 / (weights**2).sum() > MIN_REFERENCE_ESS
    return generator.choice(z, DRAW_COUNT, p=weights)


def assert_moments_match(summary, reference_draws, tolerance=0.12):
    """Compare the columns `mean` and `sd` with (M, rows) draws, in units of their sd."""
    sd = reference_draws.std(0)
    assert np.abs((summary["mean"] - reference_draws.mean(0)) / sd).max() < tolerance
    assert np.abs(summary["sd"] / sd - 1).max() < 1.5 * tolerance


def assert_quantiles_match(quantiles, reference_draws):
    """Compare the `QUANTILE_LEVELS`, (3, ...), with their ranks among (M, ...) draws."""
    lower_ranks = (reference_draws[:, None] < quantiles).mean(0).T
    upper_ranks = (reference_draws[:, None] <= quantiles).mean(0).T
    tolerance = np.array([0.022, 0.05, 0.022])
    assert (lower_ranks - tolerance < QUANTILE_LEVELS).all()
    assert (upper_ranks + tolerance > QUANTILE_LEVELS).all()


def assert_summary_matches(path, reference):
    summary = pd.read_csv(path, index_col="parameter")
    for name, (mean, sd) in reference.items():
        actual = summary.loc[name, ["mean", "sd"]].tolist()
        assert actual == pytest.approx([mean, sd], abs=0.1 * sd), name


@pytest.mark.analysis
def test_lynx_hare_matches_posteriordb(find_real_data):
    shutil.copy(find_real_data("lynx_hare.csv"), ".")
    _, output = follow_page("lynx-hare.md")
    assert "You can trust" in output
    assert len((ROOT / "examples" / "lynx_hare.py").read_text().splitlines()) <= 20
    assert_summary_matches("result/summary.csv", LYNX_HARE_REFERENCE)


def to_theophylline_parameters(z):
    return np.exp([-2.5, 0.5, -3, -0.5] + z * [0.5, 1, 0.5, 0.5])


def predict_concentration(parameters, dose, hours):
    ke, ka, clearance, _ = parameters.T[..., None]
    return dose * ke * ka / (clearance * (ka - ke)) * (np.exp(-ke * hours) - np.exp(-ka * hours))


def sample_subject(rows, generator):
    dose, hours, measured = rows[["Dose", "Time", "conc"]].to_numpy().T

    def compute_log_joint(z):
        parameters = to_theophylline_parameters(z)
        mean = predict_concentration(parameters, dose, hours)
        sd = parameters[:, 3:]
        log_density = -(((measured - mean) / sd) ** 2) / 2 - np.log(sd)
        log_likelihood = np.where(measured < 1, special.log_ndtr((1 - mean) / sd), log_density)
        return log_likelihood.sum(1) - (z**2).sum(1) / 2

    return to_theophylline_parameters(sample_by_importance(compute_log_joint, 4, generator))


@pytest.mark.analysis
@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
def test_theophylline_matches_nuts_jointly_and_importance_sampling_separately(
    find_real_data, monkeypatch
):
    monkeypatch.syspath_prepend(Path.cwd())
    table = pd.read_csv(shutil.copy(find_real_data("theophylline.csv"), "."))
    variables, output = follow_page("theophylline.md")
    assert len(Path("theophylline_population.py").read_text().splitlines()) <= 25
    assert "The posterior is exact. Its" in output and "Do not trust" not in output
    assert_summary_matches("population/summary.csv", THEOPHYLLINE_REFERENCE)
    coefficient = variables["result"].coefficient_samples["lCl", "log_weight"]
    assert [coefficient.mean(), coefficient.std()] == pytest.approx([-0.5, 0.5], abs=0.1)
    assert variables["comparison"]["elpd_diff"].abs().max() < 2.5
    forecast = variables["after_12_hours"]
    assert [forecast.mean(), forecast.std()] == pytest.approx([4.1, 0.6], abs=0.15)
    assert variables["ranking"].table.sort_values("gain")["Time"].iloc[[0, -1]].tolist() == [24, 4]

    predictions = pd.read_csv("result/predictions.csv", index_col="Subject")
    generator = np.random.default_rng(0)
    assert len(variables["half_lives"]) == 12
    for subject, rows in table.groupby("Subject"):
        parameters = sample_subject(rows, generator)
        assert_moments_match(variables["summary"].loc[subject][:4], parameters)
        half_life = np.log(2) / parameters[:, 0]
        assert_quantiles_match(variables["half_lives"].loc[subject].to_numpy(), half_life)
        predicted = predictions.loc[subject][2::10]
        hours = predicted["Time"].to_numpy()
        curves = predict_concentration(parameters, rows["Dose"].iloc[0], hours)
        assert_quantiles_match(predicted[["q05", "median", "q95"]].to_numpy().T, curves)
        measured = generator.normal(curves, parameters[:, 3:]).clip(min=1)
        assert_quantiles_match(predicted.filter(like="measurement_").to_numpy().T, measured)


def to_kikwit_parameters(z):
    """Return the parameters, and the log prior density of z.

    The first coordinate is the growth rate instead of R0, which straightens a curved ridge.
    """
    growth_rate = 0.04 + 0.004 * z[:, :1].clip(-9, 9)
    others = [np.exp(-2.3), 9, 7, 1, 10] * np.exp(z[:, 1:].clip(-6, 6) * [0.7, 0.2, 0.2, 1, 1])
    factors = 1 + growth_rate * others[:, 1:3]
    r0 = factors.prod(1)
    r0_derivative = (others[:, 1:3] * factors[:, ::-1]).sum(1)
    log_prior = stats.uniform(1, 2).logpdf(r0) + np.log(r0_derivative) - (z[:, 1:] ** 2).sum(1) / 2
    return np.column_stack([r0, others]), log_prior


def predict_onsets(parameters, last_day):
    """Return the rate of onsets on days 0 to `last_day`, by the classical Runge-Kutta method."""
    r0, decay, incubation, period, initial_cases, _ = parameters.T

    def compute_derivative(day, state):
        contact_rate = r0 / period * np.exp(-decay * max(day - 123, 0))
        infections = contact_rate * state[0] * state[2] / 5_364_500
        onsets = state[1] / incubation
        return np.array([-infections, infections - onsets, onsets - state[2] / period])

    states = [np.array([5_364_500 - initial_cases, 0 * initial_cases, initial_cases])]
    for day in range(last_day):
        k1 = compute_derivative(day, states[-1])
        k2 = compute_derivative(day + 0.5, states[-1] + k1 / 2)
        k3 = compute_derivative(day + 0.5, states[-1] + k2 / 2)
        k4 = compute_derivative(day + 1, states[-1] + k3)
        states.append(states[-1] + (k1 + 2 * k2 + 2 * k3 + k4) / 6)
    return (np.array(states)[:, 1] / incubation).T


def create_count_distribution(parameters, mean):
    dispersion = parameters[:, 5:]
    return stats.nbinom(dispersion, dispersion / (dispersion + mean.clip(min=1e-9)))


def sample_kikwit(onsets, generator):
    def compute_log_joint(z):
        parameters, log_prior = to_kikwit_parameters(z)
        mean = predict_onsets(parameters, len(onsets) - 1)[:, 54:]
        return create_count_distribution(parameters, mean).logpmf(onsets[54:]).sum(1) + log_prior

    return to_kikwit_parameters(sample_by_importance(compute_log_joint, 6, generator))[0]


@pytest.mark.analysis
def test_kikwit_forecast_matches_importance_sampling_and_covers_outcome(find_real_data):
    onsets = pd.read_csv(shutil.copy(find_real_data("ebola_kikwit_1995.csv"), "."))["onset"]
    variables, _ = follow_page("kikwit.md")
    generator = np.random.default_rng(0)
    parameters = sample_kikwit(onsets[:136], generator)
    summary = pd.read_csv("result/summary.csv", index_col="parameter")
    assert_moments_match(summary[:6], parameters)
    probability = (parameters[:, 0] * np.exp(-12 * parameters[:, 1]) <= 1).mean()
    assert summary["mean"]["turned_by_day_135"] == pytest.approx(probability, abs=0.03)

    counts = create_count_distribution(parameters, predict_onsets(parameters, 191)[:, 136:])
    quantiles = variables["further_cases"].quantile(QUANTILE_LEVELS).to_numpy()
    assert_quantiles_match(quantiles, counts.rvs(random_state=generator).sum(1))
    assert quantiles[0] < onsets[136:].sum() < quantiles[2]
    predictions = pd.read_csv("result/predictions.csv")
    assert predictions["day"].tolist() == list(range(136, 192))
    assert predictions["date"][0] == "1995-05-22"

    chain_quantiles = variables["chain_cases"].quantile(QUANTILE_LEVELS).to_numpy()
    assert chain_quantiles == pytest.approx(KIKWIT_CHAIN_REFERENCE, rel=0.4)
