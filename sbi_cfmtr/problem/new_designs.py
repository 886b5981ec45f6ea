"""A user's designs for future measurements, which take constant columns from an observed set."""

import pandas as pd
import torch
from torch import Tensor

from ..data.frames import find_column, get_column_names
from ..data.parsing import parse_design
from ..data.schema import Schema
from ..data.sets import MAX_ROWS
from ..numerics.aliases import ArrayLike
from ..numerics.resolution import narrow_dtype
from .inverse_problem import InverseProblem


def parse_new_designs(
    values: ArrayLike, task: InverseProblem, rows: Tensor, argument_name: str, row_noun: str
) -> Tensor:
    """Convert `values` to complete designs, (C, E), on the CPU.

    Args:
        values: The designs: a DataFrame, a (C, E) array, or a (C,) array for one column. Constant
            columns may be absent or NaN.
        task: The task.
        rows: The observed rows, (N, F), which supply those constant columns. N may be 0.
        argument_name: The name of `values` in error messages.
        row_noun: The word that precedes a row's index in error messages.

    Raises:
        ValueError: If `values` has another shape or an invalid cell, or if it omits a constant
            column that varies in `rows`.
    """
    schema = task.schema
    designs = _parse_present_columns(values, schema, argument_name)
    task.check_design_resolution(designs)
    is_constant = torch.tensor([name in schema.constant for name in schema.design]).bool()
    is_inherited = designs.isnan() & is_constant
    if len(rows) and is_inherited.any():
        designs = designs.where(~is_inherited, get_observed_constants(schema, rows, argument_name))
    if not designs.isfinite().all():
        row, column = (~designs.isfinite()).nonzero()[0].tolist()
        label = values.index[row] if isinstance(values, pd.DataFrame) else row
        raise ValueError(f"{row_noun} {label} needs a finite value for {schema.design[column]!r}.")
    if task.dtype == torch.float64:
        return designs.double()
    return narrow_dtype(designs) if schema.design else designs.float()


def get_observed_constants(schema: Schema, rows: Tensor, argument_name: str) -> Tensor:
    """Return the first design of `rows`, (E,).

    Raises:
        ValueError: If a constant column varies. The message asks for it in `argument_name`.
    """
    design, _ = schema.split_rows(rows.cpu())
    for name in schema.constant:
        if len(design[:, schema.design.index(name)].unique()) > 1:
            raise ValueError(
                f"{name!r} varies among the observed rows; specify it in {argument_name}."
            )
    return design[0]


def _parse_present_columns(values: ArrayLike, schema: Schema, argument_name: str) -> Tensor:
    """Convert `values` to (C, E), with NaN in the constant columns that it omits."""
    names = list(schema.design)
    varying_names = [name for name in names if name not in schema.constant]
    if (header := get_column_names(values)) is not None:
        names = [name for name in names if name in varying_names or find_column(name, header)]
    elif _count_columns(values) != len(names):
        names = varying_names
    cells = parse_design(values, names, schema.categories, argument_name).detach().cpu()
    if cells.ndim == 1:
        cells = cells[:, None]
    if cells.ndim != 2 or cells.shape[1] != len(names) or not 0 < len(cells) <= MAX_ROWS:
        raise ValueError(
            f"{argument_name} has shape {tuple(cells.shape)}, but must have 1 to {MAX_ROWS:,} "
            f"rows of the columns {list(schema.design)}."
        )
    designs = cells.new_full((len(cells), len(schema.design)), torch.nan)
    designs[:, [schema.design.index(name) for name in names]] = cells
    return designs


def _count_columns(values: object) -> int:
    """Return the row length of an array or of nested sequences, which is 1 for a vector."""
    if isinstance(values, list | tuple) and values:
        first = values[0]
        row_shape = [len(first)] if isinstance(first, list | tuple) else getattr(first, "shape", [])
    else:
        row_shape = getattr(values, "shape", [])[1:]
    return row_shape[0] if row_shape else 1
