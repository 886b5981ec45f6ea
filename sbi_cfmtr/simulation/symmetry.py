"""A distribution-free test of paired simulations."""

import torch
from torch import Tensor

#: Under the null hypothesis, one statistic exceeds this with probability below 2 exp(-18) = 3e-8.
_THRESHOLD = 6.0
_MAX_PARAMETER_COUNT = 16


def detect_asymmetry(differences: Tensor, theta: Tensor) -> bool:
    r"""Test whether paired differences are symmetric about zero, given θ.

    By Hoeffding's inequality, :math:`t = \sum_i d_i / \sqrt{\sum_i d_i^2}` of independent
    symmetric terms satisfies :math:`P(|t| > a) \le 2 e^{-a^2 / 2}` at any sample size. Each
    difference is also weighted by each parameter's centered rank, to detect effects whose sign
    depends on θ.

    Args:
        differences: K statistics of each of B pairs, (B, K). NaN counts as zero.
        theta: The parameters of each pair, (B, D).
    """
    differences = differences.double().nan_to_num(0.0, 0.0, 0.0)
    ranks = theta[:, :_MAX_PARAMETER_COUNT].argsort(0).argsort(0).double()
    weights = torch.cat([torch.ones_like(ranks[:, :1]), ranks - ranks.mean(0)], 1)
    statistics = weights.T @ differences / (weights.square().T @ differences.square()).sqrt()
    return bool((statistics.abs() > _THRESHOLD).any())
