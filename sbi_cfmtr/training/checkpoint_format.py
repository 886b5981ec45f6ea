"""The format of checkpoint files. Every stored key is defined here, and must not change.

The keys of weights are those of the models' `state_dict`, which `register_stored_names` fixes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..storage.safetensors_file import read_file, write_file
from ..surrogates.error import SurrogateError
from .loop import BestModel, LoopState
from .schedule import Schedule
from .settings import TrainingSettings
from .stages import TrainingState
from .step import OptimizerState
from .surrogate_fit import SurrogateState

FORMAT_VERSION = 2
_FILE_KIND = "checkpoint"
#: The stored keys of Muon's and SOAP's state. AdamW's keys are torch's, and are stored unchanged.
_STORED_OPTIMIZER_KEYS = {
    "momentum": "momentum",
    "step": "step",
    "first_moment": "mean",
    "second_moment": "square",
    "covariances": "covariances",
    "eigenbases": "bases",
}
_LOADED_OPTIMIZER_KEYS = {stored: key for key, stored in _STORED_OPTIMIZER_KEYS.items()}

#: sbi's `summary` of a trainer: a list of values for each metric.
type Summary = dict[str, list[Any]]


class ValidationProbe(NamedTuple):
    """A sample of the validation sets' `cells`, their `device_type`, and a comparison tolerance."""

    device_type: str
    relative_tolerance: float
    cells: list[float]


@dataclass(frozen=True)
class CheckpointContent:
    """The content of a checkpoint file.

    Attributes:
        simulation_digest: The digest of the training data.
        settings: The hyperparameters.
        validation_probe: A sample of the validation sets; None in files that lack it.
        plans_emulation: Whether the training includes a row emulator.
        fallback_step_count: That of the `SurrogatePlan`; None for a training without one.
        summary: The metrics up to this step.
        state: The weights, the optimizer states and the progress of each stage.
    """

    simulation_digest: str
    settings: TrainingSettings
    validation_probe: ValidationProbe | None
    plans_emulation: bool
    fallback_step_count: int | None
    summary: Summary
    state: TrainingState


def write_checkpoint(path: Path, content: CheckpointContent) -> None:
    """Replace the file at `path` atomically."""
    tensors: dict[str, Tensor] = {}
    header = {
        "simulations": content.simulation_digest,
        "settings": _encode_settings(content.settings),
        "validation_probe": _encode_probe(content.validation_probe),
        "emulate": content.plans_emulation,
        "fallback_steps": content.fallback_step_count,
        "summary": content.summary,
        "state": _extract_tensors(_encode_state(content.state), tensors),
    }
    write_file(path, _FILE_KIND, FORMAT_VERSION, header, tensors)


def read_checkpoint(path: Path) -> CheckpointContent:
    """Read the file at `path`."""
    header, tensors = read_file(path, _FILE_KIND, FORMAT_VERSION)
    return CheckpointContent(
        simulation_digest=header["simulations"],
        settings=_decode_settings(header["settings"]),
        validation_probe=_decode_probe(header.get("validation_probe")),
        plans_emulation=header["emulate"],
        fallback_step_count=header.get("fallback_steps"),
        summary=header["summary"],
        state=_decode_state(_insert_tensors(header["state"], tensors)),
    )


def _encode_settings(settings: TrainingSettings) -> dict[str, Any]:
    return {
        "steps": settings.step_count,
        "seed": settings.seed,
        "batch_size": settings.batch_size,
        "learning_rate": settings.learning_rate,
        "validation_fraction": settings.validation_fraction,
        "patience": settings.stop_after_epochs,
        "clip_max_norm": settings.clip_max_norm,
        "adapts_length": settings.adapts_length,
        "cuda_graph": settings.uses_cuda_graph,
    }


