"""CSV output that spreadsheets open safely."""

import re

import pandas as pd

_FORMULA_PREFIX = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d+)?")


def encode_csv(table: pd.DataFrame) -> bytes:
    """Encode `table` as UTF-8, with an apostrophe before text that would be run as a formula."""
    escaped = table.apply(
        lambda cells: cells if cells.dtype.kind in "biuf" else cells.map(_escape_formula)
    )
    text = escaped.rename(columns=_escape_formula).to_csv(index=False)
    # Without a byte-order mark, Excel decodes non-ASCII characters incorrectly.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def _escape_formula(cell: object) -> str:
    text = str(cell)
    return (
        f"'{text}" if _FORMULA_PREFIX.match(text) and not _NUMBER_PATTERN.fullmatch(text) else text
    )
