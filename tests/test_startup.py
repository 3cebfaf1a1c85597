"""What a new process does: what it imports, and how it refuses."""

import sys

import pytest

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.config import examples, schema

from helpers import BIN, run

HEAVY = {"numpy", "numba", "xarray", "distributed", "matplotlib", "snakemake", "pydantic", "sympy"}


def test_importing_and_help_load_nothing_heavy():
    script = "import sys, threading, sgdlimit.cli; print(threading.active_count(), *sys.modules)"
    threads, *modules = run([sys.executable, "-c", script]).stdout.split()
    assert threads == "1"
    assert not HEAVY & set(modules)
    assert "prune" in run([BIN / "sgdlimit", "--help"]).stdout


def test_simulate_loads_none_of_the_theorys_solvers_and_no_run_loads_sympy():
    script = """
import sys, sgdlimit as sl
sl.simulate
print(*sys.modules)
model = sl.Model(p=2, k=2, gamma=1, activation="erf")
sl.simulate(model, d=10, t=[0.2])
sl.integrate(model, t=[0.2])
print(*sys.modules)
"""
    before, after = map(str.split, run([sys.executable, "-c", script]).stdout.splitlines())
    assert not {"scipy.integrate", "scipy.stats"} & set(before)
    assert "sympy" not in after


def test_init_never_overwrites(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "exists already" in run([BIN / "sgdlimit", "init", tmp_path], check=False).stdout
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_the_version():
    assert run([BIN / "sgdlimit", "--version"]).stdout == f"sgdlimit {sl.__version__}\n"


@pytest.mark.parametrize("name", examples.by_name())
def test_each_example_gives_a_folder_whose_config_is_whole(name, tmp_path):
    examples.copy(name.upper(), tmp_path)
    data, _ = schema.read([tmp_path / "config.yaml"])
    assert all(studies.parse(settings).cases for settings in data["studies"].values())
    assert name in examples.table()


def test_init_names_the_nearest_example(tmp_path):
    done = run([BIN / "sgdlimit", "init", tmp_path / "new", "--example", "papr"], check=False)
    assert "did you mean 'paper'?" in done.stdout
    assert not (tmp_path / "new").exists()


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
