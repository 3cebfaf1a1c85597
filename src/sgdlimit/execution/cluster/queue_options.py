"""The arguments for dask-jobqueue.

A config's `cluster` block comes first, then Dask's own config, and then our defaults.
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

LOOPBACK = "127.0.0.1:0"
_WORKER_ARGUMENTS = ["--no-dashboard", "--dashboard-address", LOOPBACK, "--memory-limit", "0"]
_PROLOGUE = ["export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'", "export PYTHONSAFEPATH=1"]


class _Site:
    """What the user or the site has set."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._options = settings.options
        self._section = f"jobqueue.{settings.options.get('config_name') or settings.kind}"

    def get(self, *keys: str) -> Any:
        """The value of the first of these keys that is set. The later ones are its older names."""
        given = (self._options.get(key) for key in keys)
        configured = (dask.config.get(f"{self._section}.{key}", None) for key in keys)
        return next((value for value in (*given, *configured) if value not in (None, [])), None)

    def lines(self, *keys: str) -> list[str]:
        value = self.get(*keys) or []
        return [value] if isinstance(value, str) else list(value)


def cluster_options(
    settings: ClusterSettings, task_bytes: float, shared: Path, scheduler: Mapping[str, Any]
) -> dict[str, Any]:
    """For the cluster's class. `shared` is a folder that the workers can see too."""

    dask_internals.jobqueue()  # Importing it adds its defaults to Dask's config.

    site, given = _Site(settings), settings.options
    if settings.workers_per_job is None:
        cores = site.get("cores") or 1
        processes = site.get("processes") or cores
    else:
        cores = processes = settings.workers_per_job
        cores = given.get("cores") or cores
    memory = site.get("memory") or f"{math.ceil(cores * (task_bytes + PROCESS_BYTES) / 2**20)}MiB"
    defaults = {
        "cores": cores,
        "processes": processes,
        "memory": memory,
        "security": True,
        "shared_temp_directory": site.get("shared_temp_directory") or _private_folder(shared),
        "python": site.get("python") or shlex.quote(sys.executable),
        "log_directory": site.get("log_directory") or "logs/workers",
        "silence_logs": "critical",
    }
    # An empty value is the default, but for `security`, where it turns TLS off.
    options = defaults | {k: x for k, x in given.items() if x is not None or k == "security"}
    options["worker_extra_args"] = _WORKER_ARGUMENTS + site.lines("worker_extra_args", "extra")
    options["job_script_prologue"] = _PROLOGUE + site.lines("job_script_prologue", "env_extra")
    options["job_extra_directives"] = site.lines("job_extra_directives", "job_extra")
    options["scheduler_options"] = dict(scheduler) | (site.get("scheduler_options") or {})
    if settings.kind == "sge":
        _ask_grid_engine(options, site)
    return options


def _private_folder(shared: Path) -> str:
    folder = shared / f"keys-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return str(folder)


def _ask_grid_engine(options: dict[str, Any], site: _Site) -> None:
    """dask-jobqueue asks it for no cores or memory, since each site names them its own way."""
    cores, directives = options["cores"], options["job_extra_directives"]
    if cores > 1 and not any(line.split()[:1] == ["-pe"] for line in directives):
        directives.append(f"-pe smp {cores}")
    for_each_core = math.ceil(dask.utils.parse_bytes(options["memory"]) / cores / 2**20)
    options["resource_spec"] = site.get("resource_spec") or f"mem_free={for_each_core}M"


def with_quoted_keys(job_options: Mapping[str, Any]) -> dict[str, Any]:
    """A job's options. dask-jobqueue would put the paths of the keys in its script unquoted."""
    options = dict(job_options)
    if security := options.pop("security"):
        paths = security.get_tls_config_for_role("worker")
        arguments = list(options["worker_extra_args"])
        for key in "ca_file", "cert", "key":
            path = Path(os.path.expandvars(paths[key])).expanduser()
            arguments += [f"--tls-{key.replace('_', '-')}", shlex.quote(str(path))]
        options["worker_extra_args"] = arguments
    return options
