import os
import shutil
import subprocess

import pytest

from helpers import snakemake, write_config

# Several batches, each long enough for a fault to land in the middle of the study.
STUDY = {"kind": "rate", "d": [2**10, 2**20], "gamma_eff": 1, "horizon": 2, "seeds": 64, "keep": 16}


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A folder in which STUDY, named s, ran on one machine with nothing in its way."""
    folder = write_config(tmp_path_factory.mktemp("undisturbed"), {"s": STUDY})
    snakemake(folder, "--cores", "2", "--", "results/s/claims.json")
    return folder


SMALL = {"kind": "rate", "p": 2, "d": [32, 64], "gamma_eff": 1, "records": 5, "seeds": 8}


@pytest.fixture(scope="session")
def small_run(tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp("small"), {"s": SMALL})
    snakemake(folder, "--cores", "2")
    return folder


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
