"""What happens on a worker around each task."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from sgdlimit.execution.cluster import dask_internals
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance

_REPORT_SECONDS = 2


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
        return cls(NUMERICS, provenance.CODE, marker)

    def check(self, worker: str) -> None:
        if self.numerics != NUMERICS:
            raise RuntimeError(
                f"a worker has a version of sgdlimit that gives other numbers: {worker}"
            )
        if self.code != provenance.CODE:
            raise RuntimeError(
                f"a worker has another version of sgdlimit, which may give other numbers: {worker}"
            )
        if self.marker is not None and not self.marker.exists():
            raise RuntimeError(
                f"the worker {worker} cannot see {self.marker.parent}: workers need the cache on a "
                "shared file system, at the same path"
            )


def run(task: Task, requirements: Requirements, topic: str, index: int) -> Done:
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
        if last is None or time.monotonic() - last > _REPORT_SECONDS:
            event = "resumed" if last is None else "reached"
            worker.log_event(topic, (event, index, float(fraction)))  # Dask refuses NumPy's floats.
            last = time.monotonic()

    return task.run(report)
