"""The figure of a calibration check."""

import math
from collections.abc import Sequence

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..plotting.labels import disable_math_text
from .scores import SizeScores

_MAX_LEGEND_ENTRY_COUNT = 10
_BAND_SIGNIFICANCE_LEVEL = 0.01


def draw_calibration(groups: Sequence[SizeScores], parameter_names: Sequence[str]) -> Figure:
    """Draw the SBC and TARP deviations, the contraction and the recovery of each group."""
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    sbc_axes, tarp_axes, contraction_axes, recovery_axes = figure.subplots(2, 2).flat
    for group, shade in zip(groups, torch.linspace(0, 0.9, len(groups)).tolist(), strict=True):
        color = colormaps["viridis"](shade)
        quantiles = group.quantiles.sort(0).values
        excess = torch.linspace(0, 1, len(quantiles))[:, None] - quantiles
        worst_column = excess.abs().amax(0).argmax()
        sbc_axes.plot(
            quantiles[:, worst_column], excess[:, worst_column], color=color, label=group.label
        )
        levels, coverage = group.tarp
        tarp_axes.plot(levels, coverage - levels, color=color)

    min_set_count = min(len(group.theta) for group in groups)
    _draw_null_band(sbc_axes, len(groups) * (len(parameter_names) + 1), min_set_count)
    _draw_null_band(tarp_axes, len(groups), min_set_count)
    sbc_axes.set(title="SBC, worst rank statistic (gray: 99% band)", xlabel="rank", ylabel="excess")
    sbc_axes.legend(title="rows", ncols=4, fontsize="small")
    tarp_axes.set(title="TARP", xlabel="credibility level", ylabel="coverage - level")

    labels = [group.label for group in groups]
    for axes, title, scores in (
        (contraction_axes, "Contraction", [group.contraction for group in groups]),
        (recovery_axes, "Recovery", [group.recovery for group in groups]),
    ):
        lines = axes.plot(labels, torch.stack(scores), marker="o")
        axes.set(title=f"{title} (0: the prior)", xlabel="rows", ylim=(-0.2, 1.05))
    if len(parameter_names) <= _MAX_LEGEND_ENTRY_COUNT:
        disable_math_text(
            figure.legend(
                lines, parameter_names, loc="outside lower center", ncols=len(parameter_names)
            )
        )
    return figure


def _draw_null_band(axes: Axes, curve_count: int, set_count: int) -> None:
    """Shade the Dvoretzky-Kiefer-Wolfowitz band for `curve_count` empirical CDFs at once."""
    bound = math.sqrt(math.log(2 * curve_count / _BAND_SIGNIFICANCE_LEVEL) / (2 * set_count))
    axes.axhspan(-bound, bound, color="0.92", zorder=0)
