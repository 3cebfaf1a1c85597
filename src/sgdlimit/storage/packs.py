"""Many small files of the cache in one Zip archive, which is written once and never changed.

A member is a line of JSON with each array's name, type and shape, and then the arrays' bytes. That
is ten times as quick to read as NumPy's own format.
"""

import functools
import json
import math
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from sgdlimit.problem.state import Arrays
from sgdlimit.storage import files

FOLDER = "packs"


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


def write(cache: Path, contents: Mapping[Path, Arrays]) -> None:
    """`contents` are by the paths that they would have as files of their own."""
    path = cache / FOLDER / f"{uuid.uuid4().hex}.zip"
    with files.shared(path) as file, zipfile.ZipFile(file, "w") as archive:
        for own_path, arrays in contents.items():
            archive.writestr(_member(own_path), _encoded(arrays))


@functools.lru_cache(maxsize=64)
def _opened(pack: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(pack)


def members(cache: Path) -> Iterator[tuple[str, str, Path]]:
    """The folder and the name that each would have as a file, and its pack."""
    for pack in sorted((cache / FOLDER).glob("*.zip")):
        try:
            with zipfile.ZipFile(pack) as archive:
                names = archive.namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            files.discard(pack)
            continue
        for name in names:
            folder, _, file = name.partition("/")
            yield folder, file, pack


def read(pack: Path, path: Path) -> Arrays | None:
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
