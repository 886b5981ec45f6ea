"""Huan and Marzouk's one-parameter problem, whose posterior can be computed by quadrature."""

from collections.abc import Sequence

import torch
from sbi.utils import BoxUniform
from torch import Tensor

from sbi_cfmtr import GaussianNoise, Task


class Toy(Task):
    """The task d = e² m³ + m exp(-|0.2 - e|) plus noise, with m and e uniform on [0, 1].

    θ is (m,), and a row is (e, d).

    Args:
        noise_sd: The standard deviation of a measurement.
        num_rows: The number of rows in a set, or its range, (minimum, maximum).
    """

    def __init__(self, noise_sd: float = 0.01, num_rows: int | Sequence[int] = (1, 8)) -> None:
        super().__init__(
            BoxUniform(torch.zeros(1), torch.ones(1)),
            _predict_response,
            _sample_design,
            GaussianNoise(noise_sd),
            num_rows=num_rows,
            parameter_names=["m"],
            design_names=["e"],
            measured_names=["d"],
            any_device=True,
        )


def _sample_design(set_count: int, row_count: int) -> Tensor:
    return torch.rand(set_count, row_count, 1)


def _predict_response(theta: Tensor, e: Tensor) -> Tensor:
    m = theta[:, None]
    return e**2 * m**3 + m * torch.exp(-(0.2 - e).abs())
