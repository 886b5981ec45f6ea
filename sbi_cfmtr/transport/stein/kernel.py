"""The Stein gradient φ of a set of particles, and the Newton step along it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

#: The median heuristic uses the distances from this many particles.
_MEDIAN_PARTICLE_COUNT = 128
_MIN_LOG_KERNEL = -60


@dataclass(frozen=True)
class SteinField:
    """The interaction of n particles through the kernel k = exp(-|y - y'|² / (2 `bandwidth`)).

    Attributes:
        points: The centered particles y, (n, d).
        scores: The gradient of the log posterior π at each, (n, d).
        kernel: The kernel matrix, (n, n).
        bandwidth: The squared length scale.
    """

    points: Tensor
    scores: Tensor
    kernel: Tensor
    bandwidth: float

    @classmethod
    def from_particles(cls, points: Tensor, scores: Tensor, bandwidth: float | None = None) -> Self:
        """Compute the kernel matrix. A `bandwidth` of None selects the median heuristic."""
        points = points - points.mean(0)
        norms = points.square().sum(1)
        distances = torch.addmm(norms[:, None] + norms, points, points.T, alpha=-2)
        if bandwidth is None:
            median = float(distances[:_MEDIAN_PARTICLE_COUNT].median())
            bandwidth = max(median, 1e-30) / (2 * math.log(len(points) + 1))
        kernel = distances.mul_(-0.5 / bandwidth).clamp_(_MIN_LOG_KERNEL, 0).exp_()
        return cls(points, scores, kernel, bandwidth)

    # Particle j contributes k_ij (source_j + receiver_i) to the gradient of particle i.

    @cached_property
    def _receiver_terms(self) -> Tensor:
        return self.points / self.bandwidth

    @cached_property
    def _source_terms(self) -> Tensor:
        return self.scores - self._receiver_terms

    @cached_property
    def _squared_kernel(self) -> Tensor:
        return self.kernel.square()

    @cached_property
    def gradient(self) -> Tensor:
        """n φ_i = Σ_j [k_ij ∇log π(y_j) + ∇_j k_ij], (n, d)."""
        row_sums = self.kernel.sum(1, keepdim=True)
        return self.kernel @ self._source_terms + row_sums * self._receiver_terms

    def compute_residual(self) -> float:
        """Compute the mean of |φ_i|² relative to its value for independent contributions.

        It is about 1 for exact draws, up to n far from the posterior, and 0 at a fixed point.
        """
        sources = self._source_terms
        receivers = self._receiver_terms
        weights = self._squared_kernel
        expected = weights @ sources.square().sum(1) + (2 * receivers * (weights @ sources)).sum(1)
        expected += weights.sum(1) * receivers.square().sum(1)
        return float((self.gradient.square().sum(1) / expected.clamp(min=1e-300)).mean())

    def compute_variance_ratios(self) -> Tensor:
        """Compute -E[∂log π (y - mean)] in each coordinate, (d,).

        It is 1 under the posterior. For a normal posterior, it is the particles' variance over
        the true variance.
        """
        return -(self.scores * self.points).mean(0)

    def compute_newton_step(self, hessians: Tensor) -> Tensor:
        """Compute the steps H_i⁻¹ φ_i, (n, d), with H_i = Σ_j [k_ij A_j + ∇k_ij ∇k_ijᵀ].

        Detommaso et al. (2018) weight A by k², which overshoots a translation of all particles.
        The weight k lumps each row of the full system, and solves a translation exactly.

        Args:
            hessians: The negative Hessians A of log π in the first r coordinates, (n, r, r). They
                are the identity in the other coordinates.
        """
        rank = hessians.shape[1]
        weights = self._squared_kernel
        receivers = self._receiver_terms[:, :rank]
        outer = receivers[:, :, None] * receivers[:, None]
        cross = receivers[:, :, None] * (weights @ receivers)[:, None]
        blocks = (self.kernel @ hessians.flatten(1) + weights @ outer.flatten(1)).view_as(outer)
        blocks += weights.sum(1)[:, None, None] * outer - cross - cross.mT
        inside = torch.linalg.solve(blocks, self.gradient[:, :rank])
        return torch.cat([inside, self.gradient[:, rank:] / self.kernel.sum(1, keepdim=True)], 1)
