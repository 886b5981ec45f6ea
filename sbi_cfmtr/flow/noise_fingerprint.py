"""A few noisy simulations with their log likelihoods, which identify the noise of a training."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..numerics.random import seed_globals
from ..problem.inverse_problem import InverseProblem

_SIMULATION_COUNT = 8
_ROW_COUNT = 16
_TOLERANCE = 1e-4


class NoiseFingerprint(NamedTuple):
    """The arguments and the result of `compute_cell_log_prob`. Model files store them in order."""

    prediction: Tensor
    theta: Tensor
    design: Tensor
    measured: Tensor
    log_prob: Tensor

    @classmethod
    @torch.no_grad()
    def from_simulations(
        cls, task: InverseProblem, values: Tensor, theta: Tensor, design: Tensor
    ) -> Self:
        """Add the noise of `task` to the first of the predictions `values`, (B, N, V)."""
        theta = theta[:_SIMULATION_COUNT].to("cpu", copy=True)
        values, design = (
            tensor[:_SIMULATION_COUNT, :_ROW_COUNT].to("cpu", copy=True)
            for tensor in (values, design)
        )
        with seed_globals(0):
            inputs = (values, theta, design, task.sample_measurements(values, theta, design))
            return cls(*inputs, task.compute_cell_log_prob(*inputs))

    @torch.no_grad()
    def matches_task(self, task: InverseProblem) -> bool:
        """Return whether the noise of `task` gives the stored log likelihoods."""
        try:
            with seed_globals(0):
                log_prob = task.compute_cell_log_prob(*self[:-1])
        except (ValueError, RuntimeError):  # Another noise may reject these arguments.
            return False
        expected = self.log_prob.to(log_prob)
        return torch.allclose(log_prob, expected, _TOLERANCE, _TOLERANCE, equal_nan=True)
