"""The fitted proposal density for Markov moves, importance sampling and bridge sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from .mixture import (
    Mixture,
    blend_mixtures,
    compute_triangular_root,
    create_standard_mixture,
    fit_mixture,
    flag_outlying_points,
)
from .target import Target
from .warps import IdentityWarp, MarginalWarp, ParameterWarp, Warp

_PRIOR_WEIGHT = 0.02
#: The weight of the Laplace approximations at known modes, relative to the fitted components.
_MODE_WEIGHT = 0.2
_DOMINANT_MODE_WEIGHT = 6.0
#: The gain in mean log density, in nats, for which a warp is preferred to the identity.
_MIN_WARP_GAIN = 0.25
_MIN_COMPONENT_GAIN = 0.03
_COMPONENT_COUNTS = (6, 18, 54, 160)
_MAX_SCORED_POINTS = 1024
_LABELS_PER_CHUNK = 8192


class WarpKind(Enum):
    """The coordinates in which the mixture is fitted."""

    IDENTITY = auto()
    MARGINAL = auto()
    GAPLESS_MARGINAL = auto()
    PARAMETER = auto()


class Family(NamedTuple):
    """The structure of a guide: its coordinates, the largest number of fitted components, and the
    relative weight of the known modes."""

    warp_kind: WarpKind
    max_components: int
    mode_weight: float = _MODE_WEIGHT


@dataclass(frozen=True)
class Guide:
    """G densities in z: a mixture in warped coordinates of the target's basis, and the prior in
    all other directions. Points are (G, n, D)."""

    target: Target
    warp: Warp
    mixture: Mixture

    def to_coordinates(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points in the mixture's coordinates, and the term that converts a log density
        in those coordinates to one in z."""
        coordinates, log_jacobian = self.warp.forward(self.target.projection.project(z))
        return coordinates, log_jacobian + self.target.projection.compute_complement_log_prob(z)

    def from_coordinates(self, coordinates: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """Invert `to_coordinates`, with the directions outside the basis taken from `z`."""
        projected, log_jacobian = self.warp.inverse(coordinates)
        z = self.target.projection.lift(projected, z)
        return z, log_jacobian + self.target.projection.compute_complement_log_prob(z)

    def log_prob(self, z: Tensor) -> Tensor:
        """Return the log density, (G, n)."""
        coordinates, log_jacobian = self.to_coordinates(z)
        return self.mixture.log_prob(coordinates) + log_jacobian

    def select_groups(self, indices: Tensor) -> "Guide":
        """Return the densities at `indices`, which may repeat."""
        warp = self.warp
        if isinstance(warp, MarginalWarp):
            warp = MarginalWarp(warp.knots[indices])
        return Guide(self.target, warp, self.mixture.select_groups(indices))

    def compute_unvisited_mass(
        self, z: Tensor, visits: Sequence[Tensor], min_visit_count: int
    ) -> Tensor:
        """Return the fraction of the points `z`, (G,), in components that fewer than
        `min_visit_count` searches reached. `visits` holds each one's end points, (G, M, rank)."""
        parts = self.to_coordinates(z)[0].split(max(1, _LABELS_PER_CHUNK // len(z)), 1)
        labels = torch.cat([self.mixture.compute_log_joint(part).argmax(2) for part in parts], 1)
        distances = [
            self.mixture.compute_distances(self.warp.forward(points)[0]).amin(1)
            for points in visits
        ]
        is_visited = ~flag_outlying_points(torch.stack(distances), self.target.rank)
        is_unvisited = is_visited.sum(0) < min_visit_count
        return is_unvisited.gather(1, labels).double().mean(1)

    def sample_and_log_prob(self, count: int, stream: RandomStream) -> tuple[Tensor, Tensor]:
        """Return `count` draws of each density, (G × count, D), and their log densities.

        The log density is +inf outside the prior's support, so that such a draw has weight zero.
        """
        coordinates = self.mixture.sample(count, stream)
        noise = torch.randn(
            len(coordinates),
            count,
            self.target.dim,
            dtype=torch.float64,
            generator=stream.generator,
        )
        z, log_jacobian = self.from_coordinates(coordinates, noise)
        return z.flatten(0, 1), (self.mixture.log_prob(coordinates) + log_jacobian).flatten()


def fit_guide(target: Target, z: Tensor, family: Family, modes: Mixture | None = None) -> Guide:
    """Fit (G, n, D) points, and add a component as wide as the prior and any known `modes`."""
    projected = target.projection.project(z)
    warp: Warp = IdentityWarp()
    if family.warp_kind is WarpKind.MARGINAL:
        warp = MarginalWarp.from_points(projected)
    elif family.warp_kind is WarpKind.GAPLESS_MARGINAL:
        warp = MarginalWarp.from_points(projected).remove_gaps(projected)
    elif family.warp_kind is WarpKind.PARAMETER:
        warp = ParameterWarp(target.normalizer)
    fixed_parts = [(_PRIOR_WEIGHT, create_standard_mixture(target.rank))]
    if modes is not None:
        fixed_parts.append((family.mode_weight, modes))
    if family.warp_kind is not WarpKind.IDENTITY:
        fixed_parts = [
            (weight, _warp_mixture(mixture, warp, len(z))) for weight, mixture in fixed_parts
        ]
    fitted = fit_mixture(warp.forward(projected)[0], family.max_components, target.stream)
    return Guide(target, warp, blend_mixtures([(1.0, fitted), *fixed_parts]))


def has_parameter_warp(target: Target, z: Tensor) -> bool:
    """Return whether the map from (n, D) points `z` to θ is nonlinear and numerically invertible.

    Rounding can make it non-invertible near a bound of the prior.
    """
    normalizer = target.normalizer
    if target.basis is not None or normalizer.compute_log_jacobian(z).std() < 1e-9:
        return False
    return torch.allclose(normalizer.to_normal(normalizer.to_theta(z)), z, rtol=0, atol=1e-7)


def select_family(
    target: Target,
    z: Tensor,
    max_components: int,
    modes: Mixture | None,
    kind: WarpKind | None = None,
) -> Family:
    """Select the family with the highest held-out log density on half of (n, D) points `z`.

    The component count is increased while that density improves, in the identity warp and in the
    warp that is best for one component. If `kind` is given, only that warp is used.

    In many dimensions, Laplace approximations estimate the covariances of several modes better than
    a few thousand points do, so a family in which `modes` dominate is also a candidate.
    """
    training, validation = z[None].chunk(2, 1)
    validation = validation[:, :: math.ceil(validation.shape[1] / _MAX_SCORED_POINTS)]
    if kind is not None:
        kinds = [kind]
    else:
        kinds = [WarpKind.IDENTITY, WarpKind.MARGINAL]
        if has_parameter_warp(target, z):
            kinds.append(WarpKind.PARAMETER)

    def compute_score(family: Family, modes: Mixture | None = None) -> float:
        log_prob = fit_guide(target, training, family, modes).log_prob(validation)
        penalty = 0.0 if family.warp_kind is WarpKind.IDENTITY else _MIN_WARP_GAIN
        return float(log_prob.mean().nan_to_num(-torch.inf)) - penalty

    compute_fitted_score = cache(compute_score)
    best = max((Family(kind, 1) for kind in kinds), key=compute_fitted_score)
    kinds = [kinds[0], best.warp_kind]
    for count in _COMPONENT_COUNTS:
        candidate = max(
            (Family(kind, min(count, max_components)) for kind in kinds), key=compute_fitted_score
        )
        if compute_fitted_score(candidate) < compute_fitted_score(best) + _MIN_COMPONENT_GAIN:
            break
        best = candidate
        kinds = [best.warp_kind]
    if modes is None or kind is not None:
        return best
    laplace = Family(WarpKind.IDENTITY, 1, _DOMINANT_MODE_WEIGHT)
    is_better = compute_score(laplace, modes) > compute_fitted_score(best) + _MIN_WARP_GAIN
    return laplace if is_better else best


def _warp_mixture(mixture: Mixture, warp: Warp, group_count: int) -> Mixture:
    """Transform `mixture`, a batch of one in z, by the linearization of each group's warp."""
    step = 0.01
    means = mixture.means[:, :, None]
    points = torch.cat([means, means + step * mixture.roots.mT], 2)
    warped = warp.forward(points.flatten(1, 2).expand(group_count, -1, -1))[0]
    warped = warped.unflatten(1, points.shape[1:3])
    roots = compute_triangular_root((warped[:, :, 1:] - warped[:, :, :1]).mT / step)
    # A component gets weight zero if rounding in the warp makes its scale matrix singular.
    is_valid = (roots.diagonal(dim1=2, dim2=3) > 0).all(2) & roots.isfinite().flatten(2).all(2)
    return Mixture(
        mixture.weights * is_valid,
        warped[:, :, 0].nan_to_num(0.0),
        roots.where(is_valid[..., None, None], mixture.roots),
    )
