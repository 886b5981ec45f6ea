"""Censored values, category labels, long form and dates, in files and in DataFrames.

In the file contents below, " / " separates lines.
"""

import datetime
import json
import math
import random
import re
import zoneinfo
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from sbi_cfmtr import read_table
from sbi_cfmtr.cli.option_groups import TableFormat, TableOptions
from sbi_cfmtr.cli.tables import insert_dates, read_designs, read_sets, read_templates
from sbi_cfmtr.data.censoring import Limits
from sbi_cfmtr.data.schema import Schema
from sbi_cfmtr.numerics.errors import AmbiguousDateError, AmbiguousLongFormError, MissingOriginError

NAN = math.nan
PLAIN = Schema(("rate",), ("time",), ("conc",))
FIXED = replace(PLAIN, limits={"conc": Limits(0.5, 100.0)})
COUNTS = replace(PLAIN, limits={"conc": Limits(4.0, 101.0, is_discrete=True)})
PER_ROW = replace(PLAIN, design=("time", "lod"), limits={"conc": Limits("lod")})
SPECIES = Schema(("rate",), ("time",), ("hare", "lynx"))
HOURS = {"origin": "2024-03-01 08:00", "unit": "hours"}


def write_table(content):
    Path("data.csv").write_text(content.replace(" / ", "\n"), encoding="utf-8")
    return Path("data.csv")


def read_rows(content, schema, **options):
    return schema.parse_observation(read_table(write_table(content), schema, **options)).rows


def read_times(cells, **options):
    content = " / ".join(["time;conc", *(f"{cell};1" for cell in cells.split("|"))])
    return read_table(write_table(content), PLAIN, **options)["time"].tolist()


def create_well_schema(*labels):
    return Schema(("rate",), ("well",), ("conc",), categories={"well": labels})


@pytest.mark.parametrize(
    ("cells", "side"),
    [
        ("<0.5|< .5|≤ 0,5|<=5e-1|＜0.5|below 0.5|<LOQ|< lod|BLQ|BLOQ|ND|n.d.|not detected", -1),
        (">100|≥ 100,0|>ULOQ|ALQ|TNTC|above the limit|greater than 100", 1),
    ],
)
def test_censored_cell_holds_its_limit(cells, side):
    for cell in cells.split("|"):
        rows = read_rows(f"time;conc / 1;{cell} / 2;7", FIXED)
        assert rows[:, 1].tolist() == [0.5 if side < 0 else 100, 7]
        assert FIXED.flag_censored_cells(rows).tolist() == [[side], [0]]
        frame = pd.DataFrame({"conc": [cell, 7], "time": [1, 2]})
        assert FIXED.parse_observation(frame).rows.equal(rows)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("time,conc / 1,<0.4 / 2,3 / 3,BLQ", [[0.4, 0.4], [0.4, 3], [0.4, 0.4]]),
        ("time,conc / 1,<0.4 / 2,<2", [[0.4, 0.4], [2, 2]]),
        ("time,lod,conc / 1,,<0.4 / 2,1,ND / 3,2,<LOQ / 4,,", [[0.4, 0.4], [1, 1], [2, 2]]),
        ("time,LOD,conc / 1,1,5 / 2,,6", [[1, 5], [1, 6]]),
    ],
)
def test_limit_column_is_derived_where_unambiguous(content, expected):
    assert read_rows(content, PER_ROW)[:, 1:].tolist() == expected
    assert PER_ROW.parse_observation(pd.read_csv("data.csv")).rows[:, 1:].tolist() == expected


def test_strict_inequality_of_counts_excludes_its_number():
    rows = read_rows("time,conc / 1,<5 / 2,≤4 / 3,5 / 4,100 / 5,>100 / 6,>=101", COUNTS)
    assert rows[:, 1].tolist() == [4, 4, 5, 100, 101, 101]


