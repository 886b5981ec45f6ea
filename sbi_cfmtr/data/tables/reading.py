"""Reading of measurements from delimited text files, xlsx workbooks and DataFrames."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import pandas as pd

from ...numerics.aliases import StrPath
from ...numerics.errors import RemediableError
from ..frames import ColumnNotFoundError
from ..schema import Schema
from .conversion import Table, convert_table
from .date_parsing import DateOrder
from .layout import TableRequest, find_layout
from .time_axis import Origin, TimeAxis


class HasSchema(Protocol):
    """A task, a posterior or a population."""

    @property
    def schema(self) -> Schema:
        """The names, labels and limits of the columns."""


def read_table(
    path: StrPath | pd.DataFrame,
    columns: HasSchema | Sequence[str],
    *,
    optional: Sequence[str] = (),
    group: str | None = None,
    sheet: str | None = None,
    origin: Origin | None = None,
    unit: str | None = None,
    date_order: DateOrder | None = None,
    quantity: str | None = None,
    value: str | None = None,
    design_only: bool = False,
) -> pd.DataFrame:
    """Read a task's columns from a CSV, TSV or xlsx file.

    The encoding, separator, decimal mark and header row are detected. Titles, comment lines and
    blank rows are skipped. A file that can be read in more than one way raises an error.

    Args:
        path: A delimited text file or an xlsx workbook, of at most 200 MB; or a DataFrame.
        columns: A task or a posterior, or the names of the required columns. Names match in any
            order and letter case, and with a unit in brackets, as in `time (h)`. Units are not
            converted. Other columns are ignored. Category labels, censored values such as `<0.5`
            and long form are read only for a task or a posterior. A `Population` requests its
            task's columns, and adds its covariates to `optional`.
        optional: The names of further columns, which are read if the file has them.
        group: The name of a column of group labels, which are read as text.
        sheet: The name of the worksheet. It is needed only if several have the required columns.
        origin: The date or clock time of the model's time 0, such as `"2024-03-01"`, `"08:00"` or
            `"2024-03-01 08:00 Europe/Berlin"`. Dates and clock times become the time since then.
        unit: The model's unit of time: `"seconds"`, `"minutes"`, `"hours"`, `"days"`, `"weeks"`,
            or `"years"` of 365.25 days. It is required with `origin`.
        date_order: `"dmy"`, `"mdy"` or `"ymd"`, for dates such as 01/03/2024 if no cell shows it.
        quantity: In long form, the column that names each row's measured quantity. By default it
            is detected.
        value: In long form, the column that holds the values. By default it is detected.
        design_only: Whether to read only the task's design columns, as for predictions or
            candidates. Those in `constant_design` are then optional.

    Returns:
        A DataFrame with one row for each measurement, indexed by the file's one-based row
        numbers. It has the required columns, then those of `optional` that are present, then
        `group`. Numbers are float64, with NaN for a missing value and the limit for a censored
        one. A categorical column holds labels. It can be passed wherever a set is accepted.

    Raises:
        FileNotFoundError: If `path` is not a file.
        TypeError: If `columns` is neither a task, a posterior nor a sequence of names.
        ValueError: If a column is missing; if the layout, the sheet or a date is ambiguous; if a
            censored value contradicts the task's limit; or if a row is not a measurement, such as
            a total or a note. The message names the row and the fix.

    Examples:
        >>> from pathlib import Path
        >>> from sbi_cfmtr import read_table
        >>> lines = ["Run 7", "Subject;Conc (mg/L);Time", "A;1,5;8:30", "A;NA;9:00", "B;2,25;10:00"]
        >>> _ = Path("run.csv").write_text("\\n".join(lines))
        >>> read_table("run.csv", ["time", "conc"], group="subject", origin="8:00", unit="hours")
           time  conc subject
        3   0.5  1.50       A
        4   1.0   NaN       A
        5   2.0  2.25       B
    """
    if isinstance(columns, Iterable) and not isinstance(columns, str):
        request = TableRequest(design=tuple(columns))
    elif isinstance(schema := getattr(columns, "schema", columns), Schema):
        covariate_names = getattr(columns, "covariate_names", ())
        request = TableRequest.from_schema(schema, covariate_names, design_only=design_only)
    else:
        raise TypeError(
            "columns must be a task, a posterior or a sequence of names; got "
            f"{type(columns).__name__}."
        )
    request = replace(
        request,
        optional=tuple(dict.fromkeys([*request.optional, *optional])),
        group=group,
        sheet=sheet,
        axis=TimeAxis.from_arguments(origin, unit, date_order),
        quantity=quantity,
        value=value,
    )
    return load_table(path, request).frame


def load_table(path: StrPath | pd.DataFrame, request: TableRequest) -> Table:
    """Read a table as `read_table` does, and name the file in any error."""
    source = path if isinstance(path, pd.DataFrame) else Path(path)
    if isinstance(source, Path) and not source.is_file():
        raise FileNotFoundError(f"There is no table at {source}.")
    prefix = f"{source}: " if isinstance(source, Path) else ""
    try:
        table = convert_table(find_layout(source, request), request)
        if request.axis is not None and request.measured and not table.date_names:
            raise ValueError(
                f"There is an origin, but none of the design columns {list(request.design)} has "
                "dates or clock times. Numbers such as 45352 or 20240301 are not read as dates: "
                "format them as dates, or omit the origin and the unit."
            )
    except RemediableError as error:
        raise type(error)(f"{prefix}{error.problem}") from None
    except ColumnNotFoundError as error:
        raise ColumnNotFoundError(f"{prefix}{error}") from None
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None
    return table
