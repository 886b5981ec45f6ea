"""Conversion of rows in any units to network inputs of order one."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data.column_statistics import compute_asinh_scale, subsample_rows
from ..data.schema import Schema
from ..numerics.precision import get_constant
from ..numerics.resolution import (
    CENTRAL_RANGE_SDS,
    FLOAT64_THRESHOLD,
    compute_median_and_spread,
    compute_relative_spacing,
)
from .stored_names import register_stored_names

_FREQUENCIES = (1.5, 3.0)
#: The linear value, the asinh value, the missing flag, and a sine and a cosine for each frequency.
_FEATURES_PER_CELL = 3 + 2 * len(_FREQUENCIES)
MAX_FEATURE_MAGNITUDE = 12.0


class Centering(nn.Module):
    """A conversion of (..., F) rows to float32 that first subtracts an `offset` in float64.

    The offset is the median of each column that float32 does not resolve, and 0 for the other
    columns. If float32 resolves all columns, the module has no state.

    Args:
        rows: Example rows, (total, F).
    """

    offset: Tensor | None

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        is_unresolved = compute_relative_spacing(rows) > FLOAT64_THRESHOLD
        offset = compute_median_and_spread(rows)[0] * is_unresolved if is_unresolved.any() else None
        self.register_buffer("offset", offset)

    def forward(self, x: Tensor) -> Tensor:
        return (x if self.offset is None else x - self.offset).float()

    def restore(self, x: Tensor) -> Tensor:
        """Invert `forward`."""
        return x if self.offset is None else x + self.offset

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Apply the device of `Module.to`, but keep `offset` in float64."""
        if self.offset is not None:
            self.offset = self.offset.to(fn(self.offset).device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Create or remove `offset`, according to whether `state_dict` contains one."""
        stored_offset = state_dict.get(f"{prefix}offset")
        if stored_offset is None or self.offset is None:
            self.offset = None if stored_offset is None else stored_offset.clone()
        super()._load_from_state_dict(state_dict, prefix, *args)


class ColumnFeatures(nn.Module):
    """Standardized features of each cell: (..., F) -> (..., `width`).

    They are the value on a linear and on an asinh scale, sinusoids of the linear value, and a flag
    for a missing value.

    Args:
        rows: Example rows, (total, F), which determine the location and scale of each column.
    """

    asinh_scale: Tensor
    loc: Tensor
    scale: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.width = rows.shape[1] * _FEATURES_PER_CELL
        self.centering = Centering(rows)
        rows = self.centering(rows)
        self.register_buffer("asinh_scale", compute_asinh_scale(rows))
        sample = self._stack_linear_and_asinh(subsample_rows(rows))
        low, median, high = sample.nanquantile(sample.new_tensor([0.05, 0.5, 0.95]), dim=0)
        spread = (high - low) / CENTRAL_RANGE_SDS
        # The quantiles coincide if a column has one value in most rows.
        rms_deviation = (sample - median).square().nanmean(0).sqrt()
        spread = spread.where(spread > 0, rms_deviation)
        self.register_buffer("loc", median.nan_to_num(0.0).float())
        self.register_buffer("scale", spread.where(spread > 0, 1.0).float())
        register_stored_names(self, {"asinh_scale": "knee"})

    def _stack_linear_and_asinh(self, x: Tensor) -> Tensor:
        return torch.stack([x, (x.double() / self.asinh_scale).asinh().to(x)], -2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.centering(x)
        standardized = (self._stack_linear_and_asinh(x) - self.loc) / self.scale
        compressed = (2 * (standardized / 2).asinh()).nan_to_num(0.0)
        compressed = compressed.clamp(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)
        phases = compressed[..., :1, :] * get_constant(_FREQUENCIES, x)[:, None]
        is_missing = x.isnan()[..., None, :]
        return torch.cat([compressed, phases.sin(), phases.cos(), is_missing], -2).flatten(-2)


class CensoredColumnFeatures(ColumnFeatures):
    """`ColumnFeatures`, followed by a flag for each censored column: -1, 0 or +1.

    The likelihood is discontinuous at a limit, which smooth features of the value cannot resolve.

    Args:
        rows: Example rows, (total, F), which determine the location and scale of each column.
        schema: The columns and their limits.
    """

    def __init__(self, rows: Tensor, schema: Schema) -> None:
        super().__init__(rows)
        self.width += len(schema.limits)
        self._schema = schema
        self._censored_indices = [
            index for index, name in enumerate(schema.measured) if name in schema.limits
        ]

    def forward(self, x: Tensor) -> Tensor:
        sides = self._schema.flag_censored_cells(x)
        flags = [sides[..., index, None] for index in self._censored_indices]
        return torch.cat([super().forward(x), *flags], -1)
