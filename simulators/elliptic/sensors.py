"""The sensor designs of the elliptic problems, and interpolation of a solution at the sensors."""

from collections.abc import Callable

import torch
from torch import Tensor


def create_sensor_design(
    sensors: str, interval_count: int, dimension: int
) -> Tensor | Callable[[int, int], Tensor]:
    """Create a design on the unit cube of the given `dimension`.

    Args:
        sensors: "grid" for a table of the interior grid points, or "random" for uniform points.
        interval_count: The number of grid intervals along each axis.
        dimension: The number of coordinates.
    """
    if sensors == "random":
        return lambda set_count, row_count: torch.rand(set_count, row_count, dimension)
    if sensors != "grid":
        raise ValueError(f'sensors must be "grid" or "random"; got {sensors!r}.')
    axis = torch.arange(1, interval_count) / interval_count
    return torch.cartesian_prod(*[axis] * dimension).view(-1, dimension)


def interpolate_field(values: Tensor, points: Tensor) -> Tensor:
    """Interpolate (B, nx, ny) nodal `values` bilinearly at (B, N, 2) `points`: (B, N)."""
    if not ((points >= 0) & (points <= 1)).all():
        raise ValueError("The sensors' coordinates must lie between 0 and 1.")
    grid = 2 * points.flip(-1)[:, None] - 1
    return torch.nn.functional.grid_sample(values[:, None], grid, align_corners=True)[:, 0, 0]
