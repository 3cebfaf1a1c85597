"""Every use of a part of Snakemake that its documentation does not promise.

tests/execution/test_internals.py fails if one of them changes.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Invocation:
    """How Snakemake was called, as read from the `workflow` object that a Snakefile sees."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.snakefile_folder = Path(workflow.basedir)
        self.is_module: bool = workflow.modifier.parent_modifier is not None
        # What a module puts before each relative path.
        self.prefix = Path(workflow.modifier.modify_path("results")).parent

    @property
    def config_files(self) -> list[Path]:
        return list(self._workflow.config_settings.configfiles)

    @property
    def config_overrides(self) -> Mapping[str, Any]:
        overrides: Mapping[str, Any] = self._workflow.config_settings.config
        return overrides

    @property
    def uses_conda(self) -> bool:
        return "conda" in map(str, self._workflow.deployment_settings.deployment_method)

    @property
    def is_main_process(self) -> bool:
        """It is false in a queued job, which reads the Snakefile again."""
        return bool(self._workflow.is_main_process)

    @property
    def forces_jobs(self) -> bool:
        asked = self._workflow.dag_settings
        return bool(asked.forceall or asked.forcetargets or asked.forcerun)

    @property
    def queues_jobs(self) -> bool:
        dry_run_with_jobs = self._workflow.dryrun and self._workflow.resource_settings.nodes
        return bool(self._workflow.non_local_exec or dry_run_with_jobs)

    @property
    def max_threads(self) -> int | None:
        most: int | None = self._workflow.resource_settings.max_threads
        return most


def has_profile(name: str) -> bool:
    """Whether the user or the site has a profile of this name."""
    from snakemake.cli import get_profile_dir

    return get_profile_dir(name) is not None


def lacks_cores(arguments: list[str]) -> bool:
    """Whether neither these arguments nor their profile say how much may run at once."""
    from snakemake.cli import parse_args

    _, parsed = parse_args(arguments)
    return parsed.cores is None and parsed.jobs is None


def discard_backups(folder: Path) -> None:
    """Snakemake copies an output before it is updated. If it is killed then, it trips over that
    copy the next time."""
    if not folder.is_absolute() and ".." not in folder.parts:
        shutil.rmtree(".snakemake/backups" / folder, ignore_errors=True)
