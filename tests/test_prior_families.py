"""The density, draws and support of each prior family in z, compared with scipy."""

import copy
import functools
import math

import numpy as np
import pytest
import torch
from custom_priors import NumpyPrior, OrderedPairPrior, ScipyPrior, transform_prior
from scipy import special, stats
from torch import distributions, tensor

from sbi_cfmtr import Architecture, FMPE_Transformer
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.priors import (
    Normalizer,
    compute_fingerprint,
    matches_fingerprint,
    parse_prior,
    sample_in_support,
)


def create_mixture(components):
    return distributions.MixtureSameFamily(
        distributions.Categorical(tensor([0.25, 0.75])), components
    )


def create_mixture_cdf(first, second):
    return lambda theta: 0.25 * first.cdf(theta) + 0.75 * second.cdf(theta)


def create_circular_cdf(loc, concentration, shift=0.0):
    cdf = stats.vonmises(concentration, loc).cdf
    return lambda theta: cdf(theta - shift) - cdf(-math.pi)


def create_continuous_bernoulli_cdf(p):
    return lambda theta: (p**theta * (1 - p) ** (1 - theta) + p - 1) / (2 * p - 1)


COMPONENT_VALUES = tensor([1.0, 3.0])
PRIORS_AND_CDFS = {
    "beta": (distributions.Beta(2.0, 300.0), stats.beta(2, 300).cdf),
    "beta, u-shaped": (distributions.Beta(0.1, 0.1), stats.beta(0.1, 0.1).cdf),
    "cauchy": (distributions.Cauchy(1e3, 50.0), stats.cauchy(1e3, 50).cdf),
    "chi2": (distributions.Chi2(0.5), stats.chi2(0.5).cdf),
    "continuous bernoulli": (
        distributions.ContinuousBernoulli(0.01),
        create_continuous_bernoulli_cdf(0.01),
    ),
    "exponential": (distributions.Exponential(1e-6), stats.expon(0, 1e6).cdf),
    "f": (distributions.FisherSnedecor(1.0, 2.0), stats.f(1, 2).cdf),
    "gamma, diffuse": (distributions.Gamma(0.01, 0.01), stats.gamma(0.01, scale=100).cdf),
    "gamma, narrow": (distributions.Gamma(1e6, 1e6), stats.gamma(1e6, scale=1e-6).cdf),
    "generalized pareto": (
        distributions.GeneralizedPareto(0.0, 1.0, 0.2),
        stats.genpareto(0.2).cdf,
    ),
    "generalized pareto, 0": (
        distributions.GeneralizedPareto(1.0, 2.0, 0.0),
        stats.expon(1, 2).cdf,
    ),
    "generalized pareto, bounded": (
        distributions.GeneralizedPareto(0.0, 1.0, -0.5),
        stats.genpareto(-0.5).cdf,
    ),
    "generalized pareto, float64": (
        distributions.GeneralizedPareto(tensor(0.0, dtype=torch.float64), 1.0, 1.5),
        stats.genpareto(1.5).cdf,
    ),
    "gumbel": (distributions.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2).cdf),
    "half-cauchy": (distributions.HalfCauchy(25.0), stats.halfcauchy(0, 25).cdf),
    "half-normal": (distributions.HalfNormal(1e-5), stats.halfnorm(0, 1e-5).cdf),
    "inverse gamma": (distributions.InverseGamma(0.5, 2.0), stats.invgamma(0.5, scale=2).cdf),
    "kumaraswamy": (distributions.Kumaraswamy(5.0, 0.5), lambda theta: 1 - (1 - theta**5) ** 0.5),
    "laplace": (distributions.Laplace(-3.0, 0.5), stats.laplace(-3, 0.5).cdf),
    "log-normal": (distributions.LogNormal(0.0, 8.0), stats.lognorm(8).cdf),
    "pareto": (distributions.Pareto(2.0, 1.0), stats.pareto(1, scale=2).cdf),
    "relaxed bernoulli": (
        distributions.RelaxedBernoulli(tensor(2.0), logits=tensor(1.0)),
        lambda theta: special.expit(2 * special.logit(theta) - 1),
    ),
    "student": (distributions.StudentT(0.7), stats.t(0.7).cdf),
    "von mises": (distributions.VonMises(3.0, 1.0), create_circular_cdf(3, 1)),
    "von mises, narrow": (distributions.VonMises(-9.0, 40.0), create_circular_cdf(-9, 40)),
    "von mises, shifted": (
        transform_prior(distributions.VonMises(3.0, 1.0), distributions.AffineTransform(10.0, 1.0)),
        create_circular_cdf(3, 1, 10),
    ),
    "weibull": (distributions.Weibull(2.0, 0.3), stats.weibull_min(0.3, scale=2).cdf),
    "exp of half-normal": (
        transform_prior(distributions.HalfNormal(2.0), distributions.ExpTransform()),
        lambda theta: stats.halfnorm(0, 2).cdf(np.log(theta)),
    ),
    "mixture of von mises": (
        create_mixture(distributions.VonMises(COMPONENT_VALUES, 2.0)),
        lambda theta: (
            0.25 * create_circular_cdf(1, 2)(theta) + 0.75 * create_circular_cdf(3, 2)(theta)
        ),
    ),
    "mixture of betas": (
        create_mixture(distributions.Beta(COMPONENT_VALUES, 0.1)),
        create_mixture_cdf(stats.beta(1, 0.1), stats.beta(3, 0.1)),
    ),
    "mixture of paretos": (
        create_mixture(distributions.Pareto(COMPONENT_VALUES, 2.0)),
        create_mixture_cdf(stats.pareto(2), stats.pareto(2, scale=3)),
    ),
    "mixture of shifted exponentials": (
        create_mixture(
            transform_prior(
                distributions.Exponential(torch.ones(2)),
                distributions.AffineTransform(COMPONENT_VALUES, 1.0),
            )
        ),
        create_mixture_cdf(stats.expon(1), stats.expon(3)),
    ),
    "mixture of disjoint uniforms": (
        create_mixture(distributions.Uniform(COMPONENT_VALUES, COMPONENT_VALUES + 1)),
        create_mixture_cdf(stats.uniform(1), stats.uniform(3)),
    ),
    "custom": (ScipyPrior(stats.truncnorm(-1, 2)), stats.truncnorm(-1, 2).cdf),
    "custom, one bound": (ScipyPrior(stats.gamma(2)), stats.gamma(2).cdf),
    "numpy": (NumpyPrior(), stats.uniform(2, 3).cdf),
}


