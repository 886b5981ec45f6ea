"""Mutual exclusion between processes that write the same files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def hold_lock(
    lock_path: Path, conflict_error: Exception, *, remove_on_exit: bool = False
) -> Iterator[None]:
    """Hold an exclusive lock until the block ends. Acquisition does not wait.

    Args:
        lock_path: The lock file.
        conflict_error: Raised if the lock is held. Its message should name `lock_path`: on a
            file system without native locks, a killed process leaves a stale lock file.
        remove_on_exit: Whether to delete the lock file when the block ends.
    """
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise conflict_error from None
    with lock:
        try:
            yield
        finally:
            if remove_on_exit:
                with suppress(OSError):  # Windows deletes the file on release instead.
                    lock_path.unlink()