@pytest.mark.parametrize(
    ("schema", "content", "message"),
    [
        (FIXED, "time,conc / 1,<0.4", "Row 2, column 'conc' holds '<0.4'.*lower limit is 0.5"),
        (FIXED, "time,conc / 1,<0.6", "lower limit is 0.5"),
        (FIXED, "time,conc / 1,<LOD / 2,<LOQ", "Row 3.*row 2 names another limit"),
        (FIXED, "time,conc / <1,2", "column 'time'.*a censored value"),
        (FIXED, "time,conc / 1,trace", "a censored value"),
        (FIXED, "time;conc / 1;<0.5 / 2;1,5", "decimal points or decimal commas"),
        (COUNTS, "time,conc / 1,<4", "a count of at most 3, but the task's lower limit is 4"),
        (PLAIN, "time,conc / 1,<0.5", "Row 2, column 'conc'.*`CensoredNoise`"),
        (PER_ROW, "time,conc / 1,>9", "no upper limit for 'conc'"),
        (PER_ROW, "time,lod,conc / 1,0.5,<0.4", "'lod' is 0.5 in this row"),
        (PER_ROW, "time,conc / 1,BLQ / 2,3", "Row 2.*other rows have none.*named 'lod'"),
        (PER_ROW, "time,conc / 1,<1 / 2,<2 / 3,5", "Row 4.*other rows have several"),
        (PER_ROW, "time,conc / 1,<1 / 2,0.7", "Row 3.*limit cannot be 1"),
        (PER_ROW, "time,conc,note / 1,<0,5", "'<0,5' across the columns"),
    ],
)
def test_censored_cell_that_contradicts_task_is_rejected(schema, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows(content, schema)


def test_plain_number_at_limit_is_censored_only_in_column_without_marks():
    for other_cell, expected_side in [("<0.5", 0), ("≤0.5", -1), ("2", -1)]:
        rows = read_rows(f"time,conc / 1,0.5 / 2,{other_cell} / 3,9", FIXED)
        assert FIXED.flag_censored_cells(rows.float())[0] == expected_side
        assert rows[0, 1] == pytest.approx(0.5, rel=2e-6)


def test_plain_number_beyond_limit_is_censored_with_warning():
    with pytest.warns(UserWarning, match="row 1, column 1 .* is 0, .* limit of 0.5.* 2 in all"):
        rows = FIXED.parse_observation([[1, 3], [2, 0], [3, 200]]).rows
    assert rows[:, 1].tolist() == [3, 0.5, 100]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [0.1, 0.7])
def test_limit_that_float32_rounded_is_censored(limit):
    schema = replace(PLAIN, limits={"conc": Limits(limit)})
    rows = torch.tensor([[1, limit], [2, 1.00001 * limit]]).double()
    assert schema.flag_censored_cells(rows).tolist() == [[-1], [0]]
    assert schema.parse_observation(rows).rows[0, 1] == limit


def test_limits_and_categories_round_trip_through_json():
    schema = replace(
        PER_ROW,
        limits={"conc": Limits("lod", 9.0, is_discrete=True)},
        categories={"time": ("b", "a")},
    )
    header = json.loads(json.dumps(schema.to_header()))
    assert header["limits"] == {"conc": {"lower": "lod", "upper": 9.0, "discrete": True}}
    assert header["categories"] == {"time": ["b", "a"]}
    assert Schema.from_header(header) == schema


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        (("North well", "B"), ["b", " NORTH  Well ", "B"], [1, 0, 1]),
        (("AA", "Aa", "aa"), ["aa", "AA", "Aa"], [2, 0, 1]),
        (("2", "01", "0"), [1, "1.0", "02", 0.0], [1, 1, 0, 2]),
        (("007", "7"), ["7", "007"], [1, 0]),
        (("None", "-", "+"), ["-", "none", "'+"], [1, 0, 2]),
        (("False", "True"), [True, "FALSE"], [1, 0]),
    ],
)
def test_labels_become_their_indices(labels, cells, expected):
    schema = create_well_schema(*labels)
    frame = pd.DataFrame({"well": pd.Series(cells, dtype=object), "conc": 1.5})
    assert schema.parse_observation(frame).rows[:, 0].tolist() == expected
    table = read_table(write_table(frame.to_csv()), schema)
    assert table["well"].tolist() == [labels[index] for index in expected]
    rows = schema.parse_observation(table).rows
    assert rows[:, 0].tolist() == expected
    pd.testing.assert_frame_equal(schema.to_frame(rows), table.reset_index(drop=True))


