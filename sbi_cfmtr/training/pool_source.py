"""Batches that subsample the row pools of a task's simulations, with new noise at every step."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from ..data.sets import Sets
from ..data.training_range import TrainingRange
from ..numerics.random import RandomStream
from ..problem.design_patterns import Pattern, sample_subsets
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

#: The fraction of a batch whose rows follow a design pattern. The other sets have random rows.
_PATTERN_FRACTION = 1 / 3
_VALIDATION_BATCH_COUNT = 12
#: The number of rows above which `collect_examples` uses a subset of the simulations.
_EXAMPLE_ROW_COUNT = 2_000_000


@dataclass(frozen=True)
class PoolSource:
    """Simulations that were each solved once at a pool of P designs, from which sets are sampled.

    Attributes:
        task: The task that was solved.
        z: Normalized parameters, (B, D).
        theta: The same parameters on the prior's scale, (B, D).
        designs: The pools, (B, P, E).
        values: The model's output at `theta` and `designs`, (B, P, V); NaN where it failed.
        weights: The relative frequency of each simulation in batches, (B,); None for equal ones.
    """

    step_count_weight: ClassVar[int] = 6
    #: Lower than `step_count_weight`, because all sets of a simulation have the same θ.
    weight_decay_weight: ClassVar[float] = 2.5

    task: InverseProblem
    z: Tensor
    theta: Tensor
    designs: Tensor
    values: Tensor
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.z)

    def split_validation(self, fraction: float) -> Split:
        """Hold out about `fraction` of the simulations for validation."""
        mask = compute_validation_mask(len(self), fraction).to(self.z.device)
        return Split(self.select_simulations(~mask), self.select_simulations(mask))

    def sample_batch(self, step: int, batch_size: int, seed: int, stream: RandomStream) -> Batch:
        """Return the batch of `step`, with up to `batch_size` sets of one row count."""
        set_count, row_count = self._compute_batch_shape(step, batch_size)
        indices = sample_indices(len(self), self.weights, set_count, stream, self.z.device)
        return self._sample_sets(indices, row_count, step, stream)

    def create_validation_batches(self, batch_size: int, stream: RandomStream) -> list[Batch]:
        """Return batches of several row counts, which cycle through the simulations."""
        batches = []
        start = 0
        for step in range(_VALIDATION_BATCH_COUNT):
            set_count, row_count = self._compute_batch_shape(step, batch_size)
            indices = torch.arange(start, start + set_count, device=self.z.device) % len(self)
            if self.weights is not None:
                indices = sample_indices(len(self), self.weights, set_count, stream, self.z.device)
            batches.append(self._sample_sets(indices, row_count, step, stream))
            start += set_count
        return [batch for batch in batches if len(batch.z)]

    def collect_examples(self, stream: RandomStream) -> Examples:
        """Return entire pools with noise as sets, and the range of the sets in batches."""
        stride = max(1, self.values.shape[:2].numel() // _EXAMPLE_ROW_COUNT)
        pools = self.select_simulations(slice(None, None, stride))
        with stream.as_global():
            measured = self.task.sample_measurements(pools.values, pools.theta, pools.designs)
        sets = Sets.from_padded(torch.cat([pools.designs, measured], -1))
        sets = sets.select_rows(sets.rows.isfinite().all(1))
        training_range = replace(
            TrainingRange.from_sets(sets),
            row_count_range=self.task.num_rows,
            has_missing=flag_masked_columns(self.task.schema),
        )
        return Examples(sets, training_range)

    def select_simulations(self, indices: Tensor | slice) -> "PoolSource":
        """Return the simulations at `indices`, or where a mask is true."""
        tensors = (self.z, self.theta, self.designs, self.values)
        z, theta, designs, values = (tensor[indices] for tensor in tensors)
        weights = None if self.weights is None else self.weights[indices]
        return PoolSource(self.task, z, theta, designs, values, weights)

    def subsample_rows(self, max_cell_count: int, stream: RandomStream) -> "PoolSource":
        """Return random rows of each pool: at least one, and about `max_cell_count` values."""
        solve_count, pool_size, column_count = self.values.shape
        row_count = max(1, max_cell_count // (solve_count * column_count))
        if row_count >= pool_size:
            return self
        indices = sample_subsets(solve_count, pool_size, row_count, stream, self.z.device)[
            ..., None
        ]
        designs = self.designs.take_along_dim(indices, 1)
        return replace(self, designs=designs, values=self.values.take_along_dim(indices, 1))

    @cached_property
    def _has_failures(self) -> bool:
        return not self.values.isfinite().all()

    @cached_property
    def _patterns(self) -> tuple[Pattern, ...]:
        # A replicated row needs independent noise, which a simulator's stored output lacks.
        return self.task.design_sampler.list_patterns(replicates=self.task.has_likelihood)

    @cached_property
    def _varying_columns(self) -> Tensor:
        return self.task.design_sampler.varying_columns.to(self.z.device, non_blocking=True)

    def _compute_batch_shape(self, step: int, batch_size: int) -> tuple[int, int]:
        """Return the set count and the row count, which covers its range evenly over the steps."""
        row_count = self.task.design_sampler.get_row_count(step)
        set_count = max(MIN_BATCH_SIZE, batch_size * ROWS_PER_BATCH_SLOT // row_count)
        return min(batch_size, set_count), row_count

    def _sample_row_indices(
        self, indices: Tensor, row_count: int, step: int, stream: RandomStream
    ) -> Tensor:
        """Return (B, row_count) indices into the pools. For speed, a step uses one pattern."""
        pattern_count = round(_PATTERN_FRACTION * len(indices)) if self._patterns else 0
        pool_size = self.values.shape[1]
        random_rows = sample_subsets(
            len(indices) - pattern_count, pool_size, row_count, stream, indices.device
        )
        if not pattern_count:
            return random_rows
        pattern = self._patterns[step % len(self._patterns)]
        coordinates = self.designs[indices[:pattern_count]][..., self._varying_columns]
        return torch.cat([pattern(coordinates, row_count, stream), random_rows])

    def _sample_sets(
        self, indices: Tensor, row_count: int, step: int, stream: RandomStream
    ) -> Batch:
        row_index = (indices[:, None], self._sample_row_indices(indices, row_count, step, stream))
        design = self.designs[row_index]
        with stream.as_global():
            measured = self.task.sample_measurements(
                self.values[row_index], self.theta[indices], design
            )
        z = self.z[indices]
        x = torch.cat([design, mask_random_cells(measured, stream)], -1)
        if self._has_failures:
            # Only sets that contain a failed cell are excluded. Excluding the entire simulation
            # would bias the posterior at designs where the model succeeds.
            is_valid = measured.isfinite().flatten(1).all(1)
            z = z[is_valid]
            x = x[is_valid]
        return Batch(z, x, padded=False)
