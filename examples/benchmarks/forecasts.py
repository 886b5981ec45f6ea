"""Forecasts of stochastic simulators, against closed forms, simulated outcomes and a filter.

Run as `python examples/benchmarks/forecasts.py processes`, `... chains`, `... outbreaks [COUNT]` or
`... real ebola_kikwit_1995.csv`.
"""

import sys
from functools import partial
from itertools import starmap
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import (
    EVALUATION_SEED,
    OUTPUT_DIRECTORY,
    load_or_compute,
    load_or_train_from_task,
    start_benchmark,
    time_call,
)
from forecast_problems import (
    DRAW_MEAN,
    MARKOV_CHAINS,
    PROCESSES,
    create_draws,
    create_task,
    measure_restart_errors,
    whiten_forecast,
)
from result_tables import format_number, save_table
from scipy import special

from sbi_cfmtr import SetPosterior, predict
from sbi_cfmtr.numerics.errors import OutOfRangeError, UnreliableForecastError
from sbi_cfmtr.numerics.random import seed_globals

sys.path.append(str(Path(__file__).parents[1]))
from kikwit_chain import CONTROL_DAY, POPULATION, task

#: Three times between the observed rows, and five after them.
NEW_TIMES = np.array([0.53, 1.77, 3.01, 4.02, 4.2, 4.5, 5.0, 6.0])
OBSERVED_DAYS = np.arange(54, 136)
FUTURE_DAYS = np.arange(136, 192)
#: With 499 draws, 450 of the outcome's 500 equally likely ranks form the 90% interval.
DRAW_COUNT = 499
#: An outbreak is active if it has a case in this many last days of the data.
ACTIVE_DAY_COUNT = 14
#: Extinct outbreaks are easy to forecast, so only one of this many is evaluated.
INACTIVE_STRIDE = 10
#: The real outbreak had 231 cases in the data.
SMALL_CASE_COUNT = 1000
PARTICLE_COUNT = 250
CHAIN_ROW_COUNT = 30
CHAIN_SET_COUNT = 3


def measure_processes() -> None:
    """Print the errors of the whitened forecasts, whose exact distribution is standard normal."""
    records = []
    for row_count in (30, 300):
        for name, process in PROCESSES.items():
            process_task = create_task(process.simulate)
            with seed_globals(EVALUATION_SEED):
                design = process_task.sample_design(1, row_count)[0]
                x_o = process_task.simulate(torch.tensor(DRAW_MEAN), design)[0]
            draws = create_draws(process_task, x_o, 2000)
            forecast, seconds = time_call(partial(predict, draws, NEW_TIMES, seed=0))
            residuals = whiten_forecast(process, draws, NEW_TIMES, forecast)
            correlations = np.corrcoef(residuals.T) - np.eye(len(NEW_TIMES))
            errors = {
                "Mean, in sds": residuals.mean(0),
                "sd": residuals.std(0) - 1,
                "Correlation": correlations,
            }
            records.append(
                {"Process": name[0].upper() + name[1:], "Observed rows": row_count}
                | {heading: f"{abs(error).max():.2f}" for heading, error in errors.items()}
                | {"Seconds": format_number(seconds)}
            )
    save_table("forecast-processes", records)


def measure_markov_chains() -> None:
    """Compare with restarts from the last observed value, for the first paths of each chain."""
    records = []
    for name, chain in MARKOV_CHAINS.items():
        with seed_globals(EVALUATION_SEED):
            paths = chain.simulate_from(chain.sample_initial_state(1000), CHAIN_ROW_COUNT - 1)
        errors = []
        for observed in paths[paths[:, -1] != 0][:CHAIN_SET_COUNT]:
            try:
                errors.append(measure_restart_errors(chain, observed))
            except UnreliableForecastError as error:
                print(f"{name} has no forecast: {error}")
        mean_error, width_error = np.max(errors, 0)
        records.append(
            {
                "Chain": name.capitalize(),
                "Sets with a forecast": f"{len(errors)} of {CHAIN_SET_COUNT}",
                "Mean, in sds": f"{mean_error:.2f}",
                "sd": f"{width_error:.2f}",
            }
        )
    save_table("forecast-chains", records)


def load_network() -> SetPosterior:
    return load_or_train_from_task("kikwit-chain", task, 30_000, 1500)[0]


