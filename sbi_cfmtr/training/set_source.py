"""Batches of fixed sets, which are read in epochs."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.sets import Sets
from ..data.training_range import TrainingRange
from ..numerics.random import RandomStream, derive_seed
from ..problem.inverse_problem import InverseProblem
from .batches import (
    MIN_BATCH_SIZE,
    ROWS_PER_BATCH_SLOT,
    Batch,
    Examples,
    Split,
    compute_validation_mask,
    flag_masked_columns,
    mask_random_cells,
    sample_indices,
)

#: Weighted validation sets are resampled this many times over, so that few are left out.
_VALIDATION_OVERSAMPLING = 4


class _EpochKey(NamedTuple):
    epoch: int
    batch_size: int
    seed: int


class SetSource:
    """Pairs of parameters `z`, (B, D), and `sets`, batched by similar row count.

    With `weights`, (B,), on the CPU, each epoch resamples the pairs in proportion to them.
    """

    step_count_weight = 1
    weight_decay_weight = 1.0

    def __init__(self, z: Tensor, sets: Sets, weights: Tensor | None = None) -> None:
        self.z = z
        self.sets = sets
        self.weights = weights
        self._row_counts = sets.row_counts.cpu()
        self._epoch_key: _EpochKey | None = None
        self._epoch_batches: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.z)

    def copy_without_weights(self) -> "SetSource":
        """Return the same pairs with equal weights, which suit a model of the likelihood."""
        return self._create_source(self.z, self.sets, None)

    def split_validation(self, fraction: float) -> Split:
        """Hold out about `fraction` of the sets for validation."""
        return Split(*self.split_sets(fraction))

    def split_sets(self, fraction: float) -> tuple["SetSource", "SetSource"]:
        """Return the training and validation parts of `split_validation` as set sources."""
        mask = compute_validation_mask(len(self), fraction).to(self.z.device)
        return self._select_sets(~mask), self._select_sets(mask)

    def sample_batch(self, step: int, batch_size: int, seed: int, stream: RandomStream) -> Batch:
        """Return the batch of `step`, with up to `batch_size` sets."""
        # The number of batches in an epoch does not depend on the seed.
        batch_count = len(self._epoch_batches or self._partition_epoch(batch_size, 0))
        epoch, batch_index = divmod(step, batch_count)
        key = _EpochKey(epoch, batch_size, seed)
        if key != self._epoch_key:
            self._epoch_batches = self._partition_epoch(batch_size, derive_seed(seed, epoch))
            self._epoch_key = key
        return self._gather_batch(self._epoch_batches[batch_index], stream)

    def create_validation_batches(self, batch_size: int, stream: RandomStream) -> list[Batch]:
        """Return batches of all sets, or of a weighted resample of them."""
        epoch_count = 1 if self.weights is None else _VALIDATION_OVERSAMPLING
        partition = self._partition_epoch(batch_size, 0, epoch_count)
        return [self._gather_batch(indices, stream) for indices in partition]

    def collect_examples(self, stream: RandomStream) -> Examples:
        """Return all sets and their range."""
        return Examples(self.sets, TrainingRange.from_sets(self.sets))

    def _select_sets(self, mask: Tensor) -> "SetSource":
        weights = None if self.weights is None else self.weights[mask.cpu()]
        return self._create_source(self.z[mask], self.sets.select_sets(mask), weights)

    def _create_source(self, z: Tensor, sets: Sets, weights: Tensor | None) -> "SetSource":
        return SetSource(z, sets, weights)

    def _partition_epoch(self, batch_size: int, seed: int, epoch_count: int = 1) -> list[Tensor]:
        """Return the set indices of each batch of an epoch, each sorted by row count."""
        stream = RandomStream(seed)
        generator = stream.generator
        max_slot_count = max(1, batch_size / MIN_BATCH_SIZE)
        slot_counts = (self._row_counts.double() / ROWS_PER_BATCH_SLOT).clamp(1, max_slot_count)
        if self.weights is None:
            indices = torch.randperm(len(self), generator=generator)
        else:
            indices = sample_indices(len(self), self.weights, epoch_count * len(self), stream)
        indices = indices[self._row_counts[indices].argsort(stable=True)]
        slot_ends = slot_counts[indices].cumsum(0)
        total_slot_count = slot_ends[-1]
        if self.weights is not None:  # The expectation does not depend on the seed.
            total_slot_count = (
                len(indices) * (slot_counts * self.weights).sum() / self.weights.sum()
            )
        batch_count = (total_slot_count / batch_size).ceil()
        batch_labels = (slot_ends * batch_count / slot_ends[-1]).ceil().long()
        _, set_counts = batch_labels.unique_consecutive(return_counts=True)
        batches = indices.split(set_counts.tolist())
        batch_order = torch.randperm(len(batches), generator=generator)
        return [batches[index] for index in batch_order.tolist()]

    def _gather_batch(self, indices: Tensor, stream: RandomStream) -> Batch:
        min_row_count = int(self._row_counts[indices[0]])
        max_row_count = int(self._row_counts[indices[-1]])
        indices = indices.to(self.z.device, non_blocking=True)
        x = self.sets.to_padded(indices, max_row_count)
        return Batch(self.z[indices], x, padded=min_row_count < max_row_count)


class SimulatedSetSource(SetSource):
    """Sets from the simulator of `task`, whose rows cannot be subsampled.

    Batches keep all rows of a set, and mask random cells.
    """

    def __init__(
        self, task: InverseProblem, z: Tensor, sets: Sets, weights: Tensor | None = None
    ) -> None:
        super().__init__(z, sets, weights)
        self._task = task

    def collect_examples(self, stream: RandomStream) -> Examples:
        """Return all sets and their range, which includes the masked cells."""
        training_range = TrainingRange.from_sets(self.sets)
        min_row_count, max_row_count = training_range.row_count_range
        # A store of format 1 has a single row count, so it does not cover all of `num_rows`.
        if min_row_count < max_row_count:
            training_range = replace(training_range, row_count_range=self._task.num_rows)
        has_missing = flag_masked_columns(self._task.schema)
        return Examples(self.sets, replace(training_range, has_missing=has_missing))

    def _create_source(self, z: Tensor, sets: Sets, weights: Tensor | None) -> SetSource:
        return SimulatedSetSource(self._task, z, sets, weights)

    def _gather_batch(self, indices: Tensor, stream: RandomStream) -> Batch:
        batch = super()._gather_batch(indices, stream)
        design, measured = self._task.schema.split_rows(batch.x)
        return batch._replace(x=torch.cat([design, mask_random_cells(measured, stream)], -1))
