"""The division of a table into one set of measurements for each group."""

import pandas as pd
import torch

from .cells import describe_cell, is_date_or_time, is_missing, is_number, to_text
from .frames import resolve_column_indices, select_columns
from .parsing import to_tensor
from .schema import Schema
from .sets import Sets


def get_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """Return the column that matches `name` as in `find_column`, or raise a `ValueError`."""
    return frame.iloc[:, resolve_column_indices([name], list(map(str, frame.columns)))[0]]


def check_covariate_cells(cells: pd.DataFrame) -> None:
    """Raise a `ValueError` if a column of covariates has a category's label."""
    for column, (_, series) in enumerate(cells.items()):
        for cell in series.unique() if series.dtype.kind == "O" else ():
            if isinstance(cell, str) and not (
                is_number(cell) or is_missing(to_text(cell)) or is_date_or_time(cell)
            ):
                row = int(series.isin([cell]).argmax())
                raise ValueError(
                    f"{describe_cell(cells, row, column)}, but the covariate {series.name!r} must "
                    "be numeric. Give each category but one a column of 0 and 1."
                )


def split_table(
    frame: pd.DataFrame, schema: Schema, group_column: str | None, source_name: str
) -> tuple[Sets, pd.Index | None]:
    """Return the validated sets, and any group labels, in the order of their first rows.

    Errors name `source_name`, the group, and the row by the frame's index if that is an integer.
    """
    if not pd.api.types.is_integer_dtype(frame.index):
        frame = frame.reset_index(drop=True)
    groups = None
    row_counts = [len(frame)]
    labels = [source_name]
    if group_column is not None:
        group_indices, groups = get_column(frame, group_column).factorize()
        if (group_indices < 0).any():
            row = frame.index[group_indices.argmin()]
            raise ValueError(f"{source_name}, row {row} has no value of {group_column!r}.")
        groups = groups.rename(group_column)
        frame = frame.iloc[group_indices.argsort(kind="stable")]
        row_counts = torch.from_numpy(group_indices).bincount().tolist()
        labels = [f"{source_name}, {group_column} {name!r}" for name in groups]
    rows = select_columns(frame, schema.columns, schema.categories, schema.limits)
    sets = Sets(
        rows=to_tensor(rows, source_name),
        row_counts=torch.tensor(row_counts),
        input_row_indices=torch.from_numpy(frame.index.to_numpy(copy=True)),
        labels=tuple(labels),
    )
    return schema.parse_observations(sets), groups
