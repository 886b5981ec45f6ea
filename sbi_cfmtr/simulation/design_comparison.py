"""Detection of an edit to a task's design, from the quantiles of random designs."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..problem.inverse_problem import InverseProblem
from .generators import seed_all_generators

_QUANTILE_COUNT = 5
_MAX_COLUMN_COUNT = 64
_MIN_SET_COUNT = 32
_MAX_SET_COUNT = 512
_MAX_ROW_COUNT = 1 << 17
_SIGNIFICANCE_LEVEL = 1e-8
_ROUNDING_SPACINGS = 8


def compute_design_quantiles(designs: Tensor) -> Tensor:
    """Return the extremes and quartiles of each column of (B, N, E) designs, (B, 5, E)."""
    ranks = torch.linspace(0, designs.shape[1] - 1, _QUANTILE_COUNT).round().long()
    return designs[..., :_MAX_COLUMN_COUNT].cpu().sort(1).values[:, ranks]


def sample_design_quantiles(task: InverseProblem, row_count: int) -> Tensor:
    """Return the quantiles of a fixed sample of the task's designs."""
    set_count = min(max(_MAX_ROW_COUNT // row_count, _MIN_SET_COUNT), _MAX_SET_COUNT)
    with seed_all_generators(0, task):
        return compute_design_quantiles(task.sample_design(set_count, row_count))


def has_design_changed(task: InverseProblem, stored_quantiles: Tensor, row_count: int) -> bool:
    """Test whether designs of `row_count` rows no longer have the stored distribution.

    Each quantile gets two one-sided Kolmogorov-Smirnov tests, which allow for rounding. A design
    function that draws other random numbers from the same distribution is not a change.
    """
    try:
        quantiles = sample_design_quantiles(task, row_count)
    except Exception:  # The original design function supported `row_count` rows.
        return True
    if not quantiles.numel():
        return False
    epsilon = max(torch.finfo(quantiles.dtype).eps, torch.finfo(stored_quantiles.dtype).eps)
    stored = stored_quantiles.flatten(1).double().numpy()
    current = quantiles.flatten(1).double().numpy()
    margin = _ROUNDING_SPACINGS * epsilon * np.abs(stored).max(0)
    results = [
        stats.ks_2samp(stored, current + shift, alternative=alternative, method="asymp")
        for shift, alternative in [(margin, "less"), (-margin, "greater")]
    ]
    return any(result.pvalue.min() < _SIGNIFICANCE_LEVEL for result in results)
