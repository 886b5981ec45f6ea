"""Figures with a grid of axes."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def create_panels(
    panel_count: int, width: float, height: float, column_count: int = 4
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` axes of about `width` by `height` inches, row by row."""
    column_count = min(panel_count, column_count)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(width * column_count, height * row_count), layout="constrained")
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    return figure, panels
