"""Checks of the number of simulations, and of the row independence that row pools require."""

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.validation import parse_count
from ..parallel import WorkerFailure
from ..problem.design_patterns import sample_subsets
from ..problem.inverse_problem import InverseProblem
from .jobs import SimulationPool, create_job, run_probes
from .model_comparison import compute_tolerance
from .results import SimulationBatch

_MAX_ELEMENT_COUNT = 2_000_000_000
_INDEPENDENCE_PROBE_COUNT = 2
_INDEPENDENCE_RELATIVE_TOLERANCE = 0.02


def check_simulation_count(task: InverseProblem, num_simulations: int) -> None:
    """Raise a `ValueError` unless `num_simulations` is a positive integer that fits in memory."""
    column_count = len(task.design_names) + (len(task.measured_names) if task.measured_names else 1)
    elements_per_simulation = task.pool_size * column_count + len(task.parameter_names)
    max_count = _MAX_ELEMENT_COUNT // elements_per_simulation
    parse_count(num_simulations, "num_simulations", 1, max_count)


def check_row_independence(
    task: InverseProblem, batch: SimulationBatch, pool: SimulationPool
) -> None:
    """Check that `forward` is deterministic, and that a row's value ignores the other rows.

    Otherwise, subsets of its row pools would not be the sets that an experiment produces. The
    check repeats two simulations of `batch` at random subsets of their rows.

    Raises:
        ValueError: If a subset has other values than in `batch`, or raises an exception.
    """
    indices = batch.valid_indices[:_INDEPENDENCE_PROBE_COUNT]
    if not task.has_likelihood or not len(indices):
        return
    pool_size = batch.designs.shape[1]
    min_row_count, max_row_count = task.num_rows
    subset_size = min(pool_size, max(min_row_count, min(max_row_count, pool_size // 2)))
    rows = sample_subsets(len(indices), pool_size, subset_size, RandomStream(0))
    selection = (indices[:, None], rows.to(indices.device))
    subsets = SimulationBatch.create_unsolved(batch.theta[indices], batch.designs[selection])
    (outcome,) = run_probes(pool, [create_job(task, subsets, seed=1)])
    if isinstance(outcome, WorkerFailure):
        return
    values = batch.values[indices].cpu()
    # A float64 task may have values with a large offset, which a relative tolerance would include.
    tolerance = compute_tolerance(
        values, _INDEPENDENCE_RELATIVE_TOLERANCE, ignores_offset=values.dtype == torch.float64
    )
    expected = batch.values[selection].cpu()
    if isinstance(outcome, Tensor) and ((outcome - expected).abs() <= tolerance).all():
        return
    cause = f" For a subset of rows it raised {outcome}" if isinstance(outcome, str) else ""
    raise ValueError(
        "`forward` must return the same value for a row whichever other rows are in the design, "
        "in any order. Sort times inside it and undo the sort, and pass a random model as "
        f"`simulator`.{cause}"
    )
