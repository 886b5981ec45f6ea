"""Worker processes on this machine. Functions, jobs and results are sent as pickled bytes."""

import math
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import cloudpickle
import psutil
from loky import ProcessPoolExecutor

from .backend import CRASHED, TIMED_OUT, WorkerConfig, WorkerFailure

_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # By default loky restarts a process that has grown by 300 MB, which a solver's
    # initialization alone may allocate.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize),
}
_PARENT_POLL_SECONDS = 0.5
#: `wait` does not accept an infinite timeout.
_MAX_WAIT_SECONDS = 60.0
#: In a worker process, the function that `_initialize_worker` has unpickled.
_worker_function: Callable[[object], object]
#: Inside `reuse_workers`, the idle processes of the backends that have been closed.
_spare_executors: ContextVar[list[ProcessPoolExecutor] | None] = ContextVar(
    "spare_executors", default=None
)


@contextmanager
def reuse_workers() -> Iterator[None]:
    """Keep idle worker processes for the later pools of a block, since a start takes seconds."""
    executors: list[ProcessPoolExecutor] = []
    token = _spare_executors.set(executors)
    try:
        yield
    finally:
        _spare_executors.reset(token)
        for executor in executors:
            executor.shutdown(kill_workers=True)


def _kill_descendants(process: psutil.Process) -> None:
    """Kill parents before their children, so that no shell script starts its next command."""
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def _exit_on_parent_death(parent_pid: int) -> None:
    """Wait for the parent to exit, then terminate this worker and the solver's child processes.

    A parent that receives SIGKILL cannot terminate them itself. `os.getppid` does not detect
    its exit on Windows, where the value stays constant.
    """
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    _kill_descendants(psutil.Process())
    os._exit(1)


def _start_parent_monitor(parent_pid: int) -> None:
    threading.Thread(target=_exit_on_parent_death, args=(parent_pid,), daemon=True).start()


def _initialize_worker(config: WorkerConfig) -> int:
    """Load the function in a worker process, and return the process ID."""
    global _worker_function
    sys.path.append(config.script_directory)
    _worker_function = pickle.loads(config.pickled_function)
    return os.getpid()


def _run_pickled_job(pickled_job: bytes) -> bytes:
    return cloudpickle.dumps(_worker_function(pickle.loads(pickled_job)))


class _Worker:
    """A process that runs one job at a time, so that a crash or a timeout identifies the job."""

    def __init__(self, config: WorkerConfig) -> None:
        self._timeout = config.timeout or math.inf
        if spare_executors := _spare_executors.get():
            self._executor = spare_executors.pop()
        else:
            monitor = partial(_start_parent_monitor, os.getpid())
            self._executor = ProcessPoolExecutor(1, initializer=monitor, env=_WORKER_ENVIRONMENT)
        self._initialization = self._executor.submit(_initialize_worker, config)
        self.future: Future = self._initialization
        self.deadline = math.inf

    @property
    def is_finished(self) -> bool:
        """Whether the initialization or the current job has returned, crashed or timed out."""
        return self.future.done() or time.monotonic() >= self.deadline

    def submit_job(self, pickled_job: bytes) -> None:
        """Start a job and its timeout."""
        self.future = self._executor.submit(_run_pickled_job, pickled_job)
        self.deadline = time.monotonic() + self._timeout

    def get_outcome(self) -> bytes | WorkerFailure:
        """Return the pickled result or the failure of a finished job, or raise its exception."""
        if not self.future.done():
            return TIMED_OUT
        if isinstance(self.future.exception(), BrokenExecutor):
            return CRASHED
        return self.future.result()

    def release(self) -> None:
        """Terminate an idle process, or keep it for another backend inside `reuse_workers`."""
        if (spare_executors := _spare_executors.get()) is None:
            self.terminate()
        else:
            spare_executors.append(self._executor)

    def terminate(self) -> None:
        """Kill the process, and its descendants if it is running a job."""
        if self.future is not self._initialization and not self.future.done():
            with suppress(psutil.Error):
                process = psutil.Process(self._initialization.result())
                process.suspend()  # Prevents it from restarting the children that are killed.
                _kill_descendants(process)
        self._executor.shutdown(kill_workers=True)


class LocalBackend:
    """Up to `worker_count` processes, started on demand. Startup is not subject to the timeout."""

    def __init__(self, config: WorkerConfig, worker_count: int) -> None:
        self.worker_count = worker_count
        self._config = config
        self._starting: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._running_jobs: dict[_Worker, Any] = {}

    def close(self) -> None:
        """Terminate the worker processes, including those that are running a job."""
        for worker in [*self._running_jobs, *self._starting]:
            worker.terminate()
        while self._idle:
            self._idle.pop().release()

    def run[Job](
        self, jobs: deque[Job], serialize: Callable[[Job], bytes] = cloudpickle.dumps
    ) -> Iterator[tuple[Job, bytes | WorkerFailure]]:
        """Consume `jobs`, and yield each with its pickled result, in order of completion."""
        while jobs or self._running_jobs:
            while jobs and self._idle:
                worker = self._idle.pop()
                job = jobs.popleft()
                self._running_jobs[worker] = job
                worker.submit_job(serialize(job))
            self._start_workers(len(jobs))
            self._wait_for_worker()
            for worker in [worker for worker in self._running_jobs if worker.is_finished]:
                yield self._running_jobs[worker], self._collect_outcome(worker)

    def _start_workers(self, queued_job_count: int) -> None:
        """Start one worker for each queued job, as far as `worker_count` allows."""
        starting_limit = min(queued_job_count, self.worker_count - len(self._running_jobs))
        for _ in range(starting_limit - len(self._starting)):
            self._starting.append(_Worker(self._config))

    def _wait_for_worker(self) -> None:
        """Wait until a worker has started or a job has finished. Started workers become idle."""
        workers = [*self._running_jobs, *self._starting]
        seconds = min(worker.deadline for worker in workers) - time.monotonic()
        timeout = min(max(seconds, 0), _MAX_WAIT_SECONDS)
        wait([worker.future for worker in workers], timeout, FIRST_COMPLETED)
        for worker in [worker for worker in self._starting if worker.is_finished]:
            worker.future.result()  # Raises the exception of a failed initialization.
            self._starting.remove(worker)
            self._idle.append(worker)

    def _collect_outcome(self, worker: _Worker) -> bytes | WorkerFailure:
        """Return the outcome of a finished job, and make its worker idle or terminate it."""
        outcome = worker.get_outcome()
        del self._running_jobs[worker]
        if isinstance(outcome, WorkerFailure):
            worker.terminate()
        else:
            self._idle.append(worker)
        return outcome
