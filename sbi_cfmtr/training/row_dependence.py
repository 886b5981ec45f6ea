"""A test for dependence between the rows of simulated sets, and the metric in which it is local.

A small network regresses each measurement on θ and the design. The residuals of neighboring rows
are then correlated for one of two reasons. The error of the regression shrinks with further
training, whereas dependence given θ remains.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.schema import Schema
from ..data.sets import Sets
from ..networks.column_features import ColumnFeatures
from ..networks.neighbor_search import (
    MAX_AXIS_COUNT,
    AxisWeights,
    compute_coordinates,
    find_neighbors,
    sort_along_curve,
)
from ..numerics.precision import disable_autocast
from ..numerics.random import RandomStream
from ..numerics.statistics import compute_normal_scores
from .batches import BatchSource
from .pool_source import PoolSource
from .streaming import StreamingSource

#: In smaller sets, attention alone compares the rows almost as well.
_MIN_ROW_COUNT = 10
#: With fewer simulations, further features would only be memorized.
_MIN_SIMULATION_COUNT = 200
_SAMPLE_BATCH_COUNT = 12
_SAMPLE_BATCH_SIZE = 192
#: Beyond this many rows, including padding, the sample keeps only its largest sets.
_MAX_SAMPLE_ROW_COUNT = 100_000
_MIN_SAMPLE_SET_COUNT = 100
_MAX_TESTED_COLUMN_COUNT = 16

_REGRESSION_WIDTH = 64
_REGRESSION_BATCH_SIZE = 256
_LEARNING_RATE = 0.01
_SHORT_STEP_COUNT = 60
_LONG_STEP_COUNT = 400

_MIN_Z_SCORE = 4
_MIN_CORRELATION = 0.1
#: The fraction of the neighbors' covariance that must remain after the longer regression.
_MIN_REMAINING_FRACTION = 0.6

#: The factors that the search tries on each axis weight, in a coarse pass and in a fine one.
_WEIGHT_FACTORS = ((0, 1 / 64, 1 / 16, 1 / 4, 4, 16, 64), (0, 1 / 2, 2))
#: The fraction by which other weights must reduce the differences between neighbors.
_MIN_IMPROVEMENT = 0.02


class _Sample(NamedTuple):
    """Padded sets: their `z`, (B, D), `design`, (B, N, E), and `measured` cells, (B, N, V)."""

    z: Tensor
    design: Tensor
    measured: Tensor


@disable_autocast()
def detect_row_dependence(schema: Schema, sources: Sequence[BatchSource]) -> AxisWeights | None:
    """Return the metric in which neighboring rows depend on each other, or None if they do not.

    The result depends only on the simulations, and not on the seed of the training.
    """
    source = max(sources, key=len)
    has_likelihood = isinstance(source, PoolSource | StreamingSource) and source.task.has_likelihood
    if has_likelihood or not schema.design or len(source) < _MIN_SIMULATION_COUNT:
        return None
    stream = RandomStream(0)
    sample = _sample_sets(schema, source, stream)
    if sample.design.shape[1] < _MIN_ROW_COUNT:
        return None
    scores = compute_normal_scores(sample.measured).float()
    weights = _compute_initial_weights(sample.design, scores)
    if not any(weights):
        return None
    # The magnitudes reveal dependence without correlation, such as a stochastic volatility.
    regression = _RowRegression(sample, torch.cat([scores, scores.abs()], -1), stream)
    early_covariances = _estimate_covariances(
        sample.design, regression.fit_residuals(_SHORT_STEP_COUNT), weights
    )
    if not early_covariances.any():
        return None
    residuals = regression.fit_residuals(_LONG_STEP_COUNT)
    covariances = _estimate_covariances(sample.design, residuals, weights)
    is_dependent = covariances > _MIN_REMAINING_FRACTION * early_covariances
    # Where the values are correlated, they alone decide, since magnitudes are harder to regress.
    column_count = scores.shape[-1]
    is_dependent[column_count:] &= covariances[:column_count] == 0
    if not is_dependent.any():
        return None
    return _optimize_weights(sample.design, residuals[..., is_dependent], weights)


def _sample_sets(schema: Schema, source: BatchSource, stream: RandomStream) -> _Sample:
    """Return the sets of the first batches on the CPU, each with its rows in a random order."""
    batches = [
        source.sample_batch(step, _SAMPLE_BATCH_SIZE, 0, stream)
        for step in range(_SAMPLE_BATCH_COUNT)
    ]
    sets = Sets.concatenate([Sets.from_padded(batch.x.cpu()) for batch in batches])
    # Sets that repeat in a second epoch would exaggerate the significance.
    row_counts, indices = sets.row_counts[: len(source)].sort(descending=True, stable=True)
    indices = indices[: max(_MIN_SAMPLE_SET_COUNT, _MAX_SAMPLE_ROW_COUNT // int(row_counts[0]))]
    x = sets.to_padded(indices)
    z = torch.cat([batch.z.cpu() for batch in batches])[indices]
    order = torch.rand(x.shape[:2], generator=stream.generator).argsort(1)
    design, measured = schema.split_rows(x.take_along_dim(order[..., None], 1))
    stride = -(-measured.shape[-1] // _MAX_TESTED_COLUMN_COUNT)
    return _Sample(z, design, measured[..., ::stride])


class _RowRegression:
    """A regression of (B, N, C) `targets` on z and the design, whose training can continue."""

    def __init__(self, sample: _Sample, targets: Tensor, stream: RandomStream) -> None:
        self._targets = targets
        self._stream = stream
        self._row_mask = ~targets.isnan().all(-1)
        design = sample.design[self._row_mask]
        z = sample.z[self._row_mask.nonzero()[:, 0]]
        self._inputs = torch.cat([z, ColumnFeatures(design)(design)], -1).float()
        with stream.as_global(torch_only=True):
            self._network = nn.Sequential(
                nn.Linear(self._inputs.shape[1], _REGRESSION_WIDTH),
                nn.SiLU(),
                nn.Linear(_REGRESSION_WIDTH, _REGRESSION_WIDTH),
                nn.SiLU(),
                nn.Linear(_REGRESSION_WIDTH, targets.shape[-1]),
            ).float()

    @torch.enable_grad()
    def fit_residuals(self, step_count: int) -> Tensor:
        """Train for `step_count` further steps, and return the residuals, (B, N, C)."""
        targets = self._targets[self._row_mask]
        optimizer = torch.optim.Adam(self._network.parameters(), fused=True)
        shape = (step_count, _REGRESSION_BATCH_SIZE)
        batches = torch.randint(len(targets), shape, generator=self._stream.generator)
        for step, indices in enumerate(batches):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / step_count)
            errors = self._network(self._inputs[indices]) - targets[indices]
            optimizer.zero_grad()
            errors.nan_to_num(0.0).square().mean().backward()
            optimizer.step()
        residuals = self._targets.clone()
        residuals[self._row_mask] -= self._network(self._inputs).detach()
        return residuals


def _pair_neighbors(design: Tensor, values: Tensor, weights: AxisWeights) -> tuple[Tensor, Tensor]:
    """Return the (B, N, C) `values` of each row, and those of its nearest predecessor or NaN."""
    # Ties keep their random order. Sorted by value, independent replicates would be correlated.
    indices = torch.arange(design.shape[1]).expand(design.shape[:2])[..., None]
    rows = sort_along_curve(torch.cat([design, indices], -1), weights)
    values = values.take_along_dim(rows[..., -1:].long(), 1)
    neighbors = find_neighbors(compute_coordinates(rows, weights), 1)
    return values, neighbors.gather_values(values)[:, :, 0]


def _estimate_covariances(design: Tensor, residuals: Tensor, weights: AxisWeights) -> Tensor:
    """Estimate the covariance of neighbors for each column, (C,), or 0 if it is negligible.

    Its sign may depend on θ, so the estimate is a root mean square over sets. Products of distinct
    pairs in one set estimate the square without bias.
    """
    products = torch.mul(*_pair_neighbors(design, residuals, weights)).double()
    pair_counts = (~products.isnan()).sum(1)
    cross_sums = products.nansum(1).square() - products.square().nansum(1)
    terms = cross_sums / pair_counts.clamp(min=1)
    is_significant = terms.sum(0) > _MIN_Z_SCORE * terms.norm(dim=0)
    covariances = (terms.sum(0) / (pair_counts - 1).relu().sum(0)).sqrt()
    is_large = covariances > _MIN_CORRELATION * residuals.square().nanmean((0, 1))
    return covariances.where(is_significant & is_large, 0.0)


def _compute_mean_difference(design: Tensor, values: Tensor, weights: AxisWeights) -> float:
    """Return the mean absolute difference between the `values` of neighbors."""
    return float(torch.sub(*_pair_neighbors(design, values, weights)).abs().nanmean())


def _compute_initial_weights(design: Tensor, scores: Tensor) -> AxisWeights:
    """Standardize the design columns that vary within sets, or the most relevant of too many."""
    design = design.double()
    variances = (design - design.nanmedian(1, keepdim=True).values).square().nanmean((0, 1))
    weights = variances.rsqrt().nan_to_num(0.0, 0.0)
    axes = weights.nonzero()[:, 0].tolist()
    if len(axes) > MAX_AXIS_COUNT:
        axes.sort(key=lambda axis: _compute_mean_difference(design[..., [axis]], scores, (1.0,)))
        weights[axes[MAX_AXIS_COUNT:]] = 0
    return tuple(weights.tolist())


def _optimize_weights(design: Tensor, residuals: Tensor, weights: AxisWeights) -> AxisWeights:
    """Scale one axis at a time to minimize the differences between neighbors.

    A column that labels separate series gets a large weight, and an irrelevant one a small one.
    """
    difference = _compute_mean_difference(design, residuals, weights)
    for factors in _WEIGHT_FACTORS:
        for axis in range(len(weights)):
            if not weights[axis] or sum(map(bool, weights)) == 1:
                continue
            best_difference, best_weights = min(
                (_compute_mean_difference(design, residuals, candidate), candidate)
                for factor in factors
                for candidate in [(*weights[:axis], factor * weights[axis], *weights[axis + 1 :])]
            )
            if best_difference < (1 - _MIN_IMPROVEMENT) * difference:
                difference = best_difference
                weights = best_weights
    return weights
