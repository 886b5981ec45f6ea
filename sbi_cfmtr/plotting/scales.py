"""The choice between a linear and a logarithmic axis."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

_MIN_MAXIMUM_TO_MINIMUM_RATIO = 100
_MIN_MAXIMUM_TO_MEDIAN_RATIO = 10


def select_x_scale(axes: Axes, values: ArrayLike) -> None:
    """Make the x axis logarithmic if a linear one would compress most of the (N,) `values`.

    That is the case if they are positive, span over two decades, and at least half of them lie
    in the lowest tenth of the range.
    """
    minimum, median, maximum = np.quantile(np.asarray(values), [0, 0.5, 1], method="lower")
    if (
        minimum > 0
        and maximum > _MIN_MAXIMUM_TO_MINIMUM_RATIO * minimum
        and maximum > _MIN_MAXIMUM_TO_MEDIAN_RATIO * median
    ):
        axes.set_xscale("log")
