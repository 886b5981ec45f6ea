"""The range of the training data, and the validation of observed sets against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..numerics.errors import (
    ImplausibleValueWarning,
    OutOfRangeError,
    UnsupportedObservationError,
    emit_warning,
)
from ..numerics.random import RandomStream
from ..numerics.resolution import CENTRAL_RANGE_SDS, is_float32_exact
from .column_statistics import compute_asinh_scale
from .schema import Schema
from .sets import Sets

#: How far a design value may exceed its training range, as a fraction of that range.
_DESIGN_MARGIN = 0.1
#: How far a measured value may exceed its training range, as a fraction of that range.
_MEASURED_MARGIN = 0.5
#: The relative error that a range's bounds may have from rounding to float32.
_ROUNDING_TOLERANCE = 1e-6
#: The smallest range that float32 resolves, relative to the magnitude of the values.
_MIN_RELATIVE_RANGE = 2e-5
_MAX_EXACT_INTEGER = 2**24


def check_float32_resolution(
    low: Sequence[float], high: Sequence[float], names: Sequence[str]
) -> None:
    """Raise a `ValueError` for a float32 column, such as timestamps, whose range is unresolved.

    Args:
        low: The minimum of each column.
        high: The maximum of each column.
        names: The names of the leading columns, which are the ones checked.
    """
    for name, minimum, maximum in zip(names, low, high, strict=False):
        is_narrow = maximum - minimum < _MIN_RELATIVE_RANGE * abs(maximum)
        if is_narrow and (minimum < maximum or abs(maximum) > _MAX_EXACT_INTEGER):
            raise ValueError(
                f"Column {name!r} spans only {minimum:.10g} to {maximum:.10g}, which single "
                "precision cannot resolve. Pass it as float64, or subtract an offset."
            )


@dataclass(frozen=True)
class TrainingRange:
    """The row counts and column values that a network was trained on.

    Attributes:
        row_count_range: The minimum and maximum number of rows in a set.
        low: The minimum of each column.
        high: The maximum of each column.
        asinh_scale: Each column's `compute_asinh_scale`.
        has_missing: Whether each column had missing values.
    """

    row_count_range: tuple[int, int]
    low: tuple[float, ...]
    high: tuple[float, ...]
    asinh_scale: tuple[float, ...]
    has_missing: tuple[bool, ...]

    @classmethod
    def from_sets(cls, sets: Sets) -> "TrainingRange":
        """Measure the range of `sets`."""
        is_missing = sets.rows.isnan()
        return cls(
            row_count_range=(int(sets.row_counts.min()), int(sets.row_counts.max())),
            low=tuple(sets.rows.masked_fill(is_missing, torch.inf).amin(0).tolist()),
            high=tuple(sets.rows.masked_fill(is_missing, -torch.inf).amax(0).tolist()),
            asinh_scale=tuple(compute_asinh_scale(sets.rows).tolist()),
            has_missing=tuple(is_missing.any(0).tolist()),
        )

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "TrainingRange":
        """Create a range from a result of `to_header`, which may have passed through JSON."""
        return cls(
            row_count_range=tuple(header["rows"]),
            low=tuple(header["low"]),
            high=tuple(header["high"]),
            asinh_scale=tuple(header["small"]),
            has_missing=tuple(header["gaps"]),
        )

    def to_header(self) -> dict[str, Any]:
        """Return the fields under their keys in stored files."""
        return {
            "rows": self.row_count_range,
            "low": self.low,
            "high": self.high,
            "small": self.asinh_scale,
            "gaps": self.has_missing,
        }

    def __or__(self, other: "TrainingRange") -> "TrainingRange":
        """Return the smallest range that contains both."""
        row_counts = (*self.row_count_range, *other.row_count_range)
        return TrainingRange(
            row_count_range=(min(row_counts), max(row_counts)),
            low=tuple(map(min, self.low, other.low)),
            high=tuple(map(max, self.high, other.high)),
            asinh_scale=tuple(map(min, self.asinh_scale, other.asinh_scale)),
            has_missing=tuple(map(max, self.has_missing, other.has_missing)),
        )

    @cached_property
    def _float64_spread(self) -> Tensor | None:
        """The spread of each column that was trained in float64, and 0 for the others."""
        bounds = torch.tensor([self.low, self.high], dtype=torch.float64)
        is_float64 = ~is_float32_exact(bounds).all(0)
        if not is_float64.any():
            return None
        return (bounds[1] - bounds[0]) / CENTRAL_RANGE_SDS * is_float64

    def check_rounded_cells(self, sets: Sets, schema: Schema) -> None:
        """Raise a `ValueError` if float32 `sets` lack digits that the network was trained on."""
        if sets.rows.dtype == torch.float32 and self._float64_spread is not None:
            schema.check_rounded_cells(sets, self._float64_spread.to(sets.rows.device))

    def check_sets(self, sets: Sets, schema: Schema, *, extrapolate: bool) -> None:
        """Validate observed sets, and warn if a measured value is far outside the range.

        Raises:
            ValueError: If float32 does not resolve a column that was trained in float64.
            UnsupportedObservationError: If a column has missing values but had none in training,
                if a constant column varies, or if a set has several rows but all training sets
                had one.
            OutOfRangeError: If a row count or a design value is outside the range, unless
                `extrapolate`.
        """
        if (is_missing := self._flag_unexpected_missing(sets)).any():
            description, _ = schema.describe_first_cell(sets, is_missing)
            raise UnsupportedObservationError(
                f"{description}: this column had no missing values in training. Retrain with "
                "missing values in it, or drop the row."
            )
        self.check_rounded_cells(sets, schema)
        self._check_structure(sets, schema)
        if not extrapolate:
            self._check_row_counts(sets)
            if (is_outside := self._flag_outside_design(sets, schema)).any():
                raise OutOfRangeError(self._describe_outside_cell(sets, schema, is_outside))
        is_outside = self._flag_outside_cells(sets, _MEASURED_MARGIN)
        is_outside[:, : len(schema.design)] = False
        if is_outside.any():
            emit_warning(
                f"{self._describe_outside_cell(sets, schema, is_outside)} This value is "
                "implausible under the model, so the posterior is unreliable. Check the units.",
                ImplausibleValueWarning,
            )

    def _check_structure(self, sets: Sets, schema: Schema) -> None:
        if schema.constant and (flags := schema.flag_nonconstant_cells(sets)).any():
            description, _ = schema.describe_first_cell(sets, flags)
            raise UnsupportedObservationError(
                f"{description}: the network needs this column constant within a set. Split the "
                "set by its values."
            )
        if self.row_count_range[1] == 1 < sets.row_counts.max():
            raise UnsupportedObservationError(
                f"x contains a set of {int(sets.row_counts.max())} rows, but the network was "
                "trained on single vectors. For separate observations use `sample_batched`; to "
                "combine trials, train on sets of them."
            )

    def check_not_single_set(self, sets: Sets, function_name: str) -> None:
        """Reject `sets` that are probably the rows of one set, which `function_name` takes."""
        minimum, maximum = self.row_count_range
        if sets.row_counts.max() == 1 < min(minimum, len(sets)) and not sets.labels:
            raise ValueError(
                f"x was read as {len(sets)} sets of one row, but training covered "
                f"{minimum} to {maximum} rows. For one set, use `{function_name}` or `[x]`."
            )

    def _check_row_counts(self, sets: Sets) -> None:
        self.check_not_single_set(sets, "sample")
        minimum, maximum = self.row_count_range
        if (is_outside := (sets.row_counts < minimum) | (sets.row_counts > maximum)).any():
            index = int(is_outside.nonzero()[0])
            raise OutOfRangeError(
                f"{sets.get_label(index)} has {int(sets.row_counts[index])} rows, but training "
                f"covered {minimum} to {maximum}."
            )

    def select_usable_rows(self, observation: Sets, schema: Schema, stream: RandomStream) -> Sets:
        """Return the rows of a single set that lie within the range, which may be none.

        If there are more than the maximum row count, a random subset is drawn from `stream`.
        """
        is_unusable = self._flag_unexpected_missing(observation).any(1)
        is_unusable |= self._flag_outside_design(observation, schema).any(1)
        subset = observation.select_rows(~is_unusable)
        if len(subset.rows):
            subset = subset.select_rows(~schema.flag_nonconstant_cells(subset).any(1))
        ranks = torch.randperm(len(subset.rows), generator=stream.generator).to(subset.row_counts)
        return subset.select_rows(ranks < self.row_count_range[1])

    def _flag_unexpected_missing(self, sets: Sets) -> Tensor:
        return sets.rows.isnan() & ~sets.rows.new_tensor(self.has_missing).bool()

    def _flag_outside_design(self, sets: Sets, schema: Schema) -> Tensor:
        return schema.split_rows(self._flag_outside_cells(sets, _DESIGN_MARGIN))[0]

    def _flag_outside_cells(self, sets: Sets, margin: float) -> Tensor:
        """Flag the cells that exceed the range by more than `margin` times its width.

        Both the linear and the asinh scale are tested. On the latter, 0 is far outside a range
        of 0.1 to 900.
        """
        bounds = sets.rows.new_tensor([self.low, self.high])
        scale = sets.rows.new_tensor(self.asinh_scale)
        is_outside = torch.zeros_like(sets.rows, dtype=torch.bool)
        for cells, (low, high) in [
            (sets.rows, bounds),
            ((sets.rows / scale).asinh(), (bounds / scale).asinh()),
        ]:
            width = high - low
            rounding = _ROUNDING_TOLERANCE * high.abs()
            tolerance = margin * width + rounding.minimum(margin * width).where(width > 0, rounding)
            is_outside |= (cells < low - tolerance) | (cells > high + tolerance)
        return is_outside

    def _describe_outside_cell(self, sets: Sets, schema: Schema, flags: Tensor) -> str:
        description, column = schema.describe_first_cell(sets, flags)
        low = self.low[column]
        high = self.high[column]
        digit_count = 4 if high - low > 0.01 * abs(high) else 12  # Distinguishes close bounds.
        return (
            f"{description}, but training covered {low:.{digit_count}g} to {high:.{digit_count}g}."
        )
