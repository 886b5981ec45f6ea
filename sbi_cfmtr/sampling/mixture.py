"""Batches of Student-t mixtures, the proposals of Markov moves and importance sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Chi2

from ..numerics.random import RandomStream
from ..numerics.statistics import compute_student_log_normalizer

_MAX_FIT_POINTS = 4096
_EM_STEP_COUNT = 6
_ELEMENTS_PER_CHUNK = 1 << 18
#: The weight of the single component that spans all points and so covers the tails.
_GLOBAL_WEIGHT = 0.15
#: Keeps a covariance positive definite; it limits the aspect ratio to 1e7.
_RELATIVE_JITTER = 1e-14


@dataclass(frozen=True)
class Mixture:
    """G independent mixtures of K components in D dimensions. Points are (G, n, D).

    Attributes:
        weights: The component weights, (G, K).
        means: The component locations, (G, K, D).
        roots: The lower Cholesky factors of the scale matrices, (G, K, D, D).
    """

    weights: Tensor
    means: Tensor
    roots: Tensor

    @property
    def degrees_of_freedom(self) -> float:
        """The degrees of freedom, which grow with D, since heavy tails then reduce efficiency."""
        return 6 + self.means.shape[2] / 2

    @cached_property
    def _whitening(self) -> tuple[Tensor, Tensor]:
        identity = torch.eye(self.means.shape[2], dtype=torch.float64)
        inverse = torch.linalg.solve_triangular(self.roots, identity, upper=False)
        return inverse.flatten(1, 2).mT, -(inverse @ self.means[..., None]).flatten(1)[:, None]

    @cached_property
    def _log_peak_densities(self) -> Tensor:
        constant = compute_student_log_normalizer(self.degrees_of_freedom, self.means.shape[2])
        return (self.weights.log() - compute_log_volume(self.roots) + constant)[:, None]

    def select_groups(self, indices: Tensor) -> "Mixture":
        """Return the mixtures at `indices`, which may repeat."""
        return Mixture(self.weights[indices], self.means[indices], self.roots[indices])

    def _split_points(self, points: Tensor) -> tuple[Tensor, ...]:
        return points.split(max(64, _ELEMENTS_PER_CHUNK // self.means.numel()), 1)

    def compute_distances(self, z: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance to each component, (G, n, K)."""
        matrix, shift = self._whitening
        distances = [
            torch.baddbmm(shift, part, matrix).unflatten(2, self.means.shape[1:]).norm(dim=3)
            for part in self._split_points(z)
        ]
        return torch.cat(distances, 1).square_()

    def _to_log_joint(self, distances: Tensor) -> Tensor:
        power = (self.degrees_of_freedom + self.means.shape[2]) / 2
        return (
            (distances / self.degrees_of_freedom)
            .add_(1)
            .log_()
            .mul_(-power)
            .add_(self._log_peak_densities)
        )

    def compute_log_joint(self, z: Tensor) -> Tensor:
        """Return the log density of each point jointly with each component, (G, n, K)."""
        return self._to_log_joint(self.compute_distances(z))

    def log_prob(self, z: Tensor) -> Tensor:
        """Return the log density, (G, n)."""
        return torch.cat(
            [self.compute_log_joint(part).logsumexp(2) for part in self._split_points(z)], 1
        )

    def _sample_offsets(
        self,
        components: Tensor,
        degrees_of_freedom: Tensor,
        distances: Tensor,
        stream: RandomStream,
    ) -> Tensor:
        """Return Student-t noise with the scale matrix of each point's component."""
        with stream.as_global(torch_only=True):
            chi_square = Chi2(degrees_of_freedom, validate_args=False).sample()
        scale = ((self.degrees_of_freedom + distances) / chi_square).sqrt()
        noise = torch.randn(
            *components.shape, self.means.shape[2], dtype=torch.float64, generator=stream.generator
        )
        roots = self.roots.flatten(1, 2).mT
        offsets = [
            (part @ roots)
            .unflatten(2, self.means.shape[1:])
            .take_along_dim(indices[..., None, None], 2)[:, :, 0]
            for part, indices in zip(
                self._split_points(noise), self._split_points(components), strict=True
            )
        ]
        return torch.cat(offsets, 1) * scale[..., None]

    def sample(self, count: int, stream: RandomStream) -> Tensor:
        """Return draws, (G, count, D)."""
        components = self.weights.multinomial(count, replacement=True, generator=stream.generator)
        zeros = self.weights.new_zeros(components.shape)
        offsets = self._sample_offsets(components, zeros + self.degrees_of_freedom, zeros, stream)
        return self.means.take_along_dim(components[..., None], 1) + offsets

    def propose(self, z: Tensor, step_sizes: Tensor, stream: RandomStream) -> tuple[Tensor, Tensor]:
        """Return proposals that are reversible for this mixture, and the log density at `z`.

        Each point draws its component and its Student-t scale given its position, and then
        takes a Crank-Nicolson step of its size in `step_sizes`, (G, n). A size of 1 or more
        gives an independent draw, which can cross between modes.
        """
        chunks = [self._sample_components(part, stream) for part in self._split_points(z)]
        components, distances, log_prob = (
            torch.cat(parts, 1) for parts in zip(*chunks, strict=True)
        )
        is_local = step_sizes < 1
        independent = self.weights.multinomial(
            z.shape[1], replacement=True, generator=stream.generator
        )
        components = components.where(is_local, independent)
        degrees_of_freedom = self.degrees_of_freedom + z.shape[2] * is_local.double()
        offsets = self._sample_offsets(
            components, degrees_of_freedom, distances.where(is_local, 0), stream
        )
        means = self.means.take_along_dim(components[..., None], 1)
        sizes = step_sizes.clamp(max=1)[..., None]
        return means + (1 - sizes**2).sqrt() * (z - means) + sizes * offsets, log_prob

    def _sample_components(self, z: Tensor, stream: RandomStream) -> tuple[Tensor, Tensor, Tensor]:
        """Return a component given each point, its squared distance, and the log density."""
        distances = self.compute_distances(z)
        log_joint = self._to_log_joint(distances)
        maximum = log_joint.amax(2, keepdim=True)
        cumulative = log_joint.sub_(maximum).exp_().cumsum_(2)
        total = cumulative[..., -1:]
        threshold = torch.rand_like(total, generator=stream.generator) * total
        components = (cumulative[..., :-1] < threshold).sum(2, keepdim=True)
        log_prob = maximum + total.log()
        return components[..., 0], distances.gather(2, components)[..., 0], log_prob[..., 0]


