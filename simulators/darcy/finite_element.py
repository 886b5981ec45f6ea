"""The Darcy solver of Sherki et al.: P2 finite elements in Firedrake."""

from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .field import KarhunenLoeve, compute_boundary_pressure

MAX_MESH_SIZE = 1024
#: The markers of the sides x = 0 and x = 1 in Firedrake's `UnitSquareMesh`.
_DIRICHLET_MARKERS = (1, 2)
_SOLVER_PARAMETERS = {
    "ksp_type": "preonly",
    "pc_type": "cholesky",
    "pc_factor_mat_solver_type": "cholmod",
}


class VariationalProblem:
    """The mesh and the linear solver, which are built once and reused.

    Args:
        mesh_size: The number of cells along a side.

    Attributes:
        nodes: The coordinates of the degrees of freedom, (P, 2).
    """

    def __init__(self, mesh_size: int) -> None:
        import firedrake as fd

        self._firedrake = fd
        self._mesh = fd.UnitSquareMesh(mesh_size, mesh_size, comm=fd.COMM_SELF)
        space = fd.FunctionSpace(self._mesh, "CG", 2)
        coordinates = fd.Function(fd.VectorFunctionSpace(self._mesh, "CG", 2))
        self.nodes = coordinates.interpolate(fd.SpatialCoordinate(self._mesh)).dat.data_ro.copy()
        self._log_kappa = fd.Function(space)
        self._boundary_values = fd.Function(space)
        self._pressure = fd.Function(space)
        u = fd.TrialFunction(space)
        v = fd.TestFunction(space)
        dx = fd.dx(degree=4)
        problem = fd.LinearVariationalProblem(
            fd.exp(self._log_kappa) * fd.inner(fd.grad(u), fd.grad(v)) * dx,
            fd.Constant(0.0) * v * dx,
            self._pressure,
            bcs=fd.DirichletBC(space, self._boundary_values, _DIRICHLET_MARKERS),
        )
        self._solver = fd.LinearVariationalSolver(
            problem, solver_parameters=dict(_SOLVER_PARAMETERS)
        )
        self._evaluator_points: np.ndarray | None = None
        self._evaluator: Any = None

    def compute_pressure(
        self, log_kappa: np.ndarray, boundary_values: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        """Compute the pressure at (N, 2) `points`. The other arguments are given at `nodes`."""
        self._log_kappa.dat.data[:] = log_kappa
        self._boundary_values.dat.data[:] = boundary_values
        self._solver.solve()
        if self._evaluator_points is None or not np.array_equal(self._evaluator_points, points):
            self._evaluator = self._firedrake.PointEvaluator(self._mesh, points)
            self._evaluator_points = points.copy()
        return self._evaluator.evaluate(self._pressure)


class FiredrakeSolver:
    """A sequential solver without gradients, on a mesh of `mesh_size` by `mesh_size` cells.

    Args:
        field: The log permeability.
        sigma_w: The variance of the boundary pressure's Gaussian profiles.
        mesh_size: The number of cells along a side.

    Raises:
        ImportError: If Firedrake is not installed.
    """

    def __init__(self, field: KarhunenLoeve, sigma_w: float, mesh_size: int) -> None:
        if find_spec("firedrake") is None:
            raise ImportError(
                'backend="firedrake" needs Firedrake. In a checkout, `make firedrake-env` builds '
                "an environment with it (see docs/darcy.md); or follow "
                "https://www.firedrakeproject.org/install.html. The default backend does not "
                "need it."
            )
        if not 1 <= mesh_size <= MAX_MESH_SIZE:
            raise ValueError(f"mesh_size must be from 1 to {MAX_MESH_SIZE}; got {mesh_size}.")
        self.field = field
        self.sigma_w = sigma_w
        self.mesh_size = mesh_size

    def __reduce__(self) -> tuple:
        """Pickle only the arguments, because Firedrake's objects cannot be pickled."""
        return FiredrakeSolver, (self.field, self.sigma_w, self.mesh_size)

    @cached_property
    def _discretization(self) -> tuple[VariationalProblem, Tensor, Tensor]:
        """The problem, its (P, 2) nodes, and the field's (P, D) modes at them."""
        problem = VariationalProblem(self.mesh_size)
        nodes = torch.from_numpy(problem.nodes)
        return problem, nodes, self.field.evaluate_modes(nodes)

    def __call__(self, theta: Tensor, centers: Tensor, points: Tensor) -> Tensor:
        """Compute the pressure: θ, (B, D), (e₁, e₂), (B, 2), and `points`, (B, N, 2) -> (B, N)."""
        inputs = (theta, centers, points)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise ValueError('backend="firedrake" has no gradients. Use backend="spectral".')
        batch = zip(*(tensor.detach().cpu().double() for tensor in inputs), strict=True)
        pressures = [self._compute_pressure(*arguments) for arguments in batch]
        return torch.from_numpy(np.stack(pressures)).to(theta)

    def _compute_pressure(self, theta: Tensor, centers: Tensor, points: Tensor) -> np.ndarray:
        problem, nodes, modes = self._discretization
        left, right = compute_boundary_pressure(nodes[:, 1], centers, self.sigma_w)
        boundary_values = left.where(nodes[:, 0] < 0.5, right)
        log_kappa = modes @ theta
        return problem.compute_pressure(log_kappa.numpy(), boundary_values.numpy(), points.numpy())
