"""Bijections from unconstrained coordinates onto the supports of priors."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Transform, constraints, transforms
from torch.nn.functional import logsigmoid

from ..numerics.statistics import compute_standard_log_prob

_SMALLEST_PROBABILITY = torch.finfo(torch.float64).tiny


def clamp_to_interior(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamp `value` to the floats of its dtype that lie strictly between `low` and `high`."""
    low = low.to(value)
    high = high.to(value)
    return value.clamp(low.nextafter(high), high.nextafter(low))


class _IntervalTransform(Transform):
    """The map x -> low + (high - low) F(x), for the CDF F of a symmetric distribution.

    Each half is computed from its own bound, since 1 - F(x) rounds to 0 long before F(-x) does.
    """

    domain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.low = low
        self.high = high
        self.length = high - low

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.interval(self.low, self.high)

    def _cdf(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _icdf(self, probability: Tensor) -> Tensor:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        is_lower_half = x < 0
        distance = self.length * self._cdf(x.where(is_lower_half, -x))
        return (self.low + distance).where(is_lower_half, self.high - distance)

    def _inverse(self, y: Tensor) -> Tensor:
        is_lower_half = y - self.low < self.high - y
        distance = (y - self.low).where(is_lower_half, self.high - y)
        x = self._icdf((distance / self.length).clamp(min=_SMALLEST_PROBABILITY))
        return x.where(is_lower_half, -x)


class NormalToUniform(_IntervalTransform):
    """The map from a standard normal to the uniform distribution from `low` to `high`."""

    def _cdf(self, x: Tensor) -> Tensor:
        return torch.erfc(-x / math.sqrt(2)) / 2  # torch's ndtr underflows below -8.3.

    def _icdf(self, probability: Tensor) -> Tensor:
        return torch.special.ndtri(probability)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return compute_standard_log_prob(x[..., None]) + self.length.log()


class LogitToInterval(_IntervalTransform):
    """The map x -> low + (high - low) sigmoid(x)."""

    def _cdf(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def _icdf(self, probability: Tensor) -> Tensor:
        return probability.logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x) + self.length.log()


class SoftplusToInterval(_IntervalTransform):
    """A map onto an interval that is linear for |x| well below `half_width`, and has logit tails.

    F is the CDF of the sum of a uniform variable within ±`half_width` and a logistic one.
    """

    def __init__(self, low: Tensor, high: Tensor, half_width: float) -> None:
        super().__init__(low, high)
        self.half_width = half_width

    def _cdf(self, x: Tensor) -> Tensor:
        difference = logsigmoid(self.half_width - x) - logsigmoid(-self.half_width - x)
        return difference / (2 * self.half_width)

    def _icdf(self, probability: Tensor) -> Tensor:
        width = 2 * self.half_width
        distance = width * probability
        ratio = (-distance).expm1() / (distance - width).expm1()
        return distance + ratio.log() - self.half_width

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        width = 2 * self.half_width
        log_slope = (self.length * -math.expm1(-width) / width).log()
        return logsigmoid(self.half_width + x) + logsigmoid(self.half_width - x) + log_slope


def _invert_log_ndtr(log_probability: Tensor) -> Tensor:
    """Return the x with log Φ(x) = `log_probability`, accurately in both tails."""
    is_lower_half = log_probability < -math.log(2)
    tail = log_probability.exp().where(is_lower_half, -log_probability.expm1())
    x = torch.special.ndtri(tail.clamp(min=_SMALLEST_PROBABILITY))
    return x.where(is_lower_half, -x)


class NormalToGumbel(Transform):
    """The map from a standard normal to a standard Gumbel distribution: x -> -log(-log Φ(x))."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return -(-torch.special.log_ndtr(x)).log()

    def _inverse(self, y: Tensor) -> Tensor:
        return _invert_log_ndtr(-(-y).exp())

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return compute_standard_log_prob(x[..., None]) - torch.special.log_ndtr(x) + y


class NormalToKumaraswamy(Transform):
    """The map from a standard normal to Kumaraswamy(a, b): x -> (1 - Φ(x)^(1/b))^(1/a)."""

    domain = constraints.real
    codomain = constraints.unit_interval
    bijective = True

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.a = a
        self.b = b

    def _call(self, x: Tensor) -> Tensor:
        return (-(torch.special.log_ndtr(x) / self.b).expm1()) ** (1 / self.a)

    def _inverse(self, y: Tensor) -> Tensor:
        return _invert_log_ndtr(self.b * (-(y**self.a)).log1p())

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_complement = torch.special.log_ndtr(x) / self.b  # log(1 - y^a)
        log_y = (-log_complement.expm1()).log() / self.a
        log_density = (self.a * self.b).log() + (self.a - 1) * log_y + (self.b - 1) * log_complement
        return compute_standard_log_prob(x[..., None]) - log_density


class SinhTransform(Transform):
    """The map x -> sinh x, whose inverse turns a power-law tail into an exponential one."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def _call(self, x: Tensor) -> Tensor:
        return x.sinh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.asinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.logaddexp(x, -x) - math.log(2)


class CholeskyTransform(Transform):
    """The map x -> loc + L x."""

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(self, loc: Tensor, tril: Tensor) -> None:
        super().__init__()
        self.loc = loc.reshape(-1)
        self.tril = tril.reshape(tril.shape[-2:])

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + x @ self.tril.T

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.tril.T, y - self.loc, upper=True, left=False)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.tril.diagonal().log().sum().expand(len(x))


def create_box_transforms(low: Tensor, high: Tensor) -> list[Transform]:
    """Create the transforms from real vectors onto a box, whose bounds, (D,), may be infinite."""
    bound_patterns = set(zip(low.isfinite().tolist(), high.isfinite().tolist(), strict=True))
    if len(bound_patterns) > 1:
        columns = [
            transforms.ComposeTransform(create_box_transforms(*bounds))
            for bounds in zip(low.split(1), high.split(1), strict=True)
        ]
        return [transforms.CatTransform(columns, dim=-1, lengths=[1] * len(low))]
    match bound_patterns.pop():
        case (True, True):
            return [LogitToInterval(low, high)]
        case (True, False):
            return [transforms.ExpTransform(), transforms.AffineTransform(low, 1.0)]
        case (False, True):
            return [transforms.ExpTransform(), transforms.AffineTransform(high, -1.0)]
    return []


def is_movable(transform: Transform) -> bool:
    """Return whether `move_transform` can move all tensors of `transform`."""
    return type(transform) in (
        NormalToUniform,
        SoftplusToInterval,
        CholeskyTransform,
        transforms.AffineTransform,
        transforms.ExpTransform,
        transforms.SoftplusTransform,
    )


def move_transform(transform: Transform, device: torch.device) -> Transform:
    """Copy `transform` to `device`."""
    moved = copy.copy(transform)
    for name, value in vars(moved).items():
        if isinstance(value, Tensor):
            setattr(moved, name, value.to(device))
    return moved


def apply_transforms(
    sequence: Sequence[Transform], x: Tensor, log_jacobian: Tensor
) -> tuple[Tensor, Tensor]:
    """Transform `x`, (M, D), and add each log Jacobian determinant to `log_jacobian`, (M,)."""
    for transform in sequence:
        y = transform(x)
        terms = transform.log_abs_det_jacobian(x, y)
        log_jacobian = log_jacobian + (terms.sum(1) if terms.ndim > 1 else terms)
        x = y
    return x, log_jacobian
