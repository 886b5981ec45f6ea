"""A fitted population as the xarray `DataTree` that ArviZ reads."""

import numpy as np
import torch
import xarray
from torch import Tensor

from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..population.marginal_likelihood import estimate_marginal_likelihoods
from ..population.new_groups import simulate_sets
from ..population.result import PopulationPosterior
from ..population.summary import name_group_draws, name_population_draws
from .data_tree import create_dataset, create_observed_datasets

#: Above this relative variance of a group's marginal likelihood, a warning is issued.
_MAX_VARIANCE = 0.1
#: Limits the predictive draws times the groups. One of many groups barely changes the posterior,
#: so `_MIN_DRAW_COUNT` draws suffice to leave it out.
_MAX_GROUP_DRAW_COUNT = 1 << 18
_MIN_DRAW_COUNT = 512


def build_population_tree(
    result: PopulationPosterior,
    sample_count: int,
    stream: RandomStream,
    *,
    has_log_likelihood: bool,
) -> xarray.DataTree:
    """Build the tree. Its predictive groups have at most `sample_count` of the leading draws."""
    population = result.population
    schema = population.task.schema
    sets = result.study.sets
    labels = _convert_labels(result)

    def create_chain_dataset(draws: dict[str, Tensor], *dimensions: str) -> xarray.Dataset:
        values = torch.stack(list(draws.values()), -1).unflatten(0, (result.num_chains, -1))
        dataset = create_dataset(list(draws), values, "chain", "draw", *dimensions)
        return dataset.assign_coords(group=labels) if "group" in dimensions else dataset

    sample_count = min(sample_count, max(_MAX_GROUP_DRAW_COUNT // len(labels), _MIN_DRAW_COUNT))
    indices = torch.arange(len(result.samples)).view(result.num_chains, -1)
    indices = indices[:, : max(1, sample_count // result.num_chains)].flatten()
    theta = result.select_group_samples(slice(None))
    group_draws = {
        f"group({name})": draws for name, draws in name_group_draws(population, theta)[0].items()
    }
    draws, derived = name_population_draws(population, result.parameters)
    for message in derived.describe_nonfinite_values():
        emit_warning(message)
    posterior = create_chain_dataset(draws).merge(create_chain_dataset(group_draws, "group"))
    datasets = create_observed_datasets(schema, sets.rows)
    replicates = simulate_sets(population.task, theta[indices], sets, stream)
    datasets["posterior_predictive"] = create_dataset(
        schema.measured, replicates.unflatten(0, (result.num_chains, -1)), "chain", "draw", "row"
    )
    row_labels = ("row", labels[sets.set_indices.numpy()])
    datasets = {name: data.assign_coords(row_group=row_labels) for name, data in datasets.items()}
    if population.covariate_names:
        names = [f"group({name})" for name in population.covariate_names]
        covariates = create_dataset(names, result.study.covariates, "group")
        for name, value in result.covariate_references.items():
            covariates[f"group({name})"].attrs["reference"] = value
        constants = datasets.get("constant_data", xarray.Dataset())
        datasets["constant_data"] = constants.merge(covariates.assign_coords(group=labels))
    if has_log_likelihood and result.is_exact:
        log_likelihood, variance = estimate_marginal_likelihoods(result, indices, stream)
        if variance.max() > _MAX_VARIANCE:
            emit_warning(
                f"The marginal likelihood of {sets.get_label(int(variance.argmax()))} has a "
                f"Monte Carlo error of {variance.max().sqrt():.0%}. That increases p_loo, the "
                "Pareto k and the Monte Carlo error of elpd, but does not bias elpd."
            )
        dataset = create_chain_dataset({"_and_".join(schema.measured): log_likelihood}, "group")
        datasets["log_likelihood"] = dataset.assign_attrs(p_loo_bias=float(variance.sum()))
    return xarray.DataTree.from_dict(
        {"posterior": posterior.assign_attrs(result.figures)} | datasets
    )


def _convert_labels(result: PopulationPosterior) -> np.ndarray:
    """Return the groups' labels as numbers or strings, which netCDF can store."""
    labels = np.asarray(result.groups)
    return labels if labels.dtype.kind in "iuf" else np.array([str(name) for name in result.groups])
