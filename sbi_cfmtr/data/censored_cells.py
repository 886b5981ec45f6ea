"""Cells such as `<0.5`, `>100` and `BLQ`, and the limits that they state or imply."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd

from .cells import describe_cell, is_number, to_numbers, to_text
from .censoring import Limits

type _Side = Literal["lower", "upper"]

_SIGNS: dict[_Side, int] = {"lower": -1, "upper": 1}
_OPERATOR_PATTERNS: dict[_Side, re.Pattern[str]] = {
    "lower": re.compile(r"(?P<inclusive><=|=<|[≤≦])|[<＜]|(below|under|less than)\b"),
    "upper": re.compile(r"(?P<inclusive>>=|=>|[≥≧])|[>＞]|(above|over|(greater|more) than)\b"),
}
#: Complete cells that mean "beyond the limit", without their dots, slashes and spaces.
_WORD_PATTERNS: dict[_Side, re.Pattern[str]] = {
    "lower": re.compile(
        r"b?l?lo[dq]|b[dq]l|bl[dq]|n[dq]|not(detected|quantifi(ed|able))"
        r"|non?-?detect(ed|able)?|undetect(ed|able)"
    ),
    "upper": re.compile(r"a?uloq|aloq|alq|aql|tntc|ovrflw|overflow"),
}
#: What may follow an operator in place of a number, without dots, slashes and spaces.
_LIMIT_NAME_PATTERN = re.compile(
    r"[lu]?lo[dq]|m?[dqr]l|range|(the)?((detection|quanti[a-z]+)?limit|limitof[a-z]+)"
)
_PUNCTUATION = re.compile(r"[./\s]")
#: Limits that differ by this fraction are equal, since one may have been rounded to float32.
_RELATIVE_TOLERANCE = 2e-7
#: A measurement that equals its limit is moved inside by this fraction of it, or of the column's
#: range if that is less. The first exceeds the resolution of float32.
_RELATIVE_OFFSET = 1e-6
_MAX_RANGE_OFFSET = 1e-3
_MIN_OFFSET = 1e-30


class _Mark(NamedTuple):
    """A censored cell: its `side`, the `number` after its operator or "", and its `word` or ""."""

    side: _Side
    number: str
    word: str
    is_inclusive: bool


def is_censored(cell: object) -> bool:
    """Return whether a cell states that its value lies beyond a limit."""
    return _parse_mark(cell) is not None


def has_number(cell: object) -> bool:
    """Return whether a cell is a number, or a censored value that states its limit."""
    return is_number(cell) or bool((mark := _parse_mark(cell)) and mark.number)


def list_limit_columns(limits: Mapping[str, Limits]) -> list[str]:
    """Return the names of the design columns that hold a limit for each row."""
    pairs = [(item.lower, item.upper) for item in limits.values()]
    return list(dict.fromkeys(limit for pair in pairs for limit in pair if isinstance(limit, str)))


def convert_censored_cells(
    cells: pd.DataFrame,
    names: Sequence[str],
    limits: Mapping[str, Limits],
    default_mark: str | None,
) -> np.ndarray:
    """Convert cells as `to_numbers` does, with its limit in each censored cell.

    Blank cells of a limit column are filled in where the table determines them.

    Args:
        cells: The cells, with the labels by which errors name rows and columns.
        names: The task's name of each column. They include the limit columns.
        limits: The limits of the censored columns, by name.
        default_mark: As in `to_numbers`.

    Raises:
        ValueError: If a censored cell contradicts its limit, or a limit is not determined.
    """
    limits = {name: limits[name] for name in names if name in limits}
    marks = {name: _find_marks(cells.iloc[:, names.index(name)]) for name in limits}
    replacements = {
        (row, names.index(name)): mark.number
        for name, column_marks in marks.items()
        for row, mark in column_marks.items()
    }
    values = to_numbers(cells, default_mark, replacements)
    table = _CensoredTable(cells, names, values, limits, marks)
    table.replace_marks()
    return values


def _parse_mark(cell: object) -> _Mark | None:
    if not isinstance(cell, str):
        return None
    text = to_text(cell).casefold()
    for side, pattern in _OPERATOR_PATTERNS.items():
        if operator := pattern.match(text):
            operand = text[operator.end() :].strip()
            is_inclusive = bool(operator["inclusive"])
            if is_number(operand):
                return _Mark(side, operand, "", is_inclusive)
            word = _PUNCTUATION.sub("", operand)
            if _LIMIT_NAME_PATTERN.fullmatch(word):
                return _Mark(side, "", word, is_inclusive)
    word = _PUNCTUATION.sub("", text)
    for side, pattern in _WORD_PATTERNS.items():
        if pattern.fullmatch(word):
            return _Mark(side, "", word, is_inclusive=False)
    return None


def _find_marks(cells: pd.Series) -> dict[int, _Mark]:
    """Return the censored cells of a column by row index."""
    texts = {
        row: cell
        for row, cell in enumerate(cells.tolist())
        if isinstance(cell, str) and not cell[:1].isdigit()
    }
    marks_by_text = {text: _parse_mark(text) for text in set(texts.values())}
    return {row: mark for row, text in texts.items() if (mark := marks_by_text[text])}


class _CensoredTable:
    """The `values` of `cells`, in which each of `marks` holds its number, or NaN for a word."""

    def __init__(
        self,
        cells: pd.DataFrame,
        names: Sequence[str],
        values: np.ndarray,
        limits: Mapping[str, Limits],
        marks: Mapping[str, Mapping[int, _Mark]],
    ) -> None:
        self._cells = cells
        self._names = names
        self._columns = dict(zip(names, values.T, strict=True))  # These are views of `values`.
        self._limits = limits
        self._marks = marks

    def replace_marks(self) -> None:
        """Write the limit into each censored cell, and complete the limit columns, in place."""
        for name in self._limits:
            self._check_word_kinds(name)
            self._apply_stated_limits(name)
        for limit_name in list_limit_columns(self._limits):
            if limit_name in self._columns:
                self._fill_limit_column(limit_name)
        for name in self._limits:
            for side in _SIGNS:
                self._write_limits(name, side)

    def _raise_for_cell(self, row: int, name: str, reason: str) -> NoReturn:
        raise ValueError(f"{describe_cell(self._cells, row, self._names.index(name))}, {reason}")

    def _check_word_kinds(self, name: str) -> None:
        """Raise if words name both a detection and a quantification limit, and one is unknown."""
        limit = self._limits[name].lower
        first_rows: dict[bool, int] = {}
        for row, mark in self._marks[name].items():
            is_stated = isinstance(limit, str) and not np.isnan(self._columns[limit][row])
            if mark.side == "lower" and not is_stated and {"d", "q"} & set(mark.word):
                first_rows.setdefault("q" in mark.word, row)
        if len(first_rows) > 1:
            earlier_row, row = sorted(first_rows.values())
            self._raise_for_cell(
                row,
                name,
                f"and row {self._cells.index[earlier_row]} names another limit. The limits of "
                "detection and of quantification differ, so write the number in each such cell, "
                "as in `<0.5`.",
            )

    def _apply_stated_limits(self, name: str) -> None:
        """Compare each mark's number with its limit, or copy it to a blank limit cell."""
        limits = self._limits[name]
        for row, mark in self._marks[name].items():
            limit = getattr(limits, mark.side)
            if limit is None:
                self._raise_for_cell(
                    row,
                    name,
                    f"but the task's noise has no {mark.side} limit for {name!r}. Pass "
                    f"`{mark.side}=` to its `CensoredNoise`.",
                )
            if not mark.number:
                continue
            stated = float(self._columns[name][row])
            if limits.is_discrete:
                sign = _SIGNS[mark.side]
                nearest = np.ceil(sign * stated) if mark.is_inclusive else sign * stated // 1 + 1
                stated = float(sign * nearest) + 0.0
            if isinstance(limit, str) and np.isnan(self._columns[limit][row]):
                self._columns[limit][row] = stated
            expected = self._columns[limit][row] if isinstance(limit, str) else limit
            if not math.isclose(stated, expected, rel_tol=_RELATIVE_TOLERANCE):
                reason = _explain_conflict(limits, mark.side, stated, expected)
                self._raise_for_cell(row, name, reason)

    def _fill_limit_column(self, limit_name: str) -> None:
        """Fill the blank limits of a measured column's rows, if its other rows have only one."""
        limit_cells = self._columns[limit_name]
        is_blank = np.isnan(limit_cells)
        users = [
            (name, side)
            for name, limits in self._limits.items()
            for side in _SIGNS
            if getattr(limits, side) == limit_name
        ]
        is_used = np.zeros_like(is_blank)
        for name, side in users:
            is_marked = self._flag_marks(name, side)
            is_present = ~np.isnan(self._columns[name])
            is_present[list(self._marks[name])] = True
            is_used |= is_present
            if not (is_target := is_present & is_blank).any():
                continue
            known = np.unique(limit_cells[is_present & ~is_blank])
            remedy = f"Give this row's limit in a column named {limit_name!r}."
            if len(known) != 1:
                found = f"several, such as {known[0]:g} and {known[1]:g}" if len(known) else "none"
                reason = f"but its {side} limit is not given, and other rows have {found}. {remedy}"
                self._raise_for_cell(int(is_target.argmax()), name, reason)
            is_beyond = ~is_marked & (_SIGNS[side] * (self._columns[name] - known[0]) > 0)
            is_conflict = is_target & (is_beyond | (np.abs(limit_cells - known[0]) > 0))
            if is_conflict.any():
                reason = f"so its {side} limit cannot be {known[0]:g}, as in other rows. {remedy}"
                self._raise_for_cell(int(is_conflict.argmax()), name, reason)
            limit_cells[is_target] = known[0]
        # The limit of an unmeasured cell has no effect, but every row needs a complete design.
        if len(known := np.unique(limit_cells[~is_blank])):
            has_cells = ~np.isnan(list(self._columns.values())).all(0)
            limit_cells[is_blank & ~is_used & has_cells] = known[0 if side == "lower" else -1]

    def _flag_marks(self, name: str, side: _Side) -> np.ndarray:
        is_marked = np.zeros(len(self._cells), dtype=bool)
        is_marked[[row for row, mark in self._marks[name].items() if mark.side == side]] = True
        return is_marked

    def _write_limits(self, name: str, side: _Side) -> None:
        """Write the limit into the marked cells, and separate unmarked cells that equal it."""
        limits = self._limits[name]
        if not (is_marked := self._flag_marks(name, side)).any():
            return
        limit = getattr(limits, side)
        values = self._columns[name]
        bounds = self._columns[limit] if isinstance(limit, str) else np.full_like(values, limit)
        values[is_marked] = bounds[is_marked]
        marks = self._marks[name].values()
        if limits.is_discrete or all(mark.is_inclusive for mark in marks if mark.side == side):
            return
        # Beside `<0.5`, a plain 0.5 is a measurement, but a cell at the limit means "censored".
        is_at_limit = ~is_marked & (values == bounds)
        max_offset = _MAX_RANGE_OFFSET * (np.nanmax(values) - np.nanmin(values)) or math.inf
        offsets = np.clip(_RELATIVE_OFFSET * np.abs(bounds), _MIN_OFFSET, max_offset)
        values[is_at_limit] -= _SIGNS[side] * offsets[is_at_limit]


def _explain_conflict(limits: Limits, side: _Side, stated: float, expected: float) -> str:
    """Return the reason for a mark that denotes the limit `stated`, instead of `expected`."""
    limit = getattr(limits, side)
    direction = "at most" if side == "lower" else "at least"
    meaning = f"a count of {direction} {stated:.12g}, " if limits.is_discrete else ""
    if isinstance(limit, str):
        return f"{meaning}but {limit!r} is {expected:.12g} in this row. Make them agree."
    return (
        f"{meaning}but the task's {side} limit is {expected:.12g}. Correct the cell or the task. "
        f"If the limit differs between rows, pass the name of a design column as `{side}=`."
    )
