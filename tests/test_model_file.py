"""Saving and loading of models."""

import errno
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from problems import create_trainer
from sbi.neural_nets.estimators import ConditionalVectorFieldEstimator
from scipy import sparse
from torch.distributions import Gamma, Normal, Pareto, VonMises

from sbi_cfmtr import Architecture, GaussianField, SetPosterior, get_task, load_posterior
from sbi_cfmtr.numerics.subspace import Subspace
from sbi_cfmtr.posteriors.model_file import FORMAT_VERSION, read_origin, read_provenance
from sbi_cfmtr.storage.safetensors_file import read_file, write_file

FIXTURES = Path(__file__).parent / "fixtures"
MINIMAL_ARCHITECTURE = Architecture(8, 1, 8, 1)


class CustomNormal(Normal):
    """A prior whose class cannot be serialized."""


class DirectoryCreator:
    """An object that creates the directory "executed" when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_new_process_gives_same_draws(seir_posterior):
    seir_posterior.save("model")
    script = (
        "import torch; from sbi_cfmtr import get_task, load_posterior; "
        "posterior = load_posterior('model'); torch.manual_seed(3); "
        "torch.save(posterior.sample((50,), x=get_task('seir').get_observation(4)), 'draws')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    torch.manual_seed(3)
    expected = seir_posterior.sample((50,), x=get_task("seir").get_observation(4))
    assert torch.equal(torch.load("draws"), expected)


def test_metadata_and_provenance_are_stored(seir_posterior):
    seir_posterior.save("model", provenance={"seed": 7})
    estimator = load_posterior("model").estimator
    assert estimator.metadata == seir_posterior.estimator.metadata
    assert estimator.origin == read_origin("model") == {"name": "seir", "arguments": {}}
    assert read_provenance("model") == {"seed": 7}


def test_class_method_load_reads_saved_model(posterior, x_o):
    posterior.save("model")
    expected = posterior.sample((9,), x_o, seed=0)
    for loaded in (SetPosterior.load("model"), SetPosterior.load("model", torch.device("cpu"))):
        assert torch.equal(loaded.sample((9,), x_o, seed=0), expected)
    with pytest.raises(ValueError, match="does not support float64"):
        SetPosterior.load("model", map_location="mps")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_version_gives_expected_density(version):
    (expected_path,) = FIXTURES.glob(f"*-format-{version}-density.safetensors")
    model_path = expected_path.with_stem(expected_path.stem.removesuffix("-density"))
    load_posterior(model_path).save("resaved")
    expected = safetensors.torch.load_file(expected_path)
    log_prob = load_posterior("resaved").log_prob(expected["theta"], x=expected["x"])
    assert torch.allclose(log_prob, expected["log_prob"], atol=1e-2)


def test_loading_is_independent_of_private_sbi_buffers(posterior, x_o):
    posterior.save("model")
    header, tensors = read_file("model", "model", FORMAT_VERSION)
    weights = {key: tensor for key, tensor in tensors.items() if "." in key}
    # Earlier releases need these two.
    assert {"_mean_base", "_std_base"} <= tensors.keys() - weights.keys()
    write_file(
        "model", "model", FORMAT_VERSION, header, weights | {"_removed_buffer": torch.ones(1)}
    )
    initialize = ConditionalVectorFieldEstimator.__init__

    def initialize_with_added_buffer(estimator, *args, **kwargs):
        initialize(estimator, *args, **kwargs)
        estimator.register_buffer("_added_buffer", torch.ones(1))

    with patch.object(ConditionalVectorFieldEstimator, "__init__", initialize_with_added_buffer):
        loaded = load_posterior("model")
    assert torch.equal(loaded.sample((9,), x_o, seed=0), posterior.sample((9,), x_o, seed=0))


def test_missing_or_unexpected_weight_is_rejected(posterior):
    posterior.save("model")
    header, tensors = read_file("model", "model", FORMAT_VERSION)
    incomplete = {key: tensor for key, tensor in tensors.items() if key != "net.readout"}
    for changed in (incomplete, tensors | {"_embedding_net.extra": torch.ones(1)}):
        write_file("model", "model", FORMAT_VERSION, header, changed)
        with pytest.raises(ValueError, match="does not match the network"):
            load_posterior("model")


def test_custom_prior_must_be_passed_on_loading():
    prior = CustomNormal(torch.zeros(2), torch.ones(2))
    theta = prior.sample((100,))
    inference = create_trainer(prior).append_simulations(theta, theta)
    inference.train(steps=2)
    posterior = inference.build_posterior()
    posterior.save("model")
    with pytest.raises(ValueError, match="prior=prior"):
        load_posterior("model")
    with pytest.raises(ValueError, match="not the one.*parameter 1"):
        load_posterior("model", prior=CustomNormal(torch.tensor([0.0, 1.0]), torch.ones(2)))
    expected = posterior.sample((9,), theta[0], seed=0)
    assert torch.equal(load_posterior("model", prior).sample((9,), theta[0], seed=0), expected)


def test_large_field_is_stored_outside_json_header():
    dim = 3000
    precision = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(dim, dim))
    prior = GaussianField(torch.linspace(0, 1, dim), precision)
    subspace = Subspace(torch.eye(dim, 1).double(), torch.ones(1).double(), 0.0)
    theta = prior.sample((8,))
    inference = create_trainer(prior, subspace=subspace, architecture=MINIMAL_ARCHITECTURE)
    inference.append_simulations(theta, theta[:, :2], check_prior=False).train(steps=1)
    posterior = inference.build_posterior()
    posterior.save("model")
    header_length = int.from_bytes(Path("model").read_bytes()[:8], "little")
    assert header_length < 25 * dim  # Only names: the limit of 100 MB allows 4 million.
    expected = posterior.sample((2,), theta[0, :2], seed=0)
    torch.testing.assert_close(load_posterior("model").sample((2,), theta[0, :2], seed=0), expected)


def test_float64_prior_and_numpy_integers_are_stored():
    prior = Normal(torch.tensor([1e6 + 0.03], dtype=torch.float64), 0.001)
    theta = prior.sample((100,))
    inference = create_trainer(prior, design_columns=np.int64(0))
    inference.append_simulations(theta, (theta - 1e6).float())
    inference.train(np.int64(32), steps=np.int64(2), max_num_epochs=np.int64(9), checkpoint="state")
    inference.build_posterior().save("model")
    draws = load_posterior("model").sample((200,), torch.tensor([0.03]))
    assert float(draws.mean()) == pytest.approx(1e6 + 0.03, abs=0.002)
    assert len(draws.unique()) > 190


@pytest.mark.parametrize("map_version", [1, 2])
def test_checkpoint_and_model_preserve_prior_map_version(map_version):
    marginals = [VonMises(3.0, 1.0), Pareto(1.0, 2.0), Gamma(0.2, 1.0)]
    original = create_trainer(marginals, architecture=MINIMAL_ARCHITECTURE)
    resumed = create_trainer(marginals, architecture=MINIMAL_ARCHITECTURE)
    theta = original._prior.sample((100,))
    original._dataset.set_map_version(map_version)
    for inference in (original, resumed):
        inference.append_simulations(theta, theta.asinh())
        inference.train(steps=2, seed=0, checkpoint="state", resume_training=True)
    resumed.build_posterior().save("model")
    loaded = load_posterior("model")
    assert loaded.normalizer.map_version == map_version
    expected = original.build_posterior().log_prob(theta[:9], theta[0].asinh())
    torch.testing.assert_close(loaded.log_prob(theta[:9], theta[0].asinh()), expected)


def test_invalid_files_are_rejected_without_executing_code(posterior):
    posterior.save("model")
    content = Path("model").read_bytes()
    header, tensors = read_file("model", "model", FORMAT_VERSION)
    for invalid_content, message in [
        (content[:-100], "truncated"),
        (b"", "truncated"),
        (content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (pickle.dumps(DirectoryCreator()), "not an sbi_cfmtr model"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not an sbi_cfmtr model"),
    ]:
        Path("invalid").write_bytes(invalid_content)
        with pytest.raises(ValueError, match=message):
            load_posterior("invalid")
    for changed_fields, message in [
        ({"version": FORMAT_VERSION + 1}, "newer.*Upgrade"),
        ({"prior": {"class": "mkdir", "arguments": {"path": "executed"}}}, "does not match"),
    ]:
        write_file("invalid", "model", 1, header | changed_fields, tensors)
        with pytest.raises(ValueError, match=message):
            load_posterior("invalid")
    assert not Path("executed").exists()


def test_failed_save_preserves_existing_file(posterior, monkeypatch):
    Path("model").write_text("old")

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        posterior.save("model")
    assert Path("model").read_text() == "old"
    assert os.listdir() == ["model"]


def test_move_to_unavailable_device_names_the_cause(posterior):
    with pytest.raises(ValueError, match='The device "cuda:99" is not available'):
        posterior.to("cuda:99")
