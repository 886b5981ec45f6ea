"""Test the exact samplers on generated problems with known posteriors.

By default, a third use `refine` and the others `sample_reference`.
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
from common import load_or_compute, start_benchmark, time_call
from result_tables import format_number, save_table

from sbi_cfmtr import (
    Architecture,
    BudgetExceededError,
    ConvergenceError,
    ExactPosterior,
    FMPE_Transformer,
    refine,
    sample_posterior,
    sample_reference,
)

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from problem_generator import KnownProblem, generate_problem  # noqa: E402

DRAW_COUNT = 2000
MAX_SOLVES = 20_000_000  # The default of `refine`.


def prepare_sampler(
    problem: KnownProblem, seed: int, *, surrogate: bool | None
) -> Callable[[], ExactPosterior]:
    """Return the call that samples `problem`. The networks train for 30 or 200 steps."""
    arguments = (problem.task, problem.x_o, DRAW_COUNT)
    if surrogate is not None:
        return partial(sample_posterior, *arguments, seed=seed, surrogate=surrogate)
    if seed % 3:
        return partial(sample_reference, *arguments, seed=seed, max_solves=MAX_SOLVES)
    inference = FMPE_Transformer.from_task(
        problem.task,
        2000,
        seed=seed,
        architecture=Architecture(32, 2, 32, 2),
        show_progress_bars=False,
    )
    inference.train(steps=200 if seed % 2 else 30, seed=seed)
    return partial(refine, inference.build_posterior(), *arguments, seed=seed)


def solve_problem(seed: int, *, surrogate: bool | None) -> dict:
    """Return the outcome of one problem."""
    problem = generate_problem(seed)
    record = {"problem": problem.description, "dim": len(problem.task.parameter_names)}
    try:
        result, seconds = time_call(prepare_sampler(problem, seed, surrogate=surrogate))
    except (BudgetExceededError, ConvergenceError) as error:
        return record | {"outcome": "error", "reason": str(error)}
    return record | {
        "outcome": "correct" if problem.is_solved_by(result) else "incorrect",
        "method": result.method,
        "evidence_error": result.log_evidence - problem.log_evidence,
        "standard_error": result.log_evidence_se,
        "ks_distance": problem.compute_ks_distance(result.samples),
        "solves": result.num_solves,
        "seconds": seconds,
    }


def summarize_outcomes(records: pd.DataFrame) -> list[dict[str, object]]:
    """Return the rows of the table for the results of `solve_problem`."""
    solved = records.dropna(subset="method")
    evidence_errors = solved["evidence_error"].abs()
    covered_count = (evidence_errors < 3 * solved["standard_error"]).sum()
    print(solved.groupby("method")["solves"].agg(["count", "median", "max"]).to_string())

    def format_cost(statistic: str) -> str:
        solve_count, seconds = solved[["solves", "seconds"]].agg(statistic)
        return f"{format_number(solve_count)} solves and {format_number(seconds)} s"

    values = {
        "Correct": (records["outcome"] == "correct").sum(),
        "Raised an error": (records["outcome"] == "error").sum(),
        "Incorrect": (records["outcome"] == "incorrect").sum(),
        "Log evidence within three reported errors": f"{covered_count} of {len(solved)}",
        "Largest error of a log evidence": f"{evidence_errors.max():.3f}",
        "Median cost": format_cost("median"),
        "Largest cost": format_cost("max"),
    }
    return [{"Outcome": outcome, "Value": value} for outcome, value in values.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=4000)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument(
        "--reverse",
        action="store_true",
        help="process the seeds in reverse, in parallel with another run",
    )
    parser.add_argument(
        "--surrogate",
        action=argparse.BooleanOptionalAction,
        help="test `sample_posterior` instead, with or without a surrogate",
    )
    options = parser.parse_args()
    start_benchmark()
    warnings.simplefilter("ignore")
    name = {None: "exactness", True: "exactness-surrogate", False: "exactness-direct"}[
        options.surrogate
    ]
    records = {}
    seeds = range(options.first_seed, options.first_seed + options.count)
    for seed in sorted(seeds, reverse=options.reverse):
        solve = partial(solve_problem, seed, surrogate=options.surrogate)
        records[seed] = load_or_compute(f"{name}/{seed}", solve)
        print(seed, records[seed], flush=True)
    save_table(name, summarize_outcomes(pd.DataFrame.from_dict(records, orient="index")))


if __name__ == "__main__":
    main()
