"""Training batches, the interfaces of their sources, and the logic that the sources share.

A batch depends only on its step number, the seed and the step's random stream, so training can
resume at any step.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.sets import Sets
from ..data.training_range import TrainingRange
from ..numerics.random import RandomStream, derive_seed

#: A set with more rows than this occupies several slots of the batch size.
ROWS_PER_BATCH_SLOT = 16
#: The number of sets below which large sets do not reduce a batch.
MIN_BATCH_SIZE = 16
MAX_VALIDATION_COUNT = 2048
#: Differs from typical user seeds: a θ drawn with the same seed would correlate with the split.
_SPLIT_SEED = derive_seed(*b"hold out")
#: The fraction of sets in which `mask_random_cells` removes measurements.
_MASKED_SET_FRACTION = 0.15
#: Missing rates are uniform on [-0.15, 1.15], so that complete and empty columns both occur.
_MIN_MISSING_RATE = -0.15
_MISSING_RATE_SPAN = 1.3


class Batch(NamedTuple):
    """The input of one training step.

    Attributes:
        z: Normalized parameters, (B, D).
        x: Sets, (B, N, F).
        padded: Whether any set is padded with rows of NaN.
    """

    z: Tensor
    x: Tensor
    padded: bool

    def select_sets(self, indices: Tensor | slice) -> "Batch":
        """Return the sets at `indices`."""
        return Batch(self.z[indices], self.x[indices], self.padded)


class Examples(NamedTuple):
    """Representative `sets` of a source, and the `training_range` of all its sets."""

    sets: Sets
    training_range: TrainingRange


class ValidationSource(Protocol):
    """Simulations on which a model is validated."""

    def create_validation_batches(self, batch_size: int, stream: RandomStream) -> list[Batch]:
        """Return batches of up to `batch_size` sets that cover the simulations."""


class BatchSource(Protocol):
    """Simulations on which a model is trained."""

    @property
    def step_count_weight(self) -> int:
        """The number of stored sets that one simulation counts as in the default step count."""

    @property
    def weight_decay_weight(self) -> float:
        """The number of stored sets that one simulation counts as in the weight decay."""

    def __len__(self) -> int:
        """Return the number of simulations."""

    def split_validation(self, fraction: float) -> "Split":
        """Hold out about `fraction` of the simulations for validation."""

    def sample_batch(self, step: int, batch_size: int, seed: int, stream: RandomStream) -> Batch:
        """Return the batch of `step`, with up to `batch_size` sets.

        `seed` is the same at all steps and determines the epochs. `stream` is that of the step.
        """


class SimulationSource(BatchSource, Protocol):
    """A source of real simulations, from which a network's input scaling can be initialized."""

    def collect_examples(self, stream: RandomStream) -> Examples:
        """Return representative sets and the range of all sets."""


class Split(NamedTuple):
    """Disjoint parts of a source."""

    training: BatchSource
    validation: ValidationSource


def compute_validation_mask(simulation_count: int, fraction: float) -> Tensor:
    """Return a mask of the validation simulations, which leaves neither part empty.

    Appending simulations moves none from training to validation, and none from validation to
    training until `MAX_VALIDATION_COUNT` is reached.
    """
    scores = torch.rand(simulation_count, generator=RandomStream(_SPLIT_SEED).generator)
    mask = scores < min(fraction, MAX_VALIDATION_COUNT / simulation_count)
    mask[scores.argmin()] = True
    mask[scores.argmax()] = False
    return mask


def sample_indices(
    size: int,
    weights: Tensor | None,
    count: int,
    stream: RandomStream,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Draw `count` indices below `size` with replacement, uniformly or by (`size`,) `weights`."""
    generator = stream.get_generator(device)
    if weights is None:
        return torch.randint(size, (count,), device=device, generator=generator)
    return weights.multinomial(count, replacement=True, generator=generator)


def mask_random_cells(measured: Tensor, stream: RandomStream) -> Tensor:
    """Set cells of some (B, N, V) measurements to NaN, but never all cells of a row.

    Each column of each set has a random missing rate.
    """
    set_count, _, column_count = measured.shape
    if column_count == 1:
        return measured
    device = measured.device
    generator = stream.get_generator(device)
    uniform = torch.rand(set_count, 1, column_count, device=device, generator=generator)
    missing_rate = _MISSING_RATE_SPAN * uniform + _MIN_MISSING_RATE
    margins = torch.rand_like(measured, generator=generator) - missing_rate
    is_missing = (margins < 0) & (margins < margins.amax(-1, keepdim=True))
    set_scores = torch.rand(set_count, 1, 1, device=device, generator=generator)
    return measured.masked_fill(is_missing & (set_scores < _MASKED_SET_FRACTION), torch.nan)


def flag_masked_columns(schema: Schema) -> tuple[bool, ...]:
    """Return for each column of `schema` whether `mask_random_cells` can set it to NaN."""
    measured_count = len(schema.measured)
    return (False,) * len(schema.design) + (measured_count > 1,) * measured_count
