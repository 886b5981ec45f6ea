"""Comparison of priors by a few draws and their log densities, which files can store."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from sbi.utils import RestrictedPrior
from torch import Tensor
from torch.distributions import Distribution

from ..numerics.random import seed_globals
from ..sbi_compat.devices import infer_tensor_device
from ..sbi_compat.posteriors import NeuralPosterior
from .parsing import parse_prior
from .scipy_priors import is_scipy_distribution
from .structure import MAX_PARAMETERS, count_parameters, infer_draw_dtype

_DRAW_COUNT = 16
_LOG_PROB_TOLERANCE = 1e-4
#: Draws with the same seed differ if they are this many standard deviations apart.
_DRAW_TOLERANCE = 1e-3
_REFERENCE_DRAW_COUNT = 2000
_SIGNIFICANCE_LEVEL = 0.01
#: For equal priors, this many stored draws are outside the reference range with probability 1e-6.
_MIN_OUTLIER_COUNT = 3


def compute_fingerprint(prior: Distribution) -> dict[str, Any]:
    """Return 16 draws and their log densities, by which `matches_fingerprint` identifies a prior.

    For up to `MAX_PARAMETERS` parameters, both are lists. Otherwise they are tensors, which are
    stored outside a file's size-limited JSON header.
    """
    theta = _sample_with_fixed_seed(prior, _DRAW_COUNT)
    fingerprint = {"theta": theta, "log_prob": prior.log_prob(theta)}
    if theta.shape[1] > MAX_PARAMETERS:
        return fingerprint
    return {key: tensor.tolist() for key, tensor in fingerprint.items()}


def matches_fingerprint(candidate: object, fingerprint: Mapping[str, Any]) -> bool:
    """Return whether `candidate`, in any form that `parse_prior` accepts, has `fingerprint`."""
    if not _is_prior(candidate):
        return False
    prior = parse_prior(candidate)
    theta = _get_tensor(fingerprint, "theta")
    if count_parameters(prior) != theta.shape[1]:
        return False
    device = infer_tensor_device(prior) or "cpu"
    return torch.allclose(
        prior.log_prob(theta.to(device, infer_draw_dtype(prior))).cpu().double(),
        _get_tensor(fingerprint, "log_prob"),
        rtol=_LOG_PROB_TOLERANCE,
        atol=_LOG_PROB_TOLERANCE,
        equal_nan=True,
    )


def describe_prior_difference(
    prior: object, fingerprint: Mapping[str, Any], parameter_names: Sequence[str]
) -> str:
    """Return a sentence for an error message about a `prior` that does not match `fingerprint`.

    It names the first parameter in which a difference is detected, if there is one.
    """
    if not _is_prior(prior):
        return f"The given prior is a {type(prior).__name__}, which cannot be compared."
    distribution = parse_prior(prior)
    stored = _get_tensor(fingerprint, "theta")
    if (count := count_parameters(distribution)) != stored.shape[1]:
        return f"The given prior's parameter count is {count} instead of {stored.shape[1]}."
    is_different = _flag_different_parameters(distribution, stored)
    if not is_different.any():
        return "The densities differ, but the difference could not be traced to one parameter."
    index = int(is_different.nonzero()[0])
    return f"The first difference is in parameter {index} ({parameter_names[index]!r})."


def _is_prior(candidate: object) -> bool:
    if isinstance(candidate, RestrictedPrior | NeuralPosterior):
        return False
    is_listed = isinstance(candidate, Sequence | Mapping)
    return is_listed or is_scipy_distribution(candidate) or hasattr(candidate, "log_prob")


def _get_tensor(fingerprint: Mapping[str, Any], key: str) -> Tensor:
    return torch.as_tensor(fingerprint[key], dtype=torch.float64).cpu()


def _sample_with_fixed_seed(prior: Distribution, count: int) -> Tensor:
    with seed_globals(0):
        return prior.sample(torch.Size([count]))


def _flag_different_parameters(prior: Distribution, stored: Tensor) -> Tensor:
    """Flag the parameters whose `stored` draws, (M, D), do not come from `prior`, (D,).

    The stored log densities are joint, so only the draws can localize a difference. They are
    repeated with the same seed. A changed column alone is weak evidence, since an equal marginal
    may have received other random numbers. It is conclusive if its draws keep their order, which
    shows that the random numbers were the same, or if a two-sample test rejects.
    """
    repeated = _sample_with_fixed_seed(prior, len(stored)).cpu().double()
    is_changed = ((repeated - stored).abs() > _DRAW_TOLERANCE * stored.std(0)).any(0)
    has_evidence = (repeated.argsort(0) == stored.argsort(0)).all(0)
    if stored.shape[1] <= MAX_PARAMETERS:
        reference = _sample_with_fixed_seed(prior, _REFERENCE_DRAW_COUNT).cpu().double()
        has_evidence |= _flag_different_marginals(stored, reference)
    if (is_changed & has_evidence).any():
        return is_changed & has_evidence
    # An unchanged column shows that the random numbers were the same at least up to it.
    return is_changed if len(is_changed) == 1 else is_changed & ~is_changed[0]


def _flag_different_marginals(draws: Tensor, reference: Tensor) -> Tensor:
    """Flag the columns in which a few `draws` are implausible under many `reference` draws.

    The Kolmogorov-Smirnov test, with a Bonferroni correction, detects changes in the bulk. The
    count of draws outside the reference's range detects a narrower distribution.
    """
    draw_count, column_count = draws.shape
    cdf = (reference < draws.sort(0).values[:, None]).double().mean(1)
    midpoints = (torch.arange(draw_count)[:, None] + 0.5) / draw_count
    distance = (cdf - midpoints).abs().amax(0) + 0.5 / draw_count
    threshold = math.sqrt(math.log(2 * column_count / _SIGNIFICANCE_LEVEL) / (2 * draw_count))
    outlier_count = ((cdf == 0) | (cdf == 1)).sum(0)
    return (distance > threshold) | (outlier_count >= _MIN_OUTLIER_COUNT)
