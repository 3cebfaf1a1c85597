"""Noticing that an earlier run of the workflow was killed in this folder, and clearing up after it.

Snakemake's lock does not say whose it is. So each run leaves a record that names its process, and
removes it when it ends. A record whose process is gone is that of a killed run.
"""

import atexit
import contextlib
import os
import shutil
import socket
import time
from pathlib import Path
from typing import Self

import psutil

from sgdlimit.config import canonical
from sgdlimit.execution import requests, snakemake_internals
from sgdlimit.execution.jobs import JOBS_MODULE, is_alive
from sgdlimit.storage import files, publishing

_RECORDS = Path(".snakemake/sgdlimit-runs")
# For a killed run's jobs to end. A job notices within a second that its Snakemake is gone, and then
# has 20 seconds to clean up.
_MAX_WAIT_SECONDS = 30
_POLLS_PER_SECOND = 10
_CLOCK_TOLERANCE_SECONDS = 10  # The time at which a process began moves when the clock is set.


class RunRecord:
    """A file named `host@pid@start` for a run's process, where `start` is the time that it began.

    It is empty unless the run has jobs that can outlive it: those in a batch system's queue, or
    those of another workflow that uses ours as a module.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        host, pid, began = file.name.rsplit("@", 2)
        self._is_on_this_host = host == socket.gethostname()
        self._pid, self._began = int(pid), int(began)

    @classmethod
    def create(cls) -> Self:
        """Write this process's record, which is removed when the process ends."""
        name = f"{socket.gethostname()}@{os.getpid()}@{psutil.Process().create_time():.0f}"
        file = _RECORDS.absolute() / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        atexit.register(file.unlink, missing_ok=True)
        return cls(file)

    def note_lasting_jobs(self) -> None:
        """Say in the record that the run has jobs that would go on if it were killed."""
        self.file.write_text("This run's jobs can outlive it.\n")

    def _is_running_here(self) -> bool:
        """Return whether the run's process is on this host, and has not ended. A process that began
        at another time has only inherited its pid."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._is_on_this_host and self._pid != os.getpid():
                process = psutil.Process(self._pid)
                is_the_run = abs(process.create_time() - self._began) < _CLOCK_TOLERANCE_SECONDS
                return is_the_run and is_alive(process)
        return False

    def may_be_at_work(self) -> bool:
        """Return whether the run or its jobs may still write files.

        A run on another host, or one with lasting jobs, cannot be seen from here. It counts as
        alive until the user removes Snakemake's lock.
        """
        with contextlib.suppress(FileNotFoundError):
            if not self._is_on_this_host or self.file.stat().st_size > 0:
                return self._is_running_here() or snakemake_internals.is_locked()
        return self._is_running_here()


def _wait_for_jobs() -> bool:
    """Wait for the jobs that still run in the working folder, and return whether they all ended."""
    running = [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if JOBS_MODULE in (process.info["cmdline"] or ()) and process.info["cwd"] == str(Path.cwd())
    ]
    for _ in range(_POLLS_PER_SECOND * _MAX_WAIT_SECONDS):
        if not any(map(is_alive, running)):
            return True
        time.sleep(1 / _POLLS_PER_SECOND)
    return False


def tidy(working_folder: Path) -> None:
    """Remove the unfinished files of killed jobs from the folder that holds `results`."""
    report = working_folder / "results/report.html"
    files.partial_name(report).unlink(missing_ok=True)
    requests.tidy(working_folder)
    for folder in working_folder.glob("results/*/"):
        publishing.tidy(folder)
        for name in canonical.FILE_NAME, report.name:
            files.partial_name(folder / name).unlink(missing_ok=True)
        for unpublished in folder.glob(".work/*/*/"):  # Tables and figures not yet in place.
            shutil.rmtree(unpublished)


def _killed_runs(this_run: RunRecord) -> list[RunRecord]:
    """Return the records of all other runs if they were all killed, and else none."""
    record_files = this_run.file.parent.glob("*@[0-9]*@*[0-9]")
    others = [RunRecord(file) for file in record_files if file != this_run.file]
    return [] if any(run.may_be_at_work() for run in others) else others


def begin_run(working_folder: Path) -> RunRecord:
    """Record this run, and return its record.

    If earlier runs were killed and no other is at work, wait for their jobs to end, and remove
    their lock and unfinished files. Nothing is removed if a job goes on.
    """
    this_run = RunRecord.create()
    # Another run may begin during the wait, so the records are read again after it.
    if _killed_runs(this_run) and _wait_for_jobs() and (killed := _killed_runs(this_run)):
        tidy(working_folder)
        snakemake_internals.unlock()
        for run in killed:
            run.file.unlink(missing_ok=True)
    return this_run
