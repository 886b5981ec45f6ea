"""Models for one parameter vector, and outputs that are matched by name."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from problems import PRIOR, assert_close_to, compute_line_posterior, create_line_task, sample_times
from scipy.integrate import solve_ivp

from sbi_cfmtr import GaussianNoise, SimulationStore, Task, sample_posterior

THETA = [[1.0, 2.0], [-3.0, 0.5]]
DESIGN = [[2.4], [0.1], [2.4], [0.0]]


def create_task(forward, measured_names=("low", "high"), *, vectorized=False):
    return Task(
        PRIOR,
        forward,
        sample_times,
        GaussianNoise(0.1),
        num_rows=(1, 8),
        measured_names=measured_names,
        vectorized=vectorized,
    )


def solve_growth(theta, design):
    """Solve y' = θ₀ y², which diverges at the time 1 / θ₀ from y = 1."""
    return solve_ivp(
        lambda t, y: theta[0] * y**2, (0, 2.4), [1.0, 0.0], t_eval=design[:, 0], rtol=1e-8
    )


def predict_line(theta, design):
    return theta[0] + theta[1] * design[:, 0]


def test_forward_receives_sorted_distinct_float64_rows():
    calls = []

    def record_call(theta, design):
        assert theta.dtype == design.dtype == np.float64 and theta.shape == (2,)
        calls.append(design.tolist())
        values = theta[0] + design @ [1, 10]
        design[:] = 0
        return values

    design = torch.tensor([[[2.4, 1], [0.1, 3], [2.4, 0], [0.1, 3]], [[1, 1]] * 4])
    task = Task(PRIOR, record_call, design[0], GaussianNoise(0.1), num_rows=4, vectorized=False)
    actual = task.forward(THETA, design)[..., 0]
    assert calls[-2:] == [[[0.1, 3], [2.4, 0], [2.4, 1]], [[1, 1]]]
    torch.testing.assert_close(actual, torch.tensor([[13.4, 31.1, 3.4, 31.1], [8.0] * 4]))


def test_simulator_draws_independent_noise_for_repeated_rows():
    def simulate(theta, design):
        assert (np.diff(design[:, 0]) >= 0).all()
        return 100 * design[:, 0] + np.random.normal() + np.random.normal(size=len(design))

    task = Task(PRIOR, simulator=simulate, design=sample_times, num_rows=4, vectorized=False)
    np.random.seed(0)
    sets = task.simulate(torch.zeros(2000, 2), DESIGN)
    noise = sets[..., 1] - 100 * sets[..., 0]
    torch.testing.assert_close(noise.T.cov(), 1 + torch.eye(4), atol=0.25, rtol=0)


def create_growth_task(forward, measured_names=("y", "zero")):
    return Task(
        PRIOR,
        forward,
        [0.1, 0.5, 2.4],
        GaussianNoise(0.1),
        num_rows=3,
        measured_names=measured_names,
        vectorized=False,
    )


def test_solver_failure_affects_only_its_theta():
    task = create_growth_task(lambda theta, design: solve_growth(theta, design).y.T)
    actual = task.forward([[1.0, 0], [-1.0, 0]], DESIGN)
    assert actual[0].isnan().all()
    torch.testing.assert_close(actual[1, :, 0], 1 / (1 + torch.tensor(DESIGN)[:, 0]))
    with pytest.warns(UserWarning, match="counts as failed"):  # It fails before the first time.
        assert task.forward([[100.0, 0], [-1, 0]], [[0.5]]).isnan().any(2).tolist() == [[1], [0]]


def test_arithmetic_error_is_a_failure_and_other_errors_propagate():
    task = create_task(lambda theta, design: design * math.exp(theta[0]), ["y"])
    with pytest.warns(UserWarning, match="OverflowError"):
        assert task.forward([[1e4, 0], [0, 0]], [[1.0]]).isnan().flatten().tolist() == [1, 0]
    with pytest.raises(KeyError):
        create_task(lambda theta, design: {}["missing"]).forward(THETA, DESIGN)


