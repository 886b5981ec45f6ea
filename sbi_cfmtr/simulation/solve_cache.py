"""A directory of one data set's solves, from which an interrupted run continues."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ..numerics.aliases import StrPath
from ..numerics.errors import StaleSolveCacheError
from ..numerics.random import resolve_seed
from ..storage.atomic_write import remove_partial_files
from ..storage.file_lock import hold_lock
from ..storage.safetensors_file import read_file, write_file

FORMAT_VERSION = 1
_KIND = "solve cache"
_INDEX_NAME = "cache.safetensors"
_LOCK_NAME = "cache.lock"
_CHUNK_PATTERN = "solves-*.safetensors"


class SolveCache:
    """The model's predictions at one design, by parameter vector. Use `open_solve_cache`.

    A seeded run requests the same parameters when it is repeated, and so finds them here.

    Attributes:
        seed: The seed of the run that created the cache.
        seconds: The total duration of the stored solves.
        chunks: The parameters, (B, D), and the predictions, (B, N, V), of each file.
    """

    def __init__(self, directory: Path, seed: int) -> None:
        self.directory = directory
        self.seed = seed
        self.seconds = 0.0
        self.chunks: list[tuple[Tensor, Tensor]] = []
        self._predictions: dict[bytes, Tensor] = {}
        for path in sorted(directory.glob(_CHUNK_PATTERN)):
            header, tensors = read_file(path, _KIND, FORMAT_VERSION)
            self._index_chunk(tensors["theta"], tensors["predictions"], header["seconds"])

    def __len__(self) -> int:
        return len(self._predictions)

    def find_predictions(self, theta: Tensor) -> list[Tensor | None]:
        """Return the stored (N, V) prediction for each row of `theta`, or None."""
        return [self._predictions.get(row.tobytes()) for row in theta.numpy()]

    def add_predictions(self, theta: Tensor, predictions: Tensor, seconds: float) -> None:
        """Store the (B, N, V) `predictions` for (B, D) `theta`, which took `seconds`."""
        digest = hashlib.sha256(theta.numpy().tobytes()).hexdigest()[:16]
        path = self.directory / _CHUNK_PATTERN.replace("*", f"{len(self):09}-{digest}")
        tensors = {"theta": theta, "predictions": predictions}
        write_file(path, _KIND, FORMAT_VERSION, {"seconds": seconds}, tensors)
        self._index_chunk(theta, predictions, seconds)

    def _index_chunk(self, theta: Tensor, predictions: Tensor, seconds: float) -> None:
        self.seconds += seconds
        self.chunks.append((theta, predictions))
        self._predictions.update(
            zip((row.tobytes() for row in theta.numpy()), predictions, strict=True)
        )


@contextmanager
def open_solve_cache(path: StrPath, design: Tensor, seed: int | None) -> Iterator[SolveCache]:
    """Create or open the cache in the directory `path`, and lock it for a block.

    Args:
        path: The directory.
        design: The design of the observed set, (N, E).
        seed: The seed of this run. None takes the stored one, or draws one for a new cache.

    Raises:
        FileExistsError: If another process uses the cache, or `path` holds other files.
        ValueError: If the cache was created for another design, or is damaged.
    """
    directory = Path(path)
    index_path = directory / _INDEX_NAME
    directory.mkdir(parents=True, exist_ok=True)
    has_other_files = any(
        entry.name != _LOCK_NAME and entry.suffix != ".partial" for entry in directory.iterdir()
    )
    if has_other_files and not index_path.exists():
        raise FileExistsError(f"{directory} is not empty, and is not a solve cache.")
    lock_path = directory / _LOCK_NAME
    conflict_error = FileExistsError(f"Another process is using {directory}, or left {lock_path}.")
    with hold_lock(lock_path, conflict_error):
        remove_partial_files(directory)
        if not index_path.exists():
            header = {"seed": resolve_seed(seed)}
            write_file(index_path, _KIND, FORMAT_VERSION, header, {"design": design})
        header, tensors = read_file(index_path, _KIND, FORMAT_VERSION)
        if not torch.equal(tensors["design"].double(), design.double()):
            raise StaleSolveCacheError(f"{directory} holds solves at another design.")
        yield SolveCache(directory, header["seed"] if seed is None else seed)
