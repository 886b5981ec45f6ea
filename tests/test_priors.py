"""The normalizer, serialization and comparison of common priors."""

import json
import math
import re

import pytest
import torch
from problems import create_trainer
from sbi.utils import BoxUniform
from torch import distributions

from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.priors import (
    Normalizer,
    compute_fingerprint,
    describe_prior_difference,
    deserialize_prior,
    matches_fingerprint,
    parse_prior,
    serialize_prior,
)

ONE = torch.ones(1)
NORMAL = distributions.Normal(0.0, 1.0)
UNIFORM = distributions.Uniform(0.0, 1.0)
GAMMA = distributions.Gamma(2.0, 1.0)
LOG_UNIFORM = distributions.TransformedDistribution(
    distributions.Uniform(math.log(1e-6), math.log(1e-3)), distributions.ExpTransform()
)
STANDARD_NORMAL_PRIORS = {
    "box": BoxUniform(torch.tensor([-1.0, 1e-5]), torch.tensor([300.0, 2e-5])),
    "multivariate": distributions.MultivariateNormal(
        torch.ones(2), torch.tensor([[2.0, 1.3], [1.3, 1.0]])
    ),
    "log-normal": distributions.LogNormal(torch.zeros(3), 2.0),
    "log-uniform": LOG_UNIFORM,
    "log-box": distributions.TransformedDistribution(
        BoxUniform(-torch.ones(2), torch.ones(2)), distributions.ExpTransform()
    ),
    "list": [distributions.Uniform(0 * ONE, ONE), distributions.Normal(5.0, 0.1), LOG_UNIFORM],
    "decreasing": distributions.TransformedDistribution(
        distributions.Uniform(0.0, 1.0), distributions.AffineTransform(3.0, -2.0)
    ),
    "gumbel": distributions.Gumbel(ONE, ONE),
    "weibull": distributions.Weibull(ONE, 2 * ONE),
}
STANDARDIZED_PRIORS = {
    "gamma, beta": [distributions.Gamma(2 * ONE, ONE), distributions.Beta(2 * ONE, 3 * ONE)],
    "half-normal": distributions.HalfNormal(ONE),
    "cauchy": distributions.Cauchy(ONE, ONE),
    "pareto": distributions.Pareto(2 * ONE, 3 * ONE),
    "mixture": distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(2)),
        distributions.Independent(distributions.Normal(4 * torch.eye(2), 1.0), 1),
    ),
}
PRIORS = STANDARD_NORMAL_PRIORS | STANDARDIZED_PRIORS


def create_box(upper_bounds):
    return BoxUniform(torch.zeros(len(upper_bounds)), torch.tensor(upper_bounds).float())


@pytest.mark.parametrize("name", PRIORS)
def test_normalizer_round_trips_with_correct_jacobian(name):
    prior = parse_prior(PRIORS[name])
    normalizer = Normalizer(prior)
    theta = prior.sample((2000,))
    z = normalizer.to_normal(theta)
    assert normalizer.is_in_support(theta).all()
    assert torch.allclose(normalizer.to_theta(z), theta, rtol=1e-3, atol=1e-5)
    theta_log_prob = normalizer.compute_log_prior(z) - normalizer.compute_log_jacobian(z)
    assert torch.allclose(theta_log_prob, prior.log_prob(theta), atol=1e-2)
    point = z[0].double()
    jacobian = torch.autograd.functional.jacobian(normalizer.to_theta, point)
    assert float(normalizer.compute_log_jacobian(point)) == pytest.approx(
        float(jacobian.slogdet()[1])
    )
    if name in STANDARD_NORMAL_PRIORS:
        assert torch.allclose(torch.atleast_2d(z.T.cov()), torch.eye(z.shape[1]), atol=0.12)


