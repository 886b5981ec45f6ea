"""The posterior estimator, which combines the set encoder, Gaussian head and velocity field."""

import copy
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import torch
from sbi.neural_nets.estimators import ConditionalVectorFieldEstimator
from torch import Tensor, nn

from ..data.schema import Schema
from ..data.sets import Sets
from ..networks.column_features import CensoredColumnFeatures
from ..networks.neighbor_features import NeighborFeatures, NeighborSettings
from ..networks.neighbor_subsets import sample_subsets
from ..networks.protocols import TrainableModel
from ..networks.set_transformer import SetTransformerEmbedding
from ..networks.stored_names import register_stored_names
from ..networks.user_embedding import UserEmbedding
from ..numerics.precision import disable_autocast
from ..numerics.random import RandomStream
from ..numerics.resolution import select_prior_dtype
from ..numerics.subspace import Projection, Subspace
from ..priors import Normalizer
from .architecture import Architecture
from .gaussian_head import GaussianHead, LeastSquaresEstimate, WarpedGaussian
from .losses import (
    compute_gaussian_loss,
    compute_head_loss,
    compute_matching_loss,
    estimate_likelihood_correction,
)
from .metadata import ModelMetadata
from .solver_selection import select_solvers
from .solvers import Solvers
from .velocity import PATH_ANGLE, Condition, VelocityField

_LEAST_SQUARES_LOSS_WEIGHT = 0.1
_CALIBRATION_POINT_COUNT = 1024
_UNCALIBRATED_SOLVERS = Solvers(sampling=8, density=8)


class _Encoding(NamedTuple):
    """The encoder's outputs for B sets. Unlike `condition.gaussian`, `gaussian` has gradients."""

    gaussian: WarpedGaussian
    condition: Condition
    least_squares_estimate: Tensor


