"""The arguments with which dask-jobqueue asks a batch system for workers.

An option is taken from the config's `cluster` section if it is there, else from Dask's own config,
which a site may have filled in, and else from our defaults.
"""

import math
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask

from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.costs.memory import PROCESS_BYTES
from sgdlimit.execution.cluster import dask_internals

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
    """Return a folder for the TLS keys, which is made so that only this user can read it."""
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
