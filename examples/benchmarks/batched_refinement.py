"""The speed and the correctness of exact answers for many sets at once.

`speed` times `refine_batched` beside a loop over `refine`, and compares their results. `exactness`
gives the batch's sampler deliberately poor draws of generated problems with known posteriors.
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from common import load_or_compute, load_standard_model, start_benchmark, time_call
from result_tables import format_number, save_table
from scipy import stats
from torch import Tensor

from sbi_cfmtr import get_task, load_posterior, refine, refine_batched
from sbi_cfmtr.numerics.random import RandomStream
from sbi_cfmtr.sampling.batch_checked import sample_batch
from sbi_cfmtr.sampling.batch_importance import FIT_DRAW_COUNT
from sbi_cfmtr.sampling.batch_target import BatchTarget

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from problem_generator import MAX_EVIDENCE_ERROR, MAX_KS_DISTANCE, generate_problem  # noqa: E402

DRAW_COUNT = 2000
MAX_PARAMETER_COUNT = 16
DEFECTS = ("None", "A third of the width", "Shifted by 1.5 sds", "Only the nearest 40% of the mass")


def measure_speed(model_path: Path | None, set_count: int, loop_count: int) -> None:
    """Time both calls on SEIR. Half of the loop runs before the batch, and half after it."""
    task = get_task("seir")
    posterior = load_posterior(model_path) if model_path else load_standard_model("seir")[1]
    x = task.get_data(set_count, seed=1)[1]
    refine(posterior, task, x[0], 100, seed=0)  # Excludes imports from the times.
    calls = [partial(refine, posterior, task, x[index], seed=index) for index in range(loop_count)]
    timed = [time_call(call) for call in calls[: loop_count // 2]]
    batched, seconds = time_call(
        partial(refine_batched, posterior, task, x, seed=0, show_progress_bars=False)
    )
    timed += [time_call(call) for call in calls[loop_count // 2 :]]
    separate = [result for result, _ in timed]
    rows = [
        {
            "Call": name,
            "Sets": f"{len(results):,}",
            "Seconds for each set": format_number(total_seconds / len(results)),
            "Solves for each set": format_number(sum(r.num_solves for r in results) / len(results)),
        }
        for name, results, total_seconds in [
            ("A loop over `refine`", separate, sum(seconds for _, seconds in timed)),
            ("`refine_batched`", batched, seconds),
        ]
    ]
    save_table("batched-speed", rows)
    pairs = list(zip(separate, batched, strict=False))
    distances = [stats.ks_2samp(a.samples, b.samples).statistic.max() for a, b in pairs]
    differences = [abs(a.log_evidence - b.log_evidence) for a, b in pairs]
    print(f"Largest Kolmogorov-Smirnov distance between the two: {max(distances):.3f}")
    print(f"Largest difference of the log evidence: {max(differences):.3f}")


def create_defective_draws(z: Tensor) -> Tensor:
    """Return `FIT_DRAW_COUNT` points for each of `DEFECTS`, from exact draws `z`, (M, D)."""
    draws = z[:FIT_DRAW_COUNT]
    distances = ((z - z[0]) / z.std(0)).norm(dim=1)
    nearest = z[distances <= distances.quantile(0.4)][:FIT_DRAW_COUNT]
    shifted = draws + 1.5 * (z[0] - z[1]) / (2 * z.shape[1]) ** 0.5
    return torch.stack([draws, draws.lerp(z.mean(0), 2 / 3), shifted, nearest])


def solve_problem(seed: int) -> list[str]:
    """Return the outcome for each of `DEFECTS`, or none if the problem has too many parameters."""
    problem = generate_problem(seed)
    normalizer = problem.task.normalizer
    if len(normalizer.low) > MAX_PARAMETER_COUNT:
        return []
    target = BatchTarget(
        normalizer,
        lambda theta, set_indices: problem.task.log_likelihood(theta, problem.x_o),
        len(DEFECTS),
        stream=RandomStream(seed),
        dtype=torch.float64,
    )
    z = create_defective_draws(normalizer.to_normal(torch.from_numpy(problem.draws)))
    outcomes = ["Passed to `refine`"] * len(DEFECTS)
    for result in sample_batch(target, z, DRAW_COUNT):
        error = abs(result.checked.evidence.value - problem.log_evidence)
        distance = problem.compute_ks_distance(normalizer.to_theta(result.checked.z))
        is_correct = error < MAX_EVIDENCE_ERROR and distance < MAX_KS_DISTANCE
        outcomes[result.set_index] = "Correct" if is_correct else "Incorrect"
        if not is_correct:
            print(seed, problem.description, DEFECTS[result.set_index], error, distance)
    return outcomes


def measure_exactness(seeds: range) -> None:
    """Count the outcomes of the generated problems."""
    records = [load_or_compute(f"batched/{seed}", partial(solve_problem, seed)) for seed in seeds]
    rows = []
    for defect, outcomes in zip(DEFECTS, zip(*filter(None, records), strict=True), strict=True):
        counts = Counter(outcomes)
        columns = ("Correct", "Passed to `refine`", "Incorrect")
        rows.append({"Defect of the draws": defect} | {name: counts[name] for name in columns})
    save_table("batched-exactness", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["speed", "exactness"])
    parser.add_argument("--model", type=Path, help="A SEIR model; by default the standard one.")
    parser.add_argument("--sets", type=int, default=1000)
    parser.add_argument("--loop-sets", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=7000)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    start_benchmark()
    warnings.simplefilter("ignore")
    if options.benchmark == "speed":
        measure_speed(options.model, options.sets, options.loop_sets)
    else:
        measure_exactness(range(options.first_seed, options.first_seed + options.count))


if __name__ == "__main__":
    main()
