"""Estimators of a measurement's expected information gain, I(θ; y), from draws of θ."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..observation.density import compute_log_prob
from ..posteriors.set_posterior import SetPosterior
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import create_predictive
from .scenario import Scenario

MIN_VALID_DRAW_COUNT = 64
_MIN_OUTCOME_COUNT = 32
#: The numbers of draws for each outcome that is evaluated. Only one column can be stratified.
_DRAWS_PER_STRATIFIED_OUTCOME = 64
_DRAWS_PER_OUTCOME = 32
#: This many cells of the table of likelihoods fit in the CPU's cache.
_CELLS_PER_BLOCK = 1 << 19
_ROWS_PER_CALL = 1 << 18
#: Below this magnitude of the outcomes, float32 resolves the terms of a count's log probability.
_MAX_FLOAT32_OUTCOME = 1e3
#: Without this lower bound, most of the time would be spent on subnormal numbers.
_MIN_LOG_WEIGHT = -40
#: The z-score of a sign correlation above which two rows count as dependent.
_DEPENDENCE_THRESHOLD = 5.5


class GainEstimate(NamedTuple):
    """The estimate for one candidate. The defaults represent one at which the model fails.

    Attributes:
        gain: The expected information gain, in nats.
        standard_error: Its Monte Carlo standard error.
        self_weight: The expected weight that an outcome gives to the draw that generated it. A
            value near 1 means that there are too few draws.
        bias: For a gain about chosen parameters, the size of the error due to dependence that the
            draws do not resolve. It is included in `standard_error`, but does not average out.
    """

    gain: float = math.nan
    standard_error: float = math.nan
    self_weight: float = 0.0
    bias: float = 0.0


def estimate_gain_from_likelihood(
    task: InverseProblem, theta: Tensor, candidate: Tensor, prediction: Tensor, seed: int
) -> GainEstimate:
    """Estimate the mean, over outcomes y, of the divergence by which y reweights the draws.

    Every draw generates an outcome, but each divergence costs M likelihoods. So it is evaluated
    at only one outcome in each stratum of their order.

    Args:
        task: A task with a likelihood.
        theta: The draws, (M, D). Those at which the model fails are omitted.
        candidate: The design of the measurement, (E,).
        prediction: Their predictions at `candidate`, (M, V).
        seed: The seed of the noise. One seed for all candidates makes their differences precise.
    """
    is_valid = prediction.isfinite().all(1)
    if not is_valid.all():
        theta = theta[is_valid]
        prediction = prediction[is_valid]
    draw_count, column_count = prediction.shape
    if draw_count < MIN_VALID_DRAW_COUNT:
        return GainEstimate()
    stream = RandomStream(seed)
    design = candidate[None]
    with stream.as_global():
        outcomes = task.sample_measurements(prediction[:, None], theta, design)
        outcomes = _select_outcomes(outcomes, stream)
        dtype = prediction.dtype if outcomes.abs().max() < _MAX_FLOAT32_OUTCOME else torch.float64
        # torch vectorizes if the draws are adjacent in memory, rather than the few columns.
        column_major = prediction.T.to(dtype).contiguous().T
        distribution = task.observation_model(column_major[:, None], theta.to(dtype), design)
    blocks = outcomes.to(dtype).split(max(1, _CELLS_PER_BLOCK // (draw_count * column_count)))
    statistics = [
        _compute_weight_statistics(compute_log_prob(distribution, block).flatten(2))
        for block in blocks
    ]
    entropy, self_weights = torch.cat(statistics, 1)
    # Differences between neighbors estimate the variance within strata.
    variance = entropy.diff().square().mean() / 2 / len(outcomes) + entropy.var() / draw_count
    self_weight = float(self_weights.mean())
    bias = (self_weight - 1 / draw_count) / 2  # The first-order bias due to finite draws.
    gain = math.log(draw_count) - float(entropy.mean()) + bias
    return GainEstimate(max(gain, 0.0), math.sqrt(variance + bias**2 / 4), self_weight)


def _select_outcomes(outcomes: Tensor, stream: RandomStream) -> Tensor:
    """Select one of the (M, 1, V) outcomes in each of n equal strata: -> (n, 1, 1, V)."""
    draw_count, _, column_count = outcomes.shape
    # Multivariate outcomes cannot be sorted. They use the same draws for all candidates instead,
    # which reduces the variance of the differences.
    stratum_size = _DRAWS_PER_OUTCOME
    if column_count == 1:
        stratum_size = _DRAWS_PER_STRATIFIED_OUTCOME
        outcomes = torch.from_numpy(np.sort(outcomes.numpy(), 0))
    count = max(_MIN_OUTCOME_COUNT, draw_count // stratum_size)
    offsets = torch.rand(count, generator=stream.generator)
    indices = ((torch.arange(count) + offsets) * (draw_count / count)).long()
    return outcomes[indices.clamp(max=draw_count - 1), None]


def _compute_weight_statistics(cell_log_probs: Tensor) -> Tensor:
    """Compute the entropy and the sum of squares of the draws' normalized weights, from the log
    likelihoods of the cells of n outcomes: (n, M, V) -> (2, n)."""
    first_column, *other_columns = cell_log_probs.unbind(2)
    log_weights = sum(other_columns, first_column).nan_to_num_(-torch.inf)
    log_weights.sub_(log_weights.amax(1, keepdim=True)).clamp_(min=_MIN_LOG_WEIGHT)
    weights = (log_weights / math.log(2)).exp2_()  # Several times as fast as exp on some CPUs.
    total = weights.sum(1)
    entropy = total.log() - log_weights.mul_(weights).sum(1) / total
    return torch.stack([entropy, (weights.norm(dim=1) / total).square()])


def estimate_gains_from_density(
    posterior: SetPosterior,
    task: InverseProblem,
    scenario: Scenario,
    candidates: Tensor,
    seed: int,
) -> list[GainEstimate]:
    """Estimate E[log q(θ | rows, y) - log q(θ | rows)], Barber and Agakov's lower bound.

    Args:
        posterior: The network q.
        task: The task that simulates the outcomes y, with or without a likelihood.
        scenario: The rows and their draws. If it has a log evidence, the exact density replaces
            q(θ | rows), whose error would add to the gain.
        candidates: The designs, (C, E).
        seed: The seed of the simulations, which is the same for all candidates.
    """
    rows, theta, log_evidence = scenario
    z = posterior.normalizer.to_normal(theta).to(posterior.compute_device, torch.float32)
    if not len(rows):
        log_prob_before = posterior.normalizer.compute_log_prior(z)
    elif log_evidence is None:
        log_prob_before = posterior.create_flow(Sets.from_padded(rows[None])).log_prob(z[None])[0]
    else:
        with RandomStream(seed).as_global():
            log_ratio = task.log_likelihood(theta, rows) - log_evidence
        log_prob_before = posterior.normalizer.compute_log_prior(z) + log_ratio.to(z)
    estimates = []
    for candidate in candidates:
        new_rows = simulate_next_rows(task, theta, rows, candidate, RandomStream(seed))
        x = torch.cat([rows.expand(len(theta), -1, -1), new_rows[:, None]], 1).to(z.device)
        is_valid = x[:, -1].isfinite().all(1)
        if is_valid.sum() < _MIN_OUTCOME_COUNT:
            estimates.append(GainEstimate())
            continue
        flow = posterior.create_flow(Sets.from_padded(x[is_valid]))
        differences = flow.log_prob(z[is_valid, None])[:, 0] - log_prob_before[is_valid]
        differences = differences[differences.isfinite()]
        standard_error = float(differences.std()) / math.sqrt(len(differences))
        estimates.append(GainEstimate(max(float(differences.mean()), 0.0), standard_error))
    return estimates


def simulate_next_rows(
    task: InverseProblem, theta: Tensor, rows: Tensor, candidate: Tensor, stream: RandomStream
) -> Tensor:
    """Simulate the row at an (E,) `candidate`, after (N, F) `rows`, for each θ: -> (M, F)."""
    with stream.as_global():
        return task.simulate(theta, append_design(task, rows, candidate))[:, -1]


def append_design(task: InverseProblem, rows: Tensor, candidate: Tensor) -> Tensor:
    """Return the design of (N, F) `rows`, followed by an (E,) `candidate`: -> (N + 1, E)."""
    design, _ = task.schema.split_rows(rows)
    return torch.cat([design, candidate[None]])


def check_conditional_independence(
    task: InverseProblem, theta: Tensor, design: Tensor, stream: RandomStream
) -> None:
    """Check that a simulator's last row is independent of its other rows, given θ.

    Otherwise a new row could only be simulated jointly with the observed ones, which are fixed.

    Raises:
        ValueError: If the differences of two simulations are correlated between rows.
    """
    theta = theta[: max(MIN_VALID_DRAW_COUNT, _ROWS_PER_CALL // len(design))]
    first, second = (create_predictive(task, theta, design, stream).sample() for _ in range(2))
    signs = (first - second).sign().nan_to_num(0.0)
    products = signs[:, :-1] * signs[:, -1:]
    if (products.sum(0).abs() > _DEPENDENCE_THRESHOLD * products.abs().sum(0).sqrt()).any():
        raise ValueError(
            "The simulator's rows are not independent given theta, so a new measurement cannot be "
            "simulated separately from those in x_o. Make their common random input a parameter."
        )