def score_draws(draws: np.ndarray, outcome: np.ndarray) -> dict[str, float]:
    """Score draws of the daily cases, (M, P), against the `outcome`, (P,)."""
    draws = np.column_stack([draws, draws.sum(1)])
    outcome = np.append(outcome, outcome.sum())
    # A tie takes each of its ranks with equal probability.
    first = (draws < outcome).sum(0)
    end = (draws <= outcome).sum(0) + 1
    tail_count = (len(draws) + 1) // 20
    inner_count = np.minimum(end, len(draws) + 1 - tail_count) - np.maximum(first, tail_count)
    coverage = inner_count.clip(0) / (end - first)
    log_totals = np.log1p(draws[:, -1])
    log_errors = abs(log_totals - np.log1p(outcome[-1]))
    return {
        "total coverage": coverage[-1],
        "daily coverage": coverage[:-1].mean(),
        "log total CRPS": log_errors.mean() - abs(log_totals - log_totals[:, None]).mean() / 2,
    }


def score_outbreak(posterior: SetPosterior, rows: torch.Tensor, seed: int) -> dict:
    """Score the forecast of one outbreak, and a rerun of the simulator at posterior draws."""
    x_o = rows[: len(OBSERVED_DAYS)]
    outcome = rows[len(OBSERVED_DAYS) :, 1].numpy()
    try:
        forecast = predict(
            posterior, FUTURE_DAYS, task=task, x_o=x_o, num_samples=DRAW_COUNT, seed=seed
        )
    except (UnreliableForecastError, OutOfRangeError) as error:
        return {"error": str(error)}
    with seed_globals(seed):
        theta = posterior.sample((DRAW_COUNT,), x=x_o, show_progress_bars=False)
        rerun = task.simulate(theta, FUTURE_DAYS[:, None])[..., 1:]
    return {
        name: score_draws(draws[..., 0].double().numpy(), outcome)
        for name, draws in {"forecast": forecast, "rerun": rerun}.items()
    }


def measure_outbreaks(outbreak_count: int = 500) -> None:
    """Print the scores over outbreaks from the prior, with one call of `predict` for each."""
    posterior = load_network()
    with seed_globals(EVALUATION_SEED):
        days = np.concatenate([OBSERVED_DAYS, FUTURE_DAYS])[:, None]
        outbreaks = task.simulate(task.sample_prior(4000), days).flip(0)[:outbreak_count]
    records = []
    for index, rows in enumerate(outbreaks):
        onsets = rows[: len(OBSERVED_DAYS), 1]
        groups = ["Inactive"]
        if onsets[-ACTIVE_DAY_COUNT:].any():
            size = "small" if onsets.sum() < SMALL_CASE_COUNT else "large"
            groups = ["Active", f"Active and {size}"]
        if "Active" in groups or index % INACTIVE_STRIDE == 0:
            compute = partial(score_outbreak, posterior, rows, index)
            scores = load_or_compute(str(index), compute, OUTPUT_DIRECTORY / "kikwit-forecasts")
            if "error" in scores:
                print(f"Outbreak {index} has no forecast: {scores['error']}")
            records += [{"group": group, **scores} for group in groups]
    groups = pd.json_normalize(records).groupby("group")
    save_table("forecast-outbreaks", starmap(summarize_outbreaks, groups))


def summarize_outbreaks(group: str, scores: pd.DataFrame) -> dict[str, str]:
    total, daily = (100 * scores[f"forecast.{name} coverage"] for name in ("total", "daily"))
    return {
        "Outbreaks": group,
        "With a forecast": f"{total.count()} of {len(total)}",
        "Total": f"{total.mean():.1f} ± {total.sem():.1f}%",
        "Single days": f"{daily.mean():.1f} ± {daily.sem():.1f}%",
        "Score": f"{scores['forecast.log total CRPS'].mean():.2f}",
        "Score of a rerun": f"{scores['rerun.log total CRPS'].mean():.2f}",
    }


