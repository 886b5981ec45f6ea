"""Checkpoints, from which a training resumes to the same weights as an uninterrupted one."""

import math
import time
from pathlib import Path

import numpy as np
import torch

from ..numerics.errors import emit_warning
from ..storage.atomic_write import remove_partial_files
from .checkpoint_format import CheckpointContent, Summary, ValidationProbe, write_checkpoint
from .stages import StagedTraining

_WRITE_INTERVAL_SECONDS = 8.0
_PROBE_CELL_COUNT = 251
#: The relative tolerance of the probe's cells, in machine epsilons.
_PROBE_TOLERANCE = 100
_MAX_CAUSE_LENGTH = 200


class Checkpoint:
    """The checkpoint at `path` of a training on the simulations with `simulation_digest`."""

    def __init__(self, path: Path, simulation_digest: str) -> None:
        if not path.parent.is_dir():
            raise FileNotFoundError(
                f"Cannot write {path}: the directory {path.parent} does not exist."
            )
        self.path = path
        self._simulation_digest = simulation_digest
        self._last_write_time = -math.inf

    def is_due(self) -> bool:
        """Return whether `_WRITE_INTERVAL_SECONDS` have passed since the last write."""
        return time.monotonic() - self._last_write_time >= _WRITE_INTERVAL_SECONDS

    def save_training(self, training: StagedTraining, summary: Summary) -> None:
        """Replace the file. An I/O error only causes a warning, so that training continues."""
        self._last_write_time = time.monotonic()
        fit = training.surrogate_fit
        content = CheckpointContent(
            simulation_digest=self._simulation_digest,
            settings=training.settings,
            validation_probe=_probe_validation_sets(training),
            plans_emulation=training.plans_emulation,
            fallback_step_count=None if fit is None else fit.plan.fallback_step_count,
            summary=summary,
            state=training.get_state(),
        )
        try:
            remove_partial_files(self.path.parent, self.path.name)
            write_checkpoint(self.path, content)
        except OSError as error:
            emit_warning(f"Training continues, but the checkpoint was not saved: {error}")

    def check_content(
        self, content: CheckpointContent, step_count: int | None, seed: int | None
    ) -> None:
        """Raise a ValueError if `content` differs in its simulations, `step_count` or `seed`."""
        for name, requested, stored in (
            ("steps", step_count, content.settings.step_count),
            ("seed", seed, content.settings.seed),
        ):
            if requested not in (None, stored):
                raise ValueError(f"{self.path} was started with {name} {stored}, not {requested}.")
        if content.simulation_digest != self._simulation_digest:
            raise ValueError(
                f"{self.path} was trained on other simulations, or from another pretrained model. "
                "Use the original number of simulations, seed and model, or delete the checkpoint."
            )

    def restore_training(self, content: CheckpointContent, training: StagedTraining) -> None:
        """Load `content` into a new `training` that has its settings.

        Raises:
            ValueError: If the network or the validation sets differ from those of `content`.
        """
        try:
            training.load_state(content.state)
        except (KeyError, RuntimeError) as error:
            cause = str(error)[:_MAX_CAUSE_LENGTH]
            raise ValueError(f"{self.path} is a checkpoint of another network: {cause}") from None
        # The digest covers the model's output, but not the noise or the row counts.
        if not _matches_probe(training, content.validation_probe):
            raise ValueError(
                f"{self.path} was trained on other sets: the task's `noise` or `num_rows` has "
                "changed. Restore them, or delete the checkpoint."
            )


def _probe_validation_sets(training: StagedTraining) -> ValidationProbe:
    """Return evenly spaced cells of the validation sets, whose noise has a fixed seed."""
    cells = torch.cat([batch.x.flatten() for batch in training.real_validation_batches])
    indices = torch.arange(_PROBE_CELL_COUNT) * (len(cells) - 1) // (_PROBE_CELL_COUNT - 1)
    return ValidationProbe(
        device_type=cells.device.type,
        relative_tolerance=_PROBE_TOLERANCE * torch.finfo(cells.dtype).eps,
        cells=cells.cpu()[indices].nan_to_num(0.0).tolist(),
    )


def _matches_probe(training: StagedTraining, stored: ValidationProbe | None) -> bool:
    """Return False if the validation sets of `training` are known to differ from `stored`."""
    probe = _probe_validation_sets(training)
    if stored is None or stored.device_type != probe.device_type:  # Generators differ by device.
        return True
    rtol = probe.relative_tolerance
    atol = rtol * float(np.median(np.abs(probe.cells)))  # A prediction and its noise may cancel.
    return np.allclose(probe.cells, stored.cells, rtol=rtol, atol=atol)
