"""The entry point that fits a population to a table."""

import math

import pandas as pd
import torch

from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..numerics.validation import parse_count
from ..posteriors.set_posterior import SetPosterior
from ..problem.group_likelihood import GroupLikelihood
from ..problem.inverse_problem import InverseProblem
from ..problem.measurements import check_measurement_support
from .chains import Chains
from .hierarchy import Hierarchy
from .likelihood import Likelihood
from .network_fitting import fit_with_network
from .result import PopulationPosterior
from .sampler import ChainDraws, sample_chains
from .specification import Population
from .study import parse_study
from .surrogate_sampling import sample_with_surrogate

#: An R-hat of 1.01 needs an effective size of about 100 in each chain.
_MIN_DRAWS_PER_CHAIN = 125
_MIN_CHAIN_COUNT = 8
_MAX_CHAIN_COUNT = 128
_MAX_DRAW_ELEMENTS = 1 << 30


@torch.no_grad()
@use_worker_threads()
def fit_population(
    population: Population,
    data: pd.DataFrame,
    group: str,
    posterior: SetPosterior | None = None,
    *,
    num_samples: int = 4000,
    num_workers: int = 1,
    seed: int | None = None,
) -> PopulationPosterior:
    """Sample the joint posterior of a population and of its groups.

    Independent Markov chains are tempered from the prior. They need no gradients, and each call of
    the model moves all groups of all chains. They run until the population's parameters have an
    R-hat of at most 1.01 and an effective sample size of at least half of `num_samples`, and the
    groups' parameters an R-hat of at most 1.03.

    If the task has a likelihood, the result is exact. Otherwise each group's likelihood comes from
    the network `posterior`. Its error is then estimated from 25 to 100 simulations for each group,
    and is either corrected or causes a `ValueError`.

    Args:
        population: The `Population`.
        data: The rows of all groups, with the task's columns, the group column and the covariates.
        group: The name of the column that labels each row's group.
        posterior: A network that was trained on single groups, under a prior that covers all of
            them. It is required if the task has no likelihood. Otherwise its surrogate replaces
            most solves, if they take over 2 ms each, and the result remains exact.
        num_samples: The number of draws, at least 1,000. It is rounded up so that the chains, of
            which there is one for every 125 draws and at most 128, have equal length.
        num_workers: The number of processes that share the solves of a task with a likelihood, or
            -1 for one on each core.
        seed: The random seed. None uses the global generators.

    Returns:
        The draws and their convergence diagnostics.

    Raises:
        ConvergenceError: If the chains still disagree at the sampler's largest effort.
        TypeError: If `population`, `data` or `posterior` has another type.
        ValueError: If a column is missing, a row is invalid, there is only one group, a covariate
            is missing or varies within a group, or `posterior` has other parameters or columns.
            Without a likelihood, also if `posterior` is None, does not cover the groups, or is too
            inaccurate.

    Examples:
        >>> import pandas as pd
        >>> from torch.distributions import HalfNormal
        >>> from sbi_cfmtr import Population, fit_population
        >>> data = pd.DataFrame({"site": list("ABC"), "e": 0.2, "d": [0.41, 0.52, 0.47]})
        >>> population = Population(task, {"m": HalfNormal(0.1)})
        >>> result = fit_population(population, data, "site", num_samples=1000, seed=0)
        >>> result.samples.shape, result.sd_samples.shape, result.group_samples.shape
        (torch.Size([1000, 1]), torch.Size([1000, 1]), torch.Size([1000, 3, 1]))
    """
    if not isinstance(population, Population) or not isinstance(data, pd.DataFrame):
        raise TypeError(
            "fit_population takes a Population, then a DataFrame; got "
            f"{type(population).__name__} and {type(data).__name__}."
        )
    task = population.task
    _check_posterior(task, posterior)
    study = parse_study(population, data, group)
    max_count = _MAX_DRAW_ELEMENTS // (len(study.groups) * len(population.varying_names))
    min_count = _MIN_CHAIN_COUNT * _MIN_DRAWS_PER_CHAIN
    sample_count = parse_count(num_samples, "num_samples", min_count, max(max_count, min_count))
    chain_count = min(sample_count // _MIN_DRAWS_PER_CHAIN, _MAX_CHAIN_COUNT)
    stream = RandomStream(seed)
    hierarchy = Hierarchy(population, study.covariates)
    labels = study.sets.labels
    draw_count = math.ceil(sample_count / chain_count)

    def create_chains(likelihood: Likelihood, prior: Hierarchy = hierarchy) -> Chains:
        return Chains(prior, study.covariates, likelihood, labels, chain_count, stream)

    def sample_draws(prior: Hierarchy, likelihood: Likelihood) -> ChainDraws:
        with stream.as_global():
            return sample_chains(create_chains(likelihood, prior), draw_count, labels)

    if posterior is not None and not task.has_likelihood:
        return fit_with_network(hierarchy, study, posterior, sample_draws, stream)
    check_measurement_support(task.schema, task.observation_model, study.sets)
    likelihood = GroupLikelihood(task, study.sets)
    draws = None
    with likelihood.use_workers(num_workers):
        if posterior is not None and posterior.surrogate is not None:
            with stream.as_global():
                draws = sample_with_surrogate(
                    population,
                    study.sets,
                    posterior.surrogate,
                    likelihood,
                    create_chains,
                    draw_count,
                )
        draws = draws or sample_draws(hierarchy, likelihood)
    return PopulationPosterior(hierarchy, study, draws, likelihood)


def _check_posterior(task: InverseProblem, posterior: SetPosterior | None) -> None:
    if isinstance(posterior, SetPosterior):
        task.schema.check_same_names(posterior.schema)
    elif posterior is not None:
        raise TypeError(
            "posterior must be a trained network, from `build_posterior` or `load_posterior`; got "
            f"{type(posterior).__name__}."
        )
    elif not task.has_likelihood:
        raise ValueError(
            "This task has a stochastic `simulator` and so no likelihood. Train a network on it "
            "with `FMPE_Transformer.from_task`, under a prior that covers all groups, and pass it "
            "as `posterior`."
        )
