"""Running tasks, longest first, here or on Dask."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

from sgdlimit.execution.cluster import worker
from sgdlimit.execution.cluster.pool import Pool
from sgdlimit.execution.cluster.progress import MOST_STARTS, Progress
from sgdlimit.execution.cluster.worker import Done, Task
from sgdlimit.theory.progress import Report, unwatched

__all__ = ["Task", "execute"]

_log = logging.getLogger(__name__)

_MOST_SUBMITTED = 20_000  # The scheduler holds some kilobytes for each.
# A run that does not advance says why after this long, and then after each twice as long.
_FIRST_SILENCE = 30
_LONGEST_SILENCE = 600


class _Watch:
    """Sees to it that a wait ends, or explains itself."""

    def __init__(self, pool: Pool, progress: Progress) -> None:
        self._pool, self._progress = pool, progress
        self._checked = self._spoke = time.monotonic()

    def check(self, unfinished: int) -> None:
        now, progress = time.monotonic(), self._progress
        if now - self._checked < 1:
            return
        self._checked = now
        if progress.stuck is not None:
            raise _lost_too_often(progress.stuck, self._pool)
        self._pool.tend(progress, unfinished)
        explained = max(self._spoke - progress.last_advance, 0)
        silence = min(max(explained, _FIRST_SILENCE), _LONGEST_SILENCE)
        if now - progress.last_advance > explained + silence:
            waited = now - progress.last_advance
            _log.warning("no progress for %.0f s: %s", waited, self._pool.state())
            self._spoke = now


def _lost_too_often(task: Task, pool: Pool) -> RuntimeError:
    return RuntimeError(
        f"workers were lost up to {MOST_STARTS} times in a row while running {task.label}, before "
        f"it could save its state. They may lack memory, or time.{pool.last_log()}"
    )


def _result(future: Any, task: Task, pool: Pool) -> Any:
    import distributed

    try:
        return future.result()
    except distributed.KilledWorker:
        raise _lost_too_often(task, pool) from None
    except CancelledError:
        raise RuntimeError("the Dask scheduler was lost, or it cancelled the work") from None
    except ImportError as error:
        raise RuntimeError(f"a worker lacks this version of sgdlimit: {error}") from None


def _on_pool(tasks: Sequence[Task], order: list[int], pool: Pool, progress: Progress) -> list[Done]:
    import distributed

    client, topic = pool.client, f"sgdlimit-{uuid.uuid4().hex}"
    requirements = worker.Requirements.here(pool.marker)
    watch = _Watch(pool, progress)
    results: list[Any] = [None] * len(tasks)
    submitted: dict[Any, int] = {}
    waiting = order[::-1]
    completed = distributed.as_completed()

    def hear(event: tuple[float, tuple[str, int, float]]) -> None:
        _, message = event
        progress.hear(*message)

    client.subscribe_topic(topic, hear)
    try:
        while waiting or submitted:
            while waiting and len(submitted) < _MOST_SUBMITTED:
                index = waiting.pop()
                arguments = tasks[index], requirements, topic, index
                future = client.submit(
                    worker.run, *arguments, key=(topic, index), priority=len(waiting)
                )
                submitted[future] = index
                completed.add(future)
            while completed.has_ready():
                future = next(completed)
                index = submitted.pop(future)
                results[index] = _result(future, tasks[index], pool)
                future.release()
                progress.advance(index, 1)
            if waiting or submitted:
                watch.check(len(waiting) + len(submitted))
                time.sleep(0.02)
    finally:
        if client.status == "running":
            with contextlib.suppress(OSError):  # The scheduler may be what went wrong.
                cancel = functools.partial(client.cancel, list(submitted), asynchronous=True)
                client.sync(cancel, callback_timeout=10)
                client.unsubscribe_topic(topic)
    return results


def execute(
    tasks: Sequence[Task], pool: Pool | None = None, report: Report = unwatched
) -> list[Done]:
    """The tasks' results, in their order. Without a `pool`, they run in this process."""
    order = sorted(range(len(tasks)), key=lambda index: -tasks[index].seconds)
    progress = Progress(tasks, report)
    if pool is not None:
        return _on_pool(tasks, order, pool, progress)
    results = {}
    for index in order:
        results[index] = tasks[index].run(functools.partial(progress.advance, index))
        progress.advance(index, 1)
    return [results[index] for index in range(len(tasks))]
