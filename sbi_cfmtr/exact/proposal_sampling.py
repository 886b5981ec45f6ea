"""Checked draws by importance sampling from a proposal, or else by SMC from the prior."""

from typing import NamedTuple

from ..numerics.protocols import Proposal
from ..sampling.checked import (
    MIN_DRAW_COUNT,
    CheckedSamples,
    sample_from_prior,
    sample_from_weights,
)
from ..sampling.importance import ImportanceSamples, sample_importance
from ..sampling.target import Target
from .result import Method

#: The number of the proposal's best draws that are offered to the mode search.
_EXTRA_START_COUNT = 100


class SamplerOutcome(NamedTuple):
    """Checked draws, the method that produced them, and the proposal's weighted draws, if any."""

    checked: CheckedSamples
    method: Method
    proposal_samples: ImportanceSamples | None


def sample_with_proposal(target: Target, proposal: Proposal | None, count: int) -> SamplerOutcome:
    """Return `count` draws from the weighted `proposal`, or by SMC if a check rejects those.

    Raises:
        ConvergenceError: If a check still fails at the largest effort of SMC.
    """
    samples = None
    extra_starts = None
    if proposal is not None:
        samples = sample_importance(target, proposal, max(count, MIN_DRAW_COUNT))
        if checked := sample_from_weights(target, samples, count):
            return SamplerOutcome(checked, "importance", samples)
        extra_starts = samples.z[samples.log_weights.topk(_EXTRA_START_COUNT).indices]
        extra_starts = extra_starts[target.compute_log_prior(extra_starts).isfinite()]
        extra_starts = extra_starts if len(extra_starts) else None
        target.reset_precision()  # Draws far from the posterior overstate the rounding error.
    return SamplerOutcome(sample_from_prior(target, count, extra_starts), "smc", samples)
