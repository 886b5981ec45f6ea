"""Simulation-based calibration of `fit_population`, with a likelihood and with a network.

Run as `python examples/benchmarks/population_calibration.py likelihood` or `... network`. Each
study appends one line to a file of records, so a run resumes, and `--first` and `--count` split it
among processes. `--summary` only evaluates the records.
"""

import argparse
import collections
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import (
    EVALUATION_SEED,
    OUTPUT_DIRECTORY,
    load_or_train_model,
    start_benchmark,
    time_call,
)
from scipy import special, stats
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal

from sbi_cfmtr import (
    Architecture,
    ConvergenceError,
    FMPE_Transformer,
    GaussianNoise,
    Population,
    SetPosterior,
    Task,
    fit_population,
)

QUANTITY_NAMES = ("amplitude", "rate", "noise", "sd of amplitude", "sd of rate")
LOG_MEDIANS = {"amplitude": 0.0, "rate": 0.0, "noise": math.log(0.12)}
PRIOR_SD = 0.3
#: The network's prior must cover the groups, which spread around the typical values.
TRAINING_SDS = (0.7, 0.7, 0.45)
GROUP_COUNT_RANGE = (10, 20)
ROW_COUNT_RANGE = (2, 8)
TIME_RANGE = (0.1, 4.0)
#: These 16 chains need less time than the minimum of 8, since their warm-up is shorter.
DRAW_COUNT = 2000
SIGNIFICANCE_LEVEL = 0.05


def simulate_study(rng: np.random.Generator) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the true values of `QUANTITY_NAMES` and a table, without the package's code."""
    amplitude, rate, noise = rng.lognormal(list(LOG_MEDIANS.values()), PRIOR_SD)
    sds = np.abs(rng.normal(0, PRIOR_SD, 2))
    group_count = rng.integers(*GROUP_COUNT_RANGE, endpoint=True)
    factors = rng.lognormal(0, sds, (group_count, 2))
    row_counts = rng.integers(*ROW_COUNT_RANGE, group_count, endpoint=True)
    groups = np.repeat(np.arange(group_count), row_counts)
    times = rng.uniform(*TIME_RANGE, len(groups))
    means = amplitude * factors[groups, 0] * (1 - np.exp(-rate * factors[groups, 1] * times))
    table = pd.DataFrame({"group": groups, "time": times, "uptake": rng.normal(means, noise)})
    return np.array([amplitude, rate, noise, *sds]), table


def predict_uptake(theta: Tensor, design: Tensor) -> Tensor:
    """Return a curve that saturates at `amplitude`."""
    return -theta[:, :1] * (-theta[:, 1:2] * design[..., 0]).expm1()


def simulate_uptake(theta: Tensor, design: Tensor) -> Tensor:
    """Return the curve with its noise."""
    return torch.normal(predict_uptake(theta, design), theta[:, 2:])


def create_task(prior_sds: tuple[float, ...], *, has_likelihood: bool) -> Task:
    """Create the task of one group, with log-normal priors."""
    low, high = TIME_RANGE
    return Task(
        {
            name: LogNormal(log_median, sd)
            for (name, log_median), sd in zip(LOG_MEDIANS.items(), prior_sds, strict=True)
        },
        forward=predict_uptake if has_likelihood else None,
        noise=GaussianNoise("noise") if has_likelihood else None,
        simulator=None if has_likelihood else simulate_uptake,
        design=lambda set_count, row_count: torch.empty(set_count, row_count, 1).uniform_(
            low, high
        ),
        num_rows=ROW_COUNT_RANGE,
        design_names=["time"],
        measured_names=["uptake"],
    )


def load_network() -> SetPosterior:
    """Return the cached network of the stochastic simulator."""
    task = create_task(TRAINING_SDS, has_likelihood=False)
    posterior, seconds = load_or_train_model(
        "population-uptake",
        lambda: FMPE_Transformer.from_task(
            task, 200_000, seed=0, architecture=Architecture(48, 2, 64, 3), show_progress_bars=False
        ),
        steps=8000,
    )
    print(f"Training took {seconds:.0f} CPU seconds", flush=True)
    return posterior


