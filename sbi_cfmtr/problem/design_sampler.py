"""Random designs of a task, from a function, from a table, or empty for i.i.d. rows."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from .design_patterns import (
    DISTINCT_PATTERNS,
    REPLICATE_PATTERNS,
    Pattern,
    find_varying_columns,
    sample_subsets,
    select_random,
)
from .design_source import DesignSource, raise_missing_design

_PROBE_ROW_COUNT = 2048
_MIN_POOL_SIZE = 64
#: A pool has this many times the rows of the largest set, so that it contains narrow windows.
_POOL_DENSITY = 4
_MAX_EXTRA_ROW_COUNT = 512
_RANGE_PROBE_ROW_COUNT = 1 << 17
#: The largest ratio of a pool's design range to that of the largest set.
_MAX_RANGE_RATIO = 1.2
#: Training row counts are uniform up to this value and log-uniform beyond, because information
#: grows logarithmically.
_MAX_UNIFORM_ROW_COUNT = 8
#: The fraction of directly simulated training sets whose rows are selected from a pool.
_PATTERN_FRACTION = 0.5
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class DesignSampler:
    """The distribution of a set's design and row count.

    Attributes:
        source: A validated function `(B, N) -> (B, N, E)`, an (M, E) table, or None.
        min_row_count: The minimum number of rows in a set.
        max_row_count: The maximum number of rows in a set.
        is_stochastic: Whether the task has a `simulator` instead of `forward`.
    """

    source: DesignSource
    min_row_count: int
    max_row_count: int
    _: KW_ONLY
    is_stochastic: bool

    @property
    def is_missing(self) -> bool:
        """Whether the task names design columns but has no `design`, so that sampling raises."""
        return self.source is raise_missing_design

    def sample(self, set_count: int, row_count: int, stream: RandomStream) -> Tensor:
        """Sample designs, (set_count, row_count, E).

        A simulator receives the rows of a table in the table's order, as it may depend on that.
        """
        if self.source is None:
            return torch.empty(set_count, row_count, 0)
        if isinstance(self.source, Tensor):
            indices = sample_subsets(set_count, len(self.source), row_count, stream)
            return self.source[indices.sort().values if self.is_stochastic else indices]
        with stream.as_global():
            return self.source(set_count, row_count)

    def sample_probe(self, row_count: int, stream: RandomStream) -> Tensor:
        """Sample enough designs, (B, row_count, E), to estimate the statistics of each column."""
        return self.sample(max(2, _PROBE_ROW_COUNT // row_count), row_count, stream)

    @cached_property
    def pool_size(self) -> int:
        """The number of rows in a pool, from which training selects the rows of sets."""
        max_row_count = self.max_row_count
        if self.source is None:
            return max_row_count
        dense_size = min(_POOL_DENSITY * max_row_count, max_row_count + _MAX_EXTRA_ROW_COUNT)
        dense_size = max(dense_size, _MIN_POOL_SIZE)
        if isinstance(self.source, Tensor):
            # Only the complete table contains every sequence of consecutive rows.
            max_table_size = max(dense_size, min(_POOL_DENSITY * dense_size, _MAX_EXTRA_ROW_COUNT))
            return len(self.source) if len(self.source) <= max_table_size else dense_size
        is_deterministic = torch.equal(*self.sample(2, max_row_count, RandomStream(0)))
        if is_deterministic:
            # A finer grid than necessary would make the task's grid rare in training.
            dense_size = max(max_row_count, _MIN_POOL_SIZE)
        try:
            pool_range = self._estimate_column_ranges(dense_size)
        except Exception:  # A design function need not support more than `max_row_count` rows.
            return max_row_count
        # The range of designs such as daily visits grows with the row count.
        max_range = _MAX_RANGE_RATIO * self._estimate_column_ranges(max_row_count)
        return max_row_count if (pool_range > max_range).any() else dense_size

    def _estimate_column_ranges(self, row_count: int) -> Tensor:
        """Return the distance from the 5% to the 95% quantile of each column, (E,)."""
        set_count = max(2, _RANGE_PROBE_ROW_COUNT // row_count)
        rows = self.sample(set_count, row_count, RandomStream(0)).flatten(0, 1)
        return rows.quantile(0.95, 0) - rows.quantile(0.05, 0)

    @cached_property
    def varying_columns(self) -> Tensor:
        """The indices of the design columns that can differ between the rows of a set."""
        return find_varying_columns(self.sample_probe(self.pool_size, RandomStream(0))).cpu()

    @cached_property
    def _row_count_cdf(self) -> Tensor:
        row_counts = torch.arange(self.min_row_count, self.max_row_count + 1)
        weights = 1 / row_counts.clamp(min=_MAX_UNIFORM_ROW_COUNT).double()
        return weights.cumsum(0) / weights.sum()

    @property
    def mean_row_count(self) -> float:
        """The mean number of rows in a training set."""
        return self.min_row_count + float((1 - self._row_count_cdf).sum())

    def get_row_count(self, index: int, offset: float = 0.5) -> int:
        """Return element `index` of a low-discrepancy sequence of training row counts."""
        quantile = (offset + index * _INVERSE_GOLDEN_RATIO) % 1
        return self.min_row_count + int(torch.searchsorted(self._row_count_cdf, quantile))

    def list_patterns(self, *, replicates: bool) -> tuple[Pattern, ...]:
        """Return the patterns that apply to this design, with or without `replicates`."""
        if not len(self.varying_columns):
            return ()
        return DISTINCT_PATTERNS + (REPLICATE_PATTERNS if replicates else ())

    def select_rows(
        self, pools: Tensor, pattern: Pattern, row_count: int, stream: RandomStream
    ) -> Tensor:
        """Return the (B, row_count) indices that `pattern` selects, in the order of `pools`."""
        return pattern(pools[..., self.varying_columns], row_count, stream).sort().values

    def sample_training_sets(
        self, set_count: int, group_count: int, stream: RandomStream, *, replicates: bool
    ) -> tuple[Tensor, Tensor]:
        """Sample the designs of sets that are simulated directly, rather than as pools.

        Args:
            set_count: The number of sets, B.
            group_count: The maximum number of groups of consecutive sets. A group has one row
                count, so that it needs only one call of the simulator.
            stream: The source of random numbers.
            replicates: Whether a design may repeat a row.

        Returns:
            The NaN-padded designs, (B, N, E), and their row counts, (B,).
        """
        offset = float(torch.rand((), generator=stream.generator))
        groups = torch.arange(set_count).tensor_split(min(group_count, set_count))
        designs = []
        row_counts = torch.empty(set_count, dtype=torch.int64)
        for index, group in enumerate(groups):
            row_count = self.get_row_count(index, offset)
            row_counts[group] = row_count
            design = self._sample_mixture(len(group), row_count, stream, replicates=replicates)
            designs.append(self._pad_rows(design))
        return torch.cat(designs), row_counts

    def _sample_mixture(
        self, set_count: int, row_count: int, stream: RandomStream, *, replicates: bool
    ) -> Tensor:
        """Sample designs, and replace `_PATTERN_FRACTION` of them by selections from pools."""
        designs = self.sample(set_count, row_count, stream)
        patterns = self.list_patterns(replicates=replicates)
        if not patterns or self.pool_size == self.min_row_count:
            return designs
        patterns = (*patterns, select_random)
        designs = designs.clone()  # The design function may return a view of a tensor it keeps.
        uniform = torch.rand(set_count, generator=stream.generator)
        pattern_indices = (uniform * len(patterns) / _PATTERN_FRACTION).long()
        for index, pattern in enumerate(patterns):
            is_selected = pattern_indices == index
            if selected_count := int(is_selected.sum()):
                pools = self.sample(selected_count, self.pool_size, stream)
                row_indices = self.select_rows(pools, pattern, row_count, stream)
                designs[is_selected] = pools.take_along_dim(row_indices[..., None], 1)
        return designs

    def _pad_rows(self, x: Tensor) -> Tensor:
        padding = (0, 0, 0, self.max_row_count - x.shape[1])
        return torch.nn.functional.pad(x, padding, value=math.nan)

    def _sample_row_counts(self, set_count: int, stream: RandomStream) -> Tensor:
        return torch.randint(
            self.min_row_count, self.max_row_count + 1, (set_count,), generator=stream.generator
        )

    def simulate_sets(
        self, simulate: Callable[[Tensor, Tensor], Tensor], theta: Tensor, stream: RandomStream
    ) -> Tensor:
        """Return one NaN-padded set with a random row count and design for each θ, (B, N, F).

        A simulator is called at each set's row count, since its values may depend on all rows.
        """

        def simulate_group(group: Tensor, row_count: int) -> Tensor:
            design = self.sample(len(group), row_count, stream)
            with stream.as_global():
                return simulate(group, design)

        if not self.is_stochastic:
            return self.subsample_rows(simulate_group(theta, self.max_row_count), stream)
        row_counts, order = self._sample_row_counts(len(theta), stream).sort(stable=True)
        row_counts, set_counts = row_counts.unique_consecutive(return_counts=True)
        groups = theta[order.to(theta.device)].split(set_counts.tolist())
        sets = [
            self._pad_rows(simulate_group(group, row_count))
            for group, row_count in zip(groups, row_counts.tolist(), strict=True)
        ]
        return torch.cat(sets)[order.argsort().to(theta.device)]

    def subsample_rows(self, x: Tensor, stream: RandomStream) -> Tensor:
        """Return a random number of random rows of each (B, P, F) pool, padded with NaN."""
        indices = sample_subsets(len(x), x.shape[1], self.max_row_count, stream, x.device)
        row_counts = self._sample_row_counts(len(x), stream)
        is_padding = torch.arange(self.max_row_count) >= row_counts[:, None]
        x = x.take_along_dim(indices[..., None], 1)
        return x.masked_fill(is_padding[..., None].to(x.device), torch.nan)
