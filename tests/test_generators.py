"""Simulators that hold a random generator."""

import importlib
import random
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from problems import PRIOR, create_trainer_from_task
from scipy import stats

from sbi_cfmtr import Task
from sbi_cfmtr.simulation.jobs import Job, run_job


def sample_uniform(generator, theta, design):
    shape = tuple(design.shape[:2])
    if isinstance(generator, torch.Generator):
        return torch.rand(shape, generator=generator)
    return [[generator.random() for _ in range(shape[1])] for _ in range(shape[0])]


def create_closure_simulator(generator):
    return lambda theta, design: sample_uniform(generator, theta, design)


def create_global_simulator(generator):
    namespace = {"state": {"generators": [generator]}, "sample_uniform": sample_uniform}
    return eval(
        "lambda theta, design: sample_uniform(state['generators'][0], theta, design)", namespace
    )


class Simulator:
    __slots__ = ("generator",)

    def __init__(self, generator):
        self.generator = generator

    def simulate(self, theta, design):
        return sample_uniform(self.generator, theta, design)


def assert_seeded_by_job(load_task):
    """Check that fresh copies of a task, as workers hold them, draw from the seed of each job."""
    jobs = [Job(torch.zeros(2, 2), torch.empty(2, 3, 0), seed=0, offset=i) for i in (0, 2)]
    first_values, second_values = (run_job(load_task(), job) for job in jobs)
    assert not torch.isin(first_values, second_values).any()
    task = load_task()
    assert torch.equal(run_job(task, jobs[1]), second_values)
    assert torch.equal(run_job(task, jobs[0]), first_values)


def assert_copies_are_seeded(simulator):
    pickled = cloudpickle.dumps(Task(PRIOR, simulator=simulator, num_rows=3))
    assert_seeded_by_job(partial(cloudpickle.loads, pickled))


@pytest.mark.parametrize(
    "generator",
    [
        np.random.default_rng(),
        np.random.Generator(np.random.Philox(1)),
        np.random.RandomState(0),
        torch.Generator(),
        random.Random(0),
    ],
    ids=lambda generator: type(generator).__name__,
)
def test_generator_is_seeded_in_closure_global_partial_and_attribute(generator):
    assert_copies_are_seeded(create_closure_simulator(generator))
    assert_copies_are_seeded(create_global_simulator(generator))
    assert_copies_are_seeded(partial(sample_uniform, generator))
    assert_copies_are_seeded(Simulator(generator).simulate)


def test_indirectly_held_generators_are_seeded():
    generator = np.random.default_rng(0)
    draw = np.random.default_rng(0).random
    distribution = stats.norm()
    distribution.random_state = 0
    assert_copies_are_seeded(lambda theta, e: generator.spawn(1)[0].random(e.shape[:2]))
    assert_copies_are_seeded(lambda theta, e: draw(e.shape[:2]))
    assert_copies_are_seeded(lambda theta, e: distribution.rvs(e.shape[:2]))


def test_generator_of_imported_module_is_seeded(monkeypatch):
    Path("noise_source.py").write_text("import numpy\ngenerator = numpy.random.default_rng(0)")
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("noise_source")

    def load_task():
        importlib.reload(module)
        return Task(PRIOR, simulator=lambda _, e: module.generator.random(e.shape[:2]), num_rows=3)

    assert_seeded_by_job(load_task)


def test_job_restores_generator_state():
    generator = np.random.default_rng(0)
    task = Task(PRIOR, simulator=create_closure_simulator(generator), num_rows=3)
    run_job(task, Job(torch.zeros(2, 2), torch.empty(2, 3, 0), seed=0))
    assert generator.random() == np.random.default_rng(0).random()


def test_fixed_seed_inside_simulator_is_rejected():
    def simulate(theta, design):
        return theta.numpy()[:, :1] + np.random.default_rng(0).normal(size=design.shape[:2])

    with pytest.raises(ValueError, match="same random numbers in every call"):
        create_trainer_from_task(Task(PRIOR, simulator=simulate, num_rows=3), 100)
