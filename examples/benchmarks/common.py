"""Utilities shared by all benchmarks: cached models and results, CPU timing, and C2ST."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from result_tables import OUTPUT_DIRECTORY, cached_conditions, describe_conditions
from sbi.utils.metrics import c2st
from torch import Tensor

from sbi_cfmtr import FMPE_Transformer, SetPosterior, Task, get_task, load_posterior

EVALUATION_SEED = 2718
#: The number of solves and of training steps of each task's standard model.
STANDARD_BUDGETS = {"seir": (1000, None), "darcy": (10_000, None)}


def start_benchmark() -> None:
    """Limit torch to one thread, create the output directory, and print the hardware."""
    torch.set_num_threads(1)
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print(f"One thread, {describe_conditions()}", flush=True)


def time_call[T](call: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `call`, and its CPU time in seconds."""
    start_time = time.process_time()
    result = call()
    return result, time.process_time() - start_time


def measure_median_seconds(call: Callable[[], object], repeat_count: int = 5) -> float:
    """Return the median CPU time of `repeat_count` calls, after one warm-up call."""
    call()
    return statistics.median(time_call(call)[1] for _ in range(repeat_count))


def load_or_compute[T](
    name: str, compute: Callable[[], T], directory: Path = OUTPUT_DIRECTORY
) -> T:
    """Cache a result as JSON, so that a benchmark resumes. Delete the file to measure again.

    A second file records the commit and the CPU, which each table of this process then names.
    """
    path = directory / f"{name}.json"
    if not path.exists():
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".conditions").write_text(describe_conditions())
        path.write_text(text)
    return load_result(path)


def load_result(path: Path) -> Any:
    """Return a cached result, and add its conditions to those that the tables name."""
    cached_conditions.add(read_conditions(path))
    return json.loads(path.read_text())


def read_conditions(path: Path) -> str:
    """Return the commit, the CPU and the versions of the result in `path`."""
    return path.with_suffix(".conditions").read_text()


def load_or_train_model(
    name: str,
    create_trainer: Callable[[], FMPE_Transformer],
    steps: int | None,
    seed: int = 0,
) -> tuple[SetPosterior, float]:
    """Return the cached model `name`, and the CPU seconds of `create_trainer` and of training."""
    path = OUTPUT_DIRECTORY / f"{name}.safetensors"

    def train_model() -> None:
        inference = create_trainer()
        inference.train(steps=steps, seed=seed)
        inference.build_posterior().save(path)
        losses = ", ".join(f"{loss:.2f}" for loss in inference.summary["validation_loss"][::4])
        print(f"{name}: validation losses {losses}", file=sys.stderr)

    seconds = load_or_compute(f"{name}-seconds", lambda: time_call(train_model)[1])
    return load_posterior(path), seconds


def load_or_train_from_task(
    name: str, task: Task, solve_count: int, steps: int | None = None, seed: int = 0
) -> tuple[SetPosterior, float]:
    """Return a cached model from `from_task` with default settings, and its CPU seconds."""
    return load_or_train_model(
        f"{name}-task-{solve_count}"
        + (f"-{steps}" if steps else "")
        + (f"-seed-{seed}" if seed else ""),
        lambda: FMPE_Transformer.from_task(task, solve_count, seed=seed, show_progress_bars=False),
        steps,
        seed,
    )


def load_standard_model(name: str) -> tuple[Task, SetPosterior, int]:
    """Return a task, its model with the standard budget, and that model's number of solves."""
    task = get_task(name)
    solve_count, steps = STANDARD_BUDGETS[name]
    posterior, _ = load_or_train_from_task(name, task, solve_count, steps)
    return task, posterior, solve_count


def compute_c2st(draws: Tensor, other_draws: Tensor) -> float:
    """Return the accuracy of an MLP classifier with two layers of 10 D units, over 5 folds."""
    return float(c2st(draws, other_draws, classifier="mlp"))
