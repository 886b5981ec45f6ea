"""Batches of sets that a learned model generates: a row emulator, or a surrogate of `forward`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..problem.inverse_problem import InverseProblem
from ..surrogates.forward_surrogate import predict_values
from ..surrogates.regression_network import RegressionNetwork
from ..surrogates.row_emulator import RowEmulator
from .batches import Batch, BatchSource, Split, ValidationSource


class Parameters(NamedTuple):
    """B parameter vectors: `theta`, and the coordinates `z` that the flow learns."""

    theta: Tensor
    z: Tensor


#: Maps a count B and a stream to B draws from the prior.
type ParameterSampler = Callable[[int, RandomStream], Parameters]
#: Maps a count B and a stream to normalized parameters, (B, D).
type CoordinateSampler = Callable[[int, RandomStream], Tensor]
#: Returns a batch with the designs and the missing cells of another, at new parameters.
type SetSampler = Callable[[Batch, RandomStream], Batch]


@dataclass(frozen=True)
class EmulatorSetSampler:
    """A `SetSampler` whose measurements are drawn from `emulator`."""

    emulator: RowEmulator
    sample_coordinates: CoordinateSampler

    def __call__(self, batch: Batch, stream: RandomStream) -> Batch:
        z = self.sample_coordinates(len(batch.x), stream)
        z = z.to(self.emulator.device, non_blocking=True)
        return Batch(z, self.emulator.sample_sets(z, batch.x.to(z.device), stream), batch.padded)


@dataclass(frozen=True)
class SurrogateSetSampler:
    """A `SetSampler` that adds the noise of `task` to the predictions of `network`."""

    task: InverseProblem
    network: RegressionNetwork
    sample_parameters: ParameterSampler

    @torch.no_grad()
    def __call__(self, batch: Batch, stream: RandomStream) -> Batch:
        device = self.network.device
        theta, z = (tensor.to(device) for tensor in self.sample_parameters(len(batch.x), stream))
        design, real_measured = self.task.schema.split_rows(batch.x.to(device))
        theta = theta.to(design)
        values = predict_values(self.network, z, design).to(design)
        with stream.as_global():
            values = self.task.screen_predictions(values, theta, design)
            measured = self.task.sample_measurements(values, theta, design)
        x = torch.cat([design, measured.masked_fill(real_measured.isnan(), torch.nan)], -1)
        # A prediction may be outside the noise's domain, as a probability above 1 is.
        is_valid = measured.isfinite().flatten(1).all(1)
        return Batch(z[is_valid], x[is_valid], batch.padded)


@dataclass(frozen=True)
class _EmulatedValidation:
    real_source: ValidationSource
    sample_sets: SetSampler

    def create_validation_batches(self, batch_size: int, stream: RandomStream) -> list[Batch]:
        batches = self.real_source.create_validation_batches(batch_size, stream)
        return [self.sample_sets(batch, stream) for batch in batches]


@dataclass(frozen=True)
class EmulatedSource:
    """Sets with the designs of `real_source`, and with new parameters and measurements.

    Validation uses the real sets, unless `is_accurate` says that generated ones are equivalent.
    Those have a smaller variance, since each has its own parameters.
    """

    step_count_weight: ClassVar[int] = 100
    weight_decay_weight: ClassVar[float] = 100

    real_source: BatchSource
    sample_sets: SetSampler
    is_accurate: bool = False

    def __len__(self) -> int:
        return len(self.real_source)

    def split_validation(self, fraction: float) -> Split:
        """Hold out about `fraction` of the real sets for validation."""
        training, validation = self.real_source.split_validation(fraction)
        if self.is_accurate:
            validation = _EmulatedValidation(validation, self.sample_sets)
        return Split(replace(self, real_source=training), validation)

    def sample_batch(self, step: int, batch_size: int, seed: int, stream: RandomStream) -> Batch:
        """Return the real batch of `step` with its parameters and measurements replaced."""
        return self.sample_sets(
            self.real_source.sample_batch(step, batch_size, seed, stream), stream
        )
