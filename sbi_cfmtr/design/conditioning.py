"""The update of exact posterior draws with one more row, by tempering only its likelihood."""

from functools import partial

import torch
from torch import Tensor

from ..numerics.errors import ConvergenceError
from ..numerics.random import RandomStream
from ..numerics.statistics import compute_log_mean
from ..problem.inverse_problem import InverseProblem
from ..sampling.kernels import EnsembleKernel
from ..sampling.particles import Particles
from ..sampling.smc import select_next_beta
from ..sampling.target import Target
from .scenario import Scenario

_MAX_TEMPERATURES = 200
_MAX_COMPONENTS = 8
_MAX_EXCESS_VARIANCE = 1.0
#: At this excess variance, nearly all copies of a resampled draw have moved apart.
_MAX_DISTINCT_EXCESS_VARIANCE = 0.02
_MAX_MOVES = 30
_CELLS_PER_CALL = 1 << 20


def condition_on_row(
    task: InverseProblem,
    scenario: Scenario,
    row: Tensor,
    count: int,
    basis: Tensor | None,
    stream: RandomStream,
    *,
    needs_distinct_draws: bool,
) -> Scenario:
    """Return the scenario with an (F,) `row` added, by reweighting and moving its exact draws.

    The row is simulated from one of the draws, so they cover every mode of the new posterior,
    and no new search for modes is needed.

    Args:
        task: A task with a likelihood.
        scenario: The rows so far, with exact draws.
        row: The additional row.
        count: The minimum number of draws to return.
        basis: For a field, the directions of z in which the Markov kernel is fitted, (D, rank).
        stream: The source of random numbers.
        needs_distinct_draws: Whether to continue the last moves until few draws are repeated.

    Raises:
        ConvergenceError: If tempering needs more than `_MAX_TEMPERATURES` steps.
    """
    assert scenario.log_evidence is not None
    log_evidence = scenario.log_evidence
    rows = torch.cat([scenario.rows, row[None]])
    dtype = torch.promote_types(scenario.theta.dtype, task.dtype)
    theta = scenario.theta.to(dtype)
    z = task.normalizer.to_normal(theta.double(), stream)[None]
    create_target = partial(Target, task.normalizer, stream=stream, dtype=dtype, basis=basis)
    log_likelihood = partial(_compute_tempered_log_likelihood, task, rows)
    beta = 0.0
    target = create_target(partial(log_likelihood, beta))
    for _ in range(_MAX_TEMPERATURES):
        with stream.as_global():
            parts = _split_log_likelihood(task, rows, theta)
        earlier_log_likelihood, added_log_likelihood = (part[None] for part in parts)
        log_prior = target.compute_log_prior(z)
        # To select the step, the posterior of the earlier rows is used as the prior.
        log_posterior = log_prior + earlier_log_likelihood
        next_beta = select_next_beta(
            Particles(target, z, log_posterior, added_log_likelihood, beta)
        )
        log_weights = (next_beta - beta) * added_log_likelihood
        log_evidence += float(compute_log_mean(log_weights))
        beta = next_beta
        target = create_target(partial(log_likelihood, beta))
        particles = Particles(
            target, z, log_prior, earlier_log_likelihood + beta * added_log_likelihood
        )
        # The kernel splits the particles into halves, so their number must be even.
        particles = particles.resample(log_weights, count + count % 2)
        kernel = EnsembleKernel(target, _MAX_COMPONENTS)
        is_strict = needs_distinct_draws and beta == 1
        max_excess_variance = _MAX_DISTINCT_EXCESS_VARIANCE if is_strict else _MAX_EXCESS_VARIANCE
        particles.decorrelate(kernel, max_excess_variance, _MAX_MOVES)
        z = particles.z
        theta = target.to_theta(z[0], dtype)
        if beta == 1:
            order = torch.randperm(len(theta), generator=stream.generator)
            return Scenario(rows, theta[order], log_evidence)
    raise ConvergenceError(
        f"Tempering a simulated measurement took more than {_MAX_TEMPERATURES} steps. Check that "
        "the noise scale is not near zero."
    )


def _split_log_likelihood(
    task: InverseProblem, rows: Tensor, theta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log likelihood of all rows but the last, and of the last, from one solve."""
    values = []
    for batch in theta.split(max(1, _CELLS_PER_CALL // len(rows))):
        by_row = task.compute_cell_log_likelihood(batch, rows.to(batch.device)).double().sum(2)
        values.append(torch.stack([by_row[:, :-1].sum(1), by_row[:, -1]]))
    earlier_log_likelihood, added_log_likelihood = torch.cat(values, 1)
    return earlier_log_likelihood, added_log_likelihood


def _compute_tempered_log_likelihood(
    task: InverseProblem, rows: Tensor, beta: float, theta: Tensor
) -> Tensor:
    earlier_log_likelihood, added_log_likelihood = _split_log_likelihood(task, rows, theta)
    return earlier_log_likelihood + beta * added_log_likelihood
