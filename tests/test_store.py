"""The simulation store: interruptions, failures, locking, formats, and training from it."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from problems import (
    PRIOR,
    QUICK_SETTINGS,
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    predict_line,
    sample_times,
    train_with_few_validations,
)
from store_support import (
    FIXTURE_DIRECTORY,
    assert_batches_equal,
    assert_store_rejects,
    create_stochastic_task,
    fill_store,
    read_first_chunks,
)
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr import FMPE_Transformer, SimulationStore, Task, get_task
from sbi_cfmtr.numerics.errors import IncompleteStoreError
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.parallel import WorkerFailure, WorkerPool
from sbi_cfmtr.simulation.jobs import run_job
from sbi_cfmtr.storage.safetensors_file import read_file

pytestmark = pytest.mark.usefixtures("in_process_store")

SLOW_MODEL_SCRIPT = """
import time
import torch
from sbi_cfmtr import Task

def simulate(theta, design):
    time.sleep(0.02)
    return theta + torch.randn(*design.shape[:2])

task = Task(torch.distributions.Normal(0.0, 1.0), simulator=simulate, num_rows=3)
"""


def test_deleted_chunks_are_reproduced():
    task = Task(PRIOR, design=sample_times, simulator=lambda _, t: torch.rand_like(t), num_rows=3)
    store = fill_store("store", task, 500)
    expected = store.read()
    assert len(store) == 500
    assert len(expected.values.unique()) > 0.99 * expected.values.numel()
    for path in list(store.path.glob("0*"))[::3]:
        path.unlink()
    with pytest.raises(IncompleteStoreError, match="of its 500 simulations. Complete"):
        store.read()
    assert_batches_equal(fill_store("store", task, seed=None).read(), expected)


def test_extended_store_equals_single_fill():
    for count in (1, 201, 202, 100, 700):
        store = fill_store("extended", create_line_task(), count)
    assert_batches_equal(store.read(), fill_store("single", create_line_task(), 700).read())


def test_extension_does_not_repeat_noise_of_private_generator():
    for count in (40, 80):  # Each task begins with the same generator state.
        batch = fill_store("store", create_stochastic_task(), count).read()
    noise = batch.values[:, 0, 0] - predict_line(batch.theta, batch.designs)[:, 0]
    assert len(noise.round(decimals=4).unique()) >= 78


def test_fill_rejects_directory_with_other_files():
    Path("notes.txt").touch()
    with pytest.raises(FileExistsError, match="other files"):
        fill_store(".", create_line_task(), 40)


@pytest.mark.parametrize(
    ("forward", "error_type", "message"),
    [
        (lambda theta, t: t.cumsum(1), ValueError, "same value for a row whichever other rows"),
        (lambda theta, t: 1 / 0, RuntimeError, "None of the first.*ZeroDivisionError"),
    ],
    ids=["dependent_rows", "always_raises"],
)
def test_new_store_is_deleted_if_model_is_unusable(forward, error_type, message):
    with pytest.raises(error_type, match=message):
        fill_store("store", create_line_task(forward), 10_000)
    assert not SimulationStore("store").exists()


def test_full_disk_preserves_written_chunks(monkeypatch):
    expected = fill_store("store", create_line_task(), 50).read()
    successful_writes = iter(range(5))

    def fail_after_five_writes(file_descriptor):
        if next(successful_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space.*store"):
        patch.setattr(os, "fsync", fail_after_five_writes)
        fill_store("store", create_line_task(), 100)
    store = SimulationStore("store")
    assert len(store) == 54
    assert_batches_equal(read_first_chunks(store, 50), expected)
    assert not list(store.path.glob("*.partial"))


def test_each_failure_affects_one_simulation_and_is_retried(monkeypatch):
    offsets = fill_store("reference", create_line_task(), 70).read().theta[:, 0].tolist()
    is_fixed = False

    def forward(theta, times):
        if not is_fixed and offsets[67] in theta[:, 0]:
            raise KeyError("no license")
        return predict_line(theta, times).masked_fill(theta[:, :1] == offsets[0], torch.nan)

    def run_job_or_crash(job):
        """Report a crash as a worker does, without the startup of a process for each attempt."""
        if not is_fixed and offsets[64] in job.theta[:, 0]:
            return WorkerFailure("killed its worker")
        return run_job(task, job)

    monkeypatch.setattr(
        "sbi_cfmtr.simulation.store.create_worker_pool",
        lambda *_, **__: WorkerPool(run_job_or_crash, 1),
    )
    task = create_line_task(forward)
    store = fill_store("store", task, 70)
    batch = store.read()
    assert batch.lost == {64: "killed its worker"}
    assert list(batch.errors) == [67]
    assert store.tally().failed == 2
    assert len(batch.valid_indices) == 67
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="1 killed.*allow_lost"):
        FMPE_Transformer.from_store(task, store, **QUICK_SETTINGS).train(steps=1)
    is_fixed = True
    assert fill_store("store", task).read().valid_indices.tolist() == list(range(1, 70))


def test_killed_run_with_two_workers_resumes_to_identical_store():
    Path("model.py").write_text(SLOW_MODEL_SCRIPT)
    command = [Path(sys.executable).with_name("sbi-cfmtr"), "simulate", "model.py:task"]
    command += ["--out", "store", "--num-simulations", "200", "--seed", "3", "--workers", "2"]
    store = SimulationStore("store")
    process = subprocess.Popen(command)
    for _ in range(6000):
        if len(store) >= 20 or process.poll() is not None:
            break
        time.sleep(0.02)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert 20 <= len(store) < 200
    namespace = {}
    exec(SLOW_MODEL_SCRIPT.replace("0.02", "0"), namespace)
    expected = fill_store("uninterrupted", namespace["task"], 200).read()
    assert_batches_equal(fill_store("store", namespace["task"]).read(), expected)


def test_lock_excludes_second_writer_until_released():
    store = fill_store("store", create_line_task(), 3)
    with store.files.acquire_lock():
        with pytest.raises(RuntimeError, match="Another process is filling store"):
            fill_store("store", create_line_task(), 5)
        assert len(store.read()) == 3
    assert len(fill_store("store", create_line_task(), 5)) == 5


def test_stale_soft_lock_is_named_in_error(monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.storage.file_lock.FileLock", filelock.SoftFileLock)
    lock_path = fill_store("store", create_line_task(), 3).path / ".lock"
    lock_path.write_text("12345\nanother-host\n")
    with pytest.raises(RuntimeError, match=f"delete {lock_path}"):
        fill_store("store", create_line_task(), 5)
    lock_path.unlink()
    assert len(fill_store("store", create_line_task(), 5)) == 5


def test_training_reads_every_window_and_no_validation_simulation(monkeypatch, task, x_o):
    monkeypatch.setattr("sbi_cfmtr.training.streaming._WINDOW_BYTES", 500_000)
    settings = QUICK_SETTINGS | {"architecture": SHALLOW_ARCHITECTURE}
    inference = FMPE_Transformer.from_store(task, fill_store("store", task, 4000), **settings)
    training, validation = inference._dataset.create_batch_sources()[0].split_validation(0.05)
    batches = [training.sample_batch(step, 192, 0, RandomStream(None)) for step in range(250)]
    sampled_z = torch.cat([batch.z[:, 0] for batch in batches]).unique()
    assert len(sampled_z) > 0.99 * len(training)
    assert not torch.isin(validation.z[:, 0], sampled_z).any()
    assert len(training._window.source) < 1100
    assert len(training) + len(validation) == 4000
    posterior = inference.build_posterior(train_with_few_validations(inference, steps=300, seed=0))
    assert_close_to(posterior.sample((4000,), x_o), compute_line_posterior(x_o)[0], 0.3, 0.2)


@pytest.mark.parametrize("window_bytes", [2000, 1 << 25])
def test_training_uses_complete_sets_of_simulator(monkeypatch, window_bytes):
    monkeypatch.setattr("sbi_cfmtr.training.streaming._WINDOW_BYTES", window_bytes)
    task = create_stochastic_task(lambda y, theta: y.shape[1] + y.sigmoid() / 2)
    store = fill_store("store", task, np.int64(120))
    inference = FMPE_Transformer.from_store(task, store, **QUICK_SETTINGS)
    x = inference._dataset.create_batch_sources()[0].sample_batch(0, 192, 0, RandomStream(None)).x
    row_counts = x[..., 1].isfinite().sum(1)
    assert torch.equal(x[:, 0, 1].long(), row_counts)
    assert set(row_counts.tolist()) == {2, 3, 4, 5}
    estimator = inference.train(steps=np.int64(2), checkpoint="state")
    assert estimator.metadata.training_range.row_count_range == (2, 5)


def test_format_1_store_opens_and_extends():
    store = SimulationStore(shutil.copytree(FIXTURE_DIRECTORY / "store-format-1", "store"))
    task = get_task("toy")
    batch = store.read()
    assert len(batch) == 6
    assert torch.allclose(batch.values, task.forward(batch.theta, batch.designs))
    assert_batches_equal(read_first_chunks(fill_store("store", task, 9, seed=None), 6), batch)
    path = store.path / "000000002-000000003.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match="damaged"):
        FMPE_Transformer.from_store(task, store)


def test_format_2_store_opens_and_extends():
    store = SimulationStore(shutil.copytree(FIXTURE_DIRECTORY / "store-format-2", "store"))
    batch = store.read()
    assert batch.row_counts.tolist() == [3, 5, 4, 5]
    expected_values = [-1.1339, 1.1048, 1.6536, 0.7481]
    assert batch.values[:, 0, 0].tolist() == pytest.approx(expected_values, abs=1e-4)
    extended = fill_store("store", create_stochastic_task(), 6).read()
    assert torch.equal(extended.theta[:4], batch.theta)
    assert len(extended.valid_indices) == 6
    assert_store_rejects(create_stochastic_task(lambda y, theta: -y), "model")


@pytest.mark.parametrize("version", [1, 2])
def test_rewritten_index_has_same_keys_and_values(version):
    store = SimulationStore(shutil.copytree(FIXTURE_DIRECTORY / f"store-format-{version}", "store"))
    index_path = store.path / "store.safetensors"
    expected_header, expected_tensors = read_file(index_path, "simulation store", version)
    store.files.write_metadata(store.files.read_metadata())
    header, tensors = read_file(index_path, "simulation store", version)
    assert header == expected_header
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
