"""Rounds that learn a surrogate where one observed set needs it."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..problem.inverse_problem import InverseProblem
from ..sampling.equilibration import REPLICATE_COUNT
from ..sampling.kernels import EnsembleKernel
from ..sampling.modes import Optima
from ..sampling.search import count_starts, search_from_prior
from ..sampling.smc import run_smc
from ..sampling.target import LogLikelihood, Target
from ..surrogates.local_surrogate import (
    ERROR_PER_MISFIT,
    LocalSurrogate,
    SolvedPoints,
    compute_misfit,
    fit_local_surrogate,
)

logger = logging.getLogger(__name__)

_MIN_ROUND_SIZE = 100
_MAX_ROUND_SIZE = 400
_POINTS_PER_PARAMETER = 16
_FIRST_ROUND_SIZE = 300
_MAX_POINT_COUNT = 3200
_ERROR_QUANTILE = 0.9
_BEST_POINT_COUNT = 30
#: A round samples the surrogate's posterior under a noise of this many times its error.
_ERROR_MARGIN = 1.5
#: The largest error, in noise sds, at which the weights are efficient enough to stop.
_TARGET_ERROR = 0.7
#: The largest error that is accepted once a round does not lower it by `_MIN_ERROR_REDUCTION`.
_MAX_ERROR = 1.0
_MIN_FINAL_BETA = 0.3
#: The rounds stop if this many of them have not lowered the error by `_MIN_ERROR_REDUCTION`.
_STALL_ROUND_COUNT = 4
_MIN_ERROR_REDUCTION = 0.7
#: An error above this is extrapolated to the last round, with this factor for each round at most.
_MIN_EXTRAPOLATED_ERROR = 10.0
_MAX_EXTRAPOLATED_FACTOR = 0.5
#: The rounds widen the prior up to this magnitude of z, since data may conflict with it.
_MAX_TAIL_DISTANCE = 4.0
#: At a local optimum, the error may be this many noise sds plus a part of the misfit.
_MAX_OPTIMUM_ERROR = 2.0
_MAX_OPTIMUM_SD = 0.5
_NEGLIGIBLE_LOG_MASS = 8.0
#: The surrogate's evaluations in one iteration of the search, and its starts, for each replicate.
_SEARCH_BUDGET = 1000
_MAX_START_COUNT = 12
_PARTICLE_COUNT = 200
_MAX_COMPONENTS = 18
_MAX_MOVES = 12


def compute_log_likelihood(
    task: InverseProblem,
    measured: Tensor,
    predictions: Tensor,
    theta: Tensor,
    design: Tensor,
) -> Tensor:
    """Compute the log likelihood, (B,), of (N, V) `measured` around (B, N, V) `predictions`."""
    return task.compute_cell_log_prob(predictions, theta, design, measured).sum((1, 2))


def find_plausible_optima(approximation: Target) -> Optima:
    """Return the local optima of a surrogate's posterior that would have mass if they fitted well.

    A mode that a surrogate's error suppresses remains such an optimum, so the model must be solved
    there.
    """
    start_count = min(count_starts(approximation, _SEARCH_BUDGET), _MAX_START_COUNT)
    optima = search_from_prior(approximation, start_count)
    log_likelihood = approximation.compute_log_likelihood(lift_optima(approximation, optima))
    log_mass = optima.log_mass.nan_to_num(-math.inf, -math.inf, -math.inf)
    possible_log_mass = log_mass - log_likelihood + log_likelihood[log_mass.argmax()]
    mask = possible_log_mass > log_mass.max() - _NEGLIGIBLE_LOG_MASS
    return Optima(optima.points[mask], optima.log_density[mask], optima.roots[mask])


def lift_optima(target: Target, optima: Optima) -> Tensor:
    """Return the points z of `optima`, (S, D), which are 0 outside the basis of `target`."""
    return target.projection.lift(
        optima.points, optima.points.new_zeros(len(optima.points), target.dim)
    )


class SurrogateRounds:
    """Alternates between true solves and fits, while the solves move from prior to posterior.

    True importance weights cannot reveal a mode that the surrogate lacks. So each round solves
    wherever the surrogate's held-out error could conceal a fit to the data: it samples the
    surrogate's posterior as if the noise were as large as that error. A model whose error does not
    fall below the noise, as with jumps or fast oscillation, gets no surrogate.

    The constructor solves the first round, at draws from a widened prior.

    Args:
        task: A task with a likelihood.
        rows: The observed set, (N, F).
        solve: The true model at its design, (B, D) -> (B, N, V).
        target: The true posterior, which supplies the random stream and counts the solves.
    """

    def __init__(
        self,
        task: InverseProblem,
        rows: Tensor,
        solve: Callable[[Tensor], Tensor],
        target: Target,
    ) -> None:
        self._task = task
        self._design, self._measured = task.schema.split_rows(rows)
        self._solve = solve
        self._target = target
        round_size = _POINTS_PER_PARAMETER * target.dim
        self._round_size = min(max(round_size, _MIN_ROUND_SIZE), _MAX_ROUND_SIZE)
        first_round_size = max(self._round_size, _FIRST_ROUND_SIZE)
        # In many dimensions, a wider prior would leave no solves where the prior's mass is.
        self._prior_scale = min(1 + 2 / target.dim, 2.0)
        z = target.sample_prior(first_round_size)
        limit = _MAX_TAIL_DISTANCE / self._prior_scale
        widened = z + (self._prior_scale - 1) * z.clamp(-limit, limit)
        is_valid = target.compute_log_prior(widened).isfinite()
        self._prior_points = self._solve_points(widened.where(is_valid[:, None], z))

    def learn_target(self) -> Target | None:
        """Return the posterior under an accurate surrogate, or None if none can be learned."""
        new_points = self._prior_points
        points = new_points.select(slice(0))
        surrogate = None
        errors: list[float] = []
        beta = 0.0
        for _ in range(1 + _MAX_POINT_COUNT // self._round_size):
            if failure := self._check_points(new_points):
                logger.info("No surrogate is used: %s.", failure)
                return None
            new_points = new_points.select(new_points.log_likelihood.isfinite())
            points = points.concatenate(new_points)
            surrogate = fit_local_surrogate(
                self._task, self._measured, points, self._design, self._target.stream, surrogate
            )
            errors.append(_summarize_errors(surrogate, points, len(new_points.z)))
            logger.info("With %d solves, the surrogate's error is %.3g.", len(points.z), errors[-1])
            remaining_count = math.ceil((_MAX_POINT_COUNT - len(points.z)) / self._round_size)
            is_last_round = (
                remaining_count <= 0
                or _has_stalled(errors, _STALL_ROUND_COUNT)
                or _is_error_unreachable(errors, remaining_count)
            )
            max_error = _MAX_ERROR if is_last_round or _has_stalled(errors, 1) else _TARGET_ERROR
            next_z = None
            if beta >= _MIN_FINAL_BETA and errors[-1] <= max_error:
                approximation = self._create_target(
                    partial(self._compute_surrogate_log_likelihood, surrogate)
                )
                next_z = self._sample_doubtful_modes(surrogate, approximation, points)
                if next_z is None:
                    return approximation
            if is_last_round:
                break
            if next_z is None:
                beta = 1 / max(_ERROR_MARGIN * errors[-1], 1) ** 2
                next_z = self._sample_round(surrogate, beta)
            new_points = self._solve_points(next_z)
        logger.info("No surrogate is used: its error remains %.3g noise sds.", errors[-1])
        return None

    def _solve_points(self, z: Tensor) -> SolvedPoints:
        self._target.count_solves(len(z))
        theta = self._target.to_theta(z, torch.float64)
        with self._target.stream.as_global():
            predictions = self._solve(theta).double()
        log_likelihood = compute_log_likelihood(
            self._task, self._measured, predictions, theta, self._design
        )
        return SolvedPoints(z, predictions, log_likelihood)

    def _check_points(self, points: SolvedPoints) -> str | None:
        """Return the reason why no surrogate can represent the likelihood at `points`, or None."""
        is_solved = (points.predictions.isfinite() | self._measured.isnan()).flatten(1).all(1)
        if is_solved.double().mean() < 0.5:
            return "the model fails at most points"
        if not points.log_likelihood[is_solved].isfinite().all():
            return "the noise has a bounded support, whose boundary a surrogate would shift"
        return None

    def _create_target(self, log_likelihood: LogLikelihood) -> Target:
        return Target(
            self._task.normalizer,
            log_likelihood,
            stream=self._target.stream,
            num_workers=None,
            batch_size=self._task.batch_size,
            dtype=torch.float64,
        )

    def _compute_surrogate_log_likelihood(self, surrogate: LocalSurrogate, theta: Tensor) -> Tensor:
        predictions = self._task.screen_predictions(surrogate(theta), theta, self._design)
        return compute_log_likelihood(self._task, self._measured, predictions, theta, self._design)

    def _compute_round_log_weight(
        self, surrogate: LocalSurrogate, beta: float, theta: Tensor
    ) -> Tensor:
        """Return the tempered log likelihood, plus the log of the wider prior over the prior."""
        z = self._task.normalizer.to_normal(theta).clamp(-_MAX_TAIL_DISTANCE, _MAX_TAIL_DISTANCE)
        log_ratio = (1 - self._prior_scale**-2) / 2 * z.square().sum(1)
        return beta * self._compute_surrogate_log_likelihood(surrogate, theta) + log_ratio

    def _sample_doubtful_modes(
        self, surrogate: LocalSurrogate, approximation: Target, points: SolvedPoints
    ) -> Tensor | None:
        """Return points around the optima whose error could conceal a fit, or None without any."""
        optima = find_plausible_optima(approximation)
        if not len(optima.points):
            return None
        solved = self._solve_points(optima.points)
        theta = approximation.to_theta(solved.z, torch.float64)
        encode = surrogate.transform.encode_predictions
        errors = (encode(surrogate(theta)) - encode(solved.predictions)).norm(dim=1)
        log_likelihood = approximation.compute_log_likelihood(solved.z)
        misfit = compute_misfit(log_likelihood, points.log_likelihood.max())
        (indices,) = torch.where(errors > _MAX_OPTIMUM_ERROR + ERROR_PER_MISFIT * misfit)
        if not len(indices):
            return None
        logger.info("At a local optimum, the surrogate's error is %.3g.", errors[indices].max())
        indices = indices[torch.arange(self._round_size) % len(indices)]
        axes, sds, _ = torch.linalg.svd(optima.roots[indices])
        sds = (errors[indices, None] * sds).clamp(max=_MAX_OPTIMUM_SD)
        offsets = sds * torch.randn_like(sds, generator=self._target.stream.generator)
        centers = solved.z[indices]
        z = centers + (axes @ offsets[..., None])[..., 0]
        return z.where(self._target.compute_log_prior(z).isfinite()[:, None], centers)

    def _sample_round(self, surrogate: LocalSurrogate, beta: float) -> Tensor:
        """Return distinct points of the surrogate's posterior, with its likelihood tempered."""
        target = self._create_target(partial(self._compute_round_log_weight, surrogate, beta))
        result = run_smc(
            target,
            EnsembleKernel(target, _MAX_COMPONENTS),
            replicate_count=REPLICATE_COUNT,
            particle_count=_PARTICLE_COUNT,
            max_moves=_MAX_MOVES,
        )
        z = result.particles.z.flatten(0, 1).unique(dim=0)
        return z[torch.randperm(len(z), generator=target.stream.generator)[: self._round_size]]


