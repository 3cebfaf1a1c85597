"""Workers in a batch system's jobs, which are replaced when they end.

dask-jobqueue writes and submits each job. Its own `adapt` is not used: it never notices the end of
a job that holds several workers, or of one that did not connect.

Asking a batch system which of our jobs it still has.
"""

import itertools
import logging
import math
import os
import re
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.execution.cluster import dask_internals, queue_options
from sgdlimit.execution.cluster.execute import Pool, Progress

_COMMANDS = {
    "slurm": ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %T %r"],
    "pbs": ["qstat"],
    "sge": ["qstat"],
    "lsf": ["bjobs", "-w"],
}
# States of jobs that are still listed but will never run: Torque's completed ones, and Grid
# Engine's that are in error. Both have the state in the fifth column.
_OVER = {"pbs": "C", "sge": "Eqw"}
_ANSWER_SECONDS = 30


def listed_jobs(kind: str) -> dict[str, str]:
    """What the queue says of each waiting or running job, by its number.

    Raises `RuntimeError` if the queue does not answer.
    """
    # A user's own defaults for squeue could hide jobs.
    environment = {key: x for key, x in os.environ.items() if not key.startswith("SQUEUE_")}
    command = _COMMANDS[kind]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_ANSWER_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(f"{command[0]} fails: {error}") from None
    if done.returncode and "No unfinished job" not in done.stdout + done.stderr:  # LSF's words.
        raise RuntimeError(f"{command[0]} fails: {done.stderr.strip()}")
    jobs = {}
    for columns in map(str.split, done.stdout.splitlines()):
        number = re.match(r"\d+", columns[0]) if columns else None
        if number and columns[4:5] != [_OVER.get(kind)]:
            jobs[number[0]] = " ".join(columns[1:])
    return jobs


# The queue is asked only while some job has no worker: soon after a change, and then more rarely.
_SOONEST_ASKING = 2
_LATEST_ASKING = 30
_ABSENCES = 2  # A job that was just submitted may be missing from one listing.
_SILENT_SECONDS = 90  # A job that is still listed this long after its last worker left is lost.
_LOG_LINES = 30

_log = logging.getLogger(__name__)


@dataclass
class _Job:
    handle: Any  # dask-jobqueue's. It is None if the queue refused the job.
    failures: int  # How many jobs in a row got nothing done in this one's place.
    refusal: str = ""
    submitted: float = field(default_factory=time.monotonic)
    last_seen: float | None = None  # When it last had a worker.
    absences: int = 0
    state: str = "submitted"


class Queue(Pool):
    def __init__(self, client: Any, cluster: Any, settings: ClusterSettings, most: int) -> None:
        super().__init__(client)
        self._cluster, self._settings, self._most_workers = cluster, settings, most
        self._options = queue_options.with_quoted_keys(dask_internals.job_options(cluster))
        self._numbers = itertools.count()
        self._jobs: list[_Job] = []
        self._last_lost: _Job | None = None
        self._asked = time.monotonic()
        # Ctrl-C cannot reach its thread, so a job that was submitted is noted, and then cancelled.
        self._submitter = ThreadPoolExecutor(1)

    def grow(self, workers: int) -> None:
        is_first = not self._jobs
        wanted = math.ceil(min(workers, self._most_workers) / self._options["cores"])
        while len(self._jobs) < wanted:
            self._add_job(failures=0)
            if is_first and (refusal := self._jobs[-1].refusal):
                raise RuntimeError(refusal)

    def close(self) -> None:
        self._submitter.shutdown()
        for job in self._jobs:
            self._cancel(job)
        dask_internals.delete_key_files(self._cluster)

    def _add_job(self, failures: int) -> None:
        self._submitter.submit(lambda: self._jobs.append(self._submit(failures))).result()

    def _submit(self, failures: int) -> _Job:
        handle = dask_internals.new_job(self._cluster, f"job{next(self._numbers)}", self._options)
        try:
            self._cluster.sync(handle.start)
        except RuntimeError as error:
            return _Job(None, failures, refusal=str(error))
        return _Job(handle, failures)

    def _cancel(self, job: _Job) -> None:
        if job.handle is not None:
            self._cluster.sync(job.handle.close)

    def _without_workers(self) -> list[_Job]:
        """A job's workers have its name, and then a hyphen and a number if there are several."""
        workers = list(self._cluster.scheduler_info["workers"].values())
        present = {str(worker["name"]).partition("-")[0] for worker in workers}
        lacking = []
        for job in self._jobs:
            if job.handle is not None and job.handle.name in present:
                job.last_seen = time.monotonic()
                job.absences, job.state = 0, "connected"
            else:
                lacking.append(job)
        return lacking

    def _ask_about(self, jobs: list[_Job]) -> None:
        try:
            listed = listed_jobs(self._settings.kind)
        except RuntimeError as error:
            for job in jobs:
                job.state = f"unknown, since {error}"
            return
        for job in jobs:
            state = None if job.handle is None else listed.get(job.handle.job_id)
            job.absences = 0 if state is not None else job.absences + 1
            job.state = state or "not listed"

    def tend(self, progress: Progress, unfinished: int) -> None:
        lacking, now = self._without_workers(), time.monotonic()
        if not lacking:
            return
        newest = max(job.last_seen or job.submitted for job in lacking)
        if now - self._asked < min(max((now - newest) / 2, _SOONEST_ASKING), _LATEST_ASKING):
            return
        self._asked = now
        self._ask_about(lacking)
        for job in lacking:
            silent = job.last_seen is not None and now - job.last_seen > _SILENT_SECONDS
            refused_just_now = job.refusal and now - job.submitted < _LATEST_ASKING
            if (silent or job.absences >= _ABSENCES) and not refused_just_now:
                self._replace(job, progress, unfinished)

    def _replace(self, job: _Job, progress: Progress, unfinished: int) -> None:
        self._cancel(job)
        self._jobs.remove(job)
        self._last_lost = job
        if len(self._jobs) * self._options["cores"] >= unfinished:  # The others are enough.
            return
        useful = job.last_seen is not None and progress.last_advance > job.submitted
        failures = 0 if useful else job.failures + 1
        if job.refusal:
            fate = "the queue refused a job"
        elif job.last_seen is None:
            fate = f"job {job.handle.job_id} ended before a worker connected"
        else:
            fate = f"job {job.handle.job_id} ended"
        if failures > self._settings.retries:
            raise RuntimeError(
                f"{fate}. That is {failures} in a row that got no work done, and cluster.retries "
                f"is {self._settings.retries}.{self.last_log()}"
            )
        _log.warning("%s; submitting another", fate)
        self._add_job(failures)

    def state(self) -> str:
        counts = Counter(job.state for job in self._jobs)
        return "the workers' jobs are " + ", ".join(f"{n} × {x}" for x, n in counts.most_common(5))

    def last_log(self) -> str:
        job = self._last_lost or self._jobs[0]
        if job.refusal:
            return f"\n{job.refusal}"
        folder, number = Path(self._options["log_directory"]), job.handle.job_id
        logs = [x for x in sorted(folder.glob("*")) if re.search(rf"(?<!\d){number}(?!\d)", x.name)]
        ends = [
            "\n".join([f"\nThe end of {log}:", *lines[-_LOG_LINES:]])
            for log in logs
            if (lines := log.read_text(errors="replace").splitlines())
        ]
        return "".join(ends) or f"\nJob {number} left no log in {folder}."
