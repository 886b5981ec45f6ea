"""The quantile table of a scalar density, by adaptive quadrature.

Only the log density is evaluated, since SciPy's quantile functions are often slow, and inaccurate
in the tails.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.distributions import ComposeTransform
from torch.nn.functional import logsigmoid

from ..numerics.statistics import compute_standard_log_prob
from .spline import SplineTransform
from .tabulated import ScalarRange, TabulatedPrior
from .transforms import apply_transforms
from .validation import InvalidPriorError

#: The tolerated error of the log density at the median. It grows in proportion to 1 + |z|.
_TOLERANCE = 1e-5
#: The table ends at this log density, 200 standard deviations from the mean of a normal.
_MIN_LOG_DENSITY = -20_000.0
#: The substitute for a log density that is not finite.
_LOG_ZERO = -1e300
#: The logarithm of a density that is about to underflow is imprecise below this value.
_UNDERFLOW_LOG_DENSITY = -690.0
_MAX_COORDINATE = 230.0
#: Below this distance from a bound, relative to its magnitude, the rounding of θ makes a density
#: imprecise unless it is nearly constant.
_MIN_BOUND_DISTANCE = 1e-10
#: Segments with less mass and a smaller width in z are not divided, which ends the search for a
#: jump of the density.
_MIN_SEGMENT_MASS = 1e-9
_MIN_SEGMENT_WIDTH = 0.05
#: Beyond this |z|, a segment that remains inaccurate ends the table instead of being an error.
_MAX_GAP_Z = 6.0
#: A larger error of the total mass may be a narrow mode that the quadrature has missed.
_MAX_LOG_MASS_ERROR = 2e-6
#: The tolerated relative error of the mass that is extrapolated beyond the table.
_TAIL_MASS_ERROR = 0.01
_MAX_ROUND_COUNT = 60
_MAX_KNOT_COUNT = 50_000
#: The ends of the table are selected on a grid that is this many times as fine as the first knots.
_GRID_REFINEMENT = 8
_GRID_STEP = 1 / 32


class _CoordinateDensity:
    """The log density of the coordinate u, from `compute_log_density` of θ."""

    def __init__(
        self, compute_log_density: Callable[[np.ndarray], np.ndarray], scalar_range: ScalarRange
    ) -> None:
        self._compute_log_density = compute_log_density
        self.scalar_range = scalar_range
        self.transform = ComposeTransform(scalar_range.create_transforms(torch.empty(0).double()))

    def __call__(self, u: Tensor) -> Tensor:
        points = u.reshape(-1, 1)
        theta, log_jacobian = apply_transforms(self.transform.parts, points, 0 * points[:, 0])
        log_density = torch.as_tensor(self._compute_log_density(theta[:, 0].numpy()))
        return (log_density + log_jacobian).view(u.shape).nan_to_num(*3 * [_LOG_ZERO])

    def flag_resolved(self, u: Tensor) -> Tensor:
        """Flag the points, (M,), whose θ is not on a bound, nor imprecise because of one."""
        low, high, median, _ = self.scalar_range
        theta = self.transform(u).numpy()
        bounds = np.array([low, high])
        distances = np.abs(theta[:, None] - bounds)
        is_distant = (distances >= _MIN_BOUND_DISTANCE * np.abs(bounds)).all(1)
        neighbors = np.nextafter(theta, median)
        change = np.abs(self._compute_log_density(theta) - self._compute_log_density(neighbors))
        return torch.from_numpy((distances > 0).all(1) & (is_distant | (change < _TOLERANCE / 10)))


def tabulate_density(
    compute_log_density: Callable[[np.ndarray], np.ndarray], scalar_range: ScalarRange
) -> TabulatedPrior:
    """Tabulate a scalar distribution from its log density, which maps (M,) to (M,).

    Segments of the spline are halved until its log density is accurate at all quadrature nodes.

    Raises:
        InvalidPriorError: If the density is not normalized, has a gap, or is too irregular.
    """
    density = _CoordinateDensity(compute_log_density, scalar_range)
    u, log_tail_masses = _create_initial_knots(density)
    fractions, log_weights = _create_quadrature_rule()
    for _ in range(_MAX_ROUND_COUNT):
        nodes = u[:-1, None].lerp(u[1:, None], fractions)
        expected = density(nodes)
        log_masses = (expected + log_weights).logsumexp(1) + u.diff().log()
        z, log_total = _compute_normal_scores(log_masses, log_tail_masses)
        log_slopes = compute_standard_log_prob(z[:, None]) - density(u) + log_total
        knots = torch.stack([z, u, log_slopes.exp()])
        errors = _compute_errors(SplineTransform(knots), nodes, expected - log_total)
        is_divisible = (log_masses > math.log(_MIN_SEGMENT_MASS)) | (z.diff() > _MIN_SEGMENT_WIDTH)
        should_divide = (errors > _TOLERANCE) & is_divisible
        if not should_divide.any() or len(u) > _MAX_KNOT_COUNT:
            break
        u = torch.cat([u, ((u[:-1] + u[1:]) / 2)[should_divide]]).unique()
    if should_divide.any():
        raise InvalidPriorError("has a density that is too irregular to be tabulated.")
    # At a jump, an inaccurate segment is narrow. In a gap, it is wide and has almost no mass.
    is_gap = (errors > 1000 * _TOLERANCE) & (u.diff() > 1e-3 * _measure_bulk(density)[1])
    knots = _trim_tails(knots, is_gap | errors.isinf(), density)
    if abs(log_total) > _MAX_LOG_MASS_ERROR + _TAIL_MASS_ERROR * log_tail_masses.exp().sum():
        raise InvalidPriorError(
            f"has a density that integrates to {float(log_total.exp()):.7g} over its support, "
            "instead of 1. Check its normalizing constant and its bounds. If it has a very narrow "
            "mode, use torch's `MixtureSameFamily`."
        )
    return TabulatedPrior(knots, scalar_range)


def _trim_tails(knots: Tensor, is_gap: Tensor, density: _CoordinateDensity) -> Tensor:
    """Return the `knots` between the flagged segments, which must all be in the far tails."""
    z, u, _ = knots
    is_lower = z[1:] < -_MAX_GAP_Z
    is_upper = z[:-1] > _MAX_GAP_Z
    if len(central := u[1:][is_gap & ~is_lower & ~is_upper]):
        raise InvalidPriorError(
            f"has a zero or negligible density near {float(density.transform(central[:1])):.6g}, "
            "between two parts of its mass. Use torch's `MixtureSameFamily`, which may have gaps."
        )
    indices = torch.arange(len(is_gap))
    first = max(indices[is_gap & is_lower].tolist(), default=-1) + 1
    last = min(indices[is_gap & is_upper].tolist(), default=len(is_gap))
    return knots[:, first : last + 1].clone()


def _measure_bulk(density: _CoordinateDensity) -> tuple[Tensor, Tensor]:
    """Return the median of u, and a scale of at most 1 that resolves its central half."""
    _, _, median, spread = density.scalar_range
    theta = torch.tensor([median], dtype=torch.float64)
    center = density.transform.inv(theta)
    log_jacobian = density.transform.log_abs_det_jacobian(center, theta)
    return center, (spread / log_jacobian.exp()).clamp(max=1)


def _create_initial_knots(density: _CoordinateDensity) -> tuple[Tensor, Tensor]:
    """Return increasing values of u, and the log mass below the first and above the last, (2,)."""
    center, scale = _measure_bulk(density)
    step_count = math.ceil(math.asinh(2 * _MAX_COORDINATE / float(scale)) / _GRID_STEP)
    steps = torch.arange(-step_count, step_count, dtype=torch.float64) + 0.5
    u = center + scale * (_GRID_STEP * steps).sinh()
    u = u[u.abs() < _MAX_COORDINATE]
    u = u[density.flag_resolved(u)]
    log_density = density(u)
    is_usable = log_density > _MIN_LOG_DENSITY
    # A tail that is not finite before it has reached `_MIN_LOG_DENSITY` has underflowed.
    for tail in (u < center, u > center):
        if not (log_density[tail & (log_density > _LOG_ZERO)] <= _MIN_LOG_DENSITY).any():
            is_usable &= ~tail | (log_density > _UNDERFLOW_LOG_DENSITY + u.abs())
    if is_usable.sum() <= _GRID_REFINEMENT:
        raise InvalidPriorError("has a log density that is not finite near its median.")
    first, last = is_usable.nonzero()[[0, -1], 0].tolist()
    outer = [first, last]
    inner = [first + 1, last - 1]
    # The tails are extrapolated as exponential in u, which is exact for a power law in θ.
    decay_rates = (log_density[inner] - log_density[outer]) / (u[inner] - u[outer]).abs()
    log_tail_masses = log_density[outer] - decay_rates.clamp(min=1 / _MAX_COORDINATE).log()
    return torch.cat([u[first:last:_GRID_REFINEMENT], u[last, None]]), log_tail_masses


def _create_quadrature_rule() -> tuple[Tensor, Tensor]:
    """Create the nodes and the log weights of a tanh-sinh rule on (0, 1).

    Its nodes cluster at both ends, where a segment in a steep tail has all its mass.
    """
    steps = torch.linspace(-2.5, 2.5, 41, dtype=torch.float64)
    logits = math.pi * steps.sinh()
    log_weights = steps.cosh().log() + logsigmoid(logits) + logsigmoid(-logits)
    return logits.sigmoid(), log_weights.log_softmax(0)


def _compute_normal_scores(log_masses: Tensor, log_tail_masses: Tensor) -> tuple[Tensor, Tensor]:
    """Return z at the K + 1 ends of K segments, each from its nearer tail, and the log total."""
    masses = torch.cat([log_tail_masses[:1], log_masses, log_tail_masses[1:]])
    log_total = masses.logsumexp(0)
    below = masses.logcumsumexp(0)[:-1] - log_total
    above = masses.flip(0).logcumsumexp(0).flip(0)[1:] - log_total
    lower_z = torch.from_numpy(special.ndtri_exp(below.minimum(above).numpy()))
    return lower_z.where(below < above, -lower_z), log_total


def _compute_errors(spline: SplineTransform, nodes: Tensor, expected: Tensor) -> Tensor:
    """Return the largest error of the log density over 1 + |z|, for each row of `nodes`."""
    z = spline.inv(nodes)
    actual = compute_standard_log_prob(z[..., None]) - spline.log_abs_det_jacobian(z, nodes)
    return ((actual - expected).abs() / (1 + z.abs())).nan_to_num(math.inf, math.inf).amax(1)
