"""`refine` for each set of a table."""

from functools import partial

from ..data.sets import Sets
from ..exact.batched_refinement import add_solves, refine_in_batches
from ..exact.refinement import SurrogateUse, refine
from ..exact.result import ExactPosterior
from ..posteriors.set_posterior import SetPosterior
from ..problem.inverse_problem import InverseProblem
from .outcomes import SetOutcome, capture_outcome, check_any_succeeded


def refine_sets(
    posterior: SetPosterior,
    task: InverseProblem,
    sets: Sets,
    *,
    sample_count: int,
    surrogate: SurrogateUse,
    seed: int,
    worker_count: int,
) -> list[SetOutcome[ExactPosterior]]:
    """Refine `sets` as `refine_batched` does, and capture the error or the warnings of each.

    Raises:
        ValueError, RemediableError: If no set can be refined.
    """

    def refine_set(observed: Sets, seed: int, num_workers: int) -> SetOutcome[ExactPosterior]:
        refine_observed = partial(refine, posterior, task, observed, num_samples=sample_count)
        return capture_outcome(
            partial(refine_observed, surrogate=surrogate, seed=seed, num_workers=num_workers),
            observed,
        )

    outcomes = []
    for result, solve_count in refine_in_batches(
        posterior,
        task,
        sets,
        refine_set,
        sample_count=sample_count,
        surrogate=surrogate,
        seed=seed,
        worker_count=worker_count,
    ):
        outcome = result if isinstance(result, SetOutcome) else SetOutcome(result, [])
        outcomes.append(outcome._replace(result=add_solves(outcome.result, solve_count)))
    check_any_succeeded(outcomes, "Refinement")
    return outcomes
