"""Labels that contain users' names, in which matplotlib must not parse `$...$` as math text."""

from matplotlib.axes import Axes
from matplotlib.legend import Legend


def set_literal_labels(
    axes: Axes, *, x: str | None = None, y: str | None = None, title: str | None = None
) -> None:
    """Set the axis labels and the title as literal text. None leaves a label unchanged."""
    if x is not None:
        axes.set_xlabel(x, parse_math=False)
    if y is not None:
        axes.set_ylabel(y, parse_math=False)
    if title is not None:
        axes.set_title(title, parse_math=False)


def disable_math_text(legend: Legend) -> None:
    """Render the entries of `legend` as literal text."""
    for text in legend.get_texts():
        text.set_parse_math(False)
