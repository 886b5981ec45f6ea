"""Single steps of an explicit and an implicit Runge-Kutta method, on arrays or on tensors."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np
import torch
from scipy.integrate import DOP853
from torch import Tensor

from .schedule import Schedule
from .vector_field import Array, SlopeFunction, VectorField

#: A component is negligible below this fraction of the largest one.
NEGLIGIBLE_FRACTION = 1e-30
#: A positive number that can be scaled by a tolerance without underflow.
TINY = 1e-280
#: Rows are padded to a multiple of this, since BLAS rounds the remainder of a vector differently.
_ROW_ALIGNMENT = 16
#: Relative to a step's change, the explicit method's error is at least this multiple of the square
#: of its third-order estimate. For an exponential, that is below Dormand and Prince's estimate.
_SQUARED_ERROR_FACTOR = 1.0
_NEWTON_ITERATION_COUNT = 6
#: Newton corrections of this many times the dtype's epsilon, relative to the state, are ignored.
_NEWTON_ROUNDING_FACTOR = 64
_MIN_CONTRACTION = 1e-3
#: The estimate of Radau's error has order 3, and exceeds the error of the solution, of order 5.
_RADAU_ERROR_FACTOR = 0.2


class LocalField(NamedTuple):
    """The differential equations of M samples, each within one segment of its schedule.

    Attributes:
        xp: The array library of all values: NumPy, or torch for gradients.
        evaluate: Computes the slopes.
        lower: The earliest time to pass to `evaluate`, (M,).
        upper: The latest such time, (M,).
        epsilon: The relative rounding error of `evaluate`.
    """

    xp: ModuleType
    evaluate: SlopeFunction
    lower: np.ndarray
    upper: np.ndarray
    epsilon: float

    def clamp_times(self, times: Array) -> Array:
        """Move (..., M) `times` into the segments, without changing their gradients."""
        if isinstance(times, Tensor):
            clamped = torch.from_numpy(self.clamp_times(times.numpy(force=True)))
            return clamped + (times - times.detach())
        return np.minimum(np.maximum(times, self.lower), self.upper)


class Equations(NamedTuple):
    """The right-hand side and the schedule of a whole batch."""

    field: VectorField
    schedule: Schedule

    def select(self, samples: np.ndarray, segments: np.ndarray, xp: ModuleType = np) -> LocalField:
        """Return the equations of the (M,) indices `samples` in their `segments`."""
        select_slope = self.field.select_arrays if xp is np else self.field.select_tensors
        indices = samples * self.schedule.lower.shape[1] + segments
        return LocalField(
            xp,
            select_slope(samples),
            self.schedule.lower.take(indices),
            self.schedule.upper.take(indices),
            torch.finfo(self.field.dtype).eps,
        )


class Attempt(NamedTuple):
    """A step that is yet to be accepted.

    Attributes:
        y: The state at its end, (K, M).
        slope: The slope at its start, (K, M).
        error: The estimated magnitude of the error of `y`, (K, M).
        propagate: Maps an error of the slope to the magnitude of its effect on `error`.
    """

    y: np.ndarray
    slope: np.ndarray
    error: np.ndarray
    propagate: Callable[[np.ndarray], np.ndarray]


class Method(Protocol):
    """A one-step method. Times `t` and step sizes `h` are (M,), and states `y` are (K, M)."""

    #: The error estimate is proportional to this power of h.
    error_order: int

    def take_step(self, field: LocalField, t: Array, y: Array, h: Array) -> Array:
        """Return the states at `t + h`. For tensors, they are differentiable."""

    def attempt_step(self, field: LocalField, t: Array, y: Array, h: Array) -> Attempt:
        """Return the states at `t + h` with their errors, for arrays."""


class ExplicitMethod:
    """Dormand and Prince's method of order 8, with SciPy's coefficients and 12 stages."""

    error_order = 8

    def __init__(self) -> None:
        # The weights apply to the initial state, and then to the stages' increments.
        rows = [DOP853.A[index, :index] for index in range(1, DOP853.n_stages)] + [DOP853.B]
        weights = [np.append(1.0, row) for row in rows]
        self._weights: dict[ModuleType, list[Array]] = {
            np: weights,
            torch: list(map(torch.from_numpy, weights)),
        }
        self._error_weights = (DOP853.E5[:-1], 0.1 * DOP853.E3[:-1])
        self._nodes = DOP853.C[:, None].copy()

    def take_step(self, field: LocalField, t: Array, y: Array, h: Array) -> Array:
        return self._compute_stages(field, t, y, h)[0]

    def attempt_step(self, field: LocalField, t: Array, y: Array, h: Array) -> Attempt:
        new_y, slope, terms = self._compute_stages(field, t, y, h)
        fifth_order, third_order = (
            np.abs(weights @ terms[1:])[: y.size].reshape(y.shape)
            for weights in self._error_weights
        )
        error = fifth_order * (fifth_order / (fifth_order + third_order + TINY))
        # In one component, the fifth-order estimate may vanish by chance although the step is poor.
        # A component that starts from 0 is exempt, since shorter steps do not reduce this fraction.
        change = np.abs(new_y - y) + np.abs(h * slope) + third_order + TINY
        fraction = third_order / change * (y != 0)
        error = np.maximum(error, _SQUARED_ERROR_FACTOR * third_order * fraction)
        return Attempt(new_y, slope, error, lambda slope_error: h * np.abs(slope_error))

    def _compute_stages(
        self, field: LocalField, t: Array, y: Array, h: Array
    ) -> tuple[Array, Array, Array]:
        """Return the new state, the initial slope, and the terms of the weighted sums."""
        xp = field.xp
        shape = y.shape
        size = shape[0] * shape[1]
        times = field.clamp_times(t + xp.asarray(self._nodes) * h)
        terms = xp.empty((len(times) + 1, size + -size % _ROW_ALIGNMENT), dtype=y.dtype)
        terms[:, size:] = 0
        rows = terms[:, :size].reshape(-1, *shape)
        rows[0] = y
        state = y * 1
        for index, weights in enumerate(self._weights[xp], 1):
            slope = field.evaluate(times[index - 1], state)
            if index == 1:
                initial_slope = slope
            rows[index] = h * slope
            state = (weights @ terms[: index + 1])[:size].reshape(shape)
        return state, initial_slope, terms


class ImplicitMethod:
    """The Radau IIA method of order 5, for stiff systems (Hairer and Wanner 1996, IV.8).

    It takes a fixed number of simplified Newton iterations, and counts their remainder as an
    error, so a step that does not converge is rejected.
    """

    error_order = 4

    def __init__(self) -> None:
        self._nodes = np.array([[(4 - 6**0.5) / 10], [(4 + 6**0.5) / 10], [1]])
        powers = np.arange(1, 4)
        monomials = self._nodes**powers
        self._matrix = monomials / powers @ np.linalg.inv(monomials / self._nodes)
        eigenvalues, vectors = np.linalg.eig(self._matrix)
        # The real eigenvalue, and one of the conjugate pair, which also stands for the other.
        indices = eigenvalues.imag.argsort()[1:]
        self._eigenvalues = eigenvalues[indices, None, None, None]
        self._to_eigenbasis = np.linalg.inv(vectors)[indices]
        self._from_eigenbasis = vectors[:, indices] * [1, 2]
        #: They give h times the initial slope of the collocation polynomial.
        self._slope_weights = np.linalg.inv(monomials)[:1]

    def take_step(self, field: LocalField, t: Array, y: Array, h: Array) -> Array:
        inverses = self._invert_matrices(field, t, y, h)[1]
        return y + self._solve_stages(field, t, y, h, inverses)[0][-1]

    def attempt_step(self, field: LocalField, t: Array, y: Array, h: Array) -> Attempt:
        slope, inverses = self._invert_matrices(field, t, y, h)
        increments, corrections = self._solve_stages(field, t, y, h, inverses)
        # Further corrections would form a geometric series, unless they are rounding errors.
        previous, last = (np.abs(correction).max(0) for correction in corrections[-2:])
        contraction = np.fmax(1 - last / previous, _MIN_CONTRACTION)
        newton_error = (last - _NEWTON_ROUNDING_FACTOR * field.epsilon * np.abs(y)).clip(0)
        damping = (self._eigenvalues[0] * inverses[0]).real

        def propagate(increment_error: np.ndarray) -> np.ndarray:
            return np.abs((damping * increment_error).sum(1))

        defect = h * slope - _combine_stages(np, self._slope_weights, increments)[0]
        error = _RADAU_ERROR_FACTOR * propagate(defect) + newton_error / contraction
        return Attempt(y + increments[-1], slope, error, lambda change: propagate(h * change))

    @torch.no_grad()
    def _invert_matrices(
        self, field: LocalField, t: Array, y: Array, h: Array
    ) -> tuple[Array, Array]:
        """Return the slope, and (I - h λ J)⁻¹ for both eigenvalues λ, (2, K, K, M)."""
        slope, jacobian, scale = compute_scaled_jacobian(field, t, y, h)
        matrices = np.eye(len(y)) - self._eigenvalues * jacobian
        # Unlike NumPy's inverse, this does not raise an error for a singular matrix.
        inverses = torch.linalg.inv_ex(torch.from_numpy(matrices)).inverse.numpy()
        inverses = np.ascontiguousarray(np.moveaxis(inverses, 1, 3)) * (scale[:, None] / scale)
        return slope, field.xp.asarray(inverses)

    def _solve_stages(
        self, field: LocalField, t: Array, y: Array, h: Array, inverses: Array
    ) -> tuple[Array, list[Array]]:
        """Return the stages' differences from `y`, and each Newton correction, (3, K, M) each."""
        xp = field.xp
        times = field.clamp_times(t + xp.asarray(self._nodes) * h)
        increments = xp.zeros((3, *y.shape), dtype=y.dtype)
        corrections = []
        for _ in range(_NEWTON_ITERATION_COUNT):
            slopes = xp.stack([field.evaluate(times[i], y + increments[i]) for i in range(3)])
            residual = h * _combine_stages(xp, self._matrix, slopes) - increments
            transformed = _combine_stages(xp, self._to_eigenbasis, residual)
            solved = (inverses * transformed[:, None]).sum(2)
            corrections.append(_combine_stages(xp, self._from_eigenbasis, solved).real)
            increments = increments + corrections[-1]
        return increments, corrections


def compute_scaled_jacobian(
    field: LocalField, t: Array, y: Array, h: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute h times the Jacobian by finite differences, with each component in its own units.

    Returns:
        The slope, (K, M), the matrices, (M, K, K), and the components' units, (K, M).
    """

    def evaluate(state: np.ndarray) -> np.ndarray:
        return _to_array(field.evaluate(field.clamp_times(t), field.xp.asarray(state)))

    y = _to_array(y)
    h = _to_array(h)
    slope = evaluate(y.copy())
    scale = np.maximum(np.abs(y), h * np.abs(slope))
    scale += NEGLIGIBLE_FRACTION * scale.max(0) + TINY
    relative_step = field.epsilon**0.5
    columns = [evaluate(y + unit[:, None] * relative_step * scale) for unit in np.eye(len(y))]
    jacobian = (np.array(columns) - slope) / scale * (h / relative_step)
    return slope, np.where(np.isfinite(jacobian), jacobian, 0.0).T, scale


def _to_array(values: Array) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def _combine_stages(xp: ModuleType, weights: np.ndarray, stages: Array) -> Array:
    """Multiply (R, S) `weights` by (S, K, M) `stages`."""
    return (xp.asarray(weights[..., None, None]) * stages).sum(1)
