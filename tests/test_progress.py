"""Progress is a bar on a terminal, and a few lines in a log."""

import io
import sys
import time

import pytest
import tqdm.std

from sbi_cfmtr.monitoring.progress import create_progress_bar


@pytest.fixture
def run_steps(monkeypatch):
    """Provide the output of 1,000 steps that take `duration` seconds on a mock clock."""
    clock = [0.0]

    def capture_output(duration, *, is_terminal=False, **options):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: clock[0])
            patch.setattr(tqdm.std, "time", lambda: clock[0])
            patch.setattr(sys, "stderr", stream)
            with create_progress_bar("Training", 1000, **options) as bar:
                for _ in range(1000):
                    clock[0] += duration / 1000
                    bar.set_postfix(loss="0.5")
                    bar.update()
        return stream.getvalue()

    return capture_output


def test_one_hour_log_has_few_lines(run_steps):
    output = run_steps(3600)
    lines = output.splitlines()
    assert "\r" not in output
    assert 5 <= len(lines) <= 10
    assert all(line.startswith("Training") for line in lines)
    assert "1000/1000" in lines[-1]
    assert "loss=0.5" in lines[-1]


def test_log_omits_short_delayed_calls_and_disabled_bars(run_steps):
    assert run_steps(10, delay=2) == ""
    assert run_steps(3600, enabled=False) == ""
    assert "1000/1000" in run_steps(100, delay=2)


def test_terminal_output_is_redrawn_in_place(run_steps):
    assert run_steps(3600, is_terminal=True).count("\r") > 100
