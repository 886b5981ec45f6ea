"""Densities, supports, invalid parameters and broadcasting of observation models, against scipy."""

import numpy as np
import pytest
import torch
from problems import PRIOR, predict_line, sample_times
from scipy import stats
from torch import distributions as dist

from sbi_cfmtr import GaussianNoise, LogNormalNoise, NegativeBinomialNoise, PoissonNoise, Task
from sbi_cfmtr.observation.adapter import to_observation_model
from sbi_cfmtr.observation.base import NonNegativeModel

LEVELS = np.array([-2.0, 0.2, 0.45, 1.3])
THETA = np.c_[LEVELS, np.zeros(4)]


def create_task(noise, forward=predict_line, **settings):
    return Task(PRIOR, forward, sample_times, noise, **{"num_rows": (1, 8)} | settings)


#: Each built-in model, and its scipy distribution as a function of the prediction.
BUILT_IN_CASES = {
    "gaussian": (GaussianNoise(2.0), lambda m: stats.norm(m, 2.0)),
    "log_normal": (LogNormalNoise(0.3), lambda m: stats.lognorm(0.3, scale=m)),
    "poisson": (PoissonNoise(), stats.poisson),
    "negative_binomial": (
        NegativeBinomialNoise(lambda theta: theta[:, 1]),
        lambda m: stats.nbinom(4.0, 4.0 / (4.0 + m)),
    ),
}


@pytest.mark.parametrize("name", BUILT_IN_CASES)
@pytest.mark.parametrize("prediction", [7.0, 1e6])
def test_built_in_noise_matches_scipy(name, prediction):
    noise, create_reference = BUILT_IN_CASES[name]
    reference = create_reference(prediction)
    task = Task(
        PRIOR,
        lambda theta, design: theta[:, :1].expand(-1, design.shape[1]),
        None,
        noise,
        num_rows=5,
    )
    theta = torch.tensor([[prediction, 4.0]])
    x = task.simulate(theta.expand(4000, -1))
    assert float(x.double().mean()) == pytest.approx(reference.mean(), rel=0.02)
    assert float(x.double().std()) == pytest.approx(reference.std(), rel=0.03)
    is_discrete = isinstance(reference.dist, stats.rv_discrete)
    expected = (reference.logpmf if is_discrete else reference.logpdf)(x[0].double().numpy())
    assert float(task.log_likelihood(theta, x[0])) == pytest.approx(expected.sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (GaussianNoise(0.5), 1 / 0.25),
        (LogNormalNoise(0.5), 1 / (0.25 * 7**2)),
        (PoissonNoise(), 1 / 7),
        (NegativeBinomialNoise(2.0), 1 / (7 + 7**2 / 2)),
        (lambda prediction, theta: dist.Laplace(prediction, 0.5), 1 / 0.25),
    ],
)
def test_fisher_information_matches_closed_form(noise, expected):
    prediction = torch.full((1, 500, 1), 7.0)
    actual = to_observation_model(noise).compute_sqrt_information(
        prediction, torch.zeros(1, 2), torch.zeros(500, 0)
    )
    assert float(actual.square().mean()) == pytest.approx(expected, rel=0.05)


def test_observation_model_subclass_needs_only_its_distribution():
    class GammaNoise(NonNegativeModel):
        def __call__(self, prediction, theta, design=None):
            return dist.Gamma(torch.full_like(prediction, 4.0), 4.0 / prediction)

    task = create_task(GammaNoise())
    expected = [-np.inf, *stats.gamma(4.0, scale=LEVELS[1:] / 4).logpdf(0.4)]
    assert task.log_likelihood(THETA, [[0.5, 0.4]]).tolist() == pytest.approx(expected)
    assert task.simulate(THETA, [[0.5]])[:, 0, 1].isnan().tolist() == [True, False, False, False]


def shift_distribution(distribution, loc):
    return dist.TransformedDistribution(distribution, dist.AffineTransform(loc, 1.0))


def create_exponential_delay(prediction, theta):
    return shift_distribution(dist.Exponential(torch.full_like(prediction, 2.0)), prediction)


def create_delay_mixture(prediction, theta):
    weights = dist.Categorical(torch.tensor([0.3, 0.7]).expand(*prediction.shape, 2))
    loc = torch.stack([prediction, prediction - 1], -1)
    return dist.MixtureSameFamily(weights, create_exponential_delay(loc, theta))


SUPPORT_CASES = {
    "exponential": (create_exponential_delay, stats.expon(LEVELS, 0.5).pdf(0.4)),
    "half_normal": (
        lambda prediction, theta: shift_distribution(
            dist.HalfNormal(torch.ones_like(prediction)), prediction
        ),
        stats.halfnorm(LEVELS).pdf(0.4),
    ),
    "pareto": (
        lambda prediction, theta: dist.Pareto(prediction, 2.0),
        np.nan_to_num(stats.pareto(2.0, scale=LEVELS).pdf(0.4)),
    ),
    "mixture": (
        create_delay_mixture,
        0.3 * stats.expon(LEVELS, 0.5).pdf(0.4) + 0.7 * stats.expon(LEVELS - 1, 0.5).pdf(0.4),
    ),
}


@pytest.mark.parametrize("name", SUPPORT_CASES)
def test_log_likelihood_is_minus_infinity_outside_support(name):
    noise, expected_density = SUPPORT_CASES[name]
    actual = create_task(noise).log_likelihood(THETA, [[0.5, 0.4]])
    assert np.array_equal(actual == -torch.inf, expected_density == 0)
    assert actual.exp().numpy() == pytest.approx(expected_density)


