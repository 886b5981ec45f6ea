"""Figures of posterior draws."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from ..numerics.summary import compute_quantiles
from ..plotting.bands import BAND_QUANTILES
from ..plotting.labels import set_literal_labels
from ..plotting.panels import create_panels
from .formatting import shorten_label

MAX_PANEL_COUNT = 16
_BIN_COUNT = 40
_HISTOGRAM_RANGE_QUANTILES = (0.001, 0.999)
#: With these numbers of panels, three columns leave fewer empty cells than four.
_THREE_COLUMN_PANEL_COUNTS = (5, 6, 9)
_MAX_PAIRED_PARAMETER_COUNT = 6
#: The pair plot selects among this many leading parameters.
_MAX_CORRELATED_PARAMETER_COUNT = 256
_MAX_SCATTER_POINT_COUNT = 2000
_MAX_LABELED_GROUP_COUNT = 25
MAX_GROUP_LABEL_LENGTH = 24


def draw_marginals(samples: Tensor, prior_samples: Tensor | None, names: Sequence[str]) -> Figure:
    """Draw a histogram of each quantity's posterior and prior, from (M, D) draws of each.

    Each quantity needs a finite posterior draw. Draws that are not finite are in no bin.
    """
    column_count = 3 if len(names) in _THREE_COLUMN_PANEL_COUNTS else 4
    figure, panels = create_panels(len(names), 3.2, 2.4, column_count)
    for index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        draws = samples[:, index].double().numpy()
        edges = _compute_bin_edges(draws[np.isfinite(draws)])
        axes.stairs(_compute_bin_fractions(draws, edges), edges, fill=True, label="posterior")
        if prior_samples is not None:
            fractions = _compute_bin_fractions(prior_samples[:, index].double().numpy(), edges)
            axes.stairs(
                fractions, edges, color="k", linestyle="--", zorder=3, baseline=None, label="prior"
            )
        set_literal_labels(axes, x=name)
        axes.set_yticks([])
    figure.legend(handles=panels[0].patches, loc="outside upper center", ncols=2)
    return figure


def _compute_bin_edges(draws: np.ndarray) -> np.ndarray:
    """Return `_BIN_COUNT` equal bins, or one for each integer if `draws` are a few integers."""
    low, high = np.quantile(draws, _HISTOGRAM_RANGE_QUANTILES, method="nearest").tolist()
    if high - low < _BIN_COUNT and np.array_equal(draws, draws.round()):
        return np.arange(low - 0.5, high + 1)
    margin = _BIN_COUNT * np.spacing(abs(high)) if high > low else max(abs(high), 1) / 2
    return np.linspace(low - margin, high + margin, _BIN_COUNT + 1)


def _compute_bin_fractions(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.histogram(values, edges)[0] / len(values)


def draw_marginal_intervals(samples: Tensor, prior_samples: Tensor) -> Figure:
    """Draw the 90% intervals of many parameters along their index, from (M, D) draws of each."""
    figure, (axes,) = create_panels(1, 10, 3.5)
    indices = range(samples.shape[1])
    prior_low, _, prior_high = np.quantile(prior_samples.numpy(), BAND_QUANTILES, axis=0)
    low, median, high = np.quantile(samples.numpy(), BAND_QUANTILES, axis=0)
    axes.fill_between(indices, prior_low, prior_high, color="0.85", alpha=0.6, label="prior")
    axes.fill_between(indices, low, high, color="C0", alpha=0.6, label="posterior")
    axes.plot(median, color="k", linewidth=1)
    axes.set(xlabel="parameter index", ylabel="median and 90% interval")
    axes.legend()
    return figure


def draw_pairs(samples: Tensor, names: Sequence[str]) -> Figure:
    """Draw a scatter plot for each pair of the most correlated parameters, from (M, D) draws."""
    correlations = samples[:, :_MAX_CORRELATED_PARAMETER_COUNT].T.corrcoef().nan_to_num(0.0)
    max_correlations = correlations.fill_diagonal_(0).abs().amax(1)
    selected_count = min(_MAX_PAIRED_PARAMETER_COUNT, len(names))
    indices = max_correlations.topk(selected_count).indices.sort().values.tolist()
    grid_size = selected_count - 1
    figure = Figure(figsize=(2.4 + 1.6 * grid_size, 1.8 + 1.5 * grid_size), layout="constrained")
    grid = figure.subplots(grid_size, grid_size, sharex="col", sharey="row", squeeze=False)
    points = samples[:_MAX_SCATTER_POINT_COUNT].numpy()
    for (row, column), axes in np.ndenumerate(grid):
        x_index = indices[column]
        y_index = indices[row + 1]
        axes.set_visible(column <= row)
        axes.plot(points[:, x_index], points[:, y_index], ".", markersize=2, alpha=0.4)
        set_literal_labels(axes, x=names[x_index], y=names[y_index])
        axes.label_outer()
    return figure


def draw_groups(
    samples: Tensor, names: Sequence[str], groups: Sequence[str], is_misfit: Sequence[bool]
) -> Figure:
    """Draw each group's median and 90% interval, from (M, B, D) draws; in red if `is_misfit`."""
    is_labeled = len(groups) <= _MAX_LABELED_GROUP_COUNT
    height = max(2.6, 0.22 * len(groups)) if is_labeled else 2.6
    figure, panels = create_panels(min(len(names), MAX_PANEL_COUNT), 3.4, height, 3)
    colors = np.where(is_misfit, "red", "C0").tolist()
    for axes, name, draws in zip(panels, names, samples.unbind(2), strict=False):
        low, median, high = compute_quantiles(draws).numpy()
        set_literal_labels(axes, x=name)
        if is_labeled:
            y = np.arange(len(groups))
            axes.hlines(y, low, high, colors, linewidth=2)
            axes.plot(median, y, "k.", markersize=6)
            labels = [shorten_label(group, MAX_GROUP_LABEL_LENGTH) for group in groups]
            axes.set_yticks(y, labels, parse_math=False)
            axes.invert_yaxis()
        else:
            y = median.argsort().argsort()
            axes.hlines(y, low, high, "C0", alpha=0.4, linewidth=0.6)
            mask = np.asarray(is_misfit)
            axes.hlines(y[mask], low[mask], high[mask], "red", linewidth=1.2, zorder=3)
            axes.plot(median, y, "k.", markersize=1)
            axes.set_ylabel("groups, by their median")
    return figure
