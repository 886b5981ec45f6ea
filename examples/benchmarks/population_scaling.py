"""The time and memory of `fit_population`, for up to 10,000 groups of three rows."""

import resource

import numpy as np
import pandas as pd
from common import start_benchmark, time_call
from result_tables import format_number, save_table
from torch.distributions import HalfNormal, LogNormal, Normal

from sbi_cfmtr import GaussianNoise, Population, Task, fit_population

GROUP_COUNTS = (10, 100, 1000, 10_000)
TIMES = np.array([0.5, 1.0, 2.0])


def simulate_study(group_count: int) -> pd.DataFrame:
    """Simulate exponential decays whose rates have a mean of 1 and an sd of 0.3."""
    generator = np.random.default_rng(group_count)
    rates = generator.normal(1, 0.3, (group_count, 1))
    measured = generator.normal(np.exp(-rates * TIMES), 0.05).ravel()
    sites = np.arange(group_count).repeat(len(TIMES))
    return pd.DataFrame({"site": sites, "t": np.tile(TIMES, group_count), "y": measured})


def main() -> None:
    start_benchmark()
    task = Task(
        {"rate": Normal(1.0, 0.5), "sd": LogNormal(-3.0, 1.0)},
        lambda theta, design: (-theta[:, :1] * design[..., 0]).exp(),
        noise=GaussianNoise("sd"),
        design_names=["t"],
        measured_names=["y"],
    )
    population = Population(task, {"rate": HalfNormal(0.5)})
    rows = []
    for group_count in GROUP_COUNTS:
        study = simulate_study(group_count)
        result, seconds = time_call(
            lambda study=study: fit_population(population, study, "site", seed=0)
        )
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        rows.append(
            {
                "Groups": f"{group_count:,}",
                "CPU seconds": format_number(seconds),
                "Peak memory, MB": f"{megabytes:,.0f}",
                "Solves for each group": format_number(result.num_solves / group_count),
                "sd of the rate": f"{result.sd_samples.mean():.3f} ± {result.sd_samples.std():.3f}",
            }
        )
    save_table("population-scaling", rows)


if __name__ == "__main__":
    main()
