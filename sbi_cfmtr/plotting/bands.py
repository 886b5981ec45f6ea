"""A curve with an uncertainty band."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

#: The lower edge, the center and the upper edge of a 90% band.
BAND_QUANTILES = (0.05, 0.5, 0.95)
_BAND_OPACITY = 0.25


def draw_band(
    axes: Axes,
    x: ArrayLike,
    center: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    color: str | None = None,
    label: str | None = None,
    marker: str | None = None,
    line_width: float | None = None,
    opacity: float = _BAND_OPACITY,
) -> None:
    """Draw the curve `center` over a translucent band from `low` to `high`, all of shape (N,).

    Both have `color`, by default the next one of the axes' cycle. `opacity` applies to the band,
    and the other options to the curve.
    """
    x, center, low, high = map(np.asarray, (x, center, low, high))
    (line,) = axes.plot(x, center, color=color, label=label, marker=marker, linewidth=line_width)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=opacity, linewidth=0)
