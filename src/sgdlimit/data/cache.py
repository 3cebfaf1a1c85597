"""Finished batches and checkpoints, in a folder for each case's key.

A file appears whole or not at all, and any number of processes may share the folder.
"""

import bisect
import io
import itertools
import os
import re
import sys
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sgdlimit import cost
from sgdlimit.case import Case
from sgdlimit.model import Arrays

ODES = "ode.npz"
_BATCH = re.compile(r"(\d+)-(\d+)(-kept)?\.npz")
_OURS = re.compile(r"(ode|\d+-\d+(-kept)?)(\.checkpoint)?\.npz(\.[0-9a-f]{32})?")


class Span(NamedTuple):
    """Seeds `first` to `stop`-1, and whether their Q and M are kept."""

    first: int
    stop: int
    kept: bool

    @property
    def file(self) -> str:
        return f"{self.first}-{self.stop}{'-kept' * self.kept}.npz"


class Stretch(NamedTuple):
    """Seeds `first` to `stop`-1, in batches of `size` but for the last."""

    first: int
    stop: int
    size: int
    kept: bool

    @property
    def batch_count(self) -> int:
        return -(-(self.stop - self.first) // self.size)

    def batch(self, number: int) -> Span:
        first = self.first + number * self.size
        return Span(first, min(first + self.size, self.stop), self.kept)


def stretches(case: Case) -> list[Stretch]:
    """The case's batches when nothing is cached: those that keep Q and M, and the rest."""
    # Whole groups are kept, since half of one would cost as much again.
    kept = min(case.seeds, -(-case.keep // cost.group(case)) * cost.group(case))
    return [
        Stretch(first, stop, cost.batch_size(case, keep), keep)
        for first, stop, keep in ((0, kept, True), (kept, case.seeds, False))
        if first < stop
    ]


def batches(case: Case) -> Iterator[Span]:
    for stretch in stretches(case):
        yield from map(stretch.batch, range(stretch.batch_count))


def _label(path: Path) -> bytes:
    """A file holds its own name, so that one that was copied over another is noticed."""
    return f"{path.parent.name}/{path.name}".encode()


def write(path: Path, arrays: Arrays) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("w+b") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = _label(path)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def _arrays(data: bytes, label: bytes) -> Arrays:
    """Each member is read to its end, which is when its checksum is checked."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.comment not in (label, b""):  # The first release wrote none.
            raise ValueError("it is another file")
        # A damaged entry can hide the next ones. The count is 12 bytes before the comment.
        at = len(data) - len(archive.comment) - 12
        if int.from_bytes(data[at : at + 2], "little") != len(set(archive.namelist())):
            raise ValueError("it has lost arrays")
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }


def read(path: Path) -> Arrays | None:
    """The file's arrays, or None if it is missing. A damaged one is deleted, and so missing."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        return _arrays(data, _label(path))
    except MemoryError:
        raise
    except Exception:  # Which one `zipfile` raises depends on which of its fields was hit.
        print(f"{path} is damaged, and will be computed again", file=sys.stderr)
        path.unlink(missing_ok=True)
        return None


class Held(NamedTuple):
    """A file that holds the seeds `first` to `stop`-1."""

    first: int
    stop: int
    kept: bool
    path: Path


class Shelf:
    """What the cache holds for one case, as of now and by the files' names."""

    def __init__(self, cache: Path, case: Case) -> None:
        self.folder = cache / case.key
        self.odes = self.folder / ODES
        paths = (path for key in case.keys_of_its_runs for path in (cache / key).glob("*.npz"))
        self._held = sorted(
            Held(int(name[1]), int(name[2]), bool(name[3]), path)
            for path in paths
            if (name := _BATCH.fullmatch(path.name)) and path.is_file()
        )
        self._reach = list(itertools.accumulate((held.stop for held in self._held), max))

    def cover(self, wanted: Span, verified: bool = False) -> Iterator[tuple[Span, Held | None]]:
        """`wanted` in consecutive parts, each with the file that holds it, or None.

        If `verified`, each of those files is read, and a damaged one is passed over.
        """
        at = wanted.first
        for index in range(bisect.bisect_right(self._reach, at), len(self._held)):
            held = self._held[index]
            if held.first >= wanted.stop or at == wanted.stop:
                break
            useful = held.stop > at and held.kept >= wanted.kept
            if useful and not (verified and read(held.path) is None):
                if held.first > at:
                    yield Span(at, held.first, wanted.kept), None
                first, at = max(at, held.first), min(held.stop, wanted.stop)
                yield Span(first, at, wanted.kept), held
        if at < wanted.stop:
            yield Span(at, wanted.stop, wanted.kept), None

    def missing(self, wanted: Span, verified: bool = False) -> list[Span]:
        return [part for part, held in self.cover(wanted, verified) if held is None]


def unneeded(cache: Path, cases: Iterable[Case]) -> list[Path]:
    """The cache's own files that none of the cases reads. Anything else in it is left out."""
    needed: set[Path] = set()
    for case in cases:
        shelf = Shelf(cache, case)
        needed.add(shelf.odes)
        for span in batches(case):
            for part, held in shelf.cover(span):
                needed.add(held.path if held else checkpoint(shelf.folder, part))
    files = cache.glob("[0-9a-f]" * 32 + "/*")
    return [path for path in files if _OURS.fullmatch(path.name) and path not in needed]


def checkpoint(folder: Path, span: Span) -> Path:
    return (folder / span.file).with_suffix(".checkpoint.npz")
