"""Absorbing values, such as the 0 of an extinct population, which a column never leaves."""

import torch
from torch import Tensor

from ..data.schema import Schema
from ..numerics.errors import UnreliableForecastError
from .joint_design import JointDesign, Simulations

#: A value is absorbing if at least this many simulations reach it before their last row.
_MIN_ABSORBED_COUNT = 50
#: More violations than this mean that the forecast is also wrong where it has none.
_MAX_VIOLATION_FRACTION = 0.05


def enforce_absorption(
    schema: Schema, joint: JointDesign, simulations: Simulations, values: Tensor
) -> Tensor:
    """Keep the new cells `values`, (M, P · V), at each extreme that no simulation leaves.

    Raises:
        UnreliableForecastError: If the observed set leaves such a value, or many draws do.
    """
    cells, order = torch.cat([joint.observed_cells, joint.new_cells]).sort()
    simulated = torch.cat([simulations.observed, simulations.new], 1)
    simulated = simulated[~simulated.isnan().any(1)]
    observed_count = len(joint.observed_cells)
    paths = torch.cat([joint.observed_values.to(values).expand(len(values), -1), values], 1)
    for column, name in enumerate(schema.measured):
        indices = order[cells % joint.column_count == column]
        for level in simulated[:, indices].aminmax() if len(simulated) else ():
            is_absorbed = simulated[:, indices] == level
            is_frequent = is_absorbed[:, :-1].any(1).sum() >= _MIN_ABSORBED_COUNT
            if not is_frequent or (is_absorbed[:, :-1] & ~is_absorbed[:, 1:]).any():
                continue
            is_level = paths[:, indices] == level
            is_violation = is_level.cummax(1).values & ~is_level & ~paths[:, indices].isnan()
            fraction = float(is_violation.any(1).double().mean())
            is_observed = indices < observed_count
            subject = f"{name!r} never leaves the value {level:.6g} in any simulation"
            if is_violation[:, is_observed].any(1).all():
                raise UnreliableForecastError(f"{subject}, but it does in the observed set.")
            # After an observed absorption, the only possible path is known.
            is_known = is_level[0, is_observed].any() and is_observed[-1].logical_not()
            if fraction > _MAX_VIOLATION_FRACTION and not is_known:
                raise UnreliableForecastError(
                    f"{subject}, but it does in {fraction:.0%} of the forecast's draws."
                )
            paths[:, indices] = paths[:, indices].where(~is_violation | is_observed, level)
    return paths[:, observed_count:]
