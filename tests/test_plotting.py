"""The drawing routines that several figures use."""

import pytest
from matplotlib.colors import same_color

from sbi_cfmtr.plotting.bands import draw_band
from sbi_cfmtr.plotting.panels import create_panels
from sbi_cfmtr.plotting.scales import select_x_scale


@pytest.mark.parametrize(
    "values, expected_scale",
    [
        ([0.1, 1, 10, 100], "log"),
        ([0, 1, 10, 100], "linear"),
        ([2, 3, 4, 100], "linear"),
        ([0.1, 50, 75, 100], "linear"),
    ],
)
def test_log_scale_requires_positive_skewed_values_over_two_decades(values, expected_scale):
    _, (axes,) = create_panels(1, 3, 3)
    select_x_scale(axes, values)
    assert axes.get_xscale() == expected_scale


def test_band_has_color_of_its_curve():
    _, (axes,) = create_panels(1, 3, 3)
    axes.plot([0, 1])
    draw_band(axes, [0, 1], [2, 3], [1, 2], [3, 4])
    assert same_color(axes.collections[0].get_facecolor()[0, :3], axes.lines[1].get_color())
