"""The base classes of observation models."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.censoring import Limits
from .density import check_independent_cells, compute_log_prob, flag_valid_parameters, sample_cells
from .domain import PredictionDomain
from .names import Reference, Requirement, TaskNames
from .scale import bind_scale, has_names, list_entries, validate_scale

#: A negative prediction counts as a solver's rounding error up to the sum of these tolerances.
#: The second is relative to the largest prediction in the same set and column.
_ABSOLUTE_TOLERANCE = 1e-6
_RELATIVE_TOLERANCE = 1e-3
_INFORMATION_DRAW_COUNT = 64


class ObservationModel(ABC):
    """The distribution of measurements around the predictions of a forward model.

    Only `__call__` is abstract. The other methods work for any distribution, and a subclass
    overrides those for which it has a closed form. Draws use the global generators, because
    `Distribution.sample` accepts no generator.
    """

    #: The measurements that are possible, for error messages. It is empty if they are unknown.
    support_description: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field, requirement in self.requirements.items():
            validate_scale(getattr(self, field), field, requirement)

    @abstractmethod
    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        """Create the distribution of the measurements.

        Args:
            prediction: The noise-free predictions, (B, N, V).
            theta: The parameters, (B, D).
            design: The design, (N, E) or (B, N, E).

        Returns:
            A distribution with batch shape (B, N, V) and an empty event shape.
        """

    @property
    def name(self) -> str:
        """The name of the model in error messages."""
        return type(self).__name__

    @property
    def domain(self) -> PredictionDomain:
        """The range outside which a prediction is a failed simulation, as far as it is known."""
        return PredictionDomain()

    @property
    def requirements(self) -> dict[str, Requirement]:
        """The valid values of each dataclass field of type `Scale`, which may contain names."""
        return {}

    @property
    def limits(self) -> Limits:
        """The limits at which all columns of this model are censored."""
        return Limits()

    @property
    def uncensored(self) -> "ObservationModel":
        """This model without its limits."""
        return self

    @property
    def design_references(self) -> list[Reference]:
        """The design columns that the fields in `requirements` name."""
        entries = [
            entry for name in self.requirements for entry in list_entries(getattr(self, name))
        ]
        return [
            entry for entry in entries if isinstance(entry, Reference) and not entry.is_parameter
        ]

    @property
    def reads_design(self) -> bool:
        """Whether the distribution may depend on the design."""
        return bool(self.design_references)

    def bind_names(self, names: TaskNames) -> "ObservationModel":
        """Return this model with its strings resolved to parameters and design columns.

        Args:
            names: The names of the task.

        Returns:
            A model that can be evaluated. It is this one if it has no strings.

        Raises:
            ValueError: If a name is unknown or ambiguous.
        """
        changes = {
            field: bind_scale(getattr(self, field), field, requirement, names)
            for field, requirement in self.requirements.items()
            if has_names(getattr(self, field))
        }
        return replace(self, **changes) if changes else self  # type: ignore[type-var]

    def split_columns(self) -> list[tuple[slice, "ObservationModel"]]:
        """Split a combination of models into its parts.

        Returns:
            Each slice of the measured columns with its model: by default all columns with this one.
        """
        return [(slice(None), self)]

    def sample(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Sample one measurement for each cell.

        Args:
            prediction: The noise-free predictions, (B, N, V).
            theta: The parameters, (B, D).
            design: The design, (N, E) or (B, N, E).

        Returns:
            The measurements, (B, N, V), with NaN where `prediction` is not finite.
        """
        is_solved = prediction.isfinite()
        # A store may contain predictions with rounding errors beyond the domain.
        distribution = self(
            self.domain.clamp_prediction(prediction.where(is_solved, 1)), theta, design
        )
        return sample_cells(distribution).to(prediction).where(is_solved, torch.nan)

    def compute_cell_log_prob(
        self, prediction: Tensor, theta: Tensor, design: Tensor, measured: Tensor
    ) -> Tensor:
        """Compute the log density of each measured cell.

        Args:
            prediction: The noise-free predictions, (B, N, V).
            theta: The parameters, (B, D).
            design: The design, (N, E) or (B, N, E).
            measured: The measurements, (N, V) or (B, N, V), with NaN for missing values.

        Returns:
            The log densities, (B, N, V): 0 for a missing value, and otherwise -inf where
            `prediction` is not finite or `measured` is outside the support.

        Raises:
            ValueError: If the distribution has a non-empty event shape.
        """
        is_solved = prediction.isfinite()
        is_present = ~measured.isnan()
        # In float64, because the terms of a large count's log probability nearly cancel.
        distribution = self(prediction.where(is_solved, 1).double(), theta.double(), design)
        check_independent_cells(distribution)
        log_prob = compute_log_prob(distribution, measured.where(is_present, 1).double())
        return log_prob.to(prediction).where(is_solved, -torch.inf).where(is_present, 0)

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Mark the predictions outside the model's domain as failed.

        Args:
            prediction: The noise-free predictions, (B, N, V).
            theta: The parameters, (B, D).
            design: The design, (N, E) or (B, N, E).

        Returns:
            `prediction`, with NaN where the distribution is undefined. If it is undefined only
            because of a negative rounding error, the prediction becomes 0.
        """
        is_valid = self._flag_valid_predictions(prediction, theta, design)
        if is_valid.all():
            return prediction
        prediction = prediction.where(is_valid, _clamp_rounding_errors(prediction))
        return prediction.where(self._flag_valid_predictions(prediction, theta, design), torch.nan)

    @torch.no_grad()
    def _flag_valid_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        try:
            distribution = self(
                prediction.where(prediction.isfinite(), 1), theta.to(prediction), design
            )
            is_valid = flag_valid_parameters(distribution)
            return is_valid.to(prediction.device).expand(prediction.shape)
        except (ValueError, RuntimeError):
            # The error is in the noise model, so `sample` and `compute_cell_log_prob` raise it.
            return torch.ones_like(prediction, dtype=torch.bool)

    def flag_impossible_measurements(self, measured: Tensor, design: Tensor) -> Tensor:
        """Flag the measurements that are known to be outside the support for every prediction.

        Args:
            measured: The measurements, (N, V). NaN is never flagged.
            design: Their design, (N, E).

        Returns:
            The flags, (N, V).
        """
        return torch.zeros_like(measured, dtype=torch.bool)

    @torch.enable_grad()
    def compute_sqrt_information(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Compute the square root of each cell's Fisher information about its prediction.

        Without a closed form, it is estimated from the scores of 64 simulated measurements.

        Args:
            prediction: The noise-free predictions, (B, N, V).
            theta: The parameters, (B, D).
            design: The design, (N, E) or (B, N, E).

        Returns:
            The square roots, (B, N, V).
        """
        variable = prediction.clone().requires_grad_()
        squared_score_sum = torch.zeros_like(prediction)
        for _ in range(_INFORMATION_DRAW_COUNT):
            log_prob = self.compute_cell_log_prob(
                variable, theta, design, self.sample(prediction, theta, design)
            )
            squared_score_sum += torch.autograd.grad(log_prob.sum(), variable)[0].square()
        return (squared_score_sum / _INFORMATION_DRAW_COUNT).sqrt()


