"""The inputs of a training, stored in the model so that `train --resume` can detect changes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..numerics.random import seed_globals
from ..simulation.chunk_files import ChunkRange
from ..simulation.store import SimulationStore
from ..tasks.task import Task

#: A change to 7% of the simulations is missed with probability 1e-4.
_PROBE_COUNT = 128
#: As a fraction of the spread between simulations, since other hardware rounds differently.
_SPREAD_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 1e-10
_SIMULATION_COUNT_FLAG = "--num-simulations"
_PRETRAINED_FLAG = "--pretrained"


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """The inputs of a finished training.

    Attributes:
        options: The value of each command-line option that affects the model, by its flag. For
            `--pretrained` it is the digest of that model's weights.
        row_count_range: The task's `num_rows`.
        store_seed: The seed of the simulations.
        store_digest: A hash of all simulations.
        probe_count: The number of simulations in the chunks that `probe` was computed from.
        probe: A summary of the first simulations, which can be compared without the store.
    """

    options: dict[str, Any]
    row_count_range: tuple[int, ...]
    store_seed: int
    store_digest: str
    probe_count: int
    probe: dict[str, list[float]]

    @classmethod
    def from_store(cls, task: Task, store: SimulationStore) -> Self:
        """Describe a complete `store`. `add_training_options` completes the result."""
        return cls(
            options={_SIMULATION_COUNT_FLAG: len(store)},
            row_count_range=tuple(task.num_rows),
            store_seed=store.files.read_metadata().seed,
            store_digest=compute_store_digest(store),
            probe_count=_select_probe_ranges(store)[-1].stop,
            probe=_compute_probe(task, store),
        )

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> Self:
        """Parse the result of `to_header`."""
        return cls(
            options=header["options"],
            row_count_range=tuple(header["num_rows"]),
            store_seed=header["store_seed"],
            store_digest=header["store_digest"],
            probe_count=header["probe_count"],
            probe=header["probe"],
        )

    def to_header(self) -> dict[str, Any]:
        """Return the JSON values that a model file stores."""
        return {
            "options": self.options,
            "num_rows": list(self.row_count_range),
            "store_seed": self.store_seed,
            "store_digest": self.store_digest,
            "probe_count": self.probe_count,
            "probe": self.probe,
        }

    @property
    def simulation_count(self) -> int | None:
        """The number of simulations in the store."""
        return self.options[_SIMULATION_COUNT_FLAG]

    def add_training_options(
        self, *, step_count: int, seed: int, subspace: bool, pretrained_digest: str | None
    ) -> Self:
        """Return a copy that also has these options."""
        options = _key_by_flag(step_count=step_count, seed=seed, subspace=subspace)
        pretrained = {} if pretrained_digest is None else {_PRETRAINED_FLAG: pretrained_digest}
        return replace(self, options=self.options | options | pretrained)

    def find_changed_setting(
        self,
        task: Task,
        *,
        step_count: int | None,
        seed: int | None,
        subspace: bool,
        simulation_count: int | None,
        pretrained_digest: str | None,
    ) -> str | None:
        """Describe the first setting that differs from training. None matches any value."""
        options = _key_by_flag(step_count=step_count, seed=seed, subspace=subspace)
        options[_SIMULATION_COUNT_FLAG] = simulation_count
        for flag, value in options.items():
            if value not in (None, self.options[flag]):
                return f"with {flag} {self.options[flag]}, not {value}"
        if pretrained_digest not in (None, self.options.get(_PRETRAINED_FLAG)):
            return f"without this {_PRETRAINED_FLAG} model"
        if tuple(task.num_rows) != self.row_count_range:
            return f"with num_rows {self.row_count_range}, not {task.num_rows}"
        return None

    def find_changed_probe(self, task: Task, store: SimulationStore) -> str | None:
        """Describe how the first simulations of `store`, with the task's noise, differ."""
        for component, values in _compute_probe(task, store).items():
            expected = np.array(self.probe[component])
            spread = np.median(np.abs(expected - np.median(expected)))
            if len(values) != len(expected) or not np.allclose(
                values, expected, rtol=_RELATIVE_TOLERANCE, atol=_SPREAD_TOLERANCE * spread
            ):
                return f"with another {component}"
        return None


def compute_store_digest(store: SimulationStore) -> str:
    """Hash the parameters, designs and values of all simulations."""
    digest = hashlib.sha256()
    for chunk_range in store.files.list_ranges():
        batch = store.files.read_chunk(chunk_range)
        for tensor in (batch.theta, batch.designs, batch.values):
            digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _key_by_flag(
    *, step_count: int | None, seed: int | None, subspace: bool
) -> dict[str, int | None]:
    return {"--steps": step_count, "--seed": seed, "--subspace": subspace}


@torch.no_grad()
def _compute_probe(task: Task, store: SimulationStore) -> dict[str, list[float]]:
    """Reduce the design, values and noise of each of the first simulations to one number."""
    batch = store.files.read_chunks(_select_probe_ranges(store))
    values = batch.get_padded_values(len(task.schema.measured))[:_PROBE_COUNT]
    designs = batch.designs[:_PROBE_COUNT]
    with seed_globals(0):
        measurements = task.sample_measurements(values, batch.theta[:_PROBE_COUNT], designs)
    return {
        "design": _compute_weighted_sums(designs),
        "model": _compute_weighted_sums(values),
        "noise": _compute_weighted_sums(measurements - values),
    }


def _select_probe_ranges(store: SimulationStore) -> list[ChunkRange]:
    """Select entire chunks, since a simulator's random numbers depend on its batch size."""
    return [chunk for chunk in store.files.list_ranges() if chunk.start < _PROBE_COUNT]


def _compute_weighted_sums(cells: Tensor) -> list[float]:
    """Sum each simulation's cells with distinct weights, so that a permutation changes the sum."""
    cells = cells.flatten(1).double().nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    return (cells @ torch.linspace(1, 2, cells.shape[1], dtype=torch.float64)).tolist()