def fit_study(
    population: Population, posterior: SetPosterior | None, seed: int, index: int
) -> dict[str, object]:
    """Return a study's record: the quantile of each true value among the draws, or the error."""
    rng = np.random.default_rng([seed, index])
    true_values, table = simulate_study(rng)
    try:
        result, seconds = time_call(
            lambda: fit_population(
                population, table, "group", posterior, num_samples=DRAW_COUNT, seed=index
            )
        )
    except (ValueError, ConvergenceError) as error:
        return {"index": index, "error": str(error)}
    draws = torch.cat([result.samples, result.sd_samples], 1).numpy()
    ranks = (draws < true_values).sum(0) + rng.uniform(size=len(true_values))
    return {"index": index, "quantiles": (ranks / (len(draws) + 1)).tolist(), "seconds": seconds}


def compute_p_values(quantiles: np.ndarray) -> pd.DataFrame:
    """Test each column of (studies, quantities) `quantiles` for uniformity, in three ways.

    The Kolmogorov-Smirnov test has little power against a wrong width, so the mean and the mean
    square of the normal scores are tested too.
    """
    scores = special.ndtri(quantiles)
    square_level = stats.chi2.cdf(np.square(scores).sum(0), len(scores))
    p_values = {
        "p of KS": stats.kstest(quantiles, "uniform", axis=0).pvalue,
        "p of mean": 2 * stats.norm.sf(np.abs(scores.sum(0)) / math.sqrt(len(scores))),
        "p of width": 2 * np.minimum(square_level, 1 - square_level),
    }
    return pd.DataFrame(p_values, index=QUANTITY_NAMES)


def is_uniform(quantiles: np.ndarray) -> bool:
    """Return whether all tests pass, with the Bonferroni correction."""
    p_values = compute_p_values(quantiles).to_numpy()
    return bool(p_values.min() > SIGNIFICANCE_LEVEL / p_values.size)


def read_records(path: Path) -> dict[int, dict]:
    """Return the records by the index of their study."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["index"]: record for record in map(json.loads, lines)}


def summarize_records(records: list[dict]) -> None:
    """Print the refusals and the tests, also for posteriors with a deliberate error."""
    fitted = [record for record in records if "error" not in record]
    print(f"{len(fitted)} of {len(records)} studies were fitted")
    errors = [record["error"] for record in records if "error" in record]
    for cause, count in collections.Counter(error.split(":")[0] for error in errors).items():
        print(f"{count} refused: {cause}")
    if not fitted:
        return
    quantiles = np.array([record["quantiles"] for record in fitted])
    scores = special.ndtri(quantiles)
    table = compute_p_values(quantiles)
    table["mean score"] = scores.mean(0)
    table["rms score"] = np.sqrt(np.square(scores).mean(0))
    table["90% coverage"] = (np.abs(quantiles - 0.5) < 0.45).mean(0)
    print(table.round(3).to_string())
    print(f"Median time: {np.median([record['seconds'] for record in fitted]):.1f} CPU seconds")
    print(f"Calibration {'passes' if is_uniform(quantiles) else 'FAILS'}")
    for description, distorted in [
        ("shifted by 0.3 sd", scores + 0.3),
        ("narrowed by 20%", scores / 0.8),
    ]:
        outcome = "PASSES" if is_uniform(special.ndtr(distorted)) else "fails, as it must"
        print(f"With the posteriors {description}, it {outcome}")


def main() -> None:
    """Fit the studies that have no record yet, and summarize all records."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["likelihood", "network"])
    parser.add_argument("--first", type=int, default=0, help="the index of the first study")
    parser.add_argument("--count", type=int, default=200, help="the number of studies")
    parser.add_argument("--seed", type=int, default=EVALUATION_SEED)
    parser.add_argument("--summary", action="store_true", help="fit no further studies")
    arguments = parser.parse_args()
    start_benchmark()
    path = OUTPUT_DIRECTORY / f"population-calibration-{arguments.method}-{arguments.seed}.jsonl"
    if not arguments.summary:
        has_likelihood = arguments.method == "likelihood"
        posterior = None if has_likelihood else load_network()
        sds = {name: HalfNormal(PRIOR_SD) for name in ("amplitude", "rate")}
        task = create_task((PRIOR_SD,) * 3, has_likelihood=has_likelihood)
        population = Population(task, sds, log_scale=list(sds))
        for index in range(arguments.first, arguments.first + arguments.count):
            if index not in read_records(path):
                record = fit_study(population, posterior, arguments.seed, index)
                with path.open("a") as file:
                    file.write(json.dumps(record) + "\n")
    summarize_records(list(read_records(path).values()))


if __name__ == "__main__":
    main()
