"""Stored files still give the results of the code that wrote them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import stored_problems as problems
from safetensors.torch import load_file
from torch.testing import assert_close

from sbi_cfmtr import Architecture, FMPE_Transformer, SimulationStore, load_posterior

FIXTURES = Path(__file__).parent / "fixtures" / "commit-816bd10"
MODEL_NAMES = ["user-embedding", "focus", "tableaus", "mixed-prior"]


@pytest.fixture(autouse=True)
def disable_bfloat16(monkeypatch):
    """Compute in float32 on every CPU, as the expected values were."""
    monkeypatch.setattr("sbi_cfmtr.numerics.precision.has_bfloat16", lambda device: False)


def load_expected(name):
    return load_file(FIXTURES / f"{name}-expected.safetensors")


def load_model(name, path=None):
    embedding_net = problems.create_embedding_net() if name == "user-embedding" else None
    return load_posterior(path or FIXTURES / f"{name}.safetensors", embedding_net=embedding_net)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_keeps_densities_and_draws_when_loaded_and_resaved(name):
    expected = load_expected(name)
    original = load_model(name)
    original.save("resaved")
    for posterior in (original, load_model(name, "resaved")):
        log_prob = posterior.log_prob(expected["theta"], x=expected["x"])
        draws = posterior.sample((16,), expected["x"], show_progress_bars=False, seed=0)
        assert_close(log_prob, expected["log_prob"], atol=1e-3, rtol=1e-4, check_dtype=False)
        assert_close(draws, expected["draws"], atol=1e-4, rtol=1e-4, check_dtype=False)


def test_sequential_model_rejects_other_observations():
    with pytest.raises(ValueError, match="truncated around"):
        load_model("focus").sample((1,), load_expected("focus")["x"][:3])


def test_tableau_model_keeps_three_solvers():
    solvers = load_model("tableaus").estimator.solvers
    assert [len(solvers.sampling), len(solvers.density), len(solvers.coarse_density)] == [3, 6, 2]


@pytest.mark.parametrize("stage", ["simulations", "emulated-sets"])
def test_checkpoint_resumes_to_expected_weights(stage):
    expected = load_expected("checkpoint")
    trainer = problems.create_checkpoint_trainer(expected["theta"], expected["x"])
    checkpoint = shutil.copy(FIXTURES / f"checkpoint-{stage}.safetensors", "state")
    weights = problems.record_resumed_weights(trainer, checkpoint)
    # Rounding moves a weight by up to 2e-4; zeroing any optimizer's first moments, by over 7e-3.
    assert_close(weights, expected[stage], atol=2e-3, rtol=0)


def test_stochastic_store_opens_extends_and_trains(in_process_store):
    task = problems.create_stochastic_task()
    store = SimulationStore(shutil.copytree(FIXTURES / "stochastic-store", "store"))
    with pytest.warns(UserWarning, match="only sets of 5 rows"):
        trainer = FMPE_Transformer.from_store(
            task, store, architecture=Architecture(8, 1, 8, 1), show_progress_bars=False
        )
    trainer.train(steps=2)
    assert trainer.finished
    store.fill(task, 9, show_progress_bars=False)
    simulations = store.read()
    assert len(simulations.theta.unique(dim=0)) == 9
    for name, tensor in load_expected("stochastic-store").items():
        assert_close(getattr(simulations, name)[:6], tensor, atol=0, rtol=0, check_dtype=False)


def test_format_6_model_keeps_its_prior_labels_and_limits():
    directory = FIXTURES.parent
    expected = load_file(directory / "assay-format-6-density.safetensors")
    load_posterior(directory / "assay-format-6.safetensors").save("resaved")
    posterior = load_posterior("resaved")
    rows = [[1, "south", 3.1, 4], [4, "north", "<1", 5]]
    x_o = pd.DataFrame(rows, columns=["hours", "well", "level", "positives"])
    log_prob = posterior.log_prob(expected["theta"], x_o, solver=8)
    assert_close(log_prob, expected["log_prob"], atol=1e-3, rtol=0)
    predictions = posterior.surrogate(expected["theta"], expected["x"][:, :2])
    assert_close(predictions, expected["predictions"], atol=1e-4, rtol=0)
    posterior.check_compatibility(problems.create_assay_task())
