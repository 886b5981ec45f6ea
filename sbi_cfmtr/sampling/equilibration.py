"""The last stage of an exact sampler: moves with a shared kernel, and their diagnostics."""

import math
from dataclasses import dataclass, replace

import torch
from scipy import special
from torch import Tensor

from ..numerics.errors import ConvergenceError
from .guide import WarpKind, has_parameter_warp
from .importance import Evidence
from .kernels import EnsembleKernel, Kernel, split_halves
from .mixture import Mixture
from .modes import Optima
from .particles import Particles, compute_drift, compute_z_scores, flag_duplicates

REPLICATE_COUNT = 4
MAX_COMPONENTS = 160
_MAX_EXCESS_VARIANCE = 0.25
MAX_R_HAT = 1.01
_MIN_ESS = 400
#: The posterior mass that may lie at importance weights above those of all particles.
MAX_UNSAMPLED_MASS = 0.005
_MAX_BURN_IN_ROUNDS = 6
_MAX_BURN_IN_DRIFT = 5.0
_MAX_PARAMETER_MOVES = 16
_STRATIFIED_STATE_COUNT = 3
_MAX_STATE_EXCESS_VARIANCE = 0.05
_MAX_STATE_MOVES = 8
_BRIDGE_ITERATIONS = 100
_MAX_BRIDGE_REPEATS = 8
#: The number of the guide's draws that each round adds, for each particle.
_EXTRA_DRAW_FACTORS = (4, 4, 8, 16, 32, 64)
_MAX_SEPARATION_MOVES = 200


@dataclass(frozen=True)
class Draws:
    """Particles at the posterior, with their diagnostics.

    Attributes:
        particles: One replicate, interleaved from the independent ones.
        kernel: The kernel that moved them.
        evidence: The bridge-sampling estimate.
        ess: The effective sample size.
        r_hat: The largest nested R-hat between the replicates (Margossian et al. 2024).
        unsampled_mass: The importance-sampling estimate of the mass at weights above theirs.
    """

    particles: Particles
    kernel: EnsembleKernel
    evidence: Evidence
    ess: float
    r_hat: float
    unsampled_mass: float

    def find_failure(self) -> str | None:
        """Return the reason why the particles are not at equilibrium, or None."""
        if not self.r_hat <= MAX_R_HAT:
            return f"the replicates differ, with R-hat {self.r_hat:.3f}"
        if self.ess < _MIN_ESS:
            return f"the Markov moves mix poorly, with an effective size of {self.ess:.0f}"
        if self.unsampled_mass > MAX_UNSAMPLED_MASS:
            return f"importance sampling finds {self.unsampled_mass:.1%} of the mass without draws"
        return None

    def compute_unvisited_mass(self, visits: list[Tensor], min_visit_count: int) -> float:
        """Return the fraction of the particles in components that fewer than `min_visit_count`
        searches reached.

        A mode that one search misses could be missed by all, so this estimates how complete they
        are. `visits` holds the (M, rank) end points of each independent search.
        """
        masses = self.kernel.guide.compute_unvisited_mass(
            split_halves(self.particles.z),
            [points.expand(2, -1, -1) for points in visits],
            min_visit_count,
        )
        return float(masses.mean())

    def has_higher_optimum(self, optima: Optima) -> bool:
        """Return whether an optimum with appreciable mass is much denser than all particles."""
        target = self.particles.target
        max_log_density = (
            self.particles.log_density
            - target.projection.compute_complement_log_prob(self.particles.z)
        ).max()
        return optima.has_higher_mode(max_log_density, self.evidence.value)


def sample_distinct_points(particles: Particles, kernel: Kernel, count: int) -> Tensor:
    """Return `count` particles of one replicate in random order, after moving duplicates."""
    for move_count in range(_MAX_SEPARATION_MOVES):
        (is_duplicate,) = flag_duplicates(particles.z)
        if not is_duplicate.any():
            generator = particles.target.stream.generator
            return particles.z[0, torch.randperm(len(is_duplicate), generator=generator)[:count]]
        particles.move(kernel, max(0.2 ** (move_count + 1), 1e-4), is_duplicate[None])
    raise ConvergenceError(
        f"{int(is_duplicate.sum())} of {len(is_duplicate)} particles are still duplicates after "
        f"{_MAX_SEPARATION_MOVES} Metropolis-Hastings steps. Check that the log likelihood is "
        "deterministic and that the noise scale is not near zero."
    )


