"""The robust loss of the residuals log π - log q, for a posterior π and a map's density q."""

from torch import Tensor

#: Beyond this many nats, the loss of a residual is linear and not quadratic.
_HUBER_DELTA = 2.0
#: Centered residuals are clamped to this magnitude, in nats.
_MAX_DEVIATION = 30.0


def center_residuals(residuals: Tensor) -> Tensor:
    """Subtract the median, and clamp. Points where the model fails get the lower bound."""
    finite = residuals[residuals.isfinite()]
    median = finite.median() if len(finite) else 0.0
    return (residuals - median).nan_to_num(-_MAX_DEVIATION).clamp(-_MAX_DEVIATION, _MAX_DEVIATION)


def compute_huber_weights(deviations: Tensor) -> Tensor:
    """Compute the weights with which least squares has the gradient of the pseudo-Huber loss."""
    return (1 + (deviations / _HUBER_DELTA).square()).rsqrt()


def compute_huber_loss(residuals: Tensor) -> float:
    """Compute the pseudo-Huber loss, which is half the variance of small `residuals`."""
    deviations = center_residuals(residuals)
    weights = compute_huber_weights(deviations)
    deviations = deviations - (weights * deviations).sum() / weights.sum()
    return float((1 / compute_huber_weights(deviations) - 1).mean()) * _HUBER_DELTA**2