def filter_outbreak(
    theta: np.ndarray, onsets: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Run a particle filter for each of `theta`, (M, 4), on the `onsets` of `OBSERVED_DAYS`.

    Returns:
        The log likelihoods, (M,), and one draw of the onsets of `FUTURE_DAYS` for each, (M, P).
    """
    r0, decay, incubation, infectious_period = theta.T[..., None]
    onset_probability = -np.expm1(-1 / incubation)
    state = np.zeros((3, len(theta), PARTICLE_COUNT), dtype=int)
    state[[0, 2]] = np.array([POPULATION - 1, 1])[:, None, None]
    log_likelihood = np.zeros(len(theta))
    future = []
    for day in range(FUTURE_DAYS[-1] + 1):
        if day in OBSERVED_DAYS:
            new_cases = onsets[day - OBSERVED_DAYS[0]]
            weights = special.comb(np.arange(state[1].max() + 1), new_cases)[state[1]]
            weights *= onset_probability**new_cases * np.exp((new_cases - state[1]) / incubation)
            weights += 1e-200
            log_likelihood += np.log(weights.mean(1))
            cdf = weights.cumsum(1) / weights.sum(1, keepdims=True)
            ends = np.floor(PARTICLE_COUNT * cdf + generator.random((len(theta), 1))).astype(int)
            ends[:, -1] = PARTICLE_COUNT
            counts = np.diff(ends.clip(max=PARTICLE_COUNT), prepend=0).ravel()
            state = state.reshape(3, -1).repeat(counts, 1).reshape(state.shape)
        else:
            if day == FUTURE_DAYS[0]:
                state = state[..., generator.integers(PARTICLE_COUNT, size=1)]
            new_cases = generator.binomial(state[1], onset_probability)
            future.append(new_cases[:, 0])
        contact_rate = r0 / infectious_period * np.exp(-decay * max(day - CONTROL_DAY, 0))
        infections = generator.binomial(state[0], -np.expm1(-contact_rate * state[2] / POPULATION))
        removals = generator.binomial(state[2], -np.expm1(-1 / infectious_period))
        state = (
            state + np.stack([-infections, infections - new_cases, new_cases - removals])
        ).clip(0)
    return log_likelihood, np.array(future[-len(FUTURE_DAYS) :]).T


def measure_real_outbreak(path: str) -> None:
    """Print quantiles of the further cases, by `predict` and by the particle filter."""
    onsets = pd.read_csv(path)["onset"].to_numpy()
    x_o = np.column_stack([OBSERVED_DAYS, onsets[OBSERVED_DAYS]])
    posterior = load_network()
    generator = np.random.default_rng(0)
    forecast, seconds = time_call(
        partial(predict, posterior, FUTURE_DAYS, task=task, x_o=x_o, seed=0)
    )
    with seed_globals(0):
        theta = posterior.sample((1500,), x=x_o, show_progress_bars=False)
        rerun = task.simulate(theta, FUTURE_DAYS[:, None])[..., 1]
        prior_theta = task.sample_prior(3000).double().numpy()
    observed = onsets[OBSERVED_DAYS].astype(int)
    log_likelihood, prior_paths = filter_outbreak(prior_theta, observed, generator)
    weights = special.softmax(log_likelihood)
    ess = 1 / (weights**2).sum()
    filtered = filter_outbreak(theta.numpy(), observed, generator)[1]
    resampled = generator.choice(prior_paths, 10_000, p=weights)
    paths = {
        f"`predict`, in {seconds:.0f} s": forecast[..., 0].numpy(),
        "A particle filter, at the network's draws": filtered,
        f"The same filter, weighting prior draws (ESS {ess:.0f})": resampled,
        "A rerun": rerun.numpy(),
    }
    records = []
    for name, values in paths.items():
        records.append({"Method": name})
        for period, day_count in {
            "All further cases": None,
            "First day": 1,
            "First week": 7,
        }.items():
            low, median, high = np.quantile(values[:, :day_count].sum(1), [0.05, 0.5, 0.95])
            records[-1][period] = f"{median:,.0f} ({low:,.0f} to {high:,.0f})"
    save_table("forecast-kikwit", records)
    print(f"There were {onsets[FUTURE_DAYS].sum():.0f} further cases.")


def main() -> None:
    start_benchmark()
    match sys.argv[1:]:
        case ["processes"]:
            measure_processes()
        case ["chains"]:
            measure_markov_chains()
        case ["outbreaks", *counts]:
            measure_outbreaks(*map(int, counts))
        case ["real", path]:
            measure_real_outbreak(path)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
