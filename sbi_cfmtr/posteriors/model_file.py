"""The model file: the weights of an estimator and its surrogate, with the prior and metadata.

This module defines the header's keys. Each layer defines the keys of its own weights, through
`register_stored_names`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..data.parsing import parse_sets
from ..data.schema import Schema
from ..data.training_range import TrainingRange
from ..flow.architecture import Architecture
from ..flow.estimator import SetFlowEstimator
from ..flow.metadata import ModelMetadata
from ..flow.noise_fingerprint import NoiseFingerprint
from ..flow.solvers import Solvers
from ..networks.neighbor_features import NeighborSettings, read_neighbor_settings
from ..networks.user_embedding import UserEmbedding
from ..numerics.aliases import PriorLike, StrPath
from ..numerics.random import seed_globals
from ..numerics.subspace import Subspace
from ..priors import (
    MAX_PARAMETERS,
    ConstrainedPrior,
    Normalizer,
    compute_fingerprint,
    describe_prior_difference,
    deserialize_prior,
    is_same_prior,
    matches_fingerprint,
    parse_prior,
    serialize_prior,
)
from ..storage.safetensors_file import read_file, write_file
from ..surrogates.design_domain import DesignDomain
from ..surrogates.error import SurrogateError
from ..surrogates.forward_surrogate import ErrorProbe, ForwardSurrogate
from ..surrogates.regression_network import RegressionNetwork
from .density_estimator import SetDensityEstimator

FORMAT_VERSION = 8
_FILE_KIND = "model"
_SURROGATE_PREFIX = "surrogate."
#: A bias of the blend layer at which the warp is the identity.
_IDENTITY_WARP_LOGIT = -1e4

type _Header = Mapping[str, Any]


class StoredModel(NamedTuple):
    """The networks in a model file."""

    estimator: SetFlowEstimator
    surrogate: ForwardSurrogate | None


def write_model(
    model: StoredModel, path: StrPath, provenance: Mapping[str, Any] | None = None
) -> None:
    """Write `model` to `path` atomically, with `provenance` for `read_provenance`."""
    estimator, surrogate = model
    normalizer = estimator.normalizer
    metadata = estimator.metadata
    architecture = estimator.architecture
    solvers = estimator.solvers
    header = {
        "prior": serialize_prior(normalizer.prior),
        "prior_fingerprint": compute_fingerprint(normalizer.prior),
        "prior_map_version": normalizer.map_version,
        "schema": metadata.schema.to_header(),
        "coverage": metadata.training_range.to_header(),
        "architecture": {
            "row_width": architecture.row_width,
            "row_depth": architecture.row_depth,
            "width": architecture.width,
            "depth": architecture.depth,
        },
        "solvers": [solvers.sampling, solvers.density, solvers.coarse_density],
        "task": metadata.origin,
        "focus": metadata.target_observation,
        "noise_fingerprint": metadata.noise_fingerprint and list(metadata.noise_fingerprint),
        "provenance": provenance,
    }
    tensors = estimator.state_dict()
    if subspace := estimator.subspace:
        header["subspace"] = {
            "eigenvalues": subspace.eigenvalues.tolist(),
            "kl_bound": subspace.kl_bound,
        }
        # Stored in θ, since z depends on the ordering in the factorization of a field's precision.
        tensors["directions"] = normalizer.to_theta(subspace.basis.T.double())
    if surrogate is not None:
        header["surrogate"] = {
            "error": surrogate.error.to_header(),
            "design_intervals": surrogate.domain.intervals,
            "probe": list(surrogate.probe),
        }
        tensors |= surrogate.network.state_dict(prefix=_SURROGATE_PREFIX)
    write_file(path, _FILE_KIND, FORMAT_VERSION, header, tensors)


def read_model(
    path: StrPath,
    prior: PriorLike | None = None,
    embedding_net: nn.Module | None = None,
    *,
    allow_other_prior: bool = False,
) -> StoredModel:
    """Read a model file. The other arguments and the errors are those of `load_posterior`.

    With `allow_other_prior`, a `prior` that is not that of training is ignored, if the file stores
    that one. A stored constraint then lacks its function, so the network can only be refined.
    """
    header, tensors = read_file(path, _FILE_KIND, FORMAT_VERSION)
    directions = tensors.pop("directions", None)
    surrogate_keys = [key for key in tensors if key.startswith(_SURROGATE_PREFIX)]
    weights = {key.removeprefix(_SURROGATE_PREFIX): tensors.pop(key) for key in surrogate_keys}
    try:
        # The initialization of the layers would advance the caller's generators.
        with seed_globals(0):
            normalizer = _resolve_normalizer(header, prior, allow_other_prior=allow_other_prior)
            estimator = _create_estimator(
                header, normalizer, embedding_net, directions, read_neighbor_settings(tensors)
            )
            surrogate = _create_surrogate(header.get("surrogate"), weights, estimator)
        if header["version"] == 1:
            tensors = _migrate_version_1(tensors, estimator)
        estimator.load_state_dict(tensors)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{path} does not match the network that its header describes: {error}"
        ) from None
    return StoredModel(estimator, surrogate)


def read_origin(path: StrPath) -> dict[str, Any] | None:
    """Read the "name" and "arguments" of a model's task, without creating the network."""
    return read_file(path, _FILE_KIND, FORMAT_VERSION)[0].get("task")


def read_provenance(path: StrPath) -> dict[str, Any] | None:
    """Read the `provenance` that a model was written with, without creating the network."""
    return read_file(path, _FILE_KIND, FORMAT_VERSION)[0].get("provenance")


