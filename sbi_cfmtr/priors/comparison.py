"""The relation of a prior to the one that a network or a surrogate was trained with."""

from enum import Enum, auto

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from .fingerprint import compute_fingerprint, matches_fingerprint
from .normalizer import Normalizer
from .support import is_within_bounds

_MAX_DRAW_COUNT = 4000
_MIN_DRAW_COUNT = 32
_MAX_DRAW_ELEMENTS = 1 << 21
#: The largest fraction of a covered prior that lies beyond all draws of the training prior.
_MAX_UNCOVERED_FRACTION = 0.01


class PriorRelation(Enum):
    """Whether a prior equals the training prior, lies within its range, or extends beyond it."""

    SAME = auto()
    COVERED = auto()
    UNCOVERED = auto()


def compare_priors(training: Normalizer, other: Normalizer) -> PriorRelation:
    """Return the relation of the prior of `other` to that of `training`."""
    if is_same_prior(training, other):
        return PriorRelation.SAME
    is_covered = _can_compare(training, other) and _covers_prior(training, other)
    return PriorRelation.COVERED if is_covered else PriorRelation.UNCOVERED


def is_same_prior(first: Normalizer, second: Normalizer) -> bool:
    """Return whether two priors have equal bounds, and equal densities at the draws of both."""
    if first.prior is second.prior:
        return True
    if not _can_compare(first, second) or bool(first.constrained) != bool(second.constrained):
        return False
    pairs = [(first, second), (second, first)]
    # Version 1 does not search for the bounds.
    if first.map_version == second.map_version and not all(_encloses_bounds(*p) for p in pairs):
        return False
    return all(
        matches_fingerprint(candidate.prior, compute_fingerprint(reference.prior))
        for candidate, reference in pairs
    )


def _can_compare(first: Normalizer, second: Normalizer) -> bool:
    """Return whether the parameter counts are equal, and no constraint lacks its function."""
    constrained = filter(None, (first.constrained, second.constrained))
    has_functions = all(prior.constraint is not None for prior in constrained)
    return has_functions and len(first.low) == len(second.low)


def _encloses_bounds(outer: Normalizer, inner: Normalizer) -> bool:
    bounds = torch.stack([inner.low, inner.high]).cpu()
    is_equal = bounds == torch.stack([outer.low, outer.high]).cpu()
    return bool((is_equal | is_within_bounds(bounds, outer.low, outer.high)).all())


def _covers_prior(training: Normalizer, other: Normalizer) -> bool:
    """Compare the ranges of each parameter, and of the training density, under both priors.

    The density detects draws that are atypical only jointly, as across a narrow ridge.
    """
    if not _encloses_bounds(training, other):
        return False
    count = min(_MAX_DRAW_COUNT, max(_MIN_DRAW_COUNT, _MAX_DRAW_ELEMENTS // len(training.low)))
    stream = RandomStream(0)
    reference = training.sample_theta(count, stream)
    theta = other.sample_theta(count, stream).to(reference)
    if not training.is_in_support(theta).all():
        return False

    def compute_log_density(points: Tensor) -> Tensor:
        return training.compute_log_prior(training.to_normal(points))

    low, high = reference.aminmax(dim=0)
    is_outside = ((theta < low) | (theta > high))[:, ~training.is_fixed]
    is_atypical = compute_log_density(theta) < compute_log_density(reference).min()
    fractions = torch.cat([is_outside, is_atypical[:, None]], 1).double().mean(0)
    return bool(fractions.max() <= _MAX_UNCOVERED_FRACTION)
