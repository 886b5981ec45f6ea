"""Coverage of thin curved modes by many Laplace approximations."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .mixture import compute_triangular_root
from .modes import RIDGE_ITERATION_COUNT, Optima, count_solves_per_iteration, move_to_ridge
from .target import Target

_MAX_OPTIMUM_COUNT = 600
_MAX_ROUNDS = 100
#: The distances from an optimum to the starts of the next ones, in its standard deviations.
_START_DISTANCES = (2.0, -2.0, 5.0, -5.0)
_DISTANCE_LOG_SD = 0.6
#: The squared Mahalanobis distance beyond which an optimum is new.
_MIN_SPACING = 5.0
#: Tracing ends when starts around all optima increase their number by at most this fraction.
_MAX_FINAL_GROWTH = 0.03
#: Each principal axis is probed at these powers of 2 times its standard deviation, on both sides.
_PROBE_EXPONENTS = range(-4, 6)
#: The decreases of a normal log density at 2 and at 6 standard deviations.
_NEAR_DECREASE = 2.0
_FAR_DECREASE = 18.0
#: The distances of these decreases have a ratio of 3 for a normal density, and of sqrt(3) on a
#: tangent of a curved ridge.
_MAX_TANGENT_RATIO = 2.2


def trace_ridges(
    target: Target,
    optima: Optima,
    flag_relevant: Callable[[Tensor, Tensor], Tensor],
    min_log_mass: float,
    max_solves: int,
    min_parent_count: int = 1,
) -> tuple[Optima, bool]:
    """Return distinct optima on the ridges through `optima`, and whether they cover those ridges.

    Each round optimizes from points around the new optima of the previous round, or around all
    optima if there were none. On a ridge, an optimization ends near its start, so they spread.

    Args:
        target: The posterior, without a basis.
        optima: The initial optima.
        flag_relevant: Selects the optima to keep, from their (S, D) points and (S,) log densities.
        min_log_mass: The smallest unnormalized log mass of a ridge that is traced.
        max_solves: The largest number of solves in optimizations.
        min_parent_count: In a round around all optima, they are repeated to at least this number.
    """
    solves_per_start = RIDGE_ITERATION_COUNT * count_solves_per_iteration(target.dim)
    traced = optima.select_points([])
    traced_tangents = traced.roots
    is_full_round = False
    for _ in range(_MAX_ROUNDS):
        is_new = flag_relevant(optima.points, optima.log_density)
        is_new &= ~traced.flag_covered(optima, _MIN_SPACING)
        new, tangents = _measure_axes(
            target, optima.select_points(optima.find_distinct(is_new, _MIN_SPACING))
        )
        # The mass of the ridge is estimated as if the tangents were as long as the prior is wide.
        lengths = tangents.norm(dim=2)
        is_new = (
            new.log_mass - lengths.clamp(max=1).where(lengths > 0, 1).log().sum(1) > min_log_mass
        )
        indices = new.find_distinct(is_new & ~traced.flag_covered(new, _MIN_SPACING), _MIN_SPACING)
        traced += new.select_points(indices)
        traced_tangents = torch.cat([traced_tangents, tangents[indices]])
        if not len(traced) or (is_full_round and len(indices) <= _MAX_FINAL_GROWTH * len(traced)):
            return traced, True
        is_full_round = len(indices) in (0, len(traced))
        parents = list(range(0 if is_full_round else len(traced) - len(indices), len(traced)))
        if is_full_round:
            parents *= math.ceil(min_parent_count / len(parents))
        max_solves -= solves_per_start * len(_START_DISTANCES) * len(parents)
        if max_solves < 0 or len(traced) > _MAX_OPTIMUM_COUNT:
            break
        optima = _find_adjacent_optima(
            target, traced.select_points(parents), traced_tangents[parents]
        )
    return traced, False


def _measure_axes(target: Target, optima: Optima) -> tuple[Optima, Tensor]:
    """Rescale the principal axes of each Laplace approximation to the decrease of the density.

    Along a tangent of a curved ridge that decrease is quartic, so Newton's method does not
    converge to its scale.

    Returns:
        The rescaled optima, and their axes as rows, (S, D, D), with zeros for all but tangents.
    """
    if not len(optima):
        return optima, optima.roots
    directions, sds, _ = torch.linalg.svd(optima.roots)
    axes = directions.mT * sds[..., None]
    factors = sds.new_tensor(_PROBE_EXPONENTS).exp2()
    offsets = axes[:, :, None] * torch.cat([factors, -factors])[:, None]
    z = optima.points[:, None, None] + offsets
    log_density = torch.add(*target.evaluate(z, target.compute_log_prior(optima.points)))
    # At an edge of the support, only the other side measures the scale.
    sides = log_density.unflatten(2, (2, -1))
    log_density = sides.mean(2).where(sides.isfinite().all(2), sides.amax(2))
    decreases = optima.log_density[:, None, None] - log_density
    near, far = (
        _interpolate_factors(decreases, level) for level in (_NEAR_DECREASE, _FAR_DECREASE)
    )
    axes = axes * near[..., None] / 2
    rescaled = Optima(optima.points, optima.log_density, compute_triangular_root(axes.mT))
    return rescaled, axes * (far < _MAX_TANGENT_RATIO * near)[..., None]


def _interpolate_factors(decreases: Tensor, level: float) -> Tensor:
    """Return the factor at which the (..., P) `decreases` of the probes first reach `level`."""
    log_ratios = (decreases.clamp(1e-3, 1e6).cummax(-1).values / level).log()
    upper_indices = (log_ratios < 0).sum(-1, keepdim=True).clamp(1, len(_PROBE_EXPONENTS) - 1)
    lower, upper = (log_ratios.gather(-1, index) for index in (upper_indices - 1, upper_indices))
    fractions = (-lower / (upper - lower).clamp(min=1e-9)).clamp(0, 1)
    return (_PROBE_EXPONENTS[0] + upper_indices - 1 + fractions).exp2()[..., 0]


def _find_adjacent_optima(target: Target, parents: Optima, tangents: Tensor) -> Optima:
    """Optimize from both sides of each parent, along a random one of its tangents or axes."""
    generator = target.stream.generator
    is_tangent = tangents.any(2)
    has_tangent = is_tangent.any(1, keepdim=True)
    noise = torch.randn_like(parents.points, generator=generator)
    noise = torch.nn.functional.normalize(noise * is_tangent, dim=1).where(has_tangent, noise)
    steps = noise[:, None] @ tangents.where(has_tangent[..., None], parents.roots.mT)
    shape = (len(parents), len(_START_DISTANCES), 1)
    jitter = _DISTANCE_LOG_SD * torch.randn(shape, dtype=steps.dtype, generator=generator)
    distances = steps.new_tensor(_START_DISTANCES)[:, None] * jitter.exp()
    starts = parents.points[:, None] + distances * steps
    roots = parents.roots.repeat_interleave(len(_START_DISTANCES), 0)
    return move_to_ridge(target, starts.flatten(0, 1), roots)
