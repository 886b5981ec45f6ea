"""The figures of shrinkage and of the visual predictive check."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from torch import Tensor

from ...numerics.summary import compute_quantiles
from ...plotting.labels import set_literal_labels
from ...plotting.measurements import CENSORING_STYLES
from ...plotting.panels import create_panels
from ...plotting.scales import select_x_scale
from ...population.specification import Population
from ..figures import MAX_GROUP_LABEL_LENGTH, MAX_PANEL_COUNT
from ..formatting import shorten_label
from .predictive_check import ColumnCheck, PredictiveCheck

_SHRINKAGE_COLUMN_COUNT = 3
_QUANTILE_NAMES = ("5%", "median", "95%")
_QUANTILE_COLORS = ("C0", "C1", "C0")
_BAND_OPACITY = 0.35
_MAX_SCATTER_POINT_COUNT = 2000
_POINT_COLOR = "0.55"


def draw_shrinkage(
    population: Population, groups: Sequence[str], pooled: Tensor, separate: Tensor, typical: Tensor
) -> Figure:
    """Draw the 90% intervals of the varying parameters from two fits, in a panel for each.

    Args:
        population: The description of the parameters.
        groups: The labels of B groups.
        pooled: Their draws in the population, (M, B, D).
        separate: Their draws if each is fitted alone, (M, B, D), with NaN for a failed fit.
        typical: The draws of the typical values, (M, D).
    """
    names = population.varying_names[:MAX_PANEL_COUNT]
    width = 9.6 / min(max(len(names), 1.5), _SHRINKAGE_COLUMN_COUNT)
    figure, panels = create_panels(
        len(names), width, 1.3 + 0.27 * len(groups), _SHRINKAGE_COLUMN_COUNT
    )
    y = np.arange(len(groups))
    fits = [(separate, -0.17, "0.6", "fitted alone"), (pooled, 0.17, "C0", "in the population")]
    for panel_index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        index = population.varying_indices[panel_index]
        for draws, offset, color, label in fits:
            low, median, high = compute_quantiles(draws[..., index]).numpy()
            axes.hlines(y + offset, low, high, color, linewidth=2.5, label=label)
            axes.plot(median, y + offset, "k.", markersize=5)
        center = float(typical[:, index].median())
        axes.axvline(center, color="C1", linewidth=1, zorder=0, label="typical value")
        if name in population.log_scale_names and np.divide(*axes.dataLim.intervalx) < 0.05:
            axes.set_xscale("log")
        labels = [shorten_label(group, MAX_GROUP_LABEL_LENGTH) for group in groups]
        axes.set_yticks(y, labels, parse_math=False)
        axes.tick_params(labelleft=panel_index % _SHRINKAGE_COLUMN_COUNT == 0)
        axes.set_ylim(len(groups) - 0.5, -0.5)
        set_literal_labels(axes, x=name)
    handles = panels[0].get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, fontsize="small")
    return figure


def draw_predictive_check(check: PredictiveCheck) -> Figure:
    """Draw the observed quantiles and their bands, in a panel for each measured column."""
    columns = check.columns[:MAX_PANEL_COUNT]
    width = 9.0 if len(columns) == 1 and check.x_name is not None else 5.0
    figure, panels = create_panels(len(columns), width, 4.4, 2)
    for axes, column in zip(panels, columns, strict=True):
        has_curves = len(column.bin_centers) > 1
        (_draw_quantile_curves if has_curves else _draw_quantile_intervals)(axes, column)
        x_label = check.x_name if has_curves else "quantile of all measurements"
        set_literal_labels(axes, x=x_label, y=column.label)
    handles = [
        Line2D([], [], color="k", marker="o", markersize=4, label="observed quantiles"),
        Line2D([], [], color="red", marker="o", linestyle="none", label="outside the band"),
        Patch(color="C1", alpha=_BAND_OPACITY, linewidth=0, label="replicated median"),
        Patch(color="C0", alpha=_BAND_OPACITY, linewidth=0, label="replicated 5% and 95%"),
    ]
    column_count = 4 if figure.get_figwidth() > 8 else 2
    figure.legend(handles=handles, loc="outside upper center", ncols=column_count, fontsize="small")
    return figure


def _draw_quantile_curves(axes: Axes, column: ColumnCheck) -> None:
    x = column.bin_centers.numpy()
    for index, color in enumerate(_QUANTILE_COLORS):
        low, _, high = column.bands[:, index].numpy()
        axes.fill_between(x, low, high, color=color, alpha=_BAND_OPACITY, linewidth=0)
        line_style = "-" if index == 1 else "--"
        axes.plot(x, column.observed[index].numpy(), f"ko{line_style}", markersize=4, linewidth=1)
    _mark_outside_quantiles(axes, np.broadcast_to(x, column.observed.shape), column)
    indices = np.random.default_rng(0).permutation(len(column.x))[:_MAX_SCATTER_POINT_COUNT]
    for side, style in CENSORING_STYLES.items():
        selected = indices[column.censoring.numpy()[indices] == side]
        axes.plot(
            column.x.numpy()[selected],
            column.measured.numpy()[selected],
            linestyle="none",
            marker=style.marker,
            markersize=5 if style.is_censored else 2,
            color=_POINT_COLOR,
            markerfacecolor="white" if style.is_censored else _POINT_COLOR,
            zorder=0.5,
        )
    select_x_scale(axes, x)


def _draw_quantile_intervals(axes: Axes, column: ColumnCheck) -> None:
    x = np.arange(len(_QUANTILE_NAMES))
    low, _, high = column.bands[..., 0].numpy()
    axes.vlines(x, low, high, _QUANTILE_COLORS, linewidth=24, alpha=_BAND_OPACITY)
    axes.plot(x, column.observed[:, 0].numpy(), "ko", markersize=5)
    _mark_outside_quantiles(axes, x[:, None], column)
    axes.set_xticks(x, _QUANTILE_NAMES)
    axes.set_xlim(-0.5, len(x) - 0.5)


def _mark_outside_quantiles(axes: Axes, x: np.ndarray, column: ColumnCheck) -> None:
    """Mark the observed quantiles that lie outside their bands. `x` has their shape, (3, B)."""
    low, _, high = column.bands.numpy()
    observed = column.observed.numpy()
    is_outside = (observed < low) | (observed > high)
    axes.plot(x[is_outside], observed[is_outside], "o", color="red", markersize=6)
