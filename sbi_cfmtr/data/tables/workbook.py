"""Reading of xlsx workbooks, and detection of cells that formulas or formatting invalidate."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pandas as pd
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import coordinate_to_tuple, get_column_letter
from openpyxl.xml.constants import SHEET_MAIN_NS

from ...numerics.errors import AmbiguousSheetError
from ..cells import to_text
from ..frames import find_column, find_name
from .header import MAX_HEADER_ROWS, Row, find_header, score_header

_NAMESPACE = f"{{{SHEET_MAIN_NS}}}"
_STRICT_NAMESPACE = b"http://purl.oclc.org/ooxml/"
_XML_TRUE_VALUES = ("1", "true")
_FORMULA_OR_HIDDEN_ROW = re.compile(rb"""[<:]f[ />]|hidden=["'][1t]| ht=["']0["']""")
_AGGREGATE_FORMULA = re.compile(
    r"(?:_xlfn\.)?(?:SUM|AVERAGE|MEDIAN|GEOMEAN|MIN|MAX|COUNTA?|(?:STDEV|VAR)[.PS]*|SUBTOTAL)"
    r"\((?:\d+,)?\$?([A-Z]+)\$?\d+:\$?\1\$?\d+\)"
)
_TABLE_TOTAL_FORMULA = re.compile(r"SUBTOTAL\(\d+,[^(),]*\[.*\]\)")
_LIMIT_FORMAT = re.compile(r'["\\]?[<>≤≥][^;]*')

#: openpyxl does not export the class of its read-only worksheets.
type _Worksheet = Any


class _InvalidCell(NamedTuple):
    """The zero-based indices of a cell, and the reason that it is not a measurement."""

    row_index: int
    column_index: int
    reason: str


def read_workbook(
    archive: zipfile.ZipFile,
    content: bytes,
    required: Sequence[str],
    optional: Sequence[str],
    sheet_name: str | None,
) -> pd.DataFrame:
    """Return the cells below the header, from the one sheet that has the `required` columns."""
    if _STRICT_NAMESPACE in archive.read("_rels/.rels"):
        raise ValueError(
            'This is a "Strict Open XML" workbook. Save it as an ordinary Excel workbook or as CSV.'
        )
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of unread extensions.
        reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
        reader.read()
        sheet = _select_sheet(reader.wb.worksheets, required, sheet_name)
        rows, invalid_cells = _read_cells(sheet)
    xml_paths = {entry.name: relation.target for entry, relation in reader.parser.find_sheets()}
    is_stale = _needs_recalculation(archive.read(reader.parser.workbook_part_name))
    invalid_cells += _scan_sheet_xml(archive.read(xml_paths[sheet.title]), rows, is_stale=is_stale)
    header = find_header(rows, required)
    used_columns = {
        index for name in (*required, *optional) for index in find_column(name, header.names)
    }
    for row, column, reason in sorted(invalid_cells):
        if row > header.row_index and column in used_columns:
            raise ValueError(f"Row {row + 1}, column {header.names[column]!r} {reason}")
    return header.build_frame(dict(enumerate(rows[header.row_index + 1 :], header.row_index + 1)))


def _select_sheet(
    sheets: list[_Worksheet], required: Sequence[str], sheet_name: str | None
) -> _Worksheet:
    titles = [sheet.title for sheet in sheets]
    if not sheets:
        raise ValueError("The workbook has no worksheet.")
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs store incorrect dimensions.
    if sheet_name is not None:
        if len(matches := find_name(sheet_name, titles)) != 1:
            raise ValueError(f"There is no sheet {sheet_name!r}, only {titles}.")
        return sheets[matches[0]]
    name_counts = []
    for sheet in sheets:
        leading_rows = sheet.iter_rows(max_row=MAX_HEADER_ROWS, values_only=True)
        name_counts.append(max((score_header(row, required)[0] for row in leading_rows), default=0))
    matching_titles = [
        titles[index] for index, count in enumerate(name_counts) if count == len(required)
    ]
    if len(matching_titles) > 1:
        raise AmbiguousSheetError(f"The sheets {matching_titles} all have these columns.")
    return sheets[name_counts.index(max(name_counts))]


def _read_cells(sheet: _Worksheet) -> tuple[list[Row], list[_InvalidCell]]:
    """Read the values, and list the cells whose formatting changes their meaning."""
    rows: list[Row] = []
    invalid_cells = []
    for row_index, cells in enumerate(sheet.rows):
        rows.append([cell.value for cell in cells])
        for column, cell in enumerate(cells):
            if cell.value is None or not cell.has_style:
                continue
            if cell.font.strike:
                reason = "is struck through. Remove the row, or the formatting."
                invalid_cells.append(_InvalidCell(row_index, column, reason))
            elif cell.data_type == "n" and _LIMIT_FORMAT.fullmatch(cell.number_format):
                reason = (
                    f"is formatted as {cell.number_format!r}, so it may be a censored value. "
                    "Remove the format, and write a censored value as text, such as `<0.5`."
                )
                invalid_cells.append(_InvalidCell(row_index, column, reason))
    return rows, invalid_cells


def _needs_recalculation(workbook_xml: bytes) -> bool:
    """Return whether the writer marked its formula results as placeholders.

    openpyxl reports `fullCalcOnLoad` as true where the file omits it, so read the XML.
    """
    settings = ElementTree.fromstring(workbook_xml).find(f"{_NAMESPACE}calcPr")
    return settings is not None and (
        settings.get("fullCalcOnLoad") in _XML_TRUE_VALUES
        or settings.get("calcOnSave", "1") not in _XML_TRUE_VALUES
    )


def _scan_sheet_xml(xml: bytes, rows: list[Row], *, is_stale: bool) -> Iterator[_InvalidCell]:
    """Find hidden rows and unusable formulas, which openpyxl's streaming reader does not report."""
    if not _FORMULA_OR_HIDDEN_ROW.search(xml):
        return
    row_number = 0
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        if element.tag != f"{_NAMESPACE}row":
            continue
        row_number = int(float(element.get("r", row_number + 1)))
        if element.get("hidden") in _XML_TRUE_VALUES or element.get("ht") == "0":
            for column, value in enumerate(rows[row_number - 1]):
                if to_text(value):
                    reason = "is in a hidden or filtered row. Unhide the row, or delete it."
                    yield _InvalidCell(row_number - 1, column, reason)
        column_number = 0
        for cell in element.iterfind(f"{_NAMESPACE}c"):
            reference = cell.get("r")
            column_number = coordinate_to_tuple(reference)[1] if reference else column_number + 1
            if problem := _find_formula_problem(cell, column_number, is_stale=is_stale):
                yield _InvalidCell(row_number - 1, column_number - 1, problem)
        element.clear()


def _find_formula_problem(
    cell: ElementTree.Element, column_number: int, *, is_stale: bool
) -> str | None:
    """Return why a cell's formula is not a measurement, or None."""
    formula = cell.findtext(f"{_NAMESPACE}f")
    if formula is None:
        return None
    aggregate = _AGGREGATE_FORMULA.fullmatch(formula)
    aggregates_same_column = aggregate and aggregate[1] == get_column_letter(column_number)
    if aggregates_same_column or _TABLE_TOTAL_FORMULA.fullmatch(formula):
        return f"contains '={formula[:40]}', a summary of other rows. Remove such summaries."
    result = cell.findtext(f"{_NAMESPACE}v")
    is_numeric = cell.get("t", "n") == "n"
    if (is_numeric and not result) or (is_stale and result in (None, "", "0", "0.0")):
        return (
            "contains a formula with no result, or with 0 as a placeholder. Open the file in a "
            "spreadsheet, recalculate it, and save it."
        )
    return None
