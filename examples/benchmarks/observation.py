"""The posteriors of all methods for one observation, compared with the reference through ArviZ.

It includes `refine`, transport methods, and sbi's MCMC on the exact likelihood.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import arviz as az
import pandas as pd
import torch
from common import time_call
from methods import LABELS, PluginModel, TrainedModel
from sbi.inference import MCMCPosterior
from sbi.utils import mcmc_transform
from torch import Tensor
from xarray import DataTree

from sbi_cfmtr import SetPosterior, Task, refine, to_arviz, transport

DRAW_COUNT = 1000
#: Independent draws are split into this many chains, since R-hat needs several.
CHAIN_COUNT = 4
REFINEMENT_REPEAT_COUNT = 9
MCMC_WARMUP_STEPS = 200
#: The steps in which sbi's slice sampler tunes its width.
MCMC_TUNING_STEPS = 50


class McmcSettings(NamedTuple):
    """The number of chains, or 0 to skip MCMC, and the draws of each after its warm-up."""

    chain_count: int
    chain_length: int


class Measurement(NamedTuple):
    """A method's draws, and its cost for `DRAW_COUNT` draws or for all of its particles."""

    data_tree: DataTree
    seconds: float
    solve_count: float


def convert_draws(task: Task, draws: Tensor) -> DataTree:
    """Convert independent draws, (M, D), to an ArviZ posterior."""
    columns = draws.view(CHAIN_COUNT, -1, draws.shape[-1]).double().permute(2, 0, 1).numpy()
    return az.from_dict({"posterior": dict(zip(task.parameter_names, columns, strict=True))})


def measure_network(model: TrainedModel, task: Task, x_o: Tensor) -> Measurement:
    """Measure the second of two calls, since the first is a warm-up."""
    model.time_sampling(DRAW_COUNT, x_o)
    draws, seconds = model.time_sampling(DRAW_COUNT, x_o)
    return Measurement(convert_draws(task, draws), seconds, solve_count=0)


def measure_refinement(posterior: SetPosterior, task: Task, x_o: Tensor) -> Measurement:
    """Measure the run of `refine` that has the median number of solves."""
    run_refinement = partial(refine, posterior, task, x_o, DRAW_COUNT)
    runs = [time_call(run_refinement) for _ in range(REFINEMENT_REPEAT_COUNT)]
    result, seconds = sorted(runs, key=lambda run: run[0].num_solves)[len(runs) // 2]
    return Measurement(to_arviz(result), seconds, result.num_solves)


def measure_transport(method: str, task: Task, x_o: Tensor) -> Measurement:
    """Measure one fit of a transport method with its default settings."""
    result, seconds = time_call(lambda: transport.fit(task, x_o, method))
    return Measurement(to_arviz(result, num_samples=DRAW_COUNT), seconds, result.num_solves)


def measure_mcmc(settings: McmcSettings, task: Task, x_o: Tensor) -> Measurement:
    """Measure sbi's slice sampler, and scale its cost to an ESS of `DRAW_COUNT`.

    The cost excludes the warm-up, which many short chains would inflate.
    """
    prior = task.get_prior()
    batch_sizes = []

    def compute_potential(theta: Tensor, x_o: Tensor) -> Tensor:
        batch_sizes.append(len(torch.atleast_2d(theta)))
        return task.log_likelihood(theta, x_o) + prior.log_prob(theta)

    posterior = MCMCPosterior(
        compute_potential,
        prior,
        mcmc_transform(prior),
        thin=1,
        warmup_steps=MCMC_WARMUP_STEPS,
        num_chains=settings.chain_count,
    )
    draw_count = settings.chain_count * settings.chain_length
    data_tree, seconds = time_call(lambda: to_arviz(posterior, x_o, task, num_samples=draw_count))
    step_count = settings.chain_length + MCMC_WARMUP_STEPS + MCMC_TUNING_STEPS
    ess = az.summary(data_tree, round_to=6)["ess_bulk"].min()
    cost_factor = (settings.chain_length / step_count) * (DRAW_COUNT / ess)
    return Measurement(data_tree, cost_factor * seconds, cost_factor * sum(batch_sizes))


def tabulate_errors(reference: DataTree, measurements: dict[str, Measurement]) -> pd.DataFrame:
    """Return each method's errors in reference sds, its convergence diagnostics, and its cost."""
    expected = az.summary(reference, round_to=6)
    rows = {}
    for label, measurement in measurements.items():
        summary = az.summary(measurement.data_tree, round_to=6)
        sd_ratios = summary["sd"] / expected["sd"]
        rows[label] = {
            "max mean error, sd": ((summary["mean"] - expected["mean"]) / expected["sd"])
            .abs()
            .max(),
            "min sd ratio": sd_ratios.min(),
            "max sd ratio": sd_ratios.max(),
            "R-hat": summary["r_hat"].max(),
            "ESS": summary["ess_bulk"].min(),
            "seconds": measurement.seconds,
            "solves": measurement.solve_count,
        }
    return pd.DataFrame(rows).T


def save_forest_plot(data_trees: dict[str, DataTree], parameter_count: int, path: Path) -> None:
    """Plot the intervals of each parameter under each posterior."""
    # ArviZ omits a posterior that has fewer chains or draws than another.
    common_slices = {
        dim: slice(min(tree.posterior.sizes[dim] for tree in data_trees.values()))
        for dim in ("chain", "draw")
    }
    figure_size = (10, 1.5 + 0.15 * len(data_trees) * parameter_count)
    plot = az.plot_forest(
        {label: tree.isel(common_slices) for label, tree in data_trees.items()},
        combined=True,
        figure_kwargs={"figsize": figure_size, "layout": "constrained"},
    )
    plot.add_legend("model", loc="outside right upper")
    path.parent.mkdir(parents=True, exist_ok=True)
    plot.savefig(path, dpi=100, bbox_inches="tight")


def compare_posteriors(
    task: Task,
    models: dict[str, TrainedModel],
    transport_methods: list[str],
    observation_index: int,
    mcmc: McmcSettings,
    result_directory: Path,
) -> None:
    """Print each method's errors and cost at one numbered observation, and save a forest plot."""
    torch.manual_seed(0)
    x_o = task.get_observation(observation_index)
    reference = convert_draws(task, task.get_reference_posterior_samples(observation_index))
    measurements = {}
    for method, model in models.items():
        label = LABELS[method]
        measurements[label] = measure_network(model, task, x_o)
        if isinstance(model, PluginModel):
            measurements[f"{label}, refined"] = measure_refinement(model.posterior, task, x_o)
    for method in transport_methods:
        measurements[method] = measure_transport(method, task, x_o)
    if mcmc.chain_count:
        measurements["sbi's MCMC"] = measure_mcmc(mcmc, task, x_o)

    print(tabulate_errors(reference, measurements).to_string(float_format="{:,.3f}".format))
    data_trees = {label: measurement.data_tree for label, measurement in measurements.items()}
    path = result_directory / f"observation-{observation_index}.png"
    save_forest_plot({"reference": reference, **data_trees}, len(task.parameter_names), path)