class NonNegativeModel(ObservationModel):
    """An observation model whose prediction must not be negative, such as a mean count."""

    @property
    def domain(self) -> PredictionDomain:
        """The non-negative numbers."""
        return PredictionDomain(is_non_negative=(True,))

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return `prediction`, with 0 for negative rounding errors and NaN for lower values."""
        return _clamp_rounding_errors(prediction)


class ProbabilityModel(ObservationModel):
    """An observation model whose prediction is a probability."""

    @property
    def domain(self) -> PredictionDomain:
        """The interval from 0 to 1."""
        return PredictionDomain(is_non_negative=(True,), is_probability=(True,))

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return `prediction`, with rounding errors clamped to [0, 1] and NaN for other values."""
        return clamp_probability(prediction)


def clamp_prediction(prediction: Tensor, minimum: float) -> Tensor:
    """Clamp `prediction` to a positive `minimum`, with NaN below -`_ABSOLUTE_TOLERANCE`."""
    return prediction.clamp(min=minimum).masked_fill(prediction < -_ABSOLUTE_TOLERANCE, torch.nan)


def clamp_probability(prediction: Tensor) -> Tensor:
    """Clamp (B, N, V) predictions to [0, 1] within the tolerances, with NaN beyond them."""
    is_too_large = prediction > 1 + _RELATIVE_TOLERANCE
    return _clamp_rounding_errors(prediction.clamp(max=1)).masked_fill(is_too_large, torch.nan)


def _clamp_rounding_errors(prediction: Tensor) -> Tensor:
    """Replace negative (B, N, V) predictions by 0 within the tolerances, and by NaN beyond."""
    column_maximum = prediction.detach().nan_to_num(0.0, 0.0, 0.0).amax(1, keepdim=True).relu()
    lower_bound = -_ABSOLUTE_TOLERANCE - _RELATIVE_TOLERANCE * column_maximum
    return prediction.clamp(min=0).masked_fill(prediction < lower_bound, torch.nan)
