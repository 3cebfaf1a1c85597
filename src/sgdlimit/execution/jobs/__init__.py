"""The workflow's jobs, each of which is a process that a rule of the Snakefile starts:

    python -m sgdlimit.execution.jobs RULE [INPUT ...] --output PATH --events FILE

For each study of the config, they run in this order:

1. `settings` (in publish.py) records the study's settings in `results/<study>/`.
2. `integrate` and `simulate` (compute.py) put its solved ODEs and its runs of SGD in the *cache*, a
   folder that later runs of the workflow reuse.
3. `aggregate` and `plot` (assemble.py) make its store, tables and figures in a hidden folder.
4. `publish` (publish.py) moves what each of those two has made into `results/<study>/`.

Last, `report` (assemble.py) writes one page for all studies. This module imports nothing heavy.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import psutil

from sgdlimit.execution.events import Sender

JOBS_MODULE = __name__  # A job's process is recognised by this word in its command line.
# This environment variable holds the process id of the Snakemake that started a job, so that the
# job can stop if that Snakemake is killed.
SNAKEMAKE_PID = "SGDLIMIT_SNAKEMAKE_PID"


@dataclass(frozen=True)
class Job:
    """The arguments on a job's command line."""

    rule: str  # One of the seven names above.
    inputs: list[Path]  # The function that runs the rule says what they are.
    output: Path  # The file or folder that Snakemake expects the job to make.
    events: Sender  # Appends the job's start, progress, warnings and end to the file `--events`.
    site: str = "{}"  # The config's settings `cache` and `cluster`, as JSON.
    part: str = "1of1"  # If several `simulate` jobs share a study's runs, which one this is.
    threads: int = 1  # The cores that Snakemake has granted it.


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process is still running, and is not a zombie.

    An orphan that has ended stays a zombie where nothing collects it, as in a container.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
