"""Compare projected SVN with MCMC, and the subspace flow with the closed form, on fields."""

import argparse
from functools import partial

import arviz as az
import pandas as pd
import torch
from common import (
    EVALUATION_SEED,
    load_or_compute,
    load_or_train_model,
    measure_median_seconds,
    start_benchmark,
    time_call,
)
from result_tables import format_number, save_table
from torch import Tensor

from sbi_cfmtr import FMPE_Transformer, Task, get_task, refine, transport

CHAIN_COUNT = 16
WARM_UP_STEP_COUNT = 1000
SAMPLING_STEP_COUNT = 10_000
THINNING_INTERVAL = 10
STEP_SIZE = 0.7
#: R-hat and the effective sample size are computed at nodes with this stride.
DIAGNOSTIC_STRIDE = 17


def compute_errors(draws: Tensor, mean: Tensor, variance: Tensor) -> dict[str, float]:
    """Compute the errors of the moments of (n, D) `draws`, in the L² norm over the nodes."""
    mean_error = (draws.mean(0) - mean).norm()
    return {
        "Error of the mean, in sds": float(mean_error / variance.sum().sqrt()),
        "Relative error of the mean": float(mean_error / mean.norm()),
        "Relative error of the variance": float((draws.var(0) - variance).norm() / variance.norm()),
    }


def run_crank_nicolson(task: Task, x_o: Tensor) -> dict:
    """Run Rudolf and Sprungk's generalized pCN, which takes shorter steps in informed directions.

    Its proposal leaves the prior invariant, so the subspace affects only its efficiency.
    """
    torch.manual_seed(0)
    design, _ = task.schema.split_rows(x_o)
    subspace = transport.informed_subspace(task, design=design)
    basis = subspace.basis.float()
    step_sizes = STEP_SIZE / (1 + subspace.eigenvalues.float()).sqrt()
    correlation = (1 - STEP_SIZE**2) ** 0.5
    correlations = (1 - step_sizes**2).sqrt()
    z = torch.randn(CHAIN_COUNT, len(basis))
    log_likelihood = torch.full((CHAIN_COUNT,), -torch.inf)
    draws = []
    for step in range(WARM_UP_STEP_COUNT + SAMPLING_STEP_COUNT):
        noise = torch.randn_like(z)
        correction = (correlations - correlation) * (z @ basis)
        correction += (step_sizes - STEP_SIZE) * (noise @ basis)
        proposal = correlation * z + STEP_SIZE * noise + correction @ basis.T
        proposal_log_likelihood = task.log_likelihood(task.normalizer.to_theta(proposal), x_o)
        is_accepted = torch.rand(CHAIN_COUNT).log() < proposal_log_likelihood - log_likelihood
        z = proposal.where(is_accepted[:, None], z)
        log_likelihood = proposal_log_likelihood.where(is_accepted, log_likelihood)
        if step >= WARM_UP_STEP_COUNT and step % THINNING_INTERVAL == 0:
            draws.append(task.normalizer.to_theta(z))
    chains = torch.stack(draws, 1)
    data = az.from_dict({"posterior": {"theta": chains[..., ::DIAGNOSTIC_STRIDE].numpy()}})
    summary = az.summary(data, round_to=3)
    variance, mean = torch.var_mean(chains, (0, 1))
    quality = f"R-hat up to {summary['r_hat'].max()}, ESS from {summary['ess_bulk'].min():.0f}"
    return {"mean": mean.tolist(), "variance": variance.tolist(), "quality": quality}


def evaluate_projected_svn() -> list[dict[str, float]]:
    """Return the errors and the cost of ten runs on the nonlinear problem."""
    task = get_task("elliptic_nonlinear")
    x_o = task.get_observation(1)
    mcmc, seconds = load_or_compute("pcn", lambda: time_call(lambda: run_crank_nicolson(task, x_o)))
    print(f"pCN: {mcmc['quality']}, {seconds:.0f} s")
    mean = torch.tensor(mcmc["mean"])
    variance = torch.tensor(mcmc["variance"])
    rows = []
    for seed in range(10):
        result, seconds = time_call(partial(transport.fit, task, x_o, "psvn", seed=seed))
        errors = compute_errors(result.samples, mean, variance)
        rows.append(errors | {"Seconds": seconds})
    return rows


def evaluate_subspace_flow() -> list[dict[str, float]]:
    """Return the errors and the sampling time for 50 sets of the linear problem."""
    task = get_task("elliptic_linear", sensors="random", num_rows=(5, 15))
    posterior, seconds = load_or_train_model(
        "elliptic-subspace",
        lambda: FMPE_Transformer.from_task(task, subspace=True, seed=0, show_progress_bars=False),
        steps=None,
    )
    print(f"{posterior.subspace}; trained in {seconds:.0f} s")
    _, sets = task.get_data(50, seed=EVALUATION_SEED)
    print(refine(posterior, task, sets[0], seed=0))
    rows = []
    for x in sets:
        errors = compute_errors(posterior.sample((10_000,), x, seed=0), *task.exact_moments(x))
        seconds = measure_median_seconds(partial(posterior.sample, (1000,), x), repeat_count=1)
        rows.append(errors | {"Milliseconds for 1,000 fields": 1e3 * seconds})
    return rows


def main() -> None:
    studies = {"nonlinear": evaluate_projected_svn, "subspace": evaluate_subspace_flow}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(studies))
    name = parser.parse_args().study
    start_benchmark()
    statistics = pd.DataFrame(studies[name]()).agg(["median", "min", "max"]).map(format_number)
    statistics.index = ["Median", "Smallest", "Largest"]
    save_table(f"fields-{name}", statistics.T.reset_index(names="Quantity").to_dict("records"))


if __name__ == "__main__":
    main()
