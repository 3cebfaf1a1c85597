"""Finding which of a case's results the cache holds, and which must still be computed.

A *case* is one model, start and dimension. It writes in a folder that is named by its *key*, a
hash. Cases that differ only in their predictions have the same runs, so it reads runs under all of
their keys, its `run_keys`. A study's independent repeats share their ODEs, under one `ode_key`.

An *entry* is one of those files, which may lie with many others in a zip file, a *pack*. A *span*
is a range of seeds, and says whether their states are *kept* as well as their risk.

The cache's files may have cut the seeds in another way than today's batches do, so a wanted span is
*covered* piece by piece. For a piece that no file holds, there may be runs to go on from in the
case's *family*: the cases that differ from it only in how they record their runs.
"""

import bisect
import itertools
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case, Span
from sgdlimit.runs.reuse import Recording
from sgdlimit.storage import cache
from sgdlimit.storage.cache import Entry


class CachedBatch(NamedTuple):
    """An entry of the cache that holds the results of a span of seeds."""

    span: Span
    entry: Entry

    def rows(self, wanted: Span) -> Arrays | None:
        """Return the results of some of its seeds, or None if the file is lost."""
        arrays = self.entry.read()
        rows = slice(wanted.first - self.span.first, wanted.stop - self.span.first)
        return {path: values[rows] for path, values in arrays.items()} if arrays else None


class EarlierRuns(NamedTuple):
    """Runs that another case of the family has made, and the steps at which it recorded them."""

    batch: CachedBatch
    steps: tuple[int, ...]


class CacheIndex:
    """A cache's folders and packs, listed once so that each of many cases need not do so."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._subfolders = set(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208
        self._packs: dict[str, dict[str, Path]] = {}  # An entry's pack, by its folder and name.
        for subfolder, name, pack in cache.packed_files(folder):
            self._packs.setdefault(subfolder, {})[name] = pack

    def entries(self, subfolder: str) -> dict[str, Entry]:
        """Return the entries in one of the cache's folders, packed or not, by their names."""
        folder = self.folder / subfolder
        packs = self._packs.get(subfolder, {})
        entries = {name: Entry(folder / name, pack) for name, pack in packs.items()}
        if subfolder in self._subfolders:
            entries |= {path.name: Entry(path) for path in folder.glob("*.npz") if path.is_file()}
        return entries

    @cached_property
    def recordings(self) -> dict[str, dict[str, Entry]]:
        """The entries that say how runs were recorded, by their family and then their key."""
        recordings: dict[str, dict[str, Entry]] = {}
        for name, entry in self.entries(cache.RECORDINGS).items():
            family, _, key = name.removesuffix(".npz").partition("-")
            recordings.setdefault(family, {})[key] = entry
        return recordings


class _Batches:
    """The batches under some keys that have the same runs. Their spans may overlap."""

    def __init__(self, cache_index: CacheIndex, keys: Iterable[str]) -> None:
        self.entries = [entry for key in keys for entry in cache_index.entries(key).values()]
        spans = ((cache.batch_span(entry.path), entry) for entry in self.entries)
        batches = (CachedBatch(span, entry) for span, entry in spans if span)
        self._batches = sorted(batches, key=lambda batch: batch.span)
        # The running maximum of their ends is sorted, and so can be bisected.
        self._max_stops = list(itertools.accumulate((b.span.stop for b in self._batches), max))

    def cover(self, wanted: Span, verify: bool) -> Iterator[tuple[Span, CachedBatch | None]]:
        """Yield the pieces that `CachedCase.cover` describes."""
        next_seed = wanted.first
        # Begin with the first batch that reaches past the first seed.
        for index in range(bisect.bisect_right(self._max_stops, next_seed), len(self._batches)):
            batch = self._batches[index]
            held = batch.span
            if held.first >= wanted.stop or next_seed == wanted.stop:
                break
            is_useful = held.stop > next_seed and (held.kept or not wanted.kept)
            if is_useful and not (verify and batch.entry.read() is None):
                if held.first > next_seed:
                    yield Span(next_seed, held.first, wanted.kept), None
                first = max(next_seed, held.first)
                next_seed = min(held.stop, wanted.stop)
                yield Span(first, next_seed, wanted.kept), batch
        if next_seed < wanted.stop:
            yield Span(next_seed, wanted.stop, wanted.kept), None


class CachedCase:
    """The ODEs and the runs that a cache has for one case.

    `odes` is the entry for its ODEs, whether or not they have been written. `entries` has every
    file under the keys that have the case's runs, be it a batch, a checkpoint or the ODEs.
    """

    def __init__(self, cache_index: CacheIndex, case: Case) -> None:
        self._index, self._case = cache_index, case
        self.folder = cache_index.folder / case.identity.key
        self._batches = _Batches(cache_index, case.identity.run_keys)
        self.entries = self._batches.entries
        ode_key = case.identity.ode_key
        written = cache_index.entries(ode_key).get(cache.ODES)
        self.odes = written or Entry(cache_index.folder / ode_key / cache.ODES)

    @property
    def is_empty(self) -> bool:
        return not self.entries and not self.odes.on_disk.exists()

    @property
    def recordings(self) -> dict[str, Entry]:
        """The entries that say how each case of its family was recorded, by their keys."""
        return self._index.recordings.get(self._case.identity.family, {})

    def cover(
        self, wanted: Span, verify: bool = False
    ) -> Iterator[tuple[Span, CachedBatch | None]]:
        """Yield consecutive pieces of `wanted`, each with a batch that holds it, or with None.

        With `verify`, each of those batches is read, and a damaged one is passed over.
        """
        return self._batches.cover(wanted, verify)

    def missing(self, wanted: Span, verify: bool = False) -> list[tuple[Span, EarlierRuns | None]]:
        """Return the pieces of `wanted` that no file holds, each with any runs to go on from."""
        gaps = [span for span, holder in self.cover(wanted, verify) if holder is None]
        return [piece for gap in gaps for piece in self._with_earlier_runs(gap)]

    @cached_property
    def _relatives(self) -> list[tuple[Recording, _Batches]]:
        """The family's other cases whose runs this one can go on from, with the longest first. They
        have each of its records up to their own end, which may be before or after its own."""
        case = self._case
        recordings = {}
        for key, entry in self.recordings.items():
            if key != case.identity.key and (arrays := entry.read()):
                recordings[key] = Recording.from_arrays(arrays)
        usable = [key for key, recording in recordings.items() if recording.serves(case)]
        usable.sort(key=lambda key: (-recordings[key].steps[-1], key))
        return [(recordings[key], _Batches(self._index, [key])) for key in usable]

    def _with_earlier_runs(self, wanted: Span) -> Iterator[tuple[Span, EarlierRuns | None]]:
        """Yield the pieces of `wanted`, unsorted, each with the longest runs of any relative."""
        uncovered = [wanted]
        for recording, batches in self._relatives:
            # A quantity that the relative did not record can only be computed from its states.
            needs_states = wanted.kept or not recording.has_the_measures_of(self._case)
            asked = [span._replace(kept=needs_states) for span in uncovered]
            uncovered = []
            for span in asked:
                for piece, holder in batches.cover(span, verify=False):
                    if holder is None:
                        uncovered.append(piece._replace(kept=wanted.kept))
                    else:
                        yield piece._replace(kept=wanted.kept), EarlierRuns(holder, recording.steps)
        for span in uncovered:
            yield span, None
