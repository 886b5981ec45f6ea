"""Gaussian mixtures that estimate the densities of many groups from their draws.

The Student-t mixtures of the samplers are proposals, whose tails are too heavy on purpose.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..sampling.mixture import compute_log_volume

_EM_STEP_COUNT = 24
_ELEMENTS_PER_CHUNK = 1 << 18
_RELATIVE_JITTER = 1e-12
#: The initial components overlap, so that they remain a single Gaussian if the draws are normal.
_INITIAL_SEPARATION = 1.2


class GaussianMixtures(NamedTuple):
    """G mixtures of K components in D dimensions.

    Attributes:
        mean: The mean of each mixture, (G, 1, D).
        whitening: The matrix that maps deviations from it to points of unit covariance, (G, D, D).
        forms: The log joint density of each component, as the coefficients of the outer product of
            (1, whitened point) with itself, (G, K, (D + 1)²).
    """

    mean: Tensor
    whitening: Tensor
    forms: Tensor

    def compute_log_prob(self, points: Tensor) -> Tensor:
        """Return the log density: (G, n, D) -> (G, n)."""
        chunk_size = _get_chunk_size(points)
        chunks = zip(*(tensor.split(chunk_size) for tensor in (points, *self)), strict=True)
        return torch.cat(
            [
                (forms @ _compute_features((chunk - mean) @ whitening)).logsumexp(1)
                for chunk, mean, whitening, forms in chunks
            ]
        )


def fit_gaussian_mixtures(
    points: Tensor, component_count: int, stream: RandomStream
) -> GaussianMixtures:
    """Fit float64 `points`, (G, n, D), by expectation-maximization."""
    chunks = points.split(_get_chunk_size(points))
    fits = [_fit_chunk(chunk, component_count, stream) for chunk in chunks]
    return GaussianMixtures(*map(torch.cat, zip(*fits, strict=True)))


def _get_chunk_size(points: Tensor) -> int:
    return max(1, _ELEMENTS_PER_CHUNK // (points.shape[1] * (points.shape[2] + 1) ** 2))


def _compute_features(points: Tensor) -> Tensor:
    """Return the outer products of (1, point) with itself: (G, n, D) -> (G, (D + 1)², n)."""
    terms = torch.cat([torch.ones_like(points[..., :1]).mT, points.mT], 1)
    return (terms[:, None] * terms[:, :, None]).flatten(1, 2)


def invert_root(covariance: Tensor) -> Tensor:
    """Return the inverse Cholesky factors of nearly singular matrices, (..., D, D)."""
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype)
    root = torch.linalg.cholesky(covariance + (_RELATIVE_JITTER * covariance + 1e-30) * identity)
    return torch.linalg.solve_triangular(root, identity, upper=False)


def _fit_chunk(points: Tensor, component_count: int, stream: RandomStream) -> GaussianMixtures:
    group_count, point_count, dim = points.shape
    mean = points.mean(1, keepdim=True)
    deviations = points - mean
    whitening = invert_root(deviations.mT @ deviations / point_count).mT
    whitened = deviations @ whitening
    features = _compute_features(whitened)
    shape = (group_count, component_count, dim)
    directions = torch.randn(shape, generator=stream.generator, dtype=points.dtype)
    log_joint = _INITIAL_SEPARATION / math.sqrt(dim) * directions @ whitened.mT
    for _ in range(_EM_STEP_COUNT):
        moments = log_joint.softmax(1) @ features.mT
        forms = _estimate_forms(moments.unflatten(2, (dim + 1, dim + 1)), point_count)
        log_joint = forms @ features
    forms[..., 0] += compute_log_volume(whitening)[:, None]
    return GaussianMixtures(mean, whitening, forms)


def _estimate_forms(moments: Tensor, point_count: int) -> Tensor:
    """Return the maximization step for the weighted sums of the features, (G, K, D + 1, D + 1).

    One pseudo-observation with the pooled covariance keeps a component from collapsing.
    """
    dim = moments.shape[-1] - 1
    counts = moments[..., :1, :1] + 1e-10
    means = moments[..., 1:, :1] / counts
    scatter = moments[..., 1:, 1:] - counts * means * means.mT
    pooled = scatter.sum(1, keepdim=True) / point_count
    inverse_root = invert_root((scatter + pooled) / (counts + 1))
    affine = torch.cat([-inverse_root @ means, inverse_root], -1)
    forms = -(affine.mT @ affine).flatten(2) / 2
    log_weights = (counts[..., 0, 0] / point_count).log()
    log_peaks = compute_log_volume(inverse_root) - dim * math.log(2 * math.pi) / 2
    forms[..., 0] += log_weights + log_peaks
    return forms
