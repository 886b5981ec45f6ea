"""Result tables that record their commit and CPU, and their copies in `docs/benchmarks.md`.

A benchmark saves its tables in `out/benchmarks/tables/`. `make benchmark-tables` moves them to
`examples/benchmarks/results/tables/`, and rewrites the page from that directory.
"""

import json
import platform
import re
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import torch

REPOSITORY = Path(__file__).parents[2]
PAGE = REPOSITORY / "docs" / "benchmarks.md"
STORED_DIRECTORY = Path(__file__).with_name("results") / "tables"
OUTPUT_DIRECTORY = Path("out/benchmarks")
_TABLE_PATTERN = re.compile(r"<!-- table: (\S+) -->\n.*?<!-- end of table -->", re.DOTALL)

#: The conditions of all cached results that this process has read.
cached_conditions: set[str] = set()


def describe_hardware() -> str:
    """Return the name of the CPU, and whether it has bfloat16 instructions."""
    cpu = torch.cpu.get_capabilities()
    return f"{cpu['cpu_name']}, {'with' if cpu.get('avx512_bf16') else 'no'} bfloat16"


@cache
def describe_conditions() -> str:
    """Return the commit, the CPU and the versions that this process measures."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    return (
        f"commit {commit.stdout.strip() or 'unknown'}, {describe_hardware()}, "
        f"Python {platform.python_version()}, torch {torch.__version__.partition('+')[0]}"
    )


def format_number(value: float, digit_count: int = 2) -> str:
    """Round to `digit_count` significant digits, with thousands separators and no exponent."""
    mantissa, exponent = f"{value:.{digit_count - 1}e}".split("e")
    decimal_count = max(0, digit_count - 1 - int(exponent)) if value else 0
    return f"{float(f'{mantissa}e{exponent}'):,.{decimal_count}f}"


def format_range(values: Iterable[float], digit_count: int = 2) -> str:
    """Format the smallest and the largest of `values`, or one number if they round equally."""
    ordered = sorted(values)
    ends = (format_number(value, digit_count) for value in (ordered[0], ordered[-1]))
    return " to ".join(dict.fromkeys(ends))


def format_estimate(value: float, standard_error: float) -> str:
    """Format `value` ± `standard_error`, to the first significant digit of the error."""
    decimal_count = len(format_number(standard_error, 1).partition(".")[2])
    return f"{value:,.{decimal_count}f} ± {standard_error:,.{decimal_count}f}"


def save_table(name: str, rows: Iterable[Mapping[str, object]]) -> None:
    """Print and save a table, whose `rows` map each heading to a formatted entry."""
    table = {
        "conditions": sorted(cached_conditions | {describe_conditions()}),
        "rows": [{heading: str(entry) for heading, entry in row.items()} for row in rows],
    }
    path = OUTPUT_DIRECTORY / "tables" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(table, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    print(format_table(path), flush=True)


def format_table(path: Path) -> str:
    """Return the table that is stored in `path` as Markdown, followed by its conditions."""
    table = json.loads(path.read_text(encoding="utf-8"))
    headings = list(dict.fromkeys(heading for row in table["rows"] for heading in row))
    entries = [[row.get(heading, "") for heading in headings] for row in table["rows"]]
    lines = [f"| {' | '.join(line)} |" for line in (headings, ["---"] * len(headings), *entries)]
    return "\n".join([*lines, "", f"*Measured with {'; and '.join(table['conditions'])}.*"])


def fill_tables(page: str, directory: Path) -> str:
    """Replace each marked table in the text of `page` by the one that `directory` holds."""

    def format_match(match: re.Match) -> str:
        table = format_table(directory / f"{match[1]}.json")
        return f"<!-- table: {match[1]} -->\n\n{table}\n\n<!-- end of table -->"

    return _TABLE_PATTERN.sub(format_match, page)


def main() -> None:
    STORED_DIRECTORY.mkdir(exist_ok=True)
    for path in (OUTPUT_DIRECTORY / "tables").glob("*.json"):
        print(f"Stored {path.move_into(STORED_DIRECTORY)}")
    PAGE.write_text(fill_tables(PAGE.read_text("utf-8"), STORED_DIRECTORY), "utf-8")


if __name__ == "__main__":
    main()
