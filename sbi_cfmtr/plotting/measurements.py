"""Measurements as markers, with their error bars and their censoring."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes


class MarkerStyle(NamedTuple):
    """The `marker` of one kind of measurement, and its `label` in a legend."""

    marker: str
    label: str
    is_censored: bool

    def get_properties(self, color: str) -> dict[str, Any]:
        """Return the marker properties of a matplotlib line. A censored marker is open."""
        return {
            "marker": self.marker,
            "markersize": 6 if self.is_censored else 4,
            "markerfacecolor": "white" if self.is_censored else color,
            "markeredgecolor": color if self.is_censored else "k",
        }


#: The style of measurements that are uncensored (0), or at their lower (-1) or upper limit (+1).
CENSORING_STYLES = {
    0: MarkerStyle("o", "measured", is_censored=False),
    -1: MarkerStyle("v", "at or below the limit", is_censored=True),
    1: MarkerStyle("^", "at or above the limit", is_censored=True),
}


def draw_measurements(
    axes: Axes, x: np.ndarray, y: np.ndarray, censoring: np.ndarray, errors: np.ndarray, color: str
) -> None:
    """Draw the measurements `y`, with the `CENSORING_STYLES` of `censoring`. All shapes are (N,).

    An uncensored measurement gets an error bar of ± `errors`, unless that is NaN.
    """
    if (has_error_bar := np.isfinite(errors) & (censoring == 0)).any():
        ends = np.stack([y - errors, y + errors])[:, has_error_bar]
        axes.vlines(x[has_error_bar], ends[0], ends[1], "k", linewidth=0.8)
    for side, style in CENSORING_STYLES.items():
        if (is_selected := censoring == side).any():
            properties = style.get_properties(color)
            axes.plot(x[is_selected], y[is_selected], linestyle="none", zorder=3, **properties)
