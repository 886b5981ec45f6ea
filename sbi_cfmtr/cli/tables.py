"""The tables that commands read: measurements, planned designs and new designs."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from ..data.frames import ColumnNotFoundError
from ..data.grouping import split_table
from ..data.schema import Schema
from ..data.sets import Sets
from ..data.tables.date_columns import insert_date_text
from ..data.tables.layout import TableRequest
from ..data.tables.reading import load_table
from ..data.tables.time_axis import TimeAxis
from .option_groups import TableOptions


def read_frame(table: TableOptions, schema: Schema, covariates: Sequence[str] = ()) -> pd.DataFrame:
    """Read the task's columns, the group column and `covariates`, by the file's row numbers."""
    frame = load_table(table.path, _create_request(table, schema, covariates)).frame
    if absent := [name for name in covariates if name not in frame]:
        raise ValueError(
            f"{table.path} has no column for the covariate {absent[0]!r}. Add it, or correct the "
            "Population's `covariates`."
        )
    return frame


def read_sets(table: TableOptions, schema: Schema) -> tuple[Sets, pd.Index | None]:
    """Return the validated sets, with their row numbers in the file, and any group names."""
    return split_table(read_frame(table, schema), schema, table.group_column, str(table.path))


def read_templates(table: TableOptions, schema: Schema) -> Sets:
    """Return the sets of a table as templates. A planned design may lack the measurements."""
    request = _create_request(table, schema)
    try:
        frame = load_table(table.path, request).frame
    except ColumnNotFoundError:
        if not schema.design:
            raise
        request = replace(request, measured=(), optional=schema.measured)
        frame = load_table(table.path, request).frame
        if frame.filter(schema.measured).notna().any(axis=None):
            raise
    if frame.filter(schema.measured).isna().all(axis=None):
        frame = frame.assign(**dict.fromkeys(schema.measured, 0.0))
        schema = replace(schema, limits={})  # The placeholders may lie beyond a limit.
    return split_table(frame, schema, table.group_column, str(table.path))[0]


def read_designs(
    table: TableOptions, schema: Schema, covariates: Sequence[str] = ()
) -> pd.DataFrame:
    """Read new designs, with labels and any dates as text, which `Schema.parse_design` accepts.

    The group column, `covariates` and the constant design columns are read only if present.
    """
    request = _create_request(table, schema, covariates, design_only=True)
    frame, date_names = load_table(table.path, request)
    axis = _create_axis(table)
    return frame if axis is None else insert_date_text(frame, date_names, axis)


def insert_dates(
    designs: pd.DataFrame, table: TableOptions, schema: Schema, *, design_only: bool
) -> pd.DataFrame:
    """Add the date of each of `designs`, for each column in which `table` has dates.

    `design_only` says whether `table` holds new designs, rather than measurements.
    """
    if (axis := _create_axis(table)) is None:
        return designs
    request = _create_request(table, schema, design_only=design_only)
    return insert_date_text(designs, load_table(table.path, request).date_names, axis)


def _create_axis(table: TableOptions) -> TimeAxis | None:
    return TimeAxis.from_arguments(table.format.origin, table.format.unit, table.format.date_order)


def _create_request(
    table: TableOptions,
    schema: Schema,
    covariates: Sequence[str] = (),
    *,
    design_only: bool = False,
) -> TableRequest:
    request = TableRequest.from_schema(schema, covariates, design_only=design_only)
    return replace(
        request,
        group=table.group_column,
        is_group_required=not design_only,
        sheet=table.sheet,
        axis=_create_axis(table),
        quantity=None if design_only else table.format.quantity_column,
        value=None if design_only else table.format.value_column,
    )
