"""The import contracts of `make lint` detect violations."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("path", "statement", "contract"),
    [
        ("sbi_cfmtr/data/planted.py", "from ..cli import app", "only from lower layers"),
        ("sbi_cfmtr/planted.py", "import math", "only from lower layers"),
        ("sbi_cfmtr/numerics/random.py", "from . import protocols", "No import cycles"),
        ("sbi_cfmtr_simulators/planted.py", "from sbi_cfmtr.data import sets", "only public names"),
    ],
    ids=["upward import", "loose module", "cycle", "internal name"],
)
def test_contract_fails_on_planted_import(path, statement, contract):
    shutil.copy(ROOT / "pyproject.toml", ".")
    shutil.copytree(ROOT / "sbi_cfmtr", "sbi_cfmtr")
    shutil.copytree(ROOT / "simulators", "sbi_cfmtr_simulators")
    Path(path).write_text(statement)
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert f"{contract} BROKEN" in result.stdout
