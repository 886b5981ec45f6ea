"""Integration of the flow: fixed-step solvers for speed, and zuko's adaptive one for reference."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from zuko.transforms import FreeFormJacobianTransform

from .folded_field import FoldedField, to_column_major
from .velocity import PATH_ANGLE

#: One explicit Runge-Kutta step over the entire path. Row k contains the time of stage k, then
#: the weights of stages 0 to k in the next point. The last such point is the result.
type Tableau = Sequence[Sequence[float | Tensor]]
#: A number of midpoint steps, or a tableau.
type FixedSolver = int | Tableau
#: A fixed-step solver, or zuko's Dormand-Prince solver.
type Solver = FixedSolver | Literal["adaptive"]

MAX_STEP_COUNT = 1024
#: Times are a uniform grid raised to this power, since fine structure forms near t = 0.
_TIME_GRID_EXPONENT = 1.5
_BASE_TOLERANCE = 0.004
#: The largest squared round-trip error of a coarse solver, relative to `compute_tolerance`.
_ROUND_TRIP_TOLERANCE_FACTOR = 10
_ADAPTIVE_TOLERANCE = 1e-5
_MAX_ADAPTIVE_EVALUATION_COUNT = 20_000


class Solvers(NamedTuple):
    """The default solvers of a flow.

    Attributes:
        sampling: The solver from noise to draws.
        density: The solver from points to noise, for `log_prob`.
        coarse_density: If not None, `log_prob` applies it first, and applies `density` only to the
            points at which it is invalid.
    """

    sampling: FixedSolver
    density: FixedSolver
    coarse_density: Tableau | None = None


class MappedPoints(NamedTuple):
    """The images of (B, M, D) points under a solver's map.

    Attributes:
        points: The images, (B, M, D).
        log_det: The log absolute determinant of the map's Jacobian, (B, M).
        is_invalid: Where the map was found not to be injective, so that the change-of-variables
            formula does not apply, (B, M).
    """

    points: Tensor
    log_det: Tensor
    is_invalid: Tensor


def compute_tolerance(dim: int) -> float:
    """Compute the largest mean squared error of a solver, in noise space of dimension `dim`."""
    return _BASE_TOLERANCE * math.sqrt(dim)


def count_evaluations(solver: FixedSolver) -> int:
    """Count the evaluations of the velocity field that `solver` needs."""
    return 2 * solver if isinstance(solver, int) else len(solver)


def create_time_grid(step_count: int, *, to_noise: bool) -> list[float]:
    """Create the `step_count` + 1 boundaries of the steps, in the order of integration."""
    grid = [(index / step_count) ** _TIME_GRID_EXPONENT for index in range(step_count + 1)]
    return grid if to_noise else grid[::-1]


def integrate_flow(
    field: FoldedField,
    points: Tensor,
    solver: Solver,
    *,
    to_noise: bool,
    mixed_precision: bool = False,
) -> Tensor:
    """Map (B, M, D) `points` from whitened coordinates to noise, or in the reverse direction."""
    if solver == "adaptive":
        return _create_adaptive_transform(field, to_noise=to_noise)(points)
    compute_velocity = partial(field, mixed_precision=mixed_precision)
    return _integrate_fixed_steps(
        compute_velocity, to_column_major(points), solver, to_noise=to_noise
    )


def integrate_with_log_det(
    field: FoldedField,
    points: Tensor,
    solver: Solver,
    *,
    to_noise: bool,
    mixed_precision: bool = False,
) -> MappedPoints:
    """Map `points` as `integrate_flow` does, and compute the log determinant of that map.

    For a fixed-step solver it is the determinant of the discrete map, not a quadrature of the
    divergence. The density therefore integrates to one on any grid on which the map is injective.
    A point is invalid if the determinant is not positive.
    """
    if solver == "adaptive":
        transform = _create_adaptive_transform(field, to_noise=to_noise)
        images, log_det = transform.call_and_ladj(points)
        return MappedPoints(images, log_det, torch.zeros_like(log_det, dtype=torch.bool))
    images, jacobians = _integrate_with_jacobian(
        field, points, solver, to_noise=to_noise, mixed_precision=mixed_precision
    )
    sign, log_det = torch.linalg.slogdet(jacobians)
    return MappedPoints(images, log_det, sign <= 0)


def invert_with_coarse_solver(
    field: FoldedField,
    u: Tensor,
    coarse_solver: Tableau,
    sampling_solver: FixedSolver,
) -> MappedPoints:
    """Map (B, M, D) points `u` to noise with `coarse_solver`, and validate them by a round trip.

    A coarse solver is accurate where the density is high. It is not injective, though: it can map
    a low-density point near a narrow posterior to high-density noise. `sampling_solver` maps that
    noise into the posterior and not back to the point, which marks the point as invalid.
    """
    noise, jacobians = _integrate_with_jacobian(
        field, u, coarse_solver, to_noise=True, mixed_precision=False
    )
    sign, log_det = torch.linalg.slogdet(jacobians)
    with torch.no_grad():
        displacement = integrate_flow(field, noise, sampling_solver, to_noise=False) - u
        squared_error = (displacement[..., None] * jacobians).sum(-2).square().sum(-1)
    max_error = _ROUND_TRIP_TOLERANCE_FACTOR * compute_tolerance(u.shape[-1])
    return MappedPoints(noise, log_det, ~((sign > 0) & (squared_error < max_error)))


def _integrate_fixed_steps(
    compute_derivative: Callable[[Tensor, Tensor], Tensor],
    state: Tensor,
    solver: FixedSolver,
    *,
    to_noise: bool,
) -> Tensor:
    """Integrate a derivative per radian. A tableau has a fixed direction, whatever `to_noise`."""
    if isinstance(solver, int):
        for start, end in itertools.pairwise(create_time_grid(solver, to_noise=to_noise)):
            angle = (end - start) * PATH_ANGLE
            slope = compute_derivative(state, state.new_tensor(start))
            midpoint = state.add(slope, alpha=angle / 2)
            slope = compute_derivative(midpoint, state.new_tensor((start + end) / 2))
            state = state.add(slope, alpha=angle)
        return state
    initial_state = state
    slopes = []
    for time, *weights in solver:
        t = torch.as_tensor(time, dtype=state.dtype, device=state.device)
        slopes.append(compute_derivative(state, t))
        state = initial_state
        for weight, slope in zip(weights, slopes, strict=True):
            state = state + weight * slope
    return state


def _integrate_with_jacobian(
    field: FoldedField,
    points: Tensor,
    solver: FixedSolver,
    *,
    to_noise: bool,
    mixed_precision: bool,
) -> tuple[Tensor, Tensor]:
    """Return the images of `points`, and the transposed Jacobians of the map, (B, M, D, D)."""

    def compute_derivative(state: Tensor, t: Tensor) -> Tensor:
        vectors = state.permute(0, 2, 3, 1)
        velocity, tangent_velocities = field.propagate_tangents(
            vectors[:, 0], vectors[:, 1:], t, mixed_precision=mixed_precision
        )
        return torch.cat([velocity.mT[:, :, None], tangent_velocities.permute(0, 3, 1, 2)], 2)

    # The state holds each point and its D tangents in column-major layout, (B, D, 1 + D, M).
    set_count, point_count, dim = points.shape
    identity = torch.eye(dim, dtype=points.dtype, device=points.device)[..., None]
    state = torch.cat([points.mT[:, :, None], identity.expand(set_count, -1, -1, point_count)], 2)
    state = _integrate_fixed_steps(compute_derivative, state, solver, to_noise=to_noise)
    return state[:, :, 0].mT, state[:, :, 1:].permute(0, 3, 2, 1)


def _create_adaptive_transform(field: FoldedField, *, to_noise: bool) -> FreeFormJacobianTransform:
    evaluation_counter = itertools.count()

    def compute_velocity(t: Tensor, u: Tensor) -> Tensor:
        velocity = PATH_ANGLE * field(u, t)
        # zuko's step-size control has no iteration limit, and never returns after a NaN.
        is_over_limit = next(evaluation_counter) > _MAX_ADAPTIVE_EVALUATION_COUNT
        if is_over_limit or not velocity.isfinite().all():
            raise RuntimeError(
                'solver="adaptive" cannot integrate the flow for this input: the velocity is not '
                f"finite, or it needs over {_MAX_ADAPTIVE_EVALUATION_COUNT:,} evaluations."
            )
        return velocity

    return FreeFormJacobianTransform(
        compute_velocity, float(not to_noise), float(to_noise), atol=_ADAPTIVE_TOLERANCE
    )
