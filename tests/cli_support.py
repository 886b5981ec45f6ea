"""In-process runs of the `sbi-cfmtr` command, and the input files that its tests use."""

import io
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cloudpickle
import pandas as pd
import pytest

from sbi_cfmtr import SetPosterior
from sbi_cfmtr.cli import main

#: Names that are markup in HTML, a formula in a spreadsheet, and invalid math text in matplotlib.
PARAMETER_NAMES = ("<b>k</b>", "=1+1")
MEASURED_NAME = "y $\\x$"
TASK_SCRIPT = f"""
from pathlib import Path
from problems import create_line_task

Path("script_has_run").touch()
def task(sd=0.3):
    return create_line_task(
        sd=sd, parameter_names={PARAMETER_NAMES!r}, measured_names=[{MEASURED_NAME!r}]
    )
"""
TASK_OPTION = ("--task", "model.py:task")
_MAX_STDERR_LINE_COUNT = 12


class CommandResult(NamedTuple):
    """The argument of `sys.exit`, which is a status or an error message, and the output."""

    exit_code: int | str | None
    output: str


def invoke_command(*arguments, encoding="utf-8"):
    """Run `main` with a stdout of this `encoding`, and restore the global state that it changes."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    stderr = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["sbi-cfmtr", *map(str, arguments)]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    if (script_module := sys.modules.get("_task_model")) is not None:
        cloudpickle.unregister_pickle_by_value(script_module)
        del sys.modules["_task_model"]
    # Progress must be a few plain lines, since stderr is not a terminal.
    assert "\r" not in stderr.getvalue()
    assert stderr.getvalue().count("\n") < _MAX_STDERR_LINE_COUNT
    return CommandResult(exit_info.value.code, stdout.buffer.getvalue().decode(encoding))


def run_command(*arguments, encoding="utf-8"):
    """Run a command that must succeed, and return its output."""
    result = invoke_command(*arguments, encoding=encoding)
    assert not result.exit_code, result.exit_code
    return result.output


def assert_command_fails(*arguments, message):
    """Run a command that must exit with a one-line error that contains `message`."""
    exit_code = invoke_command(*arguments).exit_code
    assert isinstance(exit_code, str), exit_code
    assert message in exit_code, exit_code
    assert "\n" not in exit_code


def save_model(posterior, parameter_names=PARAMETER_NAMES, measured_name=MEASURED_NAME, **metadata):
    """Save the network of the line task as "model", with these names and `metadata` fields."""
    estimator = posterior.estimator
    schema = replace(estimator.schema, parameters=parameter_names, measured=(measured_name,))
    metadata = replace(estimator.metadata, schema=schema, **metadata)
    SetPosterior(estimator.copy_with_metadata(metadata)).save("model")


def write_table(x, **extra_columns):
    """Write the set `x`, (N, 2), as "data.csv"."""
    table = pd.DataFrame(x.numpy(), columns=["t", MEASURED_NAME])
    table.assign(**extra_columns).to_csv("data.csv", index=False)


def write_input_files(posterior, x_o):
    """Write "model.py", "model" and "data.csv", with matching names."""
    Path("model.py").write_text(TASK_SCRIPT)
    save_model(posterior)
    write_table(x_o)
