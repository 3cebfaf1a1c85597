"""Running a list of tasks, longest first, in this process or on a pool of Dask workers.

On a pool, each task sends events back through Dask's scheduler:

- "started", each time that a worker begins it, which is more than once if workers are lost;
- "resumed", with the first fraction of its work that it reports as done. That is larger than last
  time if it went on from a *checkpoint*, a state that it had saved;
- "reached", with later fractions.

From these the caller learns how far the work has got, and whether some task keeps killing its
workers. Dask itself is imported only if there is a pool.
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
from typing import Any, NamedTuple

from sgdlimit.execution.cluster import dask_internals
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance
from sgdlimit.theory.progress import Report, ignore_progress

MAX_STARTS = 5  # How often one task may be started from the same checkpoint.
REPORT_SECONDS = 2  # The least time between two of a task's events of progress.
_SCHEDULER_TIMEOUT_SECONDS = 60
_CANCEL_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.02  # Between two looks for finished tasks.
_MAX_SUBMITTED = 20_000  # Tasks at a time, since the scheduler holds some kilobytes for each.
# While no task advances, warnings say why, at intervals that double from the first to the second.
_MIN_WARNING_SECONDS = 30
_MAX_WARNING_SECONDS = 600

_log = logging.getLogger(__name__)


class Done(NamedTuple):
    result: Any  # What a task returned.
    seconds: float  # How long it took.


@dataclass(frozen=True)
class Task:
    """The call ``function(report, *arguments)``, which tells `report` the fraction that is done."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    seconds: float  # Its estimated cost.
    label: str  # Names it in errors.
    max_pieces: int = 1  # With more workers, it could have been cut into this many tasks.

    def run(self, report: Report) -> Done:
        began = time.perf_counter()
        try:
            return Done(self.function(report, *self.arguments), time.perf_counter() - began)
        except Exception as error:
            error.add_note(f"while running {self.label}")
            raise


class Pool:
    """A Dask client's workers.

    This base class is for workers that their owner keeps alive. Subclasses look after their own.
    """

    def __init__(self, client: Any) -> None:
        self.client = client
        self.marker: Path | None = None  # A file in the cache, which each worker must see.

    def threads(self) -> int:
        """Return the number of threads that the workers have now."""
        try:
            return sum(self.client.nthreads(callback_timeout=_SCHEDULER_TIMEOUT_SECONDS).values())
        except (OSError, AttributeError):  # A closed client has no scheduler to ask.
            raise RuntimeError("the Dask scheduler no longer answers") from None

    def grow(self, workers: int) -> None:
        """Ask for this many workers in all, if the pool has fewer and can get more."""

    def replace_lost_workers(self, last_advance: float, unfinished: int) -> None:
        """Replace the workers that were lost, or raise an error if that is of no use.

        It is called every second, with the `time.monotonic()` at which the work last advanced, and
        the number of unfinished tasks.
        """

    def describe_wait(self) -> str:
        """Return a clause that says what work that does not advance is waiting for."""
        if threads := self.threads():
            return f"the workers have {threads} threads, which are busy with long or other tasks"
        return "waiting for a worker to connect"

    def lost_worker_log(self) -> str:
        """Return the end of a lost worker's log, to be appended to an error's message."""
        return ""


@dataclass(frozen=True)
class _Requirements:
    """What a worker must have. They travel with each task, so a late worker is checked too."""

    numerics: int  # The version of sgdlimit's numbers, which is raised whenever they change.
    source_hash: str  # Of sgdlimit's source code.
    marker: Path | None  # A file that the worker must see.

    def check(self, address: str) -> None:
        """Refuse to work in this process, the worker at `address`, unless it meets them."""
        if self.numerics != NUMERICS:
            raise RuntimeError(
                f"a worker has a version of sgdlimit that gives other numbers: {address}"
            )
        if self.source_hash != provenance.SOURCE_HASH:
            raise RuntimeError(
                f"a worker has another version of sgdlimit, which may give other numbers: {address}"
            )
        if self.marker is not None and not self.marker.exists():
            raise RuntimeError(
                f"the worker {address} cannot see {self.marker.parent}: workers need the cache on "
                "a shared file system, at the same path"
            )


def _run_on_worker(task: Task, requirements: _Requirements, topic: str, index: int) -> Done:
    """Run the task of this index on a Dask worker, and send its events under the topic."""
    import distributed

    worker = distributed.get_worker()
    requirements.check(worker.address)
    worker.log_event(topic, ("started", index, 0.0))
    is_cancelled = dask_internals.cancellation_check(worker)
    last_sent: float | None = None

    def report(fraction: float) -> None:
        nonlocal last_sent
        if is_cancelled():
            raise CancelledError
        if last_sent is None or time.monotonic() - last_sent > REPORT_SECONDS:
            event = "resumed" if last_sent is None else "reached"
            worker.log_event(topic, (event, index, float(fraction)))  # Dask refuses NumPy's floats.
            last_sent = time.monotonic()

    return task.run(report)


