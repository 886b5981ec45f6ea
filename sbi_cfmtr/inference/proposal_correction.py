"""The importance weights with which simulations from any proposal train the prior's posterior.

With the weights w = p / p̃, the network is valid for every set, but it spends no more of its
capacity on the observation than after one round from the prior. For one observation the weights
are therefore clipped at a limit c. That replaces the prior by min(p, c p̃), which leaves the
posterior unchanged where w ≤ c, and c is chosen so that this holds for 98% of the posterior of the
previous network. The mass of the remaining tail is about halved.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from ..numerics.errors import emit_warning
from ..numerics.statistics import compute_effective_size
from ..priors import Normalizer
from ..training.dataset import TrainingDataset
from ..training.parts import Part, SetPart, SimulationWeights
from .design_groups import label_design_groups
from .proposal_mixture import ProposalMixture
from .proposals import ProposalDensity

#: The fraction of the previous posterior in which the weights are clipped.
_CLIPPED_FRACTION = 0.02
#: The largest fraction of the new posterior in which they may be clipped. It is 1% if the
#: previous posterior is exact, and 3% if the true one is a quarter wider.
_MAX_CLIPPED_FRACTION = 0.03
#: The limit for the estimate that corrects for clipping. With one parameter, it is reached at a
#: shift of 0.6 sd, where clipping removes about 7% of the width.
_MAX_CORRECTED_FRACTION = 0.045
#: Below this fraction, the proposals cover the new posterior wherever the previous one was.
_NEGLIGIBLE_CLIPPED_FRACTION = 0.002
#: The factor by which clipping may have narrowed a posterior that has moved toward the limit.
_MAX_NARROWING_FACTOR = 1.3
_MIN_RELATIVE_VARIANCE = 1e-12
#: The fraction of the prior that unclipped weights must cover.
_PRIOR_COVERAGE = 0.998
#: The simulations must be as dense as this many prior draws: around one posterior, or everywhere.
_MIN_LOCAL_DRAW_COUNT = 20
_MIN_GLOBAL_DRAW_COUNT = 100


class _WeightedGroup(NamedTuple):
    """Rounds with one distribution of designs: their `mixture`, and the log of the limit c."""

    mixture: ProposalMixture
    log_limit: float


class ProposalCorrection:
    """The weights of one training.

    Args:
        dataset: The simulations.
        first_round: The first round that the training uses.
        proposals: The proposal of each round but round 0.
        previous_posterior: An estimate of the observation's posterior; None for no clipping.

    Attributes:
        weights: The weights of each of `dataset.list_source_parts`; None where they are all equal.

    Raises:
        ValueError: If the simulations do not cover the prior, nor `previous_posterior`.
    """

    def __init__(
        self,
        dataset: TrainingDataset,
        first_round: int,
        proposals: Mapping[int, ProposalDensity],
        previous_posterior: ProposalDensity | None,
    ) -> None:
        self._dataset = dataset
        self._proposals = proposals
        self._previous_posterior = previous_posterior
        self._groups: list[_WeightedGroup] = []
        self.weights = [
            self._weight_source(parts) if self._needs_weights(parts) else None
            for parts in dataset.list_source_parts(first_round)
        ]

    @property
    def is_clipped(self) -> bool:
        """Whether any weights have a limit."""
        return any(math.isfinite(group.log_limit) for group in self._groups)

    def find_uncovered_fraction(self, posterior: ProposalDensity) -> float | None:
        """Return the fraction of `posterior` with clipped weights if it is too large, else None."""
        fractions = [
            float((mixture.compute_log_weights(posterior.reference_draws) > limit).double().mean())
            for mixture, limit in self._groups
        ]
        fraction = max(fractions, default=0.0)
        if fraction > _MAX_CLIPPED_FRACTION:
            return fraction
        if fraction < _NEGLIGIBLE_CLIPPED_FRACTION or self._previous_posterior is None:
            return None
        previous_z, z = (
            self._dataset.normalizer.to_normal(density.reference_draws.double())
            for density in (self._previous_posterior, posterior)
        )
        fraction = _estimate_corrected_fraction(previous_z, z)
        return fraction if fraction > _MAX_CORRECTED_FRACTION else None

    def _compute_log_ratio(self, round_index: int, theta: Tensor) -> Tensor:
        if round_index == 0:
            return torch.zeros(len(theta), dtype=torch.float64)
        return self._proposals[round_index].compute_log_ratio(theta)

    def _needs_weights(self, parts: Sequence[Part]) -> bool:
        return any(
            part.round_index and not self._proposals[part.round_index].is_truncated_prior
            for part in parts
        )

    def _weight_source(self, parts: Sequence[Part]) -> SimulationWeights:
        """Weight each group of `parts` separately, with a mean of 1.

        If the designs differ between rounds, then θ given a design does not follow the mixture of
        all their proposals.
        """
        assert self._dataset.schema is not None
        labels = [0] * len(parts)  # The parts of a task all use its design sampler.
        if set_parts := [part for part in parts if isinstance(part, SetPart)]:
            design_column_count = len(self._dataset.schema.design)
            labels = label_design_groups(set_parts, design_column_count, self._compute_log_ratio)
        part_labels = torch.tensor(labels)
        simulation_labels = part_labels.repeat_interleave(
            torch.tensor([len(part.theta) for part in parts])
        )
        weights = torch.ones(len(simulation_labels), dtype=torch.float64)
        results = []
        for label in sorted(set(labels)):
            members = [part for part, other in zip(parts, labels, strict=True) if other == label]
            results.append(self._weight_group(members))
            weights[simulation_labels == label] = results[-1].simulations
        return SimulationWeights(
            weights,
            torch.cat([result.support_points for result in results]),
            torch.cat([result.support_weights for result in results]),
        )

    def _weight_group(self, parts: Sequence[Part]) -> SimulationWeights:
        theta = torch.cat([part.theta.double().cpu() for part in parts])
        if not self._needs_weights(parts):
            weights = torch.ones(len(theta), dtype=torch.float64)
            return SimulationWeights(weights, theta, weights)
        mixture = self._create_mixture(self._dataset.normalizer, parts)
        log_limit = self._select_log_limit(mixture)
        self._groups.append(_WeightedGroup(mixture, log_limit))
        log_weights = mixture.compute_log_weights(theta)
        if not log_weights.isfinite().all():
            raise ValueError("Some simulated theta have zero density under all proposals.")
        log_weights = log_weights.clamp(max=log_limit)
        weights = len(theta) * log_weights.softmax(0)
        if any(len(part.theta) < part.draw_count for part in parts):
            return SimulationWeights(
                weights, theta, weights
            )  # It is unknown where the model fails.
        log_masses = mixture.reference_log_masses
        if math.isfinite(log_limit):
            log_masses = log_masses + (log_limit - mixture.reference_log_weights).clamp(max=0)
        support_weights = torch.cat(
            [compute_effective_size(logs) * logs.softmax(0) for logs in (log_weights, log_masses)]
        )
        return SimulationWeights(
            weights,
            torch.cat([theta, mixture.reference_draws]),
            len(theta) * support_weights / support_weights.sum(),
        )

    def _create_mixture(self, normalizer: Normalizer, parts: Sequence[Part]) -> ProposalMixture:
        counts: Counter[int] = Counter()
        for part in parts:
            counts[part.round_index] += part.draw_count
        prior_count = counts.pop(0, 0)
        draw_counts = {self._proposals[index]: count for index, count in counts.items()}
        if self._previous_posterior is not None:
            draw_counts[self._previous_posterior] = 0
        return ProposalMixture(normalizer, prior_count, draw_counts)

    def _select_log_limit(self, mixture: ProposalMixture) -> float:
        """Return the log of c, which is infinite unless the simulations cover the posterior."""
        if (posterior := self._previous_posterior) is not None:
            log_limit = mixture.get_weight_quantile(posterior, 1 - _CLIPPED_FRACTION)
            if mixture.count_equivalent_draws(log_limit) >= _MIN_LOCAL_DRAW_COUNT:
                return log_limit
        count = mixture.draw_count * math.exp(-mixture.get_weight_quantile(None, _PRIOR_COVERAGE))
        if round(count) < _MIN_GLOBAL_DRAW_COUNT:
            raise ValueError(
                f"The correction for `proposal` is too noisy to trust: in parts of the prior, the "
                f"{mixture.draw_count:,} simulations are only as dense as {count:.2g} prior draws, "
                f"and {_MIN_GLOBAL_DRAW_COUNT} are required. Add simulations from the prior, with "
                "the same designs and set sizes, and do not discard them. For one observation, "
                "train on those first, and use that posterior or `truncate_prior` as the proposal."
            )
        if posterior is not None:
            emit_warning(
                "The proposals have too few draws in the tails of the posterior, so training is "
                "not focused on the observation, and gains little from them. Add more "
                "simulations, or draw them from `truncate_prior`."
            )
        return math.inf


def _estimate_corrected_fraction(previous_z: Tensor, z: Tensor) -> float:
    """Estimate the clipped fraction of a posterior from the moments of (M, D) draws.

    Clipping thins the very tail that would reveal it, but hardly changes the mean. Both posteriors
    are therefore approximated as normal, and the new one is widened again, at most to the previous
    width. The result is its mass outside the ellipsoid that holds the previous unclipped mass.
    """
    variances, axes = torch.linalg.eigh(torch.atleast_2d(previous_z.T.cov()))
    is_free = variances > _MIN_RELATIVE_VARIANCE * variances.max()
    whitened = (z - previous_z.mean(0)) @ (axes[:, is_free] * variances[is_free].rsqrt())
    variances, axes = torch.linalg.eigh(torch.atleast_2d(whitened.T.cov()))
    variances = (_MAX_NARROWING_FACTOR**2 * variances).clamp(max=1)
    squared_shifts = (whitened.mean(0) @ axes).square()
    # A gamma distribution with the mean and the variance of the squared radius approximates it.
    mean = float((variances + squared_shifts).sum())
    scale = float((2 * variances.square() + 4 * variances * squared_shifts).sum()) / mean
    squared_limit = special.chdtri(len(variances), _CLIPPED_FRACTION)
    return float(special.gammaincc(mean / scale, squared_limit / scale))
