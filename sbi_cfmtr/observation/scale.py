"""An argument of an observation model, which may depend on the column, the row or θ."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..numerics.precision import copy_to_device
from .names import NoiseArgumentError, Reference, Requirement, TaskNames

#: A number, or the name of a parameter or of a design column.
type ScaleEntry = float | str | Reference
#: One entry, one for each measured column, or a function from θ, (B, D), to (B,) or (B, V).
type Scale = ScaleEntry | Sequence[ScaleEntry] | Callable[[Tensor], Tensor]


def list_entries(scale: Any) -> list[Any]:
    """Return the entries of a `Scale`: one, one for each column, or none for a function."""
    if callable(scale):
        return []
    if has_names(scale):
        return [scale] if isinstance(scale, str | Reference) else list(scale)
    return torch.as_tensor(scale, dtype=torch.float64).reshape(-1).tolist()


def has_names(scale: object) -> bool:
    """Return whether an entry of `scale` names a parameter or a design column."""
    entries = scale if isinstance(scale, list | tuple) else [scale]
    return any(isinstance(entry, str | Reference) for entry in entries)


def validate_scale(scale: Scale, argument_name: str, requirement: Requirement) -> None:
    """Check the numbers in `scale`.

    Raises:
        TypeError: If `scale` has another type.
        ValueError: If a number violates `requirement`.
    """
    try:
        numbers = [float(entry) for entry in list_entries(scale) if not has_names(entry)]
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{argument_name} must be a number, the name of a parameter or of a design column, or "
            f"a list with one of those for each measured column; got {scale!r}."
        ) from error
    values = torch.tensor(numbers, dtype=torch.float64)
    if (requirement.flag_violations(values) | values.isnan()).any():
        raise ValueError(f"{argument_name} must be {requirement.value}; got {scale}.")


def bind_scale(
    scale: Scale, argument_name: str, requirement: Requirement, names: TaskNames
) -> Scale:
    """Return `scale` with a `Reference` in place of each string."""
    entries = tuple(
        names.resolve_name(entry, argument_name, requirement) if isinstance(entry, str) else entry
        for entry in list_entries(scale)
    )
    return entries[0] if len(entries) == 1 else entries


def resolve_scale(scale: Scale, prediction: Tensor, theta: Tensor, design: Tensor | None) -> Tensor:
    """Return `scale` as a tensor that broadcasts against `prediction`, (B, N, V).

    Raises:
        ValueError: If the number of scales is neither 1 nor V, or if a scale is invalid. That is
            checked only on the CPU, which avoids a synchronization.
    """
    if callable(scale):
        values = torch.as_tensor(scale(theta)).to(prediction).reshape(len(theta), 1, -1)
        if values.is_cpu and (values < 0).any():
            raise ValueError(
                "The noise's scale is negative for some theta. Use a prior that keeps it positive."
            )
    elif has_names(scale):
        columns = [
            _resolve_entry(entry, prediction, theta, design) for entry in list_entries(scale)
        ]
        values = torch.cat(torch.broadcast_tensors(*columns), -1)
    else:
        values = copy_to_device(scale, prediction).reshape(-1)  # type: ignore[arg-type]
    if values.shape[-1] not in (1, prediction.shape[-1]):
        raise ValueError(
            f"The noise has {values.shape[-1]} scales for {prediction.shape[-1]} measured columns. "
            "For one value in each row, such as an error bar, pass the name of a design column."
        )
    return values


def _resolve_entry(
    entry: ScaleEntry, prediction: Tensor, theta: Tensor, design: Tensor | None
) -> Tensor:
    if isinstance(entry, str):
        raise NoiseArgumentError(
            f"The name {entry!r} is resolved only if the noise model is passed to `Task`. In a "
            "noise function, index `theta` or `design` instead."
        )
    if isinstance(entry, Reference):
        return entry.select_values(theta, design).to(prediction)
    return copy_to_device([entry], prediction)
