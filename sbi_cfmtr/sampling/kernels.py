"""Metropolis-Hastings proposals for a population of particles."""

import math
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from .guide import Family, Guide, WarpKind, fit_guide, select_family
from .mixture import Mixture
from .target import Target

_TARGET_ACCEPTANCE = 0.3
_INDEPENDENT_FRACTION = 0.15
_DIFFERENTIAL_FRACTION = 0.2
_FITS_PER_SELECTION = 4
_STEP_SIZE_LOG_SD = 0.5
_MAX_OCCUPANCY_POINTS = 2048


class Kernel(Protocol):
    """A proposal distribution for R independent replicates of N particles. Points are (R, N, D)."""

    def fit(self, z: Tensor) -> None:
        """Adapt to the particles' distribution."""

    def propose(self, z: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return proposals, with steps multiplied by `scale`, and the log of the reverse over
        the forward proposal density, (R, N)."""

    def adapt(self, accepted: Tensor) -> None:
        """Adapt to the outcome of the last proposals, (R, N)."""


class EnsembleKernel:
    """Crank-Nicolson and independent proposals from a fitted guide, and differential evolution.

    Differential evolution (ter Braak 2006) adds a multiple of the difference of two other
    particles, and so does not depend on the guide's mixture. Each half of the particles is moved
    with a guide and with differences from the other half, since a kernel that is fitted to the
    points that it moves does not leave the target invariant. The replicates share the shapes of
    the components, but each weights them by its own particles, so that the replicates find
    modes independently. Directions outside the target's basis take Crank-Nicolson steps under the
    prior, whose acceptance rate does not decrease with the dimension.

    Args:
        target: Supplies the basis and the map to θ.
        max_components: The largest number of fitted components.
        modes: Components at known modes, which are added to the fitted ones.
        warp_kind: The guide's coordinates; by default those that fit best.
    """

    #: The density for each half of each replicate, a batch of 2 R.
    guide: Guide

    def __init__(
        self,
        target: Target,
        max_components: int,
        modes: Mixture | None = None,
        warp_kind: WarpKind | None = None,
    ) -> None:
        self._target = target
        self._max_components = max_components
        self._modes = modes
        self._warp_kind = warp_kind
        self._step_size = 0.9
        self.family = Family(WarpKind.IDENTITY, max_components)
        self._fits_until_selection = 0

    def fit(self, z: Tensor) -> None:
        other_halves = swap_halves(split_halves(z))
        pooled = other_halves.unflatten(0, (-1, 2)).permute(1, 2, 0, 3).flatten(1, 2)
        self._fits_until_selection -= 1
        is_family_final = self.family.max_components == 1 and self._step_size > 1.2
        if self._fits_until_selection < 0 and not is_family_final:
            self.family = select_family(
                self._target,
                pooled.flatten(0, 1),
                self._max_components,
                self._modes,
                self._warp_kind,
            )
            self._fits_until_selection = _FITS_PER_SELECTION
        guide = fit_guide(self._target, pooled, self.family, self._modes)
        self.guide = guide if len(z) == 1 else _weight_by_replicate(guide, other_halves)

    def propose(self, z: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        stream = self._target.stream
        halves = split_halves(z)
        current, log_jacobian = self.guide.to_coordinates(halves)
        move_type = torch.rand_like(log_jacobian, generator=stream.generator)
        is_differential = move_type < _DIFFERENTIAL_FRACTION
        is_independent = move_type > 1 - _INDEPENDENT_FRACTION
        self._is_adaptive = ~(is_differential | is_independent)
        jitter = _STEP_SIZE_LOG_SD * torch.randn_like(move_type, generator=stream.generator)
        step_sizes = self._step_size * jitter.exp()
        step_sizes = scale * step_sizes.masked_fill(is_independent, 1)
        proposed, log_prob = self.guide.mixture.propose(current, step_sizes, stream)
        log_ratio = log_prob - self.guide.mixture.log_prob(proposed)
        differential = current + scale * sample_differences(
            swap_halves(current), current.shape[1], stream
        )
        proposed = differential.where(is_differential[..., None], proposed)
        if self._target.basis is not None:
            # Only adaptive steps move the other directions, which may be informed too.
            sizes = step_sizes.clamp(max=1).where(self._is_adaptive, 0)[..., None]
            noise = torch.randn_like(halves, generator=stream.generator)
            halves = (1 - sizes**2).sqrt() * halves + sizes * noise
        proposed, proposed_log_jacobian = self.guide.from_coordinates(proposed, halves)
        log_ratio = log_ratio.where(~is_differential, 0) + log_jacobian - proposed_log_jacobian
        return proposed.view(z.shape), log_ratio.view(z.shape[:2])

    def adapt(self, accepted: Tensor) -> None:
        acceptance_rate = float(split_halves(accepted)[self._is_adaptive].double().mean())
        step_size = self._step_size * math.exp(2 * (acceptance_rate - _TARGET_ACCEPTANCE))
        self._step_size = min(max(step_size, 1e-8), 1.5)


def split_halves(values: Tensor) -> Tensor:
    """Return the halves of each replicate: (R, N, ...) -> (2 R, N / 2, ...)."""
    return values.reshape(2 * len(values), -1, *values.shape[2:])


def swap_halves(halves: Tensor) -> Tensor:
    """Exchange the two halves of each replicate: (2 R, n, ...) -> (2 R, n, ...)."""
    return halves.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def _weight_by_replicate(guide: Guide, z: Tensor) -> Guide:
    """Repeat the two halves' `guide` for R replicates, and reweight it by (2 R, n, D) points."""
    guide = guide.select_groups(torch.arange(len(z)) % 2)
    warp = guide.warp
    mixture = guide.mixture
    subsample = z[:, :: math.ceil(z.shape[1] / _MAX_OCCUPANCY_POINTS)]
    coordinates, _ = warp.forward(guide.target.projection.project(subsample))
    occupancy = mixture.compute_log_joint(coordinates).softmax(2).mean(1)
    # Wide components contain few points, so a component keeps its weight if it contains any.
    weights = mixture.weights * (occupancy * coordinates.shape[1]).clamp(max=1)
    return Guide(
        guide.target, warp, replace(mixture, weights=weights / weights.sum(1, keepdim=True))
    )


def sample_differences(points: Tensor, count: int, stream: RandomStream) -> Tensor:
    """Return symmetric steps, (G, `count`, D): differences of random `points`, at many scales."""
    first, second = torch.randint(
        points.shape[1], (2, len(points), count, 1), generator=stream.generator
    )
    optimal_scale = 2.38 / (2 * points.shape[2]) ** 0.5  # For a normal target (ter Braak 2006).
    scales = optimal_scale * (1 - 2.5 * torch.rand(first.shape, generator=stream.generator)).exp()
    return scales * (points.take_along_dim(first, 1) - points.take_along_dim(second, 1))