class _Progress:
    """How far some tasks have got, weighted by their costs, which it passes on to `report`.

    Events arrive in the Dask client's thread, and finished tasks in the caller's.
    """

    def __init__(self, tasks: Sequence[Task], report: Report) -> None:
        self._tasks, self._report = tasks, report
        self._lock = threading.Lock()
        # For each task: the largest fraction that it has reached, the fraction from which it last
        # resumed, and how often it has been started from there.
        self._reached = [0.0] * len(tasks)
        self._resumed = [0.0] * len(tasks)
        self._starts = [0] * len(tasks)
        self._done_seconds = 0.0
        self._total_seconds = sum(task.seconds for task in tasks) or 1
        self.last_advance = time.monotonic()
        self.stuck_task: Task | None = None  # Its workers keep dying before it saves its state.

    def advance(self, index: int, fraction: float) -> None:
        with self._lock:
            if fraction > self._reached[index]:
                self._done_seconds += (fraction - self._reached[index]) * self._tasks[index].seconds
                self._reached[index] = fraction
                self.last_advance = time.monotonic()
                self._report(min(self._done_seconds / self._total_seconds, 1))

    def receive(self, timed_event: tuple[float, tuple[str, int, float]]) -> None:
        """Take in an event of `_run_on_worker`, which Dask has paired with its time."""
        _, (event, index, fraction) = timed_event
        if event == "started":
            self._starts[index] += 1
            if self._starts[index] > MAX_STARTS:
                self.stuck_task = self._tasks[index]
        if event == "resumed" and fraction > self._resumed[index]:
            self._resumed[index] = fraction
            self._starts[index] = 1
        self.advance(index, fraction)


class _Watchdog:
    """Sees to it that the wait for a pool's tasks either ends or explains itself."""

    def __init__(self, pool: Pool, progress: _Progress) -> None:
        self._pool, self._progress = pool, progress
        self._last_checked = self._last_warned = time.monotonic()

    def check(self, unfinished: int) -> None:
        """At most once a second: give up a stuck task, replace lost workers, and warn of a wait."""
        now = time.monotonic()
        progress = self._progress
        if now - self._last_checked < 1:
            return
        self._last_checked = now
        if progress.stuck_task is not None:
            raise _lost_workers_error(progress.stuck_task, self._pool)
        self._pool.replace_lost_workers(progress.last_advance, unfinished)
        waited_at_last_warning = max(self._last_warned - progress.last_advance, 0)
        interval = min(max(waited_at_last_warning, _MIN_WARNING_SECONDS), _MAX_WARNING_SECONDS)
        if (waited := now - progress.last_advance) > waited_at_last_warning + interval:
            _log.warning("no progress for %.0f s: %s", waited, self._pool.describe_wait())
            self._last_warned = now


def _lost_workers_error(task: Task, pool: Pool) -> RuntimeError:
    return RuntimeError(
        f"workers were lost up to {MAX_STARTS} times in a row while running {task.label}, before "
        f"it could save its state. They may lack memory, or time.{pool.lost_worker_log()}"
    )


def _outcome(future: Any, task: Task, pool: Pool) -> Any:
    """Return a finished future's `Done`, or raise its error, with Dask's own put in plain words."""
    import distributed

    try:
        return future.result()
    except distributed.KilledWorker:
        raise _lost_workers_error(task, pool) from None
    except CancelledError:
        raise RuntimeError("the Dask scheduler was lost, or it cancelled the work") from None
    except ImportError as error:
        raise RuntimeError(f"a worker lacks this version of sgdlimit: {error}") from None


def _execute_on_pool(
    tasks: Sequence[Task], order: list[int], pool: Pool, progress: _Progress
) -> list[Done]:
    """Submit the tasks in this order of their indices, and wait for them all.

    If one fails, or the wait is interrupted, the others are cancelled.
    """
    import distributed

    client = pool.client
    topic = f"sgdlimit-{uuid.uuid4().hex}"
    requirements = _Requirements(NUMERICS, provenance.SOURCE_HASH, pool.marker)
    watchdog = _Watchdog(pool, progress)
    outcomes: list[Any] = [None] * len(tasks)
    submitted: dict[Any, int] = {}  # The index of each unfinished future's task.
    waiting = order[::-1]  # The next is last. Those with more behind them get a higher priority.
    completed = distributed.as_completed()
    client.subscribe_topic(topic, progress.receive)
    try:
        while waiting or submitted:
            while waiting and len(submitted) < _MAX_SUBMITTED:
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
                outcomes[index] = _outcome(future, tasks[index], pool)
                future.release()
                progress.advance(index, 1)
            if waiting or submitted:
                watchdog.check(len(waiting) + len(submitted))
                time.sleep(_POLL_SECONDS)
    finally:
        if client.status == "running":
            with contextlib.suppress(OSError):  # The scheduler may be what went wrong.
                cancel = functools.partial(client.cancel, list(submitted), asynchronous=True)
                client.sync(cancel, callback_timeout=_CANCEL_TIMEOUT_SECONDS)
                client.unsubscribe_topic(topic)
    return outcomes


def execute(
    tasks: Sequence[Task], pool: Pool | None = None, report: Report = ignore_progress
) -> list[Done]:
    """Run the tasks on the pool, or else in this process, and return their outcomes in order."""
    order = sorted(range(len(tasks)), key=lambda index: -tasks[index].seconds)
    progress = _Progress(tasks, report)
    if pool is not None:
        return _execute_on_pool(tasks, order, pool, progress)
    outcomes = {}
    for index in order:
        outcomes[index] = tasks[index].run(functools.partial(progress.advance, index))
        progress.advance(index, 1)
    return [outcomes[index] for index in range(len(tasks))]
