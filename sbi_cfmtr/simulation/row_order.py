"""Detection of simulators whose row order contains information that a set would lose."""

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..problem.design_patterns import sample_subsets
from ..problem.inverse_problem import InverseProblem
from .results import SimulationBatch
from .symmetry import detect_asymmetry

_MAX_SET_COUNT = 4000
_MAX_ROW_COUNT = 128
_MAX_COLUMN_COUNT = 8
_MAX_LAG = 12
_MAX_POSITION_COUNT = 32


def check_row_exchangeability(task: InverseProblem, batch: SimulationBatch) -> None:
    """Check that a simulator does not return a series unless a design column orders its rows.

    Statistics of the simulated sets are compared with those of shuffled copies, so the test
    needs no further solve. It needs about 100 sets to detect a series.

    Raises:
        ValueError: If the rows are not exchangeable.
    """
    if task.has_likelihood or len(task.design_sampler.varying_columns):
        return
    indices = batch.valid_indices
    indices = indices[:: len(indices) // _MAX_SET_COUNT + 1]
    if not len(indices) or batch.values.shape[1] == 1:
        return
    theta = batch.theta[indices].cpu()
    values = batch.values[indices, :_MAX_ROW_COUNT, :_MAX_COLUMN_COUNT].cpu()
    increments = values.diff(dim=1).flatten(0, 1)
    is_monotonic = (increments > 0).any(0) != (increments < 0).any(0)
    if is_monotonic.any():  # Sorting by a monotonic column recovers the order.
        return
    set_count, row_count, _ = values.shape
    permutations = sample_subsets(set_count, row_count, row_count, RandomStream(0))
    shuffled = values.take_along_dim(permutations[..., None], 1)
    padding_last_order = shuffled[..., :1].isnan().byte().argsort(dim=1, stable=True)
    shuffled = shuffled.take_along_dim(padding_last_order, 1)
    differences = _compute_order_statistics(values) - _compute_order_statistics(shuffled)
    # Rounding depends on the order of summation, so it need not be symmetric.
    if detect_asymmetry(differences.round(decimals=8), theta):
        raise ValueError(
            "The rows that `simulator` returns depend on their order, as in a time series, but no "
            "design column distinguishes them, so a set would lose that order. Add a time column, "
            "such as `design=lambda sets, rows: torch.arange(rows).expand(sets, rows)`, and "
            "include it in the observed data."
        )


def _compute_order_statistics(values: Tensor) -> Tensor:
    """Return trends, autocorrelations and leading values of (B, N, V) NaN-padded sets, (B, K)."""
    values = values.double()
    deviations = values - values.nanmean(1, keepdim=True)
    standardized = (deviations / deviations.square().nanmean(1, keepdim=True).sqrt()).tanh()
    magnitudes = standardized.abs() - standardized.abs().nanmean(1, keepdim=True)
    series = torch.cat([standardized, magnitudes], 2).nan_to_num(0.0)
    row_count = series.shape[1]
    statistics = [series.cumsum(1).sum(1) / row_count]
    for lag in range(1, min(_MAX_LAG + 1, row_count)):
        statistics.append((series[:, lag:] * series[:, :-lag]).sum(1))
    statistics.append((series[:, 1:].mT @ series[:, :-1]).flatten(1))
    row_counts = values[..., :1].isfinite().sum(1)
    scores = (torch.cat(statistics, 1) / row_counts.sqrt()).tanh()
    return torch.cat([scores, scores.abs(), series[:, :_MAX_POSITION_COUNT].flatten(1)], 1)
