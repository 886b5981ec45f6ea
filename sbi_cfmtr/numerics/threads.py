"""Worker threads that run independent jobs, such as the parts of a batch.

torch divides each operation among OpenMP threads, which spin while they wait for each other. The
operations of the networks and the samplers are too small to gain from that, and on a busy machine
the spinning multiplies their time. The threads of this module run long jobs instead, and block
between them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch

from .precision import disable_autocast

#: An embedding net whose input has this many values, such as an image, gains from OpenMP's threads.
_MIN_LARGE_INPUT_SIZE = 1000


class _ThreadPool(NamedTuple):
    """The `thread_count` threads of the caller and `executor`, which is None if jobs use one."""

    executor: ThreadPoolExecutor | None
    thread_count: int


_active_pool: ContextVar[_ThreadPool | None] = ContextVar("active_pool", default=None)


def is_large_input(input_shape: Sequence[int]) -> bool:
    """Return whether an embedding net with this `input_shape` gains from OpenMP's threads."""
    return math.prod(input_shape) >= _MIN_LARGE_INPUT_SIZE


def select_threading(
    device: str, world_size: int, input_shape: Sequence[int]
) -> AbstractContextManager[None]:
    """Return the context in which `world_size` ranks train on `device`.

    `input_shape` is that of a user's embedding net, or empty. Neither such a net nor
    DistributedDataParallel is known to be thread-safe, so they run on the calling thread.
    """
    if device != "cpu" or world_size > 1 or is_large_input(input_shape):
        return nullcontext()
    return use_worker_threads(is_thread_safe=not input_shape)


@contextmanager
def use_worker_threads(*, is_thread_safe: bool = True) -> Iterator[None]:
    """In a block, use `torch.get_num_threads()` threads for `run_jobs`, and one for an operation.

    Unless `is_thread_safe`, the jobs also use one thread. The workers have ended and torch's thread
    count is restored when the block exits.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1:
        yield
        return
    # Each thread has its own OpenMP thread count, and its own autocast mode.
    executor = ThreadPoolExecutor(thread_count - 1, "sbi-cfmtr", torch.set_num_threads, (1,))
    token = _active_pool.set(_ThreadPool(executor if is_thread_safe else None, thread_count))
    try:
        torch.set_num_threads(1)
        with executor, disable_autocast():
            yield
    finally:
        _active_pool.reset(token)
        torch.set_num_threads(thread_count)


@contextmanager
def use_openmp_threads() -> Iterator[None]:
    """In a block inside `use_worker_threads`, restore torch's thread count for large operations."""
    pool = _active_pool.get()
    if pool is None:
        yield
        return
    token = _active_pool.set(None)
    try:
        torch.set_num_threads(pool.thread_count)
        yield
    finally:
        torch.set_num_threads(1)
        _active_pool.reset(token)


def get_thread_count() -> int:
    """Return the number of jobs that `run_jobs` can run at the same time."""
    pool = _active_pool.get()
    return 1 if pool is None or pool.executor is None else pool.thread_count


def run_jobs[T](jobs: Sequence[Callable[[], T]], *, is_thread_safe: bool = True) -> list[T]:
    """Return the results of `jobs`, which run concurrently inside `use_worker_threads`.

    The calling thread runs the first job, and then those that no worker has started. The others
    must not use the global random generators, or depend on the caller's gradient mode. No job is
    still running when this function returns or raises. Unless `is_thread_safe`, the calling thread
    runs all jobs.
    """
    pool = _active_pool.get()
    if pool is None or pool.executor is None or not is_thread_safe or len(jobs) < 2:
        return [job() for job in jobs]
    futures = {}
    try:
        for index in range(1, len(jobs)):
            futures[index] = pool.executor.submit(jobs[index])
        results = {0: jobs[0]()}
        for index, future in reversed(futures.items()):
            if future.cancel():
                results[index] = jobs[index]()
    finally:
        wait([future for future in futures.values() if not future.cancel()])
    return [
        results[index] if index in results else futures[index].result()
        for index in range(len(jobs))
    ]