@pytest.mark.parametrize(
    ("labels", "cell", "message"),
    [
        (("A", "B"), "C", r"Row 0, column 'well' holds 'C'.*labels, \['A', 'B'\]"),
        (("A", "B"), 1, "labels, not their indices"),
        (("AA", "aa"), "Aa", "matches each of the labels"),
        (("007", "7"), 7, "matches each of the labels"),
        (("A", "B"), "", "every row needs its design"),
    ],
)
def test_unknown_or_ambiguous_label_is_rejected(labels, cell, message):
    with pytest.raises(ValueError, match=message):
        create_well_schema(*labels).parse_observation(pd.DataFrame({"well": [cell], "conc": 1.0}))


def test_list_holds_labels_as_strings_and_indices_as_numbers():
    schema = create_well_schema("1", "2")
    assert schema.parse_observation([["1", 5], [1, 6]]).rows.tolist() == [[0, 5], [1, 6]]
    for value in (2, -1, 0.5):
        with pytest.raises(ValueError, match="must be an index from 0 to 1"):
            schema.parse_observation([[value, 5]])


def test_schema_with_other_labels_is_rejected():
    unlabeled = replace(create_well_schema(), categories={})
    create_well_schema("A", "B").check_same_names(unlabeled)
    for schema, trained in [
        (create_well_schema("A", "B"), create_well_schema("B", "A")),
        (create_well_schema("1", "2"), unlabeled),
        (unlabeled, create_well_schema("A", "B")),
    ]:
        with pytest.raises(ValueError, match="categories of 'well'"):
            schema.check_same_names(trained)


@pytest.mark.parametrize("seed", range(5))
def test_long_form_equals_wide_form(seed):
    generator = np.random.default_rng(seed)
    wide = pd.DataFrame(generator.normal(size=(12, 2)), columns=["hare", "lynx"])
    wide = wide.assign(time=generator.integers(3, size=12), site=list("ab") * 6, animal=range(12))
    wide.loc[generator.integers(12, size=3), "hare"] = NAN
    long = wide.melt(["site", "time", "animal"]).dropna().sample(frac=1, random_state=seed)
    for source in (long, write_table(long.to_csv())):
        actual = read_table(source, SPECIES, group="site").sort_values("lynx")
        expected = wide.sort_values("lynx")[actual.columns]
        pd.testing.assert_frame_equal(
            actual.reset_index(drop=True), expected.reset_index(drop=True), check_dtype=False
        )


@pytest.mark.parametrize(
    ("schema", "content", "expected"),
    [
        (
            SPECIES,
            "Survey / time,what,n / 1,hare,2 / 1,hare,3 / 1.0,LYNX,4 / 2,lynx,5",
            [[1, 2, 4], [1, 3, NAN], [2, NAN, 5]],
        ),
        (
            replace(SPECIES, design=("time", "sd")),
            "time,what,n,sd / 1,hare,2,0.5 / 1,lynx,3,0.25",
            [[1, 0.5, 2, NAN], [1, 0.25, NAN, 3]],
        ),
        (
            replace(
                SPECIES,
                design=("time", "lod"),
                limits=dict.fromkeys(SPECIES.measured, Limits("lod")),
            ),
            "time,what,n / 1,hare,<2 / 1,lynx,<3 / 2,hare,8",
            [[1, 2, 2, NAN], [1, 3, NAN, 3], [2, 2, 8, NAN]],
        ),
        (
            replace(SPECIES, design=("time", "lod"), limits={"lynx": Limits("lod")}),
            "time,what,n / 1,hare,7 / 1,lynx,<3 / 2,hare,8 / 2,lynx,<2",
            [[1, 3, 7, 3], [2, 2, 8, 2]],
        ),
        (replace(SPECIES, design=()), "variable,value / hare,1 / lynx,2", [[1, 2]]),
    ],
)
def test_long_form_merges_only_rows_with_equal_designs(schema, content, expected):
    np.testing.assert_array_equal(read_rows(content, schema), expected)


