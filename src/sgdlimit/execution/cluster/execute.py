"""Running tasks, longest first, here or on Dask.

A Dask client's workers, as the loop that waits for them sees them.

How far some tasks have got, weighed by their cost.

What happens on a worker around each task.
"""

import contextlib
import functools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from sgdlimit.execution.cluster import dask_internals
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance
from sgdlimit.theory.progress import Report, ignore_progress

REPORT_SECONDS = 2


class Done(NamedTuple):
    """What a task returned, and how long it took."""

    result: Any
    seconds: float


@dataclass(frozen=True)
class Task:
    """``function(report, *arguments)``, which is expected to take `seconds`. For more workers, it
    could have been cut into as many as `most_pieces`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    seconds: float
    label: str
    most_pieces: int = 1

    def run(self, report: Callable[[float], None]) -> Done:
        began = time.perf_counter()
        try:
            return Done(self.function(report, *self.arguments), time.perf_counter() - began)
        except Exception as error:
            error.add_note(f"while running {self.label}")
            raise


@dataclass(frozen=True)
class Requirements:
    """What a worker must have. They travel with each task, so a late worker is checked too."""

    numerics: int
    code: str
    marker: Path | None  # A file that the worker must see.

    @classmethod
    def here(cls, marker: Path | None) -> Self:
        return cls(NUMERICS, provenance.SOURCE_HASH, marker)

    def check(self, worker: str) -> None:
        if self.numerics != NUMERICS:
            raise RuntimeError(
                f"a worker has a version of sgdlimit that gives other numbers: {worker}"
            )
        if self.code != provenance.SOURCE_HASH:
            raise RuntimeError(
                f"a worker has another version of sgdlimit, which may give other numbers: {worker}"
            )
        if self.marker is not None and not self.marker.exists():
            raise RuntimeError(
                f"the worker {worker} cannot see {self.marker.parent}: workers need the cache on a "
                "shared file system, at the same path"
            )


def _run_on_worker(task: Task, requirements: Requirements, topic: str, index: int) -> Done:
    """Run the task, and send events: that it has started, where it resumed, how far it has got."""
    import distributed

    worker = distributed.get_worker()
    requirements.check(worker.address)
    worker.log_event(topic, ("started", index, 0.0))
    is_cancelled = dask_internals.cancellation_check(worker)
    last: float | None = None

    def report(fraction: float) -> None:
        nonlocal last
        if is_cancelled():
            raise CancelledError
        if last is None or time.monotonic() - last > REPORT_SECONDS:
            event = "resumed" if last is None else "reached"
            worker.log_event(topic, (event, index, float(fraction)))  # Dask refuses NumPy's floats.
            last = time.monotonic()

    return task.run(report)


MOST_STARTS = 5  # Of one task from one point.


class Progress:
    """Events come from the client's thread, and the rest from the caller's."""

    def __init__(self, tasks: Sequence[Task], report: Report) -> None:
        self._tasks, self._report = tasks, report
        self._lock = threading.Lock()
        self._reached = [0.0] * len(tasks)
        self._resumed = [0.0] * len(tasks)
        self._starts = [0] * len(tasks)
        self._done, self._total = 0.0, sum(task.seconds for task in tasks) or 1
        self.last_advance = time.monotonic()
        self.stuck: Task | None = None  # One whose workers keep dying before it saves its state.

    def advance(self, index: int, fraction: float) -> None:
        with self._lock:
            if fraction > self._reached[index]:
                self._done += (fraction - self._reached[index]) * self._tasks[index].seconds
                self._reached[index] = fraction
                self.last_advance = time.monotonic()
                self._report(min(self._done / self._total, 1))

    def hear(self, event: str, index: int, fraction: float) -> None:
        """One of the events of `worker.run`."""
        if event == "started":
            self._starts[index] += 1
            if self._starts[index] > MOST_STARTS:
                self.stuck = self._tasks[index]
        if event == "resumed" and fraction > self._resumed[index]:
            self._resumed[index] = fraction
            self._starts[index] = 1
        self.advance(index, fraction)


_ANSWER_SECONDS = 60


class Pool:
    """Workers that something else keeps alive: Dask on one machine, or the scheduler's owner."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.marker: Path | None = None  # A file that each worker must see.

    def threads(self) -> int:
        try:
            return sum(self.client.nthreads(callback_timeout=_ANSWER_SECONDS).values())
        except (OSError, AttributeError):  # A closed client has no scheduler to ask.
            raise RuntimeError("the Dask scheduler no longer answers") from None

    def grow(self, workers: int) -> None:
        """Ask for more workers, if it has fewer than these and can."""

    def tend(self, progress: Progress, unfinished: int) -> None:
        """Called every second. It replaces what is lost, or raises if that is no use."""

    def state(self) -> str:
        """What a run that does not advance is waiting for."""
        if threads := self.threads():
            return f"the workers have {threads} threads, which are busy with long or other tasks"
        return "waiting for a worker to connect"

    def last_log(self) -> str:
        """The log of a worker that was lost, to follow a message."""
        return ""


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
    requirements = Requirements.here(pool.marker)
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
                    _run_on_worker, *arguments, key=(topic, index), priority=len(waiting)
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
    tasks: Sequence[Task], pool: Pool | None = None, report: Report = ignore_progress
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
