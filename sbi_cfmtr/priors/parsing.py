"""Conversion of a user's prior to one distribution over a flat vector."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, cast

import numpy as np
import torch
from sbi.utils import MultipleIndependent, RestrictedPrior
from torch import Tensor
from torch.distributions import Distribution, Independent

from ..data.names import resolve_names
from ..numerics.random import seed_globals
from ..sbi_compat.priors import OneDimPriorWrapper, set_validate_args
from .auxiliary import FixedValue
from .constrained import ConstrainedPrior, Constraint, constrain_prior
from .conversion import copy_as_float64
from .custom import CustomPrior, get_declared_support, is_custom
from .gaussian_field import GaussianField
from .mixture_prior import MixturePrior
from .normalizer import Normalizer
from .scipy_priors import convert_scipy_distribution, is_scipy_distribution
from .structure import PROMOTED_ATTRIBUTE, count_parameters, infer_draw_dtype, unwrap_prior
from .tabulated import TabulatedPrior
from .validation import InvalidPriorError, format_prior_error

_PARSED_CLASSES = (
    ConstrainedPrior,
    CustomPrior,
    FixedValue,
    GaussianField,
    MixturePrior,
    RestrictedPrior,
    TabulatedPrior,
)


def parse_named_prior(
    prior: object, parameter_names: Sequence[str] | None, constraint: Constraint | None = None
) -> tuple[Distribution, tuple[str, ...]]:
    """Parse `prior`, apply `constraint`, and return the result with the names of its parameters.

    The keys of a mapping are the names. For a vector, a key is a tuple of names, or one name that
    gets the suffixes `_0`, `_1` and so on.

    Raises:
        TypeError: As for `parse_prior` and `constrain_prior`.
        ValueError: As for those functions, or if the names do not match the prior.
    """
    if isinstance(prior, Mapping):
        marginals = _parse_marginals(prior, None)
        keys = [name for item in zip(prior, marginals, strict=True) for name in _expand_key(*item)]
        if parameter_names is not None and list(parameter_names) != keys:
            raise ValueError(
                f"parameter_names is {parameter_names!r}, but the keys of the prior name the "
                f"parameters {keys}. Omit parameter_names."
            )
        distribution = _join_marginals(marginals)
        parameter_names = keys
    elif isinstance(prior, Sequence):
        distribution = _join_marginals(_parse_marginals(prior, parameter_names))
    else:
        distribution = parse_prior(prior)
    names = resolve_names(parameter_names, "theta", count_parameters(distribution))
    if constraint is None:
        return distribution, names
    Normalizer(distribution, names)  # An invalid marginal would otherwise fail without its name.
    return constrain_prior(distribution, constraint), names


def parse_prior(prior: object) -> Distribution:
    """Convert a prior to a distribution with event shape (D,), in the dtype of its arguments.

    `prior` is anything that sbi's `process_prior` takes, a SciPy distribution, or a sequence or
    mapping of marginals, in which a number is a fixed parameter. `process_prior` is not used, since
    it rounds float64 priors to float32.

    Raises:
        TypeError: If `prior` or one of its items is not a distribution.
        ValueError: If `prior` is empty, or its draws are not scalars or vectors.
    """
    if isinstance(prior, Sequence | Mapping):
        return _join_marginals(_parse_marginals(prior, None))
    if is_scipy_distribution(prior):
        return _parse_marginals([prior], None)[0]
    if not (hasattr(prior, "sample") and hasattr(prior, "log_prob")):
        raise TypeError(
            f"The prior is a {type(prior).__name__}. Pass the torch or SciPy distribution that "
            "theta was drawn from, or a list of marginals."
        )
    if isinstance(prior, MultipleIndependent):
        return _join_marginals([parse_prior(part) for part in prior.dists], prior.device)
    if isinstance(prior, _PARSED_CLASSES):
        return prior
    if isinstance(prior, Distribution):
        set_validate_args(prior, validate_args=False)
    distribution = cast(Distribution, prior)  # A duck-typed prior is always wrapped.
    if is_custom(distribution) and (adapter := _wrap_custom_prior(distribution)) is not None:
        return adapter
    return _convert_to_vector_prior(distribution)


def _parse_marginals(
    marginals: Sequence | Mapping, parameter_names: Sequence[str] | None
) -> list[Distribution]:
    """Parse each item. Errors name its key, or else its element of `parameter_names`."""
    items = list(marginals.values() if isinstance(marginals, Mapping) else marginals)
    if isinstance(marginals, str) or (items and all(map(_is_number, items))):
        raise TypeError(
            f"{marginals!r} is not a distribution. For bounds, use torch's Uniform(low, high). A "
            "number fixes a parameter, but at least one parameter needs a distribution."
        )
    parts: list[Distribution] = []
    for item in items:
        try:
            parts.append(_parse_marginal(item))
        except InvalidPriorError as error:
            index = sum(map(count_parameters, parts))
            name = dict(enumerate(parameter_names or ())).get(index)
            if isinstance(marginals, Mapping):
                name = list(marginals)[len(parts)]
            raise ValueError(format_prior_error(index, name, str(error))) from None
    return parts


def _parse_marginal(item: Any) -> Distribution:
    if _is_number(item):
        if not math.isfinite(item):
            raise InvalidPriorError(f"is {float(item)}, but a fixed value must be finite.")
        return FixedValue(torch.tensor([float(item)], dtype=torch.float64))
    if isinstance(item, ConstrainedPrior):
        raise InvalidPriorError("has a constraint. Pass that as `constraint=` for the whole prior.")
    return parse_prior(convert_scipy_distribution(item) if is_scipy_distribution(item) else item)


def _is_number(item: object) -> bool:
    return isinstance(item, Real) or (isinstance(item, Tensor | np.ndarray) and item.ndim == 0)


def _expand_key(key: object, marginal: Distribution) -> list[str]:
    """Return the names of the parameters of `marginal`, which a mapping has under `key`."""
    count = count_parameters(marginal)
    if isinstance(key, str):
        return [key] if count == 1 else list(resolve_names(None, key, count))
    if isinstance(key, tuple) and len(key) == count and all(isinstance(name, str) for name in key):
        return list(key)
    raise ValueError(f"The prior's key {key!r} must be a name, or a tuple of {count} names.")


def _convert_to_vector_prior(prior: Distribution) -> Distribution:
    shape = _validate_draw_shape(prior.batch_shape + prior.event_shape)
    if not is_custom(prior) and infer_draw_dtype(prior) == torch.float64:
        prior = copy_as_float64(prior)  # Its arguments may have mixed dtypes.
    if prior.event_shape or isinstance(prior, OneDimPriorWrapper):
        return prior
    try:
        return Independent(
            prior if shape else prior.expand(torch.Size([1])), 1, validate_args=False
        )
    except NotImplementedError:
        return CustomPrior(prior, shape)


def _validate_draw_shape(shape: torch.Size) -> torch.Size:
    if len(shape) > 1:
        raise ValueError(f"The prior draws shape {tuple(shape)}, not a flat vector.")
    return shape


def _wrap_custom_prior(prior: Distribution) -> CustomPrior | None:
    """Wrap `prior`, or return None if it declares its support and the shapes that it returns."""
    with seed_globals(0):
        draws = prior.sample(torch.Size([2]))
    if tuple(draws.shape[:1]) != (2,):
        raise ValueError(
            f"The prior's `sample((2,))` returned shape {tuple(draws.shape)}, not (2, parameters)."
        )
    shape = _validate_draw_shape(torch.Size(draws.shape[1:]))
    with suppress(AttributeError, NotImplementedError):  # Raised by an incomplete subclass.
        is_complete = (
            get_declared_support(prior) is not None
            and prior.batch_shape + prior.event_shape == shape
            and (
                isinstance(prior, OneDimPriorWrapper)
                or prior.log_prob(draws).shape == (2, *prior.batch_shape)
            )
        )
        if is_complete:
            return None
    return CustomPrior(prior, shape)


def _join_marginals(marginals: list[Distribution], device: str | None = None) -> Distribution:
    """Concatenate independent priors, all in float64 if any is."""
    parts = [
        part
        for marginal in marginals
        for part in (marginal.dists if isinstance(marginal, MultipleIndependent) else [marginal])
    ]
    if not parts:
        raise ValueError("The prior is an empty list.")
    if len(parts) == 1:
        return parts[0]
    dtypes = [infer_draw_dtype(part) for part in parts]
    if torch.float64 in dtypes:
        parts = copy_as_float64(parts)
        for part, dtype in zip(parts, dtypes, strict=True):
            # A `GaussianField` is not copied, and has no bounds to validate.
            if dtype == torch.float32 and not isinstance(part, GaussianField):
                setattr(unwrap_prior(part), PROMOTED_ATTRIBUTE, True)
    return MultipleIndependent(parts, validate_args=False, device=device)
