"""One observation model for each measured column."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from .adapter import NoiseFunction, to_observation_model
from .base import ObservationModel
from .density import check_independent_cells, compute_log_prob, sample_cells
from .domain import PredictionDomain
from .names import TaskNames

#: The `noise` argument of a task: one model for all measured columns, or one for each by its name.
type NoiseLike = NoiseFunction | Mapping[str, NoiseFunction]


def bind_noise(noise: NoiseLike, names: TaskNames) -> ObservationModel:
    """Convert a task's `noise` argument to one observation model, with its names resolved.

    Raises:
        TypeError: If `noise` or one of its values is not a noise model.
        ValueError: If a name is unknown or ambiguous, or the keys are not the measured columns.
    """
    if not isinstance(noise, Mapping):
        return to_observation_model(noise).bind_names(names)
    if not names.measured:
        raise ValueError(
            "A dict of noise models needs measured_names, which gives the order of the model's "
            f"columns. Its keys are {list(noise)}."
        )
    if unknown := [name for name in noise if name not in names.measured]:
        raise ValueError(
            f"The keys {unknown} of noise are not in measured_names {list(names.measured)}."
        )
    if missing := [name for name in names.measured if name not in noise]:
        raise ValueError(f"noise has no model for the measured columns {missing}.")
    models = [to_observation_model(noise[name]).bind_names(names) for name in names.measured]
    return ColumnModels(tuple(models))


@dataclass(frozen=True)
class ColumnModels(ObservationModel):
    """The combination of V `models`, each of which receives one column, (B, N, 1)."""

    models: tuple[ObservationModel, ...]

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        distributions = [
            model(prediction[..., columns], theta, design)
            for columns, model in self.split_columns()
        ]
        return _ColumnDistributions(distributions, prediction.shape)

    @property
    def domain(self) -> PredictionDomain:
        """The domain of each column."""
        fields = zip(*(model.domain for model in self.models), strict=True)
        return PredictionDomain(*(sum(flags, ()) for flags in fields))

    @property
    def uncensored(self) -> ObservationModel:
        """The combination of the models without their limits."""
        return ColumnModels(tuple(model.uncensored for model in self.models))

    @property
    def reads_design(self) -> bool:
        """Whether any model depends on the design."""
        return any(model.reads_design for model in self.models)

    def split_columns(self) -> list[tuple[slice, ObservationModel]]:
        """Return each column's slice with its model."""
        return [(slice(index, index + 1), model) for index, model in enumerate(self.models)]

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Screen each column with its model."""
        return self._map_columns(lambda model: model.screen_predictions, prediction, theta, design)

    def compute_sqrt_information(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Compute each column with its model."""
        return self._map_columns(
            lambda model: model.compute_sqrt_information, prediction, theta, design
        )

    def _map_columns(
        self,
        get_method: Callable[[ObservationModel], Callable[[Tensor, Tensor, Tensor], Tensor]],
        prediction: Tensor,
        theta: Tensor,
        design: Tensor,
    ) -> Tensor:
        results = [
            get_method(model)(prediction[..., columns], theta, design)
            for columns, model in self.split_columns()
        ]
        return torch.cat(results, -1)


class _ColumnDistributions(Distribution):
    """The concatenation of V distributions of (B, N, 1) cells."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, distributions: Sequence[Distribution], shape: torch.Size) -> None:
        super().__init__(shape, validate_args=False)
        self.distributions = distributions

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # A count consumes an amount of random numbers that depends on its prediction. The other
        # columns are sampled first, so that one seed gives them the same noise at any prediction.
        order = sorted(enumerate(self.distributions), key=lambda entry: not entry[1].has_rsample)
        draws = {index: sample_cells(distribution, sample_shape) for index, distribution in order}
        return torch.cat([draws[index] for index in sorted(draws)], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        log_probs = []
        for distribution, column in zip(self.distributions, value.split(1, -1), strict=True):
            check_independent_cells(distribution)
            log_probs.append(compute_log_prob(distribution, column))
        return torch.cat(log_probs, -1)
