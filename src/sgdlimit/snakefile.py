"""What the Snakefile needs to know, so that it holds rules and nothing else."""

import contextlib
import functools
import json
import logging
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

from sgdlimit import currency, machine, planning, report
from sgdlimit.config import origin, schema
from sgdlimit.config.origin import SHIPPED, Origin

__all__ = ["SHIPPED", "Plan"]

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
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "sgdlimit.jobs" in child.cmdline():
                child.terminate()
    raise KeyboardInterrupt  # Snakemake answers this by cancelling its queued jobs.


def _is_worth_saying(record: logging.LogRecord) -> bool:
    """Snakemake warns that the results appeared before the rules that only name them."""
    return not re.match(r"Warning: the following output files of rule .* stud", str(record.msg))


class Plan:
    """The checked config, which of its results are stale, and the jobs that make them.

    Snakemake has no say in what is stale. Each rule that does work leaves a mark. Where its results
    are stale the rule is forced, and where they are current it is kept out of the graph of jobs.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        machine.refuse_windows()
        self._workflow = workflow
        self._results = Path(workflow.modifier.modify_path("results"))
        is_module = workflow.modifier.parent_modifier is not None
        if is_module:
            self._files = [Path(config["configfile"])] if "configfile" in config else []
            self._overrides = {key: x for key, x in config.items() if key != "configfile"}
        else:
            # Snakemake has read these too, but with YAML's guesses, and merged with nothing.
            given = workflow.config_settings
            self._files = origin.config_files(given.configfiles, Path(workflow.basedir))
            self._overrides = given.config
        try:
            self.config = schema.load(self._files, self._overrides)
        except ValueError as error:
            sys.exit(f"sgdlimit: {error}")
        self.names = list(self.config.studies)
        self._is_current = functools.cache(self._is_current_now)
        self._store_is_current = functools.cache(self._store_is_current_now)
        self.site = json.dumps({"cache": self.config.cache, "cluster": dict(self.config.cluster)})
        # In a conda environment the interpreter is that environment's, which finds us by this path.
        if "conda" in map(str, workflow.deployment_settings.deployment_method):
            self.python = ["python", str(Path(__file__).parent / "jobs" / "launch.py")]
        else:
            self.python = [sys.executable, "-m", "sgdlimit.jobs"]
        os.environ["SGDLIMIT_SNAKEMAKE_PID"] = str(os.getpid())

    def _store_is_current_now(self, name: str) -> bool:
        try:
            return currency.store_is_current(self._results / name, self.config.studies[name])
        except (ValueError, OSError) as error:
            sys.exit(f"sgdlimit: {error}")

    def _is_current_now(self, mark: str, name: str) -> bool:
        """Whether the rule that leaves this mark has nothing to do for the study."""
        if not self._workflow.is_main_process:  # A queued job reads the Snakefile again.
            return False
        asked, folder = self._workflow.dag_settings, self._results / name
        if asked.forceall or asked.forcetargets or asked.forcerun or not (folder / mark).exists():
            return False
        if mark == ".requested":
            return self._is_requested(name)
        if mark == ".reported":
            settings = {key: currency.settings_of(x) for key, x in self.config.studies.items()}
            stored = all(map(self._store_is_current, self.names))
            return stored and report.is_current(self._results / "report.html", settings)
        recorded = folder / "figures" if mark == ".plotted" else folder
        study = self.config.studies[name]
        return currency.files_are_current(recorded, study) and self._store_is_current(name)

    def _is_requested(self, name: str) -> bool:
        files = {currency.SETTINGS: self.settings(name), origin.NAME: self.origin(name)}
        try:
            return all(
                (self._results / name / file).read_bytes() == f"{text}\n".encode()
                for file, text in files.items()
            )
        except OSError:
            return False

    def settings(self, name: str) -> str:
        return json.dumps(currency.settings_of(self.config.studies[name]))

    def origin(self, name: str) -> str:
        return Origin.of(name, self._files, self._overrides).text(self._results / name)

    def _force(self, mark: str, name: str) -> None:
        self._workflow.dag.forcefiles.add(str(self._results / name / mark))

    def gate(self, mark: str, name: str) -> list[str]:
        """An input for the rule that leaves the mark. If its results are current, that is a file
        that never exists: Snakemake then drops the job, and takes the mark as it lies."""
        if self._is_current(mark, name):
            return [f"results/{name}/{mark}-is-current"]
        self._force(mark, name)
        return []

    def mark(self, mark: str, name: str) -> Any:
        """The mark as an input. Where it is current, its time must not count."""
        from snakemake.io import ancient

        path = f"results/{name}/{mark}"
        return ancient(path) if self._is_current(mark, name) else path

    def start(self) -> None:
        from snakemake.logging import logger

        logger.addFilter(_is_worth_saying)
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, _stop_jobs)

    def verdicts(self) -> str:
        folders = [self._results / name for name in self.names]
        current = [
            folder
            for folder, study in zip(folders, self.config.studies.values(), strict=True)
            if currency.files_are_current(folder, study)
        ]
        return currency.verdicts(current)[0]

    @functools.cached_property
    def _jobs(self) -> dict[str, planning.Jobs]:
        hours = self.config.cluster.hours_for_a_job
        return {name: planning.Jobs(x.cases, hours) for name, x in self.config.studies.items()}

    def simulated(self, name: str) -> list[str]:
        """The marks of the `simulate` jobs that the study's store waits for: none if it is current.

        They are forced, since a stopped run of another config may have left marks of these names.
        """
        if not self._workflow.is_main_process or self._store_is_current(name):
            return []
        count = self._jobs[name].count
        marks = [f".simulated-{index + 1}of{count}" for index in range(count)]
        for mark in ".integrated", *marks:
            self._force(mark, name)
        return [f"results/{name}/{mark}" for mark in marks]

    def threads(self) -> int:
        """The cores of an `integrate` or `simulate` job."""
        if self.config.cluster.kind != "local":  # It only waits for its workers.
            return 1
        resources = self._workflow.resource_settings
        queued = self._workflow.non_local_exec or (self._workflow.dryrun and resources.nodes)
        if not queued:
            return _ALL_CORES
        return int(resources.max_threads or min(_CORES_OF_A_QUEUED_JOB, _largest_slurm_node()))

    def minutes(self, name: str, threads: int) -> int:
        jobs = self._jobs[name]
        return planning.minutes(jobs.seconds / jobs.count, jobs.longest, threads)

    def ode_minutes(self, name: str, threads: int) -> int:
        seconds = [planning.shared_ode_seconds(case) for case in self.config.studies[name].cases]
        return planning.minutes(sum(seconds), max(seconds), threads)

    def storing_minutes(self, name: str) -> int:
        seconds = sum(map(planning.storing_seconds, self.config.studies[name].cases))
        return planning.minutes(2 * seconds, 0, 1)

    def megabytes(self, name: str, workers: int) -> int:
        return planning.megabytes(self.config.studies[name].cases, workers)
