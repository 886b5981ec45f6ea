"""`sample_posterior` for each set of a table, and the solves that its diagnostics share."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..data.sets import Sets
from ..diagnostics.data_tree import select_leading_draws
from ..exact.result import ExactPosterior
from ..exact.single_set import sample_posterior
from ..monitoring.progress import create_progress_bar
from ..numerics.random import RandomStream, derive_seed
from ..problem.predictive import Predictive
from ..simulation.design_solver import create_design_solver
from ..simulation.solve_cache import open_solve_cache
from ..tasks.task import Task
from .outcomes import (
    PROGRESS_DELAY_SECONDS,
    SetOutcome,
    capture_outcome,
    check_any_succeeded,
)

#: The number of solves that the diagnostics and the figures may add for each set.
_REPORT_SOLVE_COUNT = 400
#: The part of that number for the task's `plot`, which may solve the model for each of its draws.
PLOT_SAMPLE_COUNT = 200


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """The settings of an analysis without a network.

    Attributes:
        sample_count: The number of draws for each set.
        seed: The random seed.
        worker_count: The number of processes that solve the model.
        surrogate: Whether to try a surrogate. None decides by the duration of a solve.
        max_solve_count: The sampler's largest number of solves for each set.
        store_path: The directory that receives a solve cache for each set.
    """

    sample_count: int
    seed: int
    worker_count: int
    surrogate: bool | None
    max_solve_count: int
    store_path: Path


class SetFit(NamedTuple):
    """The posterior of one set, and the predictions of some of its draws at the set's design."""

    exact: ExactPosterior
    predictive: Predictive


def fit_sets(
    task: Task, sets: Sets, settings: FitSettings, *, calls_task_plot: bool
) -> list[SetOutcome[SetFit]]:
    """Sample set i of `sets` with the seed `settings.seed + i`.

    The sets are sampled sequentially and the workers divide each set's solves, so that only this
    process needs access to the store. `calls_task_plot` reserves solves for the task's `plot`.

    Raises:
        StaleSolveCacheError: If the store is from another model or design.
        ValueError, RemediableError: If no set can be sampled.
    """
    prediction_count = _REPORT_SOLVE_COUNT - (PLOT_SAMPLE_COUNT if calls_task_plot else 0)
    outcomes = []
    with create_progress_bar(
        "Sampling", len(sets), delay=PROGRESS_DELAY_SECONDS, enabled=len(sets) > 1
    ) as progress_bar:
        for index, observed in enumerate(sets.split()):
            fit_set = partial(_fit_set, task, observed, index, prediction_count, settings)
            outcomes.append(capture_outcome(fit_set, observed))
            progress_bar.update()
    check_any_succeeded(outcomes, "Sampling")
    return outcomes


def _fit_set(
    task: Task, observed: Sets, index: int, prediction_count: int, settings: FitSettings
) -> SetFit:
    seed = settings.seed + index
    cache_path = settings.store_path / f"set-{index}"
    exact = sample_posterior(
        task,
        observed,
        settings.sample_count,
        seed=seed,
        surrogate=settings.surrogate,
        max_solves=settings.max_solve_count,
        num_workers=settings.worker_count,
        store=cache_path,
    )
    theta = task.parse_theta(select_leading_draws(exact.samples.cpu(), prediction_count))
    design = task.schema.split_rows(exact.problem.x_o.cpu())[0]
    with (
        open_solve_cache(cache_path, design, seed) as cache,
        create_design_solver(
            task, design, num_workers=settings.worker_count, initial_seconds=0.0, cache=cache
        ) as solver,
    ):
        predictions = solver(theta)
    return SetFit(
        exact, Predictive(task, theta, design, predictions, RandomStream(derive_seed(seed)))
    )
