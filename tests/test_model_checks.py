"""Checks of a user's model: batching, DataFrame outputs, and names that a posterior expects."""

import numpy as np
import pandas as pd
import pytest
import torch
from problems import PRIOR, create_line_task, create_trainer_from_task, predict_line, sample_times
from torch.distributions import Normal

from sbi_cfmtr import GaussianNoise, Task, sample_reference
from sbi_cfmtr.data.schema import Schema

NOISE = GaussianNoise(0.1)


def predict_by_indexing(theta, design):
    return theta[0] + theta[1] * design


def predict_by_unpacking(theta, design):
    offset, slope = theta
    return offset + slope * design


def predict_from_first_set(theta, design):
    offset, slope = theta[0]
    return offset + slope * design


@pytest.mark.parametrize("is_stochastic", [False, True])
@pytest.mark.parametrize(
    ("prior", "predict"),
    [
        (PRIOR, predict_by_indexing),
        (PRIOR, predict_by_unpacking),
        (PRIOR, predict_from_first_set),
        (Normal(0.0, 1.0), lambda theta, design: theta[0] * design),
    ],
)
def test_unbatched_model_is_rejected(prior, predict, is_stochastic):
    def simulate(theta, design):
        return predict(theta, design) + torch.randn_like(design)

    model = {"simulator": simulate} if is_stochastic else {"forward": predict, "noise": NOISE}
    with pytest.raises(ValueError, match=r"A model gets a batch.*theta\[:, k, None\]"):
        Task(prior, design=sample_times, num_rows=4, **model).get_data(20)


def predict_without_row_axis(theta, design):
    return theta[:, 0] + theta[:, 1] * design[..., 0]


@pytest.mark.parametrize(
    "predict",
    [
        lambda theta, design: theta[0] + theta[1] * design[..., 0],
        predict_without_row_axis,
        lambda theta, design: predict_without_row_axis(theta.numpy(), design.numpy()),
    ],
    ids=["unbatched", "no_row_axis", "no_row_axis_numpy"],
)
@pytest.mark.parametrize(
    "use_task",
    [
        lambda task: task.get_data(20),
        lambda task: task.get_data(5),
        lambda task: create_trainer_from_task(task, 100),
        lambda task: sample_reference(task, [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]], 500),
    ],
    ids=["get_data", "set_count_equals_row_count", "from_task", "sample_reference"],
)
def test_broadcasting_error_is_explained(predict, use_task):
    with pytest.raises(ValueError, match="A model gets a batch"):
        use_task(create_line_task(predict, num_rows=5))


def test_broadcasting_error_for_certain_parameters_is_not_attributed_to_batching():
    def predict(theta, design):
        has_stopped_early = bool((theta[:, 0] > 5).any())
        return predict_line(theta, design) + torch.zeros(
            4 if has_stopped_early else design.shape[1]
        )

    with pytest.raises(RuntimeError, match="must match the size"):
        create_line_task(predict).forward([[0.0, 1.0], [9.0, 1.0]], torch.zeros(5, 1))


@pytest.mark.parametrize(
    "simulate",
    [
        lambda theta, design: torch.poisson(0.01 * predict_line(theta, design).exp()),
        lambda theta, design: np.stack([np.random.poisson(np.exp(t[0].item()), 4) for t in theta]),
        lambda theta, design: torch.rand_like(design),
    ],
)
def test_batched_stochastic_model_is_accepted(simulate):
    for seed in range(10):
        task = Task(PRIOR, design=sample_times, simulator=simulate, num_rows=4)
        assert task.get_data(5, seed=seed)[1].shape == (5, 4, 2)


def test_checks_cost_five_solves_once_and_leave_seeded_results_unchanged():
    task = create_line_task()
    first, second = (task.get_data(10, seed=0)[1].nan_to_num() for _ in range(2))
    assert task.solve_count == 20 + 5
    assert torch.equal(first, second)


def predict_frames(theta, design):
    frames = [
        pd.DataFrame({"time": t[:, 0], "low": float(offset), "high": 10 + t[:, 0]})
        for (offset, _), t in zip(theta, design.numpy(), strict=True)
    ]
    return [frame.iloc[:, ::-1] if frame.low[0] > 0 else frame for frame in frames]


def test_dataframe_outputs_are_matched_by_name():
    task = Task(
        PRIOR, predict_frames, sample_times, NOISE, num_rows=2, measured_names=["high", "low"]
    )
    actual = task.forward([[1.0, 0.0], [-2.0, 0.0]], [[0.5]])
    assert actual.tolist() == [[[10.5, 1.0]], [[10.5, -2.0]]]


@pytest.mark.parametrize(
    ("measured_names", "message"),
    [(None, "List these names in `measured_names`"), (["high", "mid"], "columns named 'mid'")],
)
def test_dataframe_outputs_that_cannot_be_matched_are_rejected(measured_names, message):
    task = Task(
        PRIOR, predict_frames, sample_times, NOISE, num_rows=2, measured_names=measured_names
    )
    with pytest.raises(ValueError, match=message):
        task.get_data(20)


def test_dataframe_designs_are_matched_by_name():
    def sample_designs(set_count, row_count):
        return [pd.DataFrame({"dose": [5.0] * row_count, "t": 1.0})] * set_count

    task = Task(PRIOR, predict_line, sample_designs, NOISE, num_rows=1, design_names=["t", "dose"])
    assert task.sample_design(1, 1).tolist() == [[[1.0, 5.0]]]


@pytest.mark.parametrize(
    ("parameters", "design", "measured", "message"),
    [
        (("slope", "offset"), ("t",), ("y",), r"parameters are \('offset', 'slope'\).*\('slope'"),
        (("offset", "rate"), ("t",), ("y",), "parameters are"),
        (("offset", "slope"), ("y",), ("t",), "rows are"),
        (("offset", "slope"), ("t",), ("log_y",), "rows are"),
        (("offset", "slope"), ("t",), ("y", "z"), "rows are"),
    ],
)
def test_compatibility_check_rejects_reordered_or_renamed(parameters, design, measured, message):
    with pytest.raises(ValueError, match=message):
        create_line_task().schema.check_same_names(Schema(parameters, design, measured))


def test_only_default_names_are_compatible_with_any_names():
    unnamed_task = create_line_task(parameter_names=None, design_names=None, measured_names=None)
    unnamed_task.schema.check_same_names(create_line_task().schema)
    create_line_task().schema.check_same_names(unnamed_task.schema)
    create_line_task().schema.check_same_names(Schema(("theta_0", "theta_1"), ("x_0",), ("x_1",)))
    for names in (["theta_1", "theta_0"], ["theta_2", "theta_1"]):
        trained_schema = create_line_task(parameter_names=sorted(names)).schema
        with pytest.raises(ValueError, match="parameters are"):
            create_line_task(parameter_names=names).schema.check_same_names(trained_schema)


def test_numpy_integers_are_accepted_as_counts():
    task = create_line_task(num_rows=np.int64(3), batch_size=np.int64(2))
    assert task.get_data(np.int64(5))[1].shape == (5, 3, 2)
