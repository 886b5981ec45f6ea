"""The directory in which `fit` keeps its solves until every set has a result."""

import shutil
from pathlib import Path

from .outputs import OutputFiles

_STORE_NAME = "fit.solves"


def get_solve_store_path(outputs: OutputFiles) -> Path:
    """Return the path of the store that belongs to `outputs`."""
    return outputs.directory / _STORE_NAME


def check_continuable(outputs: OutputFiles) -> None:
    """Raise a `FileExistsError` if existing `outputs` prevent an unfinished run from continuing.

    The error of `OutputFiles` would recommend only `--force`, which discards the solves.
    """
    store_path = get_solve_store_path(outputs)
    existing_names = [path.name for path in outputs.paths if path.exists()]
    if existing_names and store_path.exists() and not outputs.force:
        raise FileExistsError(
            f"{store_path} holds the solves of an unfinished run. To continue it, first remove "
            f"{', '.join(existing_names)} from {outputs.directory}. To restart, pass --force."
        )


def delete_solve_store(store_path: Path) -> None:
    """Delete the store, if it exists."""
    if store_path.exists():
        shutil.rmtree(store_path)
