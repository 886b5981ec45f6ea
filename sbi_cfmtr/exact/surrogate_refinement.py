"""Sampling on a trained surrogate, either alone or with true solves for the final weights."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.errors import ConvergenceError, EmptySupportError, emit_warning
from ..numerics.protocols import Proposal
from ..numerics.random import RandomStream
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from ..sampling.checked import MIN_DRAW_COUNT, CheckedSamples
from ..sampling.reweighting import reweight_draws, transfer_draws, weight_points
from ..sampling.target import LogLikelihood, Target
from ..surrogates.error import SurrogateError, estimate_squared_errors
from ..surrogates.local_surrogate import SolvedPoints
from ..surrogates.validity import check_prior_conflict, check_training_error
from .proposal_sampling import SamplerOutcome, sample_with_proposal
from .result import ExactPosterior, create_result
from .surrogate_audit import (
    check_errors,
    check_fit,
    check_support,
    check_underestimates,
    select_probe_points,
)
from .surrogate_correction import fit_correction
from .surrogate_rounds import compute_log_likelihood

logger = logging.getLogger(__name__)

#: The size of the first round, whose true solves train the correction and also count as weights.
_POINTS_PER_PARAMETER = 20
_MIN_ROUND_SIZE = 100
_MAX_ROUND_SIZE = 400
#: Weights that are more efficient than this need no correction.
_MAX_CORRECTED_EFFICIENCY = 0.95

#: Maps θ, (B, D), to the predictions at the observed design, (B, N, V).
type SolveFunction = Callable[[Tensor], Tensor]


class _DistrustedSurrogateError(Exception):
    """A check has failed. The message is its reason."""


@dataclass(frozen=True)
class SurrogateSampler:
    """The samplers of one set that use a trained surrogate.

    Attributes:
        substitute: The task with the surrogate as its model.
        observed: The observed set, on the CPU.
        proposal: The network's proposal for that set, if it has one.
        stream: The source of random numbers.
        basis: The directions of z to which the moves confine their fits, (D, rank), or None.
    """

    substitute: InverseProblem
    observed: Sets
    proposal: Proposal | None
    stream: RandomStream
    basis: Tensor | None

    def sample_approximately(
        self, problem: ObservedProblem, error: SurrogateError, count: int
    ) -> ExactPosterior:
        """Return `count` draws from the surrogate's posterior, with its `error` for this set."""
        log_likelihood = partial(self.substitute.log_likelihood, x_o=self.observed)
        approximation = self._create_target(log_likelihood, self.substitute.dtype)
        outcome = sample_with_proposal(approximation, self.proposal, count)
        kl_bound = error.rms**2 / 2 * int(self._measured.isfinite().sum())
        if reason := self._check_draws(approximation, outcome.checked):
            emit_warning(f"The surrogate's error for this set is unknown, since {reason}.")
            kl_bound = math.inf
        result = create_result(
            approximation, outcome.checked, problem, "surrogate_only", outcome.proposal_samples
        )
        return replace(
            result,
            # The log likelihood's error has a variance of twice the divergence.
            log_evidence_se=math.hypot(result.log_evidence_se, math.sqrt(2 * kl_bound)),
            num_solves=0,
            is_exact=False,
            surrogate_rms=error.rms,
            kl_bound=kl_bound,
        )

    def sample_exactly(
        self, target: Target, solve: SolveFunction, error: SurrogateError, count: int
    ) -> SamplerOutcome | None:
        """Return `count` draws of `target`, whose model is `solve`, or None on any doubt."""
        try:
            _raise_for_reason(check_training_error(error))
            return self._reweight_surrogate(target, solve, count)
        except (
            _DistrustedSurrogateError,
            ConvergenceError,
            EmptySupportError,
            torch.linalg.LinAlgError,
        ) as failure:
            logger.info("No surrogate is used: %s", failure)
            return None

    def create_true_target(
        self, solve: SolveFunction, dtype: torch.dtype, max_solves: int
    ) -> Target:
        """Return the posterior under the model `solve`, which takes θ in `dtype`."""
        return self._create_target(partial(self._compute_log_likelihood, solve), dtype, max_solves)

    def _compute_log_likelihood(self, solve: SolveFunction, theta: Tensor) -> Tensor:
        return compute_log_likelihood(
            self.substitute, self._measured, solve(theta), theta, self._design
        )

    @property
    def _design(self) -> Tensor:
        return self.substitute.schema.split_rows(self.observed.rows)[0]

    @property
    def _measured(self) -> Tensor:
        return self.substitute.schema.split_rows(self.observed.rows)[1]

    def _predict_values(self, theta: Tensor) -> Tensor:
        return self.substitute.forward(theta, self._design)

    def _create_target(
        self,
        log_likelihood: LogLikelihood,
        dtype: torch.dtype = torch.float64,
        max_solves: float = math.inf,
    ) -> Target:
        return Target(
            self.substitute.normalizer,
            log_likelihood,
            stream=self.stream,
            max_solves=max_solves,
            num_workers=None,
            batch_size=self.substitute.batch_size,
            dtype=dtype,
            device=torch.device("cpu"),
            basis=self.basis,
        )

    def _check_draws(self, approximation: Target, draws: CheckedSamples) -> str | None:
        theta = approximation.to_theta(draws.z, torch.float64)
        with self.stream.as_global():
            return check_prior_conflict(draws.z) or check_fit(
                self.substitute, self.observed.rows, theta
            )

    def _reweight_surrogate(
        self, target: Target, solve: SolveFunction, count: int
    ) -> SamplerOutcome | None:
        approximation = self._create_target(
            partial(self._compute_log_likelihood, self._predict_values)
        )
        _raise_for_reason(check_support(approximation))
        draws = sample_with_proposal(
            approximation, self.proposal, max(count, MIN_DRAW_COUNT)
        ).checked
        _raise_for_reason(self._check_draws(approximation, draws))
        z = draws.z[
            : min(max(_POINTS_PER_PARAMETER * target.rank, _MIN_ROUND_SIZE), _MAX_ROUND_SIZE)
        ]
        log_likelihood = approximation.compute_log_likelihood(z)

        probes = select_probe_points(approximation)
        expected, predicted, errors = self._compare_models(target, solve, probes)
        _raise_for_reason(
            check_errors(errors, predicted.log_likelihood, log_likelihood.max())
            or check_underestimates(
                predicted.log_likelihood, expected.log_likelihood, log_likelihood.median()
            )
        )

        expected, predicted, errors = self._compare_models(target, solve, z)
        first_round = weight_points(approximation, draws.evidence.value, z, expected.log_likelihood)
        corrected = approximation
        if first_round.efficiency < _MAX_CORRECTED_EFFICIENCY and errors.isfinite().all():
            likelihood, held_out_errors = fit_correction(
                self.substitute, self.observed.rows, expected, predicted, self.stream
            )
            logger.info(
                "The surrogate's median error is %.2g noise sds, and %.2g after a correction.",
                errors.median(),
                held_out_errors.median(),
            )
            if held_out_errors.norm() < errors.norm():
                corrected = self._create_target(likelihood)
                errors = held_out_errors
        _raise_for_reason(check_errors(errors, log_likelihood, log_likelihood.max()))

        draws = transfer_draws(approximation, corrected, draws, count)
        outcome = reweight_draws(target, corrected, draws, count, first_round)
        return None if outcome is None else SamplerOutcome(outcome[0], "surrogate", outcome[1])

    def _compare_models(
        self, target: Target, solve: SolveFunction, z: Tensor
    ) -> tuple[SolvedPoints, SolvedPoints, Tensor]:
        """Return the true and the surrogate's values at `z`, and their distances in noise sds."""
        target.count_solves(len(z))
        theta = target.to_theta(z, target.dtype)
        with self.stream.as_global():
            values = [solve(theta).double(), self._predict_values(theta.double())]
        theta = theta.double()
        squared_errors = estimate_squared_errors(
            self.substitute, values[1], values[0], theta, self._design
        )
        expected, predicted = (
            SolvedPoints(
                z,
                part,
                compute_log_likelihood(self.substitute, self._measured, part, theta, self._design),
            )
            for part in values
        )
        return expected, predicted, squared_errors[:, ~self._measured.isnan()].sum(1).relu().sqrt()


def _raise_for_reason(reason: str | None) -> None:
    if reason is not None:
        raise _DistrustedSurrogateError(f"{reason}.")
