"""The container of all stored data: safetensors, with one JSON header and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..numerics.aliases import StrPath
from .atomic_write import write_atomically

_HEADER_KEY = "sbi_cfmtr"
_CHECKSUM_KEY = "sha256"
_TENSOR_REFERENCE = "$tensor"


def _compute_checksum(header_text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header_text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write_file(
    path: StrPath,
    kind: str,
    version: int,
    header: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
) -> None:
    """Store `tensors` and a JSON `header` as a file of this `kind` and format `version`.

    safetensors limits the header to 100 MB, so a tensor in `header` is stored with the others,
    and the JSON refers to it by name.
    """
    all_tensors = dict(tensors)

    def encode_value(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor):
            raise TypeError(f"Cannot store a {type(value).__name__} in a {kind} file.")
        name = f"header.{len(all_tensors)}"
        all_tensors[name] = value
        return {_TENSOR_REFERENCE: name}

    header_text = json.dumps({"kind": kind, "version": version, **header}, default=encode_value)
    tensors = {
        name: tensor.detach().cpu().contiguous().clone() for name, tensor in all_tensors.items()
    }
    metadata = {_HEADER_KEY: header_text, _CHECKSUM_KEY: _compute_checksum(header_text, tensors)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_file(path: StrPath, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and the tensors of a file of this `kind`, in a format up to `version`.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file has another kind or a newer format, or is corrupt.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata.get(_HEADER_KEY, "{}"))
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise ValueError(f"{path} is not an sbi_cfmtr {kind} file.")
            if header.get("version") not in range(1, version + 1):
                raise ValueError(
                    f"{path} has format version {header.get('version')}, newer than the maximum "
                    f"that this release reads, {version}. Upgrade sbi_cfmtr."
                )
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, or is not an sbi_cfmtr {kind} file ({error})."
        ) from None
    if metadata.get(_CHECKSUM_KEY) != _compute_checksum(metadata[_HEADER_KEY], tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match.")

    def decode_object(fields: dict[str, Any]) -> object:
        if fields.keys() == {_TENSOR_REFERENCE} and fields[_TENSOR_REFERENCE] in tensors:
            return tensors.pop(fields[_TENSOR_REFERENCE])
        return fields

    if _TENSOR_REFERENCE in metadata[_HEADER_KEY]:
        header = json.loads(metadata[_HEADER_KEY], object_hook=decode_object)
    return header, tensors
