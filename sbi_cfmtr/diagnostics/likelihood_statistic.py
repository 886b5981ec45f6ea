"""The log likelihood as the statistic of a posterior-predictive test."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..problem.predictive import Predictive


def create_likelihood_statistic(
    predictive: Predictive, design: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return the map from (N, V) or (B, N, V) measurements to their log likelihoods, (B,).

    A censored cell has a probability, and the others a density. So with censoring, densities are
    taken in units of the noise, or else the test would depend on the unit of the measurements.
    """
    task = predictive.task
    if not task.schema.limits:
        return lambda measured: predictive.compute_cell_log_prob(measured).sum((1, 2))
    model = task.observation_model.uncensored
    with predictive.stream.as_global():
        information = model.compute_sqrt_information(predictive.values, predictive.theta, design)
    log_sd = -information.log().nan_to_num(0.0, 0.0, 0.0)

    def compute_statistic(measured: Tensor) -> Tensor:
        rows = torch.cat([design.to(measured).expand(*measured.shape[:-1], -1), measured], -1)
        has_density = (task.schema.flag_censored_cells(rows) == 0) & ~measured.isnan()
        return (predictive.compute_cell_log_prob(measured) + log_sd * has_density).sum((1, 2))

    return compute_statistic