def test_ambiguous_long_form_needs_column_names():
    content = "time,what,n,weight / 1,hare,2,9 / 1,lynx,3,8"
    with pytest.raises(AmbiguousLongFormError, match=r"\['n', 'weight'\] has numbers.*`value=`"):
        read_rows(content, SPECIES)
    assert read_rows(content, SPECIES, value="N").tolist() == [[1, 2, 3]]
    content = "time,what,prey,n / 1,hare,,2 / 1,lynx,hare,3"
    with pytest.raises(AmbiguousLongFormError, match="'what', 'prey'"):
        read_rows(content, SPECIES)
    assert read_rows(content, SPECIES, quantity="what").tolist() == [[1, 2, 3]]


def test_long_form_ignores_other_quantities_with_warning():
    with pytest.warns(UserWarning, match=r"Row 3.*\['snow'\], 1 in all"):
        rows = read_rows("time,what,n / 1,hare,2 / 1,snow,deep / 1,lynx,3", SPECIES)
    assert rows.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,hare,2 / 1,linx,3", "Row 3.*'linx'.*no row has 'lynx'"),
        ("1,hare,2 / 1,,3", "Row 3, column 'what' is empty"),
        ("1,hare (kg),2 / 2,hare (g),3", "Units are not converted"),
        ("1,hare,2 / 1,lynx,many", "Row 3, column 'n' holds 'many'"),
        ("1,fox,2", "0 columns named 'hare'.*in long form"),
    ],
)
def test_invalid_long_form_is_rejected(rows, message):
    with pytest.raises(ValueError, match=message):
        read_rows(f"time,what,n / {rows}", SPECIES)


@pytest.mark.parametrize(
    ("date_format", "date_order"),
    [
        ("%Y-%m-%dT%H:%M:%S", None),
        ("%Y/%m/%d %H:%M", None),
        ("%d.%m.%Y %H:%M", None),
        ("%m/%d/%Y %I:%M %p", None),
        ("%d/%m/%y %H:%M", "dmy"),
        ("%d-%b-%y %H:%M", None),
        ("%d%b%Y %H:%M", None),
        ("%B %d, %Y, %I:%M%p", None),
        ("%Y-%m-%d %H:%M%z", None),
    ],
)
def test_formatted_dates_give_elapsed_time(date_format, date_order):
    generator = random.Random(0)
    zone = zoneinfo.ZoneInfo("America/New_York") if "%z" in date_format else None
    origin = datetime.datetime(2024, 3, 1, 8, tzinfo=zone and datetime.UTC)
    minutes = [generator.randrange(-5000, 10**6) for _ in range(30)]
    instants = [origin + datetime.timedelta(minutes=count) for count in minutes]
    cells = [format(item.astimezone(zone) if zone else item, date_format) for item in instants]
    assert read_times("|".join(cells), origin=origin, unit="min", date_order=date_order) == minutes


@pytest.mark.parametrize(
    ("cells", "origin", "expected"),
    [
        ("22:30|23:45|0:15|2:00:00", "22:00", [0.5, 1.75, 2.25, 4]),
        ("11:30 PM|12:30 am|12:00 p.m.", "2024-03-01 23:00", [0.5, 1.5, 13]),
        ("7:30|32:00|9:00", "08:00", [-0.5, 24, 1]),
        ("2024-03-31 08:00", "2024-03-30 08:00 Europe/Berlin", [23]),
        ("2024-03-01 08:00Z|2024-03-01 08:00 UTC-3", "2024-03-01 08:00+05:30", [5.5, 8.5]),
        ("01/01/2024|02/02/2024", datetime.date(2024, 1, 1), [0, 32 * 24]),
        ("1665-06-02", "1 June 1665", [24]),
    ],
)
def test_clock_times_and_zones_give_elapsed_time(cells, origin, expected):
    assert read_times(cells, origin=origin, unit="hours") == expected


