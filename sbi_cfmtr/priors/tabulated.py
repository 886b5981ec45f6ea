"""A scalar prior that is defined by a table of its quantiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import AffineTransform, Distribution, Transform, constraints

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob
from .spline import SplineTransform
from .transforms import SinhTransform, apply_transforms, clamp_to_interior, create_box_transforms


class ScalarRange(NamedTuple):
    """The bounds of a scalar distribution, its median, and its interquartile range."""

    low: float
    high: float
    median: float
    spread: float

    def create_transforms(self, like: Tensor) -> list[Transform]:
        """Create the transforms onto the support from a coordinate u without power-law tails."""
        low, high, median, spread = like.new_tensor(self).split(1)
        return create_box_transforms(low, high) or [
            SinhTransform(),
            AffineTransform(median, spread),
        ]


class TabulatedPrior(Distribution):
    """A monotone spline of a standard normal variable, in float64, with event shape (1,).

    Its draws and its density agree exactly, and need no code of the tabulated distribution.

    Args:
        knots: The normal scores z, the coordinates u of their quantiles, and du/dz, (3, K).
        scalar_range: The fields of a `ScalarRange`, which defines u.
    """

    arg_constraints: dict = {}

    def __init__(self, knots: Tensor, scalar_range: Sequence[float]) -> None:
        self.knots = knots
        self.scalar_range = list(scalar_range)
        self.low, self.high = knots.new_tensor(scalar_range[:2]).split(1)
        self.transforms = [
            SplineTransform(knots),
            *ScalarRange(*scalar_range).create_transforms(knots),
        ]
        super().__init__(event_shape=torch.Size([1]), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        support: constraints.Constraint = constraints.real
        if self.low.isfinite() and self.high.isfinite():
            support = constraints.interval(self.low, self.high)
        elif self.low.isfinite():
            support = constraints.greater_than(self.low)
        elif self.high.isfinite():
            support = constraints.less_than(self.high)
        return constraints.independent(support, 1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        generator = RandomStream(None).get_generator(self.knots.device)
        value = self.knots.new_empty(*sample_shape, 1).normal_(generator=generator)
        for transform in self.transforms:
            value = transform(value)
        return clamp_to_interior(value, self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        z = clamp_to_interior(value.reshape(-1, 1).double(), self.low, self.high)
        for transform in reversed(self.transforms):
            z = transform.inv(z)
        _, log_jacobian = apply_transforms(self.transforms, z, z.new_zeros(len(z)))
        log_prob = (compute_standard_log_prob(z) - log_jacobian).view(value.shape[:-1])
        is_inside = (value >= self.low.to(value)) & (value <= self.high.to(value))
        return log_prob.where(is_inside[..., 0], -math.inf)
