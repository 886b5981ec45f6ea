"""Exact posteriors for one batch of sets, whose solves share the calls of the model."""

import logging
import math

import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..posteriors.base_noise import sample_base_noise
from ..posteriors.set_posterior import SetPosterior
from ..problem.group_likelihood import GroupLikelihood
from ..problem.inverse_problem import InverseProblem
from ..problem.measurements import check_measurement_support
from ..problem.observed_problem import ObservedProblem
from ..sampling.batch_checked import BatchResult, sample_batch
from ..sampling.batch_importance import FIT_DRAW_COUNT
from ..sampling.batch_target import BatchTarget
from ..sampling.target import MAX_ROUNDING_ERROR
from .result import (
    MAX_FLOAT32_LOG_LIKELIHOOD,
    MAX_ROUNDING_CHANGE,
    ExactPosterior,
    assemble_result,
    is_resolved_by_float32,
)

logger = logging.getLogger(__name__)

_COMPARISON_DRAW_COUNT = 4
#: The tolerances within which the batch's log likelihood must equal `Task.log_likelihood`.
_LOG_LIKELIHOOD_RTOL = 1e-4
_LOG_LIKELIHOOD_ATOL = 0.01


@torch.no_grad()
def refine_batch(
    posterior: SetPosterior, task: InverseProblem, sets: list[Sets], count: int, seed: int
) -> list[ExactPosterior | int]:
    """Return each set's exact posterior, or else the number of solves that were spent on it.

    The task must have the posterior's map to z. A set gets no result if it fails a check, or if
    the batch raises an error, which `refine` can then attribute to its set.
    """
    batch = Sets.concatenate(sets)
    target = BatchTarget(
        task.normalizer,
        GroupLikelihood(task, batch).evaluate_points,
        len(sets),
        stream=RandomStream(seed),
        dtype=task.dtype,
    )
    results: dict[int, ExactPosterior] = {}
    try:
        check_measurement_support(task.schema, task.observation_model, batch)
        results = _sample_posteriors(posterior, task, target, sets, count)
    except (RuntimeError, ValueError) as error:
        logger.info("The batch is abandoned: %s", error)
    return [results.get(index, int(target.solve_counts[index])) for index in range(len(sets))]


def _sample_posteriors(
    posterior: SetPosterior, task: InverseProblem, target: BatchTarget, sets: list[Sets], count: int
) -> dict[int, ExactPosterior]:
    stream = target.stream
    usable_sets = Sets.concatenate(
        [posterior.training_range.select_usable_rows(x, posterior.schema, stream) for x in sets]
    )
    has_rows = usable_sets.row_counts > 0
    if not has_rows.any():
        return {}
    target = target.select_parts(has_rows.nonzero()[:, 0])
    noise = sample_base_noise(
        torch.Size([FIT_DRAW_COUNT]), target.set_count, target.dim, stream, posterior.compute_device
    )
    z = posterior.create_flow(usable_sets.select_sets(has_rows)).sample(noise)
    z = z.nan_to_num(0.0, 0.0, 0.0).to("cpu", torch.float64)
    _check_log_likelihood(task, target, sets, z[:, :_COMPARISON_DRAW_COUNT])
    results = sample_batch(target, z, count)
    if not results:
        return {}
    set_indices = torch.tensor([result.set_index for result in results])
    target = target.select_parts(torch.searchsorted(target.set_indices, set_indices))
    return _create_results(task, target, sets, results)


def _check_log_likelihood(
    task: InverseProblem, target: BatchTarget, sets: list[Sets], z: Tensor
) -> None:
    """Compare with `task.log_likelihood`, which a subclass may override, and which pads no rows.

    Raises:
        ValueError: If the values at the (G, M, D) points `z` differ.
    """
    theta = target.to_theta(z, target.dtype)
    actual = target.compute_log_likelihood(z)
    for position, set_index in enumerate(target.set_indices.tolist()):
        is_solved = actual[position].isfinite()
        if not is_solved.any():
            continue
        with target.stream.as_global():
            expected = task.log_likelihood(theta[position, is_solved], sets[set_index])
        target.solve_counts[set_index] += len(expected)
        if not actual[position, is_solved].allclose(
            expected.to(actual), _LOG_LIKELIHOOD_RTOL, _LOG_LIKELIHOOD_ATOL
        ):
            raise ValueError("The log likelihood of a set is different within a batch.")


def _create_results(
    task: InverseProblem, target: BatchTarget, sets: list[Sets], results: list[BatchResult]
) -> dict[int, ExactPosterior]:
    """Convert the results for the sets of `target` to θ, if its dtype resolves their posteriors."""
    z = torch.stack([result.checked.z for result in results])
    probes = torch.stack([result.probes for result in results])
    rounding_errors = _measure_rounding_errors(target, probes).tolist()
    posteriors = {}
    for set_z, rounding_error, result in zip(z, rounding_errors, results, strict=True):
        if not rounding_error <= MAX_ROUNDING_ERROR:
            logger.info("float32 does not resolve the posterior of set %d.", result.set_index)
            continue
        theta = target.to_theta(set_z, torch.float64)
        rounded = target.to_theta(set_z, target.dtype)
        rows = sets[result.set_index].rows
        posteriors[result.set_index] = assemble_result(
            rounded if is_resolved_by_float32(rounded, theta, target.normalizer) else theta,
            result.checked,
            ObservedProblem(rows, task.get_prior(), task.schema, task),
            "importance",
            result.samples,
            normalizer=target.normalizer,
            rounding_error=rounding_error,
            solve_count=int(target.solve_counts[result.set_index]),
        )
    return posteriors


def _measure_rounding_errors(target: BatchTarget, z: Tensor) -> Tensor:
    """Return the error that the dtype causes in the log likelihood at (G, M, D) draws, (G,).

    It is infinite if the log likelihood is too large for float32, or changes too much between
    adjacent float32 values, as it does if the model does not compute in the dtype of θ.
    """
    if target.dtype == torch.float64:
        return z.new_zeros(len(z))
    theta = target.to_theta(z, torch.float32)
    actual, shifted, expected = (
        target.evaluate_theta(points.flatten(0, 1)).view(z.shape[:2])
        for points in (theta, theta.nextafter(theta.roll(1, 1)), target.to_theta(z, torch.float64))
    )
    is_resolved = (shifted - actual).abs().median(1).values <= MAX_ROUNDING_CHANGE
    is_resolved &= expected.abs().amax(1) <= MAX_FLOAT32_LOG_LIKELIHOOD
    return (actual - expected).square().mean(1).sqrt().where(is_resolved, math.inf)
