"""The SEIR epidemic: six rates from counts of the infected and the removed."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure, FigureBase
from numpy.typing import ArrayLike
from sbi.utils import BoxUniform
from torch import Tensor

from sbi_cfmtr import GaussianNoise, Task

from .seir_figure import draw_seir
from .seir_model import SEIRModel


class SEIR(Task):
    """The SEIR task: θ = (β₁, α, γʳ, γᵈ₁, β₂, γᵈ₂), uniform on [0, 1].

    A row is (time, infected, removed).

    Args:
        noise_sd: The standard deviation of both measured columns, or of each.
        num_rows: The number of rows in a set, or its range, (minimum, maximum).
        time_range: The interval in which measurement times are uniform.
        susceptible: S at time 0.
        exposed: E at time 0.
        switch_time: The time at which β and γᵈ are halfway between their two values.
        steepness: The rate of that transition.

    Attributes:
        model: Maps θ, (B, 6), and times, (B, N), to all four compartments, (B, N, 4).
    """

    def __init__(
        self,
        noise_sd: float | Sequence[float] = (2.0, 1.0),
        num_rows: int | Sequence[int] = (2, 8),
        time_range: Sequence[float] = (1.0, 3.0),
        susceptible: float = 99.0,
        exposed: float = 1.0,
        switch_time: float = 2.1,
        steepness: float = 7.0,
    ) -> None:
        if not (susceptible > 0 and exposed > 0):
            raise ValueError(
                f"susceptible and exposed must be positive; got {susceptible} and {exposed}."
            )
        self.model = SEIRModel(susceptible, exposed, switch_time, steepness)
        self.time_range = time_range
        super().__init__(
            BoxUniform(torch.zeros(6), torch.ones(6)),
            self._predict_counts,
            self._sample_times,
            GaussianNoise(noise_sd),
            num_rows=num_rows,
            parameter_names=["beta_1", "alpha", "gamma_r", "gamma_d1", "beta_2", "gamma_d2"],
            design_names=["time"],
            measured_names=["infected", "removed"],
            any_device=True,
        )

    def _sample_times(self, set_count: int, row_count: int) -> Tensor:
        return torch.empty(set_count, row_count, 1).uniform_(*self.time_range)

    def _predict_counts(self, theta: Tensor, design: Tensor) -> Tensor:
        return self.model(theta, design[..., 0])[..., 2:]

    def plot(
        self,
        samples: ArrayLike,
        x_o: ArrayLike,
        truth: ArrayLike | None = None,
        figure: FigureBase | None = None,
    ) -> FigureBase:
        """Plot the posterior's epidemic curves and its marginals.

        Args:
            samples: Posterior draws, (M, 6).
            x_o: The observed set, (N, 3).
            truth: The true parameters, (6,) or (1, 6), if they are known.
            figure: A matplotlib figure or subfigure to draw in; by default a new figure.

        Returns:
            The figure.
        """
        figure = figure or Figure(figsize=(13, 4.5), layout="constrained")
        true_theta = None if truth is None else self.parse_theta(truth)
        rows = self.schema.parse_observation(x_o).rows
        draw_seir(figure, self.model, self.parse_theta(samples).cpu(), rows, true_theta)
        return figure
