"""Writing format 1, which has a Zarr group for each case.

Zarr's own calls take milliseconds an array, and a case has some thirty small ones. That is ten
times as long as this takes. So Zarr makes only each kind of array's metadata, and the files are
written here, as its specification has them.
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
from sgdlimit.storage import contents, provenance, variables
from sgdlimit.storage.variables import Variable

FORMAT = 1
_CHUNK_BYTES = 2**22

# Writes a file, by its path inside the store.
Put = Callable[[str, bytes], object]


def fill_value(dtype: np.dtype[Any]) -> Any:
    return np.nan if dtype.kind == "f" else 0


def storage_options(dtype: np.dtype[Any]) -> dict[str, Any]:
    """For `zarr.create_array`."""
    return {
        "dtype": dtype,
        "chunk_key_encoding": {"name": "default", "separator": "."},  # No folder for each axis.
        "compressors": ZstdCodec(level=1, checksum=True),
        "fill_value": fill_value(dtype),
    }


def _chunk_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    chunks, room = [], _CHUNK_BYTES // 8
    for size in reversed(shape):
        chunks.append(max(1, min(size, room)))
        room //= max(size, 1)
    return tuple(reversed(chunks))


@functools.lru_cache(maxsize=4096)
def _metadata(shape: tuple[int, ...], dtype: np.dtype[Any], variable: Variable) -> bytes:
    files: dict[str, Any] = {}
    zarr.create_array(
        zarr.storage.MemoryStore(files),
        shape=shape,
        chunks=_chunk_shape(shape),
        zarr_format=3,
        dimension_names=variable.dimensions,
        attributes={"long_name": variable.meaning},
        **storage_options(dtype),
    )
    return bytes(files["zarr.json"].to_bytes())


class _Chunks:
    """Takes an array's rows in order, and writes each chunk once it has them all."""

    def __init__(self, put: Put, path: str, shape: tuple[int, ...]) -> None:
        self._put, self._path, self._shape = put, path, shape
        self._chunk = _chunk_shape(shape)
        self._waiting: list[Array] = []
        self._written = 0

    def add(self, values: Array) -> None:
        if not self._shape:
            self._write((), np.asarray(values))
            return
        self._waiting.append(values)
        count, height = sum(map(len, self._waiting)), self._chunk[0]
        ready = count if self._written + count == self._shape[0] else count // height * height
        if not ready:
            return
        rows = np.concatenate(self._waiting)
        ends = ready, *self._shape[1:]
        for corner in itertools.product(*map(range, [0] * len(ends), ends, self._chunk)):
            inside = tuple(map(slice, corner, np.add(corner, self._chunk)))
            index = np.floor_divide([self._written + corner[0], *corner[1:]], self._chunk)
            self._write(index.tolist(), rows[inside])
        self._waiting, self._written = [rows[ready:]], self._written + ready

    def _write(self, index: Sequence[int], values: Array) -> None:
        """A chunk at an edge is filled up to its whole size. One of only fill is left out."""
        fill = fill_value(values.dtype)
        if (np.isnan(values) if math.isnan(fill) else values == fill).all():
            return
        whole = np.full(self._chunk, fill, values.dtype.newbyteorder("<"))
        whole[tuple(map(slice, values.shape))] = values
        key = ".".join(["c", *map(str, index)])
        self._put(f"{self._path}/{key}", Zstd(level=1, checksum=True).encode(whole.tobytes()))


def _group(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"attributes": attributes, "zarr_format": 3, "node_type": "group"}


def _consolidated(nodes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes}
    }


def _write_case(put: Put, case: Case, source: contents.Source) -> dict[str, Any]:
    """Returns the metadata of each of its groups and arrays, by the path."""
    name = case.identity.name
    groups = {
        name: _group(
            variables.netcdf_attributes(provenance.case_attributes(case)) | {"coordinates": "step"}
        )
    }
    arrays: dict[str, Any] = {}
    chunks: dict[str, _Chunks] = {}
    for piece in contents.pieces(case, source):
        path = f"{name}/{piece.path}"
        if path not in chunks:
            group, _, own_name = path.rpartition("/")
            groups.setdefault(group, _group({}))
            variable = variables.describe(own_name, len(piece.shape), case.model, case.observables)
            metadata = _metadata(piece.shape, piece.values.dtype, variable)
            put(f"{path}/zarr.json", metadata)
            arrays[path] = json.loads(metadata)
            chunks[path] = _Chunks(put, path, piece.shape)
        chunks[path].add(piece.values)
    for path, group_metadata in groups.items():
        put(f"{path}/zarr.json", json.dumps(group_metadata, indent=2).encode())
    return arrays | {path: each | _consolidated({}) for path, each in groups.items()}


def write(
    put: Put, study: Mapping[str, Any], cases: Sequence[Case], source: contents.Source
) -> None:
    nodes: dict[str, Any] = {}
    for case in cases:
        nodes |= _write_case(put, case, source)
    index = {case.identity.name: description.parameters(case) for case in cases}
    attributes = {
        "format_version": FORMAT,
        "provenance": provenance.study_json(study),
        "cases": json.dumps(index),
    }
    # The root has a copy of all metadata, which xarray wants. Zarr reads it level by level.
    in_order = dict(sorted(nodes.items(), key=lambda node: (node[0].count("/"), node[0])))
    put("zarr.json", json.dumps(_group(attributes) | _consolidated(in_order)).encode())
