"""The tests that a forecast must pass, and the test for dependence between rows."""

import math

import torch
from torch import Tensor

from ..data.schema import Schema
from ..numerics.errors import UnreliableForecastError
from ..numerics.statistics import compute_normal_scores
from ..simulation.symmetry import detect_asymmetry
from .joint_design import JointDesign, Simulations

#: The z score above which a gain in likelihood shows dependence. For single cells it is raised, to
#: allow for their number.
_DEPENDENCE_THRESHOLD = 3.0
#: An observed value may exceed the simulated range by this fraction of the range.
_RANGE_MARGIN = 0.5
#: The relative rounding error of a value that is the same in all simulations.
_ROUNDING_TOLERANCE = 1e-5
#: The observed set needs this many similar simulations, or this fraction of all if that is fewer.
_NEIGHBOR_COUNT = 100
_NEIGHBOR_FRACTION = 0.05
_ISOLATION_PROBE_COUNT = 1000
#: The largest fraction of a cell's draws that may lie at the end of the simulated range.
_MAX_TRUNCATED_FRACTION = 0.03
_TRUNCATION_THRESHOLD = 3.0


def detect_dependence(losses: Tensor, exchanged_losses: Tensor) -> bool:
    """Test whether held-out new cells are predicted better from their own observed cells.

    Args:
        losses: The losses of K cells in consecutive pairs of simulations that share θ, (2 B, K).
        exchanged_losses: The losses after the observed cells are exchanged within each pair. If
            the rows are independent given θ, they have the same distribution as `losses`.
    """
    gains = (exchanged_losses - losses).unflatten(0, (-1, 2)).sum(1).double()
    gains = torch.cat([gains.sum(1, keepdim=True), gains], 1)
    # Ranks limit the influence of outliers, and keep the null distribution symmetric.
    scores = gains.sign() * gains.abs().argsort(0).argsort(0)
    z_scores = scores.sum(0) / scores.norm(dim=0)
    cell_threshold = math.sqrt(_DEPENDENCE_THRESHOLD**2 + 2 * math.log(losses.shape[1]))
    return bool(z_scores[0] > _DEPENDENCE_THRESHOLD or (z_scores[1:] > cell_threshold).any())


def check_row_consistency(with_new_rows: Tensor, without_new_rows: Tensor, theta: Tensor) -> None:
    """Raise a `ValueError` if adding the new rows changes the distribution of the observed cells.

    Args:
        with_new_rows: The observed cells of simulations of all rows, (B, C).
        without_new_rows: Those of simulations of the observed rows only, (B, C).
        theta: The parameters of each pair, (B, D).
    """
    values = torch.stack([with_new_rows, without_new_rows]).double()
    statistics = torch.cat([values, values.diff(dim=2), values.mean(2, keepdim=True)], 2)
    deviations = (statistics - statistics.flatten(0, 1).nanmedian(0).values).abs()
    statistics = torch.cat([statistics, deviations], 2)
    differences = statistics[0] - statistics[1]
    resolution = _ROUNDING_TOLERANCE * values.nan_to_num(0.0).std((0, 1)).median()
    signs = differences.sign() * (differences.abs() > resolution)
    # Averages over the cells detect a change that is too small to detect in any one cell.
    averages = torch.stack([part.nanmean(1) for part in signs.tensor_split(4, 1)], 1)
    if detect_asymmetry(torch.cat([signs, averages], 1), theta):
        raise ValueError(
            "The simulator's values at the observed rows change when the new rows are added to the "
            "design, so the new rows do not extend the observed experiment. A row's distribution "
            "must depend on its design columns, and not on its position or on the other rows."
        )


def check_observed_range(
    schema: Schema, joint: JointDesign, observed: Tensor, simulated: Tensor, description: str
) -> None:
    """Check that a statistic of each observed cell, (C,), lies among the `simulated` ones, (B, C).

    Raises:
        UnreliableForecastError: If one does not. `description` names the statistic.
    """
    low, high = simulated.aminmax(dim=0)
    margin = _RANGE_MARGIN * (high - low) + _ROUNDING_TOLERANCE * observed.abs()
    is_outside = (observed < low - margin) | (observed > high + margin)
    if is_outside.any():
        index = int(is_outside.nonzero()[0])
        raise UnreliableForecastError(
            f"The observed {_describe_cell(schema, joint, joint.observed_cells[index])} is "
            f"{joint.observed_values[index]:.6g}. {description} lies far outside the range of "
            f"{len(simulated):,} simulations at the posterior's draws."
        )


def check_neighborhood(observed: Tensor, simulated: Tensor) -> None:
    """Check that the `observed` cells, (C,), are not rare among the `simulated` ones, (B, C).

    A set's isolation is its distance, in normal scores, to its k-th nearest simulation. At least k
    simulations must be half as isolated as the observed set. Otherwise the regression has too few
    examples of such a set, as when nearly all simulated epidemics die out.

    Raises:
        UnreliableForecastError: If the observed set is more isolated than that.
    """
    neighbor_count = min(_NEIGHBOR_COUNT, math.ceil(_NEIGHBOR_FRACTION * len(simulated)))
    scores = compute_normal_scores(torch.cat([observed[None].to(simulated), simulated])).float()
    distances = torch.cdist(scores[: 1 + _ISOLATION_PROBE_COUNT], scores)
    isolations = distances.topk(1 + neighbor_count, largest=False).values[:, -1]
    if (isolations[1:] >= isolations[0] / 2).double().mean() * len(simulated) < neighbor_count:
        raise UnreliableForecastError(
            f"Fewer than {neighbor_count} of {len(simulated):,} simulations at the posterior's "
            "draws resemble the observed set."
        )


def check_truncation(schema: Schema, joint: JointDesign, cells: Tensor, is_end: Tensor) -> None:
    """Check that few draws of each of the new `cells`, (K,), are flagged in `is_end`, (M, K).

    Raises:
        UnreliableForecastError: If the simulated range truncates a cell's forecast.
    """
    count, index = is_end.sum(0).max(0)
    limit = _MAX_TRUNCATED_FRACTION * len(is_end)
    if count > limit + _TRUNCATION_THRESHOLD * math.sqrt(limit) + 1:
        raise UnreliableForecastError(
            f"In {count / len(is_end):.0%} of the draws, the forecast of "
            f"{_describe_cell(schema, joint, cells[index])} lies beyond all simulations."
        )


def flag_repeated_cells(joint: JointDesign, simulations: Simulations) -> Tensor:
    """Flag the new cells that equal an observed cell of their design in all `simulations`."""
    is_equal = simulations.new == simulations.observed[:, joint.repeated_cells]
    return (joint.repeated_cells >= 0) & is_equal.all(0)


def _describe_cell(schema: Schema, joint: JointDesign, cell: Tensor) -> str:
    row, column = divmod(int(cell), joint.column_count)
    design = ", ".join(
        f"{name} = {schema.get_label(name, value) or format(value, '.7g')}"
        for name, value in zip(schema.design, joint.rows[row].tolist(), strict=True)
    )
    return f"{schema.measured[column]!r}{f' at {design}' if design else ''}"
