"""`refine` for many sets: first in batches, and then separately for those that fail a check."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..data.sets import Sets
from ..monitoring.progress import create_progress_bar
from ..numerics.aliases import SetLike
from ..numerics.random import derive_seed, resolve_seed
from ..numerics.threads import use_worker_threads
from ..parallel import WorkerPool
from ..posteriors.set_posterior import SetPosterior
from ..priors import PriorRelation, compare_priors
from ..problem.inverse_problem import InverseProblem
from ..sampling.checked import MIN_DRAW_COUNT, parse_sample_count
from ..surrogates.substitution import is_expensive
from .batch_sampling import refine_batch
from .proposal_transfer import has_same_map
from .refinement import DEFAULT_MAX_SOLVES, SurrogateUse, check_surrogate_use, refine
from .result import ExactPosterior

_MIN_SET_COUNT = 8
#: Within these sizes, there are this many batches, so that workers can share them.
_BATCH_SIZE_RANGE = (32, 128)
_PREFERRED_BATCH_COUNT = 8
#: The largest product of a batch's numbers of sets, draws and parameters.
_MAX_BATCH_ELEMENTS = 1 << 21
#: Beyond this, the network's draws are too few to fit an efficient mixture.
_MAX_BATCH_PARAMETER_COUNT = 32
#: An upper bound on a batch's solves for one set, for each draw.
_MAX_BATCH_SOLVES_PER_DRAW = 100
_PROGRESS_DELAY_SECONDS = 2


@use_worker_threads()
def refine_batched(
    posterior: SetPosterior,
    task: InverseProblem,
    x: SetLike,
    num_samples: int = 2000,
    *,
    surrogate: SurrogateUse = None,
    max_solves: int = DEFAULT_MAX_SOLVES,
    seed: int | None = None,
    num_workers: int = 1,
    return_exceptions: bool = False,
    show_progress_bars: bool = True,
) -> list[ExactPosterior | Exception]:
    """Sample the exact posterior of each of B sets, with a network as the proposal.

    Up to 128 sets share each call of the model, which is much faster than a loop over `refine` if
    the model is cheap. Each set gets its own search for modes and its own checks, and one that
    fails any of them is passed to `refine`. So are all sets if there are fewer than 8, if a
    surrogate is used, if a solve takes over 2 ms, or if the task has another prior or over 32
    parameters.

    Args:
        posterior: A posterior from `FMPE_Transformer.build_posterior` or `load_posterior`.
        task: A `Task` with a likelihood.
        x: NaN-padded sets, (B, N, F); a list of (N, F) sets; or the result of `pack_sets`.
        num_samples: The number of draws for each set, and the effective sample size to reach.
        surrogate: As in `refine`.
        max_solves: As in `refine`, for each set.
        seed: The random seed. A set's draws depend on the other sets, but not on `num_workers`.
            None uses the global generators.
        num_workers: The number of processes that share the sets; -1 starts one for each core.
        return_exceptions: Whether a set's error is returned as its result, instead of raised.
        show_progress_bars: Whether to show a progress bar after two seconds.

    Returns:
        One `ExactPosterior` for each set, in order.

    Raises:
        BudgetExceededError: As in `refine`. A note on the error names the set.
        ConvergenceError: As in `refine`. A note on the error names the set.
        TypeError: If `posterior` or `task` has another type.
        ValueError: If `x` is malformed, or as in `refine`.

    Examples:
        >>> from sbi_cfmtr import refine_batched
        >>> _, x = task.get_data(8, seed=0)
        >>> results = refine_batched(posterior, task, x, num_samples=500, seed=0)
        >>> len(results), results[0].samples.shape
        (8, torch.Size([500, 1]))
    """
    if not (isinstance(posterior, SetPosterior) and isinstance(task, InverseProblem)):
        raise TypeError(
            "refine_batched takes a posterior from FMPE_Transformer, then a Task; got "
            f"{type(posterior).__name__} and {type(task).__name__}."
        )
    check_surrogate_use(surrogate)
    task.check_likelihood()
    task.schema.check_same_names(posterior.schema)
    sets = task.schema.parse_observations(x)
    posterior.training_range.check_not_single_set(sets, "refine")
    sample_count = parse_sample_count(num_samples, len(task.parameter_names))

    def refine_set(observed: Sets, seed: int, num_workers: int) -> ExactPosterior | Exception:
        try:
            return refine(
                posterior,
                task,
                observed,
                sample_count,
                surrogate=surrogate,
                max_solves=max_solves,
                seed=seed,
                num_workers=num_workers,
            )
        except (RuntimeError, ValueError) as error:
            error.add_note(f"It was raised for {observed.get_label(0)}.")
            if return_exceptions:
                return error
            raise

    is_affordable = max_solves >= _MAX_BATCH_SOLVES_PER_DRAW * max(sample_count, MIN_DRAW_COUNT)
    outcomes = refine_in_batches(
        posterior,
        task,
        sets,
        refine_set,
        sample_count=sample_count,
        surrogate=surrogate,
        seed=resolve_seed(seed),
        worker_count=num_workers,
        allows_batches=is_affordable,
        show_progress=show_progress_bars,
    )
    return [add_solves(*outcome) for outcome in outcomes]


@torch.no_grad()
def refine_in_batches[Outcome](
    posterior: SetPosterior,
    task: InverseProblem,
    sets: Sets,
    refine_set: Callable[[Sets, int, int], Outcome],
    *,
    sample_count: int,
    surrogate: SurrogateUse,
    seed: int,
    worker_count: int,
    allows_batches: bool = True,
    show_progress: bool = True,
) -> list[tuple[ExactPosterior | Outcome, int]]:
    """Return each set's result, with the number of solves that a failed batch spent on it.

    A set that no batch solves gets the result of `refine_set`. Its arguments are set i, the seed
    `seed + i`, and a worker count: the workers divide the solves of a single set, or else the sets.
    """
    observed_sets = sets.split()
    if len(sets) == 1:
        return [(refine_set(observed_sets[0], seed, worker_count), 0)]
    batches = []
    if allows_batches and _can_use_batches(posterior, task, sets, surrogate):
        batches = _create_batches(sets, sample_count * len(task.parameter_names))

    def run_job(job: list[int] | tuple[int]) -> list[Any]:
        if isinstance(job, tuple):
            return [refine_set(observed_sets[job[0]], seed + job[0], 1)]
        batch = [observed_sets[index] for index in job]
        return refine_batch(posterior, task, batch, sample_count, derive_seed(seed, job[0]))

    outcomes: dict[int, ExactPosterior | Outcome] = {}
    spent_solves = dict.fromkeys(range(len(sets)), 0)
    with (
        WorkerPool(run_job, worker_count) as pool,
        create_progress_bar(
            "Refining", len(sets), delay=_PROGRESS_DELAY_SECONDS, enabled=show_progress
        ) as progress_bar,
    ):

        def record_results(job: list[int] | tuple[int], results: list[Any]) -> None:
            for index, result in zip(job, results, strict=True):
                if isinstance(result, int):
                    spent_solves[index] = result
                else:
                    outcomes[index] = result
                    progress_bar.update()

        pool.map(batches, record_results)
        pool.map([(index,) for index in spent_solves if index not in outcomes], record_results)
    return [(outcomes[index], solve_count) for index, solve_count in spent_solves.items()]


def add_solves[Result](result: Result, solve_count: int) -> Result:
    """Return `result`, with `solve_count` more solves if it is an `ExactPosterior`."""
    if isinstance(result, ExactPosterior):
        return replace(result, num_solves=result.num_solves + solve_count)
    return result


def _can_use_batches(
    posterior: SetPosterior, task: InverseProblem, sets: Sets, surrogate: SurrogateUse
) -> bool:
    if len(sets) < _MIN_SET_COUNT or len(task.parameter_names) > _MAX_BATCH_PARAMETER_COUNT:
        return False
    source = posterior.normalizer
    is_same_prior = compare_priors(source, task.normalizer) is PriorRelation.SAME
    if surrogate == "only" or not (is_same_prior and has_same_map(source, task.normalizer)):
        return False
    if surrogate and posterior.surrogate is not None:
        return False
    design = task.schema.split_rows(sets.rows[: sets.row_counts[0]].cpu())[0]
    try:
        return not is_expensive(task, design)
    except (RuntimeError, ValueError):  # `refine` will attribute the error to its set.
        return True


def _create_batches(sets: Sets, elements_per_set: int) -> list[list[int]]:
    """Divide the indices of `sets` evenly into batches of similar row counts."""
    smallest, largest = _BATCH_SIZE_RANGE
    max_size = min(max(math.ceil(len(sets) / _PREFERRED_BATCH_COUNT), smallest), largest)
    max_size = min(max_size, _MAX_BATCH_ELEMENTS // elements_per_set)
    if max_size < 1:
        return []
    order = sets.row_counts.argsort(stable=True)
    return [batch.tolist() for batch in order.tensor_split(math.ceil(len(sets) / max_size))]
