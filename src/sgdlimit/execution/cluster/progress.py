"""How far some tasks have got, as a bar that weighs them by their cost."""

import sys
import threading
import time
from collections.abc import Sequence

from tqdm import tqdm

from sgdlimit.execution.cluster.worker import Task

_FORMAT = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} gone, {remaining} left"
MOST_STARTS = 5  # Of one task from one point.


class Progress:
    """Events come from the client's thread, and the rest from the caller's."""

    def __init__(self, tasks: Sequence[Task], title: str, shown: bool) -> None:
        self._tasks, self._title = tasks, title
        self._lock = threading.Lock()
        self._reached = [0.0] * len(tasks)
        self._resumed = [0.0] * len(tasks)
        self._starts = [0] * len(tasks)
        self.last_advance = time.monotonic()
        self.stuck: Task | None = None  # One whose workers keep dying before it saves its state.
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            total=sum(task.seconds for task in tasks) * (1 + 1e-9),
            desc=title,
            bar_format=_FORMAT,
            smoothing=0.05,
            miniters=0,
            mininterval=0.5 if watched else 5,
            disable=not (shown and tasks),
        )

    def advance(self, index: int, fraction: float) -> None:
        with self._lock:
            if fraction > self._reached[index]:
                self._bar.update((fraction - self._reached[index]) * self._tasks[index].seconds)
                self._reached[index] = fraction
                self.last_advance = time.monotonic()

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

    def say(self, text: str) -> None:
        self._bar.write(f"{self._title}: {text}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
