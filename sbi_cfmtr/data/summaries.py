"""Detection of rows of totals and statistics, which would otherwise be read as measurements.

A label alone is not sufficient: "Max" and "N" can name subjects, and "total" can name an assay.
An ambiguous label therefore counts only if the row's position or values also indicate a summary.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd

from .cells import to_text


class _Certainty(IntEnum):
    """The condition, in addition to its label, under which a row is a summary."""

    VALUES = 0  # Its values equal the statistic of other rows.
    POSITION = 1  # It satisfies `VALUES`, is in the footer, or ends a group.
    LABEL = 2  # No further condition, except that some row has another label.


class _LabelMeaning(NamedTuple):
    """The pandas aggregations that a label may denote, and the `certainty` of that label."""

    statistics: tuple[str, ...]
    certainty: _Certainty


_MEANINGS_BY_WORD = {
    word: _LabelMeaning(statistics, certainty)
    for words, statistics, certainty in [
        (
            "mean means geomean mittelwert moyenne promedio gemiddelde medelvärde среднее 平均",
            ("mean",),
            _Certainty.LABEL,
        ),
        (
            "totals subtotal subtotals gesamtergebnis gesamtsumme zwischensumme eindtotaal итого "
            "合計 合计 総計 总计 小計 小计",
            ("sum",),
            _Certainty.LABEL,
        ),
        ("stdev stddev stabw standardabweichung", ("std",), _Certainty.LABEL),
        ("average averages avg durchschnitt", ("mean",), _Certainty.POSITION),
        ("rsd range iqr quartile", (), _Certainty.POSITION),
        ("median", ("median",), _Certainty.POSITION),
        (
            "total sum summe gesamt ergebnis somme suma totale totaal итог σ",
            ("sum", "mean"),
            _Certainty.POSITION,
        ),
        ("all overall summary result", ("sum", "mean"), _Certainty.VALUES),
        ("mw ave media média", ("mean",), _Certainty.VALUES),
        ("sd std", ("std",), _Certainty.VALUES),
        ("se sem", ("sem",), _Certainty.VALUES),
        ("var variance", ("var",), _Certainty.VALUES),
        ("min minimum", ("min",), _Certainty.VALUES),
        ("max maximum", ("max",), _Certainty.VALUES),
        ("n count anzahl", ("count",), _Certainty.VALUES),
    ]
    for word in words.split()
}
#: Words that do not change the meaning of a summary label, as in "Grand Total" or "Mean value".
_QUALIFIERS = re.compile(
    r"grand|sub|sous|général|general|geral|complessivo|общий|column|group|of|for|values?|rows?"
    r"|subjects|samples|arithmetic|geometric|geo|weighted"
)
_STANDARD_DEVIATION = re.compile(r"\b(standard|std?)\W*dev(iation)?\b")
_PERCENT_CV = re.compile(r"\bcv ?\(?%|% ?cv\b")
_SAMPLE_SIZE = re.compile(r"\bn ?= ?\d+")
_WORD = re.compile(r"[^\W_]+")
_FOOTER_ROW_COUNT = 4
#: With fewer rows, a measurement equals their sum in all columns too often by chance.
_MIN_UNLABELED_SUM_ROWS = 5
#: The largest relative difference between a statistic and its printed value.
_MAX_ROUNDING_ERROR = 0.05
_MAX_DECIMAL_DIGITS = 6


def check_summary_rows(
    values: pd.DataFrame, cells: pd.DataFrame, label_columns: dict[int, bool]
) -> None:
    """Raise if a row summarizes other rows.

    Args:
        values: The numbers of the columns that the model reads.
        cells: All cells of the same rows.
        label_columns: For the index of each other column, whether it identifies the rows.
    """
    for column, is_identifier in label_columns.items():
        labels = pd.Series([to_text(cell) for cell in cells.iloc[:, column].tolist()], cells.index)
        is_summary = _flag_summary_rows(values, labels, is_identifier=is_identifier)
        if is_summary.any():
            row = is_summary.idxmax()
            description = f"is labeled {labels[row][:40]!r}" if labels[row] else "has no label"
            raise ValueError(
                f"Row {row} {description}, and appears to summarize other rows. Remove such "
                "summaries; if it is a measurement, change its label."
            )
    last_row = values.iloc[-1].to_numpy()
    if len(values) > _MIN_UNLABELED_SUM_ROWS and np.count_nonzero(last_row) > 1:
        sums = values.iloc[:-1].sum().to_numpy()
        if np.allclose(last_row, sums, rtol=1e-9, atol=0):
            raise ValueError(
                f"Row {values.index[-1]} is the sum of the rows above it. Remove such summaries; "
                "if it is a measurement, move it to an earlier row."
            )


def identify_statistic(row: Sequence[float], other_rows: Sequence[Sequence[float]]) -> str | None:
    """Return "sum" or "mean" if `row` is that statistic of two or more `other_rows`, else None.

    NaN cells are ignored, and the values of `row` may be rounded. A row of zeros never matches.
    """
    actual = np.array(row)
    if len(other_rows) < 2 or not np.nan_to_num(actual).any():
        return None
    tolerance = _compute_rounding_tolerance(actual)
    for statistic in ("sum", "mean"):
        expected = pd.DataFrame(other_rows).agg(statistic).to_numpy()
        if ((np.abs(actual - expected) <= tolerance) | np.isnan(actual)).all():
            return statistic
    return None


def _flag_summary_rows(
    values: pd.DataFrame, labels: pd.Series, *, is_identifier: bool
) -> pd.Series:
    distinct_labels = labels.unique().tolist()
    meanings = _interpret_labels(distinct_labels, is_identifier=is_identifier)
    if is_identifier and 0 < (labels == "").mean() < 0.5:
        meanings[""] = _LabelMeaning(("sum", "mean"), _Certainty.VALUES)
    if not meanings or len(distinct_labels) == 1:
        return pd.Series(data=False, index=labels.index)
    certainty = labels.map({label: int(meaning.certainty) for label, meaning in meanings.items()})
    is_summary = certainty == _Certainty.LABEL
    is_summary |= _flag_by_position(
        labels, certainty == _Certainty.POSITION, is_identifier=is_identifier
    )
    for statistic in {name for meaning in meanings.values() for name in meaning.statistics}:
        is_candidate = labels.isin(
            [key for key in meanings if statistic in meanings[key].statistics]
        )
        # The other candidates may be summaries too, or subjects that the statistic includes.
        for is_excluded in (certainty.notna(), is_candidate):
            matches = _flag_by_statistic(values, is_excluded, statistic)
            is_summary |= is_candidate & matches.groupby(labels).transform("all")
    return is_summary


def _split_words(label: str) -> list[str]:
    text = _STANDARD_DEVIATION.sub("stdev", _PERCENT_CV.sub("rsd", label.casefold()))
    return _WORD.findall(_SAMPLE_SIZE.sub("", text))


def _interpret_labels(labels: list[str], *, is_identifier: bool) -> dict[str, _LabelMeaning]:
    """Return the meaning of each label that has a word of `_MEANINGS_BY_WORD`."""
    words_by_label = {label: _split_words(label) for label in labels}
    known_labels = {tuple(words) for words in words_by_label.values()}
    meanings = {}
    for label, words in words_by_label.items():
        if not (
            matches := [_MEANINGS_BY_WORD[word] for word in words if word in _MEANINGS_BY_WORD]
        ):
            continue
        meaning = max(matches, key=lambda match: match.certainty)
        other_words = [
            word for word in words if not (word in _MEANINGS_BY_WORD or _QUALIFIERS.fullmatch(word))
        ]
        # A pivot table labels the subtotal of "a" as "a Total".
        if other_words and tuple(other_words) not in known_labels:
            # "Mean of controls" names a summary; as a note, "mean of 3" describes a measurement.
            is_likely = is_identifier and meaning.certainty == _Certainty.LABEL
            certainty = _Certainty.POSITION if is_likely else _Certainty.VALUES
            meaning = meaning._replace(certainty=certainty)
        elif label == "All":  # The label of pandas' margins, which may be weighted means.
            meaning = meaning._replace(certainty=_Certainty.POSITION)
        meanings[label] = meaning
    return meanings


def _flag_by_position(
    labels: pd.Series, is_candidate: pd.Series, *, is_identifier: bool
) -> pd.Series:
    """Flag the candidates that are a unique label in the footer, or that each end a group.

    The levels of a factor, such as "free" and "total", instead alternate or occur in runs.
    """
    is_footer = ~labels.duplicated(keep=False)
    is_footer.iloc[:-_FOOTER_ROW_COUNT] = False
    if not is_identifier:
        return is_candidate & is_footer
    is_repeat = is_candidate & (labels == labels.shift())
    is_other = ~is_candidate & (labels != "")
    blocks_by_label = is_candidate.cumsum()[is_other].groupby(labels[is_other]).nunique()
    is_factor = is_repeat.any() or (blocks_by_label > 1).any()
    return is_candidate & (is_footer | (not is_factor))


def _flag_by_statistic(values: pd.DataFrame, is_excluded: pd.Series, statistic: str) -> pd.Series:
    """Flag the excluded rows that equal the `statistic` of a group of the other rows.

    The group is all of them, the block above or below, or those with the same value in one
    column, such as the time.
    """
    is_run_start = is_excluded & ~is_excluded.shift(fill_value=False)
    is_run_end = ~is_excluded & is_excluded.shift(fill_value=False)
    groupings = [
        (key, values) for key in (0 * is_run_start, is_run_end.cumsum(), is_run_start.cumsum())
    ]
    if values.shape[1] > 1:
        groupings += [(values[name], values.drop(columns=name)) for name in values.columns]
    matches = pd.Series(data=False, index=values.index)
    for key, columns in groupings:
        groups = columns[~is_excluded].groupby(key[~is_excluded])
        # One row, or identical rows, would match any measurement that repeats them.
        is_varied = (groups.max() > groups.min()).any(axis=1)
        expected = groups.agg(statistic)[is_varied].reindex(key[is_excluded]).to_numpy()
        actual = columns[is_excluded].to_numpy()
        is_close = actual == expected
        if statistic not in ("min", "max", "count"):
            is_close |= np.abs(actual - expected) <= _compute_rounding_tolerance(actual)
        is_missing = np.isnan(actual)
        matches[is_excluded] |= (is_close | is_missing).all(1) & ~is_missing.all(1)
    return matches


def _compute_rounding_tolerance(values: np.ndarray) -> np.ndarray:
    """Return half a unit of each value's last decimal digit, up to `_MAX_ROUNDING_ERROR` of it."""
    tolerance = 1e-6 * np.abs(values)
    for digit_count in range(_MAX_DECIMAL_DIGITS, -1, -1):
        is_rounded = np.round(values, digit_count) == values
        tolerance = np.where(is_rounded, 0.5001 * 10.0**-digit_count, tolerance)
    return np.minimum(tolerance, _MAX_ROUNDING_ERROR * np.abs(values))
