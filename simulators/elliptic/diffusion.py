"""A banded finite-element solver for steady diffusion on the unit square, and its adjoint."""

from typing import Any

import numpy as np
import skfem
import torch
from scipy import sparse
from scipy.linalg import LinAlgError, cho_solve_banded, cholesky_banded
from skfem.models import laplace
from torch import Tensor
from torch.autograd.function import once_differentiable


class DiffusionSolver:
    """The solver of -∇·(κ∇u) = 0, with u = 0 at the bottom and u = 1 at the top.

    κ is constant in each element. The stiffness matrix is linear in κ, so one sparse product
    assembles its band, and another the load on the free nodes from the boundary values.

    Args:
        basis: Bilinear elements on a uniform mesh.

    Attributes:
        band_shape: The shape of a banded Cholesky factor: (bandwidth, number of free nodes).
    """

    def __init__(self, basis: skfem.Basis) -> None:
        y = basis.mesh.p[1]
        self._is_free = (y > 0) & (y < 1)
        self._boundary_values = (y == 1).astype(float)
        self._element_nodes = basis.element_dofs.T
        self._element_stiffness = laplace.elemental(basis).tolocal()[0]
        free_indices = self._is_free.cumsum() - 1
        element, i, j, values = (
            array.ravel()
            for array in np.broadcast_arrays(
                np.arange(len(self._element_nodes))[:, None, None],
                self._element_nodes[:, :, None],
                self._element_nodes[:, None],
                self._element_stiffness,
            )
        )
        is_lower = self._is_free[i] & self._is_free[j] & (i >= j)
        diagonal = (free_indices[i] - free_indices[j])[is_lower]
        column = free_indices[j][is_lower]
        self.band_shape = (int(diagonal.max()) + 1, int(self._is_free.sum()))
        flat_indices = column * self.band_shape[0] + diagonal
        self._band_indices, entry = np.unique(flat_indices, return_inverse=True)
        self._band_operator = sparse.csr_array((values[is_lower], (entry, element[is_lower])))
        boundary_load = -values * self._boundary_values[j]
        self._load_operator = sparse.csr_array((boundary_load, (i, element)))[self._is_free]

    def __call__(self, kappa: Tensor) -> Tensor:
        """Solve for u, differentiably: (B, elements) -> (B, nodes)."""
        return _DiffusionFunction.apply(self, kappa)

    def compute_cholesky(self, kappa: np.ndarray) -> np.ndarray:
        """Return the banded Cholesky factor, or NaN if `kappa` is too ill-conditioned."""
        band = np.zeros(self.band_shape, order="F")
        band.ravel("F")[self._band_indices] = self._band_operator @ kappa
        try:
            return cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        except LinAlgError:
            return band + np.nan

    def compute_solution(self, factor: np.ndarray, kappa: np.ndarray) -> np.ndarray:
        """Return u at all nodes, given `kappa` and its Cholesky `factor`."""
        return self._boundary_values + self._solve_system(factor, self._load_operator @ kappa)

    def compute_vjp(self, factor: np.ndarray, u: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        """Return the gradient of `cotangent @ u` with respect to κ, from one adjoint solve."""
        adjoint = self._solve_system(factor, cotangent[self._is_free])[self._element_nodes]
        return -np.einsum("ek,ek->e", adjoint @ self._element_stiffness, u[self._element_nodes])

    def _solve_system(self, factor: np.ndarray, load: np.ndarray) -> np.ndarray:
        """Return nodal values, 0 on the boundary, for a `load` on the free nodes."""
        values = np.zeros(len(self._is_free))
        values[self._is_free] = cho_solve_banded((factor, True), load, check_finite=False)
        return values


class _DiffusionFunction(torch.autograd.Function):
    """The map from κ to u, differentiated through its adjoint."""

    @staticmethod
    def forward(ctx: Any, solver: DiffusionSolver, kappa: Tensor) -> Tensor:
        kappa_array = kappa.detach().cpu().double().numpy()
        ctx.solver = solver
        ctx.factors = list(map(solver.compute_cholesky, kappa_array))
        ctx.u = np.stack(list(map(solver.compute_solution, ctx.factors, kappa_array)))
        return torch.from_numpy(ctx.u).to(kappa)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, Tensor]:
        (cotangent,) = grad_outputs
        inputs = zip(ctx.factors, ctx.u, cotangent.cpu().double().numpy(), strict=True)
        gradients = [ctx.solver.compute_vjp(*arguments) for arguments in inputs]
        return None, torch.from_numpy(np.stack(gradients)).to(cotangent)
