"""The adapter from a user's noise function to an observation model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributions import Distribution

from .base import ObservationModel

#: Maps predictions, (B, N, V), θ, (B, D), and optionally the design, (B, N, E), to the
#: distribution of the (B, N, V) measurements, with independent cells.
type NoiseFunction = Callable[..., Distribution]


@dataclass(frozen=True)
class CallableModel(ObservationModel):
    """The adapter for a user's function `(prediction, theta[, design]) -> Distribution`."""

    function: NoiseFunction
    takes_design: bool

    def __call__(
        self, prediction: Tensor, theta: Tensor, design: Tensor | None = None
    ) -> Distribution:
        if not self.takes_design:
            return self.function(prediction, theta)
        if design is None:
            raise ValueError("The noise function takes three arguments. Pass `design`.")
        batched_design = design.to(prediction).expand(len(prediction), -1, -1)
        return self.function(prediction, theta, batched_design)

    @property
    def name(self) -> str:
        """A description in place of the class name."""
        return "the noise function"

    @property
    def reads_design(self) -> bool:
        """Whether the function takes three arguments."""
        return self.takes_design


def to_observation_model(noise: NoiseFunction) -> ObservationModel:
    """Return `noise` if it is an `ObservationModel`, and otherwise its adapter.

    Raises:
        TypeError: If `noise` is a class, or is not callable.
    """
    if isinstance(noise, type) or not callable(noise):
        raise TypeError(f"noise must be a noise model such as GaussianNoise(0.1); got {noise!r}.")
    takes_design = _takes_design(noise)
    if isinstance(noise, ObservationModel) and takes_design:
        return noise
    return CallableModel(noise, takes_design)


def _takes_design(function: NoiseFunction) -> bool:
    """Return whether a third positional parameter has no default, or is named `design`."""
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except ValueError:  # A compiled function may have no signature.
        return False
    return any(
        parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and (parameter.default is parameter.empty or parameter.name == "design")
        for parameter in list(signature.parameters.values())[2:3]
    )
