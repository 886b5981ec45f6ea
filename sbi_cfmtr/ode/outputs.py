"""The states at the requested times, and their gradients, from the steps of an integration.

A requested time is reached by one further step from the start of the step that contains it. Its
state is therefore as accurate as any other, and does not depend on the other times.
"""

from collections.abc import Iterable
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from .integration import MAX_STEP_ELEMENTS, Round
from .methods import Equations
from .vector_field import Array

#: Up to this many components, the Jacobians of all steps of a round are computed at once.
_MAX_JACOBIAN_SIZE = 8


class _Records:
    """The R states of one round with S attempts and M samples, in the order of the attempts.

    Attributes:
        samples: The index in the batch of each record, (R,).
        segments: The segment of each record, (R,).
        t: The times, (R,).
        y: The states, (K, R).
        rows: The index among the M samples of each record, (R,).
        columns: The number of attempts before each record, (R,).
        indices: The record of each sample after each number of attempts, (M, S + 1), or -1.
    """

    def __init__(self, completed: Round) -> None:
        history = completed.history
        self._round = completed
        self.samples, self.segments, self.t, self.y = (
            np.concatenate(values, -1) for values in zip(*(s[:4] for s in history), strict=True)
        )
        first_samples = history[0].samples
        rows_by_sample = np.empty(first_samples[-1] + 1, dtype=int)
        rows_by_sample[first_samples] = np.arange(len(first_samples))
        self.rows = rows_by_sample[self.samples]
        self.columns = np.repeat(np.arange(len(history)), [len(state.t) for state in history])
        self.indices = np.full((len(first_samples), len(history)), -1)
        self.indices[self.rows, self.columns] = np.arange(len(self.t))

    def locate_times(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices of the (B, N) `times` that this round has passed, and the last
        record at or before each."""
        samples = self._round.history[0].samples
        grid = np.append(self.t, np.inf)[self.indices]
        reached = self.t[self.indices.max(1)]
        # The next round begins at the time that an unfinished sample has reached.
        is_finished = ~np.isin(samples, self._round.unfinished.samples, kind="table")
        reached = np.where(is_finished, np.nextafter(reached, np.inf), reached)
        times = times[samples]
        time_indices, rows = ((times >= grid[:, :1]) & (times < reached[:, None])).T.nonzero()
        counts = torch.searchsorted(torch.from_numpy(grid), torch.from_numpy(times), right=True)
        starts = self.indices[rows, counts.numpy()[rows, time_indices] - 1]
        return samples[rows] * times.shape[1] + time_indices, starts

    def find_accepted_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the records at the start and at the end of each accepted step."""
        ends = self.columns.nonzero()[0]
        starts = self.indices[self.rows[ends], self.columns[ends] - 1]
        is_accepted = (self.t[ends] > self.t[starts]) | (
            self.segments[ends] > self.segments[starts]
        )
        return starts[is_accepted], ends[is_accepted]


def compute_states(equations: Equations, rounds: Iterable[Round], times: Tensor) -> Tensor:
    """Return the (K, B · N) states at (B, N) `times`, with NaN at those that are not reached."""
    time_array = times.numpy(force=True)
    states = np.full((len(equations.field.initial_slope), times.numel()), np.nan)
    for completed in rounds:
        records = _Records(completed)
        outputs, starts = records.locate_times(time_array)
        offsets = time_array.take(outputs) - records.t[starts]
        is_recorded = offsets == 0  # The slope may be undefined after an event at such a time.
        states[:, outputs[is_recorded]] = records.y[:, starts[is_recorded]]
        outputs, starts, offsets = (item[~is_recorded] for item in (outputs, starts, offsets))
        chunk_size = max(1, MAX_STEP_ELEMENTS // len(states))
        for first in range(0, len(outputs), chunk_size):
            chunk = slice(first, first + chunk_size)
            indices = starts[chunk]
            y = records.y.take(indices, 1)
            states[:, outputs[chunk]] = _take_steps(
                equations, completed, records, indices, records.t[indices], y, offsets[chunk], np
            )
    return torch.from_numpy(states)


def compute_differentiable_states(
    equations: Equations, rounds: Iterable[Round], times: Tensor, initial_state: Tensor
) -> Tensor:
    """Return the same as `compute_states`, by repeating the accepted steps in torch.

    A rejected step may overflow, and would make the gradient NaN even if its result is unused.
    """
    current = initial_state
    # The sum keeps the result in the autograd graph even if every sample fails.
    states = torch.full((len(current), times.numel()), torch.nan, dtype=torch.float64)
    states = states + equations.field.initial_slope[:0].sum() + current[:0].sum()
    for completed in rounds:
        records = _Records(completed)
        samples = torch.from_numpy(completed.history[0].samples)
        # The times of all steps move with the start of their segment.
        anchors = equations.schedule.starts[records.samples, records.segments]
        t = torch.from_numpy(records.t) + (anchors - anchors.detach())
        path = _repeat_steps(equations, completed, records, t, current[:, samples])
        current = current.index_copy(1, samples, path[-1])
        outputs, starts = records.locate_times(times.numpy(force=True))
        y = path[records.columns[starts], :, records.rows[starts]].T
        offsets = times.flatten()[outputs] - t[starts]
        moved = (offsets != 0).logical_or(torch.tensor(offsets.requires_grad)).nonzero()[:, 0]
        if len(moved):
            starts = starts[moved.numpy()]
            arguments = (starts, t[starts], y[:, moved], offsets[moved], torch)
            y = y.index_copy(1, moved, _take_steps(equations, completed, records, *arguments))
        states = states.index_copy(1, torch.from_numpy(outputs), y)
    if states.requires_grad:
        states.register_hook(_reject_second_derivatives)
    return states


def _take_steps(
    equations: Equations,
    completed: Round,
    records: _Records,
    starts: np.ndarray,
    t: Array,
    y: Array,
    h: Array,
    xp: ModuleType,
) -> Array:
    field = equations.select(records.samples[starts], records.segments[starts], xp)
    return completed.method.take_step(field, t, y, h)


def _repeat_steps(
    equations: Equations, completed: Round, records: _Records, t: Tensor, y: Tensor
) -> Tensor:
    """Return the differentiable states after each attempt, (S + 1, K, M), from (K, M) `y`."""
    starts, ends = records.find_accepted_steps()

    def take_steps(selection: np.ndarray | slice, y: Tensor) -> Tensor:
        start = starts[selection]
        end = ends[selection]
        new_y = _take_steps(
            equations, completed, records, start, t[start], y, t[end] - t[start], torch
        )
        events = (records.segments[end] > records.segments[start]).nonzero()[0]
        amounts = equations.schedule.amounts[
            :, records.samples[start[events]], records.segments[start[events]]
        ]
        return new_y.index_add(1, torch.from_numpy(events), amounts)

    path = [y]
    columns = records.columns[starts]
    rows = torch.from_numpy(records.rows[starts])
    attempt_count = len(completed.history) - 1
    if len(y) > _MAX_JACOBIAN_SIZE or not (equations.field.accepts_subsets and len(starts)):
        for column in range(attempt_count):
            selection = (columns == column).nonzero()[0]
            if len(selection):
                y = y.index_copy(1, rows[selection], take_steps(selection, y[:, rows[selection]]))
            path.append(y)
        return torch.stack(path)

    # All steps are taken at once from their recorded states, and linked by their Jacobians. The
    # graph then has a few nodes for each step, instead of several hundred.
    recorded = torch.from_numpy(records.y.take(starts, 1)).requires_grad_()
    new_y = take_steps(slice(None), recorded)
    identity = torch.eye(len(y), dtype=y.dtype)[..., None]
    jacobians = identity.repeat(attempt_count, 1, 1, y.shape[1])
    for index, unit in enumerate(identity):
        (gradient,) = torch.autograd.grad(new_y, recorded, unit.expand_as(new_y), retain_graph=True)
        jacobians[columns, index, :, rows] = gradient.T
    changes = y.new_zeros(attempt_count, *y.shape)
    changes[columns, :, rows] = (new_y - new_y.detach()).T
    path = [y - y.detach()]
    for jacobian, change in zip(jacobians, changes, strict=True):
        path.append((jacobian * path[-1]).sum(1) + change)
    # A finished sample has the index -1, and no later state of it is used.
    values = torch.from_numpy(records.y[:, records.indices.T]).transpose(0, 1)
    return values + torch.stack(path)


def _reject_second_derivatives(gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("solve_ode has only first derivatives; got create_graph=True.")
