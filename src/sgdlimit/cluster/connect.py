"""Starting or joining a Dask cluster. Those that we start use TLS and serve no HTTP routes."""

import contextlib
import importlib.util
import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dask
import distributed
import psutil

from sgdlimit import cost, machine
from sgdlimit.cluster.settings import QUEUES, ClusterSettings

_LOOPBACK = "127.0.0.1:0"


class _OneGpuEach(distributed.WorkerPlugin):  # type: ignore[misc]
    """A local cluster's workers are numbered, and a replacement takes the lost one's number."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self.gpus = gpus

    def setup(self, worker: Any) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(worker.name) % len(self.gpus)]


def _scheduler_options(settings: ClusterSettings) -> dict[str, Any]:
    if settings.dashboard_port is None:
        return {"dashboard": False, "dashboard_address": _LOOPBACK}
    if importlib.util.find_spec("bokeh") is None:
        raise ValueError("cluster.dashboard_port needs the package bokeh: pip install bokeh")
    return {"dashboard": True, "dashboard_address": f"127.0.0.1:{settings.dashboard_port}"}


def _local(settings: ClusterSettings, workers: int, memory: float, scratch: str) -> Any:
    room = psutil.virtual_memory().available // (memory + cost.PROCESS_BYTES)
    options = _scheduler_options(settings)
    return distributed.LocalCluster(
        n_workers=int(max(1, min(workers, machine.cores(), room))),
        threads_per_worker=1,
        host="127.0.0.1",
        security=True,
        memory_limit=0,
        dashboard_address=options["dashboard_address"],
        scheduler_kwargs=options,
        worker_dashboard_address=_LOOPBACK,
        local_directory=scratch,
        silence_logs=logging.CRITICAL,
    )


def _queue(settings: ClusterSettings, workers: int, memory: float, shared: Path) -> Any:
    import dask_jobqueue

    private = shared / f"keys-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    size = settings.workers_per_job
    defaults: dict[str, Any] = {
        "cores": size,
        "processes": size,
        "memory": f"{math.ceil(size * (memory + cost.PROCESS_BYTES) / 2**20)}MiB",
        "security": True,
        "shared_temp_directory": str(private),
        "python": sys.executable,
        "log_directory": "logs/workers",
        "silence_logs": "critical",
    }
    ours = {
        "worker_extra_args": [
            "--no-dashboard",
            "--dashboard-address",
            _LOOPBACK,
            "--memory-limit",
            "0",
        ],
        "job_script_prologue": ["export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"],
    }
    options = defaults | settings.options
    options |= {key: [*options.get(key, []), *value] for key, value in ours.items()}
    options["scheduler_options"] = _scheduler_options(settings) | options.get(
        "scheduler_options", {}
    )
    cluster = getattr(dask_jobqueue, QUEUES[settings.kind])(**options)
    jobs = math.ceil(min(workers, settings.workers) / size)

    async def submit() -> None:  # Waiting for this brings the batch system's refusal to the user.
        cluster.scale(jobs=jobs)
        await cluster

    try:
        cluster.sync(submit)
    except RuntimeError:
        for job in cluster.workers.values():
            if job.job_id is None:  # Dask cannot close a cluster that has a job it never started.
                job.status = distributed.Status.failed
        cluster.close()
        raise
    cluster.adapt(minimum_jobs=jobs, maximum_jobs=jobs)  # This replaces lost ones.
    return cluster


@contextlib.contextmanager
def connect(
    settings: ClusterSettings, workers: int, memory: float, shared: Path, gpus: Sequence[str] = ()
) -> Iterator[Any]:
    """A client of at most `workers` workers, whose tasks need `memory` bytes each.

    `shared` is a folder that the workers can see too. With `gpus`, a local cluster has one worker
    for each.
    """
    if settings.kind == "scheduler":
        if settings.scheduler_file and not Path(settings.scheduler_file).exists():
            raise ValueError(f"cluster.scheduler_file: there is no {settings.scheduler_file}")
        with distributed.Client(settings.address, scheduler_file=settings.scheduler_file) as client:
            yield client
        return
    config: dict[str, Any] = {
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
        "distributed.scheduler.worker-saturation": 1.0,  # Hold tasks back, so the longest go first.
        "distributed.scheduler.allowed-failures": 3 if settings.kind == "local" else 1000,
    }
    if settings.dashboard_port is None:
        config["distributed.scheduler.http.routes"] = []
    with (
        dask.config.set(config),
        tempfile.TemporaryDirectory(prefix="sgdlimit-") as scratch,
        (
            _local(settings, min(workers, len(gpus) or workers), memory, scratch)
            if settings.kind == "local"
            else _queue(settings, workers, memory, shared)
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        if gpus:
            client.register_plugin(_OneGpuEach(gpus))
        yield client
