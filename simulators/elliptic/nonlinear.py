"""A log conductivity on the unit square, from point values of the pressure."""

import math
from collections.abc import Sequence

import numpy as np
import skfem
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import sparse
from skfem.models import laplace, mass
from torch import Tensor

from sbi_cfmtr import GaussianField, GaussianNoise, Task

from ..field_figure import draw_field
from .diffusion import DiffusionSolver
from .sensors import create_sensor_design, interpolate_field

MAX_NODES_PER_SIDE = 257
_SENSOR_INTERVAL_COUNT = 8
#: A batch keeps its Cholesky factors for the adjoint, with at most this many elements in total.
_MAX_FACTOR_ELEMENTS = 1 << 24


class EllipticNonlinear(Task):
    """The task -∇·(exp(θ)∇u) = 0 on the unit square, in bilinear elements.

    u is 0 at the bottom and 1 at the top, and the sides have no flux. θ is a grid, flattened from
    [x, y]. A row is (x, y, u).

    Args:
        num_nodes: The number of mesh nodes, and so of parameters: a square number.
        noise_sd: The standard deviation of a measurement.
        num_rows: The number of sensors, or its range, (minimum, maximum).
        sensors: "grid" for multiples of 1/8, or "random" for uniform positions.
        smoothness: γ in the prior's covariance, (I - γΔ)⁻², with natural boundary conditions.

    Attributes:
        nodes: The coordinates of each parameter, (D, 2).
        nodes_per_side: The square root of `num_nodes`.
    """

    def __init__(
        self,
        num_nodes: int = 1089,
        noise_sd: float = 0.1,
        num_rows: int | Sequence[int] = 49,
        sensors: str = "grid",
        smoothness: float = 0.1,
    ) -> None:
        valid_node_counts = [side**2 for side in range(3, MAX_NODES_PER_SIDE + 1)]
        if not (num_nodes in valid_node_counts and smoothness > 0):
            raise ValueError(
                f"num_nodes must be a square from 3² to {MAX_NODES_PER_SIDE}², such as 289, 1089, "
                f"4225 or 16641, and smoothness positive; got {num_nodes} and {smoothness}."
            )
        self.nodes_per_side = math.isqrt(num_nodes)
        axis = np.linspace(0, 1, self.nodes_per_side)
        basis = skfem.Basis(skfem.MeshQuad.init_tensor(axis, axis), skfem.ElementQuad1())
        self.nodes = torch.from_numpy(basis.mesh.p.T)
        self._solver = DiffusionSolver(basis)
        mass_matrix = mass.assemble(basis)
        operator = mass_matrix + smoothness * laplace.assemble(basis)
        inverse_lumped_mass = sparse.diags_array(1 / (mass_matrix @ np.ones(num_nodes)))
        super().__init__(
            GaussianField(0.0, operator @ inverse_lumped_mass @ operator),
            self._predict_sensor_values,
            create_sensor_design(sensors, _SENSOR_INTERVAL_COUNT, dimension=2),
            GaussianNoise(noise_sd),
            num_rows=num_rows,
            design_names=["x", "y"],
            measured_names=["u"],
            batch_size=max(1, _MAX_FACTOR_ELEMENTS // math.prod(self._solver.band_shape)),
        )

    def _predict_sensor_values(self, theta: Tensor, design: Tensor) -> Tensor:
        return interpolate_field(self.solution(theta), design)

    def solution(self, theta: Tensor) -> Tensor:
        """Solve the equation, differentiably.

        Args:
            theta: The log conductivity at the `nodes`, (B, D).

        Returns:
            u on the grid, (B, nodes_per_side, nodes_per_side), indexed [x, y].
        """
        grid_shape = (self.nodes_per_side, self.nodes_per_side)
        log_kappa = torch.nn.functional.avg_pool2d(theta.reshape(-1, 1, *grid_shape), 2, stride=1)
        return self._solver(log_kappa.flatten(1).exp()).view(-1, *grid_shape)

    def plot(self, samples: ArrayLike, x_o: ArrayLike) -> Figure:
        """Plot the posterior mean and standard deviation of θ, with the sensors.

        Args:
            samples: Posterior draws, (M, D).
            x_o: The observed set, (N, 3).

        Returns:
            A matplotlib figure.
        """
        figure = Figure(figsize=(9, 3.8), layout="constrained")
        sensors = self.schema.parse_observation(x_o).rows[:, :2]
        grids = self.parse_theta(samples).cpu().unflatten(1, (self.nodes_per_side, -1))
        sd, mean = torch.std_mean(grids, 0)
        fields = {"posterior mean of θ": mean, "posterior sd of θ": sd}
        for axes, (title, field) in zip(figure.subplots(1, 2), fields.items(), strict=True):
            figure.colorbar(draw_field(axes, field, sensors, title, marker_size=12))
        return figure