@pytest.mark.parametrize(
    "noise",
    [
        PoissonNoise(),
        lambda prediction, theta: PoissonNoise()(prediction, theta),
        lambda prediction, theta: dist.Poisson(prediction),
    ],
)
def test_negative_mean_is_a_failure_for_any_poisson_noise(noise):
    task = create_task(noise)
    actual = task.log_likelihood(THETA, [[0.5, 0.0]])
    assert actual.tolist() == pytest.approx([-np.inf, *stats.poisson(LEVELS[1:]).logpmf(0)])
    assert task.simulate(THETA, [[0.5]])[:, 0, 1].isnan().tolist() == [True, False, False, False]
    # The prediction is 100 at t = 1 and -0.001, a solver's rounding error, at t = 0.
    rounded = task.log_likelihood(np.array([[-1e-3, 100.001]]), [[0.0, 0.0], [1.0, 90.0]])
    assert float(rounded) == pytest.approx(stats.poisson(100).logpmf(90))


@pytest.mark.parametrize("noise", [LogNormalNoise(0.3), NegativeBinomialNoise(2.0)])
def test_negative_mean_is_a_failure_in_other_wrapped_noise(noise):
    wrapped = create_task(lambda prediction, theta: noise(prediction, theta))
    actual = wrapped.log_likelihood(THETA, [[0.5, 1.0]])
    assert actual[0] == -torch.inf
    assert torch.equal(actual, create_task(noise).log_likelihood(THETA, [[0.5, 1.0]]))


def predict_concentration(theta, design):
    return theta[:, :1].exp() * design[..., 0].abs()


@pytest.mark.parametrize(
    "noise",
    [
        LogNormalNoise(0.1),
        PoissonNoise(),
        lambda prediction, theta: LogNormalNoise(0.1)(prediction, theta),
        lambda prediction, theta: dist.Normal(prediction, 0.1 * prediction),
    ],
)
def test_row_with_zero_prediction_is_reported_by_cell(noise):
    task = create_task(noise, predict_concentration, measured_names=["conc"])
    with pytest.raises(ValueError, match=r"row 1, column 1 \('conc'\) is 2: .* predicts 0"):
        task.log_likelihood(THETA, [[0.5, 1.0], [0.0, 2.0]])
    assert task.simulate(THETA, [[0.0]]).eq(0).all()


def test_zero_prediction_for_some_parameters_only_excludes_those():
    task = create_task(
        LogNormalNoise(0.3), lambda theta, design: predict_line(theta, design).relu()
    )
    assert task.log_likelihood(THETA[:1], [[0.5, 0.4]]) == -torch.inf
    expected = stats.lognorm(0.3, scale=LEVELS[1:]).logpdf(0.4)
    assert task.log_likelihood(THETA, [[0.5, 0.4]])[1:].numpy() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("noise", "value"),
    [
        (PoissonNoise(), 2.5),
        (PoissonNoise(), -1.0),
        (NegativeBinomialNoise(2.0), 0.5),
        (LogNormalNoise(0.3), 0.0),
        (lambda prediction, theta: PoissonNoise()(prediction, theta), -1.0),
        (lambda prediction, theta: dist.Binomial(4, prediction.sigmoid()), 2.5),
    ],
)
def test_impossible_measurement_is_reported_by_cell(noise, value):
    with pytest.raises(ValueError, match=f"row 1, column 1 .* is {value:g}: .* cannot give"):
        create_task(noise).log_likelihood(THETA, [[0.1, 1.0], [0.2, value]])


def test_distribution_subclass_may_extend_inherited_support():
    class ZeroInflated(dist.LogNormal):
        def log_prob(self, value):
            return super().log_prob(value).where(value > 0, 0) + np.log(0.5)

    task = create_task(lambda prediction, theta: ZeroInflated(prediction, 1.0))
    assert task.log_likelihood(THETA, [[0.5, 0.0]]).numpy() == pytest.approx(np.log(0.5))


@pytest.mark.parametrize("measured_names", [None, ["y"]])
@pytest.mark.parametrize(
    "get_scale",
    [lambda theta: theta[:, 1:2], lambda theta: theta[:, 1], lambda theta: theta[0, 1]],
)
def test_incorrect_broadcasting_is_rejected_before_any_solve(get_scale, measured_names):
    def create_noise(prediction, theta):
        return dist.Normal(prediction, get_scale(theta).exp())

    with pytest.raises(ValueError, match=r"shape \(7, 5, 1\).*\(7, 2\).*theta\[:, k, None, None\]"):
        create_task(create_noise, pytest.fail, num_rows=7, measured_names=measured_names)


def test_correct_broadcasting_gives_each_set_its_scale():
    def create_noise(prediction, theta):
        return dist.Normal(prediction, theta[:, 1, None, None].exp())

    theta = np.c_[LEVELS, LEVELS[::-1]]
    expected = 4 * stats.norm(LEVELS, np.exp(LEVELS[::-1])).logpdf(0.4)
    for noise in (create_noise, GaussianNoise(lambda theta: theta[:, 1].exp())):
        actual = create_task(noise).log_likelihood(theta, [[0.0, 0.4]] * 4)
        assert actual.numpy() == pytest.approx(expected)
