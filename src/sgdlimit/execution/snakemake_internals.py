"""Every use of a part of Snakemake that its documentation does not promise.

tests/execution/test_internals.py fails if one of them changes.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Invocation:
    """How Snakemake was called, from the `workflow` object that a Snakefile sees."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.snakefile_folder = Path(workflow.basedir)
        self.is_module: bool = workflow.modifier.parent_modifier is not None
        self.results = Path(workflow.modifier.modify_path("results"))  # With a module's prefix.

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

    def force(self, file: Path) -> None:
        """Have the file made again, as `--forcerun` would. The graph of jobs must be under way."""
        self._workflow.dag.forcefiles.add(str(file))


def has_profile(name: str) -> bool:
    """Whether the user or the site has a profile of this name."""
    from snakemake.cli import get_profile_dir

    return get_profile_dir(name) is not None


def _is_worth_saying(record: logging.LogRecord) -> bool:
    return not re.match(r"Warning: the following output files of rule .* stud", str(record.msg))


def hide_warnings_of_early_outputs() -> None:
    """Snakemake warns that the results appeared before the rules that only name them."""
    from snakemake.logging import logger

    logger.addFilter(_is_worth_saying)
