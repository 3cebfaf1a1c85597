"""What a new process does: what it imports, and how it finds its compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sgdlimit as sl

from helpers import BIN, run

RISK = """
import sgdlimit as sl
from sgdlimit.kernels import overlaps
risk = sl.simulate(sl.Model(p=2, k=1, gamma=1, noise=0.1), d=50, t=1).risk.item()
print(risk, sum(overlaps._compiled("erf", "erf", False).stats.cache_hits.values()))
"""
HEAVY = {"numpy", "numba", "xarray", "distributed", "matplotlib", "snakemake", "pydantic"}


def test_importing_and_help_load_nothing_heavy():
    script = "import sys, threading, sgdlimit.cli; print(threading.active_count(), *sys.modules)"
    threads, *modules = run([sys.executable, "-c", script]).stdout.split()
    assert threads == "1"
    assert not HEAVY & set(modules)
    assert "prune" in run([BIN / "sgdlimit", "--help"]).stdout


def test_every_public_name_is_there_and_documented():
    assert all(getattr(sl, name).__doc__ for name in sl.__all__)


def test_init_never_overwrites(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "exists already" in run([BIN / "sgdlimit", "init", tmp_path], check=False).stdout
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_windows_gets_one_message():
    script = "import sys, zoneinfo, sgdlimit.cli as cli; sys.platform = 'win32'; cli.app(['run'])"
    done = run([sys.executable, "-c", script], check=False)
    assert done.returncode
    assert done.stdout.count("\n") == 1
    assert "WSL" in done.stdout


def test_run_names_the_line_of_a_tab(tmp_path):
    (tmp_path / "c.yaml").write_text("studies:\n\tmine: 1\n")
    done = run([BIN / "sgdlimit", "run", "--configfile", "c.yaml"], cwd=tmp_path, check=False)
    assert done.stdout == "sgdlimit: c.yaml:2: a tab, where YAML allows only spaces\n"


@pytest.fixture
def copy(tmp_path):
    """The package with no compiled kernels, and an environment that imports it."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(Path(sl.__file__).parent, tmp_path / "sgdlimit", ignore=ignored)
    return package, os.environ | {"PYTHONPATH": str(tmp_path)}


def risk_and_hits(environment):
    risk, hits = run([sys.executable, "-c", RISK], env=environment).stdout.split()
    return float(risk), int(hits)


@pytest.mark.slow
def test_processes_share_a_compile_cache_that_is_never_stale_or_damaged(copy):
    package, environment = copy
    command = [sys.executable, "-c", RISK]
    together = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(3)
    ]
    (risk,) = {float(process.communicate()[0].split()[0]) for process in together}
    assert risk_and_hits(environment) == (risk, 1)
    for pattern in "*advance*.nbc", "*advance*.nbi":
        for file in package.rglob(pattern):
            data = bytearray(file.read_bytes())
            data[len(data) // 2] ^= 1
            file.write_bytes(data if pattern.endswith("c") else data[:20])
        assert risk_and_hits(environment) == (risk, 0)
    helper = package / "simd/special.py"
    helper.write_text(helper.read_text().replace("x * x * -0.5", "x * x * -0.6"))
    assert risk_and_hits(environment)[0] != risk


@pytest.mark.slow
def test_nowhere_to_cache_on_a_processor_with_no_wide_vectors(copy):
    package, environment = copy
    (package / "kernels/__pycache__").touch()
    (package / "activations/__pycache__").touch()
    blocked = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(package / "py.typed"))
    risk, _ = risk_and_hits(environment | blocked | {"NUMBA_CPU_NAME": "generic"})
    assert risk == pytest.approx(risk_and_hits(os.environ)[0], rel=1e-12)
    assert not list(package.rglob("*.nbi"))
