"""The limits at which a measured column is censored."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

#: A fixed limit, the name of the design column that holds each row's limit, or None for no limit.
type Limit = float | str | None


class Limits(NamedTuple):
    """The limits of one measured column. A cell that equals a limit means "at or beyond it".

    Attributes:
        lower: The lower limit.
        upper: The upper limit.
        is_discrete: Whether the column holds integers, so that `<5` denotes the limit 4.
    """

    lower: Limit = None
    upper: Limit = None
    is_discrete: bool = False


def flag_censored_values(values: Tensor, lower: Tensor | float, upper: Tensor | float) -> Tensor:
    """Return -1 for values at or below `lower`, +1 at or above `upper`, and otherwise 0, as int8.

    A value that equals the float32 rounding of a limit is at that limit, because sets are converted
    between float32 and float64. The limits broadcast to `values`, and are infinite if absent.
    """
    low = torch.as_tensor(lower, dtype=values.dtype, device=values.device)
    high = torch.as_tensor(upper, dtype=values.dtype, device=values.device)
    is_below = (values <= low) | (values == low.float())
    is_above = (values >= high) | (values == high.float())
    return is_above.to(torch.int8) - is_below.to(torch.int8)


def resolve_limits(
    limits: Mapping[str, Limits], rows: Tensor, columns: Sequence[str]
) -> tuple[Tensor, Tensor]:
    """Return the lower and upper limit of each cell of `rows`, (..., F), infinite if absent."""
    lower = torch.full_like(rows, -math.inf)
    upper = torch.full_like(rows, math.inf)
    for name, column_limits in limits.items():
        for bounds, limit in [(lower, column_limits.lower), (upper, column_limits.upper)]:
            if limit is not None:
                bound = rows[..., columns.index(limit)] if isinstance(limit, str) else limit
                bounds[..., columns.index(name)] = bound
    return lower, upper


def check_limits(
    limits: Mapping[str, Limits], design_names: Sequence[str], measured_names: Sequence[str]
) -> None:
    """Raise a `ValueError` if `limits` names an unknown column, or a limit has another type."""
    for name, column_limits in limits.items():
        if name not in measured_names:
            raise ValueError(f"The censored column {name!r} is not among {measured_names}.")
        for limit in (column_limits.lower, column_limits.upper):
            if not (isinstance(limit, int | float | None) or limit in design_names):
                raise ValueError(
                    f"A limit of {name!r} must be a number or one of the design columns "
                    f"{design_names}; got {limit!r}."
                )
