"""What the Snakefile needs to know, so that it holds rules and nothing else.

The Snakefile makes one `Run`, and its rules ask that for their inputs, commands and resources. A
study's *version* is a hash of all that its numbers depend on, and names the folder in which its
jobs write. Its *request* is the file from which they read its settings (`execution.requests`).
Snakemake's `wildcards` say which study, and which version, a job is for. Results are *current* if
they are undamaged, and were made from the study as the config now has it (`execution.staleness`).

A user's own Snakefile finds ours in the folder `SHIPPED`, and may use it as a Snakemake *module*.
A *queued* job is one that Snakemake submits to a batch system, where it reads the Snakefile again.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
from snakemake.io import ancient, expand

from sgdlimit import machine
from sgdlimit.config import canonical, origin, schema, yamlfile
from sgdlimit.config.origin import SHIPPED, Origin
from sgdlimit.costs.jobs import Jobs
from sgdlimit.execution import recovery, requests, snakemake_internals, staleness, terminal
from sgdlimit.execution.jobs import JOBS_MODULE, SNAKEMAKE_PID
from sgdlimit.storage.manifest import Manifest

__all__ = ["SHIPPED", "STUDY_FILES", "Run"]

STUDY_FILES = [
    "results/{study}/trajectories.zarr",
    "results/{study}/cases.csv",
    "results/{study}/claims.json",
    "results/{study}/figures",
]
_MAX_QUEUED_CORES = 16  # For one job in a batch system, unless `--max-threads` says otherwise.


@functools.cache
def _default_queued_cores() -> int:
    """Return `_MAX_QUEUED_CORES`, or the cores of Slurm's largest node if those are fewer."""
    if not shutil.which("sinfo"):
        return _MAX_QUEUED_CORES
    command = ["sinfo", "--noheader", "--exact", "--format=%c"]  # The cores of each node.
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    largest_node = max(map(int, re.findall(r"\d+", listing)), default=_MAX_QUEUED_CORES)
    return min(largest_node, _MAX_QUEUED_CORES)


def _stop_jobs(number: int, frame: object) -> None:
    """Handle a signal to stop by ending the local jobs, which Snakemake would wait for."""
    if terminal.current:
        terminal.current.was_interrupted = True
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if JOBS_MODULE in child.cmdline():
                child.terminate()
    raise KeyboardInterrupt  # Snakemake answers this by cancelling its queued jobs.


