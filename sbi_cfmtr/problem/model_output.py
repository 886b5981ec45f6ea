"""Conversion of what a user's model or design function returns to a (B, N, V) tensor."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.frames import find_column, resolve_column_indices
from ..data.names import is_default_name
from ..data.parsing import to_tensor
from ..numerics.aliases import SetLike

BATCHING_HINT = (
    "A model gets a batch: theta has shape (sets, parameters) and the design (sets, rows, "
    "columns), so parameter k is `theta[:, k, None]`. To keep a function that takes one "
    "parameter vector, pass `vectorized=False`."
)


class OutputShapeError(ValueError):
    """A user's function returned the wrong shape. This is a bug, not a failed simulation."""


class OutputParser:
    """The parser for the outputs of one of the user's functions.

    Args:
        function_name: The argument of `Task` that the function was passed as.
        column_names: The names by which the columns of dicts and DataFrames are matched, if any.
    """

    def __init__(
        self,
        function_name: Literal["forward", "simulator", "design"],
        column_names: Sequence[str] | None,
    ) -> None:
        self._function_name = function_name
        self._column_names = tuple(column_names or ())
        self._first_labels: list[str] | None = None

    def parse(self, output: SetLike | Mapping[Any, Any], leading_shape: Sequence[int]) -> Tensor:
        """Return `output` as a tensor of shape (*leading_shape, V), without rounding it.

        Raises:
            OutputShapeError: If `output` has another shape, or lacks a named column.
        """
        if isinstance(output, Mapping):
            values = self._stack_columns(output, len(leading_shape))
        elif isinstance(output, pd.DataFrame) and self._is_long_frame(output, leading_shape):
            values = self._convert(self._parse_frame(output)).unflatten(0, tuple(leading_shape))
        elif isinstance(output, list | tuple) and any(map(_has_named_columns, output)):
            values = self._convert([self.convert_set(item) for item in output])
        else:
            values = self._convert(output)
        if values.ndim not in (2, 3) or values.shape[:2] != tuple(leading_shape):
            hint = "" if self._function_name == "design" else f" {BATCHING_HINT}"
            raise OutputShapeError(
                f"`{self._function_name}` returned shape {tuple(values.shape)}, but must return "
                f"({leading_shape[0]}, {leading_shape[1]}, columns): sets, rows, columns.{hint}"
            )
        return values[..., None] if values.ndim == 2 else values

    def convert_set(self, output: Any) -> np.ndarray:
        """Return the output for one set as an array, with named columns in their order."""
        if type(output) is np.ndarray and output.dtype == float:
            return output
        if isinstance(output, pd.DataFrame):
            return self._parse_frame(output)
        if output is None or hasattr(output, "success"):
            raise OutputShapeError(
                f"`{self._function_name}` returned {type(output).__name__}, but must return an "
                "array, a dict or a DataFrame. For `solve_ivp`, return `solution.y.T`."
            )
        is_mapping = isinstance(output, Mapping)
        values = self._stack_columns(output, 1) if is_mapping else self._convert(output)
        return values.numpy(force=True)

    def _convert(self, output: object) -> Tensor:
        return to_tensor(output, f"The output of `{self._function_name}`")

    def _stack_columns(self, output: Mapping[object, object], axis_count: int) -> Tensor:
        """Stack the values of a dict, which have `axis_count` axes, along a last axis."""
        labels = [str(label) for label in output]
        # Unlike a DataFrame, a dict has no default labels, so its keys must match.
        has_names = not all(map(is_default_name, self._column_names))
        indices = self._find_indices(labels, "dict", requires_names=has_names)
        values = list(output.values())
        columns = [self._convert(values[index]) for index in indices]
        shapes = {labels[i]: tuple(item.shape) for i, item in zip(indices, columns, strict=True)}
        columns = [item.squeeze(-1) if item.ndim > axis_count else item for item in columns]
        if len({item.shape for item in columns}) != 1 or columns[0].ndim != axis_count:
            raise OutputShapeError(
                f"`{self._function_name}` returned a dict with the shapes {shapes}, but each value "
                f"must have the same shape, ({'sets, rows' if axis_count == 2 else 'rows,'})."
            )
        return torch.stack(columns, -1)

    def _parse_frame(self, frame: pd.DataFrame) -> np.ndarray:
        indices = self._find_indices(list(map(str, frame.columns)), "DataFrame")
        if indices != list(range(frame.shape[1])):
            frame = frame.iloc[:, indices]
        return frame.to_numpy(dtype=float, na_value=np.nan)

    def _is_long_frame(self, frame: pd.DataFrame, leading_shape: Sequence[int]) -> bool:
        """Return whether `frame` has named columns, and the rows of all sets in sequence."""
        labels = list(map(str, frame.columns))
        return len(frame) == leading_shape[0] * leading_shape[1] and self._has_any_name(labels)

    def _has_any_name(self, labels: list[str]) -> bool:
        return any(find_column(name, labels) for name in self._column_names)

    def _find_indices(
        self, labels: list[str], container: str, *, requires_names: bool = False
    ) -> list[int]:
        """Return the columns' indices by name or, if `labels` has none of the names, in order."""
        if not (requires_names or self._has_any_name(labels)):
            self._check_column_order(labels, container)
            return list(range(len(labels)))
        try:
            return resolve_column_indices(self._column_names, labels)
        except ValueError as error:
            message = f"`{self._function_name}` returned a {container}. {error}"
            raise OutputShapeError(message) from None

    def _check_column_order(self, labels: list[str], container: str) -> None:
        """Raise an `OutputShapeError` if `labels` are a permutation of the first output's."""
        self._first_labels = self._first_labels or labels
        if labels != self._first_labels and sorted(labels) == sorted(self._first_labels):
            argument_name = "design_names" if self._function_name == "design" else "measured_names"
            raise OutputShapeError(
                f"`{self._function_name}` returned {container}s with the columns "
                f"{self._first_labels} and {labels}. List these names in `{argument_name}`."
            )


def _has_named_columns(output: object) -> bool:
    return isinstance(output, pd.DataFrame | Mapping)
