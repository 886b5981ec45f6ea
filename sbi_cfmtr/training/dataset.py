"""The validated simulations of a trainer, and the batch sources that read them."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.parsing import parse_theta
from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.aliases import ArrayLike
from ..numerics.errors import LostSimulationsError
from ..numerics.random import RandomStream
from ..numerics.resolution import narrow_dtype, select_prior_dtype
from ..numerics.subspace import Projection, Subspace
from ..priors import Normalizer, check_theta_bounds
from ..problem.inverse_problem import InverseProblem
from ..simulation.results import FailureCounts, SimulationBatch
from ..simulation.store import SimulationStore
from .batches import MAX_VALIDATION_COUNT, SimulationSource, sample_indices
from .dataset_checks import (
    NON_FINITE_CAUSE,
    check_measurement_resolution,
    check_prior_draws,
    check_simulator_output,
    describe_lost_simulations,
    report_failures,
    report_task_failures,
)
from .emulated_source import CoordinateSampler, Parameters
from .parts import Part, SetPart, SimulationWeights, TaskPart
from .pool_source import PoolSource
from .set_source import SetSource, SimulatedSetSource
from .streaming import StoreView, StreamingSource, scan_store

_MIN_SIMULATION_COUNT = 2
_EXAMPLE_COUNT = 256
#: The number of high-dimensional parameter vectors that are normalized at once.
_PROJECTION_BATCH_SIZE = 256


class TrainingDataset:
    """Simulations by round. Round 0 is drawn from the prior, and later rounds from proposals.

    Attributes:
        parameter_names: One name for each parameter.
        normalizer: The map from θ to z, which a pretrained network supplies.
        subspace: The directions of z that the network learns; None for all.
        schema: The names and roles of the columns; None until simulations are added.
        set_parts: The sets that the user passed.
        task_parts: The in-memory simulations of a task.
        follows_prior: False after a failure, a later round or a skipped prior check.
    """

    def __init__(
        self,
        prior: Distribution,
        parameter_names: Sequence[str],
        subspace: Subspace | None,
        device: str,
        normalizer: Normalizer | None = None,
    ) -> None:
        self.parameter_names = parameter_names
        self.normalizer = normalizer or Normalizer(prior, parameter_names)
        self.subspace = subspace
        self.schema: Schema | None = None
        self.set_parts: list[SetPart] = []
        self.task_parts: list[TaskPart] = []
        self._prior = prior
        self._device = device
        self._store_view: StoreView | None = None
        self._lost_counts: Counter[str] = Counter()
        self.follows_prior = True

    def set_device(self, device: str) -> None:
        """Set the device that holds the simulations. Call it before any are added."""
        self._device = device

    def set_map_version(self, map_version: int) -> None:
        """Replace `normalizer` by that of `map_version`, as a checkpoint may require."""
        if map_version != self.normalizer.map_version:
            self.normalizer = Normalizer(
                self._prior, self.parameter_names, map_version=map_version, validate=False
            )

    def add_sets(
        self,
        theta: ArrayLike,
        sets: Sets,
        schema: Schema,
        round_index: int,
        *,
        check_prior: bool,
        exclude_failed: bool,
    ) -> None:
        """Validate and add pairs of `theta` and `sets`.

        Failed simulations are excluded if `exclude_failed`, and raise a ValueError otherwise.
        """
        names = schema.parameters
        theta = parse_theta(theta, names, layout="batch").detach()
        theta = theta.to(select_prior_dtype(self.normalizer.prior))
        check_theta_bounds(theta, self.normalizer.low, self.normalizer.high, names)
        if len(theta) != len(sets):
            raise ValueError(f"theta holds {len(theta)} simulations, but x holds {len(sets)}.")
        if check_prior:
            check_prior_draws(theta, self.normalizer, names)
        sets, has_failed = schema.screen_simulations(sets)
        failed_count = int(has_failed.sum())
        if failed_count and not exclude_failed:
            raise ValueError(
                f"Simulation {int(has_failed.nonzero()[0])} failed (NaN or inf), and "
                "`exclude_invalid_x=False` forbids excluding it. Padding is not a failure; "
                "for cells that were not measured, pass `allow_missing=True`."
            )
        report_failures(failed_count, len(theta), len(theta) - failed_count, NON_FINITE_CAUSE)
        theta = theta.to(has_failed.device)[~has_failed]
        sets = sets.select_sets(~has_failed)
        _, measured = schema.split_rows(sets.rows)
        check_measurement_resolution(measured, schema.measured, len(sets))
        sets = replace(sets, rows=narrow_dtype(sets.rows))
        if schema.constant:
            reason = "this column must be constant within a set."
            schema.raise_for_cells(sets, schema.flag_nonconstant_cells(sets), reason)
        self.follows_prior &= bool(check_prior) and not failed_count
        part = SetPart(round_index, len(has_failed), theta.to(self._device), sets.to(self._device))
        self.set_parts.append(part)
        self.schema = schema

    def add_simulations(
        self, task: InverseProblem, simulations: SimulationBatch, round_index: int
    ) -> None:
        """Validate and add simulations of `task`. A partly failed pool keeps its valid rows."""
        self._check_same_limits(task)
        usable = simulations.select_usable(task.num_rows[0])
        self._record_failures(task, simulations.count_failures(), len(usable))
        if not task.has_likelihood:
            check_simulator_output(task, usable)
        self.follows_prior &= round_index == 0
        part = TaskPart(round_index, len(simulations), task, usable.to(self._device))
        self.task_parts.append(part)
        self.schema = task.schema

    def add_store(self, task: InverseProblem, store: SimulationStore) -> None:
        """Validate the simulations of `store`, and add them without keeping them in memory."""
        self._check_same_limits(task)
        view, failure_counts = scan_store(task, store)
        self._record_failures(task, failure_counts, view.simulation_count)
        if not task.has_likelihood:
            leading_chunks = view[: view.count_leading_chunks(MAX_VALIDATION_COUNT)]
            check_simulator_output(task, leading_chunks.read_simulations())
        self._store_view = view
        self.schema = task.schema

    def _check_same_limits(self, task: InverseProblem) -> None:
        """Raise a `ValueError` unless `task` is censored as the earlier simulations are."""
        if self.schema is not None and self.schema.limits != task.schema.limits:
            raise ValueError(
                f"The task's censoring limits are {dict(task.schema.limits)}, but those of the "
                f"earlier simulations are {dict(self.schema.limits)}. Use a new trainer."
            )

    def check_lost_simulations(self) -> None:
        """Raise a LostSimulationsError if any simulation timed out or crashed in all attempts."""
        if self._lost_counts:
            raise LostSimulationsError(
                f"{describe_lost_simulations(self._lost_counts)}, also on retry, so the losses "
                "depend on theta and truncate the prior. Fix the simulator or increase the timeout."
            )

    def compute_digest(self) -> str:
        """Return the SHA-256 digest of all simulations. Checkpoints store it."""
        tensors = []
        for set_part in self.set_parts:
            tensors += [set_part.theta, set_part.sets.rows]
        for task_part in self.task_parts:
            tensors += [task_part.simulations.theta, task_part.simulations.values]
        digest = hashlib.sha256(b"" if self._store_view is None else self._store_view.digest)
        for tensor in tensors:
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def list_source_parts(self, first_round: int = 0) -> list[Sequence[Part]]:
        """Group the in-memory parts from `first_round` on: appended sets, pools and fixed sets."""
        task_parts = [part for part in self.task_parts if part.round_index >= first_round]
        groups: list[Sequence[Part]] = [
            [part for part in self.set_parts if part.round_index >= first_round],
            [part for part in task_parts if part.simulations.row_counts is None],
            [part for part in task_parts if part.simulations.row_counts is not None],
        ]
        return [group for group in groups if group]

    def create_batch_sources(
        self, first_round: int = 0, weights: Sequence[SimulationWeights | None] = ()
    ) -> list[SimulationSource]:
        """Return one source for each of `list_source_parts`, with its `weights`, and the store."""
        sources: list[SimulationSource] = [
            self._create_source(parts, None if weight is None else weight.simulations)
            for parts, weight in zip_longest(self.list_source_parts(first_round), weights)
        ]
        if (view := self._store_view) is not None and first_round == 0:
            if view.has_fixed_sets and view.window_count == 1:  # Emulation needs sets in memory.
                sources.append(self._create_task_source(view.task, view.read_simulations()))
            else:
                sources.append(StreamingSource(view, self._create_task_source))
        if not sources or min(map(len, sources)) < _MIN_SIMULATION_COUNT:
            raise ValueError(
                f"Training needs at least {_MIN_SIMULATION_COUNT} simulations, and thousands for "
                "an accurate posterior. Call `append_simulations` first."
            )
        return sources

    def create_coordinate_sampler(
        self, source: SetSource, weights: SimulationWeights | None = None
    ) -> CoordinateSampler:
        """Return a sampler of z with the distribution of `source.z` under its `weights`.

        It samples the prior if the simulations follow it, and resamples fixed points otherwise.
        """
        if weights is not None:
            z = self._compute_coordinates(weights.support_points)
            return partial(_resample_rows, z, weights.support_weights)
        if self.follows_prior:
            return self._sample_prior_coordinates
        return partial(_resample_rows, source.z, None)

    def list_example_solves(self) -> list[SimulationBatch]:
        """Return the first simulations of each part of a task, and of the store."""
        batches = [part.simulations for part in self.task_parts]
        if (view := self._store_view) is not None:
            batches.append(view[: view.count_leading_chunks(_EXAMPLE_COUNT)].read_simulations())
        rows = slice(_EXAMPLE_COUNT)
        return [
            SimulationBatch(batch.theta[rows], batch.designs[rows], batch.values[rows])
            for batch in batches
        ]

    def sample_prior_parameters(self, count: int, stream: RandomStream) -> Parameters:
        """Draw `count` parameter vectors from the prior, in float64."""
        theta = self.normalizer.sample_theta(count, stream)
        return Parameters(theta, self._compute_coordinates(theta))

    def to_tensors(self, first_round: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return θ, x and the mask of prior draws, as sbi's `get_simulations` does."""
        task_parts = self.task_parts
        if (view := self._store_view) is not None:
            stored = view.read_simulations().to(self._device)
            task_parts = [TaskPart(0, len(stored), view.task, stored), *task_parts]
        parts = [part for part in self.set_parts if part.round_index >= first_round]
        parts += [part.sample_sets() for part in task_parts if part.round_index >= first_round]
        if not parts:
            raise ValueError("There are no simulations yet. Call `append_simulations` first.")
        x = Sets.concatenate([part.sets for part in parts]).to_padded()
        if self.schema is not None and self.schema.input_shape:
            x = x.view(-1, *self.schema.input_shape)
        elif x.shape[1] == 1:
            x = x[:, 0]
        prior_masks = [torch.full((len(part.theta), 1), part.round_index == 0) for part in parts]
        return torch.cat([part.theta for part in parts]), x, torch.cat(prior_masks)

    def _record_failures(
        self, task: InverseProblem, counts: FailureCounts, usable_count: int
    ) -> None:
        report_task_failures(task, counts, usable_count)
        self.follows_prior &= not counts.failed
        self._lost_counts += counts.lost

    def _compute_coordinates(self, theta: Tensor) -> Tensor:
        """Return the network's target in float32: the free coordinates of z, or the subspace's."""
        if self.subspace is None:
            return self.normalizer.select_free_coordinates(self.normalizer.to_normal(theta)).float()
        projection = Projection(self.subspace.basis.to(theta))
        batches = theta.split(_PROJECTION_BATCH_SIZE)
        coordinates = [projection.project(self.normalizer.to_normal(batch)) for batch in batches]
        return torch.cat(coordinates).float()

    def _create_source(self, parts: Sequence[Part], weights: Tensor | None) -> SimulationSource:
        if batches := [part.simulations for part in parts if isinstance(part, TaskPart)]:
            task = self.task_parts[0].task
            return self._create_task_source(task, SimulationBatch.concatenate(batches), weights)
        z = self._compute_coordinates(torch.cat([part.theta for part in parts]))
        sets = Sets.concatenate([part.sets for part in parts if isinstance(part, SetPart)])
        return SetSource(z, sets, weights)

    def _create_task_source(
        self, task: InverseProblem, simulations: SimulationBatch, weights: Tensor | None = None
    ) -> PoolSource | SetSource:
        simulations = simulations.to(self._device)
        z = self._compute_coordinates(simulations.theta)
        if simulations.row_counts is None:
            tensors = (simulations.theta, simulations.designs, simulations.values)
            return PoolSource(task, z, *tensors, None if weights is None else weights.to(z.device))
        sets = Sets.from_padded(torch.cat([simulations.designs, simulations.values], -1))
        return SimulatedSetSource(task, z, sets, weights)

    def _sample_prior_coordinates(self, count: int, stream: RandomStream) -> Tensor:
        with stream.as_global():
            theta = self.normalizer.prior.sample(torch.Size([count]))
        return self._compute_coordinates(theta)


def _resample_rows(
    rows: Tensor, weights: Tensor | None, count: int, stream: RandomStream
) -> Tensor:
    return rows[sample_indices(len(rows), weights, count, stream)]
