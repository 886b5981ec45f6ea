"""A two-sample test of particles against weighted reference draws, along given directions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

#: A difference is significant if it exceeds both this many standard errors and its tolerance.
_CRITICAL_VALUE = 4.5
_MEAN_TOLERANCE = 0.15
_LOG_SD_TOLERANCE = math.log(1.2)
_CDF_TOLERANCE = 0.1
_MODE_MASS_TOLERANCE = 0.05
#: Distribution functions are compared at these multiples of the reference's standard deviation.
_THRESHOLDS = [index / 4 for index in range(-16, 17)]
#: A threshold separates modes if less mass than this lies between its two neighbors.
_MAX_SEPARATOR_MASS = 0.02


class _Moments(NamedTuple):
    """The moments of K projections, and the sampling variances of the standardized estimates."""

    mean: Tensor
    sd: Tensor
    log_sd_variance: Tensor
    mean_variance: float


def _compute_moments(values: Tensor, weights: Tensor) -> _Moments:
    mean = weights @ values
    squares = (values - mean).square()
    variance = (weights @ squares).clamp(min=1e-100)
    mean_variance = float(weights.square().sum())
    # The delta method underestimates with few draws, so the value for normal draws is a minimum.
    log_sd_variance = weights.square() @ (squares / variance - 1).square() / 4
    log_sd_variance = log_sd_variance.clamp(min=mean_variance / 2)
    return _Moments(mean, variance.sqrt(), log_sd_variance, mean_variance)


def _compute_cdf(values: Tensor, weights: Tensor) -> Tensor:
    """Evaluate the distribution function of (n, K) standardized values: -> (thresholds, K)."""
    return torch.stack([weights @ (values <= limit).to(weights) for limit in _THRESHOLDS])


def _find_significant_difference(
    differences: Tensor, variances: Tensor | float, tolerance: float
) -> float:
    """Return the largest difference beyond `tolerance` and its sampling error, or else 0."""
    limits = (_CRITICAL_VALUE * torch.as_tensor(variances).sqrt()).clamp(min=tolerance)
    significant = differences.where(differences.abs() > limits, 0).flatten()
    return float(significant[significant.abs().argmax()])


def describe_discrepancy(
    particles: Tensor, reference: Tensor, weights: Tensor, *, variance_ratio: Tensor | float
) -> str | None:
    """Compare means, standard deviations, mode masses and distribution functions.

    Args:
        particles: The particles' projections on K directions, (n, K).
        reference: Those of the reference draws, (m, K).
        weights: The reference draws' normalized weights, (m,).
        variance_ratio: The sampling variance of the particles' moments over that of as many
            independent draws, (K,).

    Returns:
        A description of a significant difference, or None if there is none.
    """
    equal_weights = weights.new_full((len(particles),), 1 / len(particles))
    actual = _compute_moments(particles, equal_weights)
    expected = _compute_moments(reference, weights)
    actual_cdf = _compute_cdf((particles - expected.mean) / expected.sd, equal_weights)
    expected_cdf = _compute_cdf((reference - expected.mean) / expected.sd, weights)
    cdf_errors = actual_cdf - expected_cdf
    pooled_cdf = ((actual_cdf + expected_cdf) / 2).clamp(0, 1)
    cdf_variances = pooled_cdf * (1 - pooled_cdf)

    # Particles do not cross between modes, so only the reference's sampling error applies.
    is_separator = (expected_cdf[2:] - expected_cdf[:-2] < _MAX_SEPARATOR_MASS) & (
        (expected_cdf[1:-1] - 0.5).abs() < 0.5 - _MODE_MASS_TOLERANCE
    )
    if error := _find_significant_difference(
        cdf_errors[1:-1] * is_separator,
        cdf_variances[1:-1] * expected.mean_variance,
        _MODE_MASS_TOLERANCE,
    ):
        return f"the probability of a mode differs by {abs(error):.2f}"
    mean_errors = (actual.mean - expected.mean) / expected.sd
    mean_variances = variance_ratio * actual.mean_variance + expected.mean_variance
    if error := _find_significant_difference(mean_errors, mean_variances, _MEAN_TOLERANCE):
        return f"a mean differs by {abs(error):.2g} standard deviations"
    log_sd_variances = variance_ratio * actual.log_sd_variance + expected.log_sd_variance
    log_sd_errors = (actual.sd / expected.sd).log()
    if error := _find_significant_difference(log_sd_errors, log_sd_variances, _LOG_SD_TOLERANCE):
        return f"a standard deviation differs by a factor of {math.exp(error):.2g}"
    inverse_size = actual.mean_variance + expected.mean_variance
    if error := _find_significant_difference(
        cdf_errors, cdf_variances * inverse_size, _CDF_TOLERANCE
    ):
        return f"a cumulative probability differs by {abs(error):.2f}"
    return None
