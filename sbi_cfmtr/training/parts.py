"""The simulations that one call added to a dataset, and the weights of such parts."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..problem.inverse_problem import InverseProblem
from ..simulation.results import SimulationBatch


class SetPart(NamedTuple):
    """Pairs of `theta`, (B, D), and `sets`, which remain of `draw_count` draws of a round."""

    round_index: int
    draw_count: int
    theta: Tensor
    sets: Sets


class TaskPart(NamedTuple):
    """The usable `simulations` of a `task`, which remain of `draw_count` draws of a round."""

    round_index: int
    draw_count: int
    task: InverseProblem
    simulations: SimulationBatch

    @property
    def theta(self) -> Tensor:
        """The parameters, (B, D)."""
        return self.simulations.theta

    def sample_sets(self) -> SetPart:
        """Return one set with noise for each simulation, from a fixed seed."""
        simulations = self.simulations
        stream = RandomStream(0)
        with stream.as_global():
            measured = self.task.sample_measurements(
                simulations.values, simulations.theta, simulations.designs
            )
        x = torch.cat([simulations.designs, measured], -1)
        if simulations.row_counts is None:
            x = self.task.design_sampler.subsample_rows(x, stream)
        return SetPart(self.round_index, self.draw_count, self.theta, Sets.from_padded(x))


type Part = SetPart | TaskPart


class SimulationWeights(NamedTuple):
    """The importance weights of the parts of one source, on the CPU.

    Attributes:
        simulations: The weight of each simulation, (B,), with a mean of 1.
        support_points: More θ from the weighted distribution, (M, D), for emulated sets.
        support_weights: Their weights, (M,).
    """

    simulations: Tensor
    support_points: Tensor
    support_weights: Tensor
