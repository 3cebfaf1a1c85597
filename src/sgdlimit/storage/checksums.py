"""What the files of a store must hold. Zarr itself reads a lost chunk as its fill value."""

import itertools
import json
import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from sgdlimit.storage.files import DamagedError, checksum

NAME = ".sha256sums"  # In the form that `sha256sum --check` reads.
_OWN_NAME = re.compile(r"(^|/)(zarr\.json|c([./]\d+)*|\.sha256sums|\.cases\.json)$")


class Expectation(Protocol):
    @property
    def keys(self) -> Collection[str]:
        """The files that the store was written with, by their paths inside it."""

    def holds(self, key: str, data: bytes | None) -> bool:
        """Whether this is the file's content. None stands for no file."""


def write(root: Path) -> None:
    sums = {}
    for folder, _, names in os.walk(root):
        inside = Path(folder).relative_to(root)
        for name in names:
            sums[str(inside / name)] = checksum(Path(folder, name).read_bytes())
    keys = sorted(sums, key=lambda key: (key == "zarr.json", key))
    lines = [f"{sums[key]}  {key}\n" for key in keys]
    (root / NAME).write_text("".join(lines), encoding="utf-8")


class _Listed:
    """A store with a checksum for each file."""

    def __init__(self, root: Path) -> None:
        try:
            lines = (root / NAME).read_text(encoding="utf-8").splitlines()
            self._sums = {key: value for value, key in (line.split("  ") for line in lines)}
        except ValueError:
            raise DamagedError(root / NAME) from None
        if "zarr.json" not in self._sums:  # It is the last line.
            raise DamagedError(root / NAME)

    @property
    def keys(self) -> Collection[str]:
        return self._sums.keys()

    def holds(self, key: str, data: bytes | None) -> bool:
        return self._sums.get(key) == (None if data is None else checksum(data))


class _Unlisted:
    """A store with no list of checksums, as the first release wrote them.

    Its root has a copy of all metadata, and each chunk has the compressor's own checksum. Zarr left
    out the chunks that held only the fill value, so a missing one is judged by whether it could.
    """

    def __init__(self, root: Path, metadata: dict[str, Any]) -> None:
        self._root = root
        self._nodes = (metadata.get("consolidated_metadata") or {}).get("metadata", {})
        self._chunks = {
            f"{path}/{'.'.join(['c', *map(str, index)])}": index
            for path, node in self._nodes.items()
            if _is_ours(node)
            for index in itertools.product(*map(range, _chunk_counts(node)))
        }

    @property
    def keys(self) -> Collection[str]:
        return [*(f"{path}/zarr.json" for path in self._nodes), *self._chunks]

    def holds(self, key: str, data: bytes | None) -> bool:
        path, _, file = key.rpartition("/")
        if file == "zarr.json" and path in self._nodes:
            return data is not None and _same_metadata(data, self._nodes[path])
        if key not in self._chunks:
            return True
        if data is None:
            return self._may_be_empty(path, file, self._chunks[key])
        return _decodes(data, self._nodes[path])

    def _may_be_empty(self, path: str, file: str, index: tuple[int, ...]) -> bool:
        node, folder = self._nodes[path], self._root / path
        if folder.name == "seed":
            return bool(node["shape"] == [1])
        if folder.name == "diverged":
            return not (folder.with_name("diverged_at") / file).exists()
        if folder.name == "diverged_at":
            return not (folder.with_name("diverged") / file).exists()
        # Anything else is all NaN only after a divergence, and never at a case's first of several
        # records.
        dimensions = node.get("dimension_names") or []
        if "time" not in dimensions or folder.name in ("time", "step"):
            return False
        axis = dimensions.index("time")
        late = index[axis] > 0 or node["shape"][axis] == 1
        return late and any(folder.parents[1].glob("*/diverged_at/c*"))


def _is_ours(node: dict[str, Any]) -> bool:
    """Whether it is an array as we write them. xarray's copy of one names chunks otherwise."""
    return bool(node.get("chunk_key_encoding", {}).get("configuration") == {"separator": "."})


def _chunk_shape(node: dict[str, Any]) -> list[int]:
    return list(node["chunk_grid"]["configuration"]["chunk_shape"])


def _chunk_counts(node: dict[str, Any]) -> list[int]:
    sizes = zip(node["shape"], _chunk_shape(node), strict=True)
    return [math.ceil(size / chunk) for size, chunk in sizes]


def _same_metadata(data: bytes, copy: dict[str, Any]) -> bool:
    ignored = {"consolidated_metadata": None}
    try:
        return bool(json.loads(data) | ignored == copy | ignored)
    except (ValueError, TypeError):
        return False


def _decodes(data: bytes, node: dict[str, Any]) -> bool:
    import numpy as np  # The job that publishes a store needs neither, and is over in an instant.
    from numcodecs import Zstd

    size = math.prod(_chunk_shape(node)) * np.dtype(node["data_type"]).itemsize
    try:
        return bool(len(Zstd().decode(data)) == size)
    except (RuntimeError, ValueError, MemoryError):
        return False


def expectation(root: Path, metadata: dict[str, Any]) -> Expectation:
    """For the store at `root`, whose zarr.json holds `metadata`."""
    if (root / NAME).exists():
        return _Listed(root)
    try:
        return _Unlisted(root, metadata)
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError):
        raise DamagedError(root / "zarr.json") from None


def foreign_files(root: Path) -> list[Path]:
    """Those in a store that sgdlimit did not write. With no list to go by, it is their names that
    tell."""
    found = [file for file in root.rglob("*") if file.is_symlink() or not file.is_dir()]
    found = [file for file in found if file != root / ".snakemake_timestamp"]
    try:
        own = {NAME, *_Listed(root).keys}
        return [file for file in found if file.relative_to(root).as_posix() not in own]
    except (DamagedError, OSError):
        return [file for file in found if not _OWN_NAME.search(file.relative_to(root).as_posix())]
