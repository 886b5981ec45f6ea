"""Searches for modes that tempering and optimization from prior draws tend to miss.

Their starts use no numbers of the target's random stream. `search_tail_modes` and
`search_adjacent_modes` discard their optima unless one is a new mode; the others return them all.
"""

import math
from collections.abc import Sequence

import torch

from ..numerics.random import RandomStream
from .equilibration import REPLICATE_COUNT
from .guide import Guide
from .importance import ImportanceSamples
from .mixture import flag_outlying_points
from .modes import Optima, find_optima, move_to_ridge
from .particles import Particles
from .search import count_starts
from .target import Target

_TAIL_DRAW_COUNT = 512
_TAIL_SCALE = 2.0
#: A point is in the tail if a coordinate of z exceeds this magnitude.
_MIN_TAIL_DISTANCE = 2.0
_MAX_TAIL_DISTANCE = 4.5
_MAX_TAIL_STARTS = 8
#: The standard deviation, in z, of each perturbation of a replicate's best optimum.
_PERTURBATION_SCALES = (0.05, 0.1, 0.2, 0.2, 0.4, 0.4, 0.8, 0.8)
_MAX_ITERATIONS = 20
#: For each start among weighted draws, the mass that is farther from the known modes.
_OUTLYING_MASSES = (0.001, 0.004, 0.015)
_MAX_OUTLIER_ITERATIONS = 8
#: The starts are spread over this fraction of the particles, with the highest weights.
_HIGH_WEIGHT_MASS = 0.02
_HIGH_WEIGHT_START_COUNT = 12
#: A mode is negligible if its log mass is lower than the largest known one by this much.
_NEGLIGIBLE_LOG_MASS = 4.0


def search_tail_modes(target: Target, known: Optima, seed: int) -> list[Optima]:
    """Return the result of `search_from_tails` if it has a mode that `known` lacks."""
    return _keep_if_new(search_from_tails(target, seed), known)


def search_from_tails(target: Target, seed: int) -> Optima:
    """Optimize from the best of many draws in the prior's tails."""
    shape = (REPLICATE_COUNT * target.set_count, _TAIL_DRAW_COUNT, target.dim)
    noise = torch.randn(shape, dtype=torch.float64, generator=RandomStream(seed).generator)
    z = _MAX_TAIL_DISTANCE * (_TAIL_SCALE / _MAX_TAIL_DISTANCE * noise).tanh()
    is_in_tail = z.abs().amax(2) > _MIN_TAIL_DISTANCE
    should_solve = is_in_tail & target.compute_log_prior(z).isfinite()
    start_count = min(count_starts(target, solves_per_iteration=120), _MAX_TAIL_STARTS)
    indices = target.compute_log_likelihood(z, should_solve).topk(start_count).indices
    starts = z.take_along_dim(indices[..., None], 1).flatten(0, 1)
    return find_optima(target, starts, _MAX_ITERATIONS)


def search_from_outliers(
    target: Target, samples: Sequence[ImportanceSamples], known: Sequence[Optima]
) -> Optima:
    """Optimize from those of each set's `samples` that are farthest from its `known` optima.

    A proposal may reach part of a mode that is too narrow for the other searches to find.
    """
    starts = []
    for part, optima in zip(samples, known, strict=True):
        distances = optima.to_mixture().compute_distances(part.z[None])[0].amin(1)
        order = distances.argsort(descending=True)
        masses = part.log_weights.softmax(0)[order].cumsum(0)
        starts.append(
            part.z[order[torch.searchsorted(masses, masses.new_tensor(_OUTLYING_MASSES))]]
        )
    return find_optima(target, torch.cat(starts), _MAX_OUTLIER_ITERATIONS, temper=False)


def search_from_high_weights(particles: Particles, guide: Guide) -> Optima:
    """Take a few steps from those of one replicate of `particles` that `guide` covers least.

    Tempering may leave a few particles on a thin ridge that no prior draw leads to.
    """
    log_weights = (particles.log_density - guide.log_prob(particles.z))[0]
    order = log_weights.argsort(descending=True)[: int(_HIGH_WEIGHT_MASS * len(log_weights))]
    starts = particles.z[0, order[:: math.ceil(len(order) / _HIGH_WEIGHT_START_COUNT)]]
    return move_to_ridge(particles.target, starts)


def search_adjacent_modes(target: Target, search: Optima, known: Optima, seed: int) -> list[Optima]:
    """Optimize without tempering from perturbations of each replicate's best optimum in `search`.

    This finds the second root of a model near its extremum, which tempering merges with the first.
    """
    points = search.points.unflatten(0, (REPLICATE_COUNT, -1))
    best_indices = search.log_mass.view(REPLICATE_COUNT, -1, 1).argmax(1, keepdim=True)
    scales = points.new_tensor(_PERTURBATION_SCALES)[:, None]
    shape = (REPLICATE_COUNT, len(scales), target.dim)
    noise = torch.randn(shape, dtype=torch.float64, generator=RandomStream(seed).generator)
    starts = (points.take_along_dim(best_indices, 1) + scales * noise).flatten(0, 1)
    return _keep_if_new(find_optima(target, starts, _MAX_ITERATIONS, temper=False), known)


def _keep_if_new(optima: Optima, known: Optima) -> list[Optima]:
    distances = known.to_mixture().compute_distances(optima.points[None])[0].amin(1)
    is_remote = flag_outlying_points(distances, optima.points.shape[1])
    has_mass = optima.log_mass > known.log_mass.max() - _NEGLIGIBLE_LOG_MASS
    return [optima] if (is_remote & has_mass).any() else []
