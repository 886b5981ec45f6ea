"""Observation models for real-valued measurements."""

from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, StudentT

from .base import NonNegativeModel, ObservationModel, clamp_prediction
from .distributions import DegenerateLogNormal, DegenerateNormal
from .names import Requirement
from .scale import Scale, list_entries, resolve_scale


@dataclass(frozen=True)
class GaussianNoise(ObservationModel):
    """Normal noise around a prediction m, whose variance is sd² + (relative_sd · m)².

    Args:
        sd: The additive standard deviation: a number, the name of a parameter or of a design
            column, a list with one of those for each measured column, or a function from θ,
            (B, D), to (B,) or (B, V).
        relative_sd: The standard deviation as a fraction of the prediction, in the same forms.

    Raises:
        TypeError: If neither is given.
        ValueError: If a number is negative or not finite, or both are 0 or absent for a column.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import GaussianNoise
        >>> prediction = torch.tensor([[[10.0, 20.0]]])
        >>> theta = torch.tensor([[3.0, 0.25]])
        >>> GaussianNoise([2.0, 1.0])(prediction, theta).stddev.tolist()
        [[[2.0, 1.0]]]
        >>> GaussianNoise(lambda theta: theta[:, -1])(prediction, theta).stddev.tolist()
        [[[0.25, 0.25]]]
        >>> GaussianNoise([12.0, 0.0], relative_sd=0.5)(prediction, theta).stddev.tolist()
        [[[13.0, 10.0]]]
    """

    sd: Scale | None = None
    relative_sd: Scale | None = None

    def __post_init__(self) -> None:
        if not self.requirements:
            raise TypeError("GaussianNoise needs sd, relative_sd or both.")
        super().__post_init__()
        if len(self.requirements) == 2:
            pairs = zip(cycle(list_entries(self.sd)), list_entries(self.relative_sd))
            swapped_pairs = zip(cycle(list_entries(self.relative_sd)), list_entries(self.sd))
            if (0, 0) in (*pairs, *swapped_pairs):
                raise ValueError(f"sd and relative_sd must not both be 0; got {self}.")

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.requirements)
        return f"{self.name}({arguments})"

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        sd = resolve_scale(0.0 if self.sd is None else self.sd, prediction, theta, design)
        if self.relative_sd is None:
            return Normal(prediction, sd, validate_args=False)
        proportional_sd = resolve_scale(self.relative_sd, prediction, theta, design) * prediction
        is_zero = (sd == 0) & (proportional_sd == 0)  # The gradient of `hypot` would be NaN.
        total_sd = proportional_sd.masked_fill(is_zero, 1).hypot(sd).masked_fill(is_zero, 0)
        return DegenerateNormal(prediction, total_sd, validate_args=False)

    @property
    def requirements(self) -> dict[str, Requirement]:
        """The sds that are given. One may be 0 if both are."""
        names = [name for name in ("sd", "relative_sd") if getattr(self, name) is not None]
        return dict.fromkeys(
            names, Requirement.NON_NEGATIVE if len(names) == 2 else Requirement.POSITIVE
        )

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return `prediction` unchanged, because the domain is the real line."""
        return prediction

    def compute_sqrt_information(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return √(1 + 2 (ds/dm)²) / s for each cell, (B, N, V), or 0 if its total sd s is 0."""
        total_sd = self(prediction, theta, design).stddev
        if self.relative_sd is None:
            return 1 / total_sd
        relative_sd = resolve_scale(self.relative_sd, prediction, theta, design)
        slope = relative_sd.square() * prediction / total_sd
        return ((1 + 2 * slope.square()).sqrt() / total_sd).masked_fill(total_sd == 0, 0)


@dataclass(frozen=True)
class StudentTNoise(ObservationModel):
    """Additive noise with heavy tails: y = m + sd · t, for a prediction m and a Student-t draw t.

    Args:
        sd: The scale, in the forms that `GaussianNoise` accepts. The standard deviation is
            sd · √(df / (df - 2)) if `df` exceeds 2.
        df: The degrees of freedom, in the same forms. Large values approach `GaussianNoise`.

    Raises:
        ValueError: If a number is not positive and finite.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import StudentTNoise
        >>> StudentTNoise(sd=1.0, df=4)(torch.tensor([[[7.0]]]), torch.zeros(1, 1)).variance.item()
        2.0
    """

    sd: Scale
    df: Scale

    def __call__(self, prediction: Tensor, theta: Tensor, design: Tensor | None = None) -> StudentT:
        sd = resolve_scale(self.sd, prediction, theta, design)
        df = resolve_scale(self.df, prediction, theta, design)
        return StudentT(df, prediction, sd, validate_args=False)

    @property
    def requirements(self) -> dict[str, Requirement]:
        """Both arguments must be positive."""
        return {"sd": Requirement.POSITIVE, "df": Requirement.POSITIVE}

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return `prediction` unchanged, because the domain is the real line."""
        return prediction

    def compute_sqrt_information(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return √((df + 1) / (df + 3)) / sd for each cell, (B, N, V)."""
        distribution = self(prediction, theta, design)
        return ((distribution.df + 1) / (distribution.df + 3)).sqrt() / distribution.scale


@dataclass(frozen=True)
class LogNormalNoise(NonNegativeModel):
    """Multiplicative noise: y = m · exp(sd · ε), for a prediction m and a standard normal ε.

    The prediction is the median of the measurement. A negative prediction is a failed simulation,
    unless it is a rounding error around 0.

    Args:
        sd: The standard deviation of log y, in the forms that `GaussianNoise` accepts.

    Raises:
        ValueError: If a constant `sd` is not positive and finite.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import LogNormalNoise
        >>> distribution = LogNormalNoise(0.1)(torch.tensor([[[20.0]]]), torch.zeros(1, 1))
        >>> round(distribution.icdf(torch.tensor(0.5)).item(), 3)
        20.0
    """

    support_description = "positive numbers"

    sd: Scale

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        sd = resolve_scale(self.sd, prediction, theta, design)
        median = clamp_prediction(prediction, torch.finfo(prediction.dtype).tiny)
        loc = median.log().masked_fill((prediction <= 0) & ~median.isnan(), -torch.inf)
        return DegenerateLogNormal(loc, sd, validate_args=False)

    @property
    def requirements(self) -> dict[str, Requirement]:
        """`sd` must be positive."""
        return {"sd": Requirement.POSITIVE}

    def flag_impossible_measurements(self, measured: Tensor, design: Tensor) -> Tensor:
        """Flag the measurements that are not positive."""
        return measured <= 0
