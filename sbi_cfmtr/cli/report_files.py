"""The output of `fit` and `infer`: the files, the text on the terminal, and any predictions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import xarray

from ..data.schema import Schema
from ..data.sets import Sets
from ..data.tables.writing import encode_csv
from ..numerics.random import RandomStream, derive_seed
from ..problem.inverse_problem import InverseProblem
from ..report.analysis import Analysis
from ..report.export import build_arviz_data
from ..report.forecast import Forecast, SetRequest, compute_forecast, parse_requests
from ..report.html import Report, render_report
from ..report.sections import FORECAST_TITLE
from ..report.verdict import Verdict
from .option_groups import TableOptions
from .outputs import OutputFiles
from .tables import read_designs
from .terminal import print_table

GROUP_FILE_NAME = "groups.csv"
#: Makes the noise of predictions independent of the draws of the posterior.
_FORECAST_SEED_KEY = 1


def read_requests(
    path: Path,
    table: TableOptions,
    task: InverseProblem,
    sets: Sets,
    groups: pd.Index | None,
    sample_count: int,
) -> list[SetRequest]:
    """Read and validate the designs at `path`, with the options of the measurements' `table`."""
    parse = partial(parse_requests, task=task, sets=sets, groups=groups, sample_count=sample_count)
    return parse_prediction_table(path, table, task.schema, parse)


def parse_prediction_table[Request](
    path: Path,
    table: TableOptions,
    schema: Schema,
    parse: Callable[[pd.DataFrame], Request],
    covariates: Sequence[str] = (),
) -> Request:
    """Read the designs and any `covariates` at `path`, and name it in the errors of `parse`."""
    if not schema.design:
        raise ValueError("--predict needs design columns, but the task has none.")
    designs = read_designs(replace(table, path=path, sheet=None), schema, covariates)
    try:
        return parse(designs)
    except ValueError as error:
        raise ValueError(f"Cannot predict {path}: {error}") from error


def add_forecast(
    analysis: Analysis, requests: list[SetRequest], seed: int, worker_count: int
) -> Analysis:
    """Return `analysis` with the predictions for `requests`, if there are any."""
    if not requests or analysis.task is None:
        return analysis
    stream = RandomStream(derive_seed(seed, _FORECAST_SEED_KEY))
    forecast = compute_forecast(requests, analysis.task, analysis.estimates, stream, worker_count)
    return replace(analysis, forecast=forecast)


def write_results(
    analysis: Analysis,
    verdict: Verdict,
    summary: pd.DataFrame,
    outputs: OutputFiles,
    table: TableOptions,
    model_metadata: dict[str, str],
    seed: int,
) -> None:
    """Write the files. `model_metadata` names the model file or the task in the report."""
    estimates = analysis.estimates
    sets = estimates.sets if estimates.failures is None else estimates.failures.all_sets
    metadata = describe_run(table, sets, model_metadata, len(estimates.samples), seed)
    report = render_report(analysis, verdict, metadata)
    tree = build_arviz_data(analysis, seed)
    outputs.write(encode_results(summary, tree, report, analysis.forecast))


def describe_run(
    table: TableOptions, sets: Sets, model_metadata: dict[str, str], sample_count: int, seed: int
) -> dict[str, str]:
    """Return the report's entries about the inputs."""
    grouping = "" if table.group_column is None else f" in {len(sets):,} groups"
    return {
        "Data": table.path.name,
        "Measurements": f"{len(sets.rows):,} rows{grouping}",
        **model_metadata,
        "Draws": f"{sample_count:,}, with seed {seed}",
    }


def encode_results(
    summary: pd.DataFrame, tree: xarray.DataTree, report: Report, forecast: Forecast | None
) -> dict[str, bytes]:
    """Return the content of each file, by its name."""
    contents = {
        "summary.csv": encode_csv(summary),
        # In memory, since HDF5 crashes the interpreter after a failed write. The default
        # engine is netCDF4 if that is installed, which rejects names such as "[Ca]".
        "posterior.nc": bytes(tree.to_netcdf(engine="h5netcdf")),
        "report.html": report.page.encode(),
    }
    if forecast is not None:
        contents["predictions.csv"] = encode_csv(forecast.build_table())
        contents["predictions.png"] = report.images[FORECAST_TITLE]
    return contents


def print_results(
    summary: pd.DataFrame, label_count: int, verdict: Verdict, outputs: OutputFiles
) -> None:
    """Print the estimates, which follow `label_count` columns, the verdict and the file names."""
    print_table(summary, estimate_start=label_count)
    print(verdict.headline, *(f"- {finding.text}" for finding in verdict.findings), sep="\n")
    print(outputs.format_confirmation())
    for name in ("predictions.csv", GROUP_FILE_NAME):
        if name not in outputs.names and (outputs.directory / name).exists():
            print(f"{name} in {outputs.directory} is not from this run.")
