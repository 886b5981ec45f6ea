"""The set transformer: a permutation-invariant encoder of any number of rows."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.parsing import parse_sets, unpack_sets
from ..data.sets import sort_rows
from ..numerics.aliases import SetLike
from ..numerics.precision import create_autocast_context
from .column_features import ColumnFeatures
from .neighbor_features import NeighborFeatures
from .stored_names import register_stored_names
from .user_embedding import UserEmbedding

#: Centers the logarithm of a set's row count, which is an input feature.
_LOG_ROW_COUNT_OFFSET = 1.5
#: The attention score of padding. With -inf, the softmax of a set without rows would be NaN.
_PADDING_SCORE = -1e30


class _AttentionBlock(nn.Module):
    """Attention through learned queries, then a feed-forward layer.

    Each channel is an attention head with one learned query. Each row receives the outputs of the
    heads through a gate that depends on that row. The cost is linear in the row count.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_input = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.feedforward_input = nn.Linear(width, 2 * width)
        self.feedforward_output = nn.Linear(2 * width, width)
        register_stored_names(
            self,
            {
                "attention_input": "attend",
                "attention_output": "mix",
                "feedforward_input": "expand",
                "feedforward_output": "contract",
            },
        )

    def forward(self, hidden: Tensor, is_padding: Tensor | None) -> Tensor:
        set_count, row_count, width = hidden.shape
        rows = hidden.flatten(0, 1)  # The linear layers then add no views to the graph.
        projections = self.attention_input(F.layer_norm(rows, (width,)))
        gate, score, value = projections.view(set_count, row_count, 3 * width).chunk(3, -1)
        head_outputs = value
        if row_count > 1:
            if is_padding is not None:
                score = score.masked_fill(is_padding, _PADDING_SCORE)
            head_outputs = (score.softmax(1) * value).sum(1, keepdim=True)
        rows = self.attention_output((gate * head_outputs).flatten(0, 1)).to(rows).add_(rows)
        activations = F.gelu(self.feedforward_input(F.layer_norm(rows, (width,))))
        return self.feedforward_output(activations).to(rows).add_(rows).view(hidden.shape)


