"""Elementary densities and statistics of weights."""

import math

import torch
from torch import Tensor


def compute_standard_log_prob(z: Tensor) -> Tensor:
    """Compute the log density of a standard normal: (..., D) -> (...)."""
    return -0.5 * (z.square().sum(-1) + z.shape[-1] * math.log(2 * math.pi))


def compute_student_log_normalizer(degrees_of_freedom: float, dim: int) -> float:
    """Compute the log density at 0 of a standard Student-t distribution in `dim` dimensions."""
    return (
        math.lgamma((degrees_of_freedom + dim) / 2)
        - math.lgamma(degrees_of_freedom / 2)
        - dim / 2 * math.log(degrees_of_freedom * math.pi)
    )


def compute_log_mean(log_values: Tensor) -> Tensor:
    """Compute the log of the mean of exp(`log_values`): (..., M) -> (...)."""
    return log_values.logsumexp(-1) - math.log(log_values.shape[-1])


def compute_effective_size(log_weights: Tensor) -> float:
    """Compute Kish's effective sample size of (M,) `log_weights`.

    For shape (R, M), the result is the mean over the R rows. It is 0 if all weights are 0.
    """
    return float((1 / log_weights.softmax(-1).square().sum(-1)).nan_to_num(0.0).mean())


def compute_normal_scores(values: Tensor) -> Tensor:
    """Map each column of (..., C) `values` to normal quantiles by its midranks, keeping NaN."""
    columns = values.flatten(0, -2).T.contiguous()
    is_missing = columns.isnan()
    columns = columns.masked_fill(is_missing, torch.inf)
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    scores = torch.special.ndtri(ranks.to(values) / (2 * (~is_missing).sum(1, keepdim=True)))
    return scores.masked_fill(is_missing, torch.nan).T.reshape(values.shape)
