"""Tables of statistics of a population's draws."""

from collections.abc import Mapping
from itertools import combinations

import pandas as pd
import torch
from torch import Tensor

from ..numerics.summary import ESTIMATE_COLUMNS, compute_statistics
from ..problem.derived import DerivedDraws
from .convergence import compute_rank_diagnostics, compute_split_r_hat
from .hierarchy import PopulationParameters
from .specification import Population


def name_population_draws(
    population: Population, parameters: PopulationParameters
) -> tuple[dict[str, Tensor], DerivedDraws]:
    """Return the draws, (S,), by their names in tables, and the derived ones among them."""
    task = population.task
    derived = task.derived_quantities.compute_draws(parameters.typical)
    draws = dict(zip(task.parameter_names, parameters.typical.T, strict=True)) | derived.to_dict()
    names = population.varying_names
    draws |= {f"sd({name})": parameters.sds[:, index] for index, name in enumerate(names)}
    for index, (name, column) in enumerate(population.coefficient_priors):
        draws[f"coefficient({name}, {column})"] = parameters.coefficients[:, index]
    if population.is_correlated:
        roots = parameters.correlation_roots.unbind(1)
        for first, second in combinations(range(len(names)), 2):
            key = f"correlation({names[first]}, {names[second]})"
            draws[key] = (roots[first] * roots[second]).sum(1)
    return draws, derived


def name_group_draws(
    population: Population, theta: Tensor
) -> tuple[dict[str, Tensor], DerivedDraws]:
    """Return the varying and derived quantities, (S, G), of (S, G, D) `theta`, and the latter."""
    task = population.task
    derived = task.derived_quantities.compute_draws(theta)
    indices = sorted(population.varying_indices)
    draws = {task.parameter_names[index]: theta[..., index] for index in indices}
    return draws | derived.to_dict(), derived


def summarize_population(draws: Mapping[str, Tensor], chain_count: int) -> pd.DataFrame:
    """Tabulate named `draws`, (S,). Constant and non-finite ones have no R-hat and no ESS."""
    values = torch.stack(list(draws.values()), 1)
    diagnostics = values.new_full((len(draws), 2), torch.nan)
    is_diagnosable = values.isfinite().all(0) & (values != values[0]).any(0)
    if is_diagnosable.any():
        chains = _split_chains(values[:, is_diagnosable], chain_count)
        diagnostics[is_diagnosable] = torch.stack(compute_rank_diagnostics(chains), 1).double()
    return pd.DataFrame(
        torch.cat([compute_statistics(values), diagnostics], 1).numpy(),
        pd.Index(list(draws), name="parameter"),
        [*ESTIMATE_COLUMNS, "r_hat", "ess"],
    )


def summarize_groups(
    draws: Mapping[str, Tensor], groups: pd.Index, chain_count: int
) -> pd.DataFrame:
    """Tabulate the named `draws`, (S, G), of G `groups`."""
    values = torch.stack(list(draws.values()), 2).flatten(1)
    r_hat = compute_split_r_hat(_split_chains(values, chain_count))
    r_hat = r_hat.where(values.isfinite().all(0) & (values != values[0]).any(0), torch.nan)
    return pd.DataFrame(
        torch.cat([compute_statistics(values), r_hat[:, None]], 1).numpy(),
        pd.MultiIndex.from_product([groups, list(draws)], names=[groups.name, "parameter"]),
        [*ESTIMATE_COLUMNS, "r_hat"],
    )


def _split_chains(values: Tensor, chain_count: int) -> Tensor:
    """Reshape (C * T, ...) draws to (T, C, ...)."""
    return values.unflatten(0, (chain_count, -1)).transpose(0, 1)
