"""KL divergence from the exact posterior, against the number of solves and against CPU time."""

import math
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from common import (
    EVALUATION_SEED,
    load_or_compute,
    load_or_train_from_task,
    load_result,
    read_conditions,
)
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from methods import LABELS, PLUGIN_METHODS, PluginModel, Run, load_or_train_method
from result_tables import describe_hardware, format_estimate, format_number, save_table
from torch import Tensor

from sbi_cfmtr import SetPosterior, Task
from sbi_cfmtr.numerics.statistics import compute_effective_size
from sbi_cfmtr.surrogates.substitution import substitute_surrogate

#: Evaluation sets are sampled in blocks, so that a larger count keeps the first sets.
BLOCK_SIZE = 512
#: These methods solve an ODE adaptively for each set, and are scored on one block.
SLOW_METHODS = ("fmpe", "bayesflow")
DRAWS_PER_ROUND = 400
MAX_ROUND_COUNT = 10
MIN_ESS = 100
EFFICIENCY_SET_COUNT = 128
EFFICIENCY_DRAWS = 2000


def sample_evaluation_pairs(task: Task, set_count: int) -> tuple[Tensor, Tensor]:
    """Return the first `set_count` pairs of parameters and sets of a fixed sequence."""
    seeds = [EVALUATION_SEED + 100 * index for index in range(math.ceil(set_count / BLOCK_SIZE))]
    blocks = [task.get_data(BLOCK_SIZE, seed) for seed in seeds]
    theta, x = (torch.cat(tensors)[:set_count] for tensors in zip(*blocks, strict=True))
    return theta, x


def sample_weighted_draws(
    posterior: SetPosterior, task: Task, x_o: Tensor, draw_count: int
) -> tuple[Tensor, Tensor]:
    """Return the network's draws for one set, and their log prior minus their log density."""
    flow = posterior.create_flow(task.schema.parse_observation(x_o))
    noise = torch.randn(1, draw_count, len(posterior.parameter_names))
    (z,), (log_q,) = flow.sample_and_log_prob(noise)
    normalizer = posterior.normalizer
    return normalizer.to_theta(z), normalizer.compute_log_prior(z) - log_q


def sample_log_weights(posterior: SetPosterior, task: Task, x_o: Tensor, draw_count: int) -> Tensor:
    """Return the log importance weights of the network's draws for one set."""
    theta, log_ratios = sample_weighted_draws(posterior, task, x_o, draw_count)
    return (task.log_likelihood(theta, x_o) + log_ratios).nan_to_num(-math.inf)


def estimate_surrogate_kl(posterior: SetPosterior, task: Task, x_o: Tensor) -> float:
    """Return the KL divergence from the exact posterior to that of `surrogate="only"`."""
    theta, log_ratios = sample_weighted_draws(posterior, task, x_o, DRAWS_PER_ROUND)
    exact, approximate = (
        (model.log_likelihood(theta, x_o) + log_ratios).double().nan_to_num(-1e30).log_softmax(0)
        for model in (task, substitute_surrogate(task, posterior.surrogate))
    )
    return float(exact.exp() @ (exact - approximate))


def compute_exact_scores(proposal: SetPosterior, task: Task, theta: Tensor, x: Tensor) -> dict:
    """Return log p(θ | x) of each pair, and the median standard error of the log evidence.

    The evidence comes from importance sampling, whose tendency to underestimate it can only
    increase the KL of every method.
    """
    torch.manual_seed(0)
    scores = []
    standard_errors = []
    for true_theta, x_o in zip(theta, x, strict=True):
        log_weights = torch.empty(0)
        for _ in range(MAX_ROUND_COUNT):
            new_log_weights = sample_log_weights(proposal, task, x_o, DRAWS_PER_ROUND)
            log_weights = torch.cat([log_weights, new_log_weights])
            if (ess := compute_effective_size(log_weights)) >= MIN_ESS:
                break
        log_joint = task.log_likelihood(true_theta, x_o) + task.get_prior().log_prob(true_theta)
        score = float(log_joint - log_weights.logsumexp(0)) + math.log(len(log_weights))
        scores.append(round(score, 3))
        standard_errors.append(math.sqrt(max(1 / ess - 1 / len(log_weights), 0)))
    return {"log_p": scores, "median_error": pd.Series(standard_errors).median()}


