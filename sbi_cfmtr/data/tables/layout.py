"""The columns that a reader requests, and the columns of a table that supply them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pandas as pd

from ...numerics.errors import MissingOriginError
from ..categories import Categories
from ..censored_cells import list_limit_columns
from ..censoring import Limits
from ..frames import ColumnNotFoundError, add_blank_columns, find_column, find_name
from ..schema import Schema
from .date_columns import CLOCK_NAMES, DATE_NAMES
from .long_form import find_quantity_column, find_value_column
from .sources import read_cells
from .time_axis import TimeAxis

_TIME_NAME = re.compile(
    r"(?<![a-z])(t|time|date|elapsed|(sec|second|min|minute|hr|hour|day|week|year)s?)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class TableRequest:
    """The columns to read, and how to interpret their cells.

    Attributes:
        design: The columns that may hold dates or labels.
        measured: The columns that may be censored or in long form.
        optional: Columns that are read only if the table has them.
        covariates: Those of `optional` that are a population's covariates.
        categories: The labels of categorical columns.
        limits: The limits of censored columns.
        group: The column of group labels.
        is_group_required: Whether the table must have the column `group`.
        sheet: The sheet of a workbook.
        axis: The origin and the unit for dates and clock times.
        quantity: In long form, the column that names the quantities. None detects it.
        value: In long form, the column of values. None detects it.
    """

    design: tuple[str, ...]
    measured: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    categories: Categories = field(default_factory=dict)
    limits: Mapping[str, Limits] = field(default_factory=dict)
    group: str | None = None
    is_group_required: bool = True
    sheet: str | None = None
    axis: TimeAxis | None = None
    quantity: str | None = None
    value: str | None = None

    @classmethod
    def from_schema(
        cls, schema: Schema, covariate_names: Sequence[str] = (), *, design_only: bool
    ) -> Self:
        """Request a task's columns; or only its design, in which constant columns are optional."""
        names = tuple(name for name in covariate_names if name not in schema.columns)
        request = cls(
            design=schema.design, optional=names, covariates=names, categories=schema.categories
        )
        if design_only:
            return replace(request, optional=(*schema.constant, *names))
        return replace(request, measured=schema.measured, limits=schema.limits)


@dataclass(frozen=True)
class TableLayout:
    """The cells of a table, and the column that supplies each requested name.

    Attributes:
        cells: The cells below the header, with a blank column for each absent limit column.
        default_mark: The file type's default decimal mark, if any.
        sources: The name to look up in the header for each requested column that is present,
            except the group. In long form, all measured columns have the value column.
        group: The group column, if it is present.
        quantity: The quantity column, if the table is in long form.
    """

    cells: pd.DataFrame
    default_mark: str | None
    sources: dict[str, str]
    group: str | None
    quantity: str | None


def find_layout(source: Path | pd.DataFrame, request: TableRequest) -> TableLayout:
    """Read the cells, in long form or with a date column if the requested columns are absent.

    Raises:
        ValueError: If a column is absent, or the layout is ambiguous.
    """
    names = [*request.design, *request.measured, *request.optional]
    if request.group is not None and find_name(request.group, names):
        raise ValueError(f"The model reads {request.group!r}, so it cannot also name the groups.")
    is_long = (request.quantity, request.value) != (None, None)
    if is_long and not request.measured:
        raise ValueError("Only a task's measured columns can be read in long form. Pass the task.")
    sources = {name: name for name in names}
    try:
        return _read_layout(source, request, sources, is_long=is_long)
    except ColumnNotFoundError as error:
        sources |= _find_date_source(request, error.header)
        has_measured = any(find_column(name, error.header) for name in request.measured)
        if is_long or not request.measured or has_measured:
            if all(name == source_name for name, source_name in sources.items()):
                raise
            return _read_layout(source, request, sources, is_long=is_long)
        if not all(find_column(sources[name], error.header) for name in _list_required(request)):
            raise
        return _read_layout(source, request, sources, is_long=True)


