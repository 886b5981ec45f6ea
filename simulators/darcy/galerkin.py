"""The Legendre-Galerkin discretization of -∇·(κ∇u) = 0 at one order.

Arrays of coefficients are (x functions, y functions, batch), so that each step is a large matrix
product over the batch, and no stiffness matrix is formed.
"""

from typing import Any

import torch
from torch import Tensor

from .field import compute_gauss_legendre

MAX_ITERATIONS = 500
#: The relative tolerance of the squared residual is the dtype's epsilon to this power.
_TOLERANCE_EXPONENT = 1.3


def evaluate_legendre(x: Tensor, polynomial_count: int) -> Tensor:
    """Evaluate the orthonormal Legendre polynomials on [0, 1]: (...) -> (..., polynomial_count)."""
    s = 2 * x - 1
    p = [torch.ones_like(s), s]
    for n in range(1, polynomial_count - 1):
        p.append(torch.addcmul(p[-2] * (-n / (n + 1)), s, p[-1], value=(2 * n + 1) / (n + 1)))
    return torch.stack(p, -1) * torch.arange(1, 2 * polynomial_count, 2).to(x).sqrt()


def _create_derivative_matrix(polynomial_count: int) -> Tensor:
    """Create the matrix that differentiates a series of the polynomials of `evaluate_legendre`."""
    degrees = torch.arange(polynomial_count, dtype=torch.float64)
    norms = (2 * degrees + 1).sqrt()
    differences = degrees - degrees[:, None]
    return 2 * torch.outer(norms, norms) * ((differences > 0) & (differences % 2 == 1))


