"""The functions that a worker runs: solving cases' ODEs, and running a batch of a case's seeds.

A *case* is one model, start and dimension, and a *span* is a range of its seeds. The *kernel* is
the compiled code that takes the steps of SGD. A *recording* says at which steps runs were recorded,
so that a case that differs only in that can go on from them.

Each task takes first a `report`, which it tells the fraction of its work that is done. The
workflow's tasks write whole files to the cache, so any of them can safely be run twice. The tasks
of `sl.sweep`, named `*_in_memory`, return their results instead.
"""

import time
from collections.abc import Mapping, Sequence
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
from sgdlimit.storage.cache_index import EarlierRuns
from sgdlimit.theory.progress import Report

_FIRST_CHECKPOINT_SECONDS = 5
# Earlier runs that need no further step must still be read and recorded anew. That is taken to cost
# this share of new runs.
_MIN_COST_SHARE = 0.01


class MissingRuns(NamedTuple):
    """A span of a case's seeds whose results the cache lacks, and what it has to begin them."""

    case: Case
    span: Span
    odes: Entry  # The case's ODEs, which may not have been solved yet.
    earlier: EarlierRuns | None = None  # The same seeds' runs, as another case recorded them.

    def file(self, cache_folder: Path) -> Path:
        return cache.batch_file(cache_folder / self.case.identity.key, self.span)

    @property
    def seconds(self) -> float:
        """The estimated cost of the steps that the earlier runs have not taken."""
        whole = span_seconds(self.case, self.span)
        if self.earlier is None:
            return whole
        done = min(self.earlier.steps[-1] / max(self.case.steps[-1], 1), 1)
        return whole * max(1 - done, _MIN_COST_SHARE)

    def start_batch(self, odes: Arrays, checkpoint: Arrays | None = None) -> Batch:
        """Return a batch of the seeds, which goes on from any checkpoint, else any earlier runs."""
        batch = Batch(self.case, self.span.seeds, self.span.kept, odes)
        if checkpoint is not None:
            batch.restore(checkpoint)
        elif self.earlier and (rows := self.earlier.batch.rows(self.span)):
            batch.take_over(self.earlier.steps, rows)
        return batch


def _read_or_solve_odes(case: Case, entry: Entry) -> Arrays:
    """Return the ODEs that all of the case's seeds share, and cache them if they are new."""
    if not case.seeds_share_odes:
        return {}
    odes = entry.read()
    if odes is None:
        odes = solutions.solve(case)
        cache.write(entry.path, odes)
    return odes


def integrate(report: Report, entries: Mapping[Case, Entry], threads: int) -> None:
    """Put the ODEs that each case's seeds share in its file of the cache, unless they are there."""
    unsolved = [case for case, entry in entries.items() if entry.read() is None]
    for case, odes in solutions.solve_together(unsolved, threads, report).items():
        cache.write(entries[case].path, odes)


class _Checkpoints:
    """Saves a batch's state at intervals that double, up to `max_interval` seconds.

    The first ones come soon, so that a worker near a batch system's time limit still gets on.
    """

    def __init__(self, batch: Batch, file: Path, max_interval: float) -> None:
        self._batch, self._file, self._max_interval = batch, file, max_interval
        self._interval = min(max_interval, _FIRST_CHECKPOINT_SECONDS)
        self._last_saved = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._last_saved > self._interval:
            cache.write(self._file, self._batch.checkpoint())
            self._last_saved = time.monotonic()
            self._interval = min(self._max_interval, 2 * self._interval)


def simulate(
    report: Report, cache_folder: Path, missing: MissingRuns, checkpoint_seconds: float
) -> float:
    """Put the missing runs in the cache, and return the seconds that were spent in the kernel.

    Those are 0 if the runs have appeared there since they were found missing.
    """
    case = missing.case
    file = missing.file(cache_folder)
    if cache.read(file) is not None:
        return 0.0
    if not (recording := cache.recording_file(cache_folder, case)).exists():
        cache.write(recording, Recording.from_case(case).arrays())
    checkpoint = cache.checkpoint_file(file.parent, missing.span)
    batch = missing.start_batch(_read_or_solve_odes(case, missing.odes), cache.read(checkpoint))
    checkpoints = _Checkpoints(batch, checkpoint, checkpoint_seconds)

    def between_kernel_calls(fraction: float) -> None:
        checkpoints.save_if_due()
        report(fraction)

    cache.write(file, batch.run(between_kernel_calls))
    checkpoint.unlink(missing_ok=True)
    return batch.kernel_seconds


def simulate_bundle(report: Report, cache_folder: Path, bundle: Sequence[MissingRuns]) -> float:
    """Put the runs and ODEs of many small cases in the cache as one zip file, a *pack*.

    No checkpoints are saved. Return the seconds that were spent in the kernels.
    """
    cached = {
        missing.case: missing.odes.read() for missing in bundle if missing.case.seeds_share_odes
    }
    solved = solutions.solve_together(case for case, odes in cached.items() if odes is None)
    pack: dict[Path, Arrays] = {}
    kernel_seconds = 0.0
    for number, missing in enumerate(bundle):
        report(number / len(bundle))
        case = missing.case
        if case in solved:
            pack[missing.odes.path] = solved[case]
        batch = missing.start_batch(solved.get(case) or cached.get(case) or {})
        pack[missing.file(cache_folder)] = batch.run()
        pack[cache.recording_file(cache_folder, case)] = Recording.from_case(case).arrays()
        kernel_seconds += batch.kernel_seconds
    cache.write_pack(cache_folder, pack)
    return kernel_seconds


def integrate_in_memory(report: Report, cases: Sequence[Case]) -> list[Arrays]:
    solved = solutions.solve_together(cases, report=report)
    return [solved[case] for case in cases]


def simulate_in_memory(report: Report, case: Case, span: Span, odes: Arrays) -> Arrays:
    return Batch(case, span.seeds, span.kept, odes).run(report)
