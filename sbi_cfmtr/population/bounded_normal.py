"""Batches of multivariate normal distributions whose conditionals are truncated to bounds.

A group has few varying parameters, K, and there are many groups. So K is the first axis of all
tensors, and the linear algebra is a loop over K of elementwise operations.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor
from torch.special import log_ndtr

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2

#: The lower and upper bound of each of K coordinates.
type Bounds = Sequence[tuple[float, float]]


class BoundedNormal:
    """The density exp(bᵀd - dᵀPd / 2) of d = x - `center`, one coordinate at a time within bounds.

    Coordinate k has the normal's conditional distribution given the earlier coordinates, truncated
    to its bounds and renormalized. Without bounds, this is the multivariate normal.

    Args:
        center: The origin of d, (K, ...).
        precision: P, (K, K, ...).
        linear_term: b, (K, ...), or None for 0.
        bounds: The bounds of x.
    """

    def __init__(
        self, center: Tensor, precision: Tensor, linear_term: Tensor | None, bounds: Bounds
    ) -> None:
        self._center = center
        self._bounds = bounds
        if linear_term is None:
            linear_term = torch.zeros_like(precision[0])
        # Gaussian elimination from the last coordinate leaves each conditional in its row.
        system = torch.cat([linear_term[:, None], precision], 1)
        self._coefficients: list[Sequence[Tensor]] = []
        pivots: list[Tensor] = []
        for index in reversed(range(len(bounds))):
            pivots.insert(0, system[index, -1])
            coefficients = system[index, :-1] / pivots[0]
            self._coefficients.insert(0, coefficients.unbind())
            if index:
                system = system[:index, :-1].addcmul(system[:index, -1:], coefficients, value=-1)
        self._sds = torch.stack(pivots).rsqrt()
        self._log_volume = self._sds.log().sum(0)

    def from_normal(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Map normal `noise` to draws, (K, ...), and return them and their log density."""
        return self._map_points(noise, is_noise=True)

    def to_normal(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Invert `from_normal`, and return the noise with the log density of `values`."""
        return self._map_points(values, is_noise=False)

    def compute_log_prob(self, values: Tensor) -> Tensor:
        """Return the log density, which is -inf outside the bounds: (K, ...) -> (...)."""
        return self._map_points(values, is_noise=False, needs_points=False)[1]

    def compute_log_volume(self) -> Tensor:
        """Return half the log determinant of the covariance before truncation, (...)."""
        return self._log_volume

    def _map_points(
        self, points: Tensor, *, is_noise: bool, needs_points: bool = True
    ) -> tuple[Tensor, Tensor]:
        deviations: list[Tensor] = []
        noises = []
        log_prob = -len(points) * _LOG_SQRT_2PI - self._log_volume
        inputs = points if is_noise else points - self._center
        for index, (point, sd) in enumerate(zip(inputs, self._sds, strict=True)):
            shift, *slopes = self._coefficients[index]
            for slope, deviation in zip(slopes, deviations, strict=True):
                shift = shift.addcmul(slope, deviation, value=-1)
            standardized = point if is_noise else (point - shift).div_(sd)
            noise = standardized
            low, high = self._bounds[index]
            is_bounded = low > -math.inf or high < math.inf
            if is_bounded:
                interval = _Interval.from_bounds(self._center[index] + shift, sd, low, high)
                log_prob = log_prob - interval.log_mass
                if is_noise:
                    standardized = interval.from_normal(point)
                elif needs_points:
                    noise = interval.to_normal(standardized)
            deviations.append(shift.addcmul(sd, standardized) if is_noise else point)
            noises.append(noise)
            log_prob = log_prob.addcmul(standardized, standardized, value=-0.5)
            if is_bounded:
                value = self._center[index] + deviations[-1] if is_noise else points[index]
                log_prob = log_prob.where((value > low) & (value < high), -math.inf)
        if needs_points:
            points = self._center + torch.stack(deviations) if is_noise else torch.stack(noises)
        return points, log_prob.nan_to_num_(-math.inf, -math.inf, -math.inf)


class _Interval(NamedTuple):
    """A truncated standard normal, reflected by `sign` so that its lower tail is the farther one.

    `log_ndtr` keeps its relative precision only in the lower tail.
    """

    sign: Tensor | float
    log_low: Tensor | None
    log_high: Tensor
    log_mass: Tensor

    @classmethod
    def from_bounds(cls, mean: Tensor, sd: Tensor, low: float, high: float) -> "_Interval":
        if low == -math.inf or high == math.inf:
            is_upper_bound = high < math.inf
            log_mass = log_ndtr((high - mean if is_upper_bound else mean - low) / sd)
            return cls(1.0 if is_upper_bound else -1.0, None, log_mass, log_mass)
        offset = (mean - (low + high) / 2) / sd
        half_width = (high - low) / 2 / sd
        log_low = log_ndtr(-offset.abs() - half_width)
        log_high = log_ndtr(half_width - offset.abs())
        sign = torch.ones_like(offset).copysign(offset)
        return cls(sign, log_low, log_high, _subtract_in_log_space(log_high, log_low))

    def from_normal(self, noise: Tensor) -> Tensor:
        log_level = self.log_mass + log_ndtr(self.sign * noise)
        if self.log_low is not None:
            log_level = log_level.logaddexp(self.log_low)
        return self.sign * _invert_log_cdf(log_level)

    def to_normal(self, standardized: Tensor) -> Tensor:
        log_level = log_ndtr(self.sign * standardized)
        if self.log_low is not None:
            log_level = _subtract_in_log_space(log_level, self.log_low)
        return self.sign * _invert_log_cdf(log_level - self.log_mass)


def _subtract_in_log_space(first: Tensor, second: Tensor) -> Tensor:
    return first + (-(second - first).exp()).log1p()


def _invert_log_cdf(log_level: Tensor) -> Tensor:
    return torch.as_tensor(special.ndtri_exp(log_level.numpy()))
