"""Posterior draws, data and predictions as the xarray `DataTree` that ArviZ reads."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xarray
from torch import Tensor
from torch.distributions import Distribution

from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..numerics.resolution import select_dtype
from ..priors import MAX_PARAMETERS, Normalizer, parse_prior
from ..problem.derived import DerivedDraws
from ..problem.observed_problem import ObservedProblem
from ..problem.predictive import Predictive, create_predictive
from ..surrogates.substitution import is_substitute

_CHAIN_COUNT = 4
_RESERVED_NAMES = frozenset({"chain", "draw", "row"})
#: netCDF reads "/" as a path separator.
_SLASH_REPLACEMENT = "\N{DIVISION SLASH}"


def build_data_tree(
    theta: Tensor,
    problem: ObservedProblem,
    attributes: Mapping[str, object],
    stream: RandomStream,
    predictive: Predictive | None = None,
    derived: DerivedDraws | None = None,
) -> xarray.DataTree:
    """Build the tree of one set.

    Args:
        theta: Independent draws, (M, D), or Markov chains, (chains, M, D).
        problem: The observed set. Its task, if any, adds the predictive groups.
        attributes: The attributes of the `posterior` group.
        stream: The random stream for the prior draws and the predictions.
        predictive: The predictions for `select_leading_draws(theta, count)`, to which the
            predictive groups are then limited. By default, the model is solved for every draw.
        derived: The task's derived quantities at `theta`. The prior then gets them too.
    """
    schema = problem.schema
    rows = problem.x_o.cpu()
    split_draws = _split_into_chains if theta.ndim == 2 else lambda draws: draws
    chains = split_draws(theta)
    if derived is not None:
        derived = derived._replace(values=split_draws(derived.values))
    posterior = _create_parameter_dataset(schema, chains, derived)
    datasets = {"posterior": posterior.assign_attrs(attributes)}
    if problem.prior is not None:
        prior_draws = _sample_prior(problem.prior, chains.shape[:2], stream)
        prior_derived = None
        if derived is not None and problem.task is not None:
            prior_derived = problem.task.derived_quantities.compute_prior_draws(prior_draws)
        datasets["prior"] = _create_parameter_dataset(schema, prior_draws, prior_derived)
    datasets |= create_observed_datasets(schema, rows)
    if problem.task is not None and not schema.input_shape:
        design, measured = schema.split_rows(rows)
        if predictive is None:
            predictive = create_predictive(problem.task, chains.flatten(0, 1), design, stream)
        datasets |= _create_predictive_datasets(predictive, schema, len(chains), measured)
    if problem.task is not None and len(schema.parameters) <= MAX_PARAMETERS:
        log_prior = problem.task.normalizer.compute_theta_log_prior(chains)
        datasets["log_prior"] = create_dataset(["prior"], log_prior[..., None], "chain", "draw")
    return xarray.DataTree.from_dict(datasets)


def build_grouped_data_tree(
    theta: Tensor,
    schema: Schema,
    sets: Sets,
    group_names: Sequence[str],
    attributes: Mapping[str, object],
    derived: DerivedDraws | None = None,
) -> xarray.DataTree:
    """Build the tree of B `sets` from their draws `theta`, (M, B, D), and `derived`, (M, B, K).

    The posterior has the `attributes` and a dimension `group`, and the data have a coordinate
    `group` along `row`.
    """
    if derived is not None:
        derived = derived._replace(values=_split_into_chains(derived.values))
    posterior = _create_parameter_dataset(schema, _split_into_chains(theta), derived, "group")
    datasets = {
        "posterior": posterior.assign_coords(group=list(group_names)).assign_attrs(attributes)
    }
    row_groups = np.array(group_names)[sets.set_indices.numpy()]
    for name, dataset in create_observed_datasets(schema, sets.rows).items():
        datasets[name] = dataset.assign_coords(group=("row", row_groups))
    return xarray.DataTree.from_dict(datasets)


def build_prediction_datasets(
    schema: Schema,
    design: Tensor,
    values: Tensor | None,
    measurements: Tensor,
    row_groups: Sequence[str] | None,
    *,
    is_approximate: bool,
    chain_count: int = _CHAIN_COUNT,
) -> dict[str, xarray.Dataset]:
    """Build the groups of predictions at a new `design`, (N, E), by their names.

    Args:
        schema: The names of the columns.
        design: The design.
        values: The noise-free predictions for all draws of the tree's posterior, (M, N, V), or
            None for a stochastic simulator.
        measurements: New measurements for the same draws, (M, N, V).
        row_groups: The group of each row, if the posterior has groups.
        is_approximate: Whether a surrogate computed `values`.
        chain_count: The number of chains of the tree's posterior.
    """
    attributes = {"model": "surrogate"} if is_approximate else {}
    datasets = {
        name: create_dataset(
            schema.measured, _split_into_chains(draws, chain_count), "chain", "draw", "row"
        ).assign_attrs(attributes)
        for name, draws in (("predictions", measurements), ("predictions_noise_free", values))
        if draws is not None
    }
    datasets["predictions_constant_data"] = _create_design_dataset(schema, design)
    if row_groups is None:
        return datasets
    coordinate = ("row", np.array(row_groups))
    return {name: dataset.assign_coords(group=coordinate) for name, dataset in datasets.items()}


def select_leading_draws(theta: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` of the independent draws `theta`, (M, D).

    They are the first draws of each chain of `build_data_tree`, so that a group that is limited
    to them has the same `chain` and `draw` coordinates for them as the posterior.
    """
    chains = _split_into_chains(theta)
    return chains[:, : max_count // len(chains)].flatten(0, 1)


def _split_into_chains(theta: Tensor, chain_count: int = _CHAIN_COUNT) -> Tensor:
    """Split independent draws into equal chains, as ArviZ expects, and drop the remainder."""
    chain_count = min(chain_count, len(theta))
    return theta[: len(theta) - len(theta) % chain_count].unflatten(0, (chain_count, -1))


def _sample_prior(prior: Distribution, shape: torch.Size, stream: RandomStream) -> Tensor:
    """Return (*shape, D) draws, in float64 if float32 does not resolve `prior`."""
    with stream.as_global():
        draws = prior.sample(shape)
    rows = draws.reshape(shape.numel(), -1)
    if draws.dtype == torch.float64 or select_dtype(rows) == torch.float32:
        return draws
    normalizer = Normalizer(parse_prior(prior), validate=False)
    return normalizer.sample_theta(len(rows), stream).view(draws.shape)


def create_observed_datasets(schema: Schema, rows: Tensor) -> dict[str, xarray.Dataset]:
    """Create the groups that hold the observed `rows`, (N, F), by their names."""
    if schema.input_shape:  # An input such as an image is one variable, not one for each pixel.
        return {"observed_data": create_dataset(["x"], rows.T, "row")}
    design, measured = schema.split_rows(rows)
    datasets = {"observed_data": create_dataset(schema.measured, measured, "row")}
    if schema.design:
        datasets["constant_data"] = _create_design_dataset(schema, design)
    if schema.limits:
        flags = schema.flag_censored_cells(rows)
        datasets["censoring"] = create_dataset(schema.measured, flags, "row").astype(np.int8)
    return datasets


def _create_design_dataset(schema: Schema, design: Tensor) -> xarray.Dataset:
    """Create one variable for each column of `design`, (N, E), with labels for categories."""
    dataset = create_dataset(schema.design, design, "row")
    for name, labels in schema.categories.items():
        key = _escape_name(name, ["row"])
        dataset[key] = ("row", np.array(labels)[dataset[key].to_numpy().astype(int)])
    return dataset


def _create_predictive_datasets(
    predictive: Predictive, schema: Schema, chain_count: int, measured: Tensor
) -> dict[str, xarray.Dataset]:
    dimensions = ("chain", "draw", "row")
    replicates = predictive.sample().unflatten(0, (chain_count, -1))
    datasets = {"posterior_predictive": create_dataset(schema.measured, replicates, *dimensions)}
    if predictive.task.has_likelihood:
        row_log_prob = predictive.compute_cell_log_prob(measured).sum(2, keepdim=True)
        datasets["log_likelihood"] = create_dataset(
            ["_and_".join(schema.measured)],
            row_log_prob.unflatten(0, (chain_count, -1)),
            *dimensions,
        )
    if is_substitute(predictive.task):
        return {name: values.assign_attrs(model="surrogate") for name, values in datasets.items()}
    return datasets


def _create_parameter_dataset(
    schema: Schema, theta: Tensor, derived: DerivedDraws | None, *extra_dimensions: str
) -> xarray.Dataset:
    """Create one variable for each parameter, or one vector for a field, and each of `derived`."""
    dimensions = ("chain", "draw", *extra_dimensions)
    if len(schema.parameters) <= MAX_PARAMETERS:
        dataset = create_dataset(schema.parameters, theta, *dimensions)
    else:
        dataset = create_dataset(["theta"], theta[..., None], *dimensions, "parameter")
    if derived is None:
        return dataset
    variables = create_dataset(derived.names, derived.values, *dimensions).data_vars
    return dataset.assign(
        {f"{name}_" if name in dataset else name: values for name, values in variables.items()}
    )


def create_dataset(names: Sequence[str], values: Tensor, *dimensions: str) -> xarray.Dataset:
    """Create one variable for each of `names`, which index the last axis of `values`."""
    array = values.detach().cpu().double().numpy()
    variables = {
        _escape_name(name, dimensions): (dimensions, array[..., index])
        for index, name in enumerate(names)
    }
    coordinates = {
        dimension: np.arange(length)
        for dimension, length in zip(dimensions, array.shape, strict=False)
    }
    return xarray.Dataset(variables, coordinates)


def _escape_name(name: str, dimensions: Sequence[str]) -> str:
    """Return a variable name that has no slash and is not the name of a dimension."""
    suffix = "_" if name in _RESERVED_NAMES or name in dimensions else ""
    return name.replace("/", _SLASH_REPLACEMENT) + suffix
