"""Conversion of user input to tensors, sets and parameters."""

import math
from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..numerics.aliases import ArrayLike, SetLike
from .categories import Categories, check_label_indices
from .frames import select_columns
from .sets import MAX_ROWS, Sets

#: Integers of this magnitude or more are converted to float64.
_MAX_FLOAT32_INTEGER = 2**23

type ThetaLayout = Literal["vector_or_batch", "batch", "flatten", "any"]


def to_tensor(values: object, name: str) -> Tensor:
    """Convert a tensor, a NumPy array or nested lists to a float tensor, without rounding.

    Python floats and float64 become float64, as do arrays of integers of magnitude 2²³ or more.
    Everything else becomes float32. Masked elements become NaN.

    Raises:
        ValueError: If `values` is not a rectangular array of numbers. The message uses `name`.
    """
    tensor = values if isinstance(values, Tensor) else _convert_array(values, name)
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    tensor = tensor.double()
    return tensor.float() if (tensor.abs() < _MAX_FLOAT32_INTEGER).all() else tensor


def _convert_array(values: object, name: str) -> Tensor:
    if isinstance(values, str | PathLike):
        raise ValueError(
            f"{name} must contain numbers; got {str(values)!r}. Read a file with `read_table`."
        )
    try:
        array = values if isinstance(values, np.ndarray) else np.asarray(values)
        if array.dtype.kind not in "biu":
            fits_float32 = array.dtype in (np.float16, np.float32)
            array = array.astype(np.float32 if fits_float32 else np.float64, copy=False)
        if isinstance(array, np.ma.MaskedArray):
            array = array.astype(np.result_type(array.dtype, np.float32)).filled(np.nan)
        # torch accepts neither negative strides nor a non-native byte order.
        return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def parse_named_columns(
    values: ArrayLike, column_names: Sequence[str], argument_name: str
) -> Tensor:
    """Convert `values` as `to_tensor` does, taking a DataFrame's columns by `column_names`."""
    return to_tensor(select_columns(values, column_names), argument_name)


def parse_design(
    design: ArrayLike, names: Sequence[str], categories: Categories, argument_name: str = "design"
) -> Tensor:
    """Convert a design as `parse_named_columns` does, and its labels to their indices.

    Args:
        design: The design, (..., E). A DataFrame holds labels. Elsewhere a string is a label,
            and a number is an index.
        names: The E column names.
        categories: The labels of categorical columns. Those that are not in `names` are ignored.
        argument_name: The name of `design` in error messages.

    Raises:
        ValueError: If a cell is not a number, a known label or a valid index.
    """
    categories = {name: categories[name] for name in names if name in categories}
    values = to_tensor(select_columns(design, names, categories), argument_name)
    check_label_indices(values.reshape(-1, 1) if len(names) == 1 else values, names, categories)
    return values


def parse_theta(theta: ArrayLike, parameter_names: Sequence[str], layout: ThetaLayout) -> Tensor:
    """Convert parameters to a tensor, keeping their precision, device and gradients.

    Args:
        theta: The parameters. A DataFrame's columns are matched to `parameter_names`.
        parameter_names: The D names.
        layout: The shapes to accept besides (B, D). "vector_or_batch" accepts (D,). "batch"
            accepts (B,) if D is 1. "flatten" accepts that and (..., D). "any" leaves the shape
            unchecked and unchanged.

    Returns:
        The parameters, of shape (B, D) unless `layout` is "any".

    Raises:
        ValueError: If `layout` does not accept the shape of `theta`.
    """
    values = parse_named_columns(theta, parameter_names, "theta")
    if layout == "any":
        return values
    input_shape = tuple(values.shape)
    parameter_count = len(parameter_names)
    if values.ndim == 1 and layout != "vector_or_batch" and parameter_count == 1:
        values = values[:, None]
    elif values.ndim == 1 and layout != "batch":
        values = values[None]
    elif values.ndim > 2 and layout == "flatten":
        values = values.flatten(0, -2)
    if values.ndim != 2 or values.shape[1] != parameter_count:
        raise ValueError(
            f"theta has shape {input_shape}, but must be (simulations, {parameter_count})."
        )
    return values


def parse_sets(x: Sets | SetLike, column_count: int | None = None) -> Sets:
    """Convert any number of sets to `Sets`.

    Args:
        x: A list of (N, F) arrays; a NaN-padded (B, N, F) array; (B, F), which is B sets of one
            row; or, if `column_count` is given, the result of `pack_sets`.
        column_count: The required F. None accepts any.

    Raises:
        ValueError: If `x` has another shape, or a set has more than `MAX_ROWS` rows.
    """
    if isinstance(x, Sets):
        sets = x
    elif _is_set_sequence(x):
        sets = _parse_set_sequence(x, column_count)
    else:
        sets = _parse_padded_sets(unpack_sets(to_tensor(x, "x").detach(), column_count))
    _check_column_count(0, sets.rows.shape[1], column_count)
    if (max_row_count := int(sets.row_counts.max())) > MAX_ROWS:
        raise ValueError(f"A set has {max_row_count:,} rows; the limit is {MAX_ROWS:,}.")
    return sets