@pytest.mark.parametrize(
    ("cells", "options", "error_type", "message"),
    [
        ("2024-03-01", {}, MissingOriginError, "Row 2, column 'time'.*origin=.*unit="),
        ("2024-03-01", {"origin": "2024-03-01"}, MissingOriginError, "unit is missing"),
        ("01/03/2024", HOURS, AmbiguousDateError, "2024-03-01 or 2024-01-03.*date_order"),
        ("24-03-13", HOURS, AmbiguousDateError, "2013-03-24 or 2024-03-13"),
        ("8:00", HOURS | {"origin": "1/3/2024"}, AmbiguousDateError, "The origin"),
        ("13/03/2024|14/03/2024|03/15/2024", HOURS, ValueError, "Row 4.*one format"),
        ("2024-02-30", HOURS, ValueError, "not a valid date"),
        ("2024-03-01|5", HOURS, ValueError, "Row 3.*not a valid date"),
        ("2024-03-01 08:00 EST", HOURS, ValueError, "not a valid date"),
        ("13-Mar-55", HOURS | {"origin": "1955-03-01"}, ValueError, "century"),
        ("2024-03-01 9:00|10:00", HOURS, ValueError, "Row 3.*without a date"),
        ("8:00|20:00|8:00", HOURS, ValueError, "Row 4.*day is ambiguous"),
        ("7:55|9:00", HOURS, ValueError, "Row 3.*day is ambiguous"),
        ("13:00 PM", HOURS, ValueError, "not a valid time"),
        ("2024-03-01 9:00Z", HOURS, ValueError, "the origin has none"),
        ("2024-03-01 9:00Z|2024-03-01 10:00", HOURS, ValueError, "Row 3.*no time zone"),
        ("2024-10-27 2:30", HOURS | {"origin": "2024-03-01 Europe/Berlin"}, ValueError, "repeats"),
        ("2024-03-01", HOURS | {"origin": "8:00"}, ValueError, "origin's date"),
        ("45352", HOURS, ValueError, "not read as dates"),
        ("8:00", HOURS | {"origin": "2024-03-01 Mars/Olympus"}, ValueError, "origin must be"),
        ("8:00", HOURS | {"unit": "months"}, ValueError, "unit must be"),
    ],
)
def test_ambiguous_time_is_rejected(cells, options, error_type, message):
    with pytest.raises(error_type, match=message):
        read_times(cells, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("time", "date,time,conc / 2024-03-01,9:00,1 / 2024-03-03,7:00,2"),
        ("hours", "Date,Time,conc / 2024-03-01,9:00,1 / 2024-03-03,7:00,2"),
        ("hours", "timestamp,conc / 2024-03-01 9:00,1 / 2024-03-03 7:00,2"),
        ("hours", ",date,what,n / 0,2024-03-01 9:00,conc,1 / 1,2024-03-03 7:00,conc,2"),
    ],
)
def test_date_column_replaces_or_completes_time_column(name, content):
    assert read_rows(content, replace(PLAIN, design=(name,)), **HOURS).tolist() == [[1, 1], [47, 2]]


def test_date_column_with_unknown_role_is_rejected():
    with pytest.raises(ValueError, match="column 'born' has some"):
        read_rows("born,time,conc / 1990-01-01,9:00,1", PLAIN, **HOURS)
    for name in ("day", "date"):
        with pytest.raises(ValueError, match=f"column '{name}' varies"):
            read_rows(f"{name},time,conc / 1,9:00,1 / 2,10:00,2", PLAIN, **HOURS)
    with pytest.raises(ValueError, match="0 columns named 'dose'"):
        read_rows(
            "date,time,conc / 2024-03-01,9:00,1", replace(PLAIN, design=("time", "dose")), **HOURS
        )
    with pytest.raises(MissingOriginError, match="but has 'date'"):
        read_rows("date,conc / 2024-03-01,1", PLAIN)


def test_clock_times_restart_in_each_group():
    path = write_table("id,time,conc / a,23:00,1 / a,1:00,2 / b,9:00,3 / b,2:00,5")
    assert read_table(path, PLAIN, group="id", **HOURS)["time"].tolist() == [15, 17, 1, 18]


def test_spreadsheet_and_dataframe_dates_are_read():
    workbook = openpyxl.Workbook()
    workbook.active.append(["date", "time", "conc"])
    workbook.active.append([datetime.date(2024, 3, 2), datetime.time(8, 30), "<0.5"])
    workbook.active.append([datetime.date(2024, 3, 2), datetime.timedelta(hours=25), 3])
    workbook.save("data.xlsx")
    expected = [[24.5, 0.5], [41, 3]]
    np.testing.assert_array_equal(read_table("data.xlsx", FIXED, **HOURS), expected)
    durations = pd.DataFrame({"time": pd.to_timedelta([24.5, 41], "h"), "conc": [0.5, 3]})
    np.testing.assert_array_equal(read_table(durations, FIXED, origin="0:00", unit="h"), expected)
    with pytest.raises(ValueError, match="a duration"):
        read_table(durations, FIXED, **HOURS)
    dates = durations.assign(time=durations["time"] + pd.Timestamp(HOURS["origin"]))
    np.testing.assert_array_equal(read_table(dates, FIXED, **HOURS), expected)
    with pytest.raises(MissingOriginError):
        FIXED.parse_observation(dates)


