"""Convergence diagnostics of independent chains."""

import torch
from torch import Tensor


def compute_split_r_hat(draws: Tensor) -> Tensor:
    """Compute R-hat from the means and variances of the chains' halves: (T, C, ...) -> (...).

    Unlike ArviZ's rank-normalized version, it is vectorized over the trailing axes.
    """
    length = len(draws) // 2
    halves = (draws[:length], draws[-length:])
    within = torch.cat([half.var(0) for half in halves]).mean(0)
    between = torch.cat([half.mean(0) for half in halves]).var(0)
    return ((length - 1) / length + between / within).sqrt().nan_to_num(torch.inf, torch.inf)


def compute_rank_diagnostics(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rank-normalized R-hat and bulk effective sample size: (T, C, P) -> (P,) each."""
    from arviz_stats.base import array_stats  # Slow to import.

    array = draws.numpy()
    r_hat = array_stats.rhat(array, chain_axis=1, draw_axis=0)
    ess = array_stats.ess(array, chain_axis=1, draw_axis=0)
    return torch.as_tensor(r_hat).nan_to_num(torch.inf), torch.as_tensor(ess).nan_to_num(0.0)
