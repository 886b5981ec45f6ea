"""The acceptance of steps, and the choice of their sizes and methods."""

from dataclasses import dataclass

import numpy as np

from .methods import NEGLIGIBLE_FRACTION, TINY, Attempt, LocalField, compute_scaled_jacobian
from .probing import perturb_state

_EPSILON = float(np.finfo(float).eps)
#: The smallest step, relative to the time. The stages of a much smaller one would coincide.
_MIN_RELATIVE_STEP = 1024 * _EPSILON
_SAFETY_FACTOR = 0.7
_MIN_STEP_FACTOR = 0.2
_MAX_STEP_FACTOR = 10.0
_DEFAULT_FIRST_STEP = 1e-6
#: The first step changes no nonzero component by more than this fraction.
_FIRST_STEP_CHANGE = 0.1
#: From this step on, the tolerance includes rounding errors, at the cost of one more slope. They
#: dominate a component whose slope is a difference of nearly equal terms.
_FIRST_ROUNDING_STEP = 128
#: The rounding error of a state, in units of the dtype's epsilon.
_ROUNDING_FACTOR = 8
#: From this step on, errors below `_PEAK_FRACTION` of a component's peak are tolerated. A slope
#: such as 1 - exp(-y) has rounding errors that do not shrink with y.
_FIRST_RELAXED_STEP = 1024
_PEAK_FRACTION = 1e-14
_MAX_FORCED_STEPS = _FIRST_ROUNDING_STEP + 32
#: A component is at a singularity if its slope would cover this multiple of its peak in the time
#: that has elapsed.
_SINGULAR_SLOPE_FACTOR = 1e5
#: A sample is stiff if its steps exceed this multiple of its shortest time constant.
_STIFFNESS_THRESHOLD = 2.0
#: A step that exceeds a time constant by this factor indicates a slope without a derivative.
_MAX_SMOOTH_STIFFNESS = 1e12


@dataclass(frozen=True)
class StepControl:
    """The tolerances and limits of `solve_ode`, with `atol` as (K, 1), or None if automatic.

    `may_have_pulses` is whether the slope may change with t between the listed switches.
    """

    rtol: float
    atol: np.ndarray | None
    max_step_size: float
    max_steps: int
    may_have_pulses: bool = True

    def compute_error_ratio(
        self,
        field: LocalField,
        t: np.ndarray,
        y: np.ndarray,
        peak: np.ndarray,
        attempt: Attempt,
        step_index: int,
    ) -> np.ndarray:
        """Return the largest ratio of a component's error to its tolerance, (M,).

        Args:
            field: The equations.
            t: The times at the start of the step, (M,).
            y: The states at its start, (K, M).
            peak: The largest magnitude that each component has had, (K, M).
            attempt: The step. The ratio is NaN if its result is not finite.
            step_index: The number of earlier attempts.
        """
        magnitude = np.maximum(np.abs(y), np.abs(attempt.y))
        tolerance = self.rtol * magnitude
        if self.atol is None:
            tolerance += NEGLIGIBLE_FRACTION * np.maximum(peak, magnitude).max(0) + TINY
            if step_index >= _FIRST_RELAXED_STEP:
                tolerance += _PEAK_FRACTION * peak
        else:
            tolerance += self.atol + TINY
        if step_index >= _FIRST_ROUNDING_STEP:
            tolerance += _estimate_rounding_error(field, t, y, attempt)
        return (attempt.error / tolerance + 0 * tolerance).max(0)  # 0 * inf is NaN.


def _estimate_rounding_error(
    field: LocalField, t: np.ndarray, y: np.ndarray, attempt: Attempt
) -> np.ndarray:
    """Return the part of the attempt's error that rounding of `t` and `y` may explain, (K, M)."""
    perturbed = perturb_state(y, _ROUNDING_FACTOR * field.epsilon)
    slope_error = field.evaluate(field.clamp_times(t), perturbed) - attempt.slope
    time_error = attempt.slope * (_EPSILON * t)
    return np.fmax(attempt.propagate(slope_error), np.abs(time_error))


def select_first_step(y: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Return the sizes of the first steps, (M,), from (K, M) states and slopes."""
    rate = np.where(y != 0, np.abs(slope / y), 0.0).max(0)
    # A state near an equilibrium says nothing about the time scale, so the step is bounded.
    step = (_FIRST_STEP_CHANGE / rate).clip(TINY, 1.0)
    return np.where(rate > _DEFAULT_FIRST_STEP, step, _DEFAULT_FIRST_STEP)


def compute_min_step(t: np.ndarray, first_step: np.ndarray) -> np.ndarray:
    """Return the smallest step sizes at times `t`, (M,)."""
    return _MIN_RELATIVE_STEP * (np.abs(t) + first_step)


def compute_step_factor(error_ratio: np.ndarray, error_order: int) -> np.ndarray:
    """Return the factor for the next step size. It is smallest if `error_ratio` is NaN."""
    factor = _SAFETY_FACTOR * error_ratio ** (-1 / error_order)
    return np.minimum(np.fmax(factor, _MIN_STEP_FACTOR), _MAX_STEP_FACTOR)


def flag_forcible_steps(
    attempt: Attempt, elapsed: np.ndarray, peak: np.ndarray, forced_count: np.ndarray
) -> np.ndarray:
    """Flag the steps of the smallest size that may be accepted in spite of their error, (M,).

    No step across a jump of the slope meets a relative tolerance if a component starts from 0.
    Such a jump is crossed by force, but a singularity is not.

    Args:
        attempt: The step.
        elapsed: The time since the start of the integration, (M,).
        peak: The largest magnitude that each component has had, (K, M).
        forced_count: The number of consecutive steps that were forced before, (M,).
    """
    is_steep = elapsed * np.abs(attempt.slope) > _SINGULAR_SLOPE_FACTOR * peak
    is_singular = (is_steep & (peak > 0)).any(0)
    is_allowed = np.where(forced_count == 0, ~is_singular, forced_count < _MAX_FORCED_STEPS)
    return is_allowed & np.isfinite(attempt.y).all(0)


def limit_stationary_steps(
    field: LocalField, t: np.ndarray, y: np.ndarray, h: np.ndarray, is_stationary: np.ndarray
) -> np.ndarray:
    """Limit `h`, (M,), to the shortest time constant of the (K, M) `is_stationary` components.

    A component at an equilibrium has no error at any step size. Its derivatives need not be at an
    equilibrium, and longer explicit steps would make them diverge.
    """
    mask = is_stationary.T
    jacobian = compute_scaled_jacobian(field, t, y, h)[1] * (mask[:, None] & mask[:, :, None])
    stiffness = np.abs(jacobian).sum(2).max(1)  # This upper bound is cheaper than the eigenvalues.
    is_large = stiffness > 1
    stiffness[is_large] = _compute_spectral_radius(jacobian[is_large])
    return h / np.where(stiffness < _MAX_SMOOTH_STIFFNESS, stiffness.clip(1), 1)


def flag_stiff_samples(
    field: LocalField, t: np.ndarray, y: np.ndarray, h: np.ndarray
) -> np.ndarray:
    """Flag the samples for which stability would limit explicit steps of size `h`, (M,)."""
    jacobian = compute_scaled_jacobian(field, t, y, h)[1]
    return _compute_spectral_radius(jacobian) > _STIFFNESS_THRESHOLD


def _compute_spectral_radius(matrices: np.ndarray) -> np.ndarray:
    return np.abs(np.linalg.eigvals(matrices)).max(1)
