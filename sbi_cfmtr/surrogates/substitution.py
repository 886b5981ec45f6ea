"""The substitution of a surrogate for a task's forward model, and the decision to make it."""

import logging
import time
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..problem.forward_model import ForwardModel
from ..problem.inverse_problem import InverseProblem
from .error import estimate_squared_errors
from .forward_surrogate import ForwardSurrogate

logger = logging.getLogger(__name__)

#: A surrogate saves time from about 0.2 ms for each solve. The margin keeps the choice stable.
MIN_EXPENSIVE_SECONDS = 0.002
#: A surrogate's cost grows with the number of rows, at about a third of this rate.
_MIN_EXPENSIVE_SECONDS_PER_ROW = 1e-5
#: A call that takes this long is timed once, and with no larger batch.
_MAX_TIMING_SECONDS = 2.0
_TIMING_BATCH_SIZES = (2, 8, 32, 128, 512)
#: A call's fixed cost alone gives successive times for each solve a ratio of 0.25, and a busy
#: machine can double that.
_SETTLED_TIME_RATIO = 0.75
_PROBE_COUNT = 16
#: The accepted root-mean-square error is this multiple of the surrogate's held-out error, within
#: these limits in noise sds. A single cell may exceed it by the same factor.
_ERROR_MARGIN = 3.0
_MIN_ERROR_LIMIT = 0.2
_MAX_ERROR_LIMIT = 0.5

#: The results of `is_expensive`, by model and row count.
_cost_decisions: WeakKeyDictionary[ForwardModel, dict[int, bool]] = WeakKeyDictionary()


class _SurrogateModel:
    """A `ForwardModel` that evaluates a surrogate."""

    def __init__(self, surrogate: ForwardSurrogate) -> None:
        self.surrogate = surrogate
        self.solve_count = 0

    def __call__(self, theta: Tensor, design: Tensor) -> Tensor:
        self.solve_count += len(theta)
        return self.surrogate(theta, design)


def substitute_surrogate(task: InverseProblem, surrogate: ForwardSurrogate) -> InverseProblem:
    """Return a copy of `task` whose forward model is `surrogate`. It never calls the true model.

    Raises:
        ValueError: If the task has no likelihood.
    """
    task.check_likelihood()
    return task.replace_model(_SurrogateModel(surrogate))


def get_surrogate(task: InverseProblem) -> ForwardSurrogate | None:
    """Return the surrogate that `substitute_surrogate` has made the model of `task`, or None."""
    return task.forward_model.surrogate if isinstance(task.forward_model, _SurrogateModel) else None


def is_substitute(task: InverseProblem) -> bool:
    """Return whether `task` is a result of `substitute_surrogate`."""
    return get_surrogate(task) is not None


@torch.no_grad()
def select_model(
    task: InverseProblem,
    surrogate: ForwardSurrogate | None,
    theta: Tensor,
    design: Tensor,
    *,
    force: bool = False,
) -> InverseProblem:
    """Return `task` with `surrogate` as its model if that is faster and accurate, or else `task`.

    Up to 16 true solves confirm the surrogate, since `forward` may have changed after the training,
    and the surrogate may be poor at `theta`.

    Args:
        task: The inverse problem.
        surrogate: A learned model of the task's `forward`, or None.
        theta: The draws at which the result will be evaluated, (B, D).
        design: One design for all draws, (N, E), or one for each, (B, N, E).
        force: Whether to use an accurate surrogate even if solves are cheap.
    """
    if surrogate is None or not task.has_likelihood or not surrogate.covers_design(design):
        return task
    if not (force or is_expensive(task, design)):
        return task
    substitute = substitute_surrogate(task, surrogate)
    indices = torch.linspace(0, len(theta) - 1, min(len(theta), _PROBE_COUNT)).long()
    design = design.to(theta.device).expand(len(theta), -1, -1)[indices]
    theta = task.parse_theta(theta[indices])
    with RandomStream(0).as_global():
        expected = task.evaluate_model(theta, design)
        predicted = substitute.evaluate_model(theta, design)
    limit = min(max(_ERROR_MARGIN * surrogate.error.rms, _MIN_ERROR_LIMIT), _MAX_ERROR_LIMIT)
    cell_variances = estimate_squared_errors(task, predicted, expected, theta, design).mean(0)
    error = float(cell_variances.mean().relu().sqrt())
    max_error = float(cell_variances.max().relu().sqrt())
    if error <= limit and max_error <= _ERROR_MARGIN * limit:
        return substitute
    logger.info("No surrogate is used: its error is %.2g noise sds, up to %.2g.", error, max_error)
    return task


@torch.no_grad()
def is_expensive(task: InverseProblem, design: Tensor) -> bool:
    """Return whether a solve at `design`, (N, E) or (B, N, E), takes over 2 ms within a batch.

    Beyond 200 rows, the limit grows in proportion to their number, as a surrogate's cost does.
    The first call for a task and a row count times the model, typically with 10 to 100 solves. It
    leaves the global generators unchanged.
    """
    decisions = _cost_decisions.setdefault(task.forward_model, {})
    design = design if design.ndim == 2 else design[0]
    if len(design) not in decisions:
        with RandomStream(0).as_global():
            decisions[len(design)] = _time_against_limit(task, design)
    return decisions[len(design)]


def _time_against_limit(task: InverseProblem, design: Tensor) -> bool:
    """Time growing batches, until a solve is cheap or a call's fixed cost no longer dominates."""
    limit = max(MIN_EXPENSIVE_SECONDS, _MIN_EXPENSIVE_SECONDS_PER_ROW * len(design))
    _time_batch(task, design, _TIMING_BATCH_SIZES[0])  # The first call may compile the model.
    previous_seconds = torch.inf
    for batch_size in _TIMING_BATCH_SIZES:
        call_seconds = _time_batch(task, design, batch_size)
        if batch_size * limit <= call_seconds < _MAX_TIMING_SECONDS:
            # Another process may have interrupted the call.
            call_seconds = min(call_seconds, _time_batch(task, design, batch_size))
        seconds = call_seconds / batch_size
        is_settled = (
            seconds > _SETTLED_TIME_RATIO * previous_seconds or call_seconds >= _MAX_TIMING_SECONDS
        )
        if seconds < limit or is_settled:
            break
        previous_seconds = seconds
    return seconds >= limit


def _time_batch(task: InverseProblem, design: Tensor, batch_size: int) -> float:
    theta = task.sample_prior(batch_size)
    designs = design.to(theta.device).expand(batch_size, -1, -1)
    start_time = time.perf_counter()
    task.evaluate_model(theta, designs)
    return time.perf_counter() - start_time
