"""What the cache holds for a case, as of now and by its files' names."""

import bisect
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case, Span
from sgdlimit.runs.reuse import Recording
from sgdlimit.storage import cache
from sgdlimit.storage.cache import Entry

_BATCH = re.compile(r"(?P<first>\d+)-(?P<stop>\d+)(?P<kept>-kept)?\.npz")


class Held(NamedTuple):
    """A file that holds the seeds `first` to `stop`-1."""

    first: int
    stop: int
    kept: bool
    entry: Entry

    def rows(self, span: Span) -> Arrays | None:
        """Its results for these seeds, or None if it is lost."""
        arrays = self.entry.read()
        some = slice(span.first - self.first, span.stop - self.first)
        return arrays and {path: values[some] for path, values in arrays.items()}


class Earlier(NamedTuple):
    """Runs that another case of the family has made, and the steps at which it recorded them."""

    held: Held
    steps: tuple[int, ...]


class CacheIndex:
    """The names in a cache, so that each of many cases need not look for itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._folders = set(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208
        self._packed: dict[str, dict[str, Path]] = {}
        for inner, name, pack in cache.packed_files(folder):
            self._packed.setdefault(inner, {})[name] = pack

    def entries(self, inner: str) -> dict[str, Entry]:
        """Those of one of the cache's folders, by their names."""
        packed = self._packed.get(inner, {}).items()
        found = {name: Entry(self.folder.joinpath(inner, name), pack) for name, pack in packed}
        if inner in self._folders:
            files = (self.folder / inner).glob("*.npz")
            found |= {path.name: Entry(path) for path in files if path.is_file()}
        return found

    @cached_property
    def families(self) -> dict[str, dict[str, Entry]]:
        """The recording of each key, by its family."""
        found: dict[str, dict[str, Entry]] = {}
        for name, entry in self.entries(cache.RECORDINGS).items():
            family, _, key = name.removesuffix(".npz").partition("-")
            found.setdefault(family, {})[key] = entry
        return found


class _Batches:
    """The batches under some keys."""

    def __init__(self, cache_index: CacheIndex, keys: Iterable[str]) -> None:
        self.entries = [entry for key in keys for entry in cache_index.entries(key).values()]
        held = (
            Held(int(name["first"]), int(name["stop"]), bool(name["kept"]), entry)
            for entry in self.entries
            if (name := _BATCH.fullmatch(entry.path.name))
        )
        self._held = sorted(held, key=lambda each: (each.first, each.stop, each.kept))
        self._reach = list(itertools.accumulate((each.stop for each in self._held), max))

    def cover(self, wanted: Span, verified: bool) -> Iterator[tuple[Span, Held | None]]:
        at = wanted.first
        for index in range(bisect.bisect_right(self._reach, at), len(self._held)):
            held = self._held[index]
            if held.first >= wanted.stop or at == wanted.stop:
                break
            useful = held.stop > at and (held.kept or not wanted.kept)
            if useful and not (verified and held.entry.read() is None):
                if held.first > at:
                    yield Span(at, held.first, wanted.kept), None
                first = max(at, held.first)
                at = min(held.stop, wanted.stop)
                yield Span(first, at, wanted.kept), held
        if at < wanted.stop:
            yield Span(at, wanted.stop, wanted.kept), None


class CachedCase:
    """The ODEs and the runs that a cache has for one case."""

    def __init__(self, cache_index: CacheIndex, case: Case) -> None:
        self._index, self._case = cache_index, case
        self.folder = cache_index.folder / case.identity.key
        self._own = _Batches(cache_index, case.identity.run_keys)
        key = case.identity.ode_key
        self.odes = cache_index.entries(key).get(cache.ODES) or Entry(
            cache_index.folder / key / cache.ODES
        )

    @property
    def entries(self) -> list[Entry]:
        return self._own.entries

    @property
    def is_empty(self) -> bool:
        return not self.entries and not self.odes.on_disk.exists()

    def cover(self, wanted: Span, verified: bool = False) -> Iterator[tuple[Span, Held | None]]:
        """`wanted` in consecutive parts, each with the file that holds it, or None.

        If `verified`, each of those files is read, and a damaged one is passed over.
        """
        return self._own.cover(wanted, verified)

    @property
    def recordings(self) -> dict[str, Entry]:
        """Those of its family, by their keys."""
        return self._index.families.get(self._case.identity.family, {})

    @cached_property
    def _relatives(self) -> list[tuple[Recording, _Batches]]:
        """Other cases whose runs can serve this one, with the longest runs first."""
        case, found = self._case, {}
        for key, entry in self.recordings.items():
            if key != case.identity.key and (arrays := entry.read()):
                found[key] = Recording.from_arrays(arrays)
        serving = [key for key, recording in found.items() if recording.serves(case)]
        serving.sort(key=lambda key: (-found[key].steps[-1], key))
        return [(found[key], _Batches(self._index, [key])) for key in serving]

    def _with_earlier_runs(self, wanted: Span) -> Iterator[tuple[Span, Earlier | None]]:
        left = [wanted]
        for recording, batches in self._relatives:
            kept = wanted.kept or not recording.has_the_measures_of(self._case)
            parts = [x for span in left for x in batches.cover(span._replace(kept=kept), False)]
            left = []
            for part, held in parts:
                if held is None:
                    left.append(part._replace(kept=wanted.kept))
                else:
                    yield part._replace(kept=wanted.kept), Earlier(held, recording.steps)
        for span in left:
            yield span, None

    def missing(self, wanted: Span, verified: bool = False) -> list[tuple[Span, Earlier | None]]:
        """The parts that no file holds, each with any earlier runs that it can begin with."""
        gaps = [part for part, held in self.cover(wanted, verified) if held is None]
        return [part for gap in gaps for part in self._with_earlier_runs(gap)]
