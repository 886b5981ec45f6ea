"""The sweeps over a population and its groups, and their adaptation during the warm-up."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from .chains import TARGET_ACCEPTANCE, Chains
from .group_kernel import Archive, GroupKernel
from .proposals import PopulationProposal
from .straightening import Straightening, fit_straightening

#: A step of 1 is an independent draw. Some must remain shorter, so that a chain can leave a tail.
_MAX_STEP_SIZE = 1.3
_LOCAL_MOVES_PER_SWEEP = 2
_PRIOR_MOVE_INTERVAL = 6
#: Each kind of move other than the best one is used in this fraction of the sweeps.
_MIN_MOVE_FRACTION = 0.04
_TEST_WEIGHT = 0.3
#: A sweep with prepared proposals has less overhead.
_INDEPENDENT_SPEEDUP = 1.4
#: From this `mobility`, the proposals need no straightening.
_SUFFICIENT_MOBILITY = 0.5


class Move(IntEnum):
    """The kinds of the population's moves, by what the groups keep during them."""

    #: Their quantiles in an approximation of their posterior given the population. Where that is
    #: accurate, the population moves as if the groups were integrated out.
    CONDITIONAL = 0
    #: Their quantiles in the population, which suits groups with few data.
    NONCENTERED = 1
    #: Their values, which suits groups with many data.
    CENTERED = 2
    #: Like `CONDITIONAL`, but the population's proposals do not depend on its state. One call of
    #: the model therefore tests several of them.
    INDEPENDENT = 3
    #: Like `INDEPENDENT`, but groups with several modes are redrawn from their mixtures.
    JOINT = 4


