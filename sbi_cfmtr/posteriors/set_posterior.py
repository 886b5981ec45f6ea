"""The amortized posterior of a trained estimator, in sbi's interface."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..flow.estimator import SetFlowEstimator
from ..flow.solvers import Solver
from ..numerics.aliases import PriorLike, StrPath
from ..numerics.devices import resolve_device
from ..numerics.precision import disable_inference_mode
from ..surrogates.forward_surrogate import ForwardSurrogate
from .density_methods import DensityMethods
from .leakage import SupportMassCache
from .model_file import StoredModel, read_model, write_model
from .sampling_methods import SamplingMethods
from .set_potential import SetPotential


class SetPosterior(SamplingMethods, DensityMethods):
    """The posterior p(θ | x) for any set of rows x within the training range.

    `FMPE_Transformer.build_posterior` and `load_posterior` return it. It is one of sbi's
    `NeuralPosterior`s, so it also has `set_default_x`, `potential` and `to`.

    Args:
        estimator: The trained network, as `FMPE_Transformer.train` returns it.
        solver: A number of midpoint steps, or "adaptive" for zuko's solver with error control.
            None selects the cheapest solver that was accurate after training.
        extrapolate: Whether to accept row counts and designs outside the training range.
        surrogate: The learned forward model of the estimator's task, if there is one.

    Attributes:
        estimator: The network. `estimator.origin` has the "name" and "arguments" of its task.
        prior: The prior that the network was trained with.

    Examples:
        >>> theta = posterior.sample((100,), x=x_o, seed=0)
        >>> posterior.log_prob(theta, x=x_o).shape
        torch.Size([100])
    """

    def __init__(
        self,
        estimator: SetFlowEstimator,
        solver: Solver | None = None,
        extrapolate: bool = False,
        *,
        surrogate: ForwardSurrogate | None = None,
    ) -> None:
        # Weights that were created in inference mode cannot be used in autograd, which `map` needs.
        if estimator.net.readout.is_inference():
            with disable_inference_mode():
                estimator = copy.deepcopy(estimator)
        self.estimator = estimator.eval().requires_grad_(False)
        super().__init__(
            SetPotential(estimator, solver, extrapolate=extrapolate),
            description="It provides draws and densities for any set of measurements.",
        )
        self._support_mass_cache = SupportMassCache()
        self._surrogate = surrogate

    @property
    def surrogate(self) -> ForwardSurrogate | None:
        """The learned forward model, which maps θ and designs to predictions, (B, N, V).

        It is None unless the network was trained from a task with a `forward`, for at least 1,000
        steps, and held-out solves accepted the surrogate.
        """
        return None if self._surrogate is None else self._surrogate.to(self.compute_device)

    def save(self, filename: StrPath, *, provenance: Mapping[str, Any] | None = None) -> None:
        """Write the model to one file, atomically and without pickle.

        The default x, `solver` and `extrapolate` are not stored.

        Args:
            filename: The path of the file, for `load_posterior`.
            provenance: JSON data to store in the header. Loading ignores it.

        Raises:
            OSError: If the file cannot be written. An existing file is then unchanged.

        Examples:
            >>> posterior.save("model.safetensors")
        """
        write_model(StoredModel(self.estimator, self._surrogate), filename, provenance)

    @classmethod
    def load(
        cls, filename: StrPath, map_location: str | torch.device | None = None
    ) -> "SetPosterior":
        """Call `load_posterior`, under sbi's name.

        Args:
            filename: A file that `save` wrote.
            map_location: The device for the network; by default the CPU.

        Returns:
            The posterior.
        """
        return load_posterior(filename, device=map_location or "cpu")


@disable_inference_mode()
def load_posterior(
    path: StrPath,
    prior: PriorLike | None = None,
    *,
    embedding_net: nn.Module | None = None,
    device: str | torch.device = "cpu",
) -> SetPosterior:
    """Load a model that `SetPosterior.save` wrote. No code from the file is executed.

    Args:
        path: The model file.
        prior: The training prior. It is required only if it has a constraint or a custom class.
        embedding_net: If the model was trained with a custom embedding net, a net of the same
            architecture. Its weights are taken from the file.
        device: The device for the network.

    Returns:
        The posterior, without a default x.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is corrupt or has a newer format, if a required `prior` or
            `embedding_net` is missing, or if either differs from that of training.

    Examples:
        >>> from sbi_cfmtr import load_posterior
        >>> posterior.save("model.safetensors")
        >>> loaded = load_posterior("model.safetensors")
        >>> loaded.sample((9,), x=x_o, seed=0).equal(posterior.sample((9,), x=x_o, seed=0))
        True
    """
    estimator, surrogate = read_model(path, prior, embedding_net)
    return SetPosterior(estimator.to(resolve_device(device)), surrogate=surrogate)
