"""The figure of a Darcy posterior: the true fields, and the posterior's mean and sd."""

from collections.abc import Mapping

from matplotlib.figure import FigureBase
from torch import Tensor

from ..field_figure import draw_field
from .field import FieldSummary

#: The label and the colormap of each field.
_FIELD_STYLES = {"log_kappa": ("log κ", "viridis"), "pressure": ("pressure", "RdBu_r")}


def draw_darcy(
    figure: FigureBase,
    summaries: Mapping[str, FieldSummary],
    true_fields: Mapping[str, Tensor] | None,
    sensors: Tensor,
) -> None:
    """Draw one row of panels for each field, with the (N, 2) `sensors`."""
    grid = figure.subplots(2, 2 if true_fields is None else 3, sharex=True, sharey=True)
    for axes_row, (name, (label, colormap)) in zip(grid, _FIELD_STYLES.items(), strict=True):
        fields = {} if true_fields is None else {f"true {label}": true_fields[name][0]}
        fields[f"posterior mean of {label}"] = summaries[name].mean
        limit = max(float(field.abs().max()) for field in fields.values())
        images = [
            draw_field(axes, field, sensors, title, colormap=colormap, value_range=(-limit, limit))
            for axes, (title, field) in zip(axes_row[:-1], fields.items(), strict=True)
        ]
        sd_image = draw_field(
            axes_row[-1],
            summaries[name].sd,
            sensors,
            f"posterior sd of {label}",
            colormap="magma",
            value_range=(0, None),
        )
        for axes, image in zip(axes_row, [*images, sd_image], strict=True):
            axes.label_outer()
            figure.colorbar(image, ax=axes, shrink=0.85)
