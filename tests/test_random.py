"""Random streams, and the rule that library code does not draw from the global generators."""

import ast
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import have_equal_weights, train_posterior

import sbi_cfmtr
from sbi_cfmtr.numerics.random import RandomStream

SAMPLING_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("multinomial", "bernoulli", "poisson", "normal_", "uniform_", "exponential_"),
}
#: In torch, the initialization of a layer and a distribution's sampler take no generator.
GLOBAL_BY_CONVENTION = {"__init__", "rsample", "_sample_log_gamma"}


def sample_global_generators():
    return [float(torch.rand(())), np.random.randn(), random.random()]


def seed_global_generators(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def test_stream_equals_seeded_global_generators():
    seed_global_generators(3)
    expected = [torch.randn(20).tolist(), *(sample_global_generators() for _ in range(3))]
    stream = RandomStream(3)
    actual = [torch.randn(20, generator=stream.generator).tolist()]
    with stream.as_global():
        actual.append(sample_global_generators())
        with stream.as_global():
            actual.append(sample_global_generators())
    with stream.as_global():
        actual.append(sample_global_generators())
    assert actual == expected


def test_stream_restores_global_generators_after_error():
    seed_global_generators(1)
    expected = sample_global_generators()
    seed_global_generators(1)
    with pytest.raises(ZeroDivisionError), RandomStream(2).as_global():
        sample_global_generators()
        raise ZeroDivisionError
    assert sample_global_generators() == expected


def test_seeded_calls_neither_read_nor_advance_global_generators(task, x_o):
    def run_pipeline(global_seed):
        seed_global_generators(global_seed)
        expected = sample_global_generators()
        seed_global_generators(global_seed)
        posterior = train_posterior(task, 200, 3)
        draws = posterior.sample((5,), x=x_o, seed=1)
        refined = sbi_cfmtr.refine(posterior, task, x_o, 5, seed=1).samples
        assert sample_global_generators() == expected
        return posterior.estimator, torch.cat([draws, refined])

    first_estimator, first_draws = run_pipeline(1)
    second_estimator, second_draws = run_pipeline(2)
    assert have_equal_weights(first_estimator, second_estimator)
    assert torch.equal(first_draws, second_draws)


def test_library_passes_generator_to_every_sampling_function():
    calls = [
        (f"{path.name}:{node.lineno}", [keyword.arg for keyword in node.keywords])
        for path in Path(sbi_cfmtr.__file__).parent.rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef) and function.name not in GLOBAL_BY_CONVENTION
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in SAMPLING_FUNCTIONS
    ]
    assert len(calls) > 30
    assert [location for location, keywords in calls if "generator" not in keywords] == []
