"""Parsing of cells into dates, clock times and offsets from UTC."""

import datetime
import re
from typing import Literal, NamedTuple

import pandas as pd

from ...numerics.errors import AmbiguousDateError
from ..cells import describe_cell, is_missing, to_text

type DateOrder = Literal["dmy", "mdy", "ymd"]

#: The formats that depend on the order, for fields that are joined by hyphens.
ORDERED_FORMATS = {
    "dmy": ("%d-%m-%Y", "%d-%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}
_UNAMBIGUOUS_FORMATS = (
    *("%Y-%m-%d", "%Y-%b-%d", "%d-%b-%Y", "%d-%B-%Y", "%d-%b-%y", "%b-%d-%Y", "%B-%d-%Y"),
)
_DATE_FIELD = re.compile(r"\d+|[^\W\d_]+")
_CELL_PATTERN = re.compile(
    r"^(?P<date>.*?)(?:(?:^|T|,? +)(?P<hours>\d{1,5}):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?\s*(?:(?P<period>[ap])\.?m\.?)?"
    r"\s*(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[-+])(?P<zone_hours>[01]?\d)"
    r"(?::?(?P<zone_minutes>[0-5]\d))?)?)?$",
    re.IGNORECASE | re.ASCII | re.DOTALL,
)
_MAX_TWO_DIGIT_YEAR_DISTANCE = 50


class TimeParts(NamedTuple):
    """The `dates` of cells, their `clock` times since midnight, and their `offsets` from UTC.

    Each is NaT in the cells that lack it.
    """

    dates: pd.Series
    clock: pd.Series
    offsets: pd.Series


def raise_for_flagged_cells(cells: pd.Series, flags: pd.Series, reason: str) -> None:
    """Raise a `ValueError` with the first flagged cell and `reason`, if any is flagged."""
    if flags.any():
        raise ValueError(f"{describe_cell(cells.to_frame(), int(flags.argmax()), 0)}, {reason}")


def parse_time_cells(
    cells: pd.Series, date_order: DateOrder | None, reference_year: int | None = None
) -> TimeParts:
    """Parse a column of text or of spreadsheet dates, which must all have one date format.

    Args:
        cells: The column, with the labels by which errors name it and its rows.
        date_order: The order of numeric fields. With None, it must follow from the cells.
        reference_year: The year within 50 years of which a two-digit year must lie.

    Raises:
        AmbiguousDateError: If two orders are valid for all cells, and give different dates.
        ValueError: If a cell is neither missing nor a date or a clock time.
    """
    texts = pd.Series(map(_to_time_text, cells.tolist()), cells.index, dtype=object)
    fields = texts.str.extract(_CELL_PATTERN)
    hours = fields["hours"].astype(float)
    has_period = fields["period"].notna()
    raise_for_flagged_cells(cells, has_period & ~hours.between(1, 12), "which is not a valid time.")
    hours = hours.mask(has_period, hours % 12 + 12 * fields["period"].isin(["p", "P"]))
    seconds = fields["seconds"].fillna("0").str.replace(",", ".").astype(float)
    seconds += 3600 * hours + 60 * fields["minutes"].astype(float)
    zone = fields[["zone_hours", "zone_minutes"]].astype(float).fillna(0)
    offsets = (60 * zone["zone_hours"] + zone["zone_minutes"]).where(fields["zone"].notna())
    return TimeParts(
        dates=_parse_dates(cells, fields["date"], date_order, reference_year),
        clock=pd.to_timedelta((1e6 * seconds).round(), unit="us").dt.as_unit("us"),
        offsets=pd.to_timedelta(offsets.mask(fields["sign"] == "-", -offsets), unit="min"),
    )


def format_clock_time(duration: datetime.timedelta) -> str:
    """Format a time since midnight as `08:30:00`, or after the first day as `25:30:00`."""
    seconds, remainder = divmod(abs(duration), datetime.timedelta(seconds=1))
    sign = "-" if duration < datetime.timedelta(0) else ""
    fraction = f".{remainder.microseconds:06}" if remainder else ""
    return f"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"


def _to_time_text(cell: object) -> str:
    text = format_clock_time(cell) if isinstance(cell, datetime.timedelta) else to_text(cell)
    return "" if is_missing(text) else " ".join(text.split())


def _parse_dates(
    cells: pd.Series, texts: pd.Series, date_order: DateOrder | None, reference_year: int | None
) -> pd.Series:
    """Parse the date part, `texts`, of each cell with the one format that fits all of them."""
    codes, distinct_texts = pd.factorize(texts)
    has_date = distinct_texts != ""
    normalized = pd.Index(["-".join(_DATE_FIELD.findall(text)) for text in distinct_texts])
    orders = [date_order] if date_order else list(ORDERED_FORMATS)
    formats = [*_UNAMBIGUOUS_FORMATS, *(item for key in orders for item in ORDERED_FORMATS[key])]
    readings = {item: pd.to_datetime(normalized, format=item, errors="coerce") for item in formats}
    best_format = max(formats, key=lambda item: readings[item].notna().sum())
    dates = readings[best_format].as_unit("us")
    raise_for_flagged_cells(
        cells,
        pd.Series((dates.isna() & has_date)[codes]),
        "which is not a valid date or time in the format of the column's other cells. Use one "
        "format, such as 2024-03-01, 2024-03-01 08:30 or 2024-03-01 08:30+01:00.",
    )
    for other in readings.values():
        is_different = (other != dates) & has_date
        if other[has_date].notna().all() and is_different.any():
            index = int(is_different.argmax())
            location = describe_cell(cells.to_frame(), int((codes == index).argmax()), 0)
            raise AmbiguousDateError(
                f"{location}, which may be {dates[index].date()} or {other[index].date()}, and no "
                "other cell shows the order of day, month and year."
            )
    if "%y" in best_format and reference_year is not None:
        is_distant = abs(dates.year - reference_year) >= _MAX_TWO_DIGIT_YEAR_DISTANCE
        reason = "whose century is ambiguous. Write the year with four digits."
        raise_for_flagged_cells(cells, pd.Series(is_distant[codes]), reason)
    return pd.Series(dates[codes], cells.index)
