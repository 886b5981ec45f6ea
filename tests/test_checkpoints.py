"""A resumed training ends with the same weights as an uninterrupted one."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import create_line_task, create_trainer, create_trainer_from_task, have_equal_weights
from trainer_support import MINIMAL_ARCHITECTURE

from sbi_cfmtr import FMPE_Transformer, get_task, load_posterior
from sbi_cfmtr.storage.safetensors_file import read_file
from sbi_cfmtr.training import stages
from sbi_cfmtr.training.checkpoint_format import FORMAT_VERSION, read_checkpoint, write_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
RESUME_ARGUMENTS = {"checkpoint": "state", "resume_training": True}


def test_resumed_task_training_matches_uninterrupted(task, snapshots):
    inference = create_trainer_from_task(task, 300, seed=0)
    expected = inference.train(steps=40, seed=1, checkpoint="state")
    assert len(snapshots) == 4
    for path in list(snapshots)[::2]:
        resumed = create_trainer_from_task(task, 300, seed=0)
        assert have_equal_weights(resumed.train(checkpoint=path, resume_training=True), expected)
        assert resumed.summary["validation_loss"] == inference.summary["validation_loss"]


def test_training_resumes_in_each_emulation_stage(task, snapshots, monkeypatch):
    monkeypatch.setattr(stages, "_reaches_min_epochs", lambda *_: True)
    theta, x = task.get_data(600)

    def train_estimator(**arguments):
        return create_trainer(design_columns=1).append_simulations(theta, x).train(**arguments)

    expected = train_estimator(steps=30, checkpoint="state")
    path_by_stage = {stage: path for path, stage in snapshots.items()}
    assert set(path_by_stage) == {1, 2, 3}
    for path in path_by_stage.values():
        assert have_equal_weights(train_estimator(checkpoint=path, resume_training=True), expected)


def test_checkpoint_rejects_another_training(task):
    inference = create_trainer_from_task(task, 100, seed=0)
    inference.train(steps=2, seed=0, checkpoint="state")
    with pytest.raises(FileExistsError, match="resume_training"):
        inference.train(steps=2, checkpoint="state")
    with pytest.raises(ValueError, match="steps 2, not 3"):
        inference.train(steps=3, **RESUME_ARGUMENTS)
    with pytest.raises(ValueError, match="seed 0, not 1"):
        inference.train(seed=1, **RESUME_ARGUMENTS)
    with pytest.raises(ValueError, match="other simulations"):
        create_trainer_from_task(task, 100, seed=1).train(**RESUME_ARGUMENTS)
    resized = create_trainer_from_task(task, 100, seed=0, architecture=MINIMAL_ARCHITECTURE)
    with pytest.raises(ValueError, match="another network"):
        resized.train(**RESUME_ARGUMENTS)


def test_checkpoint_rejects_changed_noise_or_row_counts(task):
    create_trainer_from_task(task, 100, seed=0).train(
        np.int64(32), steps=np.int64(2), seed=np.int64(0), checkpoint="state"
    )
    for changed_task in (create_line_task(sd=0.31), create_line_task(num_rows=(2, 8))):
        with pytest.raises(ValueError, match="`noise` or `num_rows` has changed"):
            create_trainer_from_task(changed_task, 100, seed=0).train(**RESUME_ARGUMENTS)


def test_full_disk_preserves_previous_checkpoint_and_training(task, monkeypatch):
    call_numbers = itertools.count()

    def fail_after_first_call(descriptor):
        if next(call_numbers) > 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not saved.*No space"):
        patch.setattr(os, "fsync", fail_after_first_call)
        expected = create_trainer_from_task(task, 100, seed=0).train(steps=5, checkpoint="state")
    assert os.listdir() == ["state"]
    resumed = create_trainer_from_task(task, 100, seed=0).train(**RESUME_ARGUMENTS)
    assert have_equal_weights(resumed, expected)


def test_rewritten_checkpoint_has_identical_keys_and_values():
    path = FIXTURES / "commit-816bd10" / "checkpoint-emulated-sets.safetensors"
    write_checkpoint(Path("rewritten"), read_checkpoint(path))
    header, tensors = read_file("rewritten", "checkpoint", FORMAT_VERSION)
    expected_header, expected_tensors = read_file(path, "checkpoint", FORMAT_VERSION)
    assert header["state"]["items"].pop(1) == ["surrogate", None]
    assert header["settings"].pop("adapts_length") is False
    assert header["settings"].pop("cuda_graph") is False
    for loop in dict(header["state"]["items"])["runs"]:
        assert loop["items"].pop() == ["schedule", None]
    added = {"version": FORMAT_VERSION, "validation_probe": None, "fallback_steps": None}
    assert header == expected_header | added
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


def test_format_1_checkpoint_resumes_to_expected_model(monkeypatch):
    # The expected model's last batch had only random rows, and no design patterns.
    monkeypatch.setattr("sbi_cfmtr.training.pool_source._PATTERN_FRACTION", 0)
    inference = FMPE_Transformer.from_store(
        get_task("toy"),
        FIXTURES / "store-format-1",
        architecture=MINIMAL_ARCHITECTURE,
        show_progress_bars=False,
    )
    shutil.copy(FIXTURES / "checkpoint-format-1.safetensors", "state")
    estimator = inference.train(**RESUME_ARGUMENTS)
    expected = load_posterior(FIXTURES / "checkpoint-format-1-model.safetensors").estimator
    weights = torch.nn.utils.parameters_to_vector(estimator.parameters())
    errors = (weights - torch.nn.utils.parameters_to_vector(expected.parameters())).abs()
    assert errors.max() < 1e-3
    # One step of 30 remains. Precision changes the mean by 2e-7; zeroing AdamW's first moments
    # changes it by 4e-6, and zeroing SOAP's by 4e-5.
    assert errors.mean() < 1e-6
