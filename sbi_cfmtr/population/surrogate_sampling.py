"""Exact sampling in which a trained surrogate replaces most solves of an expensive model.

This is the surrogate transition method of Liu (2001, section 9.4.3).
"""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.errors import EmptySupportError
from ..numerics.random import RandomStream
from ..priors.comparison import PriorRelation, compare_priors
from ..problem.group_likelihood import GroupLikelihood
from ..surrogates.forward_surrogate import ForwardSurrogate
from ..surrogates.substitution import select_model
from ..surrogates.validity import check_prior_conflict, check_training_error
from .chains import Chains
from .corrected_likelihood import CorrectedLikelihood
from .kernel import PopulationKernel
from .likelihood import Likelihood
from .quadratic import count_regression_points
from .sampler import ChainDraws, create_kernel, describe_failure, sample_until_converged
from .specification import Population
from .warmup import adapt_kernel, warm_up_chains

logger = logging.getLogger(__name__)

_PROBE_COUNT = 16
_SWEEPS_PER_TRANSITION = 3
#: After this many transitions, the true model tests new draws from the population.
_SEARCH_INTERVAL = 4
_PILOT_TRANSITION_COUNT = 8
_MIN_ACCEPTANCE_RATE = 0.4
_MAX_THINNING_WITHOUT_PROGRESS = 2


def sample_with_surrogate(
    population: Population,
    sets: Sets,
    surrogate: ForwardSurrogate,
    exact: Likelihood,
    create_chains: Callable[[Likelihood], Chains],
    draw_count: int,
) -> ChainDraws | None:
    """Return draws under the likelihood `exact`, or None if `surrogate` does not help.

    Args:
        population: The population, whose task has a likelihood.
        sets: The rows of each group.
        surrogate: The learned model of the task's `forward`.
        exact: The likelihood under the true model.
        create_chains: Starts chains under a likelihood.
        draw_count: The number of draws from each chain.
    """
    approximation = _create_approximation(population, sets, surrogate)
    if approximation is None:
        return None
    try:
        chains = create_chains(approximation)
    except EmptySupportError:
        return None
    with create_kernel(chains) as kernel:
        warm_up_chains(chains, kernel)
        theta = chains.compute_theta().flatten(0, 1)
        reason = check_prior_conflict(surrogate.normalizer.to_normal(theta))
        if reason is None:
            corrected = _correct_likelihood(chains, kernel, approximation, exact)
            adapt_kernel(chains, kernel)
            transition = _SurrogateTransition(chains, kernel, corrected, exact)
            reason = transition.check_pilot_run()
        if reason is None:
            draws = sample_until_converged(
                chains, transition.run, draw_count, _MAX_THINNING_WITHOUT_PROGRESS
            )
            if (reason := describe_failure(draws, sets.labels)) is None:
                return draws
    logger.info("No surrogate is used: %s.", reason)
    return None


def _create_approximation(
    population: Population, sets: Sets, surrogate: ForwardSurrogate
) -> Likelihood | None:
    """Return the likelihood under `surrogate`, if it is accurate and the model is expensive."""
    task = population.task
    design = task.schema.split_rows(sets.rows)[0]
    if (
        compare_priors(surrogate.normalizer, task.normalizer) is PriorRelation.UNCOVERED
        or task.normalizer.is_fixed[population.varying_indices].any()
        or not surrogate.covers_design(design)
        or check_training_error(surrogate.measure_error(task))
    ):
        logger.info("No surrogate is used: it does not cover the groups' priors and designs.")
        return None
    theta = task.normalizer.sample_theta(_PROBE_COUNT, RandomStream(0))
    largest = task.schema.split_rows(sets.to_padded(sets.row_counts.argmax()[None]))[0]
    substitute = select_model(task, surrogate, theta, largest[0])
    return None if substitute is task else GroupLikelihood(substitute, sets)


def _evaluate_all(likelihood: Likelihood, theta: Tensor) -> Tensor:
    return likelihood(theta, torch.ones(theta.shape[:2], dtype=torch.bool))


def _correct_likelihood(
    chains: Chains, kernel: PopulationKernel, approximation: Likelihood, exact: Likelihood
) -> Likelihood:
    """Give `chains` a likelihood that is nearer to `exact`, since the groups' errors add up."""
    chain_count, _, dim = chains.compute_theta().shape
    snapshots = []
    for _ in range(math.ceil(count_regression_points(dim) / chain_count)):
        kernel.run_reversible_sweeps(_SWEEPS_PER_TRANSITION)
        snapshots.append((chains.compute_theta(), chains.groups.log_likelihood))
    theta, log_likelihood = map(torch.cat, zip(*snapshots, strict=True))
    corrected = CorrectedLikelihood(
        approximation, theta, _evaluate_all(exact, theta) - log_likelihood
    )
    chains.set_likelihood(corrected, _evaluate_all(corrected, chains.compute_theta()))
    return corrected


class _SurrogateTransition:
    """Several sweeps under `approximation`, which one solve for each group accepts or rejects."""

    def __init__(
        self, chains: Chains, kernel: PopulationKernel, approximation: Likelihood, exact: Likelihood
    ) -> None:
        self._chains = chains
        self._kernel = kernel
        self._approximation = approximation
        self._exact = exact
        self._log_likelihood = _evaluate_all(exact, chains.compute_theta())
        self._count = 0

    def check_pilot_run(self) -> str | None:
        """Run some transitions, and return the reason to stop using the surrogate, or None."""
        rate = torch.stack([self.run() for _ in range(_PILOT_TRANSITION_COUNT)]).double().mean()
        if rate < _MIN_ACCEPTANCE_RATE:
            return f"the true model accepts {rate:.0%} of its moves"
        if not self._log_likelihood.isfinite().all():
            return "the true model fails at a chain's state"
        return None

    def run(self) -> Tensor:
        """Run one transition, and return which chains have accepted it, (C,)."""
        chains = self._chains
        point, groups = chains.point, chains.groups
        self._kernel.run_reversible_sweeps(_SWEEPS_PER_TRANSITION)
        log_likelihood = _evaluate_all(self._exact, chains.compute_theta())
        log_ratio = (log_likelihood - chains.groups.log_likelihood).sum(1, keepdim=True)
        log_ratio -= (self._log_likelihood - groups.log_likelihood).sum(1, keepdim=True)
        is_accepted = chains.sample_thresholds(log_ratio.shape) < log_ratio
        chains.replace_state(~is_accepted, point, groups)
        self._log_likelihood = log_likelihood.where(is_accepted, self._log_likelihood)
        self._count += 1
        if self._count % _SEARCH_INTERVAL == 0:
            self._search_with_true_model()
        return is_accepted[:, 0]

    def _search_with_true_model(self) -> None:
        """Look for modes that the surrogate lacks. A chain that finds one fails the R-hat check."""
        chains = self._chains
        chains.set_likelihood(self._exact, self._log_likelihood)
        self._kernel.groups.move_by_prior()
        self._log_likelihood = chains.groups.log_likelihood
        approximate = _evaluate_all(self._approximation, chains.compute_theta())
        chains.set_likelihood(self._approximation, approximate)
