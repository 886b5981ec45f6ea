"""Comparison of a posterior with its prior: contraction, and conflict at the prior's edge."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..priors import Normalizer

#: A posterior whose contraction is below this in every parameter is uninformative.
MIN_CONTRACTION = 0.1
#: The threshold for single parameters of observed sets, whose contraction varies between sets.
_MIN_OBSERVED_CONTRACTION = 2 * MIN_CONTRACTION
_PRIOR_SAMPLE_COUNT = 4000
_MAX_POSTERIOR_SAMPLE_COUNT = 500
#: The prior mass in each tail, summed over parameters, in which a posterior median is flagged.
_TAIL_PROBABILITY = 0.002
#: A posterior mean within this many posterior sds of a bound of the prior is near that bound.
_BOUND_DISTANCE_SDS = 1.5
#: Beyond this |z|, the prior has little mass.
_TAIL_Z = 2


@dataclass(frozen=True)
class PriorComparison:
    """The result of `compare_with_prior`. Each value describes the majority of the sets.

    Attributes:
        is_at_edge: Whether each parameter's posterior lies at the edge of its prior, (D,).
        contraction: The contraction of each parameter, (D,). It is NaN for a fixed one.
    """

    is_at_edge: Tensor
    contraction: Tensor

    @property
    def is_uninformed(self) -> Tensor:
        """Whether each parameter's posterior is about as wide as its prior, (D,)."""
        return self.contraction < _MIN_OBSERVED_CONTRACTION


def compute_contraction(posterior_variance: Tensor, prior_variance: Tensor) -> Tensor:
    """Compute the fraction of the prior's variance that the data remove."""
    return 1 - posterior_variance / prior_variance


def compare_with_prior(
    normalizer: Normalizer, samples: Tensor, stream: RandomStream
) -> PriorComparison:
    """Compare the posterior `samples` of B sets, (M, B, D), with draws from the prior."""
    prior_samples = normalizer.sample_theta(_PRIOR_SAMPLE_COUNT, stream).cpu()
    samples = samples[:_MAX_POSTERIOR_SAMPLE_COUNT]
    z, prior_z = (
        normalizer.to_marginal_coordinates(normalizer.to_normal(theta))
        for theta in (samples, prior_samples)
    )
    is_in_tail = _flag_tail_medians(samples, prior_samples)
    is_at_bound = _flag_means_near_bounds(samples, normalizer) & (z.mean(0).abs() > _TAIL_Z)
    return PriorComparison(
        is_at_edge=((is_in_tail | is_at_bound).float().mean(0) > 0.5) & ~normalizer.is_fixed,
        contraction=compute_contraction(z.var(0).median(0).values, prior_z.var(0)),
    )


def _flag_tail_medians(samples: Tensor, prior_samples: Tensor) -> Tensor:
    """Flag the posterior medians that lie in an extreme tail of the prior, (B, D)."""
    sample_count, parameter_count = prior_samples.shape
    medians = samples.median(0).values.T.to(prior_samples).contiguous()
    sorted_prior = prior_samples.T.contiguous().sort().values
    prior_cdf = torch.searchsorted(sorted_prior, medians).T / sample_count
    return (prior_cdf - 0.5).abs() > 0.5 - _TAIL_PROBABILITY / parameter_count


def _flag_means_near_bounds(samples: Tensor, normalizer: Normalizer) -> Tensor:
    """Flag the posterior means that are near a nonzero bound of the prior, (B, D).

    A bound of 0 is excluded, since it is usually a physical constraint that cannot be widened.
    """
    sd, mean = torch.std_mean(samples, 0)
    bounds = torch.stack([normalizer.low, normalizer.high]).cpu()
    is_near = (mean[:, None] - bounds).abs() < _BOUND_DISTANCE_SDS * sd[:, None]
    return (is_near & (bounds != 0)).any(1)
