"""Scheduling of simulation jobs, with retries and bisection of the batches that fail."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor
from tqdm import tqdm

from ..numerics.random import seed_globals
from ..parallel import WorkerFailure
from ..problem.inverse_problem import InverseProblem
from .jobs import Job, SimulationPool, create_job
from .results import SimulationBatch

_MAX_ATTEMPT_COUNT = 2
_QUEUED_JOBS_PER_WORKER = 2
#: The weighted number of failures before the first success at which a run is aborted.
_MAX_INITIAL_FAILURE_COUNT = 64
#: A worker failure counts as several exceptions, since it costs a timeout or a process startup.
_WORKER_FAILURE_WEIGHT = 4


@dataclass(frozen=True)
class SimulationRequest:
    """A batch of simulations, and the parts of it that must be solved.

    Attributes:
        start: The index of the batch's first simulation in the run.
        batch: The inputs. The values and failures are recorded in it.
        seed: The seed of the run.
        job_ranges: The (start, stop) indices in `batch` of each job.
        is_retry: Whether the progress bar has already counted these simulations.
    """

    start: int
    batch: SimulationBatch
    seed: int
    job_ranges: list[tuple[int, int]]
    is_retry: bool = False

    @classmethod
    def from_job_size(
        cls, start: int, batch: SimulationBatch, seed: int, job_size: int
    ) -> "SimulationRequest":
        """Create a request for all of `batch`, in jobs of at most `job_size` simulations."""
        offsets = range(0, len(batch), job_size)
        job_ranges = [(offset, min(offset + job_size, len(batch))) for offset in offsets]
        return cls(start, batch, seed, job_ranges)


def run_requests(
    task: InverseProblem,
    requests: Iterable[SimulationRequest],
    pool: SimulationPool,
    progress_bar: tqdm,
    *,
    has_succeeded: bool = False,
) -> Iterator[SimulationRequest]:
    """Solve the requests, a few at a time, and yield each once it is complete.

    A job that raises, times out or crashes is bisected down to single simulations, so that a
    failure affects only the simulation that causes it.

    Args:
        task: The task.
        requests: The requests, which are consumed lazily. Their `start` values must be distinct.
        pool: The workers.
        progress_bar: Counts the completed simulations.
        has_succeeded: Whether the model is known to have returned values before.

    Raises:
        RuntimeError: If `_MAX_INITIAL_FAILURE_COUNT` is reached before the first success.
    """
    return _Scheduler(task, requests, pool, progress_bar, has_succeeded=has_succeeded).run()


class _Scheduler:
    """The job queue and the failure count of one call of `run_requests`."""

    def __init__(
        self,
        task: InverseProblem,
        requests: Iterable[SimulationRequest],
        pool: SimulationPool,
        progress_bar: tqdm,
        *,
        has_succeeded: bool,
    ) -> None:
        self._task = task
        self._pending_requests = iter(requests)
        self._pool = pool
        self._progress_bar = progress_bar
        self._has_succeeded = has_succeeded
        self._queue: deque[Job] = deque()
        self._active_requests: dict[int, SimulationRequest] = {}
        self._remaining_counts: dict[int, int] = {}
        self._failure_count = 0

    def run(self) -> Iterator[SimulationRequest]:
        """Yield each request once all of its simulations have a value or a failure."""
        self._fill_queue()
        for job, outcome in self._pool.run(self._queue):
            request = self._active_requests[job.batch_start]
            if isinstance(outcome, Tensor):
                self._record_success(request, job, outcome)
            elif isinstance(outcome, WorkerFailure) and job.attempt < _MAX_ATTEMPT_COUNT:
                self._queue.appendleft(job._replace(attempt=job.attempt + 1))
                continue
            elif len(job.theta) > 1:
                self._bisect_job(request, job)
                continue
            else:
                self._record_failure(request, job, outcome)
            self._progress_bar.update(0 if request.is_retry else len(job.theta))
            self._remaining_counts[request.start] -= len(job.theta)
            if not self._remaining_counts[request.start]:
                del self._remaining_counts[request.start], self._active_requests[request.start]
                yield request
            self._fill_queue()

    def _fill_queue(self) -> None:
        while len(self._queue) < _QUEUED_JOBS_PER_WORKER * self._pool.num_workers:
            request = next(self._pending_requests, None)
            if request is None:
                return
            jobs = [self._create_job(request, start, stop) for start, stop in request.job_ranges]
            self._active_requests[request.start] = request
            self._remaining_counts[request.start] = sum(len(job.theta) for job in jobs)
            self._queue.extend(jobs)

    def _create_job(self, request: SimulationRequest, start: int, stop: int) -> Job:
        batch = request.batch.select(slice(start, stop))
        return create_job(self._task, batch, request.seed, request.start, start)

    def _bisect_job(self, request: SimulationRequest, job: Job) -> None:
        """Put the two halves of a failed job at the front of the queue."""
        middle = job.offset + len(job.theta) // 2
        for start, stop in [(middle, job.offset + len(job.theta)), (job.offset, middle)]:
            half = self._create_job(request, start, stop)
            # A batch whose worker failed twice fails reproducibly, so only single simulations
            # get another retry.
            self._queue.appendleft(half._replace(attempt=job.attempt) if stop - start > 1 else half)

    def _record_success(self, request: SimulationRequest, job: Job, values: Tensor) -> None:
        self._task.register_column_count(values.shape[2])
        if not self._has_succeeded:
            with seed_globals(0):  # Detects an error in `noise` before the remaining solves.
                self._task.sample_measurements(values.cpu(), job.theta.cpu(), job.designs.cpu())
            self._has_succeeded = True
        request.batch.record_values(job.offset, values)

    def _record_failure(
        self, request: SimulationRequest, job: Job, failure: str | WorkerFailure
    ) -> None:
        if isinstance(failure, WorkerFailure):
            reason = failure.reason
            request.batch.lost[job.offset] = reason
            self._failure_count += _WORKER_FAILURE_WEIGHT
        else:
            reason = failure
            request.batch.errors[job.offset] = reason
            self._failure_count += 1
        if not self._has_succeeded and self._failure_count >= _MAX_INITIAL_FAILURE_COUNT:
            raise RuntimeError(
                f"None of the first simulations succeeded. The last failure: {reason}"
            )
