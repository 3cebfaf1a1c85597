"""What a worker does. A task with a cache looks in it first, and writes to it last."""

import time
from collections.abc import Callable
from pathlib import Path

from sgdlimit import runs, starts
from sgdlimit.case import NUMERICS, Case
from sgdlimit.data import cache
from sgdlimit.data.cache import Span
from sgdlimit.model import Arrays

# Told the fraction of a task that is done, several times a second. It may raise, to end the task.
Report = Callable[[float], None]


def silent(fraction: float) -> None:
    """A `Report` for when no one is watching."""


def check_worker(marker: Path, numerics: int) -> None:
    if numerics != NUMERICS:
        raise RuntimeError("a worker has a version of sgdlimit that gives other numbers")
    if not marker.exists():
        raise RuntimeError(
            f"a worker cannot see {marker.parent}: workers need the cache on a shared file system, "
            "at the same path"
        )


def solutions(case: Case, folder: Path, threads: int = 1) -> Arrays:
    """The ODEs that all of the case's seeds share."""
    if starts.is_random(case.start) or not case.odes:
        return {}
    found = cache.read(folder / "ode.npz")
    if found is None:
        found = runs.solve_odes(case, threads=threads)
        cache.write(folder / "ode.npz", found)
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
    last = time.monotonic()
    while not batch.finished:
        if time.monotonic() - last > every:
            cache.write(checkpoint, batch.checkpoint())
            last = time.monotonic()
        report(batch.fraction)
        batch.advance()
    cache.write(folder / span.file, batch.results)
    checkpoint.unlink(missing_ok=True)
    return batch.kernel_seconds


def solve(report: Report, case: Case) -> Arrays:
    """`solutions`, with no cache."""
    return {} if starts.is_random(case.start) else runs.solve_odes(case)


def run(report: Report, case: Case, span: Span, solutions: Arrays) -> Arrays:
    """The span's results, with no cache."""
    batch = runs.Batch(case, range(span.first, span.stop), span.kept, solutions)
    while not batch.finished:
        report(batch.fraction)
        batch.advance()
    return batch.results
