"""The default network and `refine` against grids, for each kind of prior, in one training.

Each measured column depends on the parameters of one kind, so the posterior factorizes into
distributions of one or two dimensions. Their grids use only NumPy and SciPy.

    python examples/benchmarks/prior_kinds.py [SOLVES]
"""

import math
import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from common import load_or_compute, start_benchmark, time_call
from result_tables import save_table
from scipy import special, stats
from torch import Tensor

from sbi_cfmtr import FMPE_Transformer, GaussianNoise, Task, refine

DEFAULT_SOLVE_COUNT = 10_000
DRAW_COUNT = 4000
NOISE_SD = 0.2
SLOPE = 0.3
TRUNCATED = stats.truncnorm(-1, math.inf, loc=0.5, scale=0.5)
NEW_STYLE = stats.truncate(stats.Normal(mu=0, sigma=1), lb=-0.5, ub=2)
ORDERED = stats.gamma(3, scale=0.3)
SIMPLEX = stats.dirichlet([1, 2, 3])
KINDS = {
    "`truncnorm`": ["rate"],
    "`truncate(Normal)`, with a fixed parameter": ["offset"],
    "The constraint a < b": ["a", "b"],
    "A simplex of three components": ["p", "q", "r"],
}


def predict_columns(theta: Tensor, design: Tensor) -> Tensor:
    """Return the four measured columns, (B, N, 4)."""
    rate, offset, slope, a, b, p, q, _ = theta.T[..., None]
    t = design[..., 0]
    return torch.stack([rate * t, offset + slope * t, a * (1 - t) + b * t, 2 * (p + q * t)], -1)


def create_task() -> Task:
    """Create the task that has all kinds of priors."""
    return Task(
        {
            "rate": TRUNCATED,
            "offset": NEW_STYLE,
            "slope": SLOPE,
            "a": ORDERED,
            "b": ORDERED,
            ("p", "q", "r"): SIMPLEX,
        },
        predict_columns,
        lambda set_count, row_count: torch.rand(set_count, row_count, 1),
        GaussianNoise(NOISE_SD),
        num_rows=(2, 10),
        constraint=lambda theta: theta[:, 3] < theta[:, 4],
    )


def iterate_grids(t: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each kind's grid points, (K, G), their log prior masses, and predictions, (G, N)."""
    midpoints = (np.arange(600) + 0.5) / 600
    rate = 4 * midpoints
    yield rate[None], TRUNCATED.logpdf(rate), rate[:, None] * t
    offset = -0.5 + 2.5 * midpoints
    yield offset[None], NEW_STYLE.logpdf(offset), offset[:, None] + SLOPE * t
    first, second = (axis.ravel() for axis in np.meshgrid(midpoints, midpoints))
    a = 6 * first
    b = a + 6 * second
    prediction = a[:, None] * (1 - t) + b[:, None] * t
    yield np.stack([a, b]), ORDERED.logpdf(a) + ORDERED.logpdf(b), prediction
    points = np.stack([first, (1 - first) * second, (1 - first) * (1 - second)])
    prediction = 2 * (points[0, :, None] + points[1, :, None] * t)
    yield points, SIMPLEX.logpdf(points) + np.log1p(-first), prediction


def compute_grid_posterior(x_o: Tensor) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the means and the sds of the parameters in `KINDS`, and the log evidence."""
    t, *columns = x_o.double().numpy().T
    means = []
    sds = []
    log_evidence = 0.0
    for (points, log_prior, prediction), measured in zip(iterate_grids(t), columns, strict=True):
        log_weights = special.log_softmax(log_prior)
        log_weights += stats.norm.logpdf(measured, prediction, NOISE_SD).sum(1)
        log_evidence += special.logsumexp(log_weights)
        weights = special.softmax(log_weights)
        means.append(points @ weights)
        sds.append(np.sqrt((points - means[-1][:, None]) ** 2 @ weights))
    return np.concatenate(means), np.concatenate(sds), log_evidence


def measure_errors(solve_count: int) -> list[dict[str, object]]:
    """Train with the default settings, and compare the ten numbered observations."""
    task = create_task()
    inference = FMPE_Transformer.from_task(task, solve_count, seed=0, show_progress_bars=False)
    _, seconds = time_call(lambda: inference.train(seed=0))
    print(f"Training took {seconds:.0f} CPU-seconds.", flush=True)
    posterior = inference.build_posterior()
    kinds = [kind for kind, names in KINDS.items() for _ in names]
    indices = [task.parameter_names.index(name) for names in KINDS.values() for name in names]
    records = []
    for number in range(1, 11):
        x_o = task.get_observation(number)
        mean, sd, log_evidence = compute_grid_posterior(x_o)
        exact = refine(posterior, task, x_o, DRAW_COUNT, seed=number)
        network_draws = posterior.sample((DRAW_COUNT,), x_o, seed=number)
        for method, draws, evidence_error in (
            ("Network", network_draws, math.nan),
            ("`refine`", exact.samples, abs(exact.log_evidence - log_evidence)),
        ):
            values = draws[:, indices].double().numpy()
            errors = abs(values.mean(0) - mean) / sd, abs(values.std(0) / sd - 1)
            records += [
                {
                    "Method": method,
                    "Prior": kind,
                    "Mean": mean_error,
                    "sd": sd_error,
                    "Log evidence": evidence_error,
                }
                for kind, mean_error, sd_error in zip(kinds, *errors, strict=True)
            ]
    return records


def main() -> None:
    """Print the largest errors over the observations and each kind's parameters."""
    start_benchmark()
    solve_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_SOLVE_COUNT
    records = load_or_compute(f"prior-kinds-{solve_count}", lambda: measure_errors(solve_count))
    errors = pd.DataFrame(records).groupby(["Method", "Prior"], sort=False).max()
    entries = errors.map("{:.3f}".format, na_action="ignore").fillna("")
    save_table("priors", entries.reset_index().to_dict("records"))


if __name__ == "__main__":
    main()
