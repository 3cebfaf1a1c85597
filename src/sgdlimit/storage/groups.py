"""Writing and reading a store of format 1, which has a Zarr group for each case.

docs/data.md gives the format. A *case* is one model, start and dimension of a study, and has some
thirty small arrays. Zarr's own calls take milliseconds to write each, which is ten times as long as
this module takes, and Zarr is slow to import. So the files are written and read here, as the
specification of Zarr 3 has them.
"""

import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numcodecs import Zstd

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


def _chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of an array's chunks, which keep its last axes whole as far as they can."""
    chunk_shape = []
    capacity = MAX_CHUNK_BYTES // FLOAT_BYTES
    for size in reversed(shape):
        chunk_shape.append(max(1, min(size, capacity)))
        capacity //= max(size, 1)
    return tuple(reversed(chunk_shape))


def _array_metadata(
    shape: tuple[int, ...], chunk_shape: tuple[int, ...], dtype: np.dtype[Any], variable: Variable
) -> dict[str, Any]:
    """Return the content of the zarr.json that Zarr writes for such an array."""
    byte_order = {"configuration": {"endian": "little"}} if dtype.itemsize > 1 else {}
    return {
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "NaN" if dtype.kind == "f" else dtype.type(0).item(),
        "codecs": [
            {"name": "bytes", **byte_order},
            {"name": "zstd", "configuration": {"level": 1, "checksum": True}},
        ],
        "attributes": {"long_name": variable.meaning},
        **({"dimension_names": variable.dimensions} if shape else {}),
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }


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
        chunk = np.asarray(values, values.dtype.newbyteorder("<"))
        if values.shape != self.chunk_shape:
            chunk = np.full(self.chunk_shape, fill, chunk.dtype)
            chunk[tuple(map(slice, values.shape))] = values
        compressed = Zstd(level=1, checksum=True).encode(chunk.ravel())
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
            arrays[path] = _array_metadata(
                piece.shape, writer.chunk_shape, piece.values.dtype, variable
            )
            write_file(f"{path}/zarr.json", json.dumps(arrays[path]).encode())
        writers[path].add(piece.values)
    for path, group_metadata in groups.items():
        write_file(f"{path}/zarr.json", json.dumps(group_metadata).encode())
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


class StoredArray:
    """The array at a path of a store that this module wrote, whose zarr.json holds `metadata`.

    It takes whole numbers and ascending slices as indices, and reads only the chunks they span.
    """

    def __init__(self, files: checksums.VerifiedFiles, path: str, metadata: dict[str, Any]) -> None:
        self._files, self._path = files, path
        self._chunk_shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        self.shape = tuple(metadata["shape"])
        self.dtype = np.dtype(metadata["data_type"])

    def _read_box(self, box: Sequence[range]) -> Array:
        """Return the entries at these consecutive indices along each axis."""
        values = np.full([len(indices) for indices in box], fill_value(self.dtype), self.dtype)
        axes = list(zip(box, self._chunk_shape, strict=True))
        spanned = (range(x.start // size, math.ceil(x.stop / size)) for x, size in axes)
        for index in itertools.product(*spanned):
            data = self._files.read(f"{self._path}/{checksums.chunk_name(index)}")
            if data is None:  # A chunk that is all fill has no file.
                continue
            chunk = np.frombuffer(Zstd().decode(data), self.dtype.newbyteorder("<"))
            in_chunk, in_box = [], []
            for number, (indices, size) in zip(index, axes, strict=True):
                corner = number * size
                first, stop = max(corner, indices.start), min(corner + size, indices.stop)
                in_chunk.append(slice(first - corner, stop - corner))
                in_box.append(slice(first - indices.start, stop - indices.start))
            values[*in_box] = chunk.reshape(self._chunk_shape)[*in_chunk]
        return values

    def __getitem__(self, key: Any) -> Array:
        keys = list(key) if isinstance(key, tuple) else [key]
        if Ellipsis not in keys:
            keys.append(Ellipsis)
        at = keys.index(Ellipsis)
        keys[at : at + 1] = [slice(None)] * (len(self.shape) - len(keys) + 1)
        chosen = [range(size)[x] for size, x in zip(self.shape, keys, strict=True)]
        if any(isinstance(x, range) and x.step < 0 for x in chosen):
            raise IndexError("a stored array takes no descending slice")
        box = [range(x, x + 1) if isinstance(x, int) else range(x.start, x.stop) for x in chosen]
        in_box = (0 if isinstance(x, int) else slice(None, None, x.step) for x in chosen)
        return np.asarray(self._read_box(box)[*in_box])
