"""The interface of a forward model, and its implementation by a user's function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..numerics.aliases import SetLike
from .batching import check_batching, diagnose_batching_error
from .model_errors import add_call_note
from .model_output import OutputParser
from .unbatched_model import UnbatchedAdapter

MAX_ROWS_PER_CALL = 1 << 20

#: Maps θ, (B, D), and designs, (B, N, E), to (B, N, V), to (B, N) if V is 1, or to a dict of V
#: columns. If it is not vectorized, it takes arrays instead of tensors, and nothing has the axis B.
type ModelFunction = Callable[[Any, Any], SetLike | Mapping[str, Any]]


class ForwardModel(Protocol):
    """The map from parameters and designs to predictions, or to a simulator's measurements."""

    @property
    def solve_count(self) -> int:
        """The number of parameter vectors that were evaluated in this process."""

    def __call__(self, theta: Tensor, design: Tensor) -> Tensor:
        """Evaluate the model at (B, D) parameters and (B, N, E) designs, for any B.

        Returns:
            The (B, N, V) output on the device of `theta`, with NaN where the model fails.
        """


class BatchedModel:
    """A `ForwardModel` that calls a user's function in batches, and validates its output.

    The function receives copies of the inputs, which it may overwrite. The first batch with two
    distinct parameter vectors also checks that it handles the batch axis.

    Args:
        function: The user's `forward` or `simulator`.
        measured_names: The names by which returned dicts and DataFrames are matched, if any.
        is_stochastic: Whether `function` is a `simulator`.
        is_vectorized: Whether `function` takes batches, rather than one parameter vector.
        batch_size: The maximum number of parameter vectors in one call.
        device: The device of the function's inputs. None leaves them on the caller's device.
    """

    def __init__(
        self,
        function: ModelFunction,
        measured_names: Sequence[str] | None,
        *,
        is_stochastic: bool,
        is_vectorized: bool = True,
        batch_size: int,
        device: torch.device | str | None,
    ) -> None:
        if not isinstance(is_vectorized, bool):
            raise ValueError(f"vectorized must be True or False; got {is_vectorized!r}.")
        self._function = function
        self._parser = OutputParser("simulator" if is_stochastic else "forward", measured_names)
        if not is_vectorized:
            column_count = len(measured_names) if measured_names else None
            self._function = UnbatchedAdapter(
                function, self._parser, column_count, is_stochastic=is_stochastic
            )
        self._is_stochastic = is_stochastic
        self._is_vectorized = is_vectorized
        self._batch_size = batch_size
        self._device = device
        self._is_batching_checked = not is_vectorized
        self.solve_count = 0

    def __call__(self, theta: Tensor, design: Tensor) -> Tensor:
        values = self._evaluate_batches(theta, design)
        if not self._is_batching_checked and min(len(theta), self._batch_size) > 1:
            self._is_batching_checked = check_batching(
                self._evaluate_batches, theta, design, values, is_stochastic=self._is_stochastic
            )
        return values

    def _evaluate_batches(self, theta: Tensor, design: Tensor) -> Tensor:
        batch_size = max(1, min(self._batch_size, MAX_ROWS_PER_CALL // design.shape[1]))
        batches = zip(theta.split(batch_size), design.split(batch_size), strict=True)
        return torch.cat([self._evaluate_batch(*batch) for batch in batches]).to(theta.device)

    def _evaluate_batch(self, theta: Tensor, design: Tensor) -> Tensor:
        self.solve_count += len(theta)
        try:
            output = self._function(*self._copy_inputs(theta, design))
        except Exception as error:
            is_batching_type = isinstance(error, IndexError | ValueError | RuntimeError)
            if is_batching_type and not self._is_batching_checked:
                diagnose_batching_error(error, self._function, *self._copy_inputs(theta, design))
            if self._is_vectorized:
                add_call_note(error, theta.shape, design.shape)
            raise
        return self._parser.parse(output, design.shape[:2])

    def _copy_inputs(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self._device or tensor.device, copy=True) for tensor in tensors]
