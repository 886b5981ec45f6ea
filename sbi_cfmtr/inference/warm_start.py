"""The conditions under which a trained network can continue on new simulations."""

import torch
from torch import Tensor

from ..data.schema import Schema
from ..flow.estimator import SetFlowEstimator
from ..flow.metadata import ModelMetadata
from ..networks.column_features import ColumnFeatures
from ..networks.neighbor_features import NeighborSettings
from ..networks.user_embedding import UserEmbedding
from ..numerics.errors import emit_warning

#: The factor by which a kept scaling may stretch or compress the variation of a column.
_MAX_SCALE_FACTOR = 8


def can_keep_weights(
    estimator: SetFlowEstimator,
    metadata: ModelMetadata,
    rows: Tensor,
    neighbor_settings: NeighborSettings | None,
) -> bool:
    """Return whether `estimator` can learn from new simulations, and warn if it cannot.

    Args:
        estimator: The trained network.
        metadata: The description of the new simulations.
        rows: Examples of their rows, (total, F).
        neighbor_settings: None unless their rows depend on each other.
    """
    is_focused = metadata.target_observation is not None
    reason = _find_scaling_mismatch(estimator, rows, metadata.schema, is_focused=is_focused)
    if neighbor_settings is not None and estimator.embedding_net.neighbors is None:
        reason = "the rows of the new sets depend on each other, which it has no layers to read"
    if reason is not None:
        emit_warning(
            f"Training starts from new weights, and needs the steps of a new model. The previous "
            f"network cannot continue, because {reason}."
        )
    return reason is None


def _find_scaling_mismatch(
    estimator: SetFlowEstimator, rows: Tensor, schema: Schema, *, is_focused: bool
) -> str | None:
    """Describe the first column of `rows` that the input scaling of `estimator` cannot resolve.

    If the simulations are focused on one observation, they may vary arbitrarily little.
    """
    features = estimator.embedding_net.features
    if isinstance(features, UserEmbedding):
        if not features.loc.any() and (features.scale == 1).all():
            return None  # The user's net receives x without scaling.
        cells = (features.centering(rows.to(estimator.device)) - features.loc) / features.scale
        shift = cells.nanmean()[None]
        spread = (cells - shift).square().nanmean().sqrt()[None]
        names = ["x"]
    else:
        refitted = ColumnFeatures(rows).to(estimator.device)
        old_center, new_center = (
            module.centering.restore(module.loc[0].double()) for module in (features, refitted)
        )
        shift = (new_center - old_center) / features.scale[0]
        spread = refitted.scale[0] / features.scale[0]
        # A constant column has no variation to resolve.
        is_constant = (rows.isnan() | (rows == rows.nanmedian(0).values)).all(0).to(shift.device)
        shift = shift.masked_fill(is_constant, 0)
        spread = spread.masked_fill(is_constant, 1)
        names = [f"the column {name!r}" for name in schema.columns]
    # The features compress a value far from the center in proportion to its distance.
    resolution = spread.clamp(min=float(is_focused)) / torch.hypot(shift / 2, shift.new_ones(()))
    is_unresolved = (resolution < 1 / _MAX_SCALE_FACTOR) | (spread > _MAX_SCALE_FACTOR)
    if not is_unresolved.any():
        return None
    index = int(is_unresolved.nonzero()[0])
    return (
        f"its input scaling does not fit {names[index]}, which has moved by {shift[index]:.3g} "
        f"times its former spread, and has {spread[index]:.3g} times that spread"
    )
