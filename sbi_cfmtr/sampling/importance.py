"""Importance sampling: weights, their diagnostics, and the evidence."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..numerics.protocols import Proposal
from ..numerics.statistics import compute_effective_size
from .target import Target

#: The mean of weights with a heavier tail is unreliable (Vehtari et al. 2024).
MAX_PARETO_K = 0.7
_MAX_FINITE_VARIANCE_K = 0.5
MIN_EFFICIENCY = 0.02
#: The efficiency above which a proposal is unlikely to lack a tail of the target.
_HIGH_EFFICIENCY = 0.3
_MIN_PARETO_WEIGHTS = 50
_PRECISION_PROBE_COUNT = 32
_FIRST_ROUND_SIZE = 1000
_MAX_ROUNDS = 15
_MAX_ELEMENTS = 256_000_000


class Evidence(NamedTuple):
    """An estimate of the log evidence, and its standard error."""

    value: float
    standard_error: float


def compute_pareto_k(log_weights: Tensor) -> float:
    """Return the shape parameter of the upper tail of (M,) log weights."""
    from arviz_stats.base import array_stats  # Slow to import.

    values = log_weights[log_weights.isfinite()].cpu().numpy()
    if len(values) < _MIN_PARETO_WEIGHTS:
        return math.inf
    if np.ptp(values) < 1e-3:  # A perfect proposal leaves no tail to fit.
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # The caller acts on a large k.
        return float(array_stats.psislw(-values)[1])  # It expects log likelihoods.


@dataclass(frozen=True)
class ImportanceSamples:
    """Independent draws `z` of a proposal, (M, D), with three log densities, (M,) each."""

    z: Tensor
    log_proposal: Tensor
    log_prior: Tensor
    log_likelihood: Tensor

    @cached_property
    def log_weights(self) -> Tensor:
        """The log of target over proposal; -inf where the proposal's density is undefined."""
        log_weights = self.log_prior + self.log_likelihood - self.log_proposal
        return log_weights.where(log_weights.isfinite(), -torch.inf)

    @cached_property
    def ess(self) -> float:
        """The effective sample size."""
        return compute_effective_size(self.log_weights)

    @property
    def efficiency(self) -> float:
        """The effective sample size over the number of draws."""
        return self.ess / len(self.z)

    @property
    def is_efficient(self) -> bool:
        """Whether the proposal is so close to the target that it is unlikely to lack a tail."""
        return self.efficiency >= _HIGH_EFFICIENCY and self.pareto_k <= MAX_PARETO_K

    @property
    def needs_burn_in(self) -> bool:
        """Whether resampled draws may lack a tail of the target, which Markov moves must fill."""
        return self.pareto_k > _MAX_FINITE_VARIANCE_K and not self.is_efficient

    def is_reliable(self, min_ess: int) -> bool:
        """Return whether the effective size reaches `min_ess`, with a light enough tail."""
        return self.ess >= min_ess and self.pareto_k <= MAX_PARETO_K

    @cached_property
    def pareto_k(self) -> float:
        """The shape parameter of the weights' upper tail."""
        return compute_pareto_k(self.log_weights)

    @property
    def evidence(self) -> Evidence:
        """The log of the mean weight. Its error is widened as `pareto_k` approaches 0.5 and
        beyond, where the weights' variance is infinite and their sample variance too small."""
        log_mean = float(self.log_weights.logsumexp(0)) - math.log(len(self.z))
        variance = 1 / self.ess - 1 / len(self.z) if self.ess else math.inf
        inflation = 1 + 6 * max(self.pareto_k - 0.4, 0)
        return Evidence(log_mean, inflation * math.sqrt(max(variance, 0)))


def concatenate_samples(parts: Sequence[ImportanceSamples]) -> ImportanceSamples:
    """Join several rounds of draws from one proposal."""
    return ImportanceSamples(
        torch.cat([part.z for part in parts]),
        torch.cat([part.log_proposal for part in parts]),
        torch.cat([part.log_prior for part in parts]),
        torch.cat([part.log_likelihood for part in parts]),
    )


def select_central_values(log_prior: Tensor) -> Tensor:
    """Return the highest 90% of (M,) log prior densities, as a reference for `Target.evaluate`."""
    return log_prior.topk(len(log_prior) * 9 // 10).values


def sample_importance(
    target: Target,
    proposal: Proposal,
    min_ess: int,
    reference_log_prior: Tensor | None = None,
    min_efficiency: float = MIN_EFFICIENCY,
) -> ImportanceSamples:
    """Draw in rounds until the effective size reaches `min_ess`, the efficiency falls below
    `min_efficiency`, or a limit on rounds or memory is met. For `reference_log_prior`, see
    `Target.evaluate`; by default it is that of the central draws."""
    rounds: list[ImportanceSamples] = []
    count = _FIRST_ROUND_SIZE
    for _ in range(_MAX_ROUNDS):
        z, log_proposal = (
            part.cpu() for part in proposal.sample_and_log_prob(count, target.stream)
        )
        if reference_log_prior is None:
            reference_log_prior = select_central_values(target.compute_log_prior(z))
        log_prior, log_likelihood = target.evaluate(z, reference_log_prior)
        if not rounds:
            log_weights = (log_prior + log_likelihood - log_proposal).nan_to_num(-torch.inf)
            best_indices = log_weights.topk(_PRECISION_PROBE_COUNT).indices
            if target.update_precision(z[best_indices], log_likelihood[best_indices]):
                log_prior, log_likelihood = target.evaluate(z, reference_log_prior)
        rounds.append(ImportanceSamples(z, log_proposal, log_prior, log_likelihood))
        samples = concatenate_samples(rounds)
        if samples.ess >= min_ess or samples.efficiency < min_efficiency:
            break
        count = math.ceil((1.1 * min_ess - samples.ess) / samples.efficiency)
        if (len(samples.z) + count) * target.dim > _MAX_ELEMENTS:
            break
    return samples
