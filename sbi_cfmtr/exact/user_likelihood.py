"""Calls of a log likelihood that the user gives as a plain function, in a sufficient dtype."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.schema import Schema
from ..numerics.aliases import ArrayLike

#: The largest rounding error of a column of x_o, relative to its range.
_MAX_RELATIVE_ROUNDING = 1e-4

#: Maps θ, (B, D), and x_o to the log likelihood, (B,).
type UserLogLikelihood = Callable[[Tensor, Tensor], ArrayLike]


def select_observation_dtype(rows: Tensor) -> torch.dtype:
    """Return float32 if it resolves the variation of each column of (N, F) `rows`.

    Unlike `numerics.resolution.select_dtype`, this measures the actual rounding of one small set,
    so values that are exact in float32 never require float64.
    """
    ranges = rows.nan_to_num(-torch.inf).amax(0) - rows.nan_to_num(torch.inf).amin(0)
    rounding = (rows - rows.float()).abs().nan_to_num(0.0).amax(0)
    is_rounded = (rounding > _MAX_RELATIVE_ROUNDING * ranges) & (ranges > 0)
    return torch.float64 if is_rounded.any() else torch.float32


def call_user_log_likelihood(
    function: UserLogLikelihood, rows: Tensor, schema: Schema, theta: Tensor
) -> ArrayLike:
    """Call `function` in the dtype of `theta`, or in float32 if it rejects float64."""
    x_o = rows.view(schema.input_shape) if schema.input_shape else rows
    try:
        return function(theta.clone(), x_o.to(theta.dtype, copy=True))
    except Exception as error:
        if theta.dtype == torch.float32:
            raise
        if select_observation_dtype(rows) == torch.float64:
            raise ValueError(
                f"float32 does not resolve x_o, and the log likelihood rejects float64: {error}"
            ) from error
        return function(theta.float(), x_o.to(torch.float32, copy=True))
