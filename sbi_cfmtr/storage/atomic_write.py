"""Writes that leave either the previous file or the complete new one, even after a crash."""

import glob
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from ..numerics.aliases import StrPath

#: A wildcard would let the name "model" match the temporary files of "model.v2".
_UUID_GLOB = "[0-9a-f]" * 32


def write_atomically(path: StrPath, content: bytes) -> None:
    """Replace `path` once all of `content` is on disk.

    Raises:
        FileNotFoundError: If the parent directory of `path` does not exist.
    """
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {path.parent}.")
    write_all_atomically({path: content})


def write_all_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write each content to its path. No path is replaced until all contents are on disk.

    Raises:
        OSError: If a write fails. Its `filename` is the destination, not the temporary file.
    """
    partial_paths = {
        path: path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial") for path in contents
    }
    try:
        for path, partial_path in partial_paths.items():
            with partial_path.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, partial_path in partial_paths.items():
            partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for partial_path in partial_paths.values():
            partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, name: str | None = None) -> None:
    """Delete the temporary files of killed writers, for the file `name` or, if None, for all.

    No other process may be writing those files.
    """
    for path in directory.glob(f".{glob.escape(name) if name else '*'}.{_UUID_GLOB}.partial"):
        path.unlink(missing_ok=True)
