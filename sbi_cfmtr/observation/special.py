"""Logarithms of distribution functions, with accurate values and gradients far in the tails.

torch has no incomplete beta function, and its incomplete gamma function underflows. Both are
integrals of a log-concave density, in the logit or the logarithm of the variable. They are computed
by double-exponential quadrature (Takahasi and Mori 1974), which autograd differentiates with
respect to all arguments. Arguments are float64 vectors of one length.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_NODE_COUNT = 48
#: The nodes lie at exp(u - exp(-u)) widths from the limit, for evenly spaced u from this value.
_FIRST_NODE = -3.0
#: They extend over this many widths, or decay lengths if those are longer.
_NODE_RANGE = 50.0
_MAX_NATS = 300.0


def compute_log_normal_cdf(z: Tensor) -> Tensor:
    """Compute log Φ(z). The gradient of `torch.special.log_ndtr` overflows for large -z."""
    magnitude = z.where(z > 0, -z) / math.sqrt(2)
    log_tail = (torch.special.erfcx(magnitude) / 2).log() - magnitude.square()
    return _complement(log_tail).where(z > 0, log_tail)


def compute_log_beta_tail(a: Tensor, b: Tensor, logit: Tensor, *, is_upper: bool) -> Tensor:
    """Compute the log probability that Beta(`a`, `b`) is below sigmoid(`logit`), or above it."""
    log_normalizer = a.lgamma() + b.lgamma() - (a + b).lgamma()

    def compute_log_density(t: Tensor) -> Tensor:
        return (a + b) * F.logsigmoid(t.abs()) + torch.where(t > 0, -b, a) * t - log_normalizer

    slope = a * (-logit).sigmoid() - b * logit.sigmoid()
    curvature = (a + b) * logit.sigmoid() * (-logit).sigmoid()
    decay_rate = a.where(slope > 0, b)
    return _integrate_tail(
        compute_log_density, logit, slope, curvature, decay_rate, is_upper=is_upper
    )


def compute_log_gamma_tail(a: Tensor, x: Tensor, *, is_upper: bool) -> Tensor:
    """Compute the log probability that Gamma(`a`, 1) is below `x`, or above it, for `a` ≥ 1."""

    def compute_log_density(t: Tensor) -> Tensor:
        return a * t - t.exp() - a.lgamma()

    return _integrate_tail(compute_log_density, x.log(), a - x, x, a, is_upper=is_upper)


def _integrate_tail(
    compute_log_density: Callable[[Tensor], Tensor],
    limit: Tensor,
    slope: Tensor,
    curvature: Tensor,
    decay_rate: Tensor,
    *,
    is_upper: bool,
) -> Tensor:
    """Integrate the side of `limit` without the mode, and complement the result if necessary.

    Args:
        compute_log_density: Maps points, (K, M), to their concave log densities.
        limit: The limits of the M integrals.
        slope: The derivative of the log density at `limit`.
        curvature: The magnitude of its second derivative there.
        decay_rate: The magnitude of the derivative far from the mode, or a lower bound.
        is_upper: Whether the result is the log probability above `limit`, or below it.
    """
    with torch.no_grad():
        width = 1 / (slope.abs() + curvature.sqrt()).clamp(min=1)
        last_node = (_NODE_RANGE / (decay_rate * width).clamp(max=1)).log()
        step = (last_node - _FIRST_NODE) / (_NODE_COUNT - 1)
        u = _FIRST_NODE + step * torch.arange(_NODE_COUNT, device=limit.device)[:, None]
        inner = (-u).exp()
        distances = width * (u - inner).exp()
        weights = step * distances * (1 + inner)
        offsets = distances * torch.where(slope > 0, -1, 1)
        log_maximum = compute_log_density(limit)
    # The densities are at most 1 but for rounding, and subnormal numbers would be slow.
    densities = (
        (compute_log_density(limit + offsets) - log_maximum).clamp(-_MAX_NATS, _MAX_NATS).exp()
    )
    log_tail = log_maximum + (weights * densities).sum(0).log()
    return _complement(log_tail).where((slope > 0) == is_upper, log_tail)


def _complement(log_probability: Tensor) -> Tensor:
    """Compute log(1 - p) from log p."""
    return (-log_probability.clamp(max=-torch.finfo(torch.float64).eps).exp()).log1p()
