"""Numbers and figures in the formats of the terminal and the output files."""

import io
import math
from collections.abc import Sequence

from matplotlib.figure import Figure

#: Estimates that are rounded to any other number of decimals use scientific notation.
_FIXED_POINT_DECIMALS = range(-4, 6)
_DESIGN_DIGIT_COUNT = 7
_DESIGN_DECIMAL_COUNT = 4


def format_estimates(estimates: Sequence[float]) -> list[str]:
    """Format the values of `ESTIMATE_COLUMNS`, each to the second digit of the sd.

    If heavy tails make the sd exceed the width of the 90% interval, that width replaces it. NaN,
    such as the estimate of a group whose sampler failed, becomes an empty string.
    """
    _, sd, low, _, high = estimates
    scale = min((width for width in (sd, high - low) if 0 < width < math.inf), default=None)
    return [_format_estimate(value, scale) for value in estimates]


def _format_estimate(value: float, scale: float | None) -> str:
    if scale is None or not math.isfinite(value):
        return "" if math.isnan(value) else format_design_value(value)
    decimals = 1 - math.floor(math.log10(scale))
    if decimals in _FIXED_POINT_DECIMALS:
        # Adding 0.0 converts -0.0 to 0.0.
        return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"
    digit_count = decimals + math.floor(math.log10(abs(value) or scale))
    return f"{value:.{max(digit_count, 0)}e}"


def format_design_value(value: float) -> str:
    """Format a design cell to 7 digits, or to 4 decimals if it is large, as a Julian date is."""
    integer_digit_count = len(f"{abs(value):.0f}")
    return f"{value:.{max(_DESIGN_DIGIT_COUNT, integer_digit_count + _DESIGN_DECIMAL_COUNT)}g}"


def shorten_label(label: str, max_length: int) -> str:
    """Replace the middle of a longer `label` by an ellipsis, since its ends usually identify it."""
    if len(label) <= max_length:
        return label
    suffix_length = (max_length - 1) // 2
    return f"{label[: max_length - 1 - suffix_length]}…{label[-suffix_length:]}"


def encode_figure(figure: Figure, file_format: str = "png", dpi: int = 100) -> bytes:
    """Return the content of an image file."""
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=dpi)
    return content.getvalue()
