"""The stepping loop, in which each sample has its own time, step size and method."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..numerics.errors import emit_warning
from .methods import Equations, ExplicitMethod, ImplicitMethod, LocalField, Method
from .step_control import (
    StepControl,
    compute_min_step,
    compute_step_factor,
    flag_forcible_steps,
    flag_stiff_samples,
    limit_stationary_steps,
    select_first_step,
)

#: After each round of this many steps, the methods are chosen anew.
_STEPS_PER_ROUND = 64
#: Until this step, the explicit method is cheaper even for a stiff system.
_MIN_EXPLICIT_STEPS = 128
#: A sample is at a singularity if this many steps advance its time by less than this fraction.
_STALL_STEP_COUNT = 1024
_MIN_RELATIVE_PROGRESS = 1e-8
#: If the slope depends on t, a step spans at most this fraction of the elapsed time. Otherwise the
#: steps on a flat solution would grow until a wide pulse fits between two stages.
_MAX_ELAPSED_FRACTION = 0.5
#: The largest number of state elements in one step. It keeps the stages in the CPU's cache.
MAX_STEP_ELEMENTS = 1 << 14

_EXPLICIT_METHOD = ExplicitMethod()
_IMPLICIT_METHOD = ImplicitMethod()


class State(NamedTuple):
    """The progress of M samples. The last axis of each array has length M.

    Attributes:
        samples: The indices in the batch, in ascending order.
        segments: The indices of the current segments of the schedule.
        t: The current times.
        y: The current states.
        h: The sizes of the next steps.
        peak: The largest magnitude that each component has had.
        forced_count: The number of consecutive steps that were accepted by force.
    """

    samples: np.ndarray
    segments: np.ndarray
    t: np.ndarray
    y: np.ndarray
    h: np.ndarray
    peak: np.ndarray
    forced_count: np.ndarray

    def select(self, indices: np.ndarray) -> "State":
        """Return the samples at `indices`."""
        return State(*[values.take(indices, -1) for values in self])


class Round(NamedTuple):
    """Consecutive steps of a group of samples with one method.

    Attributes:
        method: The method.
        history: The initial state, and that after each attempt. Finished samples drop out.
        unfinished: The final state of the samples that continue in another round.
    """

    method: Method
    history: list[State]
    unfinished: State


class _Context(NamedTuple):
    """What stays constant for M samples within their segments."""

    field: LocalField
    segment_end: np.ndarray
    last_time: np.ndarray
    first_step: np.ndarray


class Integrator:
    """Integrates each sample until it fails or has passed its last time, which shortens no step.

    Args:
        equations: The right-hand side and the schedule.
        t: The initial times, (B,).
        y: The initial states, (K, B).
        last_times: The last time at which each sample is required, (B,), or -inf for none.
        control: The tolerances and limits.
        needs_gradient: Whether the steps must also be accurate for the derivatives.
    """

    def __init__(
        self,
        equations: Equations,
        t: np.ndarray,
        y: np.ndarray,
        last_times: np.ndarray,
        control: StepControl,
        *,
        needs_gradient: bool,
    ) -> None:
        self._equations = equations
        self._initial_times = t
        self._last_times = last_times
        self._control = control
        self._needs_gradient = needs_gradient
        self._amounts = equations.schedule.amounts.numpy(force=True)
        slope = equations.field.initial_slope.numpy(force=True)
        self._first_steps = select_first_step(y, slope)
        #: The index of the last step that each sample may take in its current segment.
        self._last_steps = np.full(len(t), control.max_steps - 1)
        segments = equations.schedule.first_segments
        state = State(np.arange(len(t)), segments, t, y, self._first_steps, np.abs(y), 0 * segments)
        is_valid = np.isfinite(y + slope).all(0) & np.isfinite(last_times)
        self._initial_state = state.select(is_valid.nonzero()[0])

    def iterate_rounds(self) -> Iterator[Round]:
        """Yield the rounds in order, until all samples have finished or failed."""
        state = self._initial_state
        max_steps = self._control.max_steps * self._equations.schedule.ends.shape[1]
        earlier_times = np.full_like(self._initial_times, -np.inf)
        for first_index in range(0, max_steps, _STEPS_PER_ROUND):
            if first_index % _STALL_STEP_COUNT == 0:
                progress = state.t - earlier_times[state.samples]
                elapsed = state.t - self._initial_times[state.samples]
                earlier_times[state.samples] = state.t
                state = state.select((progress >= _MIN_RELATIVE_PROGRESS * elapsed).nonzero()[0])
            if not len(state.samples):
                return
            steps = range(first_index, first_index + _STEPS_PER_ROUND)
            remainders = []
            for method, group in self._group_by_method(state, first_index):
                completed = self._run_round(method, group, steps)
                remainders.append(completed.unfinished)
                yield completed
            state = _concatenate_states(remainders)
            state = state.select(state.samples.argsort())

    def _group_by_method(self, state: State, step_index: int) -> Iterator[tuple[Method, State]]:
        group_count = min(1 + state.y.size // MAX_STEP_ELEMENTS, len(state.t))
        for indices in np.array_split(np.arange(len(state.t)), group_count):
            group = state.select(indices)
            if step_index < _MIN_EXPLICIT_STEPS:
                yield _EXPLICIT_METHOD, group
                continue
            field = self._equations.select(group.samples, group.segments)
            is_stiff = flag_stiff_samples(field, group.t, group.y, group.h)
            if not is_stiff.all():
                yield _EXPLICIT_METHOD, state.select(indices[~is_stiff])
            if is_stiff.any():
                yield _IMPLICIT_METHOD, state.select(indices[is_stiff])

    def _run_round(self, method: Method, state: State, steps: range) -> Round:
        history = [state]
        context = self._create_context(state)
        for step_index in steps:
            previous_segments = state.segments
            state, is_failed = self._advance(method, state, context, step_index)
            history.append(state)
            if state.segments is not previous_segments:
                context = self._create_context(state)
            is_done = (state.t >= context.last_time) & (context.segment_end > context.last_time)
            is_done |= is_failed
            if step_index >= self._control.max_steps - 1:
                is_done |= self._flag_exhausted_samples(state.samples, step_index, ~is_done)
            if np.count_nonzero(is_done):
                state = state.select((~is_done).nonzero()[0])
                if not len(state.samples):
                    break
                context = self._create_context(state)
        return Round(method, history, state)

    def _advance(
        self, method: Method, state: State, context: _Context, step_index: int
    ) -> tuple[State, np.ndarray]:
        """Attempt one step, and return the new state and the (M,) flags of failed samples."""
        samples, segments, t, y, _, peak, forced_count = state
        min_step = compute_min_step(t, context.first_step)
        proposed = np.maximum(self._limit_steps(method, state, context), min_step)
        new_t = np.minimum(t + proposed, context.segment_end)
        h = new_t - t
        attempt = method.attempt_step(context.field, t, y, h)
        ratio = self._control.compute_error_ratio(context.field, t, y, peak, attempt, step_index)
        next_h = h * compute_step_factor(ratio, method.error_order)
        is_rejected = ~(ratio <= 1)
        is_failed = is_rejected
        forced_count = forced_count * is_rejected
        new_y = attempt.y
        if np.count_nonzero(is_rejected):
            is_failed = is_rejected & (proposed == min_step)
            if np.count_nonzero(is_failed):
                elapsed = t - self._initial_times[samples]
                is_forced = is_failed & flag_forcible_steps(attempt, elapsed, peak, forced_count)
                forced_count = forced_count + is_forced
                is_rejected &= ~is_forced
                is_failed &= ~is_forced
            # The slope may be undefined after the last time, which a step must then hit exactly.
            np.minimum(next_h, context.last_time - t, out=next_h, where=np.isnan(ratio))
            np.copyto(new_t, t, where=is_rejected)
            np.copyto(new_y, y, where=is_rejected)
        is_at_event = (new_t == context.segment_end) & ~is_rejected
        if np.count_nonzero(is_at_event):
            new_y[:, is_at_event] += self._amounts[:, samples[is_at_event], segments[is_at_event]]
            segments = segments + is_at_event
            self._last_steps[samples[is_at_event]] = step_index + self._control.max_steps
            next_h = np.where(is_at_event, proposed, next_h)  # The event has shortened this step.
        peak = np.maximum(peak, np.abs(new_y))
        return State(samples, segments, new_t, new_y, next_h, peak, forced_count), is_failed

    def _limit_steps(self, method: Method, state: State, context: _Context) -> np.ndarray:
        """Return `state.h` within the limits that do not follow from the error estimate."""
        samples, segments, t, y, h = state[:5]
        h = np.minimum(h, self._control.max_step_size)
        if self._control.may_have_pulses:
            elapsed = t - self._initial_times[samples]
            h = np.minimum(h, context.first_step + _MAX_ELAPSED_FRACTION * elapsed)
        if self._needs_gradient and method is _EXPLICIT_METHOD:
            slope = context.field.evaluate(context.field.clamp_times(t), y.copy())
            is_stationary = h * np.abs(slope) <= self._control.rtol * np.abs(y)
            if len(indices := is_stationary.any(0).nonzero()[0]):
                field = self._equations.select(samples[indices], segments[indices])
                arrays = (item.take(indices, -1) for item in (t, y, h, is_stationary))
                h[indices] = limit_stationary_steps(field, *arrays)
        return h

    def _flag_exhausted_samples(
        self, samples: np.ndarray, step_index: int, is_running: np.ndarray
    ) -> np.ndarray:
        """Flag the running `samples` that have reached the step limit, and warn if any has."""
        is_exhausted = is_running & (self._last_steps[samples] <= step_index)
        if is_exhausted.any():
            emit_warning(
                f"solve_ode reached max_steps={self._control.max_steps:,} for some samples, whose "
                "later states are NaN. If their parameters are plausible, increase `max_steps`, or "
                "list the jumps of `rhs` in `switch_times`."
            )
        return is_exhausted

    def _create_context(self, state: State) -> _Context:
        return _Context(
            self._equations.select(state.samples, state.segments),
            self._equations.schedule.ends[state.samples, state.segments],
            self._last_times[state.samples],
            self._first_steps[state.samples],
        )


def _concatenate_states(states: Sequence[State]) -> State:
    return State(*(np.concatenate(values, -1) for values in zip(*states, strict=True)))
