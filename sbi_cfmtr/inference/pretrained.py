"""A trained model from which training continues, and its compatibility with new simulations."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ..data.names import find_name_mismatch
from ..data.schema import Schema
from ..data.training_range import TrainingRange
from ..flow.architecture import Architecture
from ..networks.user_embedding import UserEmbedding
from ..numerics.aliases import PriorLike, StrPath
from ..numerics.errors import emit_warning
from ..numerics.precision import disable_inference_mode
from ..numerics.subspace import Subspace
from ..posteriors.model_file import read_model
from ..posteriors.set_posterior import SetPosterior
from ..priors import (
    Normalizer,
    compute_fingerprint,
    describe_prior_difference,
    is_same_prior,
    parse_prior,
)
from ..problem.inverse_problem import InverseProblem
from ..simulation.results import SimulationBatch
from ..surrogates.error import measure_surrogate_error
from ..surrogates.forward_surrogate import ForwardSurrogate
from .schema_inference import SchemaOptions

_REMEDY = "Train a new model instead."
#: A design range that shrinks by less than this fraction of its width differs only by chance.
_RANGE_TOLERANCE = 0.1
#: A surrogate is kept if its error on new solves is at most this multiple of the stored error.
_MAX_SURROGATE_ERROR_FACTOR = 2


class PretrainedModel:
    """A trainable copy of a posterior's networks, or those of a model file.

    The weights depend on the map from θ to z, the subspace and the scaling of the columns, so
    further training keeps all three.

    Args:
        source: The posterior, or the path of its file.
        prior: The prior of the new simulations; None for that of the model.
        embedding_net: As in `load_posterior`. Its frozen parameters stay frozen.

    Attributes:
        estimator: The posterior's network.
        surrogate: Its learned forward model, if any.

    Raises:
        TypeError: If `source` is neither a `SetPosterior` nor a path.
        ValueError: If `prior` is not that of the model, or for the reasons of `load_posterior`.
    """

    @disable_inference_mode()
    def __init__(
        self,
        source: SetPosterior | StrPath,
        prior: PriorLike | None,
        embedding_net: nn.Module | None = None,
    ) -> None:
        if isinstance(source, SetPosterior):
            self.estimator = copy.deepcopy(source.estimator).requires_grad_()
            self.surrogate = copy.deepcopy(source.surrogate)
            if prior is not None:
                self._check_prior(prior)
            self._freeze_embedding_parameters(embedding_net)
        elif isinstance(source, str) or hasattr(source, "__fspath__"):
            model = read_model(source, prior, embedding_net)
            self.estimator = model.estimator
            self.surrogate = model.surrogate
        else:
            raise TypeError(
                "`pretrained` must be a SetPosterior or the path of a model file; got "
                f"{type(source).__name__}."
            )
        if embedding_net is not None and self.embedding_net is None:
            raise ValueError(f"The pretrained model has no embedding net. {_REMEDY}")

    @property
    def embedding_net(self) -> nn.Module | None:
        """The user's embedding net in the model, if it has one."""
        features = self.estimator.embedding_net.features
        return features.net if isinstance(features, UserEmbedding) else None

    def compute_digest(self) -> str:
        """Return the SHA-256 digest of the weights."""
        digest = hashlib.sha256()
        for parameter in self.estimator.parameters():
            digest.update(parameter.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def check_settings(self, architecture: Architecture | None, subspace: object) -> None:
        """Raise a `ValueError` if `architecture` or `subspace` asks for another network."""
        if architecture not in (None, self.estimator.architecture):
            raise ValueError(
                f"The pretrained model has {self.estimator.architecture}. Omit `architecture`."
            )
        stored = self.estimator.subspace
        if subspace is None or subspace is (stored is not None):
            return
        if not (stored and isinstance(subspace, Subspace) and subspace.basis.equal(stored.basis)):
            raise ValueError(
                "The subspace is that of the pretrained model, whose weights depend on it, and "
                f"cannot be added, removed or changed. {_REMEDY}"
            )

    def resolve_schema(self, options: SchemaOptions) -> Schema:
        """Return the schema of appended sets, or raise a `ValueError` if `options` differ."""
        schema = self.estimator.schema
        for description, names, expected in (
            ("parameters", options.parameter_names, schema.parameters),
            ("columns", options.column_names or schema.columns, schema.columns),
        ):
            if find_name_mismatch([names], [expected]) is not None:
                raise ValueError(
                    f"The {description} are {tuple(names)}, but those of the pretrained model are "
                    f"{expected}. {_REMEDY}"
                )
        if options.design_column_count not in (None, len(schema.design)):
            raise ValueError(
                f"design_columns is {options.design_column_count}, but the pretrained model has "
                f"{len(schema.design)}. {_REMEDY}"
            )
        return replace(schema, allow_missing=schema.allow_missing or options.allow_missing)

    def check_task(self, task: InverseProblem) -> None:
        """Raise a `ValueError` if the rows of `task` are not those that the model reads."""
        schema = self.estimator.schema
        task.schema.check_same_names(schema)
        for description, actual, expected in (
            ("number of design columns", len(task.schema.design), len(schema.design)),
            ("censoring limits", dict(task.schema.limits), dict(schema.limits)),
        ):
            if actual != expected:
                raise ValueError(
                    f"The task differs from the pretrained model in its {description}: {actual} "
                    f"instead of {expected}. {_REMEDY}"
                )

    def report_range_change(self, new_range: TrainingRange) -> None:
        """Warn about what the model covered and `new_range` does not."""
        schema = self.estimator.schema
        old_range = self.estimator.metadata.training_range
        if losses := _list_lost_coverage(old_range, new_range, schema):
            emit_warning(
                f"The new simulations do not cover {', '.join(losses)}, as the pretrained model "
                "did. The new model is valid only for the range of its own simulations, so it "
                "rejects such sets. To keep them, simulate the old range too."
            )

    @torch.no_grad()
    def select_surrogate(
        self, task: InverseProblem | None, solves: Sequence[SimulationBatch]
    ) -> ForwardSurrogate | None:
        """Return the model's surrogate if it covers and reproduces the new `solves` of `task`."""
        if (surrogate := self.surrogate) is None:
            return None
        fingerprint = self.estimator.metadata.noise_fingerprint
        if (
            task is not None
            and task.has_likelihood
            and fingerprint is not None
            and fingerprint.matches_task(task)
            and all(_reproduces_solves(surrogate, task, batch) for batch in solves)
        ):
            return surrogate
        emit_warning(
            "The pretrained model's surrogate could not be confirmed on the new simulations, and "
            "training fitted no other, so the new model has none."
        )
        return None

    def _check_prior(self, prior: PriorLike) -> None:
        trained = self.estimator.normalizer
        if not is_same_prior(trained, Normalizer(parse_prior(prior), validate=False)):
            fingerprint = compute_fingerprint(trained.prior)
            names = self.estimator.schema.parameters
            raise ValueError(
                "This prior is not the one that the model was trained with. "
                f"{describe_prior_difference(prior, fingerprint, names)} {_REMEDY}"
            )

    def _freeze_embedding_parameters(self, template: nn.Module | None) -> None:
        if template is not None and self.embedding_net is not None:
            frozen = {
                name for name, value in template.named_parameters() if not value.requires_grad
            }
            for name, parameter in self.embedding_net.named_parameters():
                parameter.requires_grad_(name not in frozen)


def _reproduces_solves(
    surrogate: ForwardSurrogate, task: InverseProblem, solves: SimulationBatch
) -> bool:
    if not (solves.values.isfinite().all() and surrogate.covers_design(solves.designs)):
        return False
    predicted = surrogate(solves.theta, solves.designs)
    error = measure_surrogate_error(task, predicted, solves.values, solves.theta, solves.designs)
    return error.rms <= _MAX_SURROGATE_ERROR_FACTOR * surrogate.error.rms


def _list_lost_coverage(old: TrainingRange, new: TrainingRange, schema: Schema) -> list[str]:
    """Describe the row counts, designs and missing values that only `old` covers."""
    old_min, old_max = old.row_count_range
    new_min, new_max = new.row_count_range
    losses = [
        f"sets of {low} to {high} rows" if low < high else f"sets with the row count {low}"
        for low, high in (
            (old_min, min(old_max, new_min - 1)),
            (max(old_min, new_max + 1), old_max),
        )
        if low <= high
    ]
    for index, name in enumerate(schema.design):
        tolerance = _RANGE_TOLERANCE * (new.high[index] - new.low[index])
        low = old.low[index]
        high = old.high[index]
        if new.low[index] - low > tolerance:
            losses.append(f"{name!r} from {low:.4g} to {min(high, new.low[index]):.4g}")
        if high - new.high[index] > tolerance:
            losses.append(f"{name!r} from {max(low, new.high[index]):.4g} to {high:.4g}")
    for index, name in enumerate(schema.columns):
        if old.has_missing[index] and not new.has_missing[index]:
            losses.append(f"missing values of {name!r}")
    return losses
