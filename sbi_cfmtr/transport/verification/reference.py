"""Weighted draws of the posterior whose correctness does not depend on a transport result.

They come from importance sampling with the Laplace approximations at the modes. With few
parameters, SMC from the prior replaces that wherever the posterior is not close to one normal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...numerics.errors import BudgetExceededError, ConvergenceError
from ...sampling.checked import sample_from_prior
from ...sampling.importance import (
    MAX_PARETO_K,
    ImportanceSamples,
    concatenate_samples,
    select_central_values,
)
from ...sampling.target import Target
from ..laplace import LaplaceApproximation, compute_log_density
from ..maps.composition import ComposedMap
from .effort import HIGH_EFFORT, LOW_EFFORT, MAX_SMC_DIM, Effort, limit_point_count
from .mode_search import ModeSearch

#: Up to this many parameters, SMC is used if there are at least two basins.
_MAX_SMALL_DIM = 16
#: Beyond `MAX_SMC_DIM` parameters, inefficient weights are accepted from this effective size.
_MIN_FALLBACK_ESS = 100
#: The importance efficiency of a nearly normal posterior falls by at most this factor for each
#: informed direction.
_EFFICIENCY_PER_DIRECTION = 0.85
#: This fraction of the modes' draws is allocated equally, and the remainder by mass.
_UNIFORM_FRACTION = 0.25
_MAX_SMC_SOLVES = 10_000_000
_SMC_DRAW_COUNT = 2500
#: These draws only define the principal axes, along which they would have a biased variance.
_AXIS_DRAW_COUNT = 500


class ReferenceDraws(NamedTuple):
    """Weighted draws of the posterior.

    Attributes:
        z: The draws, (m, D).
        weights: Their normalized weights, (m,).
        log_prob: Their unnormalized log posterior, (m,).
        directions: The directions along which to compare other draws with them, (D, K).
    """

    z: Tensor
    weights: Tensor
    log_prob: Tensor
    directions: Tensor


def sample_reference_draws(
    target: Target, search: ModeSearch, effort: Effort, q: ComposedMap | None = None
) -> ReferenceDraws:
    """Sample the posterior. The map `q` under test, if any, is an additional proposal.

    Raises:
        ConvergenceError: If no reliable draws can be obtained.
    """
    if search.is_nested and target.dim > MAX_SMC_DIM:
        raise ConvergenceError(
            "Maximizing the likelihood finds a narrower mode within the result's, and its mass is "
            "unknown. Use `sample_reference`."
        )
    if search.is_nested or (search.has_several_basins and target.dim <= _MAX_SMALL_DIM):
        return _sample_by_smc(target)
    if effort is LOW_EFFORT and not search.has_several_basins:
        samples = _sample_by_importance(target, search, LOW_EFFORT, q)
        # A small sample detects only large errors, so it suffices only for a near-normal posterior.
        min_efficiency = _EFFICIENCY_PER_DIRECTION ** (search.modes[0].subspace.rank + 1)
        if samples.ess >= LOW_EFFORT.min_ess and samples.efficiency >= min_efficiency:
            return _create_reference(samples, search.modes)
    samples = _sample_by_importance(target, search, HIGH_EFFORT, q)
    if samples.ess >= HIGH_EFFORT.min_ess:
        return _create_reference(samples, search.modes)
    if target.dim <= MAX_SMC_DIM:
        return _sample_by_smc(target)
    # Heavy-tailed weights understate a variance, but still show the mass that a map lacks.
    if samples.ess >= _MIN_FALLBACK_ESS and (q is not None or samples.pareto_k <= MAX_PARETO_K):
        return _create_reference(samples, search.modes)
    raise ConvergenceError(
        "Importance sampling from Laplace approximations has an effective size of "
        f"{samples.ess:.0f} in {len(samples.z):,} draws, with Pareto k {samples.pareto_k:.2f}: the "
        "posterior is far from normal. Use `sample_reference`."
    )


def _sample_by_smc(target: Target) -> ReferenceDraws:
    """Return equally weighted draws, to be compared along the coordinates and principal axes."""
    try:
        with target.limit_solves(_MAX_SMC_SOLVES):
            z = sample_from_prior(target, _SMC_DRAW_COUNT).z
    except BudgetExceededError as error:
        raise ConvergenceError(f"SMC did not finish in {_MAX_SMC_SOLVES:,} solves.") from error
    held_out, z = z.tensor_split([_AXIS_DRAW_COUNT])
    axes = torch.linalg.svd(held_out - held_out.mean(0), full_matrices=False).Vh.T
    directions = torch.cat([torch.eye(target.dim).to(z), axes], 1)
    log_prob = compute_log_density(target, z)
    return ReferenceDraws(z, torch.full_like(log_prob, 1 / len(z)), log_prob, directions)


def _sample_by_importance(
    target: Target, search: ModeSearch, effort: Effort, q: ComposedMap | None
) -> ImportanceSamples:
    """Draw in rounds, with fixed counts from each mode and from any map, up to `effort.min_ess`."""
    components: list[LaplaceApproximation | ComposedMap] = [*search.modes]
    fractions = (1 - _UNIFORM_FRACTION) * search.masses + _UNIFORM_FRACTION / len(search.modes)
    if q is not None:
        components.append(q)
        fractions = torch.cat([fractions, fractions.new_ones(1)]) / 2
    max_draw_count = limit_point_count(effort.max_draw_count, target.dim)
    round_size = min(effort.round_size, max_draw_count)
    counts = (round_size * fractions).ceil().long()
    log_fractions = (counts / counts.sum()).log()[:, None]
    center_log_prior = target.compute_log_prior(torch.stack([mode.center for mode in search.modes]))
    rounds = []
    for _ in range(max_draw_count // round_size):
        allocation = zip(components, counts.tolist(), strict=True)
        z = torch.cat([component.sample(count, target.stream) for component, count in allocation])
        z = z[z.isfinite().all(1)]
        log_probs = torch.stack([component.log_prob(z) for component in components])
        log_proposal = (log_fractions + log_probs).logsumexp(0)
        # The central draws and the modes set the lowest prior density at which the model is solved.
        central_log_prior = select_central_values(target.compute_log_prior(z))
        log_prior, log_likelihood = target.evaluate(
            z, torch.cat([central_log_prior, center_log_prior])
        )
        rounds.append(ImportanceSamples(z, log_proposal, log_prior, log_likelihood))
        samples = concatenate_samples(rounds)
        if samples.ess >= effort.min_ess:
            break
    return samples


def _create_reference(
    samples: ImportanceSamples, modes: list[LaplaceApproximation]
) -> ReferenceDraws:
    """Return `samples`, to be compared along the offsets between `modes` and their subspaces."""
    centers = torch.stack([mode.center for mode in modes])
    offsets = (centers[1:] - centers[0]).T
    return ReferenceDraws(
        samples.z,
        weights=samples.log_weights.softmax(0),
        log_prob=samples.log_prior + samples.log_likelihood,
        directions=torch.cat([offsets, *(mode.subspace.basis for mode in modes)], 1),
    )