def _diagonalize_laplacian(basis: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the eigenpairs of -d²/dx² in the span of `basis`, whose columns are series."""
    basis = torch.linalg.qr(basis).Q
    derivatives = _create_derivative_matrix(len(basis)) @ basis
    values, vectors = torch.linalg.eigh(derivatives.T @ derivatives)
    return values, basis @ vectors


class GalerkinSpace:
    """A tensor-product space of polynomials, in a basis that diagonalizes the Laplacian.

    The first two x functions, 1 - x and x, represent the boundary values. The others vanish on
    both sides.

    Args:
        nx: The number of polynomials in x.
        ny: The number of polynomials in y.
        dtype: The dtype of the solves.
        device: The device of the solves.

    Attributes:
        y: The quadrature nodes in y, (qy,).
        points: All quadrature nodes, (qx qy, 2).
    """

    def __init__(self, nx: int, ny: int, dtype: torch.dtype, device: torch.device) -> None:
        endpoint_values = evaluate_legendre(torch.tensor([0.0, 1.0], dtype=torch.float64), nx)
        null_space = torch.linalg.svd(endpoint_values).Vh[2:].T
        x_eigenvalues, interior_basis = _diagonalize_laplacian(null_space)
        boundary_basis = torch.zeros(nx, 2, dtype=torch.float64)
        boundary_basis[:2] = torch.linalg.inv(endpoint_values[:, :2])
        x_basis = torch.cat([boundary_basis, interior_basis], 1)
        y_eigenvalues, y_basis = _diagonalize_laplacian(torch.eye(ny, dtype=torch.float64))
        x, x_weights = compute_gauss_legendre(nx + 2)
        y, y_weights = compute_gauss_legendre(ny + 2)

        def cast_tensor(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype).contiguous()

        def evaluate_basis(basis: Tensor, nodes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            """Return the values and derivatives of `basis`, times the roots of `weights`."""
            polynomials = weights.sqrt()[:, None] * evaluate_legendre(nodes, len(basis))
            derivatives = polynomials @ _create_derivative_matrix(len(basis)) @ basis
            return cast_tensor(polynomials @ basis), cast_tensor(derivatives)

        self.y = cast_tensor(y)
        self.points = cast_tensor(torch.cartesian_prod(x, y))
        self._x_basis = cast_tensor(x_basis)
        self._y_basis = cast_tensor(y_basis)
        x_values, x_derivatives = evaluate_basis(x_basis, x, x_weights)
        y_values, y_derivatives = evaluate_basis(y_basis, y, y_weights)
        self._x_operator = torch.cat([x_derivatives, x_values])
        self._y_operator = torch.stack([y_values, y_derivatives]).repeat_interleave(len(x), 0)
        self._y_projection = cast_tensor(y_weights.sqrt()) * y_values.T
        inverse = torch.cat([torch.zeros(2, ny), 1 / (x_eigenvalues[:, None] + y_eigenvalues)])
        self._inverse_laplacian = cast_tensor(inverse[..., None])

    def compute_gradient(self, coefficients: Tensor) -> Tensor:
        """Compute ∇u times the root of the quadrature weight: (nx, ny, B) -> (2, qx, qy, B)."""
        partial = self._x_operator @ coefficients.flatten(1)
        partial = partial.unflatten(1, coefficients.shape[1:])
        return torch.bmm(self._y_operator, partial).unflatten(0, (2, -1))

    def apply_stiffness(self, kappa: Tensor, coefficients: Tensor) -> Tensor:
        """Multiply (nx, ny, B) `coefficients` by the stiffness matrix of `kappa`, (qx, qy, B)."""
        flux = (self.compute_gradient(coefficients) * kappa).flatten(0, 1)
        partial = torch.bmm(self._y_operator.mT, flux)
        return (self._x_operator.T @ partial.flatten(1)).view(coefficients.shape)

    def solve_interior(self, kappa: Tensor, load: Tensor) -> Tensor:
        """Solve for the interior coefficients by conjugate gradients; NaN without convergence.

        With L the Laplacian and A the stiffness matrix, the preconditioner L⁻¹ A(1/κ) L⁻¹ reaches
        nearly the precision of the dtype in a few iterations, if κ is smooth.
        """
        inverse_kappa = 1 / kappa
        tolerance = torch.finfo(load.dtype).eps ** _TOLERANCE_EXPONENT
        solution = torch.zeros_like(load)
        direction = torch.zeros_like(load)
        residual = load.clone()
        previous_energy = torch.ones_like(load[0, 0])
        for iteration in range(MAX_ITERATIONS):
            preconditioned = self.apply_stiffness(inverse_kappa, self._inverse_laplacian * residual)
            preconditioned.mul_(self._inverse_laplacian)
            energy = (residual * preconditioned).sum((0, 1))
            if iteration == 0:
                threshold = tolerance * energy
            is_active = energy > threshold
            if not is_active.any():
                return solution
            # Converged systems take zero steps, so that no result depends on its batch.
            beta = torch.where(is_active, energy / previous_energy, 0)
            direction = preconditioned.addcmul_(direction, beta)
            image = self.apply_stiffness(kappa, direction)
            step_size = torch.where(is_active, energy / (direction * image).sum((0, 1)), 0)
            solution.addcmul_(direction, step_size)
            residual.addcmul_(image, step_size, value=-1)
            previous_energy = energy
        return solution.masked_fill_(is_active, torch.nan)

    def compute_series(self, log_kappa: Tensor, boundary_pressure: Tensor) -> Tensor:
        """Compute the Legendre series of u, (B, nx, ny).

        Args:
            log_kappa: log κ at `points`, (qx qy, B).
            boundary_pressure: The pressure on the left and right sides at `y`, (B, 2, qy).
        """
        kappa = log_kappa.exp().unflatten(0, (-1, len(self.y)))
        boundary_coefficients = self._y_projection @ boundary_pressure.permute(1, 2, 0)
        padding = (0, 0, 0, 0, 0, len(self._x_basis) - 2)
        lift = torch.nn.functional.pad(boundary_coefficients, padding)
        coefficients = lift - _InteriorSolve.apply(self, kappa, self.apply_stiffness(kappa, lift))
        coefficients = (self._x_basis @ coefficients.flatten(1)).view(coefficients.shape)
        return (self._y_basis @ coefficients).permute(2, 0, 1)


class _InteriorSolve(torch.autograd.Function):
    """The linear solve, differentiated through its adjoint, which is the same solve."""

    @staticmethod
    def forward(ctx: Any, space: GalerkinSpace, kappa: Tensor, load: Tensor) -> Tensor:
        solution = space.solve_interior(kappa, load.contiguous())
        ctx.space = space
        ctx.save_for_backward(kappa, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, Tensor, Tensor]:
        kappa, solution = ctx.saved_tensors
        adjoint = _InteriorSolve.apply(ctx.space, kappa, grad_outputs[0])
        product = ctx.space.compute_gradient(adjoint) * ctx.space.compute_gradient(solution)
        return None, -product.sum(0), adjoint
