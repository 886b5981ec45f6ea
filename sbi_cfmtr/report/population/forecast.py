"""Predictions for the fitted groups of a population, or for new groups."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...data.sets import Sets
from ...numerics.random import RandomStream
from ...population.design_rows import assign_rows
from ...population.new_groups import Covariates
from ...population.result import PopulationPosterior
from ...population.specification import Population
from ...population.study import Study
from ..estimates import Estimates
from ..forecast import Forecast, SetRequest, compute_forecast, parse_requests
from ..formatting import format_design_value

_NEW_GROUP_LABEL = "new"


class PopulationRequest(NamedTuple):
    """The rows to predict for B groups.

    Attributes:
        requests: The rows of each group.
        sets: The observed rows of each group. A new group has none.
        groups: Their labels.
        new_covariates: The covariates of each group if the groups are new, and otherwise None.
    """

    requests: list[SetRequest]
    sets: Sets
    groups: pd.Index
    new_covariates: list[Covariates] | None


def parse_population_request(
    table: pd.DataFrame, population: Population, study: Study, sample_count: int
) -> PopulationRequest:
    """Assign the rows of a `table` of designs to groups by `assign_rows`, and validate them.

    Raises:
        ValueError: If a row is invalid, or for the reasons of `assign_rows`.
    """
    group_column = study.groups.name
    parts = assign_rows(table, population, study)
    new_covariates = None
    if parts[0].covariates is None:
        is_requested = study.groups.isin([part.group for part in parts])
        sets = study.sets.select_sets(torch.from_numpy(is_requested))
        groups = study.groups[is_requested]
    else:
        labels = np.empty(len(table), dtype=object)
        covariates_by_label = {}
        for row_indices, _, covariates in parts:
            assert covariates is not None
            label = _create_label(covariates)
            labels[row_indices] = label
            covariates_by_label[label] = covariates
        new_covariates = list(covariates_by_label.values())
        table = table.assign(**{str(group_column): labels})
        groups = pd.Index(list(covariates_by_label), name=group_column)
        row_counts = torch.zeros(len(groups), dtype=torch.long)
        sets = Sets(study.sets.rows[:0], row_counts, study.sets.input_row_indices[:0])
    requests = parse_requests(table, population.task, sets, groups, sample_count)
    return PopulationRequest(requests, sets, groups, new_covariates)


def compute_population_forecast(
    request: PopulationRequest, result: PopulationPosterior, stream: RandomStream, worker_count: int
) -> Forecast:
    """Predict the rows of `request`. Prediction s belongs to draw s of `result`."""
    samples: Tensor
    if request.new_covariates is None:
        samples = result.select_group_samples(result.groups.get_indexer(request.groups).tolist())
    else:
        samples = torch.stack(
            [
                result.sample_new_groups(covariates=covariates, seed=stream.sample_seed())
                for covariates in request.new_covariates
            ],
            1,
        )
    estimates = Estimates(request.sets, request.groups, samples)
    return compute_forecast(
        request.requests, result.population.task, estimates, stream, worker_count
    )


def _create_label(covariates: Covariates) -> str:
    values = (f"{name} {format_design_value(value)}" for name, value in covariates.items())
    return ", ".join([_NEW_GROUP_LABEL, *values])
