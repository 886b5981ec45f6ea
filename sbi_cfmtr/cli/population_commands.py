"""The commands `fit` and `infer` for a `Population`."""

from functools import partial

import pandas as pd

from ..data.tables.writing import encode_csv
from ..parallel import reuse_workers
from ..population.fitting import fit_population
from ..population.specification import Population
from ..population.study import parse_study
from ..posteriors.set_posterior import SetPosterior
from ..report.analysis import check_derived
from ..report.population.analysis import PopulationAnalysis, analyze_population
from ..report.population.forecast import parse_population_request
from ..report.population.page import render_population_report
from ..report.population.verdict import build_population_verdict
from ..report.warning_capture import capture_warnings
from .inputs import connect_scheduler
from .option_groups import PopulationOptions, TableOptions
from .outputs import OutputFiles
from .report_files import (
    GROUP_FILE_NAME,
    describe_run,
    encode_results,
    parse_prediction_table,
    print_results,
)
from .tables import read_frame

_MIN_SAMPLE_COUNT = 1000


@reuse_workers()
def run_population(
    population: Population,
    posterior: SetPosterior | None,
    table: TableOptions,
    outputs: OutputFiles,
    model_metadata: dict[str, str],
    options: PopulationOptions,
) -> None:
    """Fit `population` to a table, write the files, and print the estimates and the verdict.

    `outputs` must be reserved. `model_metadata` names the model file or the task in the report.
    """
    predict_path, sample_count, seed, worker_count, scheduler = options
    if table.group_column is None:
        raise ValueError(
            "A Population needs --group COLUMN, the column that names each row's group, such as "
            "its subject or site. To fit the table as one set, name the Task instead."
        )
    if sample_count < _MIN_SAMPLE_COUNT:
        raise ValueError(
            f"A Population needs --num-samples of at least {_MIN_SAMPLE_COUNT:,} to check its "
            f"chains; got {sample_count}."
        )
    if not population.task.has_likelihood and (worker_count != 1 or scheduler):
        raise ValueError(
            "A Population without a likelihood does not take --workers or --scheduler."
        )
    outputs = outputs.add_file(GROUP_FILE_NAME)
    outputs.check_not_replaced(table.path, predict_path)
    task = population.task
    covariates = population.covariate_names
    frame = read_frame(table, task.schema, covariates)
    with capture_warnings():  # `fit_population` repeats them, for the verdict.
        study = parse_study(population, frame, table.group_column, str(table.path))
    check_derived(task.derived_quantities, task.normalizer)
    request = None
    if predict_path is not None:
        parse = partial(
            parse_population_request, population=population, study=study, sample_count=sample_count
        )
        request = parse_prediction_table(predict_path, table, task.schema, parse, covariates)
    with connect_scheduler(scheduler):
        with capture_warnings() as fit_warnings:
            result = fit_population(
                population,
                frame,
                table.group_column,
                posterior,
                num_samples=sample_count,
                seed=seed,
                num_workers=worker_count,
            )
        analysis = analyze_population(
            result, posterior, request, fit_warnings, seed=seed, worker_count=worker_count
        )
    verdict = build_population_verdict(analysis)
    metadata = describe_run(table, study.sets, model_metadata, len(result.samples), seed)
    report = render_population_report(analysis, verdict, metadata)
    tree = analysis.tree
    if analysis.forecast is not None:
        tree = analysis.forecast.extend_tree(tree)
    summary = analysis.summary.reset_index()
    contents = encode_results(summary, tree, report, analysis.forecast)
    outputs.write(contents | {GROUP_FILE_NAME: encode_csv(_build_group_summary(analysis))})
    print_results(summary, 1, verdict, outputs)


def _build_group_summary(analysis: PopulationAnalysis) -> pd.DataFrame:
    """Return `group_summary` with each group's diagnostics, and its index as columns."""
    summary = analysis.group_summary
    indices = analysis.result.groups.get_indexer(summary.index.get_level_values(0))
    summary = summary.assign(fit_p_value=analysis.p_values.numpy()[indices])
    if analysis.pareto_k is not None:
        summary = summary.assign(pareto_k=analysis.pareto_k.numpy()[indices])
    return summary.reset_index(allow_duplicates=True)
