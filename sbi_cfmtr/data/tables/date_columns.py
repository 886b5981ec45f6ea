"""The columns of a table that hold dates and clock times, and their conversion to numbers."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..cells import is_date_or_time, is_missing, to_text
from ..frames import find_column
from .date_parsing import TimeParts
from .time_axis import TimeAxis

#: The names of the columns that can replace or complete a time column, in order of preference.
DATE_NAMES = ("datetime", "timestamp", "date")
CLOCK_NAMES = ("time", "clock")


def convert_date_column(
    cells: pd.Series, other_cells: pd.DataFrame, axis: TimeAxis, series_ids: np.ndarray
) -> np.ndarray:
    """Return the time since the origin of each of `cells`, with NaN for a missing one.

    Args:
        cells: Dates, clock times or both.
        other_cells: The columns that the task does not read. One may hold the part that `cells`
            lacks.
        axis: The origin and the unit.
        series_ids: As in `TimeAxis.to_numbers`.

    Raises:
        ValueError: If a time is invalid or ambiguous.
    """
    parts = axis.parse_cells(cells)
    if parts.dates.isna().all():
        if date_parts := _find_complement(cells, other_cells, axis, needs_date=True):
            parts = _combine_parts(date_parts, parts)
    elif _is_date_only(parts) and (
        clock_parts := _find_complement(cells, other_cells, axis, needs_date=False)
    ):
        parts = _combine_parts(parts, clock_parts)
    return axis.to_numbers(cells, parts, series_ids)


def insert_date_text(frame: pd.DataFrame, names: Sequence[str], axis: TimeAxis) -> pd.DataFrame:
    """Return `frame` with the text of each of its time columns, `names`, before that column.

    The new column is `date`, or `NAME_date` if that name is taken or there are several.
    """
    frame = frame.copy()
    for name in names:
        label = f"{name}_date" if len(names) > 1 or "date" in frame else "date"
        frame.insert(list(frame.columns).index(name), label, axis.format_times(frame[name]))
    return frame


def _is_date_only(parts: TimeParts) -> bool:
    """Return whether there are dates, and all are at midnight, as a spreadsheet's dates are."""
    return bool(parts.dates.notna().any() and not (parts.clock > pd.Timedelta(0)).any())


def _combine_parts(date_parts: TimeParts, clock_parts: TimeParts) -> TimeParts:
    """Return the dates of one column with the clock times of another; NaT if either is missing."""
    is_complete = date_parts.dates.notna() & clock_parts.clock.notna()
    offsets = clock_parts.offsets.fillna(date_parts.offsets)
    parts = (date_parts.dates, clock_parts.clock, offsets)
    return TimeParts(*(part.where(is_complete) for part in parts))


def _find_complement(
    cells: pd.Series, other_cells: pd.DataFrame, axis: TimeAxis, *, needs_date: bool
) -> TimeParts | None:
    """Parse the column that has the dates of the clock times in `cells`, or the reverse.

    Raises:
        ValueError: If only a column with another name has them, so that its role is unknown,
            or if a column such as `day` or `time` varies but holds something else.
    """
    header = list(other_cells.columns)
    names = DATE_NAMES if needs_date else CLOCK_NAMES
    part, expected_name = ("dates", "date") if needs_date else ("clock times", "time")
    named_indices = [index for name in names for index in find_column(name, header)]
    for index in dict.fromkeys([*named_indices, *range(len(header))]):
        column = other_cells.iloc[:, index]
        present = [cell for cell in column.tolist() if not is_missing(to_text(cell))]
        if index in named_indices and any(map(is_date_or_time, present)):
            parts = axis.parse_cells(column)
            if parts.dates.notna().any() == needs_date:
                return parts
        elif present and all(map(is_date_or_time, present)) and _has_date(present[0]) == needs_date:
            raise ValueError(
                f"Column {cells.name!r} has no {part}, and column {header[index]!r} has some. If "
                f"they belong together, name the latter {expected_name!r}; otherwise remove it."
            )
    for index in named_indices + (find_column("day", header) if needs_date else []):
        if other_cells.iloc[:, index].map(to_text).replace("", None).nunique() > 1:
            raise ValueError(
                f"Column {cells.name!r} has no {part}, and column {header[index]!r} varies but "
                f"has none either. Write {part} in a column named {expected_name!r}, or remove "
                f"{header[index]!r} if it is unrelated."
            )
    return None


def _has_date(cell: object) -> bool:
    """Return whether a date or a clock time begins with a date."""
    return not to_text(cell).partition(":")[0].isdigit() and not hasattr(cell, "total_seconds")