def equilibrate_particles(
    replicates: Particles, modes: Mixture, *, needs_burn_in: bool, max_moves: int, max_rounds: int
) -> Draws:
    """Move the particles until they pass `Draws.find_failure`, or for `max_rounds` rounds.

    The kernel is fitted to all replicates and includes the `modes`, so that independent
    proposals correct the weights of modes. `needs_burn_in` indicates that all replicates may share
    a bias, such as a tail that their proposal lacked, which burn-in must remove.
    """
    particles = replicates.interleave()
    kernel = EnsembleKernel(particles.target, MAX_COMPONENTS, modes)
    if needs_burn_in:
        _run_burn_in(particles, modes, max_moves)
    for _ in range(max_rounds):
        particles.decorrelate(kernel, _MAX_EXCESS_VARIANCE, max_moves)
        r_hat, inflation = compare_replicates(particles)
        ess = particles.z.shape[1] / max(1 + particles.excess_variance, inflation)
        evidence, unsampled_mass = _estimate_evidence(particles, kernel, ess)
        draws = Draws(particles, kernel, evidence, ess, r_hat, unsampled_mass)
        is_mixed = inflation < 1 + _MAX_EXCESS_VARIANCE and particles.excess_variance < 1
        if is_mixed and not draws.find_failure():
            break
        particles.inflate_variance(max(inflation, 2.0))
    return draws


def _run_burn_in(particles: Particles, modes: Mixture, max_moves: int) -> None:
    """Decorrelate the particles repeatedly, until that no longer changes their distribution.

    Particles that lack a tail favor the coordinates in which it is hard to reach. So each round
    also moves them in θ, whether or not that fits best.
    """
    target = particles.target
    stages: list[tuple[WarpKind | None, int]] = [(None, max_moves)]
    if has_parameter_warp(target, particles.z[0]):
        stages.append((WarpKind.PARAMETER, _MAX_PARAMETER_MOVES))
    for _ in range(_MAX_BURN_IN_ROUNDS):
        before = particles.compute_features()
        for warp_kind, move_count in stages:
            kernel = EnsembleKernel(target, MAX_COMPONENTS, modes, warp_kind)
            excess_variance = particles.excess_variance
            particles.inflate_variance(3.0)
            particles.decorrelate(kernel, _MAX_EXCESS_VARIANCE, move_count)
            particles.cap_variance(excess_variance)
        if compute_drift(before, particles.compute_features()) < _MAX_BURN_IN_DRIFT:
            break
    particles.inflate_variance(particles.excess_variance + 1.5)


def reduce_evidence_error(draws: Draws, max_error: float, *, max_moves: int) -> Draws:
    """Average the bridge estimate over further, decorrelated states of the particles, until its
    standard error is at most `max_error` or `_MAX_BRIDGE_REPEATS` estimates are made."""
    estimates = [draws.evidence]
    evidence = draws.evidence
    while evidence.standard_error > max_error and len(estimates) < _MAX_BRIDGE_REPEATS:
        draws = replace(draws, particles=replace(draws.particles, excess_variance=2.0))
        draws.particles.decorrelate(draws.kernel, _MAX_EXCESS_VARIANCE, max_moves)
        estimates.append(_estimate_evidence(draws.particles, draws.kernel, draws.ess)[0])
        values, errors = torch.tensor(estimates, dtype=torch.float64).T
        variance = errors.square().mean().maximum(values.var()) / len(values)
        # Successive states keep some correlation.
        evidence = Evidence(float(values.mean()), math.sqrt(1.5 * variance))
    return replace(draws, evidence=evidence)


def extend_bridge(draws: Draws, max_error: float) -> Draws:
    """Repeat the bridge estimate with more draws of the guide, to lower its error to `max_error`.

    A draw costs one solve, whereas decorrelating a particle costs dozens.
    """
    particles = draws.particles
    particle_log_weights = _compute_particle_log_weights(particles, draws.kernel)
    parts: list[Tensor] = []
    for factor in _EXTRA_DRAW_FACTORS:
        if draws.evidence.standard_error <= max_error:
            break
        parts += [_sample_guide_log_weights(particles, draws.kernel) for _ in range(factor)]
        size_ratio = draws.ess / (len(parts) * len(particle_log_weights))
        estimate, draw_terms, particle_terms = _solve_bridge(
            torch.cat(parts), particle_log_weights, size_ratio
        )
        replicate_variance = (
            particle_terms.view(-1, REPLICATE_COUNT).mean(0).var() / REPLICATE_COUNT
        )
        particle_variance = replicate_variance.maximum(particle_terms.var() / draws.ess)
        error = float((draw_terms.var() / len(draw_terms) + particle_variance).sqrt())
        if error < draws.evidence.standard_error:
            draws = replace(draws, evidence=Evidence(float(estimate), error))
    return draws


