"""The trained velocity field of encoded sets, in the form that is fastest to evaluate.

It computes the same function as `VelocityField`, with these rearrangements:

- The hidden state is reflected so that its mean becomes coordinate 0. Layer normalization is then
  a division by the norm of the other coordinates, which is applied after the next product.
- The first block's input layer is multiplied into the first layer, and the last block's output
  layer into the readout.
- Features are the outermost axis and points the innermost, so every elementwise operation runs
  over long contiguous rows.
"""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..networks.layers import GatedBlock
from ..networks.warp import compute_scaled_cdf, compute_scaled_cdf_slope
from ..numerics.precision import select_matmul_dtype
from .velocity import Condition, VelocityField, create_time_features

#: The default of `F.layer_norm`.
_LAYER_NORM_EPSILON = 1e-5


class _Block(NamedTuple):
    """The weights of a `GatedBlock` with U units, for the reflected hidden state of size H."""

    input_weight: Tensor
    gate_bias: Tensor
    value_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor


class FoldedField:
    """The velocity per radian for B sets. It is differentiable in the points and the time only.

    Points have the shape (B, M, D), and are fastest in the memory layout of `to_column_major`.

    Args:
        field: The trained network.
        condition: The B encoded sets.

    Attributes:
        gaussian: The distributions that define the whitened coordinates.
    """

    @torch.no_grad()
    def __init__(self, field: VelocityField, condition: Condition) -> None:
        self.gaussian = condition.gaussian
        set_count, width = condition.bias.shape
        self._width = width
        self._blocks = [_fold_block(cast(GatedBlock, block)) for block in field.blocks]
        self._low_precision_blocks = [
            _Block(*(weight.to(select_matmul_dtype(weight.device)) for weight in block))
            for block in self._blocks
        ]

        def fold_first_layer(weight: Tensor) -> Tensor:
            reflected = _reflect_rows(weight)
            return torch.cat([reflected, self._blocks[0].input_weight @ reflected])

        self._point_weight = fold_first_layer(field.point_layer.weight)
        self._time_weight = fold_first_layer(field.time_layer.weight)
        self._set_bias = fold_first_layer(condition.bias.T)
        identity = torch.eye(width, dtype=condition.bias.dtype, device=condition.bias.device)
        reflection = _reflect_rows(identity).expand(set_count, -1, -1)
        self._hidden_readout = condition.readout(reflection).mT.contiguous()
        self._unit_readout = self._hidden_readout @ self._blocks[-1].output_weight
        self._readout_bias = self._hidden_readout @ self._blocks[-1].output_bias

    def __call__(self, u: Tensor, t: Tensor, *, mixed_precision: bool = False) -> Tensor:
        """Evaluate the field at points `u` and a scalar time `t`.

        With `mixed_precision`, the blocks use bfloat16 if the device supports it.
        """
        blocks = self._low_precision_blocks if mixed_precision else self._blocks
        first_outputs = self._apply_first_layer(u, self.to_warped(u), t)
        hidden, linear = first_outputs.to(blocks[0].input_weight.dtype).tensor_split([self._width])
        for index, block in enumerate(blocks):
            gate, value, _ = self._normalize_inputs(block, hidden, linear)
            units = F.silu(gate, inplace=True).mul_(value)
            if index + 1 < len(blocks):
                hidden = _add_product(hidden, block.output_weight, units).add_(block.output_bias)
                linear = blocks[index + 1].input_weight @ hidden
        return (self._apply_readout(hidden.to(u), units.to(u)) + self._readout_bias).mT

    def propagate_tangents(
        self, u: Tensor, tangents: Tensor, t: Tensor, *, mixed_precision: bool
    ) -> tuple[Tensor, Tensor]:
        """Evaluate the field, and its Jacobian-vector products with (B, K, M, D) `tangents`.

        `mixed_precision` applies only to the products.
        """
        blocks = self._low_precision_blocks if mixed_precision else self._blocks
        dtype = blocks[0].input_weight.dtype
        set_count, tangent_count, point_count, _ = tangents.shape

        def unflatten_points(values: Tensor) -> Tensor:
            return values.unflatten(1, (set_count, -1, point_count)).to(dtype)

        w = self.to_warped(u)
        hidden, linear = self._apply_first_layer(u, w, t).tensor_split([self._width])
        hidden_tangents, linear_tangents = (
            self._point_weight.to(dtype) @ self._stack_input_tangents(w, tangents).to(dtype)
        ).tensor_split([self._width])
        for index, block in enumerate(self._blocks):
            gate, value, inverse_norm = self._normalize_inputs(block, hidden, linear)
            sigmoid = gate.sigmoid()
            silu = gate * sigmoid
            units = silu * value
            gate_slopes = torch.addcmul(sigmoid, silu, 1 - sigmoid) * value * inverse_norm
            value_slopes = silu * inverse_norm
            # The normalization removes a tangent's component along the hidden state.
            gate_linear, value_linear = linear.chunk(2)
            radial_slopes = torch.addcmul(gate_slopes * gate_linear, value_slopes, value_linear)
            radial_components = torch.linalg.vecdot(
                unflatten_points(hidden_tangents[1:]),
                unflatten_points(hidden[1:] * inverse_norm.square()),
                dim=0,
            )
            gate_tangents, value_tangents = unflatten_points(linear_tangents).chunk(2)
            unit_tangents = (
                (gate_tangents * unflatten_points(gate_slopes))
                .addcmul_(value_tangents, unflatten_points(value_slopes))
                .addcmul_(radial_components, unflatten_points(radial_slopes), value=-1)
                .flatten(1)
            )
            if index + 1 < len(blocks):
                hidden = _add_product(hidden, block.output_weight, units).add_(block.output_bias)
                linear = self._blocks[index + 1].input_weight @ hidden
                hidden_tangents = _add_product(
                    hidden_tangents, blocks[index].output_weight, unit_tangents
                )
                linear_tangents = blocks[index + 1].input_weight @ hidden_tangents
        velocity = self._apply_readout(hidden, units) + self._readout_bias
        derivatives = self._apply_readout(hidden_tangents, unit_tangents).to(u)
        return velocity.mT, derivatives.mT.unflatten(1, (tangent_count, point_count))

    def to_warped(self, u: Tensor) -> Tensor:
        """Compute `gaussian.to_warped` in column-major layout."""
        return torch.baddbmm(self.gaussian.mean[..., None], self.gaussian.inverse_root.mT, u.mT).mT

    def _apply_first_layer(self, u: Tensor, w: Tensor, t: Tensor) -> Tensor:
        """Return the hidden state, followed by the first block's products, (H + 2 U, B M)."""
        inputs = torch.cat([part.permute(2, 0, 1) for part in (u, w, compute_scaled_cdf(w))])
        offsets = self._set_bias + (self._time_weight @ create_time_features(t))[:, None]
        outputs = self._point_weight @ inputs.flatten(1)
        outputs.view(-1, *u.shape[:2]).add_(offsets[..., None])
        return outputs

    def _stack_input_tangents(self, w: Tensor, tangents: Tensor) -> Tensor:
        """Return the tangents of the first layer's inputs, (3 D, B K M)."""
        u_tangents = tangents.permute(0, 3, 1, 2)
        w_tangents = (self.gaussian.inverse_root.mT @ u_tangents.flatten(2)).view(u_tangents.shape)
        cdf_tangents = w_tangents * compute_scaled_cdf_slope(w.mT)[:, :, None]
        parts = (u_tangents, w_tangents, cdf_tangents)
        return torch.cat([part.transpose(0, 1) for part in parts]).flatten(1)

    def _normalize_inputs(
        self, block: _Block, hidden: Tensor, linear: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gates and the values, (U, B M), and the inverse norms of the state, (B M,)."""
        centered = hidden[1:]
        squared_norm = torch.linalg.vecdot(centered, centered, dim=0)
        inverse_norm = (squared_norm + self._width * _LAYER_NORM_EPSILON).rsqrt()
        gate_linear, value_linear = linear.chunk(2)
        gate = torch.addcmul(block.gate_bias, gate_linear, inverse_norm)
        return gate, torch.addcmul(block.value_bias, value_linear, inverse_norm), inverse_norm

    def _apply_readout(self, hidden: Tensor, units: Tensor) -> Tensor:
        """Map the last block's input, (H, B M), and its units, (U, B M), to (B, D, M)."""
        hidden, units = (
            values.unflatten(1, (len(self._hidden_readout), -1)).transpose(0, 1)
            for values in (hidden, units)
        )
        outputs = self._hidden_readout.to(hidden) @ hidden
        return outputs.baddbmm_(self._unit_readout.to(units), units)


def to_column_major(points: Tensor) -> Tensor:
    """Return (B, M, D) `points` with contiguous columns, which elementwise operations preserve."""
    return points.mT.contiguous().mT


def _add_product(state: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
    """Add `weight` @ `inputs` to `state`, in place unless autograd needs the previous value."""
    return state.addmm(weight, inputs) if state.requires_grad else state.addmm_(weight, inputs)


def _reflect_rows(matrix: Tensor) -> Tensor:
    """Multiply an (H, ...) `matrix` by the Householder reflection that maps 1 / √H to -e₀."""
    normal = matrix.new_full((len(matrix),), len(matrix) ** -0.5)
    normal[0] += 1
    return matrix.addr(normal, normal @ matrix / normal[0], alpha=-1)


def _fold_block(block: GatedBlock) -> _Block:
    input_weight = _reflect_rows(block.input_layer.weight.T).T
    input_weight = math.sqrt(input_weight.shape[1]) * input_weight.contiguous()
    input_weight[:, 0] = 0
    gate_bias, value_bias = block.input_layer.bias.detach()[:, None].chunk(2)
    output_weight = _reflect_rows(block.output_layer.weight)
    output_bias = _reflect_rows(block.output_layer.bias[:, None])
    return _Block(input_weight, gate_bias, value_bias, output_weight, output_bias)
