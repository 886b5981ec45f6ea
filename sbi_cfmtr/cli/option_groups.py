"""Parsed options that are passed together from a command to its implementation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

DEFAULT_SIMULATION_COUNT = 10_000


@dataclass(frozen=True, kw_only=True)
class SimulationOptions:
    """The options for filling a store.

    Attributes:
        simulation_count: The total number of simulations. None means that of an existing store,
            or else `DEFAULT_SIMULATION_COUNT`.
        seed: The random seed. None means that of an existing store, or else 0.
        worker_count: The number of local worker processes.
        scheduler: The address of a Dask scheduler, which replaces the local workers.
        timeout: The time limit of one solve, in seconds.
    """

    simulation_count: int | None
    seed: int | None
    worker_count: int
    scheduler: str | None
    timeout: float | None


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The options of `train` that do not concern simulation.

    Attributes:
        task_name: The task as the user named it.
        store_path: A store that the user provides. With None, `train` fills one beside the model.
        pretrained_path: A model from whose weights training starts.
        step_count: The number of training steps. With None, the trainer selects it.
        device: The network's device.
        subspace: Whether the flow acts only in the informed subspace.
        allow_lost: Whether to train although simulations timed out or crashed.
        log_directory: The directory for TensorBoard's event files.
        resume: Whether to continue from the store and the checkpoint of an earlier run.
        force: Whether to replace the model and, unless `resume` is set, to delete both.
    """

    task_name: str
    store_path: Path | None
    pretrained_path: Path | None
    step_count: int | None
    device: str
    subspace: bool
    allow_lost: bool
    log_directory: Path | None
    resume: bool
    force: bool


class PopulationOptions(NamedTuple):
    """The values of `--predict`, `--num-samples`, `--seed`, `--workers` and `--scheduler`."""

    predict_path: Path | None
    sample_count: int
    seed: int
    worker_count: int
    scheduler: str | None


class TableFormat(NamedTuple):
    """The options for dates and for long form, in the order in which commands declare them.

    Attributes:
        origin: The date or clock time of the model's time 0.
        unit: The model's unit of time.
        date_order: The order of day, month and year. None detects it.
        quantity_column: In long form, the column that names each row's quantity. None detects it.
        value_column: In long form, the column of values. None detects it.
    """

    origin: str | None = None
    unit: str | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    quantity_column: str | None = None
    value_column: str | None = None


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """A table of measurements.

    Attributes:
        path: The CSV, TSV or xlsx file.
        group_column: The column whose values divide the table into sets. With None it is one set.
        sheet: The sheet of a workbook.
        format: How its dates and its long form are read.
    """

    path: Path
    group_column: str | None = None
    sheet: str | None = None
    format: TableFormat = TableFormat()
