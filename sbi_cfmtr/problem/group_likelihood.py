"""The log likelihood of each group, for many groups in a few calls of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.sets import Sets
from ..parallel import WorkerPool
from .inverse_problem import InverseProblem

#: Groups are padded to a common size unless a separate call saves this many rows for each chain.
_MIN_SAVED_ROW_COUNT = 500
#: Larger temporaries do not fit the processor's cache.
_MAX_CHUNK_ROW_COUNT = 1 << 15


class _Bucket(NamedTuple):
    """Groups of similar size. Padding repeats a group's first design, without a measurement."""

    indices: Tensor
    design: Tensor
    measured: Tensor


class _Job(NamedTuple):
    """B solves: the `positions` of their groups in a bucket, (B,), and their `theta`, (B, D)."""

    bucket_index: int
    positions: Tensor
    theta: Tensor


class GroupLikelihood:
    """The likelihoods of the G groups `sets` under a task's model and noise."""

    def __init__(self, task: InverseProblem, sets: Sets) -> None:
        self._buckets = [
            _create_bucket(task, sets, indices) for indices in _split_by_size(sets.row_counts)
        ]
        self._locations = torch.zeros(len(sets), 2, dtype=torch.long)
        for index, bucket in enumerate(self._buckets):
            self._locations[bucket.indices, 0] = index
            self._locations[bucket.indices, 1] = torch.arange(len(bucket.indices))
        self._evaluate_job = partial(_evaluate_job, task, self._buckets)
        self._pool = WorkerPool(self._evaluate_job, None)
        self._batch_size = task.batch_size
        self.solve_count = 0

    @contextmanager
    def use_workers(self, num_workers: int) -> Iterator[None]:
        """Distribute the solves of a `with` block; see `WorkerPool`."""
        in_process = self._pool
        with WorkerPool(self._evaluate_job, num_workers) as self._pool:
            try:
                yield
            finally:
                self._pool = in_process

    def __call__(self, theta: Tensor, mask: Tensor) -> Tensor:
        """Compute the log likelihoods, (C, G), at `theta`, (C, G, D); -inf outside `mask`."""
        log_likelihood = theta.new_full(theta.shape[:2], -torch.inf)
        log_likelihood[mask] = self.evaluate_points(theta[mask], mask.nonzero()[:, 1])
        return log_likelihood

    def evaluate_points(self, theta: Tensor, group_indices: Tensor) -> Tensor:
        """Compute the log likelihood of one group for each θ: (B, D), (B,) -> (B,)."""
        self.solve_count += len(theta)
        bucket_indices, positions = self._locations[group_indices].T
        jobs = []
        destinations = []
        for index, bucket in enumerate(self._buckets):
            points = (bucket_indices == index).nonzero()[:, 0]
            max_size = max(1, _MAX_CHUNK_ROW_COUNT // bucket.design.shape[1])
            if max_size > self._batch_size:  # The model would get a full and a small batch.
                max_size -= max_size % self._batch_size
            for chunk in self._pool.split_batch(points, max_size) if len(points) else ():
                destinations.append(chunk)
                jobs.append(_Job(index, positions[chunk], theta[chunk]))
        log_likelihood = theta.new_empty(len(theta))
        for destination, values in zip(destinations, self._pool.map(jobs), strict=True):
            log_likelihood[destination] = values.to(theta)
        return log_likelihood


@torch.no_grad()
def _evaluate_job(task: InverseProblem, buckets: list[_Bucket], job: _Job) -> Tensor:
    design = buckets[job.bucket_index].design.index_select(0, job.positions)
    measured = buckets[job.bucket_index].measured.index_select(0, job.positions)
    predictions = task.evaluate_model(job.theta, design)
    return task.compute_cell_log_prob(predictions, job.theta, design, measured).sum((1, 2))


def _split_by_size(row_counts: Tensor) -> list[Tensor]:
    """Partition the groups, from the largest, wherever that saves enough padding."""
    sizes, order = row_counts.sort(descending=True, stable=True)
    distinct_sizes, counts = sizes.unique_consecutive(return_counts=True)
    starts = (counts.cumsum(0) - counts).tolist()
    boundaries = []
    padded_size = int(sizes[0])
    for size, start in zip(distinct_sizes.tolist(), starts, strict=True):
        saved_row_count = (padded_size - size) * (len(sizes) - start)
        if saved_row_count >= _MIN_SAVED_ROW_COUNT and size < 0.8 * padded_size:
            boundaries.append(start)
            padded_size = size
    return list(order.tensor_split(boundaries))


def _create_bucket(task: InverseProblem, sets: Sets, indices: Tensor) -> _Bucket:
    design, measured = task.schema.split_rows(sets.to_padded(indices).double())
    return _Bucket(indices, design.where(~design.isnan(), design[:, :1]), measured.contiguous())
