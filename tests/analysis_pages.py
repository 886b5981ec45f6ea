"""The code blocks of the manual's worked analyses, and a runner that follows a page."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_TIMEOUT_SECONDS = 1200
_BLOCK_PATTERN = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


class CodeBlock(NamedTuple):
    """A fenced block. One with a `file_name` is a file that the reader saves."""

    language: str
    file_name: str
    code: str


def read_blocks(page_name):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    return [CodeBlock(*match) for match in _BLOCK_PATTERN.findall(text)]


def follow_page(page_name):
    """Save a page's files and run its code, and return its variables and its commands' output."""
    variables = {}
    output = ""
    for language, file_name, code in read_blocks(page_name):
        if file_name:
            Path(file_name).write_text(code, encoding="utf-8")
        elif language == "py":
            exec(compile(code, page_name, "exec"), variables)
        elif language == "bash":
            program, *arguments = shlex.split(code)
            process = subprocess.run(
                [Path(sys.executable).with_name(program), *arguments],
                capture_output=True,
                encoding="utf-8",
                timeout=_TIMEOUT_SECONDS,
            )
            assert (process.returncode, process.stderr.count("Warning")) == (0, 0), process.stderr
            output += process.stdout
    return variables, output
