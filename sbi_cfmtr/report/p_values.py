"""The goodness of fit of the model to each set of a table."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..diagnostics.data_tree import select_leading_draws
from ..diagnostics.misspecification import compute_likelihood_p_value, compute_residual_p_values
from ..exact.result import ExactPosterior
from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import Predictive, create_predictive
from .estimates import Estimates

#: The likelihood test replicates the set this many times, with at most one draw for each.
_REPLICATE_COUNT = 1000
#: The number of true solves that the diagnostics add to a refinement with a surrogate.
_SHARED_SOLVE_COUNT = 200
#: Sets share a call of the model up to this many of their rows.
_MAX_ROWS_PER_CALL = 128


def solve_leading_draws(
    task: InverseProblem, result: ExactPosterior, stream: RandomStream
) -> Predictive:
    """Solve the few draws that all diagnostics of an expensive model share."""
    theta = select_leading_draws(result.samples.cpu(), _SHARED_SOLVE_COUNT)
    design = task.schema.split_rows(result.problem.x_o.cpu())[0]
    return create_predictive(task, theta, design, stream)


def compute_p_values(
    posterior: SetPosterior | None,
    task: InverseProblem,
    estimates: Estimates,
    stream: RandomStream,
    *,
    surrogate: bool | None,
) -> Tensor:
    """Return the smaller p-value of the residual test and, if refined, the likelihood test.

    The residual test needs a `posterior` with the task's prior, and is skipped for None. For a set
    outside the training range, only the likelihood test has any power.
    """
    p_values = torch.ones(len(estimates.sets))
    if posterior is not None:
        p_values = compute_residual_p_values(
            posterior, task, estimates.sets, stream, surrogate=surrogate
        )
    if estimates.predictives:
        pairs = zip(estimates.exact, estimates.predictives, strict=True)
        return p_values.minimum(torch.tensor([compute_shared_p_value(*pair) for pair in pairs]))
    if estimates.exact:
        for index, predictive in _solve_draws(task, estimates, stream):
            p_value = compute_likelihood_p_value(predictive, estimates.exact[index].problem.x_o)
            p_values[index] = p_values[index].clamp(max=p_value)
    return p_values


def compute_shared_p_value(result: ExactPosterior, predictive: Predictive) -> float:
    """Apply the likelihood test to few draws, with enough replicates to resolve small p-values."""
    replicates_per_draw = math.ceil(_REPLICATE_COUNT / len(predictive.theta))
    return compute_likelihood_p_value(predictive, result.problem.x_o, replicates_per_draw)


def _solve_draws(
    task: InverseProblem, estimates: Estimates, stream: RandomStream
) -> Iterator[tuple[int, Predictive]]:
    """Yield the index of each set, and the predictions of its first draws."""
    draws = estimates.samples[:_REPLICATE_COUNT].transpose(0, 1)
    draw_count = draws.shape[1]
    max_set_count = max(1, task.batch_size // draw_count)
    for indices, x in estimates.sets.batch_by_row_count(_MAX_ROWS_PER_CALL, max_set_count):
        designs = task.schema.split_rows(x.cpu())[0].repeat_interleave(draw_count, 0)
        shared = create_predictive(task, draws[indices].flatten(0, 1), designs, stream)
        parts = (values.split(draw_count) for values in (shared.theta, designs, shared.values))
        for index, theta, design, values in zip(indices.tolist(), *parts, strict=True):
            yield index, replace(shared, theta=theta, design=design, values=values)
