"""One seeded call of a task's model, in this process or in a worker."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import derive_seed
from ..parallel import WorkerFailure, WorkerPool
from ..problem.inverse_problem import InverseProblem
from ..problem.model_errors import locate_exception
from ..problem.model_output import OutputShapeError
from .generators import seed_all_generators
from .results import SimulationBatch


class Job(NamedTuple):
    """The simulations that are sent to a worker together.

    Attributes:
        theta: The parameters, (B, D).
        designs: The designs, (B, N, E).
        seed: The seed of the run.
        row_counts: The number of rows of each design, (B,), if they are padded.
        batch_start: The index in the run of the batch that the job is part of.
        offset: The index of the job's first simulation in that batch.
        attempt: The number of times that the job has been submitted.
        input_dtype: The dtype to which the model's inputs are converted; its output is then
            converted to the dtype of `theta`. None disables both conversions. The job stores
            the dtype because selecting it in each worker would cost solves.
        raises_shape_error: Whether an output of the wrong shape aborts the run.
    """

    theta: Tensor
    designs: Tensor
    seed: int
    row_counts: Tensor | None = None
    batch_start: int = 0
    offset: int = 0
    attempt: int = 1
    input_dtype: torch.dtype | None = None
    raises_shape_error: bool = True


#: A pool whose function is `run_job` for one task.
type SimulationPool = WorkerPool[Job, Tensor | str]
#: The values of a job, the description of its exception, or the reason why it never returned.
type Outcome = Tensor | str | WorkerFailure


def create_job(
    task: InverseProblem, batch: SimulationBatch, seed: int, batch_start: int = 0, offset: int = 0
) -> Job:
    """Create a job from copies of `batch`'s tensors, since pickling a view copies its base."""
    return Job(
        theta=batch.theta.clone(),
        designs=batch.designs.clone(),
        seed=seed,
        row_counts=None if batch.row_counts is None else batch.row_counts.clone(),
        batch_start=batch_start,
        offset=offset,
        input_dtype=batch.theta.dtype if task.accepts_float64 else torch.float32,
    )


def create_probe(
    task: InverseProblem, batch: SimulationBatch, seed: int, batch_start: int = 0, offset: int = 0
) -> Job:
    """Create a job for which an output of the wrong shape is an outcome, like any exception."""
    return create_job(task, batch, seed, batch_start, offset)._replace(raises_shape_error=False)


def run_probes(pool: SimulationPool, jobs: Sequence[Job]) -> list[Outcome]:
    """Return the outcome of each job, on the CPU. A timeout or a crash is retried once."""
    outcomes = {
        id(job): outcome.cpu() if isinstance(outcome, Tensor) else outcome
        for job, outcome in pool.run_with_retry(jobs)
    }
    return [outcomes[id(job)] for job in jobs]


def run_job(task: InverseProblem, job: Job) -> Tensor | str:
    """Return the model's values, (B, N, V), or the description of its exception."""
    try:
        return _compute_values(task, job)
    except (Exception, SystemExit) as error:
        is_shape_error = isinstance(error, OutputShapeError) and job.raises_shape_error
        if is_shape_error or isinstance(error, ImportError):
            raise
        return f"{type(error).__name__}: {error} ({locate_exception(error)})"


@torch.no_grad()
def _compute_values(task: InverseProblem, job: Job) -> Tensor:
    """Call the model once for each run of designs with equal row counts, and pad with NaN."""
    if job.row_counts is None:
        return _call_model(task, job, job.theta, job.designs, 0)
    row_counts, set_counts = job.row_counts.unique_consecutive(return_counts=True)
    group_values = []
    group_start = 0
    for row_count, set_count in zip(row_counts.tolist(), set_counts.tolist(), strict=True):
        group = slice(group_start, group_start + set_count)
        designs = job.designs[group, :row_count].contiguous()
        values = _call_model(task, job, job.theta[group], designs, group_start)
        padding = (0, 0, 0, job.designs.shape[1] - row_count)
        group_values.append(torch.nn.functional.pad(values, padding, value=torch.nan))
        group_start += set_count
    return torch.cat(group_values)


def _call_model(
    task: InverseProblem, job: Job, theta: Tensor, designs: Tensor, group_start: int
) -> Tensor:
    """Call the model with the seed of the simulation at index `group_start` of `job`."""
    seed = derive_seed(job.seed, job.batch_start + job.offset + group_start)
    # A `forward` has no noise to seed, and may draw constants from its generator on first use.
    with seed_all_generators(seed, None if task.has_likelihood else task):
        if job.input_dtype is None:
            return task.call_model(theta, designs)
        return task.call_model(theta.to(job.input_dtype), designs.to(job.input_dtype)).to(theta)
