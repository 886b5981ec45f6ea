"""Multi-start optimization that finds the posterior's modes and estimates their masses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...sampling.target import Target
from ..feasible_points import sample_feasible_points
from ..laplace import LaplaceApproximation, compute_log_density, find_local_maxima
from .effort import HIGH_EFFORT, Effort, limit_point_count
from .nested_modes import has_nested_mode

_MAX_MODE_COUNT = 16
#: A mode is dropped if its log mass is certainly this far below that of the highest mode.
_NEGLIGIBLE_LOG_MASS = 10.0
#: The positions at which a segment is tested for a barrier. Uneven spacing avoids aliasing with
#: periodic modes.
_SEGMENT_FRACTIONS = (0.19, 0.47, 0.78)
#: A barrier's log density lies this far below that at the lower end of its segment.
_MIN_BARRIER_DEPTH = 0.5


class ModeSearch(NamedTuple):
    """The result of `search_modes`.

    Attributes:
        modes: The Laplace approximation at each mode whose mass may not be negligible.
        masses: Their estimated probabilities.
        has_several_basins: Whether a barrier separates any two of the local maxima.
        is_nested: Whether another mode lies within or around the result's.
    """

    modes: list[LaplaceApproximation]
    masses: Tensor
    has_several_basins: bool
    is_nested: bool


def search_modes(target: Target, draws: Tensor, effort: Effort) -> ModeSearch:
    """Optimize from many starts, and from more if they reach different basins.

    The result's `draws`, (n, D), only add starts, so the other starts are independent of them.
    """
    maxima, log_probs = _search_maxima(target, draws, effort)
    has_several_basins = bool(_flag_other_basins(target, maxima, log_probs).any())
    center = maxima[0]
    known_log_prob = log_probs[0]
    if has_several_basins:
        more_maxima, more_log_probs = _search_maxima(target, draws, HIGH_EFFORT)
        maxima = torch.cat([maxima, more_maxima])
        log_probs = torch.cat([log_probs, more_log_probs])
        known_log_prob = log_probs.max()
    else:
        maxima = maxima[log_probs.argmax()][None]
        log_probs = log_probs.max()[None]
    is_nested = has_nested_mode(target, center, known_log_prob)
    modes, masses = _merge_maxima(target, maxima, log_probs)
    return ModeSearch(modes, masses, has_several_basins, is_nested)


def _search_maxima(target: Target, draws: Tensor, effort: Effort) -> tuple[Tensor, Tensor]:
    """Optimize from `effort.start_count` starts.

    A sixth are `draws`, a sixth are the candidates of highest likelihood, and the others are
    antithetic pairs of candidates, which find both modes of a sign symmetry.
    """
    count = effort.start_count
    candidate_count = max(count, limit_point_count(effort.candidate_count, target.dim))
    candidates, log_likelihood = sample_feasible_points(target, candidate_count)
    best = candidates[log_likelihood.topk(count // 6).indices]
    others = candidates[: count // 3]
    return find_local_maxima(target, torch.cat([draws[: count // 6], best, others, -others]))


def _flag_other_basins(target: Target, points: Tensor, log_probs: Tensor) -> Tensor:
    """Flag the (B, D) points that a barrier separates from the one of the highest density."""
    best_index = log_probs.argmax()
    segments = torch.stack(
        [points.lerp(points[best_index], fraction) for fraction in _SEGMENT_FRACTIONS]
    )
    minima = compute_log_density(target, segments).amin(0)
    return (minima < log_probs - _MIN_BARRIER_DEPTH).index_fill(0, best_index, value=False)


def _merge_maxima(
    target: Target, maxima: Tensor, log_probs: Tensor
) -> tuple[list[LaplaceApproximation], Tensor]:
    """Merge (B, D) local maxima into distinct modes, the highest first, and their masses."""
    modes: list[LaplaceApproximation] = []
    log_masses = []
    while len(maxima) and len(modes) < _MAX_MODE_COUNT:
        modes.append(LaplaceApproximation.from_target(target, maxima[log_probs.argmax()]))
        log_masses.append(float(log_probs.max()) + modes[-1].log_volume)
        is_remaining = _flag_other_basins(target, maxima, log_probs)
        is_remaining &= log_probs > max(log_masses) - _NEGLIGIBLE_LOG_MASS
        maxima = maxima[is_remaining]
        log_probs = log_probs[is_remaining]
    return modes, maxima.new_tensor(log_masses).softmax(0)
