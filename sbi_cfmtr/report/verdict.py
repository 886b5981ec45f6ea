"""The results of the diagnostics as findings with severities. This module computes no statistic."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd
from torch import Tensor

from ..data.schema import Schema
from ..diagnostics.misspecification import has_excess_rejections
from ..diagnostics.observed_coverage import CoverageTest
from ..exact.result import ExactPosterior
from ..numerics.errors import ImplausibleValueWarning, RemediableError
from .analysis import Analysis
from .estimates import GroupFailures
from .findings import MAX_LISTED_COUNT, Finding, Severity, format_names
from .quantity_findings import describe_quantities
from .warning_capture import CapturedWarning, SurrogateRejectionWarning

#: The model is rejected for a set whose p-value is at most this.
MISFIT_P_VALUE = 0.01
CAUTION_P_VALUE = 0.05
#: A divergence of this many nats shifts a normal posterior by one standard deviation.
_MAX_KL_BOUND = 0.5


_HEADLINES = {
    Severity.GOOD: "You can trust this result, as far as your model and priors hold.",
    Severity.CAUTION: "Use this result with care.",
    Severity.BAD: "Do not trust this result.",
}


@dataclass(frozen=True, kw_only=True)
class Remedies:
    """The text that depends on the user interface, since it names options.

    Attributes:
        missing_task: A sentence on how to provide the task.
        disabled_refinement: A sentence on how to enable refinement.
        format_error: Returns the message of an error, with its remedy.
    """

    missing_task: str
    disabled_refinement: str
    format_error: Callable[[Exception], str]


@dataclass(frozen=True)
class Verdict:
    """The `findings` about an analysis, in descending order of severity."""

    findings: list[Finding]

    @classmethod
    def from_findings(cls, findings: Iterable[Finding]) -> Self:
        """Sort `findings`, and reduce each to one line."""
        ordered = sorted(findings, key=lambda finding: finding.severity, reverse=True)
        return cls([Finding(severity, " ".join(text.split())) for severity, text in ordered])

    @property
    def severity(self) -> Severity:
        """The highest severity of a finding, where a note counts as good."""
        highest = self.findings[0].severity
        return Severity.GOOD if highest is Severity.NOTE else highest

    @property
    def headline(self) -> str:
        """The sentence that summarizes `severity`."""
        return _HEADLINES[self.severity]


def build_verdict(analysis: Analysis, remedies: Remedies) -> Verdict:
    """Convert the results of the diagnostics to findings of one line each."""
    findings = [
        _describe_fit(analysis, remedies),
        *_describe_method(analysis, remedies),
        *_describe_task_difference(analysis, remedies),
        *_describe_range_violation(analysis),
        *describe_warnings(analysis.warnings, is_fit_tested=analysis.p_values is not None),
        *describe_missing_values(analysis.schema, analysis.estimates.sets.rows),
        *_describe_autocorrelation(analysis),
        *describe_quantities(analysis),
    ]
    return Verdict.from_findings(findings)


def _describe_fit(analysis: Analysis, remedies: Remedies) -> Finding:
    if analysis.p_values is None:
        return Finding(
            Severity.CAUTION,
            "Nothing has checked that the model fits these data, and any derived quantities of the "
            f"task are omitted. {remedies.missing_task}",
        )
    if analysis.estimates.groups is None:
        return _describe_set_fit(float(analysis.p_values[0]))
    return describe_group_fits(analysis.p_values, list(analysis.estimates.groups))


def _describe_set_fit(p_value: float) -> Finding:
    if p_value <= MISFIT_P_VALUE:
        return Finding(
            Severity.BAD,
            f"The model is unlikely to have produced these data (p = {p_value:.2g}). Check the "
            "units, look for outliers, and reconsider the noise level, the priors and the model.",
        )
    if p_value <= CAUTION_P_VALUE:
        return Finding(
            Severity.CAUTION,
            f"The model fits these data worse than most simulated data (p = {p_value:.2g}).",
        )
    return Finding(
        Severity.GOOD,
        f"The model fits these data about as well as simulated data (p = {p_value:.2g}).",
    )


def describe_group_fits(p_values: Tensor, groups: list[str]) -> Finding:
    """Describe the (G,) `p_values` of `groups`, and name those that are rejected."""
    misfits = [
        groups[index] for index in p_values.argsort().tolist() if p_values[index] <= MISFIT_P_VALUE
    ]
    if not misfits:
        return Finding(
            Severity.GOOD,
            f"The model fits the {len(groups):,} estimated groups about as well as simulated data.",
        )
    text = (
        f"The model fits {len(misfits):,} of {len(groups):,} groups badly (p ≤ {MISFIT_P_VALUE}): "
        f"{format_names(misfits)}. By chance, that happens to one in {1 / MISFIT_P_VALUE:.0f}."
    )
    if has_excess_rejections(len(misfits), len(groups), MISFIT_P_VALUE):
        return Finding(
            Severity.BAD, f"{text} Check their units and outliers, the noise level and the model."
        )
    return Finding(Severity.CAUTION, f"{text} Inspect those groups before you rely on them.")


def _describe_method(analysis: Analysis, remedies: Remedies) -> Iterator[Finding]:
    estimates = analysis.estimates
    approximate = estimates.surrogate_only_result
    if estimates.failures is not None:
        yield from _describe_failures(
            estimates.failures, remedies, has_network=analysis.has_network
        )
    if approximate is not None:
        yield _describe_approximation(approximate)
    elif estimates.failures is not None:
        return
    elif estimates.exact:
        min_ess = min(min(result.ess, len(result.samples)) for result in estimates.exact)
        method = "corrected with the likelihood"
        if not analysis.has_network:
            method = f"sampled with {estimates.solve_count:,} solves of the model"
        yield Finding(
            Severity.GOOD,
            f"The posterior is exact: it was {method}, and its effective sample size is at least "
            f"{min_ess:,.0f}.",
        )
    else:
        yield Finding(
            Severity.CAUTION,
            "The posterior is the network's approximation, not corrected with a likelihood.",
        )
        yield from _describe_coverage(analysis, remedies)


def _describe_approximation(result: ExactPosterior) -> Finding:
    text = (
        "The posterior is approximate: a surrogate replaced the model in the sampler and in all "
        "checks, so a change of the model since the training would go unnoticed. Its held-out "
        f"error is {result.surrogate_rms:.2g} noise sds"
    )
    if math.isinf(result.kl_bound):
        return Finding(Severity.BAD, f"{text}, but its error for these data is unknown.")
    return Finding(
        Severity.BAD if result.kl_bound > _MAX_KL_BOUND else Severity.CAUTION,
        f"{text}. On average, that gives a KL divergence of at most {result.kl_bound:.2g} nats, "
        f"as would a shift of {math.sqrt(2 * result.kl_bound):.2g} posterior sds.",
    )


def _describe_failures(
    failures: GroupFailures, remedies: Remedies, *, has_network: bool
) -> Iterator[Finding]:
    operation = "refined" if has_network else "sampled"
    method = "corrected" if has_network else "sampled"
    yield Finding(
        Severity.BAD,
        f"{len(failures.errors):,} of {len(failures.all_groups):,} groups could not be "
        f"{operation}, and their estimates are empty: {format_names(list(failures.errors))}. The "
        f"other groups were {method} with the likelihood.",
    )
    for error in list(failures.errors.values())[:MAX_LISTED_COUNT]:
        yield Finding(Severity.BAD, remedies.format_error(error))


def _describe_coverage(analysis: Analysis, remedies: Remedies) -> Iterator[Finding]:
    """Describe the coverage of an unrefined posterior at the designs of the data."""
    if analysis.task is None or not analysis.coverage_tests:
        yield Finding(Severity.CAUTION, "The network's calibration at this design was not tested.")
        return
    remedy = "Train with more simulations and steps, with a `design` and `num_rows` like these."
    if analysis.task.has_likelihood:
        remedy = remedies.disabled_refinement
    for test in analysis.coverage_tests:
        designs = _describe_designs(test, analysis.estimates.groups)
        coverage_range = " to ".join(dict.fromkeys(f"{value:.0%}" for value in test.coverage_90))
        if test.failure is not None:
            region, coverage = test.failure
            yield Finding(
                Severity.BAD,
                f"The network is miscalibrated at {designs}: in {test.set_count:,} simulations, "
                f"its {region} contained the true value {coverage:.0%} of the time. Across "
                f"parameters, 90% intervals cover {coverage_range}. {remedy}",
            )
        elif not test.is_conclusive:
            yield Finding(
                Severity.BAD,
                f"The network's calibration at {designs} is unknown, since only "
                f"{test.set_count} simulations succeeded. Narrow the prior to where they do.",
            )
        else:
            yield Finding(
                Severity.GOOD,
                f"In {test.set_count:,} simulations at {designs}, the network's 90% intervals "
                f"cover {coverage_range}.",
            )


def _describe_designs(test: CoverageTest, groups: pd.Index | None) -> str:
    if groups is None or len(test.set_indices) == len(groups):
        return "this table's design"
    if not test.set_indices:
        return "the designs of all groups"
    return f"the design of {format_names([groups[index] for index in test.set_indices])}"


def _describe_task_difference(analysis: Analysis, remedies: Remedies) -> Iterator[Finding]:
    description = analysis.task_difference.description
    if description is None:
        return
    if analysis.estimates.exact:
        yield Finding(
            Severity.NOTE,
            f"{description} The result is the task's posterior.",
        )
    else:
        yield Finding(
            Severity.BAD,
            f"{description} The draws ignore that change. {remedies.disabled_refinement}",
        )


def _describe_range_violation(analysis: Analysis) -> Iterator[Finding]:
    error = analysis.range_violation
    if error is None:
        return
    problem = error.problem if isinstance(error, RemediableError) else str(error)
    if analysis.estimates.exact:
        yield Finding(
            Severity.NOTE,
            f"{problem} This limits only the network: if the data are correct, the refined result "
            "holds.",
        )
    else:
        yield Finding(Severity.BAD, f"{problem} The network's result is an extrapolation.")


def describe_warnings(
    captured: Sequence[CapturedWarning], *, is_fit_tested: bool
) -> Iterator[Finding]:
    """Yield a finding for each of the first `captured` warnings and surrogate rejections."""
    warnings: list[CapturedWarning] = []
    rejections: list[CapturedWarning] = []
    for warning in captured:
        is_rejection = warning.category is SurrogateRejectionWarning
        (rejections if is_rejection else warnings).append(warning)
    for (message, _), count in Counter(rejections).most_common(MAX_LISTED_COUNT):
        scope = f" This applies to {count:,} groups." if count > 1 else ""
        yield Finding(Severity.GOOD, message + scope)
    for message, category in warnings[:MAX_LISTED_COUNT]:
        # With a p-value, the test of the fit decides how severe an implausible value is.
        is_severe = issubclass(category, ImplausibleValueWarning) and not is_fit_tested
        yield Finding(Severity.BAD if is_severe else Severity.CAUTION, message)


def describe_missing_values(schema: Schema, rows: Tensor) -> Iterator[Finding]:
    """Yield a finding for each column that has an empty cell in `rows`, (N, F)."""
    for name, is_missing in zip(schema.columns, rows.isnan().T, strict=True):
        if is_missing.any():
            yield Finding(
                Severity.CAUTION if is_missing.all() else Severity.NOTE,
                f"{name} is empty, and so not measured, in {is_missing.sum():,} of "
                f"{len(rows):,} rows.",
            )


def _describe_autocorrelation(analysis: Analysis) -> Iterator[Finding]:
    for name in analysis.autocorrelated_columns:
        yield Finding(
            Severity.CAUTION,
            f"Neighboring residuals of {name} have the same sign, in long runs. The model assumes "
            "independent errors, so the intervals may be too narrow.",
        )
