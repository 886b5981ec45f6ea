"""Checked importance sampling for many sets at once. A set that fails a check gets no result.

The search for modes and the limits are those of `sample_from_weights`.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.statistics import compute_log_mean
from .batch_importance import FIT_DRAW_COUNT, WeightedSets, create_family, sample_reliable_weights
from .batch_particles import FixedGuideKernel, separate_duplicates, stack_particles
from .batch_target import BatchTarget
from .checked import (
    MAX_UNSEARCHED_MASS,
    MIN_DRAW_COUNT,
    CheckedSamples,
    needs_extra_searches,
    resample_replicates,
)
from .checks import combine_estimates
from .equilibration import MAX_R_HAT, MAX_UNSAMPLED_MASS, compare_replicates
from .extra_search import search_from_outliers, search_from_tails
from .importance import ImportanceSamples
from .missed_mass import MAX_MISSED_MASS, measure_missed_mass
from .mixture import Mixture, concatenate_mixtures
from .modes import Optima
from .particles import Particles, has_drifted
from .search import find_narrower_modes, search_proposal_modes

logger = logging.getLogger(__name__)

#: The number of draws for each set from the Laplace approximations at its optima.
_MODE_DRAW_COUNT = 256
#: A point is unsampled if its log weight exceeds that of all importance draws by this much.
_UNSAMPLED_LOG_WEIGHT_MARGIN = 1.0
_PROBE_COUNT = 16
#: Late iterations are cheap in a batch, and a sharp likelihood needs them to finish its tempering.
_MAX_SEARCH_ITERATIONS = 20
#: A Laplace approximation whose log mass exceeds the log evidence by more is too wide to test it.
_MAX_LOG_MASS_EXCESS = 5.0
#: A batch only has to detect missed mass, and `refine` measures it.
_MAX_TRACING_SOLVES = 15_000


class BatchResult(NamedTuple):
    """The result for one set.

    Attributes:
        set_index: Its index in the likelihood.
        checked: The draws.
        samples: The weighted draws of its guide.
        probes: A fixed number of draws, for tests of the precision.
    """

    set_index: int
    checked: CheckedSamples
    samples: ImportanceSamples
    probes: Tensor


def sample_batch(target: BatchTarget, z: Tensor, count: int) -> list[BatchResult]:
    """Return `count` draws for each set that passes all checks.

    A set whose guide lacks mass around an optimum, or whose replicates differ, is sampled and
    checked once more, from a guide that is fitted to its draws and includes its optima.

    Args:
        target: The posteriors of G sets.
        z: Draws from an approximation of each, (G, `FIT_DRAW_COUNT`, D).
        count: The number of draws.

    Raises:
        EmptySupportError: If no prior draw of a search has a positive likelihood.
    """
    min_ess = max(count, MIN_DRAW_COUNT)
    weighted = sample_reliable_weights(target, z, min_ess)
    if weighted is None:
        return []
    target = weighted.target
    searches = search_proposal_modes(target, _MAX_SEARCH_ITERATIONS).split_evenly(target.set_count)
    search_size = len(searches[0].points)
    if needs_extra_searches(target):
        centers = torch.stack([part.points[part.log_mass.argmax()] for part in searches])
        for extra in (find_narrower_modes(target, centers), search_from_tails(target, seed=0)):
            searches = list(map(add, searches, extra.split_evenly(target.set_count)))
        extra = search_from_outliers(target, weighted.samples, searches)
        searches = list(map(add, searches, extra.split_evenly(target.set_count)))
    optima = dict(zip(target.set_indices.tolist(), searches, strict=True))
    check_draws = partial(_check_draws, optima_by_set=optima, search_size=search_size, count=count)
    results, retries = check_draws(weighted)
    if not retries:
        return results
    target = target.select_parts(torch.tensor(list(retries)))
    modes = _create_mode_mixtures([optima[index] for index in target.set_indices.tolist()])
    weighted = sample_reliable_weights(target, torch.stack(list(retries.values())), min_ess, modes)
    return results if weighted is None else results + check_draws(weighted)[0]


def _check_draws(
    weighted: WeightedSets, optima_by_set: dict[int, Optima], search_size: int, count: int
) -> tuple[list[BatchResult], dict[int, Tensor]]:
    """Resample and move the draws of each set, and apply the checks.

    The first `search_size` optima of a set come from prior draws, in two independent halves.

    Returns:
        The results of the sets that pass, and for each one to sample again, by its position
        in `weighted`, points for the next guide.
    """
    target, guide, samples = weighted
    set_indices = target.set_indices.tolist()
    optima = [optima_by_set[set_index] for set_index in set_indices]
    max_log_weights = torch.stack([part.log_weights.max() for part in samples])
    thresholds = max_log_weights[:, None] + _UNSAMPLED_LOG_WEIGHT_MARGIN
    initial = [
        resample_replicates(target, part, max(count, MIN_DRAW_COUNT)).interleave()
        for part in samples
    ]
    particles = stack_particles(target, initial)
    particles.move(FixedGuideKernel(guide))
    is_unsampled = particles.log_density - guide.log_prob(particles.z) > thresholds
    log_missed = _estimate_unsampled_log_mass(weighted, optima, thresholds, particles.log_prior)
    halves = torch.stack([part.points[:search_size] for part in optima]).chunk(2, 1)
    unsearched_masses = guide.compute_unvisited_mass(particles.z, halves, min_visit_count=2)
    distinct_z, has_duplicates = separate_duplicates(particles)

    results = []
    retries = {}
    for position, set_index in enumerate(set_indices):
        moved = particles.select_replicate(position)
        evidence = combine_estimates(samples[position].evidence, None)
        r_hat = compare_replicates(moved)[0]
        order = torch.randperm(distinct_z.shape[1], generator=target.stream.generator)
        draws = distinct_z[position, order]
        lacks_mass = log_missed[position] - evidence.value > math.log(MAX_MISSED_MASS)
        if lacks_mass or r_hat > MAX_R_HAT:
            retries[position] = draws[:FIT_DRAW_COUNT]
        failures = {
            "optimization finds mass without draws": lacks_mass,
            "optimization finds a much higher density than all draws have": (
                optima[position].has_higher_mode(moved.log_density.max(), evidence.value)
            ),
            "optimization predicts much more mass than was found": (
                optima[position].log_mass.max() > evidence.value + _MAX_LOG_MASS_EXCESS
            ),
            "an independent search missed much of the mass": (
                unsearched_masses[position] > MAX_UNSEARCHED_MASS
            ),
            "the replicates differ": not r_hat <= MAX_R_HAT,
            "a Markov move changes the distribution": _has_moved(target, initial[position], moved),
            "a Markov move finds mass without draws": (
                is_unsampled[position].double().mean() > MAX_UNSAMPLED_MASS
            ),
            "duplicates remain": has_duplicates[position],
        }
        reasons = [reason for reason, has_failed in failures.items() if has_failed]
        selection = replace(moved, target=target.select_parts(torch.tensor([position])))
        if not reasons and _has_missed_mass(selection, optima[position], evidence.value):
            reasons = ["a mode has more mass than draws"]
        if reasons:
            logger.info("The batch's draws for set %d are rejected: %s.", set_index, reasons[0])
            continue
        checked = CheckedSamples(draws[:count], evidence, samples[position].ess, r_hat)
        results.append(BatchResult(set_index, checked, samples[position], draws[:_PROBE_COUNT]))
    return results, retries


def _has_missed_mass(particles: Particles, optima: Optima, log_evidence: float) -> bool:
    family = create_family(particles.target.dim)
    missed = measure_missed_mass(particles, family, optima, log_evidence, _MAX_TRACING_SOLVES)
    return missed is not None and missed.invalidates_draws


def _has_moved(target: BatchTarget, before: Particles, after: Particles) -> bool:
    """Return whether the particles of one set have drifted, by features on a common scale."""
    features = stack_particles(target, [before, after]).compute_features()
    return has_drifted(features[:1], features[1:], before.excess_variance)


def _estimate_unsampled_log_mass(
    weighted: WeightedSets,
    optima: Sequence[Optima],
    min_log_weights: Tensor,
    reference_log_prior: Tensor,
) -> Tensor:
    """Estimate each set's unnormalized mass at which the log of the posterior over the guide
    exceeds the (G, 1) `min_log_weights`, by importance sampling around its `optima`, (G,)."""
    modes = _create_mode_mixtures(optima)
    z = modes.sample(_MODE_DRAW_COUNT, weighted.target.stream)
    log_density = torch.add(*weighted.target.evaluate(z, reference_log_prior))
    is_counted = log_density - weighted.guide.log_prob(z) > min_log_weights
    return compute_log_mean((log_density - modes.log_prob(z)).where(is_counted, -torch.inf))


def _create_mode_mixtures(optima: Sequence[Optima]) -> Mixture:
    return concatenate_mixtures([part.to_mixture() for part in optima])
