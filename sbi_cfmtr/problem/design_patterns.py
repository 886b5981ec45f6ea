"""Selection of rows from a pool, in patterns that are typical of experimental designs.

A pattern maps the coordinates of B pools, (B, P, C), and a row count N <= P to row indices,
(B, N). It never reads θ or a measured value, so training on any mixture of patterns targets the
same posterior. No pattern synchronizes with the device.

An affine function of a uniform draw that is then clamped gives the clamped endpoint a positive
probability. The comments state those probabilities.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..numerics.random import RandomStream

type Pattern = Callable[[Tensor, int, RandomStream], Tensor]

_MIN_CLUSTER_COUNT = 2
_MAX_CLUSTER_COUNT = 4
_UNUSED_CLUSTER_PROBABILITY = 0.5
_INTEGER_STRIDE_PROBABILITY = 0.3
_VALUE_SPACING_PROBABILITY = 0.5
#: The probability that a window of replicates starts at the lower end of the pool.
_FIRST_WINDOW_PROBABILITY = 0.4
#: Maps [0, 1] into [0, 1), so that a coordinate of 1 does not start another strip.
_OPEN_INTERVAL_FACTOR = 0.999


def sample_subsets(
    subset_count: int,
    population_size: int,
    subset_size: int,
    stream: RandomStream,
    device: torch.device | None = None,
) -> Tensor:
    """Sample (subset_count, subset_size) indices without replacement, in random order."""
    generator = stream.get_generator(device or "cpu")
    keys = torch.rand(subset_count, population_size, generator=generator, device=device)
    return keys.topk(subset_size).indices


def select_random(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select distinct rows uniformly."""
    pool_count, pool_size = coordinates.shape[:2]
    return sample_subsets(pool_count, pool_size, row_count, stream, coordinates.device)