def parse_single_set(x: Sets | SetLike | None, column_count: int) -> Sets:
    """Convert one set to `Sets`: (N, F), (1, N, F), one row (F,), or one entry of `pack_sets`.

    Raises:
        ValueError: If `x` is empty, contains several sets, or does not have `column_count` columns.
    """
    if x is None:
        raise ValueError("x is None. Pass a set of measurements.")
    if _is_set_sequence(x):
        if np.ndim(x[0]) == 1:  # These are rows of unequal lengths.
            index = next(index for index, row in enumerate(x) if np.shape(row) != (column_count,))
            raise ValueError(
                f"Row {index} has {np.size(x[index])} cells, but needs {column_count}."
            )
    elif not isinstance(x, Sets):
        x = _add_batch_axis(to_tensor(x, "x"), column_count)
    sets = parse_sets(x, column_count)
    if len(sets) != 1:
        raise ValueError(
            f"x holds {len(sets)} sets, but this call takes one, of shape (rows, {column_count}). "
            "For several sets, use `sample_batched`, `log_prob_batched` or `refine_batched`."
        )
    return sets


def parse_flattened_sets(x: Sets | SetLike | None, input_shape: tuple[int, ...]) -> Sets:
    """Convert one or many arrays of `input_shape` to sets of one flattened row each."""
    if isinstance(x, Sets):
        return x
    values = to_tensor(x, "x")
    if values.shape != input_shape:
        values = unpack_sets(torch.atleast_2d(values), input_shape[-1])
    element_count = math.prod(input_shape)
    if values.shape[-len(input_shape) :] != input_shape and values.shape[-1] != element_count:
        raise ValueError(
            f"x has shape {tuple(values.shape)}, but the embedding net takes {input_shape}."
        )
    return parse_sets(values.reshape(-1, element_count))


def unpack_sets(x: Tensor, column_count: int | None) -> Tensor:
    """Convert a result of `pack_sets` to padded (B, N, F) sets; return other tensors unchanged."""
    if column_count is None or x.ndim != 2 or x.shape[1] <= column_count:
        return x
    if (x.shape[1] - 1) % (2 * column_count):
        return x
    cells, mask = x[:, 1:].chunk(2, 1)
    if not ((x[:, 0] == column_count).all() and ((mask == 0) | (mask == 1)).all()):
        return x
    return cells.masked_fill(mask == 0, torch.nan).unflatten(1, (-1, column_count))


def _add_batch_axis(x: Tensor, column_count: int) -> Tensor:
    """Reshape one set to (1, N, F). With one column, a vector is N rows rather than one."""
    if x.numel() == 0:
        raise ValueError("Set 0 is empty: it needs at least one row.")
    x = unpack_sets(torch.atleast_2d(x), column_count)
    if x.ndim != 2:
        return x
    return x.mT[None] if column_count == 1 == len(x) else x[None]


def _is_set_sequence(x: object) -> TypeGuard[Sequence[ArrayLike]]:
    """Return whether `x` is a sequence of sets, rather than of numbers or equally long rows."""
    if not (isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.dtype == object)):
        return False
    if len(x) == 0 or not all(hasattr(item, "shape") or isinstance(item, Sequence) for item in x):
        return False
    return to_tensor(x[0], "Set 0").ndim > 1 or len({np.shape(item)[:1] for item in x}) > 1


def _parse_padded_sets(x: Tensor) -> Sets:
    if x.ndim not in (1, 2, 3) or 0 in x.shape:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must be (sets, rows, columns) or "
            "(sets, columns), and not empty."
        )
    return Sets.from_padded(x if x.ndim == 3 else x.reshape(len(x), 1, -1))


def _parse_set_sequence(x: Sequence[ArrayLike], column_count: int | None) -> Sets:
    parts = []
    for index, item in enumerate(x):
        rows = to_tensor(item, f"Set {index}")
        if rows.numel() == 0:
            raise ValueError(f"Set {index} is empty: it needs at least one row.")
        rows = rows[:, None] if rows.ndim == 1 else rows
        if rows.ndim != 2:
            raise ValueError(f"Set {index} has shape {tuple(rows.shape)}, not (rows, columns).")
        column_count = column_count or rows.shape[1]
        _check_column_count(index, rows.shape[1], column_count)
        parts.append(rows)
    rows = torch.cat(parts).detach()
    row_counts = torch.tensor([len(part) for part in parts], device=rows.device)
    offsets = (row_counts.cumsum(0) - row_counts).repeat_interleave(row_counts)
    sets = Sets(rows, row_counts, torch.arange(len(rows), device=rows.device) - offsets)
    return sets.select_rows(~rows.isnan().all(1))


def _check_column_count(set_index: int, actual: int, expected: int | None) -> None:
    if expected not in (None, actual):
        raise ValueError(
            f"Set {set_index} has rows of {actual} columns, but {expected} are expected."
        )
