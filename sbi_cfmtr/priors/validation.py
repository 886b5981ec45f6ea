"""Validation of a prior's arguments, draws and bounds. All checks raise `InvalidPriorError`."""

import math

import torch
from sbi.utils import RestrictedPrior
from torch import Tensor
from torch.distributions import Dirichlet, Distribution, constraints

from ..numerics.resolution import CENTRAL_RANGE_SDS, compute_median_and_spread, compute_spacing
from .structure import get_base_support, get_inner_distributions
from .support import is_within_bounds

_MAX_MAGNITUDE = 1e30
#: With fewer draws, one of the many columns of a wide block would repeat a value by chance.
_MIN_REPEAT_TEST_DRAW_COUNT = 200
_MAX_OVERFLOW_FRACTION = 0.01
_MAX_EXTREME_FRACTION = 2 / 3
_MAX_REPEATED_FRACTION = 0.1
#: The largest ratio of float32's spacing at a bound to the prior's width.
_MAX_BOUND_SPACING = 0.01


class InvalidPriorError(ValueError):
    """A defect of one column of a prior. The message completes "The prior of parameter N ..."."""

    def __init__(self, message: str, column: int = 0) -> None:
        super().__init__(message)
        self.column = column


def format_prior_error(index: int, name: object, problem: str) -> str:
    """Complete the message `problem` of an `InvalidPriorError`. `name` may be None."""
    return f"The prior of parameter {index}{f' ({name!r})' if name else ''} {problem}"


def raise_for_columns(is_invalid: Tensor, message: str) -> None:
    """Raise `InvalidPriorError` with `message` for the first flagged column, if there is one."""
    if is_invalid.any():
        raise InvalidPriorError(message, int(is_invalid.nonzero()[0]))


def validate_definition(part: Distribution, parameter_count: int) -> None:
    """Check that `part` has a density and valid arguments."""
    if isinstance(part, RestrictedPrior):
        raise InvalidPriorError(
            "is a RestrictedPrior, whose normalizing constant is unknown. Pass the unrestricted "
            "prior, and pass the RestrictedPrior as `proposal=` to `append_simulations`."
        )
    support = get_base_support(part)
    if support.is_discrete:
        raise InvalidPriorError("is discrete; it must be continuous.")
    if support is constraints.simplex and type(part) is not Dirichlet:
        raise InvalidPriorError("is supported on a simplex, where it must be a `Dirichlet`.")
    _validate_arguments(part, parameter_count)


def _validate_arguments(distribution: Distribution, parameter_count: int) -> None:
    """Check `arg_constraints`, which torch skips after zuko has disabled validation."""
    if type(distribution).__module__.startswith("torch.distributions."):
        for name, constraint in distribution.arg_constraints.items():
            value = vars(distribution).get(name)
            if not isinstance(value, Tensor) or constraints.is_dependent(constraint):
                continue
            if not (is_valid := constraint.check(value)).all():
                index = is_valid.logical_not().nonzero()[0].tolist()
                argument = (
                    f"{name}={float(value[tuple(index)]):g}"
                    if value.shape == is_valid.shape
                    else name
                )
                raise InvalidPriorError(
                    f"is a {type(distribution).__name__} with an invalid argument: {argument}. "
                    "Scales and shapes must be positive, and `low` below `high`.",
                    index[0] if is_valid.shape[:1] == (parameter_count,) else 0,
                )
    for inner in get_inner_distributions(distribution).values():
        _validate_arguments(inner, parameter_count)


def validate_draws(draws: Tensor) -> None:
    """Check that `draws`, (M, D), do not overflow, underflow or repeat in their dtype."""
    dtype_name = str(draws.dtype).removeprefix("torch.")
    raise_for_columns(draws.isnan().any(0), "draws NaN. Check its arguments and transforms.")
    # torch's samplers clamp a Gamma draw at the smallest float, so its reciprocal saturates.
    overflow_fraction = (draws.abs() > _MAX_MAGNITUDE).double().mean(0)
    raise_for_columns(
        draws.isinf().any(0) | (overflow_fraction > _MAX_OVERFLOW_FRACTION),
        "draws values that are infinite or above 1e30, which a network cannot represent. "
        "Use a lighter tail, or infer the parameter's logarithm.",
    )
    is_extreme = (draws == draws.amin(0)) | (draws == draws.amax(0))
    raise_for_columns(
        (draws == draws[0]).all(0),
        f"draws only one {dtype_name} value. Widen it, or fix the parameter with a number.",
    )
    raise_for_columns(
        is_extreme.double().mean(0) > _MAX_EXTREME_FRACTION,
        f"draws mostly its smallest or largest {dtype_name} value. Use a less extreme shape "
        "argument, or infer the parameter's logarithm or logit.",
    )
    if len(draws) < _MIN_REPEAT_TEST_DRAW_COUNT:
        return
    run_length = math.ceil(_MAX_REPEATED_FRACTION * len(draws))
    interior = draws.masked_fill(is_extreme, math.nan).sort(0).values
    raise_for_columns(
        (interior[run_length:] == interior[:-run_length]).any(0),
        f"draws one {dtype_name} value over {_MAX_REPEATED_FRACTION:.0%} of the time. It must be "
        "continuous; if it is narrow for its magnitude, use float64 arguments.",
    )


def validate_bounds(draws: Tensor, u: Tensor, low: Tensor, high: Tensor) -> None:
    """Check that `draws` lie within the bounds and have finite unconstrained coordinates `u`."""
    raise_for_columns(
        ~(is_within_bounds(draws, low, high) & u.isfinite()).all(0),
        "draws values outside its support. Check that `support` is correct, and that each "
        "transform is a bijection on the values that it receives.",
    )


def validate_float32_bounds(draws: Tensor, low: Tensor, high: Tensor) -> None:
    """Check that float32's spacing at `low` and `high` is small relative to the prior's width.

    The width of a half-bounded prior is the central 90% interval of its `draws`, (M, D).
    """
    bounds = torch.stack([low, high])
    width = (high - low).where(
        bounds.isfinite().all(0), CENTRAL_RANGE_SDS * compute_median_and_spread(draws)[1]
    )
    is_coarse = compute_spacing(bounds) > _MAX_BOUND_SPACING * width
    is_coarse &= bounds.isfinite() & (bounds != 0)
    if is_coarse.any():
        column, side = is_coarse.T.nonzero()[0].tolist()
        bound = bounds[side, column]
        raise InvalidPriorError(
            f"has the float32 bound {float(bound):.10g}, which torch has rounded to a multiple of "
            f"{float(compute_spacing(bound)):.3g}, over {_MAX_BOUND_SPACING:.0%} of the prior's "
            "width. Use float64 arguments, as in "
            "`Uniform(*torch.tensor([low, high], dtype=torch.float64))`.",
            column,
        )
