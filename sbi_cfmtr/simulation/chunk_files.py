"""The file format of a simulation store: an index file, and one file for each chunk.

The string literals in this module are stored keys, which every later release must read.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..data.categories import Categories, parse_categories
from ..numerics.errors import IncompleteStoreError
from ..storage.atomic_write import remove_partial_files
from ..storage.file_lock import hold_lock
from ..storage.safetensors_file import read_file, write_file
from .results import SimulationBatch

#: Version 2 adds complete sets of a simulator (`row_counts`) and the quantiles of the design.
FORMAT_VERSION = 2
_INDEX_KIND = "simulation store"
_CHUNK_KIND = "simulation chunk"
_INDEX_NAME = "store.safetensors"
_LOCK_NAME = ".lock"
_CHUNK_NAME_PATTERN = re.compile(r"(\d{9})-(\d{9})\.safetensors")
_MAX_LEADING_BYTES = 1 << 25


class ChunkRange(NamedTuple):
    """The indices of a chunk's simulations in its store, from `start` to `stop - 1`."""

    start: int
    stop: int


@dataclass(frozen=True)
class StoreMetadata:
    """The content of a store's index file.

    Attributes:
        seed: The seed from which all random numbers of the store are derived.
        requested_count: The number of simulations in the complete store.
        prior_fingerprint: The result of `compute_fingerprint` for the task's prior.
        design_names: The names of the design columns.
        design_row_count: The number of rows of the designs that `design_quantiles` describes.
        design_quantiles: The result of `sample_design_quantiles`. None in version 1.
        row_count_range: The task's `num_rows`. None in version 1.
        is_stochastic: Whether the model is a `simulator`.
        pool_size: As in `RowLayout`.
        has_replicates: As in `RowLayout`.
        max_chunk_size: The maximum number of simulations in a chunk.
        task_origin: The task's `origin`.
        categories: The labels of the categorical design columns.
        retries_nan: Whether simulations that returned NaN must be solved again. It is stored so
            that an interrupted retry continues.
        version: The format version, which an extension of the store does not change.
    """

    seed: int
    requested_count: int
    prior_fingerprint: dict[str, Any]
    design_names: tuple[str, ...]
    design_row_count: int
    design_quantiles: Tensor | None
    row_count_range: tuple[int, int] | None
    is_stochastic: bool
    pool_size: int | None
    has_replicates: bool
    max_chunk_size: int
    task_origin: dict[str, Any] | None
    categories: Categories = field(default_factory=dict)
    retries_nan: bool = False
    version: int = FORMAT_VERSION


