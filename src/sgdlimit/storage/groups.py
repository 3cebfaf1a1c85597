"""Writing a store of format 1, which has a Zarr group for each case. docs/data.md gives the format.

A *case* is one model, start and dimension of a study, and has some thirty small arrays. Zarr's own
calls take milliseconds for each, which is ten times as long as this module takes. So Zarr makes
only the metadata, and the files are written here, as the specification of Zarr 3 has them.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import zarr
from numcodecs import Zstd
from zarr.codecs import ZstdCodec

from sgdlimit.problem.state import Array
from sgdlimit.runs import description
from sgdlimit.runs.case import Case
from sgdlimit.storage import checksums, contents, provenance, variables
from sgdlimit.storage.variables import Variable

FORMAT = 1
MAX_CHUNK_BYTES = 2**22  # Before compression.
FLOAT_BYTES = 8  # Chunks are sized as if every array held float64.

# Writes a file, given its path inside the store and its content.
WriteFile = Callable[[str, bytes], object]


def fill_value(dtype: np.dtype[Any]) -> Any:
    """Return what stands for a missing entry in an array of this type."""
    return np.nan if dtype.kind == "f" else 0


def storage_options(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the keywords of `zarr.create_array` that both formats use."""
    return {
        "dtype": dtype,
        "chunk_key_encoding": {"name": "default", "separator": "."},  # No folder for each axis.
        "compressors": ZstdCodec(level=1, checksum=True),
        "fill_value": fill_value(dtype),
    }


def _chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of an array's chunks, which keep its last axes whole as far as they can."""
    chunk_shape = []
    capacity = MAX_CHUNK_BYTES // FLOAT_BYTES
    for size in reversed(shape):
        chunk_shape.append(max(1, min(size, capacity)))
        capacity //= max(size, 1)
    return tuple(reversed(chunk_shape))


@functools.lru_cache(maxsize=4096)
def _array_metadata(
    shape: tuple[int, ...], chunk_shape: tuple[int, ...], dtype: np.dtype[Any], variable: Variable
) -> bytes:
    """Return the zarr.json that Zarr writes for such an array."""
    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        shape=shape,
        chunks=chunk_shape,
        zarr_format=3,
        dimension_names=variable.dimensions,
        attributes={"long_name": variable.meaning},
        **storage_options(dtype),
    )
    return bytes(files["zarr.json"].to_bytes())


class _ChunkWriter:
    """Takes an array's rows in order, and writes each chunk once it has all of that chunk's."""

    def __init__(self, write_file: WriteFile, path: str, shape: tuple[int, ...]) -> None:
        self._write_file, self._path, self._shape = write_file, path, shape
        self.chunk_shape = _chunk_shape(shape)
        self._waiting: list[Array] = []
        self._rows_written = 0

    def add(self, values: Array) -> None:
        if not self._shape:  # A scalar has no rows.
            self._write_chunk((), np.asarray(values))
            return
        self._waiting.append(values)
        waiting_count = sum(map(len, self._waiting))
        chunk_rows = self.chunk_shape[0]
        is_last = self._rows_written + waiting_count == self._shape[0]
        ready_count = waiting_count if is_last else waiting_count // chunk_rows * chunk_rows
        if not ready_count:
            return
        rows = np.concatenate(self._waiting)
        ends = ready_count, *self._shape[1:]
        starts = (range(0, end, size) for end, size in zip(ends, self.chunk_shape, strict=True))
        for corner in itertools.product(*starts):  # Each chunk's first index in `rows`.
            region = tuple(map(slice, corner, np.add(corner, self.chunk_shape)))
            index = np.floor_divide([self._rows_written + corner[0], *corner[1:]], self.chunk_shape)
            self._write_chunk(index.tolist(), rows[region])
        self._waiting = [rows[ready_count:]]
        self._rows_written += ready_count

    def _write_chunk(self, index: Sequence[int], values: Array) -> None:
        """Write a chunk as Zarr would: padded to full size, or not at all if it is all fill."""
        fill = fill_value(values.dtype)
        if (np.isnan(values) if math.isnan(fill) else values == fill).all():
            return
        padded = np.full(self.chunk_shape, fill, values.dtype.newbyteorder("<"))
        padded[tuple(map(slice, values.shape))] = values
        compressed = Zstd(level=1, checksum=True).encode(padded.tobytes())
        self._write_file(f"{self._path}/{checksums.chunk_name(index)}", compressed)


def _group_metadata(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"attributes": attributes, "zarr_format": 3, "node_type": "group"}


def _consolidated(nodes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry of a group's metadata that holds a copy of these nodes' metadata."""
    return {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}
    }


def _write_case(write_file: WriteFile, case: Case, source: contents.Source) -> dict[str, Any]:
    """Write a case's groups and arrays, and return the metadata of each, by its path."""
    attributes = variables.netcdf_attributes(provenance.case_attributes(case))
    # By the attribute `coordinates`, xarray knows that the array `step` is not data.
    groups = {case.identity.name: _group_metadata(attributes | {"coordinates": "step"})}
    arrays: dict[str, Any] = {}
    writers: dict[str, _ChunkWriter] = {}
    for piece in contents.pieces(case, source):
        path = f"{case.identity.name}/{piece.path}"
        if path not in writers:
            group, _, name = path.rpartition("/")
            groups.setdefault(group, _group_metadata({}))
            variable = variables.describe(name, len(piece.shape), case.model, case.observables)
            writers[path] = writer = _ChunkWriter(write_file, path, piece.shape)
            metadata = _array_metadata(
                piece.shape, writer.chunk_shape, piece.values.dtype, variable
            )
            write_file(f"{path}/zarr.json", metadata)
            arrays[path] = json.loads(metadata)
        writers[path].add(piece.values)
    for path, group_metadata in groups.items():
        write_file(f"{path}/zarr.json", json.dumps(group_metadata, indent=2).encode())
    return arrays | {path: node | _consolidated({}) for path, node in groups.items()}


def write(
    write_file: WriteFile,
    settings: Mapping[str, Any],
    cases: Sequence[Case],
    source: contents.Source,
) -> None:
    """Write the store of the study with these settings, whose cases' results `source` gives."""
    nodes: dict[str, Any] = {}
    for case in cases:
        nodes |= _write_case(write_file, case, source)
    parameters = {case.identity.name: description.parameters(case) for case in cases}
    attributes = {
        "format_version": FORMAT,
        "provenance": provenance.study_json(settings),
        "cases": json.dumps(parameters),
    }
    # The root has a copy of all metadata, which xarray wants. Zarr reads it level by level.
    by_depth = dict(sorted(nodes.items(), key=lambda node: (node[0].count("/"), node[0])))
    root = _group_metadata(attributes) | _consolidated(by_depth)
    write_file("zarr.json", json.dumps(root).encode())
