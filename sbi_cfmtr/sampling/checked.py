"""Exact sampling that returns a result only if independent evidence confirms it."""

import logging
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.errors import ConvergenceError, EmptySupportError
from ..numerics.validation import parse_count
from .checks import (
    check_agreement,
    check_optima,
    check_searches,
    check_tempering,
    check_visits,
    combine_estimates,
)
from .equilibration import (
    MAX_COMPONENTS,
    REPLICATE_COUNT,
    Draws,
    equilibrate_particles,
    extend_bridge,
    reduce_evidence_error,
    sample_distinct_points,
    stratify_draws,
)
from .extra_search import (
    search_adjacent_modes,
    search_from_high_weights,
    search_from_outliers,
    search_tail_modes,
)
from .guide import fit_guide, select_family
from .importance import Evidence, ImportanceSamples, sample_importance
from .kernels import EnsembleKernel
from .missed_mass import MAX_MISSED_MASS, can_measure_missed_mass, restore_missed_mass
from .mixture import Mixture, compute_log_volume
from .modes import Optima, find_optima
from .particles import Particles
from .rebased import RebasedTarget
from .search import (
    count_starts,
    find_narrower_modes,
    get_end_points,
    search_from_particles,
    search_from_prior,
    search_nested_modes,
    search_proposal_modes,
)
from .smc import SMCResult, run_smc
from .target import Target

logger = logging.getLogger(__name__)

MIN_DRAW_COUNT = 1000
MAX_DRAW_COUNT = 1_000_000
#: The largest product of the numbers of draws and parameters.
MAX_DRAW_ELEMENTS = 256_000_000
#: The largest mass in modes that half of a search misses.
MAX_UNSEARCHED_MASS = 0.3
#: A mode counts if its Laplace approximation, which may be far too low, has this relative mass.
_MIN_REWEIGHTED_MASS_RATIO = MAX_MISSED_MASS / 10
_EFFORT_FACTORS = (1, 4, 16, 64)
_MAX_PARTICLE_ELEMENTS = 1 << 26
_MAX_FINAL_PARTICLES = 8000
_TARGET_EVIDENCE_ERROR = 0.035
#: Beyond this rank, tempering loses modes, and many optimizations must find them first.
_MAX_TEMPERED_SEARCH_RANK = 10
#: Beyond this contraction of the prior's volume, in nats, tempering starts at the modes.
_MAX_TEMPERED_CONTRACTION = 60.0


class CheckedSamples(NamedTuple):
    """Distinct draws `z`, (count, D), that passed all checks, with their diagnostics."""

    z: Tensor
    evidence: Evidence
    ess: float
    r_hat: float


