"""Selection of DataFrame columns by name, and their conversion to numbers."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .categories import Categories, encode_array_labels, encode_labels
from .cells import normalize_name
from .censored_cells import convert_censored_cells, list_limit_columns
from .censoring import Limits
from .names import is_default_name

COMMENT_MARKER = re.compile(r"\s*(#+|%+|//)\s*")
_UNIT_SUFFIX = re.compile(r" ?(\(.*\)|\[.*\])")


class ColumnNotFoundError(ValueError):
    """A table has no column with a required name.

    Attributes:
        header: The names in the table's most likely header.
    """

    def __init__(self, message: str, header: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.header = list(header)


def get_column_names(x: object) -> list[str] | None:
    """Return the column names of a DataFrame, or of the first in a list, if all are strings."""
    first = x[0] if isinstance(x, list | tuple) and x else x
    if not isinstance(first, pd.DataFrame):
        return None
    return list(first.columns) if all(isinstance(name, str) for name in first.columns) else None


def select_columns(
    x: object,
    names: Sequence[str],
    categories: Categories | None = None,
    limits: Mapping[str, Limits] | None = None,
) -> Any:
    """Convert a DataFrame, or each in a list, to a float64 array of the columns `names`.

    Names match as in `find_column`, and other columns are ignored. Columns are taken by position
    only if the frame has no string names, or if `names` are default names that it lacks. Cells
    are converted by `convert_cells`. Any other type of `x` is returned unchanged, except that its
    strings in categorical columns are replaced by indices.
    """
    categories = categories or {}
    limits = limits or {}
    if isinstance(x, list | tuple) and x and isinstance(x[0], pd.DataFrame):
        return [select_columns(item, names, categories, limits) for item in x]
    if not isinstance(x, pd.DataFrame):
        return encode_array_labels(x, names, categories)
    frame = x
    if (header := get_column_names(frame)) is not None and (
        not all(map(is_default_name, names)) or all(find_column(name, header) for name in names)
    ):
        frame = add_blank_columns(frame, list_limit_columns(limits))
        frame = frame.iloc[:, resolve_column_indices(names, list(frame.columns))]
    if frame.shape[1] != len(names):  # The caller reports the shape.
        return convert_cells(frame, [str(index) for index in range(frame.shape[1])], {}, {})
    if not (categories or limits) and all(dtype.kind == "f" for dtype in frame.dtypes):
        return frame.to_numpy(dtype=float, na_value=float("nan"))
    return convert_cells(frame, names, categories, limits)


def add_blank_columns(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Return `frame` with a column of NaN for each of `names` that it lacks."""
    absent_names = [name for name in names if not find_column(name, list(frame.columns))]
    return frame.assign(**dict.fromkeys(absent_names, np.nan)) if absent_names else frame


def convert_cells(
    cells: pd.DataFrame,
    names: Sequence[str],
    categories: Categories,
    limits: Mapping[str, Limits],
    default_mark: str | None = ".",
) -> np.ndarray:
    """Convert cells to float64: labels to their indices, and censored values to their limits.

    Args:
        cells: The cells, with the labels by which errors name rows and columns.
        names: The task's name of each column.
        categories: The labels of the categorical columns.
        limits: The limits of the censored columns.
        default_mark: As in `to_numbers`.
    """
    cells = cells.copy(deep=False)
    for column, name in enumerate(names):
        if name in categories:
            cells.isetitem(column, encode_labels(cells.iloc[:, column], categories[name]))
    return convert_censored_cells(cells, names, limits, default_mark)


def find_name(name: str, candidates: Sequence[str]) -> list[int]:
    """Return the indices of the exact matches of `name`, or else of the normalized ones."""
    if exact_matches := [index for index, other in enumerate(candidates) if other == name]:
        return exact_matches
    key = normalize_name(name)
    return [index for index, other in enumerate(candidates) if normalize_name(other) == key]


def find_column(name: str, header: Sequence[str]) -> list[int]:
    """Return the indices of the columns that match `name`.

    If `find_name` finds none, a column also matches with a unit in brackets after the name or,
    if it is the first, with a comment marker before it.
    """
    if matches := find_name(name, header):
        return matches
    key = normalize_name(name)
    for index, other in enumerate(map(normalize_name, header)):
        if index == 0 and not other.startswith(key) and (marker := COMMENT_MARKER.match(other)):
            other = other[marker.end() :]
        if other == key or (other.startswith(key) and _UNIT_SUFFIX.fullmatch(other, len(key))):
            matches.append(index)
    return matches


def resolve_column_indices(names: Sequence[str], header: Sequence[str]) -> list[int]:
    """Return the column index of each name.

    Raises:
        ValueError: If a name does not match exactly one column, or two names match the same one.
    """
    matches = [find_column(name, header) for name in names]
    for name, match in zip(names, matches, strict=True):
        # With names "T" and "t", a single column "t" belongs to the exact match only.
        is_shared_match = len(match) == 1 and header[match[0]] != name and matches.count(match) > 1
        if len(match) != 1 or is_shared_match:
            match_count = 0 if is_shared_match else len(match)
            message = (
                f"The table has {match_count} columns named {name!r}. It needs one each of "
                f"{list(names)}, and has {[other[:40] for other in header[:30]]}."
            )
            raise ValueError(message) if match_count else ColumnNotFoundError(message, header)
    return [match[0] for match in matches]