@pytest.mark.parametrize(
    ("origin", "cells"),
    [
        ("2024-03-01", ["2024-03-02", "2024-04-01"]),
        ("2024-03-01", ["2024-03-02 00:00:00", "2024-03-02 08:30:00"]),
        ("2024-03-01 Europe/Berlin", ["2024-03-02 08:00:00+01:00", "2024-04-02 08:00:00+02:00"]),
        ("22:00", ["23:00:00", "25:30:00"]),
    ],
)
def test_new_designs_keep_their_dates_and_labels(origin, cells):
    schema = Schema(("rate",), ("well", "day"), ("conc",), categories={"well": ("2", "1")})
    path = write_table(" / ".join(["well,date", *(f"01,{cell}" for cell in cells)]))
    table = TableOptions(path=path, group_column="id", format=TableFormat(origin, "days"))
    designs = read_designs(table, schema)
    assert designs[["well", "date"]].to_numpy().tolist() == [["1", cell] for cell in cells]
    design = schema.parse_design(designs)
    assert design[:, 0].tolist() == [1, 1]
    dated = insert_dates(schema.to_frame(design), table, schema, design_only=True)
    assert dated["date"].tolist() == cells


@pytest.mark.filterwarnings("error")
def test_commands_read_indices_and_templates():
    schema = replace(create_well_schema("2", "1"), limits=FIXED.limits)
    table = TableOptions(path=write_table("well,conc / 1,<0.5 / 2,7"))
    assert read_sets(table, schema)[0].rows.tolist() == [[1, 0.5], [0, 7]]
    assert read_templates(table, schema).rows.tolist() == [[1, 0.5], [0, 7]]
    write_table("well / 1 / 2")
    assert read_templates(table, schema).rows[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "schema", "expected_message"),
    [
        ("time,conc,MDV / 1,2,0 / 12,0,1", PLAIN, "Row 3, column 'MDV'.*read as a measurement"),
        ("time,conc,evid / 0,0,1 / 1,2,0", FIXED, "Row 2, column 'evid'.*read as a measurement"),
        ("time,conc,CENS / 1,2,0 / 2,0.5,1", PLAIN, "Row 3, column 'CENS'.*not read as censored"),
        ("time,sign,conc / 1,=,2 / 2,<,0.8", FIXED, "Row 3, column 'sign'.*not read as censored"),
        ("time,conc,Unit / 1,2,mg/L / 2,900,ug/L", PLAIN, "Row 3, column 'Unit'.*another unit"),
        ("time,kind,n,unit / 1,hare,2,kg / 1,lynx,3,g / 2,hare,900,g", SPECIES, "Row 4.*another"),
    ],
)
def test_ignored_column_that_contradicts_a_value_causes_warning(content, schema, expected_message):
    with pytest.warns(UserWarning) as caught:
        read_table(write_table(content), schema)
    assert any(re.search(expected_message, str(warning.message)) for warning in caught)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("content", "schema"),
    [
        ("time,conc,MDV,unit / 0,.,1,mg / 1,2,0,mg/L / 2,1,.,mg/l", PLAIN),
        ("time,conc,BLQ,sign / 1,2,no,= / 2,0.5,yes,<", FIXED),
        ("time,lod,conc,CENS / 1,0.2,2,0 / 2,0.4,0.4,1", PER_ROW),
        ("time,conc,unit / 1,2,A / 2,1,B", PLAIN),
        ("time,conc,unit / 1,NA,A / 2,NA,B", PLAIN),
        ("time,kind,n,unit / 1,hare,2,kg / 1,lynx,3,g / 2,hare,9,", SPECIES),
    ],
)
def test_consistent_ignored_column_causes_no_warning(content, schema):
    assert len(read_table(write_table(content), schema)) >= 2
