"""What the Snakefile needs to know, so that it holds rules and nothing else."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sgdlimit import planning
from sgdlimit.analysis import claims
from sgdlimit.case import NUMERICS
from sgdlimit.config import schema
from sgdlimit.config.yamlfile import ConfigError

_PACKAGE = Path(__file__).parent
# A wheel carries the workflow inside the package. In a checkout it is at the top.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").exists() else _PACKAGE.parents[1]


def config_files(given: Iterable[Path], home: Path = SHIPPED) -> list[Path]:
    """The given files, else the working folder's config.yaml, else the shipped one."""
    own = Path("config.yaml")
    return list(given) or [own if own.exists() else home / own]


def verdicts(files: Iterable[Path]) -> str:
    return claims.table({file.parent.name: json.loads(file.read_text()) for file in files})


class Plan:
    """The checked config, and the jobs that it asks for.

    Rules take it whole as a parameter. Snakemake does not track such objects, so a change of
    cluster or interpreter reruns nothing.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        try:
            if workflow.modifier.parent_modifier is not None:  # Another Snakefile's module.
                files = [Path(config["configfile"])] if "configfile" in config else []
                rest = {key: value for key, value in config.items() if key != "configfile"}
                self.config = schema.load(files, rest)
            else:
                # Snakemake has read these too, but with YAML's guesses, and merged with nothing.
                given, home = workflow.config_settings, Path(workflow.basedir)
                self.config = schema.load(config_files(given.configfiles, home), given.config)
        except ConfigError as error:
            sys.exit(f"sgdlimit: {error}")
        self.names = list(self.config.studies)
        cluster = self.config.cluster
        self.local = cluster.kind == "local"
        hours = cluster.job_cpu_hours if self.local else float("inf")
        self._jobs = {
            name: planning.jobs(s.cases, hours) for name, s in self.config.studies.items()
        }
        self.site = json.dumps({"cache": self.config.cache, "cluster": dict(cluster)})
        # In a conda environment the interpreter is that environment's, which finds us by this path.
        conda = any(
            str(method) == "conda" for method in workflow.deployment_settings.deployment_method
        )
        self.python = (
            ["python", str(_PACKAGE / "jobs" / "launch.py")]
            if conda
            else [sys.executable, "-m", "sgdlimit.jobs"]
        )
        os.environ["SGDLIMIT_SNAKEMAKE_PID"] = str(os.getpid())

    def settings(self, name: str) -> str:
        """All that the study's results depend on. Its jobs run again when this text changes."""
        return json.dumps({"numerics": NUMERICS, "study": self.config.studies[name].stored()})

    def verdicts(self) -> str:
        """Of the studies whose results are those of this config, not of an earlier one."""
        files = []
        for name in self.names:
            settings, judged = (Path("results", name, f"{x}.json") for x in ("settings", "claims"))
            if (
                judged.exists()
                and settings.exists()
                and settings.read_text().strip() == self.settings(name)
            ):
                files.append(judged)
        return verdicts(files)

    def parts(self, name: str) -> list[str]:
        count = len(self._jobs[name])
        return [f"{index + 1}of{count}" for index in range(count)]

    def minutes(self, name: str, part: str, threads: int) -> int:
        return self._jobs[name][int(part.split("of")[0]) - 1].minutes(threads)

    def ode_minutes(self, name: str, threads: int) -> int:
        seconds = [planning.shared_ode_seconds(case) for case in self.config.studies[name].cases]
        return planning.Job(seconds=sum(seconds), longest=max(seconds)).minutes(threads)

    def storing_minutes(self, name: str) -> int:
        seconds = sum(map(planning.storing_seconds, self.config.studies[name].cases))
        return planning.Job(seconds=2 * seconds).minutes(1)

    def megabytes(self, name: str, workers: int) -> int:
        return planning.megabytes(self.config.studies[name].cases, workers)
