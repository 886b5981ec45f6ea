"""The visual predictive check: quantiles of the data against those of replicated studies."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...data.sets import Sets
from ...numerics.summary import compute_quantiles
from ...problem.inverse_problem import InverseProblem
from ..noise_columns import get_noise_cells, list_noise_columns

_MAX_BIN_COUNT = 12
_MIN_BIN_SIZE = 12


class ColumnCheck(NamedTuple):
    """The check of one measured column, whose n measurements fall into B bins.

    Attributes:
        label: The column's name. Binomial counts are shown as proportions.
        x: The position of each measurement, (n,).
        measured: The measurements, (n,).
        censoring: -1 or +1 where a measurement is at its lower or upper limit, and otherwise 0.
        bin_centers: The median position in each bin, (B,).
        observed: The `BAND_QUANTILES` of the measurements in each bin, (3, B).
        bands: The `BAND_QUANTILES` of each of those over the replicates, (3 band edges, 3, B).
        p_value: The fraction of studies whose quantiles deviate at least as much as `observed`.
        outside_count: The number of measurements outside the 90% interval of their replicates.
    """

    label: str
    x: Tensor
    measured: Tensor
    censoring: Tensor
    bin_centers: Tensor
    observed: Tensor
    bands: Tensor
    p_value: float
    outside_count: int


class PredictiveCheck(NamedTuple):
    """The check of a study.

    Attributes:
        x_name: The design column along which the rows are binned. With None there is one bin.
        columns: The result for each column that has a measurement.
        replicate_count: The number of replicated studies.
        failed_fraction: The fraction of the replicated measurements for which the model failed.
    """

    x_name: str | None
    columns: list[ColumnCheck]
    replicate_count: int
    failed_fraction: float

    @property
    def p_value(self) -> float:
        """The smallest p-value of a column, with Bonferroni's correction."""
        return min(1.0, len(self.columns) * min(column.p_value for column in self.columns))


def compare_with_replicates(
    task: InverseProblem, sets: Sets, replicates: Tensor
) -> PredictiveCheck:
    """Compare the N rows of `sets` with the measurements of R replicated studies, (R, N, V)."""
    schema = task.schema
    design, measured = schema.split_rows(sets.rows.double())
    x_column = _select_x_column(task, sets)
    x = design.new_zeros(len(design)) if x_column is None else design[:, x_column]
    trials = get_noise_cells(task, design)[1]
    censoring = schema.flag_censored_cells(sets.rows)
    is_measured = ~measured.isnan()
    columns = []
    for index, name in enumerate(schema.measured):
        if (mask := is_measured[:, index]).any():
            # A censored replicate must equal the observed limit, in whichever dtype that is.
            observed = measured[None, mask, index].to(replicates)
            studies = torch.cat([observed, replicates[:, mask, index]]).double()
            studies /= trials[mask, index].nan_to_num(1.0)
            label = f"{name} / trials" if trials[:, index].isfinite().any() else name
            columns.append(_check_column(label, x[mask], studies, censoring[mask, index]))
    return PredictiveCheck(
        x_name=None if x_column is None else schema.design[x_column],
        columns=columns,
        replicate_count=len(replicates),
        failed_fraction=float((replicates.isnan().sum(0)[is_measured] / len(replicates)).mean()),
    )


def _select_x_column(task: InverseProblem, sets: Sets) -> int | None:
    """Prefer a numeric column that varies within groups, and then the most distinct values."""
    schema = task.schema
    design = schema.split_rows(sets.rows)[0]
    varies_within = (design != design[sets.row_offsets[sets.set_indices]]).any(0).tolist()
    value_counts = [len(column.unique()) for column in design.T]
    candidates = [
        column
        for column, name in enumerate(schema.design)
        if value_counts[column] > 1
        and name not in schema.categories
        and column not in list_noise_columns(task)
    ]
    return max(
        candidates, key=lambda column: (varies_within[column], value_counts[column]), default=None
    )


def assign_bins(x: Tensor) -> Tensor:
    """Number about equally filled bins from 0, without separating equal values: (n,) -> (n,)."""
    _, value_indices, counts = x.unique(return_inverse=True, return_counts=True)
    bin_count = min(max(len(x) // _MIN_BIN_SIZE, 2), _MAX_BIN_COUNT)
    if len(counts) <= bin_count:
        return value_indices
    middle_ranks = counts.cumsum(0) - counts / 2
    return (middle_ranks * bin_count / len(x)).long().unique(return_inverse=True)[1][value_indices]


def _check_column(label: str, x: Tensor, studies: Tensor, censoring: Tensor) -> ColumnCheck:
    """`studies`, (1 + R, n), holds the observed study and then the replicates."""
    bins = assign_bins(x)
    masks = [bins == index for index in range(int(bins.max()) + 1)]
    quantiles = torch.stack([compute_quantiles(studies[:, mask].T).T for mask in masks], 2)
    # The scale includes the observed study, so that all studies are exchangeable under the model.
    squares = (quantiles - quantiles.nanmedian(0).values).square()
    deviations = (squares / squares.nanmean(0)).nansum((1, 2))
    low, _, high = compute_quantiles(studies[1:])
    return ColumnCheck(
        label=label,
        x=x,
        measured=studies[0].clone(),
        censoring=censoring,
        bin_centers=torch.stack([x[mask].median() for mask in masks]),
        observed=quantiles[0],
        bands=compute_quantiles(quantiles[1:]),
        p_value=float((deviations >= deviations[0]).double().mean()),
        outside_count=int(((studies[0] < low) | (studies[0] > high)).sum()),
    )
