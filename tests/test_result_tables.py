"""The tables of the benchmarks page, which are generated from stored results."""

import pytest
import result_tables
from common import load_or_compute
from result_tables import PAGE, STORED_DIRECTORY, fill_tables, format_number, save_table


def test_page_shows_exactly_the_stored_tables():
    page = PAGE.read_text("utf-8")
    assert fill_tables(page, STORED_DIRECTORY) == page, "Run `make benchmark-tables`."
    unused = [path for path in STORED_DIRECTORY.iterdir() if f"table: {path.stem} " not in page]
    assert not unused


def test_table_names_conditions_of_its_cached_results(tmp_path, monkeypatch):
    monkeypatch.setattr(result_tables, "OUTPUT_DIRECTORY", tmp_path)
    load_or_compute("run", lambda: 0.5, tmp_path)
    (tmp_path / "run.conditions").write_text("commit 0123abc, another CPU")
    save_table("scores", [{"Method": "A", "KL": load_or_compute("run", lambda: 0.7, tmp_path)}])
    page = fill_tables(
        "a\n<!-- table: scores -->\nold\n<!-- end of table -->\nb", tmp_path / "tables"
    )
    assert "| Method | KL |\n| --- | --- |\n| A | 0.5 |" in page
    assert "commit 0123abc, another CPU" in page and result_tables.describe_conditions() in page
    assert "old" not in page and page.endswith("\nb")


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.09996, "0.10"), (12_345, "12,000"), (3.0e-5, "0.000030"), (-9.96, "-10"), (0, "0")],
)
def test_number_has_two_significant_digits(value, expected):
    assert format_number(value) == expected
