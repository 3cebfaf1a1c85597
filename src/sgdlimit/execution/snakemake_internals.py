"""Every use of a part of Snakemake that its documentation does not promise.

tests/execution/test_internals.py fails if one of them changes.
"""

import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

_LOCKS = Path(".snakemake/locks")


class Invocation:
    """How Snakemake was called, as read from the `workflow` object that a Snakefile sees.

    Use `forces_jobs`, `queues_jobs` and `rerun_incomplete` only once the Snakefile has been read.
    """

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.snakefile_folder = Path(workflow.basedir)
        # True if a user's Snakefile has included ours with Snakemake's `module`.
        self.is_module: bool = workflow.modifier.parent_modifier is not None
        # The folder that such a module puts before each relative path.
        self.prefix = Path(workflow.modifier.modify_path("results")).parent

    @property
    def config_files(self) -> list[Path]:
        """The files that `--configfile` named."""
        return list(self._workflow.config_settings.configfiles)

    @property
    def config_overrides(self) -> Mapping[str, Any]:
        """The values that `--config` set."""
        overrides: Mapping[str, Any] = self._workflow.config_settings.config
        return overrides

    @property
    def uses_conda(self) -> bool:
        return "conda" in map(str, self._workflow.deployment_settings.deployment_method)

    @property
    def is_main_process(self) -> bool:
        """True in the user's own Snakemake. Each job in a batch system runs another one."""
        return bool(self._workflow.is_main_process)

    @property
    def forces_jobs(self) -> bool:
        """True if a flag such as `-F` or `-R` asks for jobs that may not be needed."""
        settings = self._workflow.dag_settings
        return bool(settings.forceall or settings.forcetargets or settings.forcerun)

    @property
    def queues_jobs(self) -> bool:
        """True if jobs go to a batch system, or if this is a dry run that was given `--jobs`."""
        dry_run_with_jobs = self._workflow.dryrun and self._workflow.resource_settings.nodes
        return bool(self._workflow.non_local_exec or dry_run_with_jobs)

    @property
    def max_threads(self) -> int | None:
        limit: int | None = self._workflow.resource_settings.max_threads
        return limit

    @property
    def resource_overrides(self) -> dict[str, str]:
        """The text to which `--set-resources` or a profile sets each "rule:resource"."""
        by_rule = self._workflow.resource_settings._parsed_overwrite_resources
        return {
            f"{rule}:{name}": str(resource.raw)
            for rule, resources in by_rule.items()
            for name, resource in resources.items()
        }

    def rerun_incomplete(self) -> None:
        """Act as if `--rerun-incomplete` had been given."""
        self._workflow.dag_settings.force_incomplete = True


def has_profile(name: str) -> bool:
    """Return whether the user or the site has a profile of this name."""
    from snakemake.cli import get_profile_dir

    return get_profile_dir(name) is not None


def lacks_cores(arguments: list[str]) -> bool:
    """Return whether neither these arguments nor their profile say how much may run at once."""
    from snakemake.cli import parse_args

    _, parsed = parse_args(arguments)
    return parsed.cores is None and parsed.jobs is None


def update_in_place(outputs: Collection[Path]) -> None:
    """Keep Snakemake from backing up these `update` outputs, and from restoring them.

    Our jobs replace each file in one step. Snakemake's own copying, to and fro, loses files or
    blocks every later run if it is killed halfway, and needs room for a second copy of the results.
    """
    from snakemake.persistence import PersistenceBase

    def unless_ours(method: Callable[[Any, Path], Any]) -> Callable[[Any, Path], Any]:
        # True tells Snakemake that a failed job's output is sound, and must not be deleted.
        return lambda self, path: path in outputs or method(self, path)

    PersistenceBase.backup_output = unless_ours(PersistenceBase.backup_output)
    PersistenceBase.restore_output = unless_ours(PersistenceBase.restore_output)


def handle_sigterm_in_a_thread() -> None:
    """Keep Snakemake's handler of SIGTERM from deadlocking. Call this before a scheduler is made.

    The handler takes the scheduler's lock, which is not reentrant. Python runs a handler in the
    main thread, and that thread holds the lock while it clears up after a failed job. Slurm's
    `scancel` kills a job's command and signals its Snakemake at once, so the two often coincide.
    """
    from snakemake.scheduling.job_scheduler import JobScheduler

    exit_gracefully = JobScheduler.exit_gracefully

    def in_a_thread(*arguments: Any) -> None:
        threading.Thread(target=exit_gracefully, args=arguments, daemon=True).start()

    JobScheduler.exit_gracefully = in_a_thread


def is_locked() -> bool:
    """Return whether a run, alive or dead, has locked files in the working folder."""
    return any(_LOCKS.glob("*.lock"))


def unlock() -> None:
    """Remove the working folder's locks, as `--unlock` does."""
    for lock in _LOCKS.glob("*.lock"):
        lock.unlink(missing_ok=True)
