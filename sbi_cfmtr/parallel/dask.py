"""Jobs on a Dask cluster.

Each thread of a Dask worker forwards its jobs to a child process. A solver that hangs, crashes or
is not thread-safe is therefore handled as on one machine, and the Dask worker, which never
imports torch, keeps running.
"""

import math
import multiprocessing
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import cast

import cloudpickle
from distributed import Client, KilledWorker, Worker, WorkerPlugin, get_worker

from .backend import CRASHED, WorkerConfig, WorkerFailure
from .local import LocalBackend

_POLL_SECONDS = 2.0
#: A second submitted job hides the latency of the scheduler.
_SUBMITTED_JOBS_PER_THREAD = 2


class _ChildProcessPlugin(WorkerPlugin):
    """The child processes of one Dask worker. Dask also sends it to workers that join later."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._backends_by_thread: dict[int, LocalBackend] = {}

    def run_job(self, pickled_job: bytes) -> bytes | WorkerFailure:
        """Run a job in the child process of the calling thread."""
        multiprocessing.current_process().daemon = False  # A daemon cannot have children.
        backend = self._backends_by_thread.setdefault(
            threading.get_ident(), LocalBackend(self._config, 1)
        )
        ((_, outcome),) = backend.run(deque([pickled_job]), serialize=bytes)
        return outcome

    def teardown(self, worker: Worker) -> None:
        """Terminate the child processes."""
        for backend in self._backends_by_thread.values():
            backend.close()


def _run_on_worker(plugin_name: str, pickled_job: bytes) -> bytes | WorkerFailure:
    return cast(_ChildProcessPlugin, get_worker().plugins[plugin_name]).run_job(pickled_job)


class DaskBackend:
    """The workers of a Dask scheduler.

    Args:
        config: The function and the timeout of the jobs.
        client: The connection to the scheduler.
        wait_timeout: The maximum time in seconds to wait while the scheduler has no worker.
    """

    def __init__(self, config: WorkerConfig, client: Client, wait_timeout: float) -> None:
        self._client = client
        self._wait_timeout = wait_timeout
        self._plugin_name = f"sbi-cfmtr-{uuid.uuid4().hex}"
        self._executor = client.get_executor(pure=False)
        self._last_poll_time = -math.inf
        self._thread_count = 0
        client.register_plugin(_ChildProcessPlugin(config), self._plugin_name)

    @property
    def worker_count(self) -> int:
        """The current number of threads of all Dask workers, once there is at least one."""
        if time.monotonic() - self._last_poll_time > _POLL_SECONDS or not self._thread_count:
            try:
                self._client.wait_for_workers(1, self._wait_timeout)
            except TimeoutError:
                raise TimeoutError(
                    f"The Dask scheduler had no worker for {self._wait_timeout:g} seconds."
                ) from None
            self._last_poll_time = time.monotonic()
            self._thread_count = sum(self._client.nthreads().values())
        return max(self._thread_count, 1)

    def close(self) -> None:
        """Cancel the pending jobs, and terminate the workers' child processes."""
        if self._client.status == "running":
            self._executor.shutdown(wait=False)
            self._client.unregister_worker_plugin(self._plugin_name)

    def run[Job](self, jobs: deque[Job]) -> Iterator[tuple[Job, bytes | WorkerFailure]]:
        """Consume `jobs`, and yield each with its pickled result, in order of completion.

        Dask reassigns the jobs of a Dask worker that exits.
        """
        running_jobs: dict[Future, Job] = {}
        while jobs or running_jobs:
            if self._client.status != "running":
                raise ConnectionError("The connection to the Dask scheduler was lost.")
            capacity = _SUBMITTED_JOBS_PER_THREAD * self.worker_count - len(running_jobs)
            for _ in range(min(len(jobs), capacity)):
                job = jobs.popleft()
                pickled_job = cloudpickle.dumps(job)
                future = self._executor.submit(_run_on_worker, self._plugin_name, pickled_job)
                running_jobs[future] = job
            for future in wait(running_jobs, _POLL_SECONDS, FIRST_COMPLETED).done:
                if future.cancelled():
                    raise ConnectionError("The Dask scheduler canceled a job, or disconnected.")
                is_killed = isinstance(future.exception(), KilledWorker)
                yield running_jobs.pop(future), CRASHED if is_killed else future.result()
