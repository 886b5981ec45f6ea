"""Detection of a table's header row among titles, metadata and repeated headers."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from ..cells import is_number, normalize_name, to_text
from ..censored_cells import has_number
from ..frames import ColumnNotFoundError, find_column, resolve_column_indices

#: The number of leading rows that are searched for the header.
MAX_HEADER_ROWS = 1000

type Row = Sequence[object]


@dataclass(frozen=True)
class Header:
    """A header's zero-based `row_index`, its `names`, and the indices of the required columns."""

    row_index: int
    names: list[str]
    required_indices: list[int]

    def get_required_cells(self, row: Row) -> list[object]:
        """Return the cells of `row` in the required columns, with "" beyond its end."""
        return [row[index] if index < len(row) else "" for index in self.required_indices]

    def count_numbers(self, row: Row) -> int:
        """Count the numbers, such as 0.5 or `<0.5`, that `row` has in the required columns."""
        return sum(map(has_number, self.get_required_cells(row)))

    def build_frame(self, rows: Mapping[int, Row]) -> pd.DataFrame:
        """Build a frame from rows keyed by zero-based index, labeled with one-based numbers."""
        column_count = len(self.names)
        padded = [[*row[:column_count], *[""] * (column_count - len(row))] for row in rows.values()]
        return pd.DataFrame(padded, [index + 1 for index in rows], self.names, dtype=object)


def score_header(row: Row, required: Sequence[str]) -> tuple[int, int]:
    """Count the `required` names in a row, and its non-empty cells."""
    names = [to_text(cell) for cell in row]
    text = normalize_name(" ".join(names))
    candidates = [name for name in required if normalize_name(name) in text]
    return sum(bool(find_column(name, names)) for name in candidates), sum(map(bool, names))


def find_header(
    rows: Sequence[Row], required: Sequence[str], comment_indices: Container[int] = ()
) -> Header:
    """Find the row with the `required` names that the data follow.

    Raises:
        ValueError: If there is no such row, or if other data lie above it or under a second one.
    """
    headers = _find_complete_headers(rows, required) if required else []
    if not headers:
        scores = [score_header(row, required) for row in rows[:MAX_HEADER_ROWS]]
        if not any(cell_count for _, cell_count in scores):
            raise ValueError("The table is empty.")
        row_index = scores.index(max(scores))
        names = [to_text(cell) for cell in rows[row_index]]
        try:
            return Header(row_index, names, resolve_column_indices(required, names))
        except ColumnNotFoundError as error:
            # In long form the data rows contain required names too, but also numbers.
            row_index = max(
                range(len(scores)),
                key=lambda index: (not any(map(is_number, rows[index])), *scores[index]),
            )
            raise ColumnNotFoundError(str(error), list(map(to_text, rows[row_index]))) from None
    header = headers[0]
    for next_header in headers[1:]:
        row = rows[next_header.row_index]
        if header.count_numbers(row):  # A measurement whose label equals a column name.
            continue
        indices = range(header.row_index + 1, next_header.row_index)
        rows_between = (rows[index] for index in indices if index not in comment_indices)
        if not any(map(header.count_numbers, rows_between)):
            header = next_header
        elif next_header.row_index not in comment_indices or len(row) == len(header.names):
            raise ValueError(
                f"Row {next_header.row_index + 1} starts a second table, below the one at row "
                f"{header.row_index + 1}. Put all measurements under one header, with a column "
                "that names their group if they differ."
            )
    resolve_column_indices(required, header.names)
    _check_preamble(rows, header, required, comment_indices)
    return header


def _find_complete_headers(rows: Sequence[Row], required: Sequence[str]) -> list[Header]:
    keys = [normalize_name(name) for name in required]
    headers = []
    for row_index, row in enumerate(rows):
        text = normalize_name(" ".join([cell for cell in row if isinstance(cell, str)]))
        # Names that are numbers, such as wavelengths, are numeric cells in a workbook.
        if row_index < MAX_HEADER_ROWS or all(key in text for key in keys):
            names = [to_text(cell) for cell in row]
            if score_header(names, required)[0] == len(required):
                indices = [find_column(name, names)[0] for name in required]
                headers.append(Header(row_index, names, indices))
    return headers


def _check_preamble(
    rows: Sequence[Row], header: Header, required: Sequence[str], comment_indices: Container[int]
) -> None:
    """Raise if a row above the header appears to be a measurement rather than metadata."""
    first_row = next(filter(header.count_numbers, rows[header.row_index + 1 :]), None)
    number_count = len(required) if first_row is None else header.count_numbers(first_row)
    header_cell_count = sum(map(bool, header.names))
    has_partial_header = False
    for row_index, row in enumerate(rows[: header.row_index]):
        texts = [text for text in map(to_text, row) if text]
        is_default_header = row_index == 0 and texts == list(map(str, range(len(texts))))
        if row_index in comment_indices or is_default_header:
            continue
        name_count, cell_count = score_header(row, required)
        is_full_width = cell_count == header_cell_count
        is_adjacent = is_full_width and row_index == header.row_index - 1
        if header.count_numbers(row) >= number_count and (
            all(map(is_number, texts)) or (number_count > 1 and (has_partial_header or is_adjacent))
        ):
            raise ValueError(
                f"Row {row_index + 1} has numbers in the columns {list(required)}, but lies above "
                f"the header in row {header.row_index + 1}. Move it below the header if it is a "
                "measurement, or else remove it."
            )
        has_partial_header |= name_count > 0 and is_full_width and not any(map(is_number, texts))
