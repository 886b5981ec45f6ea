"""L-BFGS from many starting points at once, with one batched evaluation per iteration."""

from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY_SIZE = 10
_MAX_ITERATIONS = 200
_ARMIJO_FRACTION = 1e-4
_BACKTRACKING_FACTOR = 0.25
#: A point has converged when its preconditioned gradient predicts less improvement than this.
_TOLERANCE = 0.02
#: A point has stalled when its trial step predicts less improvement than this.
_STALL_TOLERANCE = 1e-5


def maximize_batch(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    starts: Tensor,
    precondition: Callable[[Tensor], Tensor],
    max_step_norm: float,
    max_iterations: int = _MAX_ITERATIONS,
) -> tuple[Tensor, Tensor]:
    """Find a local maximum of a log density from each starting point, independently.

    `torch.optim.LBFGS` couples all points through one line search, and evaluates converged
    points again.

    Args:
        evaluate: Maps (B, D) points to values, (B,), and gradients, (B, D). A value of -inf
            rejects the step.
        starts: Points with finite values, (B, D).
        precondition: Multiplies (B, D) gradients by an estimate of the inverse negative Hessian.
        max_step_norm: The largest Euclidean norm of a step.
        max_iterations: The largest number of steps, including rejected ones.

    Returns:
        The final points, (B, D), and their values, (B,).
    """
    points = starts.clone()
    values, gradients = evaluate(points)
    steps = points.new_zeros(len(points), _HISTORY_SIZE, points.shape[1])
    gradient_changes = torch.zeros_like(steps)
    scales = torch.ones_like(values)
    step_sizes = torch.ones_like(values)
    active_indices = values.isfinite().nonzero()[:, 0]
    for _ in range(max_iterations):
        gradient = gradients[active_indices]
        direction = _compute_direction(
            gradient,
            steps[active_indices],
            gradient_changes[active_indices],
            scales[active_indices],
            precondition,
        )
        clip_factor = (max_step_norm / direction.norm(dim=1)).clamp(max=1)
        step_size = step_sizes[active_indices] * clip_factor
        step = step_size[:, None] * direction
        predicted_increase = torch.linalg.vecdot(gradient, step)
        decrement = torch.linalg.vecdot(gradient, precondition(gradient)) / 2
        is_unfinished = (decrement > _TOLERANCE) & (predicted_increase > _STALL_TOLERANCE)
        if not is_unfinished.any():
            break
        active_indices = active_indices[is_unfinished]
        step = step[is_unfinished]
        trial_values, trial_gradients = evaluate(points[active_indices] + step)
        required_increase = _ARMIJO_FRACTION * predicted_increase[is_unfinished]
        is_accepted = trial_values >= values[active_indices] + required_increase
        reduced_step_sizes = _BACKTRACKING_FACTOR * step_sizes[active_indices]
        step_sizes[active_indices] = reduced_step_sizes.masked_fill(is_accepted, 1)

        change = gradients[active_indices] - trial_gradients
        curvature = torch.linalg.vecdot(step, change)
        is_concave = is_accepted & (curvature > 0)
        updated_indices = active_indices[is_concave]
        for history, entry in ((steps, step), (gradient_changes, change)):
            history[updated_indices] = torch.cat(
                [entry[is_concave, None], history[updated_indices, :-1]], 1
            )
        new_scales = curvature / torch.linalg.vecdot(change, precondition(change))
        scales[updated_indices] = new_scales[is_concave]
        scales[active_indices[is_accepted & ~is_concave]] /= _BACKTRACKING_FACTOR

        moved_indices = active_indices[is_accepted]
        points[moved_indices] += step[is_accepted]
        values[moved_indices] = trial_values[is_accepted]
        gradients[moved_indices] = trial_gradients[is_accepted]
    return points, values


def _compute_direction(
    gradient: Tensor,
    steps: Tensor,
    gradient_changes: Tensor,
    scales: Tensor,
    precondition: Callable[[Tensor], Tensor],
) -> Tensor:
    """Apply the two-loop recursion. The (B, M, D) histories are newest first, and zero-padded."""
    curvatures = torch.linalg.vecdot(steps, gradient_changes)
    weights = curvatures.reciprocal().where(curvatures > 0, 0)
    pairs = list(zip(steps.unbind(1), gradient_changes.unbind(1), weights.unbind(1), strict=True))
    direction = gradient
    coefficients = []
    for step, change, weight in pairs:
        coefficients.append(weight * torch.linalg.vecdot(step, direction))
        direction = direction - coefficients[-1][:, None] * change
    direction = scales[:, None] * precondition(direction)
    for step, change, weight in reversed(pairs):
        correction = coefficients.pop() - weight * torch.linalg.vecdot(change, direction)
        direction = direction + correction[:, None] * step
    return direction
