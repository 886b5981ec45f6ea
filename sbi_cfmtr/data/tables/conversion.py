"""Conversion of the cells of a located table to validated rows of numbers and labels."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..categories import decode_labels
from ..cells import is_date_or_time, to_text
from ..censored_cells import list_limit_columns
from ..frames import convert_cells, resolve_column_indices
from ..grouping import check_covariate_cells
from ..summaries import check_summary_rows
from .date_columns import convert_date_column
from .ignored_columns import warn_of_ignored_columns
from .layout import TableLayout, TableRequest
from .long_form import match_quantities, merge_rows, number_rows


class Table(NamedTuple):
    """The `frame` that `read_table` returns, and its columns that were converted from dates."""

    frame: pd.DataFrame
    date_names: tuple[str, ...]


def convert_table(layout: TableLayout, request: TableRequest) -> Table:
    """Convert the requested columns, validate the rows, and merge those of a long-form table."""
    cells = layout.cells
    label_names = [name for name in (layout.group, layout.quantity) if name is not None]
    lookup_names = list(dict.fromkeys([*layout.sources.values(), *label_names]))
    indices = dict(
        zip(lookup_names, resolve_column_indices(lookup_names, list(cells.columns)), strict=True)
    )
    other_indices = [index for index in range(cells.shape[1]) if index not in indices.values()]
    quantities = np.zeros(len(cells), dtype=int)
    if layout.quantity is not None:
        labels = cells.iloc[:, indices[layout.quantity]]
        value_cells = cells.iloc[:, indices[layout.sources[request.measured[0]]]]
        quantities = match_quantities(labels, value_cells, request.measured)
        cells = cells[quantities >= 0]
        quantities = quantities[quantities >= 0]

    names = list(layout.sources)
    selected = cells.iloc[:, [indices[source] for source in layout.sources.values()]]
    if layout.quantity is not None:
        for quantity, column in enumerate(map(names.index, request.measured)):
            selected.isetitem(column, selected.iloc[:, column].where(quantities == quantity))
    date_names = _find_date_columns(selected, layout, request)
    if date_names and request.axis is not None:
        key_names = [*label_names, *(name for name in names if name in request.categories)]
        series_ids = number_rows(cells.iloc[:, [indices[name] for name in key_names]])
        for column in map(names.index, date_names):
            times = convert_date_column(
                selected.iloc[:, column], cells.iloc[:, other_indices], request.axis, series_ids
            )
            selected.isetitem(column, times)
    check_covariate_cells(selected.loc[:, [name in request.covariates for name in names]])
    values = convert_cells(selected, names, request.categories, request.limits, layout.default_mark)

    has_values = ~np.isnan(values).all(1)
    cells = cells[has_values]
    frame = pd.DataFrame(values[has_values], cells.index, names)
    _check_values(frame)
    # Columns to the left of all numbers usually identify the rows; the others contain notes.
    first_number_index = min(indices[source] for source in layout.sources.values())
    label_columns = {index: index < first_number_index for index in other_indices}
    if layout.group is not None:
        label_columns = dict(sorted({**label_columns, indices[layout.group]: True}.items()))
    check_summary_rows(frame, cells, label_columns)
    other_cells = cells.iloc[:, other_indices]
    row_quantities = None if layout.quantity is None else quantities[has_values]
    warn_of_ignored_columns(other_cells, frame, request.measured, request.limits, row_quantities)
    if layout.group is not None:
        frame[layout.group] = _parse_group_labels(cells.iloc[:, indices[layout.group]])
    if row_quantities is not None:
        frame = merge_rows(frame, row_quantities, _find_owners(request), other_cells)
    return Table(decode_labels(frame, request.categories), date_names)


def _find_date_columns(
    selected: pd.DataFrame, layout: TableLayout, request: TableRequest
) -> tuple[str, ...]:
    """Return the columns to convert with the origin: those with a date, or with another's name."""
    if request.axis is None:
        return ()
    return tuple(
        name
        for (name, source), (_, cells) in zip(layout.sources.items(), selected.items(), strict=True)
        if name not in (*request.measured, *request.categories)
        and (source != name or any(map(is_date_or_time, cells.unique())))
    )


def _find_owners(request: TableRequest) -> dict[str, int]:
    """Return the quantity of each measured column, and of each limit column that has only one."""
    owners = {name: index for index, name in enumerate(request.measured)}
    for limit_name in list_limit_columns(request.limits):
        users = [name for name, limits in request.limits.items() if limit_name in limits]
        if len(users) == 1:
            owners[limit_name] = owners[users[0]]
    return owners


def _check_values(frame: pd.DataFrame) -> None:
    if frame.empty:
        raise ValueError("There are no measurements below the header.")
    if len(overflows := np.argwhere(np.isinf(frame.to_numpy()))):
        row, column = overflows[0]
        raise ValueError(
            f"Row {frame.index[row]}, column {frame.columns[column]!r} overflows float64."
        )


def _parse_group_labels(cells: pd.Series) -> pd.Series:
    labels = cells.astype(object).map(lambda cell: " ".join(to_text(cell).split()))
    if (labels == "").any():
        raise ValueError(
            f"Row {(labels == '').idxmax()}, column {cells.name!r} is empty. Name the group in "
            "every row."
        )
    distinct_labels = labels.drop_duplicates()
    if (is_duplicate := distinct_labels.str.casefold().duplicated()).any():
        row = is_duplicate.idxmax()
        raise ValueError(
            f"Row {row}, column {cells.name!r} contains {labels[row]!r}, which differs from an "
            "earlier group only in letter case. Use one spelling, or rename one of the groups."
        )
    return labels
