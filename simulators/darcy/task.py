"""The Darcy task, and the fields that its parameters represent."""

import math
from collections.abc import Callable, Sequence

import torch
from matplotlib.figure import Figure, FigureBase
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Independent, Normal

from sbi_cfmtr import GaussianNoise, Task

from .field import FieldSummary, KarhunenLoeve
from .figure import draw_darcy
from .finite_element import FiredrakeSolver
from .spectral import SpectralSolver

MAX_RESOLUTION = 1024
_GRID_POINTS_PER_CHUNK = 1 << 20
_MAX_PLOTTED_DRAW_COUNT = 1000
_SENSOR_COLUMNS = slice(0, 2)
_CENTER_COLUMNS = slice(2, 4)


class Darcy(Task):
    """The task -∇·(κ∇u) = 0 on the unit square, with log κ a Gaussian field of coefficients θ.

    A row is (x, y, e1, e2, pressure). The pressure is exp(-(y - e1)² / 2 sigma_w) on the left side
    and -exp(-(y - e2)² / 2 sigma_w) on the right. The top and the bottom have no flux.

    Args:
        backend: "spectral", or "firedrake" for the finite elements of Sherki et al.
        noise_sd: The standard deviation of a measurement.
        num_rows: The number of sensors, or its range, (minimum, maximum).
        sigma_w: The variance of the boundary pressure's Gaussian profiles.
        num_modes: The number of Karhunen-Loève modes, and so of parameters.
        length_scale: ℓ in the field's kernel, variance · exp(-distance² / 2ℓ²).
        variance: The variance of log κ.
        tolerance: The spectral solver's relative L² error.
        mesh_size: The number of Firedrake's cells along a side.

    Attributes:
        field: Maps θ, (B, D), and points, (P, 2), to log κ, (B, P).
        solver: Maps θ, (B, D), (e1, e2), (B, 2), and points, (B, N, 2), to the pressure, (B, N).
    """

    def __init__(
        self,
        backend: str = "spectral",
        noise_sd: float = 0.01,
        num_rows: int | Sequence[int] = (2, 8),
        sigma_w: float = 1.0,
        num_modes: int = 16,
        length_scale: float = math.sqrt(0.1),
        variance: float = 1.0,
        tolerance: float = 1e-3,
        mesh_size: int = 64,
    ) -> None:
        if not (sigma_w > 0 and tolerance > 0):
            raise ValueError(
                f"sigma_w and tolerance must be positive; got {sigma_w} and {tolerance}."
            )
        self.field = KarhunenLoeve(num_modes, length_scale, variance)
        self.solver: Callable[[Tensor, Tensor, Tensor], Tensor]
        if backend == "spectral":
            self.solver = SpectralSolver(self.field, sigma_w, tolerance)
        elif backend == "firedrake":
            self.solver = FiredrakeSolver(self.field, sigma_w, mesh_size)
        else:
            raise ValueError(f'backend must be "spectral" or "firedrake"; got {backend!r}.')
        super().__init__(
            Independent(Normal(torch.zeros(num_modes), 1.0), 1),
            self._predict_pressure,
            _sample_design,
            GaussianNoise(noise_sd),
            num_rows=num_rows,
            design_names=["x", "y", "e1", "e2"],
            measured_names=["pressure"],
            constant_design=["e1", "e2"],
            any_device=backend == "spectral",
        )

    def _predict_pressure(self, theta: Tensor, design: Tensor) -> Tensor:
        points, centers = design.split(2, -1)
        if not ((points >= 0) & (points <= 1)).all():
            raise ValueError("Darcy's sensors must lie in the unit square, 0 <= x, y <= 1.")
        if not (theta.isfinite().all() and centers.isfinite().all()):
            raise ValueError("Darcy's parameters and e1, e2 must be finite.")
        if (centers == centers[:, :1]).all():
            return self.solver(theta, centers[:, 0], points)
        # Rows with different boundary conditions need separate solves.
        row_theta = theta.repeat_interleave(design.shape[1], 0)
        pressure = self.solver(row_theta, centers.flatten(0, 1), points.reshape(-1, 1, 2))
        return pressure.view(design.shape[:2])

    def fields(
        self, theta: ArrayLike, e: Sequence[float] | Tensor, resolution: int = 64
    ) -> dict[str, Tensor]:
        """Compute the permeability and the pressure on a grid of the unit square.

        Args:
            theta: The parameters, (B, D) or (D,).
            e: The centers of the boundary profiles, (e1, e2).
            resolution: The number of grid points from 0 to 1 along each side.

        Returns:
            `log_kappa`, `kappa` and `pressure`, each (B, resolution, resolution), indexed [x, y].

        Raises:
            ValueError: If `resolution` is not from 2 to 1024.
        """
        if not 2 <= resolution <= MAX_RESOLUTION:
            raise ValueError(f"resolution must be from 2 to {MAX_RESOLUTION}; got {resolution}.")
        theta = self.parse_theta(theta)
        axis = torch.linspace(0, 1, resolution).to(theta)
        points = torch.cartesian_prod(axis, axis)
        design = torch.cat([points, torch.as_tensor(e).to(theta).expand(len(points), 2)], 1)
        pressure = self.forward(theta, design)
        log_kappa = self.field(theta, points)
        fields = {"log_kappa": log_kappa, "kappa": log_kappa.exp(), "pressure": pressure}
        return {name: field.view(-1, resolution, resolution) for name, field in fields.items()}

    def posterior_fields(
        self, samples: ArrayLike, x_o: ArrayLike, resolution: int = 64
    ) -> dict[str, FieldSummary]:
        """Compute the mean and the standard deviation of each of `fields` over draws.

        Args:
            samples: Posterior draws, (M, D).
            x_o: The observed set, (N, 5), whose e1 and e2 give the boundary conditions.
            resolution: The number of grid points from 0 to 1 along each side.

        Returns:
            (mean, sd) for `log_kappa`, `kappa` and `pressure`, each (resolution, resolution).

        Raises:
            ValueError: If e1 or e2 varies within `x_o`, or if there are fewer than 2 draws.
        """
        observed = self.schema.parse_observation(x_o)
        is_nonconstant = self.schema.flag_nonconstant_cells(observed)
        reason = "a pressure field needs one e1 and e2."
        self.schema.raise_for_cells(observed, is_nonconstant, reason)
        samples = self.parse_theta(samples)
        if len(samples) < 2:
            raise ValueError(f"A standard deviation needs at least 2 draws; got {len(samples)}.")
        centers = observed.rows[0, _CENTER_COLUMNS]
        moments: dict[str, Tensor] = {}
        for chunk in samples.split(max(1, _GRID_POINTS_PER_CHUNK // resolution**2)):
            for name, field in self.fields(chunk, centers, resolution).items():
                sums = torch.stack([field.double().sum(0), field.double().square().sum(0)])
                moments[name] = moments.get(name, 0) + sums / len(samples)
        return {
            name: FieldSummary(mean.float(), (mean_square - mean**2).clamp(min=0).sqrt().float())
            for name, (mean, mean_square) in moments.items()
        }

    def plot(
        self,
        samples: ArrayLike,
        x_o: ArrayLike,
        truth: ArrayLike | None = None,
        figure: FigureBase | None = None,
    ) -> FigureBase:
        """Plot the posterior mean and standard deviation of the fields, with the sensors.

        Args:
            samples: Posterior draws, (M, D), of which the first 1,000 are used.
            x_o: The observed set, (N, 5).
            truth: The true parameters, (D,) or (1, D), if they are known.
            figure: A matplotlib figure or subfigure to draw in; by default a new figure.

        Returns:
            The figure.
        """
        figure = figure or Figure(figsize=(9 if truth is None else 13, 7), layout="constrained")
        rows = self.schema.parse_observation(x_o).rows
        draws = self.parse_theta(samples)[:_MAX_PLOTTED_DRAW_COUNT].cpu()
        true_fields = None if truth is None else self.fields(truth, rows[0, _CENTER_COLUMNS])
        summaries = self.posterior_fields(draws, rows)
        draw_darcy(figure, summaries, true_fields, rows[:, _SENSOR_COLUMNS])
        return figure


def _sample_design(set_count: int, row_count: int) -> Tensor:
    centers = torch.rand(set_count, 1, 2).expand(-1, row_count, -1)
    return torch.cat([torch.rand(set_count, row_count, 2), centers], -1)