def _summarize_errors(surrogate: LocalSurrogate, points: SolvedPoints, new_count: int) -> float:
    """Return a high held-out error of the last `new_count` points, or the largest among the points
    that fit the data best, so that a single point in an unexpected mode is not ignored."""
    errors = surrogate.compute_held_out_errors(points.predictions)
    best_indices = points.log_likelihood.topk(_BEST_POINT_COUNT).indices
    return float(errors[-new_count:].quantile(_ERROR_QUANTILE).maximum(errors[best_indices].max()))


def _has_stalled(errors: list[float], round_count: int) -> bool:
    """Return whether the last `round_count` rounds did not achieve `_MIN_ERROR_REDUCTION`."""
    if len(errors) <= round_count:
        return False
    return not errors[-1] < _MIN_ERROR_REDUCTION * errors[-1 - round_count]


def _is_error_unreachable(errors: list[float], remaining_count: int) -> bool:
    """Return whether `remaining_count` rounds would not reach `_MAX_ERROR`, even if each lowered
    the error as much as the last two did together."""
    if len(errors) < 3 or errors[-1] <= _MIN_EXTRAPOLATED_ERROR:
        return False
    factor = min(errors[-1] / max(errors[-3], _MAX_ERROR), _MAX_EXTRAPOLATED_FACTOR)
    return errors[-1] * factor**remaining_count > _MAX_ERROR
