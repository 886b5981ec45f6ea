"""Exact sampling with a network or a transport map as the proposal."""

import logging
import reprlib
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor

from ..data.parsing import parse_single_set
from ..data.sets import Sets
from ..numerics.aliases import SetLike
from ..numerics.protocols import Proposal
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..posteriors.base import ProposalSource
from ..priors import Normalizer, PriorRelation, compare_priors
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from ..sampling.checked import parse_sample_count
from ..sampling.target import LogLikelihood, Target
from ..simulation.design_solver import create_design_solver
from ..surrogates.forward_surrogate import ForwardSurrogate
from ..surrogates.substitution import is_expensive, substitute_surrogate
from .arguments import parse_exact_problem
from .proposal_sampling import SamplerOutcome, sample_with_proposal
from .proposal_transfer import has_same_map, transfer_proposal
from .result import ExactPosterior, create_result
from .single_set import sample_posterior
from .surrogate_refinement import SurrogateSampler
from .user_likelihood import UserLogLikelihood, call_user_log_likelihood, select_observation_dtype

logger = logging.getLogger(__name__)

DEFAULT_MAX_SOLVES = 20_000_000
#: Up to this many parameters, the moves fit all directions, whatever the proposal's subspace.
_MAX_DENSE_PARAMETERS = 64

type SurrogateUse = bool | Literal["only"] | None


