"""The design columns that the noise reads. A task with a stochastic simulator has none."""

import torch
from torch import Tensor

from ..observation.inspection import find_error_bars, find_trial_counts, list_design_references
from ..problem.inverse_problem import InverseProblem


def list_noise_columns(task: InverseProblem) -> list[int]:
    """Return the indices of the design columns that the noise of `task` names."""
    references = list_design_references(task.observation_model) if task.has_likelihood else []
    return [reference.index for reference in references]


def get_noise_cells(task: InverseProblem, design: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cell's error bar and binomial trial count, (N, V), NaN where there is none."""
    column_count = len(task.schema.measured)
    if not task.has_likelihood:
        cells = design.new_full((len(design), column_count), torch.nan)
        return cells, cells
    model = task.observation_model
    return find_error_bars(model, design, column_count), find_trial_counts(
        model, design, column_count
    )
