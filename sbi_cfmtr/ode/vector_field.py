"""Evaluation of a user's right-hand side for any selection of the samples of a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..numerics.errors import emit_warning
from .probing import Probe, check_sample_independence, create_probes
from .tracing import Program, TimeDependence, trace_function

#: Maps t, (B,), y, (B, K), and θ, (B, D), to dy/dt: (B, K), or K components of shape (B,).
type RightHandSide = Callable[[Tensor, Tensor, Tensor], Tensor | Sequence[Tensor | float]]
#: A NumPy array or, where gradients are required, a tensor.
type Array = Any
#: Maps times, (M,), and states, (K, M), which it may overwrite, to slopes, (K, M).
type SlopeFunction = Callable[[Array, Array], Array]


class VectorField:
    """A right-hand side with its parameters.

    It is called in float64, unless that raises an error and `input_dtype` does not. It is called
    with only the selected samples, unless it requires the whole batch, as a closure over a (B,)
    tensor does. If it reduces the times to a scalar, it is called with one sample at a time.

    Args:
        rhs: The user's function.
        theta: The parameters, (B, D).
        t: The initial times, (B,).
        y: The initial states, (K, B).
        last_times: The last time at which each sample is required, (B,), or -inf for none.
        input_dtype: The dtype of the user's arguments.
        device: Their device.

    Attributes:
        dtype: The dtype in which `rhs` is called.
        initial_slope: The slopes at the initial states, (K, B).
        accepts_subsets: Whether `rhs` works with any number of samples.
        time_dependence: How `rhs` uses t.

    Raises:
        ValueError: If `rhs` returns a wrong shape, or its value for a sample depends on others.
    """

    def __init__(
        self,
        rhs: RightHandSide,
        theta: Tensor,
        t: Tensor,
        y: Tensor,
        last_times: Tensor,
        input_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._rhs = rhs
        self._theta = theta.T.contiguous()
        self._theta_array = self._theta.numpy(force=True)
        self._initial_time = t.detach()
        self._initial_state = y.detach()
        self._device = device
        self.dtype = torch.float64
        try:
            slope = self._evaluate(theta, t, y.clone())
        except RuntimeError:
            if input_dtype == torch.float64:
                raise
            self.dtype = input_dtype
            slope = self._evaluate(theta, t, y.clone())
        self.initial_slope = slope.clone()  # `rhs` may reuse its output buffer.
        with torch.no_grad():
            probes = create_probes(self._evaluate, theta, t.detach(), y.detach(), last_times)
            self.accepts_subsets, program, self.time_dependence = self._probe_subset(theta, probes)
            if not self.accepts_subsets:
                check_sample_independence(self._evaluate, theta, probes)
        if self.time_dependence is TimeDependence.SCALAR and len(t) > 1:
            emit_warning(
                "`rhs` reduces t to one value, as `t[0]` or `(t > 1).any()` does, so it is called "
                "for one sample at a time, which is slow. Select by time with `torch.where`."
            )
        self._program = program if program and self._is_equivalent(program, probes) else None

    def select_arrays(self, samples: np.ndarray) -> SlopeFunction:
        """Return the slope function on arrays for the (M,) indices `samples`, which may repeat."""
        if self._program:
            return self._program.bind(self._theta_array.take(samples, 1).T)
        evaluate = self.select_tensors(samples)
        return lambda t, y: evaluate(torch.from_numpy(t), torch.from_numpy(y)).numpy(force=True)

    def select_tensors(self, samples: np.ndarray) -> SlopeFunction:
        """Return the differentiable slope function on tensors for the same indices."""
        indices = torch.from_numpy(samples)
        if self.accepts_subsets:
            is_scalar = self.time_dependence is TimeDependence.SCALAR
            function = self._evaluate_separately if is_scalar else self._evaluate
            return partial(function, self._theta.index_select(1, indices).T)
        sorted_indices, order = indices.sort(stable=True)
        occurrences = torch.arange(len(order)) - torch.searchsorted(sorted_indices, sorted_indices)
        groups = [order[occurrences == index] for index in range(int(occurrences.max()) + 1)]
        functions = [self._select_padded(indices[rows]) for rows in groups]
        if len(groups) == 1 and torch.equal(indices, sorted_indices):
            return functions[0]
        inverse_order = torch.cat(groups).argsort()

        def evaluate_groups(t: Tensor, y: Tensor) -> Tensor:
            pairs = zip(functions, groups, strict=True)
            slopes = [evaluate(t[rows], y[:, rows]) for evaluate, rows in pairs]
            return torch.cat(slopes, 1).index_select(1, inverse_order)

        return evaluate_groups

    def _select_padded(self, indices: Tensor) -> SlopeFunction:
        """Return a function that evaluates distinct samples in a whole batch, with the others at
        their initial values."""
        theta = self._theta.detach().index_copy(1, indices, self._theta[:, indices]).T

        def evaluate_padded(t: Tensor, y: Tensor) -> Tensor:
            t = self._initial_time.index_copy(0, indices, t)
            y = self._initial_state.index_copy(1, indices, y)
            return self._evaluate(theta, t, y).index_select(1, indices)

        return evaluate_padded

    def _evaluate_separately(self, theta: Tensor, t: Tensor, y: Tensor) -> Tensor:
        samples = zip(theta.split(1), t.split(1), y.split(1, 1), strict=True)
        return torch.cat([self._evaluate(theta, t, y.clone()) for theta, t, y in samples], 1)

    def _evaluate(self, theta: Tensor, t: Tensor, y: Tensor) -> Tensor:
        theta, t = theta.clone(), t.clone()  # `rhs` may modify them, as in `rate /= 24`.
        is_converted = self.dtype != torch.float64 or self._device.type != "cpu"
        slope = self._call_rhs(*self._convert(theta, t, y) if is_converted else (theta, t, y))
        if slope.shape != y.shape:
            _raise_shape_error(f"shape {tuple(slope.shape[::-1])}", y)
        is_native = slope.dtype == torch.float64 and not is_converted
        return slope if is_native else slope.to("cpu", torch.float64)

    def _convert(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self._device, self.dtype) for tensor in tensors]

    def _call_rhs(self, theta: Tensor, t: Tensor, y: Tensor) -> Tensor:
        output = self._rhs(t, y.t(), theta)
        if isinstance(output, list | tuple):
            return _stack_components(output, t, y)
        if output is None:
            _raise_shape_error("None", y)
        slope = output if isinstance(output, Tensor) else torch.as_tensor(output)
        if slope.dim() != 2:
            _raise_shape_error(f"shape {tuple(slope.shape)}", y)
        return slope.t()

    def _probe_subset(
        self, theta: Tensor, probes: tuple[Probe, Probe]
    ) -> tuple[bool, Program | None, TimeDependence]:
        """Evaluate `rhs` at both probes in one batch of twice the size, in reverse order.

        Returns:
            Whether it gives their slopes, its translation to NumPy or None, and its use of t.
        """
        merged = Probe(*(torch.cat(parts, -1).flip(-1) for parts in zip(*probes, strict=True)))
        arguments = self._convert(theta.repeat(2, 1).flip(0), merged.t, merged.y)
        try:
            slopes, program, time_dependence = trace_function(self._call_rhs, *arguments)
        except (RuntimeError, ValueError, IndexError):
            return False, None, TimeDependence.GENERAL
        is_consistent = merged.matches_slopes(slopes.cpu())
        return is_consistent, program if is_consistent else None, time_dependence

    def _is_equivalent(self, program: Program, probes: tuple[Probe, Probe]) -> bool:
        """Return whether `program` gives the slopes of `probes` in float64."""
        if self.dtype != torch.float64:
            return False
        try:
            evaluate = program.bind(self._theta_array.T)
            slopes = [np.array(evaluate(item.t.numpy(), item.y.numpy().copy())) for item in probes]
        except (TypeError, ValueError, IndexError):
            return False
        return all(map(Probe.matches_slopes, probes, map(torch.from_numpy, slopes)))


def _stack_components(components: Sequence[Any], t: Tensor, y: Tensor) -> Tensor:
    tensors = [
        item if isinstance(item, Tensor) else torch.zeros_like(t) + torch.tensor(np.asarray(item))
        for item in components
    ]
    try:
        stacked = torch.stack(tensors)
    except RuntimeError:
        stacked = None
    if stacked is None or stacked.dim() != 2:
        _raise_shape_error(f"components of shapes {[tuple(item.shape) for item in tensors]}", y)
    return stacked


def _raise_shape_error(description: str, y: Tensor) -> NoReturn:
    raise ValueError(
        f"`rhs` returned {description}, but must return the shape of y, {tuple(y.shape[::-1])}: "
        "samples, components. Component k is `y[:, k]`, and parameter k is `theta[:, k]`."
    )
