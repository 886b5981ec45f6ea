"""Sets of measurements with different row counts, stored without padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import torch
from torch import Tensor

from ..numerics.resolution import is_float32_exact

MAX_ROWS = 100_000
# The hash of a row is the sum of its cells' bit patterns, each weighted by a pseudorandom integer.
_HASH_MULTIPLIER = 48271
_HASH_MODULUS = 65521
#: The value that is hashed for NaN, whose bit pattern is not unique.
_NAN_HASH_VALUE = 0.123


@dataclass(frozen=True)
class Sets:
    """B sets of rows, concatenated without padding.

    Attributes:
        rows: The rows of all sets, one set after another, (total, F).
        row_counts: The number of rows in each set, (B,).
        input_row_indices: The index that each row had in the user's input, (total,).
        labels: The name of each set in error messages. If empty, sets are named by index.
    """

    rows: Tensor
    row_counts: Tensor
    input_row_indices: Tensor
    labels: tuple[str, ...] = ()

    @classmethod
    def from_padded(cls, x: Tensor) -> "Sets":
        """Create sets from a (B, N, F) tensor in which rows of NaN are padding."""
        row_mask = ~x.isnan().all(-1)
        return cls(x[row_mask], row_mask.sum(1), row_mask.nonzero()[:, 1])

    @classmethod
    def concatenate(cls, parts: Sequence["Sets"]) -> "Sets":
        """Join the sets of all `parts` in order, without their labels."""
        return cls(
            torch.cat([part.rows for part in parts]),
            torch.cat([part.row_counts for part in parts]),
            torch.cat([part.input_row_indices for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.row_counts)

    def get_label(self, index: int) -> str:
        """Return the name of the set at `index` for error messages."""
        return self.labels[index] if self.labels else f"Set {index}"

    @cached_property
    def row_offsets(self) -> Tensor:
        """The index in `rows` of each set's first row, (B,)."""
        return self.row_counts.cumsum(0) - self.row_counts

    @cached_property
    def set_indices(self) -> Tensor:
        """The index of the set that contains each row, (total,)."""
        return torch.repeat_interleave(self.row_counts)

    def to(self, device: str | torch.device) -> "Sets":
        """Return the sets on `device`."""
        return Sets(
            self.rows.to(device),
            self.row_counts.to(device),
            self.input_row_indices.to(device),
            self.labels,
        )

    def flag_sets(self, row_flags: Tensor) -> Tensor:
        """Flag the sets that contain a flagged row: (total,) -> (B,)."""
        return self._count_rows(row_flags) > 0

    def _count_rows(self, row_mask: Tensor) -> Tensor:
        return torch.bincount(self.set_indices[row_mask], minlength=len(self))

    def has_common_length(self) -> bool:
        """Return whether about 75% or more of the nonempty sets share the maximum row count.

        This holds for time series of one length above 1, even if a few of them are truncated.
        """
        row_counts = self.row_counts[self.row_counts > 0]
        if len(row_counts) == 0:
            return False
        lower_quartile = int(row_counts.sort().values[len(row_counts) // 4])
        return lower_quartile == int(row_counts.max()) > 1

    def is_equal_to(self, rows: Tensor) -> bool:
        """Return whether every set consists of the (N, F) `rows`, in any order.

        If either side contains only float32 values, the other is rounded to float32 first.
        """
        if (self.row_counts != len(rows)).any():
            return False
        is_float32 = is_float32_exact(self.rows).all() or is_float32_exact(rows).all()
        dtype = torch.float32 if is_float32 else torch.float64
        actual = sort_rows(self.to_padded().to(dtype))
        expected = sort_rows(rows[None].to(actual))
        return torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True)

    def select_rows(self, mask: Tensor) -> "Sets":
        """Return all sets, with only the rows where `mask`, (total,), is True."""
        row_counts = self._count_rows(mask)
        return Sets(self.rows[mask], row_counts, self.input_row_indices[mask], self.labels)

    def select_sets(self, mask: Tensor) -> "Sets":
        """Return the sets where `mask`, (B,), is True."""
        row_mask = mask[self.set_indices]
        labels = tuple(compress(self.labels, mask.tolist())) if self.labels else ()
        return Sets(
            self.rows[row_mask], self.row_counts[mask], self.input_row_indices[row_mask], labels
        )

    def split(self) -> list["Sets"]:
        """Return each set separately, with its label."""
        sizes = self.row_counts.tolist()
        parts = zip(self.rows.split(sizes), self.input_row_indices.split(sizes), strict=True)
        # Pickling a view would copy the rows of all sets.
        return [
            Sets(rows.clone(), self.row_counts[[index]], indices.clone(), (self.get_label(index),))
            for index, (rows, indices) in enumerate(parts)
        ]

    def to_padded(self, indices: Tensor | None = None, row_count: int | None = None) -> Tensor:
        """Return sets as a (B, N, F) tensor, padded with rows of NaN.

        Args:
            indices: The sets to return. None selects all.
            row_count: N. None uses the largest row count of the selected sets.
        """
        selection = slice(None) if indices is None else indices
        row_counts = self.row_counts[selection, None]
        index_in_set = torch.arange(row_count or int(row_counts.max()), device=row_counts.device)
        row_indices = (self.row_offsets[selection, None] + index_in_set).clamp(
            max=len(self.rows) - 1
        )
        return self.rows[row_indices].masked_fill(
            (index_in_set >= row_counts)[..., None], torch.nan
        )

    def batch_by_row_count(
        self, max_row_count: int, max_set_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the indices and the (B, N, F) rows of batches of sets with equal row counts.

        A batch has at most `max_set_count` sets and, unless it is a single set, at most
        `max_row_count` rows in total.
        """
        sorted_counts, order = self.row_counts.sort(stable=True)
        row_counts, set_counts = sorted_counts.unique_consecutive(return_counts=True)
        groups = order.split(set_counts.tolist())
        for row_count, group in zip(row_counts.tolist(), groups, strict=True):
            batch_size = max(1, min(max_set_count, max_row_count // row_count))
            for indices in group.split(batch_size):
                yield indices, self.to_padded(indices, row_count)


def sort_rows(x: Tensor) -> Tensor:
    """Sort the rows of each of the (B, N, F) sets into a canonical order, by their hashes."""
    if x.shape[1] == 1:
        return x
    if x.dtype == torch.float64:  # The rounding residual is the secondary sort key.
        x = _sort_by_hash(x, x - x.float())
    return _sort_by_hash(x, x)


def _sort_by_hash(x: Tensor, keys: Tensor) -> Tensor:
    bits = keys.detach().float().nan_to_num(_NAN_HASH_VALUE).contiguous().view(torch.int32).long()
    weights = torch.arange(1, x.shape[2] + 1, device=x.device) * _HASH_MULTIPLIER % _HASH_MODULUS
    hashes = (bits * weights).sum(-1)
    return x.take_along_dim(hashes.argsort(dim=1, stable=True)[..., None], 1)
