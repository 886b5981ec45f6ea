"""Rejection sampling of points at which the likelihood is positive."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..sampling.target import Target

_MAX_ROUNDS = 20


def sample_feasible_points(
    target: Target, count: int, transform: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Draw standard normal points, apply any `transform`, and reject those where the model fails.

    Returns:
        The points, (count, D), and their finite log likelihood, (count,).

    Raises:
        ValueError: If `_MAX_ROUNDS` rounds of `count` draws give too few points.
    """
    points = []
    log_likelihoods = []
    feasible_count = 0
    for _ in range(_MAX_ROUNDS):
        z = torch.randn(count, target.dim, generator=target.stream.generator).double()
        if transform is not None:
            z = transform(z)
        log_likelihood = target.compute_log_likelihood(z)
        is_feasible = log_likelihood.isfinite()
        points.append(z[is_feasible])
        log_likelihoods.append(log_likelihood[is_feasible])
        feasible_count += int(is_feasible.sum())
        if feasible_count >= count:
            return torch.cat(points)[:count], torch.cat(log_likelihoods)[:count]
    raise ValueError(
        "The likelihood is zero at nearly every parameter vector: it is positive at "
        f"{feasible_count} of {_MAX_ROUNDS * count:,} draws. The model fails, or cannot have "
        "produced x_o. Check the units and the noise model."
    )
