"""The network with the interface of sbi's density estimators, from which sbi builds potentials."""

import torch
from torch import Tensor

from ..flow.density import Flow
from ..flow.estimator import SetFlowEstimator
from .density import compute_flow_log_prob
from .set_potential import check_observations


class SetDensityEstimator(SetFlowEstimator):
    """A `SetFlowEstimator` that sbi's `posterior_estimator_based_potential` accepts."""

    @property
    def condition_shape(self) -> torch.Size:
        """The shape of one x: that of a user's embedding net, a vector, or the largest set."""
        schema = self.schema
        row_count = self.metadata.training_range.row_count_range[1]
        shape = (row_count, len(schema.columns)) if row_count > 1 else (len(schema.columns),)
        return torch.Size(schema.input_shape or shape)

    def log_prob(self, input: Tensor, condition: Tensor, **kwargs: object) -> Tensor:
        """Compute log q(θ | x) without leakage correction: (M, B, D), (B, ...) -> (M, B).

        Raises:
            ValueError: If the network is not valid for a set in `condition`.
        """
        sets = self.schema.parse_observations(condition)
        check_observations(self, sets, extrapolate=False)
        theta = input.reshape(-1, len(sets), input.shape[-1]).transpose(0, 1)
        return compute_flow_log_prob(Flow(self, sets.to(self.device)), theta).T
