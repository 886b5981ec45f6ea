"""A canonical order of a set's rows, and each row's nearest predecessors in that order.

A likelihood is the product over rows of p(row | earlier rows), and the nearest earlier rows carry
most of each condition (Vecchia 1988). Information about dependence therefore adds over rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

#: The number of weighted design columns whose bits fit into the sort key.
MAX_AXIS_COUNT = 4
_BITS_PER_AXIS = 15
#: With several axes, neighbors are selected among this many preceding rows.
_WINDOW_SIZE = 48
#: A squared distance grows by this fraction for each row of lag. On a regular grid, the order of
#: the neighbors then does not depend on rounding errors.
_LAG_PENALTY = 1e-4
_MIN_SQUARED_DISTANCE = 1e-200

#: The weight of each of the E design columns in the distance. A weight of 0 excludes the column.
type AxisWeights = tuple[float, ...]


class Neighbors(NamedTuple):
    """The K nearest predecessors of each row, in the order of increasing distance.

    Attributes:
        indices: Their row indices, (B, N, K). The index of an absent neighbor is 0.
        is_present: False for padding, and where a row has fewer predecessors, (B, N, K).
    """

    indices: Tensor
    is_present: Tensor

    def gather_values(self, values: Tensor) -> Tensor:
        """Return the neighbors' `values`, (B, N, C) -> (B, N, K, C), with NaN for absent ones."""
        indices = self.indices.flatten(1)[..., None].expand(-1, -1, values.shape[-1])
        gathered = values.gather(1, indices).unflatten(1, self.indices.shape[1:])
        return gathered.where(self.is_present[..., None], torch.nan)


def compute_coordinates(x: Tensor, axis_weights: AxisWeights) -> Tensor:
    """Return the weighted design columns of sets in float64, (B, N, F) -> (B, N, A)."""
    columns = [x[..., axis].double() * weight for axis, weight in enumerate(axis_weights) if weight]
    return torch.stack(columns, -1)


def sort_along_curve(x: Tensor, axis_weights: AxisWeights) -> Tensor:
    """Sort the rows of (B, N, F) sets along a Z-order curve, with the padding last.

    With one axis, this is the order of that column. Ties are ordered by all columns in turn, so
    the result does not depend on the order of the input.
    """
    coordinates = compute_coordinates(x, axis_weights)
    keys = [*x.unbind(-1)[::-1], coordinates[..., 0]]
    if coordinates.shape[-1] > 1:
        keys.append(_compute_curve_codes(coordinates))
    order = keys[0].argsort(dim=1, stable=True)  # NaN is sorted last.
    for key in keys[1:]:
        order = order.gather(1, key.gather(1, order).argsort(dim=1, stable=True))
    return x.take_along_dim(order[..., None], 1)


@torch.no_grad()
def find_neighbors(coordinates: Tensor, neighbor_count: int) -> Neighbors:
    """Find the nearest predecessors among the (B, N, A) `coordinates` of sorted sets.

    The cost is linear in N. With one axis, the result is exact. With several, it is exact among
    the `_WINDOW_SIZE` preceding rows on the curve.
    """
    _, row_count, axis_count = coordinates.shape
    window_size = max(neighbor_count, min(_WINDOW_SIZE, row_count) if axis_count > 1 else 0)
    lags = torch.arange(window_size, 0, -1, device=coordinates.device)
    padded = torch.nn.functional.pad(coordinates.mT, (window_size, 0), value=torch.nan)
    windows = padded.contiguous().unfold(2, window_size, 1)[:, :, :-1]
    squared_distances = (windows - coordinates.mT[..., None]).square_().sum(1)
    costs = (squared_distances + _MIN_SQUARED_DISTANCE) * (1 + _LAG_PENALTY * lags)
    costs, window_indices = costs.nan_to_num_(torch.inf).topk(neighbor_count, largest=False)
    is_present = costs.isfinite()
    indices = torch.arange(row_count, device=lags.device)[:, None] - lags[window_indices]
    return Neighbors(indices * is_present, is_present)


def _compute_curve_codes(coordinates: Tensor) -> Tensor:
    """Interleave the bits of (B, N, A) `coordinates`, relative to each set's bounding cube."""
    is_padding = coordinates.isnan().any(-1, keepdim=True)
    offsets = coordinates - coordinates.masked_fill(is_padding, torch.inf).amin(1, keepdim=True)
    extent = offsets.nan_to_num(0.0).amax((1, 2), keepdim=True)
    cells = (offsets / extent * (2**_BITS_PER_AXIS - 1)).nan_to_num(0.0).round().long()
    axis_count = coordinates.shape[-1]
    shifts = torch.arange(_BITS_PER_AXIS, device=cells.device)
    spread_cells = ((cells[..., None] & (1 << shifts)) << (shifts * (axis_count - 1))).sum(-1)
    codes = (spread_cells << shifts[:axis_count]).sum(-1)
    return codes.masked_fill(is_padding[..., 0], torch.iinfo(codes.dtype).max)