def _decode_settings(stored: dict[str, Any]) -> TrainingSettings:
    return TrainingSettings(
        step_count=stored["steps"],
        seed=stored["seed"],
        batch_size=stored["batch_size"],
        learning_rate=stored["learning_rate"],
        validation_fraction=stored["validation_fraction"],
        stop_after_epochs=stored["patience"],
        clip_max_norm=stored["clip_max_norm"],
        adapts_length=stored.get("adapts_length", False),
        uses_cuda_graph=stored.get("cuda_graph", False),
    )


def _encode_probe(probe: ValidationProbe | None) -> dict[str, Any] | None:
    if probe is None:
        return None
    return {"device": probe.device_type, "rtol": probe.relative_tolerance, "cells": probe.cells}


def _decode_probe(stored: dict[str, Any] | None) -> ValidationProbe | None:
    if stored is None:
        return None
    return ValidationProbe(stored["device"], stored["rtol"], stored["cells"])


def _encode_state(state: TrainingState) -> dict[str, Any]:
    return {
        "runs": [_encode_loop(loop) for loop in state.loops],
        "surrogate": _encode_surrogate(state.surrogate),
        "yardstick": state.baseline_loss,
        "gave_up": state.has_rejected_emulation,
    }


def _decode_state(stored: dict[str, Any]) -> TrainingState:
    return TrainingState(
        loops=[_decode_loop(loop) for loop in stored["runs"]],
        surrogate=_decode_surrogate(stored.get("surrogate")),
        baseline_loss=stored["yardstick"],
        has_rejected_emulation=stored["gave_up"],
    )


def _encode_surrogate(state: SurrogateState | None) -> dict[str, Any] | None:
    if state is None:
        return None
    return {"run": _encode_loop(state.loop), "error": state.error and state.error.to_header()}


def _decode_surrogate(stored: dict[str, Any] | None) -> SurrogateState | None:
    if stored is None:
        return None
    error = stored["error"] and SurrogateError.from_header(stored["error"])
    return SurrogateState(_decode_loop(stored["run"]), error)


def _encode_loop(state: LoopState) -> dict[str, Any]:
    return {
        "step": state.step,
        "best_step": state.best.step,
        "best_loss": state.best.loss,
        "best_share": state.best.scale,
        "best": state.best.weights,
        "diverged": state.has_diverged,
        "net": state.weights,
        "average": state.averaged_weights,
        "optimisers": _rename_optimizer_keys(state.optimizer_states, _STORED_OPTIMIZER_KEYS),
        "loss_sum": state.loss_sum,
        "schedule": state.schedule and list(state.schedule),
    }


def _decode_loop(stored: dict[str, Any]) -> LoopState:
    return LoopState(
        step=stored["step"],
        best=BestModel(
            step=stored["best_step"],
            loss=stored["best_loss"],
            scale=stored["best_share"],
            weights=stored["best"],
        ),
        has_diverged=stored["diverged"],
        weights=stored["net"],
        averaged_weights=stored["average"],
        optimizer_states=_rename_optimizer_keys(stored["optimisers"], _LOADED_OPTIMIZER_KEYS),
        loss_sum=stored["loss_sum"],
        schedule=Schedule(*stored["schedule"]) if stored.get("schedule") else None,
    )


def _rename_optimizer_keys(
    states: list[OptimizerState], new_keys: Mapping[str, str]
) -> list[OptimizerState]:
    return [
        {
            index: {new_keys.get(key, key): value for key, value in parameter_state.items()}
            for index, parameter_state in state.items()
        }
        for state in states
    ]


def _extract_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return a nested `value` as JSON data, with its tensors moved to `tensors`.

    A dictionary becomes a list of items, because JSON has no integer keys.
    """
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"items": [[key, _extract_tensors(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_extract_tensors(item, tensors) for item in value]
    return value


def _insert_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Invert `_extract_tensors`."""
    if isinstance(value, dict):
        if "tensor" in value:
            return tensors[value["tensor"]]
        return {key: _insert_tensors(item, tensors) for key, item in value["items"]}
    if isinstance(value, list):
        return [_insert_tensors(item, tensors) for item in value]
    return value
