"""The interface between a model and the training loop."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..numerics.random import RandomStream

#: Factors on a model's residual network. On few simulations the residual overfits before the
#: baseline that it corrects does, so validation may select a factor below 1.
VALIDATION_SCALES = (1.0, 0.7, 0.4, 0.0)


class TrainableModel(nn.Module, ABC):
    """A model of normalized parameters z and sets x that the training loop can fit.

    Checkpoints store its `state_dict`, and index the optimizer state by the order of its
    `parameters`. See `register_stored_names` for renaming an attribute.

    Attributes:
        weight_decay_factor: The factor on the default weight decay.
        validation_scales: The factors on the residual network that validation compares.
    """

    weight_decay_factor: ClassVar[float] = 1.0
    validation_scales: ClassVar[tuple[float, ...]] = VALIDATION_SCALES

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device of the weights."""

    @abstractmethod
    def compute_training_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Compute the loss of each simulation, (B,).

        Args:
            z: Normalized parameters, (B, D).
            x: Their sets, (B, N, F).
            padded: Whether `x` may contain padding rows of NaN.
            stream: The source of all random numbers.
        """

    @abstractmethod
    def compute_validation_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Compute the loss in nats at each of the K `validation_scales`, (B, K).

        The arguments are those of `compute_training_loss`.
        """

    @abstractmethod
    def apply_scale(self, scale: float) -> None:
        """Multiply the residual network by the `scale` that validation selected."""

    @abstractmethod
    def list_edge_modules(self) -> list[nn.Module]:
        """List the input and output layers, whose matrices are optimized by SOAP, not Muon."""

    def augment_sets(self, x: Tensor, stream: RandomStream) -> Tensor:
        """Return the input of `compute_training_loss` for the (B, N, F) sets of a batch."""
        return x

    def list_user_modules(self) -> list[nn.Module]:
        """List the modules of unknown structure, whose parameters are all optimized by AdamW."""
        return []
