"""A script that runs a job with this copy of sgdlimit, in a Python that has only its dependencies.

With Snakemake's `--sdm conda`, jobs run in a Conda environment, in which sgdlimit is not installed.
The script puts a link to the package in a folder of its own, and that folder on the path. The
package's real parent would not do, since its other packages may be for another Python.
"""

import os
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    package = Path(__file__).resolve().parents[2]
    link_folder = Path(".snakemake", "sgdlimit").resolve()
    link_folder.mkdir(parents=True, exist_ok=True)
    # Other jobs may be using the link, so it is replaced in one step.
    with tempfile.TemporaryDirectory(dir=link_folder) as scratch:
        Path(scratch, "link").symlink_to(package)
        Path(scratch, "link").replace(link_folder / "sgdlimit")
    # With -P, a file in the working folder cannot take the place of a module.
    command = [sys.executable, "-P", "-m", "sgdlimit.execution.jobs", *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": str(link_folder)})
