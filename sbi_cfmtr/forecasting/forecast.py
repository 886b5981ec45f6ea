"""Draws of new rows from a stochastic simulator, conditional on the observed rows.

The forecast is the integral of p(new | observed, θ) over the posterior. For each posterior draw,
the simulator runs several times at the observed and the new rows. The run whose observed rows
predict the most similar future is that draw's *donor*. In turn, each of the donor's new cells then
moves to the same quantile of its distribution given the actual observed rows and the new cells
before it. A regression on separate simulations supplies those distributions, and the donor's
quantiles correct what that regression misses.
"""

import math

import torch
from torch import Tensor

from ..data.schema import Schema
from ..numerics.errors import UnreliableForecastError
from ..numerics.random import RandomStream
from ..numerics.validation import parse_count
from ..problem.inverse_problem import InverseProblem
from . import checks
from .absorption import enforce_absorption
from .cell_model import CellModel, flag_varying_cells
from .joint_design import JointDesign, JointSimulator, Simulations, create_joint_simulator
from .local_checks import MiscalibratedForecastError, check_similar_simulations

_DEFAULT_SIMULATIONS_PER_DRAW = 20
_DEFAULT_SIMULATION_RANGE = (10_000, 50_000)
#: If the default fails the check of calibration, one more attempt has this many times as many.
_RETRY_FACTOR = 3
_MIN_SIMULATIONS_PER_DRAW = 2
_MIN_SIMULATION_COUNT = 1000
#: The limit on the number of simulations times their cell count, which bounds the memory.
_MAX_CELL_COUNT = 30_000_000
#: The regression's memory is quadratic in the number of observed and new cells.
_MAX_REGRESSION_CELL_COUNT = 5000
#: The following fractions of the simulations fit the regression and test the simulator. The
#: remainder are candidate donors.
_REGRESSION_FRACTION = 0.47
_CONSISTENCY_FRACTION = 0.03
_MIN_PAIR_COUNT = 100
_VALIDATION_FRACTION = 0.2
#: Each round simulates again for the half of the previous round's draws with the worst donors.
_DONOR_ROUND_COUNT = 5
#: A fitted effect of the observed cells above this distance is kept, even if it is not significant.
_MAX_INDEPENDENT_DISTANCE = 1.0


def resolve_simulation_count(requested: int | None, draw_count: int, cell_count: int) -> int:
    """Return the number of simulations of a forecast, each of which has `cell_count` cells.

    Raises:
        ValueError: If `requested` is too small for `draw_count` draws, or if the simulations
            would be too large.
    """
    minimum = max(_MIN_SIMULATION_COUNT, _MIN_SIMULATIONS_PER_DRAW * draw_count)
    maximum = _MAX_CELL_COUNT // cell_count
    if minimum > maximum:
        raise ValueError(
            f"A forecast with {draw_count:,} draws needs {minimum:,} simulations of "
            f"{cell_count:,} observed and new values, which exceed {_MAX_CELL_COUNT:,} numbers. "
            "Use fewer rows or draws."
        )
    if requested is not None:
        return parse_count(
            requested, f"num_simulations, for {draw_count:,} draws,", minimum, maximum
        )
    low, high = _DEFAULT_SIMULATION_RANGE
    return max(min(max(_DEFAULT_SIMULATIONS_PER_DRAW * draw_count, low), high, maximum), minimum)


def check_forecast_design(schema: Schema, observed_rows: Tensor, design: Tensor) -> None:
    """Raise a `ValueError` unless `design`, (P, E), can extend `observed_rows`, (N, F)."""
    observed_design, measured = schema.split_rows(observed_rows.cpu())
    observed_count = int((~measured.isnan()).sum())
    new_count = len(design) * measured.shape[1]
    if observed_count and observed_count + new_count > _MAX_REGRESSION_CELL_COUNT:
        raise ValueError(
            f"A stochastic simulator's forecast takes at most {_MAX_REGRESSION_CELL_COUNT:,} "
            f"values in all; got {observed_count:,} observed and {new_count:,} new ones."
        )
    rows = torch.cat([observed_design, design.to(observed_design)])
    for name in schema.constant if len(observed_rows) else ():
        if len(rows[:, schema.design.index(name)].unique()) > 1:
            raise ValueError(
                f"The constant column {name!r} must have one value in the observed and the new "
                "rows, since a stochastic simulator's forecast continues the observed experiment. "
                "To simulate another experiment, call `task.simulate(samples, design)`."
            )


