"""`refine_batched`, against closed forms and grids."""

import math

import pytest
import torch
from problems import (
    PRIOR,
    compute_line_posterior,
    create_line_task,
    predict_line,
    sample_times,
    train_posterior,
)
from sbi.utils import BoxUniform
from scipy import special, stats

from sbi_cfmtr import (
    ConvergenceError,
    GaussianNoise,
    StudentTNoise,
    Task,
    get_task,
    refine,
    refine_batched,
)
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.sampling.batch_checked import sample_batch
from sbi_cfmtr.sampling.batch_importance import FIT_DRAW_COUNT
from sbi_cfmtr.sampling.batch_target import BatchTarget


@pytest.fixture
def separate_labels(monkeypatch):
    """The labels of the sets that are passed to `refine`."""
    labels = []

    def record_label(posterior, task, observed, *arguments, **options):
        labels.append(observed.get_label(0))
        return refine(posterior, task, observed, *arguments, **options)

    monkeypatch.setattr("sbi_cfmtr.exact.batched_refinement.refine", record_label)
    return labels


def assert_matches_grid(result, task, rows, axis, sd, predict):
    """Compare the marginals and the evidence with a grid, for two parameters and normal noise."""
    theta = torch.cartesian_prod(axis, axis)
    predictions = predict(theta, rows[None, :, :1]).reshape(len(theta), len(rows), -1)
    cells = torch.distributions.Normal(predictions, sd).log_prob(rows[:, 1:].nan_to_num())
    log_density = cells.where(rows[:, 1:].isfinite(), 0).sum((1, 2))
    log_density += task.get_prior().log_prob(theta)
    spacing = float(axis[1] - axis[0])
    expected_evidence = float(log_density.logsumexp(0)) + 2 * math.log(spacing)
    assert abs(result.log_evidence - expected_evidence) < 4 * result.log_evidence_se + 0.01
    masses = log_density.softmax(0).view(len(axis), -1)
    for draws, marginal in zip(result.samples.T, (masses.sum(1), masses.sum(0)), strict=True):
        cdf = (draws[:, None] < axis + spacing / 2).double().mean(0)
        assert (cdf - marginal.cumsum(0)).abs().max() < 0.07


def test_ragged_sets_match_closed_form_in_one_batch(posterior, task, separate_labels):
    x = task.get_data(24, seed=0)[1]
    state = torch.get_rng_state()
    results = refine_batched(posterior, task, x, 1000, seed=0)
    assert torch.get_rng_state().equal(state)
    assert separate_labels == []
    mean_errors = []
    evidence_errors = []
    for result, padded in zip(results, x, strict=True):
        rows = padded[padded.isfinite().all(1)]
        exact, log_evidence = compute_line_posterior(rows)
        assert result.problem.x_o.equal(rows)
        assert len(result.samples.unique(dim=0)) == 1000 <= result.ess
        whitened = (result.samples - exact.mean) @ exact.scale_tril.inverse().T
        assert (whitened.std(0) - 1).abs().max() < 0.12
        mean_errors.append(whitened.mean(0) * math.sqrt(1000))
        evidence_errors.append((result.log_evidence - log_evidence) / result.log_evidence_se)
    assert torch.cat(mean_errors).square().mean() < 2
    assert 0.3 < torch.tensor(evidence_errors).square().mean() < 2


def test_mode_that_network_lacks_gets_its_mass(posterior, monkeypatch):
    def predict_mirrored(theta, t):
        return theta[:, :1] + (theta[:, 1:] - 0.3).abs() * t[..., 0]

    task = create_line_task(predict_mirrored, sd=0.1)
    times = torch.linspace(-1, 1, 8)[:, None]
    x = [torch.cat([times, 0.2 + slope * times], 1) for slope in (0.8, 1.5)]
    monkeypatch.setattr("sbi_cfmtr.exact.batched_refinement._MIN_SET_COUNT", 2)
    results = refine_batched(posterior, task, x, 1000, seed=0)
    for result, rows in zip(results, x, strict=True):
        assert_matches_grid(
            result, task, rows, torch.linspace(-2.5, 2.5, 251), 0.1, predict_mirrored
        )


def test_sets_at_bound_with_missing_cells_match_grid(separate_labels):
    def predict_pair(theta, t):
        return torch.stack([predict_line(theta, t), theta[:, 1:] * (1 + 0 * t[..., 0])], -1)

    prior = BoxUniform(-torch.ones(2), torch.ones(2))
    task = Task(prior, predict_pair, sample_times, GaussianNoise(0.4), num_rows=(1, 4))
    x = task.simulate(torch.tensor([[1.3, -1.0]]).expand(8, -1), sample_times(8, 3))
    x[::2, 0, 1] = torch.nan
    x[1::3, 1, 2] = torch.nan
    x[0, :, 2] = torch.nan
    results = refine_batched(train_posterior(task, 300, 30), task, x, 1000, seed=0)
    assert len(separate_labels) <= 2
    for result, rows in zip(results, x, strict=True):
        rows = rows[rows[:, 1:].isfinite().any(1)]
        assert_matches_grid(result, task, rows, torch.arange(-0.995, 1, 0.01), 0.4, predict_pair)


