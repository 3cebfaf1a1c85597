"""What a worker does. A task with a cache looks in it first, and writes to it last."""

import time
from collections.abc import Callable
from pathlib import Path

from sgdlimit import runs
from sgdlimit.case import Case
from sgdlimit.data import cache
from sgdlimit.data.cache import Span
from sgdlimit.model import Arrays

# Told the fraction of a task that is done, several times a second. It may raise, to end the task.
Report = Callable[[float], None]

_FIRST_CHECKPOINT_SECONDS = 5


def solutions(case: Case, folder: Path, threads: int = 1) -> Arrays:
    """The ODEs that all of the case's seeds share."""
    if not case.shares_odes:
        return {}
    found = cache.read(folder / cache.ODES)
    if found is None:
        found = runs.solve_odes(case, threads=threads)
        cache.write(folder / cache.ODES, found)
    return found


def integrate(report: Report, case: Case, folder: Path, threads: int = 1) -> float:
    solutions(case, folder, threads)
    return 0.0


def simulate(report: Report, case: Case, folder: Path, span: Span, every: float) -> float:
    """Put the span's results in the cache. Returns the seconds spent inside the kernel."""
    if cache.read(folder / span.file) is not None:
        return 0.0
    batch = runs.Batch(case, range(span.first, span.stop), span.kept, solutions(case, folder))
    checkpoint = cache.checkpoint(folder, span)
    if (saved := cache.read(checkpoint)) is not None:
        batch.restore(saved)
    # The first saves come sooner, so that a worker whose job is about to expire still gets on.
    last, pause = time.monotonic(), min(every, _FIRST_CHECKPOINT_SECONDS)
    while not batch.finished:
        if time.monotonic() - last > pause:
            cache.write(checkpoint, batch.checkpoint())
            last, pause = time.monotonic(), min(every, 2 * pause)
        report(batch.fraction)
        batch.advance()
    cache.write(folder / span.file, batch.results)
    checkpoint.unlink(missing_ok=True)
    return batch.kernel_seconds


def solve(report: Report, case: Case) -> Arrays:
    """`solutions`, with no cache."""
    return runs.solve_odes(case) if case.shares_odes else {}


def run(report: Report, case: Case, span: Span, solutions: Arrays) -> Arrays:
    """The span's results, with no cache."""
    batch = runs.Batch(case, range(span.first, span.stop), span.kept, solutions)
    while not batch.finished:
        report(batch.fraction)
        batch.advance()
    return batch.results