def parse_sample_count(num_samples: int, dim: int) -> int:
    """Return `num_samples` as an `int`, if it is within the limits for `dim` parameters."""
    return parse_count(num_samples, "num_samples", 1, min(MAX_DRAW_COUNT, MAX_DRAW_ELEMENTS // dim))


def needs_extra_searches(target: Target) -> bool:
    """Return whether the rank is low enough to also search the tails, and inside the best mode."""
    return target.basis is None and target.rank <= _MAX_TEMPERED_SEARCH_RANK


def sample_from_weights(
    target: Target, samples: ImportanceSamples, count: int
) -> CheckedSamples | None:
    """Return `count` draws from importance `samples`, or None if any check fails.

    The weights cannot show a mode that the proposal lacks, so the posterior is also maximized from
    prior draws, and the optima are added to the Markov proposals. Nor can they show that the
    proposal covers only part of a mode, and the moves correct its mass too slowly. With several
    modes, the draws are therefore replaced by importance draws from the moved particles' guide.
    """
    min_ess = max(count, MIN_DRAW_COUNT)
    if not samples.is_reliable(min_ess):
        return None
    try:
        optima = search_proposal_modes(target)
    except EmptySupportError:  # No prior draw lies in the support, so its parts cannot be searched.
        starts = samples.z[samples.log_weights.topk(2 * REPLICATE_COUNT).indices]
        optima = find_optima(target, starts, max_iterations=10)
    searches = list(optima.points.chunk(2))
    if needs_extra_searches(target):
        narrower = find_narrower_modes(target, optima.points[optima.log_mass.argmax(0, True)])
        optima = sum(search_tail_modes(target, optima, seed=0), optima + narrower)
        optima += search_from_outliers(target, [samples], [optima])
    replicates = resample_replicates(target, samples, min_ess)
    modes = optima.to_mixture()
    equilibrate = partial(equilibrate_particles, modes=modes, max_moves=40, max_rounds=1)
    # Unlike a fitted guide, a network or a map does not inherit a bias from the particles.
    draws = equilibrate(replicates, needs_burn_in=samples.needs_burn_in)
    if len(optima.select_modes(_MIN_REWEIGHTED_MASS_RATIO)) > 1:
        guide = draws.kernel.guide
        reweighted = sample_importance(target, guide, min_ess, draws.particles.log_prior)
        if reweighted.ess < min_ess:
            logger.info("The proposal's draws are rejected: the masses of the modes are uncertain.")
            return None
        draws = equilibrate(resample_replicates(target, reweighted, min_ess), needs_burn_in=False)
    proposed = target.projection.project(replicates.z).flatten(0, 1)
    failure = (
        draws.find_failure()
        or check_optima(draws, optima)
        or check_visits(draws, [proposed], min_visit_count=1, max_mass=MAX_MISSED_MASS)
        or check_visits(draws, searches, min_visit_count=2, max_mass=MAX_UNSEARCHED_MASS)
        or check_agreement(draws.evidence, samples.evidence, "importance sampling")
    )
    evidence = combine_estimates(draws.evidence, samples.evidence)
    ess = samples.ess
    if not failure and (restored := restore_missed_mass(draws, optima, max_moves=40)):
        draws, failure = restored
        evidence = combine_estimates(draws.evidence, None)
        ess = draws.ess
    if failure:
        logger.info("The proposal's draws are rejected: %s.", failure)
        return None
    return CheckedSamples(
        sample_distinct_points(draws.particles, draws.kernel, count),
        evidence,
        ess,
        draws.r_hat,
    )


def sample_from_prior(
    target: Target, count: int, extra_starts: Tensor | None = None
) -> CheckedSamples:
    """Return `count` draws by replicated SMC, with more effort until all checks pass.

    Args:
        target: The prior and the likelihood.
        count: The number of draws.
        extra_starts: Additional starts for the mode search, (M, D), in descending order of weight.

    Raises:
        ConvergenceError: If a check still fails at the largest effort.
    """
    base_count = max(400, 16 * target.rank)
    base_moves = 16 + 2 * target.rank
    searches: list[Optima] = []
    previous = None
    attempt: _Attempt | None = None
    if target.basis is None and target.rank > _MAX_TEMPERED_SEARCH_RANK:
        attempt = _attempt_from_modes(target, searches, count, base_count, base_moves)
        if attempt and not attempt.failure:
            return attempt.to_samples(count)
        previous = attempt.draws.evidence if attempt else None
    if extra_starts is not None:
        start_count = count_starts(target, solves_per_iteration=500)
        extra_optima = find_optima(target, extra_starts[:start_count], max_iterations=30)
    for level, effort in enumerate(_EFFORT_FACTORS):
        particle_count = effort * base_count
        if level and REPLICATE_COUNT * particle_count * target.dim > _MAX_PARTICLE_ELEMENTS:
            break
        max_moves = (level + 1) * base_moves
        smc = _run_replicates(target, None, particle_count, max_moves)
        start_count = effort * count_starts(target, solves_per_iteration=500)
        search = search_from_particles(target, smc, start_count)
        searches += [search, *search_nested_modes(target, search)]
        if needs_extra_searches(target):
            searches += search_tail_modes(target, sum(searches[1:], searches[0]), seed=level)
        optima = sum(searches[1:] + ([] if extra_starts is None else [extra_optima]), searches[0])
        visits = torch.cat(
            [target.projection.project(smc.particles.z), get_end_points(searches)], 1
        )
        attempt = _finish_attempt(smc, optima, visits, previous, count, max_moves)
        if not attempt.failure:
            return attempt.to_samples(count)
        previous = attempt.draws.evidence
    assert attempt is not None
    raise ConvergenceError(
        f"No exact posterior could be confirmed in {target.solve_count:,} solves: "
        f"{attempt.failure}. The posterior may have many narrow modes or a thin curved ridge. "
        "Narrow the prior, reparameterize the model, or check the noise scale."
    )


class _Attempt(NamedTuple):
    """The final draws of one run, with the reason why they are rejected, if any."""

    draws: Draws
    evidence: Evidence
    failure: str | None
    has_reliable_weights: bool

    def to_samples(self, count: int) -> CheckedSamples:
        draws = stratify_draws(self.draws) if count <= _MAX_FINAL_PARTICLES else self.draws
        return CheckedSamples(
            sample_distinct_points(draws.particles, draws.kernel, count),
            self.evidence,
            draws.ess,
            draws.r_hat,
        )


def _run_replicates(
    target: Target, modes: Mixture | None, particle_count: int, max_moves: int
) -> SMCResult:
    return run_smc(
        target,
        EnsembleKernel(target, MAX_COMPONENTS, modes),
        replicate_count=REPLICATE_COUNT,
        particle_count=particle_count,
        max_moves=max_moves,
    )


def _attempt_from_modes(
    target: Target, searches: list[Optima], count: int, particle_count: int, max_moves: int
) -> _Attempt | None:
    """Search for modes by optimization alone, and temper from their Laplace approximations.

    The searches are appended to `searches`, and are doubled while they are incomplete. The result
    is None if the posterior is wide enough for tempering from the prior, or needs it.
    """
    start_count = min(count_starts(target, solves_per_iteration=32_000), 24)
    for level, effort in enumerate((1, 1, 2)):
        search = search_from_prior(target, effort * start_count)
        searches += [search, *search_nested_modes(target, search)]
        optima = sum(searches[1:], searches[0])
        modes = optima.to_mixture()
        if -compute_log_volume(modes.roots).max() < _MAX_TEMPERED_CONTRACTION:
            return None
        if adjacent := search_adjacent_modes(target, search, optima, seed=level):
            searches += adjacent
            optima = sum(adjacent, optima)
            modes = optima.to_mixture()
        rebased = RebasedTarget(target, modes)
        smc = _run_replicates(rebased, modes, particle_count, max_moves)
        smc = smc._replace(particles=rebased.restore_particles(smc.particles))
        visits = get_end_points(searches)
        attempt = _finish_attempt(smc, optima, visits, None, count, max_moves)
        # Particles that start at the modes can all lack the far parts of a curved ridge.
        if not (attempt.failure or attempt.has_reliable_weights):
            logger.info("SMC from the modes is rejected: importance sampling cannot confirm it.")
            return None
        # More starts cannot help if the mass is far from all optima, as in a hierarchical model.
        if target.minimizes_cost and attempt.draws.compute_unvisited_mass(list(visits), 1) > 0.5:
            break
        if not attempt.failure or not check_searches(attempt.draws, list(visits)):
            break
    return attempt


def _finish_attempt(
    smc: SMCResult,
    optima: Optima,
    visits: Tensor,
    previous: Evidence | None,
    count: int,
    max_moves: int,
) -> _Attempt:
    """Produce the final draws from an SMC run, and apply all checks.

    Importance weights give the modes their exact masses, so the moves start from them if they
    are efficient, and from SMC's particles otherwise.

    Args:
        smc: The run.
        optima: All known optima.
        visits: The points that each replicate found independently, (R, M, rank).
        previous: The evidence of the previous attempt.
        count: The minimum number of draws.
        max_moves: The largest number of moves at one temperature.
    """
    particles = smc.particles
    target = particles.target
    modes = optima.to_mixture()
    z = particles.interleave().z
    count = max(count, min(z.shape[1], _MAX_FINAL_PARTICLES))
    guide = fit_guide(target, z, select_family(target, z[0], MAX_COMPONENTS, modes), modes)
    min_ess = min(count, _MAX_FINAL_PARTICLES // 2)
    samples = sample_importance(target, guide, min_ess, particles.log_prior)
    if samples.ess >= min_ess:
        replicates = resample_replicates(target, samples, count)
    else:
        replicates = particles.resample(0 * particles.log_prior, _round_replicate_size(count))
    draws = equilibrate_particles(
        replicates,
        modes,
        needs_burn_in=not samples.is_efficient,
        max_moves=3 * max_moves,
        max_rounds=4,
    )
    if not samples.is_efficient:  # The guide of the particles after their burn-in is better.
        samples = sample_importance(target, draws.kernel.guide, MIN_DRAW_COUNT, particles.log_prior)
    has_reliable_weights = samples.is_reliable(MIN_DRAW_COUNT)
    importance = samples.evidence if has_reliable_weights else None
    if target.minimizes_cost and not has_reliable_weights and not draws.find_failure():
        draws = extend_bridge(draws, _TARGET_EVIDENCE_ERROR)
    failure = (
        draws.find_failure()
        or check_optima(draws, optima)
        or check_searches(draws, list(visits))
        or check_agreement(draws.evidence, importance, "importance sampling")
        or check_tempering(draws.evidence, smc.evidence, importance, previous)
    )
    if not samples.is_efficient:  # Light tails bias importance sampling, and not the bridge.
        importance = None
    if not failure and can_measure_missed_mass(target):
        with target.use_separate_stream():
            # The other starts have a high likelihood, which excludes the basin of a narrow mode.
            optima += search_proposal_modes(target, max_iterations=20)
            optima += search_from_high_weights(particles.interleave(), guide)
            if restored := restore_missed_mass(draws, optima, max_moves=3 * max_moves):
                draws, failure = restored
                importance = None
    if failure:
        logger.info("SMC with %d particles is rejected: %s.", z.shape[1], failure)
    elif combine_estimates(draws.evidence, importance).standard_error > _TARGET_EVIDENCE_ERROR:
        if not target.minimizes_cost:
            draws = reduce_evidence_error(draws, _TARGET_EVIDENCE_ERROR, max_moves=max_moves)
        elif has_reliable_weights:
            draws = extend_bridge(draws, _TARGET_EVIDENCE_ERROR)
    return _Attempt(
        draws, combine_estimates(draws.evidence, importance), failure, has_reliable_weights
    )


def _round_replicate_size(total_count: int) -> int:
    return 2 * math.ceil(total_count / (2 * REPLICATE_COUNT))


def resample_replicates(target: Target, samples: ImportanceSamples, count: int) -> Particles:
    """Return at least `count` particles, in replicates from disjoint parts of `samples`."""
    length = len(samples.z) - len(samples.z) % REPLICATE_COUNT
    z, log_prior, log_likelihood, log_weights = (
        values[:length].unflatten(0, (REPLICATE_COUNT, -1))
        for values in (samples.z, samples.log_prior, samples.log_likelihood, samples.log_weights)
    )
    particles = Particles(target, z, log_prior, log_likelihood)
    return particles.resample(log_weights, _round_replicate_size(count))
