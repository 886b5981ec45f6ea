"""BFGS within a box from many starting points, with one batched evaluation per iteration."""

from collections.abc import Callable

import torch
from torch import Tensor

#: A point has converged when its quadratic model predicts a smaller increase than this.
_TOLERANCE = 1e-3
#: A point is dropped if this multiple of the root of its predicted increase is less than its
#: deficit to the best point, or if it lies within this squared distance of a better one.
_PRUNING_FACTOR = 4.0
_MERGE_SQUARED_DISTANCE = 0.5
_RADIUS_GROWTH_FACTOR = 4.0
_RADIUS_SHRINK_FACTOR = 0.35
#: Powell's (1978) damping: an update keeps at least this fraction of the curvature along a step.
_MIN_CURVATURE_RATIO = 0.1
_ACTIVE_SET_ITERATION_COUNT = 5


def maximize_in_box(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    starts: Tensor,
    bounds: Tensor,
    metrics: Tensor,
    *,
    initial_radius: float,
    max_iterations: int,
) -> Tensor:
    """Return the best local maximum of a log density from S starting points, (D,).

    SciPy's L-BFGS-B evaluates one point at a time, and accepts no initial Hessian.

    Args:
        evaluate: Maps (S, D) points to values, (S,), and gradients, (S, D). A value of -inf or NaN
            rejects the step.
        starts: Points within `bounds`, (S, D), in float64.
        bounds: The lower and the upper bound of each coordinate, (2, D).
        metrics: The initial estimates of the negative Hessians, (S, D, D), which also define the
            length of a step.
        initial_radius: The largest length of the first step.
        max_iterations: The largest number of steps, including rejected ones.
    """
    points = starts
    values, gradients = evaluate(points)
    values = values.nan_to_num(-torch.inf, neginf=-torch.inf)
    gradients = gradients.nan_to_num(0.0, 0.0, 0.0)
    hessians = metrics
    radii = torch.full_like(values, initial_radius)
    is_bound = torch.zeros_like(points, dtype=torch.bool)
    for _ in range(max_iterations):
        steps, is_bound = _solve_box_model(
            hessians, gradients, bounds[:, None] - points, is_bound & _flag_bounds(points, bounds)
        )
        lengths = _compute_quadratic_form(metrics, steps).sqrt()
        increases = torch.linalg.vecdot(gradients, steps).abs() / 2
        is_active = (increases > _TOLERANCE) & (2 * increases * radii > _TOLERANCE * lengths)
        is_active &= values + increases + _PRUNING_FACTOR * increases.sqrt() > values.max()
        is_active &= ~_flag_duplicates(points, values, metrics)
        if not is_active.any():
            break
        steps = steps * (radii / lengths).nan_to_num(0.0).clamp(max=1)[:, None]
        trial_points = (points + steps).clamp(*bounds)
        trial_values = torch.full_like(values, -torch.inf)
        trial_gradients = torch.zeros_like(gradients)
        trial_values[is_active], trial_gradients[is_active] = evaluate(trial_points[is_active])
        is_finite = trial_values.isfinite() & trial_gradients.isfinite().all(1)
        updated = _update_hessians(hessians, steps, gradients - trial_gradients)
        is_accepted = is_finite & (trial_values > values)
        is_updated = is_finite & (trial_values > values - 1)
        hessians = updated.where(is_updated[:, None, None], hessians)
        lengths = lengths.minimum(radii)
        radii = torch.where(
            is_accepted,
            radii.maximum(_RADIUS_GROWTH_FACTOR * lengths),
            _RADIUS_SHRINK_FACTOR * lengths,
        )
        points = trial_points.where(is_accepted[:, None], points)
        values = trial_values.where(is_accepted, values)
        gradients = trial_gradients.where(is_accepted[:, None], gradients)
    return points[values.argmax()]


def _flag_bounds(points: Tensor, bounds: Tensor) -> Tensor:
    return (points == bounds[:, None]).any(0)


def _flag_duplicates(points: Tensor, values: Tensor, metrics: Tensor) -> Tensor:
    offsets = points - points[:, None]
    squared_distances = torch.linalg.vecdot(offsets @ metrics, offsets)
    return ((squared_distances < _MERGE_SQUARED_DISTANCE) & (values > values[:, None])).any(1)


def _solve_box_model(
    hessians: Tensor, gradients: Tensor, limits: Tensor, is_bound: Tensor
) -> tuple[Tensor, Tensor]:
    """Maximize the quadratic models over steps within (2, S, D) `limits`, by active sets.

    Returns:
        The steps, and the coordinates in which they end at a limit, (S, D) each.
    """
    steps = torch.zeros_like(gradients)
    for _ in range(_ACTIVE_SET_ITERATION_COUNT):
        identity = torch.eye(steps.shape[1], dtype=steps.dtype, device=steps.device)
        system = identity.where(is_bound[..., None], hessians)
        unbounded = torch.linalg.solve_ex(system, steps.where(is_bound, gradients)).result
        steps = unbounded.nan_to_num(0.0).clamp(*limits)
        slopes = gradients - (hessians @ unbounded[..., None])[..., 0]
        is_upper = (steps - limits[1]).abs() < (steps - limits[0]).abs()
        new_is_bound = torch.where(is_bound, (slopes > 0) == is_upper, steps != unbounded)
        if new_is_bound.equal(is_bound):
            break
        is_bound = new_is_bound
    return steps, is_bound


def _update_hessians(hessians: Tensor, steps: Tensor, gradient_changes: Tensor) -> Tensor:
    """Apply the damped BFGS update, which keeps the negative Hessians positive definite."""
    expected_changes = (hessians @ steps[..., None])[..., 0]
    expected = torch.linalg.vecdot(steps, expected_changes)[:, None]
    actual = torch.linalg.vecdot(steps, gradient_changes)[:, None]
    weights = (1 - _MIN_CURVATURE_RATIO) * expected / (expected - actual)
    changes = expected_changes.lerp(
        gradient_changes, weights.where(actual < _MIN_CURVATURE_RATIO * expected, 1)
    )
    added = changes * torch.linalg.vecdot(steps, changes)[:, None].rsqrt()
    removed = expected_changes * expected.rsqrt()
    return hessians + added[..., None] * added[:, None] - removed[..., None] * removed[:, None]


def _compute_quadratic_form(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (vectors[:, None] @ matrices @ vectors[..., None])[:, 0, 0]
