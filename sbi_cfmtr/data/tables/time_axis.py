"""Conversion between dates or clock times and a model's time since an origin."""

import datetime
import re
import zoneinfo
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ...numerics.errors import AmbiguousDateError, MissingOriginError
from .date_parsing import (
    ORDERED_FORMATS,
    DateOrder,
    TimeParts,
    format_clock_time,
    parse_time_cells,
    raise_for_flagged_cells,
)

#: A date, a clock time or both, as text or as an object. Text may end with a time zone.
type Origin = str | datetime.date | datetime.time | np.datetime64

_DAY = pd.Timedelta(days=1)
_UNITS = {
    name: duration
    for names, duration in [
        ("seconds second sec s", pd.Timedelta(seconds=1)),
        ("minutes minute min", pd.Timedelta(minutes=1)),
        ("hours hour hr h", pd.Timedelta(hours=1)),
        ("days day d", _DAY),
        ("weeks week", 7 * _DAY),
        ("years year", 365.25 * _DAY),
    ]
    for name in names.split()
}
_ZONE_NAME_SUFFIX = re.compile(r"\s+([A-Za-z]+(/[A-Za-z][\w+-]*)+|UTC)$")
#: The date of an origin that is only a clock time.
_PLACEHOLDER_DATE = pd.Timestamp("2000-01-01").as_unit("us")


@dataclass(frozen=True)
class TimeAxis:
    """The origin and the unit of a model's time.

    Attributes:
        origin: The instant of time 0, with or without a time zone.
        has_date: Whether the user gave the origin's date, rather than only its clock time.
        unit: The duration of one unit of time.
        date_order: The order of day, month and year in a table, or None to detect it.
    """

    origin: pd.Timestamp
    has_date: bool
    unit: pd.Timedelta
    date_order: DateOrder | None

    @classmethod
    def from_arguments(
        cls, origin: Origin | None, unit: str | None, date_order: DateOrder | None
    ) -> Self | None:
        """Validate these arguments of `read_table`, and return None if all are None."""
        if origin is None and unit is None and date_order is None:
            return None
        if origin is None or unit is None:
            missing_name = "origin" if origin is None else "unit"
            raise MissingOriginError(
                f"Dates need an origin and a unit; the {missing_name} is missing."
            )
        if (duration := _UNITS.get(str(unit).casefold())) is None:
            raise ValueError(
                f"The unit must be seconds, minutes, hours, days, weeks or years; got {unit!r}."
            )
        if date_order not in (None, *ORDERED_FORMATS):
            raise ValueError(f"The date order must be dmy, mdy or ymd; got {date_order!r}.")
        return cls(*_parse_origin(origin, date_order), duration, date_order)

    def parse_cells(self, cells: pd.Series) -> TimeParts:
        """Return the result of `parse_time_cells` for a column of a table."""
        return parse_time_cells(cells, self.date_order, self.origin.year if self.has_date else None)

    def to_numbers(self, cells: pd.Series, parts: TimeParts, series_ids: np.ndarray) -> np.ndarray:
        """Return the time since the origin of each cell, with NaN for a missing one.

        Args:
            cells: The cells, for error messages.
            parts: Their dates, clock times and offsets.
            series_ids: For each cell, a number that is equal in the rows of one time series.

        Raises:
            ValueError: If the cells and the origin do not determine a time.
        """
        dates, clock, offsets = parts
        if dates.isna().all():
            reason = "a time zone without a date. Add the date, or remove the zone."
            raise_for_flagged_cells(cells, offsets.notna(), reason)
            dates = self._infer_dates(cells, clock, series_ids)
        else:
            reason = "a clock time without a date, although other rows have one. Add its date."
            raise_for_flagged_cells(cells, dates.isna() & clock.notna(), reason)
            reason = "a date, but the origin is only a clock time. Give the origin's date too."
            raise_for_flagged_cells(cells, dates.notna() & (not self.has_date), reason)
        instants = self._localize(cells, dates + clock.fillna(datetime.timedelta(0)), offsets)
        return ((instants - self.origin) / self.unit).to_numpy(float)

    def format_times(self, times: pd.Series) -> pd.Series:
        """Return `times` as ISO 8601 text, or as clock times if the origin has no date."""
        resolution = 1e-3 if self.unit < pd.Timedelta(hours=1) else 1.0
        steps = (times.astype(float) * self.unit.total_seconds() / resolution).round()
        durations = pd.to_timedelta(steps * (1e6 * resolution), unit="us").dt.as_unit("us")
        instants = self.origin + durations
        if not self.has_date:
            return (instants - self.origin.normalize()).map(format_clock_time, na_action="ignore")
        if self.origin.tz is None and instants.equals(instants.dt.normalize()):
            return instants.dt.strftime("%Y-%m-%d")
        return instants.map(lambda instant: instant.isoformat(" "), na_action="ignore")

    def _infer_dates(self, cells: pd.Series, clock: pd.Series, series_ids: np.ndarray) -> pd.Series:
        """Return the date of clock times: the origin's, or the next if they are past midnight."""
        origin_date = self.origin.tz_localize(None).normalize()
        origin_clock = self.origin.tz_localize(None) - origin_date
        is_duration = cells.map(lambda cell: isinstance(cell, datetime.timedelta)).astype(bool)
        raise_for_flagged_cells(
            cells,
            is_duration & bool(origin_clock),
            "a duration, which may count from the origin or from midnight. For durations since the "
            "start, use the origin 00:00; otherwise write dates and clock times.",
        )
        dates = pd.Series(origin_date, clock.index).where(clock.notna())
        if is_duration.any() or (clock >= _DAY).any():  # The hours continue past 24.
            return dates
        dates = dates.mask(clock < origin_clock, origin_date + _DAY)
        instants = dates + clock
        raise_for_flagged_cells(
            cells,
            instants < instants.groupby(series_ids).cummax(),
            "which is earlier than a row above it if all lie in the 24 hours from the origin, so "
            "its day is ambiguous. Add a column named 'date', or sort the rows by time.",
        )
        return dates

    def _localize(self, cells: pd.Series, local_times: pd.Series, offsets: pd.Series) -> pd.Series:
        """Apply the cells' `offsets` from UTC, or else the origin's time zone if it has one."""
        if offsets.notna().any():
            reason = "which has no time zone, although other rows have one. Add it."
            raise_for_flagged_cells(cells, offsets.isna() & local_times.notna(), reason)
            raise_for_flagged_cells(
                cells,
                offsets.notna() & (self.origin.tz is None),
                "which has a time zone, but the origin has none. Add it to the origin, as in "
                "'2024-03-01 08:00+01:00' or '2024-03-01 08:00 Europe/Berlin'.",
            )
            return (local_times - offsets.dt.as_unit("us")).dt.tz_localize("UTC")
        instants = local_times.dt.tz_localize(self.origin.tz, ambiguous="NaT", nonexistent="NaT")
        raise_for_flagged_cells(
            cells,
            instants.isna() & local_times.notna(),
            f"which a change of the clocks in {self.origin.tz} skips or repeats. Write each time "
            "with its offset from UTC, as in 02:30+01:00.",
        )
        return instants


