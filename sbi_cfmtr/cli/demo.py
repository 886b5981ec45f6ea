"""The command `demo`: one network, two sets of measurements, a table and a figure."""

import time
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from ..exact.refinement import refine
from ..inference.trainer import FMPE_Transformer
from ..numerics.random import seed_globals
from ..report.formatting import encode_figure
from ..tasks.registry import get_task
from .outputs import OutputFiles

_TRUE_THETA = (0.4, 0.3, 0.3, 0.1, 0.15, 0.6)
_ROW_COUNTS = (4, 8)
_TIME_RANGE = (1, 3)
_SAMPLE_COUNT = 10_000
_EXACT_SAMPLE_COUNT = 2000


def run_demo(
    path: Path | None, *, step_count: int, simulation_count: int, seed: int, force: bool
) -> None:
    """Train, print the estimates, and save the figure at `path`, by default a new file."""
    figure = Figure(figsize=(13, 9), layout="constrained")
    path = path or _find_unused_path()
    file_format = path.suffix[1:].lower()
    if not path.parent.is_dir() or file_format not in figure.canvas.get_supported_filetypes():
        raise ValueError(
            f"--out must name an image, such as demo.png, in an existing directory; got {path}."
        )
    outputs = OutputFiles(path.parent, [path.name], force=force)
    with outputs.reserve():
        with seed_globals(seed):
            _train_and_plot(figure, step_count, simulation_count)
        outputs.write({path.name: encode_figure(figure, file_format, dpi=110)})
    print(f"Saved the figure as {path}")


def _train_and_plot(figure: Figure, step_count: int, simulation_count: int) -> None:
    """Use the public API as a user's script would, with the global generators."""
    task: Any = get_task("seir")  # Only this subclass of `Task` declares `plot`.
    inference = FMPE_Transformer.from_task(task, simulation_count)
    inference.train(steps=step_count)
    posterior = inference.build_posterior()

    true_theta = torch.tensor(_TRUE_THETA)
    console = Console(markup=False, highlight=False)
    columns = {
        "parameter": list(task.parameter_names),
        "truth": [f"{value:.2f}" for value in _TRUE_THETA],
    }
    subfigures = figure.subfigures(len(_ROW_COUNTS), squeeze=False).flat
    for row_count, subfigure in zip(_ROW_COUNTS, subfigures, strict=True):
        x_o = task.simulate(true_theta, torch.linspace(*_TIME_RANGE, row_count)[:, None])[0]
        start_time = time.perf_counter()
        samples = posterior.sample((_SAMPLE_COUNT,), x=x_o)
        elapsed_seconds = time.perf_counter() - start_time
        exact = refine(posterior, task, x_o, _EXACT_SAMPLE_COUNT, surrogate=True)
        console.print(
            f"{row_count} measurements: {_SAMPLE_COUNT:,} network draws in "
            f"{1000 * elapsed_seconds:.0f} ms; {len(exact.samples):,} exact draws from "
            f"{exact.num_solves:,} solves"
        )
        for label, draws in (("network", samples), ("exact", exact.samples)):
            cells = [f"{values.mean():.2f} ± {values.std():.2f}" for values in draws.T]
            columns[f"{label}, {row_count}"] = cells
        title = f"{row_count} measurements: the exact posterior"
        task.plot(exact.samples, x_o, true_theta, subfigure).suptitle(title)

    table = Table(*columns, title="Posterior mean ± sd")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*row)
    console.print(table)


def _find_unused_path() -> Path:
    """Return the first of demo.png, demo-2.png, ... that does not exist."""
    existing_paths = set(Path().glob("demo*.png"))
    numbered_paths = [Path(f"demo-{number}.png") for number in range(2, len(existing_paths) + 2)]
    return next(path for path in (Path("demo.png"), *numbered_paths) if path not in existing_paths)
