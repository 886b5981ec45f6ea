"""A Gaussian mixture, and its fit to weighted points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.statistics import compute_standard_log_prob

_ELEMENTS_PER_CHUNK = 1 << 18
_RELATIVE_JITTER = 1e-10
#: A component needs this many effective points for each dimension, and for one more.
_MIN_POINTS_PER_DIMENSION = 4


class GaussianMixture(NamedTuple):
    """C components in D dimensions, in float64.

    Attributes:
        log_weights: The normalized log weights, (C,).
        means: The means, (C, D).
        inverse_roots: The inverses of the covariances' Cholesky factors, (C, D, D).
    """

    log_weights: Tensor
    means: Tensor
    inverse_roots: Tensor

    def compute_log_joint(self, points: Tensor) -> Tensor:
        """Return the log density jointly with each component: (M, D) -> (M, C)."""
        log_peaks = self.log_weights + self.inverse_roots.diagonal(dim1=1, dim2=2).log().sum(1)
        log_peaks = log_peaks + compute_standard_log_prob(torch.zeros_like(self.means[0]))
        matrix = self.inverse_roots.transpose(0, 1).flatten(0, 1).T
        shift = -(self.inverse_roots @ self.means[..., None])[..., 0].T.flatten()
        distances = [
            torch.addmm(shift, chunk, matrix).square().unflatten(1, self.means.T.shape).sum(1)
            for chunk in points.split(max(1, _ELEMENTS_PER_CHUNK // len(shift)))
        ]
        return torch.add(log_peaks, torch.cat(distances), alpha=-0.5)

    def compute_log_prob(self, points: Tensor) -> Tensor:
        """Return the log density, which is -inf at non-finite points: (M, D) -> (M,)."""
        log_prob = self.compute_log_joint(points).logsumexp(1)
        return log_prob.nan_to_num(-math.inf, -math.inf, -math.inf)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw points, (count, D)."""
        levels = self.means.new_empty(count).uniform_(generator=generator)
        components = torch.searchsorted(self.log_weights.exp().cumsum(0)[:-1], levels)
        points = self.means.new_empty(count, self.means.shape[1]).normal_(generator=generator)
        for index, (mean, inverse_root) in enumerate(
            zip(self.means, self.inverse_roots, strict=True)
        ):
            is_member = components == index
            points[is_member] = mean + torch.linalg.solve_triangular(
                inverse_root.T, points[is_member], upper=True, left=False
            )
        return points


def fit_gaussian_mixture(
    points: Tensor, weights: Tensor, responsibilities: Tensor, step_count: int
) -> GaussianMixture:
    """Fit (M, D) `points` with (M,) `weights` by expectation-maximization.

    Args:
        points: The points, which should be centered and scaled.
        weights: Their weights.
        responsibilities: The initial membership of each point in each component, (M, C).
        step_count: The number of steps after the initial maximization.
    """
    mixture = _estimate_components(points, responsibilities * weights[:, None])
    for _ in range(step_count):
        responsibilities = mixture.compute_log_joint(points).softmax(1)
        mixture = _estimate_components(points, responsibilities.mul_(weights[:, None]))
    return mixture


def _estimate_components(points: Tensor, weights: Tensor) -> GaussianMixture:
    """Return the moments under each column of (M, C) `weights` that has enough effective points."""
    dim = points.shape[1]
    totals = weights.sum(0)
    weights = weights / totals
    is_kept = weights.square().sum(0) * _MIN_POINTS_PER_DIMENSION * (dim + 1) < 1
    means = (weights.T @ points)[is_kept]
    moments = torch.stack([weights.T @ (points * column[:, None]) for column in points.T], 1)
    moments = moments[is_kept]
    jitter = _RELATIVE_JITTER * moments.diagonal(dim1=1, dim2=2).diag_embed()
    roots = torch.linalg.cholesky(moments - means[:, None] * means[..., None] + jitter)
    inverse_roots = torch.linalg.solve_triangular(roots, torch.eye(dim).to(roots), upper=False)
    return GaussianMixture(totals[is_kept].log().log_softmax(0), means, inverse_roots)
