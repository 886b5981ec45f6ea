"""Posterior draws for one or many observed sets, with the results of all diagnostics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.sets import Sets
from ..diagnostics.misspecification import (
    find_autocorrelated_columns,
)
from ..diagnostics.observed_coverage import CoverageTest, measure_coverage
from ..diagnostics.prior_conflict import PriorComparison, compare_with_prior
from ..exact.refinement import SurrogateUse, create_surrogate_task
from ..exact.result import ExactPosterior
from ..numerics.random import RandomStream, derive_seed
from ..posteriors.set_posterior import SetPosterior
from ..posteriors.task_difference import TaskDifference
from ..priors import Normalizer
from ..problem.derived import DerivedDraws, DerivedQuantities
from ..problem.inverse_problem import InverseProblem
from ..problem.measurements import check_measurement_support
from ..problem.predictive import create_predictive
from ..tasks.task import Task
from .estimates import Estimates, collect_estimates
from .fitting import FitSettings, SetFit, fit_sets
from .forecast import Forecast
from .model_selection import ModelSelector
from .outcomes import SetOutcome
from .p_values import compute_p_values, compute_shared_p_value, solve_leading_draws
from .refinement import refine_sets
from .sensitivity import find_sensitive_quantities
from .warning_capture import (
    SURROGATE_REJECTION_PREFIX,
    CapturedWarning,
    SurrogateRejectionWarning,
    capture_warnings,
)

_MAX_RUNS_TEST_SAMPLE_COUNT = 200
_NO_DIFFERENCE = TaskDifference()
_DERIVED_PROBE_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class AnalysisSettings:
    """The settings of `analyze_sets`.

    Attributes:
        sample_count: The number of draws for each set.
        refine: Whether to compute exact posteriors, which needs a task with a likelihood.
        seed: The random seed.
        worker_count: The number of processes for refinement.
        surrogate: As for `refine`. It also applies to the predictions and the diagnostics.
    """

    sample_count: int
    refine: bool
    seed: int
    worker_count: int
    surrogate: SurrogateUse = None


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """The result of `analyze_sets` or `analyze_without_network`.

    Attributes:
        task: The task, if it is known. With `surrogate="only"`, its model is the surrogate.
        model_selector: Selects the model for further predictions. None without a task.
        schema: The task's schema if there is a task, since the network's may lack names.
        parameter_names: The names of the parameters in the summary and the figures.
        normalizer: The prior, and its map to a standard normal.
        has_network: Whether a trained network provided the draws or their proposal.
        estimates: The draws of B sets.
        derived: The task's derived quantities at those draws, (M, B, K). K is 0 without a task.
        p_values: The goodness of fit of the model to each set, (B,). None without a task.
        coverage_tests: The tests of unrefined draws. They need a task.
        autocorrelated_columns: The measured columns that fail the runs test, for a single set.
        prior_comparison: The contraction of each parameter, and whether it is at the prior's edge.
        range_violation: The error that the network raises for these sets unless it extrapolates.
        warnings: The warnings that sampling and the diagnostics issued.
        task_difference: Whether the task's prior or noise differs from that of the network.
        forecast: The predictions at new designs, if the caller has added any.
    """

    task: InverseProblem | None
    model_selector: ModelSelector | None
    schema: Schema
    parameter_names: tuple[str, ...]
    normalizer: Normalizer
    has_network: bool
    estimates: Estimates
    derived: DerivedDraws
    p_values: Tensor | None
    coverage_tests: list[CoverageTest]
    autocorrelated_columns: list[str]
    prior_comparison: PriorComparison
    range_violation: ValueError | None
    warnings: list[CapturedWarning]
    task_difference: TaskDifference = _NO_DIFFERENCE
    forecast: Forecast | None = None

    @property
    def quantity_names(self) -> tuple[str, ...]:
        """The names of the parameters, and then those of the derived quantities."""
        return self.parameter_names + self.derived.names

    @cached_property
    def prior_sensitivity(self) -> Tensor:
        """The result of `find_sensitive_quantities`, with a column for each of `quantity_names`."""
        return find_sensitive_quantities(
            self.normalizer, self.estimates.samples, self.derived.values
        )


@torch.no_grad()
def analyze_sets(
    posterior: SetPosterior,
    task: InverseProblem | None,
    sets: Sets,
    groups: pd.Index | None,
    settings: AnalysisSettings,
) -> Analysis:
    """Draw from the posterior of each of `sets`, and run the diagnostics that `task` allows.

    Raises:
        ValueError: If a measurement is impossible under the task's noise model, if the network
            rejects a set or a prior that is not refined, or if no set can be refined.
    """
    if task is not None and settings.surrogate == "only":
        task = create_surrogate_task(posterior, task)
    difference = _NO_DIFFERENCE if task is None else posterior.compare_task(task)
    if task is not None and not settings.refine:
        posterior.check_compatibility(task)
    # With "only", the task's model already is the surrogate.
    check_surrogate = False if settings.surrogate == "only" else settings.surrogate
    if not difference.allows_surrogate:
        check_surrogate = False
    model_selector = None
    if task is not None:
        surrogate = None if check_surrogate is False else posterior.surrogate
        model_selector = ModelSelector(task, surrogate, force=check_surrogate is True)
    if task is not None and task.has_likelihood:
        check_measurement_support(task.schema, task.observation_model, sets)
    normalizer = posterior.normalizer if task is None else task.normalizer
    derived_quantities = DerivedQuantities({}) if task is None else task.derived_quantities
    check_derived(derived_quantities, normalizer)
    stream = RandomStream(derive_seed(settings.seed))
    refinement_warnings: list[CapturedWarning] = []
    if settings.surrogate is True and posterior.surrogate is None:
        message = f"{SURROGATE_REJECTION_PREFIX}: the model file has none."
        refinement_warnings.append(CapturedWarning(message, SurrogateRejectionWarning))
    p_values = None
    coverage_tests = []
    with capture_warnings() as captured:
        if settings.refine and task is not None:
            outcomes = refine_sets(
                posterior,
                task,
                sets,
                sample_count=settings.sample_count,
                surrogate=settings.surrogate,
                seed=settings.seed,
                worker_count=settings.worker_count,
            )
            exact = [result for result, _ in outcomes if isinstance(result, ExactPosterior)]
            estimates = collect_estimates(sets, groups, outcomes, exact)
            if any(result.method == "surrogate" for result in exact):
                predictives = [solve_leading_draws(task, result, stream) for result in exact]
                estimates = replace(estimates, predictives=predictives)
            refinement_warnings += _collect_warnings(outcomes)
        else:
            with stream.as_global():
                samples = posterior.sample_batched((settings.sample_count,), sets).cpu()
            estimates = Estimates(sets, groups, samples)
        if task is not None:
            network = None if difference.has_other_prior else posterior
            p_values = compute_p_values(network, task, estimates, stream, surrogate=check_surrogate)
        # A sequentially trained network is valid for one observation, and so for no simulation.
        if task is not None and not settings.refine and posterior.target_observation is None:
            coverage_tests = measure_coverage(posterior, task, sets, stream)
    return Analysis(
        task=task,
        model_selector=model_selector,
        schema=posterior.schema if task is None else task.schema,
        parameter_names=posterior.parameter_names,
        normalizer=normalizer,
        has_network=True,
        estimates=estimates,
        derived=derived_quantities.compute_draws(estimates.samples),
        p_values=p_values,
        coverage_tests=coverage_tests,
        autocorrelated_columns=_apply_runs_test(model_selector, estimates, stream),
        prior_comparison=compare_with_prior(normalizer, estimates.samples, RandomStream(0)),
        range_violation=posterior.find_range_violation(estimates.sets),
        task_difference=difference,
        warnings=refinement_warnings + captured,
    )


@torch.no_grad()
def analyze_without_network(
    task: Task, sets: Sets, groups: pd.Index | None, settings: FitSettings
) -> Analysis:
    """Sample the exact posterior of each of `sets`, and run the diagnostics that need no network.

    Raises:
        StaleSolveCacheError: If the store is from another model or design.
        ValueError: If `task` has no likelihood, if a measurement is impossible under its noise
            model, or if no set can be sampled.
    """
    check_measurement_support(task.schema, task.observation_model, sets)
    check_derived(task.derived_quantities, task.normalizer)
    calls_task_plot = groups is None and hasattr(task, "plot")
    outcomes = fit_sets(task, sets, settings, calls_task_plot=calls_task_plot)
    fits = [result for result, _ in outcomes if isinstance(result, SetFit)]
    estimates = replace(
        collect_estimates(sets, groups, outcomes, [fit.exact for fit in fits]),
        predictives=[fit.predictive for fit in fits],
    )
    with capture_warnings() as captured:
        p_values = torch.tensor([min(compute_shared_p_value(*fit), 1.0) for fit in fits])
    model_selector = ModelSelector(task)
    return Analysis(
        task=task,
        model_selector=model_selector,
        schema=task.schema,
        parameter_names=task.parameter_names,
        normalizer=task.normalizer,
        has_network=False,
        estimates=estimates,
        derived=task.derived_quantities.compute_draws(estimates.samples),
        p_values=p_values,
        coverage_tests=[],
        autocorrelated_columns=_apply_runs_test(model_selector, estimates, RandomStream(0)),
        prior_comparison=compare_with_prior(task.normalizer, estimates.samples, RandomStream(0)),
        range_violation=None,
        warnings=_collect_warnings(outcomes) + captured,
    )


def check_derived(derived_quantities: DerivedQuantities, normalizer: Normalizer) -> None:
    """Evaluate a few prior draws, so that an invalid function raises its error before sampling."""
    derived_quantities.compute_draws(normalizer.sample_theta(_DERIVED_PROBE_COUNT, RandomStream(0)))


def _collect_warnings(outcomes: Sequence[SetOutcome]) -> list[CapturedWarning]:
    return [warning for outcome in outcomes for warning in outcome.warnings]


def _apply_runs_test(
    model_selector: ModelSelector | None, estimates: Estimates, stream: RandomStream
) -> list[str]:
    """Return the measured columns that fail the runs test, or none if it does not apply."""
    if model_selector is None or estimates.groups is not None:
        return []
    task = model_selector.task
    if not (task.has_likelihood and task.schema.design):
        return []
    rows = estimates.sets.rows
    predictive = estimates.get_predictive(0)
    if predictive is None:
        theta = estimates.samples[:_MAX_RUNS_TEST_SAMPLE_COUNT, 0]
        model = model_selector.select_model(theta, rows)
        predictive = create_predictive(model, theta, task.schema.split_rows(rows)[0], stream)
    return find_autocorrelated_columns(predictive, rows)
