"""The CPU time of each method's draws and densities at new sets, with default arguments."""

from functools import partial

import pandas as pd
import torch
from accuracy import sample_evaluation_pairs
from common import compute_c2st, time_call
from methods import ACCURATE_SOLVER, LABELS, PluginModel, TrainedModel
from result_tables import format_number, format_range, save_table

from sbi_cfmtr import SetPosterior, Task

REPEAT_COUNT = 5


def compare_speed(name: str, task: Task, models: dict[str, TrainedModel]) -> None:
    """Time the methods alternately, so that a change in the machine's load affects them all."""
    torch.manual_seed(0)
    _, sets = sample_evaluation_pairs(task, REPEAT_COUNT + 1)
    rows = []
    for index, x_o in enumerate(sets):
        for method, model in models.items():
            draws, seconds = model.time_sampling(10_000, x_o)
            row = {"Method": LABELS[method], "10,000 draws": seconds}
            if hasattr(model, "log_prob"):
                _, seconds = time_call(partial(model.log_prob, draws[:1000], x_o))
                row["`log_prob` of 1,000 points"] = seconds
            if index == 0:  # The first set is a warm-up.
                continue
            if isinstance(model, PluginModel):
                row["`map`"] = time_call(partial(model.posterior.map, x_o))[1]
            rows.append(row)
    table = pd.DataFrame(rows).groupby("Method", sort=False).agg(format_seconds)
    save_table(f"speed-{name}", table.reset_index().to_dict("records"))
    error_rows = [
        {"Task": name, "Method": LABELS[method]} | measure_solver_error(model.posterior, sets[1:])
        for method, model in models.items()
        if isinstance(model, PluginModel)
    ]
    if error_rows:
        save_table(f"solver-error-{name}", error_rows)


def format_seconds(seconds: pd.Series) -> str:
    """Format the median and the range, or nothing if the method lacks the call."""
    if seconds.isna().all():
        return ""
    return f"{format_number(seconds.median())} ({format_range(seconds)})"


def measure_solver_error(posterior: SetPosterior, sets: torch.Tensor) -> dict[str, str]:
    """Compare the default solver's draws and densities with those of an accurate solver."""
    draws, accurate_draws = (
        posterior.sample((10_000,), sets[0], False, solver=solver)
        for solver in (None, ACCURATE_SOLVER)
    )
    theta = posterior.sample_batched((500,), sets, show_progress_bars=False)
    expected = posterior.log_prob_batched(theta, sets, solver=ACCURATE_SOLVER)
    errors = (posterior.log_prob_batched(theta, sets) - expected).abs()
    return {
        "C2ST of the draws": f"{compute_c2st(draws, accurate_draws):.3f}",
        "Mean error of `log_prob`": format_number(float(errors.mean())),
        "Errors over 1 nat": f"{(errors > 1).float().mean():.2%}",
        "Largest error": format_number(float(errors.max())),
    }