def sample_forecast(
    task: InverseProblem,
    theta: Tensor,
    observed_rows: Tensor,
    design: Tensor,
    stream: RandomStream,
    *,
    simulation_count: int | None,
    worker_count: int,
) -> Tensor:
    """Sample the new rows once for each posterior draw, given the observed rows.

    Args:
        task: A task with a stochastic simulator.
        theta: The draws from the posterior given `observed_rows`, (M, D).
        observed_rows: The observed set, (N, F). If N is 0, each draw is simulated once.
        design: The new rows, (P, E), which have passed `check_forecast_design`.
        stream: The source of all random numbers.
        simulation_count: The largest number of simulations, or None for the default.
        worker_count: The number of processes that simulate.

    Returns:
        The measurements, (M, P, V), with NaN where the simulator fails.

    Raises:
        UnreliableForecastError: If the forecast fails one of its checks.
        ValueError: If `simulation_count` is invalid, or the simulator does not accept the design.
    """
    joint = JointDesign(task, observed_rows, design)
    cell_count = len(joint.rows) * joint.column_count

    def simulate_forecast(count: int) -> Tensor:
        with create_joint_simulator(
            task, theta, joint, stream, simulation_count=count, worker_count=worker_count
        ) as simulator:
            if len(joint.observed_cells):
                values = _sample_conditionally(task.schema, simulator, count, stream)
            else:
                values = simulator.simulate(torch.arange(len(theta))).new
        return values.view(len(theta), len(design), -1)

    if not len(joint.observed_cells):
        return simulate_forecast(len(theta))
    count = resolve_simulation_count(simulation_count, len(theta), cell_count)
    larger_count = _RETRY_FACTOR * count
    try:
        return simulate_forecast(count)
    except MiscalibratedForecastError:
        if simulation_count is not None or larger_count * cell_count > _MAX_CELL_COUNT:
            raise
    return simulate_forecast(larger_count)


