"""Running tasks, longest first, with a progress bar that weighs them by their cost."""

import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

_FORMAT = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} gone, {remaining} left"
_REPORT_SECONDS = 2


@dataclass(frozen=True)
class Task:
    """``function(report, *arguments)``, which is expected to take `seconds`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    seconds: float
    label: str

    def run(self, report: Callable[[float], None]) -> Any:
        try:
            return self.function(report, *self.arguments)
        except Exception as error:
            error.add_note(f"while running {self.label}")
            raise


def _on_worker(task: Task, topic: str, index: int) -> Any:
    import distributed

    worker = distributed.get_worker()
    state, last = worker.state.tasks[worker.get_current_task()], time.monotonic()

    def report(fraction: float) -> None:
        nonlocal last
        if state.state == "cancelled" or worker.status.name in ("closing", "closed"):
            raise CancelledError  # Dask itself cannot stop a task that has started.
        if time.monotonic() - last > _REPORT_SECONDS:
            worker.log_event(topic, (index, fraction))
            last = time.monotonic()

    return task.run(report)


def execute(
    tasks: Sequence[Task], title: str, client: Any = None, progress: bool = True
) -> list[Any]:
    """The tasks' results, in their order. Without a Dask `client`, they run in this process."""
    order = sorted(range(len(tasks)), key=lambda index: -tasks[index].seconds)
    results: list[Any] = [None] * len(tasks)
    done, lock = [0.0] * len(tasks), threading.Lock()
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(
        total=sum(task.seconds for task in tasks) * (1 + 1e-9),
        desc=title,
        bar_format=_FORMAT,
        smoothing=0.05,
        miniters=0,
        mininterval=0.5 if watched else 5,
        disable=not (progress and tasks),
    ) as bar:

        def advance(index: int, fraction: float) -> None:
            with lock:
                if fraction > done[index]:
                    bar.update((fraction - done[index]) * tasks[index].seconds)
                    done[index] = fraction

        if client is None:
            for index in order:
                results[index] = tasks[index].run(lambda part, i=index: advance(i, part))  # type: ignore[misc]
                advance(index, 1)
            return results

        import distributed

        topic, futures = f"sgdlimit-{uuid.uuid4().hex}", {}
        client.subscribe_topic(topic, lambda event: advance(*event[1]))
        try:
            for rank, index in enumerate(order):
                options = {"key": (topic, index), "priority": -rank}
                futures[client.submit(_on_worker, tasks[index], topic, index, **options)] = index
            for future in distributed.as_completed(list(futures)):
                index = futures.pop(future)
                results[index] = future.result()
                future.release()
                advance(index, 1)
        finally:
            client.cancel(list(futures))
            client.unsubscribe_topic(topic)
    return results
