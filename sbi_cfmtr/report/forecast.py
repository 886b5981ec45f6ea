"""Predictions at the rows of a table of new designs, for one set or for each group."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray
from torch import Tensor

from ..data.sets import Sets
from ..diagnostics.data_tree import build_prediction_datasets
from ..diagnostics.prediction import (
    check_prediction_size,
    compute_predictions,
    count_failed_draws,
    parse_prediction_design,
)
from ..forecasting.forecast import resolve_simulation_count
from ..numerics.errors import UnreliableForecastError
from ..numerics.random import RandomStream
from ..numerics.summary import ESTIMATE_COLUMNS, ESTIMATE_QUANTILES, compute_statistics
from ..problem.inverse_problem import InverseProblem
from ..surrogates.substitution import is_substitute
from .estimates import Estimates

_MEASUREMENT_COLUMNS = ("measurement_q05", "measurement_median", "measurement_q95")


class SetRequest(NamedTuple):
    """The rows to predict for one set.

    Attributes:
        group: The name of the set, or None if the data have no groups.
        observed_rows: The observed set, (N, F).
        design: The rows to predict, (P, E).
        table_rows: Those rows as the user's table has them.
    """

    group: str | None
    observed_rows: Tensor
    design: Tensor
    table_rows: pd.DataFrame


class SetForecast(NamedTuple):
    """The predictions for one `request`. All are NaN if the set's sampler or forecast failed.

    Attributes:
        request: The set, and its P rows to predict.
        values: The noise-free predictions of all M draws, (M, P, V). For a stochastic simulator,
            they are the `measurements`.
        measurements: One new measurement around each of `values`.
        value_statistics: The `ESTIMATE_COLUMNS` of `values`, (P, V, 5).
        measurement_quantiles: The `ESTIMATE_QUANTILES` of new measurements, (3, P, V).
        failure_count: The number of draws for which the model failed in any cell.
        rejection_reason: Why a stochastic simulator's forecast failed its checks, if it did.
    """

    request: SetRequest
    values: Tensor
    measurements: Tensor
    value_statistics: Tensor
    measurement_quantiles: Tensor
    failure_count: int
    rejection_reason: str | None


@dataclass(frozen=True)
class Forecast:
    """The predictions of `task` for `sets`, whose groups the column `group_column` names."""

    task: InverseProblem
    sets: list[SetForecast]
    group_column: str | None

    def build_table(self) -> pd.DataFrame:
        """Build a table with one row for each measured column of each predicted row."""
        return pd.concat([self._build_set_table(forecast) for forecast in self.sets])

    def extend_tree(self, tree: xarray.DataTree) -> xarray.DataTree:
        """Return the ArviZ data `tree` with the groups that hold the predicted draws."""
        requests = [forecast.request for forecast in self.sets]
        row_groups = [str(request.group) for request in requests for _ in request.design]
        values = torch.cat([forecast.values for forecast in self.sets], 1)
        datasets = build_prediction_datasets(
            self.task.schema,
            torch.cat([request.design for request in requests]),
            values if self.task.has_likelihood else None,
            torch.cat([forecast.measurements for forecast in self.sets], 1),
            None if self.group_column is None else row_groups,
            is_approximate=is_substitute(self.task),
            chain_count=tree["posterior"].sizes["chain"],
        )
        return tree.assign({name: xarray.DataTree(dataset) for name, dataset in datasets.items()})

    def _build_set_table(self, forecast: SetForecast) -> pd.DataFrame:
        schema = self.task.schema
        request = forecast.request
        cells = request.table_rows.drop(columns=self.group_column or [], errors="ignore")
        cells = cells.reset_index(drop=True)
        completed = schema.to_frame(request.design)
        # The table's own numbers are kept, since `design` may be rounded to float32.
        designs = pd.DataFrame(
            {
                name: cells[name] if name in cells and cells[name].notna().all() else values
                for name, values in completed.items()
            }
        )
        designs = designs.join(cells.drop(columns=list(schema.design), errors="ignore"))
        if self.group_column is not None:
            designs.insert(0, self.group_column, request.group)
        numbers = torch.cat(
            [
                forecast.value_statistics,
                forecast.measurement_quantiles.permute(1, 2, 0).double(),
                forecast.values.isnan().double().mean(0)[..., None],
            ],
            2,
        )
        estimates = pd.DataFrame(
            numbers.flatten(0, 1).numpy(),
            columns=[*ESTIMATE_COLUMNS, *_MEASUREMENT_COLUMNS, "failed_fraction"],
        )
        estimates.insert(0, "quantity", np.tile(schema.measured, len(designs)))
        designs = designs.loc[designs.index.repeat(len(schema.measured))]
        return pd.concat([designs.reset_index(drop=True), estimates], axis=1)


def parse_requests(
    table: pd.DataFrame,
    task: InverseProblem,
    sets: Sets,
    groups: pd.Index | None,
    sample_count: int,
) -> list[SetRequest]:
    """Assign the rows of a `table` of designs to the observed `sets`, and validate them.

    If `table` has the column that `groups` is named after, a row applies to the group that it
    names. Otherwise it applies to every set. One solve for each set tests whether the model accepts
    its rows, so that an error is raised before sampling.

    Raises:
        ValueError: If a row is invalid or names an unknown group, if `task` cannot predict, or if
            `sample_count` draws of all rows would be too large.
    """
    labels = None
    if groups is not None and groups.name in table:
        labels = table[groups.name]
        if (is_unknown := ~labels.isin(groups)).any():
            row = is_unknown.idxmax()
            raise ValueError(
                f"Row {row} names the {groups.name} {labels[row]!r}, which is not in the data."
            )
    row_count = len(table) * (len(sets) if labels is None else 1)
    check_prediction_size(sample_count, row_count, task)
    theta = task.normalizer.sample_theta(1, RandomStream(0)).cpu().to(task.dtype)
    requests = []
    for group, observed in zip([None] if groups is None else groups, sets.split(), strict=True):
        table_rows = table if labels is None else table[labels == group]
        if len(table_rows):
            design = parse_prediction_design(table_rows, task, observed.rows, "the table")
            compute_predictions(task, theta, observed.rows[:0], design, RandomStream(0), 1)
            if not task.has_likelihood and len(observed.rows):
                cell_count = (len(observed.rows) + len(design)) * len(task.schema.measured)
                resolve_simulation_count(None, sample_count, cell_count)
            requests.append(SetRequest(group, observed.rows, design, table_rows))
    return requests


@torch.no_grad()
def compute_forecast(
    requests: list[SetRequest],
    task: InverseProblem,
    estimates: Estimates,
    stream: RandomStream,
    worker_count: int,
) -> Forecast:
    """Predict each of `requests` for all draws of its set.

    A forecast that fails its checks is NaN, so that the estimates and the other sets are reported.
    """
    groups = estimates.groups
    forecasts = []
    for request in requests:
        predictive = rejection_reason = None
        if groups is None or request.group in groups:
            theta = estimates.samples[:, 0 if groups is None else groups.get_loc(request.group)]
            try:
                predictive = compute_predictions(
                    task, theta, request.observed_rows, request.design, stream, worker_count
                )
            except UnreliableForecastError as error:
                rejection_reason = error.problem
        if predictive is None:
            shape = (len(estimates.samples), len(request.design), len(task.schema.measured))
            values = measurements = torch.full(shape, torch.nan)
            quantiles = values[: len(ESTIMATE_QUANTILES)]
            failure_count = 0
        else:
            values = predictive.values
            measurements = predictive.sample()
            quantiles = predictive.compute_quantiles(torch.tensor(ESTIMATE_QUANTILES))
            failure_count = count_failed_draws(values)
        statistics = compute_statistics(values)
        forecasts.append(
            SetForecast(
                request,
                values,
                measurements,
                statistics,
                quantiles,
                failure_count,
                rejection_reason,
            )
        )
    return Forecast(task, forecasts, None if groups is None else str(groups.name))
