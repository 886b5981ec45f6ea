"""A calibration test of the forecast, on held-out simulations that resemble the observed set.

Each of those simulations is forecast from its own observed cells. The rank of its outcome among
the forecast's draws is then uniform if the forecast is right.
"""

import math

import torch
from torch import Tensor

from ..numerics.errors import UnreliableForecastError
from ..numerics.random import RandomStream
from ..numerics.statistics import compute_normal_scores
from .cell_model import CellModel
from .joint_design import JointDesign, Simulations

_NEIGHBOR_COUNT_RANGE = (100, 250)
_NEIGHBOR_FRACTION = 0.04
_RECENT_ROW_COUNT = 8
#: The draws for each neighbor. A long series has fewer, to limit the product of the numbers of
#: draws, of new cells and of all cells to `_MAX_WORK`.
_DRAW_COUNT_RANGE = (5, 15)
_MAX_WORK = 2_000_000_000
_STATISTIC_NAMES = ("first value", "middle value", "last value", "sum", "middle step")
#: The accepted mean, and logarithm of the sd, of the normal scores, before their standard errors.
_TOLERANCE = 0.1
_STANDARD_ERROR_COUNT = 3.0


class MiscalibratedForecastError(UnreliableForecastError):
    """The forecast has the wrong location or width, which more simulations may correct."""


def check_similar_simulations(
    joint: JointDesign,
    model: CellModel,
    theta: Tensor,
    held_out: Simulations,
    residuals: Tensor,
    stream: RandomStream,
) -> None:
    """Check the calibration of the forecast in four neighborhoods of the observed set.

    Args:
        joint: The design.
        model: The regression.
        theta: The posterior draws, (M, D).
        held_out: Finite simulations to which it was not fitted.
        residuals: The residuals from which the forecast is computed, (M, K).
        stream: The source of all random numbers.

    Raises:
        MiscalibratedForecastError: If the forecast has the wrong location or width there.
    """
    low, high = _NEIGHBOR_COUNT_RANGE
    count = min(max(int(_NEIGHBOR_FRACTION * len(held_out.new)), low), high, len(held_out.new))
    distances = _compute_distances(joint, model, held_out)
    indices = torch.stack([values.argsort(stable=True)[:count] for values in distances.values()])
    indices, positions = indices.unique(return_inverse=True)
    work = len(indices) * residuals.shape[1] * (len(joint.observed_cells) + residuals.shape[1])
    draw_count = min(max(_MAX_WORK // work, _DRAW_COUNT_RANGE[0]), _DRAW_COUNT_RANGE[1])
    donors = _select_similar_draws(theta, held_out.draw_indices[indices], draw_count)
    repeated = held_out.select(indices.repeat_interleave(donors.shape[1]))
    draws = model.transform_residuals(*repeated[:2], residuals[donors.flatten()])
    outcomes = held_out.new[indices][:, None, model.target_cells].double()
    paths = torch.cat([outcomes, draws.unflatten(0, (len(indices), -1))], 1)
    columns = joint.new_cells[model.target_cells] % joint.column_count
    for column in columns.unique():
        scores = compute_rank_scores(_compute_statistics(paths[..., columns == column]), stream)
        for description, neighbors in zip(distances, positions, strict=True):
            check_rank_scores(scores[neighbors], len(residuals), len(columns.unique()), description)


def _select_similar_draws(theta: Tensor, indices: Tensor, count: int) -> Tensor:
    """Return for each of the draws `indices`, (B,), the `count` nearest other draws, (B, count).

    The forecast takes its residuals from a donor with the same θ, which the check approximates.
    """
    scores = compute_normal_scores(theta.double())
    distances = torch.cdist(scores[indices], scores).scatter(1, indices[:, None], torch.inf)
    return distances.topk(min(count, len(theta)), largest=False).indices


def compute_rank_scores(values: Tensor, stream: RandomStream) -> Tensor:
    """Return the normal score of each outcome's randomized rank among its draws, (B, S).

    `values`, (B, 1 + R, S), holds an outcome and then R draws. If those are exchangeable, the
    score is exactly standard normal, also with ties.
    """
    below = (values < values[:, :1]).sum(1)
    tied = (values == values[:, :1]).sum(1)
    uniform = torch.rand(below.shape, generator=stream.generator, dtype=torch.float64)
    return torch.special.ndtri((below + uniform * tied) / values.shape[1])


def check_rank_scores(
    scores: Tensor, donor_count: int, column_count: int, description: str
) -> None:
    """Check that each column of `scores`, (B, S), has a mean near 0 and an sd near 1.

    Raises:
        MiscalibratedForecastError: If one does not. `description` names the neighborhood.
    """
    # The threshold allows for the number of columns that are tested.
    threshold = math.sqrt(_STANDARD_ERROR_COUNT**2 + 2 * math.log(column_count))
    error = threshold * math.sqrt(1 / len(scores) + 1 / donor_count)
    for name, values in zip(_STATISTIC_NAMES, scores.T, strict=True):
        mean, sd = float(values.mean()), float(values.std())
        if abs(mean) > _TOLERANCE + error or abs(math.log(sd)) > _TOLERANCE + error / math.sqrt(2):
            raise MiscalibratedForecastError(
                f"For the {len(scores)} held-out simulations whose {description} most like the "
                f"observed set's, the forecast of the new rows' {name} is shifted by "
                f"{-mean:.2f} standard deviations, and has {1 / sd:.2f} times the right width."
            )


def _compute_statistics(paths: Tensor) -> Tensor:
    """Compute the statistics of `_STATISTIC_NAMES`: (B, R, K) -> (B, R, 5)."""
    index = paths.shape[2] // 2
    middle = paths[..., index]
    step = middle - paths[..., index - 1]
    return torch.stack([paths[..., 0], middle, paths[..., -1], paths.sum(2), step], 2)


def _compute_distances(
    joint: JointDesign, model: CellModel, simulations: Simulations
) -> dict[str, Tensor]:
    """Return each simulation's distance from the observed set, (B,), by the compared statistic.

    The model's own distance cannot reveal what the model has missed, so three do not depend on it.
    """
    observed = torch.cat([joint.observed_values[None], simulations.observed])
    end = int(torch.searchsorted(joint.observed_cells, joint.new_cells.min()))
    end = max(end, joint.column_count)
    recent = model.compute_innovations(observed)[:, :end]
    recent = recent[:, -_RECENT_ROW_COUNT * joint.column_count :]
    statistics = {
        "preceding values are": observed[:, end - joint.column_count : end],
        "recent variation is": recent.square().mean(1, keepdim=True),
    }
    scores = {name: compute_normal_scores(values) for name, values in statistics.items()}
    distances = {name: (values[1:] - values[0]).norm(dim=1) for name, values in scores.items()}
    components = model.compute_components(observed)
    return distances | {
        "whole course is": (components[1:] - components[0]).norm(dim=1),
        "prediction is": model.compute_distances(simulations),
    }
