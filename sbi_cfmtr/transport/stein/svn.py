"""Stein variational Newton (Detommaso et al. 2018) and its projection (Chen et al. 2019)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...numerics.subspace import Subspace
from ...problem.informed_subspace import (
    JACOBIAN_ROW_COUNT,
    compute_leading_subspace,
    compute_posterior_subspace,
)
from ...sampling.target import Target
from ..settings import ProjectedSVNSettings, SVNSettings
from .initialization import initialize_at_mode, initialize_by_resampling
from .kernel import SteinField
from .state import SteinState, move_particles

_MIN_PROBE_COUNT = 4
_MOMENTUM = 0.7
_MIN_STEP_SIZE = 0.02
_STEP_SIZE_GROWTH = 1.1
_OVERSHOOT_FACTOR = 0.6
_REJECTION_FACTOR = 0.25
#: The largest root mean square of a step within the subspace, in prior standard deviations.
_MAX_STEP_LENGTH = 0.3
#: The Hessians are recomputed beyond this mean squared displacement, in posterior variances.
_MAX_HESSIAN_DRIFT = 0.1


@dataclass(frozen=True)
class _Whitening:
    """Coordinates y in which the mean Hessian is the identity.

    They are the scaled coordinates in the subspace, followed, unless `is_projected`, by the D
    coordinates of the part of z that lies outside it.

    Attributes:
        subspace: The eigenpairs of the mean Hessian.
        hessians: The Hessian of each particle in the first coordinates, (n, rank, rank).
        is_projected: Whether the particles move within the subspace only.
    """

    subspace: Subspace
    hessians: Tensor
    is_projected: bool

    @classmethod
    def from_jacobians(cls, rows: Tensor, subspace: Subspace, *, is_projected: bool) -> Self:
        """Compute the Hessians from each particle's Jacobian `rows`, (n, K, D)."""
        scales = (1 + subspace.eigenvalues).sqrt()
        whitened = rows.double() @ (subspace.basis / scales)
        return cls(subspace, whitened.mT @ whitened + scales.pow(-2).diag(), is_projected)

    @property
    def dim(self) -> int:
        """The number of directions in which the particles move."""
        return self.subspace.rank if self.is_projected else len(self.subspace.basis)

    def whiten_points(self, z: Tensor) -> Tensor:
        """Transform (n, D) points or steps to y."""
        return self._scale_subspace(z, power=0.5)

    def whiten_gradients(self, gradients: Tensor) -> Tensor:
        """Transform (n, D) gradients in z to gradients in y."""
        return self._scale_subspace(gradients, power=-0.5)

    def _scale_subspace(self, vectors: Tensor, power: float) -> Tensor:
        coordinates = self.subspace.project(vectors)
        scaled = coordinates * (1 + self.subspace.eigenvalues) ** power
        if self.dim == self.subspace.rank:
            return scaled
        return torch.cat([scaled, vectors - coordinates @ self.subspace.basis.T], 1)

    def unwhiten_steps(self, steps: Tensor) -> Tensor:
        """Transform steps in y to steps in z, (n, D)."""
        inside, outside = steps.tensor_split([self.subspace.rank], 1)
        lifted = inside / (1 + self.subspace.eigenvalues).sqrt() @ self.subspace.basis.T
        return lifted + outside if outside.numel() else lifted

    def compute_spread(self, field: SteinField) -> float:
        """Return the mean variance ratio in the informed directions, or that in the other
        directions that the particles move in, whichever is farther from 1."""
        inside, outside = field.compute_variance_ratios().tensor_split([self.subspace.rank])
        weights = self.subspace.eigenvalues.clamp(1e-9, 1)
        spreads = [float(inside @ weights / weights.sum())]
        if len(outside):
            spreads.append(float(outside.sum()) / (self.dim - self.subspace.rank))
        return max(spreads, key=lambda spread: abs(spread - 1))


def iterate_svn(target: Target, settings: SVNSettings) -> Iterator[SteinState]:
    """Yield the initial state and that after each Newton step, with the mean Hessian's kernel.

    In the projected method, the kernel and the steps are confined to the subspace, and the other
    directions stay standard normal draws.
    """
    is_projected = isinstance(settings, ProjectedSVNSettings)
    count = settings.num_particles
    subspace_size = settings.subspace_size
    if is_projected:
        z = initialize_at_mode(target, count, *subspace_size)
    else:
        z = initialize_by_resampling(target, count)
    probe_count = max(_MIN_PROBE_COUNT, math.ceil(JACOBIAN_ROW_COUNT / count))
    derivatives = target.compute_derivatives(z, probe_count)
    step_sizes = z.new_ones(count, 1)
    step = torch.zeros_like(z)
    for _ in range(settings.max_iterations + 1):
        scores = derivatives.gradient + target.compute_prior_gradient(z)
        rows = derivatives.rows
        if rows.numel():  # Otherwise the previous Hessians are still accurate.
            if is_projected:
                subspace = compute_posterior_subspace(
                    rows, scores + z, *subspace_size, stream=target.stream
                )
            else:
                subspace = compute_leading_subspace(rows, *subspace_size, stream=target.stream)
            whitening = _Whitening.from_jacobians(rows, subspace, is_projected=is_projected)
            hessian_points = z
        field = SteinField.from_particles(
            whitening.whiten_points(z), whitening.whiten_gradients(scores), whitening.dim
        )
        yield SteinState(z, field.compute_residual(), whitening.compute_spread(field), subspace)

        step, step_sizes = _compute_step(field, whitening, step, step_sizes)
        displacement = whitening.whiten_points(z + step - hessian_points)[:, : subspace.rank]
        is_stale = displacement.square().mean() > _MAX_HESSIAN_DRIFT
        z, derivatives, is_rejected = move_particles(
            target, z, derivatives, step, probe_count if is_stale else 0
        )
        step_sizes[is_rejected] *= _REJECTION_FACTOR
        step[is_rejected] = 0


def _compute_step(
    field: SteinField, whitening: _Whitening, previous_step: Tensor, step_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a damped Newton step with momentum, (n, D), and the new step sizes, (n, 1).

    A particle whose previous step overshot has its momentum reset and its step size reduced.
    """
    alignment = (field.gradient * whitening.whiten_points(previous_step)).sum(1, keepdim=True)
    is_aligned = alignment >= 0
    factors = torch.where(is_aligned, _STEP_SIZE_GROWTH, _OVERSHOOT_FACTOR)
    step_sizes = (step_sizes * factors).clamp(_MIN_STEP_SIZE, 1)
    newton_step = whitening.unwhiten_steps(field.compute_newton_step(whitening.hessians))
    step = step_sizes * newton_step + _MOMENTUM * is_aligned * previous_step
    length = whitening.subspace.project(step).square().mean(1, keepdim=True).sqrt()
    return step * (_MAX_STEP_LENGTH / length).clamp(max=1), step_sizes
