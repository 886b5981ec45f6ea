"""The worker pool through which simulation, refinement and transport distribute their solves."""

import math
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Self

import cloudpickle
from loky import cpu_count

from ..numerics.validation import parse_count
from .backend import WorkerBackend, WorkerConfig, WorkerFailure
from .local import LocalBackend

if TYPE_CHECKING:  # Dask workers import this package, and must not import torch.
    from torch import Tensor

MAX_WORKERS = 1024
#: Inside `use_cluster`, the function that creates a backend on the cluster.
_cluster_backend_factory: ContextVar[Callable[[WorkerConfig], WorkerBackend] | None] = ContextVar(
    "cluster_backend_factory", default=None
)


@contextmanager
def use_cluster(address: str, patience: float = 3600.0) -> Iterator[None]:
    """Send all solves in a `with` block to the workers of a Dask scheduler.

    It applies to simulation, `refine`, `sample_posterior`, `fit_population` and `transport.fit`,
    and overrides their `num_workers`. Workers may join and exit at any time; the jobs of one that
    exits are run again.

    Args:
        address: The address of the scheduler, such as `"tcp://10.0.0.5:8786"`.
        patience: The maximum time in seconds to wait while the scheduler has no worker, as when
            its workers are in a batch queue.

    Returns:
        A context manager that is connected to the scheduler until its block ends.

    Raises:
        ImportError: If the `cluster` extra is not installed.
        ValueError: If `address` is not a non-empty string.
        TimeoutError: From a call in the block, if there is no worker for `patience` seconds.
        ConnectionError: From a call in the block, if the scheduler disconnects.

    Examples:
        With a scheduler that `dask scheduler` has started:

        >>> from sbi_cfmtr import SimulationStore, get_task, use_cluster
        >>> store = SimulationStore("simulations")
        >>> with use_cluster("tcp://localhost:8786"):  # doctest: +SKIP
        ...     store.fill(get_task("seir"), 1_000_000, timeout=600)
    """
    try:
        from .dask import Client, DaskBackend
    except ImportError:
        raise ImportError("A cluster needs Dask: pip install 'sbi-cfmtr[cluster]'.") from None
    if not (isinstance(address, str) and address):
        raise ValueError(f"address must be the address of a Dask scheduler; got {address!r}.")
    with Client(address, set_as_default=False) as client:
        create_backend = partial(DaskBackend, client=client, wait_timeout=patience)
        token = _cluster_backend_factory.set(create_backend)
        try:
            yield
        finally:
            _cluster_backend_factory.reset(token)


class WorkerPool[Job, Result]:
    """Workers that call one function, until `close` or the end of a `with` block.

    With one worker, no timeout and no cluster, the calls run in this process.

    Args:
        function: Called with each job.
        num_workers: The number of processes, or -1 for one on each core. `use_cluster`
            overrides it. None runs the calls in this process in every case.
        timeout: The maximum duration of one call in seconds, after which its process is killed.
        isolated: Whether to use a worker process in every case, so that a crash is survived.
    """

    def __init__(
        self,
        function: Callable[[Job], Result],
        num_workers: int | None,
        timeout: float | None = None,
        *,
        isolated: bool = False,
    ) -> None:
        self.timeout = timeout
        self._function = function
        self._backend: WorkerBackend | None = None
        if num_workers is None:
            return
        if num_workers == -1:
            num_workers = cpu_count()
        num_workers = parse_count(num_workers, "num_workers, unless -1,", 1, MAX_WORKERS)
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}.")
        create_cluster_backend = _cluster_backend_factory.get()
        if create_cluster_backend or num_workers > 1 or timeout is not None or isolated:
            create_backend = create_cluster_backend or partial(
                LocalBackend, worker_count=num_workers
            )
            script_directory = os.path.abspath(sys.path[0])
            config = WorkerConfig(cloudpickle.dumps(function), script_directory, timeout)
            self._backend = create_backend(config)

    @property
    def num_workers(self) -> int:
        """The number of calls that can run concurrently."""
        return 1 if self._backend is None else self._backend.worker_count

    @property
    def is_in_process(self) -> bool:
        """Whether the calls run in this process."""
        return self._backend is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Terminate the worker processes."""
        if self._backend is not None:
            self._backend.close()

    def run(self, jobs: deque[Job]) -> Iterator[tuple[Job, Result | WorkerFailure]]:
        """Consume `jobs`, and yield each with its result or failure, in order of completion.

        The caller may add to `jobs` during the iteration.
        """
        if self._backend is None:
            while jobs:
                job = jobs.popleft()
                yield job, self._function(job)
        else:
            for job, outcome in self._backend.run(jobs):
                yield job, outcome if isinstance(outcome, WorkerFailure) else pickle.loads(outcome)

    def run_with_retry(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result | WorkerFailure]]:
        """Yield like `run`, but run a job a second time after a timeout or a crash.

        The jobs must be distinct objects.
        """
        queue = deque(jobs)
        retried_ids = set()
        for job, outcome in self.run(queue):
            if isinstance(outcome, WorkerFailure) and id(job) not in retried_ids:
                retried_ids.add(id(job))
                queue.appendleft(job)
            else:
                yield job, outcome

    def map(
        self, jobs: Sequence[Job], on_result: Callable[[Job, Result], object] = lambda *_: None
    ) -> list[Result]:
        """Return the result of each job, in order. The jobs must be distinct objects.

        Args:
            jobs: The arguments of the function.
            on_result: Called with each job and its result, in order of completion.

        Raises:
            RuntimeError: If a job times out or crashes twice.
        """
        results: dict[int, Result] = {}
        for job, outcome in self.run_with_retry(jobs):
            if isinstance(outcome, WorkerFailure):
                raise RuntimeError(f"A solve {outcome.reason} twice, perhaps for lack of memory.")
            results[id(job)] = outcome
            on_result(job, outcome)
        return [results[id(job)] for job in jobs]

    def split_batch(self, points: "Tensor", max_size: int) -> "list[Tensor]":
        """Split `points` evenly among the workers, into batches of at most `max_size` points."""
        batch_size = min(max_size, math.ceil(len(points) / self.num_workers))
        # Pickling a view would copy all of `points`.
        return [batch.clone() for batch in points.split(batch_size)]
