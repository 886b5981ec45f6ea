"""Priors with fewer degrees of freedom than parameters: fixed values and simplices.

z has one coordinate for each parameter. Those that θ does not depend on are auxiliary: they are
standard normal under the prior and the posterior, and `to_normal` sets them to 0. The Jacobian
includes their density, so a density of z divided by it is a density of the free parameters.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Beta, Dirichlet, Distribution, constraints
from torch.nn.functional import logsigmoid, pad

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob
from .block import Block, sample_standard_normal
from .support import is_within_bounds
from .validation import InvalidPriorError, validate_draws

_VALIDATION_DRAW_COUNT = 2000
_SUM_TOLERANCE = 1e-5


class FixedValue(Distribution):
    """A parameter that always equals `value`, in float64. Its log density there is 0."""

    arg_constraints: dict = {}

    def __init__(self, value: Tensor) -> None:
        self.value = value
        super().__init__(event_shape=value.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.value, self.value), 1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.value.repeat(*sample_shape, 1)

    def log_prob(self, value: Tensor) -> Tensor:
        # float32 may have rounded either value.
        is_equal = (value == self.value) | (value == self.value.float())
        return is_equal.all(-1).double().log()


class FixedBlock(nn.Module):
    """The counterpart of `Block` for a `FixedValue`, whose coordinate is auxiliary."""

    parameter_count = 1
    is_standard_normal = True
    has_zero_density_region = False
    is_movable = True

    def __init__(self, part: FixedValue) -> None:
        super().__init__()
        self.low = part.value
        self.high = part.value

    def contains_points(self, theta: Tensor) -> Tensor:
        """Flag the points, (M, 1), that equal the value up to float32's rounding."""
        return is_within_bounds(theta, self.low, self.high)[:, 0]

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Draw `count` points z from the prior."""
        return sample_standard_normal(count, 1, self.low.device, stream)

    def compute_log_prior(self, z: Tensor) -> Tensor:
        """Compute the prior's log density in z."""
        return compute_standard_log_prob(z)

    compute_log_jacobian = compute_log_prior

    def to_normal(self, theta: Tensor) -> Tensor:
        """Map θ to z."""
        return torch.zeros_like(theta)

    def to_theta(self, z: Tensor) -> Tensor:
        """Map z to θ."""
        return self.low.to(z).expand_as(z)


class SimplexBlock(nn.Module):
    """The counterpart of `Block` for a Dirichlet distribution, whose last coordinate is auxiliary.

    Each other component is a fraction of the sum of itself and all later ones. These fractions
    have independent Beta distributions. The arguments are those of `Block`.
    """

    is_standard_normal = False
    has_zero_density_region = False
    is_movable = False

    def __init__(
        self, part: Dirichlet, map_version: int, stream: RandomStream, *, validate: bool
    ) -> None:
        super().__init__()
        concentration = part.concentration.double().flatten()
        self.parameter_count = len(concentration)
        if self.parameter_count < 2:
            raise InvalidPriorError("is a Dirichlet distribution with only one component.")
        if validate:
            with stream.as_global():
                validate_draws(part.sample(torch.Size([_VALIDATION_DRAW_COUNT])).flatten(1))
        later_sums = concentration.flip(0).cumsum(0).flip(0)[1:]
        fractions = Beta(concentration[:-1], later_sums, validate_args=False)
        self.fractions = Block(fractions, len(later_sums), map_version, stream, validate=False)
        self.low = torch.zeros_like(concentration)
        self.high = torch.ones_like(concentration)

    def contains_points(self, theta: Tensor) -> Tensor:
        """Flag the points, (M, K), whose components are not negative and sum to 1."""
        return (theta >= 0).all(1) & ((theta.sum(1) - 1).abs() <= _SUM_TOLERANCE)

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Draw `count` points z from the prior."""
        z = self.fractions.sample(count, stream)
        return torch.cat([z, sample_standard_normal(count, 1, z.device, stream)], 1)

    def compute_log_prior(self, z: Tensor) -> Tensor:
        """Compute the prior's log density in z."""
        return self.fractions.compute_log_prior(z[:, :-1]) + compute_standard_log_prob(z[:, -1:])

    def to_normal(self, theta: Tensor) -> Tensor:
        """Map θ to z."""
        later_sums = theta.flip(1).cumsum(1).flip(1)[:, 1:]
        return pad(self.fractions.standardize(theta[:, :-1].log() - later_sums.log()), (0, 1))

    def to_theta(self, z: Tensor) -> Tensor:
        """Map z to θ."""
        return self._compute_log_components(z)[0].exp()

    def compute_log_jacobian(self, z: Tensor) -> Tensor:
        """Compute log |dθ/dz| of the first K - 1 components, (M,)."""
        log_components, log_jacobian = self._compute_log_components(z)
        return log_components.sum(1) + log_jacobian + compute_standard_log_prob(z[:, -1:])

    def compute_logits(self, z: Tensor) -> Tensor:
        """Compute the logit of each of the K components."""
        log_components = self._compute_log_components(z)[0]
        return log_components - (-log_components.clamp(max=-math.ulp(1.0)).expm1()).log()

    def _compute_log_components(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return log θ, and the log Jacobian of the fractions' logits."""
        logits, log_jacobian = self.fractions.unstandardize(z[:, :-1])
        log_remainders = pad(logsigmoid(-logits).cumsum(1), (1, 0))
        return pad(logsigmoid(logits), (0, 1)) + log_remainders, log_jacobian
