"""An analysis as a summary table and as ArviZ data. Failed groups have NaN in both."""

import pandas as pd
import torch
import xarray
from torch import Tensor

from ..diagnostics.data_tree import build_data_tree, build_grouped_data_tree
from ..numerics.random import RandomStream
from ..numerics.summary import ESTIMATE_COLUMNS, compute_statistics
from ..problem.observed_problem import ObservedProblem
from .analysis import Analysis
from .estimates import GroupFailures

_APPROXIMATION_FIGURES = ("method", "is_exact", "surrogate_rms", "kl_bound")
#: Derived quantities precede more parameters than this, so that a truncated table shows them.
_MAX_LEADING_PARAMETER_COUNT = 16


def build_summary(analysis: Analysis) -> pd.DataFrame:
    """Build a table with one row for each parameter and derived quantity of each group.

    Its columns are the group, `parameter`, `ESTIMATE_COLUMNS` and `fit_p_value`. The first and the
    last are only present with groups, and the last only with a task. Draws from a surrogate alone
    add the column `surrogate_kl_bound`, and derived quantities with NaN values add `nan_fraction`.
    A boolean has only a mean, which is its probability.
    """
    estimates = analysis.estimates
    derived = analysis.derived
    derived_statistics = compute_statistics(derived.values)
    derived_statistics[:, derived.is_boolean, 1:] = torch.nan
    statistics = torch.cat([compute_statistics(estimates.samples), derived_statistics], 1)
    names = analysis.quantity_names
    columns = dict(zip(ESTIMATE_COLUMNS, statistics.unbind(-1), strict=True))
    groups = estimates.groups
    if groups is not None and analysis.p_values is not None:
        columns["fit_p_value"] = analysis.p_values[:, None]
    if estimates.surrogate_only_result is not None:
        kl_bounds = [result.kl_bound for result in estimates.exact]
        columns["surrogate_kl_bound"] = torch.tensor(kl_bounds)[:, None]
    if (is_nan := derived.values.isnan()).any():
        padding = (len(analysis.parameter_names), 0)
        columns["nan_fraction"] = torch.nn.functional.pad(is_nan.double().mean(0), padding)
    order = torch.arange(len(names))
    if len(analysis.parameter_names) > _MAX_LEADING_PARAMETER_COUNT:
        order = order.roll(len(derived.names))
    table = pd.DataFrame()
    for name, values in columns.items():
        cells = values.expand(statistics.shape[:2])[None, :, order]
        table[name] = _insert_failed_groups(cells, estimates.failures).flatten().numpy()
    ordered_names = [names[index] for index in order.tolist()]
    table.insert(0, "parameter", ordered_names * (len(table) // len(names)))
    if groups is not None:
        groups = groups if estimates.failures is None else estimates.failures.all_groups
        table.insert(0, str(groups.name), groups.repeat(len(names)), allow_duplicates=True)
    return table


def count_label_columns(analysis: Analysis) -> int:
    """Return the number of columns of the summary that precede `ESTIMATE_COLUMNS`."""
    return 1 if analysis.estimates.groups is None else 2


@torch.no_grad()
def build_arviz_data(analysis: Analysis, seed: int) -> xarray.DataTree:
    """Build the ArviZ data of the draws that the summary describes, and of any forecast."""
    if analysis.estimates.groups is None:
        tree = _build_set_tree(analysis, seed)
    else:
        tree = _build_group_tree(analysis, analysis.estimates.groups)
    return tree if analysis.forecast is None else analysis.forecast.extend_tree(tree)


def _build_set_tree(analysis: Analysis, seed: int) -> xarray.DataTree:
    estimates = analysis.estimates
    samples = estimates.samples[:, 0]
    rows = estimates.sets.rows
    task = analysis.task
    if analysis.model_selector is not None and not estimates.exact:
        task = analysis.model_selector.select_model(samples, rows)
    return build_data_tree(
        samples,
        ObservedProblem(rows, analysis.normalizer.prior, analysis.schema, task),
        estimates.exact[0].diagnostics if estimates.exact else {},
        RandomStream(seed),
        estimates.get_predictive(0),
        analysis.derived._replace(values=analysis.derived.values[:, 0]),
    )


def _build_group_tree(analysis: Analysis, groups: pd.Index) -> xarray.DataTree:
    estimates = analysis.estimates
    failures = estimates.failures
    attributes = {}
    if (approximate := estimates.surrogate_only_result) is not None:
        attributes = {name: approximate.figures[name] for name in _APPROXIMATION_FIGURES}
    return build_grouped_data_tree(
        _insert_failed_groups(estimates.samples, failures),
        analysis.schema,
        estimates.sets if failures is None else failures.all_sets,
        list(groups if failures is None else failures.all_groups),
        attributes,
        analysis.derived._replace(values=_insert_failed_groups(analysis.derived.values, failures)),
    )


def _insert_failed_groups(values: Tensor, failures: GroupFailures | None) -> Tensor:
    """Extend (M, B, K) `values` of the sampled groups to all groups, with NaN for the others."""
    if failures is None:
        return values
    shape = (len(values), len(failures.all_groups), values.shape[2])
    all_values = values.new_full(shape, torch.nan)
    all_values[:, ~failures.has_failed] = values
    return all_values
