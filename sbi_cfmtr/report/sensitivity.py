"""The quantities of an analysis that are sensitive to the prior."""

import math

import torch
from torch import Tensor

from ..diagnostics.prior_sensitivity import SENSITIVITY_THRESHOLD, compute_sensitivity
from ..priors import MAX_PARAMETERS, Normalizer

#: The limit on the number of quantities in all tested sets, each of which takes about 1 ms.
_MAX_QUANTITY_COUNT = 1000
_MAX_SAMPLE_COUNT = 4000
#: A quantity that is independent of the prior has a sensitivity of up to about this multiple of
#: the standard error of the mean log prior, from Monte Carlo error alone.
_NOISE_FACTOR = 0.75


def find_sensitive_quantities(normalizer: Normalizer, samples: Tensor, derived: Tensor) -> Tensor:
    """Compute the prior sensitivity of the parameters and derived quantities of the first sets.

    Args:
        normalizer: The prior.
        samples: The posterior draws, (M, B, D).
        derived: The derived quantities at those draws, (M, B, K).

    Returns:
        The sensitivities of the first T sets, (T, D + K), with NaN unless they exceed both the
        threshold and their Monte Carlo error. T is 0 for a field.
    """
    _, set_count, parameter_count = samples.shape
    quantity_count = parameter_count + derived.shape[2]
    tested_count = min(set_count, _MAX_QUANTITY_COUNT // quantity_count)
    if parameter_count > MAX_PARAMETERS:
        tested_count = 0
    result = torch.full((tested_count, quantity_count), torch.nan, dtype=torch.float64)
    for index in range(tested_count):
        theta = samples[:_MAX_SAMPLE_COUNT, index]
        log_prior = normalizer.compute_theta_log_prior(theta).cpu().double()
        spread = float(log_prior[log_prior.isfinite()].std())
        if not spread > 0:  # The prior is uniform.
            continue
        quantities = torch.cat([theta.double(), derived[:_MAX_SAMPLE_COUNT, index]], 1)
        values = compute_sensitivity(quantities, log_prior)
        threshold = max(SENSITIVITY_THRESHOLD, _NOISE_FACTOR * spread / math.sqrt(len(theta)))
        result[index] = values.where(values >= threshold, torch.nan)
    return result
