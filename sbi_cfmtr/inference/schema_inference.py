"""The schema of the first sets that a user appends."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.frames import get_column_names, select_columns
from ..data.names import resolve_names
from ..data.parsing import parse_flattened_sets, parse_sets, to_tensor
from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.aliases import SetLike


@dataclass(frozen=True)
class SchemaOptions:
    """The constructor arguments that describe the simulations.

    Attributes:
        parameter_names: One name for each parameter.
        column_names: One name for each column; None to take them from the data.
        design_column_count: The number of leading design columns; None if it was not declared.
        allow_missing: Whether NaN in a measured cell means that it was not measured.
        is_flattened: Whether each x becomes a single row, for a user's embedding net.
    """

    parameter_names: tuple[str, ...]
    column_names: Sequence[str] | None
    design_column_count: int | None
    allow_missing: bool
    is_flattened: bool


def infer_schema(x: SetLike, options: SchemaOptions) -> tuple[Sets, Schema]:
    """Parse `x`, and return its sets and their schema.

    Raises:
        ValueError: If `x` may be a time series, and the design columns were not declared.
    """
    input_shape: tuple[int, ...] = ()
    if options.is_flattened:
        input_shape = tuple(to_tensor(x, "x").shape[1:]) or (1,)
        column_names = None
        design_column_count = 0
        sets = parse_flattened_sets(x, input_shape)
    else:
        column_names = options.column_names or get_column_names(x)
        design_column_count = options.design_column_count or 0
        sets = parse_sets(select_columns(x, column_names) if column_names else x)
    if options.design_column_count is None and sets.has_common_length():
        raise ValueError(
            "Most sets in x have the same number of rows, so x might be a time series, whose "
            "order a set would lose. Prepend a time column and pass "
            "`design_columns=1`, or pass `design_columns=0` if the rows are i.i.d."
        )
    names = resolve_names(column_names, "x", sets.rows.shape[1])
    schema = Schema(
        parameters=options.parameter_names,
        design=names[:design_column_count],
        measured=names[design_column_count:],
        allow_missing=options.allow_missing,
        input_shape=input_shape,
    )
    return sets, schema
