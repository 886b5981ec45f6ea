"""The interface between a worker pool and the processes that run its jobs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class WorkerFailure:
    """The outcome of a job whose call never returned.

    Attributes:
        reason: A verb phrase, which messages quote and simulation stores record.
    """

    reason: str


TIMED_OUT = WorkerFailure("timed out")
CRASHED = WorkerFailure("killed its worker")


@dataclass(frozen=True)
class WorkerConfig:
    """The data that a worker receives once, before its first job.

    Attributes:
        pickled_function: The function that is called with each job.
        script_directory: The directory of the main script, from which the function may import.
        timeout: The maximum duration of one call in seconds, or None for no limit.
    """

    pickled_function: bytes
    script_directory: str
    timeout: float | None


class WorkerBackend(Protocol):
    """A set of workers that call the function of one `WorkerConfig`."""

    @property
    def worker_count(self) -> int:
        """The number of jobs that can run concurrently."""

    def run[Job](self, jobs: deque[Job]) -> Iterator[tuple[Job, bytes | WorkerFailure]]:
        """Consume `jobs`, and yield each with its pickled result, in order of completion."""

    def close(self) -> None:
        """Terminate the worker processes, including those that are running a job."""
