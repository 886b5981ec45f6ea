"""The exact posterior of one set without training, directly or through a local surrogate."""

import logging
import time
from contextlib import nullcontext

import torch

from ..data.sets import Sets
from ..numerics.aliases import SetLike, StrPath
from ..numerics.errors import ConvergenceError, EmptySupportError
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..numerics.validation import check_optional_flag
from ..problem.inverse_problem import InverseProblem
from ..sampling.checked import CheckedSamples, sample_from_prior
from ..sampling.importance import ImportanceSamples
from ..sampling.reweighting import sample_by_reweighting
from ..sampling.target import Target
from ..simulation.design_solver import create_design_solver
from ..simulation.solve_cache import open_solve_cache
from ..surrogates.substitution import MIN_EXPENSIVE_SECONDS
from .arguments import parse_exact_problem
from .result import ExactPosterior, create_result
from .solver_target import SolverTarget
from .surrogate_rounds import SurrogateRounds

logger = logging.getLogger(__name__)

_MAX_SURROGATE_PARAMETERS = 64
_MAX_SURROGATE_CELLS = 10_000


@torch.no_grad()
@use_worker_threads()
def sample_posterior(
    task: InverseProblem,
    x_o: SetLike,
    num_samples: int = 2000,
    *,
    seed: int | None = None,
    surrogate: bool | None = None,
    max_solves: int = 20_000_000,
    num_workers: int = 1,
    store: StrPath | None = None,
) -> ExactPosterior:
    """Sample the exact posterior of one set, without training a network.

    A cheap model is sampled directly, by sequential Monte Carlo (SMC), with gradients where the
    model has them and they save time. For an expensive model, a few rounds of solves train a
    surrogate, which is a regression of `forward` at the design of `x_o`. SMC then runs on the
    surrogate, and about one true solve for each draw corrects the result by importance weights. If
    held-out solves or the weights show that the surrogate is inaccurate, the model is sampled
    directly instead.

    Args:
        task: A `Task` with a likelihood.
        x_o: The observed set, (N, F).
        num_samples: The number of draws.
        seed: The random seed. None uses the seed of `store`, or else the global generators.
        surrogate: Whether to try a surrogate. None tries one if a solve takes over 2 ms. None is
            tried beyond 64 parameters or 10,000 measured values.
        max_solves: The largest number of parameter vectors at which to evaluate the model.
        num_workers: The number of processes that evaluate the model; -1 starts one for each core.
        store: A directory that keeps the solves, so that the same call continues an interrupted
            run. Gradients are not stored, nor with `surrogate=None` are a cheap model's solves.

    Returns:
        The draws and the evidence, which have passed the sampler's independent checks. Their
        `method` is "surrogate" or "smc".

    Raises:
        BudgetExceededError: If `max_solves` is reached first.
        ConvergenceError: If a check still fails at the sampler's largest effort.
        FileExistsError: If `store` holds other files, or another process is using it.
        ValueError: If the task has no likelihood, or `store` is from another model or design.

    Examples:
        >>> from sbi_cfmtr import sample_posterior
        >>> result = sample_posterior(task, x_o, num_samples=500, seed=0)
        >>> result.samples.shape, result.method
        (torch.Size([500, 1]), 'smc')
    """
    if not isinstance(task, InverseProblem):
        raise TypeError(f"sample_posterior takes a Task first; got {type(task).__name__}.")
    check_optional_flag(surrogate, "surrogate")
    problem, observed, num_samples = parse_exact_problem(task, x_o, num_samples)
    design, measured = task.schema.split_rows(observed.rows.cpu())
    initial_seconds = _validate_and_time(task, observed)
    with (
        nullcontext() if store is None else open_solve_cache(store, design, seed) as cache,
        create_design_solver(
            task, design, num_workers=num_workers, initial_seconds=initial_seconds, cache=cache
        ) as solver,
    ):
        stream = RandomStream(seed if cache is None else cache.seed)
        target = SolverTarget(task, observed.rows.cpu(), solver, stream, max_solves)
        outcome = None
        if surrogate is not False and _is_within_size_limits(target.dim, measured.numel()):
            rounds = SurrogateRounds(task, observed.rows.cpu(), solver, target)
            if surrogate or solver.seconds_per_solve >= MIN_EXPENSIVE_SECONDS:
                outcome = _sample_with_surrogate(rounds, target, num_samples)
        if outcome is None:
            if surrogate is None:
                solver.skip_cache_below(MIN_EXPENSIVE_SECONDS)
            target.reset_precision()
            return create_result(target, sample_from_prior(target, num_samples), problem, "smc")
        return create_result(target, outcome[0], problem, "surrogate", outcome[1])


def _validate_and_time(task: InverseProblem, observed: Sets) -> float:
    """Check that the model can produce the measurements, and return the seconds of one solve."""
    with RandomStream(0).as_global():
        theta = task.sample_prior(1)
        start_time = time.perf_counter()
        task.log_likelihood(theta, observed)
    return time.perf_counter() - start_time


def _is_within_size_limits(parameter_count: int, cell_count: int) -> bool:
    if parameter_count <= _MAX_SURROGATE_PARAMETERS and cell_count <= _MAX_SURROGATE_CELLS:
        return True
    logger.info(
        "No surrogate is used for %d parameters and %d measured values.",
        parameter_count,
        cell_count,
    )
    return False


def _sample_with_surrogate(
    rounds: SurrogateRounds, target: Target, count: int
) -> tuple[CheckedSamples, ImportanceSamples] | None:
    try:
        approximation = rounds.learn_target()
        if approximation is None:
            return None
        return sample_by_reweighting(target, approximation, count)
    except (ConvergenceError, EmptySupportError, torch.linalg.LinAlgError) as error:
        logger.info("No surrogate is used: %s", error)
        return None
