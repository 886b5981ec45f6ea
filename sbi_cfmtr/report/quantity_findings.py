"""The findings about single parameters, derived quantities and predictions."""

from collections.abc import Iterator, Sequence
from itertools import compress, islice

from torch import Tensor

from ..diagnostics.prior_conflict import PriorComparison
from .analysis import Analysis
from .findings import MAX_LISTED_COUNT, Finding, Severity, format_names
from .forecast import Forecast


def describe_quantities(analysis: Analysis) -> Iterator[Finding]:
    """Yield the findings about the prior's influence, and about values that are not finite."""
    yield from describe_prior_comparison(analysis.prior_comparison, analysis.parameter_names)
    yield from _describe_prior_sensitivity(analysis)
    yield from _describe_derived(analysis)
    yield from describe_forecast(analysis.forecast)


def describe_prior_comparison(
    comparison: PriorComparison, names: Sequence[str]
) -> Iterator[Finding]:
    """Name the parameters that lie at the edge of their prior, and the uninformed ones."""

    def select_names(flags: Tensor) -> list[str]:
        return [name for name, flag in zip(names, flags.tolist(), strict=True) if flag]

    if edge_names := select_names(comparison.is_at_edge):
        yield Finding(
            Severity.CAUTION,
            f"The posterior of {format_names(edge_names)} lies at the very edge of the prior, "
            "which may be too narrow.",
        )
    if uninformed_names := select_names(comparison.is_uninformed):
        yield Finding(
            Severity.NOTE,
            f"The data carry little information about {format_names(uninformed_names)}: the "
            "posterior is about as wide as the prior.",
        )


def _describe_prior_sensitivity(analysis: Analysis) -> Iterator[Finding]:
    is_sensitive = analysis.prior_sensitivity.isfinite()
    counts = is_sensitive.sum(0).tolist()
    names = list(compress(analysis.quantity_names, counts))
    if not names:
        return
    scope = ""
    if (groups := analysis.estimates.groups) is not None:
        pairs = zip(names, filter(None, counts), strict=True)
        names = [f"{name} in {count:,}" for name, count in pairs]
        qualifier = "first " if len(is_sensitive) < len(groups) else ""
        scope = f" among the {qualifier}{len(is_sensitive):,} groups"
    yield Finding(
        Severity.NOTE,
        f"These estimates are sensitive to the prior{scope}: {format_names(names)}. A somewhat "
        "wider or narrower prior would change them, so check that it states what you know.",
    )


def _describe_derived(analysis: Analysis) -> Iterator[Finding]:
    for message in islice(analysis.derived.describe_nonfinite_values(), MAX_LISTED_COUNT):
        yield Finding(Severity.CAUTION, message)


def describe_forecast(predictions: Forecast | None) -> Iterator[Finding]:
    """Describe the forecasts that failed their checks, and count the draws that failed."""
    forecasts = [] if predictions is None else predictions.sets
    if rejected := [forecast for forecast in forecasts if forecast.rejection_reason]:
        groups = [forecast.request.group for forecast in rejected if forecast.request.group]
        yield Finding(
            Severity.CAUTION,
            f"There is no forecast{f' for {format_names(groups)}' if groups else ''}. "
            f"{rejected[0].rejection_reason} If the model fits the data, request more draws, which "
            "also raises the number of simulations.",
        )
    if failed := [forecast for forecast in forecasts if forecast.failure_count]:
        groups = [forecast.request.group for forecast in failed if forecast.request.group]
        yield Finding(
            Severity.CAUTION,
            "At the new designs, the model failed for "
            f"{sum(forecast.failure_count for forecast in failed):,} of "
            f"{sum(len(forecast.values) for forecast in failed):,} draws"
            f"{f' of {format_names(groups)}' if groups else ''}. The predictions omit those "
            "failures and may be biased; `failed_fraction` gives their share in each row.",
        )
