"""`fit_population` beside NumPyro's NUTS, on the theophylline study and on simulated subjects.

NUTS needs `make samplers-env`. The ESS of both samplers is ArviZ's bulk ESS of the returned draws.
"""

import argparse
import resource
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from arviz_stats.base import array_stats
from common import load_or_compute, start_benchmark, time_call
from known_likelihood import SAMPLERS_PYTHON
from result_tables import format_range, save_table
from torch import Tensor
from torch.distributions import HalfNormal, LogNormal, Normal

from sbi_cfmtr import GaussianNoise, Population, Task, fit_population

METHODS = ["fit_population", "nuts-noncentered", "nuts-mixed"]
HOURS = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
#: The groups' smallest ESS is taken over at most this many of them.
MAX_CHECKED_GROUPS = 100


def predict_concentration(theta: Tensor, design: Tensor) -> Tensor:
    ke, ka, clearance = theta[:, :3, None].exp().unbind(1)
    hours, dose = design.unbind(2)
    decay = (-ke * hours).exp() - (-ka * hours).exp()
    return ke * ka / (clearance * (ka - ke)) * dose * decay


def create_population() -> Population:
    typical = {"lKe": Normal(-2.5, 0.5), "lKa": Normal(0.5, 1.0), "lCl": Normal(-3.0, 0.5)}
    task = Task(
        typical | {"sd": LogNormal(-0.5, 0.5)},
        predict_concentration,
        noise=GaussianNoise("sd"),
        design_names=["Time", "Dose"],
        measured_names=["conc"],
    )
    return Population(task, dict.fromkeys(typical, HalfNormal(0.5)))


def simulate_study(subject_count: int, seed: int) -> pd.DataFrame:
    """Simulate subjects with the sampling times and the posterior means of the real study."""
    generator = np.random.default_rng(seed)
    hours = HOURS * generator.uniform(0.9, 1.1, (subject_count, len(HOURS)))
    dose = generator.uniform(3, 6, (subject_count, 1)) + 0 * hours
    theta = generator.normal([-2.458, 0.48, -3.223], [0.068, 0.688, 0.209], (subject_count, 3))
    values = predict_concentration(torch.tensor(theta), torch.tensor(np.stack([hours, dose], 2)))
    columns = {
        "Subject": np.arange(subject_count).repeat(len(HOURS)),
        "Time": hours,
        "Dose": dose,
        "conc": generator.normal(values, 0.711),
    }
    return pd.DataFrame({name: column.ravel() for name, column in columns.items()})


def run_fit_population(study: pd.DataFrame, seed: int, draw_count: int) -> dict:
    """Return the draws, (chain, draw, ...), and the cost."""
    result, seconds = time_call(
        lambda: fit_population(
            create_population(), study, "Subject", num_samples=draw_count, seed=seed
        )
    )
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    shape = (result.num_chains, -1)
    population = torch.cat([result.samples, result.sd_samples], 1)
    groups = result.select_group_samples(slice(MAX_CHECKED_GROUPS))[..., :3]
    return {
        "population": population.unflatten(0, shape).numpy(),
        "groups": groups.unflatten(0, shape).numpy(),
        "seconds": seconds,
        "solves_per_group": result.num_solves / len(result.groups),
        "peak_megabytes": peak_megabytes,
    }


def run_nuts(
    study: pd.DataFrame, seed: int, parameterization: str, options: argparse.Namespace
) -> dict:
    """Return the draws, (chain, draw, ...), and the cost."""
    if not SAMPLERS_PYTHON.exists():
        raise SystemExit("NumPyro needs a separate environment: run `make samplers-env`.")
    worker_path = Path(__file__).with_name("population_worker.py")
    target_ess = options.draws // 2  # As `fit_population` guarantees.
    names = ["Time", "Dose", "conc"]
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("study.npz", "draws.npz")]
        np.savez(paths[0], **{name: study[name].to_numpy().reshape(-1, 11) for name in names})
        arguments = [worker_path, *paths, parameterization, seed, target_ess, options.timeout]
        subprocess.run([SAMPLERS_PYTHON, *map(str, arguments)], check=True)
        return dict(np.load(paths[1]))


def measure_method(
    method: str, study: pd.DataFrame, seed: int, options: argparse.Namespace
) -> dict:
    """Run `method`, and return its figures."""
    if method == "fit_population":
        run = run_fit_population(study, seed, options.draws)
    else:
        run = run_nuts(study, seed, method.removeprefix("nuts-"), options)
    population = run.pop("population")
    groups = run.pop("groups")[:, :, :MAX_CHECKED_GROUPS]
    compute_ess = partial(array_stats.ess, chain_axis=0, draw_axis=1)
    return {name: float(value) for name, value in run.items()} | {
        "ess": float(compute_ess(population).min()),
        "group_ess": float(compute_ess(groups).min()),
        "mean": population.mean((0, 1)).tolist(),
        "sd": population.std((0, 1)).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the real study's CSV file")
    parser.add_argument("--subjects", type=int, default=1000, help="the size of a simulated study")
    parser.add_argument("--draws", type=int, default=4000, help="twice the target ESS")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--timeout", type=int, default=330, help="NUTS's limit in CPU seconds")
    options = parser.parse_args()
    start_benchmark()
    rows = []
    for seed in options.seeds:
        study = (
            pd.read_csv(options.data) if options.data else simulate_study(options.subjects, seed)
        )
        name = f"population-{'real' if options.data else options.subjects}-{options.draws}-{seed}"
        reference = None
        for method in options.methods:
            measure = partial(measure_method, method, study, seed, options)
            row = load_or_compute(f"{name}-{method}", measure)
            mean, sd = np.array(row.pop("mean")), np.array(row.pop("sd"))
            reference = reference or (mean, sd)
            row["ess_per_second"] = min(row["ess"], row["group_ess"]) / row["seconds"]
            row["max_mean_difference"] = np.abs((mean - reference[0]) / reference[1]).max()
            row["max_width_difference"] = np.abs(sd / reference[1] - 1).max()
            rows.append({"seed": seed, "method": method} | row)
    runs = pd.DataFrame(rows)
    print(runs.round(2).to_string(index=False))
    headings = {"method": "Method", "ess_per_second": "ESS per second", "seconds": "Seconds"}
    table = runs.groupby("method", sort=False)[["ess_per_second", "seconds"]].agg(format_range)
    save_table(
        f"population-{'real' if options.data else options.subjects}",
        table.reset_index().rename(columns=headings).to_dict("records"),
    )


if __name__ == "__main__":
    main()
