"""The report: a self-contained HTML page."""

import base64
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

import pandas as pd
import torch
from jinja2 import Environment, PackageLoader

from ..numerics.random import RandomStream
from ..numerics.summary import ESTIMATE_COLUMNS
from ..problem.derived import DerivedDraws
from .analysis import Analysis
from .estimates import Estimates
from .export import build_summary, count_label_columns
from .formatting import encode_figure, format_estimates
from .sections import Section, draw_sections
from .verdict import Verdict

_MAX_TABLE_ROW_COUNT = 300
_ESTIMATE_HEADERS = ("mean", "sd", "5%", "median", "95%")
_SENSITIVITY_CAPTION = (
    "The prior sensitivity measures how far an estimate moves if the prior is raised to a power. "
    "It is shown from 0.05 on, and does not detect the influence of a prior's bounds."
)
_METHOD_NAMES = {
    "smc": "Sequential Monte Carlo on the model",
    "surrogate": "A surrogate, corrected by importance weights from the model",
    "surrogate_only": "A surrogate alone, which is approximate",
    "importance": "The network, corrected by importance weights from the model",
}


class Report(NamedTuple):
    """The HTML `page`, and its PNG `images` by their titles."""

    page: str
    images: dict[str, bytes]


class PageTable(NamedTuple):
    """One table of the page. Each of `rows` has its label cells, and then its number cells."""

    title: str
    label_headers: Sequence[str]
    number_headers: Sequence[str]
    rows: Sequence[tuple[Sequence[str], Sequence[str]]]
    captions: Sequence[str]


@torch.no_grad()
def render_report(analysis: Analysis, verdict: Verdict, metadata: Mapping[str, str]) -> Report:
    """Render the page. It lists the entries of `metadata`, and "Data" names it."""
    estimates = analysis.estimates
    metadata = dict(metadata)
    if len(estimates.exact) == 1 and estimates.failures is None:
        (result,) = estimates.exact
        metadata["Log evidence"] = f"{result.log_evidence:.3f} ± {result.log_evidence_se:.3f}"
        metadata["Solves"] = f"{result.num_solves:,}"
    if estimates.predictives:
        metadata |= _describe_sampling(estimates, has_network=analysis.has_network)
    if (approximate := estimates.surrogate_only_result) is not None:
        metadata["Method"] = _METHOD_NAMES[approximate.method]
        metadata["Surrogate's error"] = f"{approximate.surrogate_rms:.2g} noise sds"
    sections = draw_sections(analysis, RandomStream(0))
    return render_page(verdict, [_create_summary_table(analysis)], sections, metadata)


def render_page(
    verdict: Verdict,
    tables: Sequence[PageTable],
    sections: Iterable[Section],
    metadata: Mapping[str, str],
) -> Report:
    """Render these parts in this order. The entry "Data" of `metadata` names the page."""
    images = {}
    figures = []
    for title, caption, figure in sections:
        images[title] = encode_figure(figure)
        figures.append((title, caption, base64.b64encode(images[title]).decode()))
    templates = Environment(loader=PackageLoader("sbi_cfmtr.report", "."), autoescape=True)
    page = templates.get_template("report.html").render(
        verdict=verdict,
        tables=tables,
        figures=figures,
        metadata={**metadata, "Software": f"sbi_cfmtr {version('sbi-cfmtr')}"},
    )
    return Report(page, images)


def create_estimate_table(
    title: str,
    summary: pd.DataFrame,
    label_count: int,
    extra_columns: Mapping[str, Sequence[str]],
    captions: Sequence[str],
) -> PageTable:
    """Format `summary`, which has `label_count` columns and then `ESTIMATE_COLUMNS`.

    `extra_columns` has the formatted cells of further columns, by their headers.
    """
    rows = [
        (
            row[:label_count],
            format_estimates(row[label_count : label_count + len(ESTIMATE_COLUMNS)])
            + [cells[index] for cells in extra_columns.values()],
        )
        for index, row in enumerate(summary.to_numpy().tolist())
    ]
    number_headers = [*_ESTIMATE_HEADERS, *extra_columns]
    return PageTable(title, list(summary.columns[:label_count]), number_headers, rows, captions)


def describe_derived_rows(derived: DerivedDraws) -> list[str]:
    """Return the caption that names a table's `derived` quantities, if there are any."""
    caption = f"Derived from the parameters: {', '.join(derived.names)}."
    if derived.is_boolean.any():
        caption += " A condition has only a mean, which is its probability."
    return [caption] if derived.names else []


def _create_summary_table(analysis: Analysis) -> PageTable:
    summary = build_summary(analysis)
    shown = summary.head(_MAX_TABLE_ROW_COUNT)
    label_count = count_label_columns(analysis)
    extra_columns = {}
    captions = describe_derived_rows(analysis.derived)
    if sensitivities := _format_sensitivities(analysis):
        labels = shown.iloc[:, :label_count].itertuples(index=False, name=None)
        extra_columns["prior sensitivity"] = [sensitivities.get(row, "") for row in labels]
        captions.insert(0, _SENSITIVITY_CAPTION)
    if len(shown) < len(summary):
        captions.append(f"summary.csv has {len(summary) - len(shown)} more rows.")
    return create_estimate_table("Estimates", shown, label_count, extra_columns, captions)


def _format_sensitivities(analysis: Analysis) -> dict[tuple[str, ...], str]:
    """Return each notable prior sensitivity, by the label cells of its row in the summary."""
    groups = analysis.estimates.groups
    texts: dict[tuple[str, ...], str] = {}
    for set_index, column in analysis.prior_sensitivity.isfinite().nonzero().tolist():
        name = analysis.quantity_names[column]
        labels = (name,) if groups is None else (groups[set_index], name)
        texts[labels] = f"{analysis.prior_sensitivity[set_index, column]:.2f}"
    return texts


def _describe_sampling(estimates: Estimates, *, has_network: bool) -> dict[str, str]:
    """Return the method and the solve counts of an analysis that limits its solves."""
    group_counts = Counter(_METHOD_NAMES[result.method] for result in estimates.exact)
    methods = [
        name if len(group_counts) == 1 else f"{name} ({count:,} of the groups)"
        for name, count in group_counts.items()
    ]
    prediction_count = sum(len(predictive.theta) for predictive in estimates.predictives)
    solves = f"{estimates.solve_count:,} for sampling"
    if not has_network:  # A network's residual test adds solves that are not counted.
        solves += f", and {prediction_count:,} for the checks"
    if estimates.failures is not None:
        solves += ", excluding the failed groups"
    return {"Method": ". ".join(methods), "Solves": solves}
