"""Summary statistics of draws that may contain NaN and infinite values."""

import torch
from torch import Tensor

ESTIMATE_COLUMNS = ("mean", "sd", "q05", "median", "q95")
#: The levels of the last three of `ESTIMATE_COLUMNS`.
ESTIMATE_QUANTILES = (0.05, 0.5, 0.95)
#: Limits the memory of `nanquantile`, and its input to the size that torch accepts.
_COLUMNS_PER_CHUNK = 1024


def compute_statistics(draws: Tensor) -> Tensor:
    """Compute the values of `ESTIMATE_COLUMNS` in float64: (M, ...) -> (..., 5).

    NaN draws are omitted. Infinite draws keep their ranks in the quantiles, and make the mean
    infinite or NaN, and the sd NaN.
    """
    if not draws.numel():
        return torch.empty(*draws.shape[1:], len(ESTIMATE_COLUMNS), dtype=torch.float64)
    chunks = draws.reshape(len(draws), -1).split(_COLUMNS_PER_CHUNK, 1)
    statistics = torch.cat([_compute_column_statistics(chunk.double()) for chunk in chunks])
    return statistics.unflatten(0, draws.shape[1:])


def compute_quantiles(draws: Tensor) -> Tensor:
    """Compute the quantiles of `compute_statistics`: (M, ...) -> (3, ...)."""
    return select_quantiles(compute_statistics(draws))


def select_quantiles(statistics: Tensor) -> Tensor:
    """Return the quantiles in a result of `compute_statistics`: (..., 5) -> (3, ...)."""
    return statistics[..., -len(ESTIMATE_QUANTILES) :].movedim(-1, 0)


def _compute_column_statistics(draws: Tensor) -> Tensor:
    levels = draws.new_tensor(ESTIMATE_QUANTILES)
    quantiles = draws.nanquantile(levels, 0)
    if draws.isinf().any():  # Interpolation with an infinite value may give NaN.
        nearest = draws.nanquantile(levels, 0, interpolation="nearest")
        quantiles = quantiles.where(quantiles.isfinite(), nearest)
    # Centering on one of the draws gives a constant column an exact mean, and an sd of 0.
    center = draws.nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)
    mean = center + (draws - center).nanmean(0)
    count = (~draws.isnan()).sum(0)
    variance = (draws - mean).square().nanmean(0) * count / (count - 1)
    sd = variance.sqrt().where(mean.isfinite(), torch.nan)
    return torch.stack([mean, sd, *quantiles], 1)
