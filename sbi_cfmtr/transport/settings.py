"""The settings of each transport method, with their defaults and limits. `fit` documents them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from torch import Tensor

from ..numerics.validation import parse_count
from ..problem.informed_subspace import MAX_RANK, parse_subspace_size

#: The largest number of particles or points, times the number of parameters.
MAX_TRANSPORT_ELEMENTS = 100_000_000
_MAX_TRIANGULAR_DIM = 128
_MAX_FULL_BASIS_TERMS = 12_000
#: SVN uses the Hessian's eigenvalues down to this, and the prior's curvature elsewhere.
_MIN_SVN_EIGENVALUE = 1e-3
#: The minimum and the maximum of each integer setting.
_COUNT_RANGES = {
    "num_particles": (2, 10_000),
    "num_points": (100, 1_000_000),
    "max_iterations": (1, 100_000),
    "rank": (1, 32),
    "order": (1, 8),
}


@dataclass(frozen=True, kw_only=True)
class SteinSettings:
    """The settings common to all particle methods."""

    method: ClassVar[str]
    num_particles: int = 500
    max_iterations: int = 200
    tolerance: float = 0.02
    callback: Callable[[Tensor], object] | None = None

    def check_limits(self, dim: int) -> None:
        """Raise `ValueError` if the settings are invalid for `dim` parameters."""
        _check_element_count("num_particles", self.num_particles, dim)


@dataclass(frozen=True, kw_only=True)
class SVGDSettings(SteinSettings):
    """The settings of Stein variational gradient descent."""

    method = "svgd"
    max_iterations: int = 1000


@dataclass(frozen=True, kw_only=True)
class SVNSettings(SteinSettings):
    """The settings of Stein variational Newton."""

    method = "svn"

    @property
    def subspace_size(self) -> tuple[float, int]:
        """The smallest eigenvalue and the largest rank of the Hessian's approximation."""
        return _MIN_SVN_EIGENVALUE, MAX_RANK


@dataclass(frozen=True, kw_only=True)
class ProjectedSVNSettings(SVNSettings):
    """The settings of Stein variational Newton within the informed subspace."""

    method = "psvn"
    num_particles: int = 128
    subspace: float = 0.1

    @property
    def subspace_size(self) -> tuple[float, int]:
        return parse_subspace_size(self.subspace)

    def check_limits(self, dim: int) -> None:
        super().check_limits(dim)
        parse_subspace_size(self.subspace)


@dataclass(frozen=True, kw_only=True)
class MapSettings:
    """The settings common to all maps."""

    method: ClassVar[str]
    num_points: int = 4000
    max_iterations: int = 150
    tolerance: float = 0.01
    order: int | None = None

    def check_limits(self, dim: int) -> None:
        """Raise `ValueError` if the settings are invalid for `dim` parameters."""
        _check_element_count("num_points", self.num_points, dim)


@dataclass(frozen=True, kw_only=True)
class TriangularSettings(MapSettings):
    """The settings of one triangular map of all parameters."""

    method = "triangular"

    def check_limits(self, dim: int) -> None:
        if dim > _MAX_TRIANGULAR_DIM:
            raise ValueError(
                f"A triangular map supports up to {_MAX_TRIANGULAR_DIM} parameters; got {dim}. Use "
                'the method "lazy" or "psvn".'
            )
        super().check_limits(dim)
        _check_basis_size(self.order, dim)


@dataclass(frozen=True, kw_only=True)
class LazySettings(MapSettings):
    """The settings of a composition of low-rank triangular maps."""

    method = "lazy"
    rank: int = 4

    def check_limits(self, dim: int) -> None:
        super().check_limits(dim)
        _check_basis_size(self.order, min(self.rank, dim))


_SETTINGS_TYPES: dict[str, type[SteinSettings | MapSettings]] = {
    SVGDSettings.method: SVGDSettings,
    SVNSettings.method: SVNSettings,
    ProjectedSVNSettings.method: ProjectedSVNSettings,
    TriangularSettings.method: TriangularSettings,
    LazySettings.method: LazySettings,
}

METHODS: dict[str, dict[str, Any]] = {
    method: asdict(settings_type()) for method, settings_type in _SETTINGS_TYPES.items()
}
"""The names of the methods that `fit` accepts, each with its settings and their defaults."""


def parse_settings(
    method: str, arguments: Mapping[str, Any], dim: int
) -> SteinSettings | MapSettings:
    """Create the settings of `method` from keyword `arguments`, in which None means the default.

    Raises:
        TypeError: If `method` has no setting of one of the names.
        ValueError: If `method` is unknown, or a value is invalid for `dim` parameters.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
    if unknown_names := set(arguments) - set(METHODS[method]):
        raise TypeError(
            f"{method} takes {', '.join(METHODS[method])}; got {sorted(unknown_names)}."
        )
    values = {name: value for name, value in arguments.items() if value is not None}
    for name, (minimum, maximum) in _COUNT_RANGES.items():
        if name in values:
            values[name] = parse_count(values[name], name, minimum, maximum)
    settings = _SETTINGS_TYPES[method](**values)
    if not settings.tolerance >= 0:
        raise ValueError(f"tolerance must not be negative; got {settings.tolerance}.")
    settings.check_limits(dim)
    return settings


def _check_element_count(name: str, count: int, dim: int) -> None:
    if count * dim > MAX_TRANSPORT_ELEMENTS:
        raise ValueError(
            f"With {dim} parameters, {name} may be at most {MAX_TRANSPORT_ELEMENTS // dim}; got "
            f"{count}."
        )


def _check_basis_size(order: int | None, layer_dim: int) -> None:
    if order is None:
        return
    term_count = math.comb(layer_dim + order + 1, order + 1) - 1
    if term_count > _MAX_FULL_BASIS_TERMS:
        raise ValueError(
            f"The full basis of order {order} has {term_count:,} terms; the limit is "
            f"{_MAX_FULL_BASIS_TERMS:,}. Omit `order` for the adaptive basis."
        )
