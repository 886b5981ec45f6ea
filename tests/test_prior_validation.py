"""An invalid prior raises an error that names the parameter."""

import math

import pytest
import torch
from custom_priors import ScipyPrior, transform_prior
from sbi.utils import BoxUniform, RestrictedPrior
from scipy import stats
from torch import distributions, tensor

from sbi_cfmtr import FMPE_Transformer, GaussianNoise, Task

INVALID_PRIORS = {
    "equal bounds": (
        lambda: distributions.Uniform(1.0, 1.0, validate_args=False),
        "low=1|high=1|only one",
    ),
    "reversed bounds": (
        lambda: distributions.Uniform(2.0, 1.0, validate_args=False),
        "low=2|high=1",
    ),
    "infinite bound": (lambda: distributions.Uniform(0.0, math.inf), "NaN|infinite"),
    "zero scale": (lambda: distributions.Normal(0.0, 0.0, validate_args=False), "scale=0"),
    "negative scale": (lambda: distributions.LogNormal(0.0, -1.0, validate_args=False), "scale=-1"),
    "NaN location": (lambda: distributions.Laplace(math.nan, 1.0, validate_args=False), "loc=nan"),
    "underflow": (lambda: distributions.Gamma(0.001, 0.001), "mostly its smallest"),
    "two atoms": (lambda: distributions.Beta(0.001, 0.001), "mostly its smallest"),
    "saturation": (lambda: distributions.InverseGamma(0.01, 0.01), "above 1e30"),
    "overflow": (lambda: distributions.Pareto(1.0, 0.01), "above 1e30"),
    "float32 grid": (lambda: distributions.Normal(1e6, 0.02), "float64"),
    "no bijection": (
        lambda: transform_prior(
            distributions.Uniform(-1.0, 2.0), distributions.PowerTransform(2.0)
        ),
        "bijection",
    ),
    "no density": (
        lambda: transform_prior(distributions.Normal(0.0, 1.0), distributions.AbsTransform()),
        "cannot be",
    ),
    "unnormalized": (
        lambda: ScipyPrior(stats.truncnorm(-2, 9), math.log(0.977)),
        "too low by.* 0.02",
    ),
    "unmasked": (lambda: ScipyPrior(stats.halfnorm(), math.log(2), stats.norm()), "normalized"),
    # The offset hides the difference from the comparison of total mass.
    "other density": (
        lambda: ScipyPrior(stats.skewnorm(3, -0.757), 0.074, stats.skewnorm(-3, 0.757)),
        "different distrib",
    ),
    "discrete": (lambda: distributions.Poisson(3.0), "discrete"),
    "restricted": (
        lambda: RestrictedPrior(
            BoxUniform(torch.zeros(1), torch.ones(1)), lambda theta: theta[:, 0] < 0.5
        ),
        "RestrictedPrior.*proposal=",
    ),
}


@pytest.mark.parametrize("name", INVALID_PRIORS)
def test_invalid_prior_error_names_parameter(name):
    create_prior, message = INVALID_PRIORS[name]
    with pytest.raises(ValueError, match=rf"parameter 1 \('rate'\).*({message})"):
        FMPE_Transformer(
            [distributions.Normal(0.0, 1.0), create_prior()], parameter_names=["a", "rate"]
        )


def test_task_rejects_invalid_prior_before_any_solve():
    def fail_solve(theta, design):
        raise AssertionError("The model must not run.")

    prior = distributions.Gamma(tensor([2.0, 0.001]), 1.0)
    with pytest.raises(ValueError, match=r"parameter 1 \('rate'\)"):
        Task(prior, fail_solve, None, GaussianNoise(1.0), num_rows=1, parameter_names=["a", "rate"])
