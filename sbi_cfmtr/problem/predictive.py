"""The predictive distribution of measurements, given draws from a posterior or the prior."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from .inverse_problem import InverseProblem

#: The limits on the noise draws for each prediction, for each cell, and on their total cell count.
_MAX_NOISE_DRAW_COUNT = 16
_MAX_REPLICATE_COUNT = 8000
_MAX_QUANTILE_CELL_COUNT = 4_000_000
#: `nanquantile` limits the size of its input.
_QUANTILE_CHUNK_ROW_COUNT = 1024


@dataclass(frozen=True)
class Predictive:
    """The model's output for draws of θ at a design. Its methods need no further solve.

    Attributes:
        task: The inverse problem.
        theta: The draws, (B, D), in the task's dtype or a wider one.
        design: One design for all draws, (N, E), or one for each, (B, N, E).
        values: The noise-free predictions, or a stochastic simulator's measurements, (B, N, V).
            They are NaN where the model fails.
        stream: The source of the measurement noise.
    """

    task: InverseProblem
    theta: Tensor
    design: Tensor
    values: Tensor
    stream: RandomStream

    def sample(self) -> Tensor:
        """Sample (B, N, V) measurements. For a stochastic simulator, they are always `values`."""
        with self.stream.as_global():
            return self.task.sample_measurements(self.values, self.theta, self.design)

    def compute_cell_log_prob(self, measured: Tensor) -> Tensor:
        """Compute the log likelihood of each cell and draw: (N, V) or (B, N, V) -> (B, N, V)."""
        with self.stream.as_global():
            return self.task.compute_cell_log_prob(self.values, self.theta, self.design, measured)

    def compute_quantiles(self, levels: Tensor) -> Tensor:
        """Compute the quantiles of new measurements, ignoring failed solves: (L,) -> (L, N, V)."""
        chunks = self._sample_replicates().split(_QUANTILE_CHUNK_ROW_COUNT, 1)
        return torch.cat([chunk.nanquantile(levels.to(chunk), 0) for chunk in chunks], 1)

    def compute_residuals(self, measured: Tensor) -> Tensor:
        """Compute the randomized quantile residuals of (N, V) `measured` cells; NaN if missing.

        A residual is the normal score of the cell's rank among new measurements. Ties are broken
        at random, so the residuals of counts and of censored cells are standard normal too. It
        draws from a stream with a fixed seed, and leaves `stream` unchanged.

        References:
            Dunn and Smyth (1996), Randomized quantile residuals.
        """
        stream = RandomStream(0)
        replicates = replace(self, stream=stream)._sample_replicates()
        measured = measured.to(replicates)
        tie_count = (replicates == measured).sum(0)
        uniform = torch.rand(measured.shape, generator=stream.generator, dtype=torch.float64)
        rank = (replicates < measured).sum(0) + uniform.to(measured.device) * (tie_count + 1)
        residuals = torch.special.ndtri(rank / (replicates.isfinite().sum(0) + 1))
        return residuals.masked_fill(measured.isnan(), torch.nan)

    def _sample_replicates(self) -> Tensor:
        """Sample (R, N, V) measurements, several for each prediction since noise costs no solve."""
        draw_count = min(
            _MAX_NOISE_DRAW_COUNT if self.task.has_likelihood else 1,
            math.ceil(_MAX_REPLICATE_COUNT / len(self.values)),
            max(1, _MAX_QUANTILE_CELL_COUNT // self.values.numel()),
        )
        return torch.cat([self.sample() for _ in range(draw_count)])


def create_predictive(
    task: InverseProblem, theta: Tensor, design: Tensor, stream: RandomStream
) -> Predictive:
    """Evaluate the model once for each draw.

    Args:
        task: The inverse problem.
        theta: The draws, (B, D).
        design: One design for all draws, (N, E), or one for each, (B, N, E).
        stream: The source of a stochastic simulator's draws, and of the measurement noise.
    """
    theta = task.parse_theta(theta)
    design = design.to(theta.device).expand(len(theta), -1, -1)
    with stream.as_global():
        values = task.evaluate_model(theta, design)
    return Predictive(task, theta, design, values, stream)
