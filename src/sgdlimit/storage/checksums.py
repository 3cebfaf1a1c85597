"""Knowing what each file of a Zarr store must hold, so that damage is an error.

Zarr itself reads a lost chunk as its fill value, which would be a wrong number. So a store has a
list of its files' checksums. A store of version 0.1 has none, and is checked against its own
metadata instead. A *key* is a file's path inside the store, and a *node* is a group or an array.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sgdlimit.storage.files import DamagedError, checksum, files_under

NAME = ".sha256sums"  # The list, in the form that `sha256sum --check` reads.
# The names of the files that we write in a store: metadata, chunks, this list and a grid's index.
_OWN_NAME = re.compile(r"(^|/)(zarr\.json|c([./]\d+)*|\.sha256sums|\.cases\.json)$")


def write(root: Path) -> None:
    """Write the list of a store, from the files that it has."""
    sums = {}
    for folder, _, names in os.walk(root):
        relative = Path(folder).relative_to(root)
        for name in names:
            sums[str(relative / name)] = checksum(Path(folder, name).read_bytes())
    write_list(root, sums)


def write_list(root: Path, sums: Mapping[str, str]) -> None:
    """Write a store's list of these checksums, which are given by their files' keys. The root's
    zarr.json comes last, so a list cut short is noticed."""
    keys = sorted(sums, key=lambda key: (key == "zarr.json", key))
    lines = [f"{sums[key]}  {key}\n" for key in keys]
    (root / NAME).write_text("".join(lines), encoding="utf-8")


class _ByChecksums:
    """The expected files of a store that has a list. `keys` are those that it was written with."""

    def __init__(self, root: Path) -> None:
        try:
            lines = (root / NAME).read_text(encoding="utf-8").splitlines()
            self._sums = {key: digest for digest, key in (line.split("  ") for line in lines)}
        except ValueError:
            raise DamagedError(root / NAME) from None
        if "zarr.json" not in self._sums:
            raise DamagedError(root / NAME)
        self.keys = list(self._sums)

    def is_intact(self, key: str, data: bytes | None) -> bool:
        """Return whether `data` is the right content for this file. None stands for no file."""
        return self._sums.get(key) == (None if data is None else checksum(data))


class _ByMetadata:
    """The expected files of a store that has no list.

    Its root has a copy of every node's metadata, and each chunk has the compressor's own checksum.
    Zarr leaves out a chunk that holds only the fill value, so a missing chunk is accepted where
    that may be why. Once a run of a case has diverged, some of its lost chunks thus go unnoticed.
    """

    def __init__(self, root: Path, metadata: dict[str, Any]) -> None:
        self._root = root
        self._nodes = consolidated_nodes(metadata)
        self._chunk_indices = {
            f"{path}/{chunk_name(index)}": index
            for path, node in self._nodes.items()
            if _has_our_chunk_names(node)
            for index in itertools.product(*map(range, _chunk_counts(node)))
        }
        self.keys = [*(f"{path}/zarr.json" for path in self._nodes), *self._chunk_indices]

    def is_intact(self, key: str, data: bytes | None) -> bool:
        path, _, name = key.rpartition("/")
        if name == "zarr.json" and path in self._nodes:
            return data is not None and _is_same_metadata(data, self._nodes[path])
        if key not in self._chunk_indices:
            return True
        if data is None:
            return self._may_be_left_out(path, self._chunk_indices[key])
        return _can_be_decoded(data, self._nodes[path])

    def _may_be_left_out(self, path: str, index: tuple[int, ...]) -> bool:
        """Return whether this chunk of an array could hold only its fill value, NaN or 0."""
        node = self._nodes[path]
        folder = self._root / path
        if folder.name == "seed":  # The seeds' numbers are all 0 only if there is just one.
            return bool(node["shape"] == [1])
        # If no run diverged, then both of these arrays are left out.
        if folder.name == "diverged":
            return not (folder.with_name("diverged_at") / chunk_name(index)).exists()
        if folder.name == "diverged_at":
            return not (folder.with_name("diverged") / chunk_name(index)).exists()
        # Anything else is all NaN only after some run has diverged, and not at the first of several
        # times.
        dimensions = node.get("dimension_names") or []
        if "time" not in dimensions or folder.name in ("time", "step"):
            return False
        axis = dimensions.index("time")
        is_after_the_start = index[axis] > 0 or node["shape"][axis] == 1
        case_folder = folder.parents[1]
        return is_after_the_start and any(case_folder.glob("*/diverged_at/c*"))


def consolidated_nodes(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the copy of each node's metadata, by its path, from the root's `metadata`."""
    return (metadata.get("consolidated_metadata") or {}).get("metadata") or {}


