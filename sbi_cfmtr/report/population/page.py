"""The tables and the figures of a population's report."""

from collections.abc import Iterator, Mapping

import torch

from ...numerics.random import RandomStream
from ...numerics.summary import compute_statistics
from ..bands import FittedSet, compute_fit_bands
from ..figures import MAX_PANEL_COUNT, draw_groups
from ..formatting import format_estimates, shorten_label
from ..html import PageTable, Report, create_estimate_table, describe_derived_rows, render_page
from ..noise_columns import get_noise_cells
from ..predictions import MAX_PANELS_PER_GROUP, draw_group_predictions, draw_rows_by_group
from ..sections import ERROR_BAR_CAPTION, Section, draw_forecast_section
from ..verdict import MISFIT_P_VALUE, Verdict
from .analysis import PopulationAnalysis, select_evenly, thin_draws
from .figures import draw_predictive_check, draw_shrinkage
from .verdict import describe_covariate_references

_FIGURE_DRAW_COUNT = 500
_MAX_OVERVIEW_GROUP_COUNT = 1000
_MAX_GROUP_TABLE_PARAMETER_COUNT = 6
_MAX_TABLE_LABEL_LENGTH = 60


@torch.no_grad()
def render_population_report(
    analysis: PopulationAnalysis, verdict: Verdict, metadata: Mapping[str, str]
) -> Report:
    """Render the page. It lists the entries of `metadata`, and "Data" names it."""
    result = analysis.result
    likelihood = "the model" if result.is_exact else "the network, which is approximate"
    metadata = {**metadata, "Method": f"{result.num_chains} Markov chains on {likelihood}"}
    if result.is_exact:
        metadata["Solves"] = f"{result.num_solves:,} for sampling"
    tables = [_create_population_table(analysis), _create_group_table(analysis)]
    return render_page(verdict, tables, _draw_sections(analysis), metadata)


def _create_population_table(analysis: PopulationAnalysis) -> PageTable:
    result = analysis.result
    population = result.population
    summary = analysis.summary.reset_index()
    diagnostics = {
        header: summary[name].map(template.format, na_action="ignore").fillna("").tolist()
        for header, name, template in (("R-hat", "r_hat", "{:.3f}"), ("ESS", "ess", "{:,.0f}"))
    }
    caption = (
        f"These parameters vary between groups: {', '.join(population.varying_names)}. Their rows "
        "are the typical values, and the rows sd(…) give the standard deviation between groups."
    )
    if population.log_scale_names:
        caption += f" That is on the log scale for {', '.join(population.log_scale_names)}."
    if len(population.varying_names) < len(population.task.parameter_names):
        caption += " The other parameters are shared by all groups."
    derived = population.task.derived_quantities.compute_draws(result.samples)
    captions = [caption, *describe_covariate_references(result), *describe_derived_rows(derived)]
    return create_estimate_table("The population", summary, 1, diagnostics, captions)


def _create_group_table(analysis: PopulationAnalysis) -> PageTable:
    result = analysis.result
    population = result.population
    names = population.varying_names[:_MAX_GROUP_TABLE_PARAMETER_COUNT]
    samples = result.select_group_samples(analysis.shown_indices)
    statistics = compute_statistics(samples[..., population.varying_indices[: len(names)]])
    diagnostics = {"fit p-value": analysis.p_values}
    if analysis.pareto_k is not None:
        diagnostics["Pareto k"] = analysis.pareto_k
    rows = [
        (
            [shorten_label(result.groups[index], _MAX_TABLE_LABEL_LENGTH)],
            [
                f"{result.study.sets.row_counts[index]:,}",
                *(" ± ".join(format_estimates(values)[:2]) for values in estimates),
                *(f"{values[index]:.3f}" for values in diagnostics.values()),
            ],
        )
        for index, estimates in zip(analysis.shown_indices, statistics.tolist(), strict=True)
    ]
    shrinkage = [f"{value:.0%}" for value in analysis.shrinkage[: len(names)]]
    rows.append((["shrinkage, all groups"], ["", *shrinkage, *[""] * len(diagnostics)]))
    captions = [
        f"Means and standard deviations.{_describe_subset(analysis)} groups.csv has every group's "
        "varying parameters and derived quantities.",
        "The fit p-value compares a group's rows with the model, and only a small value indicates "
        "a misfit." + (" The test is conservative, so 1.000 is usual." if result.is_exact else ""),
        "Shrinkage is 1 − (sd of the groups' estimated effects) / (sd of their true effects). It "
        "is 0% if each group's own data determine its value, and 100% if they add nothing.",
    ]
    headers = ["rows", *names, *diagnostics]
    return PageTable("The groups", [str(result.groups.name)], headers, rows, captions)


