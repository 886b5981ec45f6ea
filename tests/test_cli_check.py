"""The command `check`."""

from pathlib import Path

import pandas as pd
import pytest
from cli_support import MEASURED_NAME, TASK_OPTION, invoke_command, run_command, write_input_files

CHECK = ("check", "model", *TASK_OPTION, "--num-sets", 200)


@pytest.fixture(autouse=True)
def input_files(posterior, x_o):
    write_input_files(posterior, x_o)


def read_set_counts():
    """Return the row count and the number of sets of each line of calibration.csv."""
    return pd.read_csv("out/calibration.csv")[["rows", "sets"]].values.tolist()


def test_check_exit_status_is_3_only_if_miscalibrated():
    assert "Passed" in run_command(*CHECK)
    result = invoke_command(*CHECK, "--set", "sd=1")
    assert result.exit_code == 3
    assert "Failed" in result.output


def test_check_simulates_at_design_of_table():
    check = [*CHECK, "plan.csv", "--seed", 1, "--force", "--out", "out"]
    Path("plan.csv").write_text("t,site\n-1,a\n0,a\n1,a\n-0.5,b\n0.5,b\n")
    run_command(*check, "--group", "site")
    assert read_set_counts() == [[2, 100], [3, 100]]
    Path("plan.csv").write_text(f"t,{MEASURED_NAME}\n-1,2\n0,\n1,3\n")
    run_command(*check)
    assert read_set_counts() == [[2, 200]]
    assert Path("out/calibration.png").read_bytes().startswith(b"\x89PNG")
