"""The interfaces of all posterior types, and their adapters to sbi's base classes."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.parsing import parse_theta
from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.devices import resolve_device
from ..numerics.protocols import Proposal
from ..numerics.random import RandomStream
from ..priors import Normalizer
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from ..sbi_compat.posteriors import BasePotential, NeuralPosterior, resolve_track_gradients


@runtime_checkable
class PosteriorResult(Protocol):
    """A posterior whose draws can be exported together with the problem that they solve."""

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The diagnostics of the inference method, as numbers and strings."""

    def collect_draws(self, count: int, x_o: SetLike | None, stream: RandomStream) -> Tensor:
        """Return (M, D) draws for `x_o`: `count` new ones, or all stored ones."""

    def resolve_problem(
        self, x_o: SetLike | None = None, task: InverseProblem | None = None
    ) -> ObservedProblem:
        """Return the observed problem. `x_o` and `task` default to those of the posterior."""


@runtime_checkable
class ProposalSource(Protocol):
    """An approximate posterior that provides importance proposals for the exact one."""

    @property
    def prior(self) -> Distribution:
        """The prior."""

    @property
    def default_x(self) -> Tensor | None:
        """The default observed set, (1, N, F)."""

    @property
    def schema(self) -> Schema:
        """The names and roles of the parameters and columns."""

    @property
    def normalizer(self) -> Normalizer:
        """The map from θ to the coordinates z of the proposal."""

    @property
    def basis(self) -> Tensor | None:
        """The directions of z in which the proposal differs from the prior, (D, rank), or None."""

    @property
    def compute_device(self) -> torch.device | None:
        """The device for the solves of a task with `any_device`; None for the task's default."""

    def create_proposal(self, observed: Sets, stream: RandomStream) -> Proposal | None:
        """Create a proposal for one set, or return None if none of its rows is usable."""


class SingleSetResult:
    """A mixin for results that are valid for one set. Subclasses define `problem` and `figures`."""

    if TYPE_CHECKING:

        @property
        def problem(self) -> ObservedProblem: ...

        @property
        def figures(self) -> dict[str, Any]: ...

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The dictionary `figures`, under the name that all posterior types share."""
        return self.figures

    def resolve_problem(
        self, x_o: SetLike | None = None, task: InverseProblem | None = None
    ) -> ObservedProblem:
        """Return the problem that this result was computed for.

        Args:
            x_o: None, or the result's own set, (N, F).
            task: Replaces the result's task and its names.

        Returns:
            The observed set, the prior, the schema and the task.

        Raises:
            ValueError: If `x_o` is another set.
        """
        self.problem.check_same_observation(x_o)
        if task is None:
            return self.problem
        return self.problem._replace(schema=task.schema, task=task)


class StoredSamplesResult(SingleSetResult):
    """A mixin for results that consist of fixed draws. Subclasses also define `samples`."""

    if TYPE_CHECKING:

        @property
        def samples(self) -> Tensor: ...

    @property
    def derived(self) -> dict[str, Tensor]:
        """The task's `derived` quantities by name, each with one value for each draw, (M,)."""
        task = self.problem.task
        return {} if task is None else task.compute_derived(self.samples)

    def collect_draws(self, count: int, x_o: SetLike | None, stream: RandomStream) -> Tensor:
        """Return all stored draws.

        Args:
            count: Has no effect.
            x_o: None, or the result's own set, (N, F).
            stream: Has no effect.

        Returns:
            `samples`, (M, D).

        Raises:
            ValueError: If `x_o` is another set.
        """
        self.problem.check_same_observation(x_o)
        return self.samples


class PotentialAdapter(BasePotential):
    """A log density of θ as a potential function for sbi's samplers.

    Args:
        normalizer: Holds the prior, and maps θ to z.
        device: The device of the computation.
    """

    _x_o: Tensor | None

    def __init__(self, normalizer: Normalizer, device: str | torch.device = "cpu") -> None:
        super().__init__(normalizer.prior, device=device)
        self.normalizer = normalizer

    @abstractmethod
    def compute_log_prob(self, theta: Tensor) -> Tensor:
        """Compute the log density for the bound observation: (..., D) -> (...)."""

    def __call__(self, theta: Tensor, track_gradients: bool | None = None) -> Tensor:
        with torch.set_grad_enabled(resolve_track_gradients(track_gradients)):
            return self.compute_log_prob(theta)

    def bind_parsed_observation(self, x_o: Tensor | None, *, x_is_iid: bool) -> Self:
        """Return a copy bound to `x_o`, without sbi's shape conventions for observations."""
        bound: Any = super().bind(None, x_is_iid)
        bound._x_o = x_o
        return bound

    def move_observation(self, device: str | torch.device) -> None:
        """Move the bound observation to `device`. Unlike sbi's `to`, it does not move the prior."""
        self.device = str(device)
        if self._x_o is not None:
            self._x_o = self._x_o.to(device)


class PosteriorAdapter(NeuralPosterior):
    """The base class of posteriors with a density. Only it uses `NeuralPosterior`'s internals.

    Args:
        potential: The log density.
        description: A sentence for `str(posterior)`.
        default_x: The default observation, (1, N, F), which is not validated.
    """

    potential_fn: PotentialAdapter

    def __init__(
        self, potential: PotentialAdapter, *, description: str = "", default_x: Tensor | None = None
    ) -> None:
        self.prior = potential.normalizer.prior
        super().__init__(potential)
        self._purpose = description
        self._x = default_x

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """The names and roles of the parameters and columns."""

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        return self.schema.parameters

    @property
    def normalizer(self) -> Normalizer:
        """The map from θ to z, in which the prior is standard normal."""
        return self.potential_fn.normalizer

    @property
    def compute_device(self) -> torch.device | None:
        """The device for the solves of a task with `any_device`; None for the task's default."""
        return None

    def to(self, device: str | torch.device) -> Self:
        """Move this posterior to `device`, or raise a `ValueError` if that is not available."""
        return super().to(resolve_device(device))

    @abstractmethod
    def parse_observation(self, x: SetLike) -> Tensor:
        """Validate one set, and return it as (1, N, F)."""

    def resolve_observation(self, x: SetLike | None) -> SetLike:
        """Select the observation of a call.

        Args:
            x: The observation that the call was given, if any.

        Returns:
            `x` unchanged, or for None the default x.

        Raises:
            ValueError: If `x` is None and there is no default.
        """
        return self._x_else_default_x(None) if x is None else x

    def parse_theta(self, theta: ArrayLike) -> Tensor:
        """Convert parameters to a tensor.

        Args:
            theta: Parameters, (..., D). The columns of a DataFrame are matched by name.

        Returns:
            The parameters, with a batch dimension added to a single vector.

        Raises:
            ValueError: If the last dimension is not the parameter count D.
        """
        return self._theta_batched(parse_theta(theta, self.parameter_names, "any"))

    def _process_x(self, x: SetLike) -> Tensor:
        return self.parse_observation(x).to(self._device)