class SetTransformerEmbedding(nn.Module):
    """An embedding net for sets of rows, which also works in sbi's own trainers.

    The output depends on neither the order of the rows nor the padding. In one of sbi's trainers,
    disable the z-scoring of x, which would scale each row position differently.

    Args:
        x: Simulated sets, which determine the scale of each column: NaN-padded, (B, N, F), or a
            list of (N, F) arrays.
        output_dim: The size of a set's summary.
        width: The size of a row's hidden state.
        depth: The number of attention blocks.
        features: Replaces the standardization of the columns. It is a module that maps
            (B, N, F) to (B, N, `features.width`).
        neighbors: Features of each row's neighbors in the design. `FMPE_Transformer` creates them
            if the rows depend on each other.

    Raises:
        ValueError: If `x` is empty, or is not a collection of sets.

    Examples:
        >>> import torch
        >>> from sbi_cfmtr import SetTransformerEmbedding
        >>> x = torch.randn(10, 5, 3)
        >>> embedding = SetTransformerEmbedding(x, output_dim=16).eval()
        >>> embedding(x).shape
        torch.Size([10, 16])
        >>> torch.equal(embedding(x.flip(1)), embedding(x))
        True
    """

    #: If True, sbi's posteriors accept NaN in an observation.
    accepts_nan_input = True

    def __init__(
        self,
        x: SetLike,
        output_dim: int = 64,
        width: int = 64,
        depth: int = 2,
        features: ColumnFeatures | UserEmbedding | None = None,
        neighbors: NeighborFeatures | None = None,
    ) -> None:
        super().__init__()
        rows = parse_sets(x).rows
        self.column_count = rows.shape[1]
        self.features = ColumnFeatures(rows) if features is None else features
        self.neighbors = neighbors
        neighbor_width = 0 if neighbors is None else neighbors.width
        self.input_layer = nn.Linear(self.features.width + 1 + neighbor_width, 2 * width)
        self.hidden_layer = nn.Linear(2 * width, width)
        self.blocks = nn.ModuleList(_AttentionBlock(width) for _ in range(depth))
        self.pooling_layer = nn.Linear(width, output_dim)
        self.summary_layers = nn.Sequential(
            nn.Linear(output_dim + 1, output_dim), nn.GELU(), nn.Linear(output_dim, output_dim)
        )
        register_stored_names(
            self,
            {
                "input_layer": "read",
                "hidden_layer": "narrow",
                "pooling_layer": "pool",
                "summary_layers": "summarise",
            },
        )
        self.to(torch.float32)  # torch's default dtype may be float64.

    def forward(self, x: Tensor) -> Tensor:
        """Compute the summary of each set.

        Args:
            x: NaN-padded sets, (B, N, F); sets of one row, (B, F); or the result of `pack_sets`.

        Returns:
            The summaries, (B, `output_dim`).

        Raises:
            ValueError: If `x` has another shape.
        """
        x = unpack_sets(x, self.column_count)
        if x.ndim not in (2, 3) or x.shape[-1] != self.column_count:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but must be (sets, rows, {self.column_count})."
            )
        hidden, row_mask = self.encode_rows(x if x.ndim == 3 else x[:, None], padded=True)
        return self.summarize_rows(hidden, row_mask, padded=True)[0]

    def encode_rows(self, x: Tensor, *, padded: bool) -> tuple[Tensor, Tensor]:
        """Apply the input layers and the first attention block.

        Args:
            x: Sets, (B, N, F), or in training the result of `sample_subsets`.
            padded: Whether `x` may contain padding rows of NaN. False skips the masking.

        Returns:
            The hidden states, (B, N, `width`), and a mask that is False for padding, (B, N, 1).
        """
        is_subset = self.training and x.shape[-1] == self.column_count + 1
        if self.neighbors is not None:
            x = self.neighbors.sort_rows(x[..., :-1] if is_subset else x)
        elif not self.training:
            x = sort_rows(x)  # Makes the rounding errors independent of the row order.
        row_mask = ~x.isnan().all(-1, keepdim=True)
        count_feature = _count_rows(row_mask).log() - _LOG_ROW_COUNT_OFFSET
        inputs = [self.features(x), count_feature[:, None].expand(-1, x.shape[1], 1)]
        if self.neighbors is not None:
            inputs.append(self.neighbors(x, is_subset=is_subset))
        hidden = F.gelu(self.input_layer(torch.cat(inputs, -1)))
        with create_autocast_context(x.device, enabled=self.training):
            hidden = self.hidden_layer(hidden).float()  # The residual sums are in float32.
            for block in islice(self.blocks, 1):
                hidden = block(hidden, ~row_mask if padded else None)
        return hidden, row_mask

    def summarize_rows(
        self, hidden: Tensor, row_mask: Tensor, *, padded: bool
    ) -> tuple[Tensor, Tensor]:
        """Apply the remaining attention blocks, and pool over the rows.

        Args:
            hidden: The hidden states after `encode_rows`, (B, N, `width`).
            row_mask: The mask from `encode_rows`, (B, N, 1).
            padded: Whether `row_mask` may contain False.

        Returns:
            The summaries, (B, `output_dim`), and the final hidden states, (B, N, `width`).
        """
        with create_autocast_context(hidden.device, enabled=self.training):
            for block in islice(self.blocks, 1, None):
                hidden = block(hidden, ~row_mask if padded else None)
            row_outputs = F.gelu(self.pooling_layer(hidden)).float()
        row_counts = _count_rows(row_mask)
        pooled = (row_outputs * row_mask if padded else row_outputs).sum(1) / row_counts
        count_feature = row_counts.log() - _LOG_ROW_COUNT_OFFSET
        return pooled + self.summary_layers(torch.cat([pooled, count_feature], -1)), hidden


def _count_rows(row_mask: Tensor) -> Tensor:
    return row_mask.sum(1).clamp(min=1).float()
