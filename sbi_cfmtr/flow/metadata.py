"""The description of the data that an estimator was trained on."""

from dataclasses import dataclass, field
from typing import Any

from ..data.schema import Schema
from ..data.training_range import TrainingRange
from .noise_fingerprint import NoiseFingerprint


@dataclass(frozen=True)
class ModelMetadata:
    """The properties of the training data that are stored with the weights.

    Attributes:
        schema: The names and roles of the parameters and columns.
        training_range: The row counts and column ranges of the training sets.
        origin: The "name" and "arguments" of the simulated task, if it has a name.
        target_observation: After sequential training, the rows of the only set for which the
            estimator is valid.
        noise_fingerprint: Identifies the noise, if the simulations are from a task that has one.
    """

    schema: Schema
    training_range: TrainingRange
    origin: dict[str, Any] | None = None
    target_observation: list[list[float]] | None = None
    noise_fingerprint: NoiseFingerprint | None = field(default=None, compare=False)
