"""Tables on the terminal."""

from collections.abc import Sequence

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..numerics.summary import ESTIMATE_COLUMNS
from ..report.formatting import format_design_value, format_estimates

_MAX_ROW_COUNT = 20
_CONSOLE_WIDTH = 200


def print_table(
    frame: pd.DataFrame, *, estimate_start: int | None = None, design_names: Sequence[str] = ()
) -> None:
    """Print the first rows of `frame`, with no markup in any cell.

    Args:
        frame: The table.
        estimate_start: The index of the first of `ESTIMATE_COLUMNS`, if `frame` has them.
        design_names: The columns that hold design values.
    """
    table = Table(box=None, pad_edge=False)
    for name, column in frame.items():
        table.add_column(Text(str(name)), justify="right" if column.dtype.kind in "if" else "left")
    for row in frame.head(_MAX_ROW_COUNT).itertuples(index=False):
        cells = [
            format_design_value(value)
            if name in design_names and not isinstance(value, str)
            else _format_cell(value)
            for name, value in zip(frame.columns, row, strict=True)
        ]
        if estimate_start is not None:
            estimate_columns = slice(estimate_start, estimate_start + len(ESTIMATE_COLUMNS))
            cells[estimate_columns] = format_estimates(row[estimate_columns])
        table.add_row(*map(Text, cells))
    Console(width=_CONSOLE_WIDTH).print(table)
    if len(frame) > _MAX_ROW_COUNT:
        print(f"... and {len(frame) - _MAX_ROW_COUNT:,} more rows")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:.4g}"
    return str(value)
