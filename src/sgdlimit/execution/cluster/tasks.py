"""What a worker does. A task with a cache looks in it first, and writes to it last."""

import time
from pathlib import Path

from sgdlimit.problem.state import Arrays
from sgdlimit.runs import solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case
from sgdlimit.runs.span import Span
from sgdlimit.storage import cache
from sgdlimit.theory.progress import Report, unwatched

_FIRST_CHECKPOINT_SECONDS = 5


def _cached_solutions(
    case: Case, folder: Path, threads: int = 1, report: Report = unwatched
) -> Arrays:
    """The ODEs that all of the case's seeds share."""
    if not case.shares_odes:
        return {}
    found = cache.read(folder / cache.ODES)
    if found is None:
        found = solutions.solve(case, threads=threads, report=report)
        cache.write(folder / cache.ODES, found)
    return found


def integrate(report: Report, case: Case, folder: Path, threads: int = 1) -> float:
    _cached_solutions(case, folder, threads, report)
    return 0.0


class _Checkpoints:
    """The first come sooner, so that a worker whose job is about to expire still gets on."""

    def __init__(self, batch: Batch, file: Path, longest_pause: float) -> None:
        self._batch, self._file, self._longest_pause = batch, file, longest_pause
        self._pause = min(longest_pause, _FIRST_CHECKPOINT_SECONDS)
        self._last = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._last > self._pause:
            cache.write(self._file, self._batch.checkpoint())
            self._last = time.monotonic()
            self._pause = min(self._longest_pause, 2 * self._pause)


def simulate(report: Report, case: Case, folder: Path, span: Span, every: float) -> float:
    """Put the span's results in the cache. Returns the seconds spent inside the kernel."""
    file = cache.batch_file(folder, span)
    if cache.read(file) is not None:
        return 0.0
    batch = Batch(case, span.seeds, span.kept, _cached_solutions(case, folder))
    checkpoint = cache.checkpoint_file(folder, span)
    if (saved := cache.read(checkpoint)) is not None:
        batch.restore(saved)
    checkpoints = _Checkpoints(batch, checkpoint, every)

    def between_calls(fraction: float) -> None:
        checkpoints.save_if_due()
        report(fraction)

    cache.write(file, batch.run(between_calls))
    checkpoint.unlink(missing_ok=True)
    return batch.kernel_seconds


def integrate_in_memory(report: Report, case: Case) -> Arrays:
    return solutions.shared(case, report=report)


def simulate_in_memory(report: Report, case: Case, span: Span, shared: Arrays) -> Arrays:
    return Batch(case, span.seeds, span.kept, shared).run(report)
