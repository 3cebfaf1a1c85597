"""Noticing that an earlier run in this folder was killed, and clearing up after it.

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

import psutil

from sgdlimit.config import canonical
from sgdlimit.execution import requests, snakemake_internals
from sgdlimit.storage import files, publishing

JOBS_MODULE = "sgdlimit.execution.jobs"
_RECORDS = Path(".snakemake/sgdlimit-runs")
_SECONDS_FOR_JOBS_TO_END = 30  # A job that has lost Snakemake ends within 21.
_CLOCK_SECONDS = 10  # The time at which a process began moves when the clock is set.


class Record:
    """A file named for a run's host, its process and that process's start. It is empty unless the
    run has jobs that can outlive it: those in a queue, or those of another workflow."""

    def __init__(self, file: Path) -> None:
        self.file = file
        host, pid, began = file.name.rsplit("@", 2)
        self._is_on_this_host = host == socket.gethostname()
        self._pid, self._began = int(pid), int(began)

    @classmethod
    def create(cls) -> "Record":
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
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._is_on_this_host and self._pid != os.getpid():
                process = psutil.Process(self._pid)
                is_the_same = abs(process.create_time() - self._began) < _CLOCK_SECONDS
                return is_the_same and _is_alive(process)
        return False

    def may_be_at_work(self) -> bool:
        """Say whether the run or its jobs may still write files. Of those that cannot be seen,
        that is assumed until the user removes Snakemake's lock."""
        with contextlib.suppress(FileNotFoundError):
            if not self._is_on_this_host or self.file.stat().st_size:
                return self._is_running_here() or snakemake_internals.is_locked()
        return self._is_running_here()


def _jobs_have_ended() -> bool:
    """Wait for the jobs that still run in the working folder, and say whether they all ended."""
    jobs = [
        process
        for process in psutil.process_iter(["cmdline", "cwd"])
        if JOBS_MODULE in (process.info["cmdline"] or ()) and process.info["cwd"] == str(Path.cwd())
    ]
    for _ in range(10 * _SECONDS_FOR_JOBS_TO_END):
        if not any(map(_is_alive, jobs)):
            return True
        time.sleep(0.1)
    return False


def _is_alive(process: psutil.Process) -> bool:
    """An orphan that has ended stays a zombie where nothing collects it, as in a container."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def tidy(top: Path) -> None:
    """Remove the unfinished files of killed jobs. `top` is the folder that holds `results`."""
    report = top / "results/report.html"
    files.partial_name(report).unlink(missing_ok=True)
    requests.tidy(top)
    for folder in top.glob("results/*/"):
        publishing.tidy(folder)
        for name in canonical.FILE_NAME, report.name:
            files.partial_name(folder / name).unlink(missing_ok=True)
        for unpublished in folder.glob(".work/*/*/"):
            shutil.rmtree(unpublished)


def begin_run(top: Path) -> Record:
    """Record this run. If earlier ones were killed and no other is at work, remove their lock and
    their unfinished files."""
    own = Record.create()
    others = [Record(x) for x in own.file.parent.glob("*@[0-9]*@*[0-9]") if x != own.file]
    if others and not any(x.may_be_at_work() for x in others) and _jobs_have_ended():
        tidy(top)
        snakemake_internals.unlock()
        for record in others:
            record.file.unlink(missing_ok=True)
    return own
