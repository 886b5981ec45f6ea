"""Local maxima of the posterior in z, and low-rank Laplace approximations at them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Chi2

from ..numerics.optimization import maximize_batch
from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob, compute_student_log_normalizer
from ..numerics.subspace import Subspace
from ..problem.informed_subspace import JACOBIAN_ROW_COUNT, MAX_RANK, compute_posterior_subspace
from ..sampling.target import Target

_MIN_EIGENVALUE = 0.03
_PROBE_COUNT = JACOBIAN_ROW_COUNT // 4
_MIN_DEGREES_OF_FREEDOM = 5


@dataclass(frozen=True)
class LaplaceApproximation:
    """A normal distribution around `center`, (D,), with the precision I + the `subspace`'s Hessian.

    As a proposal for importance sampling, it has Student-t tails within the subspace.
    """

    center: Tensor
    subspace: Subspace

    @classmethod
    def from_target(
        cls,
        target: Target,
        center: Tensor,
        min_eigenvalue: float = _MIN_EIGENVALUE,
        max_rank: int = MAX_RANK,
    ) -> Self:
        """Compute the leading eigenpairs of the Gauss-Newton Hessian at `center`."""
        points = center.expand(2, -1)  # The second copy's random probes are held out.
        derivatives = target.compute_derivatives(points, _PROBE_COUNT)
        gradients = derivatives.gradient + target.compute_prior_gradient(points) + points
        subspace = compute_posterior_subspace(
            derivatives.rows, gradients, min_eigenvalue, max_rank, stream=target.stream
        )
        return cls(center, subspace)

    @property
    def log_volume(self) -> float:
        """Half the log determinant of the covariance, which is at most 0."""
        return -float(self.subspace.eigenvalues.log1p().sum()) / 2

    @property
    def _degrees_of_freedom(self) -> int:
        return _MIN_DEGREES_OF_FREEDOM + self.subspace.rank

    def apply_covariance(self, vectors: Tensor, power: float = 1.0) -> Tensor:
        """Multiply (B, D) vectors by a power of the covariance."""
        factors = (1 + self.subspace.eigenvalues) ** -power
        return vectors + (self.subspace.project(vectors) * (factors - 1)) @ self.subspace.basis.T

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Return draws of the proposal, (count, D)."""
        degrees_of_freedom = self.center.new_tensor(self._degrees_of_freedom)
        with stream.as_global(torch_only=True):
            scales = (
                degrees_of_freedom / Chi2(degrees_of_freedom).sample(torch.Size([count, 1]))
            ).sqrt()
        noise = torch.randn(count, len(self.center), generator=stream.generator).double()
        noise += (scales - 1) * self.subspace.project(noise) @ self.subspace.basis.T
        return self.center + self.apply_covariance(noise, power=0.5)

    def log_prob(self, z: Tensor) -> Tensor:
        """Return the proposal's log density: (B, D) -> (B,)."""
        offsets = z - self.center
        coordinates = self.subspace.project(offsets)
        degrees_of_freedom = self._degrees_of_freedom
        rank = self.subspace.rank
        distances = coordinates.square() @ (1 + self.subspace.eigenvalues)
        log_kernel = -(degrees_of_freedom + rank) / 2 * (distances / degrees_of_freedom).log1p()
        return (
            compute_student_log_normalizer(degrees_of_freedom, rank)
            + log_kernel
            - self.log_volume
            + compute_standard_log_prob(offsets)
            - compute_standard_log_prob(coordinates)
        )


def compute_log_density(target: Target, z: Tensor) -> Tensor:
    """Compute the unnormalized log posterior: (..., D) -> (...)."""
    return target.compute_log_prior(z) + target.compute_log_likelihood(z)


def compute_value_and_gradient(
    target: Target, z: Tensor, prior_weight: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Compute log likelihood + `prior_weight` × log prior at (B, D) points, and its gradient."""
    derivatives = target.compute_derivatives(z)
    values = derivatives.log_likelihood + prior_weight * target.compute_log_prior(z)
    return values, derivatives.gradient + prior_weight * target.compute_prior_gradient(z)


def maximize_posterior(
    target: Target, starts: Tensor, preconditioner: LaplaceApproximation
) -> tuple[Tensor, Tensor]:
    """Optimize from each of (B, D) `starts`; return the end points and their log densities."""
    return maximize_batch(
        partial(compute_value_and_gradient, target),
        starts,
        preconditioner.apply_covariance,
        max_step_norm=2 + math.sqrt(target.dim),
    )


def find_local_maxima(target: Target, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Optimize from each of (B, D) `starts`, preconditioned by the Hessian at the first.

    Returns:
        The maxima, (M, D), and their log densities, (M,), for the feasible starts.
    """
    preconditioner = LaplaceApproximation.from_target(target, starts[0])
    maxima, log_probs = maximize_posterior(target, starts, preconditioner)
    is_feasible = log_probs.isfinite()
    return maxima[is_feasible], log_probs[is_feasible]
