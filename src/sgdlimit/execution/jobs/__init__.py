"""The workflow's jobs. Each rule runs ``python -m sgdlimit.execution.jobs <rule> <inputs>``.

For each study, `compute` fills the cache, `assemble` makes new results from it, and `publish` moves
them into place. This module holds the little that every job needs, and imports nothing heavy.
"""

import argparse
import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import psutil

from sgdlimit.execution.events import Sender

JOBS_MODULE = __name__  # A job's process is recognised by this word in its command line.
SNAKEMAKE_PID = "SGDLIMIT_SNAKEMAKE_PID"  # The environment variable that names a job's Snakemake.


@dataclass(frozen=True)
class Job:
    """The arguments on a job's command line, which `parse_job` describes."""

    rule: str
    inputs: list[Path]
    output: Path
    events: Sender
    site: str = "{}"
    part: str = "1of1"
    threads: int = 1


def parse_job(rules: Collection[str]) -> Job:
    """Return the job that this process's command line asks for, which is of one of these rules."""
    parser = argparse.ArgumentParser()
    parser.add_argument("rule", choices=rules)
    parser.add_argument("inputs", type=Path, nargs="*")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--events", type=Path, required=True, help="the file to write them to")
    parser.add_argument("--site", default="{}", help="the config's cache and cluster, as JSON")
    parser.add_argument("--part", default="1of1", help="which of a study's simulate jobs this is")
    parser.add_argument("--threads", type=int, default=1)
    arguments = vars(parser.parse_args())
    arguments["events"] = Sender(arguments["rule"], arguments["events"])
    return Job(**arguments)


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process is still running, and is not a zombie.

    An orphan that has ended stays a zombie where nothing collects it, as in a container.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
