"""The public functions that rank candidate designs and choose several of them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..exact.result import ExactPosterior
from ..monitoring.progress import create_progress_bar
from ..numerics.aliases import ArrayLike, SetLike
from ..numerics.random import RandomStream, derive_seed, resolve_seed
from ..numerics.threads import use_worker_threads
from ..numerics.validation import check_optional_flag, parse_count
from ..posteriors.set_posterior import SetPosterior
from ..posteriors.task_difference import TaskDifference
from ..priors import Normalizer, is_same_prior
from ..problem.inverse_problem import InverseProblem
from ..surrogates.substitution import is_substitute
from .candidates import resolve_candidates
from .model_selection import start_planning
from .parameter_selection import resolve_parameter_indices
from .planner import Planner
from .result import Ranking, find_best_index

_MIN_SAMPLES = 512
_MAX_SAMPLES = 100_000
_MAX_CHOSEN_DESIGNS = 100
#: The number of simulated outcomes of the earlier choices, over which a later gain is averaged.
_SCENARIO_COUNT = 16
#: Each of those scenarios has `num_samples` divided by this many draws.
_SCENARIO_SAMPLE_DIVISOR = 4


@torch.no_grad()
@use_worker_threads()
def rank_designs(
    posterior: SetPosterior | ExactPosterior | None,
    task: InverseProblem,
    x_o: SetLike | None = None,
    candidates: ArrayLike | None = None,
    *,
    parameters: str | Sequence[str] | None = None,
    num_samples: int = 8192,
    exact: bool | None = None,
    surrogate: bool | None = None,
    seed: int | None = None,
) -> Ranking:
    """Estimate the expected information gain of one more measurement at each candidate design.

    The gain is the mutual information between θ and the measurement, given `x_o`. It is estimated
    with the task's likelihood if there is one, and with the network's density otherwise. A gain
    about chosen `parameters` is estimated from simulated pairs of their values and measurements.

    Args:
        posterior: A posterior from `FMPE_Transformer.build_posterior`. For a task with a
            likelihood, it may be None, or a result of `sample_posterior` or `refine`, which only
            provides `x_o`. The draws then come from `sample_posterior`.
        task: The task. A network must have its parameters and columns.
        x_o: The observed set, of shape (N, F), or None if nothing has been measured.
        candidates: Up to 100,000 designs, of shape (C, E) or as a DataFrame. Constant columns that
            are omitted or NaN take their values from `x_o`. By default, up to 400 designs are
            drawn from the task's design sampler.
        parameters: The names of the parameters to learn about. The others are marginalized. By
            default, the gain is about all of θ.
        num_samples: The number of draws of θ, from 512 to 100,000. With a likelihood, each costs
            one solve for all candidates. Without one, each candidate costs `num_samples / 16`
            simulations, or `num_samples / 4` and at least 512 with `parameters`.
        exact: Whether the draws come from `refine`; by default, whether the task has a likelihood.
            False uses the network's draws if its training range covers `x_o`. That is faster, but
            the gains then include the network's error.
        surrogate: Whether `posterior.surrogate` replaces the model, for the draws and for the
            predictions, if true solves confirm it. None tries it if a solve takes over 2 ms.
        seed: The random seed. None draws it from torch's global generator.

    Returns:
        The gain of each candidate and its standard error, in the order of `candidates`.

    Raises:
        TypeError: If `posterior` or `task` has another type.
        ValueError: If an argument is invalid, `posterior` was trained on another task or is a
            result under another prior, or the model fails at every candidate. Without a likelihood,
            also if the training range does not cover `x_o` with one more row, or the simulator's
            rows are dependent given θ.

    Warns:
        UserWarning: If a gain is near log(`num_samples`), where it is only a lower bound, or if
            the draws do not resolve a measurement's dependence on `parameters`.

    Examples:
        >>> from sbi_cfmtr import rank_designs
        >>> ranking = rank_designs(posterior, task, None, [0.0, 0.5, 1.0], num_samples=512, seed=0)
        >>> ranking.gain.shape
        torch.Size([3])
        >>> ranking.best
        tensor([1.])

    References:
        Barber and Agakov, for the lower bound that is used without a likelihood.
    """
    num_samples = parse_count(num_samples, "num_samples", _MIN_SAMPLES, _MAX_SAMPLES)
    planner = _create_planner(
        posterior, task, parameters, exact=exact, surrogate=surrogate, seed=seed
    )
    rows = _parse_rows(posterior, task, x_o, candidates)
    designs = resolve_candidates(candidates, task, rows)
    planner, scenario = start_planning(planner, rows, designs, num_samples)
    gain, standard_error, _ = planner.estimate_gains(scenario, designs)
    return _create_ranking(planner, rows, designs, gain, standard_error)


@torch.no_grad()
@use_worker_threads()
def choose_designs(
    posterior: SetPosterior | ExactPosterior | None,
    task: InverseProblem,
    x_o: SetLike | None = None,
    candidates: ArrayLike | None = None,
    k: int = 1,
    *,
    parameters: str | Sequence[str] | None = None,
    num_samples: int = 8192,
    exact: bool | None = None,
    surrogate: bool | None = None,
    seed: int | None = None,
) -> Ranking:
    """Choose `k` distinct candidate designs to measure together, greedily by information gain.

    Each choice maximizes the gain given the earlier choices, on average over 16 simulated outcomes
    of them. So the gains sum to the joint gain of all `k` designs.

    Args:
        posterior: A posterior from `FMPE_Transformer.build_posterior`. For a task with a
            likelihood, it may be None, or a result of `sample_posterior` or `refine`, which only
            provides `x_o`. The draws then come from `sample_posterior`.
        task: The task. A network must have its parameters and columns.
        x_o: The observed set, of shape (N, F), or None if nothing has been measured.
        candidates: The designs to choose from, of shape (C, E); see `rank_designs`.
        k: The number of designs to choose: at most 100, and at most the number of distinct
            candidates.
        parameters: The names of the parameters to learn about; by default all of them.
        num_samples: The number of draws of θ for the first choice, from 512 to 100,000. Each
            simulated outcome has a quarter as many, but at least 512.
        exact: Whether the draws are exact rather than the network's; see `rank_designs`.
        surrogate: Whether `posterior.surrogate` may replace the model; see `rank_designs`.
        seed: The random seed. None draws it from torch's global generator.

    Returns:
        The chosen designs in order, each with the gain that it adds to the earlier ones.

    Raises:
        TypeError: If `posterior` or `task` has another type.
        ValueError: If `k` is out of range, the model fails at a chosen design, or for the reasons
            of `rank_designs`.
        ConvergenceError: If the exact draws cannot be updated with a simulated outcome.

    Examples:
        >>> from sbi_cfmtr import choose_designs
        >>> plan = choose_designs(posterior, task, None, [0.0, 1.0], k=1, num_samples=512, seed=0)
        >>> plan.designs
        tensor([[1.]])
    """
    num_samples = parse_count(num_samples, "num_samples", _MIN_SAMPLES, _MAX_SAMPLES)
    planner = _create_planner(
        posterior, task, parameters, exact=exact, surrogate=surrogate, seed=seed
    )
    rows = _parse_rows(posterior, task, x_o, candidates)
    designs = resolve_candidates(candidates, task, rows)
    max_count = min(len(designs.unique(dim=0)), _MAX_CHOSEN_DESIGNS)
    k = parse_count(k, "k, the number of distinct candidates,", 1, max_count)
    draw_count = max(_MIN_SAMPLES, num_samples // _SCENARIO_SAMPLE_DIVISOR)

    planner, observed = start_planning(planner, rows, designs, num_samples)
    gain, standard_error, _ = planner.estimate_gains(observed, designs)
    scenarios = [observed] * _SCENARIO_COUNT
    choices: list[tuple[Tensor, Tensor, Tensor]] = []
    for _ in create_progress_bar("Choosing", iterable=range(k), delay=5):
        if choices:
            previous_design = choices[-1][0]
            scenarios = [
                planner.simulate_measurement(scenario, previous_design, draw_count)
                for scenario in scenarios
            ]
            gains, _, biases = torch.stack(
                [planner.estimate_gains(scenario, designs) for scenario in scenarios], 1
            )
            gain = gains.mean(0)
            standard_error = (gains.std(0) / math.sqrt(len(gains))).hypot(biases.mean(0))
        index = find_best_index(gain)
        choices.append((designs[index], gain[index], standard_error[index]))
        designs = designs[(designs != designs[index]).any(1)]
    return _create_ranking(planner, rows, *map(torch.stack, zip(*choices, strict=True)))


def _create_ranking(
    planner: Planner, rows: Tensor, designs: Tensor, gain: Tensor, standard_error: Tensor
) -> Ranking:
    schema = planner.task.schema
    return Ranking(
        designs,
        gain,
        standard_error,
        names=schema.design,
        measured=schema.split_rows(rows)[0],
        parameters=tuple(schema.parameters[index] for index in planner.parameter_indices),
        used_surrogate=is_substitute(planner.task),
        categories=schema.categories,
    )


def _create_planner(
    posterior: SetPosterior | ExactPosterior | None,
    task: InverseProblem,
    parameters: str | Sequence[str] | None,
    *,
    exact: bool | None,
    surrogate: bool | None,
    seed: int | None,
) -> Planner:
    if not (
        isinstance(posterior, SetPosterior | ExactPosterior | None)
        and isinstance(task, InverseProblem)
    ):
        raise TypeError(
            "Expected a posterior from FMPE_Transformer, an exact result or None, then a Task; got "
            f"{type(posterior).__name__} and {type(task).__name__}."
        )
    check_optional_flag(surrogate, "surrogate")
    parameter_indices = resolve_parameter_indices(parameters, task.parameter_names)
    if fixed_names := [
        task.parameter_names[i] for i in parameter_indices if task.normalizer.is_fixed[i]
    ]:
        raise ValueError(f"parameters contains {fixed_names[0]!r}, which the prior fixes.")
    is_exact = task.has_likelihood if exact is None else exact
    network = posterior if isinstance(posterior, SetPosterior) else None
    if is_exact:
        task.check_likelihood()
    elif network is None:
        raise ValueError(
            "posterior must be a trained network if the task has no likelihood, or exact is False."
        )
    else:
        network.check_unrefined_use(task)
    difference = TaskDifference() if network is None else network.compare_task(task)
    stream = RandomStream(derive_seed(resolve_seed(seed)))
    return Planner(network, task, is_exact, stream, parameter_indices, surrogate, difference)


def _parse_rows(
    posterior: object, task: InverseProblem, x_o: SetLike | None, candidates: object
) -> Tensor:
    """Return the rows of an exact `posterior` or else of `x_o`, (N, F), with N = 0 for None."""
    if isinstance(posterior, ExactPosterior):
        _check_same_problem(posterior, task)
    try:
        rows = posterior.resolve_problem(x_o).x_o if isinstance(posterior, ExactPosterior) else x_o
        if rows is None:
            return torch.empty(0, len(task.schema.columns), dtype=task.dtype)
        return task.schema.parse_observation(rows).rows.cpu()
    except ValueError as error:
        if x_o is not None and candidates is None:
            error.add_note("The third argument is x_o. Pass designs to compare as `candidates=`.")
        raise


def _check_same_problem(result: ExactPosterior, task: InverseProblem) -> None:
    problem = result.problem
    task.schema.check_same_names(problem.schema)
    normalizer = Normalizer(problem.prior) if problem.task is None else problem.task.normalizer
    if not is_same_prior(normalizer, task.normalizer):
        raise ValueError(
            "posterior was computed under another prior than that of task. Pass its own task, "
            "`posterior.problem.task`. To plan under this task's prior, pass None and x_o instead."
        )
