"""Searches for modes. Every result has the same number of optima for each replicate."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .equilibration import REPLICATE_COUNT
from .mixture import Mixture, compute_log_volume
from .modes import Optima, count_solves_per_iteration, find_optima, fit_quadratics
from .smc import SMCResult, sample_prior_particles, select_best_particles
from .target import Target

_MAX_ITERATIONS = 30
_OVERDISPERSION = 0.7
_LIKELIHOOD_BETA = 1000.0
#: One distance from a mode for each replicate, in its standard deviations.
_SHELL_RADII = (5.0, 15.0, 60.0, 500.0)
_SHELL_DRAW_COUNT = 128
#: Subtracted from a shell fit's log mass, so that it does not displace an optimum of the same mode.
_SHELL_PENALTY = 1.0


def count_starts(target: Target, solves_per_iteration: int) -> int:
    """Return the number of optimizations for each replicate within `solves_per_iteration`."""
    return max(1, solves_per_iteration // count_solves_per_iteration(target.rank))


def search_from_prior(
    target: Target, start_count: int, max_iterations: int = _MAX_ITERATIONS
) -> Optima:
    """Optimize from `start_count` prior draws for each replicate.

    A third have the highest likelihood of many draws, which finds small basins. The others are
    random and overdispersed, which finds modes in the prior's tails.
    """
    prior = sample_prior_particles(target, REPLICATE_COUNT * target.set_count, 32 * start_count)
    is_feasible = prior.log_likelihood.isfinite().double()
    indices = (is_feasible + 1e-100).multinomial(start_count, generator=target.stream.generator)
    starts = prior.z.take_along_dim(indices[..., None], 1)
    coordinates = target.projection.project(starts)
    dispersed = target.projection.lift(
        coordinates + _OVERDISPERSION * coordinates.clamp(-2, 2), starts
    )
    log_likelihood = target.compute_log_likelihood(
        dispersed, target.compute_log_prior(dispersed).isfinite()
    )
    starts = dispersed.where(log_likelihood.isfinite()[..., None], starts)
    starts[:, ::3] = select_best_particles(prior, math.ceil(start_count / 3))
    return find_optima(target, starts.flatten(0, 1), max_iterations)


def search_proposal_modes(target: Target, max_iterations: int = 10) -> Optima:
    """Run the small search from the prior that tests whether a proposal lacks a mode."""
    start_count = max(
        count_starts(target, solves_per_iteration=240),
        min(count_starts(target, solves_per_iteration=1000), 5),
    )
    return search_from_prior(target, start_count, max_iterations)


def search_from_particles(target: Target, smc: SMCResult, start_count: int) -> Optima:
    """Optimize from the best particles of each replicate, mostly from the first temperatures, at
    which modes with a small basin have not yet been removed by resampling."""
    candidates = torch.stack(smc.candidates, 1)
    temperatures, ranks = (torch.arange(1, size + 1) for size in candidates.shape[1:3])
    indices = torch.outer(temperatures, ranks).flatten().argsort(stable=True)[:start_count]
    return find_optima(target, candidates.flatten(1, 2)[:, indices].flatten(0, 1), _MAX_ITERATIONS)


def search_nested_modes(target: Target, search: Optima) -> list[Optima]:
    """Search for a narrower mode within each replicate's best one, and for a wider one around it.

    Tempering keeps only the wider of two nested modes, and optimization only one of them. A
    mixture of noise scales produces such a pair.
    """
    if target.basis is not None:
        return []
    log_mass = search.log_mass.view(REPLICATE_COUNT, -1)
    indices = log_mass.argmax(1) + log_mass.shape[1] * torch.arange(REPLICATE_COUNT)
    centers = search.points[indices]
    narrower = find_narrower_modes(target, centers)
    return [narrower, find_wider_modes(target, centers, search.roots[indices])]


def find_narrower_modes(target: Target, centers: Tensor) -> Optima:
    """Maximize the likelihood from (S, D) `centers`, and then the posterior from those maxima."""
    maxima = find_optima(target, centers, max_iterations=5, max_beta=_LIKELIHOOD_BETA)
    return find_optima(target, maxima.points, max_iterations=10)


def get_end_points(searches: Sequence[Optima]) -> Tensor:
    """Return the optima of each replicate, (R, M, rank)."""
    return torch.cat([search.points.unflatten(0, (REPLICATE_COUNT, -1)) for search in searches], 1)


def find_wider_modes(target: Target, centers: Tensor, roots: Tensor) -> Optima:
    """Return the maxima of quadratic fits at `_SHELL_RADII` from the modes.

    Such a fit may be spurious, so its mass is measured by importance sampling. `centers`, (S, D),
    and their Cholesky factors `roots`, (S, D, D), describe one mode, or one for each radius.
    """
    centers = centers.expand(len(_SHELL_RADII), -1)
    roots = roots.expand(len(_SHELL_RADII), -1, -1)
    largest_sd = roots.norm(dim=2).amax(1)
    radii = roots.new_tensor(_SHELL_RADII).minimum(1 / largest_sd).clamp(min=1)
    axes = roots * radii[:, None, None]
    noise = torch.randn_like(centers, generator=target.stream.generator)
    z = centers + (axes @ noise[..., None])[..., 0]
    points, roots = fit_quadratics(target, z, 0.3 * axes)
    proposal = Mixture(roots.new_ones(len(z), 1), points[:, None], roots[:, None])
    draws = proposal.sample(_SHELL_DRAW_COUNT, target.stream)
    log_prior, log_likelihood = target.evaluate(draws, target.compute_log_prior(z))
    log_weights = log_prior + log_likelihood - proposal.log_prob(draws)
    log_mass = log_weights.logsumexp(1) - math.log(_SHELL_DRAW_COUNT) - _SHELL_PENALTY
    log_volume = compute_log_volume(roots) + target.dim / 2 * math.log(2 * math.pi)
    return Optima(points, log_mass - log_volume, roots)