@pytest.mark.parametrize("measured_names", [None, ("y", "zero")])
@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_transposed_output_is_rejected(measured_names, row_count):
    table = [0.1, 0.2, 0.3][:row_count]
    task = Task(
        PRIOR,
        lambda theta, design: np.array([design[:, 0], design[:, 0]]),
        table,
        GaussianNoise(0.1),
        num_rows=row_count,
        measured_names=measured_names,
        vectorized=False,
    )
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Transpose it, as in `solution.y.T`"):
            task.get_data(3)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (solve_growth, "returned OdeResult"),
        (lambda theta, design: None, "returned NoneType"),
        (lambda theta, design: np.ones((9, 2)), r"shape \(9, 2\) for \d design rows"),
        (lambda theta, design: np.ones((len(design) - 1, 2)), "failed for all of its first"),
        (lambda theta, design: {"y": design[:, 0], "other": design[:, 0]}, "named 'zero'"),
        (lambda theta, design: {"a": design[:, 0], "b": design[:, 0]}, "named 'y'"),
        (lambda theta, design: {"y": design[:, 0], "zero": design[1:, 0]}, "the same shape"),
    ],
)
def test_invalid_output_names_the_cause(forward, message):
    with pytest.raises(ValueError, match=message):
        create_growth_task(forward).get_data(300, seed=0)


def test_repeated_times_get_a_remedy():
    task = Task(
        PRIOR,
        simulator=lambda theta, design: solve_growth(0 * theta, design).y.T,
        design=[0.1, 0.5],
        num_rows=2,
        vectorized=False,
    )
    with pytest.raises(ValueError, match="t_eval") as caught:
        task.simulate(THETA, DESIGN)
    assert "return_inverse=True" in str(caught.value)


def test_remedy_for_repeated_times_tolerates_solver_failure():
    def solve_distinct_times(theta, design):
        times, indices = np.unique(design[:, 0], return_inverse=True)
        solution = solve_growth(theta, times[:, None])
        return solution.y.T[indices] if solution.success else []

    design = [[2.4, 0.2], [0.5, 0.1], [2.4, 0.1]]
    task = Task(PRIOR, solve_distinct_times, design, GaussianNoise(0.1), vectorized=False)
    actual = task.forward([[1.0, 0], [-1.0, 0]], design)
    assert actual[0].isnan().all()
    torch.testing.assert_close(actual[1, :, 0], 1 / (1 + torch.tensor(design)[:, 0]))


def test_scalar_output_for_several_rows_is_rejected():
    task = create_task(lambda theta, design: theta[0], ["y"])
    with pytest.raises(ValueError, match=r"returned shape \(\) for \d design rows"):
        task.forward(THETA, DESIGN)


@pytest.mark.parametrize(
    ("vectorized", "expected_axes"), [(False, "theta[parameters]"), (True, "theta[sets, param")]
)
def test_model_exception_has_location_and_argument_axes(vectorized, expected_axes):
    def forward(theta, design):
        return theta.rate

    task = create_task(forward, vectorized=vectorized)
    with pytest.raises(AttributeError) as caught:
        task.forward(THETA, DESIGN)
    (note,) = caught.value.__notes__
    assert f".py:{forward.__code__.co_firstlineno + 1}." in note
    assert expected_axes in note


def predict_columns(theta, design):
    time = design[..., 0]
    return {"time": time, "High": 10 + theta[..., 1:] * time, "low": theta[..., :1] + 0 * time}


@pytest.mark.parametrize(
    ("forward", "vectorized"),
    [
        (predict_columns, False),
        (lambda *inputs: pd.DataFrame(predict_columns(*inputs)), False),
        (predict_columns, True),
        (lambda *inputs: list(map(predict_columns, *inputs)), True),
        (lambda *x: pd.DataFrame({k: v.flatten() for k, v in predict_columns(*x).items()}), True),
    ],
)
def test_outputs_are_matched_by_name(forward, vectorized):
    actual = create_task(forward, vectorized=vectorized).forward(THETA, [[2.0], [1.0]])
    assert actual.tolist() == [[[1, 14], [1, 12]], [[-3, 11], [-3, 10.5]]]


def test_dict_of_tensors_keeps_gradients():
    theta = torch.tensor(THETA, requires_grad=True)
    create_task(predict_columns, vectorized=True).forward(theta, [[3.0]]).sum().backward()
    assert theta.grad.tolist() == [[1, 3], [1, 3]]


def test_exact_posterior_matches_closed_form(x_o):
    expected, log_evidence = compute_line_posterior(x_o)
    result = sample_posterior(create_line_task(predict_line, vectorized=False), x_o, seed=0)
    assert_close_to(result.samples, expected, mean=0.1, sd=0.1)
    assert abs(result.log_evidence - log_evidence) < 0.1


def test_store_of_workers_equals_that_of_batched_model(tmp_path, forked_workers):
    stores = [SimulationStore(tmp_path / name) for name in ("batched", "unbatched")]
    stores[0].fill(create_line_task(), 40, seed=0)
    stores[1].fill(create_line_task(predict_line, vectorized=False), 40, seed=0, num_workers=2)
    torch.testing.assert_close(*(store.read().values for store in stores))
