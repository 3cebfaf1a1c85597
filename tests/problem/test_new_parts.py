"""A new rule, loss or target is one short file."""

import shutil
import sys
from pathlib import Path

import pytest

from helpers import ROOT, package_copy, run

PARTS = Path(__file__).parent / "new_parts"


@pytest.mark.slow
def test_one_file_brings_a_part_to_engines_theory_configs_and_stores(tmp_path):
    package, environment = package_copy(tmp_path)
    for file in PARTS.glob("*/*.py"):
        assert len(file.read_text().splitlines()) < 50
        shutil.copy(file, package / "problem" / file.relative_to(PARTS))
    # Adding them must leave the released keys and streams as they are.
    tests = PARTS / "checks.py", ROOT / "tests/release/test_release.py"
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", "checks or keys"]
    done = run(command, env=environment | {"NUMBA_ENABLE_CUDASIM": "1"}, cwd=ROOT)
    assert "skipped" not in done.stdout
