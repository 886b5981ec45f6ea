"""Conversion of SciPy's distributions to torch distributions."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributions import Dirichlet, Distribution, MultivariateNormal

from .tabulated import ScalarRange
from .tabulation import tabulate_density
from .validation import InvalidPriorError

#: A bound is ignored if it is this many interquartile ranges from the median, and the density
#: halfway to it is below `_NEGLIGIBLE_LOG_DENSITY`. Distances from it would not resolve the bulk.
_MAX_BOUND_DISTANCE = 1e4
_NEGLIGIBLE_LOG_DENSITY = -700.0
#: A bound below this fraction of the interquartile range may be the rounding error of 0.
_ROUNDING_ERROR = 1e-13


def is_scipy_distribution(prior: object) -> bool:
    """Return whether `prior` is an instance of a class of `scipy.stats`, or of a subclass."""
    return any(cls.__module__.startswith("scipy.stats") for cls in type(prior).__mro__)


def convert_scipy_distribution(prior: Any) -> Distribution:
    """Convert a scalar continuous distribution, a `dirichlet` or a `multivariate_normal`.

    Raises:
        InvalidPriorError: If `prior` is another distribution, or has invalid arguments.
    """
    class_names = {cls.__name__ for cls in type(getattr(prior, "dist", prior)).__mro__}
    if class_names & {"rv_discrete", "DiscreteDistribution", "multinomial_frozen"}:
        raise InvalidPriorError("is discrete; it must be continuous.")
    if "dirichlet_frozen" in class_names:
        return Dirichlet(torch.tensor(prior.alpha, dtype=torch.float64))
    if "multivariate_normal_frozen" in class_names:
        return MultivariateNormal(torch.tensor(prior.mean), torch.tensor(prior.cov))
    compute_quantile = getattr(prior, "icdf", getattr(prior, "ppf", None))
    if compute_quantile is None:
        raise InvalidPriorError(
            f"is SciPy's {type(prior).__name__}. Of its multivariate distributions, only "
            "`dirichlet(alpha)` and `multivariate_normal(mean, cov)` are supported."
        )
    if getattr(prior, "numargs", 0):
        raise InvalidPriorError(f"lacks its arguments. Write {prior.name}({prior.shapes}).")
    # The far tails overflow and underflow.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return tabulate_density(prior.logpdf, _measure_range(prior, compute_quantile))


def _measure_range(prior: Any, compute_quantile: Callable[[float], float]) -> ScalarRange:
    if shape := np.shape(compute_quantile(0.5)):
        raise InvalidPriorError(
            f"has arguments of shape {shape}. List one SciPy distribution for each parameter."
        )
    lower, median, upper = (float(compute_quantile(level)) for level in (0.25, 0.5, 0.75))
    if not -math.inf < lower < median < upper < math.inf:
        raise InvalidPriorError(
            f"has the quartiles {lower:g}, {median:g} and {upper:g}. Check its arguments: scales "
            "and shapes must be positive, and a lower bound must be below the upper one."
        )
    spread = upper - lower

    def adjust_bound(bound: float) -> float:
        if 0 < abs(bound) < _ROUNDING_ERROR * spread:
            margin = 1000 * abs(bound)
            return 0.0 if prior.cdf(margin) - prior.cdf(-margin) < 1e-9 else bound
        is_distant = _MAX_BOUND_DISTANCE * spread < abs(bound - median) < math.inf
        if is_distant and prior.logpdf((bound + median) / 2) < _NEGLIGIBLE_LOG_DENSITY:
            return math.copysign(math.inf, bound - median)
        return bound

    low, high = (adjust_bound(float(bound)) for bound in prior.support())
    return ScalarRange(low, high, median, spread)
