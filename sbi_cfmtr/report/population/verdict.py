"""The diagnostics of a population as findings. This module computes no statistic."""

from collections.abc import Iterator

from ...population.result import PopulationPosterior
from ...sampling.importance import MAX_PARETO_K
from ..findings import Finding, Severity, format_names
from ..formatting import format_design_value, shorten_label
from ..quantity_findings import describe_forecast, describe_prior_comparison
from ..verdict import (
    CAUTION_P_VALUE,
    MISFIT_P_VALUE,
    Verdict,
    describe_group_fits,
    describe_missing_values,
    describe_warnings,
)
from .analysis import PopulationAnalysis
from .predictive_check import PredictiveCheck

_MAX_LABEL_LENGTH = 60
#: Above this shrinkage, the groups' estimates reflect the population more than their own data.
_HIGH_SHRINKAGE = 0.3


def build_population_verdict(analysis: PopulationAnalysis) -> Verdict:
    """Convert the results of the diagnostics to findings of one line each."""
    result = analysis.result
    task = result.population.task
    groups = [shorten_label(group, _MAX_LABEL_LENGTH) for group in result.groups]
    sd_names = [f"sd({name})" for name in result.population.varying_names]
    return Verdict.from_findings(
        [
            _describe_sampling(result),
            describe_group_fits(analysis.p_values, groups),
            *_describe_predictive_check(analysis.check),
            *_describe_pareto_k(analysis, groups),
            *_describe_shrinkage(analysis),
            *(Finding(Severity.NOTE, text) for text in describe_covariate_references(result)),
            *describe_warnings(analysis.warnings, is_fit_tested=True),
            *describe_missing_values(task.schema, result.study.sets.rows),
            *describe_prior_comparison(
                analysis.prior_comparison, [*task.parameter_names, *sd_names]
            ),
            *(Finding(Severity.NOTE, message) for message, _ in analysis.export_warnings),
            *describe_forecast(analysis.forecast),
        ]
    )


def describe_covariate_references(result: PopulationPosterior) -> list[str]:
    """Return the sentence that says where the typical values apply, if there are covariates."""
    references = [
        f"{name} = {format_design_value(value)}" + (" (its mean over the groups)" if value else "")
        for name, value in result.covariate_references.items()
    ]
    text = f"The typical values and their priors apply to a group with {', '.join(references)}."
    return [text] if references else []


def _describe_sampling(result: PopulationPosterior) -> Finding:
    convergence = (
        f"Its {result.num_chains} independent chains agree: R-hat is at most {result.r_hat:.3f} "
        f"for the population and {result.group_r_hat:.3f} for the groups, and the population's "
        f"effective sample size is at least {result.ess:,.0f}."
    )
    if result.is_exact:
        return Finding(Severity.GOOD, f"The posterior is exact. {convergence}")
    return Finding(
        Severity.CAUTION,
        "The posterior is approximate: the network replaces each group's likelihood, and its "
        f"errors add up over the groups. {convergence}",
    )


def _describe_predictive_check(check: PredictiveCheck) -> Iterator[Finding]:
    outside_count = sum(column.outside_count for column in check.columns)
    total_count = sum(len(column.measured) for column in check.columns)
    coverage = (
        f"Of {total_count:,} measurements, {outside_count / total_count:.0%} lie outside the 90% "
        "bands for new groups."
    )
    if check.p_value > CAUTION_P_VALUE:
        yield Finding(
            Severity.GOOD,
            f"The data resemble studies that are simulated from the population "
            f"(p = {check.p_value:.2g}). {coverage}",
        )
    else:
        worst = min(check.columns, key=lambda column: column.p_value)
        yield Finding(
            Severity.BAD if check.p_value <= MISFIT_P_VALUE else Severity.CAUTION,
            f"The quantiles of {worst.label} differ from those of studies that are simulated from "
            f"the population (p = {check.p_value:.2g}). {coverage} See the visual predictive "
            "check, and reconsider the model, the noise and which parameters vary.",
        )
    if check.failed_fraction:
        yield Finding(
            Severity.CAUTION,
            f"The model failed for {100 * check.failed_fraction:.2g}% of the measurements of "
            "simulated groups, which the visual predictive check omits.",
        )


def _describe_pareto_k(analysis: PopulationAnalysis, groups: list[str]) -> Iterator[Finding]:
    if (pareto_k := analysis.pareto_k) is None:
        return
    order = pareto_k.argsort(descending=True).tolist()
    if influential := [groups[index] for index in order if pareto_k[index] > MAX_PARETO_K]:
        yield Finding(
            Severity.NOTE,
            f"Pareto k exceeds {MAX_PARETO_K} for {len(influential):,} of {len(groups):,} groups: "
            f"{format_names(influential)}. Such a group has a strong influence on the population, "
            "and its leave-one-out estimate is unreliable. The posterior remains valid.",
        )


def _describe_shrinkage(analysis: PopulationAnalysis) -> Iterator[Finding]:
    pairs = zip(analysis.result.population.varying_names, analysis.shrinkage.tolist(), strict=True)
    if names := [f"{name} ({value:.0%})" for name, value in pairs if value > _HIGH_SHRINKAGE]:
        yield Finding(
            Severity.NOTE,
            f"Shrinkage is high for {format_names(names)}, so the groups' estimates differ less "
            "than their true values do.",
        )
