"""Detection of an edit to a task's model, by repeating stored solves within a time limit."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

import torch
from torch import Tensor

from ..parallel import WorkerFailure
from ..problem.inverse_problem import InverseProblem
from .jobs import Outcome, SimulationPool, create_probe, run_probes
from .results import SimulationBatch
from .symmetry import detect_asymmetry

MAX_COMPARISON_COUNT = 400
_MIN_COMPARISON_COUNT = 8
_TIME_LIMIT_SECONDS = 60.0
_MIN_DURATION_SECONDS = 1e-9
_MAX_GROWTH_FACTOR = 4
_MAX_EXTREME_PARAMETER_COUNT = 32
_RELATIVE_TOLERANCE = 1e-3
_ROUNDING_SPACINGS = 16
#: A difference from the store counts if it is this many times that between two new solves.
_SOLVER_ERROR_FACTOR = 4


class Comparison(Enum):
    """The result of comparing a model with stored solves."""

    UNCHANGED = auto()
    #: The stored values are reproduced, but the model succeeds where it returned NaN.
    FAILURES_FIXED = auto()
    CHANGED = auto()


def compute_tolerance(values: Tensor, fraction: float, *, ignores_offset: bool = True) -> Tensor:
    """Return `fraction` of the magnitude of each solve's columns, (B, 1, V), plus rounding.

    With `ignores_offset`, a magnitude is at most the column's range over all (B, N, V) `values`.
    """
    is_finite = values.isfinite()
    magnitude = values.where(is_finite, 0).abs().amax(1, keepdim=True)
    high = values.where(is_finite, -torch.inf).amax((0, 1))
    low = values.where(is_finite, torch.inf).amin((0, 1))
    scale = magnitude.minimum((high - low).clamp(min=0)) if ignores_offset else magnitude
    limits = torch.finfo(values.dtype)
    return fraction * scale + _ROUNDING_SPACINGS * (limits.eps * magnitude + limits.tiny)


def compare_forward(
    task: InverseProblem, stored: SimulationBatch, pool: SimulationPool
) -> Comparison:
    """Solve stored θ again: the extremes of each parameter, and then a random sample."""
    has_returned = torch.ones(len(stored), dtype=torch.bool)
    has_returned[[*stored.errors, *stored.lost]] = False
    if not has_returned.any():
        return Comparison.UNCHANGED
    stored = stored.select(has_returned)
    theta = stored.theta[:, :_MAX_EXTREME_PARAMETER_COUNT]
    extremes = torch.stack([theta.argmin(0), theta.argmax(0)], 1).flatten().tolist()
    indices = list(dict.fromkeys([*extremes, *range(len(theta))]))[:MAX_COMPARISON_COUNT]
    stored = stored.select(torch.tensor(indices))
    # The noise may have changed, and with it which predictions count as failures.
    screened = task.screen_predictions(stored.values, stored.theta, stored.designs)
    stored = replace(stored, values=screened)
    tolerances = compute_tolerance(stored.values, _RELATIVE_TOLERANCE)
    comparison = Comparison.UNCHANGED
    for selection in _iterate_slices(len(indices), pool):
        batch = stored.select(selection)
        values = _recompute_values(task, batch, pool, individually=pool.timeout is not None)
        if _has_reproducible_deviation(task, batch, values, tolerances[selection], pool):
            return Comparison.CHANGED
        if (values.isfinite() & ~batch.values.isfinite()).any():
            comparison = Comparison.FAILURES_FIXED
    return comparison


def _has_reproducible_deviation(
    task: InverseProblem,
    stored: SimulationBatch,
    values: Tensor,
    tolerances: Tensor,
    pool: SimulationPool,
) -> bool:
    """Test whether `values` deviate from `stored`, also when each θ is solved in a separate call.

    An adaptive solver's error may depend on the batch, and a failure may be transient.
    """
    deviations = _measure_deviations(stored.values, values, tolerances)
    deviation_count = int((deviations > 1).sum())
    if not deviation_count:
        return False
    indices = deviations.topk(min(deviation_count, _MIN_COMPARISON_COUNT)).indices
    stored = stored.select(indices)
    tolerances = tolerances[indices]
    individual_values = _recompute_values(task, stored, pool, individually=True)
    solver_errors = _measure_deviations(values[indices], individual_values, tolerances)
    threshold = 1 + _SOLVER_ERROR_FACTOR * solver_errors.nan_to_num(0, 0).max()
    deviations = _measure_deviations(stored.values, individual_values, tolerances)
    return bool((deviations > threshold).any())


def compare_simulator(
    task: InverseProblem,
    chunks: dict[int, SimulationBatch],
    seed: int,
    pool: SimulationPool,
    *,
    is_seeded: bool,
) -> Comparison:
    """Repeat the jobs of stored chunks with their seeds.

    If seeds do not determine the simulator's output, the stored sets are compared in
    distribution with two new ones each, which detects only large changes.

    Args:
        task: The task.
        chunks: The chunks, by the index of their first simulation.
        seed: The seed of the store.
        pool: The workers.
        is_seeded: Whether the stored jobs were seeded as this release seeds them.
    """
    jobs = []
    stored = []
    job_seed = seed if is_seeded else seed + 1
    for chunk_start, chunk in chunks.items():
        for start, stop in chunk.job_ranges if chunk.has_values else ():
            batch = chunk.select(slice(start, stop))
            jobs.append(create_probe(task, batch, job_seed, chunk_start, start))
            stored.append(batch.values)
    outcomes: list[Outcome] = []
    for selection in _iterate_slices(len(jobs), pool):
        outcomes += run_probes(pool, jobs[selection])
    if not outcomes:
        return Comparison.UNCHANGED
    del jobs[len(outcomes) :], stored[len(outcomes) :]
    expected = torch.cat(stored)
    tolerance = compute_tolerance(expected, _RELATIVE_TOLERANCE)
    first_values = torch.cat(list(map(_get_values, outcomes, stored)))
    if _are_equal(expected, first_values, tolerance):
        return Comparison.UNCHANGED
    if not is_seeded:
        jobs = [job._replace(seed=seed + 2) for job in jobs]
    second_values = torch.cat(list(map(_get_values, run_probes(pool, jobs), stored)))
    if is_seeded and _are_equal(first_values, second_values, tolerance):
        return Comparison.CHANGED
    differences = _compute_paired_signs(expected, first_values, second_values, tolerance)
    is_changed = detect_asymmetry(differences, torch.cat([job.theta for job in jobs]))
    return Comparison.CHANGED if is_changed else Comparison.UNCHANGED


def _iterate_slices(count: int, pool: SimulationPool) -> Iterator[slice]:
    """Yield growing slices of `range(count)`, while the caller's work is within the time limit."""
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    start = 0
    length = max(_MIN_COMPARISON_COUNT, pool.num_workers)
    while start < count and length >= 1:
        start_time = time.monotonic()
        yield slice(start, start + length)
        start += length
        now = time.monotonic()
        duration = max(now - start_time, _MIN_DURATION_SECONDS)
        length = int(length * min(_MAX_GROWTH_FACTOR, (deadline - now) / duration))


