"""The figures of the report, with their titles and captions."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..numerics.random import RandomStream
from ..numerics.summary import select_quantiles
from ..problem.derived import DerivedDraws
from ..surrogates.substitution import is_substitute
from .analysis import Analysis
from .bands import FittedSet, SetBands, compute_fit_bands, select_layout
from .figures import (
    MAX_PANEL_COUNT,
    draw_groups,
    draw_marginal_intervals,
    draw_marginals,
    draw_pairs,
)
from .fitting import PLOT_SAMPLE_COUNT
from .forecast import Forecast
from .noise_columns import get_noise_cells
from .predictions import draw_group_predictions, draw_predictions
from .verdict import MISFIT_P_VALUE

FORECAST_TITLE = "Predictions at new designs"
_MAX_PREDICTED_GROUP_COUNT = 6
_MAX_FORECAST_GROUP_COUNT = 12
_PRIOR_SAMPLE_COUNT = 20_000
_MAX_PRIOR_SAMPLE_ELEMENTS = 10_000_000
#: A derived quantity may solve the model, so its prior has fewer draws.
_DERIVED_PRIOR_SAMPLE_COUNT = 4000
_SURROGATE_CAPTION = " A surrogate of the model computed the bands."
ERROR_BAR_CAPTION = (
    " Where the table has errors, the bars span ± one error, and the band omits the noise."
)


class Section(NamedTuple):
    """One figure of the report."""

    title: str
    caption: str
    figure: Figure


def draw_sections(analysis: Analysis, stream: RandomStream) -> Iterator[Section]:
    """Draw the figures of `analysis`, one at a time."""
    has_groups = analysis.estimates.groups is not None
    yield from (_draw_group_sections if has_groups else _draw_fit_sections)(analysis, stream)
    if analysis.forecast is not None:
        yield draw_forecast_section(analysis.forecast)
    if not has_groups:
        yield from _draw_parameter_sections(analysis, stream)


def draw_forecast_section(forecast: Forecast) -> Section:
    """Draw the predictions at new designs, with the measurements that belong to their curves."""
    task = forecast.task
    bands_by_group = {
        f"{forecast.group_column} = {predicted.request.group}": SetBands(
            predicted.request.observed_rows,
            select_layout(task, predicted.request.design),
            predicted.request.design,
            select_quantiles(predicted.value_statistics),
            predicted.measurement_quantiles,
            is_forecast=True,
        )
        for predicted in forecast.sets[:_MAX_FORECAST_GROUP_COUNT]
    }
    caption = (
        "The dark band holds the model's noise-free value with probability 90%, and the light band "
        "a new measurement."
        if task.has_likelihood
        else "Given the measurements so far, the band holds a new one with probability 90%."
    )
    caption += " predictions.csv has the numbers."
    if len(bands_by_group) < len(forecast.sets):
        caption += f" The figure shows {len(bands_by_group)} of {len(forecast.sets):,} groups."
    if is_substitute(task):
        caption += _SURROGATE_CAPTION
    if forecast.group_column is None:
        figure = draw_predictions(task, *bands_by_group.values())
    else:
        figure = draw_group_predictions(task, bands_by_group)
    return Section(FORECAST_TITLE, caption, figure)


def _create_fitted_set(analysis: Analysis, index: int) -> FittedSet:
    """Return the set `index`, with a surrogate for its bands if true solves confirm that."""
    assert analysis.model_selector is not None
    estimates = analysis.estimates
    samples = estimates.samples[:, index]
    rows = estimates.sets.rows[estimates.sets.set_indices == index]
    model = analysis.model_selector.select_model(samples, rows)
    if is_substitute(model):
        return FittedSet(samples, rows, None, model)
    return FittedSet(samples, rows, estimates.get_predictive(index))


def _describe_bands(analysis: Analysis, fitted_sets: Sequence[FittedSet]) -> str:
    """Return the sentences, each with a leading space, that qualify the bands of `fitted_sets`."""
    caption = ""
    assert analysis.task is not None
    design = analysis.schema.split_rows(analysis.estimates.sets.rows)[0]
    if get_noise_cells(analysis.task, design)[0].isfinite().any():
        caption += ERROR_BAR_CAPTION
    if not analysis.task.has_likelihood:
        caption += " The bands are of independent repetitions of the experiment, not a forecast."
    if any(fitted.predictive is not None for fitted in fitted_sets):
        caption += " The bands are computed only at the designs of the table."
    if any(fitted.substitute is not None for fitted in fitted_sets):
        caption += _SURROGATE_CAPTION
    return caption


def _draw_fit_sections(analysis: Analysis, stream: RandomStream) -> Iterator[Section]:
    task = analysis.task
    if task is None:
        return
    fitted = _create_fitted_set(analysis, 0)
    yield Section(
        "Predictions and data",
        "If the model is correct, about nine measurements in ten lie within a band of new "
        f"measurements.{_describe_bands(analysis, [fitted])}",
        draw_predictions(task, compute_fit_bands(task, fitted, stream)),
    )
    sets = analysis.estimates.sets
    if hasattr(task, "plot") and not task.schema.flag_nonconstant_cells(sets).any():
        plot_samples = fitted.samples
        caption = "The figure of the task's plot method."
        if fitted.predictive is not None or fitted.substitute is not None:
            plot_samples = plot_samples[:PLOT_SAMPLE_COUNT]
            caption += f" It uses {len(plot_samples)} draws, since each may cost a solve."
        with stream.as_global():
            figure = task.plot(plot_samples, sets.rows)
        yield Section("The solution", caption, figure)


def _draw_parameter_sections(analysis: Analysis, stream: RandomStream) -> Iterator[Section]:
    all_samples = analysis.estimates.samples[:, 0]
    prior_count = min(_PRIOR_SAMPLE_COUNT, _MAX_PRIOR_SAMPLE_ELEMENTS // all_samples.shape[1])
    prior_samples = analysis.normalizer.sample_theta(prior_count, stream).cpu()
    is_free = _flag_varying_columns(all_samples)
    samples = all_samples[:, is_free]
    names = list(compress(analysis.parameter_names, is_free.tolist()))
    if names:
        if len(names) > MAX_PANEL_COUNT:
            figure = draw_marginal_intervals(all_samples, prior_samples)
        else:
            figure = draw_marginals(samples, prior_samples[:, is_free], names)
        yield Section("Each parameter", "The marginal posterior and the prior.", figure)
    yield from _draw_derived_section(analysis, prior_samples[:_DERIVED_PRIOR_SAMPLE_COUNT])
    if len(names) > 1:
        yield Section(
            "Pairs of parameters",
            "A correlation means that the data constrain a combination of two parameters better "
            "than either alone.",
            draw_pairs(samples, names),
        )


def _draw_derived_section(analysis: Analysis, prior_samples: Tensor) -> Iterator[Section]:
    derived = _select_drawn_quantities(analysis.derived)
    if analysis.task is None or not derived.names:
        return
    prior = analysis.task.derived_quantities.compute_prior_draws(prior_samples)
    yield Section(
        "Derived quantities",
        "The distributions that the posterior and the prior of the parameters imply.",
        draw_marginals(
            derived.values[:, 0],
            None if prior is None else prior.select_quantities(derived.names).values,
            derived.names,
        ),
    )


def _draw_group_sections(analysis: Analysis, stream: RandomStream) -> Iterator[Section]:
    estimates = analysis.estimates
    assert estimates.groups is not None
    groups = list(estimates.groups)
    p_values = analysis.p_values
    is_misfit = [False] * len(groups) if p_values is None else (p_values <= MISFIT_P_VALUE).tolist()
    caption = "Medians and 90% intervals, red where the model fits badly."
    if (is_free := _flag_varying_columns(estimates.samples)).any():
        names = list(compress(analysis.parameter_names, is_free.tolist()))
        figure = draw_groups(estimates.samples[..., is_free], names, groups, is_misfit)
        yield Section("Each group", f"{caption} Groups are fitted separately.", figure)
    derived = _select_drawn_quantities(analysis.derived)
    if derived.names:
        figure = draw_groups(derived.values, derived.names, groups, is_misfit)
        yield Section("Derived quantities", caption, figure)
    if (task := analysis.task) is not None and p_values is not None:
        fitted_by_group = {
            groups[index]: _create_fitted_set(analysis, index)
            for index in p_values.argsort(stable=True)[:_MAX_PREDICTED_GROUP_COUNT].tolist()
        }
        bands_by_group = {
            f"{estimates.groups.name} = {group}": compute_fit_bands(task, fitted, stream)
            for group, fitted in fitted_by_group.items()
        }
        yield Section(
            "Predictions and data",
            "The groups that the model fits worst."
            + _describe_bands(analysis, list(fitted_by_group.values())),
            draw_group_predictions(task, bands_by_group),
        )


def _select_drawn_quantities(derived: DerivedDraws) -> DerivedDraws:
    """Return the first quantities that are neither boolean nor constant."""
    is_drawn = _flag_varying_columns(derived.values) & ~derived.is_boolean
    names = list(compress(derived.names, is_drawn.tolist()))
    return derived.select_quantities(names[:MAX_PANEL_COUNT])


def _flag_varying_columns(draws: Tensor) -> Tensor:
    """Flag the columns that have two distinct finite values, unlike a fixed parameter: (..., K)."""
    rows = draws.flatten(0, -2)
    is_finite = rows.isfinite()
    return rows.where(is_finite, -torch.inf).amax(0) > rows.where(is_finite, torch.inf).amin(0)
