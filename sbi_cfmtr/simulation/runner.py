"""Simulation of a task at many parameters, with a model that may raise, hang or crash."""

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from ..monitoring.progress import create_progress_bar
from ..parallel import WorkerFailure, WorkerPool
from ..problem.inverse_problem import InverseProblem
from .generators import seed_all_generators
from .jobs import Job, SimulationPool, run_job, run_probes
from .layout import select_layout
from .results import SimulationBatch
from .scheduler import SimulationRequest, run_requests

_MIN_JOB_COUNT = 16
#: Jobs exceed `_PREFERRED_JOB_SIZE` only if there would otherwise be more than this many.
_PREFERRED_JOB_COUNT = 128
_PREFERRED_JOB_SIZE = 64
_ROW_COUNT_GROUP_COUNT = 256


def create_worker_pool(
    task: InverseProblem,
    num_workers: int = 1,
    timeout: float | None = None,
    *,
    isolated: bool = False,
) -> SimulationPool:
    """Create a pool that runs the jobs of `task`. The other arguments are `WorkerPool`'s."""
    return WorkerPool(partial(run_job, task), num_workers, timeout, isolated=isolated)


def select_dtype(task: InverseProblem, pool: SimulationPool) -> torch.dtype:
    """Return `task.dtype`. The solves that determine it run in `pool`, under its timeout."""
    # The noise of a stochastic simulator is measured from replicates, which need distinct seeds.
    seeds = itertools.count()

    def solve_in_pool(theta: Tensor, designs: Tensor) -> Tensor | str:
        (outcome,) = run_probes(pool, [Job(theta, designs, seed=next(seeds))])
        return outcome.reason if isinstance(outcome, WorkerFailure) else outcome

    task.select_dtype(solve_in_pool)
    return task.dtype


def run_simulations(
    task: InverseProblem, theta: Tensor, seed: int, pool: SimulationPool, *, show_progress: bool
) -> SimulationBatch:
    """Run the model once for each row of `theta`, (B, D), at a row pool or at one complete set.

    The result does not depend on the number of workers.

    Raises:
        RuntimeError: If the first simulations, or all of them, raise, time out or crash.
    """
    theta = theta.to(torch.promote_types(theta.dtype, select_dtype(task, pool)))
    layout = select_layout(task, pool)
    with seed_all_generators(seed, task) as stream:
        batch = layout.sample_designs(task, theta, _ROW_COUNT_GROUP_COUNT, stream)
    # A timeout applies to one solve, so each job then contains one simulation.
    job_size = _select_job_size(task, len(batch)) if pool.timeout is None else 1
    request = SimulationRequest.from_job_size(0, batch, seed, job_size)
    with create_progress_bar("Simulating", len(batch), enabled=show_progress) as progress_bar:
        (request,) = run_requests(task, [request], pool, progress_bar)
    if not request.batch.has_values:
        reason = next(iter((request.batch.errors | request.batch.lost).values()))
        raise RuntimeError(f"None of the first simulations succeeded. The first failure: {reason}")
    return request.batch


def _select_job_size(task: InverseProblem, simulation_count: int) -> int:
    """Return the simulations per job. It determines the seeds, so it ignores the worker count."""
    return min(
        task.batch_size,
        math.ceil(simulation_count / _MIN_JOB_COUNT),
        max(simulation_count // _PREFERRED_JOB_COUNT, _PREFERRED_JOB_SIZE),
    )
