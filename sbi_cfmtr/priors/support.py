"""The bounds of a distribution's support: declared, searched for, and checked."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from ..numerics.random import RandomStream
from .structure import get_base_support
from .transforms import clamp_to_interior

_FLOAT64_BIT_COUNT = 64
_MAGNITUDE_MASK = 2**63 - 1
#: The relative distance by which a float32 draw may round past a bound.
_BOUND_TOLERANCE = 1e-5


def get_declared_bounds(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """Return the bounds that `support` declares, in float64 and in the shape of one draw.

    For a mixture they enclose all components.
    """
    if isinstance(distribution, distributions.MixtureSameFamily):
        low, high = get_declared_bounds(distribution.component_distribution)
        axis = -1 - len(distribution.event_shape)
        return low.amin(axis), high.amax(axis)
    if isinstance(distribution, distributions.Independent):
        return get_declared_bounds(distribution.base_dist)
    return _get_constraint_bounds(
        get_base_support(distribution), distribution.batch_shape + distribution.event_shape
    )


def _get_constraint_bounds(
    support: constraints.Constraint, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    if isinstance(support, constraints.independent):
        return _get_constraint_bounds(support.base_constraint, shape)
    if isinstance(support, constraints.cat | constraints.stack):
        lengths = getattr(support, "lengths", [1] * len(support.cseq))
        parts = [
            _get_constraint_bounds(part, torch.Size([*shape[:-1], length]))
            for part, length in zip(support.cseq, lengths, strict=True)
        ]
        lows, highs = zip(*parts, strict=True)
        return torch.cat(lows, -1), torch.cat(highs, -1)
    low, high = (
        torch.as_tensor(getattr(support, name, default), dtype=torch.float64).cpu()
        for name, default in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    )
    low, high, _ = torch.broadcast_tensors(low, high, torch.empty(shape))
    return low, high


def _convert_ordinal(bits: Tensor) -> Tensor:
    """Convert float64 bit patterns to integers in the order of the floats, or back."""
    return bits.where(bits >= 0, bits ^ _MAGNITUDE_MASK)


def find_bounds(
    has_mass: Callable[[Tensor], Tensor], draws: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """Tighten `low` and `high`, (D,), to the boundary of the support, by bisection.

    The search starts at each column's extreme draw and extends by the range of the draws. It
    keeps the other columns fixed, so the result is valid only if the support is a box.

    Args:
        has_mass: Returns whether the density is positive: (M, D) -> (M,).
        draws: Float64 draws with positive density, (M, D).
        low: The declared lower bounds.
        high: The declared upper bounds.
    """
    extreme_draws = draws[torch.cat([draws.argmin(0), draws.argmax(0)])]
    is_searched = torch.eye(len(low), dtype=torch.bool, device=low.device).repeat(2, 1)
    minimum, maximum = draws.aminmax(dim=0)
    limits = torch.stack([2 * minimum - maximum, 2 * maximum - minimum])
    limits = clamp_to_interior(limits, low, high).flatten()
    is_bounded = ~has_mass(limits[:, None].where(is_searched, extreme_draws))
    if not is_bounded.any():
        return low, high
    inner = _convert_ordinal(torch.cat([minimum, maximum]).view(torch.int64))
    outer = _convert_ordinal(limits.view(torch.int64))
    for _ in range(_FLOAT64_BIT_COUNT):
        middle = (inner >> 1) + (outer >> 1) + (inner & outer & 1)
        values = _convert_ordinal(middle).view(torch.float64)
        is_inside = has_mass(values[:, None].where(is_searched, extreme_draws))
        inner = middle.where(is_inside, inner)
        outer = outer.where(is_inside, middle)
    bounds = _convert_ordinal(inner).view(torch.float64).where(is_bounded, torch.cat([low, high]))
    return bounds[: len(low)], bounds[len(low) :]


def detect_zero_density_region(
    has_mass: Callable[[Tensor], Tensor], draws: Tensor, stream: RandomStream
) -> bool:
    """Return whether the density is zero somewhere in the box that `draws`, (M, D), span."""
    generator = stream.get_generator(draws.device)
    sorted_draws = draws.sort(0).values
    midpoints = (sorted_draws[1:] + sorted_draws[:-1]) / 2
    shuffled = midpoints.gather(0, torch.rand_like(midpoints, generator=generator).argsort(0))
    # Uniform draws also test the corners in which the marginals have little mass.
    uniform = sorted_draws[0].lerp(
        sorted_draws[-1], torch.rand_like(midpoints, generator=generator)
    )
    return not has_mass(torch.cat([shuffled, uniform])).all()


def is_box(support: constraints.Constraint) -> bool:
    """Return whether `support` constrains each coordinate only by constant bounds."""
    return (
        isinstance(support, type(constraints.real) | constraints.cat | constraints.stack)
        or hasattr(support, "lower_bound")
        or hasattr(support, "upper_bound")
    )


def is_within_bounds(theta: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Flag the finite elements between `low` and `high`, with a tolerance for float32 rounding."""
    low = low.to(theta)
    high = high.to(theta)
    is_above = theta >= low - _BOUND_TOLERANCE * low.abs()
    is_below = theta <= high + _BOUND_TOLERANCE * high.abs()
    return is_above & is_below & theta.isfinite()


def check_theta_bounds(theta: Tensor, low: Tensor, high: Tensor, names: Sequence[str]) -> None:
    """Raise a `ValueError` for the first element of `theta`, (B, D), outside the prior's bounds."""
    if (is_outside := ~is_within_bounds(theta, low, high)).any():
        row, column = is_outside.nonzero()[0].tolist()
        raise ValueError(
            f"Parameter {column} ({names[column]!r}) of simulation {row} is "
            f"{float(theta[row, column]):g}, outside the prior's support, "
            f"{float(low[column]):g} to {float(high[column]):g}."
        )