def flag_outlying_points(distances: Tensor, dim: int) -> Tensor:
    """Flag the squared Mahalanobis `distances` at which a point belongs to another mode."""
    return ~(distances < 100 + 10 * dim)


def compute_log_volume(roots: Tensor) -> Tensor:
    """Return the log determinant of triangular matrices: (..., D, D) -> (...)."""
    return roots.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def compute_triangular_root(factors: Tensor) -> Tensor:
    """Return the Cholesky factor of A Aᵀ for square A, without forming the product."""
    roots = torch.linalg.qr(factors.mT).R.mT
    return roots * roots.diagonal(dim1=-2, dim2=-1).sign()[..., None, :]


def create_standard_mixture(dim: int) -> Mixture:
    """Return one component that covers the prior."""
    identity = torch.eye(dim, dtype=torch.float64)
    return Mixture(identity.new_ones(1, 1), identity.new_zeros(1, 1, dim), identity[None, None])


def blend_mixtures(parts: Sequence[tuple[float, Mixture]]) -> Mixture:
    """Return the weighted mixture of mixtures. A batch of one is broadcast."""
    group_count = max(len(part.weights) for _, part in parts)
    fields = [(weight * part.weights, part.means, part.roots) for weight, part in parts]
    weights, means, roots = (
        torch.cat([tensor.expand(group_count, *tensor.shape[1:]) for tensor in field], 1)
        for field in zip(*fields, strict=True)
    )
    return Mixture(weights / weights.sum(1, keepdim=True), means, roots)


