"""The posterior of one set through a `DesignSolver`, with gradients if the model has them."""

import logging
import warnings
from functools import partial

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..problem.derivatives import Derivatives, check_gradient
from ..problem.forward_model import MAX_ROWS_PER_CALL
from ..problem.inverse_problem import InverseProblem
from ..sampling.target import Target
from ..simulation.design_solver import DesignSolver
from .reference import select_move_basis
from .surrogate_rounds import compute_log_likelihood

logger = logging.getLogger(__name__)

_CHECK_POINT_COUNT = 8
_SOLVES_PER_CHECK_POINT = 5


class SolverTarget(Target):
    """A target whose samplers follow the gradient of `forward`, if it passes a check.

    Args:
        task: A task with a likelihood.
        rows: The observed set, (N, F), on the CPU.
        solver: The model at the design of `rows`.
        stream: The source of random numbers.
        max_solves: The number of evaluations beyond which `BudgetExceededError` is raised.
    """

    minimizes_cost = True

    def __init__(
        self,
        task: InverseProblem,
        rows: Tensor,
        solver: DesignSolver,
        stream: RandomStream,
        max_solves: int,
    ) -> None:
        self._design, self._measured = task.schema.split_rows(rows)
        super().__init__(
            task.normalizer,
            partial(_solve_log_likelihood, task, rows, solver),
            stream=stream,
            max_solves=max_solves,
            num_workers=None,
            batch_size=max(1, 16 * MAX_ROWS_PER_CALL // len(rows)),
            dtype=task.dtype,
            device=torch.device("cpu"),
            basis=select_move_basis(task, self._design, stream),
        )
        self._task = task
        self._solver = solver
        self._has_gradient = None if self.basis is None else False

    def should_use_gradient(self) -> bool:
        """Return whether the gradient matches finite differences, and has not failed since."""
        if self._has_gradient is None:
            self._has_gradient = self._check_gradient()
        return self._has_gradient

    def compute_derivatives(self, z: Tensor, probe_count: int = 0) -> Derivatives:
        """Return the derivatives at (B, D) points, or zeros once autograd has failed."""
        if self.should_use_gradient():
            self.count_solves(len(z))
            seed = self.stream.sample_seed()
            derivatives = self._solver.compute_derivatives(z, self._measured, probe_count, seed)
            if derivatives is not None:
                return derivatives
            logger.info("No further gradients are used: autograd fails at some points.")
            self._has_gradient = False
        return Derivatives(
            z.new_zeros(len(z)), torch.zeros_like(z), z.new_zeros(len(z), 0, self.dim)
        )

    def _check_gradient(self) -> bool:
        self.count_solves(_SOLVES_PER_CHECK_POINT * _CHECK_POINT_COUNT)
        z = self.sample_prior(_CHECK_POINT_COUNT)
        try:
            # torch warns if a model converts a tensor that requires a gradient to a number.
            with warnings.catch_warnings(action="ignore"):
                self.compute_prior_gradient(z)
                check_gradient(self._task, z, self._design, self.stream)
        except Exception as error:  # A model need not support autograd, and may fail in any way.
            logger.info("No gradient is used: %s", error)
            return False
        return True


def _solve_log_likelihood(
    task: InverseProblem, rows: Tensor, solver: DesignSolver, theta: Tensor
) -> Tensor:
    design, measured = task.schema.split_rows(rows)
    return compute_log_likelihood(task, measured, solver(theta), theta, design)