@pytest.mark.parametrize("name", PRIORS)
def test_extreme_z_maps_into_support(name):
    prior = parse_prior(PRIORS[name])
    normalizer = Normalizer(prior)
    theta = normalizer.to_theta(torch.tensor([[-1e4], [1e4]]).expand(2, len(normalizer.low)))
    assert ((theta > normalizer.low) & (theta < normalizer.high)).all()
    assert normalizer.to_normal(theta).isfinite().all()


def test_log_uniform_bounds_are_transformed():
    normalizer = Normalizer(parse_prior(LOG_UNIFORM))
    assert [float(normalizer.low), float(normalizer.high)] == pytest.approx([1e-6, 1e-3], rel=1e-5)


@pytest.mark.parametrize("name", PRIORS)
def test_serialization_preserves_log_prob(name):
    prior = parse_prior(PRIORS[name])
    deserialized = deserialize_prior(json.loads(json.dumps(serialize_prior(prior))))
    theta = prior.sample((50,))
    assert torch.allclose(deserialized.log_prob(theta), prior.log_prob(theta), atol=1e-5)


@pytest.mark.parametrize("name", PRIORS)
def test_posterior_draws_lie_in_prior_support(name):
    prior = parse_prior(PRIORS[name])
    theta = prior.sample((300,))
    inference = create_trainer(PRIORS[name]).append_simulations(
        theta, theta + torch.randn_like(theta)
    )
    inference.train(steps=2)
    posterior = inference.build_posterior(solver=2)
    draws = posterior.sample((200,), x=theta[0])
    assert prior.log_prob(draws).isfinite().all()
    assert posterior.log_prob(draws, x=theta[0]).isfinite().all()


def test_discrete_prior_error_names_parameter():
    with pytest.raises(ValueError, match=r"parameter 1 \('count'\) is discrete"):
        create_trainer(
            [distributions.Normal(ONE, ONE), distributions.Poisson(ONE)],
            parameter_names=["rate", "count"],
        )


def test_missing_or_oversized_prior_is_rejected():
    with pytest.raises(TypeError, match="Pass the torch or SciPy distribution"):
        create_trainer(None)
    with pytest.raises(ValueError, match="limit is 256"):
        create_trainer(distributions.Normal(torch.zeros(257), 1.0))


def test_seeded_stream_equals_seeded_global_generator():
    normalizer = Normalizer(parse_prior([NORMAL, GAMMA, distributions.HalfNormal(1.0)]))
    global_state = torch.get_rng_state()
    draws = normalizer.sample_theta(5, RandomStream(3))
    assert torch.equal(torch.get_rng_state(), global_state)
    torch.manual_seed(3)
    assert torch.equal(normalizer.sample_theta(5, RandomStream(None)), draws)


@pytest.mark.parametrize(
    ("original", "changed", "message"),
    [
        ([NORMAL, UNIFORM], [UNIFORM, NORMAL], r"parameter 0 \('a'\)"),
        ([UNIFORM, NORMAL], [NORMAL, UNIFORM], r"parameter 0 \('a'\)"),
        ([NORMAL, GAMMA, UNIFORM], [NORMAL, UNIFORM, GAMMA], r"parameter 1 \('b'\)"),
        ([NORMAL, NORMAL], [NORMAL, distributions.Normal(0.0, 1.05)], r"parameter 1 \('b'\)"),
        (create_box([1, 2]), create_box([2, 1]), r"parameter 0 \('a'\)"),
        # The first two marginals are equal, but receive different random numbers.
        (create_box([1, 1, 9]), [UNIFORM] * 3, r"parameter 2 \('c'\)"),
        (create_box([1, 1.05]), [UNIFORM] * 2, "could not be traced"),
        ([NORMAL] * 2, [NORMAL] * 3, "count is 3 instead of 2"),
    ],
)
def test_prior_difference_names_first_changed_parameter(original, changed, message):
    fingerprint = compute_fingerprint(parse_prior(original))
    assert matches_fingerprint(original, fingerprint)
    assert not matches_fingerprint(changed, fingerprint)
    assert re.search(message, describe_prior_difference(changed, fingerprint, ["a", "b", "c"]))