def concatenate_mixtures(parts: Sequence[Mixture]) -> Mixture:
    """Join batches of mixtures. Components with weight 0 pad the smaller ones."""
    indices = torch.arange(max(part.weights.shape[1] for part in parts))
    fields = []
    for part in parts:
        is_present = indices < part.weights.shape[1]
        sources = indices * is_present
        weights = part.weights[:, sources] * is_present
        fields.append((weights, part.means[:, sources], part.roots[:, sources]))
    return Mixture(*map(torch.cat, zip(*fields, strict=True)))


def fit_mixture(points: Tensor, max_components: int, stream: RandomStream) -> Mixture:
    """Fit (G, n, D) points by expectation-maximization from k-means++ centers."""
    if points.shape[1] > _MAX_FIT_POINTS:
        order = torch.randperm(points.shape[1], generator=stream.generator)
        points = points[:, order[:_MAX_FIT_POINTS]]
    single = _estimate_components(points, torch.ones_like(points[..., :1]))
    component_count = min(points.shape[1] // (3 * points.shape[2] + 3), max_components)
    if component_count < 2:
        return single
    labels = _assign_to_random_centers(points, component_count, stream)
    responsibilities = torch.nn.functional.one_hot(labels, component_count).to(points)
    mixture = _estimate_components(points, responsibilities)
    for _ in range(_EM_STEP_COUNT):
        mixture = _estimate_components(points, mixture.compute_log_joint(points).softmax(2))
    return blend_mixtures([(1 - _GLOBAL_WEIGHT, mixture), (_GLOBAL_WEIGHT, single)])


def _estimate_components(points: Tensor, responsibilities: Tensor) -> Mixture:
    """Return the maximization step for (G, n, K) responsibilities.

    A component with too few points for a covariance is regularized with the covariance of the
    largest component. A pooled covariance would widen narrow modes.
    """
    dim = points.shape[2]
    responsibilities = responsibilities.mT.contiguous()
    counts = responsibilities.sum(2).clamp(min=1e-10)
    means = responsibilities @ points / counts[..., None]
    centered = (points[:, None] - means[:, :, None]).mul_(responsibilities.sqrt_()[..., None])
    scatter = centered.mT @ centered
    sizes = counts[..., None, None]
    largest = (scatter / sizes).take_along_dim(counts.argmax(1)[:, None, None, None], 1)
    missing_count = (2 * dim + 2 - sizes).relu()
    covariances = (scatter + missing_count * largest) / (sizes + missing_count)
    variances = covariances.diagonal(dim1=2, dim2=3) + 1e-28
    roots, error_codes = torch.linalg.cholesky_ex(
        covariances + (_RELATIVE_JITTER * variances).diag_embed()
    )
    roots = roots.where(error_codes[..., None, None] == 0, variances.sqrt().diag_embed())
    return Mixture(counts / counts.sum(1, keepdim=True), means, roots)


def _assign_to_random_centers(points: Tensor, count: int, stream: RandomStream) -> Tensor:
    """Return each point's nearest of `count` k-means++ centers, (G, n)."""
    labels = torch.zeros(points.shape[:2], dtype=torch.long)
    min_distances = torch.full_like(points[..., 0], 1e100)
    for label in range(count):
        cumulative = min_distances.cumsum(1)
        quantiles = torch.rand(len(points), 1, generator=stream.generator)
        indices = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])
        distances = (points - points.take_along_dim(indices[..., None], 1)).norm(dim=2).square()
        labels.masked_fill_(distances < min_distances, label)
        min_distances = min_distances.minimum(distances)
    return labels
