"""The figure of an SEIR posterior: curves with credible bands, and the marginals."""

import torch
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from torch import Tensor

from .seir_model import SEIRModel

_COMPARTMENTS = ("susceptible", "exposed", "infected", "removed")
_PARAMETER_SYMBOLS = (
    r"$\beta_1$",
    r"$\alpha$",
    r"$\gamma^r$",
    r"$\gamma^d_1$",
    r"$\beta_2$",
    r"$\gamma^d_2$",
)
_MAX_CURVE_COUNT = 1000
_MIN_END_TIME = 4.0
_TIME_POINT_COUNT = 161


def draw_seir(
    figure: FigureBase, model: SEIRModel, samples: Tensor, rows: Tensor, truth: Tensor | None
) -> None:
    """Draw (M, 6) `samples`, the observed (N, 3) `rows` and the (1, 6) `truth` in `figure`."""
    grid = figure.add_gridspec(2, 5)
    _draw_curves(figure.add_subplot(grid[:, :2]), model, samples[:_MAX_CURVE_COUNT], rows, truth)
    for index, symbol in enumerate(_PARAMETER_SYMBOLS):
        axes = figure.add_subplot(grid[index // 3, 2 + index % 3])
        axes.hist(samples[:, index], bins=50, range=(0, 1), color="0.55")
        axes.set(xlabel=symbol, yticks=[], xlim=(0, 1))
        if truth is not None:
            axes.axvline(float(truth[0, index]), color="k", ls="--", lw=1)


def _draw_curves(
    axes: Axes, model: SEIRModel, samples: Tensor, rows: Tensor, truth: Tensor | None
) -> None:
    times = torch.linspace(0, max(_MIN_END_TIME, float(rows[:, 0].max())), _TIME_POINT_COUNT)
    curves = model(samples, times.expand(len(samples), -1))
    low, median, high = curves.quantile(curves.new_tensor([0.05, 0.5, 0.95]), dim=0)
    for index, name in enumerate(_COMPARTMENTS):
        color = f"C{index}"
        axes.fill_between(times, low[:, index], high[:, index], color=color, alpha=0.25, lw=0)
        axes.plot(times, median[:, index], color=color, label=name)
    if truth is not None:
        lines = axes.plot(times, model(truth, times[None])[0], "k--", lw=1)
        lines[0].set_label("truth")
    for column, color in ((1, "C2"), (2, "C3")):
        axes.scatter(rows[:, 0], rows[:, column], color=color, edgecolor="k", zorder=3)
    axes.scatter([], [], color="w", edgecolor="k", label="measured")
    axes.set(xlabel="time", ylabel="people", title="Posterior median and 90% band")
    axes.legend(ncols=3, fontsize="small", loc="upper right")
    axes.set_ylim(top=1.2 * float(high.max()))
