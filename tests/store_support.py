"""Functions that the tests of simulation stores share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from problems import PRIOR, predict_line, sample_times

from sbi_cfmtr import FMPE_Transformer, SimulationStore, Task

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


def fill_store(path, task, simulation_count=None, **settings):
    store = SimulationStore(path)
    store.fill(task, simulation_count, **{"seed": 3, "show_progress_bars": False} | settings)
    return store


def assert_batches_equal(actual, expected):
    assert torch.equal(actual.theta, expected.theta)
    assert torch.equal(actual.designs, expected.designs)
    assert torch.equal(actual.values, expected.values)


def read_first_chunks(store, chunk_count):
    return store.files.read_chunks(store.files.list_ranges()[:chunk_count])


def create_stochastic_task(
    transform=lambda values, theta: values, design=sample_times, num_rows=(2, 5)
):
    """Create a noisy line whose simulator holds a seeded NumPy generator."""
    generator = np.random.default_rng(0)

    def simulate(theta, times):
        noise = torch.tensor(generator.normal(size=times.shape[:2]))
        return transform(predict_line(theta, times) + noise, theta)

    return Task(PRIOR, design=design, simulator=simulate, num_rows=num_rows)


def assert_store_rejects(task, component, path="store"):
    """Assert that filling and training both name the `component` of `task` that has changed."""
    with pytest.raises(ValueError, match=f"another {component}"):
        fill_store(path, task)
    with pytest.raises(ValueError, match=f"another {component}"):
        FMPE_Transformer.from_store(task, path)
