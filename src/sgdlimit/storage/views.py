"""One Dataset over cases that are stored apart. Its arrays are read only when they are used.

A case of a grid as a tree, whose arrays are read when they are used.
"""

import json
import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dask.array
import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # xarray's guide to writing a backend describes this.

from sgdlimit.storage.alignment import Alignment, Column, is_a_copy, variable_name
from sgdlimit.storage.grid import CaseArray, GridCases
from sgdlimit.storage.groups import fill_value

_CHUNK_BYTES = 2**25
_MOST_CASES_A_CHUNK = 64


class _Joined:
    """An array over all cases. `parts` has those cases' own arrays that there are, by number."""

    def __init__(self, alignment: Alignment, column: Column, parts: dict[int, xr.Variable]) -> None:
        self._alignment, self._column, self._parts = alignment, column, parts
        self.shape = alignment.shape + column.shape
        self.ndim = len(self.shape)
        self.dtype = next(iter(parts.values())).dtype

    def _of_case(self, number: int, seeds: slice) -> Any:
        part, column = self._parts[number], self._column
        if "seed" in part.dims:
            return self._alignment.aligned(number, column, part[seeds].to_numpy())
        whole = self._alignment.aligned(number, column, part.to_numpy())
        return whole[seeds] if column.has_seeds else whole

    def chunk(self, block_info: Any) -> Any:
        """The one that Dask asks for. It has all of each dimension that follows the seed."""
        ends = block_info[None]["array-location"]
        outer = len(self._alignment.shape)
        numbers = self._alignment.numbers_in(tuple(slice(*each) for each in ends[:outer]))
        seeds = slice(*ends[outer]) if self._column.has_seeds else slice(None)
        found = np.full(block_info[None]["chunk-shape"], fill_value(self.dtype), self.dtype)
        for index, number in np.ndenumerate(numbers):
            if number in self._parts:
                values = self._of_case(int(number), seeds)
                found[*index, *map(slice, values.shape)] = values
        return found

    def lazy(self) -> Any:
        column, inner = self._column, list(self._column.shape)
        size = self.dtype.itemsize * math.prod(inner)
        if column.has_seeds:
            inner[0] = min(max(_CHUNK_BYTES * inner[0] // size, 1), inner[0])
        outer = self._alignment.block_shape(min(_CHUNK_BYTES / size, _MOST_CASES_A_CHUNK))
        chunks = dask.array.core.normalize_chunks((*outer, *inner), self.shape)
        meta = np.empty((0,) * self.ndim, self.dtype)
        name = f"cases-{uuid.uuid4().hex}"
        return dask.array.map_blocks(
            self.chunk, chunks=chunks, dtype=self.dtype, meta=meta, name=name
        )


def cases_as_dataset(
    alignment: Alignment, nodes: Sequence[xr.DataTree], attrs: Mapping[str, Any]
) -> xr.Dataset:
    """`nodes` are the cases' trees, in the alignment's order."""
    coordinates = alignment.coordinates()
    columns: dict[str, Column] = {}
    parts: dict[str, dict[int, xr.Variable]] = {}
    for number, node in enumerate(nodes):
        for group, child in node.children.items():
            for own_name, variable in child.variables.items():
                path = f"{group}/{own_name}"
                if own_name == "quantile":
                    coordinates["quantile"] = xr.Variable(
                        "quantile", variable.values, variable.attrs
                    )
                elif (name := variable_name(path)) and not is_a_copy(path):
                    if name not in columns:
                        columns[name] = alignment.column(number, path, variable.shape)
                    parts.setdefault(name, {})[number] = variable
    joined = {
        name: xr.Variable(
            alignment.dimensions + column.dimensions,
            _Joined(alignment, column, parts[name]).lazy(),
            {"long_name": column.meaning},
        )
        for name, column in sorted(columns.items())
    }
    return xr.Dataset(joined, coordinates, dict(attrs))


class _Lazy(BackendArray):
    def __init__(self, array: CaseArray) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._array.__getitem__)


def _tree(arrays: Mapping[str, CaseArray], attrs: dict[str, Any]) -> xr.DataTree:
    groups: dict[str, dict[str, xr.Variable]] = {}
    for path, array in sorted(arrays.items()):
        group, _, name = path.rpartition("/")
        dimensions, meaning = array.variable
        values: Any = indexing.LazilyIndexedArray(_Lazy(array))
        groups.setdefault(group, {})[name] = xr.Variable(dimensions, values, {"long_name": meaning})
    own = xr.Dataset(coords=groups.pop(""), attrs=attrs)
    children = {group: xr.DataTree(xr.Dataset(each)) for group, each in groups.items()}
    return xr.DataTree(own, children=children)


def grid_as_trees(
    cases: GridCases, names: Iterable[str], attrs: Mapping[str, Any]
) -> dict[str, xr.DataTree]:
    """`attrs` are those of the store's root."""
    made, found = json.loads(attrs["provenance"]), {}
    for name in names:
        entry = cases.entries[name]
        record = {"case": entry["case"], "numerics": made["numerics"], "versions": made["versions"]}
        own = entry["parameters"] | {"provenance": json.dumps(record)}
        found[name] = _tree(cases.arrays(name), own)
    return found
