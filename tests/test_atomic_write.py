"""Atomic writes, and the removal of their temporary files."""

import errno
import os
import uuid

import pytest

from sbi_cfmtr.storage.atomic_write import remove_partial_files, write_all_atomically


def test_failed_write_replaces_no_file(tmp_path, monkeypatch):
    paths = [tmp_path / "first", tmp_path / "second"]
    write_all_atomically(dict.fromkeys(paths, b"old"))
    successful_writes = iter(range(1))

    def fail_second_write(file_descriptor):
        if next(successful_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_second_write)
    with pytest.raises(OSError) as caught:
        write_all_atomically(dict.fromkeys(paths, b"new"))
    assert caught.value.filename == str(paths[1])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(paths, b"old")


def test_remove_partial_files_ignores_longer_names(tmp_path):
    paths = [tmp_path / f".{name}.{uuid.uuid4().hex}.partial" for name in ("model", "model.v2")]
    for path in paths:
        path.touch()
    remove_partial_files(tmp_path, "model")
    assert list(tmp_path.iterdir()) == paths[1:]
    remove_partial_files(tmp_path)
    assert not list(tmp_path.iterdir())