@pytest.fixture(scope="module")
def get_normalizer():
    """Return a function that creates the normalizer of each named prior once."""
    return functools.cache(lambda name: Normalizer(parse_prior(PRIORS_AND_CDFS[name][0])))


@pytest.mark.parametrize("name", PRIORS_AND_CDFS)
def test_density_and_draws_in_z_match_reference_cdf(get_normalizer, name):
    _, cdf = PRIORS_AND_CDFS[name]
    normalizer = copy.deepcopy(get_normalizer(name))
    grid = torch.linspace(-40, 40, 80_001, dtype=torch.float64)[:, None]
    cumulative = normalizer.compute_log_prior(grid).exp().cumsum(0) * 1e-3
    assert float(cumulative[-1]) == pytest.approx(1, abs=1e-3)
    z = normalizer.sample(5000, RandomStream(None))
    assert len(z.unique()) > 4980
    indices = torch.searchsorted(cumulative, tensor([0.02, 0.2, 0.4, 0.6, 0.8]).double())
    expected = cdf(normalizer.to_theta(grid[indices] + 5e-4)[:, 0].numpy())
    if normalizer.to_theta(grid[:1]) > normalizer.to_theta(grid[-1:]):
        expected = 1 - expected
    assert cumulative[indices].numpy() == pytest.approx(expected, abs=1e-3)
    assert stats.kstest(z[:, 0], lambda x: np.interp(x, grid[:, 0], cumulative)).pvalue > 1e-5


