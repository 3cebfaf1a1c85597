"""Starting or joining a Dask cluster. Those that we start use TLS and serve no HTTP routes."""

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
from sgdlimit.execution.cluster.execute import MOST_STARTS, Pool, Progress
from sgdlimit.execution.cluster.queue import Queue
from sgdlimit.execution.cluster.queue_options import LOOPBACK, cluster_options

# The files that this process holds open: for itself, for each worker that it starts, and for each
# that only connects to it.
_OWN_FILES = 64
_FILES_A_LOCAL_WORKER = 16
_FILES_A_REMOTE_WORKER = 6
_RESTART_SECONDS = 120
_SPARE_BYTES = 2**26  # The freed memory that a worker may keep.


class _OneGpuEach(distributed.WorkerPlugin):  # type: ignore[misc]
    """A local cluster's workers are numbered, and a replacement takes the lost one's number."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self.gpus = gpus

    def setup(self, worker: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(worker.name) % len(self.gpus)]


class _Local(Pool):
    """Dask restarts a lost worker, but gives up in silence if that fails."""

    def __init__(self, client: Any) -> None:
        super().__init__(client)
        self._last_seen = time.monotonic()

    def tend(self, progress: Progress, unfinished: int) -> None:
        if self.client.cluster.scheduler_info["workers"]:
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > _RESTART_SECONDS:
            raise RuntimeError("every worker was lost, and none could be started again")


def _within_open_files(workers: int, files_each: int) -> int:
    """As many of the workers as the limit on open files allows, once it has been raised."""
    limit = machine.raise_open_file_limit(_OWN_FILES + workers * files_each)
    allowed = max(1, (limit - _OWN_FILES) // files_each)
    if allowed < workers:
        logging.getLogger(__name__).warning(
            f"using {allowed} workers and not {workers}, because only {limit} files may be open at "
            "once; raise 'ulimit -Hn' for more"
        )
    return min(allowed, workers)


def _scheduler_options(settings: ClusterSettings) -> dict[str, Any]:
    if settings.dashboard_port is None:
        return {"dashboard": False, "dashboard_address": LOOPBACK}
    if importlib.util.find_spec("bokeh") is None:
        raise ValueError("cluster.dashboard_port needs the package bokeh: pip install bokeh")
    return {"dashboard": True, "dashboard_address": f"127.0.0.1:{settings.dashboard_port}"}


def _dask_config(settings: ClusterSettings) -> dict[str, Any]:
    """Our settings of Dask, but for those that the user or the site has set otherwise."""
    ours: dict[str, Any] = {
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,  # It can deadlock Python 3.11 (gh-106883).
        # Dask has glibc return all memory at once, and each large array then costs page faults.
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": _SPARE_BYTES,
        "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": _SPARE_BYTES // 2,
        "distributed.scheduler.worker-saturation": 1.0,  # Hold tasks back, so the longest go first.
        # Dask counts every job that expires under a task. `Progress` counts the fruitless ones.
        "distributed.scheduler.allowed-failures": (
            MOST_STARTS - 1 if settings.kind == "local" else 100_000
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
def _local(
    settings: ClusterSettings, workers: int, task_bytes: float, gpus: Sequence[str]
) -> Iterator[Pool]:
    free = min(psutil.virtual_memory().available, machine.memory() - PROCESS_BYTES)
    room = int(free // (task_bytes + PROCESS_BYTES))
    workers = max(1, min(workers, len(gpus) or workers, machine.cores(), room))
    options = _scheduler_options(settings)
    with (
        tempfile.TemporaryDirectory(prefix="sgdlimit-") as scratch,
        distributed.LocalCluster(
            n_workers=_within_open_files(workers, _FILES_A_LOCAL_WORKER),
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            memory_limit=0,
            dashboard_address=options["dashboard_address"],
            scheduler_kwargs=options,
            worker_dashboard_address=LOOPBACK,
            local_directory=scratch,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        if gpus:
            client.register_plugin(_OneGpuEach(gpus))
        yield _Local(client)


@contextlib.contextmanager
def _queue(
    settings: ClusterSettings, workers: int, task_bytes: float, shared: Path
) -> Iterator[Pool]:
    options = cluster_options(settings, task_bytes, shared, _scheduler_options(settings))
    most = _within_open_files(settings.workers, _FILES_A_REMOTE_WORKER)
    with (
        getattr(dask_internals.jobqueue(), QUEUES[settings.kind])(**options) as cluster,
        distributed.Client(cluster) as client,
        contextlib.closing(Queue(client, cluster, settings, most)) as queue,
    ):
        queue.grow(workers)
        yield queue


@contextlib.contextmanager
def _existing(settings: ClusterSettings) -> Iterator[Pool]:
    file = None
    if settings.scheduler_file is not None:
        file = checks.path("scheduler_file", settings.scheduler_file)
        try:
            json.loads(file.read_bytes())["address"]
        except FileNotFoundError:
            raise ValueError(f"cluster.scheduler_file: there is no {file}") from None
        except (ValueError, KeyError, TypeError):  # Dask would start a cluster of its own.
            raise ValueError(f"cluster.scheduler_file: {file} holds no address") from None
    with distributed.Client(settings.address, scheduler_file=file and str(file)) as client:
        dask_internals.stop_profilers(client)
        yield Pool(client)


@contextlib.contextmanager
def connect(
    settings: ClusterSettings, workers: int, memory: float, shared: Path, gpus: Sequence[str] = ()
) -> Iterator[Pool]:
    """A pool of at most `workers` workers, whose tasks need `memory` bytes each.

    `shared` is a folder that the workers must see too. With `gpus`, a local cluster has one worker
    for each.
    """
    with contextlib.ExitStack() as stack:
        if settings.kind == "scheduler":
            pool = stack.enter_context(_existing(settings))
        else:
            stack.enter_context(dask.config.set(_dask_config(settings)))
            if settings.kind == "local":
                pool = stack.enter_context(_local(settings, workers, memory, gpus))
            else:
                pool = stack.enter_context(_queue(settings, workers, memory, shared))
        if settings.kind != "local":
            pool.marker = Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=shared)).name)
        yield pool
