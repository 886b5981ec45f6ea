"""The one-dimensional parts of a triangular map: its polynomial basis and a tilted normal."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

MAX_DEGREE = 10
_MAX_HERMITE_DEGREE = 2
#: Hermite polynomials above degree 1 are constant beyond this magnitude of their argument.
_HERMITE_BOUND = 4.0
_TANH_SCALE = 2.5
#: The knots span ± this bound. It is also the decay rate of the exponential tails.
_KNOT_BOUND = 7.0
_INTERVAL_COUNT = 84
_INTERVAL_WIDTH = 2 * _KNOT_BOUND / _INTERVAL_COUNT
_MIN_EXPONENT = -300
_MIN_PROBABILITY = 1e-14


def evaluate_polynomials(t: Tensor, max_degree: int) -> Tensor:
    """Evaluate the basis functions of degrees 1 to `max_degree`: (n,) -> (max_degree, n).

    The first two are Hermite polynomials, which represent linear and quadratic relations exactly.
    Higher ones would diverge in the tails, so they are Chebyshev polynomials of a tanh of `t`.
    """
    clamped = t.clamp(-_HERMITE_BOUND, _HERMITE_BOUND)
    bounded = (t / _TANH_SCALE).tanh()
    hermite = [torch.ones_like(t), clamped]
    chebyshev = [torch.ones_like(t), bounded]
    for k in range(1, min(max_degree, _MAX_HERMITE_DEGREE)):
        hermite.append((clamped * hermite[k] - math.sqrt(k) * hermite[k - 1]) / math.sqrt(k + 1))
    if max_degree > _MAX_HERMITE_DEGREE:
        for k in range(1, max_degree):
            chebyshev.append(2 * bounded * chebyshev[k] - chebyshev[k - 1])
    return torch.stack([t, *hermite[2:], *chebyshev[len(hermite) :]])


class _KnotTable(NamedTuple):
    """The unnormalized log density and the mass below each knot, (n, knots), and the total mass,
    (n, 1)."""

    exponent: Tensor
    cumulative_mass: Tensor
    total_mass: Tensor


class _Interval(NamedTuple):
    """One interval for each density, (n,): its `knot`, the log density and the distribution
    function there, and the `slope` of the log density."""

    knot: Tensor
    log_density: Tensor
    cdf: Tensor
    slope: Tensor


@dataclass(frozen=True)
class TiltedNormal:
    """A batch of n densities ∝ exp(-t²/2 + Σ_j `tilt`_j P_{j+3}(t)), for a `tilt` of shape (J, n).

    The exponent is interpolated linearly between knots, so that the density, the distribution
    function and its inverse all have closed forms. The tails beyond the knots are exponential.
    """

    tilt: Tensor

    @cached_property
    def _table(self) -> _KnotTable:
        knots = torch.linspace(-_KNOT_BOUND, _KNOT_BOUND, _INTERVAL_COUNT + 1).to(self.tilt)
        basis = evaluate_polynomials(knots, len(self.tilt) + 2)[2:]
        exponent = torch.addmm(-(knots**2) / 2, self.tilt.T, basis)
        exponent = (exponent - exponent.detach().amax(1, keepdim=True)).clamp(min=_MIN_EXPONENT)
        densities = exponent.exp()
        increments = exponent.diff(dim=1)
        masses = _INTERVAL_WIDTH * densities[:, :-1] * _compute_exprel(increments)
        cumulative_mass = torch.cat([densities[:, :1] / _KNOT_BOUND, masses], 1).cumsum(1)
        total_mass = cumulative_mass[:, -1:] + densities[:, -1:] / _KNOT_BOUND
        return _KnotTable(exponent, cumulative_mass, total_mass)

    def _get_interval(self, index: Tensor) -> _Interval:
        """Look up (n,) intervals. The indices -1 and `_INTERVAL_COUNT` are the two tails."""
        exponent, cumulative_mass, total_mass = self._table
        knot_index = index.clamp(0, _INTERVAL_COUNT)[:, None]
        next_index = (knot_index + 1).clamp(max=_INTERVAL_COUNT)
        left, right = exponent.gather(1, torch.cat([knot_index, next_index], 1)).T
        slope = (
            ((right - left) / _INTERVAL_WIDTH)
            .masked_fill(index < 0, _KNOT_BOUND)
            .masked_fill(index >= _INTERVAL_COUNT, -_KNOT_BOUND)
        )
        return _Interval(
            knot=knot_index[:, 0].to(left) * _INTERVAL_WIDTH - _KNOT_BOUND,
            log_density=left - total_mass[:, 0].log(),
            cdf=(cumulative_mass.gather(1, knot_index) / total_mass)[:, 0],
            slope=slope,
        )

    def to_normal(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standard normal value at the quantile of `t`, and the log density of `t`."""
        position = (t.detach().nan_to_num() + _KNOT_BOUND) / _INTERVAL_WIDTH
        index = position.clamp(-1, _INTERVAL_COUNT).floor().long()
        knot, log_density, knot_cdf, slope = self._get_interval(index)
        increment = slope * (t - knot)
        cdf = knot_cdf + log_density.exp() * (t - knot) * _compute_exprel(increment)
        noise = torch.special.ndtri(cdf.clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
        return noise, log_density + increment

    def from_normal(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Invert `to_normal`: return t and its log density."""
        table = self._table
        cdf = torch.special.ndtr(noise).clamp(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        index = torch.searchsorted(table.cumulative_mass, cdf[:, None] * table.total_mass)[:, 0] - 1
        knot, log_density, knot_cdf, slope = self._get_interval(index)
        linear_offset = (cdf - knot_cdf) / log_density.exp()
        increment = (slope * linear_offset).clamp(min=_MIN_PROBABILITY - 1).log1p()
        return knot + linear_offset / _compute_exprel(increment), log_density + increment


def _compute_exprel(values: Tensor) -> Tensor:
    """Compute (exp(x) - 1) / x, the mean of exp on the interval from 0 to x."""
    nonzero = values.where(values.abs() > 1e-9, 1e-9)
    return nonzero.expm1() / nonzero
