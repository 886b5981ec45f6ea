"""Models that return NaN, raise, hang or crash."""

import os
import time

import numpy as np
import pytest
import torch
from problems import (
    PRIOR,
    assert_close_to,
    compute_line_posterior,
    create_line_task,
    create_trainer_from_task,
    predict_line,
    train_posterior,
)
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr import GaussianNoise, SimulationStore, Task
from sbi_cfmtr.simulation.runner import create_worker_pool, run_simulations

THETA = torch.linspace(-1, 1, 40)[:, None].repeat(1, 2)


def simulate_grid(task, seed, worker_count=1):
    with create_worker_pool(task, worker_count) as pool:
        return run_simulations(task, THETA, seed, pool, show_progress=False)


def create_faulty_task(trigger_fault):
    """Create a line whose `forward` first calls `trigger_fault` with the offsets, (B,)."""

    def forward(theta, times):
        trigger_fault(theta[:, 0])
        return predict_line(theta, times)

    return Task(PRIOR, forward, torch.linspace(-1, 1, 9), GaussianNoise(0.3), num_rows=(1, 8))


def test_draws_do_not_depend_on_worker_count():
    generator = np.random.default_rng()

    def simulate(theta, design):
        shape = design.shape[:2]
        return np.stack([torch.randn(shape), generator.normal(size=shape)], -1)

    task = Task(PRIOR, simulator=simulate, num_rows=3)
    serial_values = simulate_grid(task, seed=5).values
    assert torch.equal(simulate_grid(task, seed=5, worker_count=2).values, serial_values)
    assert len(serial_values.unique()) == serial_values.numel()


def test_exception_affects_one_simulation():
    task = create_faulty_task(lambda offsets: 1 / int(offsets.max() <= 0.99))
    batch = simulate_grid(task, seed=0)
    assert list(batch.errors) == [39]
    assert batch.errors[39].startswith("ZeroDivisionError: division by zero (test_simulation.py:")
    assert batch.values[:39].isfinite().all()
    with pytest.warns(UserWarning, match="of 100 simulations.*ZeroDivisionError"):
        create_trainer_from_task(task, 100)


def test_model_that_always_raises_aborts_early():
    with pytest.raises(RuntimeError, match="None of the first.*ZeroDivisionError"):
        create_trainer_from_task(create_line_task(lambda theta, times: 1 / 0), 100_000)


@pytest.mark.usefixtures("forked_workers")
def test_fill_isolates_and_retries_transient_crash(tmp_path, request):
    marker_path = tmp_path / "crashed"
    test_pid = os.getpid()

    def crash_once(offsets):
        has_finished_probes = len(list(tmp_path.glob("crashing/0*"))) >= 3
        if has_finished_probes and not marker_path.exists() and os.getpid() != test_pid:
            marker_path.touch()
            os._exit(1)

    task = create_faulty_task(crash_once)
    counts = SimulationStore("crashing").fill(task, 40, seed=0, show_progress_bars=False)
    assert marker_path.exists()
    assert not counts.lost
    request.getfixturevalue("in_process_store")
    SimulationStore("reference").fill(task, 40, seed=0, show_progress_bars=False)
    expected_values = SimulationStore("reference").read().values
    assert torch.equal(SimulationStore("crashing").read().values, expected_values)


@pytest.mark.usefixtures("forked_workers")
def test_repeated_timeout_blocks_training_unless_allowed():
    reference = create_trainer_from_task(create_faulty_task(lambda offsets: None), 12, seed=1)
    hanging_offset = float(reference.get_simulations()[0][5, 0])
    task = create_faulty_task(lambda offsets: time.sleep(600 * (hanging_offset in offsets)))
    with pytest.warns(UserWarning, match="1 timed out"):
        inference = create_trainer_from_task(task, 12, seed=1, timeout=2)
    with pytest.raises(ValueError, match="truncate the prior.*allow_lost=True"):
        inference.train(steps=1)
    inference.train(steps=1, allow_lost=True)
    assert len(inference.get_simulations()[0]) == 11


@pytest.mark.analysis
def test_nan_at_other_designs_does_not_bias_posterior():
    def forward(theta, times):
        has_failed = (theta[:, 1:] > 0) & (times[..., 0] > 0.8)
        return predict_line(theta, times).masked_fill(has_failed, torch.nan)

    with pytest.warns(UserWarning, match="returned NaN"):
        posterior = train_posterior(
            create_line_task(forward), 10_000, 400, architecture=SHALLOW_ARCHITECTURE
        )
    x = torch.tensor([[0.0, 0.5]])
    assert_close_to(posterior.sample((4000,), x=x), compute_line_posterior(x)[0], 0.25, 0.2)


@pytest.mark.parametrize(
    "forward",
    [lambda theta, times: times.cumsum(1), lambda theta, times: torch.randn_like(times)],
    ids=["dependent_rows", "random"],
)
def test_forward_with_irreproducible_rows_is_rejected(forward):
    with pytest.raises(ValueError, match="same value for a row whichever other rows"):
        create_trainer_from_task(create_line_task(forward), 50)
