"""The mass around known optima that the draws lack, such as that of a thin curved mode.

Tempering can lose such a mode, importance sampling rarely hits it, and one Laplace approximation
covers only a segment of it. Neither the weights nor the replicates show that. The mode is therefore
traced by further optimizations, and its mass is measured from all their Laplace approximations.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.statistics import compute_log_mean
from .checks import check_agreement
from .equilibration import REPLICATE_COUNT, Draws, equilibrate_particles
from .guide import Family, Guide, fit_guide
from .importance import ImportanceSamples, concatenate_samples
from .mixture import Mixture, blend_mixtures
from .modes import Optima
from .particles import Particles
from .ridges import trace_ridges
from .target import Target

logger = logging.getLogger(__name__)

#: The largest mass that the draws may lack.
MAX_MISSED_MASS = 0.002
#: The cost of an optimization grows with the square of the number of parameters.
_MAX_DIM = 32
#: The logarithm of the factor by which a weight in the region exceeds the draws' median weight.
_LOG_WEIGHT_MARGIN = math.log(10)
#: A ridge with less mass is not traced. The estimate of that mass may be 50 times too low.
_MIN_RIDGE_MASS = 2e-4
_MAX_TRACING_SOLVES = 2_000_000
#: Once a deficit is known, the ridges are traced again, more thoroughly.
_MIN_EXTENSION_MASS = 1e-5
_MAX_EXTENSION_SOLVES = 300_000
_MIN_EXTENSION_PARENT_COUNT = 100
#: A ridge is unsampled if its median log weight exceeds this quantile of the draws' by the margin.
_SAMPLED_QUANTILE = 0.9
_UNSAMPLED_LOG_WEIGHT_MARGIN = 3.0
#: The number of draws in each round of importance sampling.
_DRAW_COUNTS = (1000, 3000, 12_000, 32_000)
_MIN_ESS = 100
#: The standard errors of a deficit at which draws are corrected, and at which they are rejected.
_CORRECTION_THRESHOLD = 1.5
_REJECTION_THRESHOLD = 4.0


@dataclass(frozen=True)
class _Region:
    """The points at which the log of the posterior over `guide` exceeds `min_log_weight`."""

    guide: Guide
    min_log_weight: Tensor

    def flag_points(self, z: Tensor, log_density: Tensor) -> Tensor:
        """Flag the (M, D) points in the region, given their unnormalized log posterior, (M,)."""
        return log_density - self.guide.log_prob(z[None])[0] > self.min_log_weight


class MissedMass(NamedTuple):
    """Two independent estimates of the mass in a region that a fit to the draws does not cover.

    Attributes:
        region: The region.
        optima: The optima whose Laplace approximations cover it.
        samples: Draws from those, with a weight of zero outside the region.
        mass: The fraction of the posterior in the region, according to `samples`.
        held_out: The draws that the fit did not use, as one replicate.
        is_complete: Whether the tracing has ended, and `samples` are reliable.
        is_unbounded: Whether `optima` cover only part of a ridge that the draws hardly sample, so
            that its mass may be far higher than `mass`.
    """

    region: _Region
    optima: Optima
    samples: ImportanceSamples
    mass: float
    held_out: Particles
    is_complete: bool
    is_unbounded: bool

    @property
    def invalidates_draws(self) -> bool:
        """Whether the draws lack mass, or may lack an unknown amount."""
        return self.is_unbounded or self.is_missing_from(self.held_out, _CORRECTION_THRESHOLD)

    def is_missing_from(self, particles: Particles, standard_error_count: float) -> bool:
        """Return whether one replicate of `particles` has significantly less than `mass`."""
        is_inside = self.region.flag_points(particles.z[0], particles.log_density[0])
        deficit = self.mass - float(is_inside.double().mean())
        variance = self.mass * (1 - self.mass) / len(is_inside)
        variance += (self.mass * (1 - self.mass)) ** 2 / max(self.samples.ess, 1)
        return deficit > max(MAX_MISSED_MASS, standard_error_count * math.sqrt(variance))

    def combine_draws(self) -> Particles:
        """Return replicates of `samples` in the region, and of `held_out` outside it."""
        held_out = self.held_out
        samples = self.samples
        is_inside = self.region.flag_points(held_out.z[0], held_out.log_density[0])
        outside = torch.zeros_like(held_out.log_prior[0]).masked_fill(is_inside, -torch.inf)
        log_weights = (
            outside.log_softmax(0) + math.log1p(-self.mass),
            samples.log_weights.log_softmax(0) + math.log(self.mass),
        )
        z, log_prior, log_likelihood, log_weight = (
            torch.cat(pair).unflatten(0, (-1, REPLICATE_COUNT)).transpose(0, 1).contiguous()
            for pair in (
                (held_out.z[0], samples.z),
                (held_out.log_prior[0], samples.log_prior),
                (held_out.log_likelihood[0], samples.log_likelihood),
                log_weights,
            )
        )
        particles = Particles(held_out.target, z, log_prior, log_likelihood)
        return particles.resample(log_weight, 2 * len(outside) // REPLICATE_COUNT)


def can_measure_missed_mass(target: Target) -> bool:
    """Return whether `measure_missed_mass` supports the parameters of `target`."""
    return target.basis is None and target.dim <= _MAX_DIM


def restore_missed_mass(
    draws: Draws, optima: Optima, max_moves: int
) -> tuple[Draws, str | None] | None:
    """Return None if `draws` lack no mass around `optima`, and otherwise corrected draws, with the
    reason why they are rejected, if any."""
    missed = measure_missed_mass(draws.particles, draws.kernel.family, optima, draws.evidence.value)
    if missed is None or not missed.invalidates_draws:
        return None
    if missed.is_complete:
        missed = _extend_ridges(missed, draws.evidence.value)
    if not missed.is_complete:
        return draws, "optimization finds a thin mode with too few draws, whose mass is unknown"
    modes = blend_mixtures([(1.0, missed.optima.create_mixture()), (1.0, optima.to_mixture())])
    draws = equilibrate_particles(
        missed.combine_draws(), modes, needs_burn_in=False, max_moves=max_moves, max_rounds=4
    )
    if missed.is_missing_from(draws.particles, _REJECTION_THRESHOLD):
        return draws, f"a thin mode with {missed.mass:.1%} of the mass has too few draws"
    return draws, draws.find_failure() or check_agreement(draws.evidence, None, "")


def measure_missed_mass(
    particles: Particles,
    family: Family,
    optima: Optima,
    log_evidence: float,
    max_solves: int = _MAX_TRACING_SOLVES,
) -> MissedMass | None:
    """Measure the mass around those `optima` that a fit of `family` to `particles` does not cover.

    Args:
        particles: One replicate of draws, interleaved from the independent ones.
        family: The structure of the fit.
        optima: The known optima.
        log_evidence: The log evidence that the draws imply.
        max_solves: The largest number of solves for further optimizations.

    Returns:
        None if there is no such optimum with appreciable mass.
    """
    target = particles.target
    if not can_measure_missed_mass(target):
        return None
    half = slice(particles.z.shape[1] // 2, None)
    held_out = replace(
        particles,
        z=particles.z[:, half],
        log_prior=particles.log_prior[:, half],
        log_likelihood=particles.log_likelihood[:, half],
    )
    guide = fit_guide(target, particles.z[:, : half.start], family)
    log_weights = held_out.log_density - guide.log_prob(held_out.z)
    region = _Region(guide, log_weights.median() + _LOG_WEIGHT_MARGIN)
    min_log_mass = log_evidence + math.log(_MIN_RIDGE_MASS)
    traced, has_ended = trace_ridges(target, optima, region.flag_points, min_log_mass, max_solves)
    if not len(traced):
        return None
    return _integrate_region(region, held_out, traced, log_evidence, has_ended=has_ended)


def _extend_ridges(missed: MissedMass, log_evidence: float) -> MissedMass:
    """Also trace outside the region, since a ridge may leave it and enter it again."""
    traced, has_ended = trace_ridges(
        missed.held_out.target,
        missed.optima,
        lambda _, log_density: log_density.isfinite(),
        log_evidence + math.log(_MIN_EXTENSION_MASS),
        _MAX_EXTENSION_SOLVES,
        _MIN_EXTENSION_PARENT_COUNT,
    )
    if not has_ended or not len(traced):  # The ridge may lead to a large mode that is well sampled.
        return missed
    extended = _integrate_region(
        missed.region, missed.held_out, traced, log_evidence, has_ended=True
    )
    return extended if extended.is_complete else missed


def _integrate_region(
    region: _Region, held_out: Particles, traced: Optima, log_evidence: float, *, has_ended: bool
) -> MissedMass:
    """Measure the mass of `region` by importance sampling around the `traced` optima."""
    guide = region.guide
    log_weights = held_out.log_density - guide.log_prob(held_out.z)
    drawn_mass = float((log_weights > region.min_log_weight).double().mean())
    log_outside_mass = log_evidence + math.log1p(-drawn_mass)
    modes = traced.create_mixture()
    rounds = []
    for count in _DRAW_COUNTS:
        rounds.append(_sample_region(region, modes, count, held_out.log_prior))
        samples = concatenate_samples(rounds)
        log_odds = compute_log_mean(samples.log_weights) - log_outside_mass
        mass = min(float(log_odds.sigmoid()), 1 - 1e-9)
        min_ess = max(_MIN_ESS, 4 * mass * held_out.z.shape[1])
        if mass < drawn_mass + MAX_MISSED_MASS / 4 or samples.ess >= min_ess:
            break
    logger.info(
        "%d optima cover %.2f%% of the mass, where the draws have %.2f%%.",
        len(traced),
        100 * mass,
        100 * drawn_mass,
    )
    ridge_log_weight = (traced.log_density - guide.log_prob(traced.points[None])).median()
    excess = ridge_log_weight - log_weights.quantile(_SAMPLED_QUANTILE)
    is_unbounded = not has_ended and bool(excess > _UNSAMPLED_LOG_WEIGHT_MARGIN)
    is_complete = has_ended and samples.ess >= _MIN_ESS
    return MissedMass(region, traced, samples, mass, held_out, is_complete, is_unbounded)


def _sample_region(
    region: _Region, modes: Mixture, count: int, reference_log_prior: Tensor
) -> ImportanceSamples:
    target = region.guide.target
    z = modes.sample(count, target.stream)
    log_proposal = modes.log_prob(z)[0]
    log_prior, log_likelihood = target.evaluate(z[0], reference_log_prior)
    is_inside = region.flag_points(z[0], log_prior + log_likelihood)
    return ImportanceSamples(
        z[0], log_proposal.where(is_inside, torch.inf), log_prior, log_likelihood
    )
