"""Seeded simulations of the observed rows and the new rows in one run of a simulator."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..monitoring.progress import create_progress_bar
from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..parallel import WorkerPool
from ..problem.inverse_problem import InverseProblem
from ..simulation.jobs import Job, SimulationPool, run_job

#: The simulations form at least this many jobs. It is fixed, so that results do not depend on the
#: number of workers.
_MIN_JOB_COUNT = 16
_PROGRESS_DELAY_SECONDS = 10.0
#: The difference between the durations of two batches excludes the overhead of a call.
_TIMED_BATCH_SIZES = (2, 10)
_SECONDS_PER_HOUR = 3600


class Simulations(NamedTuple):
    """B simulations of a `JointDesign`.

    Attributes:
        draw_indices: The index of each one's posterior draw, (B,).
        observed: The cells that the observed set has measured, (B, C).
        new: The cells of the new rows, (B, P · V).
    """

    draw_indices: Tensor
    observed: Tensor
    new: Tensor

    def select(self, indices: Tensor | slice) -> "Simulations":
        """Return the simulations at `indices`, which may be a mask."""
        return Simulations(*(values[indices] for values in self))


class JointDesign:
    """The observed rows and the new rows, in the order in which the simulator receives them.

    A cell's index is its position in the flattened (N + P, V) output of the simulator.

    Args:
        task: The task.
        observed_rows: The observed set, (N, F). N may be 0.
        design: The new rows, (P, E).

    Attributes:
        rows: The designs of all rows, (N + P, E).
        observed_design: The observed ones among `rows`, (N, E).
        observed_cells: The indices of the measured cells, (C,), in ascending order.
        observed_values: Their values in float64, (C,).
        new_cells: The indices of the cells of `design`, in its order, (P · V,).
        repeated_cells: For each of `new_cells`, the position in `observed_cells` of a cell with
            the same design and column, or -1.
    """

    def __init__(self, task: InverseProblem, observed_rows: Tensor, design: Tensor) -> None:
        observed_rows = observed_rows.cpu()
        # Sorting by all columns makes the result independent of the order of the observed rows.
        observed_rows = observed_rows[_sort_lexicographically(observed_rows)]
        observed_design, measured = task.schema.split_rows(observed_rows)
        row_count, self.column_count = measured.shape
        rows = _merge_rounded_rows(observed_design, design)
        labels = _label_rows(rows)

        order = _sort_for_simulator(task, rows)
        self.rows = rows[order]
        self.observed_design = self.rows[order < row_count]
        cells = torch.arange(len(rows) * self.column_count).view(len(rows), -1)[order.argsort()]
        is_measured = ~measured.isnan()
        self.observed_cells, cell_order = cells[:row_count][is_measured].sort()
        self.observed_values = measured[is_measured][cell_order].double()
        self.new_cells = cells[row_count:].flatten()
        self._is_measured = is_measured[order[order < row_count]]

        keys = (labels[order, None] * self.column_count + torch.arange(self.column_count)).flatten()
        positions = torch.full_like(keys, -1)
        positions.scatter_(0, keys[self.observed_cells], torch.arange(len(self.observed_cells)))
        self.repeated_cells = positions[keys[self.new_cells]]

    def select_measured_cells(self, values: Tensor) -> Tensor:
        """Select the measured cells from simulations of `observed_design`: (B, N, V) -> (B, C)."""
        return values[:, self._is_measured]


class JointSimulator:
    """Runs a simulator at posterior draws. Use `create_joint_simulator`.

    Attributes:
        joint: The design.
        theta: The posterior draws, (M, D).
    """

    def __init__(
        self,
        joint: JointDesign,
        theta: Tensor,
        pool: SimulationPool,
        progress_bar: tqdm,
        stream: RandomStream,
        *,
        job_size: int,
        input_dtype: torch.dtype,
    ) -> None:
        self.joint = joint
        self.theta = theta
        self._pool = pool
        self._progress_bar = progress_bar
        self._stream = stream
        self._job_size = job_size
        self._input_dtype = input_dtype

    def simulate(self, draw_indices: Tensor) -> Simulations:
        """Simulate all rows once for each of `draw_indices`, (B,)."""
        values = self._run_jobs(draw_indices, self.joint.rows).flatten(1)
        return Simulations(
            draw_indices, values[:, self.joint.observed_cells], values[:, self.joint.new_cells]
        )

    def simulate_observed_rows(self, draw_indices: Tensor) -> Tensor:
        """Simulate only the observed rows, and return the measured cells, (B, C)."""
        values = self._run_jobs(draw_indices, self.joint.observed_design)
        return self.joint.select_measured_cells(values)

    def _run_jobs(self, draw_indices: Tensor, rows: Tensor) -> Tensor:
        jobs = [
            Job(
                self.theta[indices],
                rows.expand(len(indices), -1, -1),
                self._stream.sample_seed(),
                input_dtype=self._input_dtype,
            )
            for indices in draw_indices.split(self._job_size)
        ]
        outcomes = self._pool.map(jobs, self._record_job)
        values = torch.cat([outcome.cpu() for outcome in outcomes if isinstance(outcome, Tensor)])
        return values.where(values.isfinite(), torch.nan)

    def _record_job(self, job: Job, outcome: Tensor | str) -> None:
        if isinstance(outcome, str):
            raise ValueError(
                f"The simulator raised an exception for a design of {job.designs.shape[1]:,} rows. "
                f"A forecast simulates the observed rows and the new rows in one call. {outcome}"
            )
        self._progress_bar.update(len(outcome))


@contextmanager
def create_joint_simulator(
    task: InverseProblem,
    theta: Tensor,
    joint: JointDesign,
    stream: RandomStream,
    *,
    simulation_count: int,
    worker_count: int,
) -> Iterator[JointSimulator]:
    """Start the workers for at most `simulation_count` simulations, for the duration of a block."""
    input_dtype = theta.dtype if task.accepts_float64 else torch.float32
    with (
        WorkerPool(partial(run_job, task), worker_count) as pool,
        create_progress_bar(
            "Forecasting", simulation_count, unit="sim", delay=_PROGRESS_DELAY_SECONDS
        ) as progress_bar,
    ):
        seconds = _estimate_simulation_seconds(task, theta[0], joint.rows, input_dtype)
        if (hours := seconds * simulation_count / pool.num_workers / _SECONDS_PER_HOUR) > 1:
            emit_warning(
                f"The forecast's {simulation_count:,} simulations may take {hours:,.1f} hours. To "
                "shorten it, use more workers, or request fewer draws and simulations."
            )
        yield JointSimulator(
            joint,
            theta,
            pool,
            progress_bar,
            stream,
            job_size=min(task.batch_size, simulation_count // _MIN_JOB_COUNT + 1),
            input_dtype=input_dtype,
        )


def _estimate_simulation_seconds(
    task: InverseProblem, theta: Tensor, rows: Tensor, input_dtype: torch.dtype
) -> float:
    """Estimate the duration of one more simulation of `rows`, (R, E), at `theta`, (D,)."""
    durations = []
    for size in _TIMED_BATCH_SIZES:
        job = Job(theta.repeat(size, 1), rows.repeat(size, 1, 1), 0, input_dtype=input_dtype)
        start_time = time.perf_counter()
        run_job(task, job)
        durations.append(time.perf_counter() - start_time)
    return (durations[1] - durations[0]) / (_TIMED_BATCH_SIZES[1] - _TIMED_BATCH_SIZES[0])


def _merge_rounded_rows(observed_design: Tensor, design: Tensor) -> Tensor:
    """Concatenate the rows, and replace each float32 row by a float64 row that rounds to it."""
    rows = torch.cat([observed_design, design])
    is_precise = torch.cat(
        [torch.full([len(part)], part.dtype == torch.float64) for part in (observed_design, design)]
    )
    labels = _label_rows(rows.float())
    sources = torch.full_like(labels, -1)
    sources = sources.scatter(0, labels[is_precise], is_precise.nonzero()[:, 0])[labels]
    return rows.where((is_precise | (sources < 0))[:, None], rows[sources])


def _label_rows(rows: Tensor) -> Tensor:
    """Return an index for each of `rows`, (R, E), which only equal rows share."""
    return torch.nn.functional.pad(rows, (0, 1)).unique(dim=0, return_inverse=True)[1]


def _sort_lexicographically(rows: Tensor) -> Tensor:
    """Return the stable order of `rows`, (R, E), by the first column, the second, and so on."""
    return torch.from_numpy(np.lexsort([np.arange(len(rows)), *rows.numpy().T[::-1]]))


def _sort_for_simulator(task: InverseProblem, rows: Tensor) -> Tensor:
    """Return the order of the task's design table if it has all `rows`, else ascending order."""
    table = task.design_sampler.source
    if isinstance(table, Tensor):
        labels = _label_rows(torch.cat([table.cpu(), rows.to(table.dtype)]))
        positions = torch.full_like(labels, -1)
        positions.scatter_(0, labels[: len(table)], torch.arange(len(table)))
        if (row_positions := positions[labels[len(table) :]]).min() >= 0:
            return row_positions.argsort(stable=True)
    return _sort_lexicographically(rows)
