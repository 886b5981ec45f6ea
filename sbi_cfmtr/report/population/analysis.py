"""A fitted population, with the results of all diagnostics that its report shows."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
import xarray
from torch import Tensor
from torch.distributions import Normal

from ...diagnostics.arviz_export import to_arviz
from ...diagnostics.misspecification import compute_likelihood_p_value, compute_residual_p_values
from ...diagnostics.prior_conflict import PriorComparison, compare_with_prior
from ...exact.result import ExactPosterior
from ...exact.single_set import sample_posterior
from ...numerics.random import RandomStream, derive_seed
from ...population.result import PopulationPosterior
from ...posteriors.set_posterior import SetPosterior
from ...priors import Normalizer, parse_prior
from ...problem.predictive import create_predictive
from ...sampling.importance import compute_pareto_k
from ..forecast import Forecast
from ..outcomes import capture_outcome
from ..warning_capture import CapturedWarning, capture_warnings
from .forecast import PopulationRequest, compute_population_forecast
from .predictive_check import PredictiveCheck, compare_with_replicates

_MAX_SHOWN_GROUP_COUNT = 12
_WORST_GROUP_COUNT = 4
_SMALLEST_GROUP_COUNT = 2
_CHECK_DRAW_COUNT = 1000
_GROUPS_PER_CHUNK = 256
_SEPARATE_DRAW_COUNT = 500
#: A separate fit only illustrates the shrinkage, so it is abandoned after this many solves.
_MAX_SEPARATE_SOLVE_COUNT = 1_000_000
#: Among many groups each has little influence, so leaving it out needs fewer draws.
_MAX_LOO_GROUP_DRAW_COUNT = 50_000
_MIN_LOO_DRAW_COUNT = 512
_MIN_REPLICATE_COUNT = 200
_MAX_REPLICATE_COUNT = 1000
_MAX_REPLICATED_CELL_COUNT = 4_000_000


class SeparateFits(NamedTuple):
    """The draws of B groups that are each fitted alone, (M, B, D), NaN for `failed_groups`."""

    samples: Tensor
    failed_groups: list[str]


@dataclass(frozen=True, kw_only=True)
class PopulationAnalysis:
    """The result of `analyze_population`, for G groups and K varying parameters.

    Attributes:
        result: The fit.
        summary: The table of the population's parameters.
        group_summary: That of the groups' parameters.
        tree: The ArviZ data.
        p_values: The goodness of fit of the model to each group, (G,).
        pareto_k: The Pareto k of leaving out each group, (G,). None if `tree` has no likelihood.
        shrinkage: The result of `compute_shrinkage`, (K,).
        check: The visual predictive check.
        prior_comparison: That of the task's parameters, and then of the K standard deviations.
        shown_indices: The groups that have their own panels.
        separate: The separate fits of those groups.
        forecast: The predictions at new designs, if any were requested.
        predicts_new_groups: Whether `forecast` is for groups without data.
        warnings: The warnings that sampling and the diagnostics issued.
        export_warnings: Those that concern only `tree`.
    """

    result: PopulationPosterior
    summary: pd.DataFrame
    group_summary: pd.DataFrame
    tree: xarray.DataTree
    p_values: Tensor
    pareto_k: Tensor | None
    shrinkage: Tensor
    check: PredictiveCheck
    prior_comparison: PriorComparison
    shown_indices: list[int]
    separate: SeparateFits
    forecast: Forecast | None
    predicts_new_groups: bool
    warnings: list[CapturedWarning]
    export_warnings: list[CapturedWarning]


@torch.no_grad()
def analyze_population(
    result: PopulationPosterior,
    posterior: SetPosterior | None,
    request: PopulationRequest | None,
    fit_warnings: list[CapturedWarning],
    *,
    seed: int,
    worker_count: int,
) -> PopulationAnalysis:
    """Run the diagnostics of `result`. A task without a likelihood needs its `posterior`."""
    task = result.population.task
    sets = result.study.sets
    network = None if task.has_likelihood else posterior
    stream = RandomStream(derive_seed(seed))
    with capture_warnings() as captured:
        if network is None:
            p_values = _compute_p_values(result, stream)
        else:
            # The task's prior is that of the typical values, and may be narrower than the groups.
            trained_task = task.replace_prior(network.normalizer.prior)
            p_values = compute_residual_p_values(network, trained_task, sets, stream)
        cell_count = len(sets.rows) * len(task.schema.measured)
        replicate_count = min(_MAX_REPLICATE_COUNT, _MAX_REPLICATED_CELL_COUNT // cell_count)
        replicates = result.simulate_study(
            max(replicate_count, _MIN_REPLICATE_COUNT), seed=stream.sample_seed()
        )
        summary = result.summary()
        group_summary = result.group_summary()
        shown_indices = _select_shown_groups(p_values, sets.row_counts)
        separate = _fit_separately(result, network, shown_indices, stream, worker_count)
        forecast = None
        if request is not None:
            forecast = compute_population_forecast(request, result, stream, worker_count)
    warnings = list(dict.fromkeys(fit_warnings + captured))
    with capture_warnings() as export_warnings:
        draw_count = max(_MAX_LOO_GROUP_DRAW_COUNT // len(sets), _MIN_LOO_DRAW_COUNT)
        tree = to_arviz(result, num_samples=draw_count, seed=stream.sample_seed())
    return PopulationAnalysis(
        result=result,
        summary=summary,
        group_summary=group_summary,
        tree=tree,
        p_values=p_values,
        pareto_k=_compute_pareto_k(tree),
        shrinkage=compute_shrinkage(result),
        check=compare_with_replicates(task, sets, replicates),
        prior_comparison=_compare_with_priors(result),
        shown_indices=shown_indices,
        separate=separate,
        forecast=forecast,
        predicts_new_groups=request is not None and request.new_covariates is not None,
        warnings=warnings,
        export_warnings=[warning for warning in export_warnings if warning not in warnings],
    )


def select_evenly(total_count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices below `total_count`."""
    return torch.linspace(0, total_count - 1, min(total_count, max_count)).round().long().tolist()


