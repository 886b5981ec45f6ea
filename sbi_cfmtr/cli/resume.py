"""The check by which `train --resume` decides that a finished model needs no retraining."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..posteriors.model_file import read_provenance
from ..simulation.store import SimulationStore
from ..tasks.task import Task
from .errors import format_error
from .inputs import connect_scheduler, load_compatible_posterior
from .option_groups import SimulationOptions, TrainingOptions
from .provenance import Provenance, compute_store_digest
from .stores import fill_store

_RETRAINING_REMEDY = "Add --force to retrain, and omit --resume to replace its default store too."


def check_model_is_current(
    model_path: Path,
    task: Task,
    store: SimulationStore,
    simulation_options: SimulationOptions,
    training_options: TrainingOptions,
    pretrained_digest: str | None,
) -> None:
    """Raise a `ValueError` unless this task, store and these options would produce the model."""
    load_compatible_posterior(model_path, task, training_options.task_name, "cpu")
    header = read_provenance(model_path)
    if header is None:
        raise ValueError(
            f"{model_path} does not record what it was trained from, so --resume cannot tell "
            f"whether it is up to date. {_RETRAINING_REMEDY}"
        )
    provenance = Provenance.from_header(header)
    change = provenance.find_changed_setting(
        task,
        step_count=training_options.step_count,
        seed=simulation_options.seed,
        subspace=training_options.subspace,
        simulation_count=simulation_options.simulation_count,
        pretrained_digest=pretrained_digest,
    )
    if change is None and store.exists():
        change = _compare_with_store(provenance, task, store, simulation_options)
    elif change is None:
        change = _compare_with_new_simulations(provenance, task, simulation_options)
    if change is not None:
        raise ValueError(f"{model_path} was trained {change}. {_RETRAINING_REMEDY}")


def _compare_with_store(
    provenance: Provenance, task: Task, store: SimulationStore, options: SimulationOptions
) -> str | None:
    """Describe how `store` differs from the training simulations, or from those of `task`."""
    requested_count = store.files.read_metadata().requested_count
    if requested_count != provenance.simulation_count:
        return (
            f"on {provenance.simulation_count:,} simulations, but {store.path} now has "
            f"{requested_count:,}"
        )
    if compute_store_digest(store) != provenance.store_digest:
        return f"on other simulations than those in {store.path}"
    with connect_scheduler(options.scheduler):
        try:
            store.check_compatibility(task, timeout=options.timeout)
        except ValueError as error:
            return f"on simulations that do not match the task ({format_error(error)})"
    return provenance.find_changed_probe(task, store)


def _compare_with_new_simulations(
    provenance: Provenance, task: Task, options: SimulationOptions
) -> str | None:
    """Repeat the first simulations of a deleted store, and describe how they differ."""
    options = replace(options, simulation_count=provenance.probe_count, seed=provenance.store_seed)
    with TemporaryDirectory() as directory:
        store = SimulationStore(directory)
        fill_store(store, task, options)
        return provenance.find_changed_probe(task, store)
