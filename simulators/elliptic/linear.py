"""A source term on an interval, from point values of the solution. The posterior is Gaussian."""

from collections.abc import Sequence

import numpy as np
import skfem
import torch
from numpy.typing import ArrayLike
from scipy.linalg import solveh_banded
from skfem.models import laplace, mass
from torch import Tensor

from sbi_cfmtr import GaussianField, GaussianNoise, Task, apply_linear

from .sensors import create_sensor_design, interpolate_field

MAX_NODE_COUNT = 100_000
_SENSOR_INTERVAL_COUNT = 16
#: The number of unit vectors that are transformed at once, for the prior variance.
_UNIT_VECTOR_BATCH_SIZE = 256


class EllipticLinear(Task):
    """The task -u″ + u = θ on (0, 1), with u(0) = 1 and u(1) = 0, in linear elements.

    A row is (x, u).

    Args:
        num_nodes: The number of mesh nodes, and so of parameters.
        noise_sd: The standard deviation of a measurement.
        num_rows: The number of sensors, or its range, (minimum, maximum).
        sensors: "grid" for multiples of 1/16, or "random" for uniform positions.
        smoothness: γ in the prior's covariance, (I - γΔ)⁻¹, with natural boundary conditions.

    Attributes:
        nodes: The coordinate of each parameter, (D,).
    """

    def __init__(
        self,
        num_nodes: int = 1025,
        noise_sd: float = 0.01,
        num_rows: int | Sequence[int] = 15,
        sensors: str = "grid",
        smoothness: float = 0.1,
    ) -> None:
        if not (num_nodes in range(4, MAX_NODE_COUNT + 1) and smoothness > 0):
            raise ValueError(
                f"num_nodes must be from 4 to {MAX_NODE_COUNT:,}, and smoothness positive; got "
                f"{num_nodes} and {smoothness}."
            )
        self.nodes = torch.linspace(0, 1, num_nodes, dtype=torch.float64)
        basis = skfem.Basis(skfem.MeshLine(self.nodes.numpy()), skfem.ElementLineP1())
        stiffness_matrix = laplace.assemble(basis)
        mass_matrix = mass.assemble(basis)
        # Only the interior nodes have equations.
        system = (stiffness_matrix + mass_matrix)[1:-1]
        self._load_matrix = mass_matrix[1:-1]
        self._bands = np.stack([system.diagonal(1), system.diagonal(0)])[::-1].copy()
        boundary_load = system[:, :1].toarray()
        self._homogeneous_solution = torch.from_numpy(-self._solve_system(boundary_load)[:, 0])
        super().__init__(
            GaussianField(0.0, mass_matrix + smoothness * stiffness_matrix),
            self._predict_sensor_values,
            create_sensor_design(sensors, _SENSOR_INTERVAL_COUNT, dimension=1),
            GaussianNoise(noise_sd),
            num_rows=num_rows,
            design_names=["x"],
            measured_names=["u"],
        )

    def _solve_system(self, load: np.ndarray) -> np.ndarray:
        return solveh_banded(self._bands, load, check_finite=False)

    def _predict_sensor_values(self, theta: Tensor, design: Tensor) -> Tensor:
        points = torch.nn.functional.pad(design, (0, 1))
        return interpolate_field(self.solution(theta)[..., None], points)

    def solution(self, theta: Tensor) -> Tensor:
        """Solve the equation, differentiably.

        Args:
            theta: The source term at the `nodes`, (B, D).

        Returns:
            u at the `nodes`, (B, D).
        """
        interior = apply_linear(
            theta,
            lambda source: self._solve_system(self._load_matrix @ source),
            lambda gradient: self._load_matrix.T @ self._solve_system(gradient),
        )
        ones = torch.ones_like(theta[:, :1])
        return torch.cat([ones, interior + self._homogeneous_solution.to(theta), 0 * ones], 1)

    def exact_moments(self, x_o: ArrayLike) -> tuple[Tensor, Tensor]:
        """Compute the posterior's moments in closed form, in O(D²) time.

        Args:
            x_o: The observed set, (N, 2).

        Returns:
            The mean and the variance at each node, each (D,).
        """
        design, measured = self.schema.split_rows(self.schema.parse_observation(x_o).rows.double())
        # The prior has mean 0, so this map from a standard normal z to θ is linear.
        to_theta = self.normalizer.to_theta
        node_count = len(self.nodes)
        with torch.enable_grad():
            z = design.new_zeros(len(design), node_count, requires_grad=True)
            offset = self._predict_sensor_values(to_theta(z), design[:, None])
            (jacobian,) = torch.autograd.grad(offset.sum(), z)
        noise_variance = self.observation_model(offset[None].detach(), z[:1], design).variance[
            0, :, 0
        ]
        cross_covariance = to_theta(jacobian)
        gain = torch.linalg.solve(jacobian @ jacobian.T + noise_variance.diag(), cross_covariance)
        unit_vectors = (
            torch.nn.functional.one_hot(indices, node_count).double()
            for indices in torch.arange(node_count).split(_UNIT_VECTOR_BATCH_SIZE)
        )
        prior_variance = torch.stack([to_theta(batch).square().sum(0) for batch in unit_vectors])
        mean = (measured - offset.detach())[:, 0] @ gain
        return mean, prior_variance.sum(0) - (gain * cross_covariance).sum(0)
