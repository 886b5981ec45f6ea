"""The initial positions of the particles."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ...numerics.random import RandomStream
from ...numerics.statistics import compute_effective_size
from ...sampling.target import Target
from ..backtracking import shrink_until
from ..feasible_points import sample_feasible_points
from ..laplace import LaplaceApproximation, find_local_maxima

_CANDIDATES_PER_POINT = 16
_MAX_CANDIDATE_ELEMENTS = 20_000_000
_MAX_TREE_DIM = 16


def initialize_by_resampling(target: Target, count: int) -> Tensor:
    """Select `count` distinct points, (count, D), among more standard normal draws.

    The weights are the highest power of the likelihood that leaves an effective size of twice
    `count`. Particles rarely cross between modes, so this selection determines the modes' masses.
    """
    candidate_count = max(
        count, min(_CANDIDATES_PER_POINT * count, _MAX_CANDIDATE_ELEMENTS // target.dim)
    )
    z, log_likelihood = sample_feasible_points(target, candidate_count)
    min_ess = min(2 * count, candidate_count / 2)
    log_weights = shrink_until(
        lambda values: compute_effective_size(values) >= min_ess, log_likelihood
    )
    indices = _select_stratified(z, log_weights.softmax(0), count, target.stream)
    return z[indices][torch.randperm(count, generator=target.stream.generator)]


def _select_stratified(z: Tensor, weights: Tensor, count: int, stream: RandomStream) -> Tensor:
    """Return `count` distinct indices, with probabilities proportional to `weights` up to 1.

    Systematic sampling in the order of a k-d tree selects from each region in proportion to its
    weight.
    """
    weights = weights.clamp(min=1e-12)
    # If the k largest weights saturate at probability 1, the others are scaled by factors[k].
    descending = weights.sort(descending=True).values
    remainders = descending.flip(0).cumsum(0).flip(0)[:count]
    factors = (count - torch.arange(count)) / remainders
    factor = factors[factors * descending[:count] <= 1 + 1e-9][0]
    order = torch.from_numpy(KDTree(z[:, :_MAX_TREE_DIM].numpy(), leafsize=1).indices.copy())
    cumulative = (factor * weights[order]).clamp(max=1).cumsum(0)
    thresholds = torch.arange(count).to(weights) + torch.rand((), generator=stream.generator)
    return order[torch.searchsorted(cumulative, thresholds).clamp(max=len(z) - 1)]


def initialize_at_mode(target: Target, count: int, min_eigenvalue: float, max_rank: int) -> Tensor:
    """Draw points, (count, D), from the Laplace approximation at one mode within its subspace,
    and from the standard normal outside it."""
    candidates, log_likelihood = sample_feasible_points(target, _CANDIDATES_PER_POINT)
    start = candidates[log_likelihood.argmax()]
    maxima, _ = find_local_maxima(target, start[None])
    mode = maxima[0] if len(maxima) else start
    laplace = LaplaceApproximation.from_target(target, mode, min_eigenvalue, max_rank)
    mean = laplace.subspace.lift(laplace.subspace.project(mode), torch.zeros_like(mode))
    points, _ = sample_feasible_points(
        target, count, lambda noise: mean + laplace.apply_covariance(noise, power=0.5)
    )
    return points
