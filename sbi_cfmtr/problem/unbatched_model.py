"""The adapter from a model for one parameter vector to a model for batches."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..numerics.errors import emit_warning
from ..numerics.random import seed_globals
from .model_errors import add_call_note
from .model_output import OutputParser, OutputShapeError

#: Maps θ, (D,), and a design, (N, E), to (N, V), (N,), or a dict or a DataFrame of V columns.
type UnbatchedFunction = Callable[[np.ndarray, np.ndarray], Any]

#: A model that fails this often before its first success is assumed to have a bug.
_MAX_INITIAL_FAILURE_COUNT = 256
_FLOAT32_DIGITS = 7
#: The largest power of ten that float64 represents exactly.
_MAX_EXACT_EXPONENT = 22
#: If `solve_ivp` fails before the first of `t_eval`, its `y` is an empty list instead of an array.
_EMPTY_SOLUTION_MESSAGES = (
    "'list' object has no attribute 'T'",
    "list index out of range",
    "list indices must be integers or slices, not tuple",
)
_REPEATED_VALUE_REMEDY = (
    "The first design column repeats a value, because rows differ in another column or because a "
    "`simulator` receives every replicate. If the solver needs distinct times, solve at those of "
    "`times, indices = np.unique(design[:, 0], return_inverse=True)`, and return "
    "`solution.y.T[indices] if solution.success else []`."
)


class UnbatchedAdapter:
    """A batched model that calls a user's function once for each parameter vector.

    The function receives float64 arrays, and the design's rows in lexicographic order. A `forward`
    receives each row once. A `simulator` also receives the repeated ones, since only it knows which
    of its random numbers replicates share.

    Args:
        function: The user's `forward` or `simulator`.
        parser: Converts the function's output.
        column_count: The number of measured columns, if it is known.
        is_stochastic: Whether `function` is a `simulator`.
    """

    def __init__(
        self,
        function: UnbatchedFunction,
        parser: OutputParser,
        column_count: int | None,
        *,
        is_stochastic: bool,
    ) -> None:
        self._function = function
        self._parser = parser
        self._column_count = column_count
        self._is_stochastic = is_stochastic
        self._is_orientation_checked = False
        self._has_succeeded = False
        self._failure_count = 0

    def __call__(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return the (B, N, V) output, with NaN for each θ at which the function fails."""
        is_shared = bool((design == design[:1]).all())
        designs = _convert_design(design[:1] if is_shared else design)
        arrangements = [self._arrange_rows(rows) for rows in designs]
        if is_shared:
            arrangements *= len(theta)
        parameters = theta.detach().cpu().double().numpy()
        outputs = {}
        failure: Exception | None = None
        for index, (rows, inverse) in enumerate(arrangements):
            outcome = self._solve(parameters[index], rows)
            if isinstance(outcome, Exception):
                failure = outcome
                self._record_failure(failure)
            else:
                outputs[index] = outcome[inverse]
                self._has_succeeded = True
        if failure and self._column_count is None:
            raise failure
        values = np.full((*design.shape[:2], self._column_count or 1), np.nan)
        for index, output in outputs.items():
            values[index] = output
            if not self._is_orientation_checked:
                self._check_orientation(parameters[index], arrangements[index][0])
        return torch.from_numpy(values)

    def _arrange_rows(self, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows for the function, and the index among them of each row of `design`."""
        order = np.lexsort(design.T[::-1]) if design.shape[1] else np.arange(len(design))
        rows = design[order]
        is_new = np.ones(len(rows), dtype=bool)
        if not self._is_stochastic:
            is_new[1:] = (rows[1:] != rows[:-1]).any(1)
        return rows[is_new], (is_new.cumsum() - 1)[order.argsort()]

    def _solve(self, theta: np.ndarray, rows: np.ndarray) -> np.ndarray | Exception:
        """Return the (N, V) output, or the reason why the function has failed for `theta`."""
        try:
            output = self._function(theta.copy(), rows.copy())
        except Exception as error:
            # Arithmetic on Python numbers raises an exception where that on arrays returns NaN.
            if isinstance(error, ArithmeticError) or str(error) in _EMPTY_SOLUTION_MESSAGES:
                name = type(error).__name__
                emit_warning(f"The model raised {name} ({error}). Such a solve counts as failed.")
                return error
            if "t_eval" in str(error) and (rows[1:, :1] == rows[:-1, :1]).any():
                error.args = (f"{error} {_REPEATED_VALUE_REMEDY}",)
            add_call_note(error, theta.shape, rows.shape)
            raise
        values = self._parser.convert_set(output)
        if not values.size:
            return ValueError("The model returned no rows.")
        values = self._check_shape(values, len(rows))
        if len(values) < len(rows):
            return ValueError(f"The model returned {len(values)} rows for {len(rows)} design rows.")
        return values

    def _check_shape(self, values: np.ndarray, row_count: int) -> np.ndarray:
        """Return `values` as (M, V). M is below `row_count` if a solver has stopped early."""
        shape = values.shape
        if values.ndim < 2:
            is_one_row = row_count == 1 and values.size == self._column_count
            values = values.reshape((1, -1) if is_one_row else (-1, 1))
        column_count = self._column_count or values.shape[1]
        is_transposed = len(shape) == 2 and shape[0] != row_count and shape[1] == row_count
        is_transposed &= self._column_count in (None, shape[0] if shape else None)
        is_valid_length = len(values) <= row_count and (bool(shape) or row_count == 1)
        if is_transposed or values.shape[1:] != (column_count,) or not is_valid_length:
            hint = " Transpose it, as in `solution.y.T`." if is_transposed else ""
            raise OutputShapeError(
                f"The model returned shape {shape} for {row_count} design rows, but must return "
                f"({row_count}, {self._column_count or 'columns'}): rows, columns.{hint}"
            )
        self._column_count = column_count
        return values

    def _check_orientation(self, theta: np.ndarray, rows: np.ndarray) -> None:
        """If the output for `rows` is square, and so may be transposed, solve without the first.

        This follows the batch's own solves, whose random numbers it must not change.
        """
        if len(rows) == self._column_count and len(rows) > 1:
            try:
                with seed_globals(0):
                    output = self._function(theta.copy(), rows[1:].copy())
                values = self._parser.convert_set(output)
            except Exception:  # A model need not support other designs than the task's.
                values = np.empty(0)
            if values.shape == (len(rows), len(rows) - 1):
                self._check_shape(values, len(rows) - 1)
        self._is_orientation_checked = True

    def _record_failure(self, failure: Exception) -> None:
        self._failure_count += 1
        if not self._has_succeeded and self._failure_count >= _MAX_INITIAL_FAILURE_COUNT:
            raise ValueError(
                f"The model has failed for all of its first {self._failure_count} parameter "
                f"vectors. The last failure: {failure}"
            ) from failure


def _convert_design(design: Tensor) -> np.ndarray:
    """Return `design` in float64, with the decimal values that float32 has rounded.

    Otherwise a time of 2.4 would become 2.4000001, which lies outside a solver's span (0, 2.4).
    """
    values = design.detach().cpu().numpy()
    if values.dtype == np.float64:
        return values
    with np.errstate(divide="ignore"):
        exponents = _FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(values), dtype=float))
    scales = 10.0 ** exponents.clip(0, _MAX_EXACT_EXPONENT)
    decimals = np.round(values * scales) / scales
    return np.where(decimals.astype(values.dtype) == values, decimals, values)
