"""The cache's files: their names, and reading and writing them so that damage is noticed.

The cache keeps solved ODEs and runs of SGD for later use. A *case* is one model, start and
dimension, and its *key* is a hash of all that its numbers depend on. Cases of one *family* have the
same runs, and differ only in how they record them. Each file holds some named arrays:

    <key>/ode.npz                   the ODEs that the case's seeds share
    <key>/8-16.npz                  the results of seeds 8 to 15
    <key>/0-8-kept.npz              the same for seeds whose overlaps are *kept*, beside their risk
    <key>/8-16.checkpoint.npz       the state of a batch that has not finished
    recordings/<family>-<key>.npz   which steps and quantities the key's runs recorded
    packs/<random>.zip              a *pack*: many such files, for small cases in `layout: grid`

A file appears whole or not at all, and any number of processes may share the cache. A damaged file
is deleted when it is read, and so is computed again.
"""

import errno
import functools
import io
import json
import logging
import math
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case, Span
from sgdlimit.storage import files

ODES = "ode.npz"
RECORDINGS = "recordings"
_PACKS = "packs"
_HASH_PATTERN = "[0-9a-f]" * 32  # Matches a key, a family, or a random name.
_PACK_PATTERN = f"{_PACKS}/{_HASH_PATTERN}.zip"
_BATCH_NAME = re.compile(r"(?P<first>\d+)-(?P<stop>\d+)(?P<kept>-kept)?\.npz")
# The name of any file that we write in a key's folder. An unfinished one has a random ending.
_OWN_NAME = re.compile(r"(ode|\d+-\d+(-kept)?)(\.checkpoint)?\.npz(\.[0-9a-f]{32})?")

_log = logging.getLogger(__name__)


def batch_file(key_folder: Path, span: Span) -> Path:
    ending = "-kept" if span.kept else ""
    return key_folder / f"{span.first}-{span.stop}{ending}.npz"


def batch_span(file: Path) -> Span | None:
    """Return the seeds that a `batch_file` holds, or None for a file of another kind."""
    name = _BATCH_NAME.fullmatch(file.name)
    return Span(int(name["first"]), int(name["stop"]), bool(name["kept"])) if name else None


def checkpoint_file(key_folder: Path, span: Span) -> Path:
    return batch_file(key_folder, span).with_suffix(".checkpoint.npz")


def recording_file(cache_folder: Path, case: Case) -> Path:
    return cache_folder / RECORDINGS / f"{case.identity.family}-{case.identity.key}.npz"


def own_files(cache_folder: Path) -> list[Path]:
    """Return the files that sgdlimit wrote in the cache, finished or not, and none of a user's."""
    in_key_folders = cache_folder.glob(f"{_HASH_PATTERN}/*")
    ours = [file for file in in_key_folders if _OWN_NAME.fullmatch(file.name)]
    for pattern in f"{RECORDINGS}/{_HASH_PATTERN}-{_HASH_PATTERN}.npz", _PACK_PATTERN:
        ours += [*cache_folder.glob(pattern), *cache_folder.glob(f"{pattern}.{_HASH_PATTERN}")]
    return ours


def _name_in_cache(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _discard(file: Path) -> None:
    _log.warning("%s is damaged, and will be computed again", file)
    file.unlink(missing_ok=True)


def _decode_or_discard(file: Path, decode: Callable[[], Arrays]) -> Arrays | None:
    """Return the arrays that `decode` gets from a file. If it is damaged, delete it instead."""
    try:
        return decode()
    except MemoryError:
        raise
    except Exception as error:  # Which one `zipfile` raises depends on which of its fields was hit.
        # Damage can make it seek to a place that no file has. Any other complaint of the system,
        # such as one of too many open files, says nothing against this file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOENT):
            raise
        _discard(file)
        return None


def write(path: Path, arrays: Arrays) -> None:
    """Write an .npz file. It holds its own name, so that a copy in another's place is noticed."""
    with files.open_shared(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = _name_in_cache(path).encode()


def _decode_npz(data: bytes, path: Path) -> Arrays:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.comment != _name_in_cache(path).encode():
            raise ValueError("it is another file")
        # A damaged member can hide the next ones. So they are counted, against the two bytes that
        # the zip format has for that, 12 bytes before the comment.
        offset = len(data) - len(archive.comment) - 12
        if int.from_bytes(data[offset : offset + 2], "little") != len(set(archive.namelist())):
            raise ValueError("it has lost arrays")
        # Each member is read to its end, which is when `zipfile` checks its checksum.
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }


def read(path: Path) -> Arrays | None:
    """Return an .npz file's arrays, or None if it is missing or damaged."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    return _decode_or_discard(path, lambda: _decode_npz(data, path))


def _encode_member(arrays: Arrays) -> bytes:
    """Return a pack's member: a line of JSON with each array's name, type and shape, and then the
    arrays' bytes. That is ten times as quick to read as NumPy's own format."""
    header = json.dumps([[name, array.dtype.str, array.shape] for name, array in arrays.items()])
    return b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])


def _decode_member(data: bytes) -> Arrays:
    offset = data.index(b"\n") + 1
    arrays = {}
    for name, dtype, shape in json.loads(data[:offset]):
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += arrays[name].nbytes
    return arrays


def write_pack(cache_folder: Path, members: Mapping[Path, Arrays]) -> None:
    """Write a new pack, which is never changed. Its members go by the paths of their own files."""
    pack = cache_folder / _PACKS / f"{uuid.uuid4().hex}.zip"
    with files.open_shared(pack) as file, zipfile.ZipFile(file, "w") as archive:
        for path, arrays in members.items():
            archive.writestr(_name_in_cache(path), _encode_member(arrays))


def packed_files(cache_folder: Path) -> Iterator[tuple[str, str, Path]]:
    """Yield, for each member of each pack, its folder's name, its own name and its pack."""
    for pack in sorted(cache_folder.glob(_PACK_PATTERN)):
        try:
            with zipfile.ZipFile(pack) as archive:
                members = archive.namelist()
        except FileNotFoundError:  # Another process has just deleted it.
            continue
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            _discard(pack)
            continue
        for member in members:
            folder, _, name = member.partition("/")
            yield folder, name, pack


@functools.lru_cache(maxsize=64)  # Each holds a file open.
def _open_pack(pack: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(pack)


class Entry(NamedTuple):
    """A file of the cache. If it is in a `pack`, then `path` is where it would otherwise be."""

    path: Path
    pack: Path | None = None

    @property
    def on_disk(self) -> Path:
        """The real file that holds it."""
        return self.pack or self.path

    def read(self) -> Arrays | None:
        """Return its arrays, or None if it is missing or damaged. A damaged pack is deleted."""
        if (pack := self.pack) is None:
            return read(self.path)
        if not pack.exists():
            return None
        member = _name_in_cache(self.path)
        return _decode_or_discard(pack, lambda: _decode_member(_open_pack(pack).read(member)))