@pytest.mark.parametrize("name", PRIORS_AND_CDFS)
def test_map_is_invertible_and_defined_for_all_z(get_normalizer, name):
    normalizer = get_normalizer(name)
    z = tensor([[-1.1], [-0.3], [0.2], [0.7]], dtype=torch.float64, requires_grad=True)
    theta = normalizer.to_theta(z)
    (slopes,) = torch.autograd.grad(theta.sum(), z)
    torch.testing.assert_close(normalizer.to_normal(theta), z, atol=1e-5, rtol=0)
    torch.testing.assert_close(normalizer.compute_log_jacobian(z), slopes[:, 0].abs().log())
    (gradient,) = torch.autograd.grad(normalizer.compute_log_prior(z).sum(), z)
    difference = normalizer.compute_log_prior(z + 1e-5) - normalizer.compute_log_prior(z - 1e-5)
    has_mass = difference.isfinite()
    torch.testing.assert_close(
        gradient[has_mass, 0], difference[has_mass] / 2e-5, atol=1e-3, rtol=1e-3
    )
    extreme_z = tensor([[-1e300], [-2e3], [-60], [60], [2e3], [1e300]], dtype=torch.float64)
    assert (normalizer.compute_log_prior(extreme_z) < 0).all()
    assert normalizer.to_theta(extreme_z).isfinite().all()


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (distributions.Pareto(2.0, 3.0), stats.pareto(3, scale=2)),
        (distributions.GeneralizedPareto(0.0, 1.0, 0.2), stats.genpareto(0.2)),
        (distributions.Gamma(0.01, 0.01), stats.gamma(0.01, scale=100)),
        (distributions.Gamma(0.2, 1.0), stats.gamma(0.2)),
    ],
)
def test_normal_tail_in_z_maps_near_the_prior_tail(prior, reference):
    theta = Normalizer(parse_prior(prior)).to_theta(tensor([[4.0]]))
    assert float(theta) < 2000 * reference.isf(stats.norm.sf(4))


def test_mass_beyond_float64_resolution_is_kept():
    normalizer = Normalizer(parse_prior(distributions.Beta(0.1, 0.1)))
    z = normalizer.sample(200_000, RandomStream(None))
    likelihood = normalizer.to_theta(z) ** 12
    expected = special.betaln(12.1, 0.1) - special.betaln(0.1, 0.1)
    assert float(likelihood.mean().log()) == pytest.approx(expected, abs=0.015)
    is_unresolved = (z > normalizer.to_normal(tensor([[1 - 2.0**-52]], dtype=z.dtype))).double()
    assert float(is_unresolved.mean()) == pytest.approx(stats.beta(0.1, 0.1).cdf(2.0**-52), rel=0.1)


@pytest.mark.parametrize(
    ("prior", "value"),
    [
        (distributions.Uniform(0.0, 1.0), 1e-200),
        (distributions.Uniform(-1.0, 0.0), -1e-200),
        (distributions.Uniform(0.0, 1.0), 1 - 1e-15),
        (distributions.Gumbel(0.0, 1.0), 300.0),
        (distributions.Gumbel(0.0, 1.0), -6.0),
        (distributions.Kumaraswamy(10.0, 2.0), 1e-5),
        (distributions.Exponential(1.0), 1e4),
        (distributions.Pareto(1.0, 3.0), 1e100),
    ],
)
def test_extreme_tail_values_round_trip(prior, value):
    normalizer = Normalizer(parse_prior(prior))
    theta = tensor([[value]], dtype=torch.float64)
    z = normalizer.to_normal(theta)
    torch.testing.assert_close(normalizer.to_theta(z), theta, rtol=1e-9, atol=0)
    assert (normalizer.compute_log_prior(z) - normalizer.compute_log_jacobian(z)).isfinite()


