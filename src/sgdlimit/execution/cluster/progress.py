"""How far some tasks have got, weighed by their cost."""

import threading
import time
from collections.abc import Sequence

from sgdlimit.execution.cluster.worker import Task
from sgdlimit.theory.progress import Report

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
