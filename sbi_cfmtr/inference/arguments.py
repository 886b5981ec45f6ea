"""Validation of the trainer's arguments, including those for compatibility with sbi."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch.distributions import Distribution

from ..numerics.aliases import PriorLike
from ..numerics.errors import SubspaceRequiredError, emit_warning
from ..numerics.subspace import Subspace
from ..priors import (
    MAX_PARAMETERS,
    compute_fingerprint,
    describe_prior_difference,
    matches_fingerprint,
)
from ..sbi_compat.posteriors import VectorFieldPosteriorParameters

#: Arguments of sbi's `FMPE.train`, and of the atomic loss of `NPE.train`, that have no effect.
IGNORED_TRAIN_ARGUMENTS = frozenset(
    {"dataloader_kwargs", "ema_loss_decay", "validation_times", "validation_times_nugget"}
    | {"num_atoms", "use_combined_loss"}
)
#: Fields of sbi's posterior parameters that cause a warning. The other fields request bounded
#: memory and draws in the prior's support, which are always guaranteed.
_IGNORED_POSTERIOR_PARAMETERS = ("iid_method", "iid_params", "neural_ode_kwargs")


def convert_numpy_scalar[T](value: T) -> T:
    """Convert a NumPy scalar to the Python number that a checkpoint restores; keep other values."""
    return value.item() if isinstance(value, np.generic) else value


def check_subspace(subspace: object, parameter_count: int) -> None:
    """Raise a ValueError if `subspace` does not match the prior, or is None but required."""
    if subspace is None:
        if parameter_count > MAX_PARAMETERS:
            raise SubspaceRequiredError(
                f"The prior has {parameter_count} parameters; the limit is {MAX_PARAMETERS}."
            )
    elif not (isinstance(subspace, Subspace) and len(subspace.basis) == parameter_count):
        raise ValueError(
            f"`subspace` must be a Subspace of the prior's {parameter_count} parameters. Use "
            "`from_task` to compute it."
        )


def check_same_prior(
    prior: PriorLike, training_prior: Distribution, parameter_names: Sequence[str]
) -> None:
    """Raise a ValueError if `prior` differs from `training_prior`."""
    fingerprint = compute_fingerprint(training_prior)
    if not matches_fingerprint(prior, fingerprint):
        difference = describe_prior_difference(prior, fingerprint, parameter_names)
        raise ValueError(
            f"`prior` is not the prior that the network was trained on. {difference} The network "
            "contains its prior, so omit `prior`."
        )


def check_sbi_train_arguments(calibration_kernel: object, extra_names: Collection[str]) -> None:
    """Raise for unknown or unsupported arguments of `train`, and warn about ignored ones."""
    if unknown_names := set(extra_names) - IGNORED_TRAIN_ARGUMENTS:
        raise TypeError(f"train() got unexpected arguments: {sorted(unknown_names)}.")
    if calibration_kernel is not None:
        raise NotImplementedError("`calibration_kernel` is not supported; remove it.")
    if extra_names:
        emit_warning(f"{sorted(extra_names)} have no effect on FMPE_Transformer.")


def check_cuda_graph(device: str, *, distributed: bool, has_embedding_net: bool) -> None:
    """Raise a ValueError if the training step cannot be captured as a CUDA graph."""
    if distributed or has_embedding_net:
        raise ValueError(
            "cuda_graph=True supports neither distributed=True nor an embedding net in "
            "`vf_estimator`."
        )
    if not device.startswith("cuda"):
        raise ValueError(f"cuda_graph=True needs a CUDA device; got device={device!r}.")


def check_posterior_parameters(parameters: object, legacy_fields: dict[str, Any] | None) -> None:
    """Validate sbi's settings of a posterior, and warn about those that are ignored."""
    if parameters is None:
        parameters = VectorFieldPosteriorParameters(**legacy_fields or {})
    elif legacy_fields:
        raise ValueError(
            "Pass `posterior_parameters` or `vectorfield_sampling_parameters`, but not both."
        )
    if not isinstance(parameters, VectorFieldPosteriorParameters):
        raise TypeError(
            "posterior_parameters must be VectorFieldPosteriorParameters; got "
            f"{type(parameters).__name__}."
        )
    defaults = VectorFieldPosteriorParameters()
    ignored_names = [
        name
        for name in _IGNORED_POSTERIOR_PARAMETERS
        if getattr(parameters, name) != getattr(defaults, name)
    ]
    if ignored_names:
        emit_warning(
            f"{ignored_names} have no effect on FMPE_Transformer, which treats i.i.d. trials as "
            "one set. Use `solver=` to choose the ODE solver."
        )
