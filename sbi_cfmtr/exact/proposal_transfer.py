"""The reuse of a proposal under another prior, whose coordinates z differ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.protocols import Proposal
from ..numerics.random import RandomStream
from ..priors import Normalizer
from ..priors.block import sample_standard_normal

_MAP_PROBE_COUNT = 8
_MAP_TOLERANCE = 1e-3
_PROBE_COUNT = 200
_MIN_SUPPORT_FRACTION = 0.05


@dataclass(frozen=True)
class _TransferredProposal:
    """The distribution of θ under `proposal`, from the z of `source` to that of `target`."""

    proposal: Proposal
    source: Normalizer
    target: Normalizer

    def sample_and_log_prob(self, count: int, stream: RandomStream) -> tuple[Tensor, Tensor]:
        """Draw as `proposal` does. Draws outside the support are infinite, and cost no solve."""
        source_z, log_prob = (
            part.cpu() for part in self.proposal.sample_and_log_prob(count, stream)
        )
        theta = self.source.to_theta(source_z)
        z = source_z.where(self.source.is_auxiliary, self.target.to_normal(theta))
        log_prob = log_prob - self.source.compute_log_jacobian(source_z)
        log_prob = log_prob + self.target.compute_log_jacobian(z)
        is_inside = self.target.is_in_support(theta)
        return z.where(is_inside[:, None], torch.inf), log_prob.where(is_inside, torch.inf)


def has_same_map(source: Normalizer, target: Normalizer) -> bool:
    """Return whether both have so nearly the same z that a proposal needs no transfer."""
    if source is target:
        return True
    z = sample_standard_normal(
        _MAP_PROBE_COUNT, len(source.low), source.low.device, RandomStream(0)
    )
    theta = source.to_theta(z)
    difference = (target.to_normal(theta) - source.to_normal(theta)).abs().max()
    return source.is_auxiliary.equal(target.is_auxiliary) and bool(difference < _MAP_TOLERANCE)


def transfer_proposal(
    proposal: Proposal | None, source: Normalizer, target: Normalizer, stream: RandomStream
) -> Proposal | None:
    """Express `proposal` in the z of `target`, whose prior that of `source` must cover.

    Returns:
        None if the priors have other degrees of freedom, or few draws lie in the new support.
    """
    if proposal is None or not (
        source.is_auxiliary.equal(target.is_auxiliary) and source.is_fixed.equal(target.is_fixed)
    ):
        return None
    transferred = _TransferredProposal(proposal, source, target)
    _, log_prob = transferred.sample_and_log_prob(_PROBE_COUNT, stream)
    return transferred if log_prob.isfinite().double().mean() >= _MIN_SUPPORT_FRACTION else None
