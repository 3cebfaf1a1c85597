"""Finished batches and checkpoints, in a folder for each case's key.

A file appears whole or not at all, and any number of processes may share the folder. Small
cases' files may be in `packs` instead.

Many small files of the cache in one Zip archive, which is written once and never changed.

A member is a line of JSON with each array's name, type and shape, and then the arrays' bytes. That
is ten times as quick to read as NumPy's own format.
"""

import functools
import io
import json
import math
import re
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case, Span
from sgdlimit.storage import files

PACKS = "packs"


def _member(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _encoded(arrays: Arrays) -> bytes:
    header = json.dumps([[name, x.dtype.str, x.shape] for name, x in arrays.items()])
    return b"".join([header.encode(), b"\n", *(x.tobytes() for x in arrays.values())])


def _decoded(data: bytes) -> Arrays:
    at, arrays = data.index(b"\n") + 1, {}
    for name, kind, shape in json.loads(data[:at]):
        arrays[name] = np.frombuffer(data, kind, math.prod(shape), at).reshape(shape).copy()
        at += arrays[name].nbytes
    return arrays


def write_pack(cache: Path, contents: Mapping[Path, Arrays]) -> None:
    """`contents` are by the paths that they would have as files of their own."""
    path = cache / PACKS / f"{uuid.uuid4().hex}.zip"
    with files.shared(path) as file, zipfile.ZipFile(file, "w") as archive:
        for own_path, arrays in contents.items():
            archive.writestr(_member(own_path), _encoded(arrays))


@functools.lru_cache(maxsize=64)
def _opened(pack: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(pack)


def packed_files(cache: Path) -> Iterator[tuple[str, str, Path]]:
    """The folder and the name that each would have as a file, and its pack."""
    for pack in sorted((cache / PACKS).glob("*.zip")):
        try:
            with zipfile.ZipFile(pack) as archive:
                names = archive.namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            files.discard(pack)
            continue
        for name in names:
            folder, _, file = name.partition("/")
            yield folder, file, pack


def _read_from_pack(pack: Path, path: Path) -> Arrays | None:
    """A member's arrays, or None if it is missing. A pack with a damaged member is deleted."""
    if not pack.exists():
        return None
    try:
        return _decoded(_opened(pack).read(_member(path)))
    except MemoryError:
        raise
    except Exception:  # Which one `zipfile` raises depends on which of its fields was hit.
        files.discard(pack)
        return None


ODES = "ode.npz"
RECORDINGS = "recordings"  # The folder that says how each key's runs were recorded.
_OURS = re.compile(r"(ode|\d+-\d+(-kept)?)(\.checkpoint)?\.npz(\.[0-9a-f]{32})?")


def batch_file(folder: Path, span: Span) -> Path:
    ending = "-kept" if span.kept else ""
    return folder / f"{span.first}-{span.stop}{ending}.npz"


def checkpoint_file(folder: Path, span: Span) -> Path:
    return batch_file(folder, span).with_suffix(".checkpoint.npz")


def recording_file(cache: Path, case: Case) -> Path:
    return cache / RECORDINGS / f"{case.identity.family}-{case.identity.key}.npz"


def own_files(cache: Path) -> list[Path]:
    """Those that sgdlimit wrote. Anything else in the folder is left out."""
    key = "[0-9a-f]" * 32
    found = [file for file in cache.glob(f"{key}/*") if _OURS.fullmatch(file.name)]
    for pattern in f"{RECORDINGS}/{key}-{key}.npz", f"{PACKS}/{key}.zip":
        found += [*cache.glob(pattern), *cache.glob(f"{pattern}.{key}")]  # Or its unfinished copy.
    return found


def _label(path: Path) -> bytes:
    """A file holds its own name, so that one that was copied over another is noticed."""
    return f"{path.parent.name}/{path.name}".encode()


def write(path: Path, arrays: Arrays) -> None:
    with files.shared(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = _label(path)


def _arrays(data: bytes, label: bytes) -> Arrays:
    """Each member is read to its end, which is when its checksum is checked."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.comment != label:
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
        files.discard(path)
        return None


class Entry(NamedTuple):
    """A file of the cache. If it is in a `pack`, then `path` is where it would otherwise be."""

    path: Path
    pack: Path | None = None

    @property
    def on_disk(self) -> Path:
        return self.pack or self.path

    def read(self) -> Arrays | None:
        return _read_from_pack(self.pack, self.path) if self.pack else read(self.path)
