"""Showing a store in the layout that it was not written in, with no array read until it is used.

A study's store holds its *cases*, each one model, start and dimension. It has either a tree of Zarr
groups for each case (format 1), or is a *grid*: one Dataset whose first dimensions are the settings
that the study varies. `grid_as_trees` gives each case of a grid its own tree, for `sl.load`.
`cases_as_dataset` joins trees into one Dataset of Dask arrays, for `sl.dataset`. An `Alignment`
numbers the cases, and says where each lies in that Dataset.
"""

import json
import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # xarray's guide to writing a backend describes this.

from sgdlimit.storage.alignment import Alignment, DataVariable, is_a_copy, variable_name
from sgdlimit.storage.grid import CaseArray, GridCases
from sgdlimit.storage.groups import fill_value

MAX_CHUNK_BYTES = 2**25  # For the Dask arrays.
_MAX_CASES_PER_CHUNK = 64


class _JoinedArray:
    """One variable over all cases, from the arrays of those that have it, by the cases' numbers."""

    def __init__(
        self, alignment: Alignment, variable: DataVariable, case_arrays: dict[int, xr.Variable]
    ) -> None:
        self._alignment, self._variable, self._case_arrays = alignment, variable, case_arrays
        self.shape = alignment.shape + variable.shape
        self.ndim = len(self.shape)
        self.dtype = next(iter(case_arrays.values())).dtype

    def _read_case(self, number: int, seeds: slice) -> Any:
        """Return these seeds' rows of the numbered case, with the variable's dimensions. `align`
        gives a record for each time asked for, and may repeat a shared ODE for each seed."""
        array = self._case_arrays[number]
        variable = self._variable
        if "seed" in array.dims:
            return self._alignment.align(number, variable, array[seeds].to_numpy())
        whole = self._alignment.align(number, variable, array.to_numpy())
        return whole[seeds] if variable.has_seeds else whole

    def _read_chunk(self, block_info: Any) -> Any:
        """Return the chunk that Dask asks for, which is whole in each dimension after the seed."""
        wanted = block_info[None]  # Under None, Dask describes the chunk that is to be returned.
        region = [slice(first, stop) for first, stop in wanted["array-location"]]
        seed_axis = len(self._alignment.shape)  # The axes before it pick the case.
        numbers = self._alignment.numbers_in(tuple(region[:seed_axis]))
        seeds = region[seed_axis] if self._variable.has_seeds else slice(None)
        chunk = np.full(wanted["chunk-shape"], fill_value(self.dtype), self.dtype)
        for index, number in np.ndenumerate(numbers):
            if number in self._case_arrays:
                values = self._read_case(int(number), seeds)
                chunk[*index, *map(slice, values.shape)] = values
        return chunk

    def to_dask(self) -> Any:
        """Return a Dask array, in which a chunk has several small cases or some seeds of one."""
        import dask.array  # It is slow to import, and `grid_as_trees` does not need it.

        case_chunk = list(self._variable.shape)
        case_bytes = self.dtype.itemsize * math.prod(case_chunk)
        if self._variable.has_seeds:
            seeds = case_chunk[0]
            case_chunk[0] = min(max(MAX_CHUNK_BYTES * seeds // case_bytes, 1), seeds)
        tile = self._alignment.tile_shape(min(MAX_CHUNK_BYTES / case_bytes, _MAX_CASES_PER_CHUNK))
        chunks = dask.array.core.normalize_chunks((*tile, *case_chunk), self.shape)
        # Without these two, Dask would make a trial call to learn the type, and hash this object.
        meta = np.empty((0,) * self.ndim, self.dtype)
        name = f"cases-{uuid.uuid4().hex}"
        return dask.array.map_blocks(
            self._read_chunk, chunks=chunks, dtype=self.dtype, meta=meta, name=name
        )


def cases_as_dataset(
    alignment: Alignment, trees: Sequence[xr.DataTree], attrs: Mapping[str, Any]
) -> xr.Dataset:
    """Return one Dataset with these attributes, from a tree for each of the alignment's cases."""
    coordinates = alignment.coordinates()
    variables: dict[str, DataVariable] = {}
    case_arrays: dict[str, dict[int, xr.Variable]] = {}
    for number, tree in enumerate(trees):
        for group, child in tree.children.items():
            for name_in_group, array in child.variables.items():
                path = f"{group}/{name_in_group}"
                if name_in_group == "quantile":
                    coordinates["quantile"] = xr.Variable("quantile", array.values, array.attrs)
                # Coordinates have no name, and a copy, such as sgd/risk, repeats another array.
                elif (name := variable_name(path)) and not is_a_copy(path):
                    if name not in variables:
                        variables[name] = alignment.data_variable(number, path, array.shape)
                    case_arrays.setdefault(name, {})[number] = array
    joined = {
        name: xr.Variable(
            alignment.dimensions + variable.dimensions,
            _JoinedArray(alignment, variable, case_arrays[name]).to_dask(),
            {"long_name": variable.meaning},
        )
        for name, variable in sorted(variables.items())
    }
    return xr.Dataset(joined, coordinates, dict(attrs))


class _CaseBackendArray(BackendArray):
    """A `CaseArray` in the form that xarray can index lazily."""

    def __init__(self, array: CaseArray) -> None:
        self._array = array
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._array.__getitem__)


def _case_tree(arrays: Mapping[str, CaseArray], attrs: dict[str, Any]) -> xr.DataTree:
    """Return a case's tree, from its arrays by their paths. Those in no group are coordinates."""
    groups: dict[str, dict[str, xr.Variable]] = {}
    for path, array in sorted(arrays.items()):
        group, _, name = path.rpartition("/")
        dimensions, meaning = array.variable
        values: Any = indexing.LazilyIndexedArray(_CaseBackendArray(array))
        groups.setdefault(group, {})[name] = xr.Variable(dimensions, values, {"long_name": meaning})
    root = xr.Dataset(coords=groups.pop(""), attrs=attrs)
    children = {group: xr.DataTree(xr.Dataset(members)) for group, members in groups.items()}
    return xr.DataTree(root, children=children)


def grid_as_trees(
    cases: GridCases, names: Iterable[str], root_attrs: Mapping[str, Any]
) -> dict[str, xr.DataTree]:
    """Return a tree for each of the named cases of a grid, as format 1 would have stored it."""
    study_record = json.loads(root_attrs["provenance"])
    trees = {}
    made_with = {key: study_record[key] for key in ("numerics", "versions")}
    for name in names:
        entry = cases.entries[name]
        provenance = json.dumps({"case": entry["case"]} | made_with)
        attrs = entry["parameters"] | {"provenance": provenance}
        trees[name] = _case_tree(cases.arrays(name), attrs)
    return trees
