"""Measurements that are known only to be at or beyond a limit."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.censoring import Limit, Limits, flag_censored_values
from .adapter import NoiseFunction, to_observation_model
from .base import ObservationModel
from .density import compute_log_prob
from .domain import PredictionDomain
from .names import NoiseArgumentError, Reference, Requirement, TaskNames
from .scale import resolve_scale
from .tails import compute_log_tail

#: Beyond this many sds, a censored cell has the curvature of a measured one, or none.
_MAX_NORMAL_SCORE = 7.0


@dataclass(frozen=True)
class CensoredNoise(ObservationModel):
    """Noise whose values beyond a limit are recorded as that limit, such as a detection limit.

    A value at a limit means "at or beyond it", and its likelihood is the probability of that tail.

    Args:
        noise: The noise before censoring: a noise model, or a function whose distribution has a
            `cdf`.
        lower: The lower limit: a number, the name of a design column, or None.
        upper: The upper limit, likewise.

    Raises:
        TypeError: If `noise` is not a noise model or is already censored, or a limit has another
            type.
        ValueError: If there is no limit, a limit is not finite, or `lower` is not below `upper`.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import CensoredNoise, GaussianNoise
        >>> noise = CensoredNoise(GaussianNoise(1.0), lower=0.5)
        >>> distribution = noise(torch.tensor([[[0.5]]]), torch.zeros(1, 1))
        >>> round(distribution.log_prob(torch.tensor(0.5)).exp().item(), 3)
        0.5
    """

    noise: NoiseFunction
    lower: Limit | Reference = None
    upper: Limit | Reference = None

    def __post_init__(self) -> None:
        if isinstance(self.noise, CensoredNoise | dict):
            raise TypeError(
                "CensoredNoise wraps one model that is not censored. Give it both limits, and for "
                'several columns use a dict such as {"y": CensoredNoise(...), ...}.'
            )
        object.__setattr__(self, "noise", to_observation_model(self.noise))
        if not self.requirements:
            raise ValueError("CensoredNoise needs a limit: pass lower, upper or both.")
        for name in self.requirements:
            object.__setattr__(self, name, _parse_limit(getattr(self, name), name))
        super().__post_init__()
        is_fixed = isinstance(self.lower, float) and isinstance(self.upper, float)
        if is_fixed and not self.lower < self.upper:  # type: ignore[operator]
            raise ValueError(f"lower must be below upper; got {self.lower} and {self.upper}.")

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        like = prediction.new_empty(1, dtype=torch.float64)
        lower, upper = (
            None if limit is None else resolve_scale(limit, like, theta, design)
            for limit in (self.lower, self.upper)
        )
        if lower is not None and upper is not None and lower.is_cpu and (lower >= upper).any():
            raise NoiseArgumentError(
                f"The noise's lower limit, {self.limits.lower!r}, must be below its upper limit, "
                f"{self.limits.upper!r}, in every row."
            )
        lower, upper = (None if limit is None else limit.to(prediction) for limit in (lower, upper))
        distribution = self.uncensored(prediction, theta, design)
        return CensoredDistribution(distribution, lower, upper, prediction.shape)

    @property
    def requirements(self) -> dict[str, Requirement]:
        """The limits that are given, which must be finite."""
        names = [name for name in ("lower", "upper") if getattr(self, name) is not None]
        return dict.fromkeys(names, Requirement.FINITE)

    @property
    def uncensored(self) -> ObservationModel:
        """The model `noise`."""
        assert isinstance(self.noise, ObservationModel)
        return self.noise

    @property
    def limits(self) -> Limits:
        """The limits, as numbers or names of design columns."""
        lower, upper = (
            limit.name if isinstance(limit, Reference) else limit
            for limit in (self.lower, self.upper)
        )
        return Limits(lower, upper)

    @property
    def domain(self) -> PredictionDomain:
        """The domain of `noise`."""
        return self.uncensored.domain

    @property
    def reads_design(self) -> bool:
        """Whether the limits or `noise` depend on the design."""
        return super().reads_design or self.uncensored.reads_design

    def bind_names(self, names: TaskNames) -> ObservationModel:
        """Resolve the strings in the limits and in `noise`."""
        return replace(super().bind_names(names), noise=self.uncensored.bind_names(names))  # type: ignore[type-var]

    def screen_predictions(self, prediction: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Screen `prediction` as `noise` does."""
        return self.uncensored.screen_predictions(prediction, theta, design)


class CensoredDistribution(Distribution):
    """The distribution of draws from `base_dist` that are clamped to `lower` and `upper`.

    `log_prob` is the log probability of the tail at a limit, and the base's between the limits.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(
        self, base_dist: Distribution, lower: Tensor | None, upper: Tensor | None, shape: torch.Size
    ) -> None:
        super().__init__(
            shape, getattr(base_dist, "event_shape", torch.Size()), validate_args=False
        )
        self.base_dist = base_dist
        self.lower = lower
        self.upper = upper
        self.has_rsample = base_dist.has_rsample

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape).clamp(self.lower, self.upper)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.sample(sample_shape).clamp(self.lower, self.upper)

    def log_prob(self, value: Tensor) -> Tensor:
        sides = flag_censored_values(
            value,
            -math.inf if self.lower is None else self.lower,
            math.inf if self.upper is None else self.upper,
        )
        # A limit may be outside the support, where the gradient of the density is NaN.
        log_prob = compute_log_prob(self.base_dist, value.where(sides == 0, 1))
        for side, limit in ((-1, self.lower), (1, self.upper)):
            is_censored = sides == side
            if limit is None or not is_censored.any():
                continue
            # Values that share a cell of the distribution also share its tail probability.
            shape = torch.broadcast_shapes(is_censored.shape, self.batch_shape)
            is_needed = is_censored.expand(shape).sum_to_size(self.batch_shape) > 0
            log_tail = compute_log_tail(self.base_dist, limit, is_needed, is_upper=side > 0)
            log_prob = log_tail.to(log_prob).where(is_censored, log_prob)
        return log_prob


def compute_relative_curvature(log_tail: Tensor) -> Tensor:
    """Compute the curvature of a censored cell's log likelihood, relative to a measured cell's.

    It is 1 for a prediction far inside the limit, and 0 for one far beyond it. The formula is
    exact for normal noise, and an approximation for other noise.

    Args:
        log_tail: The log likelihood of each censored cell.
    """
    z = torch.special.ndtri(log_tail.double().exp()).clamp(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
    hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-z / math.sqrt(2))
    return (hazard * (hazard + z)).to(log_tail)


def _parse_limit(limit: object, argument_name: str) -> Limit | Reference:
    if isinstance(limit, str | Reference):
        return limit
    if isinstance(limit, Real) or (isinstance(limit, Tensor) and not limit.ndim):
        return float(limit)
    raise TypeError(
        f"{argument_name} must be a number or the name of a design column; got {limit!r}. For a "
        "limit in each measured column, pass `Task` a dict of noise models."
    )
