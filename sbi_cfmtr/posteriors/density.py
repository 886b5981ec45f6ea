"""Conversion of a density of z to a density of θ."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..flow.density import Flow
from ..priors import Normalizer


def compute_theta_log_prob(
    log_prob: Callable[[Tensor], Tensor], normalizer: Normalizer, theta: Tensor
) -> Tensor:
    """Compute the log density of `theta` from `log_prob` of z: (..., D) -> (...).

    It is -inf outside the prior's support.

    Raises:
        ValueError: If `theta` contains NaN.
    """
    if theta.isnan().any():
        raise ValueError("theta contains NaN.")
    is_in_support = normalizer.is_in_support(theta)
    z = normalizer.to_normal(theta.where(is_in_support[..., None], 0))
    return (log_prob(z) - normalizer.compute_log_jacobian(z)).where(is_in_support, -torch.inf)


def compute_flow_log_prob(flow: Flow, theta: Tensor) -> Tensor:
    """Compute log q(θ | set) with no leakage correction: (B, M, D) -> (B, M)."""
    estimator = flow.estimator
    theta = theta.to(estimator.device, estimator.theta_dtype)
    return compute_theta_log_prob(flow.log_prob, estimator.normalizer, theta)
