import fcntl
import os
import shutil
import subprocess

import pytest

from helpers import snakemake, write_config

# Several batches, each long enough for a fault to land in the middle of the study.
STUDY = {"kind": "rate", "d": [2**10, 2**20], "gamma_eff": 1, "horizon": 2, "seeds": 64, "keep": 16}


def run_once(tmp_path_factory, name, study, *targets):
    """Return a folder in which a study, named s, has run. All of pytest's workers share it, so no
    test may change it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := folder.with_suffix(".done")).exists():
            snakemake(write_config(folder, {"s": study}), "--cores", "2", *targets)
            done.touch()
    return folder


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A folder in which STUDY, named s, ran on one machine with nothing in its way."""
    return run_once(tmp_path_factory, "undisturbed", STUDY, "results/s/claims.json")


SMALL = {"kind": "rate", "p": 2, "d": [32, 64], "gamma_eff": 1, "records": 5, "seeds": 8}


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    return run_once(tmp_path_factory, "small", SMALL)


@pytest.fixture
def finished_copy(small_run, tmp_path):
    """A copy of the folder `small_run`, without Snakemake's metadata."""
    return shutil.copytree(
        small_run, tmp_path / "copy", ignore=shutil.ignore_patterns(".snakemake")
    )


@pytest.fixture
def folder(tmp_path):
    """Make a folder with a config of STUDY, named s."""
    return lambda **rest: write_config(tmp_path / "Zoë's work", {"s": STUDY}, **rest)


@pytest.fixture(scope="session")
def require():
    """Skip without these programs, or without private namespaces. CI must have them all."""

    def require(*programs, namespaces=False):
        lacking = [program for program in programs if not shutil.which(program)]
        if namespaces and not lacking and subprocess.run(["unshare", "-nm", "true"]).returncode:
            lacking = ["the right to make namespaces (root)"]
        if lacking:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(lacking)}")

    return require
