"""The CPU time of each public call, as parameters, rows, sets and draws grow.

The problem is a cosine series, fitted to points on a line. Each problem size runs in a
separate process, so that its peak memory can be measured.
"""

import argparse
import math
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pandas as pd
import torch
from common import (
    OUTPUT_DIRECTORY,
    load_or_compute,
    measure_median_seconds,
    start_benchmark,
    time_call,
)
from result_tables import format_number, save_table
from torch import Tensor

from sbi_cfmtr import (
    FMPE_Transformer,
    GaussianNoise,
    Task,
    check_calibration,
    check_observation,
    choose_designs,
    load_posterior,
    predict,
    rank_designs,
    read_table,
    refine,
    refine_batched,
    sample_posterior,
    to_arviz,
    truncate_prior,
)

#: The numbers of parameters and of rows.
PROBLEM_SIZES = ["3x10", "3x1000", "30x10"]
STEP_COUNT = 400


def create_cosine_task(parameter_count: int, max_row_count: int) -> Task:
    """Create a linear-Gaussian task whose sets have 2 to `max_row_count` rows."""
    orders = torch.arange(parameter_count)

    def forward(theta: Tensor, design: Tensor) -> Tensor:
        return (math.pi * orders * design).cos() @ (theta / (1 + orders))[..., None]

    def sample_design(set_count: int, row_count: int) -> Tensor:
        return torch.rand(set_count, row_count, 1)

    prior = torch.distributions.MultivariateNormal(
        torch.zeros(parameter_count), torch.eye(parameter_count)
    )
    noise = GaussianNoise(0.1 * math.sqrt(max_row_count))
    return Task(prior, forward, sample_design, noise, num_rows=(2, max_row_count))


def measure_calls(parameter_count: int, max_row_count: int) -> dict[str, float]:
    """Return the CPU milliseconds of each call, and the peak memory."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task = create_cosine_task(parameter_count, max_row_count)
    path = OUTPUT_DIRECTORY / f"calls-{parameter_count}x{max_row_count}.safetensors"
    theta, x = task.get_data(1000)
    x_o = task.get_observation(10)
    inference = FMPE_Transformer.from_task(task, 5000, show_progress_bars=False)
    seconds = {
        "`train`, one step": time_call(lambda: inference.train(steps=STEP_COUNT))[1] / STEP_COUNT
    }
    # The default solver depends on the trained flow, which would hide the effect of size.
    posterior = inference.build_posterior(solver=2)
    draws = posterior.sample((1000,), x_o)
    posterior.save(path)
    table_path = path.with_suffix(".csv")
    pd.DataFrame(x_o.numpy(), columns=task.schema.columns).to_csv(table_path, index=False)
    candidates = task.sample_design(1, 20)[0]

    def append_simulations() -> None:
        FMPE_Transformer(task.get_prior(), design_columns=1).append_simulations(theta, x)

    fast_calls = {
        "`append_simulations`, 1,000 sets": append_simulations,
        "`load_posterior`": lambda: load_posterior(path),
        "`read_table`": lambda: read_table(table_path, task),
        "`sample`, 1 draw": lambda: posterior.sample((1,), x_o),
        "`sample`, 10,000 draws": lambda: posterior.sample((10_000,), x_o),
        "`log_prob`, 1,000 points": lambda: posterior.log_prob(draws, x_o),
        "`to_arviz`, 1,000 draws": lambda: to_arviz(posterior, x_o, task, num_samples=1000),
        "`predict`, 20 rows": lambda: predict(posterior, candidates, task=task, x_o=x_o),
    }
    slow_calls = {
        "`sample`, 100,000 draws": lambda: posterior.sample((100_000,), x_o, False),
        "`sample_batched`, 1,000 sets × 100 draws": lambda: posterior.sample_batched(
            (100,), x, show_progress_bars=False
        ),
        "`map`": lambda: posterior.map(x_o),
        "`truncate_prior`": lambda: truncate_prior(posterior, x_o),
        "`refine`": lambda: refine(posterior, task, x_o),
        "`refine_batched`, 16 sets": lambda: refine_batched(
            posterior, task, x[:16], show_progress_bars=False
        ),
        "`sample_posterior`": lambda: sample_posterior(task, x_o),
        "`check_calibration`, 200 sets": lambda: check_calibration(posterior, task, 200),
        "`check_observation`": lambda: check_observation(posterior, task, x_o),
        "`rank_designs`, 20 candidates": lambda: rank_designs(posterior, task, x_o, candidates),
        "`choose_designs`, 2 of them": lambda: choose_designs(posterior, task, x_o, candidates, 2),
    }
    seconds |= {name: measure_median_seconds(call, 3) for name, call in fast_calls.items()}
    seconds |= {name: time_call(call)[1] for name, call in slow_calls.items()}
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    milliseconds = {name: 1e3 * duration for name, duration in seconds.items()}
    return milliseconds | {"Peak memory of all these calls, in MB": peak_megabytes}


def measure_in_subprocess(size: str) -> dict[str, float]:
    """Run `measure_calls` in a new process, for a `size` such as "2x200"."""
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        return pool.submit(measure_calls, *map(int, size.split("x"))).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=PROBLEM_SIZES, help="PARAMETERSxROWS")
    sizes = parser.parse_args().sizes
    start_benchmark()
    table = {
        size: load_or_compute(f"calls/{size}", partial(measure_in_subprocess, size))
        for size in sizes
    }
    entries = pd.DataFrame(table).map(format_number).reset_index(names="Call")
    save_table("calls", entries.to_dict("records"))


if __name__ == "__main__":
    main()
