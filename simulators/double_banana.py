"""Detommaso et al.'s two-dimensional problem, whose posterior has two thin, curved branches."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Independent, Normal

from sbi_cfmtr import GaussianNoise, Task


class DoubleBanana(Task):
    """The task d = log[(1 - θ₁)² + 100 (θ₂ - θ₁²)²] plus noise, with θ standard normal.

    Args:
        noise_sd: The standard deviation of a measurement.
        num_rows: The number of rows in a set, or its range, (minimum, maximum).

    Attributes:
        x_o: The observation of Detommaso et al. (2018), (1, 1).
    """

    x_o = torch.tensor([[3.5786]])

    def __init__(self, noise_sd: float = 0.3, num_rows: int | Sequence[int] = 1) -> None:
        super().__init__(
            Independent(Normal(torch.zeros(2), 1.0), 1),
            _compute_log_rosenbrock,
            noise=GaussianNoise(noise_sd),
            num_rows=num_rows,
            parameter_names=["theta_1", "theta_2"],
            measured_names=["d"],
        )


def _compute_log_rosenbrock(theta: Tensor, design: Tensor) -> Tensor:
    theta_1, theta_2 = theta.split(1, -1)
    prediction = ((1 - theta_1) ** 2 + 100 * (theta_2 - theta_1**2) ** 2).log()
    return prediction.expand(-1, design.shape[1])
