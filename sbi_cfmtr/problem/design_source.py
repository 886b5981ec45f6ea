"""Validation of a task's `design` and `num_rows` arguments."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from torch import Tensor

from ..data.categories import Categories, check_label_indices, encode_array_labels
from ..data.frames import select_columns
from ..data.parsing import parse_design, to_tensor
from ..data.sets import MAX_ROWS
from ..numerics.aliases import ArrayLike, SetLike
from .model_output import OutputParser

#: A user's function `(B, N) -> (B, N, E)`, an (M, E) table, or None for i.i.d. rows.
type DesignLike = Callable[[int, int], SetLike] | ArrayLike | None
#: A parsed `DesignLike`: a function that validates its output, a table as a tensor, or None.
type DesignSource = Callable[[int, int], Tensor] | Tensor | None

#: The default maximum of `num_rows`, unless the design is a table.
_DEFAULT_MAX_ROW_COUNT = 20


def resolve_row_count_range(
    num_rows: int | Sequence[int] | None, source: DesignSource
) -> tuple[int, int]:
    """Return the minimum and maximum row count of a set; by default 1 and a table's length.

    Raises:
        ValueError: If `num_rows` is invalid, or exceeds the length of a table.
    """
    is_table = isinstance(source, Tensor)
    row_limit = len(source) if isinstance(source, Tensor) else MAX_ROWS
    if num_rows is None:
        return 1, min(row_limit, MAX_ROWS) if is_table else _DEFAULT_MAX_ROW_COUNT
    minimum, maximum = _parse_row_count_range(num_rows)
    if maximum > row_limit:
        raise ValueError(f"The design has {row_limit} rows, but num_rows allows sets of {maximum}.")
    return minimum, maximum


def create_design_source(
    design: DesignLike, design_names: Sequence[str] | None, categories: Categories
) -> DesignSource:
    """Convert a table to an (M, E) tensor, and wrap a function so that it returns valid tensors.

    Labels become their indices. With `design_names` but no `design`, the result is
    `raise_missing_design`.

    Raises:
        ValueError: If a table is empty, or has a cell that is neither finite nor a known label.
    """
    names = tuple(design_names or ())
    if design is None:
        return raise_missing_design if names else None
    if callable(design):
        parser = OutputParser("design", names)
        return partial(_call_design_function, design, parser, names, categories)
    table = parse_design(design, names, categories) if names else to_tensor(design, "design")
    if not (table.ndim and len(table)):
        raise ValueError(f"design must be a function or a table with rows; got {design!r}.")
    table = table.reshape(len(table), -1)
    if not table.isfinite().all():
        row, column = (~table.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"Row {row} of the design is {float(table[row, column])} in column "
            f"{repr(names[column]) if column < len(names) else column}, but must be finite."
        )
    return table


def raise_missing_design(set_count: int, row_count: int) -> NoReturn:
    """Raise the `ValueError` of a task that must sample designs, but has only `design_names`."""
    raise ValueError(
        "The task has `design_names` but no `design`, which suffices only for fitting given "
        "measurements. To simulate, train or select designs, pass `design=`: a table of possible "
        "rows, or a function that samples them."
    )


def _parse_row_count_range(num_rows: int | Sequence[int]) -> tuple[int, int]:
    """Return `num_rows` as the minimum and maximum row count of a set, or raise `ValueError`."""
    minimum, maximum = np.broadcast_to(num_rows, 2).tolist()
    if not (isinstance(maximum, int) and 1 <= minimum <= maximum <= MAX_ROWS):
        raise ValueError(
            "num_rows must be an integer or (minimum, maximum) with "
            f"1 <= minimum <= maximum <= {MAX_ROWS:,}; got {num_rows}."
        )
    return minimum, maximum


def _call_design_function(
    function: Callable[[int, int], SetLike],
    parser: OutputParser,
    names: Sequence[str],
    categories: Categories,
    set_count: int,
    row_count: int,
) -> Tensor:
    output = function(set_count, row_count)
    if categories:
        output = _encode_output_labels(output, names, categories)
    design = parser.parse(output, (set_count, row_count))
    if not design.isfinite().all():
        raise ValueError("`design` returned a value that is not finite.")
    check_label_indices(design, names, categories)
    return design


def _encode_output_labels(output: Any, names: Sequence[str], categories: Categories) -> Any:
    """Replace the labels in a design function's DataFrames, named arrays or array by indices."""
    if isinstance(output, Mapping):
        return {
            name: np.asarray(encode_array_labels(values, [name], categories), dtype=float)
            if name in categories
            else values
            for name, values in output.items()
        }
    if isinstance(output, pd.DataFrame):  # It is not a batch of sets, which the parser reports.
        return output
    return select_columns(output, names, categories)
