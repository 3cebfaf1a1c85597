"""Finished batches and checkpoints, in a folder for each case's key.

A file appears whole or not at all, and any number of processes may share the folder.
"""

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


def batches(case: Case) -> Iterator[Span]:
    """The case's batches when nothing is cached."""
    # Whole groups are kept, since half of one would cost as much again.
    kept = min(case.seeds, -(-case.keep // cost.group(case)) * cost.group(case))
    for first, stop, keep in (0, kept, True), (kept, case.seeds, False):
        size = cost.batch_size(case, keep)
        for at in range(first, stop, size):
            yield Span(at, min(at + size, stop), keep)


def write(path: Path, arrays: Arrays) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> Arrays | None:
    """The file's arrays, or None if it is missing or fails its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, ValueError, EOFError):
        print(f"{path} is damaged, and will be computed again", file=sys.stderr)
        path.unlink(missing_ok=True)
        return None


class Shelf:
    """What the cache holds for one case, as of now."""

    def __init__(self, cache: Path, case: Case) -> None:
        self.folder = cache / case.key
        names = (_BATCH.fullmatch(path.name) for path in self.folder.glob("*.npz"))
        spans = (Span(int(name[1]), int(name[2]), bool(name[3])) for name in names if name)
        self._spans = sorted(span for span in spans if zipfile.is_zipfile(self.folder / span.file))

    @property
    def has_odes(self) -> bool:
        return zipfile.is_zipfile(self.folder / "ode.npz")

    def cover(self, wanted: Span) -> Iterator[tuple[Span, Span | None]]:
        """`wanted` in consecutive parts, each with the file that holds it, or None."""
        at = wanted.first
        for held in self._spans:
            if held.first >= wanted.stop or at == wanted.stop:
                break
            if held.stop > at and held.kept >= wanted.kept:
                if held.first > at:
                    yield Span(at, held.first, wanted.kept), None
                first, at = max(at, held.first), min(held.stop, wanted.stop)
                yield Span(first, at, wanted.kept), held
        if at < wanted.stop:
            yield Span(at, wanted.stop, wanted.kept), None

    def missing(self, wanted: Iterable[Span]) -> list[Span]:
        return [part for span in wanted for part, held in self.cover(span) if held is None]


def unneeded(cache: Path, cases: Iterable[Case]) -> list[Path]:
    """The cache's own files that none of the cases reads. Anything else in it is left out."""
    needed: set[Path] = set()
    for case in cases:
        shelf = Shelf(cache, case)
        needed.add(shelf.folder / "ode.npz")
        for span in batches(case):
            for part, held in shelf.cover(span):
                needed.add(shelf.folder / held.file if held else checkpoint(shelf.folder, part))
    files = cache.glob("[0-9a-f]" * 32 + "/*")
    return [path for path in files if _OURS.fullmatch(path.name) and path not in needed]


def checkpoint(folder: Path, span: Span) -> Path:
    return (folder / span.file).with_suffix(".checkpoint.npz")
