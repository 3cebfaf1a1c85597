"""A study's Zarr store, in either layout. It has one writer. docs/data.md gives the formats."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zarr
from zarr.buffer import cpu
from zarr.storage import MemoryStore

from sgdlimit import checks
from sgdlimit.runs.case import Case
from sgdlimit.storage import checksums, grid, groups, publishing, selection, variables
from sgdlimit.storage.alignment import Alignment
from sgdlimit.storage.contents import Source
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.grid import GridCases
from sgdlimit.storage.verified import VerifiedStore

if TYPE_CHECKING:
    import xarray as xr

FORMAT = max(groups.FORMAT, grid.FORMAT)
NAME = publishing.STORE


def write_groups(
    path: Path, study: Mapping[str, Any], cases: Sequence[Case], source: Source
) -> None:
    def put(key: str, data: bytes) -> None:
        file = path / key
        if file.name == "zarr.json":  # It is the first file in its folder.
            file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)

    groups.write(put, study, cases, source)
    checksums.write(path)


def write_grid(path: Path, study: Mapping[str, Any], alignment: Alignment, source: Source) -> None:
    grid.write(path, study, alignment, source)
    checksums.write(path)


def in_memory(study: Mapping[str, Any], cases: Sequence[Case], source: Source) -> MemoryStore:
    written: dict[str, bytes] = {}
    groups.write(written.__setitem__, study, cases, source)
    return MemoryStore({key: cpu.Buffer.from_bytes(data) for key, data in written.items()})


class NewerFormatError(ValueError):
    """A store that only a later version of sgdlimit can read."""


def check_format(attrs: Mapping[Any, Any], path: object) -> None:
    version = attrs.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by sgdlimit: it has no format_version")
    if version > FORMAT:
        raise NewerFormatError(
            f"{path} has format version {version}, and this sgdlimit reads up to {FORMAT}: "
            "upgrade sgdlimit to open it"
        )


class StoredStudy:
    """A store on disk, from its own path or its study's folder."""

    def __init__(self, path: object) -> None:
        given = checks.path("path", path)
        self.path = (given if (given / "zarr.json").exists() else given / NAME).resolve()
        root = self.path / "zarr.json"
        if not root.exists():
            if self.path.is_dir():
                raise DamagedError(root)
            raise ValueError(f"{given} is neither a finished study's folder nor its {NAME}")
        try:
            metadata = json.loads(root.read_bytes())
            self.attrs: dict[str, Any] = dict(metadata["attributes"])
        except (ValueError, KeyError, TypeError):
            raise DamagedError(root) from None
        nodes = (metadata.get("consolidated_metadata") or {}).get("metadata") or {}
        if any(node.get("zarr_format") != 3 for node in nodes.values()):
            raise DamagedError(root)  # Zarr 2 has a codec that runs pickled code.
        self.store = VerifiedStore(self.path, checksums.expectation(self.path, metadata))
        self.store.read("zarr.json")
        check_format(self.attrs, path)

    @property
    def settings(self) -> dict[str, Any]:
        """What it was made from, as settings.json holds it."""
        try:
            record = json.loads(self.attrs["provenance"])
            return {"numerics": record["numerics"], "study": record["study"]}
        except (ValueError, KeyError, TypeError):
            raise DamagedError(self.path / "zarr.json") from None

    @property
    def is_grid(self) -> bool:
        return bool(self.attrs["format_version"] == grid.FORMAT)

    @cached_property
    def grid_cases(self) -> GridCases:
        return GridCases(self.store)

    @property
    def names(self) -> list[str]:
        """Those of its cases."""
        return list(self.grid_cases.entries if self.is_grid else json.loads(self.attrs["cases"]))

    def arrays(self, name: str) -> Any:
        """A case's, by their paths."""
        if self.is_grid:
            return self.grid_cases.arrays(name)
        return zarr.open_group(self.store, mode="r", path=name, use_consolidated=False)

    def grid(self) -> "xr.Dataset":
        import xarray as xr

        found: xr.Dataset = xr.open_zarr(self.store).drop_encoding()
        del found.attrs["format_version"]  # A copy of it is not a store.
        coordinates = {}
        for name, variable in found.coords.variables.items():
            is_text = variable.dtype.kind in "TU"
            values = variable.to_numpy()
            coordinates[name] = (
                variable.dims,
                values.astype(object) if is_text else values,
                variable.attrs,
            )
        in_order = {name: found.variables[name] for name in sorted(found.data_vars, key=str)}
        return xr.Dataset(in_order, coordinates, found.attrs)

    def tree(self, wanted: Mapping[str, Any]) -> "xr.DataTree":
        """All of it, or only the cases with the `wanted` values. Arrays are read when used."""
        found = self._tree(wanted)
        for case in found.children.values():
            case.attrs = variables.netcdf_attributes(case.attrs)
        return found

    def _tree(self, wanted: Mapping[str, Any]) -> "xr.DataTree":
        import xarray as xr

        from sgdlimit.storage.views import grid_as_trees

        if self.is_grid:
            index = {name: each["parameters"] for name, each in self.grid_cases.entries.items()}
            attrs = self.attrs | {"cases": json.dumps(index)}
            return subtree(
                attrs,
                grid_as_trees(self.grid_cases, selection.matching_cases(attrs, wanted), attrs),
            )
        store: Any = self.store
        if not wanted:
            return xr.open_datatree(store, engine="zarr")
        cases = {
            name: xr.open_datatree(store, engine="zarr", group=name, consolidated=False)
            for name in selection.matching_cases(self.attrs, wanted)
        }
        return subtree(self.attrs, cases)


def subtree(attrs: Mapping[Any, Any], nodes: dict[str, "xr.DataTree"]) -> "xr.DataTree":
    """A study with the root's `attrs`, and only these of its cases."""
    import xarray as xr

    index = json.loads(attrs["cases"])
    listed = {"cases": json.dumps({name: index[name] for name in nodes})}
    return xr.DataTree(xr.Dataset(attrs={**attrs, **listed}), children=nodes)
