"""The choice between the true model and the posterior's surrogate for planning measurements."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from ..exact.refinement import refine
from ..numerics.errors import BudgetExceededError, ConvergenceError
from ..sampling.checked import MIN_DRAW_COUNT
from ..surrogates.substitution import is_expensive, select_model
from .planner import Planner
from .scenario import Scenario

logger = logging.getLogger(__name__)

#: `refine` stays within this budget if it accepts the surrogate and the weights are efficient.
_MAX_AUDIT_SOLVES = 4 * MIN_DRAW_COUNT
_LIKELIHOOD_PROBE_COUNT = 64
#: The largest sd of the log likelihood's error over the draws: a divergence of about 0.25 nats.
_MAX_LOG_LIKELIHOOD_ERROR = 0.7


def start_planning(
    planner: Planner, rows: Tensor, candidates: Tensor, count: int
) -> tuple[Planner, Scenario]:
    """Sample the scenario of the observed rows, and select the model for all later predictions.

    Args:
        planner: A planner with the true model.
        rows: The observed rows, (N, F).
        candidates: The designs to compare, (C, E).
        count: The number of draws.

    Returns:
        `planner`, or a copy with the surrogate if true solves confirm it, and the scenario.
    """
    task = planner.task
    surrogate = None if planner.posterior is None else planner.posterior.surrogate
    design = torch.cat([task.schema.split_rows(rows)[0], candidates])
    if (
        surrogate is None
        or planner.use_surrogate is False
        or not planner.task_difference.allows_surrogate
        or not (task.has_likelihood and surrogate.covers_design(design))
        or not (planner.use_surrogate or is_expensive(task, design))
    ):
        return planner, planner.sample_scenario(rows, count)
    needs_refinement = planner.needs_refinement(rows)
    scenario = (
        _sample_surrogate_scenario(planner, rows, count)
        if needs_refinement
        else planner.sample_scenario(rows, count)
    )
    if scenario is not None:
        model = select_model(task, surrogate, scenario.theta, design, force=True)
        substitute = replace(planner, task=model, use_surrogate=False)
        if model is not task and (
            not needs_refinement or _has_accurate_likelihood(substitute, planner, scenario)
        ):
            return substitute, scenario
    if scenario is None or needs_refinement:
        scenario = planner.sample_scenario(rows, count)
    return planner, scenario


def _sample_surrogate_scenario(planner: Planner, rows: Tensor, count: int) -> Scenario | None:
    """Draw from the surrogate's posterior, or return None if a short exact run rejects it.

    True solves at the surrogate's own draws cannot reveal a mode that it lacks. That run can.
    """
    arguments = (planner.network, planner.task, rows)
    try:
        with planner.stream.as_global():
            audit = refine(*arguments, MIN_DRAW_COUNT, surrogate=True, max_solves=_MAX_AUDIT_SOLVES)
            if audit.method != "surrogate":
                return None
            result = refine(*arguments, count, surrogate="only")
    except (BudgetExceededError, ConvergenceError) as error:
        logger.info("No surrogate is used: %s", error)
        return None
    return Scenario(rows, result.samples.cpu(), result.log_evidence)


def _has_accurate_likelihood(substitute: Planner, planner: Planner, scenario: Scenario) -> bool:
    """Return whether the models of both planners give nearly the same posterior.

    Errors that are small in each row can add up over many rows.
    """
    theta = scenario.theta[:: max(1, len(scenario.theta) // _LIKELIHOOD_PROBE_COUNT)]
    with planner.stream.as_global():
        expected = planner.task.log_likelihood(theta, scenario.rows)
        error = float((substitute.task.log_likelihood(theta, scenario.rows) - expected).std())
    if error <= _MAX_LOG_LIKELIHOOD_ERROR:
        return True
    logger.info("No surrogate is used: the error of its log likelihood has an sd of %.2g.", error)
    return False