class Run:
    """One run of the workflow: its config, and its jobs' inputs, commands and sizes.

    Making it reads the config. Except in a queued job, it also clears up after any killed run, and
    writes the studies' requests. `workflow` and `config` are those that a Snakefile sees.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        machine.refuse_windows()
        snakemake_internals.handle_sigterm_in_a_thread()
        self._invocation = invocation = snakemake_internals.Invocation(workflow)
        self._overrides: Mapping[str, Any]
        if invocation.is_module:
            self._files = [Path(config["configfile"])] if "configfile" in config else []
            self._overrides = {key: value for key, value in config.items() if key != "configfile"}
        else:
            # Snakemake has read these too, but unmerged, and with YAML's guesses at values' types.
            self._files = origin.config_files(invocation.config_files, invocation.snakefile_folder)
            self._overrides = invocation.config_overrides
        try:
            self._config = schema.load(self._files, self._overrides)
        except ValueError as error:
            sys.exit(f"sgdlimit: {error}")
        self._studies = studies = self._config.studies
        self._versions = {name: canonical.version(study) for name, study in studies.items()}
        self._results = invocation.prefix / "results"
        self._staleness = staleness.Staleness(self._results, studies)
        self.names = list(studies)
        self.instant_job_priority = 10 * len(studies)  # Well above the highest `priority`.
        self._record = None
        if invocation.is_main_process:
            self._record = recovery.begin_run(invocation.prefix)
            requests.write(invocation.prefix, studies)
        settings_file = f"results/{{study}}/{canonical.FILE_NAME}"
        published = [*STUDY_FILES, settings_file, "results/report.html"]
        snakemake_internals.update_in_place(
            {invocation.prefix / file.format(study=name) for file in published for name in studies}
        )
        if not invocation.is_module:
            # A queued job starts with `python -m snakemake`, which could import a user's files.
            os.environ["PYTHONSAFEPATH"] = "1"
        os.environ[SNAKEMAKE_PID] = str(os.getpid())
        if terminal.current:
            terminal.current.watch(studies)

    def work_folder(self, name: str) -> str:
        """Return the folder in which the named study's jobs write."""
        return f"results/{name}/.work/{self._versions[name]}"

    def inputs(self, part: str, **patterns: str | list[str]) -> Callable[[Any], dict[str, Any]]:
        """Return the input function of a rule that makes one part of the results.

        The part is "settings", "store", "tables", "figures" or "report". The rule's inputs are the
        study's `request`, its `settings`, and the outputs of earlier rules that the `patterns`
        name. While the part is current, they are marked `ancient`, and Snakemake ignores their
        times. A copy of the folder, whose files have other times, is then not made again.
        """

        def input_function(wildcards: Any) -> dict[str, Any]:
            self._prepare_recovery()
            names = self.names if part == "report" else [wildcards.study]
            study_files: dict[str, list[str]] = {"request": [], "settings": []}
            upstream: dict[str, list[str]] = {key: [] for key in patterns}
            for name in names:
                version = wildcards.get("version", self._versions[name])
                study_files["request"].append(requests.path(name, version))
                if part != "settings":
                    study_files["settings"].append(f"results/{name}/{canonical.FILE_NAME}")
                for key, pattern in patterns.items():
                    job_parts = self.jobs[name].parts
                    upstream[key] += expand(pattern, study=name, version=version, part=job_parts)
            if not all(self._is_current(name, part) for name in names):
                return study_files | upstream
            # Snakemake does not go on from a forced job through an ancient input.
            timeless = study_files if self._invocation.forces_jobs else study_files | upstream
            return upstream | {key: ancient(files) for key, files in timeless.items()}

        return input_function

    def _prepare_recovery(self) -> None:
        """Let this run redo unfinished jobs, and note for a later run if its jobs can outlive it.

        Both need Snakemake's settings, which it has only once it has read the Snakefile.
        """
        if not self._invocation.is_module:  # Any of our jobs can be run again, wherever it stopped.
            self._invocation.rerun_incomplete()
        if self._record and (self._invocation.queues_jobs or self._invocation.is_module):
            self._record.note_lasting_jobs()

    def _is_current(self, name: str, part: str) -> bool:
        if not self._invocation.is_main_process:  # That one has found this job's part stale.
            return False
        try:
            if part == "settings":
                return self._settings_are_current(name)
            return self._staleness.is_current(name, part)
        except (ValueError, OSError) as error:
            sys.exit(f"sgdlimit: {error}")

    @functools.cached_property
    def config_files(self) -> list[str]:
        """The config's files and those that they name, relative to the working folder if inside."""
        named = (file for config in self._files for file in yamlfile.named_files(config))
        files = dict.fromkeys(file.absolute() for file in [*self._files, *named])
        if self._invocation.is_module:  # Snakemake would put its prefix before a relative path.
            return list(map(str, files))
        here = Path.cwd()
        return [
            str(file.relative_to(here) if file.is_relative_to(here) else file) for file in files
        ]

    def settings(self, name: str) -> str:
        """Return the line of JSON that the named study's settings.json is to hold."""
        return json.dumps(canonical.settings(self._studies[name]))

    def origin(self, name: str) -> str:
        """Return the line of JSON with which the study's manifest is to say where its config is."""
        return Origin.for_study(name, self._files, self._overrides).text(self._results / name)

    def _settings_are_current(self, name: str) -> bool:
        file = self._results / name / canonical.FILE_NAME
        if not file.is_file() or file.read_bytes() != f"{self.settings(name)}\n".encode():
            return False
        return json.dumps(Manifest.read_or_empty(file.parent).origin) == self.origin(name)

    def environment(self, wildcards: Any) -> str | None:
        """Return the file of Conda's environment, but only if Conda was asked for, since
        `--archive` would otherwise need Conda too."""
        return str(SHIPPED / "envs/environment.yaml") if self._invocation.uses_conda else None

    def command(self, wildcards: Any, threads: int) -> list[str]:
        """Return the words with which each job's command begins.

        No result depends on them, so a change in them must rerun nothing. Snakemake sees to that,
        since it does not track a parameter whose function takes `threads`.
        """
        if self._invocation.uses_conda:
            # The interpreter is the environment's, which lacks sgdlimit.
            python = ["python", str(Path(__file__).parent / "execution/jobs/launch.py")]
        else:
            python = [sys.executable, "-P", "-m", JOBS_MODULE]
        site = json.dumps({"cache": self._config.cache, "cluster": dict(self._config.cluster)})
        return [*python, "--site", site, "--threads", str(threads)]

    @functools.cached_property
    def jobs(self) -> dict[str, Jobs]:
        """How each study is cut into jobs, and what those need, by the study's name."""
        hours = self._config.cluster.max_job_hours
        return {
            name: Jobs(study.cases, hours, study.spare_seconds)
            for name, study in self._studies.items()
        }

    def priority(self, wildcards: Any) -> int:
        """Return a priority that brings the studies' verdicts in the config's order.

        The rule for figures has none, and so fills the idle cores.
        """
        return len(self.names) - self.names.index(wildcards.study)

    def threads(self, usable: int) -> int:
        """Return the threads of a job that can use so many. Snakemake lowers that to `--cores`."""
        if self._config.cluster.kind != "local":  # The job only waits for its workers.
            return 1
        if not self._invocation.queues_jobs:
            return usable
        return min(usable, self._invocation.max_threads or _default_queued_cores())

    def _gpu_count(self) -> int:
        """Return how many GPUs a job has: one, unless the user has set `gpu`, or `gres` as in
        gpu:h100:2."""
        overrides = self._invocation.resource_overrides
        texts = (overrides.get(f"simulate:{name}", "") for name in ("gpu", "gres"))
        counts = (re.search(r"(?:^|\bgpu:(?:[\w.]+:)?)(\d+)\b", text) for text in texts)
        return max([1, *(int(count[1]) for count in counts if count)])

    def gpus_to_request(self, wildcards: Any) -> int | None:
        """Return 1 if a `simulate` job needs a GPU of its own and `gres` does not ask for one."""
        is_needed = self.jobs[wildcards.study].needs_gpus and self._config.cluster.kind == "local"
        is_in_gres = "gpu" in self._invocation.resource_overrides.get("simulate:gres", "")
        return 1 if is_needed and not is_in_gres else None

    def threads_to_simulate(self, wildcards: Any) -> int:
        """Return the threads of a `simulate` job. A queued one has a worker for each GPU."""
        jobs = self.jobs[wildcards.study]
        is_limited = jobs.needs_gpus and self._invocation.queues_jobs
        return self.threads(self._gpu_count() if is_limited else jobs.cores_to_simulate())

    def minutes_to_simulate(self, wildcards: Any, threads: int) -> int:
        jobs = self.jobs[wildcards.study]
        workers = min(threads, self._gpu_count()) if jobs.needs_gpus else threads
        return jobs.minutes_to_simulate(workers)

    def start(self) -> None:
        """Take over the signals to stop, and the terminal, before the first job runs."""
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, _stop_jobs)
        if terminal.current:
            terminal.current.start()

    def finish(self) -> None:
        current = [
            self._results / name
            for name, study in self._studies.items()
            if staleness.part_is_current(self._results / name, "tables", study)
        ]
        table, _ = staleness.verdict_table(current)
        print(table)