def measure_run(run: Run, task_name: str, task: Task, set_count: int) -> dict:
    """Train one method, and return its cost and its log density at each evaluation pair."""
    if run.method in SLOW_METHODS:
        set_count = min(set_count, BLOCK_SIZE)
    theta, x = sample_evaluation_pairs(task, set_count)
    model = load_or_train_method(run, task_name, task)
    torch.manual_seed(0)
    result = {
        "method": run.method,
        "solves": run.solve_count,
        "steps": run.steps if run.method in PLUGIN_METHODS else None,
        "training_s": model.training_seconds,
    }
    if isinstance(model, PluginModel):
        ess = [
            compute_effective_size(sample_log_weights(model.posterior, task, x_o, EFFICIENCY_DRAWS))
            for x_o in x[:EFFICIENCY_SET_COUNT]
        ]
        result["efficiency"] = pd.Series(ess).median() / EFFICIENCY_DRAWS
        if model.posterior.surrogate is not None:
            kl = pd.Series(
                estimate_surrogate_kl(model.posterior, task, x_o) for x_o in x[:BLOCK_SIZE]
            )
            result |= {"surrogate_kl": kl.mean(), "surrogate_kl_se": kl.sem()}
    result["log_q"] = [round(value, 3) for value in model.score_pairs(theta, x).tolist()]
    return result


def load_result_table(result_directory: Path) -> pd.DataFrame:
    """Return one row for each run in `result_directory`, without the times of other CPUs."""
    log_p = pd.Series(load_result(result_directory / "exact.json")["log_p"])
    rows = []
    for path in result_directory.glob("*-*.json"):
        result = load_result(path)
        if describe_hardware() not in read_conditions(path):
            result["training_s"] = math.nan
        kl = (log_p - pd.Series(result.pop("log_q"))).dropna()
        rows.append({**result, "kl": kl.mean(), "kl_se": kl.sem(), "sets": len(kl)})
    table = pd.DataFrame(rows).astype({"method": pd.CategoricalDtype(list(LABELS))})
    return table.sort_values(["solves", "method", "training_s"])


def format_run(run: pd.Series) -> dict[str, str]:
    """Return the entries of a row of `load_result_table`, without those that the run lacks."""
    entries = {
        "Method": LABELS[run.method] + (f", {run.steps:,.0f} steps" if pd.notna(run.steps) else ""),
        "Solves": f"{run.solves:,}",
        "KL": format_estimate(run.kl, run.kl_se),
    }
    if pd.notna(run.training_s):
        entries["CPU seconds"] = format_number(run.training_s)
    if run.method in PLUGIN_METHODS:
        entries["Efficiency"] = f"{run.efficiency:.0%}"
    if pd.notna(run.get("surrogate_kl")):
        entries["KL of the surrogate"] = format_estimate(run.surrogate_kl, run.surrogate_kl_se)
    return entries


def plot_accuracy(table: pd.DataFrame, title: str) -> Figure:
    """Plot KL against solves for the longest run of each budget, and against time for all runs."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    solve_axes, time_axes = figure.subplots(1, 2, sharey=True)
    for index, (method, label) in enumerate(LABELS.items()):
        runs = table[table.method == method]
        longest_runs = runs.drop_duplicates("solves", keep="last")
        style = {"color": f"C{index}", "marker": "os^vD"[index]}
        if len(longest_runs):
            solve_axes.errorbar(
                longest_runs.solves, longest_runs.kl, longest_runs.kl_se, label=label, **style
            )
        time_axes.errorbar(runs.training_s, runs.kl, runs.kl_se, linestyle="", **style)
    solve_axes.set(xscale="log", yscale="log", xlabel="solves", ylabel=f"{title}: KL, nats")
    time_axes.set(xscale="log", xlabel="CPU seconds of training")
    for axes in (solve_axes, time_axes):
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:,g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    handles, labels = solve_axes.get_legend_handles_labels()
    time_axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def compare_accuracy(
    task_name: str, task: Task, runs: list[Run], set_count: int, result_directory: Path
) -> None:
    """Measure the `runs` that `result_directory` lacks, then print and plot all of its results."""
    for run in runs:
        compute_result = partial(measure_run, run, task_name, task, set_count)
        load_or_compute(run.name, compute_result, result_directory)

    def compute_reference() -> dict:
        _, solve_count, steps = max(runs, key=lambda run: run.solve_count)
        proposal, _ = load_or_train_from_task(task_name, task, solve_count, steps)
        return compute_exact_scores(proposal, task, *sample_evaluation_pairs(task, set_count))

    reference = load_or_compute("exact", compute_reference, result_directory)
    print(f"Median standard error of a set's log evidence: {reference['median_error']:.3f}")
    table = load_result_table(result_directory)
    save_table(f"accuracy-{task_name}", [format_run(run) for _, run in table.iterrows()])
    plot_accuracy(table, task_name).savefig(result_directory / "accuracy.png", dpi=100)
