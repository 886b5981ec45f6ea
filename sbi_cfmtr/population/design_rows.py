"""The assignment of the rows of a design table to fitted or new groups."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.frames import find_column
from ..data.grouping import get_column
from .new_groups import Covariates, parse_covariates
from .specification import Population
from .study import Study, read_covariate_column

#: Covariates are equal up to this relative rounding error.
_RELATIVE_TOLERANCE = 1e-6
#: Limits that tolerance to this fraction of the fitted range, for a covariate with a large offset.
_MAX_RANGE_FRACTION = 1e-3


class GroupRows(NamedTuple):
    """The rows of a design table that belong to one group.

    Attributes:
        row_indices: Their positions in the table.
        group: The label of a fitted group, or None for a new group.
        covariates: The covariates of a new group, or None for a fitted group.
    """

    row_indices: np.ndarray
    group: Hashable | None
    covariates: Covariates | None


def assign_rows(table: pd.DataFrame, population: Population, study: Study) -> list[GroupRows]:
    """Divide the rows of `table` among groups.

    If `table` has the group column, that names fitted groups, which keep the order of `study`.
    Otherwise each distinct combination of the covariates is a new group.

    Raises:
        ValueError: If a row names an unknown group, lacks a covariate of a new group or
            contradicts one of a fitted group.
    """
    if _has_column(table, study.groups.name):
        return _assign_fitted_groups(table, population, study)
    names = population.covariate_names
    values = _read_covariates(table, population)
    for row, column in np.argwhere(np.isnan(values))[:1]:
        raise ValueError(
            f"Row {table.index[row]} needs a value of the covariate {names[column]!r}, since a "
            "table without the group column describes a new group."
        )
    rows_by_values: dict[tuple[float, ...], list[int]] = {}
    for row_index, key in enumerate(values.tolist()):
        rows_by_values.setdefault(tuple(key), []).append(row_index)
    return [
        GroupRows(np.array(rows), None, dict(zip(names, key, strict=True)))
        for key, rows in rows_by_values.items()
    ]


def resolve_groups(
    design: object,
    population: Population,
    study: Study,
    group: Hashable | None,
    covariates: Covariates | None,
) -> list[GroupRows]:
    """Return the groups that the arguments of `predict` select, or else the columns of `design`.

    Raises:
        ValueError: If neither selects a group, if they contradict each other, or for the reasons
            of `assign_rows`.
    """
    table = design if isinstance(design, pd.DataFrame) else pd.DataFrame()
    group_column = str(study.groups.name)
    names = population.covariate_names
    has_groups = _has_column(table, group_column)
    has_covariates = any(_has_column(table, name) for name in names)
    if group is None and covariates is None and len(table) and (has_groups or has_covariates):
        return assign_rows(table, population, study)
    if (group is None) == (covariates is None):
        example = ", ".join(f"{name!r}: ..." for name in names)
        raise ValueError(
            f"Pass either group, such as group={study.groups[:1].tolist()[0]!r}, for a fitted "
            f"group, or covariates={{{example}}} for a new group."
        )
    if has_groups:
        for row, label in get_column(table, group_column).items():
            if group is None or pd.isna(label) or label != group:
                argument = "covariates" if group is None else f"group={group!r}"
                raise ValueError(
                    f"Row {row} names the {group_column} {label!r}, which contradicts {argument}. "
                    "Omit the argument or the column."
                )
    if group is None:
        expected = parse_covariates(population, covariates).numpy()
        _check_covariates(table, population, study, expected, "covariates", "the argument")
    elif group in study.groups.tolist():  # `get_group_index` reports an unknown label.
        _check_fitted_covariates(table, population, study, study.groups.get_indexer([group]))
    return [GroupRows(np.arange(len(table)), group, covariates)]


def _has_column(table: pd.DataFrame, name: Hashable) -> bool:
    return bool(find_column(str(name), list(map(str, table.columns))))


def _read_covariates(table: pd.DataFrame, population: Population) -> np.ndarray:
    """Return the covariates, (rows, number of covariate columns), with NaN for absent ones."""
    values = np.full((len(table), len(population.covariate_names)), np.nan)
    for index, name in enumerate(population.covariate_names):
        if _has_column(table, name):
            values[:, index] = read_covariate_column(table, name)
    return values


def _assign_fitted_groups(
    table: pd.DataFrame, population: Population, study: Study
) -> list[GroupRows]:
    group_column = str(study.groups.name)
    labels = get_column(table, group_column)
    indices = study.groups.get_indexer(labels)
    for row in np.flatnonzero(indices < 0)[:1]:
        raise ValueError(
            f"Row {table.index[row]} names the {group_column} {labels.tolist()[row]!r}, which is "
            f"not in the data. To predict a new group, omit the column {group_column!r}."
        )
    _check_fitted_covariates(table, population, study, indices)
    return [
        GroupRows(np.flatnonzero(indices == index), study.groups[index], None)
        for index in np.unique(indices)
    ]


def _check_fitted_covariates(
    table: pd.DataFrame, population: Population, study: Study, group_indices: np.ndarray
) -> None:
    name = study.groups.name
    expected = study.covariates.numpy()[group_indices]
    alternative = f"the {name} to predict a new group"
    _check_covariates(table, population, study, expected, f"its {name} in the data", alternative)


def _check_covariates(
    table: pd.DataFrame,
    population: Population,
    study: Study,
    expected: np.ndarray,
    source: str,
    alternative: str,
) -> None:
    """Compare the covariates in `table` with `expected`, except those that are design columns.

    In the error, `source` names the origin of `expected`, and `alternative` what else to omit.
    """
    names = population.covariate_names
    fitted = study.covariates.numpy()
    tolerance = np.minimum(
        _RELATIVE_TOLERANCE * abs(fitted).max(0), _MAX_RANGE_FRACTION * np.ptp(fitted, 0)
    )
    is_different = abs(_read_covariates(table, population) - expected) > tolerance
    is_different &= ~np.isin(names, population.schema.design)
    for row, column in np.argwhere(is_different)[:1]:
        raise ValueError(
            f"Row {table.index[row]} has another {names[column]!r} than {source}. Omit that "
            f"column, or omit {alternative}."
        )
