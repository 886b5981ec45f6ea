"""The commands `simulate` and `train`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cli_support import assert_command_fails, run_command
from problems import SMALL_ARCHITECTURE
from trainer_support import reduce_validation_sets

from sbi_cfmtr import Architecture, SimulationStore, load_posterior
from sbi_cfmtr.parallel import WorkerFailure, WorkerPool
from sbi_cfmtr.simulation.jobs import run_job

SCRIPT = """
import torch
from problems import PRIOR, create_line_task, predict_line, sample_times
from sbi_cfmtr import GaussianNoise, Task

def task(gain=1, **options):
    return create_line_task(lambda theta, t: gain * predict_line(theta, t), **options)

def stochastic_task(sd=0.3):
    simulator = lambda theta, t: predict_line(theta, t) + sd * torch.randn(t.shape[:2])
    return Task(PRIOR, design=sample_times, simulator=simulator, num_rows=(2, 6))

def padded_task(parameter_count):
    prior = torch.distributions.Normal(torch.zeros(parameter_count), 1.0)
    forward = lambda theta, t: predict_line(theta[:, :2], t)
    return Task(prior, forward, sample_times, GaussianNoise(0.3), num_rows=4)
"""
TRAIN = ("train", "model.py:task", "--out", "model")
MINIMAL_BUDGET = ("--num-simulations", 20, "--steps", 1)

pytestmark = pytest.mark.usefixtures("in_process_store")


@pytest.fixture(autouse=True)
def task_script(monkeypatch):
    monkeypatch.setattr(Architecture, "from_parameter_count", lambda _: SMALL_ARCHITECTURE)
    Path("model.py").write_text(SCRIPT)
    with reduce_validation_sets():
        yield


def read_files():
    """Return the content of all files below the working directory, except bytecode caches."""
    paths = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.as_posix(): path.read_bytes() for path in paths}


def test_train_writes_model_and_logs_and_does_not_overwrite():
    train = (*TRAIN, "--num-simulations", 100, "--steps", 30)
    run_command(*train, "--log-dir", "logs")
    assert list(Path("logs").glob("events.*"))
    assert not Path("model.checkpoint").exists()
    assert_command_fails(*train, message="model exists")
    assert "stays as it is" in run_command(*train, "--resume")
    assert_command_fails("train", "seir", "--out", "model", "--resume", message="with --task seir")


def test_pretrained_model_is_fine_tuned_on_new_simulations_and_kept():
    run_command(*TRAIN, *MINIMAL_BUDGET)
    files = read_files()
    tune = ("train", "model.py:task", "--set", "num_rows=(1, 16)", "--pretrained", "model")
    for options in ((), ("--resume",)):
        assert_command_fails(*tune, "--out", "model", *options, message="model")
    assert_command_fails("train", "seir", *tune[-2:], "--out", "tuned", message="prior is not")
    assert read_files() == files
    run_command(*tune, "--out", "tuned", *MINIMAL_BUDGET, "--resume")
    assert Path("model").read_bytes() == files["model"]
    original = load_posterior("model").estimator
    tuned = load_posterior("tuned").estimator
    assert tuned.metadata.training_range.row_count_range == (1, 16)
    assert tuned.embedding_net.features.loc.equal(original.embedding_net.features.loc)
    stores = [SimulationStore(f"{name}.simulations").read() for name in ("model", "tuned")]
    assert not torch.isin(stores[0].theta, stores[1].theta).any()
    assert "stays as it is" in run_command(*tune, "--out", "tuned", "--resume")
    resume = (*TRAIN, "--pretrained", "tuned", "--resume")
    assert_command_fails(*resume, message="without this --pretrained model")


def test_force_replaces_model_store_and_checkpoint_and_no_other_file():
    run_command(*TRAIN, "--num-simulations", 30, "--steps", 1)
    old_model = Path("model").read_bytes()
    old_theta = SimulationStore("model.simulations").read().theta
    shutil.copytree("model.simulations", "model2.simulations")
    for name in (
        "model.simulations/.notes",
        "model.checkpoint.bak",
        "model2.checkpoint",
        f".model.v2.{'0' * 32}.partial",
    ):
        Path(name).write_text("unrelated")
    replaced_prefixes = ("model.simulations/0", "model.simulations/store.")
    unrelated_files = {
        name: content
        for name, content in read_files().items()
        if name != "model" and not name.startswith(replaced_prefixes)
    }
    Path("model.checkpoint").write_text("Training fails if it reads this file.")

    run_command(*TRAIN, *MINIMAL_BUDGET, "--seed", 1, "--force")

    new_theta = SimulationStore("model.simulations").read().theta
    assert len(new_theta) == 20
    assert not torch.isin(new_theta, old_theta).any()
    assert Path("model").read_bytes() != old_model
    assert not Path("model.checkpoint").exists()
    assert unrelated_files.items() <= read_files().items()


def test_force_keeps_unrelated_file_in_store_directory():
    run_command("simulate", "model.py:task", "--out", "model.simulations", "--num-simulations", 3)
    unrelated_path = Path("model.simulations/extra.safetensors")
    unrelated_path.write_text("unrelated")
    assert_command_fails(*TRAIN, *MINIMAL_BUDGET, "--force", message="holds other files")
    assert unrelated_path.read_text() == "unrelated"


def test_force_keeps_store_named_by_user():
    simulate = ("simulate", "model.py:task", "--out", "model.simulations")
    assert "holds 20 simulations: 0 failed" in run_command(*simulate, "--num-simulations", 20)
    assert_command_fails(*simulate, message="Pass --resume")
    assert_command_fails(*TRAIN, message="An earlier run left model.simulations")
    store_files = read_files()
    Path("model.checkpoint").write_text("Training fails if it reads this file.")
    train = (*TRAIN, "--simulations", "model.simulations", "--steps", 1)
    assert_command_fails(*train, message="An earlier run left model.checkpoint")
    run_command(*train, "--force")
    assert store_files.items() <= read_files().items()


def test_subspace_flag_is_required_for_many_parameters():
    train = ("train", "model.py:padded_task", "--out", "model", *MINIMAL_BUDGET)
    train += ("--set", "parameter_count=257")
    assert_command_fails(*train, message="With 257 parameters, over 256, pass --subspace")
    run_command(*train, "--subspace")
    basis = load_posterior("model").subspace.basis
    assert basis[:2].square().sum() == pytest.approx(2, abs=1e-3)


class FakeTimeoutPool(WorkerPool):
    """An in-process pool that, with a `timeout` of 2.5, times out for every θ[0] above 1."""

    def __init__(self, task, num_workers, timeout, **_):
        def run_or_time_out(job):
            if timeout == 2.5 and (job.theta[:, 0] > 1).any():
                return WorkerFailure("timed out")
            return run_job(task, job)

        super().__init__(run_or_time_out, 1)
        self.timeout = timeout


@pytest.mark.filterwarnings("ignore:.*timed out")
def test_timeouts_are_reported_and_training_requires_allow_lost(monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.simulation.store.create_worker_pool", FakeTimeoutPool)
    simulate = ("simulate", "model.py:task", "--out", "store", "--num-simulations", 40)
    output = run_command(*simulate, "--timeout", 2.5)
    expected_count = int((SimulationStore("store").read().theta[:, 0] > 1).sum())
    assert f"0 failed, {expected_count} timed out" in output
    train = (*TRAIN, "--simulations", "store", "--steps", 1)
    assert_command_fails(*train, message="pass --allow-lost")
    assert not Path("model").exists()
    assert "Wrote model" in run_command(*train, "--allow-lost")


def test_resume_compares_stochastic_simulator_without_store():
    train = ("train", "model.py:stochastic_task", "--out", "model", "--resume")
    run_command(*train, "--num-simulations", 150, "--steps", 1)
    shutil.rmtree("model.simulations")
    assert "is finished" in run_command(*train)
    assert_command_fails(*train, "--set", "sd=0.4", message="another model")


def test_resume_rejects_outdated_finished_model():
    train = (*TRAIN, "--resume")
    original_options = ("--num-simulations", 150, "--steps", 2, "--seed", 3)

    def assert_only_original_settings_are_accepted():
        assert "is finished" in run_command(*train)
        assert "is finished" in run_command(*train, *original_options)
        for options, message in [
            (("--set", "gain=10"), "another model"),
            (("--set", "sd=0.31"), "another noise"),
            (("--set", "num_rows=(2, 8)"), "num_rows (1, 8), not (2, 8)"),
            (("--num-simulations", 200), "--num-simulations 150, not 200"),
            (("--steps", 5), "--steps 2, not 5"),
            (("--seed", 0), "--seed 3, not 0"),
            (("--subspace",), "--subspace False, not True"),
        ]:
            assert_command_fails(*train, *options, message=message)

    run_command(*train, *original_options)
    content = Path("model").read_bytes()
    assert_only_original_settings_are_accepted()

    simulate = ("simulate", "model.py:task", "--resume", "--num-simulations")
    run_command(*simulate, 160, "--out", "model.simulations")
    assert_command_fails(*train, message="on 150 simulations, but model.simulations now has 160")
    run_command(*simulate, 150, "--out", "other")
    assert_command_fails(*train, "--simulations", "other", message="on other simulations")

    shutil.rmtree("model.simulations")
    assert_only_original_settings_are_accepted()
    assert Path("model").read_bytes() == content

    load_posterior("model").save("model")
    assert_command_fails(*train, message="does not record what it was trained from")


@pytest.mark.distributed
def test_torchrun_trains_on_two_ranks_and_writes_from_one():
    """This also sends a script's task to a real worker process."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launcher += ["--local-addr", "127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launcher, "-m", "sbi_cfmtr", *TRAIN, *map(str, MINIMAL_BUDGET)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("holds 20 simulations") == 1
    assert result.stdout.count("Wrote model") == 1
    assert load_posterior("model").parameter_names == ("offset", "slope")
    assert not Path("model.checkpoint").exists()
