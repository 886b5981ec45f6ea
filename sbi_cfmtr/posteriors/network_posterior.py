"""The properties of a trained network, and its checks of tasks and observations."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.sets import Sets
from ..data.training_range import TrainingRange
from ..flow.density import Flow
from ..flow.estimator import SetFlowEstimator
from ..flow.solvers import Solver
from ..numerics.aliases import SetLike
from ..numerics.errors import emit_warning
from ..numerics.protocols import Proposal
from ..numerics.random import RandomStream
from ..numerics.subspace import Subspace
from ..priors import compute_fingerprint, describe_prior_difference, is_same_prior
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from .base import PosteriorAdapter
from .flow_proposal import FlowProposal
from .set_potential import SetPotential, check_observations
from .task_difference import TaskDifference


class NetworkPosterior(PosteriorAdapter):
    """The base class of `SetPosterior`, which creates the flow for validated sets."""

    estimator: SetFlowEstimator
    potential_fn: SetPotential

    @property
    def schema(self) -> Schema:
        """The names and roles of the parameters and columns."""
        return self.estimator.schema

    @property
    def training_range(self) -> TrainingRange:
        """The row counts and column ranges of the training sets."""
        return self.estimator.metadata.training_range

    @property
    def target_observation(self) -> list[list[float]] | None:
        """The rows of the only valid set after sequential training, and otherwise None."""
        return self.estimator.metadata.target_observation

    @property
    def subspace(self) -> Subspace | None:
        """The informed subspace that the network was trained in, or None."""
        return self.estimator.subspace

    @property
    def basis(self) -> Tensor | None:
        """The directions in which the flow acts, (D, rank), in float32; None for all of z."""
        return self.estimator.basis

    @property
    def theta_dtype(self) -> torch.dtype:
        """The dtype of draws: float64 if that is torch's default or the prior needs it."""
        return self.estimator.theta_dtype

    @property
    def compute_device(self) -> torch.device:
        """The device of the network."""
        return self.estimator.device

    @property
    def diagnostics(self) -> dict[str, Any]:
        """An empty dictionary. `check_calibration` and `refine` measure the network's accuracy."""
        return {}

    def check_compatibility(self, task: InverseProblem) -> None:
        """Check that a task has the prior and the names that the network was trained with.

        Args:
            task: The task to use with this posterior.

        Raises:
            ValueError: If the prior, the parameters or the columns differ.
        """
        if not is_same_prior(self.normalizer, task.normalizer):
            prior = task.get_prior()
            # A constraint from a file cannot be evaluated, so the fingerprint is of the marginals.
            constrained = self.normalizer.constrained
            fingerprint = compute_fingerprint(
                constrained.unconstrained if constrained else self.prior
            )
            raise ValueError(
                "The task's prior is not the one that the posterior was trained on. "
                f"{describe_prior_difference(prior, fingerprint, task.parameter_names)} Only a "
                "refined posterior can have another prior."
            )
        task.schema.check_same_names(self.schema)

    def compare_task(self, task: InverseProblem) -> TaskDifference:
        """Compare the prior and the noise of a task with those of training.

        Args:
            task: The task to use with this posterior.

        Returns:
            The flags `has_other_prior` and `has_other_noise`, with a `description`. The noise is
                compared only if the network was trained from a task with a likelihood.

        Raises:
            ValueError: If the parameters or the columns differ.
        """
        task.schema.check_same_names(self.schema)
        return TaskDifference.from_estimator(self.estimator, task)

    def check_unrefined_use(self, task: InverseProblem) -> None:
        """Check that the network's own draws approximate the posterior of a task.

        Args:
            task: The task for which the draws are used. Another noise causes a warning.

        Raises:
            ValueError: As in `check_compatibility`.
        """
        self.check_compatibility(task)
        if description := self.compare_task(task).description:
            emit_warning(f"{description} The network's draws are for the noise of its training.")

    def find_range_violation(self, sets: Sets) -> ValueError | None:
        """Test whether sets lie within the training range, regardless of `extrapolate`.

        Args:
            sets: Sets from `schema.parse_observations`.

        Returns:
            The exception that sampling without extrapolation would raise, or None.
        """
        try:
            with warnings.catch_warnings(action="ignore"):
                check_observations(self.estimator, sets, extrapolate=False)
        except ValueError as error:
            return error
        return None

    def create_flow(self, sets: Sets) -> Flow:
        """Create the distribution of z for sets, without checking the training range.

        Args:
            sets: Sets from `schema.parse_observations`, on any device.

        Returns:
            The flow, with the estimator's default solvers.
        """
        return Flow(self.estimator, sets.to(self.compute_device))

    def create_proposal(self, observed: Sets, stream: RandomStream) -> Proposal | None:
        """Create an importance proposal for one set, which may lie outside the training range.

        Args:
            observed: The set, from `schema.parse_observation`.
            stream: Selects a subset of the rows, if there are more than in training.

        Returns:
            The flow for the rows within the training range, or None if there are none.
        """
        usable_set = self.training_range.select_usable_rows(observed, self.schema, stream)
        return FlowProposal(self.create_flow(usable_set)) if len(usable_set.rows) else None

    def resolve_problem(
        self, x_o: SetLike | None = None, task: InverseProblem | None = None
    ) -> ObservedProblem:
        """Return the inverse problem of one observed set.

        Args:
            x_o: The observed set, (N, F). None selects the default x.
            task: Provides the names and the model.

        Returns:
            The observed set, the prior, the schema and the task.

        Raises:
            ValueError: If `x_o` is malformed, or `task` is not compatible with the network.
        """
        x_o = self.resolve_observation(x_o)
        if task is not None:
            self.check_unrefined_use(task)
            return ObservedProblem.from_task(task, x_o)
        rows = self.schema.parse_observation(x_o).rows
        return ObservedProblem(rows, self.prior, self.schema, None)

    def parse_observation(self, x: SetLike) -> Tensor:
        """Convert one set to the form of `default_x`.

        Args:
            x: The set, (N, F).

        Returns:
            The set without padding, (1, N, F).

        Raises:
            ValueError: If `x` is malformed.
        """
        return self.schema.parse_observation(x).to_padded()

    def _create_single_flow(
        self, x: SetLike | None, solver: Solver | None = None, *, extrapolate: bool = False
    ) -> Flow:
        sets = self.schema.parse_observation(self.resolve_observation(x))
        return self.potential_fn.create_validated_flow(sets, solver, extrapolate=extrapolate)

    def _create_batched_flow(
        self, x: SetLike | None, solver: Solver | None, *, extrapolate: bool
    ) -> Flow:
        sets = self.schema.parse_observations(self.resolve_observation(x))
        return self.potential_fn.create_validated_flow(sets, solver, extrapolate=extrapolate)
