"""The encoder reads dependence between rows, and the trainer enables this only if there is any."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.distributions import Normal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from trainer_support import MINIMAL_ARCHITECTURE, SHALLOW_ARCHITECTURE, InterruptingTracker

from sbi_cfmtr import FMPE_Transformer, SetTransformerEmbedding, load_posterior
from sbi_cfmtr.data.schema import Schema
from sbi_cfmtr.data.sets import Sets
from sbi_cfmtr.networks.neighbor_features import NeighborFeatures, NeighborSettings
from sbi_cfmtr.networks.neighbor_search import find_neighbors, sort_along_curve
from sbi_cfmtr.networks.neighbor_subsets import sample_subsets
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.training.mixture_fit import fit_mixture
from sbi_cfmtr.training.row_dependence import detect_row_dependence
from sbi_cfmtr.training.set_source import SetSource

ROW_COUNT = 30
PRIOR_SD = 0.5
DETECTION_FUNCTION = "sbi_cfmtr.inference.preparation.detect_row_dependence"


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def simulate_brownian_motion(set_count, row_count=ROW_COUNT):
    """Return the log volatilities, (B, 1), and sorted rows of (time, value)."""
    theta = PRIOR_SD * torch.randn(set_count, 1)
    gaps = torch.empty(set_count, row_count).exponential_(row_count)
    values = (theta.exp() * gaps.sqrt() * torch.randn_like(gaps)).cumsum(1)
    return theta, torch.stack([gaps.cumsum(1), values], -1)


def create_trainer(theta, x, architecture=MINIMAL_ARCHITECTURE, **settings):
    trainer = FMPE_Transformer(
        [Normal(0.0, PRIOR_SD)],
        design_columns=1,
        architecture=architecture,
        show_progress_bars=False,
        **settings,
    )
    return trainer.append_simulations(theta, x)


def create_embedding(x, axis_weights):
    neighbors = NeighborFeatures(Sets.from_padded(x), NeighborSettings(axis_weights))
    return SetTransformerEmbedding(x, 8, 8, neighbors=neighbors).eval()


def detect_dependence(theta, design_columns, values):
    names = tuple(f"design_{index}" for index in range(len(design_columns)))
    sets = Sets.from_padded(torch.stack([*design_columns, values], -1))
    return detect_row_dependence(Schema(("theta",), names, ("y",)), [SetSource(theta, sets)])


@pytest.mark.parametrize("axis_weights", [(1.0, 0.0), (1.0, 2.0)])
@pytest.mark.parametrize("row_count", [1, 5, 70])
def test_summary_is_invariant_to_order_padding_and_batch(axis_weights, row_count):
    x = torch.randint(4, (3, row_count, 4)).float()  # Designs, distances and values all have ties.
    x[..., 3][torch.rand(3, row_count) < 0.3] = torch.nan
    embedding = create_embedding(x, axis_weights)
    expected = embedding(x)
    assert expected.isfinite().all()
    assert torch.equal(embedding(x[:, torch.randperm(row_count)]), expected)
    padded = torch.cat([x, torch.full((3, 60, 4), torch.nan)], 1)
    assert_close(embedding(padded[:, torch.randperm(row_count + 60)]), expected)
    assert_close(embedding(x[1:2]), expected[1:2])


@pytest.mark.parametrize(("axis_count", "row_count"), [(1, 200), (2, 40), (4, 40)])
def test_neighbors_equal_nearest_predecessors(axis_count, row_count):
    x = sort_along_curve(torch.rand(1, row_count, axis_count).double(), (1.0,) * axis_count)
    neighbors = find_neighbors(x, 3)
    distances = np.where(np.tri(row_count, k=-1, dtype=bool), cdist(x[0], x[0]), np.nan)
    expected = torch.from_numpy(np.sort(distances)[:, :3])
    actual = (neighbors.gather_values(x)[0] - x[0, :, None]).norm(dim=-1)
    assert_close(actual, expected, rtol=3e-3, atol=0, equal_nan=True)


def test_window_contains_nearest_predecessor_of_most_rows_in_large_set():
    x = sort_along_curve(torch.rand(1, 1000, 2).double(), (1.0, 1.0))
    distances = np.where(np.tri(1000, k=-1, dtype=bool), cdist(x[0], x[0]), np.inf)
    assert np.mean(find_neighbors(x, 1).indices[0, :, 0].numpy() == distances.argmin(1)) > 0.85


def test_element_count_of_operations_is_linear_in_row_count():
    class ElementCounter(TorchDispatchMode):
        element_count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.element_count += result.numel() if torch.is_tensor(result) else 0
            return result

    x = torch.rand(1, 4000, 3)
    embedding = create_embedding(x[:, :50], (1.0, 1.0))
    element_counts = []
    for row_count in (400, 4000):
        with ElementCounter() as counter:
            embedding(x[:, :row_count])
        element_counts.append(counter.element_count)
    assert 9 < element_counts[1] / element_counts[0] < 10.1


def test_features_are_independent_of_units_and_offsets():
    x = simulate_brownian_motion(20)[1].double()
    features = []
    for rows, weight in ((x, 1.0), (x * torch.tensor([1e3, 1e-6]) + torch.tensor([2e9, 0]), 1e-3)):
        torch.manual_seed(0)
        neighbors = NeighborFeatures(Sets.from_padded(rows), NeighborSettings((weight,)))
        features.append(neighbors.float()(rows))
    assert_close(*features, atol=1e-3, rtol=0)


def test_independent_replicates_train_exactly_as_without_detection():
    theta = PRIOR_SD * torch.randn(300, 1)
    times = torch.randint(8, (300, 16)) / 8
    x = torch.stack([times, (3 * times + 2 * theta).sin() + 0.3 * torch.randn_like(times)], -1)
    with patch(DETECTION_FUNCTION, return_value=None):
        expected = create_trainer(theta, x).train(steps=2, seed=0)
    estimator = create_trainer(theta, x).train(steps=2, seed=0)
    assert_close(estimator.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_detection_accepts_correlation_whose_mean_is_zero():
    theta = torch.randn(300, 1)
    values = torch.randn(300, 16)
    for index in range(1, 16):
        values[:, index] += 0.9 * theta[:, 0].tanh() * values[:, index - 1]
    assert detect_dependence(theta, [torch.arange(16.0).expand(300, 16)], values) is not None


def test_metric_separates_labeled_series_and_ignores_other_columns():
    times, values = simulate_brownian_motion(900, 6)[1].view(300, 18, 2).unbind(-1)
    labels = torch.arange(3.0).repeat_interleave(6).expand(300, 18)
    design_columns = [1000 * times, labels, torch.randn(300, 18), torch.rand(300, 1).expand(-1, 18)]
    weights = detect_dependence(torch.randn(300, 1), design_columns, values)
    time_weight, label_weight, covariate_weight, constant_weight = weights
    assert label_weight > 1000 * time_weight > 4 * covariate_weight
    assert constant_weight == 0


@pytest.mark.parametrize("axis_weights", [None, (3.0,)])
def test_emulation_is_considered_only_for_independent_rows(axis_weights):
    with (
        patch(DETECTION_FUNCTION, return_value=axis_weights),
        patch("sbi_cfmtr.inference.preparation.find_emulation_source", return_value=None) as find,
    ):
        create_trainer(*simulate_brownian_motion(20, 4)).train(steps=1)
    assert find.called == (axis_weights is None)


def test_fitted_mixture_matches_profile_likelihood_of_brownian_motion():
    theta, x = simulate_brownian_motion(400)
    neighbors = NeighborFeatures(Sets.from_padded(x), NeighborSettings((1.0,))).float()
    fit_mixture(neighbors, [SetSource(theta, Sets.from_padded(x))], 160)
    x = simulate_brownian_motion(200)[1]
    both_scales = neighbors.compare_neighbors(x)
    linear_scale = both_scales._replace(
        values=both_scales.values[..., :1],
        differences=both_scales.differences[..., :1],
        is_missing=both_scales.is_missing[..., :1],
    )
    gaps, increments = x.diff(dim=1, prepend=torch.zeros(200, 1, 2)).unbind(-1)
    increments = increments / (neighbors.scale * neighbors.difference_scale)[0]
    expected = ((increments.square() / gaps).mean(1).log() + gaps.log().mean(1)).mean() / 2
    expected -= math.log(8) / ROW_COUNT  # The loss omits the weights of the 8 components.
    assert math.isclose(neighbors.mixture.compute_loss(linear_scale), expected, abs_tol=0.05)


def test_subsets_contain_distinct_rows_before_padding():
    x = torch.arange(24.0).view(2, 12, 1)
    x[0, 5:] = torch.nan
    batches = [sample_subsets(x, 3, RandomStream(seed)) for seed in range(200)]
    subsets = [batch for batch in batches if batch is not x]
    assert {subset.shape[1] for subset in subsets} == set(range(3, 12))
    for subset in subsets:
        for rows, source_rows, source_count in zip(subset[..., 0], x, (5, 12), strict=True):
            values = set(rows[rows.isfinite()].tolist())
            assert len(values) == min(len(rows), source_count)
            assert values <= set(source_rows.flatten().tolist())
    assert all(sample_subsets(x, 12, RandomStream(seed)) is x for seed in range(20))


def test_encoder_distinguishes_subset_from_set_with_same_rows():
    x = torch.rand(2, 12, 2)
    embedding = create_embedding(x, (1.0,)).train()
    batches = (sample_subsets(x, 3, RandomStream(seed)) for seed in range(20))
    subset = next(batch for batch in batches if batch is not x)
    flagged, unflagged = (
        embedding.encode_rows(rows, padded=False)[0] for rows in (subset, subset[..., :2])
    )
    assert ((flagged - unflagged).abs().amax(-1) > 1e-3).all()


@pytest.mark.analysis
def test_subsets_do_not_bias_posterior_if_row_count_depends_on_theta():
    theta = PRIOR_SD * torch.randn(3000, 1)
    x = torch.rand(3000, 4, 2)
    is_small = theta[:, 0] < -PRIOR_SD
    x[is_small, 2:] = torch.nan
    trainer = create_trainer(theta, x, SHALLOW_ARCHITECTURE)
    with patch(DETECTION_FUNCTION, return_value=(1.0,)):
        trainer.train(training_batch_size=48, steps=400, seed=0)
    draws = trainer.build_posterior().sample_batched(
        (50,), x[is_small][:40], show_progress_bars=False, extrapolate=True
    )
    # Over half of the training sets of 2 rows are subsets, whose θ is above the threshold.
    assert_close(torch.std_mean(draws), torch.std_mean(theta[is_small]), atol=0.1, rtol=0)


def test_volatility_posterior_matches_grid():
    trainer = create_trainer(*simulate_brownian_motion(2000), SHALLOW_ARCHITECTURE)
    trainer.train(training_batch_size=48, steps=150, seed=0)
    trainer.build_posterior().save("model")
    x = simulate_brownian_motion(40)[1]
    draws = load_posterior("model").sample_batched(
        (200,), x[:, torch.randperm(ROW_COUNT)], show_progress_bars=False, extrapolate=True
    )[..., 0]

    gaps, increments = x.diff(dim=1, prepend=torch.zeros(40, 1, 2)).unbind(-1)
    grid = torch.linspace(-2.5, 2.5, 500)[:, None]
    square_sums = (increments.square() / gaps).sum(1)
    log_likelihood = -ROW_COUNT * grid - square_sums / 2 * (-2 * grid).exp()
    probabilities = (log_likelihood - (grid / PRIOR_SD).square() / 2).softmax(0)
    mean = (probabilities * grid).sum(0)
    sd = (probabilities * (grid - mean).square()).sum(0).sqrt()
    assert math.isclose((draws.std(0) / sd).median(), 1, abs_tol=0.2)
    assert ((draws.mean(0) - mean) / sd).abs().median() < 0.6


@pytest.mark.filterwarnings("ignore:Training was interrupted")
@pytest.mark.parametrize("axis_weights", [None, (3.0,)])
def test_checkpoint_keeps_its_encoder_regardless_of_detection(axis_weights):
    simulations = simulate_brownian_motion(200, 10)
    with patch(DETECTION_FUNCTION, return_value=axis_weights):
        trainer = create_trainer(*simulations, tracker=InterruptingTracker(6))
        trainer.train(steps=8, seed=0, checkpoint="state")
        assert not trainer.finished
        expected = create_trainer(*simulations).train(steps=8, seed=0)
    resumed = create_trainer(*simulations).train(checkpoint="state", resume_training=True)
    assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)
