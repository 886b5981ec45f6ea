"""Each group's likelihood given the population's parameters, with its own effects integrated out.

The integral is estimated by importance sampling, in which the chain's own draw of the group
replaces one proposal. That makes the reciprocal of the estimate unbiased, which is what
leave-one-out cross-validation averages, even if the proposals cover a mode poorly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_log_mean
from ..problem.group_likelihood import GroupLikelihood
from ..sampling.mixture import fit_mixture
from .bounded_normal import BoundedNormal
from .hierarchy import PopulationParameters
from .new_groups import select_draws
from .quadratic import Evaluations, Quadratics, count_terms, fit_quadratics
from .result import PopulationPosterior

#: A round's points from the normal approximation of the conditional posterior, from a mixture that
#: is fitted to the group's draws, and from the population's distribution.
_PROPOSAL_COUNTS = (5, 2, 1)
_MAX_COMPONENT_COUNT = 3
_MIN_FIT_DRAW_COUNT = 400
_FIT_DRAWS_PER_TERM = 4
#: The change of the shared coordinates that measures their effect, in posterior sds.
_SHIFT_SCALE = 0.3
_MAX_ROUND_COUNT = 16
#: Rounds are added until the estimates' relative variance meets these limits, on average over the
#: groups of a chunk and for each of them.
_TARGET_MEAN_VARIANCE = 0.01
_TARGET_MAX_VARIANCE = 0.03
_ESTIMATES_PER_CHUNK = 1 << 14


class MarginalLikelihoods(NamedTuple):
    """Estimates for M draws and G groups.

    Attributes:
        log_likelihood: The log marginal likelihoods, (M, G).
        variance: The mean relative Monte Carlo variance of each group's likelihoods, (G,).
    """

    log_likelihood: Tensor
    variance: Tensor


def estimate_marginal_likelihoods(
    result: PopulationPosterior, draw_indices: Tensor, stream: RandomStream
) -> MarginalLikelihoods:
    """Estimate the marginal likelihoods at the M `draw_indices` of an exact `result`."""
    chunk_size = max(1, _ESTIMATES_PER_CHUNK // max(len(draw_indices), _MIN_FIT_DRAW_COUNT))
    with stream.as_global():
        estimates = [
            _GroupIntegral(
                result, slice(start, start + chunk_size), draw_indices, stream
            ).estimate()
            for start in range(0, len(result.groups), chunk_size)
        ]
    return MarginalLikelihoods(*(torch.cat(parts, -1) for parts in zip(*estimates, strict=True)))


class _GroupIntegral:
    """The importance sampler of the G groups at `group_indices`. Points are (K, J, M, G)."""

    def __init__(
        self,
        result: PopulationPosterior,
        group_indices: slice,
        draw_indices: Tensor,
        stream: RandomStream,
    ) -> None:
        hierarchy = result.hierarchy
        self._hierarchy = hierarchy
        self._stream = stream
        is_selected = torch.zeros(len(result.groups), dtype=torch.bool)
        is_selected[group_indices] = True
        sets = result.study.sets.select_sets(is_selected)
        self._likelihood = GroupLikelihood(result.population.task, sets)
        z = result.coordinate_samples
        values = result.select_group_values(group_indices)
        term_count = count_terms(len(values) + len(hierarchy.shared_indices))
        fit_count = min(len(z), max(_MIN_FIT_DRAW_COUNT, _FIT_DRAWS_PER_TERM * term_count))
        fit_indices = torch.arange(fit_count) * len(z) // fit_count
        fit_values = values[:, fit_indices]
        quadratics = self._fit_quadratics(z[fit_indices], fit_values)
        self._mixture = fit_mixture(fit_values.permute(2, 1, 0), _MAX_COMPONENT_COUNT, stream)

        self._parameters = select_draws(result.parameters, draw_indices)
        self._chain_values = values[:, None, draw_indices]
        centers = hierarchy.compute_centers(self._parameters, result.study.covariates[is_selected])
        precision = hierarchy.compute_precision(self._parameters)
        gradient = quadratics.compute_gradient(
            centers, z[draw_indices][:, hierarchy.shared_indices]
        )
        centers = centers[:, None]
        self._prior = BoundedNormal(centers, precision[:, :, None], None, hierarchy.bounds)
        self._conditional = BoundedNormal(
            centers,
            (precision + quadratics.precision)[:, :, None],
            gradient[:, None],
            hierarchy.bounds,
        )

    def estimate(self) -> MarginalLikelihoods:
        """Average rounds of importance sampling until their spread is small enough."""
        log_estimates = [self._compute_log_estimate(self._insert_chain_values(self._propose()))]
        for _ in range(1, _MAX_ROUND_COUNT):
            log_estimates.append(self._compute_log_estimate(self._propose()))
            rounds = torch.stack(log_estimates, 2)
            variance = len(log_estimates) * rounds.softmax(2).var(2).mean(0)
            if variance.mean() <= _TARGET_MEAN_VARIANCE and variance.max() <= _TARGET_MAX_VARIANCE:
                break
        return MarginalLikelihoods(compute_log_mean(rounds), variance)

    def _fit_quadratics(self, z: Tensor, values: Tensor) -> Quadratics:
        indices = self._hierarchy.shared_indices
        shared = z[:, indices]
        shifts = _SHIFT_SCALE * z.std(0)[indices] * self._sample_noise(*shared.shape)
        log_likelihood, shifted = (
            self._compute_log_likelihood(
                self._hierarchy.to_parameters(points),
                values[:, None],
                self._hierarchy.compute_log_prior(points).isfinite()[:, None],
            )[0]
            for points in (z, z.index_add(1, indices, shifts))
        )
        evaluations = Evaluations(values, shared, shifts, log_likelihood, shifted - log_likelihood)
        return fit_quadratics(evaluations, 1.0)

    def _sample_noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._stream.generator).double()

    def _propose(self) -> Tensor:
        dim, _, draw_count, group_count = self._chain_values.shape
        conditional_count, mixture_count, prior_count = _PROPOSAL_COUNTS
        noise = self._sample_noise(dim, conditional_count + prior_count, draw_count, group_count)
        from_mixture = self._mixture.sample(mixture_count * draw_count, self._stream)
        parts = [
            self._conditional.from_normal(noise[:, :conditional_count])[0],
            from_mixture.permute(2, 1, 0).unflatten(1, (mixture_count, draw_count)),
            self._prior.from_normal(noise[:, conditional_count:])[0],
        ]
        return torch.cat(parts, 1)

    def _compute_log_densities(self, points: Tensor) -> Tensor:
        """Return the log density of each proposal, in the order of `_PROPOSAL_COUNTS`."""
        log_mixture = self._mixture.log_prob(points.flatten(1, 2).permute(2, 1, 0))
        return torch.stack(
            [
                self._conditional.compute_log_prob(points),
                log_mixture.T.unflatten(0, points.shape[1:3]),
                self._prior.compute_log_prob(points),
            ]
        )

    def _insert_chain_values(self, points: Tensor) -> Tensor:
        """Replace one point, chosen in proportion to its proposal's density at the chain's draw."""
        log_densities = self._compute_log_densities(self._chain_values)[:, 0]
        log_densities = log_densities.repeat_interleave(torch.tensor(_PROPOSAL_COUNTS), 0)
        exponentials = torch.empty_like(log_densities).exponential_(
            generator=self._stream.generator
        )
        scores = log_densities - exponentials.log()
        return self._chain_values.where(scores == scores.amax(0), points)

    def _compute_log_estimate(self, points: Tensor) -> Tensor:
        log_densities = self._compute_log_densities(points)
        log_counts = points.new_tensor(_PROPOSAL_COUNTS).log()[:, None, None, None]
        log_ratio = log_densities[-1] - (log_densities + log_counts).logsumexp(0)
        is_inside = log_ratio.isfinite()
        log_likelihood = self._compute_log_likelihood(self._parameters, points, is_inside)
        return (log_likelihood + log_ratio).where(is_inside, -torch.inf).logsumexp(0)

    def _compute_log_likelihood(
        self, parameters: PopulationParameters, points: Tensor, mask: Tensor
    ) -> Tensor:
        shape = points.shape[1:]
        typical = parameters.typical.repeat(shape[0], 1)
        theta = self._hierarchy.to_group_theta(typical, points.flatten(1, 2))
        return self._likelihood(theta, mask.expand(shape).flatten(0, 1)).view(shape)
