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
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.runs.span import Span

ODES = "ode.npz"
_BATCH = re.compile(r"(?P<first>\d+)-(?P<stop>\d+)(?P<kept>-kept)?\.npz")
_OURS = re.compile(r"(ode|\d+-\d+(-kept)?)(\.checkpoint)?\.npz(\.[0-9a-f]{32})?")


def batch_file(folder: Path, span: Span) -> Path:
    ending = "-kept" if span.kept else ""
    return folder / f"{span.first}-{span.stop}{ending}.npz"


def checkpoint_file(folder: Path, span: Span) -> Path:
    return batch_file(folder, span).with_suffix(".checkpoint.npz")


def own_files(cache: Path) -> list[Path]:
    """Those that sgdlimit wrote. Anything else in the folder is left out."""
    in_folders_of_keys = cache.glob("[0-9a-f]" * 32 + "/*")
    return [path for path in in_folders_of_keys if _OURS.fullmatch(path.name)]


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
        self.folder = cache / case.identity.key
        self.odes = self.folder / ODES
        self._folders = [cache / key for key in case.identity.keys_of_its_runs]
        paths = (path for folder in self._folders for path in folder.glob("*.npz"))
        self._held = sorted(
            Held(int(name["first"]), int(name["stop"]), bool(name["kept"]), path)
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
            useful = held.stop > at and (held.kept or not wanted.kept)
            if useful and not (verified and read(held.path) is None):
                if held.first > at:
                    yield Span(at, held.first, wanted.kept), None
                first = max(at, held.first)
                at = min(held.stop, wanted.stop)
                yield Span(first, at, wanted.kept), held
        if at < wanted.stop:
            yield Span(at, wanted.stop, wanted.kept), None

    def clear(self) -> None:
        """Delete all that the cache holds of the case. The ODEs go last, since they show why."""
        files = [path for folder in self._folders for path in folder.glob("*.npz")]
        for path in sorted(files, key=lambda path: path.name == ODES):
            if _OURS.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def missing(self, wanted: Span, verified: bool = False) -> list[Span]:
        return [part for part, held in self.cover(wanted, verified) if held is None]
