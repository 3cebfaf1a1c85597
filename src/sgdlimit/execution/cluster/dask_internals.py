"""Every use of a part of Dask or dask-jobqueue that its documentation does not promise.

tests/execution/test_internals.py fails if one of them changes.
"""

import signal
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def jobqueue() -> ModuleType:
    """Import and return the package dask_jobqueue, but leave the handler of Ctrl-C as it is.

    The handler that the package installs would exit as if all had gone well.
    """
    handler = signal.getsignal(signal.SIGINT)
    import dask_jobqueue

    if signal.getsignal(signal.SIGINT) is not handler:
        signal.signal(signal.SIGINT, handler)
    return dask_jobqueue  # type: ignore[no-any-return]


def cancellation_check(worker: Any) -> Callable[[], bool]:
    """Return a function that says whether the task that is running on this worker was cancelled.

    Dask cannot stop a task that has started, so the task must ask.
    """
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: task.state == "cancelled" or worker.status.name in ("closing", "closed")


def stop_profilers(client: Any) -> None:
    """Turn Dask's profiler off on the client's present and future workers that run Python 3.11.

    It calls `sys._current_frames`, which can deadlock there (CPython's gh-106883). Dask turns off
    the thread that samples a worker's event loop, but not the callback that samples its tasks.
    """
    import distributed

    # A local class is pickled whole, so a worker that lacks sgdlimit can still start.
    class NoProfiler(distributed.WorkerPlugin):  # type: ignore[misc]
        name = "sgdlimit-no-profiler"

        def setup(self, worker: Any) -> None:
            if sys.version_info[:2] == (3, 11) and "profile" in worker.periodic_callbacks:
                worker.periodic_callbacks.pop("profile").stop()

    client.register_plugin(NoProfiler())


def job_options(cluster: Any) -> Mapping[str, Any]:
    """Return the options with which a cluster of dask-jobqueue would make each of its jobs."""
    options: Mapping[str, Any] = cluster.new_spec["options"]
    return options


def delete_key_files(cluster: Any) -> None:
    """Delete a cluster's TLS keys. It leaves that to the garbage collector, which need not run."""
    for name in "ca_file", "cert", "key":
        if file := getattr(cluster, f"_job_{name}", None):
            file.close()


def new_job(cluster: Any, name: str, options: Mapping[str, Any]) -> Any:
    """Return a batch system's job of workers, which the cluster itself does not look after.

    It has the coroutines `start` and `close`, a `name`, and a `job_id` once it has been submitted.
    """
    address = cluster.scheduler.contact_address or cluster.scheduler.address
    return cluster.job_cls(address, name=name, **options)
