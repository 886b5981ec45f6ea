"""Observation models for counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution, NegativeBinomial, Poisson

from .base import NonNegativeModel, ProbabilityModel, clamp_prediction, clamp_probability
from .density import MIN_MEAN_COUNT
from .distributions import DegenerateBinomial
from .names import Requirement
from .scale import Scale, ScaleEntry, resolve_scale


class CountModel(NonNegativeModel):
    """An observation model whose measurements are non-negative integers."""

    support_description = "non-negative integers"

    def flag_impossible_measurements(self, measured: Tensor, design: Tensor) -> Tensor:
        """Flag the measurements that are negative or fractional."""
        return Requirement.COUNT.flag_violations(measured)


@dataclass(frozen=True)
class PoissonNoise(CountModel):
    """Poisson counts, whose mean and variance equal the prediction.

    A negative prediction is a failed simulation, unless it is a rounding error around 0.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import PoissonNoise
        >>> PoissonNoise()(torch.tensor([[[7.0]]]), torch.zeros(1, 1)).variance.item()
        7.0
    """

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        return Poisson(clamp_prediction(prediction, MIN_MEAN_COUNT), validate_args=False)


@dataclass(frozen=True)
class NegativeBinomialNoise(CountModel):
    """Overdispersed counts, whose mean m is the prediction and variance m + m² / `dispersion`.

    A negative prediction is a failed simulation, unless it is a rounding error around 0.

    Args:
        dispersion: The dispersion, in the forms that `GaussianNoise` accepts for `sd`. Large
            values approach `PoissonNoise`.

    Raises:
        ValueError: If a constant `dispersion` is not positive and finite.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import NegativeBinomialNoise
        >>> noise = NegativeBinomialNoise(dispersion=4.0)
        >>> distribution = noise(torch.tensor([[[10.0]]]), torch.zeros(1, 1))
        >>> round(distribution.mean.item(), 2), round(distribution.variance.item(), 2)
        (10.0, 35.0)
    """

    dispersion: Scale

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        dispersion = resolve_scale(self.dispersion, prediction, theta, design)
        logits = clamp_prediction(prediction, MIN_MEAN_COUNT).log() - dispersion.log()
        return NegativeBinomial(dispersion, logits=logits, validate_args=False)

    @property
    def requirements(self) -> dict[str, Requirement]:
        """`dispersion` must be positive."""
        return {"dispersion": Requirement.POSITIVE}


@dataclass(frozen=True)
class BinomialNoise(ProbabilityModel):
    """The number of successes in independent trials, whose probability is the prediction.

    A prediction outside [0, 1] is a failed simulation, unless it is a rounding error.

    Args:
        trials: The number of trials: an integer, the name of a design column, or a list with one
            of those for each measured column.

    Raises:
        TypeError: If `trials` is a function.
        ValueError: If a number is not a non-negative integer.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import BinomialNoise
        >>> BinomialNoise(20)(torch.tensor([[[0.25]]]), torch.zeros(1, 1)).mean.item()
        5.0
    """

    support_description = "integers from 0 to the number of trials"

    trials: ScaleEntry | Sequence[ScaleEntry]

    def __post_init__(self) -> None:
        if callable(self.trials):
            raise TypeError(
                "trials must be an integer or the name of a design column, not a function."
            )
        super().__post_init__()

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        trials = resolve_scale(self.trials, prediction, theta, design)
        return DegenerateBinomial(trials, clamp_probability(prediction), validate_args=False)

    @property
    def requirements(self) -> dict[str, Requirement]:
        """`trials` must be a count."""
        return {"trials": Requirement.COUNT}

    def flag_impossible_measurements(self, measured: Tensor, design: Tensor) -> Tensor:
        """Flag the measurements that are negative, fractional or above their number of trials."""
        trials = resolve_scale(self.trials, measured, torch.empty(0), design)
        return Requirement.COUNT.flag_violations(measured) | (measured > trials)

    def compute_sqrt_information(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return √(trials / (p (1 - p))) for each cell, (B, N, V), or 0 if p is 0 or 1."""
        variance = prediction * (1 - prediction)
        trials = resolve_scale(self.trials, prediction, theta, design)
        return (trials.sqrt() / variance.sqrt()).masked_fill(variance <= 0, 0)
