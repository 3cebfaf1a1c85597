"""Starting or joining the Dask cluster that a config's `cluster` section asks for.

There are three kinds: worker processes on this machine, workers in a batch system's jobs, and a
scheduler that the user already runs. Anyone who can reach a cluster can run code on it, so those
that we start use TLS. They serve no HTTP routes, unless a dashboard or Dask's own config asks.
"""

import contextlib
import importlib.util
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dask
import distributed
import psutil

from sgdlimit import checks, machine
from sgdlimit.config.cluster import QUEUES, ClusterSettings
from sgdlimit.costs.memory import PROCESS_BYTES
from sgdlimit.execution.cluster import dask_internals
from sgdlimit.execution.cluster.execute import MAX_STARTS, Pool
from sgdlimit.execution.cluster.queue import LOOPBACK, QueuePool, cluster_options

# The files that this process holds open: for itself, for each worker that it starts, and for each
# that only connects to it.
_BASE_OPEN_FILES = 64
_FILES_PER_LOCAL_WORKER = 16
_FILES_PER_REMOTE_WORKER = 6
_MAX_RESTART_SECONDS = 120  # How long a local cluster may be without any worker.
_MAX_FREED_BYTES = 2**26  # The freed memory that a worker may keep for itself.
_UNLIMITED_FAILURES = 100_000


class _OneGpuEach(distributed.WorkerPlugin):  # type: ignore[misc]
    """Shows each worker of a local cluster one GPU, which it picks by the worker's number.

    A worker that replaces a lost one takes over its number, and so its GPU.
    """

    def __init__(self, gpus: Sequence[str]) -> None:
        self.gpus = gpus

    def setup(self, worker: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(worker.name) % len(self.gpus)]


class _LocalPool(Pool):
    """Workers on this machine. Dask restarts a lost one, but gives up in silence if that fails."""

    def __init__(self, client: Any) -> None:
        super().__init__(client)
        self._last_seen = time.monotonic()

    def replace_lost_workers(self, last_advance: float, unfinished: int) -> None:
        if self.client.cluster.scheduler_info["workers"]:
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > _MAX_RESTART_SECONDS:
            raise RuntimeError("every worker was lost, and none could be started again")


