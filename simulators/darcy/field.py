"""The log permeability and the boundary pressure, which both solvers use."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_MODE_COUNT = 1024
MIN_LENGTH_SCALE = 0.02
#: Smaller eigenvalues of the one-dimensional kernel are rounding errors.
_MIN_EIGENVALUE = 1e-13


class FieldSummary(NamedTuple):
    """A field's `mean` and `sd` over draws, on a grid of the unit square, indexed [x, y]."""

    mean: Tensor
    sd: Tensor


def compute_gauss_legendre(node_count: int) -> tuple[Tensor, Tensor]:
    """Compute the nodes and weights of the Gauss-Legendre rule on [0, 1], in float64."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return torch.from_numpy((nodes + 1) / 2), torch.from_numpy(weights / 2)


class KarhunenLoeve:
    """A Gaussian field on the unit square, m = Σₖ θₖ √λₖ φₖ.

    The kernel, variance · exp(-|a - b|² / 2ℓ²), is separable. So a mode is fᵢ(x) fⱼ(y), where each
    f has unit norm and f(0) > 0. Modes are ordered by eigenvalue, and ties by the smaller i.

    Args:
        num_modes: The number of modes, D.
        length_scale: ℓ in the kernel.
        variance: The variance of the untruncated field.

    Attributes:
        eigenvalues: λ, (D,).
        index_pairs: The (i, j) of each mode, (D, 2).
    """

    def __init__(self, num_modes: int, length_scale: float, variance: float) -> None:
        if not 1 <= num_modes <= MAX_MODE_COUNT:
            raise ValueError(f"num_modes must be from 1 to {MAX_MODE_COUNT}; got {num_modes}.")
        if not (length_scale >= MIN_LENGTH_SCALE and variance > 0):
            raise ValueError(
                f"length_scale must be at least {MIN_LENGTH_SCALE} and variance positive; "
                f"got {length_scale} and {variance}."
            )
        self.length_scale = length_scale
        self._nodes, weights = compute_gauss_legendre(32 + math.ceil(4 / length_scale))
        sqrt_weights = weights.sqrt()
        kernel_matrix = sqrt_weights[:, None] * self._evaluate_kernel(self._nodes) * sqrt_weights
        values, vectors = torch.linalg.eigh(kernel_matrix)
        is_resolved = values > _MIN_EIGENVALUE
        values = values[is_resolved].flip(0)
        vectors = vectors[:, is_resolved].flip(1)
        if num_modes > len(values) ** 2:
            raise ValueError(
                f"A field of length scale {length_scale:g} has only {len(values) ** 2} modes "
                f"above rounding error; got num_modes={num_modes}."
            )
        products, order = torch.outer(values, values).flatten().sort(descending=True, stable=True)
        self.eigenvalues = variance * products[:num_modes]
        indices = torch.unravel_index(order[:num_modes], (len(values), len(values)))
        self.index_pairs = torch.stack(indices, -1)
        # The Nyström extension is f(x) = kernel(x, nodes) @ extension.
        extension = sqrt_weights[:, None] * vectors / values
        signs = (self._evaluate_kernel(values.new_zeros(1)) @ extension).sign()
        self._extension = extension * signs

    def _evaluate_kernel(self, x: Tensor) -> Tensor:
        return torch.exp(-0.5 * ((x[..., None] - self._nodes) / self.length_scale) ** 2)

    def evaluate_modes(self, points: Tensor) -> Tensor:
        """Evaluate √λₖ φₖ at `points`: (P, 2) -> (P, D)."""
        f = self._evaluate_kernel(points.cpu().double()) @ self._extension
        modes = f[:, 0, self.index_pairs[:, 0]] * f[:, 1, self.index_pairs[:, 1]]
        return (modes * self.eigenvalues.sqrt()).to(points)

    def __call__(self, theta: Tensor, points: Tensor) -> Tensor:
        """Evaluate the field: θ, (B, D), and `points`, (P, 2) -> (B, P)."""
        return theta @ self.evaluate_modes(points).to(theta).T


def compute_boundary_pressure(y: Tensor, centers: Tensor, sigma_w: float) -> Tensor:
    """Compute the pressure on the left and right sides: (P,), (B, 2) -> (B, 2, P)."""
    gaussians = torch.exp(-((y - centers[..., None]) ** 2) / (2 * sigma_w))
    return gaussians * gaussians.new_tensor([[1.0], [-1.0]])
