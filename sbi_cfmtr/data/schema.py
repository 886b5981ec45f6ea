"""The names and roles of parameters and columns, and the validation of sets against them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from torch import Tensor

from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.errors import emit_warning
from ..numerics.resolution import ROUNDED_CELL_REASON, flag_rounded_cells
from .categories import (
    Categories,
    check_label_indices,
    decode_labels,
    has_numeric_label,
    parse_categories,
)
from .censoring import Limits, check_limits, flag_censored_values, resolve_limits
from .frames import select_columns
from .names import find_name_mismatch
from .parsing import parse_design, parse_flattened_sets, parse_sets, parse_single_set
from .sets import Sets
from .summaries import identify_statistic

MAX_COLUMNS = 100_000


@dataclass(frozen=True)
class Schema:
    """The names of the parameters and of a row's columns, (design..., measured...).

    Attributes:
        parameters: The names of the D parameters.
        design: The names of the E design columns.
        measured: The names of the V measured columns.
        constant: The design columns that have one value for all rows of a set.
        allow_missing: Whether NaN in a measured cell means "not measured" rather than a failure.
        input_shape: The shape of one x for a user's embedding net, which is stored as a single
            flattened row. It is empty for sets.
        limits: The limits of each censored measured column. A censored cell holds its limit.
        categories: The labels of each categorical design column. A cell holds its label's index.
    """

    parameters: tuple[str, ...]
    design: tuple[str, ...]
    measured: tuple[str, ...]
    constant: tuple[str, ...] = ()
    allow_missing: bool = True
    input_shape: tuple[int, ...] = ()
    limits: Mapping[str, Limits] = field(default_factory=dict, hash=False)
    categories: Categories = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.measured or len(self.columns) > MAX_COLUMNS:
            raise ValueError(
                f"A row needs at least one measured column, and may have at most {MAX_COLUMNS:,} "
                f"columns; got {len(self.design)} design and {len(self.measured)} measured."
            )
        for names in (self.parameters, self.columns):
            if len(set(names)) < len(names):
                raise ValueError(f"Names must be distinct; got {names}.")
        if unknown := set(self.constant) - set(self.design):
            raise ValueError(f"Constant columns {sorted(unknown)} are not among {self.design}.")
        check_limits(self.limits, self.design, self.measured)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Schema":
        """Create a schema from a result of `to_header`, which may have passed through JSON."""
        return cls(
            parameters=tuple(header["parameters"]),
            design=tuple(header["design"]),
            measured=tuple(header["measured"]),
            constant=tuple(header["constant"]),
            allow_missing=header["allow_missing"],
            input_shape=tuple(header["whole_shape"]),
            limits={
                name: Limits(entry["lower"], entry["upper"], entry["discrete"])
                for name, entry in header.get("limits", {}).items()
            },
            categories=parse_categories(header.get("categories"), header["design"]),
        )

    def to_header(self) -> dict[str, Any]:
        """Return the fields under their keys in stored files, except for empty optional ones."""
        limits = {
            name: {"lower": entry.lower, "upper": entry.upper, "discrete": entry.is_discrete}
            for name, entry in self.limits.items()
        }
        optional_fields = {"limits": limits, "categories": dict(self.categories)}
        return {
            "parameters": self.parameters,
            "design": self.design,
            "measured": self.measured,
            "constant": self.constant,
            "allow_missing": self.allow_missing,
            "whole_shape": self.input_shape,
            **{key: value for key, value in optional_fields.items() if value},
        }

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of all F columns of a row."""
        return self.design + self.measured

    def check_same_names(self, trained: "Schema") -> None:
        """Raise a `ValueError` if a posterior's schema, `trained`, differs in names or order.

        Default names, such as `theta_0` and `x_1`, match any name. The labels of categorical
        columns are compared too.
        """
        hint = "Restore the task's names and their order, or train again."
        if (index := find_name_mismatch([self.parameters], [trained.parameters])) is not None:
            raise ValueError(
                f"The task's parameters are {self.parameters}, but the posterior was trained on "
                f"{trained.parameters}. The first difference is in parameter {index}. {hint}"
            )
        index = find_name_mismatch([self.design, self.measured], [trained.design, trained.measured])
        if index is not None:
            raise ValueError(
                f"The task's rows are {self.columns}, but the posterior was trained on "
                f"{trained.columns}. The first difference is in column {index}. {hint}"
            )
        for name, trained_name in zip(self.design, trained.design, strict=False):
            labels = self.categories.get(name, ())
            trained_labels = trained.categories.get(trained_name, ())
            # A network that was trained on arrays has no labels, and its schema rejects text.
            if labels != trained_labels and (trained_labels or has_numeric_label(labels)):
                raise ValueError(
                    f"The task's categories of {name!r} are {list(labels)}, but the posterior was "
                    f"trained on {list(trained_labels)}. Restore the labels and their order, or "
                    "train again."
                )

    def split_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Split (..., F) rows into their design, (..., E), and measured values, (..., V)."""
        return rows[..., : len(self.design)], rows[..., len(self.design) :]

    def flag_censored_cells(self, rows: Tensor) -> Tensor:
        """Flag measured cells, (..., F) -> (..., V) int8: -1 at a lower limit, +1 at an upper."""
        lower, upper = resolve_limits(self.limits, rows, self.columns)
        return self.split_rows(flag_censored_values(rows, lower, upper))[1]

    def parse_design(self, design: ArrayLike, argument_name: str = "design") -> Tensor:
        """Convert a design, (..., E), to a tensor with indices for labels. Its shape is kept."""
        return parse_design(design, self.design, self.categories, argument_name)

    def to_frame(self, rows: Tensor) -> pd.DataFrame:
        """Convert designs, (N, E), or rows, (N, F), to a DataFrame with labels for indices."""
        frame = pd.DataFrame(rows.numpy(force=True), columns=self.columns[: rows.shape[1]])
        return decode_labels(frame, self.categories)

    def get_label(self, name: str, value: float) -> str | None:
        """Return the label of a `value` in the design column `name`; None if it has no labels."""
        return self.categories[name][int(value)] if name in self.categories else None

    def parse_sets(self, x: Sets | SetLike) -> Sets:
        """Convert any number of sets, and validate their shapes but not their values."""
        return parse_sets(self._arrange_columns(x), len(self.columns))

    def parse_observations(self, x: Sets | SetLike) -> Sets:
        """Convert and validate any number of observed sets, dropping rows with no measurement."""
        return self._validate_observations(self.parse_sets(x))

    def parse_observation(self, x: Sets | SetLike | None) -> Sets:
        """Convert and validate exactly one observed set, dropping rows with no measurement."""
        sets = parse_single_set(self._arrange_columns(x), len(self.columns))
        return self._validate_observations(sets)

    def _arrange_columns(self, x: Sets | SetLike | None) -> Sets | SetLike:
        if self.input_shape:
            return parse_flattened_sets(x, self.input_shape)
        return select_columns(x, self.columns, self.categories, self.limits)

    def _validate_observations(self, sets: Sets) -> Sets:
        rounded = sets.rows.float()
        if not rounded.isfinite().all():
            self.raise_for_cells(
                sets, rounded.isinf(), "values must be finite in single precision."
            )
            self._check_design_present(sets)
            if not self.allow_missing:
                reason = "to allow missing values, train with `allow_missing=True`."
                self.raise_for_cells(sets, sets.rows.isnan(), reason)
            sets = self._drop_unmeasured_rows(sets)
        if (sets.row_counts == 0).any():
            label = sets.get_label(int(sets.row_counts.argmin()))
            raise ValueError(f"{label} is empty: it has no measurement.")
        check_label_indices(self.split_rows(sets.rows)[0], self.design, self.categories)
        return self._clamp_to_limits(sets) if self.limits else sets

    def _clamp_to_limits(self, sets: Sets) -> Sets:
        """Write its exact limit into each censored cell, and warn of values beyond a limit."""
        lower, upper = resolve_limits(self.limits, sets.rows, self.columns)
        self.raise_for_cells(sets, lower >= upper, "its lower limit must be below its upper limit.")
        sides = flag_censored_values(sets.rows, lower, upper)
        rows = lower.where(sides < 0, upper.where(sides > 0, sets.rows))
        if (is_beyond := (sides != 0) & (rows.float() != sets.rows.float())).any():
            description, _ = self.describe_first_cell(sets, is_beyond)
            emit_warning(
                f"{description}, which is beyond its limit of {rows[is_beyond][0]:g}. Such values, "
                f"{int(is_beyond.sum()):,} in all, are treated as censored at their limits. Check "
                "the units and any codes for missing values, or write the limit in these cells."
            )
        return replace(sets, rows=rows)

    def _check_design_present(self, sets: Sets) -> None:
        """Raise for the first measurement that lacks a design value, and report a summary row."""
        design, measured = self.split_rows(sets.rows)
        is_missing = design.isnan() & ~measured.isnan().all(1, keepdim=True)
        if not is_missing.any():
            return
        row = int(is_missing.nonzero()[0, 0])
        is_measurement = ~design.isnan().any(1) & (sets.set_indices == sets.set_indices[row])
        reason = "every row needs its design."
        # A subtotal summarizes only the rows above it.
        for other_rows in (measured[is_measurement], measured[:row][is_measurement[:row]]):
            if statistic := identify_statistic(measured[row].tolist(), other_rows.tolist()):
                reason = (
                    f"the row appears to be a summary, since it equals the {statistic} of "
                    f"{len(other_rows)} other rows. Remove totals and other summaries; if it is a "
                    "measurement, add its design values."
                )
        self.raise_for_cells(sets, is_missing, reason)

    def screen_simulations(self, sets: Sets) -> tuple[Sets, Tensor]:
        """Return simulated sets without their unmeasured rows, and flags of failed sets, (B,).

        Raises:
            ValueError: If a row with a measurement has a design that is not finite.
        """
        design, measured = self.split_rows(sets.rows.float())
        has_value = measured.isfinite().any(1, keepdim=True)
        self.raise_for_cells(
            sets, ~design.isfinite() & has_value, "every row needs a finite design."
        )
        is_invalid = measured.isinf() if self.allow_missing else ~measured.isfinite()
        has_failed = sets.flag_sets(is_invalid.any(1))
        sets = self._drop_unmeasured_rows(sets)
        return sets, has_failed | (sets.row_counts == 0)

    def _drop_unmeasured_rows(self, sets: Sets) -> Sets:
        _, measured = self.split_rows(sets.rows)
        return sets.select_rows(~measured.isnan().all(1))

    def flag_nonconstant_cells(self, sets: Sets) -> Tensor:
        """Flag cells of `constant` columns that differ from their set's first row, (total, F)."""
        is_constant = sets.rows.new_tensor([name in self.constant for name in self.columns]).bool()
        first_rows = sets.rows[sets.row_offsets[sets.set_indices]]
        return (sets.rows != first_rows) & is_constant

    def describe_first_cell(self, sets: Sets, flags: Tensor) -> tuple[str, int]:
        """Return the location and value of the first flagged cell as text, and its column index.

        Args:
            sets: The sets that contain the cell.
            flags: At least one True, for all columns or the leading ones, (total, F or fewer).
        """
        row, column = flags.nonzero()[0].tolist()
        name = repr(self.columns[column])
        # Labeled sets come from tables, whose columns may be in another order.
        column_label = name if sets.labels else f"{column} ({name})"
        value = float(sets.rows[row, column])
        digit_count = 12 if 1e5 <= abs(value) < 1e12 else 6  # Timestamps need all their digits.
        labels = self.categories.get(self.columns[column], ())
        is_label = value in range(len(labels))
        text = repr(labels[int(value)]) if is_label else f"{value:.{digit_count}g}"
        return (
            f"{sets.get_label(int(sets.set_indices[row]))}, row "
            f"{int(sets.input_row_indices[row])}, column {column_label} is {text}"
        ), column

    def raise_for_cells(self, sets: Sets, flags: Tensor, reason: str) -> None:
        """Raise a `ValueError` with the first flagged cell and `reason`, if any is flagged."""
        if flags.any():
            description, _ = self.describe_first_cell(sets, flags)
            raise ValueError(f"{description}: {reason}")

    def check_rounded_cells(self, sets: Sets, spread: Tensor) -> None:
        """Raise for float32 cells whose spacing is large relative to their column's `spread`."""
        self.raise_for_cells(sets, flag_rounded_cells(sets.rows, spread), ROUNDED_CELL_REASON)