def test_float64_prior_is_not_rounded():
    loc = 1e6 + 0.03
    marginals = [
        distributions.Normal(tensor(loc, dtype=torch.float64), 0.01),
        distributions.MultivariateNormal(torch.zeros(2), torch.eye(2)),
    ]
    prior = parse_prior(marginals)
    theta = prior.sample((1000,))
    assert float(theta[:, 0].mean()) == pytest.approx(loc, abs=2e-3)
    assert float(Normalizer(prior).to_theta(torch.zeros(1, 3).double())[0, 0]) == loc
    assert matches_fingerprint(marginals, compute_fingerprint(prior))
    marginals[0] = distributions.Normal(tensor(1e6, dtype=torch.float64), 0.01)
    assert not matches_fingerprint(marginals, compute_fingerprint(prior))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("von mises", (-math.pi, math.pi)),
        ("von mises, shifted", (10 - math.pi, 10 + math.pi)),
        ("mixture of von mises", (-math.pi, math.pi)),
        ("mixture of shifted exponentials", (1, math.inf)),
        ("custom", (-1, 2)),
        ("custom, one bound", (0, math.inf)),
        ("numpy", (2, 5)),
    ],
)
def test_undeclared_bounds_are_found(get_normalizer, name, expected):
    normalizer = get_normalizer(name)
    assert (float(normalizer.low), float(normalizer.high)) == pytest.approx(expected, abs=1e-12)
    assert not normalizer.has_zero_density_region


def test_zero_density_region_is_outside_support(get_normalizer):
    disjoint = get_normalizer("mixture of disjoint uniforms")
    assert disjoint.is_in_support(tensor([[1.5], [2.5], [3.5]])).tolist() == [True, False, True]
    ordered = Normalizer(parse_prior(OrderedPairPrior()))
    assert ordered.is_in_support(tensor([[0.2, 0.9], [0.9, 0.2]])).tolist() == [True, False]
    assert ordered.high.tolist() == [1, 1]


def test_rejection_preserves_distribution_within_support(get_normalizer):
    normalizer = get_normalizer("mixture of disjoint uniforms")
    draws = sample_in_support(normalizer, lambda index: 1 + 3 * torch.rand(2, 3000, 1))
    assert draws.shape == (2, 3000, 1)
    assert not ((draws > 2) & (draws < 3)).any()
    assert (draws > 3).double().mean((1, 2)).tolist() == pytest.approx([0.5, 0.5], abs=0.04)
    with pytest.raises(ValueError, match="lie in the prior's support"):
        sample_in_support(normalizer, lambda index: torch.full((1, 1, 1), 2.5))


@pytest.mark.parametrize("prior", [OrderedPairPrior(), PRIORS_AND_CDFS["custom"][0]])
def test_posterior_draws_have_positive_prior_density(prior):
    converted = parse_prior(prior)
    theta = converted.sample((100,))
    inference = FMPE_Transformer(
        prior, architecture=Architecture(8, 1, 8, 1), show_progress_bars=False
    )
    inference.append_simulations(theta, torch.randn(100, 1)).train(steps=1)
    draws = inference.build_posterior(solver=2).sample((500,), torch.zeros(1))
    assert converted.log_prob(draws).isfinite().all()


def test_multivariate_log_prior_matches_log_prob():
    mixed_bounds = distributions.GeneralizedPareto(torch.zeros(2), 1.0, tensor([0.2, -0.5]))
    low_rank = distributions.LowRankMultivariateNormal(
        torch.zeros(30), torch.ones(30, 1), torch.ones(30)
    )
    for prior in map(
        parse_prior, (mixed_bounds, low_rank, distributions.StudentT(torch.full((50,), 3.0)))
    ):
        normalizer = Normalizer(prior)
        z = normalizer.sample(20, RandomStream(None))
        expected = prior.log_prob(normalizer.to_theta(z).float()).double()
        actual = normalizer.compute_log_prior(z) - normalizer.compute_log_jacobian(z)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
