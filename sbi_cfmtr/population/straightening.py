"""Coordinates in which a population's posterior is nearly normal even if it is a curved ridge.

Ridges arise where the data determine only combinations of parameters, and thin as groups are added.
"""

import math
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_BASE_COUNT = 7
_DEGREES = (2, 3)
_MIN_POINTS_PER_TERM = 6
_RIDGE = 1e-4
#: The polynomials are constant beyond this many standard deviations.
_MAX_SCORE = 3.5
#: A more complex map must raise the held-out log density by this many nats.
_MIN_GAIN = 0.3


class _Shear(NamedTuple):
    """Subtracts a polynomial of the M widest principal components from the others.

    Attributes:
        mean: The origin, (P,).
        axes: The principal axes in its columns, from the widest, (P, P).
        sds: The standard deviations along the first M, (M,).
        monomials: The factors of each of F terms, as indices into (1, scores), (F, degree).
        coefficients: Their coefficients, (F, P - M).
    """

    mean: Tensor
    axes: Tensor
    sds: Tensor
    monomials: Tensor
    coefficients: Tensor

    def compute_features(self, points: Tensor) -> Tensor:
        scores = (points - self.mean) @ self.axes[:, : len(self.sds)] / self.sds
        terms = torch.cat([torch.ones_like(scores[:, :1]), scores], 1)
        return terms.clamp_(-_MAX_SCORE, _MAX_SCORE)[:, self.monomials].prod(2)

    def compute_offsets(self, points: Tensor) -> Tensor:
        """Return the displacement, (n, P), which is the same before and after the shear."""
        return self.compute_features(points) @ self.coefficients @ self.axes[:, len(self.sds) :].T


class Straightening(NamedTuple):
    """A bijection from the population's coordinates z, (n, P), to y. It defaults to the identity.

    Attributes:
        is_uniform: The coordinates that are first mapped to uniform ones, (P,), or None. Under
            uniform priors, this straightens a ridge on which a sum of parameters is constant.
        shear: The shear that follows, or None.
    """

    is_uniform: Tensor | None = None
    shear: _Shear | None = None

    def to_straight(self, z: Tensor) -> Tensor:
        """Map z to y."""
        points = z
        if self.is_uniform is not None:
            points = (torch.special.ndtr(z) * math.sqrt(12)).where(self.is_uniform, z)
        return points if self.shear is None else points - self.shear.compute_offsets(points)

    def from_straight(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return a finite z, and log |dz/dy|, (n,), which is -inf for a y outside the range."""
        points = y if self.shear is None else y + self.shear.compute_offsets(y)
        if self.is_uniform is not None:
            points = torch.special.ndtri(points / math.sqrt(12)).where(self.is_uniform, points)
        is_inside = points.isfinite().all(1)
        z = points.where(is_inside[:, None], 0)
        return z, self.compute_log_jacobian(z).where(is_inside, -math.inf)

    def compute_log_jacobian(self, z: Tensor) -> Tensor:
        """Return log |dz/dy|, (n,)."""
        if self.is_uniform is None:
            return z.new_zeros(len(z))
        return (z[:, self.is_uniform].square() + math.log(math.pi / 6)).sum(1) / 2


def fit_straightening(z: Tensor, is_bounded: Tensor) -> Straightening:
    """Select the map by cross-validation over the chains.

    Args:
        z: The draws of C chains, (T, C, P).
        is_bounded: Whether each coordinate's parameter has two bounds, (P,).
    """
    folds = [half.flatten(0, 1) for half in z.tensor_split(2, 1)]
    shapes: list[tuple[int, int] | None] = [None]
    shapes += [
        (base_count, degree)
        for degree in _DEGREES
        for base_count in range(1, min(z.shape[2] - 1, _MAX_BASE_COUNT) + 1)
        if _MIN_POINTS_PER_TERM * math.comb(base_count + degree, degree) <= len(folds[1])
    ]
    best_score = -math.inf
    best: tuple[Tensor | None, tuple[int, int] | None] = (None, None)
    for shape in shapes:
        for is_uniform in [is_bounded, None] if is_bounded.any() else [None]:
            score = sum(
                _score_map(_fit_map(train, is_uniform, shape), test)
                for train, test in (folds, folds[::-1])
            )
            if score / 2 > best_score + _MIN_GAIN:
                best_score = score / 2
                best = (is_uniform, shape)
    return _fit_map(z.flatten(0, 1), *best)


def _fit_map(z: Tensor, is_uniform: Tensor | None, shape: tuple[int, int] | None) -> Straightening:
    """Fit the shear whose number of base components and degree are `shape`."""
    if shape is None:
        return Straightening(is_uniform)
    base_count, degree = shape
    points = Straightening(is_uniform).to_straight(z)
    mean = points.mean(0)
    _, norms, axes = torch.linalg.svd(points - mean, full_matrices=False)
    sds = norms[:base_count] / math.sqrt(len(z)) + 1e-100
    monomials = torch.tensor(list(combinations_with_replacement(range(base_count + 1), degree)))
    shear = _Shear(mean, axes.T, sds, monomials, torch.empty(0))
    features = shear.compute_features(points)
    gram = features.T @ features + _RIDGE * len(z) * torch.eye(len(monomials))
    responses = (points - mean) @ axes[base_count:].T
    coefficients = torch.linalg.solve(gram, features.T @ responses)
    return Straightening(is_uniform, shear._replace(coefficients=coefficients))


def _score_map(straightening: Straightening, z: Tensor) -> float:
    """Return the mean log density of `z` under the best normal for y, up to a constant."""
    covariance = straightening.to_straight(z).T.cov().view(z.shape[1], -1)
    return -float(covariance.slogdet()[1] / 2 + straightening.compute_log_jacobian(z).mean())
