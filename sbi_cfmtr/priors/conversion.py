"""Float64 copies of distributions."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, GeneralizedPareto, Transform, constraints

from .gaussian_field import GaussianField, SparseCholeskyTransform

#: torch treats a generalized Pareto distribution with a smaller concentration as exponential.
_MIN_CONCENTRATION = 1e-8


class Float64GeneralizedPareto(GeneralizedPareto):
    """A `GeneralizedPareto` for float64. torch's `log_prob` accepts only the default dtype."""

    def log_prob(self, value: Tensor) -> Tensor:
        standardized = (value - self.loc) / self.scale
        is_exponential = self.concentration.abs() <= _MIN_CONCENTRATION
        shape = self.concentration.masked_fill(is_exponential, 1.0)
        exponent = torch.special.xlog1py(1 / shape + 1, shape * standardized)
        return -self.scale.log() - standardized.where(is_exponential, exponent)


def copy_as_float64[T](value: T) -> T:
    """Copy a distribution or transform, with its tensors in float64 and validation disabled.

    `value` may also be a list of them. Attributes of other types are shared with the original.
    """
    return _copy_recursively(value, {})


def _copy_recursively(value: Any, copies: dict[int, Any]) -> Any:
    """Copy `value`. `copies` maps the `id` of each object that is already copied to its copy."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        return value.detach().double() if value.is_floating_point() else value
    if value is torch.float32:  # The `return_type` of sbi's wrappers.
        return torch.float64
    if type(value) in (list, tuple):
        return type(value)(_copy_recursively(item, copies) for item in value)
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).double().requires_grad_(requires_grad=False)
    is_prior = hasattr(value, "log_prob") and hasattr(value, "__dict__")
    is_copied = isinstance(value, Transform | constraints.Constraint) or (
        is_prior and not isinstance(value, type)
    )
    if not is_copied or isinstance(value, GaussianField | SparseCholeskyTransform):
        return value
    # `copy.copy` would drop the transform that an inverse transform wraps.
    copy_type: Any = Float64GeneralizedPareto if type(value) is GeneralizedPareto else type(value)
    result = object.__new__(copy_type)
    copies[id(value)] = result
    for name, item in vars(value).items():
        is_cache = name == "_inv" and isinstance(item, weakref.ref)
        vars(result)[name] = None if is_cache else _copy_recursively(item, copies)
    if isinstance(result, Distribution):
        result._validate_args = False
    return result
