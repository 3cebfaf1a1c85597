"""Run a job with this copy of sgdlimit, from an interpreter that has only its dependencies."""

import os
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    # Only the package goes on the path: its neighbours may be built for another Python.
    package = Path(__file__).resolve().parents[2]
    Path(".snakemake").mkdir(exist_ok=True)
    links = Path(".snakemake", "sgdlimit").resolve()
    links.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=links) as scratch:
        Path(scratch, "link").symlink_to(package)
        Path(scratch, "link").replace(links / "sgdlimit")
    command = [sys.executable, "-P", "-m", "sgdlimit.execution.jobs", *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": str(links)})
