"""The messages of the command line, whose remedies are selected by exception type."""

import re

import pytest
import typer

from sbi_cfmtr.cli.app import app
from sbi_cfmtr.cli.errors import FIT_REMEDIES, REMEDIES, format_error
from sbi_cfmtr.numerics.errors import OutOfRangeError, RemediableError


@pytest.mark.parametrize("remedies", [REMEDIES, FIT_REMEDIES], ids=["default", "fit"])
@pytest.mark.parametrize("error_type", RemediableError.__subclasses__())
def test_remediable_error_gets_remedy_with_existing_flags(error_type, remedies):
    remedy = remedies[error_type]
    assert format_error(error_type("The\n cause."), remedies) == f"The cause. {remedy}"
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for option in command.params for flag in option.opts}
    assert set(re.findall(r"--[a-z-]+", remedy)) <= flags
    python_names = re.findall(r"`[^`]+`", error_type.remedy)
    assert not any(name in remedy for name in python_names)


def test_notes_of_error_or_cause_are_printed():
    cause = ValueError("Bad shape.")
    cause.add_note("The model raised this at model.py:3.")
    error = ValueError("data.csv: Bad shape.")
    error.__cause__ = cause
    assert format_error(cause) == "Bad shape. The model raised this at model.py:3."
    assert format_error(error) == f"data.csv: {format_error(cause)}"


def test_message_text_is_not_edited():
    text = "Column 'use `refine`' has `extrapolate=True`."
    assert format_error(ValueError(text)) == text
    assert format_error(OutOfRangeError(text)) == f"{text} {REMEDIES[OutOfRangeError]}"


def test_unexpected_error_names_its_type_and_debug_variable():
    assert format_error(KeyError("x")) == "KeyError: 'x' (SBI_CFMTR_DEBUG=1 shows the traceback)"
