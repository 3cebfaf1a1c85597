"""Dask workers that run in the jobs of a batch system such as Slurm, and are replaced when lost.

dask-jobqueue writes and submits each job. Its own `adapt` is not used: it never notices the end of
a job that holds several workers, or of one that did not connect. Instead, `QueuePool` asks the
batch system about each job that has no worker, and submits another if that job is gone.

`cluster_options` gives dask-jobqueue its arguments. Each comes from the config's `cluster`
section, else from Dask's own config, which a site may have filled in, and else from our defaults.
Dask's config is passed over only for `security` and `silence_logs`.
"""

import itertools
import logging
import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask

from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.costs.memory import PROCESS_BYTES
from sgdlimit.execution.cluster import dask_internals
from sgdlimit.execution.cluster.execute import Pool

_LIST_COMMANDS = {
    "slurm": ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i %T %r"],
    "pbs": ["qstat"],
    "sge": ["qstat"],
    "lsf": ["bjobs", "-w"],
}
# The states of jobs that are still listed but will never run: Torque's completed ones, and Grid
# Engine's that are in error. Both have the state in the fifth column.
_ENDED_STATES = {"pbs": "C", "sge": "Eqw"}
_LIST_TIMEOUT_SECONDS = 30
# The queue is asked only while some job has no worker: soon after a change, and then more rarely.
_MIN_POLL_SECONDS = 2
_MAX_POLL_SECONDS = 30
# A job is lost once it is missing from this many listings, since a new one may be missing from one.
_ABSENCES_WHEN_LOST = 2
_MAX_DISCONNECTED_SECONDS = 90  # So long after its last worker left, even a listed job is lost.
_LOG_LINES = 30  # How much of a lost job's log an error shows.

_log = logging.getLogger(__name__)


def listed_jobs(kind: str) -> dict[str, str]:
    """Return what a batch system, such as "slurm", says of each live job, by the job's number.

    Raise `RuntimeError` if it does not answer.
    """
    # A user's own defaults for squeue could hide jobs.
    environment = {key: text for key, text in os.environ.items() if not key.startswith("SQUEUE_")}
    command = _LIST_COMMANDS[kind]
    try:
        listing = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_LIST_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(f"{command[0]} fails: {error}") from None
    # LSF fails with these words when the list is merely empty.
    if listing.returncode and "No unfinished job" not in listing.stdout + listing.stderr:
        raise RuntimeError(f"{command[0]} fails: {listing.stderr.strip()}")
    jobs = {}
    for columns in map(str.split, listing.stdout.splitlines()):
        number = re.match(r"\d+", columns[0]) if columns else None
        has_ended = len(columns) > 4 and columns[4] == _ENDED_STATES.get(kind)
        if number and not has_ended:
            jobs[number[0]] = " ".join(columns[1:])
    return jobs


@dataclass
class _Job:
    """One submission to the batch system. Its times are those of `time.monotonic`."""

    handle: Any  # dask-jobqueue's object for it, or None if the queue refused it.
    failures: int  # How many jobs in a row before it, in its place, got nothing done.
    refusal: str = ""  # The queue's message, if it refused the job.
    submitted: float = field(default_factory=time.monotonic)
    last_seen: float | None = None  # When it last had a worker.
    absences: int = 0  # The listings in a row from which it was missing.
    state: str = "submitted"  # For messages.