def thin_draws(draws: Tensor, max_count: int) -> Tensor:
    """Return up to `max_count` of `draws`, (S, ...), from all chains."""
    return draws[select_evenly(len(draws), max_count)]


def compute_shrinkage(result: PopulationPosterior) -> Tensor:
    """Compute 1 - sd(posterior means of the groups' effects) / sd(effects), (K,).

    The denominator is the root mean square over draws. Unlike the parameter for the standard
    deviation, it also describes effects that are truncated, or few.
    """
    means = []
    sums = []
    variances = []
    for chunk in _split_groups(result):
        covariates = result.study.covariates[chunk]
        centers = result.hierarchy.compute_centers(result.parameters, covariates)
        effects = (result.select_group_values(chunk) - centers).permute(1, 2, 0)
        means.append(effects.mean(0))
        sums.append(effects.sum(1))
        variances.append(effects.var(0, correction=0))
    between = torch.cat(means).var(0, correction=0)
    # A shift of all effects in one draw does not add to their spread.
    shifts = torch.stack(sums).sum(0) / len(result.groups)
    within = torch.cat(variances).mean(0) - shifts.var(0, correction=0)
    return 1 - (between / (between + within)).sqrt()


def _split_groups(result: PopulationPosterior) -> list[slice]:
    starts = range(0, len(result.groups), _GROUPS_PER_CHUNK)
    return [slice(start, start + _GROUPS_PER_CHUNK) for start in starts]