def _workers_within_file_limit(workers: int, files_per_worker: int) -> int:
    """Raise the limit on open files for these workers, and return how many of them it allows."""
    limit = machine.raise_open_file_limit(_BASE_OPEN_FILES + workers * files_per_worker)
    allowed = max(1, (limit - _BASE_OPEN_FILES) // files_per_worker)
    if allowed < workers:
        logging.getLogger(__name__).warning(
            f"using {allowed} workers and not {workers}, because only {limit} files may be open at "
            "once; raise 'ulimit -Hn' for more"
        )
    return min(allowed, workers)


def _scheduler_options(settings: ClusterSettings) -> dict[str, Any]:
    """Return the scheduler's options: no dashboard unless it is asked for, and only on loopback."""
    if settings.dashboard_port is None:
        return {"dashboard": False, "dashboard_address": LOOPBACK}
    if importlib.util.find_spec("bokeh") is None:
        raise ValueError("cluster.dashboard_port needs the package bokeh: pip install bokeh")
    return {"dashboard": True, "dashboard_address": f"127.0.0.1:{settings.dashboard_port}"}


def _dask_config(settings: ClusterSettings) -> dict[str, Any]:
    """Return our settings of Dask, without any that the user or the site has set otherwise."""
    ours: dict[str, Any] = {
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,  # It can deadlock Python 3.11 (gh-106883).
        # Dask has glibc return all memory at once, and each large array then costs page faults.
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": _MAX_FREED_BYTES,
        # Arrays below this size then come from the memory that is kept.
        "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": _MAX_FREED_BYTES // 2,
        "distributed.scheduler.worker-saturation": 1.0,  # Hold tasks back, so the longest go first.
        # Dask would blame a task for each worker that meets a batch system's time limit. So there
        # `execute` does the counting, of only those losses that left no new checkpoint.
        "distributed.scheduler.allowed-failures": (
            MAX_STARTS - 1 if settings.kind == "local" else _UNLIMITED_FAILURES
        ),
    }
    if settings.dashboard_port is None:
        ours["distributed.scheduler.http.routes"] = []
    defaults = dask.config.merge(*dask.config.defaults)
    return {
        key: value
        for key, value in ours.items()
        if dask.config.get(key, None) == dask.config.get(key, None, config=defaults)
    }


@contextlib.contextmanager
def _start_local(
    settings: ClusterSettings, workers: int, task_bytes: float, gpus: Sequence[str]
) -> Iterator[Pool]:
    """Start as many of the workers as this machine's cores, memory and any GPUs allow."""
    free_bytes = min(psutil.virtual_memory().available, machine.memory() - PROCESS_BYTES)
    fit_in_memory = int(free_bytes // (task_bytes + PROCESS_BYTES))
    workers = max(1, min(workers, len(gpus) or workers, machine.cores(), fit_in_memory))
    with (
        tempfile.TemporaryDirectory(prefix="sgdlimit-") as scratch,
        distributed.LocalCluster(
            n_workers=_workers_within_file_limit(workers, _FILES_PER_LOCAL_WORKER),
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,  # TLS, with temporary keys.
            memory_limit=0,  # No limit: the number of workers was chosen to fit, if one does.
            scheduler_kwargs=_scheduler_options(settings),
            worker_dashboard_address=LOOPBACK,
            local_directory=scratch,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        if gpus:
            client.register_plugin(_OneGpuEach(gpus))
        yield _LocalPool(client)


@contextlib.contextmanager
def _start_in_queue(
    settings: ClusterSettings, workers: int, task_bytes: float, shared_folder: Path
) -> Iterator[Pool]:
    """Start a scheduler here, and submit jobs for the workers. They connect when their jobs run."""
    options = cluster_options(settings, task_bytes, shared_folder, _scheduler_options(settings))
    max_workers = _workers_within_file_limit(settings.workers, _FILES_PER_REMOTE_WORKER)
    with (
        getattr(dask_internals.jobqueue(), QUEUES[settings.kind])(**options) as cluster,
        distributed.Client(cluster) as client,
        contextlib.closing(QueuePool(client, cluster, settings, max_workers)) as pool,
    ):
        pool.grow(workers)
        yield pool


@contextlib.contextmanager
def _join_scheduler(settings: ClusterSettings) -> Iterator[Pool]:
    file = None
    if settings.scheduler_file is not None:
        file = checks.path("scheduler_file", settings.scheduler_file)
        try:
            json.loads(file.read_bytes())["address"]
        except FileNotFoundError:
            raise ValueError(f"cluster.scheduler_file: there is no {file}") from None
        except (ValueError, KeyError, TypeError):  # Dask would start a cluster of its own.
            raise ValueError(f"cluster.scheduler_file: {file} holds no address") from None
    with distributed.Client(settings.address, scheduler_file=str(file) if file else None) as client:
        dask_internals.stop_profilers(client)
        yield Pool(client)


@contextlib.contextmanager
def connect(
    settings: ClusterSettings,
    workers: int,
    task_bytes: float,
    shared_folder: Path,
    gpus: Sequence[str] = (),
) -> Iterator[Pool]:
    """Yield a pool with up to so many `workers`, whose tasks each need `task_bytes` of memory.

    Workers that are not local must see the `shared_folder` too. With `gpus`, a local cluster has at
    most one worker for each. A user's own scheduler has whichever workers its owner gave it.
    """
    with contextlib.ExitStack() as stack:
        if settings.kind == "scheduler":
            opening = _join_scheduler(settings)
        else:
            stack.enter_context(dask.config.set(_dask_config(settings)))
            if settings.kind == "local":
                opening = _start_local(settings, workers, task_bytes, gpus)
            else:
                opening = _start_in_queue(settings, workers, task_bytes, shared_folder)
        pool = stack.enter_context(opening)
        if settings.kind != "local":  # Each task checks that its worker can see this file.
            marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=shared_folder))
            pool.marker = Path(marker.name)
        yield pool
