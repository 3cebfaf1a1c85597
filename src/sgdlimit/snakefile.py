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
from sgdlimit.execution.staleness import Staleness, part_is_current
from sgdlimit.storage.manifest import Manifest

__all__ = ["SHIPPED", "STUDY_FILES", "Run"]

STUDY_FILES = [
    "results/{study}/trajectories.zarr",
    "results/{study}/cases.csv",
    "results/{study}/claims.json",
    "results/{study}/figures",
]
_CORES_OF_A_QUEUED_JOB = 16


@functools.cache
def _largest_slurm_node() -> int:
    """Its cores, or the usual number if Slurm does not say."""
    if not shutil.which("sinfo"):
        return _CORES_OF_A_QUEUED_JOB
    command = ["sinfo", "--noheader", "--exact", "--format=%c"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return max(map(int, re.findall(r"\d+", listed)), default=_CORES_OF_A_QUEUED_JOB)


def _stop_jobs(number: int, frame: object) -> None:
    """On its own, Snakemake would wait for its local jobs to finish."""
    if terminal.current:
        terminal.current.was_interrupted = True
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if recovery.JOBS_MODULE in child.cmdline():
                child.terminate()
    raise KeyboardInterrupt  # Snakemake answers this by cancelling its queued jobs.


class Run:
    """One run of the workflow: its config, and its jobs' inputs, commands and sizes."""

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        machine.refuse_windows()
        snakemake_internals.handle_sigterm_in_a_thread()
        self._invocation = invocation = snakemake_internals.Invocation(workflow)
        self._overrides: Mapping[str, Any]
        if invocation.is_module:
            self._files = [Path(config["configfile"])] if "configfile" in config else []
            self._overrides = {key: value for key, value in config.items() if key != "configfile"}
        else:
            # Snakemake has read these too, but with YAML's guesses, and merged with nothing.
            self._files = origin.config_files(invocation.config_files, invocation.snakefile_folder)
            self._overrides = invocation.config_overrides
        try:
            self._config = schema.load(self._files, self._overrides)
        except ValueError as error:
            sys.exit(f"sgdlimit: {error}")
        self._studies = studies = self._config.studies
        self._versions = {name: canonical.version(study) for name, study in studies.items()}
        self._results = invocation.prefix / "results"
        self._staleness = Staleness(self._results, studies)
        self.names = list(studies)
        self.priority_of_instant_jobs = 10 * len(studies)
        self._record = None
        if invocation.is_main_process:
            self._record = recovery.begin_run(invocation.prefix)
            requests.write(invocation.prefix, studies)
        published = [
            *STUDY_FILES,
            f"results/{{study}}/{canonical.FILE_NAME}",
            "results/report.html",
        ]
        snakemake_internals.update_in_place(
            {invocation.prefix / file.format(study=name) for file in published for name in studies}
        )
        if not invocation.is_module:  # A queued job starts with `python -m snakemake`.
            os.environ["PYTHONSAFEPATH"] = "1"
        os.environ["SGDLIMIT_SNAKEMAKE_PID"] = str(os.getpid())
        if terminal.current:
            terminal.current.watch(studies)

    def work(self, name: str) -> str:
        """The folder in which the study's jobs write."""
        return f"results/{name}/.work/{self._versions[name]}"

    def inputs(self, part: str, **results: str | list[str]) -> Callable[[Any], dict[str, Any]]:
        """The input function of a rule that makes this part of the results, from earlier `results`.

        It adds the study's request and its settings. While the part is current, all are `ancient`,
        so that a copy of the folder, whose files have other times, is not made again.
        """

        def find(wildcards: Any) -> dict[str, Any]:
            self._prepare_recovery()
            names = self.names if part == "report" else [wildcards.study]
            own: dict[str, list[str]] = {"request": [], "settings": []}
            earlier: dict[str, list[str]] = {key: [] for key in results}
            for name in names:
                version = wildcards.get("version", self._versions[name])
                own["request"].append(requests.path(name, version))
                if part != "settings":
                    own["settings"].append(f"results/{name}/{canonical.FILE_NAME}")
                for key, pattern in results.items():
                    parts = self.jobs[name].parts
                    earlier[key] += expand(pattern, study=name, version=version, part=parts)
            if not all(self._is_current(name, part) for name in names):
                return own | earlier
            # Snakemake does not go on from a forced job through an ancient input.
            timeless = own if self._invocation.forces_jobs else own | earlier
            return earlier | {key: ancient(files) for key, files in timeless.items()}

        return find

    def _prepare_recovery(self) -> None:
        """Make the arrangements that need Snakemake's settings, which it has only once it has read
        the Snakefile."""
        if not self._invocation.is_module:  # Any of our jobs can be run again, wherever it stopped.
            self._invocation.rerun_incomplete()
        if self._record and (self._invocation.queues_jobs or self._invocation.is_module):
            self._record.note_lasting_jobs()

    def _is_current(self, name: str, part: str) -> bool:
        if not self._invocation.is_main_process:  # A queued job has been decided on.
            return False
        try:
            if part == "settings":
                return self._has_its_settings(name)
            return self._staleness.is_current(name, part)
        except (ValueError, OSError) as error:
            sys.exit(f"sgdlimit: {error}")

    @functools.cached_property
    def config_files(self) -> list[str]:
        """With the files that they name."""
        named = (each for file in self._files for each in yamlfile.named_files(file))
        files = dict.fromkeys(file.absolute() for file in [*self._files, *named])
        here = None if self._invocation.is_module else Path.cwd()
        return [str(x.relative_to(here) if here and x.is_relative_to(here) else x) for x in files]

    def settings(self, name: str) -> str:
        """What the study's settings.json is to hold."""
        return json.dumps(canonical.settings(self._studies[name]))

    def origin(self, name: str) -> str:
        """What its manifest is to say of the config's place."""
        return Origin.for_study(name, self._files, self._overrides).text(self._results / name)

    def _has_its_settings(self, name: str) -> bool:
        file = self._results / name / canonical.FILE_NAME
        if not file.is_file() or file.read_bytes() != f"{self.settings(name)}\n".encode():
            return False
        return json.dumps(Manifest.read_to_replace(file.parent).origin) == self.origin(name)

    def environment(self, wildcards: Any) -> str | None:
        """Conda's. Where it is not asked for, `--archive` then needs no conda."""
        return str(SHIPPED / "envs/environment.yaml") if self._invocation.uses_conda else None

    def command(self, wildcards: Any, threads: int) -> list[str]:
        """How each job's command begins. Snakemake reruns nothing for a change in a parameter that
        depends on `threads`, and no result depends on this one."""
        if (
            self._invocation.uses_conda
        ):  # The interpreter is the environment's, which lacks sgdlimit.
            python = ["python", str(Path(__file__).parent / "execution/jobs/launch.py")]
        else:
            python = [sys.executable, "-P", "-m", recovery.JOBS_MODULE]
        site = json.dumps({"cache": self._config.cache, "cluster": dict(self._config.cluster)})
        return [*python, "--site", site, "--threads", str(threads)]

    @functools.cached_property
    def jobs(self) -> dict[str, Jobs]:
        """By the study's name."""
        hours = self._config.cluster.max_job_hours
        return {
            name: Jobs(study.cases, hours, study.spare_seconds)
            for name, study in self._studies.items()
        }

    def priority(self, wildcards: Any) -> int:
        """Verdicts come in the config's order. Figures have none, and fill the idle cores."""
        return len(self.names) - self.names.index(wildcards.study)

    def threads(self, usable: int) -> int:
        """For a job whose work can use so many cores. Snakemake lowers it to `--cores`."""
        if self._config.cluster.kind != "local":  # It only waits for its workers.
            return 1
        if not self._invocation.queues_jobs:
            return usable
        most = self._invocation.max_threads or min(_CORES_OF_A_QUEUED_JOB, _largest_slurm_node())
        return min(usable, most)

    def start(self) -> None:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, _stop_jobs)
        if terminal.current:
            terminal.current.start()

    def finish(self) -> None:
        """Print the verdicts of the studies whose results are current."""
        folders = {self._results / name: study for name, study in self._studies.items()}
        current = [x for x, study in folders.items() if part_is_current(x, "tables", study)]
        table, _ = staleness.verdict_table(current)
        print(table)
