"""The potential function of a trained estimator, and the validation of its observations."""

from numbers import Integral
from typing import Self

import torch
from torch import Tensor, nn

from ..data.parsing import to_tensor
from ..data.sets import Sets
from ..flow.density import Flow
from ..flow.estimator import SetFlowEstimator
from ..flow.solvers import MAX_STEP_COUNT, Solver
from ..numerics.aliases import SetLike
from ..numerics.devices import resolve_device
from ..numerics.errors import UnsupportedObservationError
from .base import PotentialAdapter
from .density import compute_flow_log_prob


class SetPotential(PotentialAdapter):
    """The log density of a `SetPosterior`, without leakage correction, for sbi's samplers.

    Args:
        estimator: The trained network.
        solver: The default solver. None selects the estimator's.
        extrapolate: Whether to accept row counts and designs outside the training range.
    """

    def __init__(
        self, estimator: SetFlowEstimator, solver: Solver | None, *, extrapolate: bool
    ) -> None:
        super().__init__(estimator.normalizer, estimator.device)
        self.estimator = estimator
        self.solver = solver
        self.extrapolate = extrapolate

    @property
    def x_embedding_net(self) -> nn.Module:
        """The set encoder, which sbi inspects to determine that observations may contain NaN."""
        return self.estimator.embedding_net

    def create_validated_flow(
        self, sets: Sets, solver: Solver | None = None, *, extrapolate: bool = False
    ) -> Flow:
        """Validate `sets` and create their flow. The other arguments override the defaults."""
        check_observations(self.estimator, sets, extrapolate=extrapolate or self.extrapolate)
        solver = _parse_solver(self.solver if solver is None else solver)
        return Flow(self.estimator, sets.to(self.estimator.device), solver)

    def bind(self, x_o: SetLike | None, x_is_iid: bool = True) -> Self:
        """Return a copy bound to one set or, if not `x_is_iid`, to one set for each θ."""
        padded_sets = None
        if x_o is not None:
            schema = self.estimator.schema
            sets = schema.parse_observation(x_o) if x_is_iid else schema.parse_observations(x_o)
            padded_sets = self.create_validated_flow(sets).sets.to_padded()
        return self.bind_parsed_observation(padded_sets, x_is_iid=x_is_iid)

    def to(self, device: str | torch.device) -> Self:
        """Move the estimator and the bound observation, but not the prior, to `device`."""
        self.move_observation(self.estimator.to(resolve_device(device)).device)
        return self

    def compute_log_prob(self, theta: Tensor) -> Tensor:
        """Compute the log density for the bound sets: (..., D) -> (...)."""
        theta = torch.atleast_2d(to_tensor(theta, "theta"))
        points = theta.reshape(len(self.x_o), -1, theta.shape[-1])
        flow = Flow(self.estimator, Sets.from_padded(self.x_o), self.solver)
        return compute_flow_log_prob(flow, points).view(theta.shape[:-1])


def check_observations(estimator: SetFlowEstimator, sets: Sets, *, extrapolate: bool) -> None:
    """Raise a `ValueError` if `estimator` is not valid for `sets`."""
    metadata = estimator.metadata
    target = metadata.target_observation
    if target is not None and not sets.is_equal_to(to_tensor(target, "target_observation")):
        raise UnsupportedObservationError(
            "This network was trained on proposals that were focused or truncated around one "
            "observation, and is valid only for it. Other observations need training from the "
            "prior."
        )
    metadata.training_range.check_sets(sets, metadata.schema, extrapolate=extrapolate)


def _parse_solver(solver: Solver | None) -> Solver | None:
    if solver not in (None, "adaptive", *range(1, MAX_STEP_COUNT + 1)):
        raise ValueError(
            f'solver must be "adaptive" or a step count from 1 to {MAX_STEP_COUNT}; got {solver!r}.'
        )
    return int(solver) if isinstance(solver, Integral) else solver
