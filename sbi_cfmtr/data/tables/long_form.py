"""Long-form tables, in which one column names each row's quantity and another holds its value."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ...numerics.errors import AmbiguousLongFormError, emit_warning
from ..cells import describe_cell, is_missing, is_number, normalize_name, to_text
from ..censored_cells import is_censored
from ..frames import find_column

#: The names that identify the value column among several with numbers.
_VALUE_NAMES = ("value", "dv")
_MAX_LISTED_NAMES = 10


def find_quantity_column(cells: pd.DataFrame, measured_names: Sequence[str]) -> str | None:
    """Return the column whose cells name measured quantities, or None if there is none.

    Raises:
        AmbiguousLongFormError: If there are several.
    """
    candidates = []
    for name, column in cells.items():
        labels = [cell for cell in column.unique() if isinstance(cell, str) and not is_number(cell)]
        if any(find_column(measured_name, labels) for measured_name in measured_names):
            candidates.append(str(name))
    if len(candidates) > 1:
        raise AmbiguousLongFormError(f"The columns {candidates} all name measured quantities.")
    return candidates[0] if candidates else None


def find_value_column(cells: pd.DataFrame, quantity_name: str) -> str:
    """Return the only column of `cells` with numbers, or else the one that is named `value`.

    Raises:
        AmbiguousLongFormError: If neither exists.
    """
    candidates = [
        str(name)
        for name, column in cells.items()
        if name and any(is_number(cell) or is_censored(cell) for cell in column.tolist())
    ]
    named = [candidates[index] for name in _VALUE_NAMES for index in find_column(name, candidates)]
    if len(matches := named or candidates) != 1:
        found = f"each of {candidates} has numbers" if candidates else "no other column has numbers"
        raise AmbiguousLongFormError(
            f"The column {quantity_name!r} names each row's quantity, but {found}."
        )
    return matches[0]


def match_quantities(
    labels: pd.Series, values: pd.Series, measured_names: Sequence[str]
) -> np.ndarray:
    """Return the index in `measured_names` of each row's quantity, or -1 to ignore the row.

    It warns of rows whose quantity the task does not measure.

    Raises:
        ValueError: If a value has no quantity, if a quantity has two units, or if an unknown
            label may be a misspelling of a quantity that has no row.
    """
    codes, texts = pd.factorize(
        pd.Series([to_text(cell) for cell in labels.tolist()], dtype=object)
    )
    has_value = np.array([not is_missing(to_text(cell)) for cell in values.tolist()], dtype=bool)
    indices = np.array([_match_label(text, measured_names) for text in texts], dtype=int)
    if (is_unnamed := has_value & (texts == "")[codes]).any():
        raise ValueError(
            f"Row {labels.index[is_unnamed.argmax()]}, column {labels.name!r} is empty. Name the "
            "quantity in every row."
        )
    for index, name in enumerate(measured_names):
        spellings = {normalize_name(text): text for text in texts[indices == index]}
        if len(spellings) > 1:
            raise ValueError(
                f"Column {labels.name!r} has {list(spellings.values())} for {name!r}. Units are "
                "not converted, so use one label and one unit."
            )
    if (is_unknown := has_value & (indices[codes] < 0)).any():
        location = describe_cell(labels.to_frame(), int(is_unknown.argmax()), 0)
        problem = f"{location}, which is not one of the task's quantities, {list(measured_names)}"
        if absent := [name for index, name in enumerate(measured_names) if index not in indices]:
            raise ValueError(f"{problem}, and no row has {absent[0]!r}. Use the task's names.")
        unknown = list(texts[np.unique(codes[is_unknown])[:_MAX_LISTED_NAMES]])
        emit_warning(f"{problem}. The rows of {unknown}, {is_unknown.sum():,} in all, are ignored.")
    return indices[codes]


def merge_rows(
    table: pd.DataFrame,
    quantities: np.ndarray,
    owners: Mapping[str, int],
    other_cells: pd.DataFrame,
) -> pd.DataFrame:
    """Merge rows that measure different quantities at one design. Replicates stay separate.

    Args:
        table: The converted rows, each with one measured value, and any group column.
        quantities: The index of each row's quantity.
        owners: The quantity that each measured column, and each limit column of only one
            quantity, belongs to. Rows are merged if all other columns are equal.
        other_cells: The columns that the task does not read. One may identify the replicates.

    Returns:
        The merged rows, each with the index label of its first row.
    """
    key_names = [name for name in table.columns if name not in owners]
    design_ids = number_rows(table[key_names])
    row_ids = _pair_replicates(design_ids, quantities, other_cells)
    owned = table.copy()
    for name, quantity in owners.items():
        owned[name] = table[name].where(quantities == quantity)
    merged = owned.groupby(row_ids, sort=False).first()
    merged = merged.fillna(table.groupby(row_ids, sort=False).first())
    return merged.set_axis(table.index[~pd.Index(row_ids).duplicated()])


def number_rows(frame: pd.DataFrame) -> np.ndarray:
    """Return an integer for each row of `frame` that is equal only for equal rows."""
    if not frame.shape[1]:
        return np.zeros(len(frame), dtype=int)
    codes = np.column_stack([pd.factorize(column)[0] for _, column in frame.items()])
    return np.unique(codes, axis=0, return_inverse=True)[1]


def _match_label(label: str, measured_names: Sequence[str]) -> int:
    if label in measured_names:
        return measured_names.index(label)
    matches = [index for index, name in enumerate(measured_names) if find_column(name, [label])]
    return matches[0] if len(matches) == 1 else -1


def _pair_replicates(
    design_ids: np.ndarray, quantities: np.ndarray, other_cells: pd.DataFrame
) -> np.ndarray:
    """Return the merged row of each row: by a column that identifies replicates, or by order."""
    rows = pd.DataFrame({"design": design_ids, "quantity": quantities})
    ranks = rows.groupby(["design", "quantity"]).cumcount()
    if not ranks.any():
        return design_ids
    pairings = []
    for _, column in other_cells.items():
        labeled = rows.assign(replicate=[to_text(cell) for cell in column.tolist()])
        row_ids = number_rows(labeled[["design", "replicate"]])
        if not labeled.duplicated().any() and row_ids.max() + 1 < len(rows):
            pairings.append(row_ids)
    by_order = number_rows(pd.DataFrame({"design": design_ids, "rank": ranks}))
    return min(pairings, key=np.max, default=by_order)