@torch.no_grad()
@use_worker_threads()
def refine(
    posterior: ProposalSource,
    task: InverseProblem | UserLogLikelihood,
    x_o: SetLike | None = None,
    num_samples: int = 2000,
    *,
    surrogate: SurrogateUse = None,
    max_solves: int = DEFAULT_MAX_SOLVES,
    seed: int | None = None,
    num_workers: int = 1,
) -> ExactPosterior:
    """Sample the exact posterior of one set, with a network or a map as the proposal.

    Importance sampling continues until the effective sample size reaches `num_samples`. If the
    weights are heavy-tailed or inefficient, or an independent check contradicts them, sequential
    Monte Carlo (SMC) runs from the prior instead. A poor proposal therefore costs time and not
    accuracy, and the set may lie outside the network's training range.

    With `posterior.surrogate`, all of that runs on the surrogate, and about one true solve for each
    draw corrects the result by importance weights. About 150 more test whether the surrogate's
    error could conceal a mode. On any doubt, the model is sampled without the surrogate.

    The task may have another prior or noise than the posterior, and the result is exact for the
    task. If its prior extends beyond that of training, `sample_posterior` computes the result.

    Args:
        posterior: A `SetPosterior`, or a map from `transport.fit`.
        task: A `Task` with a likelihood, or a function `(theta, x_o)` that returns the log
            likelihood, (B,), of parameters, (B, D).
        x_o: The observed set, (N, F). None uses the posterior's default.
        num_samples: The number of draws, and the effective sample size to reach.
        surrogate: Whether to try `posterior.surrogate`, if there is one. None tries it if a solve
            takes over 2 ms. "only" never solves the model, and so gives an approximate result.
        max_solves: The largest number of parameter vectors at which to evaluate the model.
        seed: The random seed. None uses the global generators.
        num_workers: The number of processes that evaluate the model; -1 starts one for each core.

    Returns:
        The draws and the evidence, which have passed the sampler's independent checks. Their
        `method` is "surrogate" if the surrogate was used, and `is_exact` is False for "only".

    Raises:
        BudgetExceededError: If `max_solves` is reached first.
        ConvergenceError: If a check still fails at the sampler's largest effort.
        TypeError: If `posterior` or `task` has another type.
        ValueError: If the task has no likelihood, or other names than the posterior, or if
            `surrogate` is "only" and no surrogate covers the prior and the design of `x_o`.

    Examples:
        >>> from sbi_cfmtr import refine
        >>> result = refine(posterior, task, x_o, num_samples=500, seed=0)
        >>> result.samples.shape
        torch.Size([500, 1])
        >>> result.log_evidence_se < 0.1
        True
        >>> result = refine(posterior, task, x_o, num_samples=500, surrogate="only")
        >>> result.is_exact, result.num_solves
        (False, 0)

    References:
        Vehtari et al. (2024), Pareto smoothed importance sampling.
    """
    _check_argument_types(posterior, task, surrogate)
    learned_model: ForwardSurrogate | None = getattr(posterior, "surrogate", None)
    if surrogate == "only":
        task = create_surrogate_task(posterior, task)
    problem, observed, num_samples = _parse_problem(posterior, task, x_o, num_samples)
    design = problem.schema.split_rows(problem.x_o.cpu())[0]
    stream = RandomStream(seed)
    relation = PriorRelation.SAME
    if problem.task is not None:
        relation = compare_priors(posterior.normalizer, problem.task.normalizer)
    normalizer, proposal, basis = _prepare_proposal(posterior, problem, relation, stream)
    if relation is PriorRelation.UNCOVERED and learned_model is not None:
        logger.info("The trained surrogate is not used: the task's prior extends beyond its range.")
        learned_model = None
    solve_count = 0
    if learned_model is not None and isinstance(task, InverseProblem) and surrogate is not False:
        substitute = substitute_surrogate(task, learned_model)
        sampler = SurrogateSampler(substitute, observed.to("cpu"), proposal, stream, basis)
        is_covered = learned_model.covers_design(design)
        if surrogate == "only":
            if not is_covered:
                raise ValueError(
                    "The surrogate cannot replace the model for this set, whose design lies "
                    "outside the range of the training designs, or in a gap between them. Use "
                    "the model, or train on a wider `design`."
                )
            return sampler.sample_approximately(
                problem, learned_model.measure_error(task), num_samples
            )
        if not is_covered:
            logger.info("No surrogate is used: it was not trained at the design of this set.")
        elif surrogate or is_expensive(task, design):
            error = learned_model.measure_error(task)
            with create_design_solver(
                task, design, num_workers=num_workers, initial_seconds=0.0, cache=None
            ) as solver:
                target = sampler.create_true_target(solver, task.dtype, max_solves)
                if outcome := sampler.sample_exactly(target, solver, error, num_samples):
                    return _create_result(target, outcome, problem)
            solve_count = target.solve_count
    if problem.task and relation is not PriorRelation.SAME and not (proposal or solve_count):
        logger.info("The network is not used: it cannot propose draws for the task's prior.")
        return sample_posterior(
            problem.task,
            observed,
            num_samples,
            seed=seed,
            surrogate=cast(bool | None, surrogate),
            max_solves=max_solves,
            num_workers=num_workers,
        )
    with Target(
        normalizer,
        _create_log_likelihood(task, observed, problem),
        stream=stream,
        max_solves=max_solves,
        num_workers=num_workers,
        dtype=problem.task.dtype if problem.task else select_observation_dtype(problem.x_o),
        device=posterior.compute_device if problem.task and problem.task.any_device else None,
        basis=basis,
    ) as target:
        target.count_solves(solve_count)
        return _create_result(target, sample_with_proposal(target, proposal, num_samples), problem)


def _prepare_proposal(
    posterior: ProposalSource,
    problem: ObservedProblem,
    relation: PriorRelation,
    stream: RandomStream,
) -> tuple[Normalizer, Proposal | None, Tensor | None]:
    """Return the map to the sampler's z, the proposal in z, and the basis of the moves.

    Beyond the range of training, a network cannot show that there is no further mode, so an
    uncovered prior gets no proposal.
    """
    source = posterior.normalizer
    target = source if problem.task is None else problem.task.normalizer
    if relation is PriorRelation.UNCOVERED:
        return target, None, None
    rows = parse_single_set(problem.x_o, len(problem.schema.columns))
    proposal = posterior.create_proposal(rows, stream)
    basis = _select_basis(posterior.basis, len(source.low))
    # Priors that compare as equal may differ in a far tail, so the task's is preferred.
    if has_same_map(source, target):
        return target, proposal, basis if relation is PriorRelation.SAME else None
    if relation is PriorRelation.SAME and basis is not None:
        return source, proposal, basis  # The z of a field depends on its factorization.
    return target, transfer_proposal(proposal, source, target, stream), None


