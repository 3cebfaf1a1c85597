"""What a worker does. A task with a cache looks in it first, and writes to it last."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sgdlimit.costs.batches import span_seconds
from sgdlimit.problem.state import Arrays
from sgdlimit.runs import solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case, Span
from sgdlimit.runs.reuse import Recording
from sgdlimit.storage import cache
from sgdlimit.storage.cache import Entry
from sgdlimit.storage.cache_index import Earlier
from sgdlimit.theory.progress import Report, ignore_progress

_FIRST_CHECKPOINT_SECONDS = 5
_SHARE_TO_MEASURE = 0.01  # Of runs' cost, if they need no further step.


class Missing(NamedTuple):
    """Some seeds that the cache lacks, and what it has for them."""

    case: Case
    span: Span
    odes: Entry  # It may not exist yet.
    earlier: Earlier | None = None

    def file(self, folder: Path) -> Path:
        """Its place in the cache at `folder`."""
        return cache.batch_file(folder / self.case.identity.key, self.span)

    @property
    def seconds(self) -> float:
        whole = span_seconds(self.case, self.span)
        if self.earlier is None:
            return whole
        done = min(self.earlier.steps[-1] / max(self.case.steps[-1], 1), 1)
        return whole * max(1 - done, _SHARE_TO_MEASURE)

    def batch(self, odes: Arrays, checkpoint: Arrays | None = None) -> Batch:
        """The runs, as far on as the cache allows."""
        batch = Batch(self.case, self.span.seeds, self.span.kept, odes)
        if checkpoint is not None:
            batch.restore(checkpoint)
        elif self.earlier and (rows := self.earlier.held.rows(self.span)):
            batch.take_over(self.earlier.steps, rows)
        return batch


def _cached_solutions(
    case: Case, entry: Entry, threads: int = 1, report: Report = ignore_progress
) -> Arrays:
    """The ODEs that all of the case's seeds share."""
    if not case.shares_odes:
        return {}
    found = entry.read()
    if found is None:
        found = solutions.solve(case, threads=threads, report=report)
        cache.write(entry.path, found)
    return found


def integrate(report: Report, case: Case, entry: Entry, threads: int = 1) -> None:
    _cached_solutions(case, entry, threads, report)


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


def simulate(report: Report, folder: Path, missing: Missing, every: float) -> float:
    """Put the results in the cache at `folder`. Returns the seconds spent inside the kernel."""
    case, file = missing.case, missing.file(folder)
    if cache.read(file) is not None:
        return 0.0
    if not (note := cache.recording_file(folder, case)).exists():
        cache.write(note, Recording.from_case(case).arrays())
    checkpoint = cache.checkpoint_file(file.parent, missing.span)
    batch = missing.batch(_cached_solutions(case, missing.odes), cache.read(checkpoint))
    checkpoints = _Checkpoints(batch, checkpoint, every)

    def between_calls(fraction: float) -> None:
        checkpoints.save_if_due()
        report(fraction)

    cache.write(file, batch.run(between_calls))
    checkpoint.unlink(missing_ok=True)
    return batch.kernel_seconds


def simulate_small(report: Report, folder: Path, bundle: Sequence[Missing]) -> float:
    """The same for many small cases and their ODEs, whose results make one pack."""
    odes = {missing.case: missing.odes.read() for missing in bundle if missing.case.shares_odes}
    solved = solutions.solve_together(case for case, found in odes.items() if found is None)
    contents: dict[Path, Arrays] = {}
    kernel_seconds = 0.0
    for number, missing in enumerate(bundle):
        report(number / len(bundle))
        case = missing.case
        if case in solved:
            contents[missing.odes.path] = solved[case]
        batch = missing.batch(solved.get(case) or odes.get(case) or {})
        contents[missing.file(folder)] = batch.run()
        contents[cache.recording_file(folder, case)] = Recording.from_case(case).arrays()
        kernel_seconds += batch.kernel_seconds
    cache.write_pack(folder, contents)
    return kernel_seconds


def integrate_in_memory(report: Report, case: Case) -> Arrays:
    return solutions.solve_shared(case, report=report)


def simulate_in_memory(report: Report, case: Case, span: Span, shared: Arrays) -> Arrays:
    return Batch(case, span.seeds, span.kept, shared).run(report)
