"""The selection of a sampler and of an estimator of the gain, for observed or simulated rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..data.parsing import to_tensor
from ..data.sets import Sets
from ..exact.refinement import refine
from ..exact.single_set import sample_posterior
from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from ..posteriors.task_difference import TaskDifference
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import Predictive, create_predictive
from .conditioning import condition_on_row
from .information_gain import (
    GainEstimate,
    append_design,
    check_conditional_independence,
    estimate_gain_from_likelihood,
    estimate_gains_from_density,
    simulate_next_rows,
)
from .marginal_gain import check_draw_count, estimate_marginal_gain, select_distinct_draws
from .scenario import Scenario

#: The density estimator costs about this many times as much per draw as the likelihood estimator.
_DENSITY_COST_RATIO = 16
#: One in this many draws is simulated to test the rows for independence.
_DRAWS_PER_INDEPENDENCE_PROBE = 8
#: The number of draws that are simulated to obtain one outcome at which the model does not fail.
_OUTCOME_ATTEMPT_COUNT = 64
_PREDICTIONS_PER_CALL = 1 << 23
#: Above this `GainEstimate.self_weight`, the likelihood estimator is saturated.
_MAX_SELF_WEIGHT = 0.5
#: Above this `GainEstimate.bias` in nats, a warning is issued.
_MAX_BIAS = 0.1
#: With more parameters or columns than this, the bias may itself be underestimated.
_MAX_RESOLVED_VARIABLES = 4
#: Without a likelihood, a gain about chosen parameters simulates one in this many draws.
_DRAWS_PER_MARGINAL_SIMULATION = 4
_MIN_MARGINAL_SIMULATION_COUNT = 512


@dataclass(frozen=True)
class Planner:
    """A source of scenarios and of the gains of candidates in them.

    Attributes:
        posterior: The trained network, or None if all draws are exact.
        task: The task, possibly with a surrogate as its model.
        is_exact: Whether all draws are exact, even for sets within the network's training range.
        stream: The source of random numbers.
        parameter_indices: The parameters that the gains are about. It is empty for all of them.
        use_surrogate: The user's argument `surrogate`.
        task_difference: How the prior and the noise of `task` differ from those of training.
    """

    posterior: SetPosterior | None
    task: InverseProblem
    is_exact: bool
    stream: RandomStream
    parameter_indices: tuple[int, ...]
    use_surrogate: bool | None
    task_difference: TaskDifference

    @property
    def network(self) -> SetPosterior:
        """`posterior`, in the code paths that require it."""
        assert self.posterior is not None
        return self.posterior

    @property
    def has_trained_prior(self) -> bool:
        """Whether there is a network that was trained with the prior of `task`."""
        return self.posterior is not None and not self.task_difference.has_other_prior

    @property
    def has_nuisance_parameters(self) -> bool:
        """Whether the gains marginalize some of the parameters."""
        return 0 < len(self.parameter_indices) < int((~self.task.normalizer.is_fixed).sum())

    def needs_refinement(self, rows: Tensor) -> bool:
        """Return whether the draws given (N, F) `rows` come from an exact sampler."""
        if not (len(rows) and self.task.has_likelihood):
            return False
        return self.is_exact or self._find_violation(rows[None]) is not None

    def sample_scenario(self, rows: Tensor, count: int) -> Scenario:
        """Draw `count` values of θ given (N, F) `rows`."""
        with self.stream.as_global():
            if not len(rows):
                return Scenario(rows, self.task.sample_prior(count).cpu(), log_evidence=0.0)
            if self.needs_refinement(rows):
                sample = (
                    sample_posterior if self.posterior is None else partial(refine, self.posterior)
                )
                exact = sample(self.task, rows, count, surrogate=self.use_surrogate)
                return Scenario(rows, exact.samples.cpu(), exact.log_evidence)
            theta = self.network.sample((count,), rows, show_progress_bars=False)
        return Scenario(rows, theta.cpu(), log_evidence=None)

    def simulate_measurement(self, scenario: Scenario, design: Tensor, count: int) -> Scenario:
        """Return the scenario after one simulated row at an (E,) `design`, with `count` draws."""
        order = torch.randperm(len(scenario.theta), generator=self.stream.generator)
        theta = scenario.theta[order[:_OUTCOME_ATTEMPT_COUNT]]
        new_rows = simulate_next_rows(self.task, theta, scenario.rows, design, self.stream)
        new_rows = new_rows[new_rows.isfinite().all(1)]
        if not len(new_rows):
            raise ValueError(
                f"The model fails at the chosen design {design.tolist()} for all {len(theta)} "
                "draws of theta that were simulated."
            )
        if self.is_exact:
            return condition_on_row(
                self.task,
                scenario,
                new_rows[0],
                count,
                self.network.basis if self.has_trained_prior else None,
                self.stream,
                needs_distinct_draws=self.has_nuisance_parameters,
            )
        return self.sample_scenario(torch.cat([scenario.rows, new_rows[:1]]), count)

    def estimate_gains(self, scenario: Scenario, candidates: Tensor) -> Tensor:
        """Return the gain, standard error and bias of each of (C, E) `candidates`, (3, C)."""
        seed = self.stream.sample_seed()
        if self.has_nuisance_parameters:
            estimates = self._estimate_marginal_gains(scenario, candidates, seed)
        elif self.task.has_likelihood:
            estimates = self._estimate_from_likelihood(scenario, candidates, seed)
            self._correct_saturated_estimates(estimates, scenario, candidates, seed)
        else:
            self._check_density_estimator(scenario, candidates)
            estimates = self._estimate_from_density(scenario, candidates, seed)
        gain, standard_error, _, bias = torch.tensor(estimates).T
        if gain.isnan().all():
            raise ValueError("The model fails at every candidate, for nearly all draws of theta.")
        return torch.stack([gain, standard_error, bias])

    def _estimate_from_likelihood(
        self, scenario: Scenario, candidates: Tensor, seed: int
    ) -> list[GainEstimate]:
        return [
            estimate_gain_from_likelihood(self.task, scenario.theta, candidate, prediction, seed)
            for candidate, prediction in self._predict_candidates(scenario.theta, candidates)
        ]

    def _predict_candidates(
        self, theta: Tensor, candidates: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each candidate with its (M, V) predictions, from one solve for many candidates."""
        batch_size = max(1, _PREDICTIONS_PER_CALL // (len(theta) * len(self.task.schema.measured)))
        for batch in candidates.split(batch_size):
            predictions = create_predictive(self.task, theta, batch, self.stream).values
            yield from zip(batch, predictions.transpose(0, 1).contiguous(), strict=True)

    def _estimate_marginal_gains(
        self, scenario: Scenario, candidates: Tensor, seed: int
    ) -> list[GainEstimate]:
        theta = scenario.theta
        if not self.task.has_likelihood:
            self._check_independence(scenario, candidates)
            count = len(theta) // _DRAWS_PER_MARGINAL_SIMULATION
            theta = theta[: max(count, _MIN_MARGINAL_SIMULATION_COUNT)]
        check_draw_count(len(theta), len(self.parameter_indices) + len(self.task.schema.measured))
        theta = select_distinct_draws(theta)
        parameters = theta[:, self.parameter_indices]
        estimates = [
            estimate_marginal_gain(parameters, outcomes, seed)
            for outcomes in self._simulate_outcomes(theta, scenario.rows, candidates, seed)
        ]
        if any(estimate.bias > _MAX_BIAS for estimate in estimates):
            emit_warning(
                f"{len(scenario.theta):,} draws do not resolve how some measurements depend on the "
                "chosen parameters. Gains with a large standard error are probably too low. "
                "Increase num_samples, or choose fewer parameters."
            )
        elif max(parameters.shape[1], len(self.task.schema.measured)) > _MAX_RESOLVED_VARIABLES:
            emit_warning(
                f"With more than {_MAX_RESOLVED_VARIABLES} chosen parameters or measured columns, "
                "the gains are lower bounds, since a strongly nonlinear dependence may be missed."
            )
        return estimates

    def _simulate_outcomes(
        self, theta: Tensor, rows: Tensor, candidates: Tensor, seed: int
    ) -> Iterator[Tensor]:
        """Yield (M, V) measurements at each candidate, all with the same random numbers."""
        if self.task.has_likelihood:
            for candidate, prediction in self._predict_candidates(theta, candidates):
                predictive = Predictive(
                    self.task, theta, candidate[None], prediction[:, None], RandomStream(seed)
                )
                yield predictive.sample()[:, 0]
        else:
            for candidate in candidates:
                new_rows = simulate_next_rows(self.task, theta, rows, candidate, RandomStream(seed))
                yield self.task.schema.split_rows(new_rows)[1]

    def _estimate_from_density(
        self, scenario: Scenario, candidates: Tensor, seed: int
    ) -> list[GainEstimate]:
        theta = scenario.theta[: len(scenario.theta) // _DENSITY_COST_RATIO]
        return estimate_gains_from_density(
            self.network, self.task, scenario._replace(theta=theta), candidates, seed
        )

    def _check_density_estimator(self, scenario: Scenario, candidates: Tensor) -> None:
        """Raise `ValueError` unless the network and the simulator both support one more row."""
        if violation := self._find_violation(self._append_candidates(scenario.rows, candidates)):
            raise ValueError(
                "Without a likelihood, the network's training range must cover x_o with each "
                f"candidate. {violation}"
            )
        self._check_independence(scenario, candidates)

    def _check_independence(self, scenario: Scenario, candidates: Tensor) -> None:
        rows, theta, _ = scenario
        if len(rows):
            theta = theta[: len(theta) // _DRAWS_PER_INDEPENDENCE_PROBE]
            design = append_design(self.task, rows, candidates[0])
            check_conditional_independence(self.task, theta, design, self.stream)

    def _correct_saturated_estimates(
        self, estimates: list[GainEstimate], scenario: Scenario, candidates: Tensor, seed: int
    ) -> None:
        """Replace each saturated estimate by the network's lower bound, if that is higher.

        With M draws, the likelihood estimator cannot exceed log M.
        """
        indices = [
            index
            for index, estimate in enumerate(estimates)
            if estimate.self_weight > _MAX_SELF_WEIGHT
        ]
        if not indices:
            return
        rows, theta, _ = scenario
        if self.has_trained_prior and not (
            self._find_violation(self._append_candidates(rows, candidates[indices]))
            or (len(rows) and self._find_violation(rows[None]))
        ):
            bounds = self._estimate_from_density(scenario, candidates[indices], seed)
            for index, bound in zip(indices, bounds, strict=True):
                estimates[index] = max(estimates[index], bound)
        emit_warning(
            f"Gains above {math.log(len(theta)) - 1:.0f} nats are lower bounds: such a measurement "
            f"concentrates the weight on about one of the {len(theta):,} draws of theta."
        )

    def _append_candidates(self, rows: Tensor, candidates: Tensor) -> Tensor:
        """Return a set for each candidate, (C, N + 1, F), whose last row has placeholder
        measurements within the training range."""
        lower_bounds = self.network.training_range.low[candidates.shape[1] :]
        placeholders = to_tensor(lower_bounds, "training_range").expand(len(candidates), -1)
        new_rows = torch.cat([candidates, placeholders], 1)
        return torch.cat([rows.expand(len(candidates), -1, -1), new_rows[:, None]], 1)

    def _find_violation(self, x: Tensor) -> ValueError | None:
        """Return the error for (B, N, F) sets outside the network's training range, or None."""
        return self.network.find_range_violation(Sets.from_padded(x))
