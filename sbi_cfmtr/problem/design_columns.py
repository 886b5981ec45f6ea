"""The names and the resolution of design columns, and the parsing of a user's designs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..data.categories import Categories, warn_of_unused_labels
from ..data.names import resolve_names
from ..data.training_range import check_float32_resolution
from ..numerics.random import RandomStream
from ..numerics.resolution import (
    ROUNDED_CELL_REASON,
    compute_median_and_spread,
    flag_rounded_cells,
)
from .design_sampler import DesignSampler


@dataclass(frozen=True)
class DesignColumns:
    """The design columns of a task.

    Attributes:
        names: One name for each of the E columns.
        spread: The spread of each column, (E,), or None if the sampler returns float32.
    """

    names: tuple[str, ...]
    spread: Tensor | None

    @classmethod
    def from_sampler(
        cls,
        sampler: DesignSampler,
        names: Sequence[str] | None,
        categories: Categories,
    ) -> Self:
        """Infer the columns from sampled designs. Without `names`, they are numbered.

        It warns of labels in `categories` that the designs lack.

        Raises:
            ValueError: If the number of `names` is not E, or if the sampler returns float32 and
                that does not resolve a column.
        """
        if sampler.is_missing:
            return cls(resolve_names(names, "design", len(names or ())), spread=None)
        rows = sampler.sample_probe(sampler.max_row_count, RandomStream(0)).flatten(0, 1)
        if names is not None and not isinstance(names, str) and len(names) != rows.shape[1]:
            raise ValueError(
                f"design_names has the {len(names)} names {list(names)}, but the number of columns "
                f"of `design` is {rows.shape[1]}. `design` must supply every design column, "
                "including error bars and labels."
            )
        names = resolve_names(names, "design", rows.shape[1])
        all_rows = sampler.source if isinstance(sampler.source, Tensor) else rows
        warn_of_unused_labels(all_rows, names, categories)
        if rows.dtype != torch.float32:
            return cls(names, compute_median_and_spread(rows)[1])
        check_float32_resolution(rows.amin(0).tolist(), rows.amax(0).tolist(), names)
        return cls(names, spread=None)

    def broadcast(self, design: Tensor, set_count: int) -> Tensor:
        """Return an (N, E) or (B, N, E) `design` as (`set_count`, N, E), or raise `ValueError`."""
        if design.ndim == 2:
            design = design.expand(set_count, -1, -1)
        if design.ndim != 3 or design.shape[::2] != (set_count, len(self.names)):
            raise ValueError(
                f"design has shape {tuple(design.shape)}, but must be "
                f"({set_count}, rows, {len(self.names)})."
            )
        return design

    def may_be_rounded(self, design: Tensor) -> bool:
        """Return whether `design` is float32, although the sampler returns float64."""
        return self.spread is not None and design.dtype != torch.float64

    def check_resolution(self, design: Tensor) -> None:
        """Raise a `ValueError` if float32 has rounded a cell of `design`, (..., N, E)."""
        if self.spread is None:
            return
        rows = design.detach().flatten(0, -2)
        is_rounded = flag_rounded_cells(rows, self.spread.to(rows.device))
        if is_rounded.any():
            row, column = is_rounded.nonzero()[0].tolist()
            raise ValueError(
                f"The design column {self.names[column]!r} has the value "
                f"{float(rows[row, column]):.12g}: {ROUNDED_CELL_REASON}"
            )
