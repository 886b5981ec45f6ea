"""Tasks with categorical design columns, default row counts or no design, and their commands."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import torch
from cli_support import assert_command_fails, run_command
from problems import train_posterior
from scipy import stats
from torch.distributions import Normal
from trainer_support import MINIMAL_ARCHITECTURE

from sbi_cfmtr import (
    CensoredNoise,
    FMPE_Transformer,
    GaussianNoise,
    SimulationStore,
    Task,
    read_table,
    refine,
    sample_posterior,
)
from sbi_cfmtr.simulation.runner import create_worker_pool

DESIGN = pd.DataFrame({"well": ["02", "1"] * 3, "note": "x", "hours": [1, 1, 2, 2, 3, 3]})
INDEXED_DESIGN = [[1, 0], [1, 1], [2, 0], [2, 1], [3, 0], [3, 1]]
TABLE = "date,well,what,result\n2024-03-01 9:00,1,y,<0.5\n2024-03-01 11:00,2,y,2.4\n"
DATE_OPTIONS = ("--origin", "2024-03-01 8:00", "--unit", "hours")


def predict_slopes(theta, design):
    return theta.gather(1, design[..., 1].long()) * design[..., 0]


def create_task(design=DESIGN, **arguments):
    defaults = {
        "noise": CensoredNoise(GaussianNoise(0.5), lower=0.5),
        "design_names": ["hours", "well"],
        "measured_names": ["y"],
        "categories": {"well": [2, 1]},
    }
    return Task(Normal(torch.zeros(2), 1.0), predict_slopes, design, **defaults | arguments)


def compute_grid_moments():
    """Return the posterior means and sds for `TABLE`, in which the slopes are independent."""
    grid = np.linspace(-6, 6, 4001)
    likelihoods = np.stack([stats.norm.pdf(2.4, 3 * grid, 0.5), stats.norm.cdf(0.5, grid, 0.5)])
    weights = likelihoods * stats.norm.pdf(grid)
    weights /= weights.sum(1, keepdims=True)
    mean = weights @ grid
    return mean, np.sqrt(weights @ grid**2 - mean**2)


def test_design_table_holds_labels_and_sets_default_row_counts():
    task = create_task()
    assert task.num_rows == (1, 6)
    assert sorted(task.sample_design(1, 6)[0].tolist()) == INDEXED_DESIGN
    expected = [10, 1, 20, 2, 30, 3]
    for design in (DESIGN, INDEXED_DESIGN, DESIGN[["hours", "well"]].to_numpy().tolist()):
        assert task.forward([10.0, 1.0], design).flatten().tolist() == expected


@pytest.mark.parametrize(
    "convert",
    [
        lambda frames: frames,
        lambda frames: np.array([frame[["hours", "well"]] for frame in frames], dtype=object),
        lambda frames: {
            name: np.array([frame[name] for frame in frames]) for name in ("well", "hours")
        },
    ],
)
def test_design_function_may_return_labels(convert, monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.problem.design_sampler._PROBE_ROW_COUNT", 12)
    task = create_task(lambda count, rows: convert([DESIGN[:rows]] * count), num_rows=(1, 6))
    assert task.sample_design(2, 6).tolist() == [INDEXED_DESIGN] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"categories": {"site": ["a"]}}, "key 'site'"),
        ({"categories": {"well": {"1", "2"}}}, "must be a list of distinct"),
        ({"categories": {"well": "12"}}, "must be a list of distinct"),
        ({"categories": {"well": [1, "1"]}}, "must be a list of distinct"),
        ({"categories": {"well": ["1", "3"]}}, "Row 0, column 'well' holds '02'"),
        ({"design": DESIGN.assign(well="A"), "categories": None}, "task's `categories`"),
        ({"design": DESIGN.assign(hours=np.nan)}, "Row 0 of the design is nan in column 'hours'"),
        ({"design": [[1.0, 2.0]]}, "an index from 0 to 1"),
        ({"design": lambda count, rows: torch.rand(count, rows, 2)}, "an index from 0 to 1"),
        ({"design": None, "measured_names": None}, "needs `measured_names`"),
    ],
)
def test_invalid_categories_or_design_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_task(**arguments)


def test_task_without_design_is_fitted_but_not_simulated():
    task = create_task(None)
    Path("data.csv").write_text(TABLE)
    table = read_table("data.csv", task, origin="2024-03-01 8:00", unit="hours")
    samples = sample_posterior(task, table, seed=0).samples.numpy()
    mean, sd = compute_grid_moments()
    assert (samples.mean(0) - mean) / sd == pytest.approx([0, 0], abs=0.1)
    assert samples.std(0) == pytest.approx(sd, rel=0.1)
    for operation in (lambda: task.get_data(1), lambda: FMPE_Transformer.from_task(task, 100)):
        with pytest.raises(ValueError, match="`design_names` but no `design`"):
            operation()


def test_label_that_design_never_has_gives_warning():
    for design in (DESIGN, lambda count, rows: torch.ones(count, rows, 2)):
        with pytest.warns(UserWarning, match=r"no rows with the labels .*'3'\] of 'well'"):
            create_task(design, categories={"well": [2, 1, 3]})


def test_store_rejects_reordered_labels(monkeypatch):
    # Starting a worker process would take most of the time.
    monkeypatch.setattr(
        "sbi_cfmtr.simulation.store.create_worker_pool",
        lambda task, *_, **__: create_worker_pool(task),
    )
    store = SimulationStore("store")
    store.fill(create_task(INDEXED_DESIGN), 20)
    store.check_compatibility(create_task(INDEXED_DESIGN))
    with pytest.raises(ValueError, match="Its categories are"):
        store.check_compatibility(create_task(INDEXED_DESIGN, categories={"well": [1, 2]}))


def test_model_file_alone_reads_labels_limits_and_dates(monkeypatch):
    monkeypatch.setattr("sbi_cfmtr.report.html.encode_figure", lambda _: b"")
    posterior = train_posterior(create_task(), 100, 1, architecture=MINIMAL_ARCHITECTURE)
    posterior.save("model")
    Path("data.csv").write_text(TABLE)
    infer = ("infer", "model", "data.csv", "--out", "out", "--num-samples", 100)
    assert_command_fails(*infer, message="--origin")
    run_command(*infer, *DATE_OPTIONS)
    assert az.from_netcdf("out/posterior.nc").observed_data["y"].values.tolist() == [0.5, 2.4]
    with pytest.raises(ValueError, match="categories of 'well'"):
        refine(posterior, create_task(categories={"well": [1, 2]}), [[1.0, 0.0, 1.0]])
