"""The values of a model at many parameters, with the record of its failures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class FailureCounts:
    """The number of simulations and of their failures, as `SimulationStore.tally` returns them.

    Attributes:
        total: The number of simulations, including all that failed.
        failed: The number that raised an exception, or returned NaN at one or more design rows.
            It excludes those in `lost`.
        raised: The number that raised an exception.
        first_error: The type, message and location of the first exception, or `""`.
        lost: The number that never returned, by reason: `"timed out"` or `"killed its worker"`.

    Examples:
        >>> from sbi_cfmtr import FailureCounts
        >>> counts = FailureCounts(total=100, failed=3) + FailureCounts(total=50, failed=1)
        >>> counts.total, counts.failed, counts.lost.total()
        (150, 4, 0)
    """

    total: int = 0
    failed: int = 0
    raised: int = 0
    first_error: str = ""
    lost: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "FailureCounts") -> "FailureCounts":
        return FailureCounts(
            total=self.total + other.total,
            failed=self.failed + other.failed,
            raised=self.raised + other.raised,
            first_error=self.first_error or other.first_error,
            lost=self.lost + other.lost,
        )


@dataclass
class SimulationBatch:
    """The inputs and outputs of B simulations, as `SimulationStore.read` returns them.

    Without `row_counts`, each simulation is a pool of P rows, from which training selects subsets.
    With them, each is one complete set, padded with NaN to P rows. `len` gives B.

    Attributes:
        theta: The parameters, (B, D).
        designs: The design rows, (B, P, E).
        values: The model's output, (B, P, V), without the task's `noise`. It is NaN where the
            model failed. V is 0 if the model has not returned for any simulation.
        errors: The description of each exception, by the index of the simulation.
        lost: The reason for each timeout or crash, by the index of the simulation.
        row_counts: The number of rows of each set, (B,), or None for pools.
        job_ranges: The (start, stop) indices of each successful job of one chunk. They determine
            the random numbers of a `simulator`.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import SimulationBatch
        >>> batch = SimulationBatch(torch.zeros(3, 2), torch.zeros(3, 5, 1), torch.ones(3, 5, 1))
        >>> batch.values[1, 0] = torch.nan
        >>> len(batch), batch.valid_indices.tolist(), batch.count_failures().failed
        (3, [0, 2], 1)
    """

    theta: Tensor
    designs: Tensor
    values: Tensor
    errors: dict[int, str] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)
    row_counts: Tensor | None = None
    job_ranges: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def create_unsolved(
        cls, theta: Tensor, designs: Tensor, row_counts: Tensor | None = None
    ) -> "SimulationBatch":
        """Create a batch that has no values yet.

        Args:
            theta: The parameters, (B, D).
            designs: The design rows, (B, P, E).
            row_counts: The number of rows of each design, (B,), if they are padded.

        Returns:
            A batch with the dtype and device of `theta`, whose `values` have shape (B, P, 0).
        """
        values = theta.new_empty(*designs.shape[:2], 0)
        return cls(theta, designs.to(theta), values, row_counts=row_counts)

    @classmethod
    def concatenate(cls, batches: Sequence["SimulationBatch"]) -> "SimulationBatch":
        """Join batches along the axis of simulations.

        Args:
            batches: One or more batches with the same number of rows, P.

        Returns:
            The joined batch, with `errors` and `lost` reindexed, and without `job_ranges`.
        """
        column_count = max(batch.values.shape[2] for batch in batches)
        errors: dict[int, str] = {}
        lost: dict[int, str] = {}
        start = 0
        for batch in batches:
            errors |= {start + index: message for index, message in batch.errors.items()}
            lost |= {start + index: reason for index, reason in batch.lost.items()}
            start += len(batch)
        values = [batch.get_padded_values(column_count) for batch in batches]
        row_counts = [batch.row_counts for batch in batches if batch.row_counts is not None]
        return cls(
            theta=_concatenate_tensors([batch.theta for batch in batches]),
            designs=_concatenate_tensors([batch.designs for batch in batches]),
            values=_concatenate_tensors(values),
            errors=errors,
            lost=lost,
            row_counts=torch.cat(row_counts) if row_counts else None,
        )

    def __len__(self) -> int:
        return len(self.theta)

    @property
    def has_values(self) -> bool:
        """Whether the model has returned for at least one simulation, so that V is known."""
        return self.values.shape[2] > 0

    @property
    def valid_indices(self) -> Tensor:
        """The indices of the simulations whose values are finite at every design row."""
        expected_counts = self.designs.shape[1] if self.row_counts is None else self.row_counts
        return (self.count_valid_rows() == expected_counts).nonzero()[:, 0]

    @property
    def bytes_per_solve(self) -> int:
        """The memory of one simulation's parameters, design and values."""
        return sum(tensor[:1].nbytes for tensor in (self.theta, self.designs, self.values))

    def record_values(self, start: int, values: Tensor) -> None:
        """Store the output of a successful job.

        Args:
            start: The index of the job's first simulation.
            values: The output for its M simulations, (M, P, V).
        """
        stop = start + len(values)
        self.values = self.get_padded_values(values.shape[2])
        self.values[start:stop] = values
        self.job_ranges.append((start, stop))

    def get_padded_values(self, column_count: int) -> Tensor:
        """Return `values`, with columns of NaN if the model has not returned for any simulation.

        Args:
            column_count: The number of measured columns, V.

        Returns:
            A tensor of shape (B, P, V).
        """
        if self.has_values:
            return self.values
        return self.values.new_full((*self.values.shape[:2], column_count), torch.nan)

    def count_valid_rows(self) -> Tensor:
        """Count the rows of each simulation whose values are all finite.

        Returns:
            The counts, (B,).
        """
        return self.get_padded_values(1).isfinite().all(2).sum(1)

    def count_failures(self) -> FailureCounts:
        """Count the simulations that returned NaN, raised an exception or never returned.

        Returns:
            The counts of this batch.
        """
        return FailureCounts(
            total=len(self),
            failed=len(self) - len(self.valid_indices) - len(self.lost),
            raised=len(self.errors),
            first_error=self.errors[min(self.errors)] if self.errors else "",
            lost=Counter(self.lost.values()),
        )

    def select(self, indices: Tensor | slice) -> "SimulationBatch":
        """Select simulations.

        Args:
            indices: A slice, integer indices, or a boolean mask of shape (B,).

        Returns:
            A batch of their tensors, without `errors`, `lost` and `job_ranges`.
        """
        return self._map_tensors(lambda tensor: tensor[indices])

    def select_usable(self, min_row_count: int) -> "SimulationBatch":
        """Select the simulations that have enough valid rows to form a training set.

        Args:
            min_row_count: The number of valid rows that a pool needs. A complete set needs all
                of its rows.

        Returns:
            A batch without `errors`, `lost` and `job_ranges`.
        """
        required_counts = min_row_count if self.row_counts is None else self.row_counts
        is_usable = self.count_valid_rows() >= required_counts
        return self.select(slice(None) if is_usable.all() else is_usable)

    def to(self, device: str | torch.device) -> "SimulationBatch":
        """Move the tensors to a device.

        Args:
            device: The destination.

        Returns:
            A batch without `errors`, `lost` and `job_ranges`.
        """
        return self._map_tensors(lambda tensor: tensor.to(device))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "SimulationBatch":
        row_counts = None if self.row_counts is None else function(self.row_counts)
        theta, designs, values = map(function, (self.theta, self.designs, self.values))
        return SimulationBatch(theta, designs, values, row_counts=row_counts)


def _concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    """Concatenate along the first axis, or return the only tensor without a copy."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
