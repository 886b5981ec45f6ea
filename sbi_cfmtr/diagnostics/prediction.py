"""The posterior predictive distribution at new designs."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.names import find_name_mismatch
from ..data.sets import Sets
from ..forecasting.forecast import check_forecast_design, sample_forecast
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.errors import emit_warning
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..numerics.validation import parse_count
from ..population.design_rows import resolve_groups
from ..population.new_groups import Covariates
from ..population.result import PopulationPosterior
from ..posteriors.base import PosteriorResult, SingleSetResult
from ..problem.inverse_problem import InverseProblem
from ..problem.measurements import check_measurement_support
from ..problem.new_designs import parse_new_designs
from ..problem.observed_problem import ObservedProblem
from ..problem.predictive import Predictive
from ..sampling.checked import MAX_DRAW_ELEMENTS
from ..sbi_compat.posteriors import NeuralPosterior
from ..simulation.design_solver import create_design_solver
from ..surrogates.substitution import get_surrogate
from .draws import collect_draws


@torch.no_grad()
@use_worker_threads()
def predict(
    result: PosteriorResult | NeuralPosterior | PopulationPosterior,
    design: ArrayLike,
    noise: bool = False,
    *,
    task: InverseProblem | None = None,
    x_o: SetLike | None = None,
    group: Hashable | None = None,
    covariates: Covariates | None = None,
    num_samples: int = 2000,
    num_simulations: int | None = None,
    seed: int | None = None,
    num_workers: int = 1,
) -> Tensor:
    """Predict the model's output, or new measurements, at a design for each posterior draw.

    All rows of a draw share its parameters, so a sum or a difference of rows has the correct
    uncertainty. Each draw costs one solve for each distinct value of the constant design columns.

    For a task with a stochastic `simulator`, the predictions are new measurements, conditional on
    the observed rows. That distribution is learned from simulations at the posterior's draws.

    Args:
        result: A result of `sample_posterior`, `refine`, `sample_reference`, `transport.fit` or
            `fit_population`, a `SetPosterior`, or a posterior of sbi.
        design: The rows to predict: a DataFrame, whose columns are matched by name, an (N, E)
            array, or an (N,) array for one column. The task's `constant_design` columns may be
            omitted or NaN, and then have the values of the observed set.
        noise: Whether to return new measurements instead of the noise-free output of `forward`.
            It has no effect on a stochastic `simulator`, which has only measurements.
        task: The `Task` that computes the predictions. A network needs it. For a result it is by
            default the result's own, and may be another with the same parameters.
        x_o: The observed set, (N, F), for a network; by default its `default_x`.
        group: For a population, the label of the fitted group to predict.
        covariates: For a population, the covariates of a new group to predict instead, by name.
            It is `{}` if the population has none. Without either argument, the group column of
            `design` names fitted groups, or each combination of its covariates is a new group.
        num_samples: The number of draws from a network or a map. It has no effect on exact draws
            and particles, whose predictions are in the order of `result.samples`.
        num_simulations: For a stochastic `simulator`, the largest number of simulations. It must
            be at least 1,000, and 2 for each draw. The default is 20 for each draw, limited to the
            range from 10,000 to 50,000.
        seed: The random seed. None uses the global generators.
        num_workers: The number of processes that evaluate the model; -1 starts one for each core.

    Returns:
        The predictions, (draws, N, V), on the CPU. Cells in which the model fails are NaN, and a
        warning gives the number of such draws.

    Raises:
        TypeError: If `result` is not a posterior, or `noise` is not a boolean.
        ValueError: If there is no task, if `design` is invalid, or if `result` is from
            `refine(surrogate="only")` and its surrogate was not trained at `design`. For a
            population, also if the arguments and `design` select no group, an unknown one, or
            contradict each other. For a stochastic `simulator`, also if the observed set
            lies outside the simulations, or if the forecast is miscalibrated on held-out ones.

    Examples:
        >>> from sbi_cfmtr import predict, sample_posterior
        >>> result = sample_posterior(task, x_o, num_samples=500, seed=0)
        >>> predict(result, [0.0, 0.5, 1.0]).shape
        torch.Size([500, 3, 1])
        >>> predict(posterior, [0.5], noise=True, task=task, x_o=x_o, num_samples=100).shape
        torch.Size([100, 1, 1])
    """
    if not isinstance(noise, bool):
        raise TypeError(f"noise must be True or False; got {type(noise).__name__}.")
    if not isinstance(task, InverseProblem | None):
        raise TypeError(f"task must be a Task; got {type(task).__name__}.")
    if task is not None and isinstance(result, SingleSetResult):
        _check_same_parameters(task, result.problem.schema.parameters)
    sample_count = parse_count(num_samples, "num_samples", 1, MAX_DRAW_ELEMENTS)
    stream = RandomStream(seed)
    if isinstance(result, PopulationPosterior):
        if x_o is not None:
            raise ValueError(
                "A population takes no x_o. To predict a new group from its rows, pass the result "
                "of `sample_posterior(result.create_task(covariates), x_o)`."
            )
        parts = resolve_groups(design, result.population, result.study, group, covariates)
        if isinstance(design, pd.DataFrame) and len(parts) > 1:
            check_prediction_size(len(result.samples), len(design), result.population.task)
            predictions = [
                predict(
                    result,
                    design.iloc[part.row_indices],
                    noise,
                    task=task,
                    num_simulations=num_simulations,
                    seed=stream.sample_seed(),
                    num_workers=num_workers,
                )
                for part in parts
            ]
            order = np.concatenate([part.row_indices for part in parts]).argsort()
            return torch.cat(predictions, 1)[:, order]
        _, group, covariates = parts[0]
        theta, problem = _collect_group_draws(result, group, covariates, task, stream)
    elif group is not None or covariates is not None:
        raise TypeError(
            f"group and covariates need a result of fit_population; got {type(result).__name__}."
        )
    else:
        theta, problem = collect_draws(result, x_o, task, sample_count, stream)
    if problem.task is None:
        raise ValueError("predict needs the model, which this posterior lacks. Pass `task`.")
    if num_simulations is not None and problem.task.has_likelihood:
        raise ValueError("num_simulations applies only to a task with a stochastic `simulator`.")
    theta = theta.flatten(0, -2)
    rows = parse_prediction_design(design, problem.task, problem.x_o, "design")
    check_prediction_size(len(theta), len(rows), problem.task)
    predictive = compute_predictions(
        problem.task, theta, problem.x_o, rows, stream, num_workers, num_simulations
    )
    if failure_count := count_failed_draws(predictive.values):
        emit_warning(
            f"The model failed for {failure_count:,} of {len(theta):,} draws at this design. Those "
            "predictions are NaN, and statistics of the others may be biased."
        )
    return predictive.sample() if noise else predictive.values


def _collect_group_draws(
    result: PopulationPosterior,
    group: Hashable | None,
    covariates: Covariates | None,
    task: InverseProblem | None,
    stream: RandomStream,
) -> tuple[Tensor, ObservedProblem]:
    """Return the draws of a fitted or a new group, (S, D), and its problem."""
    population = result.population
    task = task or population.task
    _check_same_parameters(task, population.task.parameter_names)
    sets = result.study.sets
    if group is None:
        theta = result.sample_new_groups(covariates, seed=stream.sample_seed())
        rows = sets.rows[:0]
    else:
        index = result.get_group_index(group)
        theta = result.select_group_samples([index])[:, 0]
        rows = sets.rows[sets.set_indices == index]
    return theta, ObservedProblem(rows, task.get_prior(), task.schema, task)


def parse_prediction_design(
    design: ArrayLike, task: InverseProblem, observed_rows: Tensor, argument_name: str
) -> Tensor:
    """Convert `design` as `parse_new_designs` does, and check that `task` can predict it, (N, E).

    Raises:
        ValueError: If `design` is invalid, if a stochastic simulator cannot extend `observed_rows`
            by it, or if the model is a surrogate that does not cover it.
    """
    rows = parse_new_designs(design, task, observed_rows, argument_name, "Row")
    if not task.has_likelihood:
        check_forecast_design(task.schema, observed_rows, rows)
        return rows
    row_numbers = torch.arange(len(rows))
    if isinstance(design, pd.DataFrame) and design.index.dtype.kind == "i":
        row_numbers = torch.from_numpy(design.index.to_numpy(copy=True))
    _check_noise_columns(rows, row_numbers, task, argument_name)
    surrogate = get_surrogate(task)
    if surrogate is not None and not surrogate.covers_design(rows):
        raise ValueError(
            "The surrogate that replaces the model cannot predict these designs, which lie outside "
            "the range of its training designs, or in a gap between them. Predict with the model, "
            "or train on a wider `design`."
        )
    return rows


def check_prediction_size(sample_count: int, row_count: int, task: InverseProblem) -> None:
    """Raise a `ValueError` if predictions for these numbers of draws and rows are too large."""
    if sample_count * row_count * len(task.schema.measured) > MAX_DRAW_ELEMENTS:
        raise ValueError(
            f"Predictions of {row_count:,} rows for {sample_count:,} draws exceed "
            f"{MAX_DRAW_ELEMENTS:,} numbers. Use fewer rows or draws."
        )


def compute_predictions(
    task: InverseProblem,
    theta: Tensor,
    observed_rows: Tensor,
    design: Tensor,
    stream: RandomStream,
    worker_count: int,
    simulation_count: int | None = None,
) -> Predictive:
    """Predict a parsed `design`, (P, E), for the draws `theta`, (M, D).

    A stochastic simulator's predictions are conditional on `observed_rows`, (N, F), and take at
    most `simulation_count` simulations. A model may read a constant column from any one row, so
    rows that differ in those columns are solved as separate sets.
    """
    theta = task.parse_theta(theta.to(torch.promote_types(theta.dtype, design.dtype)))
    schema = task.schema
    set_indices = torch.zeros(len(design), dtype=torch.long)
    if constant_columns := [schema.design.index(name) for name in schema.constant]:
        set_indices = design[:, constant_columns].unique(dim=0, return_inverse=True)[1]
    values = theta.new_empty(len(theta), len(design), len(schema.measured))
    for set_index in set_indices.unique():
        is_in_set = set_indices == set_index
        if not task.has_likelihood:
            values[:, is_in_set] = sample_forecast(
                task,
                theta,
                observed_rows,
                design[is_in_set],
                stream,
                simulation_count=simulation_count,
                worker_count=worker_count,
            )
            continue
        with (
            create_design_solver(
                task, design[is_in_set], num_workers=worker_count, initial_seconds=0.0, cache=None
            ) as solver,
            stream.as_global(),
        ):
            values[:, is_in_set] = solver(theta).to(values)
    values = values.where(values.isfinite(), torch.nan)
    return Predictive(task, theta, design.to(theta).expand(len(theta), -1, -1), values, stream)


def count_failed_draws(values: Tensor) -> int:
    """Return the number of draws with a NaN among their predictions, (M, N, V)."""
    return int(values.isnan().flatten(1).any(1).sum())


def _check_noise_columns(
    design: Tensor, row_numbers: Tensor, task: InverseProblem, label: str
) -> None:
    """Raise a `ValueError` for a cell of `design` that the noise rejects, such as an sd of -1."""
    rows = torch.nn.functional.pad(design, (0, len(task.schema.measured)), value=torch.nan)
    sets = Sets(rows, torch.tensor([len(rows)]), row_numbers, (label,))
    check_measurement_support(task.schema, task.observation_model, sets)


def _check_same_parameters(task: InverseProblem, expected: tuple[str, ...]) -> None:
    if find_name_mismatch([task.parameter_names], [expected]) is not None:
        raise ValueError(
            f"The task's parameters are {task.parameter_names}, but the result's are {expected}."
        )
