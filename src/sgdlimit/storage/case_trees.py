"""A case of a grid as a tree, whose arrays are read when they are used."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # xarray's guide to writing a backend describes this.

from sgdlimit.storage.grid_cases import CaseArray, GridCases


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


def trees(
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
