"""The content of a figure of predictions: its layout along the design, and its 90% bands."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.summary import compute_quantiles
from ..plotting.bands import BAND_QUANTILES
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import Predictive, create_predictive
from .noise_columns import list_noise_columns

_MAX_SAMPLE_COUNT = 500
_MAX_SERIES_COUNT = 6
_EXTRA_POINT_COUNT = 60


class Layout(NamedTuple):
    """The roles of the design columns in a figure, by their indices.

    Attributes:
        x_column: The column along which curves are drawn. With None, each row gets an interval.
        series_columns: The other columns, except those that the noise reads. Rows that are equal
            in these form a series, which has one curve.
    """

    x_column: int | None
    series_columns: list[int]

    def index_series(self, design: Tensor) -> Tensor:
        """Number the series of `design` from 0, in the order of their values: (N, E) -> (N,)."""
        if not self.series_columns:
            return torch.zeros(len(design), dtype=torch.long)
        return design[:, self.series_columns].unique(dim=0, return_inverse=True)[1]


class SetBands(NamedTuple):
    """The predictions for one observed set, at P rows.

    Attributes:
        observed_rows: The observed set, (N, F).
        layout: The roles of the design columns.
        design: The predicted rows, (P, E).
        noise_free: The `BAND_QUANTILES` of the model's output, (3, P, V).
        measurements: The `BAND_QUANTILES` of new measurements, (3, P, V).
        row_groups: If the rows are those of several groups, the label of each row's group.
        is_forecast: Whether a user chose `design`. Otherwise it is the observed design, with
            additional rows only if `layout` has an x column.
    """

    observed_rows: Tensor
    layout: Layout
    design: Tensor
    noise_free: Tensor
    measurements: Tensor
    row_groups: tuple[str, ...] = ()
    is_forecast: bool = False


class FittedSet(NamedTuple):
    """An observed set with its posterior.

    Attributes:
        samples: The posterior draws, (M, D).
        rows: The observed set, (N, F).
        predictive: Predictions at the design of `rows`. If they are given, the bands are limited
            to that design, and cost no solve.
        substitute: The task with a surrogate as its model, if that computes the bands.
    """

    samples: Tensor
    rows: Tensor
    predictive: Predictive | None
    substitute: InverseProblem | None = None


def select_layout(task: InverseProblem, design: Tensor) -> Layout:
    """Select the numeric column of `design`, (N, E), with the most distinct values as the x column.

    There is none if no such column varies, or if there would be too many series. A column that the
    noise reads, such as an error bar, is selected only if no other column varies.
    """
    schema = task.schema
    value_counts = [len(column.unique()) for column in design.T]
    noise_columns = list_noise_columns(task)
    columns = [column for column in range(len(value_counts)) if column not in noise_columns]
    if all(value_counts[column] == 1 for column in columns):
        columns = list(range(len(value_counts)))
    x_candidates = [
        column
        for column in columns
        if value_counts[column] > 1 and schema.design[column] not in schema.categories
    ]
    x_column = max(x_candidates, key=value_counts.__getitem__, default=None)
    layout = Layout(x_column, [column for column in columns if column != x_column])
    series_count = int(layout.index_series(design).max()) + 1
    if series_count > min(_MAX_SERIES_COUNT, len(design) // 2):
        return Layout(None, columns)
    return layout


def compute_fit_bands(task: InverseProblem, fitted: FittedSet, stream: RandomStream) -> SetBands:
    """Compute the bands to compare with the measurements of `fitted`."""
    design = task.schema.split_rows(fitted.rows)[0]
    layout = select_layout(task, design)
    predictive = fitted.predictive
    if predictive is None:
        # A stochastic simulator's values may depend on the other rows of the design.
        if task.has_likelihood and layout.x_column is not None:
            design = _add_curve_rows(task, design, layout, stream)
        model = fitted.substitute or task
        predictive = create_predictive(model, fitted.samples[:_MAX_SAMPLE_COUNT], design, stream)
    measurements = predictive.compute_quantiles(torch.tensor(BAND_QUANTILES))
    return SetBands(fitted.rows, layout, design, compute_quantiles(predictive.values), measurements)


def _add_curve_rows(
    task: InverseProblem, design: Tensor, layout: Layout, stream: RandomStream
) -> Tensor:
    """Append rows with other x values within the range of each series, to smooth its curve.

    The other cells of a new row are those of the nearest row in its series.
    """
    assert layout.x_column is not None
    sampled_x = _select_x_values(task, design, layout.x_column, stream).to(design).unique()
    series_indices = layout.index_series(design)
    parts = [design]
    for index in series_indices.unique():
        series_design = design[series_indices == index]
        x = series_design[:, layout.x_column]
        new_x = sampled_x[(sampled_x > x.min()) & (sampled_x < x.max()) & ~torch.isin(sampled_x, x)]
        new_rows = series_design[(new_x[:, None] - x).abs().argmin(1)]
        new_rows[:, layout.x_column] = new_x
        parts.append(new_rows)
    return torch.cat(parts)


def _select_x_values(
    task: InverseProblem, design: Tensor, x_column: int, stream: RandomStream
) -> Tensor:
    """Return values from the task's design sampler, or else between those of `design`, (N, E)."""
    if task.design_sampler.is_missing:
        x = design[:, x_column].unique()
        values = x.quantile(torch.linspace(0, 1, _EXTRA_POINT_COUNT).to(x))
        return values.round() if torch.equal(x, x.round()) else values
    with stream.as_global():
        designs = task.sample_design(_EXTRA_POINT_COUNT, task.num_rows[0])
    # The rows of a design may be sorted, so take a random row from each.
    row_indices = torch.randint(designs.shape[1], (_EXTRA_POINT_COUNT,), generator=stream.generator)
    return designs[torch.arange(_EXTRA_POINT_COUNT), row_indices, x_column]
