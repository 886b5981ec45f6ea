"""Conversion of table cells to numbers, from text with a decimal point or a decimal comma."""

import datetime
import numbers
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import NoReturn

import numpy as np
import pandas as pd

from ..numerics.errors import MissingOriginError

_MISSING_MARKERS = {
    *("", "na", "<na>", "n/a", "n.a.", "nan", "-nan", "null", "none", "-", "–", "—", "."),
    # Spreadsheet error values, in English, German, French, Spanish, Italian, Portuguese and Dutch.
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
    *("#nv", "#wert!", "#zahl!", "#bezug!", "#valeur!", "#nombre!", "#n/d", "#¡div/0!"),
    *("#¡valor!", "#valore!", "#valor!", "#n/b", "#deel/0!", "#waarde!"),
}
_DATE_PATTERN = re.compile(
    r"\d{1,4}([-/.])\w{1,9}\1\d{1,4}|\d{1,5}:\d\d|\d{1,2}(\. ?|[-/ ])[A-Za-z]{3}"
    r"|\d\d[A-Za-z]{3}\d\d|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
)
_CENSORED_PATTERN = re.compile(
    r"[<>≤≥＜＞]|(below|above|under|over|less than|not detect|non.?detect|undet)"
    r"|(b?[lu]?lo[dq]|b[dq]l|blq|alq|n[./]?[dq]\.?|trace|tntc|ovrflw)$",
    re.IGNORECASE,
)
_ZERO_WIDTH_PATTERN = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_THOUSANDS_SEPARATORS = " \u00a0\u2009\u202f'’"
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}{_THOUSANDS_SEPARATORS}]\d{{3}})+)"
        rf"([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
#: For each decimal mark, the translation to the syntax of `float`.
_TRANSLATIONS = {
    mark: str.maketrans(mark, ".", other + _THOUSANDS_SEPARATORS) for mark, other in (".,", ",.")
}

_DECIMAL_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_CENSORED_REASON = (
    "a censored value. Dropping it, or treating the limit as a measurement, biases the posterior. "
    "It is read in a measured column for which the task has a `CensoredNoise`, if it has a form "
    "such as `<0.5`, `>100` or `BLQ`, and `read_table` gets the task instead of column names."
)


def to_numbers(
    cells: pd.DataFrame,
    default_mark: str | None = ".",
    replacements: Mapping[tuple[int, int], str] | None = None,
) -> np.ndarray:
    """Convert the cells to float64, with NaN for missing ones. Errors name a row by its label.

    One decimal mark is inferred for all cells. If the only evidence is an ambiguous cell, such as
    1,234 or 1.234, its mark must be `default_mark`, the conventional one for the file type.
    `replacements` has the text to convert in place of some cells, by row and column index.

    Raises:
        ValueError: If a cell is not a number, or the decimal mark is ambiguous or inconsistent.
    """
    values = np.full(cells.shape, np.nan, dtype=np.float64)
    texts: dict[tuple[int, int], str] = {}
    replacements = replacements or {}
    for column, (_, series) in enumerate(cells.items()):
        if series.dtype.kind in "biuf":
            values[:, column] = series.to_numpy(np.float64, na_value=np.nan)
            continue
        for row, cell in enumerate(series.tolist()):
            if not isinstance(cell, str) and isinstance(cell, numbers.Real | Decimal):
                values[row, column] = cell
            elif not is_missing(text := to_text(replacements.get((row, column), cell))):
                texts[row, column] = text
    translation = _TRANSLATIONS[_infer_decimal_mark(cells, texts, default_mark)]
    for cell_index, text in texts.items():
        values[cell_index] = float(text.replace("−", "-").translate(translation))
    return values


def to_text(cell: object) -> str:
    """Return a cell as NFC text without outer spaces or zero-width characters; "" if empty."""
    if isinstance(cell, str):
        text = cell
    else:
        text = "" if cell is None or pd.isna(cell) is True else str(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ZERO_WIDTH_PATTERN.sub("", text))
    return text.strip()


def normalize_name(name: str) -> str:
    """Remove differences in letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", to_text(name)).casefold().split())


def describe_cell(cells: pd.DataFrame, row: int, column: int) -> str:
    """Return the start of an error message, with the labels and the text of a cell."""
    text = to_text(cells.iat[row, column])
    return f"Row {cells.index[row]}, column {cells.columns[column]!r} holds {text[:40]!r}"


def parse_decimal(text: str) -> Decimal | None:
    """Return the exact value of a number without thousands separators, or None for other text."""
    return Decimal(text.replace(",", ".")) if _DECIMAL_PATTERN.fullmatch(text) else None


def is_missing(text: str) -> bool:
    """Return whether `text` is a marker for a missing value."""
    return text.casefold() in _MISSING_MARKERS


def is_number(cell: object) -> bool:
    """Return whether a cell is a number under either decimal mark."""
    return bool(_find_decimal_marks(to_text(cell)))


def is_date_or_time(cell: object) -> bool:
    """Return whether a cell is a date, a clock time or a duration, or text that begins as one."""
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return cell is not pd.NaT
    return bool(_DATE_PATTERN.match(to_text(cell))) and not is_number(cell)


def _find_decimal_marks(text: str) -> list[str]:
    """Return the decimal marks under which `text` is a number."""
    text = text.replace("−", "-")
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]


def _explain_non_number(text: str) -> str:
    if text.startswith("="):
        return "a formula with no result. Open the file in a spreadsheet, and save it."
    if _CENSORED_PATTERN.match(text):
        return _CENSORED_REASON
    if set(text) == {"#"}:
        return "which a spreadsheet prints in a narrow column. Widen the column, and save again."
    return (
        "which is not a number. Move units to the header and notes to a separate column, and "
        "remove summary rows and footnotes. If it is a label, list it in the task's `categories`."
    )


def _infer_decimal_mark(
    cells: pd.DataFrame, texts: dict[tuple[int, int], str], default_mark: str | None
) -> str:
    """Return the mark under which all `texts` are numbers, or raise for the first invalid cell."""

    def raise_for_cell(cell_index: tuple[int, int], reason: str) -> NoReturn:
        raise ValueError(f"{describe_cell(cells, *cell_index)}, {reason}")

    first_indices_by_mark: dict[str, tuple[int, int]] = {}
    ambiguous_index = None
    for cell_index in sorted(texts):
        text = texts[cell_index]
        marks = _find_decimal_marks(text)
        if not marks and is_date_or_time(cells.iat[cell_index]):
            raise MissingOriginError(
                f"{describe_cell(cells, *cell_index)}, a date or a time, which is read only in a "
                "design column and given an origin."
            )
        if not marks:
            raise_for_cell(cell_index, _explain_non_number(text))
        if len(marks) == 1:
            first_indices_by_mark.setdefault(marks[0], cell_index)
            if len(first_indices_by_mark) > 1:
                other_index = next(iter(first_indices_by_mark.values()))
                raise_for_cell(
                    cell_index,
                    f"but row {cells.index[other_index[0]]} has {texts[other_index]!r}. "
                    "Use either decimal points or decimal commas throughout.",
                )
        elif ambiguous_index is None and any(
            mark in text for mark in marks if mark != default_mark
        ):
            ambiguous_index = cell_index
    if ambiguous_index and not first_indices_by_mark:
        raise_for_cell(
            ambiguous_index,
            "whose mark may separate decimals or thousands. Save the cells as numbers in xlsx, or "
            "as CSV with commas between columns, decimal points and no thousands separators.",
        )
    return next(iter(first_indices_by_mark), default_mark or ".")
