"""The CPU time and the peak memory of each command on SEIR, with its start-up."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from common import EVALUATION_SEED, OUTPUT_DIRECTORY, load_standard_model, start_benchmark
from result_tables import format_number, save_table

from sbi_cfmtr import Task

COMMANDS = (
    "--help",
    "tasks seir",
    "simulate seir --num-simulations 10000",
    "simulate seir --num-simulations 100000",
    "train seir --num-simulations 1000 --steps 100",
    "fit seir 1.csv",
    "infer MODEL 1.csv",
    "infer MODEL 100.csv --group subject",
    "infer MODEL 1000.csv --group subject",
    "infer MODEL 1000.csv --group subject --no-refine",
    "check MODEL",
    "design MODEL 1.csv",
)
SUBJECT_COUNTS = (1, 100, 1000)


def start_command(
    *arguments: object, launcher: tuple[str, ...] = (), directory: Path | None = None
) -> subprocess.Popen:
    """Start the command line with one thread and without output."""
    return subprocess.Popen(
        [sys.executable, "-m", *launcher, "sbi_cfmtr", *map(str, arguments)],
        cwd=directory,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def run_command(
    *arguments: object, launcher: tuple[str, ...] = (), directory: Path | None = None
) -> dict[str, str]:
    """Run a command to completion, and return its CPU time and peak memory."""
    process = start_command(*arguments, launcher=launcher, directory=directory)
    _, status, usage = os.wait4(process.pid, 0)
    return {
        "CPU seconds": format_number(usage.ru_utime + usage.ru_stime),
        "Peak memory, MB": format_number(usage.ru_maxrss / 1e3),
        "Exit status": str(os.waitstatus_to_exitcode(status)),
    }


def write_subjects(task: Task, subject_count: int, path: Path) -> None:
    """Write a table of simulated sets, with the column `subject`."""
    _, x = task.get_data(subject_count, seed=EVALUATION_SEED)
    table = pd.DataFrame(x.flatten(0, 1).numpy(), columns=task.schema.columns)
    table.assign(subject=table.index // x.shape[1]).dropna().to_csv(path, index=False)


def main() -> None:
    start_benchmark()
    task, posterior, _ = load_standard_model("seir")
    rows = []
    with tempfile.TemporaryDirectory(dir=OUTPUT_DIRECTORY) as directory_name:
        directory = Path(directory_name)
        posterior.save(directory / "MODEL")
        for count in SUBJECT_COUNTS:
            write_subjects(task, count, directory / f"{count}.csv")
        for index, command in enumerate(COMMANDS):
            arguments = command.split()
            if arguments[0] not in ("--help", "tasks"):
                arguments += ["--out", f"output-{index}"]
            if "MODEL" in arguments:
                arguments += ["--task", "seir"]
            rows.append({"Command": f"`{command}`"} | run_command(*arguments, directory=directory))
            print(rows[-1], flush=True)
    save_table("commands", rows)


if __name__ == "__main__":
    main()
