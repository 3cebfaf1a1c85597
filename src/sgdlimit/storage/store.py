"""Writing and opening a study's Zarr store, in either of its layouts.

A *case* is one model, start and dimension of the study. Format 1 has a group for each (`groups`),
and format 2 is one xarray Dataset over all (`grid`). docs/data.md gives both. A store has one
writer, and each of its files is checked as it is read.

Each function that writes takes the study's `settings`, which it records, and a `source` that gives
each case's ODEs and runs.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sgdlimit import checks
from sgdlimit.runs.case import Case
from sgdlimit.storage import checksums, grid, groups, publishing, selection, variables
from sgdlimit.storage.alignment import Alignment
from sgdlimit.storage.contents import Source
from sgdlimit.storage.files import DamagedError, checksum
from sgdlimit.storage.grid import GridCases

if TYPE_CHECKING:  # These are slow to import, and the jobs of a study of format 1 do without them.
    import xarray as xr
    from zarr.storage import MemoryStore

    from sgdlimit.storage.verified import VerifiedStore

NAME = publishing.STORE
_NEWEST_FORMAT = max(groups.FORMAT, grid.FORMAT)


def write_groups(
    path: Path, settings: Mapping[str, Any], cases: Sequence[Case], source: Source
) -> None:
    """Write a store of format 1, with its list of checksums."""
    sums = {}

    def write_file(key: str, data: bytes) -> None:
        file = path / key
        if file.name == "zarr.json":  # It is the first file in its folder.
            file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        sums[key] = checksum(data)

    groups.write(write_file, settings, cases, source)
    checksums.write_list(path, sums)


def write_grid(
    path: Path, settings: Mapping[str, Any], alignment: Alignment, source: Source
) -> None:
    """Write a store of format 2, with its list of checksums."""
    grid.write(path, settings, alignment, source)
    checksums.write(path)


def in_memory(settings: Mapping[str, Any], cases: Sequence[Case], source: Source) -> "MemoryStore":
    from zarr.buffer import cpu
    from zarr.storage import MemoryStore

    files: dict[str, bytes] = {}
    groups.write(files.__setitem__, settings, cases, source)
    return MemoryStore({key: cpu.Buffer.from_bytes(data) for key, data in files.items()})


class NewerFormatError(ValueError):
    """A store can be read only by a later version of sgdlimit."""


def check_format(attrs: Mapping[Any, Any], path: object) -> None:
    """Refuse a store whose root has these attributes, unless its format is one that we read."""
    version = attrs.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by sgdlimit: it has no format_version")
    if version > _NEWEST_FORMAT:
        raise NewerFormatError(
            f"{path} has format version {version}, and this sgdlimit reads up to {_NEWEST_FORMAT}: "
            "upgrade sgdlimit to open it"
        )


class StoredStudy:
    """A store on disk, opened by its own path or by its study's folder.

    `attrs` are the attributes of its root, and `files` checks each file as it is read.
    """

    def __init__(self, path: object) -> None:
        folder = checks.path("path", path)
        self.path = (folder if (folder / "zarr.json").exists() else folder / NAME).resolve()
        root = self.path / "zarr.json"
        if not root.exists():
            if self.path.is_dir():
                raise DamagedError(root)
            raise ValueError(f"{folder} is neither a finished study's folder nor its {NAME}")
        try:
            metadata = json.loads(root.read_bytes())
            self.attrs: dict[str, Any] = dict(metadata["attributes"])
        except (ValueError, KeyError, TypeError):
            raise DamagedError(root) from None
        self._nodes = checksums.consolidated_nodes(metadata)
        if any(node.get("zarr_format") != 3 for node in self._nodes.values()):
            raise DamagedError(root)  # We write none in Zarr 2, whose codecs can run pickled code.
        self.files = checksums.VerifiedFiles(self.path, metadata)
        self.files.read("zarr.json")  # This checks the root against its own checksum.
        check_format(self.attrs, path)

    @cached_property
    def store(self) -> "VerifiedStore":
        """What Zarr and xarray read it through."""
        from sgdlimit.storage.verified import VerifiedStore

        return VerifiedStore(self.files)

    @cached_property
    def _arrays_by_case(self) -> dict[str, dict[str, Any]]:
        """In format 1, the metadata of each case's arrays, by their paths in its group."""
        by_case: dict[str, dict[str, Any]] = {}
        for key, node in self._nodes.items():
            if node["node_type"] == "array":
                name, _, path = key.partition("/")
                by_case.setdefault(name, {})[path] = node
        return by_case

    @property
    def settings(self) -> dict[str, Any]:
        """The study that it was made from, as settings.json holds it."""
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
        """The names of its cases, in the study's order."""
        return list(self.grid_cases.entries if self.is_grid else json.loads(self.attrs["cases"]))

    def arrays(self, name: str) -> Any:
        """Return the named case's arrays by their paths. Each is read when it is indexed."""
        if self.is_grid:
            return self.grid_cases.arrays(name)
        if (self.path / checksums.NAME).exists():  # That list shows that `groups` wrote each file.
            return {
                path: groups.StoredArray(self.files, f"{name}/{path}", node)
                for path, node in self._arrays_by_case[name].items()
            }
        import zarr  # The store is from version 0.1, or a program such as xarray has saved it anew.

        return zarr.open_group(self.store, mode="r", path=name, use_consolidated=False)

    def grid(self) -> "xr.Dataset":
        """Return the Dataset of a store of format 2, as `views` would make it from format 1."""
        import xarray as xr

        dataset: xr.Dataset = xr.open_zarr(self.store).drop_encoding()
        del dataset.attrs["format_version"]  # A saved copy of the Dataset is not a store.
        coordinates = {}
        for name, coordinate in dataset.coords.variables.items():
            values = coordinate.to_numpy()
            if coordinate.dtype.kind in "TU":  # NumPy's two types of text. `views` has objects.
                values = values.astype(object)
            coordinates[name] = coordinate.dims, values, coordinate.attrs
        in_order = {name: dataset.variables[name] for name in sorted(dataset.data_vars, key=str)}
        return xr.Dataset(in_order, coordinates, dataset.attrs)

    def tree(self, wanted: Mapping[str, Any]) -> "xr.DataTree":
        """Return a tree with a child for each case whose parameters have the `wanted` values.

        With none wanted, that is every case. Arrays are read when they are used.
        """
        tree = self._grid_tree(wanted) if self.is_grid else self._groups_tree(wanted)
        for case in tree.children.values():
            case.attrs = variables.netcdf_attributes(case.attrs)
        return tree

    def _grid_tree(self, wanted: Mapping[str, Any]) -> "xr.DataTree":
        from sgdlimit.storage.views import grid_as_trees

        parameters = {name: entry["parameters"] for name, entry in self.grid_cases.entries.items()}
        attrs = self.attrs | {"cases": json.dumps(parameters)}
        names = selection.matching_cases(attrs, wanted)
        return subtree(attrs, grid_as_trees(self.grid_cases, names, attrs))

    def _groups_tree(self, wanted: Mapping[str, Any]) -> "xr.DataTree":
        import xarray as xr

        store: Any = self.store
        if not wanted:
            return xr.open_datatree(store, engine="zarr")
        cases = {
            name: xr.open_datatree(store, engine="zarr", group=name, consolidated=False)
            for name in selection.matching_cases(self.attrs, wanted)
        }
        return subtree(self.attrs, cases)


def subtree(attrs: Mapping[Any, Any], cases: dict[str, "xr.DataTree"]) -> "xr.DataTree":
    """Return the tree of the study whose root has these `attrs`, with only these of its cases."""
    import xarray as xr

    parameters = json.loads(attrs["cases"])
    listed = {"cases": json.dumps({name: parameters[name] for name in cases})}
    return xr.DataTree(xr.Dataset(attrs={**attrs, **listed}), children=cases)
