"""The figure of the expected information gain over the designs."""

from typing import Protocol

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from torch import Tensor

from ..data.categories import Categories
from ..plotting.bands import draw_band
from ..plotting.labels import disable_math_text, set_literal_labels
from ..plotting.scales import select_x_scale

_MAX_CURVES = 5
#: A curve of this many points or more has no markers.
_MARKER_LIMIT = 50
_CONTOUR_LEVEL_COUNT = 16
#: The height of the markers of observed designs, as a fraction of the axes.
_RUG_HEIGHT = 0.02
_MAX_SUBJECT_LENGTH = 30


class GainData(Protocol):
    """The attributes of a `Ranking` that the figure shows."""

    @property
    def designs(self) -> Tensor: ...
    @property
    def gain(self) -> Tensor: ...
    @property
    def standard_error(self) -> Tensor: ...
    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def measured(self) -> Tensor: ...
    @property
    def parameters(self) -> tuple[str, ...]: ...
    @property
    def categories(self) -> Categories: ...
    @property
    def best_index(self) -> int: ...


def draw_gains(data: GainData) -> Figure:
    """Draw curves over the column with the most distinct values, or a color map over two."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    value_counts = torch.tensor([len(column.unique()) for column in data.designs.T])
    main_column, *other_columns = value_counts.argsort(descending=True, stable=True).tolist()
    other_columns = [column for column in other_columns if value_counts[column] > 1]
    if other_columns and len(data.designs[:, other_columns].unique(dim=0)) > _MAX_CURVES:
        columns = sorted([main_column, other_columns[0]])
        is_numeric = not any(data.names[column] in data.categories for column in columns)
        colors = _draw_color_map(
            axes, data, columns, interpolate=is_numeric and len(other_columns) == 1
        )
        set_literal_labels(figure.colorbar(colors).ax, y=_format_gain_label(data.parameters))
    else:
        _draw_curves(axes, data, main_column, other_columns)
    disable_math_text(figure.legend(loc="outside upper center", ncols=3))
    return figure


def _format_gain_label(parameters: tuple[str, ...]) -> str:
    subject = ", ".join(parameters)
    if len(parameters) > 1 and len(subject) > _MAX_SUBJECT_LENGTH:
        subject = f"{len(parameters)} parameters"
    return f"expected information gain{f' about {subject}' if subject else ''}, nats"


def _draw_curves(axes: Axes, data: GainData, x_column: int, group_columns: list[int]) -> None:
    """Draw one curve with a band of two standard errors for each value of `group_columns`."""
    table = pd.DataFrame(data.designs.numpy())
    table = table.assign(gain=data.gain.numpy(), margin=2 * data.standard_error.numpy())
    table = table.sort_values(x_column)
    for values, group in table.groupby(group_columns) if group_columns else [((), table)]:
        label = ", ".join(
            f"{data.names[column]} = {_format_value(data, column, value)}"
            for column, value in zip(group_columns, values, strict=True)
        )
        label = label or "gain ± 2 standard errors"
        if data.names[x_column] in data.categories:
            axes.errorbar(group[x_column], group["gain"], group["margin"], fmt="o", label=label)
            continue
        draw_band(
            axes,
            group[x_column],
            group["gain"],
            group["gain"] - group["margin"],
            group["gain"] + group["margin"],
            label=label,
            marker="." if len(group) < _MARKER_LIMIT else None,
        )
    if len(data.measured):
        heights = torch.full((len(data.measured),), _RUG_HEIGHT)
        transform = axes.get_xaxis_transform()
        axes.plot(data.measured[:, x_column], heights, "k^", transform=transform, label="measured")
    _mark_best(axes, data.designs[data.best_index, x_column], data.gain[data.best_index])
    if data.names[x_column] not in data.categories:
        select_x_scale(axes, table[x_column])
    _set_category_ticks(axes.xaxis, data, x_column)
    set_literal_labels(axes, x=data.names[x_column], y=_format_gain_label(data.parameters))


def _draw_color_map(
    axes: Axes, data: GainData, columns: list[int], *, interpolate: bool
) -> ScalarMappable:
    """Draw the gain over two `columns`.

    It uses contours if `interpolate` is set, all gains are finite and the designs are not
    collinear, and colored points otherwise.
    """
    is_finite = data.gain.isfinite()
    coordinates = data.designs[is_finite][:, columns].T
    x, y = coordinates
    spans_plane = torch.linalg.matrix_rank(coordinates.corrcoef().nan_to_num(0.0)) == 2
    colors: ScalarMappable
    if interpolate and spans_plane and is_finite.all():
        colors = axes.tricontourf(x, y, data.gain, _CONTOUR_LEVEL_COUNT)
    else:
        colors = axes.scatter(x, y, c=data.gain[is_finite])
    if len(data.measured):
        measured_x, measured_y = data.measured[:, columns].T
        axes.scatter(measured_x, measured_y, c="w", edgecolor="k", label="measured")
    _mark_best(axes, *data.designs[data.best_index, columns])
    _set_category_ticks(axes.xaxis, data, columns[0])
    _set_category_ticks(axes.yaxis, data, columns[1])
    set_literal_labels(axes, x=data.names[columns[0]], y=data.names[columns[1]])
    return colors


def _format_value(data: GainData, column: int, value: float) -> str:
    labels = data.categories.get(data.names[column])
    return labels[int(value)] if labels else f"{value:g}"


def _set_category_ticks(axis: Axis, data: GainData, column: int) -> None:
    """Mark each label of `column` on `axis`, if the column is categorical."""
    if labels := data.categories.get(data.names[column]):
        axis.set_ticks(range(len(labels)), labels, parse_math=False)


def _mark_best(axes: Axes, x: Tensor, y: Tensor) -> None:
    axes.plot(x, y, "r*", markersize=14, label="best", clip_on=False)
