"""Parsing and sampling of the candidate designs."""

import torch
from torch import Tensor

from ..numerics.aliases import ArrayLike
from ..numerics.random import RandomStream
from ..problem.inverse_problem import InverseProblem
from ..problem.new_designs import get_observed_constants, parse_new_designs

_DEFAULT_CANDIDATE_COUNT = 400


def resolve_candidates(candidates: ArrayLike | None, task: InverseProblem, rows: Tensor) -> Tensor:
    """Return the designs to compare, (C, E).

    Args:
        candidates: The user's designs. None selects distinct draws of the task's design sampler.
        task: The task.
        rows: The observed rows, (N, F), which supply constant columns that are absent or NaN.

    Raises:
        ValueError: If the task has no design columns, or `candidates` is invalid.
    """
    schema = task.schema
    if not schema.design:
        raise ValueError("The task has no design columns, so there are no designs to compare.")
    if candidates is None:
        return _sample_candidates(task, rows)
    return parse_new_designs(candidates, task, rows, "`candidates`", "Candidate")


def _sample_candidates(task: InverseProblem, rows: Tensor) -> Tensor:
    """Draw distinct designs with a fixed seed, so that every call compares the same ones."""
    stream = RandomStream(0)
    with stream.as_global():
        sets = task.sample_design(_DEFAULT_CANDIDATE_COUNT, task.num_rows[0])
    # A random row of each set is used, since a sampler may sort the rows.
    row_indices = torch.randint(sets.shape[1], (len(sets),), generator=stream.generator)
    designs = sets[torch.arange(len(sets)), row_indices]
    # With equal constant columns, all candidates need only one solve for each draw of θ.
    schema = task.schema
    is_constant = torch.tensor([name in schema.constant for name in schema.design])
    constants = get_observed_constants(schema, rows, "`candidates`") if len(rows) else designs[0]
    return designs.where(~is_constant, constants.to(task.dtype)).unique(dim=0)
