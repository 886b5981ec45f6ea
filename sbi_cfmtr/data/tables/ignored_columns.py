"""Warnings about columns that are not read, although they qualify the measured values."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ...numerics.errors import emit_warning
from ..cells import describe_cell, is_missing, normalize_name, parse_decimal, to_text
from ..censoring import Limits

#: NONMEM's columns that are nonzero in rows without an observation.
_EXCLUSION_NAMES = ("mdv", "evid")
_CENSORING_NAMES = ("cens", "censored", "blq", "bloq", "bql")
_UNIT_NAMES = ("unit", "units")
_INEQUALITY_SIGNS = ("<", "<=", "≤", ">", ">=", "≥")


def warn_of_ignored_columns(
    ignored_cells: pd.DataFrame,
    frame: pd.DataFrame,
    measured: tuple[str, ...],
    limits: Mapping[str, Limits],
    quantities: np.ndarray | None,
) -> None:
    """Warn of flags and units in `ignored_cells` that contradict the values in `frame`.

    Args:
        ignored_cells: The cells of the columns that are not read.
        frame: The converted columns of the same rows.
        measured: The names of the measured columns.
        limits: The limits of the censored columns.
        quantities: In long form, the index of each row's quantity.
    """
    is_measured = frame[list(measured)].notna().to_numpy().any(1)
    if not is_measured.any():
        return
    is_uncensored = is_measured & ~_flag_rows_at_limits(frame, limits)
    for label, cells in ignored_cells.items():
        name = normalize_name(str(label))
        if name in _EXCLUSION_NAMES:
            _warn_of_first_cell(
                cells[is_measured & _flag_true_cells(cells)],
                "but that column is ignored, so the row's value is read as a measurement. Remove "
                "such rows, or replace their values with NA.",
            )
        elif name in _UNIT_NAMES:
            keys = None if quantities is None else quantities[is_measured]
            _warn_of_mixed_units(cells[is_measured], keys)
        else:
            is_flag_column = name in _CENSORING_NAMES
            is_flagged = _flag_true_cells(cells) if is_flag_column else False
            _warn_of_first_cell(
                cells[is_uncensored & (cells.isin(_INEQUALITY_SIGNS).to_numpy(bool) | is_flagged)],
                "but that column is ignored, so the row's value is not read as censored. Write "
                "the value as in `<0.5`, and give the task a `CensoredNoise` with that limit.",
            )


def _flag_rows_at_limits(frame: pd.DataFrame, limits: Mapping[str, Limits]) -> np.ndarray:
    is_at_limit = np.zeros(len(frame), dtype=bool)
    for name, column_limits in limits.items():
        for limit in (column_limits.lower, column_limits.upper):
            if limit is not None:
                is_at_limit |= np.isclose(
                    frame[name], frame[limit] if isinstance(limit, str) else limit, 1e-7, 0
                )
    return is_at_limit


def _flag_true_cells(cells: pd.Series) -> np.ndarray:
    def is_true(cell: object) -> bool:
        text = to_text(cell).casefold()
        return text in ("true", "t", "yes", "y") or bool(parse_decimal(text))

    return np.array([is_true(cell) for cell in cells], dtype=bool)


def _warn_of_mixed_units(cells: pd.Series, quantities: np.ndarray | None) -> None:
    units = pd.Series([normalize_name(to_text(cell)) for cell in cells], cells.index, object)
    units = units.mask(units.map(is_missing))
    if quantities is None:
        # Outside long form, `unit` may name an experimental unit, so only ratios count.
        units = units.where(units.str.contains("/", na=False))
        quantities = np.zeros(len(units), dtype=int)
    _warn_of_first_cell(
        cells[units.notna() & (units != units.groupby(quantities).transform("first"))],
        "but an earlier row of that quantity has another unit. Units are not converted, so write "
        "every value in the model's unit.",
    )


def _warn_of_first_cell(cells: pd.Series, explanation: str) -> None:
    if len(cells):
        emit_warning(f"{describe_cell(cells.to_frame(), 0, 0)}, {explanation}")