def _list_required(request: TableRequest) -> list[str]:
    """Return the design columns that the table must supply."""
    optional = {*request.optional, *list_limit_columns(request.limits)}
    return [name for name in request.design if name not in optional]


def _find_date_source(request: TableRequest, header: Sequence[str]) -> dict[str, str]:
    """Map an absent time column, such as `day`, to a column such as `date`, if there is one.

    A design column is a time if its name says so, or if it is the only numeric one.
    """
    numeric_names = [name for name in request.design if name not in request.categories]
    absent = [name for name in _list_required(request) if not find_column(name, header)]
    claimed = [*request.design, *request.measured, request.group or ""]
    names = DATE_NAMES + (CLOCK_NAMES if request.axis else ())
    matches = [name for name in names if find_column(name, header) and not find_name(name, claimed)]
    if len(absent) != 1 or absent[0] not in numeric_names or not matches:
        return {}
    if len(numeric_names) > 1 and not _TIME_NAME.search(absent[0]):
        return {}
    if request.axis is None:
        raise MissingOriginError(
            f"The table has 0 columns named {absent[0]!r}, but has {matches[0]!r}, which can "
            "replace it given an origin."
        )
    return {absent[0]: matches[0]}


def _read_layout(
    source: Path | pd.DataFrame, request: TableRequest, sources: dict[str, str], *, is_long: bool
) -> TableLayout:
    """Read the cells in the given form. `sources` maps each name to the column that supplies it."""
    limit_names = list_limit_columns(request.limits)
    design = [sources[name] for name in _list_required(request)]
    groups = [request.group] if request.group is not None and request.is_group_required else []
    optional = [
        *request.optional,
        *limit_names,
        *(DATE_NAMES + CLOCK_NAMES if request.axis else ()),
    ]
    quantity = None
    measured = list(request.measured)
    if is_long:
        quantity, value = _find_long_form_columns(source, request, [*design, *groups])
        sources = sources | dict.fromkeys(request.measured, value)
        measured = [quantity, value]
    cells, default_mark = read_cells(source, [*design, *measured, *groups], optional, request.sheet)
    cells = add_blank_columns(cells, limit_names)
    header = list(cells.columns)
    absent = {name for name in request.optional if not find_column(name, header)}
    sources = {name: source_name for name, source_name in sources.items() if name not in absent}
    group = request.group if request.group and find_column(request.group, header) else None
    return TableLayout(cells, default_mark, sources, group, quantity)


def _find_long_form_columns(
    source: Path | pd.DataFrame, request: TableRequest, required: list[str]
) -> tuple[str, str]:
    """Return the quantity and the value column, detecting each that `request` does not name."""
    quantity = request.quantity
    value = request.value
    given = [name for name in (quantity, value) if name is not None]
    if any(find_name(name, [*required, *request.design]) for name in given) or (
        len(given) > len(set(given))
    ):
        raise ValueError(
            f"The quantity and the value need columns of their own, apart from the design and the "
            f"group; got {given}."
        )
    if quantity is not None and value is not None:
        return quantity, value
    cells, _ = read_cells(source, [*required, *given], (), request.sheet)
    header = list(cells.columns)
    claimed_names = [*required, *given, *request.design, *request.optional]
    claimed = {index for name in claimed_names for index in find_column(name, header)}
    unclaimed = cells.iloc[:, [index for index in range(len(header)) if index not in claimed]]
    quantity = quantity or find_quantity_column(unclaimed, request.measured)
    if quantity is None:
        raise ColumnNotFoundError(
            f"The table has 0 columns named {request.measured[0]!r}. It needs one each of "
            f"{[*required, *request.measured]}, or in long form a column whose cells name the "
            f"measured quantities, and has {[name[:40] for name in header[:30]]}."
        )
    return quantity, value or find_value_column(
        unclaimed.drop(columns=quantity, errors="ignore"), quantity
    )
