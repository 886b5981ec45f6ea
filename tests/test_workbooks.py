"""xlsx workbooks give the expected values, or an error that names the cause."""

import datetime
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.styles import Font

from sbi_cfmtr import read_table
from sbi_cfmtr.numerics.errors import AmbiguousSheetError

NAMES = ["time", "conc"]
EXPECTED = [[1, 2], [3, 4]]
TITLED_ROWS = [
    ["Title", None],
    ["Time", "conc"],
    [0.5, "1250,25"],
    [None, None],
    [2, None],
    [3, -0.001],
]


def write_sheets(**sheets):
    with pd.ExcelWriter("data.xlsx") as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(writer, sheet_name=name, header=False, startrow=1)


def create_workbook(*extra_rows):
    workbook = openpyxl.Workbook()
    for row in [[*NAMES, "note"], *EXPECTED, *extra_rows]:
        workbook.active.append(row)
    return workbook


def read_workbook(workbook, replacements=()):
    """Read a workbook after replacing patterns in its XML, to imitate other writers."""
    workbook.save(content := io.BytesIO())
    with zipfile.ZipFile(content) as source, zipfile.ZipFile("data.xlsx", "w") as target:
        for name in source.namelist():
            xml = source.read(name).decode()
            for pattern, replacement in replacements:
                xml = re.sub(pattern, replacement, xml)
            target.writestr(name, xml)
    return read_table("data.xlsx", NAMES)


ZERO_RESULTS = (r"<v ?/>|<v></v>", "<v>0</v>")
NO_RECALCULATION = (' fullCalcOnLoad="1"', "")


def test_hidden_row_is_rejected_only_if_it_has_measurements():
    workbook = create_workbook([None, None, "scratch"])
    workbook.active.row_dimensions[4].hidden = True
    workbook.active.row_dimensions[9].hidden = True
    np.testing.assert_array_equal(read_workbook(workbook), EXPECTED)
    workbook.active.row_dimensions[3].hidden = True
    with pytest.raises(ValueError, match="Row 3, column 'time' is in a hidden"):
        read_workbook(workbook)


def test_zero_formula_result_is_rejected_only_if_flagged_for_recalculation():
    workbook = create_workbook([5, "=A4-5", "=1+1"])
    with pytest.raises(ValueError, match="Row 4, column 'conc'.*0 as a placeholder"):
        read_workbook(workbook, [ZERO_RESULTS])
    table = read_workbook(workbook, [ZERO_RESULTS, NO_RECALCULATION])
    np.testing.assert_array_equal(table, [*EXPECTED, [5, 0]])


@pytest.mark.parametrize("formula", ["=AVERAGE(B2:B3)", "=SUBTOTAL(109,Table1[conc])"])
def test_unlabeled_aggregate_formula_is_rejected(formula):
    with pytest.raises(ValueError, match="Row 4, column 'conc'.*Remove such summaries"):
        read_workbook(create_workbook([2, formula]), [ZERO_RESULTS, NO_RECALCULATION])


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [("font", Font(strike=True), "struck through"), ("number_format", '"<"0.0', "censored")],
)
def test_format_that_changes_meaning_is_rejected(attribute, value, message):
    workbook = create_workbook()
    workbook.active["B2"].number_format = "[<10]0.0;0"
    setattr(workbook.active["B3"], attribute, value)
    with pytest.raises(ValueError, match=f"Row 3, column 'conc'.*{message}"):
        read_workbook(workbook)


def test_strict_workbook_is_rejected():
    strict = (
        "schemas.openxmlformats.org/(officeDocument|spreadsheetml)/2006",
        r"purl.oclc.org/ooxml/\1",
    )
    with pytest.raises(ValueError, match="Strict Open XML"):
        read_workbook(create_workbook(), [strict])


def test_sheet_with_required_columns_is_selected():
    write_sheets(notes=[["nothing"]], first=TITLED_ROWS)
    table = read_table("data.xlsx", NAMES)
    np.testing.assert_array_equal(table, [[0.5, 1250.25], [2.0, np.nan], [3.0, -0.001]])
    assert table.index.tolist() == [4, 6, 7]


def test_several_matching_sheets_require_sheet_name():
    write_sheets(first=TITLED_ROWS, second=[NAMES, [datetime.date(2024, 3, 1), 1]])
    with pytest.raises(AmbiguousSheetError, match="data.xlsx: .*'first', 'second'.*`sheet=`"):
        read_table("data.xlsx", NAMES)
    with pytest.raises(ValueError, match="Row 3, column 'time'.*a date"):
        read_table("data.xlsx", NAMES, sheet="Second")


def test_formula_without_result_is_rejected():
    write_sheets(first=[NAMES, [1, "=1+1"]])
    with pytest.raises(ValueError, match="Row 3, column 'conc'.*a formula with no result"):
        read_table("data.xlsx", NAMES)


def test_text_file_with_xlsx_suffix_is_rejected():
    Path("data.xlsx").write_text("not a workbook")
    with pytest.raises(ValueError, match="not an xlsx"):
        read_table("data.xlsx", NAMES)