def _create_estimator(
    header: _Header,
    normalizer: Normalizer,
    embedding_net: nn.Module | None,
    directions: Tensor | None,
    neighbor_settings: NeighborSettings | None,
) -> SetFlowEstimator:
    """Create the estimator that `header` describes, with arbitrary weights and column scales."""
    schema = Schema.from_header(header["schema"])
    fingerprint = header.get("noise_fingerprint")
    metadata = ModelMetadata(
        schema,
        TrainingRange.from_header(header["coverage"]),
        origin=header["task"],
        target_observation=header["focus"],
        noise_fingerprint=fingerprint and NoiseFingerprint(*fingerprint),
    )
    placeholder_sets = parse_sets(torch.zeros(2, len(schema.columns)))
    features = None
    if schema.input_shape:
        if embedding_net is None:
            raise ValueError(
                "The model uses a custom embedding net, whose code is not stored. Pass an "
                "untrained net of the same architecture: `load_posterior(path, embedding_net=net)`."
            )
        features = UserEmbedding(placeholder_sets.rows, embedding_net, schema.input_shape, "none")
    subspace = None
    if directions is not None:
        subspace = Subspace(
            basis=normalizer.to_normal(directions).T,
            eigenvalues=torch.tensor(header["subspace"]["eigenvalues"], dtype=torch.float64),
            kl_bound=header["subspace"]["kl_bound"],
        )
    return SetDensityEstimator(
        normalizer,
        metadata,
        placeholder_sets,
        _parse_architecture(header["architecture"]),
        features=features,
        neighbor_settings=neighbor_settings,
        subspace=subspace,
        solvers=_parse_solvers(*header["solvers"]),
    )


def _create_surrogate(
    header: _Header | None, weights: dict[str, Tensor], estimator: SetFlowEstimator
) -> ForwardSurrogate | None:
    if header is None:
        return None
    schema = estimator.schema
    return ForwardSurrogate(
        RegressionNetwork.from_weights(weights, estimator.flow_dim, len(schema.design)),
        estimator.normalizer,
        estimator.basis,
        schema,
        DesignDomain(header["design_intervals"]),
        SurrogateError.from_header(header["error"]),
        ErrorProbe(*header["probe"]),
    )


def _parse_architecture(sizes: _Header) -> Architecture:
    return Architecture(
        row_width=sizes["row_width"],
        row_depth=sizes["row_depth"],
        width=sizes["width"],
        depth=sizes["depth"],
    )


def _parse_solvers(sampling: Any, density: Any, coarse_density: Any = None) -> Solvers:
    """Convert the header's list of solvers, whose third entry is optional."""
    return Solvers(sampling=sampling, density=density, coarse_density=coarse_density)


def _resolve_normalizer(
    header: _Header, prior: PriorLike | None, *, allow_other_prior: bool
) -> Normalizer:
    """Return the normalizer of `prior` if that is the training prior, or else of the stored one."""
    names = Schema.from_header(header["schema"]).parameters
    # Without validation, a stored model also opens if its prior is not accepted for training.
    create_normalizer = partial(
        Normalizer, names=names, map_version=header.get("prior_map_version", 1), validate=False
    )
    if prior is None:
        return create_normalizer(_read_complete_prior(header))
    given = parse_prior(prior)
    fingerprint = header["prior_fingerprint"]
    if matches_fingerprint(given, fingerprint):
        normalizer = create_normalizer(given)
        if header["prior"] is None or len(names) > MAX_PARAMETERS:
            return normalizer
        # A shifted uniform prior can have the same density at all draws of the fingerprint.
        stored = deserialize_prior(header["prior"])
        if isinstance(stored, ConstrainedPrior) and isinstance(given, ConstrainedPrior):
            stored = stored.copy_with_constraint(given.constraint)
        if is_same_prior(create_normalizer(stored), normalizer):
            return normalizer
    if allow_other_prior and header["prior"] is not None:
        return create_normalizer(deserialize_prior(header["prior"]))
    difference = describe_prior_difference(given, fingerprint, names)
    raise ValueError(f"This prior is not the one that the model was trained with. {difference}")


def _read_complete_prior(header: _Header) -> Distribution:
    """Return the stored prior, or raise a `ValueError` if it needs code of the user."""
    if header["prior"] is None:
        raise ValueError(
            "The class of the model's prior cannot be serialized. Pass the training prior: "
            "`load_posterior(path, prior=prior)`."
        )
    prior = deserialize_prior(header["prior"])
    if isinstance(prior, ConstrainedPrior):
        raise ValueError(
            "The model's prior has a constraint, whose code is not stored. Provide its task; in "
            "Python, with `load_posterior(path, prior=task.get_prior())`."
        )
    return prior


def _migrate_version_1(
    tensors: dict[str, Tensor], estimator: SetFlowEstimator
) -> dict[str, Tensor]:
    """Add weights that disable the least-squares estimate and the warp, which version 1 lacks."""
    added_tensors = {
        key: torch.zeros_like(tensor)
        for key, tensor in estimator.state_dict().items()
        if key.startswith(("first_guess.", "head.to_blend."))
    }
    added_tensors["head.to_blend.bias"].fill_(_IDENTITY_WARP_LOGIT)
    # The velocity field's summary layer has one further input for each blend.
    summary_key = "net.from_summary.weight"
    padding = (0, len(estimator.schema.parameters))
    added_tensors[summary_key] = nn.functional.pad(tensors[summary_key], padding)
    return tensors | added_tensors