def select_first(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select rows at the lower end of one or more columns."""
    return _select_nearest(_weight_columns(coordinates, stream).amax(2), row_count, stream)


def select_last(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select rows at the upper end of one or more columns."""
    return select_first(-coordinates, row_count, stream)


def select_window(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select rows in an interval of one column, or in a box of several."""
    distances = _compute_center_distances(coordinates, 1, stream)[..., 0]
    return _select_nearest(distances, row_count, stream)


def select_clusters(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select rows near `_MIN_CLUSTER_COUNT` to `_MAX_CLUSTER_COUNT` centers."""
    distances = _compute_center_distances(coordinates, _MAX_CLUSTER_COUNT, stream)
    uniform = _sample_uniform(coordinates, stream, _MAX_CLUSTER_COUNT - _MIN_CLUSTER_COUNT)
    is_unused = uniform[:, None] < _UNUSED_CLUSTER_PROBABILITY
    distances[..., _MIN_CLUSTER_COUNT:].masked_fill_(is_unused, math.inf)
    return _select_nearest(distances.amin(2), row_count, stream)


def select_regular(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select rows at equal steps in rank or in value, over all of a column or a part of it.

    With several columns, the pool is traversed in strips, which yields a lattice.
    """
    pool_size = coordinates.shape[1]
    keys, order = _compute_strip_keys(coordinates, row_count, stream).sort(1)
    span, rounding, offset, spacing = _sample_uniform(keys, stream, 4).split(1, 1)
    # The stride covers the complete pool with probability 1/2, and is otherwise log-uniform.
    stride = (max(pool_size - 1, 1) / max(row_count - 1, 1)) ** (2 * span).clamp(max=1)
    stride = stride.floor().where(rounding < _INTEGER_STRIDE_PROBABILITY, stride)
    max_start = pool_size - 1 - stride * (row_count - 1)
    steps = torch.arange(row_count, device=keys.device)
    # The rows include each end of the pool with probability 1/3.
    start = (max_start * (3 * offset - 1).clamp(0, 1)).round()
    rank_indices = (start + stride * steps).round().long().clamp(0, pool_size - 1)
    low = keys.gather(1, rank_indices[:, :1])
    high = keys.gather(1, rank_indices[:, -1:])
    targets = low + (high - low) * steps / max(row_count - 1, 1)
    value_indices = torch.searchsorted((keys[:, 1:] + keys[:, :-1]) / 2, targets)
    indices = value_indices.where(spacing < _VALUE_SPACING_PROBABILITY, rank_indices)
    # Make the indices strictly increasing where several targets have the same nearest row.
    indices = (indices - steps).cummax(1).values.clamp(max=pool_size - row_count) + steps
    return order.gather(1, indices)


def select_replicates(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select fewer than `row_count` random rows, and repeat them."""
    return _repeat_rows(select_random(coordinates, row_count, stream), stream)


def select_window_replicates(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Repeat the rows of a window. This also approximates sets that are denser than the pool."""
    start_distances = _weight_columns(coordinates, stream).amax(2)
    center_distances = _compute_center_distances(coordinates, 1, stream)[..., 0]
    is_first_window = _sample_uniform(coordinates, stream) < _FIRST_WINDOW_PROBABILITY
    distances = start_distances.where(is_first_window, center_distances)
    return _repeat_rows(distances.topk(row_count, largest=False).indices, stream)


#: The start of a series has double weight, since every ongoing experiment has that design.
DISTINCT_PATTERNS: tuple[Pattern, ...] = (
    select_first,
    select_window,
    select_regular,
    select_last,
    select_clusters,
    select_first,
)
REPLICATE_PATTERNS: tuple[Pattern, ...] = (select_replicates, select_window_replicates)


def find_varying_columns(designs: Tensor) -> Tensor:
    """Return the indices of the columns that vary within any of the (B, P, E) `designs`."""
    return ((designs - designs[:, :1]).abs() > 0).flatten(0, 1).any(0).nonzero()[:, 0]


def _sample_uniform(pools: Tensor, stream: RandomStream, draw_count: int = 1) -> Tensor:
    """Sample (B, draw_count) uniform numbers for B `pools`, on their device."""
    generator = stream.get_generator(pools.device)
    return torch.rand(len(pools), draw_count, generator=generator, device=pools.device)


def _normalize_columns(coordinates: Tensor) -> Tensor:
    """Map each column of each pool to [0, 1]; a constant column becomes 0."""
    shifted = coordinates - coordinates.amin(1, keepdim=True)
    return (shifted / shifted.amax(1, keepdim=True)).nan_to_num(0.0).float()


def _weight_columns(coordinates: Tensor, stream: RandomStream) -> Tensor:
    """Normalize the columns, and give a random nonempty subset of them nonzero random weights."""
    normalized = _normalize_columns(coordinates)
    if coordinates.shape[2] == 1:
        return normalized
    weights = _sample_uniform(coordinates, stream, coordinates.shape[2])
    # The cutoff keeps all columns with probability >= 0.3, and only one with probability >= 0.2.
    relative_cutoff = (2 * _sample_uniform(coordinates, stream) - 0.6).clamp(max=1)
    cutoff = weights.amax(1, keepdim=True) * relative_cutoff
    return normalized * ((weights + 0.5) * (weights >= cutoff))[:, None]


def _compute_center_distances(
    coordinates: Tensor, center_count: int, stream: RandomStream
) -> Tensor:
    """Return each row's Chebyshev distance to random rows of its pool, (B, P, center_count)."""
    points = _weight_columns(coordinates, stream)
    pool_count, pool_size, column_count = points.shape
    indices = torch.randint(
        pool_size,
        (pool_count, center_count, 1),
        generator=stream.get_generator(points.device),
        device=points.device,
    )
    centers = points.gather(1, indices.expand(-1, -1, column_count))
    return (points[:, :, None] - centers[:, None]).abs().amax(3)


def _select_nearest(distances: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Select `row_count` rows among a random number of the nearest, given (B, P) `distances`."""
    pool_size = distances.shape[1]
    # That number is `row_count` with probability 0.41, and otherwise log-uniform up to P.
    exponent = (1.7 * _sample_uniform(distances, stream) - 0.7).clamp(min=0)
    candidate_count = (row_count * (pool_size / row_count) ** exponent).round()
    is_excluded = torch.arange(pool_size, device=distances.device) >= candidate_count
    keys = torch.rand_like(distances, generator=stream.get_generator(distances.device))
    ranks = (keys - 2.0 * is_excluded).topk(row_count).indices
    return distances.argsort(1).gather(1, ranks)


def _compute_strip_keys(coordinates: Tensor, row_count: int, stream: RandomStream) -> Tensor:
    """Return (B, P) sort keys: the strip of one random column, then the value of another."""
    points = _normalize_columns(coordinates)
    pool_count, pool_size, column_count = points.shape
    if column_count == 1:
        return points[..., 0]
    columns = sample_subsets(pool_count, column_count, 2, stream, points.device)
    primary, secondary = points.gather(2, columns[:, None].expand(-1, pool_size, -1)).unbind(2)
    # Up to 1.5 times the side of a square lattice.
    strip_count = (1 + math.sqrt(row_count) * 1.5 * _sample_uniform(points, stream)).floor()
    strip_indices = (_OPEN_INTERVAL_FACTOR * primary * strip_count).floor()
    return strip_indices + _OPEN_INTERVAL_FACTOR * secondary


def _repeat_rows(indices: Tensor, stream: RandomStream) -> Tensor:
    """Cycle through the leading 1 to N - 1 of each set's (B, N) `indices`."""
    row_count = indices.shape[1]
    distinct_count = 1 + ((row_count - 1) * _sample_uniform(indices, stream)).long()
    return indices.gather(1, torch.arange(row_count, device=indices.device) % distinct_count)
