"""Function calls in workers that may hang or crash: local processes, or a Dask cluster."""

from .backend import WorkerFailure
from .local import reuse_workers
from .pool import WorkerPool, use_cluster

__all__ = ["WorkerFailure", "WorkerPool", "reuse_workers", "use_cluster"]
