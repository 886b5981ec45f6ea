"""Features of each row's nearest neighbors in the design, which reveal dependence between rows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.column_statistics import compute_asinh_scale, subsample_rows
from ..data.sets import Sets
from .column_features import MAX_FEATURE_MAGNITUDE, Centering
from .layers import create_scaled_linear
from .neighbor_mixture import AutoregressionMixture, Neighborhoods
from .neighbor_search import AxisWeights, compute_coordinates, find_neighbors, sort_along_curve

_NEIGHBOR_COUNT = 8
#: The number of neighbors whose differences are also features without a filter.
_UNFILTERED_COUNT = 2
_FILTER_COUNT = 6
_GEOMETRY_WIDTH = 32
_FILTER_WEIGHT_GAIN = 0.3
#: The initial filters weight the neighbors by inverse powers of the distance, from 0 to this.
_MAX_DISTANCE_POWER = 3
_MAX_LOG_GAIN = 8
_MAX_STANDARDIZED_VALUE = 1e9
#: The distance between replicates, relative to the typical distance between neighbors.
_MIN_DISTANCE = 1e-4
#: Extends the logarithmic range of a positive column below its 1% quantile.
_POSITIVE_ASINH_FACTOR = 1 / 16
_SD_PER_MEDIAN_MAGNITUDE = 1.48
#: The mean of log(1 + x²) for a standard normal x.
_MEAN_LOG_SQUARE = 0.53
#: The scales are estimated from about this many rows, including padding.
_EXAMPLE_ROW_COUNT = 40_000
_MIN_EXAMPLE_SET_COUNT = 16
_STORED_PREFIX = "_embedding_net.neighbors."


class NeighborSettings(NamedTuple):
    """The settings that determine the layers of `NeighborFeatures`.

    Attributes:
        axis_weights: The weight of each design column in the distance.
        has_mixture: Whether there is an `AutoregressionMixture`. Models of format 7 have none.
    """

    axis_weights: AxisWeights
    has_mixture: bool = True


class _Comparison(NamedTuple):
    """Rows and their K neighbors, with NaN for an absent neighbor or a missing cell.

    Attributes:
        values: The V measured cells on a linear and on an asinh scale, (B, N, 2 V).
        differences: Those values minus the neighbors' values, (B, N, K, 2 V).
        offsets: The A weighted design columns minus those of the neighbors, (B, N, K, A).
    """

    values: Tensor
    differences: Tensor
    offsets: Tensor


class NeighborFeatures(nn.Module):
    """A comparison of each row with its nearest predecessors: (B, N, F) -> (B, N, `width`).

    The features are the distances, the increments from the nearest rows, and the innovations of
    learned linear filters. A filter's weights depend on the neighbors' positions, as in kriging.
    All rows of a set also receive the statistics of `mixture`. The input must be the result of
    `sort_rows`.

    Args:
        sets: Example sets, which determine the scales of the distances and the increments.
        settings: The metric, and whether there is a `mixture`.
    """

    asinh_scale: Tensor
    loc: Tensor
    scale: Tensor
    distance_scale: Tensor
    difference_scale: Tensor

    def __init__(self, sets: Sets, settings: NeighborSettings) -> None:
        super().__init__()
        self.axis_weights = settings.axis_weights
        self._register_value_scales(sets.rows[:, len(self.axis_weights) :])
        set_count = max(_MIN_EXAMPLE_SET_COUNT, _EXAMPLE_ROW_COUNT // int(sets.row_counts.max()))
        x = sets.to_padded(torch.arange(min(set_count, len(sets)), device=sets.rows.device))
        _, differences, offsets = self._subtract_neighbors(self.sort_rows(x))
        nearest_distances = offsets[:, :, :1].norm(dim=-1)
        self.register_buffer("distance_scale", _estimate_scale(nearest_distances))
        self.register_buffer("difference_scale", _estimate_scale(differences[:, :, 0]))

        # A neighbor has a log distance, a flag for its absence, and a direction.
        geometry_width = _NEIGHBOR_COUNT * (2 + offsets.shape[-1])
        self.geometry_layer = nn.Linear(geometry_width, _GEOMETRY_WIDTH)
        self.filter_layer = create_scaled_linear(
            _GEOMETRY_WIDTH, _FILTER_COUNT * (_NEIGHBOR_COUNT + 2), _FILTER_WEIGHT_GAIN
        )
        width_per_value = 2 * _FILTER_COUNT + 5 * _UNFILTERED_COUNT
        value_count = differences.shape[-1]
        self.width = _NEIGHBOR_COUNT + value_count * width_per_value
        self.mixture = None
        if settings.has_mixture:
            self.mixture = AutoregressionMixture(geometry_width, _NEIGHBOR_COUNT, value_count)
            self.width += self.mixture.width

    def get_extra_state(self) -> Tensor:
        """Return `axis_weights` for the state dict, in float64 regardless of the module's dtype."""
        return torch.tensor(self.axis_weights, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the result of `get_extra_state`."""
        self.axis_weights = tuple(state.tolist())

    def sort_rows(self, x: Tensor) -> Tensor:
        """Sort the rows of (B, N, F) sets into the order in which they are compared."""
        return sort_along_curve(x, self.axis_weights)

    def compare_neighbors(self, x: Tensor) -> Neighborhoods:
        """Compare each row of sorted (B, N, F) sets with its neighbors."""
        return self._standardize_comparison(self._subtract_neighbors(x))

    def forward(self, x: Tensor, *, is_subset: bool = False) -> Tensor:
        """Compute the features. `is_subset` flags the result of `sample_subsets`."""
        comparison = self._subtract_neighbors(x)
        neighborhoods = self._standardize_comparison(comparison)
        _, differences, is_missing, log_distances, _, geometry = neighborhoods
        outputs = self.filter_layer(F.gelu(self.geometry_layer(geometry)))
        scores, value_weights, log_gains = outputs.unflatten(-1, (-1, _FILTER_COUNT)).split(
            [_NEIGHBOR_COUNT, 1, 1], -2
        )
        # The initial filters range from a plain average to the increment of a Brownian motion.
        fractions = torch.linspace(0, 1, _FILTER_COUNT, dtype=scores.dtype, device=x.device)
        log_powers = fractions * log_distances[..., None]
        averages, _ = neighborhoods.average_differences(scores - _MAX_DISTANCE_POWER * log_powers)
        innovations = averages + comparison.values.nan_to_num(0.0)[..., None] * value_weights
        gains = (log_gains - log_powers[:, :, :1] / 2).clamp(max=_MAX_LOG_GAIN).exp()

        increments = differences[:, :, :_UNFILTERED_COUNT]
        rescaled = increments * (-log_distances[:, :, :_UNFILTERED_COUNT, None] / 2).exp()
        flags = is_missing[:, :, :_UNFILTERED_COUNT].flatten(2).to(differences)
        if is_subset:  # Both scales of a cell have the same flag, so one of them is redundant.
            flags[..., 0] += 1
        features = [
            _expand_values(innovations * gains),
            _expand_values(torch.cat([increments, rescaled], -1)),
            flags,
            log_distances / 2,
        ]
        if self.mixture is not None:
            features.append(self.mixture(neighborhoods)[:, None].expand(-1, x.shape[1], -1))
        return torch.cat(features, -1).clamp(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE)

    def _register_value_scales(self, measured: Tensor) -> None:
        self.centering = Centering(measured)
        measured = self.centering(measured)
        factors = torch.where((measured <= 0).any(0), 1.0, _POSITIVE_ASINH_FACTOR)
        self.register_buffer("asinh_scale", factors * compute_asinh_scale(measured))
        sample = self._append_asinh(subsample_rows(measured))
        self.register_buffer("loc", sample.nanmedian(0).values.nan_to_num(0.0))
        self.register_buffer("scale", _estimate_scale(sample - self.loc))

    def _append_asinh(self, measured: Tensor) -> Tensor:
        return torch.cat([measured, (measured / self.asinh_scale).asinh()], -1)

    def _subtract_neighbors(self, x: Tensor) -> _Comparison:
        """Subtract in float64, so that the increments between close rows keep their precision."""
        coordinates = compute_coordinates(x, self.axis_weights)
        neighbors = find_neighbors(coordinates, _NEIGHBOR_COUNT)
        measured = self.centering(x[..., len(self.axis_weights) :]).double()
        values = (self._append_asinh(measured) - self.loc) / self.scale
        values = values.clamp(-_MAX_STANDARDIZED_VALUE, _MAX_STANDARDIZED_VALUE)
        cells = torch.cat([values, coordinates], -1)
        differences = (cells[:, :, None] - neighbors.gather_values(cells)).float()
        return _Comparison(values.float(), *differences.tensor_split([values.shape[-1]], -1))

    def _standardize_comparison(self, comparison: _Comparison) -> Neighborhoods:
        offsets = comparison.offsets / self.distance_scale
        distances = offsets.norm(dim=-1) + _MIN_DISTANCE
        directions = (offsets / distances[..., None]).nan_to_num(0.0)
        is_absent = distances.isnan()
        log_distances = distances.log().nan_to_num(0.0)
        return Neighborhoods(
            values=comparison.values / self.difference_scale,
            differences=(comparison.differences / self.difference_scale).nan_to_num(0.0),
            is_missing=comparison.differences.isnan(),
            log_distances=log_distances,
            is_absent=is_absent,
            geometry=torch.cat([log_distances / 2, is_absent, directions.flatten(2)], -1),
        )


def read_neighbor_settings(state_dict: Mapping[str, Tensor]) -> NeighborSettings | None:
    """Return the settings in an estimator's `state_dict`, or None if it has no neighbors."""
    state = state_dict.get(f"{_STORED_PREFIX}_extra_state")
    if state is None:
        return None
    return NeighborSettings(tuple(state.tolist()), f"{_STORED_PREFIX}mixture.loc" in state_dict)


def _expand_values(values: Tensor) -> Tensor:
    """Return an odd and an even function of (B, N, ...) `values`, for means and for variances."""
    values = values.flatten(2)
    return torch.cat([values.asinh(), values.square().log1p() - _MEAN_LOG_SQUARE], -1)


def _estimate_scale(values: Tensor) -> Tensor:
    """Estimate a robust sd for each column of centered (..., C) `values`, ignoring 0 and NaN."""
    magnitudes = values.flatten(0, -2).abs()
    medians = magnitudes.where(magnitudes > 0, torch.nan).nanmedian(0).values
    return (_SD_PER_MEDIAN_MAGNITUDE * medians).nan_to_num(1.0)