class SetFlowEstimator(ConditionalVectorFieldEstimator, TrainableModel):
    """An estimator of p(θ | set): a flow in the whitened coordinates of a predicted Gaussian.

    The initial weights are drawn from torch's global generator.

    Args:
        normalizer: Maps θ to z, in which the prior is standard normal.
        metadata: Describes the training data.
        example_sets: Sets that determine the scale of each column.
        architecture: The layer sizes.
        features: A user's embedding net, which replaces the standardization of the columns.
        neighbor_settings: The settings of the encoder's `neighbors`, if it reads them.
        subspace: The directions of z in which the flow acts; by default all that θ depends on.
        solvers: The default solvers, until `calibrate_solver` selects others.

    Attributes:
        flow_dim: The dimension of the flow: the rank of `basis`, or the parameter count.
        basis: Those directions in float32, on the device of the weights, or None for all.
    """

    SCORE_DEFINED = False
    SDE_DEFINED = False
    MARGINALS_DEFINED = False
    net: VelocityField
    basis: Tensor | None

    def __init__(
        self,
        normalizer: Normalizer,
        metadata: ModelMetadata,
        example_sets: Sets,
        architecture: Architecture,
        *,
        features: UserEmbedding | None = None,
        neighbor_settings: NeighborSettings | None = None,
        subspace: Subspace | None = None,
        solvers: Solvers = _UNCALIBRATED_SOLVERS,
    ) -> None:
        schema = metadata.schema
        basis = subspace.basis if subspace else normalizer.free_basis
        flow_dim = len(schema.parameters) if basis is None else basis.shape[1]
        width = architecture.width
        row_width = architecture.row_width
        # The order of creation determines the initial weights for a seed, and the order of
        # assignment the layout of the optimizer state in checkpoints.
        head = GaussianHead(flow_dim, len(schema.measured), width, row_width)
        field = VelocityField(flow_dim, width, architecture.depth, row_width, head.rank)
        row_features = features or (
            CensoredColumnFeatures(example_sets.rows, schema) if schema.limits else None
        )
        neighbors = NeighborFeatures(example_sets, neighbor_settings) if neighbor_settings else None
        encoder = SetTransformerEmbedding(
            example_sets, width, row_width, architecture.row_depth, row_features, neighbors
        )
        super().__init__(
            field,
            torch.Size([len(schema.parameters)]),
            torch.Size([metadata.training_range.row_count_range[1], len(schema.columns)]),
            embedding_net=encoder,
        )
        self.head = head
        self.normalizer = normalizer
        self.least_squares = LeastSquaresEstimate(flow_dim, head.rank, row_width)
        self.metadata = metadata
        self.architecture = architecture
        self.flow_dim = flow_dim
        self.subspace = subspace
        self.solvers = solvers
        self.register_buffer("basis", None if basis is None else basis.float(), persistent=False)
        # sbi keeps the encoder under a private name, which stored files must not depend on.
        (encoder_name,) = (name for name, child in self.named_children() if child is encoder)
        register_stored_names(
            self,
            {
                encoder_name: "_embedding_net",
                "normalizer": "normaliser",
                "least_squares": "first_guess",
            },
        )
        self.to(torch.float32)  # torch's default dtype may be float64.

    @property
    def schema(self) -> Schema:
        """The names and roles of the parameters and columns."""
        return self.metadata.schema

    @property
    def origin(self) -> dict[str, Any] | None:
        """The "name" and "arguments" of the simulated task, if it has a name."""
        return self.metadata.origin

    @property
    def embedding_net(self) -> SetTransformerEmbedding:
        """The set encoder."""
        return cast(SetTransformerEmbedding, super().embedding_net)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.net.readout.device

    @property
    def projection(self) -> Projection:
        """The projection of z onto the directions in which the flow acts."""
        return Projection(self.basis)

    @property
    def theta_dtype(self) -> torch.dtype:
        """The dtype of draws: float64 if that is torch's default or the prior needs it."""
        return torch.promote_types(self._prior_dtype, torch.get_default_dtype())

    @cached_property
    def _prior_dtype(self) -> torch.dtype:
        return select_prior_dtype(self.normalizer.prior)

    def copy_with_metadata(self, metadata: ModelMetadata) -> Self:
        """Return a deep copy with another `metadata`, such as that of a further training round."""
        estimator = copy.deepcopy(self)
        estimator.metadata = metadata
        return estimator

    def to_flow_coordinates(self, z: Tensor) -> Tensor:
        """Project `z` onto the flow's directions, in float32: (..., D) -> (..., `flow_dim`)."""
        return self.projection.project(z).float()

    def encode(self, x: Tensor, *, padded: bool = False) -> Condition:
        """Encode (B, N, F) sets for any number of evaluations of the velocity field."""
        return self._encode_sets(x, RandomStream(None), padded=padded).condition

    def _encode_sets(self, x: Tensor, stream: RandomStream, *, padded: bool) -> _Encoding:
        encoder = self.embedding_net
        # A user's embedding net may draw from the global generators, as dropout does.
        with stream.as_global() if isinstance(encoder.features, UserEmbedding) else nullcontext():
            rows, row_mask = encoder.encode_rows(x, padded=padded)
        rows, estimate = self.least_squares(rows, row_mask)
        summary, rows = encoder.summarize_rows(rows, row_mask, padded=padded)
        gaussian, directions = self.head(summary, rows, row_mask)
        condition = self.net.create_condition(gaussian, directions, summary, rows)
        return _Encoding(gaussian, condition, estimate)

    def forward(self, input: Tensor, condition: Tensor, time: Tensor, **kwargs: object) -> Tensor:
        """Compute du/dt at (B, D) whitened points, given (B, N, F) sets and (B,) times."""
        encoded = self.encode(condition, padded=True)
        return PATH_ANGLE * self.net(input[:, None], time.reshape(-1, 1, 1), encoded)[:, 0]

    def ode_fn(self, input: Tensor, condition: Tensor, times: Tensor) -> Tensor:
        """Raise `NotImplementedError`: sbi's samplers would interpret whitened points as θ."""
        raise NotImplementedError(
            "This flow is defined in whitened coordinates, not in theta. Sample it through "
            "`FMPE_Transformer.build_posterior`."
        )

    def loss(self, input: Tensor, condition: Tensor, **kwargs: object) -> Tensor:
        """Compute the training loss, (B,), of (B, D) θ and NaN-padded (B, N, F) sets, for sbi."""
        z = self.to_flow_coordinates(self.normalizer.to_normal(input))
        return self.compute_training_loss(z, condition, padded=True, stream=RandomStream(None))

    @disable_autocast()
    def compute_training_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Sum the losses of the velocity field, the Gaussian and the least-squares estimate."""
        z = z.float()
        encoding = self._encode_sets(x, stream, padded=padded)
        gaussian_loss, u = compute_gaussian_loss(encoding.gaussian, z)
        return (
            compute_matching_loss(self.net, encoding.condition, u.detach(), stream)
            + compute_head_loss(gaussian_loss, u)
            + _LEAST_SQUARES_LOSS_WEIGHT * (encoding.least_squares_estimate - z).square().sum(-1)
        )

    @disable_autocast()
    def compute_validation_loss(
        self, z: Tensor, x: Tensor, *, padded: bool, stream: RandomStream
    ) -> Tensor:
        """Estimate -log q(z | x) in nats, with the field times each of `validation_scales`."""
        encoding = self._encode_sets(x, stream, padded=padded)
        gaussian_loss, u = compute_gaussian_loss(encoding.gaussian, z.float())
        corrections = estimate_likelihood_correction(
            self.net, encoding.condition, u, self.validation_scales, stream
        )
        return (gaussian_loss + corrections).T

    def augment_sets(self, x: Tensor, stream: RandomStream) -> Tensor:
        """Replace some batches by flagged subsets, if the encoder reads neighbors."""
        if self.embedding_net.neighbors is None:
            return x
        return sample_subsets(x, self.metadata.training_range.row_count_range[0], stream)

    def apply_scale(self, scale: float) -> None:
        """Multiply the velocity field by `scale`."""
        self.net.scale_output(scale)

    def list_edge_modules(self) -> list[nn.Module]:
        """List the layers whose input or output is in the space of the data or the parameters."""
        encoder = self.embedding_net
        modules = [self.net.point_layer, encoder.input_layer, self.head, self.least_squares]
        return modules if encoder.neighbors is None else [*modules, encoder.neighbors]

    def list_user_modules(self) -> list[nn.Module]:
        """List the encoder's `features`, which have parameters only if they are a user's net."""
        return [self.embedding_net.features]

    @torch.no_grad()
    @disable_autocast()
    def calibrate_solver(self, x: Tensor, *, fit: bool, stream: RandomStream) -> None:
        """Set `solvers` to the cheapest ones that are accurate on NaN-padded (B, N, F) sets.

        With `fit`, the candidates include fitted tableaus, which takes a few seconds.
        """
        noise = torch.randn(
            (len(x), max(1, _CALIBRATION_POINT_COUNT // len(x)), self.flow_dim),
            dtype=torch.float32,
            device=x.device,
            generator=stream.get_generator(x.device),
        )
        condition = self._encode_sets(x, stream, padded=True).condition
        self.solvers = select_solvers(self.net, condition, noise, stream, fit_tableaus=fit)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Replace the stored private buffers of sbi's base class by its current buffers.

        This estimator never uses them, and their names may differ between versions of sbi.
        """
        for key in list(state_dict):
            if key.startswith(f"{prefix}_") and "." not in key.removeprefix(prefix):
                del state_dict[key]
        self._save_to_state_dict(state_dict, prefix, keep_vars=False)
        super()._load_from_state_dict(state_dict, prefix, *args)
