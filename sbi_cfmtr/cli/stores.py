"""The simulation stores of `simulate` and `train`."""

from pathlib import Path

from ..simulation.store import SimulationStore
from ..tasks.task import Task
from .inputs import connect_scheduler
from .option_groups import DEFAULT_SIMULATION_COUNT, SimulationOptions, TrainingOptions


def fill_store(store: SimulationStore, task: Task, options: SimulationOptions) -> str:
    """Fill `store`, and return a line with its numbers of simulations and failures."""
    simulation_count = options.simulation_count
    seed = options.seed
    if not store.exists():
        simulation_count = simulation_count or DEFAULT_SIMULATION_COUNT
        seed = seed or 0
    with connect_scheduler(options.scheduler):
        counts = store.fill(
            task,
            simulation_count,
            seed=seed,
            num_workers=options.worker_count,
            timeout=options.timeout,
        )
    failures = f"{counts.failed:,} failed"
    if counts.raised:
        failures += f" (first {counts.first_error})"
    failures += "".join(f", {count:,} {reason}" for reason, count in counts.lost.items())
    return f"{store.path} holds {counts.total:,} simulations: {failures}."


def prepare_training_store(
    store: SimulationStore,
    checkpoint_path: Path,
    task: Task,
    simulation_options: SimulationOptions,
    training_options: TrainingOptions,
) -> None:
    """Fill the model's default store, or check the size of a store that the user provides.

    Without `--resume`, the files of an earlier run are deleted with `--force`, and are otherwise
    an error. A store that the user provides is never changed.
    """
    default_store = store if training_options.store_path is None else None
    if not training_options.resume:
        if training_options.force:
            _delete_earlier_run(checkpoint_path, default_store)
        else:
            _check_no_earlier_run(checkpoint_path, default_store)
    expected_count = simulation_options.simulation_count
    if default_store is not None:
        print(fill_store(default_store, task, simulation_options))
    elif expected_count not in (None, len(store)) and store.exists():
        raise ValueError(
            f"{store.path} holds {len(store):,} simulations, not {expected_count:,}. Omit "
            "--num-simulations, or extend the store with `simulate --resume`."
        )


def _delete_earlier_run(checkpoint_path: Path, default_store: SimulationStore | None) -> None:
    if default_store is not None:
        _check_no_other_files(default_store)
        default_store.delete()
    checkpoint_path.unlink(missing_ok=True)


def _check_no_other_files(store: SimulationStore) -> None:
    """Raise a `FileExistsError` if `fill` would reject the directory after `store.delete()`."""
    store_file_count = len(store.files.list_ranges()) + int(store.files.has_index())
    if len(list(store.path.glob("[!.]*"))) > store_file_count:
        raise FileExistsError(
            f"{store.path} holds other files, so --force cannot replace the store. Move them, or "
            "choose another --out."
        )


def _check_no_earlier_run(checkpoint_path: Path, default_store: SimulationStore | None) -> None:
    if checkpoint_path.exists():
        existing_path = checkpoint_path
    elif default_store is not None and len(default_store) > 0:
        existing_path = default_store.path
    else:
        return
    raise FileExistsError(
        f"An earlier run left {existing_path}. Pass --resume to continue from it, or --force to "
        "restart."
    )
