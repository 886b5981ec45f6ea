"""A trained flow as an importance proposal."""

import torch
from torch import Tensor

from ..flow.density import Flow
from ..numerics.random import RandomStream

_MAX_DOUBLING_COUNT = 3
#: The largest fraction of draws at which the solver's map may have no valid density.
_MAX_INVALID_FRACTION = 1e-3


class FlowProposal:
    """The flow of one set, whose solver is refined until its map is nearly injective."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._doubling_count = 0

    def sample_and_log_prob(self, count: int, stream: RandomStream) -> tuple[Tensor, Tensor]:
        """Draw float64 points z, (count, D), with their log density, which is NaN if invalid."""
        z, log_prob = self._sample_with_current_solver(count, stream)
        while (
            self._doubling_count < _MAX_DOUBLING_COUNT
            and log_prob.isnan().double().mean() > _MAX_INVALID_FRACTION
        ):
            self._flow = self._flow.with_doubled_steps()
            self._doubling_count += 1
            z, log_prob = self._sample_with_current_solver(count, stream)
        return z, log_prob

    def _sample_with_current_solver(
        self, count: int, stream: RandomStream
    ) -> tuple[Tensor, Tensor]:
        estimator = self._flow.estimator
        noise = torch.randn(
            (1, count, len(estimator.schema.parameters)),
            dtype=torch.float32,
            device=estimator.device,
            generator=stream.get_generator(estimator.device),
        )
        z, log_prob = self._flow.sample_and_log_prob(noise)
        return z[0].double(), log_prob[0].double()
