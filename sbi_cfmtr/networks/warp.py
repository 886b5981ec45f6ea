"""A monotone map of each coordinate of z that makes the posterior closer to a Gaussian.

A constraint that is linear in a uniform θ is curved in z, where no Gaussian approximates it. The
warp interpolates between z and its prior CDF, in which that constraint is linear. Where the data
are uninformative the warp tends to the identity, so that the prior is still represented exactly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

#: The limit of `Warp.blend`. Below 1, the range of the warp is unbounded.
MAX_BLEND = 0.9
#: The half-width of a uniform distribution with variance 1.
_CDF_AMPLITUDE = math.sqrt(3)
_NEWTON_STEP_COUNT = 6


def compute_scaled_cdf(z: Tensor) -> Tensor:
    """Compute the normal CDF, shifted and scaled to mean 0 and variance 1 under the prior."""
    return _CDF_AMPLITUDE * (z / math.sqrt(2)).erf()


def compute_scaled_cdf_slope(z: Tensor) -> Tensor:
    """Compute the derivative of `compute_scaled_cdf`."""
    return _CDF_AMPLITUDE * math.sqrt(2 / math.pi) * (-z.square() / 2).exp()


class Warp(NamedTuple):
    """The map w = (1 - λ) z + λ `compute_scaled_cdf`(z) of (B, M, D) points.

    Attributes:
        blend: λ for each set and coordinate, (B, 1, D), from 0 to `MAX_BLEND`.
    """

    blend: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        return (1 - self.blend) * z + self.blend * compute_scaled_cdf(z)

    def compute_slope(self, z: Tensor) -> Tensor:
        """Compute dw/dz for each coordinate."""
        return 1 - self.blend + self.blend * compute_scaled_cdf_slope(z)

    def compute_inverse(self, w: Tensor) -> Tensor:
        """Solve for z by Newton's method.

        It starts from a lower bound on |z|, and cannot overshoot, as the map is concave for z > 0.
        """
        max_slope = self.compute_slope(w.new_zeros(()))
        max_cdf_term = self.blend * _CDF_AMPLITUDE
        lower_bound = torch.maximum(
            w.abs() / max_slope, (w.abs() - max_cdf_term) / (1 - self.blend)
        )
        z = w.sign() * lower_bound
        for _ in range(_NEWTON_STEP_COUNT):
            z = z - (self(z) - w) / self.compute_slope(z)
        return z
