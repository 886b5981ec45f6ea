"""What an observation model says about each measured column: its limits, error bars and trials."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

import torch
from torch import Tensor

from ..data.censoring import Limits
from .base import ObservationModel
from .continuous import GaussianNoise, StudentTNoise
from .density import is_discrete
from .discrete import BinomialNoise
from .names import Reference
from .scale import list_entries, resolve_scale

#: A valid mean, rate and probability.
_PROBE_PREDICTION = 0.5


def find_limits(
    model: ObservationModel, measured_names: Sequence[str], theta: Tensor, design: Tensor
) -> dict[str, Limits]:
    """Return the limits of each censored column, by its name.

    Args:
        model: The observation model.
        measured_names: The names of all V measured columns.
        theta: Prior draws, (B, D), at which the model shows whether a column holds counts.
        design: Designs of the task, (B, N, E), of which one is used.
    """
    limits: dict[str, Limits] = {}
    for columns, part in model.split_columns():
        if (column_limits := part.limits) == Limits():
            continue
        names = measured_names[columns]
        prediction = theta.new_full((1, design.shape[1], len(names)), _PROBE_PREDICTION)
        with suppress(ValueError):  # A user's function may reject this prediction.
            distribution = part.uncensored(prediction, theta[:1], design[:1])
            column_limits = column_limits._replace(is_discrete=is_discrete(distribution))
        limits |= dict.fromkeys(names, column_limits)
    return limits


def list_design_references(model: ObservationModel) -> list[Reference]:
    """List the design columns that any part of `model` names, such as error bars and limits."""
    references = (
        reference
        for _, part in model.split_columns()
        for reference in (*part.design_references, *part.uncensored.design_references)
    )
    return list(dict.fromkeys(references))


def find_error_bars(model: ObservationModel, design: Tensor, column_count: int) -> Tensor:
    """Return each cell's additive `sd`, (N, V), if a column of `design` has it, or else NaN."""
    error_bars = design.new_full((len(design), column_count), torch.nan)
    for columns, part in model.uncensored.split_columns():
        if isinstance(part, GaussianNoise | StudentTNoise) and part.sd is not None:
            entries = list_entries(part.sd)
            for index, entry in zip(range(column_count)[columns], cycle(entries)):
                if entry in part.design_references:
                    error_bars[:, index] = design[:, entry.index]
    return error_bars


def find_trial_counts(model: ObservationModel, design: Tensor, column_count: int) -> Tensor:
    """Return each cell's number of trials at `design`, (N, V), or NaN if it is not binomial."""
    trial_counts = design.new_full((len(design), column_count), torch.nan)
    for columns, part in model.uncensored.split_columns():
        if isinstance(part, BinomialNoise):
            cells = trial_counts[:, columns]
            cells[:] = resolve_scale(part.trials, cells, torch.empty(0), design)
    return trial_counts
