"""Figures of the posterior predictive distribution, with the measurements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from torch import Tensor

from ..data.schema import Schema
from ..plotting.bands import draw_band
from ..plotting.labels import disable_math_text, set_literal_labels
from ..plotting.measurements import CENSORING_STYLES, draw_measurements
from ..plotting.panels import create_panels
from ..plotting.scales import select_x_scale
from ..problem.inverse_problem import InverseProblem
from .bands import Layout, SetBands
from .figures import MAX_GROUP_LABEL_LENGTH, MAX_PANEL_COUNT
from .formatting import format_design_value, shorten_label
from .noise_columns import get_noise_cells

MAX_PANELS_PER_GROUP = 3
_MAX_LABEL_LENGTH = 40
_MAX_TITLE_LENGTH = 32
_MAX_TICK_COUNT = 25
_X_TICK_COUNT = 6
#: Tick labels with more characters than this in total are rotated.
_MAX_HORIZONTAL_TICK_LENGTH = 40


class _BandStyle(NamedTuple):
    label: str
    opacity: float


_MEASUREMENT_STYLE = _BandStyle("new measurements (90%)", 0.22)
_NOISE_FREE_STYLE = _BandStyle("noise-free model (90%)", 0.5)


class _PanelData(NamedTuple):
    """The content of one measured column's panel, with proportions for binomial counts.

    Attributes:
        y_label: The label of the y axis.
        bands: The quantiles of each band to draw, (3, P). The last band's median is the curve.
        measured: The measurements, (N,).
        censoring: -1 or +1 where a measurement is at its lower or upper limit, and otherwise 0.
        errors: The error bars, (N,), which are NaN if the noise reads no error column.
        is_conditional: Whether the bands are a stochastic simulator's, given the measurements.
    """

    y_label: str
    bands: dict[_BandStyle, np.ndarray]
    measured: np.ndarray
    censoring: np.ndarray
    errors: np.ndarray
    is_conditional: bool

    def draw_rows(self, axes: Axes, x: np.ndarray, indices: np.ndarray, color: str) -> None:
        """Draw the measurements at `indices`, whose horizontal positions are `x`."""
        draw_measurements(
            axes, x, self.measured[indices], self.censoring[indices], self.errors[indices], color
        )


def draw_predictions(task: InverseProblem, bands: SetBands) -> Figure:
    """Draw `bands` and the measurements, in a panel for each measured column."""
    figure, panels = create_panels(min(len(task.schema.measured), MAX_PANEL_COUNT), 5.5, 4.0, 2)
    _add_key(figure, _draw_set(panels, task, bands))
    return figure


def draw_group_predictions(task: InverseProblem, bands_by_group: Mapping[str, SetBands]) -> Figure:
    """Draw the panels of `draw_predictions` for the first measured columns of each group."""
    panels_per_group = min(len(task.schema.measured), MAX_PANELS_PER_GROUP)
    column_count = 4 if panels_per_group == 2 else 3
    panel_count = len(bands_by_group) * panels_per_group
    size = (5.5, 4.0) if panel_count == 1 else (3.6, 2.7)
    figure, panels = create_panels(panel_count, *size, column_count)
    drawn_data = []
    for index, (group, bands) in enumerate(bands_by_group.items()):
        group_panels = panels[index * panels_per_group : (index + 1) * panels_per_group]
        drawn_data += _draw_set(group_panels, task, bands)
        for axes in group_panels:
            set_literal_labels(axes, title=shorten_label(group, _MAX_TITLE_LENGTH))
    _add_key(figure, drawn_data)
    return figure


def draw_rows_by_group(task: InverseProblem, bands_by_group: Mapping[str, SetBands]) -> Figure:
    """Draw an interval for each row of all groups side by side. No group may have an x column."""
    parts = bands_by_group.values()
    combined = SetBands(
        observed_rows=torch.cat([bands.observed_rows for bands in parts]),
        layout=Layout(None, []),
        design=torch.cat([bands.design for bands in parts]),
        noise_free=torch.cat([bands.noise_free for bands in parts], 1),
        measurements=torch.cat([bands.measurements for bands in parts], 1),
        row_groups=tuple(group for group, bands in bands_by_group.items() for _ in bands.design),
    )
    figure = draw_predictions(task, combined)
    figure.set_size_inches(max(figure.get_figwidth(), 8), 1.25 * figure.get_figheight())
    return figure


def _draw_set(panels: Sequence[Axes], task: InverseProblem, bands: SetBands) -> list[_PanelData]:
    """Draw one measured column in each of `panels`, and return their content."""
    bands = bands._replace(observed_rows=_select_comparable_rows(task.schema, bands))
    panel_data = _collect_panel_data(task, bands, len(panels))
    draw_panel = _draw_intervals if bands.layout.x_column is None else _draw_curves
    for axes, data in zip(panels, panel_data, strict=True):
        draw_panel(axes, task.schema, bands, data)
        set_literal_labels(axes, y=data.y_label)
    if panels[0].get_legend_handles_labels()[1]:
        disable_math_text(panels[0].legend(fontsize="small"))
    return panel_data


def _select_comparable_rows(schema: Schema, bands: SetBands) -> Tensor:
    """Return the observed rows that have a prediction, or belong to a series that has a curve."""
    rows = bands.observed_rows
    if not bands.is_forecast:
        return rows
    if bands.layout.x_column is None:
        return rows[:0]
    predicted_series, observed_series = _index_series(schema, bands)
    return rows[torch.from_numpy(np.isin(observed_series, predicted_series))]


def _index_series(schema: Schema, bands: SetBands) -> tuple[np.ndarray, np.ndarray]:
    """Return the series of each predicted row, (P,), and of each observed row, (N,)."""
    observed_design = schema.split_rows(bands.observed_rows)[0].to(bands.design)
    indices = bands.layout.index_series(torch.cat([bands.design, observed_design])).numpy()
    return indices[: len(bands.design)], indices[len(bands.design) :]


def _collect_panel_data(
    task: InverseProblem, bands: SetBands, panel_count: int
) -> list[_PanelData]:
    schema = task.schema
    design, measured = schema.split_rows(bands.observed_rows)
    errors, trials = get_noise_cells(task, design)
    predicted_trials = get_noise_cells(task, bands.design)[1]
    censoring = schema.flag_censored_cells(bands.observed_rows)
    measurement_bands = bands.measurements / predicted_trials.nan_to_num(1.0)
    panel_data = []
    for column, name in enumerate(schema.measured[:panel_count]):
        # Error bars already show the noise, and a band of it would be as irregular as they are.
        has_error_bars = bool(errors[:, column].isfinite().any())
        quantiles = {}
        if bands.is_forecast or not has_error_bars:
            quantiles[_MEASUREMENT_STYLE] = measurement_bands[..., column].numpy()
        if (bands.is_forecast and task.has_likelihood) or has_error_bars:
            quantiles[_NOISE_FREE_STYLE] = bands.noise_free[..., column].numpy()
        panel_data.append(
            _PanelData(
                y_label=f"{name} / trials"
                if predicted_trials[:, column].isfinite().any()
                else name,
                bands=quantiles,
                measured=(measured / trials.nan_to_num(1.0))[:, column].numpy(),
                censoring=censoring[:, column].numpy(),
                errors=errors[:, column].numpy(),
                is_conditional=bands.is_forecast and not task.has_likelihood,
            )
        )
    return panel_data


def _draw_curves(axes: Axes, schema: Schema, bands: SetBands, data: _PanelData) -> None:
    x_column = bands.layout.x_column
    assert x_column is not None
    x = bands.design[:, x_column].numpy()
    observed_x = bands.observed_rows[:, x_column].numpy()
    predicted_series, observed_series = _index_series(schema, bands)
    label_columns = _select_varying_columns(bands.design, bands.layout.series_columns)
    for color_index, series in enumerate(np.unique(predicted_series)):
        color = f"C{color_index}"
        indices = np.flatnonzero(predicted_series == series)
        indices = indices[np.unique(x[indices], return_index=True)[1]]
        label = ", ".join(
            f"{schema.design[column]} = {_format_cell(schema, bands.design[indices[0]], column)}"
            for column in label_columns
        )
        observed_indices = np.flatnonzero(observed_series == series)
        segments = [indices]
        if data.is_conditional:  # Such a band narrows at each measurement between its rows.
            gaps = np.setdiff1d(observed_x[observed_indices], x[indices]).searchsorted(x[indices])
            segments = np.split(indices, np.flatnonzero(np.diff(gaps)) + 1)
        for segment in segments:
            _draw_bands(axes, x, segment, data, color, label if segment is segments[0] else "")
        data.draw_rows(axes, observed_x[observed_indices], observed_indices, color)
    set_literal_labels(axes, x=schema.design[x_column])
    axes.locator_params("x", nbins=_X_TICK_COUNT, integer=np.array_equal(x, x.round()))
    select_x_scale(axes, np.concatenate([x, observed_x]) if bands.is_forecast else observed_x)


def _draw_bands(
    axes: Axes, x: np.ndarray, indices: np.ndarray, data: _PanelData, color: str, label: str
) -> None:
    """Draw the bands through the predicted rows at `indices`, or bars if there is only one."""
    for band_number, (style, quantiles) in enumerate(data.bands.items(), 1):
        low, median, high = quantiles[:, indices]
        has_curve = band_number == len(data.bands)
        draw_band(
            axes,
            x[indices],
            median,
            low,
            high,
            color=color,
            label=label if has_curve and label else None,
            marker="_" if has_curve and len(indices) == 1 else None,
            line_width=1 if has_curve else 0,
            opacity=style.opacity,
        )
        if len(indices) == 1:
            axes.vlines(x[indices], low, high, color, linewidth=5, alpha=style.opacity)


def _draw_intervals(axes: Axes, schema: Schema, bands: SetBands, data: _PanelData) -> None:
    """Draw an interval for each row, with the rows of each category next to each other."""
    design = bands.design
    columns = _select_varying_columns(design, bands.layout.series_columns)
    label_columns = [column for column in columns if schema.design[column] in schema.categories]
    if bands.is_forecast and len(design) <= _MAX_TICK_COUNT:
        label_columns = columns
    blocks = bands.layout._replace(series_columns=label_columns).index_series(design).numpy()
    if bands.row_groups:
        blocks = pd.Index(bands.row_groups).factorize()[0]
    order = blocks.argsort(kind="stable")
    x = np.arange(1, len(design) + 1)
    for style, quantiles in data.bands.items():
        low, _, high = quantiles[:, order]
        axes.vlines(x, low, high, "C0", linewidth=5, alpha=style.opacity + 0.1)
    if not bands.is_forecast:
        data.draw_rows(axes, x, order, "C0")
    axes.set_xlim(0.5, len(design) + 0.5)
    _, starts, counts = np.unique(blocks[order], return_index=True, return_counts=True)
    if not (label_columns or bands.row_groups) or len(starts) > _MAX_TICK_COUNT:
        is_sorted = bool(label_columns)
        axes.set_xlabel("measurement, sorted by category" if is_sorted else "measurement")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        return
    labels = [
        shorten_label(bands.row_groups[row], MAX_GROUP_LABEL_LENGTH)
        if bands.row_groups
        else ", ".join(_format_cell(schema, design[row], column) for column in label_columns)
        for row in order[starts]
    ]
    rotation = 90 if sum(map(len, labels)) > _MAX_HORIZONTAL_TICK_LENGTH else 0
    axes.set_xticks(starts + (counts + 1) / 2, labels, parse_math=False, rotation=rotation)
    for start in starts[1:]:
        axes.axvline(start + 0.5, color="0.85", linewidth=0.8, zorder=0)
    set_literal_labels(
        axes, x=", ".join(schema.design[column] for column in label_columns) or "group"
    )


def _select_varying_columns(design: Tensor, columns: Sequence[int]) -> list[int]:
    return [column for column in columns if len(design[:, column].unique()) > 1]


def _format_cell(schema: Schema, design_row: Tensor, column: int) -> str:
    value = float(design_row[column])
    label = schema.get_label(schema.design[column], value) or format_design_value(value)
    return label[:_MAX_LABEL_LENGTH]


def _add_key(figure: Figure, panel_data: Sequence[_PanelData]) -> None:
    """Add a legend of the kinds of bands and markers that `panel_data` contain."""
    handles: list[Artist] = [
        Patch(color="C0", alpha=style.opacity, linewidth=0, label=style.label)
        for style in dict.fromkeys(style for data in panel_data for style in data.bands)
    ]
    if any(data.is_conditional for data in panel_data):
        handles.append(Line2D([], [], color="C0", linewidth=1, label="median"))
    sides = np.concatenate([data.censoring[np.isfinite(data.measured)] for data in panel_data])
    handles += [
        Line2D([], [], color="k", linestyle="none", **style.get_properties("C0"), label=style.label)
        for side, style in CENSORING_STYLES.items()
        if side in sides
    ]
    column_count = 4 if figure.get_figwidth() > 8 else 2
    figure.legend(handles=handles, loc="outside upper center", ncols=column_count, fontsize="small")
