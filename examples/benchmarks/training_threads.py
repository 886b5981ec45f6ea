"""The wall-clock and CPU time of training on 10,000 stored sets, with one thread and with two.

Without `--busy`, it needs an idle machine with at least two cores, and takes about a minute.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from result_tables import format_number, save_table
from torch import Tensor

from sbi_cfmtr import FMPE_Transformer, Task, get_task
from sbi_cfmtr.training.progress import NullTracker

SET_COUNT = 10_000
THREAD_COUNTS = (1, 2)


class TimingTracker(NullTracker):
    """A tracker that records the step, the wall-clock time and the CPU time of each validation."""

    def __init__(self) -> None:
        self.records: list[tuple[int, float, float]] = []

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        self.records.append((step, time.perf_counter(), time.process_time()))


@contextmanager
def run_busy_processes(process_count: int) -> Iterator[None]:
    """Run `process_count` processes that each occupy a core during a block."""
    with ExitStack() as stack:
        for _ in range(process_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def time_training(task: Task, theta: Tensor, x: Tensor, step_count: int) -> np.ndarray:
    """Return the wall-clock and CPU milliseconds of a step, from the first validation on."""
    tracker = TimingTracker()
    inference = FMPE_Transformer(
        task.get_prior(),
        design_columns=len(task.schema.design),
        tracker=tracker,
        show_progress_bars=False,
    )
    inference.append_simulations(theta, x).train(steps=step_count, seed=0)
    differences = np.subtract(tracker.records[-1], tracker.records[0])
    return 1e3 * differences[1:] / differences[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["seir", "darcy"])
    parser.add_argument("--steps", type=int, default=100, help="the steps of each training")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--busy", type=int, default=0, help="the number of competing processes")
    arguments = parser.parse_args()

    rows = []
    for name in arguments.tasks:
        task = get_task(name)
        torch.set_num_threads(1)
        theta, x = task.get_data(SET_COUNT, seed=0)
        times = {thread_count: [] for thread_count in THREAD_COUNTS}
        with run_busy_processes(arguments.busy):
            for thread_count in arguments.repeats * THREAD_COUNTS:
                torch.set_num_threads(thread_count)
                times[thread_count].append(time_training(task, theta, x, arguments.steps))
        (one_wall, one_cpu), (two_wall, two_cpu) = (np.median(runs, 0) for runs in times.values())
        rows.append(
            {
                "Task": name,
                "Busy processes": arguments.busy,
                "CPU time of a step on one thread, ms": format_number(one_cpu),
                "CPU time of two threads, relative": format_number(two_cpu / one_cpu, 3),
                "Speed of two threads, relative": format_number(one_wall / two_wall, 3),
            }
        )
    save_table("threads-busy" if arguments.busy else "threads-idle", rows)


if __name__ == "__main__":
    main()
