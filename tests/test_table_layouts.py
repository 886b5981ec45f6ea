"""Exports of real programs give the expected values, or an error that names the cause.

In the file contents below, " / " separates lines.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sbi_cfmtr import read_table
from sbi_cfmtr.data.frames import select_columns
from sbi_cfmtr.data.schema import Schema

NAMES = ["time", "conc"]
EXPECTED = [[1, 2], [3, 4]]


def read_text(content, names=NAMES, encoding="utf-8", **options):
    Path("data.csv").write_bytes(content.replace(" / ", "\n").encode(encoding))
    return read_table("data.csv", names, **options)


@pytest.mark.parametrize(
    "content",
    [
        "time conc / 1 2 / 3 4",
        "  time   conc  /    1 \t 2 /    3    4  / ",
        "time (h)  conc (mg per L) / 1 2 / 3 4",
        "time|conc / 1|2 / 3|4",
        "time (h),conc (mg/L) / 1,2 / 3,4",
        "Time[h];Conc [µg/mL];conc_sd / 1;2;9 / 3;4;9",
        "time,conc (SD),conc / 1,9,2 / 3,9,4",
        '"Time\n(h)","Conc\u00a0(mg/L)" / 1,2 / 3,4',
        # Comments, as NumPy, MATLAB and instruments write them.
        "# time,conc / 1,2 / 3,4",
        "# time conc / 1.0e+00 2.0e+00 / # time and conc of run 2 / # 2 99 / 3.0e+00 4.0e+00",
        "%time\tconc / 1\t2 / 3\t4",
        "# time, conc / # rate, 5 / time conc / 1 2 / 3 4",
        "time,conc / 1,2 / #2,99 / # repeated, 2, 3, 4 /  // end / 3,4",
        "id,time,conc / a,1,2 / # changed the lamp / c,3,4",
        "id,time,conc / #1,1,2 / #2,3,4",
        "id,time,conc / #1,1,2 / control,3,4",
        'id,time,conc / "#b",1,2 / #N/A,3,4',
        "#,time,conc / 1,1,2 / 2,3,4",
        "# gain: 5 / " * 300 + "time,conc / 1,2 / 3,4",
        "[Header] / Time,12:30 / Range,450,620 /  / id,time,conc / a,1,2 / b,3,4 / [End]",
        "time,conc / time,conc / 1,2 / 3,4\x1a",
        # R: write.csv, write.csv2 and write.table.
        '"","time","conc" / "1",1,2 / "2",3,4',
        '"";"time";"conc";"note" / "1";1,0;2;NA / "2";3;4;NA',
        '"time" "conc" "note" / "1" 1 2 "a b" / "2" 3 4 NA',
        '"time"\t"conc" / "1"\t1\t2 / "5"\t3\t4',
        # pandas: an index, a named index, and default column labels.
        ",time,conc,note / 0,1,2, / 1,3,4,",
        ",time,conc / id,, / a,1,2 / b,3,4",
        "0,1 / time,conc / 1,2 / 3,4",
        # SPSS, Excel and instruments.
        "\ufeffid,time,conc,filter_$ / 1,1,2,1 / 1, , ,  / 2,3,4,1",
        "time;conc;; / 1;2;; / ;;; / 3;4;; / ;;;Checked, twice / #NV;#WERT!;;",
        "time,conc / 1,2, / 3,4,",
        "time,conc, / 1,2, / 3,4",
        "id,time,conc / a,1,2 / b,3,4 / <NA>,<NA>,<NA> / Measured by AB",
        'time,conc,note / 1,2,"two\nlines, really" / 3,4,5" tube',
        "time,conc,dose / 1,2,100 / 3,4,",
        "time,conc,note / 1,2,total dose given / 3,4,mean of 3",
    ],
    ids=lambda content: content[-60:],
)
def test_export_gives_expected_values(content):
    np.testing.assert_array_equal(read_text(content), EXPECTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,time,conc / a,1,2 / #b,2,99 / c,3,4", "Row 3 starts with '#b'"),
        ("id,time,conc / 1,1,2 / #2,2,99 / 3,3,4", "Row 3 starts with '#2'"),
        ("time,conc / 1,2 / 3,4 /  / time,conc,note / 1,5,x", "Row 5 starts a second table"),
        ("time,conc / 1,2 / ,,Conc,Time / ,,4,3", "Row 3 starts a second table"),
        ("# time,conc / 1,2 / # conc,time / 4,3", "Row 3 starts a second table"),
        ("time,conc / " + "1,2 / " * 1200 + "\ufefftime,conc / 3,4", "Row 1202 starts a second"),
        ("t,c / 1,2 /  / time,conc / 3,4", "Row 2 .* above the header in row 4"),
        ("id,time,c / a,1,2 /  / id,time,conc / b,3,4", "Row 2 .* above the header"),
        ("a,1,2 / id,time,conc / z,3,4", "Row 1 .* above the header"),
        ("time,conc,notes / 1,980, / 2,1,250,", "Row 3 has more cells.*thousands"),
        ("time,conc,notes / 1,980, / 2,1,250", "Row 3 has '1,250' across"),
        ("time,conc,notes / 1,980, / 2,1,5", "Row 3 has '1,5' across"),
        ("time,conc,flag / 1,980 / 2,1,250.5", "Row 3 has '1,250.5' across"),
        ("time,conc,flag / 0.5,1,980, / 1.5,1,250,", "Row 2 has '1,980' across"),
        ("time,conc / 1,2,5 / 2,3,5", "Row 2 has more cells"),
        ('"time"\t"conc"\t"note" / "1"\t5\t6\t / "2"\t7\t8\t', "row names or end with"),
        ('"time" "conc" "note" / "1" 5 6 "" / "2" 7 8 ""', "row names or end with"),
        ("time,conc,note / 1,5,6, / 2,7,8,", "row names or end with"),
        ('"time","conc" / "a",1,2 / "b",3,4', "Row 2 has more cells.*row names"),
        ("time\t\tconc\tother / 1\t2\t7 / 3\t4\t8", "no name for column 2"),
        ("time\t\tconc / 1\t2\t / 3\t4\t", "no name for column 2"),
        ("\ttime\tconc\tother / 1\t2\t7 / 3\t4\t8", "no name for column 1"),
        ("time\tconc\tnote / 1\t2\t / 3\t\t4\t", "Row 3 has more cells.*doubled"),
        ("id time conc / a 1 2 / 3 4", "Row 3 has 2 cells between spaces"),
        ("time conc / 1 1 250 / 2 1 300", "Row 2 has 3 cells between spaces"),
        ("time;conc / 1,2 / 3,4", "lack the header's separator"),
        ('time,note,conc / 1,",2 / 3,",4', "Row 2 opens a quote"),
        ('time,conc / 1,"2 / ' + "3,4 / " * 40_000, "Row 2 opens a quote"),
        ("time,conc (mg/L),conc (SD) / 1,2,3", "2 columns named 'conc'"),
        ("time,conc / 1,2 / Source: our lab", "Row 3, column 'time'.*footnotes"),
        ("time;conc / 1;01. Mai", "a date"),
        ("time,conc / 1,#####", "narrow column"),
        ("time,conc / 1,1e999", "Row 2, column 'conc' overflows"),
        ("$FL2\0\0\0\2time conc", "binary file"),
    ],
    ids=lambda text: text[:50],
)
def test_ambiguous_layout_is_rejected(content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content)


@pytest.mark.parametrize(
    ("rows", "row_number"),
    [
        *[
            (f"a,1,2 / b,3,4 / {label},9,9", 4)
            for label in (
                *("Grand Total", "Totals", "TOTAL:", "Mean ± SD", "Mean (n = 2)", "Std. Dev."),
                *("Gesamtergebnis", "Total général", "Overall average", "Mean conc", "CV%", "総計"),
            )
        ],
        ("a,1,2 / b,3,4 / Mean,2,3 / SD,1.4,1.4 / Min,1,2 / Max,3,4 / N,2,2", 4),
        ("a,1,2 / a,3,4 / Mean,2,3 / b,1,4 / b,3,6 / Mean,2,5", 4),
        ("a,1,2 / a,3,4 / Total,9,9 / b,1,4 / b,3,6 / Total,9,9", 4),
        ("a,1,2 / a,3,4 / a Total,4,6 / b,1,4 / b,3,6 / b Total,4,10", 4),
        ("1,1,2 / 1,3,4 / 1 Ergebnis,4,6 / 2,1,4 / 2,3,6", 4),
        ("a,1,2 / a,3,4 / Max,3,4 / b,1,4 / b,3,6 / Max,3,6", 4),
        ("a,1,2 / a,3,4 / b,1,4 / b,3,7 / Average,1,3 / Average,3,5.5", 6),
        ("Total,4,6 / a,1,2 / b,3,4 / c,0,0 / d,0,0", 2),
        ("a,1,2 / b,3,4 / Min,1,2 / Max,3,4", 4),
        ("a,1,2 / b,3,5 / SD,1.41,2.12", 4),
        ("a,1,2 / b,3,5 / c,4,4 / N,3,3", 5),
        ("a,1,2 / b,3,5 / All,2,3.5", 4),
        ("a,1,2 / b,3,5 / Sum of both runs,4,7", 4),
        ("a,1,2 / b,3,5 / ,4,7", 4),
        ("a,1,2 / b,2,5 / c,3,1 / d,4,1 / e,5,2 / Yhteensä,15,11", 7),
    ],
)
@pytest.mark.parametrize("group", [None, "id"])
def test_summary_row_is_rejected(rows, row_number, group):
    with pytest.raises(ValueError, match=f"Row {row_number} .*Remove such summaries"):
        read_text(f"id,time,conc / {rows}", group=group)


@pytest.mark.parametrize(
    "labels",
    [
        "Ann Bob Cy Max",
        "Max Max Min Min",
        "Min Max N SD",
        "N S E SE",
        "free total free total",
        "free free total total",
        "ulnar median ulnar median",
        "mean mean mean mean",
        "Meaney Sumner Totalis ALL",
        "ok ok deviation CV",
    ],
)
@pytest.mark.parametrize("values", ["1,2 3,4 5,6 7,8", "1,4 3,2 1,3 3,1", "1,2 1,2 1,2 1,2"])
def test_group_with_statistic_name_is_read(labels, values):
    rows = [f"{label},{row}" for label, row in zip(labels.split(), values.split(), strict=True)]
    table = read_text(" / ".join(["id,time,conc", *rows]), group="id")
    assert table["id"].tolist() == labels.split()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2.1 / 3,4.2 / ,6.3", "row 2.*sum of 2 other rows. Remove totals"),
        (",7 / 1,2 / 3,4 / 5,1", "row 0.*sum of 3 other rows"),
        ("1,2 / 3,4 / ,6 / 5,9 / 7,8 / ,17", "row 2.*sum of 2 other rows"),
        ("1,2 / 3,4 / 5,4 / ,3.33", "row 3.*mean of 3 other rows"),
        ("1,2 / 3,4 / ,5", "row 2.*every row needs its design"),
        ("1,2 / ,2", "row 1.*every row needs its design"),
    ],
)
def test_row_without_design_is_reported_as_summary_if_values_match(rows, message):
    table = read_text(f"time,conc / {rows}")
    with pytest.raises(ValueError, match=message):
        Schema(("rate",), ("time",), ("conc",)).parse_observation(table)


def test_pandas_margins_are_rejected():
    frame = pd.DataFrame({"id": list("aabbc"), "time": [1, 2, 3, 5, 8], "conc": [2, 7, 1, 8, 3]})
    with pytest.raises(ValueError, match="Row 5 is labeled 'All'"):
        read_text(frame.pivot_table(index="id", margins=True).to_csv(float_format="%.2f"))


def test_equivalent_group_spellings_are_merged():
    content = "id,time,conc / Zo\u00eb A,1,2 / Zoe\u0308 A,3,4 / Zo\u00eb\u00a0A\u200b,5,6"
    assert read_text(content, group="id")["id"].tolist() == ["Zo\u00eb A"] * 3


def test_utf16_without_byte_order_mark_is_read():
    table = read_text("time\tconc / 1\t2 / 3\t4", encoding="utf-16-le")
    np.testing.assert_array_equal(table, EXPECTED)


def test_column_matches_at_most_one_name():
    with pytest.raises(ValueError, match="0 columns named 'T'"):
        read_text("t,y / 1,2", ["t", "T"])
    with pytest.raises(ValueError, match=r"0 columns named 'time \(h\)'"):
        read_text("time (min),conc / 1,2", ["time (h)", "conc"])
    assert read_text("[Ca] (mM),% live / 1,2", ["% live", "[Ca]"]).to_numpy().tolist() == [[2, 1]]


def test_table_with_only_optional_columns_is_read():
    table = read_text("Title / time,conc / 1,2 / 3,4", [], optional=[*NAMES, "dose"])
    np.testing.assert_array_equal(table, EXPECTED)


def test_values_keep_float64_precision():
    table = read_text("time (d),conc / 2460000.123456789,16777217")
    assert table.to_numpy().tolist() == [[2460000.123456789, 16777217]]
    assert select_columns(table.rename(columns={"time": "Time (d)"}), NAMES).dtype == np.float64


@pytest.mark.parametrize("cell", ["<0.5", "< LOD", "≤0,5", ">100", "BLQ", "n.d.", "below limit"])
def test_censored_value_message_does_not_advise_dropping(cell):
    with pytest.raises(ValueError, match="Row 2, column 'conc'.*`CensoredNoise`") as error:
        read_text(f"time;conc / 1;{cell}")
    assert "empty" not in str(error.value)
