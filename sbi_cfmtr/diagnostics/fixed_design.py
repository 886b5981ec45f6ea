"""Simulation of sets at given designs, with given missing cells.

A template is a set whose design cells and NaN pattern are reproduced. Its other measured
values are ignored.
"""

import pandas as pd
import torch
from torch import Tensor

from ..data.censoring import resolve_limits
from ..data.frames import find_column, get_column_names, select_columns
from ..data.parsing import to_tensor
from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.aliases import ArrayLike
from ..numerics.random import RandomStream
from ..problem.inverse_problem import InverseProblem


def parse_template(design: ArrayLike, schema: Schema) -> Sets:
    """Parse a design, (N, E), or an observed set, (N, F), as one template.

    Raises:
        ValueError: If `design` has neither shape, or a design cell is not finite.
    """
    if isinstance(design, pd.DataFrame) and (header := get_column_names(design)) is not None:
        has_measurements = any(find_column(name, header) for name in schema.measured)
        names = schema.columns if has_measurements else schema.design
        design = select_columns(
            design, names, schema.categories, schema.limits if has_measurements else None
        )
    rows = to_tensor(design, "design").detach().cpu()
    shape = tuple(rows.shape)
    if rows.ndim == 1:
        rows = rows[:, None] if len(schema.design) <= 1 else rows[None]
    elif rows.ndim == 3 and len(rows) == 1:
        rows = rows[0]
    if rows.ndim != 2 or rows.shape[1] not in (len(schema.design), len(schema.columns)):
        raise ValueError(
            f"design has shape {shape}, but must be (rows, {len(schema.design)}), with columns "
            f"{schema.design}, or an observed set, (rows, {len(schema.columns)})."
        )
    if rows.shape[1] == len(schema.design):
        rows = torch.cat([rows, rows.new_zeros(len(rows), len(schema.measured))], 1)
    rows = rows.clamp(*resolve_limits(schema.limits, rows, schema.columns))
    # This call only validates: its result lacks the rows with no measurement, which a simulator
    # may depend on.
    schema.parse_observation(rows)
    return Sets.from_padded(rows[None])


def sample_template_indices(template_count: int, set_count: int, stream: RandomStream) -> Tensor:
    """Assign `set_count` simulations to templates at random, as evenly as possible."""
    order = torch.randperm(max(set_count, template_count), generator=stream.generator)
    return order[:set_count] % template_count


def simulate_at_templates(
    task: InverseProblem, templates: Sets, indices: Tensor, stream: RandomStream
) -> tuple[Tensor, Tensor]:
    """Simulate one set from the prior at the template of each of the B `indices`.

    Returns:
        The parameters, (B, D), and the NaN-padded sets, (B, N, F). A simulation that
        failed in a measured cell is all NaN.
    """
    task.check_design_resolution(task.schema.split_rows(templates.rows)[0])
    with stream.as_global():
        theta = task.sample_prior(len(indices)).cpu()
    x = templates.to_padded(indices).double()
    row_counts = templates.row_counts[indices]
    for row_count in row_counts.unique().tolist():
        is_selected = row_counts == row_count
        rows = x[is_selected, :row_count]
        with stream.as_global():
            simulated = task.simulate(theta[is_selected], task.schema.split_rows(rows)[0])
        has_failed = (~simulated.isfinite() & ~rows.isnan()).flatten(1).any(1)
        is_missing = rows.isnan() | has_failed[:, None, None]
        x[is_selected, :row_count] = simulated.to(x).masked_fill(is_missing, torch.nan)
    return theta, x
