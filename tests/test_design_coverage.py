"""Coverage at designs that are not random subsets: small versions of the coverage benchmark."""

import pytest
import torch
from coverage import create_kikwit_task, create_walk_task, measure_coverage
from problems import create_trainer, create_trainer_from_task, train_with_few_validations
from trainer_support import SHALLOW_ARCHITECTURE

from sbi_cfmtr import check_calibration


def train_and_build_posterior(inference, step_count):
    estimator = train_with_few_validations(
        inference, training_batch_size=96, steps=step_count, seed=0
    )
    return inference.build_posterior(estimator)


def test_intervals_have_nominal_coverage_for_short_centered_random_walk():
    task = create_walk_task(16)
    inference = create_trainer_from_task(task, 6000, seed=0, architecture=SHALLOW_ARCHITECTURE)
    posterior = train_and_build_posterior(inference, 160)
    coverage = measure_coverage(posterior, task, torch.arange(4)[:, None], 1000)
    assert coverage.between(0.86, 0.95).all(), coverage


@pytest.mark.analysis
def test_calibration_on_early_outbreak_days_requires_design_patterns():
    days = torch.arange(54.0, 192.0, 4)[:, None]
    early_days = days[:18]
    task = create_kikwit_task(days, (15, 20))
    inference = create_trainer_from_task(task, 3000, seed=0, architecture=SHALLOW_ARCHITECTURE)
    posterior = train_and_build_posterior(inference, 180)
    coverage = measure_coverage(posterior, task, early_days, 1000)
    assert coverage.between(0.86, 0.95).all(), coverage
    assert check_calibration(posterior, task, 300, 100, design=early_days, seed=0).passed

    # The sets of `get_data` have only random rows.
    inference = create_trainer(
        task.get_prior(),
        design_columns=1,
        architecture=SHALLOW_ARCHITECTURE,
        parameter_names=task.parameter_names,
        column_names=task.schema.columns,
    )
    inference.append_simulations(*task.get_data(3000, seed=0))
    posterior = train_and_build_posterior(inference, 180)
    assert check_calibration(posterior, task, 300, 100, seed=0).passed
    calibration = check_calibration(posterior, task, 300, 100, design=early_days, seed=0)
    assert calibration.table["verdict"].tolist() == ["miscalibrated"]
