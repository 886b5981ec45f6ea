"""The losses of the Gaussian head and of the velocity field.

Times are parameterized as t = s², with s uniform in [0, 1], which concentrates them near t = 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.precision import get_constant
from ..numerics.random import RandomStream
from ..numerics.statistics import compute_standard_log_prob
from .gaussian_head import WarpedGaussian
from .velocity import PATH_ANGLE, Condition, VelocityField, interpolate_path

_TRAINING_TIME_COUNT = 3
_VALIDATION_TIME_COUNT = 8
#: The weight scale / (s + offset) approximates that of each time in the log likelihood.
_TIME_WEIGHT_SCALE = 0.6
_TIME_WEIGHT_OFFSET = 0.15
_GAUSSIAN_LOSS_WEIGHT = 0.4
#: The weights of the Gaussian's loss and of the scale mixture's, in a batch that has two scales.
_MIXED_LOSS_WEIGHTS = (0.1, 0.6)
#: The initial variances of the scale mixture, relative to that of the batch.
_INITIAL_RELATIVE_VARIANCES = (0.1, 1.5)
_EM_ITERATION_COUNT = 4
_MIN_VARIANCE = 1e-6
#: A batch has two scales if their mixture gains more nats than this for each set, in addition to
#: `_CHANCE_GAIN` nats for the batch.
_MIN_MIXTURE_GAIN = 0.2
_CHANCE_GAIN = 5


class _PathEvaluation(NamedTuple):
    """The `predicted` and the `target` velocity, (B, K, D), at the times `s`², (..., K, 1)."""

    s: Tensor
    predicted: Tensor
    target: Tensor


def compute_gaussian_loss(gaussian: WarpedGaussian, z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the negative log likelihood of (B, D) points, and their u, (B, 1, D)."""
    u = gaussian.to_whitened(z[:, None])
    log_prob = compute_standard_log_prob(u) + gaussian.compute_log_det(z[:, None])
    return -log_prob[:, 0], u


def compute_head_loss(gaussian_loss: Tensor, u: Tensor) -> Tensor:
    """Compute the head's training loss, (B,), from the results of `compute_gaussian_loss`.

    Under a Gaussian loss, the errors of a wide component or of a few outliers determine the
    precision of the mean, and the flow cannot locate a narrow peak. If the points `u` of the batch
    have two scales, most of the weight goes to the likelihood of a mixture of two concentric
    Gaussians, in which the points near the center determine the mean.
    """
    set_count, _, dim = u.shape
    squared_norms = u.square().sum(-1)
    with torch.no_grad():
        batch_variance = squared_norms.mean() / dim + _MIN_VARIANCE
        variances = batch_variance * get_constant(_INITIAL_RELATIVE_VARIANCES, u)
        log_weights = torch.zeros_like(variances)
        for _ in range(_EM_ITERATION_COUNT):
            terms = _compute_component_log_prob(squared_norms, dim, variances) + log_weights
            responsibilities = terms.softmax(1)
            counts = responsibilities.sum(0) + _MIN_VARIANCE
            variances = (responsibilities * squared_norms).sum(0) / (dim * counts) + _MIN_VARIANCE
            log_weights = (counts / set_count).log()
    terms = _compute_component_log_prob(squared_norms, dim, variances) + log_weights
    mixture_log_prob = terms.logsumexp(1)
    gain = mixture_log_prob.mean() + dim * (1 + batch_variance.log()) / 2
    mixture_loss = gaussian_loss - squared_norms[:, 0] / 2 - mixture_log_prob
    gaussian_weight, mixture_weight = _MIXED_LOSS_WEIGHTS
    return torch.where(
        gain > _MIN_MIXTURE_GAIN + _CHANCE_GAIN / set_count,
        gaussian_weight * gaussian_loss + mixture_weight * mixture_loss,
        _GAUSSIAN_LOSS_WEIGHT * gaussian_loss,
    )


def _compute_component_log_prob(squared_norms: Tensor, dim: int, variances: Tensor) -> Tensor:
    """Return log N(u; 0, variance I) without its constant: (B, 1), (K,) -> (B, K)."""
    return -(squared_norms / variances + dim * variances.log()) / 2


def compute_matching_loss(
    field: VelocityField, condition: Condition, u: Tensor, stream: RandomStream
) -> Tensor:
    """Compute the flow-matching loss of (B, 1, D) whitened points, (B,).

    The encoder dominates the cost, so each encoded set is used at several stratified times.
    """
    jitter = torch.rand(
        (len(u), _TRAINING_TIME_COUNT, 1),
        dtype=u.dtype,
        device=u.device,
        generator=stream.get_generator(u.device),
    )
    strata = torch.arange(_TRAINING_TIME_COUNT, device=u.device)[:, None]
    path = _evaluate_path(field, condition, u, (strata + jitter) / _TRAINING_TIME_COUNT, stream)
    weights = _TIME_WEIGHT_SCALE / (path.s + _TIME_WEIGHT_OFFSET)
    return (weights * (path.predicted - path.target).square()).sum(-1).mean(1)


def estimate_likelihood_correction(
    field: VelocityField,
    condition: Condition,
    u: Tensor,
    scales: Sequence[float],
    stream: RandomStream,
) -> Tensor:
    """Estimate what the flow adds to the Gaussian's negative log likelihood, with no ODE solve.

    It is ∫ cot(a) (|v - τ|² - |τ|²) da over the angle a, where τ is the path's velocity and v is
    the field times one of the `scales`.

    Returns:
        The estimate in nats for each scale and each of the (B, 1, D) points `u`, (scales, B).
    """
    grid = (torch.arange(_VALIDATION_TIME_COUNT).to(u)[:, None] + 0.5) / _VALIDATION_TIME_COUNT
    path = _evaluate_path(field, condition, u, grid, stream)
    weights = math.pi * path.s / (PATH_ANGLE * path.s**2).tan()
    scaled = path.predicted * u.new_tensor(scales)[:, None, None, None]
    return (weights * scaled * (scaled - 2 * path.target)).sum(-1).mean(-1)


def _evaluate_path(
    field: VelocityField, condition: Condition, u: Tensor, s: Tensor, stream: RandomStream
) -> _PathEvaluation:
    """Evaluate the field twice at each time s², with antithetic noise.

    The pair cancels most of the variance at small times.
    """
    noise = torch.randn_like(
        u.expand(-1, s.shape[-2], -1), generator=stream.get_generator(u.device)
    )
    s = torch.cat([s, s], -2)
    points, target = interpolate_path(u, torch.cat([noise, -noise], 1), s**2)
    return _PathEvaluation(s, field(points, s**2, condition, mixed_precision=True), target)
