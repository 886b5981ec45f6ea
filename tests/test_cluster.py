"""Solves on a Dask scheduler with two workers, all on the loopback interface."""

import os
import signal
import time

import pytest
import torch
from distributed import LocalCluster
from loopback import run_cluster
from problems import PRIOR, sample_times

from sbi_cfmtr import SimulationStore, Task, refine, transport, use_cluster

pytestmark = pytest.mark.distributed


@pytest.fixture
def scheduler_address(tmp_path):
    with run_cluster(tmp_path, 2) as address:
        yield address


def create_in_process_cluster(worker_count):
    """Create a cluster whose scheduler and workers are threads that communicate by TCP."""
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
    )


@pytest.mark.usefixtures("forked_workers")
def test_refine_and_transport_match_local_results(posterior, task, x_o):
    def sample_posteriors():
        exact = refine(posterior, task, x_o, 500, seed=0)
        particles = transport.fit(
            task, x_o, "svn", seed=0, num_particles=64, show_progress_bars=False
        )
        return torch.cat([exact.samples, particles.samples])

    with create_in_process_cluster(2) as cluster, use_cluster(cluster.scheduler_address):
        cluster_samples = sample_posteriors()
    assert torch.allclose(cluster_samples, sample_posteriors(), atol=1e-4)


def test_killed_dask_worker_does_not_change_store(scheduler_address, tmp_path, request):
    marker_path = tmp_path / "killed"
    log_path = tmp_path / "log"

    def simulate(theta, times):
        dask_worker_pid = os.getppid()
        with log_path.open("a") as file:
            print(dask_worker_pid, file=file)
        logged_pids = log_path.read_text().split()
        if len(set(logged_pids)) == 2 and len(logged_pids) > 20 and not marker_path.exists():
            marker_path.touch()
            os.kill(dask_worker_pid, signal.SIGKILL)
        if not marker_path.exists():
            time.sleep(0.05)
        return theta[:, :1] + torch.randn(*times.shape[:2])

    task = Task(PRIOR, design=sample_times, simulator=simulate, num_rows=3)
    cluster_store = SimulationStore("cluster")
    with use_cluster(scheduler_address):
        counts = cluster_store.fill(task, 400, seed=0)
    assert marker_path.exists()
    assert (counts.total, counts.failed, counts.lost.total()) == (400, 0, 0)
    request.getfixturevalue("in_process_store")
    local_store = SimulationStore("local")
    local_store.fill(task, 400, seed=0)
    assert torch.equal(local_store.read().values, cluster_store.read().values)


def test_scheduler_without_workers_times_out(task):
    with (
        create_in_process_cluster(0) as empty_cluster,
        use_cluster(empty_cluster.scheduler_address, patience=0.5),
        pytest.raises(TimeoutError, match="no worker for 0.5 seconds"),
    ):
        SimulationStore("store").fill(task, 10)
