"""Categorical design columns: labels in DataFrames and files, and their indices in tensors."""

import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal

import numpy as np
import pandas as pd
from torch import Tensor

from ..numerics.errors import emit_warning
from .cells import describe_cell, is_missing, normalize_name, parse_decimal, to_text

#: The labels of each categorical design column, by column name.
type Categories = Mapping[str, tuple[str, ...]]

_MAX_LISTED_LABELS = 20


def parse_categories(
    categories: Mapping[str, Iterable[object]] | None, design_names: Sequence[str] | None
) -> dict[str, tuple[str, ...]]:
    """Validate a task's `categories` argument, and convert its labels to text.

    Raises:
        ValueError: If a key is not in `design_names`, or its labels are not a sequence of
            distinct, nonempty values.
    """
    if not isinstance(categories, Mapping | None):
        raise ValueError(
            "categories must map design columns to their labels, as in {'well': ['A', 'B']}; got "
            f"{categories!r}."
        )
    parsed = {}
    for name, values in (categories or {}).items():
        if name not in (design_names or ()):
            raise ValueError(
                f"categories has the key {name!r}, but design_names is {design_names}."
            )
        # The iteration order of a set differs between processes.
        is_ordered = isinstance(values, Iterable) and not isinstance(values, str | Set | Mapping)
        labels = tuple(map(_format_label, values)) if is_ordered else ()
        if not labels or "" in labels or len(set(labels)) < len(labels):
            raise ValueError(
                f"categories[{name!r}] must be a list of distinct, nonempty labels; got {values!r}."
            )
        parsed[name] = labels
    return parsed


def encode_labels(cells: pd.Series, labels: Sequence[str]) -> np.ndarray:
    """Return the index of each cell's label as float64, with NaN for a missing value.

    A cell matches the label with its text; failing that, the one that differs only in letter case
    and spacing; and failing that, the one with its numeric value, as 1 matches "01".

    Raises:
        ValueError: If a cell matches no label, or several.
    """
    matcher = _LabelMatcher(labels)
    codes, distinct_cells = pd.factorize(cells)
    indices = np.full(len(distinct_cells) + 1, np.nan)  # The code of a null cell is -1.
    for code, cell in enumerate(distinct_cells):
        matches = matcher.find_matches(cell)
        if len(matches) == 1:
            indices[code] = matches[0]
        elif matches or not is_missing(to_text(cell)):
            location = describe_cell(cells.to_frame(), int((codes == code).argmax()), 0)
            raise ValueError(f"{location}, {_explain_mismatch(cell, labels, matches)}")
    return indices[codes]


def encode_array_labels(values: object, names: Sequence[str], categories: Categories) -> object:
    """Replace the strings in nested lists or an array, (..., columns), by their labels' indices.

    Numbers are already indices. Any other type or shape of `values` is returned unchanged.
    """
    is_text_array = isinstance(values, np.ndarray) and values.dtype.kind in "OUT"
    if not categories or not (is_text_array or _contains_text(values)):
        return values
    try:
        array = np.array(values, dtype=object)
    except ValueError:
        return values
    if len(names) > 1 and array.shape[-1:] != (len(names),):
        return values
    rows = array.reshape(-1, len(names))
    for column, name in enumerate(names):
        if name in categories:
            text_rows = np.flatnonzero([isinstance(cell, str) for cell in rows[:, column]])
            cells = pd.Series(rows[text_rows, column], text_rows, dtype=object, name=name)
            rows[text_rows, column] = encode_labels(cells, categories[name])
    return rows.reshape(array.shape)


def decode_labels(frame: pd.DataFrame, categories: Categories) -> pd.DataFrame:
    """Return `frame` with a `pandas.Categorical` of labels in place of each column of indices."""
    decoded = frame.copy()
    for name in categories.keys() & set(frame.columns):
        codes = frame[name].fillna(-1).to_numpy(int)
        decoded[name] = pd.Categorical.from_codes(codes, pd.Index(categories[name]))
    return decoded


def check_label_indices(design: Tensor, names: Sequence[str], categories: Categories) -> None:
    """Raise a `ValueError` if a categorical cell of `design`, (..., E), is not an index or NaN."""
    if design.shape[-1:] != (len(names),):  # The caller reports the shape.
        return
    for name, labels in categories.items():
        cells = design[..., names.index(name)]
        is_invalid = (cells < 0) | (cells >= len(labels)) | (cells.frac() > 0)
        if is_invalid.any():
            raise ValueError(
                f"The categorical design column {name!r} has the value {cells[is_invalid][0]:g}. "
                f"In an array or a tensor it must be an index from 0 to {len(labels) - 1} into "
                f"{_format_labels(labels)}; a DataFrame holds the labels themselves."
            )


def warn_of_unused_labels(design: Tensor, names: Sequence[str], categories: Categories) -> None:
    """Warn of labels that no row of a task's `design`, (N, E), has."""
    for name, labels in categories.items():
        used_indices = set(design[:, names.index(name)].unique().tolist())
        if unused := [label for index, label in enumerate(labels) if index not in used_indices]:
            emit_warning(
                f"The task's design has few or no rows with the labels {_format_labels(unused)} of "
                f"{name!r}. A network that is trained on it is unreliable for such rows."
            )


def has_numeric_label(labels: Sequence[str]) -> bool:
    """Return whether any of `labels` is a number, and so could be mistaken for an index."""
    return any(parse_decimal(label) is not None for label in labels)


class _LabelMatcher:
    """The indices of `labels` by their text, their normalized text and their numeric value."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._by_text = {label: [index] for index, label in enumerate(labels)}
        self._by_key: dict[str, list[int]] = {}
        self._by_value: dict[Decimal | None, list[int]] = {}
        for index, label in enumerate(labels):
            self._by_key.setdefault(normalize_name(label), []).append(index)
            if (value := parse_decimal(label)) is not None:
                self._by_value.setdefault(value, []).append(index)

    def find_matches(self, cell: object) -> list[int]:
        """Return the indices of the labels that match `cell` most closely."""
        text = to_text(cell)
        value_matches = self._by_value.get(parse_decimal(text), [])
        if value_matches and not isinstance(cell, str):  # A number has lost its leading zeros.
            return value_matches
        # `encode_csv` writes an apostrophe before labels such as "+" and "-".
        key = normalize_name(text.removeprefix("'"))
        return self._by_text.get(text) or self._by_key.get(key) or value_matches


def _contains_text(values: object) -> bool:
    if isinstance(values, list | tuple):
        return any(isinstance(item, str) or _contains_text(item) for item in values)
    return False


def _format_label(label: object) -> str:
    is_integral_float = isinstance(label, float | np.floating) and float(label).is_integer()
    return f"{label:.0f}" if is_integral_float else to_text(label)


def _format_labels(labels: Sequence[str]) -> str:
    extra_count = len(labels) - _MAX_LISTED_LABELS
    suffix = f" and {extra_count:,} more" if extra_count > 0 else ""
    return f"{list(labels[:_MAX_LISTED_LABELS])}{suffix}"


def _explain_mismatch(cell: object, labels: Sequence[str], matches: list[int]) -> str:
    if matches:
        candidates = _format_labels([labels[index] for index in matches])
        return f"which matches each of the labels {candidates}. Write the exact label, as text."
    hint = " A table holds labels, not their indices." if isinstance(cell, numbers.Real) else ""
    return f"which is not one of the task's labels, {_format_labels(labels)}.{hint}"