def _recompute_values(
    task: InverseProblem, stored: SimulationBatch, pool: SimulationPool, *, individually: bool
) -> Tensor:
    """Return the current model's values. A batch that fails is solved one θ at a time."""
    job_size = 1 if individually else math.ceil(len(stored) / pool.num_workers)
    jobs = [
        create_probe(task, stored.select(slice(start, start + job_size)), seed=1)
        for start in range(0, len(stored), job_size)
    ]
    outcomes = run_probes(pool, jobs)
    if job_size > 1 and not all(isinstance(outcome, Tensor) for outcome in outcomes):
        return _recompute_values(task, stored, pool, individually=True)
    return torch.cat(list(map(_get_values, outcomes, stored.values.split(job_size))))


def _get_values(outcome: Outcome, stored: Tensor) -> Tensor:
    """Return a job's values, or NaN for an error. A worker failure counts as a match."""
    if isinstance(outcome, Tensor) and outcome.shape == stored.shape:
        return outcome.to(stored)
    return stored if isinstance(outcome, WorkerFailure) else torch.full_like(stored, torch.nan)


def _measure_deviations(expected: Tensor, values: Tensor, tolerance: Tensor) -> Tensor:
    """Return each solve's largest error at the finite `expected` cells, in tolerances, (B,)."""
    errors = ((values - expected).abs() / tolerance).nan_to_num(torch.inf, torch.inf)
    return errors.where(expected.isfinite(), 0).amax((1, 2))


def _are_equal(expected: Tensor, values: Tensor, tolerance: Tensor) -> bool:
    has_same_failures = torch.equal(expected.isfinite(), values.isfinite())
    return has_same_failures and bool((_measure_deviations(expected, values, tolerance) <= 1).all())


def _compute_paired_signs(
    stored: Tensor, first: Tensor, second: Tensor, tolerance: Tensor
) -> Tensor:
    """Return (B, K) signs that are symmetric if the three sets have the same distribution."""
    distances = ((stored - first).abs() - (second - first).abs()).nanmean(1, keepdim=True)
    differences = torch.cat([_summarize_sets(stored) - _summarize_sets(first), distances], 1)
    signs = (differences.sign() * (differences.abs() > tolerance)).flatten(1)
    failure_signs = (stored.isfinite().sum((1, 2)) - first.isfinite().sum((1, 2))).sign()
    return torch.cat([signs, failure_signs[:, None]], 1)


def _summarize_sets(values: Tensor) -> Tensor:
    """Return each column's mean, mean absolute deviation and mean absolute step, (B, 3, V)."""
    mean = values.nanmean(1, keepdim=True)
    mean_deviation = (values - mean).abs().nanmean(1)
    mean_step = values.diff(dim=1).abs().nanmean(1)
    return torch.stack([mean[:, 0], mean_deviation, mean_step], 1)
