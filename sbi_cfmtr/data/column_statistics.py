"""Statistics of the columns of many rows, estimated from a fixed subsample."""

import torch
from torch import Tensor

_MIN_SAMPLE_ROW_COUNT = 256
_MAX_SAMPLE_ROW_COUNT = 50_000
_MAX_SAMPLE_CELL_COUNT = 1 << 22
_MAGNITUDE_QUANTILE = 0.01


def subsample_rows(rows: Tensor) -> Tensor:
    """Select enough of the (M, F) `rows` to estimate quantiles, with a fixed seed.

    The result is float64, with NaN for each cell that is not finite.
    """
    row_limit = max(_MIN_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT // rows.shape[1])
    row_count = min(len(rows), _MAX_SAMPLE_ROW_COUNT, row_limit)
    indices = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:row_count]
    sample = rows[indices.to(rows.device)].double()
    return sample.where(sample.isfinite(), torch.nan)


def compute_asinh_scale(rows: Tensor) -> Tensor:
    """Compute the scale s of asinh(x / s) for each column of (M, F) `rows`, as float32 (F,).

    The transform is linear below s and logarithmic above it. s is the 1% quantile of the nonzero
    magnitudes. For a column with both signs, such as one with additive noise around zero, it is
    at least the smaller of the two signs' median magnitudes.
    """
    sample = subsample_rows(rows)
    magnitudes = sample.abs().where(sample != 0, torch.nan)
    quantile = magnitudes.nanquantile(_MAGNITUDE_QUANTILE, dim=0).nan_to_num(1.0)
    noise_scale = _compute_positive_median(-sample).minimum(_compute_positive_median(sample))
    return quantile.maximum(noise_scale).float()


def _compute_positive_median(sample: Tensor) -> Tensor:
    """Compute the median of each column's positive values, or 0 if it has none."""
    return sample.where(sample > 0, torch.nan).nanmedian(0).values.nan_to_num(0.0)
