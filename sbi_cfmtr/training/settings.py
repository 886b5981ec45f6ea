"""The hyperparameters of a training, and the schedules that derive from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..numerics.validation import parse_count
from .batches import BatchSource

_MAX_STEP_COUNT = 100_000_000
_MIN_DEFAULT_STEP_COUNT = 1000
_MAX_DEFAULT_STEP_COUNT = 30_000
_STEP_COUNT_EXPONENT = 0.8
#: On a surrogate, the step count grows linearly up to the base, and then with the cube root.
_SURROGATE_STEPS_PER_SOLVE = 8
_SURROGATE_BASE_STEP_COUNT = 8000
_SURROGATE_STEP_COUNT_FACTOR = 500
#: The number of stored sets at which the weight decay would be 1.
_UNIT_DECAY_SET_COUNT = 5000
MIN_WEIGHT_DECAY = 0.02
_MAX_WEIGHT_DECAY = 0.7
_MAX_WARMUP_STEP_COUNT = 50
#: The final fraction of the steps in which the learning rate decreases to zero.
_DECAY_FRACTION = 0.8
#: The step after which the learning rate also decreases as 1 / sqrt(step).
_FULL_RATE_STEP_COUNT = 1000


@dataclass(frozen=True)
class TrainingSettings:
    """The hyperparameters that, with the data and the initial weights, determine a training.

    Attributes:
        step_count: The number of steps, unless `adapts_length` or early stopping changes it.
        seed: The seed of the batches, and of new weights.
        batch_size: The maximum number of sets in a step.
        learning_rate: The peak learning rate.
        validation_fraction: The fraction of the simulations that is held out.
        stop_after_epochs: The number of validations, and of epochs, without improvement after
            which training stops.
        clip_max_norm: The maximum gradient norm; None for no clipping.
        adapts_length: Whether the validation losses may shorten or extend a loop.
        uses_cuda_graph: Whether a step on a CUDA device replays a graph, on padded batches.
    """

    step_count: int
    seed: int
    batch_size: int
    learning_rate: float
    validation_fraction: float
    stop_after_epochs: int
    clip_max_norm: float | None
    adapts_length: bool = False
    uses_cuda_graph: bool = False

    def __post_init__(self) -> None:
        parse_count(self.step_count, "steps", 1, _MAX_STEP_COUNT)
        if not 0 < self.validation_fraction < 1:
            raise ValueError(
                f"validation_fraction must be in (0, 1); got {self.validation_fraction}."
            )
        if not (self.batch_size >= 1 and self.learning_rate > 0 and self.stop_after_epochs >= 1):
            raise ValueError(
                "training_batch_size, learning_rate and stop_after_epochs must be positive; got "
                f"{self.batch_size}, {self.learning_rate} and {self.stop_after_epochs}."
            )


def count_equivalent_sets(sources: Sequence[BatchSource]) -> int:
    """Return the number of stored sets that are as informative as `sources`."""
    return sum(len(source) * source.step_count_weight for source in sources)


def compute_default_step_count(sources: Sequence[BatchSource]) -> int:
    """Return the step count of one training loop, which grows with the number of simulations."""
    step_count = round(count_equivalent_sets(sources) ** _STEP_COUNT_EXPONENT)
    return min(max(step_count, _MIN_DEFAULT_STEP_COUNT), _MAX_DEFAULT_STEP_COUNT)


def compute_surrogate_step_count(sources: Sequence[BatchSource]) -> int:
    """Return the step count of a training on a surrogate, which the flow cannot memorize."""
    solve_count = sum(map(len, sources))
    step_count = max(
        min(_SURROGATE_STEPS_PER_SOLVE * solve_count, _SURROGATE_BASE_STEP_COUNT),
        round(_SURROGATE_STEP_COUNT_FACTOR * solve_count ** (1 / 3)),
        compute_default_step_count(sources),
    )
    return min(step_count, _MAX_DEFAULT_STEP_COUNT)


def compute_weight_decay(sources: Sequence[BatchSource]) -> float:
    """Return a weight decay whose time constant is a fixed number of epochs.

    It is strong for small datasets, which would overfit, and weak for large ones.
    """
    set_count = sum(len(source) * source.weight_decay_weight for source in sources)
    return min(max(_UNIT_DECAY_SET_COUNT / set_count, MIN_WEIGHT_DECAY), _MAX_WEIGHT_DECAY)


def compute_learning_rate_factor(
    step: int, step_count: int, decay_exponent: int = 1, decay_scale: float = 1.0
) -> float:
    """Return the factor of the peak learning rate: a warmup, a plateau and a polynomial decay.

    Gradient noise limits long runs, so the factor also decreases as 1 / sqrt(`step`).
    """
    warmup = (step + 1) / min(_MAX_WARMUP_STEP_COUNT, 1 + step_count // 10)
    decay = (decay_scale * (1 - step / step_count) / _DECAY_FRACTION) ** decay_exponent
    return min(warmup, 1.0, decay) * min(1.0, math.sqrt(_FULL_RATE_STEP_COUNT / (step + 1)))
