"""The lifetime of worker processes, and of the processes that a solver starts."""

import os
import subprocess
import sys
import time
import tomllib
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from packaging.requirements import Requirement

from sbi_cfmtr.parallel import WorkerFailure, WorkerPool, reuse_workers

ROOT = Path(__file__).parents[1]
SLEEP_COMMAND = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
PARENT_SCRIPT = """
import os, pathlib, subprocess, sys
from sbi_cfmtr.parallel import WorkerPool

def run_solver(command):
    child = subprocess.Popen(command)
    pathlib.Path("pids.partial").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.partial", "pids")
    child.wait()

with WorkerPool(run_solver, 1, isolated=True) as pool:
    pool.map([sys.argv[1:]])
"""
# As on Windows, where the value does not change when the parent ends.
CONSTANT_PARENT_PID_SCRIPT = "import os\nos.getppid = lambda pid=os.getppid(): pid\n"


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_processes_exit(pids):
    processes = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    try:
        assert wait_until(lambda: not any(map(is_alive, processes)))
    finally:
        for process in filter(is_alive, processes):
            process.kill()


def test_timeout_kills_solver_children_without_pgrep(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    def run_solver(command):
        for _ in range(5):  # A wrapper that retries a solver which was killed.
            child = subprocess.Popen(command)
            with open(tmp_path / "pids", "a") as file:
                print(child.pid, file=file)
            child.wait()

    with WorkerPool(run_solver, np.int64(1), timeout=1) as pool:
        ((_, outcome),) = pool.run(deque([SLEEP_COMMAND]))
        assert outcome == WorkerFailure("timed out")
        assert_processes_exit(Path("pids").read_text().split())


def test_killed_parent_terminates_worker_and_solver_children_without_getppid(tmp_path):
    Path("sitecustomize.py").write_text(CONSTANT_PARENT_PID_SCRIPT)
    search_path = os.pathsep.join([str(tmp_path), str(ROOT)])
    with subprocess.Popen(
        [sys.executable, "-c", PARENT_SCRIPT, *SLEEP_COMMAND],
        env=os.environ | {"PYTHONPATH": search_path},
        stderr=subprocess.DEVNULL,
    ) as parent:
        has_started = wait_until(Path("pids").exists)
        parent.kill()
        assert has_started
        assert_processes_exit(Path("pids").read_text().split())


def test_map_retries_crash_once_then_raises(tmp_path):
    def crash(job):
        with open(tmp_path / "attempts", "a") as file:
            print(job, file=file)
        os._exit(1)

    with (
        WorkerPool(crash, 1, isolated=True) as pool,
        pytest.raises(RuntimeError, match="killed its worker twice"),
    ):
        pool.map([7])
    assert Path("attempts").read_text().split() == ["7", "7"]


def test_worker_is_not_restarted_after_large_allocation():
    allocations = []

    def allocate_memory(job):
        if job == 1:
            allocations.append(b"x" * 400_000_000)
            time.sleep(1.1)  # loky measures the memory once a second.
        return job, os.getpid()

    with WorkerPool(allocate_memory, 1, isolated=True) as pool:
        jobs, pids = zip(*pool.map([0, 1, 2, 3]), strict=True)
    assert jobs == (0, 1, 2, 3)
    assert len(set(pids)) == 1


@pytest.mark.parametrize(
    "name, incompatible_versions",
    [
        ("cloudpickle", ["3.0.0", "3.1.0", "3.1.1"]),
        ("loky", ["3.5.6", "3.6.0"]),  # They ignore LOKY_MAX_MEMORY_LEAK_SIZE.
        ("psutil", []),  # It only has to be declared.
    ],
)
def test_dependency_bounds_exclude_incompatible_versions(name, incompatible_versions):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    specifiers = {item.name: item.specifier for item in map(Requirement, dependencies)}
    assert not list(specifiers[name].filter(incompatible_versions))


def test_reused_worker_runs_new_function_and_exits_with_block():
    results = []
    with reuse_workers():
        for factor in (2, 3):
            with WorkerPool(lambda x, k=factor: (os.getpid(), k * x), 1, isolated=True) as pool:
                results += pool.map([5])
    (pid, first), (second_pid, second) = results
    assert (first, second, second_pid) == (10, 15, pid)
    assert_processes_exit([pid])
