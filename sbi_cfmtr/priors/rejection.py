"""Rejection of draws that fall in a zero-density region within the prior's bounds."""

from collections.abc import Callable

import torch
from torch import Tensor

from .normalizer import Normalizer

_MAX_ROUND_COUNT = 1000


def sample_in_support(normalizer: Normalizer, sample_round: Callable[[int], Tensor]) -> Tensor:
    """Draw θ until all draws lie in the prior's support. If that is a box, one round suffices.

    Args:
        normalizer: The normalizer of the prior.
        sample_round: Given the index of a round, it returns new draws, (sets, draws, D).

    Returns:
        Draws of the shape of one round.

    Raises:
        ValueError: If too few draws lie in the support.
    """
    draws = sample_round(0)
    if not normalizer.has_zero_density_region:
        return draws
    draw_count = draws.shape[1]
    for round_index in range(1, _MAX_ROUND_COUNT):
        is_outside = ~normalizer.is_in_support(draws)
        order = is_outside.argsort(dim=1, stable=True)[:, :draw_count]
        draws = draws.take_along_dim(order[..., None], 1)
        if not is_outside.gather(1, order).any():
            return draws
        draws = torch.cat([draws, sample_round(round_index)], 1)
    raise ValueError(
        f"Fewer than 1 in {_MAX_ROUND_COUNT} draws lie in the prior's support. Train for longer, "
        "or choose parameters whose support is a box."
    )
