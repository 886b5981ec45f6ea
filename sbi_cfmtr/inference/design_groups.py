"""The groups of rounds that can be pooled, because their designs have one distribution given θ."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..numerics.resolution import compute_median_and_spread
from ..numerics.statistics import compute_effective_size
from ..training.batches import sample_indices
from ..training.parts import SetPart

_P_VALUE = 1e-5
#: The frequencies of the random features, in units of each column's spread.
_FREQUENCIES = torch.logspace(-0.5, 1.5, 16, dtype=torch.float64)
_MIN_EFFECTIVE_SIZE = 50
#: The fraction of a difference that may remain, if it is to be attributed to θ.
_MAX_REMAINING_FRACTION = 0.5
_RESAMPLE_COUNT = 10_000

#: Maps a round index and (B, D) θ to log(proposal / prior) up to a constant, (B,).
type LogRatio = Callable[[int, Tensor], Tensor]


def label_design_groups(
    parts: Sequence[SetPart], design_column_count: int, compute_log_ratio: LogRatio
) -> list[int]:
    """Label each part with the index of the first part whose designs have its distribution."""
    sets = Sets.concatenate([part.sets for part in parts]).to("cpu")
    summaries = _summarize_designs(sets, design_column_count).split(
        [len(part.sets) for part in parts]
    )

    def have_same_designs(first: int, second: int) -> bool:
        test = stats.ks_2samp(summaries[first], summaries[second], method="asymp")
        is_different = test.pvalue < _P_VALUE
        if not is_different.any():
            return True
        # A design that depends on θ, such as a count of events, differs with the proposal alone.
        theta = parts[first].theta
        log_weights = compute_log_ratio(parts[second].round_index, theta)
        log_weights = log_weights - compute_log_ratio(parts[first].round_index, theta)
        limits = np.where(is_different, _MAX_REMAINING_FRACTION * test.statistic, math.inf)
        return _matches_when_weighted(summaries[first], log_weights, summaries[second], limits)

    labels: list[int] = []
    for index in range(len(parts)):
        matches = (label for label in sorted(set(labels)) if have_same_designs(label, index))
        labels.append(next(matches, index))
    return labels


def _matches_when_weighted(
    sample: Tensor, log_weights: Tensor, other_sample: Tensor, max_distances: np.ndarray
) -> bool:
    """Return whether all Kolmogorov-Smirnov distances are small and insignificant."""
    size = compute_effective_size(log_weights)
    if size < _MIN_EFFECTIVE_SIZE:
        return False
    indices = sample_indices(len(sample), log_weights.softmax(0), _RESAMPLE_COUNT, RandomStream(0))
    distances = stats.ks_2samp(sample[indices], other_sample, method="asymp").statistic
    critical_distance = stats.kstwobign.isf(_P_VALUE) * math.sqrt(1 / size + 1 / len(other_sample))
    return bool((distances < np.minimum(max_distances, critical_distance)).all())


def _summarize_designs(sets: Sets, design_column_count: int) -> Tensor:
    """Return each set's row count, and statistics of its designs and missing cells, (B, K).

    The means of random Fourier features distinguish any two distributions of rows.
    """
    design, measured = sets.rows.double().tensor_split([design_column_count], 1)
    if design_column_count:
        median, spread = compute_median_and_spread(design)
        design = ((design - median) / spread.where(spread > 0, 1.0)).asinh()
    cells = torch.cat([design, measured.isnan().double()], 1)
    generator = RandomStream(0).generator
    directions = torch.randn(cells.shape[1], len(_FREQUENCIES), generator=generator).double()
    features = (cells @ (directions * _FREQUENCIES) + torch.arange(len(_FREQUENCIES))).cos()
    statistics = [
        columns.new_zeros(len(sets), columns.shape[1]).scatter_reduce(
            0, sets.set_indices[:, None].expand_as(columns), columns, reduction, include_self=False
        )
        for columns, reduction in ((features, "mean"), (design, "amin"), (design, "amax"))
    ]
    # The rounding removes the effect of the order of the rows on their sum.
    return torch.cat([sets.row_counts[:, None], *statistics], 1).float()
