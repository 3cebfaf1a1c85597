"""What the Snakefile needs to know, so that it holds rules and nothing else."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from sgdlimit import machine
from sgdlimit.config import origin, schema
from sgdlimit.config.origin import SHIPPED
from sgdlimit.costs.jobs import Jobs
from sgdlimit.execution import currency, snakemake_internals, terminal
from sgdlimit.execution.marks import Marks

__all__ = ["SHIPPED", "Run"]

_JOBS = "sgdlimit.execution.jobs"
_ALL_CORES = 4096  # Snakemake scales this down to --cores.
_CORES_OF_A_QUEUED_JOB = 16


@functools.cache
def _largest_slurm_node() -> int:
    """Its cores. Where Slurm does not say, as many as any job could want."""
    if not shutil.which("sinfo"):
        return _ALL_CORES
    command = ["sinfo", "--noheader", "--exact", "--format=%c"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return max(map(int, re.findall(r"\d+", listed)), default=_ALL_CORES)


def _stop_jobs(number: int, frame: object) -> None:
    """On its own, Snakemake would wait for its local jobs to finish."""
    if terminal.current:
        terminal.current.was_interrupted = True
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if _JOBS in child.cmdline():
                child.terminate()
    raise KeyboardInterrupt  # Snakemake answers this by cancelling its queued jobs.


class Run:
    """One run of the workflow: its config, its `marks`, and its jobs' commands and sizes."""

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        machine.refuse_windows()
        self._invocation = invocation = snakemake_internals.Invocation(workflow)
        overrides: Mapping[str, Any]
        if invocation.is_module:
            files = [Path(config["configfile"])] if "configfile" in config else []
            overrides = {key: value for key, value in config.items() if key != "configfile"}
        else:
            # Snakemake has read these too, but with YAML's guesses, and merged with nothing.
            files = origin.config_files(invocation.config_files, invocation.snakefile_folder)
            overrides = invocation.config_overrides
        try:
            self._config = schema.load(files, overrides)
        except ValueError as error:
            sys.exit(f"sgdlimit: {error}")
        self.names = list(self._config.studies)
        self.priority_of_instant_jobs = 10 * len(self.names)
        self.marks = Marks(invocation, self._config.studies, files, overrides)
        self.site = json.dumps({"cache": self._config.cache, "cluster": dict(self._config.cluster)})
        if invocation.uses_conda:  # The interpreter is the environment's, which lacks sgdlimit.
            self.python = ["python", str(Path(__file__).parent / "execution/jobs/launch.py")]
        else:
            self.python = [sys.executable, "-P", "-m", _JOBS]
        if not invocation.is_module:  # A queued job starts with `python -m snakemake`.
            os.environ["PYTHONSAFEPATH"] = "1"
        os.environ["SGDLIMIT_SNAKEMAKE_PID"] = str(os.getpid())
        if terminal.current:
            terminal.current.watch(self._config.studies)

    @functools.cached_property
    def jobs(self) -> dict[str, Jobs]:
        """By the study's name."""
        hours = self._config.cluster.hours_for_a_job
        return {
            name: Jobs(study.cases, hours, study.spare_seconds)
            for name, study in self._config.studies.items()
        }

    def simulated(self, name: str) -> list[str]:
        return self.marks.simulated(name, self.jobs[name].count)

    def priority(self, name: str) -> int:
        """Verdicts come in the config's order. Figures have none, and fill the idle cores."""
        return len(self.names) - self.names.index(name)

    def threads(self) -> int:
        """The cores of an `integrate` or `simulate` job."""
        if self._config.cluster.kind != "local":  # It only waits for its workers.
            return 1
        if not self._invocation.queues_jobs:
            return _ALL_CORES
        return self._invocation.max_threads or min(_CORES_OF_A_QUEUED_JOB, _largest_slurm_node())

    def start(self) -> None:
        snakemake_internals.hide_warnings_of_early_outputs()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, _stop_jobs)
        if terminal.current:
            terminal.current.start()

    def finish(self) -> None:
        """Print the verdicts of the studies whose results are current."""
        current = []
        for name, study in self._config.studies.items():
            folder = self._invocation.results / name
            if currency.files_are_current(folder, study):
                current.append(folder)
        table, _ = currency.verdicts(current)
        print(table)
