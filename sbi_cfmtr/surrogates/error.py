"""The error of a surrogate's predictions, in units of a task's noise."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..numerics.random import seed_globals
from ..problem.inverse_problem import InverseProblem

_ERROR_DRAW_COUNT = 4
#: The log ratio of a value that only the surrogate can produce, such as a count at a mean of 0.
_IMPOSSIBLE_VALUE_NATS = 50.0


class SurrogateError(NamedTuple):
    """The error of a surrogate on true solves that it was not trained on.

    Attributes:
        rms: The root mean square error of a measured cell, in standard deviations of the noise.
        maximum: The largest error of a cell, in the same unit.
        kl_bound: The mean Kullback-Leibler divergence between the true likelihood of a set and
            the surrogate's, in nats. It bounds the mean divergence between their posteriors.
        solve_count: The number of held-out solves, which are draws from the prior.

    Examples:
        >>> error = posterior.surrogate.error
        >>> error.rms < error.maximum
        True
    """

    rms: float
    maximum: float
    kl_bound: float
    solve_count: int

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Self:
        """Create an error from a result of `to_header`."""
        return cls(header["rms"], header["maximum"], header["kl_bound"], header["solves"])

    def to_header(self) -> dict[str, Any]:
        """Return the fields under their keys in stored files."""
        return {
            "rms": self.rms,
            "maximum": self.maximum,
            "kl_bound": self.kl_bound,
            "solves": self.solve_count,
        }


@torch.no_grad()
def estimate_squared_errors(
    task: InverseProblem, predicted: Tensor, expected: Tensor, theta: Tensor, design: Tensor
) -> Tensor:
    """Return the (B, N, V) squared errors of `predicted`, in variances of the noise at `theta`.

    A cell's squared error is the symmetrized Kullback-Leibler divergence between its two noise
    distributions. For Gaussian noise that is (difference / sd)², and it is infinite where the
    surrogate excludes a possible measurement or a value is NaN. For other noise, a single estimate
    may be negative.
    """
    theta = theta.double()
    expected = expected.double()
    predicted = task.screen_predictions(predicted.double(), theta, design)
    squared_errors = torch.zeros_like(expected)
    for seed in range(_ERROR_DRAW_COUNT):
        for first, second, penalty in (
            (expected, predicted, math.inf),
            (predicted, expected, _IMPOSSIBLE_VALUE_NATS),
        ):
            with seed_globals(seed):  # The same noise on both sides cancels its variance.
                measured = task.sample_measurements(first, theta, design)
            log_ratios = task.compute_cell_log_prob(first, theta, design, measured)
            log_ratios = log_ratios - task.compute_cell_log_prob(second, theta, design, measured)
            squared_errors += log_ratios.nan_to_num(math.inf, penalty, math.inf)
    has_failed = ~(predicted.isfinite() & expected.isfinite())
    return (squared_errors / _ERROR_DRAW_COUNT).masked_fill(has_failed, math.inf)


def measure_surrogate_error(
    task: InverseProblem, predicted: Tensor, expected: Tensor, theta: Tensor, design: Tensor
) -> SurrogateError:
    """Compare `predicted` with the true (B, N, V) values `expected` at `theta` and `design`."""
    squared_errors = estimate_squared_errors(task, predicted, expected, theta, design)
    mean_squared_error = max(float(squared_errors.mean()), 0.0)
    cell_count = task.design_sampler.mean_row_count * expected.shape[2]
    return SurrogateError(
        rms=math.sqrt(mean_squared_error),
        maximum=float(squared_errors.max().relu().sqrt()),
        kl_bound=cell_count * mean_squared_error / 2,
        solve_count=len(theta),
    )
