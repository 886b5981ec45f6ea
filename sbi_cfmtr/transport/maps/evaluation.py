"""Comparison of a map's density q with the posterior π, at new points."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...numerics.random import RandomStream
from ...numerics.statistics import compute_standard_log_prob
from ...sampling.target import Target
from .composition import ComposedMap
from .loss import center_residuals, compute_huber_loss
from .regression import RegressionData

_DRAWS_PER_TAIL_POINT = 4
#: The noise of tail points is scaled by 1 + this / √R, within the R directions of the map.
_OVERDISPERSION = 1.5
_GRADIENT_POINT_COUNT = 512
_CENTER_POINT_COUNT = 63
#: The model is not solved beyond this many prior standard deviations from the map's center.
_MAX_CENTER_DISTANCE = 15.0
#: Where log π - log q exceeds its median by this many nats, the posterior's mass counts as missed.
_MAX_LOG_DEFICIT = 1.0
_MAX_LOG_WEIGHT = 50


@dataclass(frozen=True)
class MapEvaluation:
    """The log densities at draws of a map, followed by tail points.

    Tail points are draws of an overdispersed copy of the map. They reveal tails that the map
    truncates, which its draws cannot.

    Attributes:
        z: All points, (n, D).
        log_q: The map's log density, (n,).
        log_prior: The log prior, (n,).
        log_likelihood: The log likelihood, (n,).
        draw_count: The number of draws of the map.
        tail_log_ratio: The log of the overdispersed density over q at the tail points.
    """

    z: Tensor
    log_q: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    draw_count: int
    tail_log_ratio: Tensor

    @classmethod
    def from_map(cls, target: Target, q: ComposedMap, draw_count: int) -> Self:
        """Evaluate `target` at `draw_count` draws of `q`, and a quarter as many tail points."""
        point_count = draw_count + draw_count // _DRAWS_PER_TAIL_POINT
        noise = torch.randn(point_count, target.dim, generator=target.stream.generator).double()
        rank = q.basis.shape[1]
        scale = 1 + _OVERDISPERSION / math.sqrt(max(rank, 1))
        coordinates = q.projection.project(noise[draw_count:])
        noise[draw_count:] += (scale - 1) * coordinates @ q.basis.T
        tail_log_ratio = (scale**2 - 1) / 2 * coordinates.square().sum(1) - rank * math.log(scale)
        z, log_q = q.transform_noise(noise)
        z, is_inlier = _clamp_outliers(z)
        log_likelihood = target.compute_log_likelihood(z, is_inlier)
        log_prior = target.compute_log_prior(z)
        return cls(z, log_q, log_prior, log_likelihood, draw_count, tail_log_ratio)

    @property
    def variance_diagnostic(self) -> float:
        """½ Var[log π - log q] over the draws. A draw where the model fails is an outlier."""
        residuals = self._compute_residuals()[: self.draw_count]
        is_finite = residuals.isfinite()
        if is_finite.sum() < 2:
            return math.inf
        deviations = residuals - residuals[is_finite].median()
        return float(deviations.where(is_finite, center_residuals(residuals)).var()) / 2

    @property
    def huber_loss(self) -> float:
        """The robust counterpart of `variance_diagnostic`, which a few outliers cannot dominate."""
        return compute_huber_loss(self._compute_residuals()[: self.draw_count])

    @property
    def missed_mass(self) -> float:
        """An estimate of the posterior probability of the region that the map underweights."""
        odds = float(self._compute_tail_weights(beta=1.0).mean())
        return odds / (1 + odds)

    def flag_underweighted_points(self, residuals: Tensor) -> Tensor:
        """Flag the `residuals` log π - log q, at any points, whose mass counts as missed."""
        return residuals - self._compute_median_residual(beta=1.0) > _MAX_LOG_DEFICIT

    def create_regression_data(
        self, q: ComposedMap, beta: float, stream: RandomStream
    ) -> RegressionData:
        """Select all draws, and tail points in proportion to the missed mass that they represent.

        Args:
            q: The map to fit, whose basis may be larger than that of the evaluated one.
            beta: The exponent of the likelihood.
            stream: The source of random numbers.
        """
        probabilities = (
            self._compute_tail_weights(beta) * self.draw_count / len(self.tail_log_ratio)
        )
        uniform = torch.rand_like(probabilities, generator=stream.generator)
        mask = torch.cat([torch.ones(self.draw_count, dtype=torch.bool), uniform < probabilities])
        return RegressionData.from_residuals(
            q.projection.project(self.z)[mask],
            (self.log_q - compute_standard_log_prob(self.z))[mask],
            self._compute_residuals(beta)[mask],
            self.draw_count,
        )

    def _compute_residuals(self, beta: float = 1.0) -> Tensor:
        """Compute log π - log q at all points, for the likelihood raised to `beta`."""
        return beta * self.log_likelihood + self.log_prior - self.log_q

    def _compute_median_residual(self, beta: float) -> Tensor:
        residuals = self._compute_residuals(beta)[: self.draw_count]
        return residuals.nan_to_num(-torch.inf).quantile(0.5, interpolation="higher")

    def _compute_tail_weights(self, beta: float) -> Tensor:
        """Compute the importance weight of each underweighted tail point, and 0 for the others."""
        residuals = self._compute_residuals(beta)[self.draw_count :]
        log_deficit = residuals - self._compute_median_residual(beta)
        weights = (log_deficit - self.tail_log_ratio).clamp(max=_MAX_LOG_WEIGHT).exp()
        return weights.where(log_deficit > _MAX_LOG_DEFICIT, 0)


def _clamp_outliers(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return (n, D) draws clamped around their center, and flags for the unchanged ones."""
    center = z[:_CENTER_POINT_COUNT].nan_to_num(0.0).median(0).values
    clamped = z.nan_to_num(0.0).clamp_(center - _MAX_CENTER_DISTANCE, center + _MAX_CENTER_DISTANCE)
    return clamped, (clamped == z).all(1)


@torch.enable_grad()
def sample_residual_gradients(target: Target, q: ComposedMap, beta: float = 1.0) -> Tensor:
    """Return the gradient of log π - log q in the noise, at new draws, (n, 1, D).

    The likelihood in π is raised to `beta`. Draws without a finite gradient are omitted.
    """
    noise = torch.randn(_GRADIENT_POINT_COUNT, target.dim, generator=target.stream.generator)
    noise = noise.double().requires_grad_()
    z, log_q = q.transform_noise(noise)
    points, is_inlier = _clamp_outliers(z.detach())
    points[~is_inlier] = points.median(0).values
    derivatives = target.compute_derivatives(points)
    scores = beta * derivatives.gradient + target.compute_prior_gradient(points)
    (gradients,) = torch.autograd.grad((z * scores).sum() - log_q.sum(), noise)
    is_valid = derivatives.log_likelihood.isfinite() & gradients.isfinite().all(1) & is_inlier
    return gradients[is_valid, None]
