"""Reference posteriors from SMC that starts at the prior and uses no network."""

from functools import partial

import torch
from torch import Tensor

from ..numerics.aliases import SetLike
from ..numerics.random import RandomStream
from ..numerics.threads import use_worker_threads
from ..priors import MAX_PARAMETERS
from ..problem.informed_subspace import compute_informed_subspace
from ..problem.inverse_problem import InverseProblem
from ..sampling.checked import sample_from_prior
from ..sampling.target import Target
from .arguments import parse_exact_problem
from .result import ExactPosterior, create_result

#: The smallest eigenvalue of the directions that the moves fit beyond `MAX_PARAMETERS`.
_SUBSPACE_TOLERANCE = 0.1


@torch.no_grad()
@use_worker_threads()
def sample_reference(
    task: InverseProblem,
    x_o: SetLike,
    num_samples: int = 10_000,
    *,
    seed: int | None = None,
    max_solves: int = 100_000_000,
) -> ExactPosterior:
    """Sample the exact posterior of one set by replicated sequential Monte Carlo from the prior.

    It needs no trained network. Beyond 256 parameters, the Markov moves follow the informed
    subspace, which requires a differentiable `forward`.

    Args:
        task: A `Task` with a likelihood.
        x_o: The observed set, (N, F).
        num_samples: The number of draws.
        seed: The random seed. None uses the global generators.
        max_solves: The largest number of parameter vectors at which to evaluate the model.

    Returns:
        The draws and the evidence, which have passed the sampler's independent checks.

    Raises:
        BudgetExceededError: If `max_solves` is reached first.
        ConvergenceError: If a check still fails at the sampler's largest effort.
        ValueError: If the task has no likelihood, or the likelihood is zero at all prior draws.

    Examples:
        Under a standard normal prior and unit noise, a measurement of 2 gives the posterior mean
        1 and the log evidence -2.27.

        >>> from torch.distributions import Normal
        >>> from sbi_cfmtr import GaussianNoise, Task, sample_reference
        >>> identity = Task(
        ...     Normal(0.0, 1.0), lambda theta, design: theta, noise=GaussianNoise(1.0), num_rows=1
        ... )
        >>> result = sample_reference(identity, [[2.0]], seed=0)
        >>> round(float(result.samples.mean()), 1), round(result.log_evidence, 1)
        (1.0, -2.3)

    References:
        Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity.
    """
    problem, observed, num_samples = parse_exact_problem(task, x_o, num_samples)
    stream = RandomStream(seed)
    with Target(
        task.normalizer,
        partial(task.log_likelihood, x_o=observed),
        stream=stream,
        max_solves=max_solves,
        dtype=task.dtype,
        basis=select_move_basis(task, task.schema.split_rows(observed.rows)[0], stream),
    ) as target:
        return create_result(target, sample_from_prior(target, num_samples), problem, "smc")


def select_move_basis(task: InverseProblem, design: Tensor, stream: RandomStream) -> Tensor | None:
    """Return the informed directions at (N, E) `design`, if there are too many to fit them all."""
    if len(task.parameter_names) <= MAX_PARAMETERS:
        return None
    return compute_informed_subspace(task, _SUBSPACE_TOLERANCE, design, stream).basis
