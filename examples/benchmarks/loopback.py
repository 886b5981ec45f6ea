"""A Dask scheduler and its workers, as separate processes on this machine."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distributed import Client

#: Dask's self-monitoring would otherwise use a tenth of two cores.
LOW_OVERHEAD_ENVIRONMENT = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
}
NETWORK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.05


@contextmanager
def run_cluster(directory: Path, worker_count: int) -> Iterator[str]:
    """Start a cluster, and yield its address. The workers have this process's `sys.path`."""
    scheduler_path = directory / "scheduler.json"
    environment = os.environ | LOW_OVERHEAD_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    processes = []

    def start_process(*arguments: str) -> None:
        command = [sys.executable, "-m", "dask", *arguments, *NETWORK_OPTIONS]
        command += ["--scheduler-file", str(scheduler_path)]
        processes.append(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))

    try:
        start_process("scheduler", "--port", "0")
        address = wait_for_address(scheduler_path)
        for _ in range(worker_count):
            start_process("worker", "--nthreads", "1", "--local-directory", str(directory))
        with Client(address) as client:
            client.wait_for_workers(worker_count, TIMEOUT_SECONDS)
        yield address
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait(TIMEOUT_SECONDS)


def wait_for_address(scheduler_path: Path) -> str:
    """Return the address that a starting scheduler writes to the JSON file `scheduler_path`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if scheduler_path.exists() and (text := scheduler_path.read_text()).endswith("}"):
            return json.loads(text)["address"]
        time.sleep(POLL_SECONDS)
    raise TimeoutError(f"The Dask scheduler did not start within {TIMEOUT_SECONDS} seconds.")
