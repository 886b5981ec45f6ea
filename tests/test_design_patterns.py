"""The designs that training covers, and when a simulator's set may be reduced to fewer rows."""

import warnings

import pytest
import torch
from problems import PRIOR, create_line_task, create_trainer_from_task, predict_line, sample_times

from sbi_cfmtr import GaussianNoise, Task
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.problem.design_patterns import DISTINCT_PATTERNS, REPLICATE_PATTERNS

DAYS = torch.arange(40.0)


def collect_sets(inference, step_count):
    """Return the unpadded training sets of the first steps, each sorted by its first column."""
    (source,) = inference._dataset.create_batch_sources()
    batches = [
        source.sample_batch(step, 192, 0, RandomStream(None)).x for step in range(step_count)
    ]
    sets = [x[~x[:, 0].isnan()] for batch in batches for x in batch]
    return [x[x[:, 0].argsort()] for x in sets]


def simulate_independent_rows(theta, t):
    return predict_line(theta, t) + torch.randn(t.shape[:2])


def simulate_complete_series(theta, t):
    return (theta[:, :1] + torch.randn(len(theta), 40)).cumsum(1).gather(1, t[..., 0].long())


@pytest.mark.parametrize("pattern", DISTINCT_PATTERNS)
def test_patterns_select_distinct_rows(pattern):
    for pool_size, row_count, column_count in [(1, 1, 1), (9, 9, 2), (64, 1, 3), (70, 31, 1)]:
        coordinates = torch.randint(5, (500, pool_size, column_count)).float()
        rows = pattern(coordinates, row_count, RandomStream(None)).sort().values
        assert rows.shape == (500, row_count) and (rows.diff() > 0).all()
        assert rows.min() >= 0 and rows.max() < pool_size


@pytest.mark.parametrize("pattern", DISTINCT_PATTERNS + REPLICATE_PATTERNS)
def test_patterns_draw_only_from_their_stream(pattern):
    coordinates = torch.rand(20, 30, 2)
    global_state = torch.get_rng_state()
    first, second = (pattern(coordinates, 7, RandomStream(1)) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, pattern(coordinates, 7, RandomStream(2)))
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize(
    "model, has_replicates",
    [
        ({"forward": predict_line, "noise": GaussianNoise(1.0)}, True),
        ({"simulator": simulate_independent_rows}, True),
        ({"simulator": simulate_complete_series}, False),
    ],
)
def test_training_covers_structured_designs_of_table(model, has_replicates):
    """A uniform subset of 10 of 40 days is any given one of these with probability 1e-9."""
    task = Task(PRIOR, design=DAYS, num_rows=10, **model)
    sets = collect_sets(create_trainer_from_task(task, 4000), 24)
    days, values = torch.stack(sets).unbind(2)
    intervals = days.diff()
    is_contiguous = (intervals == 1).all(1)
    counts = {
        "first": (days == DAYS[:10]).all(1).sum(),
        "last": (days == DAYS[-10:]).all(1).sum(),
        "window": (is_contiguous & (days[:, 0] > 0) & (days[:, -1] < 39)).sum(),
        "regular": ((intervals == intervals[:, :1]).all(1) & (intervals[:, 0] > 1)).sum(),
        "clusters": (((intervals == 1).sum(1) == 8) & (intervals.amax(1) > 5)).sum(),
    }
    assert min(counts.values()) >= 10, counts
    assert ((intervals == 0).any(1).float().mean() > 0.04) == has_replicates
    assert (values.diff()[intervals == 0] != 0).all()


def test_training_covers_windows_of_each_column_and_of_both():
    def sample_sites(set_count, row_count):
        depth = torch.rand(set_count, 1, 1).expand(-1, row_count, 1)
        return torch.cat([torch.rand(set_count, row_count, 2), depth], 2)

    task = Task(PRIOR, predict_line, sample_sites, GaussianNoise(1.0), num_rows=70)
    x = torch.stack(collect_sets(create_trainer_from_task(task, 200), 120))
    x = x[(x[..., 0].diff() > 0).all(1)]
    width, height, depth, _ = (x.amax(1) - x.amin(1)).T
    assert ((width < 0.35) & (height > 0.9)).sum() >= 10
    assert ((width > 0.9) & (height < 0.35)).sum() >= 10
    assert ((width < 0.6) & (height < 0.6)).sum() >= 10
    assert not depth.any()


def simulate_row_count(theta, t):
    return t.shape[1] + torch.rand(len(t), 1).expand(t.shape[:2])


