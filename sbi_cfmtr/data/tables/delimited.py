"""Delimited text: its encoding, separator, comment lines and column alignment."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from bs4 import UnicodeDammit

from ..cells import is_missing, is_number
from ..censored_cells import has_number
from ..frames import COMMENT_MARKER
from .header import MAX_HEADER_ROWS, Header, find_header, score_header

#: Each separator, with its conventional decimal mark. " " means any run of whitespace.
_SEPARATORS = {";": ",", "\t": ".", ",": ".", "|": ".", " ": "."}
_QUOTED_INTEGER = re.compile(r'\s*"\d+"')
_NUMBERED_LABEL = re.compile(r"#\d+")
_NOTES_COLUMN_NAME = re.compile(r"(note|comment|remark)s?", re.IGNORECASE)
_GROUPED_NUMBER = re.compile(r"[<>≤≥]?=? ?-?[1-9]\d{0,2},\d{3}(\.\d+)?")
_DECIMAL_COMMA_NUMBER = re.compile(r"[<>≤≥]?=? ?-?\d+,\d+")


@dataclass(frozen=True)
class _Records:
    """The `rows` of a file that is split at `separator`, and the first source line of each."""

    separator: str
    rows: list[list[str]]
    first_lines: list[str]

    def is_comment(self, index: int) -> bool:
        """Return whether a row starts with a comment marker that is not part of `#N/A`."""
        if not COMMENT_MARKER.match(self.first_lines[index]):
            return False
        return not is_missing(self.first_lines[index].strip().split(self.separator)[0].strip())


def read_delimited(content: bytes, required: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """Return the cells below the header, and the conventional decimal mark for the separator."""
    lines = list(io.StringIO(_decode_text(content), newline=""))
    leading_lines = lines[:MAX_HEADER_ROWS]
    separator = max(
        _SEPARATORS, key=lambda candidate: _score_separator(leading_lines, candidate, required)
    )
    records = _split_lines(lines, separator)
    comment_indices = {index for index in range(len(records.rows)) if records.is_comment(index)}
    header = find_header(records.rows, required, comment_indices)
    rows = dict(enumerate(records.rows[header.row_index + 1 :], header.row_index + 1))
    _check_quotes(rows, separator, len(header.names))
    rows = {index: row for index, row in rows.items() if "".join(row).strip()}
    rows = _drop_comments(rows, records, header, comment_indices)
    rows = _align_rows(rows, records, header)
    return header.build_frame(rows), _SEPARATORS[separator] if len(header.names) > 1 else "."


def _decode_text(content: bytes) -> str:
    if not content:
        return ""
    # Text in UTF-16 without a byte-order mark has a zero byte in each ASCII character.
    if content[1:8:2] == bytes(4) and 0 not in content[:8:2]:
        encodings = ["utf-16-le"]
    else:
        encodings = ["utf-8", "cp1252"]
    text = UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""
    text = text.rstrip("\0\x1a")  # Padding, and the end-of-file character of DOS.
    if "\0" in text:
        raise ValueError("This is a binary file, not a text table. Export it as CSV or xlsx.")
    return text


def _split_lines(lines: list[str], separator: str) -> _Records:
    source = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(
        source if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )
    records = _Records(separator, [], [])
    line_index = 0
    try:
        for row in reader:
            records.rows.append(_merge_tokens(row) if separator == " " else row)
            records.first_lines.append(lines[line_index])
            line_index = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"Row {len(records.rows) + 1} opens a quote that is never closed, or has an "
            f"oversized cell: {error}."
        ) from None
    return records


def _merge_tokens(tokens: list[str]) -> list[str]:
    """Drop a leading comment marker, and attach each unit in brackets to the name before it."""
    cells: list[str] = []
    is_in_brackets = False
    for token in tokens[1:] if tokens and COMMENT_MARKER.fullmatch(tokens[0]) else tokens:
        if cells and (is_in_brackets or token.startswith(("(", "["))):
            cells[-1] += f" {token}"
            is_in_brackets = not token.endswith((")", "]"))
        else:
            cells.append(token)
    return cells


def _score_separator(lines: list[str], separator: str, required: Sequence[str]) -> tuple[int, ...]:
    """Score `separator` by its best header. Whitespace also splits prose, so it ranks lower."""
    try:
        records = _split_lines(lines, separator)
    except ValueError:
        return (-1,)
    scores = [(0, 0, 0, 0)]
    for index, row in enumerate(records.rows):
        name_count, cell_count = score_header(row, required)
        if separator != " " or name_count == len(required):
            scores.append((name_count, not records.is_comment(index), separator != " ", cell_count))
    return max(scores)


def _check_quotes(rows: dict[int, list[str]], separator: str, column_count: int) -> None:
    """Raise if a quoted cell spans lines that have the form of data rows."""
    separator_pattern = re.escape(separator)
    adjacent_numbers = re.compile(rf"[\r\n].*\d{separator_pattern} ?[-.\d]")
    numeric_cell = re.compile(rf"[\r\n{separator_pattern}]-?[.\d]+[\r\n{separator_pattern}]")
    for index, row in rows.items():
        for cell in row:
            if ("\n" in cell or "\r" in cell) and (
                adjacent_numbers.search(cell)
                or (cell.count(separator) >= column_count - 1 and numeric_cell.search(cell))
            ):
                raise ValueError(
                    f"Row {index + 1} opens a quote that encloses later rows. Close it."
                )


def _drop_comments(
    rows: dict[int, list[str]], records: _Records, header: Header, comment_indices: set[int]
) -> dict[int, list[str]]:
    """Remove comment lines.

    A comment marker may instead begin a row label, as in `#1`. Such a row is kept if the labels of
    the other rows are not numbers.

    Raises:
        ValueError: If a row can be either a comment or a measurement.
    """
    retained_rows = {index: row for index, row in rows.items() if index not in comment_indices}
    if len(retained_rows) == len(rows):
        return rows
    labels = [row[0] for row in retained_rows.values() if header.count_numbers(row)]
    has_numeric_labels = any(map(is_number, labels))
    for index in sorted(comment_indices & rows.keys()):
        row = rows[index]
        starts_with_number_column = 0 in header.required_indices and has_numeric_labels
        is_marker_alone = not row or not COMMENT_MARKER.match(row[0])
        if starts_with_number_column or is_marker_alone or not header.count_numbers(row):
            continue
        if labels and (has_numeric_labels or not _NUMBERED_LABEL.fullmatch(row[0])):
            raise ValueError(
                f"Row {index + 1} starts with {row[0][:40]!r}, which may be a comment or a label. "
                "Remove the row, or put the label in double quotes."
            )
        retained_rows[index] = row
    return dict(sorted(retained_rows.items()))


def _align_rows(
    rows: dict[int, list[str]], records: _Records, header: Header
) -> dict[int, list[str]]:
    """Remove R's row names, and raise if any cell may be assigned to the wrong column."""
    column_count = len(header.names)
    # Rows without a number are notes. `to_numbers` reports any of their text in a required column.
    data_rows = {index: row for index, row in rows.items() if any(map(has_number, row))}
    cell_counts = set(map(len, data_rows.values()))
    if cell_counts == {column_count + 1} and _has_row_names(data_rows, records, header):
        return {index: row[1:] if index in data_rows else row for index, row in rows.items()}
    if column_count > 1 and rows and all(len(row) == 1 for row in rows.values()):
        raise ValueError(
            f"Row {min(rows) + 1} and those below it lack the header's separator, "
            f"{records.separator!r}. Use one separator throughout."
        )
    for index, row in data_rows.items():
        if records.separator == " " and len(row) != column_count:
            raise ValueError(
                f"Row {index + 1} has {len(row)} cells between spaces, but the header has "
                f"{column_count}: {header.names[:30]}. Name every column, write NA for a missing "
                "value, and quote text that has spaces; or separate the columns by commas."
            )
        if len(row) > column_count and (
            len(cell_counts) > 1 or "".join(row[column_count:]).strip()
        ):
            raise ValueError(
                f"Row {index + 1} has more cells than the header. Name every column, including "
                "one of row names; remove doubled separators and thousands separators; and, with "
                "decimal commas, separate the columns by semicolons."
            )
    _check_unnamed_columns(data_rows, header)
    if records.separator == ",":
        _check_split_numbers(data_rows, header, is_ragged=cell_counts != {column_count})
    return rows