def create_surrogate_task(
    posterior: ProposalSource, task: InverseProblem | UserLogLikelihood
) -> InverseProblem:
    """Return `task` with `posterior.surrogate` as its model.

    Raises:
        ValueError: If no surrogate covers the prior, or `task` is a function or has no likelihood.
    """
    if not isinstance(task, InverseProblem):
        raise ValueError(
            "A surrogate replaces a Task's `forward`, so it cannot be used with a log likelihood "
            "function. Pass the Task."
        )
    task.check_likelihood()
    learned_model = getattr(posterior, "surrogate", None)
    if learned_model is None:
        raise ValueError(
            "This posterior has no surrogate to replace the model. Training keeps one only if it "
            "starts from a task with a `forward`, and held-out solves confirm its accuracy."
        )
    if compare_priors(posterior.normalizer, task.normalizer) is PriorRelation.UNCOVERED:
        raise ValueError(
            "The surrogate cannot replace the model, since the task's prior extends beyond the one "
            "that it was trained with. Use the model, or train with the task's prior."
        )
    return substitute_surrogate(task, learned_model)


def _check_argument_types(posterior: object, task: object, surrogate: object) -> None:
    is_task = isinstance(task, InverseProblem) or callable(task)
    if not (isinstance(posterior, ProposalSource) and is_task):
        raise TypeError(
            "refine takes a posterior from FMPE_Transformer or a map from transport.fit, then a "
            f"Task or a function (theta, x_o); got {type(posterior).__name__} and "
            f"{type(task).__name__}."
        )
    check_surrogate_use(surrogate)


def check_surrogate_use(surrogate: object) -> None:
    """Raise a `ValueError` unless `surrogate` is a `SurrogateUse`."""
    is_only = isinstance(surrogate, str) and surrogate == "only"
    if not (surrogate is None or isinstance(surrogate, bool) or is_only):
        given = reprlib.repr(surrogate)
        raise ValueError(f'surrogate must be True, False, None or "only"; got {given}.')


def _parse_problem(
    posterior: ProposalSource,
    task: InverseProblem | UserLogLikelihood,
    x_o: SetLike | None,
    num_samples: int,
) -> tuple[ObservedProblem, Sets, int]:
    """Return the result of `parse_exact_problem`, by default for the posterior's set."""
    x_o = posterior.default_x if x_o is None else x_o
    schema = posterior.schema
    if not isinstance(task, InverseProblem):
        observed = schema.parse_observation(x_o)
        problem = ObservedProblem(observed.rows, posterior.prior, schema, None)
        return problem, observed, parse_sample_count(num_samples, len(schema.parameters))
    task.check_likelihood()
    task.schema.check_same_names(schema)
    return parse_exact_problem(task, x_o, num_samples)


def _create_log_likelihood(
    task: InverseProblem | UserLogLikelihood, observed: Sets, problem: ObservedProblem
) -> LogLikelihood:
    if isinstance(task, InverseProblem):
        return partial(task.log_likelihood, x_o=observed)
    return partial(call_user_log_likelihood, task, observed.rows, problem.schema)


def _create_result(
    target: Target, outcome: SamplerOutcome, problem: ObservedProblem
) -> ExactPosterior:
    return create_result(target, outcome.checked, problem, outcome.method, outcome.proposal_samples)


def _select_basis(basis: Tensor | None, dim: int) -> Tensor | None:
    """Return the proposal's `basis` if `dim` is large and it spans under half of the directions."""
    if basis is None or dim <= _MAX_DENSE_PARAMETERS or not 0 < 2 * basis.shape[1] < dim:
        return None
    return basis
