"""SciPy's distributions as priors, compared with SciPy's own functions."""

import json
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Normal

from sbi_cfmtr import FMPE_Transformer
from sbi_cfmtr.priors import Normalizer, deserialize_prior, parse_prior, serialize_prior

DISTRIBUTIONS = {
    "cut at zero": stats.truncnorm(-3 / 7, math.inf, loc=0.3, scale=0.7),
    "cut in a tail": stats.truncnorm(30, 31),
    "upper bound": stats.truncnorm(-math.inf, 1),
    "distant bound": stats.truncnorm(-1e9, math.inf, loc=1e9),
    "singular": stats.gamma(0.2),
    "heavy tails": stats.cauchy(),
    "corner": stats.triang(0.3),
    "jumps": stats.rv_histogram(([1, 5, 2], [0, 1, 2, 3]), density=False),
    "decades": stats.loguniform(1e-30, 1),
    "truncate": stats.truncate(stats.Normal(mu=1, sigma=0.5), lb=0),
    "mixture": stats.Mixture([stats.Normal(), stats.Normal(mu=8, sigma=0.5)]),
}
SLAB_AND_SPIKE = [stats.Normal(), stats.Normal(mu=1000, sigma=0.1)]


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_tabulated_prior_matches_scipy(name):
    distribution = DISTRIBUTIONS[name]
    prior = parse_prior(distribution)
    normalizer = Normalizer(prior)
    z = torch.linspace(-5.5, 5.5, 200, dtype=torch.float64)[:, None].requires_grad_()
    theta = normalizer.to_theta(z)
    values = theta.detach().numpy()[:, 0]
    expected = distribution.logpdf(values)
    assert prior.log_prob(theta.detach()).numpy() == pytest.approx(expected, abs=2e-4)
    levels = np.sort(distribution.cdf(values))
    assert levels == pytest.approx(stats.norm.cdf(z.detach()[:, 0]), abs=1e-5)
    (slopes,) = torch.autograd.grad(theta.sum(), z)
    log_density = stats.norm.logpdf(z.detach()) - slopes.abs().log().numpy()
    assert log_density[:, 0] == pytest.approx(expected, abs=2e-4)


def test_tabulated_prior_is_accurate_150_sds_into_tail():
    distribution = stats.truncnorm(-2, math.inf, loc=1, scale=0.5)
    theta = torch.tensor([[1e-60], [76.0], [-0.1]], dtype=torch.float64)
    expected = distribution.logpdf(theta[:, 0])
    assert parse_prior(distribution).log_prob(theta).numpy() == pytest.approx(expected, abs=0.01)


def test_scipy_prior_draws_from_torch_generator_and_survives_serialization():
    prior = parse_prior([stats.beta(2, 5), Normal(0.0, 1.0)])
    restored = deserialize_prior(json.loads(json.dumps(serialize_prior(prior))))
    draws = []
    for numpy_seed, distribution in enumerate([prior, restored]):
        torch.manual_seed(0)
        np.random.seed(numpy_seed)
        draws.append(distribution.sample((5000,)))
    assert torch.equal(*draws)
    assert stats.kstest(draws[0][:, 0], stats.beta(2, 5).cdf).pvalue > 0.001


def test_multivariate_scipy_priors_keep_their_density():
    parts = [stats.dirichlet([1, 2, 3]), stats.multivariate_normal([0, 1], [[2, 1], [1, 1]])]
    theta = torch.tensor([[0.2, 0.3, 0.5, 1.0, -1.0]], dtype=torch.float64)
    expected = parts[0].logpdf(theta[0, :3].numpy()) + parts[1].logpdf(theta[0, 3:].numpy())
    prior = parse_prior(parts)
    assert float(prior.log_prob(theta)) == pytest.approx(expected)
    assert float(Normalizer(prior).compute_theta_log_prior(theta)) == pytest.approx(expected)


class UnnormalizedExponential(stats.rv_continuous):
    def _pdf(self, x):
        return 2 * np.exp(-x)

    def _ppf(self, level):
        return -np.log1p(-level)


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (stats.poisson(3), "is discrete"),
        (stats.Binomial(n=3, p=0.2), "is discrete"),
        (stats.norm(0, -1), "Check its arguments"),
        (stats.norm([0, 1]), "one SciPy distribution for each"),
        (stats.gamma, r"Write gamma\(a\)"),
        (stats.wishart(3, 1), "only `dirichlet"),
        (stats.rv_histogram(([1, 0, 2], [0, 1, 2, 3]), density=False), "negligible density near 1"),
        (UnnormalizedExponential(a=0), "integrates to 2"),
        (stats.Mixture(SLAB_AND_SPIKE, weights=[0.9995, 0.0005]), "integrates to 0.9995"),
        (math.nan, "must be finite"),
    ],
)
def test_invalid_marginal_error_names_parameter(distribution, message):
    with pytest.raises(ValueError, match=rf"parameter 1 \('rate'\).*{message}"):
        FMPE_Transformer({"a": Normal(0.0, 1.0), "rate": distribution})