def _has_row_names(rows: dict[int, list[str]], records: _Records, header: Header) -> bool:
    """Return whether rows with one extra cell start with the row names of R's `write.table`.

    Raises:
        ValueError: If the extra cell can also be explained by a trailing separator.
    """
    first_cells = {row[0].strip() for row in rows.values()}
    if len(first_cells) < len(rows):
        return False
    if any(row[-1].strip() for row in rows.values()):
        return all(_QUOTED_INTEGER.match(records.first_lines[index]) for index in rows)
    # With row names, the last column would be empty. That is ruled out if it is one of at
    # most two required columns.
    is_last_required = len(header.names) - 1 in header.required_indices
    if is_last_required and len(header.required_indices) <= 2:
        return False
    if any(is_number(cell) and not cell.isdigit() for cell in first_cells):
        return False
    raise ValueError(
        f"Row {min(rows) + 1} and those below it have one cell more than the header, so they "
        "either start with row names or end with a separator. Add a separator to the start of "
        "the header in the first case (in R, `col.names = NA`), and to its end in the second."
    )


def _check_unnamed_columns(rows: dict[int, list[str]], header: Header) -> None:
    """Raise if an extra separator in the header may have shifted the names to the right."""
    last_index = max(index for index, name in enumerate(header.names) if name or not index)
    if any("".join(row[last_index:]).strip() for row in rows.values()):
        return
    lacks_last_column = all(len(row) <= last_index for row in rows.values())
    for index, name in enumerate(header.names[: max(header.required_indices, default=0)]):
        # A full-width first column without a name is the index that pandas and R write.
        is_shift_candidate = not name and (index > 0 or lacks_last_column)
        if is_shift_candidate and any(
            "".join(row[index : index + 1]).strip() for row in rows.values()
        ):
            raise ValueError(
                f"Row {header.row_index + 1}, the header, has no name for column {index + 1}, "
                f"which has values, while {header.names[last_index]!r} has none. Remove the "
                "doubled separator from the header, or name the column."
            )


def _check_split_numbers(rows: dict[int, list[str]], header: Header, *, is_ragged: bool) -> None:
    """Raise if the comma of a number may have moved its last digits to an ignored column."""
    for column in header.required_indices:
        if column + 1 in header.required_indices or column + 1 == len(header.names):
            continue
        is_notes_column = bool(_NOTES_COLUMN_NAME.fullmatch(header.names[column + 1]))
        for index, row in rows.items() if is_notes_column or is_ragged else ():
            text = ",".join(row[column : column + 2])
            if len(row) > column + 1 and (
                _GROUPED_NUMBER.fullmatch(text)
                or (is_notes_column and _DECIMAL_COMMA_NUMBER.fullmatch(text))
            ):
                raise ValueError(
                    f"Row {index + 1} has {text!r} across the columns "
                    f"{header.names[column : column + 2]}, which may be one number. Write numbers "
                    f"without commas; if these are two, write the first as {row[column]}.0."
                )