def _compute_p_values(result: PopulationPosterior, stream: RandomStream) -> Tensor:
    task = result.population.task
    sets = result.study.sets
    rows_by_group = sets.rows.split(sets.row_counts.tolist())
    p_values = []
    for chunk in _split_groups(result):
        samples = thin_draws(result.select_group_samples(chunk), _CHECK_DRAW_COUNT)
        for theta, rows in zip(samples.unbind(1), rows_by_group[chunk], strict=True):
            predictive = create_predictive(task, theta, task.schema.split_rows(rows)[0], stream)
            p_values.append(min(compute_likelihood_p_value(predictive, rows), 1.0))
    return torch.tensor(p_values, dtype=torch.float64)


def _compute_pareto_k(tree: xarray.DataTree) -> Tensor | None:
    if "log_likelihood" not in tree:
        return None
    (variable,) = tree["log_likelihood"].data_vars.values()
    log_likelihoods = torch.tensor(variable.to_numpy()).flatten(0, 1).T
    return torch.tensor(
        [compute_pareto_k(-values) for values in log_likelihoods], dtype=torch.float64
    )


def _compare_with_priors(result: PopulationPosterior) -> PriorComparison:
    population = result.population
    # A prior of only fixed values is invalid, so a standard normal follows.
    sd_prior = parse_prior([*population.sd_priors.values(), Normal(0.0, 1.0)])
    typical, sds = (
        compare_with_prior(
            normalizer, thin_draws(draws, _SEPARATE_DRAW_COUNT)[:, None], RandomStream(0)
        )
        for normalizer, draws in (
            (population.task.normalizer, result.samples),
            (Normalizer(sd_prior), torch.nn.functional.pad(result.sd_samples, (0, 1))),
        )
    )
    return PriorComparison(
        is_at_edge=torch.cat([typical.is_at_edge, sds.is_at_edge[:-1]]),
        contraction=torch.cat([typical.contraction, sds.contraction[:-1]]),
    )


def _select_shown_groups(p_values: Tensor, row_counts: Tensor) -> list[int]:
    """Return the worst fits, the smallest groups and evenly spaced others, in the table's order."""
    worst = p_values.argsort(stable=True)[:_WORST_GROUP_COUNT].tolist()
    smallest = row_counts.argsort(stable=True)[:_SMALLEST_GROUP_COUNT]
    smallest = smallest[row_counts[smallest] < row_counts.max()]
    selected = list(dict.fromkeys(worst + smallest.tolist()))[:_MAX_SHOWN_GROUP_COUNT]
    others = [index for index in range(len(p_values)) if index not in selected]
    positions = select_evenly(len(others), _MAX_SHOWN_GROUP_COUNT - len(selected))
    return sorted(selected + [others[position] for position in positions])


def _fit_separately(
    result: PopulationPosterior,
    network: SetPosterior | None,
    indices: list[int],
    stream: RandomStream,
    worker_count: int,
) -> SeparateFits:
    """Fit all parameters to each group alone: by any `network`, or else exactly."""
    task = result.population.task
    sets = result.study.sets.select_sets(
        torch.isin(torch.arange(len(result.groups)), torch.tensor(indices))
    )
    if network is not None:
        with stream.as_global():
            return SeparateFits(network.sample_batched((_SEPARATE_DRAW_COUNT,), sets).cpu(), [])
    shape = (_SEPARATE_DRAW_COUNT, len(indices), len(task.parameter_names))
    fits = SeparateFits(torch.full(shape, torch.nan, dtype=torch.float64), [])
    for position, observed in enumerate(sets.split()):
        sample = partial(
            sample_posterior,
            task,
            observed,
            _SEPARATE_DRAW_COUNT,
            seed=stream.sample_seed(),
            max_solves=_MAX_SEPARATE_SOLVE_COUNT,
            num_workers=worker_count,
        )
        if isinstance(exact := capture_outcome(sample, observed).result, ExactPosterior):
            fits.samples[:, position] = exact.samples.cpu()
        else:
            fits.failed_groups.append(result.groups[indices[position]])
    return fits
