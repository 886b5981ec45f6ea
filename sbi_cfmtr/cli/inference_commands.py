"""The commands `infer`, `check` and `design`, which use a trained model, and `fit`.

Each writes its files before it prints, so that an error on stdout does not prevent them.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..data.schema import Schema
from ..data.sets import Sets
from ..data.tables.writing import encode_csv
from ..design.ranking import choose_designs, rank_designs
from ..diagnostics.calibration import check_calibration
from ..exact.refinement import SurrogateUse
from ..parallel import reuse_workers
from ..report.analysis import AnalysisSettings, analyze_sets, analyze_without_network
from ..report.export import build_summary, count_label_columns
from ..report.fitting import FitSettings
from ..report.formatting import encode_figure
from ..report.verdict import Remedies, build_verdict
from ..sampling.checked import MAX_DRAW_ELEMENTS
from ..tasks.task import Task
from .errors import FIT_REMEDIES, format_error
from .inputs import LoadedModel
from .option_groups import TableOptions
from .outputs import OutputFiles
from .report_files import add_forecast, print_results, read_requests, write_results
from .solve_store import delete_solve_store
from .tables import insert_dates, read_designs, read_sets, read_templates
from .terminal import print_table

_VERDICT_REMEDIES = Remedies(
    missing_task="Name the task with --task.",
    disabled_refinement="Omit --no-refine, to correct the posterior with the likelihood.",
    format_error=format_error,
)
_FIT_VERDICT_REMEDIES = replace(
    _VERDICT_REMEDIES, format_error=partial(format_error, remedies=FIT_REMEDIES)
)


@reuse_workers()
def run_infer(
    model: LoadedModel,
    table: TableOptions,
    outputs: OutputFiles,
    *,
    predict_path: Path | None,
    refine: bool | None,
    surrogate: SurrogateUse,
    sample_count: int,
    seed: int,
    worker_count: int,
) -> None:
    """Analyze a table, write the files, and print the estimates and the verdict."""
    sets, groups = read_sets(table, model.schema)
    settings = AnalysisSettings(
        sample_count=sample_count,
        refine=model.resolve_refine(requested=refine),
        seed=seed,
        worker_count=worker_count,
        surrogate=surrogate,
    )
    _check_draw_count(sample_count, sets, model.schema)
    requests = []
    if predict_path is not None:
        task = model.get_required_task()
        requests = read_requests(predict_path, table, task, sets, groups, sample_count)
    analysis = analyze_sets(model.posterior, model.task, sets, groups, settings)
    analysis = add_forecast(analysis, requests, seed, worker_count)
    verdict = build_verdict(analysis, _VERDICT_REMEDIES)
    summary = build_summary(analysis)
    write_results(analysis, verdict, summary, outputs, table, {"Model": model.path.name}, seed)
    print_results(summary, count_label_columns(analysis), verdict, outputs)


def check_fittable(task: Task, task_name: str) -> None:
    """Raise a `ValueError` if `task` needs a network."""
    if not task.has_likelihood:
        raise ValueError(
            f"`fit` needs a likelihood, but the task {task_name} has only a stochastic "
            "`simulator`. Train a network with `sbi-cfmtr train`, and then use `sbi-cfmtr infer`."
        )


@reuse_workers()
def run_fit(
    task: Task,
    task_name: str,
    table: TableOptions,
    outputs: OutputFiles,
    settings: FitSettings,
    *,
    predict_path: Path | None,
) -> None:
    """Do the same as `run_infer` without a network. The store remains unless every set succeeds."""
    sets, groups = read_sets(table, task.schema)
    _check_draw_count(settings.sample_count, sets, task.schema)
    requests = []
    if predict_path is not None:
        requests = read_requests(predict_path, table, task, sets, groups, settings.sample_count)
    if outputs.force:
        delete_solve_store(settings.store_path)
    analysis = analyze_without_network(task, sets, groups, settings)
    analysis = add_forecast(analysis, requests, settings.seed, settings.worker_count)
    verdict = build_verdict(analysis, _FIT_VERDICT_REMEDIES)
    summary = build_summary(analysis)
    task_metadata = {"Task": Path(task_name).name}
    write_results(analysis, verdict, summary, outputs, table, task_metadata, settings.seed)
    is_complete = analysis.estimates.failures is None
    if is_complete:
        delete_solve_store(settings.store_path)
    print_results(summary, count_label_columns(analysis), verdict, outputs)
    if not is_complete:
        print(
            f"Kept the solves in {settings.store_path}. To retry the failed groups from them, "
            "remove those files and repeat the command."
        )


def run_check(
    model: LoadedModel,
    table: TableOptions | None,
    outputs: OutputFiles | None,
    *,
    set_count: int,
    seed: int,
) -> bool:
    """Print the calibration, at the designs of `table` if given, and return whether it passed."""
    task = model.get_required_task()
    templates = None if table is None else read_templates(table, task.schema)
    calibration = check_calibration(model.posterior, task, set_count, design=templates, seed=seed)
    scores = calibration.table.reset_index()
    if outputs is not None:
        outputs.write(
            {
                "calibration.csv": encode_csv(scores),
                "calibration.png": encode_figure(calibration.plot()),
            }
        )
    print_table(scores)
    print(f"A set size is miscalibrated if a p-value is below {calibration.threshold:.2g}.")
    print("Passed." if calibration.passed else "Failed. Train with more simulations or steps.")
    if outputs is not None:
        print(outputs.format_confirmation())
    return calibration.passed


@reuse_workers()
def run_design(
    model: LoadedModel,
    table: TableOptions | None,
    outputs: OutputFiles | None,
    *,
    candidate_table: TableOptions | None,
    design_count: int,
    parameters: list[str] | None,
    refine: bool | None,
    surrogate: bool | None,
    seed: int,
) -> None:
    """Print the `design_count` designs to measure next, given the measurements in `table`."""
    task = model.get_required_task()
    x_o = None if table is None else read_sets(table, task.schema)[0]
    candidates = None if candidate_table is None else read_designs(candidate_table, task.schema)
    settings: dict[str, Any] = {
        "parameters": _split_names(parameters, task.parameter_names) if parameters else None,
        "exact": model.resolve_refine(requested=refine),
        "surrogate": surrogate,
        "seed": seed,
    }
    ranking = rank_designs(model.posterior, task, x_o, candidates, **settings)
    gains = ranking.table
    if design_count == 1:
        chosen = gains.iloc[[ranking.best_index]]
    else:
        chosen = choose_designs(
            model.posterior, task, x_o, candidates, design_count, **settings
        ).table
    if source := table or candidate_table:
        gains = insert_dates(gains, source, task.schema, design_only=table is None)
        chosen = insert_dates(chosen, source, task.schema, design_only=table is None)
    if outputs is not None:
        outputs.write(
            {
                "gain.csv": encode_csv(gains),
                "gain.png": encode_figure(ranking.plot()),
                "chosen.csv": encode_csv(chosen),
            }
        )
    median_gain = ranking.gain.nanmedian()
    subject = f" about {', '.join(ranking.parameters)}" if ranking.parameters else ""
    print(
        f"Measure here next. Gains{subject} are in nats; the median candidate has "
        f"{median_gain:.3g}."
    )
    if ranking.used_surrogate:
        print("The gains were computed with the surrogate. Pass --no-surrogate to use the model.")
    print_table(chosen, design_names=task.schema.design)
    if outputs is not None:
        print(outputs.format_confirmation())


def _split_names(values: list[str], known_names: tuple[str, ...]) -> list[str]:
    """Split each of `values` at its commas, unless it is one of `known_names`."""
    return [
        name.strip()
        for value in values
        for name in ([value] if value in known_names else value.split(","))
    ]


def _check_draw_count(sample_count: int, sets: Sets, schema: Schema) -> None:
    if sample_count * len(sets) * len(schema.parameters) > MAX_DRAW_ELEMENTS:
        raise ValueError(
            f"{sample_count:,} draws for {len(sets):,} sets exceed {MAX_DRAW_ELEMENTS:,} numbers. "
            "Lower --num-samples, or split the table."
        )
