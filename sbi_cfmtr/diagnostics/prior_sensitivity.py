"""The sensitivity of a posterior to its prior and its likelihood, by power-scaling.

The draws are reweighted as if the prior or the likelihood were raised to a power near 1. That does
not move a prior's bounds, so it shows no sensitivity to a uniform prior.

Reference: Kallioinen et al. (2024), Detecting and diagnosing prior and likelihood sensitivity with
power-scaling.
"""

import torch
from torch import Tensor

#: From this value on, a quantity counts as sensitive. It is the default of ArviZ.
SENSITIVITY_THRESHOLD = 0.05
_POWERS = (0.99, 1.01)
_MAX_DRAW_COUNT = 4000


def compute_sensitivity(quantities: Tensor, log_density: Tensor) -> Tensor:
    """Compute the derivative of the cumulative Jensen-Shannon distance by the log of the power.

    Args:
        quantities: Their values at the posterior draws, (M, K).
        log_density: The log prior or the log likelihood at those draws, (M,).

    Returns:
        The sensitivities, (K,). They are NaN for a quantity that is constant or not finite.
    """
    from arviz_stats.base import array_stats  # Slow to import.

    log_density = log_density[:_MAX_DRAW_COUNT].detach().cpu().double()
    is_valid = log_density.isfinite()
    values = quantities[:_MAX_DRAW_COUNT].detach().cpu().double()[is_valid]
    is_defined = values.isfinite().all(0) & (values != values[:1]).any(0)
    sensitivity = values.new_full(values.shape[1:], torch.nan)
    if is_defined.any():
        columns = values[:, is_defined].T[:, None]
        lower_weights, upper_weights = [
            ((power - 1) * log_density[is_valid]).softmax(0).expand_as(columns).numpy()
            for power in _POWERS
        ]
        result = array_stats.power_scale_sense(
            columns.numpy(), lower_weights, upper_weights, *_POWERS
        )
        sensitivity[is_defined] = torch.as_tensor(result)
    return sensitivity
