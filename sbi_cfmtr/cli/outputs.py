"""A command's output files: reserved before any work is done, and written all or none."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Self

from ..storage.atomic_write import remove_partial_files, write_all_atomically
from ..storage.file_lock import hold_lock

_REPORT_FILE_NAMES = ("summary.csv", "posterior.nc", "report.html")
_PREDICTION_FILE_NAMES = ("predictions.csv", "predictions.png")


@dataclass(frozen=True)
class OutputFiles:
    """The files with these `names` in `directory`. Only `force` replaces existing ones."""

    directory: Path
    names: Sequence[str]
    _: KW_ONLY
    force: bool

    @property
    def paths(self) -> list[Path]:
        """The path of each file."""
        return [self.directory / name for name in self.names]

    def check_writable(self) -> None:
        """Raise an error if the files cannot be written, or exist and may not be replaced."""
        ancestors = (self.directory, *self.directory.absolute().parents)
        existing_ancestor = next(path for path in ancestors if path.exists())
        if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
            raise ValueError(
                f"Cannot write to {self.directory}: {existing_ancestor} is not a writable "
                "directory."
            )
        for path in self.paths:
            if path.is_dir():
                raise ValueError(f"Cannot write the file {path}: it is a directory.")
            if path.exists() and not self.force:
                raise FileExistsError(f"{path} exists. Choose another --out, or pass --force.")

    def check_not_replaced(self, *input_paths: Path | None) -> None:
        """Raise a `ValueError` if one of `input_paths` is among the files."""
        for input_path in input_paths:
            if input_path and input_path.resolve() in [path.resolve() for path in self.paths]:
                raise ValueError(
                    f"The output would replace {input_path}. Rename it, or choose another --out."
                )

    def add_file(self, name: str) -> Self:
        """Return these reserved files with one more, which their lock also covers."""
        outputs = replace(self, names=[*self.names, name])
        outputs.check_writable()
        remove_partial_files(self.directory, name)
        return outputs

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Exclude other processes from these files until the block ends.

        Temporary files of a killed writer are deleted. Directories that were created for the
        files are removed again if they are empty.
        """
        self.check_writable()
        ancestors = (self.directory, *self.directory.parents)
        created_directories = [path for path in ancestors if not path.exists()]
        self.directory.mkdir(parents=True, exist_ok=True)
        lock_path = self.directory / f".{self.names[0]}.lock"
        conflict_error = FileExistsError(
            f"Another process is writing {self.paths[0]}. Choose another --out or, if that "
            f"process was killed, delete {lock_path}."
        )
        try:
            with hold_lock(lock_path, conflict_error, remove_on_exit=True):
                self.check_writable()  # Another process may have finished since the first call.
                for name in self.names:
                    remove_partial_files(self.directory, name)
                yield
        finally:
            for path in created_directories:
                with suppress(OSError):
                    path.rmdir()

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Write the content of each name. No file is replaced until all are on disk."""
        try:
            write_all_atomically({self.directory / name: contents[name] for name in self.names})
        except OSError as error:
            raise OSError(f"Cannot write {error.filename}: {error.strerror}.") from error

    def format_confirmation(self) -> str:
        """Return the line that reports a successful write."""
        return f"Wrote {', '.join(self.names)} to {self.directory}"


def create_report_outputs(
    directory: Path, predict_path: Path | None, *, force: bool
) -> OutputFiles:
    """Return the files of `fit` and `infer`, none of which may be the table at `predict_path`."""
    names = _REPORT_FILE_NAMES + (() if predict_path is None else _PREDICTION_FILE_NAMES)
    outputs = OutputFiles(directory, names, force=force)
    outputs.check_not_replaced(predict_path)
    return outputs


@contextmanager
def reserve_optional_outputs(
    directory: Path | None, names: Sequence[str], *, force: bool
) -> Iterator[OutputFiles | None]:
    """Reserve the files of an optional `--out` directory."""
    if directory is None:
        yield None
        return
    outputs = OutputFiles(directory, names, force=force)
    with outputs.reserve():
        yield outputs
