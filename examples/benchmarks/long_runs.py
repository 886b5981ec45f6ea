"""Measure resumption after kills, peak memory, and scaling with ranks and workers."""

import argparse
import random
import signal
import tempfile
import time
from pathlib import Path

import torch
from commands import run_command, start_command
from common import EVALUATION_SEED, OUTPUT_DIRECTORY, start_benchmark
from loopback import run_cluster

from sbi_cfmtr import SimulationStore, get_task, load_posterior, use_cluster

KILL_COUNT = 20
#: The fraction of kills that wait for progress. The others may occur during startup.
KILL_AFTER_PROGRESS_FRACTION = 0.8
PROGRESS_TIMEOUT_SECONDS = 120


def run_successfully(*arguments: object, launcher: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the result of `run_command`, which must succeed."""
    usage = run_command(*arguments, launcher=launcher)
    assert usage.pop("Exit status") == "0", arguments
    return usage


def run_with_kills(arguments: list, progress_path: Path, max_delay_seconds: float) -> None:
    """Kill and resume a command `KILL_COUNT` times at random moments, then let it finish."""
    for _ in range(KILL_COUNT):
        initial_progress = read_progress(progress_path)
        process = start_command(*arguments, "--resume")
        if random.random() < KILL_AFTER_PROGRESS_FRACTION:
            deadline = time.monotonic() + PROGRESS_TIMEOUT_SECONDS
            while read_progress(progress_path) == initial_progress and time.monotonic() < deadline:
                time.sleep(0.01)
        time.sleep(random.uniform(0, max_delay_seconds))
        process.kill()
        assert process.wait() == -signal.SIGKILL, "The command finished before it was killed."
    run_successfully(*arguments, "--resume")


def read_progress(path: Path) -> int:
    """Return the length of a store, the modification time of a checkpoint, or 0."""
    if path.is_dir():
        return len(SimulationStore(path))
    return path.stat().st_mtime_ns if path.exists() else 0


def measure_kills(directory: Path) -> None:
    """Print whether interrupted runs produce the same store and model as uninterrupted ones."""
    random.seed(0)
    reference_store = SimulationStore(directory / "reference")
    killed_store = SimulationStore(directory / "killed")
    simulate_arguments = ["simulate", "seir", "--num-simulations", 500_000, "--out"]
    run_successfully(*simulate_arguments, reference_store.path)
    run_with_kills([*simulate_arguments, killed_store.path], killed_store.path, 0.5)
    expected = reference_store.read()
    actual = killed_store.read()
    is_equal = (
        torch.equal(actual.theta, expected.theta)
        and torch.equal(actual.designs, expected.designs)
        and torch.equal(actual.values, expected.values)
    )
    print("Same data:", is_equal)

    train_arguments = ["train", "seir", "--steps", 4000, "--simulations", killed_store.path]
    run_successfully(*train_arguments, "--out", directory / "reference.model")
    checkpoint_path = directory / "killed.model.checkpoint"
    run_with_kills([*train_arguments, "--out", directory / "killed.model"], checkpoint_path, 12)
    expected_estimator = load_posterior(directory / "reference.model").estimator
    estimator = load_posterior(directory / "killed.model").estimator
    expected_weights = expected_estimator.state_dict().values()
    is_equal = all(map(torch.equal, estimator.state_dict().values(), expected_weights))
    print("Same model:", is_equal and estimator.solvers == expected_estimator.solvers)


def measure_memory(directory: Path) -> None:
    """Print the time and peak memory of simulation and training, for two store sizes."""
    store_path = directory / "store"
    for count in (100_000, 1_000_000):
        arguments = ["simulate", "seir", "--num-simulations", count, "--out", store_path]
        print(count, "simulate:", run_successfully(*arguments, "--resume"))
        arguments = ["train", "seir", "--simulations", store_path, "--steps", 1500, "--force"]
        print(
            count, "train:", run_successfully(*arguments, "--out", directory / "model"), flush=True
        )


def measure_ranks(directory: Path) -> None:
    """Print the accuracy of training with one rank and with two."""
    theta, x = get_task("seir").get_data(4000, seed=EVALUATION_SEED)
    model_path = directory / "model"
    run_successfully("simulate", "seir", "--out", directory / "store")
    torchrun = ("torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    arguments = ["train", "seir", "--simulations", directory / "store", "--steps", 1500, "--force"]
    for seed in range(2):
        for rank_count, launcher in [(1, ()), (2, (*torchrun, "--nproc-per-node", "2", "-m"))]:
            run_successfully(*arguments, "--seed", seed, "--out", model_path, launcher=launcher)
            log_prob = load_posterior(model_path).log_prob_batched(theta, x, solver=16).mean()
            print(f"Seed {seed}, {rank_count} ranks: mean log density {log_prob:.3f}", flush=True)


def measure_workers(directory: Path) -> None:
    """Print the wall-clock time of 4,000 Firedrake solves, including the workers' startup."""

    def time_fill(store_name: str, worker_count: int = 1) -> float:
        store = SimulationStore(directory / store_name)
        start_time = time.time()
        task = get_task("darcy", backend="firedrake")
        store.fill(task, 4000, seed=0, num_workers=worker_count, show_progress_bars=False)
        return time.time() - start_time

    # The runs that are compared are consecutive, since the speed of a shared machine drifts.
    for count in (1, 2):
        print(f"{count} local: {time_fill(f'local-{count}', count):.1f} s", flush=True)
    for count in (1, 2):
        cluster_directory = directory / f"cluster-{count}"
        cluster_directory.mkdir()
        with run_cluster(cluster_directory, count) as address, use_cluster(address):
            print(f"{count} on Dask: {time_fill(f'dask-{count}'):.1f} s", flush=True)


STUDIES = {
    "kills": measure_kills,
    "memory": measure_memory,
    "ranks": measure_ranks,
    "workers": measure_workers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    run_study = STUDIES[parser.parse_args().study]
    start_benchmark()
    with tempfile.TemporaryDirectory(dir=OUTPUT_DIRECTORY) as directory:
        run_study(Path(directory).resolve())


if __name__ == "__main__":
    main()