class QueuePool(Pool):
    """The workers in the jobs that it submits for a `cluster` of dask-jobqueue."""

    def __init__(
        self, client: Any, cluster: Any, settings: ClusterSettings, max_workers: int
    ) -> None:
        super().__init__(client)
        self._cluster, self._settings, self._max_workers = cluster, settings, max_workers
        self._options = with_quoted_key_paths(dask_internals.job_options(cluster))
        self._job_numbers = itertools.count()
        self._jobs: list[_Job] = []
        self._last_lost: _Job | None = None
        self._last_polled = time.monotonic()
        # Ctrl-C cannot reach its thread, so a job that was submitted is noted, and then cancelled.
        self._submitter = ThreadPoolExecutor(1)

    def grow(self, workers: int) -> None:
        """Submit jobs with a core for each of the `workers`. Only a first call fails if refused."""
        is_first_call = not self._jobs
        job_count = math.ceil(min(workers, self._max_workers) / self._options["cores"])
        while len(self._jobs) < job_count:
            self._add_job(failures=0)
            if is_first_call and (refusal := self._jobs[-1].refusal):
                raise RuntimeError(refusal)

    def close(self) -> None:
        self._submitter.shutdown()
        for job in self._jobs:
            self._cancel(job)
        dask_internals.delete_key_files(self._cluster)

    def _add_job(self, failures: int) -> None:
        self._submitter.submit(lambda: self._jobs.append(self._submit(failures))).result()

    def _submit(self, failures: int) -> _Job:
        name = f"job{next(self._job_numbers)}"
        handle = dask_internals.new_job(self._cluster, name, self._options)
        try:
            self._cluster.sync(handle.start)
        except RuntimeError as error:
            return _Job(None, failures, refusal=str(error))
        return _Job(handle, failures)

    def _cancel(self, job: _Job) -> None:
        if job.handle is not None:
            self._cluster.sync(job.handle.close)

    def _find_disconnected_jobs(self) -> list[_Job]:
        """Return the jobs that have no worker, and note of the others that they were seen now."""
        workers = list(self._cluster.scheduler_info["workers"].values())
        # A job's workers have its name, and then a hyphen and a number if there are several.
        connected = {str(worker["name"]).partition("-")[0] for worker in workers}
        disconnected = []
        for job in self._jobs:
            if job.handle is not None and job.handle.name in connected:
                job.last_seen = time.monotonic()
                job.absences, job.state = 0, "connected"
            else:
                disconnected.append(job)
        return disconnected

    def _poll(self, jobs: list[_Job]) -> None:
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

    def replace_lost_workers(self, last_advance: float, unfinished: int) -> None:
        disconnected = self._find_disconnected_jobs()
        now = time.monotonic()
        if not disconnected:
            return
        last_change = max(job.last_seen or job.submitted for job in disconnected)
        interval = min(max((now - last_change) / 2, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        if now - self._last_polled < interval:
            return
        self._last_polled = now
        self._poll(disconnected)
        for job in disconnected:
            has_left = job.last_seen is not None and now - job.last_seen > _MAX_DISCONNECTED_SECONDS
            # A queue that has refused a job is given time before it is offered another.
            was_just_refused = job.refusal and now - job.submitted < _MAX_POLL_SECONDS
            if (has_left or job.absences >= _ABSENCES_WHEN_LOST) and not was_just_refused:
                self._replace(job, last_advance, unfinished)

    def _replace(self, job: _Job, last_advance: float, unfinished: int) -> None:
        """Drop a lost job, and submit another if the unfinished tasks need it.

        Raise an error instead if more than `cluster.retries` jobs in a row have got nothing done.
        """
        self._cancel(job)
        self._jobs.remove(job)
        self._last_lost = job
        if len(self._jobs) * self._options["cores"] >= unfinished:
            return
        was_useful = job.last_seen is not None and last_advance > job.submitted
        failures = 0 if was_useful else job.failures + 1
        if job.refusal:
            fate = "the queue refused a job"
        elif job.last_seen is None:
            fate = f"job {job.handle.job_id} ended before a worker connected"
        else:
            fate = f"job {job.handle.job_id} ended"
        if failures > self._settings.retries:
            raise RuntimeError(
                f"{fate}. That is {failures} in a row that got no work done, and cluster.retries "
                f"is {self._settings.retries}.{self.lost_worker_log()}"
            )
        _log.warning("%s; submitting another", fate)
        self._add_job(failures)

    def describe_wait(self) -> str:
        counts = Counter(job.state for job in self._jobs).most_common(5)  # To keep it short.
        return "the workers' jobs are " + ", ".join(f"{n} × {state}" for state, n in counts)

    def lost_worker_log(self) -> str:
        job = self._last_lost or self._jobs[0]
        if job.refusal:
            return f"\n{job.refusal}"
        folder = Path(self._options["log_directory"])
        number = job.handle.job_id
        endings = [
            "\n".join([f"\nThe end of {log}:", *lines[-_LOG_LINES:]])
            for log in sorted(folder.glob("*"))
            if re.search(rf"(?<!\d){number}(?!\d)", log.name)  # Not as a part of another number.
            and (lines := log.read_text(errors="replace").splitlines())
        ]
        return "".join(endings) or f"\nJob {number} left no log in {folder}."


LOOPBACK = "127.0.0.1:0"  # Any free port that only this machine can reach.
# These come before the user's own arguments of a worker, and lines of a job's script. With them, a
# worker serves no web pages, leaves limits on memory to the batch system, and imports no file of
# the working folder in place of a module.
_WORKER_ARGUMENTS = ["--no-dashboard", "--dashboard-address", LOOPBACK, "--memory-limit", "0"]
_PROLOGUE = ["export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'", "export PYTHONSAFEPATH=1"]


class _SiteOptions:
    """The options that the user or the site has set, in `cluster.options` or in Dask's config."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._options = settings.options
        self._section = f"jobqueue.{settings.options.get('config_name') or settings.kind}"

    def get(self, *names: str) -> Any:
        """Return an option's value, or None. Any further `names` are older ones for that option."""
        in_our_config = (self._options.get(name) for name in names)
        in_dask_config = (dask.config.get(f"{self._section}.{name}", None) for name in names)
        values = *in_our_config, *in_dask_config
        return next((value for value in values if value not in (None, [])), None)

    def get_list(self, *names: str) -> list[str]:
        """Return an option that is one string or several as a list, which is empty if unset."""
        value = self.get(*names) or []
        return [value] if isinstance(value, str) else list(value)


def cluster_options(
    settings: ClusterSettings,
    task_bytes: float,
    shared_folder: Path,
    scheduler_options: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the keywords for a cluster class of dask-jobqueue, such as `SLURMCluster`.

    By default a job asks for the memory of one task for each core, and its TLS keys are kept in the
    `shared_folder`, which the workers can see too.
    """
    dask_internals.jobqueue()  # Importing it adds its defaults to Dask's config.
    site = _SiteOptions(settings)
    if settings.workers_per_job is None:
        cores = site.get("cores") or 1
        processes = site.get("processes") or cores
    else:
        processes = settings.workers_per_job
        cores = settings.options.get("cores") or processes
    memory = site.get("memory") or f"{math.ceil(cores * (task_bytes + PROCESS_BYTES) / 2**20)}MiB"
    options = {
        "cores": cores,
        "processes": processes,
        "memory": memory,
        "security": True,
        "shared_temp_directory": site.get("shared_temp_directory") or _key_folder(shared_folder),
        "python": site.get("python") or shlex.quote(sys.executable),
        "log_directory": site.get("log_directory") or "logs/workers",
        "silence_logs": "critical",
    }
    for name, value in settings.options.items():
        # An empty value means the default, except for `security`, where it turns TLS off.
        if value is not None or name == "security":
            options[name] = value
    options["worker_extra_args"] = _WORKER_ARGUMENTS + site.get_list("worker_extra_args", "extra")
    options["job_script_prologue"] = _PROLOGUE + site.get_list("job_script_prologue", "env_extra")
    options["job_extra_directives"] = site.get_list("job_extra_directives", "job_extra")
    options["scheduler_options"] = dict(scheduler_options) | (site.get("scheduler_options") or {})
    if settings.kind == "sge":
        _add_grid_engine_resources(options, site)
    return options


def _key_folder(shared_folder: Path) -> str:
    """Return a folder for the TLS keys, and make it, for only this user to read, if it is new."""
    folder = shared_folder / f"keys-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return str(folder)


def _add_grid_engine_resources(options: dict[str, Any], site: _SiteOptions) -> None:
    """Ask Grid Engine for cores and memory by their usual names, unless the site has given its own.

    dask-jobqueue asks it for neither, since each site names them in its own way.
    """
    cores = options["cores"]
    directives = options["job_extra_directives"]
    if cores > 1 and not any(line.split()[:1] == ["-pe"] for line in directives):
        directives.append(f"-pe smp {cores}")  # So many cores on one machine.
    megabytes_per_core = math.ceil(dask.utils.parse_bytes(options["memory"]) / cores / 2**20)
    options["resource_spec"] = site.get("resource_spec") or f"mem_free={megabytes_per_core}M"


def with_quoted_key_paths(job_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a job's options, with its `security` turned into quoted arguments of its workers.

    dask-jobqueue would put the paths of the TLS keys in the job's script unquoted.
    """
    options = dict(job_options)
    if security := options.pop("security"):
        paths = security.get_tls_config_for_role("worker")
        arguments = list(options["worker_extra_args"])
        for key in "ca_file", "cert", "key":
            path = Path(os.path.expandvars(paths[key])).expanduser()
            arguments += [f"--tls-{key.replace('_', '-')}", shlex.quote(str(path))]
        options["worker_extra_args"] = arguments
    return options
