"""Conversion of this package's posteriors, and of sbi's, to ArviZ data."""

import torch
import xarray

from ..numerics.aliases import SetLike
from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..numerics.validation import parse_count
from ..population.result import PopulationPosterior
from ..posteriors.base import PosteriorResult
from ..problem.inverse_problem import InverseProblem
from ..sampling.checked import MAX_DRAW_ELEMENTS
from ..sbi_compat.posteriors import NeuralPosterior
from .data_tree import build_data_tree
from .draws import collect_draws
from .population_tree import build_population_tree


@torch.no_grad()
@use_worker_threads()
def to_arviz(
    posterior: PosteriorResult | NeuralPosterior | PopulationPosterior,
    x_o: SetLike | None = None,
    task: InverseProblem | None = None,
    *,
    num_samples: int = 2000,
    log_likelihood: bool = True,
    seed: int | None = None,
) -> xarray.DataTree:
    """Convert a posterior to a `DataTree` for ArviZ.

    The chains of a population and of sbi's MCMC are kept. Other draws are split into four chains,
    whose R-hat is not a diagnostic. A "/" in a name becomes "∕", and the names "chain", "draw" and
    "row" get the suffix "_", so that the tree can be stored as netCDF.

    Args:
        posterior: A `SetPosterior`, a posterior of sbi, or a result of `refine`,
            `sample_reference`, `transport.fit` or `fit_population`.
        x_o: The observed set, (N, F). By default, the set of a result, or else the posterior's
            `default_x`.
        task: The `Task` that provides the names and the predictions. By default, that of a result.
        num_samples: The number of draws, rounded so that the chains have equal length. It has no
            effect on exact draws and particles. For a population, it limits the draws of
            `posterior_predictive` and `log_likelihood`, which fall to 512 from 512 groups on.
        log_likelihood: Whether to include that group. For a population, it costs 16 to 128 solves
            for each group and draw.
        seed: The random seed. None uses the global generators.

    Returns:
        A tree with the groups `posterior`, `prior` and `observed_data`, and with the design
        columns as `constant_data`. A task adds its `derived` quantities to `posterior` and `prior`.
        It also adds `posterior_predictive`, `log_prior` and, if it has a likelihood,
        `log_likelihood`, with one value for each row, so that `arviz.loo` leaves out entire rows.
        `censoring` marks any censored measurements. The attributes of `posterior` are the
        `figures` of a result, in which `is_exact` is 0 after `refine(surrogate="only")`. Groups
        that a surrogate has predicted have the attribute `model="surrogate"`.

        A population's tree has no `prior` and `log_prior`. Its `posterior` has the rows of
        `summary`, and those of `group_summary` as `group(NAME)` with a dimension `group`. If the
        result is exact, `log_likelihood` has each group's marginal likelihood, so that `arviz.loo`
        leaves out entire groups.

    Raises:
        TypeError: If `posterior` is of none of these types.
        ValueError: If `x_o` is not the set of a result, or if the task's prior or names are not
            those of a `SetPosterior`, or if either is given with a population.

    Examples:
        >>> from sbi_cfmtr import to_arviz
        >>> data = to_arviz(posterior, x_o, task, num_samples=100, seed=0)
        >>> dict(data["posterior"].sizes)
        {'chain': 4, 'draw': 25}
        >>> list(data.children)  # doctest: +NORMALIZE_WHITESPACE
        ['posterior', 'prior', 'observed_data', 'constant_data', 'posterior_predictive',
         'log_likelihood', 'log_prior']
    """
    stream = RandomStream(seed)
    if isinstance(posterior, PopulationPosterior):
        if x_o is not None or task is not None:
            raise ValueError("A population has its own data and task. Omit x_o and task.")
        sample_count = parse_count(num_samples, "num_samples", 1, MAX_DRAW_ELEMENTS)
        return build_population_tree(
            posterior, sample_count, stream, has_log_likelihood=log_likelihood
        )
    theta, problem = collect_draws(posterior, x_o, task, num_samples, stream)
    attributes = posterior.diagnostics if isinstance(posterior, PosteriorResult) else {}
    derived = None
    if problem.task is not None:
        derived = problem.task.derived_quantities.compute_draws(theta)
        for message in derived.describe_nonfinite_values():
            emit_warning(message)
    tree = build_data_tree(theta, problem, attributes, stream, derived=derived)
    return tree if log_likelihood else tree.drop_nodes("log_likelihood", errors="ignore")