def stratify_draws(draws: Draws) -> Draws:
    """Replace the particles by a systematic sample, in the order of likelihood, of several
    decorrelated states. Tails and small modes then vary less than among independent draws.

    Particles that mix slowly are kept, since their states are not independent.
    """
    particles = draws.particles
    states = [particles]
    for _ in range(_STRATIFIED_STATE_COUNT - 1):
        particles = replace(particles, excess_variance=1.0)
        particles.decorrelate(draws.kernel, _MAX_STATE_EXCESS_VARIANCE, _MAX_STATE_MOVES)
        if particles.excess_variance > _MAX_STATE_EXCESS_VARIANCE:
            return draws
        states.append(particles)
    order = torch.cat([state.log_likelihood[0] for state in states]).argsort()
    generator = particles.target.stream.generator
    indices = order[int(torch.randint(len(states), (), generator=generator)) :: len(states)]
    indices = indices[torch.randperm(len(indices), generator=generator)]
    particles = replace(
        particles,
        z=torch.cat([state.z for state in states], 1)[:, indices],
        log_prior=torch.cat([state.log_prior for state in states], 1)[:, indices],
        log_likelihood=torch.cat([state.log_likelihood for state in states], 1)[:, indices],
    )
    return replace(draws, particles=particles)


def compare_replicates(particles: Particles) -> tuple[float, float]:
    """Return the nested R-hat, and a 95% lower confidence bound on the factor by which the
    variance of the replicates' means exceeds that of independent draws."""
    features = compute_z_scores(particles.compute_features())[0].unflatten(0, (-1, REPLICATE_COUNT))
    variance_ratio = float(
        (features.mean(0).var(0) / features.var(0).mean(0)).nan_to_num(0.0).max()
    )
    degrees_of_freedom = REPLICATE_COUNT - 1
    null_quantile = (
        special.chdtri(degrees_of_freedom, 0.05 / features.shape[2]) / degrees_of_freedom
    )
    return math.sqrt(1 + variance_ratio), variance_ratio * len(features) / null_quantile


def _estimate_evidence(
    particles: Particles, kernel: EnsembleKernel, ess: float
) -> tuple[Evidence, float]:
    """Return Meng and Wong's (1996) optimal bridge between the particles and the kernel's
    mixture, and the mass that the mixture's draws find at weights above the particles'."""
    draw_log_weights = _sample_guide_log_weights(particles, kernel)
    particle_log_weights = _compute_particle_log_weights(particles, kernel)
    estimate, draw_terms, particle_terms = _solve_bridge(draw_log_weights, particle_log_weights)
    replicate_variance = (draw_terms - particle_terms).view(-1, REPLICATE_COUNT).mean(
        0
    ).var() / REPLICATE_COUNT
    variance = replicate_variance.maximum(
        draw_terms.var() / len(draw_terms) + particle_terms.var() / ess
    )
    excess_log_weights = draw_log_weights[draw_log_weights > particle_log_weights.max() + 1]
    log_odds = excess_log_weights.logsumexp(0) - math.log(len(draw_log_weights)) - estimate
    standard_error = float(variance.sqrt().nan_to_num(math.inf))
    return Evidence(float(estimate), standard_error), float(log_odds.sigmoid())


def _sample_guide_log_weights(particles: Particles, kernel: EnsembleKernel) -> Tensor:
    """Return the log importance weights of as many draws of the guide as there are particles."""
    z, log_guide = kernel.guide.sample_and_log_prob(
        particles.z.shape[1] // 2, particles.target.stream
    )
    log_prior, log_likelihood = particles.target.evaluate(
        z, particles.log_prior, log_guide.isfinite()
    )
    return log_prior + log_likelihood - log_guide


def _compute_particle_log_weights(particles: Particles, kernel: EnsembleKernel) -> Tensor:
    return particles.log_density[0] - kernel.guide.log_prob(split_halves(particles.z)).flatten()


def _solve_bridge(
    draw_log_weights: Tensor, particle_log_weights: Tensor, size_ratio: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log evidence, and the terms of the bridge's two means, each scaled to mean 1.

    `size_ratio` is the effective number of particles over the number of draws.
    """
    threshold = particle_log_weights.median()
    for _ in range(_BRIDGE_ITERATIONS):
        draw_terms = (draw_log_weights - threshold).sigmoid()
        particle_terms = (threshold - particle_log_weights).sigmoid()
        correction = (draw_terms.mean() / (size_ratio * particle_terms.mean())).log().clamp(-5, 5)
        threshold = threshold + correction
        if correction.abs() < 1e-5:
            break
    estimate = threshold + math.log(size_ratio)
    return estimate, draw_terms / draw_terms.mean(), particle_terms / particle_terms.mean()