class StoreFiles:
    """The files of one simulation store in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._index_path = directory / _INDEX_NAME

    def has_index(self) -> bool:
        """Return True if the index file exists."""
        return self._index_path.is_file()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and exclude other writers until the block ends.

        Raises:
            RuntimeError: If another process holds the lock.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        lock_path = self.directory / _LOCK_NAME
        conflict_error = RuntimeError(
            f"Another process is filling {self.directory}, or was killed while it held the lock. "
            f"If no such process is running on any host, delete {lock_path} and try again."
        )
        with hold_lock(lock_path, conflict_error):
            remove_partial_files(self.directory)
            yield

    def delete(self) -> None:
        """Delete the chunks and the index file."""
        for chunk_range in self.list_ranges():
            self._get_chunk_path(chunk_range).unlink()
        self._index_path.unlink(missing_ok=True)

    def read_metadata(self) -> StoreMetadata:
        """Read the index file.

        Raises:
            FileNotFoundError: If there is none.
        """
        if not self.has_index():
            raise FileNotFoundError(f"There is no simulation store at {self.directory}.")
        header, tensors = read_file(self._index_path, _INDEX_KIND, FORMAT_VERSION)
        return StoreMetadata(
            seed=header["seed"],
            requested_count=header["requested"],
            prior_fingerprint=header["prior_fingerprint"],
            design_names=tuple(header["design_names"]),
            design_row_count=header.get("design_row_count", header["pool_size"]),
            design_quantiles=tensors.get("design_quantiles"),
            row_count_range=tuple(header["num_rows"]) if "num_rows" in header else None,
            is_stochastic=header["stochastic"],
            pool_size=header["pool_size"],
            has_replicates=header.get("has_replicates", False),
            max_chunk_size=header["largest_chunk"],
            task_origin=header["task"],
            categories=parse_categories(header.get("categories"), header["design_names"]),
            retries_nan=header.get("retry_failures", False),
            version=header["version"],
        )

    def write_metadata(self, metadata: StoreMetadata) -> None:
        """Replace the index file."""
        header = {
            "seed": metadata.seed,
            "prior_fingerprint": metadata.prior_fingerprint,
            "design_names": metadata.design_names,
            "design_row_count": metadata.design_row_count,
            "num_rows": metadata.row_count_range,
            "stochastic": metadata.is_stochastic,
            "pool_size": metadata.pool_size,
            "has_replicates": metadata.has_replicates,
            "largest_chunk": metadata.max_chunk_size,
            "task": metadata.task_origin,
            "requested": metadata.requested_count,
        }
        if metadata.version == 1:
            del header["design_row_count"], header["num_rows"], header["has_replicates"]
        if metadata.categories:
            header["categories"] = dict(metadata.categories)
        if metadata.retries_nan:
            header["retry_failures"] = True
        quantiles = metadata.design_quantiles
        tensors = {} if quantiles is None else {"design_quantiles": quantiles}
        write_file(self._index_path, _INDEX_KIND, metadata.version, header, tensors)

    def list_ranges(self) -> list[ChunkRange]:
        """Return the ranges of the chunks on disk, in order."""
        paths = self.directory.glob("*.safetensors")
        matches = (_CHUNK_NAME_PATTERN.fullmatch(path.name) for path in paths)
        return sorted(ChunkRange(int(match[1]), int(match[2])) for match in matches if match)

    def list_complete_ranges(self) -> list[ChunkRange]:
        """Return the ranges of the chunks of a complete store.

        Raises:
            IncompleteStoreError: If chunks are missing. The others are biased toward fast solves.
        """
        simulation_count = self.count_simulations()
        requested_count = self.read_metadata().requested_count
        if simulation_count < requested_count:
            raise IncompleteStoreError(
                f"{self.directory} contains {simulation_count:,} of its {requested_count:,} "
                "simulations."
            )
        return self.list_ranges()

    def count_simulations(self) -> int:
        """Return the number of simulations on disk, including those that failed."""
        return sum(stop - start for start, stop in self.list_ranges())

    def read_chunk(self, chunk_range: ChunkRange) -> SimulationBatch:
        """Read one chunk, and verify its checksum."""
        header, tensors = read_file(self._get_chunk_path(chunk_range), _CHUNK_KIND, FORMAT_VERSION)
        # Without stored job ranges, only a chunk of one simulation can be reproduced.
        default_job_ranges = [(0, 1)] if chunk_range.stop - chunk_range.start == 1 else []
        return SimulationBatch(
            theta=tensors["theta"],
            designs=tensors["designs"],
            values=tensors["values"],
            errors=dict(header["errors"]),
            lost=dict(header["lost"]),
            row_counts=tensors.get("row_counts"),
            job_ranges=[(start, stop) for start, stop in header.get("batches", default_job_ranges)],
        )

    def write_chunk(self, start: int, batch: SimulationBatch) -> None:
        """Write the chunk whose first simulation has the index `start`."""
        header = {
            "errors": sorted(batch.errors.items()),
            "lost": sorted(batch.lost.items()),
            "batches": sorted(set(batch.job_ranges)),
        }
        tensors = {"theta": batch.theta, "designs": batch.designs, "values": batch.values}
        version = 1
        if batch.row_counts is not None:
            tensors["row_counts"] = batch.row_counts
            version = FORMAT_VERSION
        path = self._get_chunk_path(ChunkRange(start, start + len(batch)))
        write_file(path, _CHUNK_KIND, version, header, tensors)

    def read_chunks(self, ranges: Sequence[ChunkRange]) -> SimulationBatch:
        """Read one or more chunks, and concatenate them."""
        return SimulationBatch.concatenate([self.read_chunk(chunk_range) for chunk_range in ranges])

    def read_leading_chunks(self, simulation_count: int) -> dict[int, SimulationBatch]:
        """Return the first chunks by start, up to `simulation_count` or `_MAX_LEADING_BYTES`."""
        chunks = {}
        byte_count = 0
        for chunk_range in self.list_ranges():
            batch = self.read_chunk(chunk_range)
            chunks[chunk_range.start] = batch
            simulation_count -= len(batch)
            byte_count += len(batch) * batch.bytes_per_solve
            if simulation_count <= 0 or byte_count >= _MAX_LEADING_BYTES:
                break
        return chunks

    def read_leading_simulations(self, simulation_count: int) -> SimulationBatch:
        """Return the concatenated chunks of `read_leading_chunks`."""
        chunks = self.read_leading_chunks(simulation_count)
        return SimulationBatch.concatenate(list(chunks.values()))

    def find_valid_chunk(self) -> SimulationBatch | None:
        """Return the first chunk with a simulation that is finite at every design row."""
        chunks = map(self.read_chunk, self.list_ranges())
        return next((batch for batch in chunks if len(batch.valid_indices)), None)

    def _get_chunk_path(self, chunk_range: ChunkRange) -> Path:
        return self.directory / f"{chunk_range.start:09}-{chunk_range.stop:09}.safetensors"
