"""Groups that are drawn from a fitted population, and simulated repetitions of its study."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import create_predictive
from .bounded_normal import BoundedNormal
from .hierarchy import Hierarchy, PopulationParameters
from .specification import Population

#: The values of a group's covariates, by the names of their columns.
type Covariates = Mapping[str, float]

_MAX_CHUNK_ROW_COUNT = 1 << 18
#: A covariate may lie this many widths of the fitted range outside it, without a warning.
_MAX_EXTRAPOLATION = 0.5


def parse_covariates(population: Population, covariates: Covariates | None) -> Tensor:
    """Return the covariates of one group, (1, number of covariate columns).

    Raises:
        TypeError: If `covariates` is not a dictionary.
        ValueError: If its names are not those of `population`, or a value is not a finite number.
    """
    covariates = {} if covariates is None else covariates
    names = population.covariate_names
    if not isinstance(covariates, Mapping):
        raise TypeError(
            f"covariates must be a dictionary with the keys {list(names)}; got "
            f"{type(covariates).__name__}."
        )
    if set(covariates) != set(names):
        raise ValueError(
            f"covariates must have exactly the population's covariates, {list(names)}; got "
            f"{list(covariates)}."
        )
    for name, value in covariates.items():
        is_number = isinstance(value, Real | np.bool_) or getattr(value, "shape", None) == ()
        if isinstance(value, str) or not (is_number and math.isfinite(value)):
            raise ValueError(f"The covariate {name!r} must be a finite number; got {value!r}.")
    return torch.tensor([[float(covariates[name]) for name in names]], dtype=torch.float64)


def warn_of_extrapolation(population: Population, target: Tensor, fitted: Tensor) -> None:
    """Warn of each covariate in `target`, (1, ...), that is far outside `fitted`, (G, ...)."""
    for name, value, column in zip(population.covariate_names, target[0], fitted.T, strict=True):
        low, high = column.aminmax()
        if max(low - value, value - high) > _MAX_EXTRAPOLATION * (high - low):
            emit_warning(
                f"A new group has the covariate {name!r} = {value:.10g}, far outside the fitted "
                f"range of {low:.10g} to {high:.10g}. Its parameters extrapolate a linear effect "
                "that the data cannot confirm there."
            )


def create_group_prior(
    hierarchy: Hierarchy, parameters: PopulationParameters, covariates: Tensor
) -> BoundedNormal:
    """Return the distribution of the values, (K, S, G), of groups with (G, ...) `covariates`."""
    centers = hierarchy.compute_centers(parameters, covariates)
    return BoundedNormal(centers, hierarchy.compute_precision(parameters), None, hierarchy.bounds)


def select_draws(parameters: PopulationParameters, indices: Tensor) -> PopulationParameters:
    """Return the draws of `parameters` at `indices`."""
    return PopulationParameters(*(draws[indices] for draws in parameters))


def sample_groups(
    hierarchy: Hierarchy, parameters: PopulationParameters, covariates: Tensor, stream: RandomStream
) -> Tensor:
    """Draw θ, (S, G, D), of new groups with (G, ...) `covariates`, for each of S `parameters`."""
    shape = (len(hierarchy.bounds), len(parameters.sds), len(covariates))
    noise = torch.randn(shape, generator=stream.generator, dtype=torch.float64)
    values, _ = create_group_prior(hierarchy, parameters, covariates).from_normal(noise)
    return hierarchy.to_group_theta(parameters.typical, values)


def simulate_sets(task: InverseProblem, theta: Tensor, sets: Sets, stream: RandomStream) -> Tensor:
    """Simulate measurements, (S, total rows, V), at the designs of G `sets` from (S, G, D) `theta`.

    Only sets of equal size share a call, since padding would change a stochastic simulator's path.
    """
    design, measured = task.schema.split_rows(sets.rows.double())
    replicates = measured.new_empty(len(theta), *measured.shape)
    row_offsets = sets.row_offsets
    for row_count in sets.row_counts.unique().tolist():
        (set_indices,) = torch.where(sets.row_counts == row_count)
        pairs = torch.cartesian_prod(torch.arange(len(theta)), set_indices)
        for chunk in pairs.split(max(1, _MAX_CHUNK_ROW_COUNT // row_count)):
            draws, groups = chunk.T
            rows = row_offsets[groups, None] + torch.arange(row_count)
            predictive = create_predictive(task, theta[draws, groups], design[rows], stream)
            replicates[draws[:, None], rows] = predictive.sample().to(replicates)
    return replicates