def chunk_name(index: Collection[int]) -> str:
    """Return the name of the file for the chunk at this index, such as c.0.2."""
    return ".".join(["c", *map(str, index)])


def _has_our_chunk_names(node: dict[str, Any]) -> bool:
    """Return whether a node is an array that uses `chunk_name`. xarray's copy of one does not."""
    return bool(node.get("chunk_key_encoding", {}).get("configuration") == {"separator": "."})


def _chunk_shape(node: dict[str, Any]) -> list[int]:
    return list(node["chunk_grid"]["configuration"]["chunk_shape"])


def _chunk_counts(node: dict[str, Any]) -> list[int]:
    sizes = zip(node["shape"], _chunk_shape(node), strict=True)
    return [math.ceil(size / chunk) for size, chunk in sizes]


def _is_same_metadata(data: bytes, copy: dict[str, Any]) -> bool:
    """Return whether a node's own zarr.json agrees with the root's copy of it."""
    ignored = {"consolidated_metadata": None}
    try:
        return bool(json.loads(data) | ignored == copy | ignored)
    except (ValueError, TypeError):
        return False


def _can_be_decoded(data: bytes, node: dict[str, Any]) -> bool:
    """Return whether a chunk passes the compressor's checksum, and has the array's chunk size."""
    import numpy as np  # The job that publishes a store needs neither, and is over in an instant.
    from numcodecs import Zstd

    size = math.prod(_chunk_shape(node)) * np.dtype(node["data_type"]).itemsize
    try:
        return bool(len(Zstd().decode(data)) == size)
    except (RuntimeError, ValueError, MemoryError):
        return False


def _expected_files(root: Path, metadata: dict[str, Any]) -> _ByChecksums | _ByMetadata:
    """Return what the store at `root`, whose zarr.json holds `metadata`, must contain."""
    if (root / NAME).exists():
        return _ByChecksums(root)
    try:
        return _ByMetadata(root, metadata)
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError):
        raise DamagedError(root / "zarr.json") from None


class VerifiedFiles:
    """The files of the store at `root`, whose zarr.json holds `metadata`. Each is checked as it is
    read. `keys` are those that it should have."""

    def __init__(self, root: Path, metadata: dict[str, Any]) -> None:
        self.root = root
        self._expected = _expected_files(root, metadata)
        self.keys = self._expected.keys

    def read(self, key: str) -> bytes | None:
        """Return a file's content, or None if it is rightly absent. Refuse anything else."""
        try:
            data = (self.root / key).read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            data = None
        if not self._expected.is_intact(key, data):
            node = key.rpartition("/")[0]
            raise DamagedError(f"{node or 'the root'} in {self.root} (its file {key})")
        return data

    def verify(self) -> None:
        """Read every file, and raise `DamagedError` at the first that is lost or changed."""
        for key in self.keys:
            self.read(key)


def foreign_files(root: Path) -> list[Path]:
    """Return the files in a store that sgdlimit did not write. With no list, their names tell."""
    by_key = {file.relative_to(root).as_posix(): file for file in files_under(root)}
    by_key.pop(".snakemake_timestamp", None)
    try:
        ours = {NAME, *_ByChecksums(root).keys}
    except (DamagedError, OSError):
        ours = set(filter(_OWN_NAME.search, by_key))
    return [file for key, file in by_key.items() if key not in ours]