def _describe_subset(analysis: PopulationAnalysis) -> str:
    """Return a sentence with a leading space if some groups are not shown."""
    shown_count = len(analysis.shown_indices)
    group_count = len(analysis.result.groups)
    if shown_count == group_count:
        return ""
    return (
        f" This shows {shown_count} of {group_count:,} groups: the worst fits, those with the "
        "fewest rows, and others at equal intervals in the table."
    )


def _draw_sections(analysis: PopulationAnalysis) -> Iterator[Section]:
    yield _draw_shrinkage_section(analysis)
    if len(analysis.shown_indices) < len(analysis.result.groups):
        yield _draw_overview_section(analysis)
    yield _draw_curve_section(analysis)
    yield _draw_check_section(analysis)
    if analysis.forecast is not None:
        section = draw_forecast_section(analysis.forecast)
        if analysis.predicts_new_groups:
            addition = " A new group's prediction includes the variation between groups."
            section = section._replace(caption=section.caption + addition)
        yield section


def _draw_shrinkage_section(analysis: PopulationAnalysis) -> Section:
    result = analysis.result
    prior = "the task's prior" if result.is_exact else "the network's training prior"
    caption = (
        f"Medians and 90% intervals. A group that is fitted alone has {prior} instead of "
        "the population, and also estimates any shared parameters from only its own rows."
        + _describe_subset(analysis)
    )
    if result.population.covariate_names:
        caption += (
            " A parameter with covariates is shrunk toward the value that the group's covariates "
            "predict, and not toward the typical value."
        )
    if not result.is_exact:
        caption += " Both fits are from the network."
    if failed_groups := analysis.separate.failed_groups:
        caption += f" The separate fit failed for {len(failed_groups)} groups, and is omitted."
    figure = draw_shrinkage(
        result.population,
        list(result.groups[analysis.shown_indices]),
        result.select_group_samples(analysis.shown_indices),
        analysis.separate.samples,
        result.samples,
    )
    return Section("Shrinkage", caption, figure)


def _draw_overview_section(analysis: PopulationAnalysis) -> Section:
    result = analysis.result
    population = result.population
    indices = select_evenly(len(result.groups), _MAX_OVERVIEW_GROUP_COUNT)
    samples = thin_draws(result.select_group_samples(indices), _FIGURE_DRAW_COUNT)
    caption = "Medians and 90% intervals in the population, red where the model fits badly."
    if len(indices) < len(result.groups):
        caption += f" This shows {len(indices):,} of {len(result.groups):,} groups."
    figure = draw_groups(
        samples[..., population.varying_indices],
        population.varying_names,
        list(result.groups[indices]),
        (analysis.p_values[indices] <= MISFIT_P_VALUE).tolist(),
    )
    return Section("Each group", caption, figure)


def _draw_curve_section(analysis: PopulationAnalysis) -> Section:
    result = analysis.result
    task = result.population.task
    sets = result.study.sets
    samples = thin_draws(result.select_group_samples(analysis.shown_indices), _FIGURE_DRAW_COUNT)
    stream = RandomStream(0)
    bands_by_group = {
        result.groups[index]: compute_fit_bands(
            task, FittedSet(theta, sets.rows[sets.set_indices == index], None), stream
        )
        for index, theta in zip(analysis.shown_indices, samples.unbind(1), strict=True)
    }
    caption = (
        f"Each group's data, and the predictions of its own parameters.{_describe_subset(analysis)}"
    )
    if get_noise_cells(task, task.schema.split_rows(sets.rows)[0])[0].isfinite().any():
        caption += ERROR_BAR_CAPTION
    max_column_count = MAX_PANEL_COUNT
    has_curves = any(bands.layout.x_column is not None for bands in bands_by_group.values())
    if has_curves or task.schema.categories:
        max_column_count = MAX_PANELS_PER_GROUP
        titled = {f"{result.groups.name} = {key}": bands for key, bands in bands_by_group.items()}
        figure = draw_group_predictions(task, titled)
    else:
        figure = draw_rows_by_group(task, bands_by_group)
    if len(task.schema.measured) > max_column_count:
        caption += f" Only the first {max_column_count} measured columns are drawn."
    return Section("Predictions and data", caption, figure)


def _draw_check_section(analysis: PopulationAnalysis) -> Section:
    check = analysis.check
    scope = "" if check.x_name is None else f", in bins of {check.x_name}"
    caption = (
        f"The 5%, 50% and 95% quantiles of the measurements of all groups{scope}. The bands hold "
        f"those quantiles in 90% of {check.replicate_count:,} studies with this design and new "
        "groups, so about one point in ten may lie outside."
    )
    if any(column.censoring.any() for column in check.columns):
        caption += " Censored values count as their limits, in the data and in the replicates."
    return Section("Visual predictive check", caption, draw_predictive_check(check))