def _sample_conditionally(
    schema: Schema, simulator: JointSimulator, simulation_count: int, stream: RandomStream
) -> Tensor:
    """Return the new cells of each draw, (M, P · V)."""
    joint = simulator.joint
    draw_indices = torch.arange(len(simulator.theta))
    simulations = _simulate_pairs(simulator, simulation_count, stream)
    checks.check_observed_range(schema, joint, joint.observed_values, simulations.observed, "That")
    checks.check_neighborhood(joint.observed_values, simulations.observed)
    is_repeated = checks.flag_repeated_cells(joint, simulations)
    target_cells = flag_varying_cells(simulations.new) & ~is_repeated
    model = None
    if target_cells.any() and flag_varying_cells(simulations.observed).any():
        training, validation = _split_pairs(simulations, target_cells)
        model = CellModel(joint, simulator.theta, training, validation, target_cells, stream)
        if not _detect_dependence(model, validation):
            model = None
    if model is None:
        values = simulator.simulate(draw_indices).new
    else:
        innovations = map(model.compute_innovations, (joint.observed_values, simulations.observed))
        checks.check_observed_range(
            schema, joint, next(innovations), next(innovations), "Given the rows before it, that"
        )
        donors, candidates = _select_donors(simulator, model, simulation_count // 2)
        values = _transfer_donors(schema, simulator, model, donors, candidates, stream)
        values = _restore_monotonicity(joint, simulations, values)
    repeated_values = joint.observed_values[joint.repeated_cells].to(values)
    values = repeated_values.where(is_repeated, values)
    return enforce_absorption(schema, joint, simulations, values)


def _simulate_pairs(
    simulator: JointSimulator, simulation_count: int, stream: RandomStream
) -> Simulations:
    """Simulate consecutive pairs that share a draw, and keep those with finite observed cells."""
    draw_count = len(simulator.theta)
    pair_count = int(_REGRESSION_FRACTION * simulation_count) // 2
    order = torch.randperm(draw_count, generator=stream.generator)
    draw_indices = order[torch.arange(pair_count) % draw_count]
    simulations = simulator.simulate(draw_indices.repeat_interleave(2))
    probe_indices = draw_indices[: int(_CONSISTENCY_FRACTION * simulation_count)]
    checks.check_row_consistency(
        simulations.observed[::2][: len(probe_indices)],
        simulator.simulate_observed_rows(probe_indices),
        simulator.theta[probe_indices],
    )
    return _select_finite_pairs(simulations, simulations.observed)


def _select_finite_pairs(simulations: Simulations, values: Tensor) -> Simulations:
    """Keep the pairs of `simulations` whose rows of `values` have no NaN."""
    is_finite = ~values.isnan().any(1).view(-1, 2).any(1)
    if is_finite.sum() < _MIN_PAIR_COUNT:
        raise UnreliableForecastError(
            f"The simulator returned NaN in all but {int(is_finite.sum()):,} of {len(is_finite):,} "
            f"pairs of simulations, and a forecast needs {_MIN_PAIR_COUNT} complete pairs."
        )
    return simulations.select(is_finite.repeat_interleave(2))


def _split_pairs(simulations: Simulations, target_cells: Tensor) -> tuple[Simulations, Simulations]:
    """Return the training pairs and the validation pairs, whose `target_cells` are finite."""
    simulations = _select_finite_pairs(simulations, simulations.new[:, target_cells])
    split = 2 * int((1 - _VALIDATION_FRACTION) * len(simulations.new) / 2)
    return simulations.select(slice(split)), simulations.select(slice(split, None))


def _detect_dependence(model: CellModel, pairs: Simulations) -> bool:
    """Return whether the new cells depend on the observed ones, in general or for this set."""
    if model.compute_distances(pairs).median() > _MAX_INDEPENDENT_DISTANCE:
        return True
    exchanged = pairs._replace(observed=pairs.observed[torch.arange(len(pairs.observed)) ^ 1])
    return checks.detect_dependence(model.compute_loss(pairs), model.compute_loss(exchanged))


def _select_donors(
    simulator: JointSimulator, model: CellModel, simulation_count: int
) -> tuple[Simulations, Simulations]:
    """Return each draw's nearest simulation, and all candidates, at most `simulation_count`.

    The selection reads only observed cells, so it does not bias the new ones.
    """
    active = torch.arange(len(simulator.theta))
    donors = simulator.simulate(active)
    batches = [Simulations(*map(torch.clone, donors))]
    distances = model.compute_distances(donors)
    remaining_count = simulation_count - len(active)
    for remaining_round_count in range(_DONOR_ROUND_COUNT, 0, -1):
        repeat_count = remaining_count // remaining_round_count // len(active)
        if repeat_count:
            candidates = simulator.simulate(active.repeat_interleave(repeat_count))
            batches.append(candidates)
            remaining_count -= len(candidates.new)
            candidate_distances = model.compute_distances(candidates)
            nearest, offsets = candidate_distances.view(-1, repeat_count).min(1)
            is_nearer = nearest < distances[active]
            winners = candidates.select(torch.arange(len(active)) * repeat_count + offsets)
            for donor_values, winner_values in zip(donors, winners, strict=True):
                donor_values[active[is_nearer]] = winner_values[is_nearer]
            distances[active] = distances[active].minimum(nearest)
        active = distances.topk(math.ceil(len(active) / 2)).indices
    return donors, Simulations(*map(torch.cat, zip(*batches, strict=True)))


def _transfer_donors(
    schema: Schema,
    simulator: JointSimulator,
    model: CellModel,
    donors: Simulations,
    candidates: Simulations,
    stream: RandomStream,
) -> Tensor:
    """Return new cells that follow the observed set with the donors' residuals, and check them."""
    joint = simulator.joint
    residuals = model.sample_residuals(donors)
    transferred = model.transform_residuals(donors.draw_indices, joint.observed_values, residuals)
    has_failed = donors.new[:, model.target_cells].isnan()
    is_end = model.levels.flag_range_ends(transferred) & ~has_failed
    checks.check_truncation(schema, joint, joint.new_cells[model.target_cells], is_end)
    cells = torch.cat([candidates.observed, candidates.new[:, model.target_cells]], 1)
    held_out = candidates.select(~cells.isnan().any(1))
    check_similar_simulations(joint, model, simulator.theta, held_out, residuals, stream)
    values = donors.new.clone()
    values[:, model.target_cells] = transferred.masked_fill(has_failed, torch.nan).to(values)
    return values


def _restore_monotonicity(joint: JointDesign, simulations: Simulations, values: Tensor) -> Tensor:
    """Make each column of `values` monotonic along the rows if it is so in all `simulations`.

    A cumulative count then never decreases, also from an observed row to a new one.
    """
    cells, order = torch.cat([joint.observed_cells, joint.new_cells]).sort()
    simulated = torch.cat([simulations.observed, simulations.new], 1)
    observed_count = len(joint.observed_cells)
    values = values.clone()
    for column in range(joint.column_count):
        indices = order[cells % joint.column_count == column]
        steps = simulated[:, indices].diff(dim=1)
        if sign := int((steps > 0).any()) - int((steps < 0).any()):
            is_new = indices >= observed_count
            fixed = sign * joint.observed_values.to(values)[indices.where(~is_new, 0)]
            lower = fixed.masked_fill(is_new, -torch.inf).cummax(0).values[is_new]
            upper = fixed.masked_fill(is_new, torch.inf).flip(0).cummin(0).values.flip(0)[is_new]
            new_indices = indices[is_new] - observed_count
            signed = sign * values[:, new_indices]
            ordered = signed.sort(1).values.where(~signed.isnan().any(1, keepdim=True), signed)
            values[:, new_indices] = sign * ordered.clamp(lower, upper)
    return values
