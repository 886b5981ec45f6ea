"""Inspection of a prior: its wrappers, independent parts, support and dtype."""

from contextlib import suppress

import torch
from sbi.utils import MultipleIndependent, RestrictedPrior
from torch.distributions import Distribution, Independent, constraints

from ..numerics.random import seed_globals
from ..sbi_compat.priors import OneDimPriorWrapper, PytorchReturnTypeWrapper
from .custom import get_declared_support

#: The maximum number of parameters for a network without a subspace. Checks whose cost grows
#: quadratically with that number are skipped above it.
MAX_PARAMETERS = 256
#: Marks the float64 copy of a float32 marginal. Attributes persist in copies and pickles.
PROMOTED_ATTRIBUTE = "_is_promoted_from_float32"


def count_parameters(prior: Distribution) -> int:
    """Return the number of elements in one draw."""
    return (prior.batch_shape + prior.event_shape).numel()


def infer_draw_dtype(prior: Distribution) -> torch.dtype:
    """Return the dtype of the prior's draws, or float32 if it cannot be sampled."""
    # `Normalizer` reports a prior that cannot be sampled, with the parameter's name.
    with seed_globals(0), suppress(RuntimeError):
        if not isinstance(prior, RestrictedPrior):
            return prior.sample(torch.Size([1])).dtype
    return torch.float32


def is_promoted(part: Distribution) -> bool:
    """Return whether `parse_prior` converted this marginal from float32 to float64."""
    return getattr(part, PROMOTED_ATTRIBUTE, False)


def unwrap_prior(prior: Distribution) -> Distribution:
    """Return the distribution inside all wrappers that change only shapes or dtypes."""
    if isinstance(prior, Independent):
        return unwrap_prior(prior.base_dist)
    if isinstance(prior, OneDimPriorWrapper | PytorchReturnTypeWrapper):
        return unwrap_prior(prior.prior)
    return prior


def list_independent_parts(prior: Distribution) -> list[tuple[Distribution, int]]:
    """List the prior's independent parts, unwrapped, with the number of parameters of each."""
    inner = unwrap_prior(prior)
    if isinstance(inner, MultipleIndependent):
        return [part for marginal in inner.dists for part in list_independent_parts(marginal)]
    return [(inner, count_parameters(prior))]


def get_base_support(distribution: Distribution) -> constraints.Constraint:
    """Return the support without its wrappers, or the real line if none is declared."""
    support = get_declared_support(distribution) or constraints.real
    while isinstance(support, constraints.independent | constraints.MixtureSameFamilyConstraint):
        support = support.base_constraint
    return support


def get_inner_distributions(distribution: Distribution) -> dict[str, Distribution]:
    """Return the base or component distribution of a torch distribution, by attribute name."""
    names = ("base_dist", "_component_distribution")
    return {
        name: inner
        for name in names
        if isinstance(inner := vars(distribution).get(name), Distribution)
    }
