"""Monotone rational quadratic splines with linear tails.

Reference: Durkan et al., "Neural Spline Flows", 2019, equations 4 to 8.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

_KNOT_SPACING = 0.5
_KNOT_LIMIT = 3.5
_KNOT_COUNT = 15


def create_knot_inputs(like: Tensor) -> Tensor:
    """Create the spline's inputs at its knots, (K,), on the device and in the dtype of `like`."""
    return torch.linspace(-_KNOT_LIMIT, _KNOT_LIMIT, _KNOT_COUNT, dtype=like.dtype).to(like.device)


class _Segments(NamedTuple):
    """The `start` output, `secant` slope, and `left` and `right` derivatives of each segment."""

    start: Tensor
    secant: Tensor
    left: Tensor
    right: Tensor


def _get_segments(knots: Tensor, index: Tensor) -> _Segments:
    secants = knots.diff(dim=0) / _KNOT_SPACING
    harmonic_means = 2 / (1 / secants[:-1] + 1 / secants[1:])
    slopes = torch.cat([secants[:1], harmonic_means, secants[-1:]])
    return _Segments(*(part.gather(0, index) for part in (knots, secants, slopes, slopes[1:])))


def _evaluate_segments(
    segments: _Segments, width: Tensor | float, t: Tensor
) -> tuple[Tensor, Tensor]:
    """Return y and dy/dx at the fraction `t` of each segment's `width`."""
    start, secant, left, right = segments
    product = t * (1 - t)
    denominator = secant + (left + right - 2 * secant) * product
    y = start + width * secant * (secant * t**2 + left * product) / denominator
    slope = (secant / denominator) ** 2 * (
        right * t**2 + 2 * secant * product + left * (1 - t) ** 2
    )
    return y, slope


def _invert_segments(segments: _Segments, width: Tensor | float, y: Tensor) -> Tensor:
    """Return the `t` at which `_evaluate_segments` gives `y`."""
    start, secant, left, right = segments
    scaled_offset = (y - start) / width
    curvature = scaled_offset * (left + right - 2 * secant)
    a = secant * (secant - left) + curvature
    b = secant * left - curvature
    c = secant * scaled_offset
    return 2 * c / (b + (b**2 + 4 * a * c).sqrt())


def evaluate_spline(knots: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return y and log dy/dx at `x`, (M, D), for increasing outputs at the `knots`, (K, D)."""
    clamped = x.clamp(-_KNOT_LIMIT, _KNOT_LIMIT)
    position = (clamped + _KNOT_LIMIT) / _KNOT_SPACING
    index = position.detach().nan_to_num().long().clamp(max=_KNOT_COUNT - 2)
    y, slope = _evaluate_segments(_get_segments(knots, index), _KNOT_SPACING, position - index)
    return y + slope * (x - clamped), slope.log()


def invert_spline(knots: Tensor, y: Tensor) -> Tensor:
    """Return the x at which `evaluate_spline` gives `y`, (M, D)."""
    clamped = y.clamp(knots[0], knots[-1])
    index = torch.searchsorted(knots[1:-1].T.contiguous(), clamped.detach().T.contiguous()).T
    segments = _get_segments(knots, index)
    t = _invert_segments(segments, _KNOT_SPACING, clamped)
    tail_slope = segments.left.where(y < clamped, segments.right)
    return (index + t) * _KNOT_SPACING - _KNOT_LIMIT + (y - clamped) / tail_slope


class SplineTransform(Transform):
    """An elementwise spline through `knots`, (3, K): increasing inputs and outputs, and slopes."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, knots: Tensor) -> None:
        super().__init__()
        self.inputs, self.outputs, slopes = knots.contiguous()
        widths = self.inputs.diff()
        secants = self.outputs.diff() / widths
        columns = [self.inputs[:-1], widths, self.outputs[:-1], secants, slopes[:-1], slopes[1:]]
        self.table = torch.stack(columns, 1)

    def _find_segments(
        self, values: Tensor, edges: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, _Segments]:
        """Return `values` clamped to `edges`, and the first input and width of their segments."""
        clamped = values.clamp(edges[0], edges[-1])
        index = torch.searchsorted(edges[1:-1], clamped.detach().contiguous())
        first_input, width, *columns = self.table[index].unbind(-1)
        return clamped, first_input, width, _Segments(*columns)

    def _evaluate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        clamped, first_input, width, segments = self._find_segments(x, self.inputs)
        y, slope = _evaluate_segments(segments, width, (clamped - first_input) / width)
        return y + slope * (x - clamped), slope

    def _call(self, x: Tensor) -> Tensor:
        return self._evaluate(x)[0]

    def _inverse(self, y: Tensor) -> Tensor:
        clamped, first_input, width, segments = self._find_segments(y, self.outputs)
        tail_slope = segments.left.where(y < clamped, segments.right)
        t = _invert_segments(segments, width, clamped)
        return first_input + t * width + (y - clamped) / tail_slope

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._evaluate(x)[1].log()