def _parse_origin(origin: Origin, date_order: DateOrder | None) -> tuple[pd.Timestamp, bool]:
    """Return the instant of `origin`, and whether it has a date."""
    if isinstance(origin, datetime.date | np.datetime64) and not pd.isna(origin):
        return pd.Timestamp(origin).as_unit("us"), True
    text = str(origin).strip()
    zone_name = _ZONE_NAME_SUFFIX.search(text)
    cells = pd.Series([text[: zone_name.start()] if zone_name else text])
    try:
        date, clock, offset = (part[0] for part in parse_time_cells(cells, date_order))
        zone: datetime.tzinfo | None = None if pd.isna(offset) else datetime.timezone(offset)
        if zone_name and zone is None:
            zone = zoneinfo.ZoneInfo(zone_name[1])
    except AmbiguousDateError:
        raise AmbiguousDateError(
            f"The origin {text!r} does not show the order of day, month and year."
        ) from None
    except (ValueError, OSError, zoneinfo.ZoneInfoNotFoundError):
        date = clock = pd.NaT
    if pd.isna(date) and pd.isna(clock):
        raise ValueError(
            "The origin must be a date, a clock time or both, such as '2024-03-01', '08:00', "
            f"'2024-03-01 08:00+01:00' or '2024-03-01 08:00 Europe/Berlin'; got {origin!r}."
        )
    local_time = _PLACEHOLDER_DATE if pd.isna(date) else date
    local_time += datetime.timedelta(0) if pd.isna(clock) else clock
    instant = local_time.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if pd.isna(instant):
        raise ValueError(
            f"A change of the clocks skips or repeats the origin {text!r}. Give its offset from "
            "UTC instead of the zone's name."
        )
    return instant, not pd.isna(date)
