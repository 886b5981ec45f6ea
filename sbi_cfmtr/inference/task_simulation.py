"""Simulations and the informed subspace of a task, for a trainer."""

from ..numerics.random import RandomStream, derive_seed, resolve_seed, seed_globals
from ..numerics.subspace import Subspace
from ..problem.informed_subspace import compute_informed_subspace
from ..problem.inverse_problem import InverseProblem
from ..simulation.results import SimulationBatch
from ..simulation.runner import create_worker_pool, run_simulations, select_dtype
from ..simulation.validation import check_row_independence
from .proposals import ProposalDensity


def resolve_subspace(
    task: InverseProblem, subspace: Subspace | float | bool | None, seed: int | None
) -> Subspace | None:
    """Return the subspace that the `subspace` argument of `from_task` specifies."""
    if subspace is None or isinstance(subspace, Subspace):
        return subspace
    stream = RandomStream(derive_seed(resolve_seed(seed)))
    return None if subspace is False else compute_informed_subspace(task, subspace, None, stream)


def simulate_task(
    task: InverseProblem,
    simulation_count: int,
    proposal: ProposalDensity | None,
    *,
    seed: int,
    num_workers: int,
    timeout: float | None,
    device: str,
    check_rows: bool,
    show_progress: bool,
) -> SimulationBatch:
    """Solve `task` at parameters from `proposal`, or from its prior if that is None.

    The model runs on `device` if it supports any device and runs in this process. `check_rows`
    tests that the value of a row does not depend on the other rows.
    """
    with create_worker_pool(task, num_workers, timeout) as pool:
        dtype = select_dtype(task, pool)
        with seed_globals(derive_seed(seed)):
            if proposal is None:
                theta = task.sample_prior(simulation_count)
            else:
                theta = proposal.sample(simulation_count).to(dtype)
        if task.any_device and pool.is_in_process:
            theta = theta.to(device)
        simulations = run_simulations(task, theta, seed, pool, show_progress=show_progress)
        if check_rows:
            check_row_independence(task, simulations, pool)
    return simulations
