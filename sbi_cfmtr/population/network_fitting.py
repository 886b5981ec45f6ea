"""The fit of a population whose likelihood only a trained network knows."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from .hierarchy import Hierarchy
from .likelihood import Likelihood
from .network_checks import (
    check_group_draws,
    check_network_error,
    check_prior_tails,
    check_separate_posteriors,
    check_training_prior,
    check_training_range,
)
from .network_error import estimate_network_error
from .network_likelihood import NetworkLikelihood
from .result import PopulationPosterior
from .sampler import ChainDraws
from .study import Study

logger = logging.getLogger(__name__)

_CHECKED_DRAW_COUNT = 64
#: A bias is corrected if it exceeds this many posterior sds, and this many standard errors.
_NEGLIGIBLE_BIAS = 0.3
_NEGLIGIBLE_BIAS_ERRORS = 2.0
#: The simulations stop early once every bias plus its standard error is at most this.
_MAX_BIAS_BOUND = 0.45


class _CorrectedHierarchy(Hierarchy):
    """A hierarchy whose log prior cancels an error of the log likelihood with `gradient`, (P,)."""

    def __init__(self, hierarchy: Hierarchy, study: Study, gradient: Tensor) -> None:
        super().__init__(hierarchy.population, study.covariates)
        self._gradient = gradient

    def compute_log_prior(self, z: Tensor) -> Tensor:
        return super().compute_log_prior(z) - z @ self._gradient


def fit_with_network(
    hierarchy: Hierarchy,
    study: Study,
    posterior: SetPosterior,
    sample_draws: Callable[[Hierarchy, Likelihood], ChainDraws],
    stream: RandomStream,
) -> PopulationPosterior:
    """Sample with the network's likelihood, estimate its error, and correct the bias.

    Args:
        hierarchy: The prior.
        study: The groups.
        posterior: A network with the task's parameters and columns.
        sample_draws: Runs the chains.
        stream: The source of random numbers.

    Raises:
        ValueError: If a check of `network_checks` fails.
    """
    check_training_prior(hierarchy.population, posterior.normalizer)
    check_training_range(posterior, study.sets)
    likelihood = NetworkLikelihood(posterior, study.sets, stream)
    check_separate_posteriors(likelihood, study.sets)
    draws = sample_draws(hierarchy, likelihood)
    _check_draws(hierarchy, study, likelihood, draws)
    z = draws.z.flatten(0, 1)
    for error in estimate_network_error(hierarchy, study, posterior, z, stream):
        logger.debug("The network's error is %s.", error)
        check_network_error(error, hierarchy.coordinate_names, len(study.groups))
        if (error.bias.abs() + error.bias_error).max() <= _MAX_BIAS_BOUND:
            break
    likelihood.add_solves(error.simulation_count)
    tolerance = (_NEGLIGIBLE_BIAS_ERRORS * error.bias_error).clamp(min=_NEGLIGIBLE_BIAS)
    if (error.bias.abs() > tolerance).any():
        logger.info("A bias of %.2f posterior sds is corrected.", error.bias.abs().max())
        draws = sample_draws(_CorrectedHierarchy(hierarchy, study, error.gradient), likelihood)
        _check_draws(hierarchy, study, likelihood, draws)
    return PopulationPosterior(hierarchy, study, draws, likelihood, is_exact=False)


def _check_draws(
    hierarchy: Hierarchy, study: Study, likelihood: NetworkLikelihood, draws: ChainDraws
) -> None:
    """Check evenly spaced draws of the groups' parameters against the network."""
    z = draws.z.flatten(0, 1)
    indices = torch.linspace(0, len(z) - 1, _CHECKED_DRAW_COUNT).long()
    values = (draws.offsets.flatten(0, 1)[indices] + draws.origin).transpose(0, 1)
    theta = hierarchy.to_group_theta(hierarchy.to_parameters(z[indices]).typical, values)
    check_prior_tails(hierarchy.population, likelihood, theta)
    check_group_draws(likelihood, study.sets, theta)
