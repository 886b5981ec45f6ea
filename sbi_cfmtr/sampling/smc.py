"""Tempered sequential Monte Carlo from the prior, in independent replicates."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.errors import ConvergenceError, EmptySupportError
from ..numerics.statistics import compute_effective_size, compute_log_mean
from .importance import Evidence
from .kernels import Kernel
from .particles import Particles
from .target import Target

_MAX_TEMPERATURES = 1000
_BISECTION_STEP_COUNT = 14
_MAX_PRIOR_ELEMENTS = 1 << 22
_MAX_PRIOR_DRAWS = 1 << 19
#: Enough for the count to grow eightfold to `_MAX_PRIOR_DRAWS`, and for one change of dtype.
_MAX_PRIOR_ROUNDS = 10
_MAX_EXCESS_VARIANCE = 0.6


class SMCResult(NamedTuple):
    """The result of R replicates.

    Attributes:
        particles: The final particles.
        evidence: The log of the replicates' mean evidence, with the error from their variance.
        candidates: For each temperature, the particles of highest likelihood, (R, count, D).
    """

    particles: Particles
    evidence: Evidence
    candidates: list[Tensor]


def sample_prior_particles(target: Target, replicate_count: int, count: int) -> Particles:
    """Return at least `count` prior draws for each replicate, and more if few are feasible.

    Raises:
        EmptySupportError: If a replicate has no draw with a positive likelihood.
    """
    max_draw_count = min(_MAX_PRIOR_DRAWS, _MAX_PRIOR_ELEMENTS // target.dim) // replicate_count
    draw_count = count
    for _ in range(_MAX_PRIOR_ROUNDS):
        z = target.sample_prior(replicate_count, draw_count)
        log_likelihood = target.compute_log_likelihood(z)
        feasible_count = int(log_likelihood.isfinite().sum(1).min())
        if feasible_count < count and target.update_precision(z, log_likelihood, beta=1e-300):
            continue
        if feasible_count >= count / 8 or draw_count >= max_draw_count:
            break
        draw_count = min(8 * draw_count, max_draw_count)
    if not feasible_count:
        raise EmptySupportError(
            f"The likelihood is zero at every one of {draw_count:,} prior draws, so the model "
            "cannot have produced these data, or only from a region that is too small to find."
        )
    return Particles(target, z, target.compute_log_prior(z), log_likelihood, beta=0.0)


def select_best_particles(particles: Particles, count: int) -> Tensor:
    """Return each replicate's particles of highest likelihood, in order, (R, count, D)."""
    return particles.z.take_along_dim(particles.log_likelihood.topk(count).indices[..., None], 1)


def run_smc(
    target: Target, kernel: Kernel, *, replicate_count: int, particle_count: int, max_moves: int
) -> SMCResult:
    """Temper from the prior to the posterior, halving the effective size at each step.

    The replicates share only the temperatures and the number of moves.

    Args:
        target: The prior and the likelihood.
        kernel: The proposals of the Markov moves.
        replicate_count: The number of replicates, at least 2.
        particle_count: The even number of particles in each.
        max_moves: The largest number of moves at one temperature.
    """
    particles = sample_prior_particles(target, replicate_count, particle_count)
    log_evidence = torch.zeros(replicate_count, dtype=torch.float64)
    min_variance = 0.0
    candidates = []
    for _ in range(_MAX_TEMPERATURES):
        candidates.append(select_best_particles(particles, max(1, particle_count // 8)))
        beta = select_next_beta(particles)
        log_weights = (beta - particles.beta) * particles.log_likelihood
        log_evidence += compute_log_mean(log_weights)
        min_variance += 1 / compute_effective_size(log_weights) - 1 / log_weights.shape[1]
        particles = replace(particles.resample(log_weights, particle_count), beta=beta)
        if target.update_precision(particles.z, particles.log_likelihood, beta):
            float32_log_likelihood = particles.log_likelihood
            particles = replace(
                particles, log_likelihood=target.compute_log_likelihood(particles.z)
            )
            log_weights = beta * (particles.log_likelihood - float32_log_likelihood)
            log_evidence += compute_log_mean(log_weights)
            particles = particles.resample(log_weights, particle_count)
        particles.decorrelate(kernel, _MAX_EXCESS_VARIANCE, max_moves)
        # Any error that the moves cannot remove is included in the variance between replicates.
        particles.cap_variance(1.0)
        if beta == 1:
            variance = max(float(log_evidence.var()), min_variance) / replicate_count
            log_mean = float(compute_log_mean(log_evidence))
            return SMCResult(particles, Evidence(log_mean, math.sqrt(variance)), candidates)
    raise ConvergenceError(
        f"Tempering did not reach the posterior in {_MAX_TEMPERATURES:,} steps: the data lie "
        "far from all predictions of the model. Check the units and the noise model."
    )


def select_next_beta(particles: Particles) -> float:
    """Return the inverse temperature that halves the effective size of the feasible particles."""
    log_likelihood = particles.log_likelihood
    min_size = float(log_likelihood.isfinite().sum()) / len(log_likelihood) / 2
    if compute_effective_size((1 - particles.beta) * log_likelihood) >= min_size:
        return 1.0
    low = math.log(1e-6 * particles.beta) if particles.beta else -200.0
    high = math.log(1 - particles.beta)
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        if compute_effective_size(math.exp(middle) * log_likelihood) >= min_size:
            low = middle
        else:
            high = middle
    return particles.beta + math.exp(low)
