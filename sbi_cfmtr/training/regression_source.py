"""Batches of noise-free rows from true solves, on which a surrogate is trained."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..surrogates.regression_network import OutputScale
from .batches import Batch, Split
from .pool_source import PoolSource


class RegressionRows(NamedTuple):
    """The normalized parameters `z`, (B, D), and `rows`, (B, P, F), of a `RegressionNetwork`."""

    z: Tensor
    rows: Tensor

    @classmethod
    def from_pools(cls, pools: PoolSource, scale: OutputScale) -> Self:
        """Standardize and weight the values. Some noise models draw from the global generators."""
        values = pools.values.double()
        weights = scale.compute_weights(pools.task, values, pools.theta, pools.designs)
        columns = [pools.designs, scale.encode_values(values), weights]
        return cls(pools.z, torch.cat([column.to(pools.designs) for column in columns], -1))

    def create_validation_batches(self, batch_size: int, stream: RandomStream) -> list[Batch]:
        """Return all rows."""
        batches = zip(self.z.split(batch_size), self.rows.split(batch_size), strict=True)
        return [Batch(z, rows, padded=False) for z, rows in batches]


@dataclass(frozen=True)
class RegressionSource:
    """Single rows of the `training` solves, with other solves held out for `validation`."""

    #: The error of a regression of noise-free values decreases for many epochs.
    step_count_weight: ClassVar[int] = 10_000
    weight_decay_weight: ClassVar[float] = 1

    training: RegressionRows
    validation: RegressionRows

    def __len__(self) -> int:
        return len(self.training.z)

    def split_validation(self, fraction: float) -> Split:
        """Return the two parts, whatever `fraction` is."""
        return Split(self, self.validation)

    def sample_batch(self, step: int, batch_size: int, seed: int, stream: RandomStream) -> Batch:
        """Return `batch_size` random rows, each as a set of its own."""
        z, rows = self.training
        generator = stream.get_generator(z.device)
        solve_indices, row_indices = (
            torch.randint(count, (batch_size,), device=z.device, generator=generator)
            for count in rows.shape[:2]
        )
        return Batch(z[solve_indices], rows[solve_indices, row_indices, None], padded=False)