def simulate_offset_for_two_rows(theta, t):
    return simulate_complete_series(theta, t) + 1000 * (t.shape[1] == 2)


def subtract_previous_day(theta, t):
    return t[..., 0].diff(prepend=torch.zeros(len(t), 1)) + 0.5 * torch.rand(len(t), 1)


def has_matching_increments(x):
    return set(x[1:, 0].diff().tolist()) <= set(x[:, 1].floor().tolist())


@pytest.mark.parametrize(
    "simulator, is_consistent",
    [
        (simulate_row_count, lambda x: (x[:, 1].floor() == len(x)).all()),
        (simulate_offset_for_two_rows, lambda x: (x[:, 1] > 500).all() == (len(x) == 2)),
        (subtract_previous_day, has_matching_increments),
    ],
)
def test_set_dependent_simulator_is_called_at_each_design(simulator, is_consistent):
    task = Task(PRIOR, design=DAYS, simulator=simulator, num_rows=(2, 12))
    inference = create_trainer_from_task(task, 300)
    stored = [*task.get_data(100)[1], *inference.get_simulations()[1]]
    sets = collect_sets(inference, 2) + [x[~x[:, 0].isnan()] for x in stored]
    assert {len(x) for x in sets} == set(range(2, 13))
    assert all(map(is_consistent, sets))


def test_get_data_pairs_each_simulated_set_with_its_parameters():
    task = Task(PRIOR, design=sample_times, simulator=predict_line, num_rows=(1, 9))
    theta, x = task.get_data(50)
    torch.testing.assert_close(x[..., 1], predict_line(theta, x), equal_nan=True)


def test_seeded_data_of_forward_task_are_unchanged():
    """Stored benchmark results refer to these sets."""
    x = create_line_task().get_data(3, seed=0)[1]
    assert x[..., 0].isfinite().sum(1).tolist() == [2, 3, 5]
    assert x[:, 0].flatten().tolist() == pytest.approx(
        [0.6, 1.1422, -0.9277, -2.3191, -0.6295, -0.6528], abs=1e-4
    )


def test_directly_simulated_sets_get_missing_values():
    task = Task(PRIOR, simulator=lambda theta, e: torch.randn(*e.shape[:2], 2), num_rows=3)
    (source,) = create_trainer_from_task(task, 400)._dataset.create_batch_sources()
    is_missing = source.sample_batch(0, 400, 0, RandomStream(None)).x.isnan()
    assert is_missing.any()
    assert not is_missing.all(2).any()
    assert source.collect_examples(RandomStream(None)).training_range.has_missing == (True, True)


def test_replicates_are_omitted_if_simulator_rejects_them():
    def simulator(theta, t):
        if (t.sort(1).values.diff(dim=1) == 0).any():
            raise ValueError("Times must be distinct.")
        return simulate_independent_rows(theta, t)

    with warnings.catch_warnings(action="error"):
        inference = create_trainer_from_task(
            Task(PRIOR, design=DAYS, simulator=simulator, num_rows=5), 300
        )
    assert len(inference.get_simulations()[0]) == 300


def simulate_ar1(theta, design):
    values = torch.randn(design.shape[:2])
    for index in range(1, values.shape[1]):
        values[:, index] += theta[:, 0].tanh() * values[:, index - 1]
    return values


@pytest.mark.parametrize(
    "simulator, num_rows",
    [
        (simulate_ar1, (5, 30)),
        (lambda theta, e: theta + torch.randn_like(theta), 2),
        (lambda theta, e: torch.randn(e.shape[:2]) * (1 + torch.arange(e.shape[1])), (2, 6)),
    ],
)
def test_series_without_time_column_is_rejected(simulator, num_rows):
    with pytest.raises(ValueError, match="depend on their order.*Add a time column"):
        create_trainer_from_task(Task(PRIOR, simulator=simulator, num_rows=num_rows), 1000)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x,
        lambda x: torch.poisson(x.exp()),
        lambda x: x - x.mean(1, keepdim=True),
        lambda x: x.sort().values,
    ],
)
def test_exchangeable_or_sorted_rows_need_no_design(transform):
    def simulator(theta, design):
        return transform(theta[:, :1] + torch.randn(design.shape[:2]))

    inference = create_trainer_from_task(Task(PRIOR, simulator=simulator, num_rows=(1, 12)), 2000)
    assert len(inference.get_simulations()[0]) == 2000
