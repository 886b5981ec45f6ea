"""Invalid input to the public interface raises an error or a warning that names the cause."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from problems import (
    PRIOR,
    create_line_task,
    create_trainer,
    create_trainer_from_task,
    predict_line,
    sample_times,
    train_posterior,
)
from sbi.utils import BoxUniform

from sbi_cfmtr import PoissonNoise, Task, get_task
from sbi_cfmtr.numerics.errors import (
    ImplausibleValueWarning,
    OutOfRangeError,
    UnsupportedObservationError,
)

NAN = torch.nan
INF = torch.inf


@pytest.mark.parametrize(
    ("invalid_set", "message"),
    [
        ([[0.1, 0.2], [0.3, INF]], r"Set 1, row 1, column 1 \('y'\) is inf"),
        ([[NAN, NAN], [0.1, 0.2], [NAN, 0.4]], r"Set 1, row 2, column 0 \('t'\) is nan"),
        ([[NAN, NAN]], "Set 1 is empty"),
        ([[0.1, NAN]], "Set 1 is empty"),
        ([[0.1, 0.2, 0.3]], "Set 1 has rows of 3 columns, but 2"),
        ([[0.1, 0.2]] * 9, "Set 1 has 9 rows, but training covered 1 to 8.*extrapolate.*refine"),
        ([[2.0, 0.2]], r"column 0 \('t'\) is 2, but training covered -1 to 1.*Retrain"),
    ],
)
def test_invalid_set_error_names_set_and_cause(posterior, x_o, invalid_set, message):
    with pytest.raises(ValueError, match=message):
        posterior.sample_batched((5,), x=[x_o, torch.tensor(invalid_set)])


def test_extrapolation_requires_flag(inference, x_o):
    x = x_o.repeat(3, 1)
    with pytest.raises(OutOfRangeError, match="has 12 rows"):
        inference.build_posterior().sample((5,), x=x)
    assert inference.build_posterior().sample((5,), x=x, extrapolate=True).isfinite().all()
    assert inference.build_posterior(extrapolate=True).log_prob(torch.zeros(2), x=x).isfinite()


def test_sample_rejects_batch_of_sets(posterior, x_o):
    with pytest.raises(ValueError, match="sample_batched"):
        posterior.sample((5,), x=torch.stack([x_o, x_o]))


@pytest.mark.parametrize("solver", [None, "adaptive"])
@pytest.mark.parametrize("value", [1e4, -1e30])
def test_implausible_value_warns_and_draws_stay_in_bounds(seir_posterior, value, solver):
    x = torch.tensor([[1.5, value, 3.0], [2.5, 20.0, value]])
    with pytest.warns(ImplausibleValueWarning, match="implausible under the model"):
        draws = seir_posterior.sample((100,), x=x, solver=solver)
    assert ((draws > 0) & (draws < 1)).all()


def test_prior_predictive_sets_emit_no_warning(seir_posterior):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        draws = seir_posterior.sample_batched((1,), get_task("seir").get_data(3000)[1])
    assert draws.isfinite().all()


def test_failed_simulations_are_counted_and_padding_is_not(task):
    theta, x = task.get_data(200)
    x[0] = NAN
    x[1, 0, 1] = NAN
    x[2, 0, 1] = INF
    x[3] = INF
    with pytest.warns(UserWarning, match="4 of 200 simulations"):
        inference = create_trainer(design_columns=1).append_simulations(theta, x)
    assert torch.equal(inference.get_simulations()[0], theta[4:])
    with pytest.raises(ValueError, match="Simulation 0 failed"):
        inference.append_simulations(theta, x, exclude_invalid_x=False)
    x[5, 0, 0] = NAN
    with pytest.raises(ValueError, match="Set 5, row 0, column 0"):
        inference.append_simulations(theta, x)
    assert len(inference.get_simulations()[0]) == 196


def test_missing_values_require_flag_and_training_examples():
    theta = PRIOR.sample((100,))
    x = torch.randn(100, 3)
    x[::2, 1] = NAN
    with pytest.warns(UserWarning, match="50 of 100"):
        strict = create_trainer().append_simulations(theta, x)
    strict.train(steps=1)
    with pytest.raises(ValueError, match="allow_missing=True"):
        strict.build_posterior().sample(x=x[0])
    lenient = create_trainer(allow_missing=True).append_simulations(theta, x)
    lenient.train(steps=1)
    assert lenient.build_posterior().sample(x=x[0]).isfinite().all()
    with pytest.raises(
        UnsupportedObservationError, match="column 2.*no missing values in training"
    ):
        lenient.build_posterior().sample(x=[0.0, 0.0, NAN])


def test_varying_constant_column_is_rejected():
    task = get_task("darcy")
    x = task.get_observation(3)
    x[1, 2] = 1 - x[0, 2]
    with pytest.raises(ValueError, match=r"row 1, column 2 \('e1'\).*constant"):
        train_posterior(task, 200, 1).sample(x=x)


def test_theta_outside_support_error_names_parameter():
    prior = BoxUniform(torch.zeros(2), torch.ones(2))
    theta = prior.sample((30,))
    theta[7, 1] = 1.5
    with pytest.raises(ValueError, match=r"Parameter 1 \('b'\) of simulation 7 is 1.5"):
        create_trainer(prior, parameter_names=["a", "b"]).append_simulations(theta, theta)


def test_proposal_without_density_and_undeclared_proposal_are_rejected(posterior, x_o):
    theta = posterior.sample((300,), x=x_o)
    with pytest.raises(ValueError, match="set_default_x"):
        create_trainer().append_simulations(theta, theta, proposal=posterior)
    with pytest.raises(TypeError, match="`proposal` must have `sample` and `log_prob`"):
        create_trainer().append_simulations(theta, theta, proposal=theta)
    with pytest.raises(ValueError, match="does not look drawn from the prior"):
        create_trainer().append_simulations(theta, theta)
    theta = PRIOR.sample((50,)).repeat(100, 1)  # Repeated prior draws must pass the check.
    assert (
        len(create_trainer().append_simulations(theta, theta, PRIOR).get_simulations()[0]) == 5000
    )


def test_invalid_call_order_or_argument_is_rejected(task, posterior, x_o):
    for call, message in [
        (lambda: create_trainer().train(), "append_simulations"),
        (lambda: create_trainer().build_posterior(), "Call `train` first"),
        (
            lambda: create_trainer().append_simulations(torch.zeros(3, 2), torch.zeros(4, 2)),
            "holds 4",
        ),
        (lambda: create_trainer_from_task(task, 10**12), "num_simulations"),
        (lambda: create_trainer_from_task(task, 10).train(steps=0), "steps"),
        (lambda: posterior.sample((10**12,), x=x_o), "a call returns"),
        (lambda: posterior.sample((1,)), "set_default_x"),
        (lambda: posterior.sample((1,), x=x_o, solver=0), "solver"),
        (lambda: posterior.log_prob(torch.zeros(3), x=x_o), "2 parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_dataframe_columns_are_matched_by_name(posterior, x_o):
    table = pd.DataFrame({"note": list("abcd"), " Y": x_o[:, 1], "T": x_o[:, 0]}).convert_dtypes()
    expected = posterior.sample((5,), x_o, seed=0)
    assert torch.equal(posterior.sample((5,), table, seed=0), expected)
    theta = pd.DataFrame({"slope": expected[:, 1], "offset": expected[:, 0]})
    assert torch.equal(posterior.log_prob(theta, table), posterior.log_prob(expected, x_o))
    with pytest.raises(ValueError, match="0 columns named 't'"):
        posterior.sample((5,), table.rename(columns={"T": "time"}))


def test_masked_cell_is_treated_as_missing(posterior, x_o):
    masked = np.ma.masked_greater(x_o.numpy(), 1.0)
    assert torch.equal(*(posterior.sample((5,), x, seed=0) for x in (masked, x_o[:3])))


def test_ragged_row_error_names_row(posterior):
    with pytest.raises(ValueError, match="Row 1 has 1 cells"):
        posterior.sample((5,), [[0.1, 0.2], [0.3]])


def test_in_place_model_gives_same_log_likelihood(x_o):
    def predict_in_place(theta, t):
        t *= theta[:, None, 1:]
        return theta.mul_(2)[:, None, :1] / 2 + t

    theta = torch.randn(5, 2)
    expected = create_line_task().log_likelihood(theta, x_o)
    for _ in range(2):
        assert torch.allclose(
            create_line_task(predict_in_place).log_likelihood(theta, x_o), expected
        )


def test_negative_poisson_mean_counts_as_failure():
    task = Task(PRIOR, predict_line, sample_times, PoissonNoise(), num_rows=2)
    assert task.log_likelihood([[-1.0, 0.0]], [[0.5, 0.0]]) == -torch.inf
    with pytest.warns(UserWarning, match="negative mean"):
        create_trainer_from_task(task, 200)


def test_invalid_task_is_rejected_before_simulation():
    with pytest.raises(TypeError, match="noise model"):
        Task(PRIOR, predict_line, sample_times, 0.1, num_rows=2)
    with pytest.raises(TypeError, match="Uniform"):
        Task([(0, 1)] * 2, predict_line, sample_times, PoissonNoise(), num_rows=2)
    with pytest.raises(ValueError, match="single precision"):
        Task(
            PRIOR,
            predict_line,
            lambda *shape: 1.7e9 + 3600 * sample_times(*shape),
            PoissonNoise(),
            num_rows=2,
        )
    with pytest.raises(ValueError, match="2 scales for 1"):
        create_trainer_from_task(create_line_task(sd=[0.1, 0.2]), 100)


def test_pool_size_is_limited_if_design_range_grows_with_row_count():
    def create_daily_design(set_count, row_count):
        return torch.arange(row_count).expand(set_count, row_count)

    assert (
        Task(PRIOR, predict_line, create_daily_design, PoissonNoise(), num_rows=(2, 6)).pool_size
        == 6
    )
    assert create_line_task().pool_size == 64
