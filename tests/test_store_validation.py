"""Detection of a task that differs from the one that filled a simulation store."""

import types

import numpy as np
import pytest
from problems import PRIOR, create_line_task, predict_line, sample_times
from store_support import (
    assert_batches_equal,
    assert_store_rejects,
    create_stochastic_task,
    fill_store,
)

from sbi_cfmtr import FMPE_Transformer, GaussianNoise, Task, get_task
from sbi_cfmtr.numerics.errors import IncompleteStoreError

pytestmark = pytest.mark.usefixtures("in_process_store")


def test_store_accepts_other_noise_and_rejects_other_model_prior_or_seed():
    fill_store("store", create_line_task(), 20)
    fill_store("store", create_line_task(sd=1.0), 30)
    for task, settings, message in [
        (create_line_task(lambda theta, t: 1.01 * predict_line(theta, t)), {}, "another model"),
        (get_task("toy"), {}, "another prior"),
        (create_line_task(), {"seed": 4}, "seed 3, not 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            fill_store("store", task, 40, **settings)


def test_store_rejects_forward_changed_in_small_region():
    max_slope = fill_store("store", create_line_task(), 600).read().theta[:, 1].max()

    def shift_interior(theta, times):  # Changes 2% of the prior mass.
        return predict_line(theta, times) + 0.05 * ((theta[:, :1] - 0.5).abs() < 0.03)

    def shift_extreme(theta, times):
        return predict_line(theta, times) + 0.05 * (theta[:, 1:] >= max_slope)

    def fail_in_tail(theta, times):
        return predict_line(theta, times) / (theta[:, :1] < 2)

    for forward in (shift_interior, shift_extreme, fail_in_tail):
        assert_store_rejects(create_line_task(forward), "model")


def test_store_accepts_batch_dependent_solver_error():
    def forward(theta, times):
        return predict_line(theta, times) * (1 + 3e-3 * (7 * theta.sum()).sin())

    task = create_line_task(forward)
    fill_store("store", task, 100)
    assert len(fill_store("store", task, 101)) == 101


def test_comparison_of_slow_model_stops_at_time_limit(monkeypatch):
    fill_store("store", create_line_task(), 100)
    task = create_line_task()
    task.select_dtype()
    initial_count = task.solve_count
    clock = types.SimpleNamespace(monotonic=lambda: 2.0 * task.solve_count)
    monkeypatch.setattr("sbi_cfmtr.simulation.model_comparison.time", clock)
    FMPE_Transformer.from_store(task, "store")
    assert 25 <= task.solve_count - initial_count <= 30


def test_stored_nan_is_solved_again_once_forward_succeeds():
    failing_task = create_line_task(lambda theta, t: predict_line(theta, t) / (theta[:, :1] < 1))
    fill_store("store", failing_task, 100)
    task = create_line_task()
    with pytest.raises(IncompleteStoreError, match="now succeeds.*`fill`"):
        FMPE_Transformer.from_store(task, "store")
    assert_batches_equal(fill_store("store", task).read(), fill_store("new", task, 100).read())
    FMPE_Transformer.from_store(task, "store")


def test_store_rejects_edited_simulator():
    fill_store("store", create_stochastic_task(), 150)
    for transform in (lambda y, theta: 1.02 * y, lambda y, theta: y + (theta[:, :1] > 1.8)):
        assert_store_rejects(create_stochastic_task(transform), "model")
    assert_store_rejects(create_stochastic_task(num_rows=(1, 5)), "num_rows")


def test_unseedable_simulator_is_compared_in_distribution():
    def create_task(noise_sd):
        def simulate(theta, times):
            noise = np.random.default_rng().normal(0, noise_sd, times.shape[:2])
            return predict_line(theta, times).numpy() + noise

        return Task(PRIOR, design=sample_times, simulator=simulate, num_rows=6)

    fill_store("store", create_task(1.0), 200)
    FMPE_Transformer.from_store(create_task(1.0), "store")
    assert_store_rejects(create_task(3.0), "model")


def test_store_rejects_edited_design_range():
    def create_task(design):
        noise = GaussianNoise(1.0)
        return Task(PRIOR, predict_line, design, noise, num_rows=(1, 8), design_names=["t"])

    fill_store("store", create_line_task(), 10)
    fill_store("stochastic", create_stochastic_task(), 10)
    for design in (
        lambda *shape: 1.03 * sample_times(*shape),
        lambda *shape: sample_times(*shape).clamp(max=0.9),
    ):
        assert_store_rejects(create_task(design), "design")
        assert_store_rejects(create_stochastic_task(design=design), "design", "stochastic")
    equivalent_task = create_task(lambda *shape: np.random.default_rng().uniform(-1, 1, shape))
    FMPE_Transformer.from_store(equivalent_task, "store")
