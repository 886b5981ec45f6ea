"""The default Darcy solver: batched, differentiable, and of adaptive order."""

import math

import torch
from torch import Tensor

from .field import KarhunenLoeve, compute_boundary_pressure
from .galerkin import GalerkinSpace, evaluate_legendre

MAX_ORDER = 128
#: The initial order is the maximum of a constant, a multiple of the field's highest mode number
#: and, in y, a multiple of the boundary profile's inverse width.
_MIN_ORDER = 14
_ORDER_PER_MODE = 2.8
_ORDER_PER_INVERSE_WIDTH = 1.8
_ORDER_GROWTH_FACTOR = 1.4
_MAX_LEVEL_COUNT = 8
_COEFFICIENTS_PER_CHUNK = 1 << 16
#: The error is up to this multiple of the norm of the last quarter of the series, in x and y.
_SAFETY_FACTOR = 2.0
#: A prior draw's norm exceeds √D by this much with a probability below 1e-6. A sampler's search may
#: go that far, so an unresolved solution there is NaN instead of an error.
_EXTREME_NORM_EXCESS = 4.0


class SpectralSolver:
    """A Legendre-Galerkin solver with a relative L² error of about `tolerance`.

    The initial order depends on the width of the boundary profile and the field's length scale.
    Each solution whose series has not decayed is solved again at a higher order.

    Args:
        field: The log permeability.
        sigma_w: The variance of the boundary pressure's Gaussian profiles.
        tolerance: The relative L² error.

    Attributes:
        orders: The numbers of polynomials, (nx, ny), at each level of refinement.

    Raises:
        ValueError: If the initial order exceeds `MAX_ORDER`.
    """

    def __init__(self, field: KarhunenLoeve, sigma_w: float, tolerance: float) -> None:
        self.field = field
        self.sigma_w = sigma_w
        self.tolerance = tolerance
        nx = max(_MIN_ORDER, round(_ORDER_PER_MODE * (int(field.index_pairs.max()) + 1)))
        ny = max(nx, math.ceil(_ORDER_PER_INVERSE_WIDTH / math.sqrt(sigma_w)))
        factors = [_ORDER_GROWTH_FACTOR**level for level in range(_MAX_LEVEL_COUNT)]
        orders = [(round(nx * factor), round(ny * factor)) for factor in factors]
        self.orders = [order for order in orders if max(order) <= MAX_ORDER]
        self._check_level(0)
        self._spaces: dict[tuple, tuple[GalerkinSpace, Tensor]] = {}

    def __call__(self, theta: Tensor, centers: Tensor, points: Tensor) -> Tensor:
        """Compute the pressure: θ, (B, D), (e₁, e₂), (B, 2), and `points`, (B, N, 2) -> (B, N)."""
        return self._solve_from_level(0, theta, centers, points)

    def _check_level(self, level: int) -> None:
        if level >= len(self.orders):
            raise ValueError(
                f"The spectral solver cannot reach a relative error of {self.tolerance:g} with "
                f"{MAX_ORDER} polynomials per side: sigma_w is too small or the field too rough. "
                'Increase `tolerance`, or use backend="firedrake" with a fine mesh.'
            )

    def _get_space(self, level: int, theta: Tensor) -> tuple[GalerkinSpace, Tensor]:
        """Return the cached space for the dtype and device of `theta`, and the field's modes."""
        key = (*self.orders[level], theta.dtype, theta.device)
        if key not in self._spaces:
            space = GalerkinSpace(*key)
            self._spaces[key] = (space, self.field.evaluate_modes(space.points))
        return self._spaces[key]

    def _solve_from_level(
        self, level: int, theta: Tensor, centers: Tensor, points: Tensor
    ) -> Tensor:
        is_extreme = theta.norm(dim=1) > math.sqrt(theta.shape[1]) + _EXTREME_NORM_EXCESS
        if level == len(self.orders) and is_extreme.all():
            return points.new_full(points.shape[:2], torch.nan)
        self._check_level(level)
        inputs = (theta, centers, points)
        chunk_size = max(1, _COEFFICIENTS_PER_CHUNK // math.prod(self.orders[level]))
        chunks = zip(*(tensor.split(chunk_size) for tensor in inputs), strict=True)
        results = [self._solve_chunk(level, *chunk) for chunk in chunks]
        pressure, is_unresolved = map(torch.cat, zip(*results, strict=True))
        if not is_unresolved.any():
            return pressure
        refined = self._solve_from_level(level + 1, *(tensor[is_unresolved] for tensor in inputs))
        return pressure.index_put((is_unresolved,), refined)

    def _solve_chunk(
        self, level: int, theta: Tensor, centers: Tensor, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, N) pressures, and whether each series has failed to decay, (B,)."""
        nx, ny = self.orders[level]
        space, modes = self._get_space(level, theta)
        log_kappa = modes @ theta.T
        boundary_pressure = compute_boundary_pressure(space.y, centers, self.sigma_w)
        series = space.compute_series(log_kappa, boundary_pressure)
        is_broadcast = points.stride(0) == 0
        basis = evaluate_legendre(points[:1] if is_broadcast else points, ny)
        pressure = ((basis[..., 0, :nx] @ series) * basis[..., 1, :]).sum(-1)
        energy = series.detach().square()
        tail = energy[:, -(nx // 4) :].sum((1, 2)) + energy[..., -(ny // 4) :].sum((1, 2))
        is_resolved = tail <= (self.tolerance / _SAFETY_FACTOR) ** 2 * energy.sum((1, 2))
        return pressure, ~is_resolved
