"""Changes of coordinates in which a mixture may fit the particles better than in z."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..priors import Normalizer

_NORMAL_SCORES = torch.tensor([-2.5, -1.7, -1, -0.35, 0.35, 1, 1.7, 2.5], dtype=torch.float64)
_MAX_SLOPE_RATIO = 4.0


class Warp(Protocol):
    """G bijections from z to u. Points are (G, n, D)."""

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return u, and log |du/dz|, (G, n)."""

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return z, and log |du/dz|, which is +inf where u is outside the range."""


class IdentityWarp:
    """The warp u = z."""

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return z, z.new_zeros(z.shape[:2])

    inverse = forward


@dataclass(frozen=True)
class ParameterWarp:
    """The warp u = θ, in which a linear model's posterior has straight ridges for any prior."""

    normalizer: Normalizer

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.normalizer.to_theta(z), self.normalizer.compute_log_jacobian(z)

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]:
        z = self.normalizer.to_normal(u)
        is_inside = self.normalizer.is_in_support(u) & z.isfinite().all(2)
        z = z.where(is_inside[..., None], 0)
        return z, self.normalizer.compute_log_jacobian(z).where(is_inside, torch.inf)


@dataclass(frozen=True)
class MarginalWarp:
    """A piecewise linear map of each coordinate's quantiles, `knots`, (G, D, K), to those of a
    standard normal. It removes the skewness that a prior's bound or tail causes."""

    knots: Tensor

    @classmethod
    def from_points(cls, z: Tensor) -> "MarginalWarp":
        """Return the warp that makes the marginals of (G, n, D) points normal."""
        indices = (torch.special.ndtr(_NORMAL_SCORES) * z.shape[1]).long()
        knots = z.mT.sort(2).values[..., indices]
        return cls(knots + 1e-12 * (1 + knots.abs().amax(2, keepdim=True)) * _NORMAL_SCORES)

    def remove_gaps(self, z: Tensor) -> "MarginalWarp":
        """Return this warp, but linear in each coordinate whose slope jumps, as between modes.

        Such a jump would cut off a part of a mode. `z` are the points that it was fitted to.
        """
        log_slopes = (self.knots.diff() / _NORMAL_SCORES.diff()).log()
        has_gap = log_slopes.diff().abs().amax(2, keepdim=True) > math.log(_MAX_SLOPE_RATIO)
        linear_knots = z.mean(1)[..., None] + z.std(1)[..., None] * _NORMAL_SCORES
        return MarginalWarp(linear_knots.where(has_gap, self.knots))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return _interpolate(z, self.knots, _NORMAL_SCORES.expand_as(self.knots))

    def inverse(self, u: Tensor) -> tuple[Tensor, Tensor]:
        z, log_jacobian = _interpolate(u, _NORMAL_SCORES.expand_as(self.knots), self.knots)
        return z, -log_jacobian


def _interpolate(points: Tensor, inputs: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the linear interpolation and extrapolation of knots, and its log Jacobian."""
    slopes = outputs.diff() / inputs.diff()
    points = points.mT.contiguous()
    segments = torch.zeros_like(points, dtype=torch.uint8)
    for knot in inputs[..., 1:-1].split(1, 2):
        segments += points > knot
    segments = segments.long()
    offsets = points - inputs.gather(2, segments)
    values = outputs.gather(2, segments).addcmul_(slopes.gather(2, segments), offsets)
    return values.mT.contiguous(), slopes.log().gather(2, segments).sum(1)