class PopulationKernel:
    """Moves `chains`. Without adaptation, the chains are independent of each other.

    Args:
        chains: The chains.
        on_sweep: Called once for each sweep.

    Attributes:
        groups: The moves of the groups.
        mobility: The mean squared jump of the best move in one sweep, in variances of the
            population's coordinates, as of the last fit.
    """

    def __init__(self, chains: Chains, on_sweep: Callable[[], object]) -> None:
        self.groups = GroupKernel(chains)
        self.mobility = 1.0
        self._chains = chains
        self._on_sweep = on_sweep
        self._proposal = PopulationProposal(chains, None, Straightening())
        self._is_straightened = False
        self._sds = chains.z.std(0)
        self._step_sizes = [1.0] * len(Move)
        self._move_weights = torch.tensor([float(move != Move.JOINT) for move in Move])
        self._test_weights = self._move_weights.clone()
        self._jump_sums = torch.zeros(len(Move))
        self._move_counts = torch.zeros(len(Move))
        self._sweep_count = 0

    def create_unadapted(self) -> "PopulationKernel":
        """Return a new kernel for the same chains."""
        return PopulationKernel(self._chains, self._on_sweep)

    def fit(self, archive: Archive, history: Tensor, forecast: Tensor, *, is_slow: bool) -> None:
        """Fit the proposals.

        Args:
            archive: A few states of each chain.
            history: The population's coordinates in all recent sweeps, (T, C, P).
            forecast: Those points, moved to where the chains will probably be next.
            is_slow: Whether the chains may be in different modes, however far they jump.
        """
        jumps = self._jump_sums / self._move_counts.clamp(min=1e-3)
        self.mobility = float(jumps[: Move.JOINT].max())
        straightening = Straightening()
        if (self._is_straightened or self.mobility < _SUFFICIENT_MOBILITY) and history.shape[1] > 1:
            straightening = fit_straightening(history, self._chains.hierarchy.is_bounded)
        self._is_straightened = any(part is not None for part in straightening)
        if straightening.shear is not None:  # A straight extrapolation would leave the ridge.
            forecast = history
        self.groups.fit(archive, straightening, is_slow=is_slow)
        self._proposal = PopulationProposal(self._chains, forecast.flatten(0, 1), straightening)
        self._sds = archive.z.std(0)
        self._move_weights.fill_(_MIN_MOVE_FRACTION)
        is_multimodal = self.groups.has_multimodal_groups
        self._move_weights[Move.JOINT] = _TEST_WEIGHT * is_multimodal
        jumps[Move.INDEPENDENT] *= _INDEPENDENT_SPEEDUP
        self._move_weights[jumps[: Move.JOINT].argmax()] = 1 - 3 * _MIN_MOVE_FRACTION
        # The quadratics and the mixture improve, so their moves must remain under test.
        self._test_weights = self._move_weights.clone()
        self._test_weights[[Move.CONDITIONAL, Move.INDEPENDENT]] += _TEST_WEIGHT
        self._jump_sums /= 2
        self._move_counts /= 2

    def run_sweep(self, *, is_adapting: bool) -> None:
        """Move all groups once, and then the population."""
        start = self._chains.z
        move = self._select_move(self._test_weights if is_adapting else self._move_weights)
        for step in self._list_steps(move, is_adapting=is_adapting):
            step()
        if is_adapting:
            jumps = (self._chains.z - start) / (self._sds + 1e-100)
            self._jump_sums[move] += jumps.square().clamp(max=4).mean()
            self._move_counts[move] += 1

    def run_reversible_sweeps(self, count: int) -> None:
        """Run the steps of `count` sweeps forward or backward, so that the whole is reversible."""
        moves = [self._select_move(self._move_weights) for _ in range(count)]
        steps = [step for move in moves for step in self._list_steps(move, is_adapting=False)]
        is_reversed = torch.rand((), generator=self._chains.stream.generator) < 0.5
        for step in reversed(steps) if is_reversed else steps:
            step()

    def _select_move(self, weights: Tensor) -> Move:
        return Move(int(weights.multinomial(1, generator=self._chains.stream.generator)))

    def _list_steps(self, move: Move, *, is_adapting: bool) -> list[Callable[[], None]]:
        self._sweep_count += 1
        self._on_sweep()
        steps: list[Callable[[], None]] = [
            partial(self.groups.move_by_conditional, is_adapting=is_adapting),
            self.groups.move_by_mixture,
        ]
        if self._sweep_count % _PRIOR_MOVE_INTERVAL == 0:
            steps.insert(0, self.groups.move_by_prior)
        step = partial(self._move_population, move, is_adapting=is_adapting)
        return steps + [step] * (1 if move >= Move.INDEPENDENT else _LOCAL_MOVES_PER_SWEEP)

    def _move_population(self, move: Move, *, is_adapting: bool) -> None:
        chains = self._chains
        if move >= Move.INDEPENDENT:
            point, log_ratio = self._proposal.propose_independent()
        else:
            point, log_ratio, is_differential = self._proposal.propose_local(self._step_sizes[move])
        values = chains.groups.values
        if move != Move.CENTERED:
            is_conditional = move != Move.NONCENTERED
            create_reference = (
                self.groups.create_conditional if is_conditional else chains.create_group_prior
            )
            noise, log_prob = create_reference(chains.point).to_normal(values)
            count = len(log_ratio) // len(log_prob)
            noise = torch.cat([noise] * count, 1)
            values, proposed_log_prob = create_reference(point).from_normal(noise)
            group_ratios = log_prob.repeat(count, 1) - proposed_log_prob
            if move == Move.JOINT:
                values, group_ratios = self.groups.redraw_multimodal_groups(values, group_ratios)
            log_ratio = log_ratio + group_ratios.sum(1)
        has_moved = chains.update_population(point, values, log_ratio)
        if is_adapting and move < Move.INDEPENDENT:
            rate = float(has_moved[~is_differential].double().mean().nan_to_num(0.0))
            step_size = self._step_sizes[move] * math.exp(2 * (rate - TARGET_ACCEPTANCE))
            self._step_sizes[move] = min(max(step_size, 1e-8), _MAX_STEP_SIZE)
