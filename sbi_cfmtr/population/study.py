"""The measurements and covariates of all groups."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.frames import ColumnNotFoundError, select_columns
from ..data.grouping import check_covariate_cells, get_column, split_table
from ..data.sets import Sets
from .specification import Population

MAX_GROUPS = 100_000


class Study(NamedTuple):
    """The data of G groups.

    Attributes:
        sets: The rows of each group, with its name for error messages.
        groups: The label of each group. The name of the index is that of the group column.
        covariates: The values of `Population.covariate_names`, (G, number of those), in float64.
    """

    sets: Sets
    groups: pd.Index
    covariates: Tensor


def parse_study(
    population: Population, frame: pd.DataFrame, group_column: str, source_name: str = "The data"
) -> Study:
    """Split `frame` by `group_column`.

    Raises:
        ValueError: If a column is missing, a row is invalid, there is only one group, or a
            covariate is missing or varies within a group.
    """
    if frame.empty:
        raise ValueError(f"{source_name} has no rows.")
    sets, groups = split_table(frame, population.task.schema, group_column, source_name)
    assert groups is not None
    if len(groups) == 1:
        raise ValueError(
            f"{source_name} has only one group, {group_column} {groups.tolist()[0]!r}, but a "
            "population needs at least two. Check the group column, or fit the task by itself."
        )
    if len(groups) > MAX_GROUPS:
        raise ValueError(f"{source_name} has {len(groups):,} groups; the limit is {MAX_GROUPS:,}.")
    group_indices = groups.get_indexer(get_column(frame, group_column))
    covariates = np.empty((len(groups), len(population.covariate_names)))
    for index, name in enumerate(population.covariate_names):
        covariates[:, index] = _read_covariate(frame, name, group_indices, sets)
    return Study(sets, groups, torch.from_numpy(covariates))


def read_covariate_column(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Return the covariate `name` of each row, with NaN for an empty cell.

    Raises:
        ValueError: If the column is missing or not numeric.
    """
    try:
        cells = get_column(frame, name).to_frame(name)
    except ColumnNotFoundError as error:
        raise ValueError(
            f"The covariate {name!r} is missing. {error} `read_table` keeps the covariates if it "
            "is given the Population instead of the task."
        ) from None
    check_covariate_cells(cells)
    return np.asarray(select_columns(cells, [name])[:, 0])


def _read_covariate(
    frame: pd.DataFrame, name: str, group_indices: np.ndarray, sets: Sets
) -> np.ndarray:
    """Return each group's value, (G,). It may stand in only some of the group's rows."""
    values = pd.Series(read_covariate_column(frame, name))
    low, high = values.groupby(group_indices).agg(["min", "max"]).to_numpy().T
    for index in np.flatnonzero(~np.isfinite(low + high))[:1].tolist():
        raise ValueError(f"{sets.get_label(index)} has no finite value of the covariate {name!r}.")
    for index in np.flatnonzero(low != high)[:1].tolist():
        raise ValueError(
            f"{sets.get_label(index)}: the covariate {name!r} varies from {low[index]:.10g} to "
            f"{high[index]:.10g}, but it must be constant within a group. Make it a design column "
            "of the task instead."
        )
    return low
