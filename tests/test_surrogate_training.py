"""The surrogate of `forward`: its error, the stages that it selects, and its files."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from problems import (
    NOISE_SD,
    PRIOR,
    compute_line_posterior,
    create_line_task,
    create_trainer_from_task,
    have_equal_weights,
    predict_line,
    sample_times,
    train_with_few_validations,
)
from safetensors.torch import load_file
from torch.distributions import Binomial, Independent, Normal, Uniform
from trainer_support import MINIMAL_ARCHITECTURE, SHALLOW_ARCHITECTURE, reduce_validation_sets

from sbi_cfmtr import (
    FMPE_Transformer,
    LogNormalNoise,
    PoissonNoise,
    SimulationStore,
    Task,
    get_task,
    load_posterior,
)
from sbi_cfmtr.flow.estimator import SetFlowEstimator
from sbi_cfmtr.inference import preparation
from sbi_cfmtr.surrogates.design_domain import DesignDomain, RowNeighborhood
from sbi_cfmtr.surrogates.error import measure_surrogate_error
from sbi_cfmtr.training import surrogate_fit
from sbi_cfmtr.training.surrogate_fit import StepCounts, SurrogateFit

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def shrink_surrogate(monkeypatch):
    monkeypatch.setattr(preparation, "MIN_SURROGATE_STEP_COUNT", 1)
    monkeypatch.setattr(surrogate_fit, "_WIDTH", 32)
    monkeypatch.setattr(surrogate_fit, "_DEPTH", 1)
    monkeypatch.setattr(surrogate_fit, "_BATCH_SIZE", 128)
    monkeypatch.setattr(surrogate_fit, "_STEP_RATIO", 1)
    monkeypatch.setattr(SetFlowEstimator, "calibrate_solver", lambda *_, **__: None)
    with reduce_validation_sets():
        yield


def create_task(forward, noise):
    return Task(PRIOR, forward, sample_times, noise, num_rows=(1, 8))


def train_on_task(task, solve_count=100, **arguments):
    inference = create_trainer_from_task(
        task, solve_count, seed=0, architecture=SHALLOW_ARCHITECTURE
    )
    train_with_few_validations(
        inference, **{"steps": 300, "seed": 0, "training_batch_size": 96} | arguments
    )
    return inference


def fit_surrogate(task, training_arguments=None, **settings):
    """Return the surrogate of a training that stops before the flow's first step."""
    inference = create_trainer_from_task(
        task, 200, seed=0, architecture=MINIMAL_ARCHITECTURE, **settings
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sbi_cfmtr.training.stages.StagedTraining.run_steps", lambda _: iter(()))
        inference.train(**{"steps": 300, "seed": 0} | (training_arguments or {}))
    return inference.build_posterior().surrogate


@pytest.mark.analysis
def test_surrogate_reduces_kl_and_reports_its_error(task, monkeypatch):
    monkeypatch.setattr(surrogate_fit, "_STEP_RATIO", 2)
    theta, x = task.get_data(300, seed=1)
    exact_log_prob = torch.stack(
        [
            compute_line_posterior(rows[~rows.isnan().any(1)])[0].log_prob(parameters)
            for parameters, rows in zip(theta, x, strict=True)
        ]
    )
    posteriors = [train_on_task(task, emulate=flag).build_posterior() for flag in (False, True)]
    plain_kl, kl = ((exact_log_prob - p.log_prob_batched(theta, x)).mean() for p in posteriors)
    assert kl < 0.7 * plain_kl
    assert posteriors[0].surrogate is None

    surrogate = posteriors[1].surrogate
    design = sample_times(300, 8)
    errors = (surrogate(theta, design)[..., 0] - predict_line(theta, design)) / NOISE_SD
    assert surrogate.error.rms < 0.1
    assert 0.3 < errors.square().mean().sqrt() / surrogate.error.rms < 3
    assert surrogate.measure_error(task) == pytest.approx(surrogate.error, rel=1e-3)
    halved = surrogate.measure_error(create_line_task(sd=NOISE_SD / 2))
    assert halved.kl_bound == pytest.approx(4 * surrogate.error.kl_bound, rel=1e-3)

    posteriors[1].save("model")
    loaded = load_posterior("model").surrogate
    assert torch.equal(loaded(theta, design), surrogate(theta, design))
    assert loaded.measure_error(task) == surrogate.measure_error(task)
    assert loaded.covers_design([[-1.0], [1.0]]) and not loaded.covers_design([[1.1]])
    with pytest.raises(ValueError, match=r"design must have shape \(N, 1\)"):
        loaded(theta, torch.zeros(3, 2))


@pytest.mark.parametrize(
    "forward",
    [
        lambda theta, t: predict_line(theta, t) + 30 * (theta[:, :1] > 0.5),
        lambda theta, t: predict_line(theta, t) + 3 * (200 * theta[:, :1]).sin(),
    ],
    ids=["jump", "oscillation"],
)
def test_inaccurate_surrogate_leaves_training_unchanged(forward, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.training.settings._MIN_DEFAULT_STEP_COUNT", 1)
    monkeypatch.setattr("sbi_cfmtr.training.settings._STEP_COUNT_EXPONENT", 0.5)
    monkeypatch.setattr("sbi_cfmtr.training.settings._SURROGATE_STEP_COUNT_FACTOR", 60)
    monkeypatch.setattr("sbi_cfmtr.training.settings._SURROGATE_STEPS_PER_SOLVE", 1)
    task = create_line_task(forward)
    plain, default = (train_on_task(task, steps=None, emulate=flag) for flag in (False, True))
    assert default.training_settings.step_count > 10 * plain.training_settings.step_count
    assert default.finished and default.build_posterior().surrogate is None
    assert have_equal_weights(
        default.build_posterior().estimator, plain.build_posterior().estimator
    )


def test_default_length_extends_underfitted_surrogate_and_resumes(task, monkeypatch, snapshots):
    monkeypatch.setattr("sbi_cfmtr.training.stages.compute_surrogate_step_count", lambda _: 100)
    monkeypatch.setattr(surrogate_fit, "_MAX_KL_BOUND", math.inf)
    theta, design = PRIOR.sample((300,)), sample_times(300, 8)
    fixed = fit_surrogate(task, {"steps": 100})
    extended = fit_surrogate(task, {"steps": None, "checkpoint": "state"})
    fixed_error, extended_error = (
        (surrogate(theta, design)[..., 0] - predict_line(theta, design)).abs().mean()
        for surrogate in (fixed, extended)
    )
    assert extended_error < 0.7 * fixed_error
    assert len(snapshots) == 28  # One for every 11 of 300 steps.
    for path in (list(snapshots)[9], list(snapshots)[20]):
        resumed = fit_surrogate(task, {"steps": None, "checkpoint": path, "resume_training": True})
        assert have_equal_weights(resumed, extended)


def test_failing_model_has_no_surrogate():
    task = create_line_task(lambda theta, t: predict_line(theta, t) + (theta[:, :1] + 1.5).log())
    with pytest.warns(UserWarning, match="excluded"):
        inference = train_on_task(task, 200, steps=2)
    assert inference._training.surrogate_fit is None


@pytest.mark.parametrize(
    "noise",
    [
        lambda prediction, theta: Uniform(prediction - 1, prediction + 1),
        lambda prediction, theta: Normal(prediction.detach(), 1.0),
        lambda prediction, theta: Independent(Normal(prediction, 1.0), 1),
        lambda prediction, theta: Binomial(20, prediction, validate_args=True),
    ],
    ids=["uniform", "not-differentiable", "joint", "validated-domain"],
)
def test_unsupported_noise_trains_without_surrogate(noise):
    task = create_task(lambda theta, t: predict_line(theta, t).sigmoid(), noise)
    assert train_on_task(task, steps=2)._training.surrogate_fit is None


@pytest.mark.parametrize(
    "noise",
    [PoissonNoise(), LogNormalNoise(0.2), lambda mean, theta: Normal(mean, 0.2 * mean)],
    ids=["poisson", "log-normal", "proportional"],
)
def test_positive_predictions_are_learned_over_many_decades(noise):
    task = create_task(lambda theta, t: (2 * predict_line(theta, t)).exp(), noise)
    surrogate = fit_surrogate(task)
    theta = torch.tensor([[-1.5, 0.5], [1.5, -0.5]])
    design = torch.tensor([[-0.8], [0.8]]).expand(2, -1, -1)
    expected = task.forward(theta, design)
    assert ((surrogate(theta, design) - expected) / noise(expected, theta).stddev).abs().max() < 1


def test_large_offsets_keep_float64_resolution():
    def sample_timestamps(set_count, row_count):
        return 1.7e9 + sample_times(set_count, row_count).double()

    def predict(theta, t):
        return 1e9 + predict_line(theta, t - 1.7e9)

    task = Task(PRIOR, predict, sample_timestamps, create_line_task().noise, num_rows=(1, 8))
    surrogate = fit_surrogate(task)
    theta = torch.tensor([[0.3, -1.0]], dtype=torch.float64)
    design = sample_timestamps(1, 5)
    assert (surrogate(theta, design)[..., 0] - predict(theta, design)).abs().max() < 0.1
    assert surrogate.covers_design(design) and not surrogate.covers_design(design + 3)


def test_surrogate_acts_in_subspace_without_design_columns():
    prior = torch.distributions.MultivariateNormal(torch.zeros(30), torch.eye(30))

    def predict_mean(theta, design):
        return theta.mean(1, keepdim=True).expand(-1, design.shape[1])

    task = Task(prior, predict_mean, None, create_line_task().noise, num_rows=(1, 4))
    surrogate = fit_surrogate(task, subspace=1)
    theta = prior.sample((20,))
    predicted = surrogate(theta, torch.empty(1, 0))
    torch.testing.assert_close(predicted.flatten(), theta.mean(1), atol=0.03, rtol=0)


def test_error_equals_closed_form_divergence():
    theta = PRIOR.sample((2000,))
    values = torch.full((2000, 10, 1), 4.0, dtype=torch.float64)
    error = measure_surrogate_error(
        create_line_task(), values.float() + 0.15, values, theta, torch.zeros(10, 1)
    )
    # A set has 4.5 rows on average.
    assert error == pytest.approx((0.5, 0.5, 4.5 * 0.5**2 / 2, 2000), rel=1e-4)
    error = measure_surrogate_error(
        create_task(torch.exp, PoissonNoise()), values + 1, values, theta, torch.zeros(10, 1)
    )
    assert error.rms**2 == pytest.approx(math.log(5 / 4), rel=0.05)


def test_error_is_finite_at_a_mean_count_of_zero():
    values = torch.zeros(2000, 10, 1, dtype=torch.float64)
    task = create_task(torch.exp, PoissonNoise())
    theta = PRIOR.sample((2000,))
    assert measure_surrogate_error(task, values + 1e-3, values, theta, torch.zeros(10, 1)).rms < 0.3


def test_new_combination_of_known_design_values_is_not_covered():
    arm = torch.randint(2, (30, 64)).float()
    neighborhood = RowNeighborhood(torch.stack([torch.rand(30, 64) + 3 * arm, arm], -1))
    assert neighborhood.contains_rows(torch.tensor([[0.0, 0], [0.5, 0], [3.0, 1], [4.0, 1]]))
    for row in ([0.1, 1], [0.99, 1], [3.5, 0], [2.0, 0]):
        assert not neighborhood.contains_rows(torch.tensor([row]))


def test_fine_grid_and_logarithmic_design_cover_their_ranges():
    for sample_rows in (
        lambda count: torch.linspace(0, 0.7, count).expand(30, -1)[..., None],
        lambda count: (10 * torch.rand(30, count, 1)).exp(),
    ):
        designs = sample_rows(64)
        new_rows = sample_rows(20).double()
        assert DesignDomain.from_rows(designs.flatten(0, 1)).contains_rows(new_rows)
        assert RowNeighborhood(designs).contains_rows(new_rows)


def test_discrete_design_column_covers_only_its_values():
    rows = torch.stack([torch.tensor([0.1, 0.2, 0.8]).repeat(400), torch.rand(1200)], 1)
    domain = DesignDomain.from_rows(rows)
    assert domain.contains_rows(torch.tensor([[0.1, 0.0], [0.8, 1.0]], dtype=torch.float64))
    for row in ([0.5, 0.5], [0.0, 0.5], [0.1, 1.1], [math.nan, 0.5]):
        assert not domain.contains_rows(torch.tensor([row]))


@pytest.mark.parametrize("step_counts", [StepCounts(0, 24), StepCounts(12, 12)])
def test_training_from_store_resumes_in_each_stage(
    task, step_counts, snapshots, in_process_store, monkeypatch
):
    monkeypatch.setattr(surrogate_fit, "_MAX_KL_BOUND", math.inf)
    monkeypatch.setattr(SurrogateFit, "allocate_steps", lambda *_: step_counts)
    SimulationStore("store").fill(task, 150, seed=0, show_progress_bars=False)

    def train_posterior(**arguments):
        inference = FMPE_Transformer.from_store(
            task, "store", architecture=MINIMAL_ARCHITECTURE, show_progress_bars=False
        )
        return inference.build_posterior(inference.train(**arguments))

    expected = train_posterior(steps=24, checkpoint="state")
    assert set(snapshots.values()) == {1, 2}
    for path in list(snapshots)[1:]:
        resumed = train_posterior(checkpoint=path, resume_training=True)
        assert have_equal_weights(resumed.estimator, expected.estimator)
        assert have_equal_weights(resumed.surrogate, expected.surrogate)
        assert resumed.surrogate.error == expected.surrogate.error


def test_format_5_model_keeps_its_surrogate():
    expected = load_file(FIXTURES / "surrogate-format-5-density.safetensors")
    load_posterior(FIXTURES / "surrogate-format-5.safetensors").save("resaved")
    surrogate = load_posterior("resaved").surrogate
    design = expected["x"][:, :1]
    torch.testing.assert_close(surrogate(expected["theta"], design), expected["predictions"])
    error = surrogate.measure_error(get_task("toy", noise_sd=0.3))
    assert error == pytest.approx(expected["error"].tolist(), rel=1e-3)
    assert surrogate.covers_design(design) and not surrogate.covers_design(design + 1)
    with pytest.raises(ValueError, match="prior"):
        surrogate([1.5], design)


def test_format_2_checkpoint_resumes_to_expected_model(monkeypatch):
    monkeypatch.setattr(surrogate_fit, "_WIDTH", 8)
    monkeypatch.setattr(surrogate_fit, "_NEGLIGIBLE_KL_BOUND", math.inf)
    monkeypatch.setattr(surrogate_fit, "_MAX_KL_BOUND", math.inf)
    shutil.unpack_archive(FIXTURES / "checkpoint-format-2-store.tar.xz", "store")
    monkeypatch.setattr("sbi_cfmtr.numerics.precision.has_bfloat16", lambda device: False)
    inference = FMPE_Transformer.from_store(
        get_task("toy", noise_sd=0.3),
        "store",
        architecture=MINIMAL_ARCHITECTURE,
        show_progress_bars=False,
    )
    shutil.copy(FIXTURES / "checkpoint-format-2.safetensors", "state")
    resumed = inference.build_posterior(inference.train(checkpoint="state", resume_training=True))
    expected = load_posterior(FIXTURES / "surrogate-format-5.safetensors")
    assert have_equal_weights(resumed.surrogate, expected.surrogate)
    torch.testing.assert_close(
        dict(resumed.estimator.named_parameters()),
        dict(expected.estimator.named_parameters()),
        atol=1e-3,
        rtol=0,
    )
