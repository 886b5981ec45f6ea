"""A composition of triangular maps, each within a few directions, as a density in z."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...numerics.random import RandomStream
from ...numerics.statistics import compute_standard_log_prob
from ...numerics.subspace import Projection
from .triangular import ComponentTrace, TriangularMap

POINTS_PER_CHUNK = 2048
#: A new layer's direction extends the basis if its norm outside the basis exceeds this.
_MIN_SINGULAR_VALUE = 1e-6


@dataclass(frozen=True)
class ComposedMap:
    """A map from standard normal noise to z, and the density q that it defines.

    Attributes:
        basis: Orthonormal directions, (D, R), outside which z stays standard normal.
        directions: For each layer, its directions in the coordinates of the basis, (R, rank).
        layers: The triangular maps. The first is nearest to z, and the last to the noise.
    """

    basis: Tensor
    directions: tuple[Tensor, ...] = ()
    layers: tuple[TriangularMap, ...] = ()

    @classmethod
    def create_identity(cls, dim: int) -> Self:
        """Create the map without layers."""
        return cls(torch.zeros(dim, 0, dtype=torch.float64))

    @property
    def projection(self) -> Projection:
        """The projection onto the basis."""
        return Projection(self.basis)

    @property
    def coefficients(self) -> Tensor:
        """The concatenated coefficients of all layers."""
        return torch.cat([self.basis.new_zeros(0), *(layer.coefficients for layer in self.layers)])

    def replace_layers(self, layers: Sequence[TriangularMap]) -> Self:
        """Return a map with other `layers` in the same directions."""
        return replace(self, layers=tuple(layers))

    def shift_coefficients(self, step: Tensor) -> Self:
        """Return a map with `step` added to the coefficients."""
        parts = step.split([len(layer.terms) for layer in self.layers])
        return self.replace_layers(
            [layer.shift_coefficients(part) for layer, part in zip(self.layers, parts, strict=True)]
        )

    def append_layer(self, directions: Tensor, layer: TriangularMap) -> Self:
        """Return a map with `layer` added, along orthonormal (D, rank) directions of the noise."""
        outside = directions - self.basis @ (self.basis.T @ directions)
        vectors, singular_values, _ = torch.linalg.svd(outside, full_matrices=False)
        basis = torch.cat([self.basis, vectors[:, singular_values > _MIN_SINGULAR_VALUE]], 1)
        padding = (0, 0, 0, basis.shape[1] - self.basis.shape[1])
        existing = (pad(layer_directions, padding) for layer_directions in self.directions)
        return type(self)(basis, (*existing, basis.T @ directions), (*self.layers, layer))

    def compute_log_ratio(self, coordinates: Tensor) -> Tensor:
        """Compute log q(z) - log N(z) from the `coordinates` of z in the basis: (n, R) -> (n,)."""
        chunks = coordinates.split(POINTS_PER_CHUNK)
        return torch.cat([self.trace_log_ratio(chunk, None) for chunk in chunks])

    def trace_log_ratio(self, coordinates: Tensor, traces: list[ComponentTrace] | None) -> Tensor:
        """Compute the log ratio of one chunk, and append the trace of each component of each
        layer to `traces`."""
        points = coordinates
        log_det = coordinates.new_zeros(len(coordinates))
        for directions, layer in zip(self.directions, self.layers, strict=True):
            points, increment = _apply_layer(layer, directions, points, traces, to_normal=True)
            log_det = log_det + increment
        return log_det + compute_standard_log_prob(points) - compute_standard_log_prob(coordinates)

    def log_prob(self, z: Tensor) -> Tensor:
        """Return log q: (n, D) -> (n,)."""
        log_q = self.compute_log_ratio(self.projection.project(z)) + compute_standard_log_prob(z)
        return log_q.nan_to_num(-torch.inf, neginf=-torch.inf)

    def transform_noise(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Map standard normal `noise`, (n, D), to z, (n, D), and its log density, (n,)."""
        z, log_q = zip(*map(self._transform_chunk, noise.split(POINTS_PER_CHUNK)), strict=True)
        return torch.cat(z), torch.cat(log_q)

    def _transform_chunk(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        initial_points = self.projection.project(noise)
        points = initial_points
        log_q = compute_standard_log_prob(noise)
        for directions, layer in zip(self.directions[::-1], self.layers[::-1], strict=True):
            points, increment = _apply_layer(layer, directions, points, None, to_normal=False)
            log_q = log_q + increment
        return noise.addmm(points - initial_points, self.basis.T), log_q

    def sample_and_log_prob(self, count: int, stream: RandomStream) -> tuple[Tensor, Tensor]:
        """Return float64 draws of z, (count, D), and their log density, (count,)."""
        noise = torch.randn(count, len(self.basis), generator=stream.generator)
        return self.transform_noise(noise.double())

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Return float64 draws of z, (count, D)."""
        return self.sample_and_log_prob(count, stream)[0]


def _apply_layer(
    layer: TriangularMap,
    directions: Tensor,
    points: Tensor,
    traces: list[ComponentTrace] | None,
    *,
    to_normal: bool,
) -> tuple[Tensor, Tensor]:
    """Transform (n, R) `points` within (R, rank) `directions`; also return log |d noise / dz|."""
    inputs = points @ directions
    outputs, log_det = layer.transform_points(inputs, to_normal=to_normal, traces=traces)
    return points + (outputs - inputs) @ directions.T, log_det
