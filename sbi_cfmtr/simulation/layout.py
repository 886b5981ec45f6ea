"""The rows at which each training simulation is evaluated.

Selecting rows from a larger solve yields many sets for the cost of one. That is valid for a
`forward`. A `simulator` is called at each set's row count and design, unless probes show that,
given its random numbers, a row's value does not depend on the other rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.random import RandomStream
from ..problem.design_patterns import DISTINCT_PATTERNS, select_random, select_replicates
from ..problem.inverse_problem import InverseProblem
from .generators import seed_all_generators
from .jobs import Outcome, SimulationPool, create_probe, run_probes
from .model_comparison import compute_tolerance
from .results import SimulationBatch

_SELECTION_PROBE_COUNT = 32
_SELECTION_RELATIVE_TOLERANCE = 1e-5
#: The number of probes whose output must vary between rows. A constant output, such as that of an
#: epidemic that never starts, equals its subsets for any simulator.
_MIN_INFORMATIVE_PROBE_COUNT = 6
_REPLICATE_PROBE_COUNT = 3
_SEED_PROBE_THETA_COUNT = 4
_SEED_PROBE_RELATIVE_TOLERANCE = 1e-3
#: If two equal inputs have different outputs, a random simulator returns that same pair for this
#: many seeds with probability below 2 ** -23.
_SEED_PROBE_COUNT = 24


@dataclass(frozen=True)
class RowLayout:
    """How the designs of training simulations are sampled.

    Attributes:
        pool_size: The row count of a pool, or None if each simulation is one complete set.
        has_replicates: Whether a complete set may repeat a design row.
    """

    pool_size: int | None
    has_replicates: bool = False

    def sample_designs(
        self, task: InverseProblem, theta: Tensor, group_count: int, stream: RandomStream
    ) -> SimulationBatch:
        """Return unsolved simulations at `theta`, with up to `group_count` different row counts."""
        if self.pool_size is not None:
            with stream.as_global():
                designs = task.sample_design(len(theta), self.pool_size)
            return SimulationBatch.create_unsolved(theta, designs)
        designs, row_counts = task.design_sampler.sample_training_sets(
            len(theta), group_count, stream, replicates=self.has_replicates
        )
        return SimulationBatch.create_unsolved(theta, designs, row_counts.to(theta.device))


def select_layout(task: InverseProblem, pool: SimulationPool) -> RowLayout:
    """Select the layout of a task. For a `simulator` this takes about 10 to 75 solves.

    Raises:
        ValueError: If the simulator draws the same random numbers in every call.
    """
    if task.has_likelihood:
        return RowLayout(task.pool_size)
    _check_seed_dependence(task, pool)
    if can_select_rows(task, pool, task.pool_size):
        return RowLayout(task.pool_size)
    return RowLayout(None, has_replicates=_accepts_replicates(task, pool))


def can_select_rows(task: InverseProblem, pool: SimulationPool, pool_size: int) -> bool:
    """Test whether, under one seed, a set has the values that its rows have in a pool.

    The probes span the patterns and the row counts. The result is False if any differs or fails.
    """
    sampler = task.design_sampler
    min_row_count, max_row_count = task.num_rows
    if not len(sampler.varying_columns) or pool_size == min_row_count:
        return False
    patterns = (select_random, *DISTINCT_PATTERNS)
    row_counts = [min_row_count, min(min_row_count + 1, max_row_count), max_row_count]
    row_counts += map(sampler.get_row_count, range(_SELECTION_PROBE_COUNT - len(row_counts)))
    selections = []
    jobs = []
    with seed_all_generators(0, task) as stream:
        for index, row_count in enumerate(row_counts):
            theta, designs = _sample_inputs(task, pool_size)
            pattern = patterns[index % len(patterns)]
            rows = sampler.select_rows(designs, pattern, row_count, stream)[0]
            selections.append(rows)
            for probe_designs in (designs, designs[:, rows]):
                batch = SimulationBatch.create_unsolved(theta, probe_designs)
                jobs.append(create_probe(task, batch, seed=index))
    informative_count = 0
    # Most simulators that fail this test fail its first probe, so the probes run in stages.
    for start, stop in [(0, 1), (1, 4), (4, len(selections))]:
        outcomes = run_probes(pool, jobs[2 * start : 2 * stop])
        for rows, pool_values, subset_outcome in zip(
            selections[start:stop], outcomes[::2], outcomes[1::2], strict=True
        ):
            if not isinstance(pool_values, Tensor):
                return False
            if not _is_close(pool_values[:, rows], subset_outcome, _SELECTION_RELATIVE_TOLERANCE):
                return False
            informative_count += bool((pool_values.diff(dim=1).abs() > 0).any())
    return informative_count >= _MIN_INFORMATIVE_PROBE_COUNT


def _accepts_replicates(task: InverseProblem, pool: SimulationPool) -> bool:
    """Test whether the simulator can evaluate a design row twice; some ODE solvers cannot."""
    sampler = task.design_sampler
    row_count = task.num_rows[1]
    if row_count == 1 or not len(sampler.varying_columns):
        return False
    for seed in range(_REPLICATE_PROBE_COUNT):
        with seed_all_generators(seed, task) as stream:
            theta, designs = _sample_inputs(task, row_count)
            rows = sampler.select_rows(designs, select_replicates, row_count, stream)[0]
        values = _run_probe(task, pool, theta, designs[:, rows], seed)
        if isinstance(values, Tensor) and values.isfinite().all():
            return True
    return False


def _check_seed_dependence(task: InverseProblem, pool: SimulationPool) -> None:
    """Raise a `ValueError` if the output differs between equal inputs, but not between seeds."""
    for index in range(_SEED_PROBE_THETA_COUNT):
        with seed_all_generators(index, task):
            inputs = _sample_inputs(task, task.num_rows[1])
        theta, designs = (tensor.repeat_interleave(2, 0) for tensor in inputs)
        values = _run_probe(task, pool, theta, designs, 0)
        if not isinstance(values, Tensor):
            return
        tolerance = compute_tolerance(values, _SEED_PROBE_RELATIVE_TOLERANCE)
        if not ((values[0] - values[1]).abs() > tolerance).any():
            continue
        for seed in range(1, _SEED_PROBE_COUNT):
            if not _is_close(values, _run_probe(task, pool, theta, designs, seed), 0):
                return
        raise ValueError(
            "`simulator` draws the same random numbers in every call, so its simulations are not "
            "independent. Do not set a fixed seed inside it: create the generator once outside "
            "it, or without a seed."
        )


def _sample_inputs(task: InverseProblem, row_count: int) -> tuple[Tensor, Tensor]:
    theta = task.sample_prior(1).cpu()
    return theta, task.sample_design(1, row_count).to(theta)


def _run_probe(
    task: InverseProblem, pool: SimulationPool, theta: Tensor, designs: Tensor, seed: int
) -> Outcome:
    batch = SimulationBatch.create_unsolved(theta, designs)
    (outcome,) = run_probes(pool, [create_probe(task, batch, seed)])
    return outcome


def _is_close(values: Tensor, outcome: Outcome, relative_tolerance: float) -> bool:
    if not (isinstance(outcome, Tensor) and outcome.shape == values.shape):
        return False
    if values.dtype == torch.float64:  # Such values may have a large offset.
        relative_tolerance **= 2
    return torch.allclose(values, outcome, rtol=relative_tolerance, atol=0, equal_nan=True)