@pytest.mark.parametrize(("mass", "sd"), [(0.02, 0.02), (0.5, 0.002)])
def test_batch_finds_narrow_mode_that_its_draws_lack(mass, sd):
    centers = torch.tensor([[-0.5, 0.0], [1.5, 1.0]], dtype=torch.float64)
    sds = torch.tensor([[0.1], [sd]], dtype=torch.float64)

    def compute_log_likelihood(theta, set_indices):
        log_densities = torch.distributions.Normal(centers, sds).log_prob(theta[:, None]).sum(2)
        # Heavy tails give the narrow mode a basin that a search can find.
        log_densities = log_densities.logaddexp(-12 - 3 * (theta[:, None] - centers).norm(dim=2))
        weights = torch.tensor([1 - mass, mass]).log()
        return (log_densities + weights).logsumexp(1) - PRIOR.log_prob(theta.float())

    normalizer = create_line_task().normalizer
    stream = RandomStream(0)
    target = BatchTarget(normalizer, compute_log_likelihood, 3, stream=stream, dtype=torch.float64)
    results = sample_batch(target, centers[0] + 0.1 * torch.randn(3, FIT_DRAW_COUNT, 2), 2000)
    assert results
    for result in results:
        fraction = float((result.checked.z[:, 0] > 0.5).double().mean())
        assert fraction == pytest.approx(mass, abs=5 * math.sqrt(mass * (1 - mass) / 2000))


def test_mode_far_in_tail_of_prior_is_not_missed(monkeypatch):
    """An outlier under Student-t noise has a wide mode near 0, and a narrow one at its value."""
    task = Task(
        [torch.distributions.Normal(0.0, 1.0)],
        lambda theta, t: theta + 0 * t[..., 0],
        sample_times,
        StudentTNoise(0.01, 4),
        num_rows=(1, 8),
    )
    posterior = train_posterior(task, 300, 30)
    x = [torch.tensor([[0.5, y]]) for y in torch.linspace(6.0, 6.7, 8)]
    grid = torch.arange(-6, 8, 5e-4, dtype=torch.float64).numpy()
    monkeypatch.setattr("sbi_cfmtr.exact.batched_refinement.refine", lambda *_, **__: None)
    results = list(zip(x, refine_batched(posterior, task, x, 500, seed=0), strict=True))
    results.append((x[5], refine(posterior, task, x[5], 500, seed=0)))
    for rows, result in results:
        if result is not None:
            log_density = stats.norm.logpdf(grid) + stats.t.logpdf(rows[0, 1], 4, grid, 0.01)
            expected = special.logsumexp(log_density) + math.log(5e-4)
            assert result.log_evidence == pytest.approx(expected, abs=0.15)


def test_batch_compares_log_likelihood_of_every_set(posterior, monkeypatch):
    """A model that reads only the first design is right for the first set, and in `refine`."""
    task = create_line_task(forward=lambda theta, t: predict_line(theta, t[:1]))
    x = create_line_task().simulate(task.sample_prior(8), sample_times(8, 4))
    monkeypatch.setattr("sbi_cfmtr.exact.batched_refinement.refine", lambda *_, **__: None)
    assert refine_batched(posterior, task, x, 200, seed=0) == [None] * 8


def test_failed_set_is_passed_to_refine(posterior, task, separate_labels):
    x = task.simulate(task.sample_prior(8), sample_times(8, 4))
    x[5, :, 0] += 10  # The network accepts none of these rows.
    x[5, :, 1] = x[5, :, 0] / 10
    results = refine_batched(posterior, task, x, 200, seed=0)
    assert separate_labels == ["Set 5"]
    assert results[5].log_evidence == pytest.approx(compute_line_posterior(x[5])[1], abs=0.1)


@pytest.mark.parametrize("problem", ["overridden likelihood", "coupled rows", "large offset"])
def test_batch_rejects_task_that_it_would_evaluate_incorrectly(posterior, monkeypatch, problem):
    forward = {
        "overridden likelihood": predict_line,
        "coupled rows": lambda theta, t: predict_line(theta, t) * t.shape[1] / 4,
        "large offset": lambda theta, t: (predict_line(theta, t) + 4e5) - 4e5,
    }[problem]
    task = create_line_task(forward)
    if problem == "overridden likelihood":
        log_likelihood = task.log_likelihood
        task.log_likelihood = lambda theta, x_o: 2 * log_likelihood(theta, x_o)
    if problem == "large offset":
        monkeypatch.setattr(Task, "dtype", torch.float32)
    monkeypatch.setattr("sbi_cfmtr.exact.batched_refinement.refine", lambda *_, **__: None)
    x = task.simulate(task.sample_prior(8), sample_times(8, 8))
    x[0, 4:] = torch.nan
    assert refine_batched(posterior, task, x, 200, seed=0).count(None) >= 7


def test_error_names_its_set_or_is_returned(posterior, task, monkeypatch):
    def raise_error(*_, **__):
        raise ConvergenceError("The replicates disagree.")

    monkeypatch.setattr("sbi_cfmtr.exact.batched_refinement.refine", raise_error)
    x = task.get_data(2, seed=0)[1]
    with pytest.raises(ConvergenceError, match="Set 0"):
        refine_batched(posterior, task, x)
    errors = refine_batched(posterior, task, x, return_exceptions=True)
    assert [error.__notes__ for error in errors] == [
        [f"It was raised for Set {i}."] for i in (0, 1)
    ]
    with pytest.raises(TypeError, match="then a Task; got SetPosterior and function"):
        refine_batched(posterior, predict_line, x)


def test_rows_of_one_set_are_not_read_as_sets(seir_posterior):
    task = get_task("seir")
    with pytest.raises(ValueError, match="sets of one row.*use `refine`"):
        refine_batched(seir_posterior, task, task.get_observation(3))
