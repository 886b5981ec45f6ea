"""Delimited text gives the expected values, or an error that names the cause; CSV output."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sbi_cfmtr import read_table
from sbi_cfmtr.data.tables.writing import encode_csv

NAMES = ["time", "y"]
EXPECTED = [[0.5, 1250.25], [2.0, np.nan], [3.0, -0.001]]


def read_text(content, encoding="utf-8", **options):
    Path("data.csv").write_bytes(content.encode(encoding))
    return read_table("data.csv", NAMES, **options)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("time,y\n0.5,1250.25\n2,\n3,-1e-3", "utf-8"),
        ('Y, note, TIME \r\n1250.25,a,.5\r\nNA,"b, c",2\r\n−0.001,,3.\r\n', "utf-8-sig"),
        ("Messung; März\n\ntime;y;µ\n0,5;1.250,25;\n;;\n2;-;x\n3;-1,0E-03;\n\n", "cp1252"),
        ("time\ty\n0,5\t1 250,25\n2\n3\t-0,001\n", "utf-16"),
        ('sep=,\n# time and y\n,time,y\n0,"0.5","1,250.25"\n1,2,#N/A\n2,3,-0.001\n', "utf-8"),
        ('time,y\r"0,5","1250,25"\r2,\r3,"-0,001"\r', "utf-8"),
        ("time;y\n0.5;1250.25\n2;nan\n3;-0.001", "utf-8"),
    ],
)
def test_text_dialects_give_equal_values(content, encoding):
    np.testing.assert_array_equal(read_text(content, encoding), EXPECTED)


def test_values_round_trip_for_each_separator_and_decimal_mark():
    generator = random.Random(0)
    for _ in range(50):
        table = pd.DataFrame(np.random.default_rng(generator.getrandbits(32)).normal(size=(5, 2)))
        table = table.set_axis(NAMES, axis=1) * 10 ** generator.randint(-8, 8)
        dialect = {"sep": generator.choice(",;\t"), "decimal": generator.choice(".,")}
        np.testing.assert_array_equal(read_text(table[NAMES[::-1]].to_csv(**dialect)), table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\ntime,y\n2024-03-01,1", "Row 3, column 'time' holds '2024-03-01', a date.*since"),
        ("time;y\n01.03.2024;1", "Row 2, column 'time'.*a date"),
        ("time,y\n12:30,1", "a date or a time"),
        ("time,y\nh,mg\n1,2", "Row 2, column 'time' holds 'h', which is not a number"),
        ("time,y\n1,<0.01", "Row 2, column 'y'.*a censored value"),
        ("time,y\n0,5,1,25", "Row 2 has more cells.*semicolons"),
        ("time;y\n1;1.250", "Row 2, column 'y'.*decimals or thousands"),
        ('time,y\n1,"1,250"', "decimals or thousands"),
        ("time;y\n0,5;1\n1;2.5", "Row 3.*but row 2 has '0,5'"),
        ('time,y,note\n1,2,"open\n3,4,\n5,6,', "Row 2 opens a quote"),
        ('time,y,note\n1,2,"open\n3,4\n', "Row 2 opens a quote"),
        ("hours,y\n1,2", "0 columns named 'time'.*hours"),
        ("time,y,y\n1,2,3", "2 columns named 'y'"),
        ("id,time,y\na,1,2\nb,3,4\nMean,2,3", "Row 4 is labeled 'Mean'"),
        ("time,y\n,\n", "no measurements"),
        ("", "empty"),
    ],
)
def test_invalid_table_error_names_file_and_cause(content, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        read_text(content)


def test_group_labels_are_validated_and_kept_as_text():
    table = read_text("id,time,y\n007,1,2\n7,1,2\nNA,1,2\n Müller ,1,2\n,,", "cp1252", group="ID")
    assert table["ID"].tolist() == ["007", "7", "NA", "Müller"]
    for name in ("Δadh", "β-gal", "ΔT high"):
        for encoding in ("utf-8", "utf-8-sig"):
            assert read_text(f"id,time,y\n{name},1,2", encoding, group="id")["id"].tolist() == [
                name
            ]
    with pytest.raises(ValueError, match="Row 3, column 'id' is empty"):
        read_text("id,time,y\na,1,2\n,2,3", group="id")
    with pytest.raises(ValueError, match="only in letter case"):
        read_text("id,time,y\na,1,2\nA,2,3", group="id")


def test_oversized_file_is_rejected():
    with open("data.csv", "wb") as file:
        file.truncate(300_000_000)
    with pytest.raises(ValueError, match="limit is 200 MB"):
        read_table("data.csv", NAMES)


def test_dataframe_of_text_equals_numeric_observation(posterior, x_o):
    frame = pd.DataFrame({"Y": ["0,1", "0,7", "", "0,6", "1,4"], "t": [-0.8, -0.1, None, 0.4, 0.9]})
    assert posterior.sample((5,), frame, seed=0).equal(posterior.sample((5,), x_o, seed=0))


def test_encode_csv_escapes_formulas():
    table = pd.DataFrame({"@a": ["=1+1", "-3", "k", " +x"], "mean": [-1.5, 0, 0, 0]})
    assert encode_csv(table).decode().split("\n")[:5] == [
        "'@a,mean",
        "'=1+1,-1.5",
        "-3,0.0",
        "k,0.0",
        "' +x,0.0",
    ]


def test_encode_csv_keeps_all_digits():
    table = pd.DataFrame({"mean": [1000000.013, np.nan], "sd": np.float32([0.02, 1])})
    assert encode_csv(table).decode().split() == ["mean,sd", "1000000.013,0.02", ",1.0"]


def test_read_table_takes_task_or_posterior_for_columns(task, posterior):
    Path("data.csv").write_text("y,t\n1,2")
    for source in (task, posterior):
        assert read_table("data.csv", source).to_numpy().tolist() == [[2, 1]]
    with pytest.raises(TypeError, match="a task, a posterior or a sequence of names; got str"):
        read_table("data.csv", "time")


def test_path_as_observation_error_names_read_table(task):
    with pytest.raises(ValueError, match="'data.csv'. Read a file with `read_table`"):
        task.log_likelihood([0.0, 0.0], "data.csv")
