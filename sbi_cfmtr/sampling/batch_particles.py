"""Markov moves for the particles of many sets, which form one replicate each."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from .batch_target import BatchTarget
from .guide import Guide
from .kernels import EnsembleKernel, sample_differences
from .particles import Particles, flag_duplicates

_MAX_SEPARATION_MOVES = 12
_SEPARATION_SCALE_FACTOR = 0.2
_MIN_SEPARATION_SCALE = 1e-4


class FixedGuideKernel(EnsembleKernel):
    """The proposals of `EnsembleKernel`, from a given `guide` with one density for each set."""

    def __init__(self, guide: Guide) -> None:
        super().__init__(guide.target, max_components=1)
        set_indices = torch.arange(len(guide.mixture.weights))
        self.guide = guide.select_groups(set_indices.repeat_interleave(2))

    def fit(self, z: Tensor) -> None:
        """Do nothing."""


@dataclass(frozen=True)
class _DifferentialKernel:
    """Steps that are differences of each set's `points`, (G, N, D)."""

    points: Tensor
    stream: RandomStream

    def fit(self, z: Tensor) -> None:
        """Do nothing."""

    def propose(self, z: Tensor, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        steps = sample_differences(self.points, z.shape[1], self.stream)
        return z + scale * steps, z.new_zeros(z.shape[:2])

    def adapt(self, accepted: Tensor) -> None:
        """Do nothing."""


def stack_particles(target: BatchTarget, parts: Sequence[Particles]) -> Particles:
    """Join one replicate for each set of `target`."""
    return Particles(
        target,
        torch.cat([part.z for part in parts]),
        torch.cat([part.log_prior for part in parts]),
        torch.cat([part.log_likelihood for part in parts]),
    )


def separate_duplicates(particles: Particles) -> tuple[Tensor, Tensor]:
    """Move duplicates by small Metropolis-Hastings steps, as `sample_distinct_points` does.

    Returns:
        The positions, (G, N, D), and whether each set still has duplicates, (G,).
    """
    z = particles.z
    is_duplicate = flag_duplicates(z)
    # All sets need equally many points, so distinct points pad the duplicates.
    indices = is_duplicate.byte().topk(int(is_duplicate.sum(1).max())).indices
    index = (torch.arange(len(z))[:, None], indices)
    duplicates = Particles(
        particles.target, z[index], particles.log_prior[index], particles.log_likelihood[index]
    )
    is_duplicate = is_duplicate[index]
    kernel = _DifferentialKernel(z, particles.target.stream)
    for move_count in range(1, _MAX_SEPARATION_MOVES + 1):
        if not is_duplicate.any():
            break
        scale = max(_SEPARATION_SCALE_FACTOR**move_count, _MIN_SEPARATION_SCALE)
        duplicates.move(kernel, scale, is_duplicate)
        is_duplicate &= duplicates.z[..., 0] == z[index][..., 0]
    z = z.index_put(index, duplicates.z)
    return z, flag_duplicates(z).any(1)
