"""Writing and reading a store of format 2, in which a whole study is one xarray Dataset.

A study has many *cases*, each one model, start and dimension. Format 1 has a Zarr group for each.
Here each variable is one Zarr array for all cases, whose first axes are the *swept keys*, the
settings that the study varies. `alignment` says where each case lies. Small cases share their
chunks, and are written a *tile* of neighbours at a time.

A hidden index lists each case's *inventory*: the paths, shapes and types of the arrays that it
would have in format 1. With that, `GridCases` gives any case those same arrays again. Some are
*copies*, as sgd/risk is of runs/risk, and are read from the original's variable. The Dataset has a
*record* for each time asked for, so `align` repeats a case's record if several fall on its step.
"""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.runs import description
from sgdlimit.storage import contents, provenance, variables
from sgdlimit.storage.alignment import Alignment, DataVariable, is_a_copy, variable_name
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.groups import FLOAT_BYTES, fill_value

if TYPE_CHECKING:  # Zarr is slow to import, and a study of format 1 does without it.
    import zarr

    from sgdlimit.storage.verified import VerifiedStore

FORMAT = 2
MAX_TILE_BYTES = 2**25  # For a tile's states, risks and distances, which are in memory at once.
MAX_CHUNK_BYTES = 2**23  # A case that has a tile to itself is cut along its seeds to this size.
_INDEX = ".cases.json"
_MAX_CACHED_BYTES = 2**28  # For the chunks that a reader keeps.

Inventory = tuple[tuple[str, tuple[int, ...], str], ...]


def storage_options(dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return the keywords with which `zarr.create_array` stores an array as format 1 does."""
    from zarr.codecs import ZstdCodec

    return {
        "dtype": dtype,
        "chunk_key_encoding": {"name": "default", "separator": "."},  # No folder for each axis.
        "compressors": ZstdCodec(level=1, checksum=True),
        "fill_value": fill_value(dtype),
    }


def _tile_shape(alignment: Alignment) -> tuple[int, ...]:
    """Return how many cases a tile has along each swept key, from a rough size of one case."""
    sizes, cases = alignment.sizes, alignment.cases
    # A state is the overlaps Q (student by student) and M (student by teacher).
    state_floats = sizes["student"] * (sizes["student"] + sizes["teacher"])
    if all(case.is_compact for case in cases):  # Q is stored only for each kind of alike students.
        state_floats = sizes["student_kind"] ** 2 + sizes["student"] * sizes["teacher"]
    if any(
        case.bands for case in cases
    ):  # Each set of coordinates with one variance has its own too.
        state_floats *= 1 + sizes["band"]
    # The models' variables and measures count as if every seed stored them, as it does a measure.
    entry_floats = sum(math.prod(x.values()) for x in alignment.entry_dimensions.values())
    odes = max(len(case.odes) for case in cases)
    keep = max(case.keep for case in cases)  # So many seeds store their states.
    solutions_per_ode = keep if any(case.has_random_start for case in cases) else 1
    states = keep + odes * solutions_per_ode
    # At each recorded time, every seed also has the distances of Q and M from each ODE.
    record_floats = sizes["seed"] * (entry_floats + 2 * odes) + states * state_floats
    return alignment.tile_shape(MAX_TILE_BYTES / (FLOAT_BYTES * sizes["record"] * record_floats))


class _Writer:
    """Writes the cases' arrays into the Dataset's variables, and makes each as it first appears."""

    def __init__(self, root: "zarr.Group", alignment: Alignment) -> None:
        self._root, self._alignment = root, alignment
        self.tile_shape = _tile_shape(alignment)
        self._shares_chunks = math.prod(self.tile_shape) > 1
        self._max_kept = max(1, *(case.keep for case in alignment.cases))
        self._arrays: dict[str, tuple[DataVariable, Any]] = {}
        self._tile_chunks: dict[str, Any] = {}  # Each variable's chunk for the present tile.
        self.quantiles: Array | None = None  # That coordinate, if any case has it.
        self.inventories: dict[int, Inventory] = {}  # By the case's number.

    def _create_array(self, name: str, number: int, piece: contents.Piece) -> None:
        variable = self._alignment.data_variable(number, piece.path, piece.shape)
        case_chunk = list(variable.shape)
        if variable.has_seeds and not piece.path.startswith("runs/"):
            case_chunk[0] = self._max_kept  # Only the group `runs` has a row for every seed.
        if variable.has_seeds and not self._shares_chunks:
            max_seeds = max(MAX_CHUNK_BYTES // (FLOAT_BYTES * math.prod(case_chunk[1:])), 1)
            case_chunk[0] = min(case_chunk[0], max_seeds)
        array = self._root.create_array(
            name,
            shape=self._alignment.shape + variable.shape,
            chunks=(*self.tile_shape, *case_chunk),
            dimension_names=self._alignment.dimensions + variable.dimensions,
            attributes={"long_name": variable.meaning},
            **storage_options(piece.values.dtype),
        )
        self._arrays[name] = variable, array

    def _add_piece(self, name: str, number: int, piece: contents.Piece) -> None:
        """Put a piece of a case in the named variable: on disk, or in its tile's shared chunk."""
        if name not in self._arrays:
            self._create_array(name, number, piece)
        variable, array = self._arrays[name]
        values = self._alignment.align(number, variable, np.asarray(piece.values))
        region = [slice(size) for size in values.shape]
        if variable.has_seeds:
            region[0] = slice(piece.first, piece.first + len(values))
        index = self._alignment.indices[number]
        if not self._shares_chunks:
            array[*index, *region] = values
            return
        if name not in self._tile_chunks:
            self._tile_chunks[name] = np.full(array.chunks, fill_value(values.dtype), values.dtype)
        index_in_tile = (i % size for i, size in zip(index, self.tile_shape, strict=True))
        self._tile_chunks[name][*index_in_tile, *region] = values

    def write_tile(self, tile: tuple[slice, ...], source: contents.Source) -> None:
        numbers = self._alignment.numbers_in(tile)
        for number in sorted(numbers[numbers >= 0].tolist()):
            inventory = {}
            for piece in contents.pieces(self._alignment.cases[number], source):
                inventory[piece.path] = piece.path, piece.shape, piece.values.dtype.str
                if piece.path.endswith("/quantile"):
                    self.quantiles = piece.values
                elif (name := variable_name(piece.path)) and not is_a_copy(piece.path):
                    self._add_piece(name, number, piece)
            self.inventories[number] = tuple(inventory.values())
        for name, chunk in self._tile_chunks.items():
            _, array = self._arrays[name]
            region = map(slice, chunk.shape[len(tile) :])
            array[*tile, *region] = chunk[*map(slice, numbers.shape), ...]
        self._tile_chunks = {}


def _index(alignment: Alignment, inventories: Mapping[int, Inventory]) -> dict[str, Any]:
    """Return the content of the hidden index. Each different inventory is listed only once."""
    distinct = dict.fromkeys(inventories.values())
    positions = {inventory: position for position, inventory in enumerate(distinct)}
    cases = {
        case.identity.name: {
            "parameters": description.parameters(case),
            "case": description.describe(case),
            "index": alignment.indices[number],
            # For each time that the case recorded, the first of the Dataset's records to hold it.
            "records": np.unique(alignment.records[number], return_index=True)[1].tolist(),
            "inventory": positions[inventories[number]],
        }
        for number, case in enumerate(alignment.cases)
    }
    return {"inventories": list(distinct), "cases": cases}


def write(
    path: Path, settings: Mapping[str, Any], alignment: Alignment, source: contents.Source
) -> None:
    """Write the store of the study with these settings, whose cases' results `source` gives."""
    import xarray as xr
    import zarr

    writer = _Writer(zarr.create_group(path, zarr_format=3), alignment)
    for tile in alignment.tiles(writer.tile_shape):
        writer.write_tile(tile, source)
    attributes = {"format_version": FORMAT, "provenance": provenance.study_json(settings)}
    coordinates = xr.Dataset(coords=alignment.coordinates(), attrs=attributes)
    if writer.quantiles is not None:
        coordinates = coordinates.merge(variables.dataset({"quantile": writer.quantiles}, {}))
    with warnings.catch_warnings():  # xarray wants this, though Zarr's standard has yet to add it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        coordinates.to_zarr(path, mode="a", consolidated=True, zarr_format=3)
    (path / _INDEX).write_text(json.dumps(_index(alignment, writer.inventories)), encoding="utf-8")


class GridCases:
    """A store of format 2, read case by case. `entries` has each case's part of the index."""

    def __init__(self, store: "VerifiedStore") -> None:
        import zarr

        try:
            index = json.loads(store.files.read(_INDEX) or b"")
        except ValueError:
            raise DamagedError(store.root / _INDEX) from None
        self.entries: dict[str, dict[str, Any]] = index["cases"]
        self._inventories = [
            [(path, tuple(shape), np.dtype(dtype)) for path, shape, dtype in inventory]
            for inventory in index["inventories"]
        ]
        self._root = zarr.open_group(store, mode="r", use_consolidated=False)
        self._zarr_arrays: dict[str, Any] = {}
        self._chunks: dict[tuple[str, tuple[int, ...]], Array] = {}

    def arrays(self, case_name: str) -> dict[str, "CaseArray"]:
        """Return the arrays that a case would have in format 1, by their paths. None is read."""
        entry = self.entries[case_name]
        inventory = self._inventories[entry["inventory"]]
        observables = entry["case"].get("observables") or {}
        names_and_axes = [(path.rpartition("/")[2], len(shape)) for path, shape, _ in inventory]
        # Making a model takes longer than reading a small case, so it is done only if needed.
        is_standard = all(
            name in observables or variables.is_standard(name, axis_count)
            for name, axis_count in names_and_axes
        )
        model = None if is_standard else description.described_model(entry["case"])
        described = (
            variables.describe(name, axis_count, model, observables)
            for name, axis_count in names_and_axes
        )
        return {
            path: CaseArray(self, entry, path, shape, dtype, variable)
            for (path, shape, dtype), variable in zip(inventory, described, strict=True)
        }

    def zarr_array(self, name: str) -> Any:
        """Return the named variable of the Dataset."""
        if name not in self._zarr_arrays:
            self._zarr_arrays[name] = self._root[name]
        return self._zarr_arrays[name]

    def read(self, name: str, index: list[int], region: list[Any]) -> Array:
        """Return a region of the named variable, in the case that has this index.

        A chunk that several cases share is kept, since its other cases are usually read next.
        """
        array = self.zarr_array(name)
        tile_shape = array.chunks[: len(index)]
        if math.prod(tile_shape) == 1:
            return np.array(array[*index, *region])
        tile = tuple(i // size for i, size in zip(index, tile_shape, strict=True))
        chunk = self._chunks.get((name, tile))
        if chunk is None:
            # A case that shares chunks lies in the first along each of its own axes.
            chunk = array.blocks[*tile, *[0] * (array.ndim - len(tile))]
            if sum(kept.nbytes for kept in list(self._chunks.values())) > _MAX_CACHED_BYTES:
                self._chunks = {}
            self._chunks[name, tile] = chunk
        index_in_tile = (i % size for i, size in zip(index, tile_shape, strict=True))
        return np.array(chunk[*index_in_tile, *region, ...])


class CaseArray:
    """One array of one case of a grid, without the Dataset's padding and repeated records.

    It takes whole numbers and slices as indices, and reads only the seeds that are asked for.
    """

    def __init__(
        self,
        cases: GridCases,
        entry: dict[str, Any],
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        variable: variables.Variable,
    ) -> None:
        self._cases, self._entry, self._path = cases, entry, path
        self.shape, self.dtype, self.variable = shape, dtype, variable
        self.ndim = len(shape)

    def _coordinate(self) -> Array:
        """Return the whole of an array that is a coordinate: seed, quantile, step or time."""
        name = self._path.rpartition("/")[2]
        if name == "seed":
            return np.arange(self.shape[0])
        if name == "quantile":
            return np.asarray(self._cases.zarr_array(name)[...])
        steps = np.array(self._entry["case"]["steps"])
        return steps if name == "step" else steps * self._entry["parameters"]["dt"]

    def _read(self, name: str, seeds: slice) -> Array:
        """Return these seeds' rows from the named variable, or all if the array has no seeds."""
        index = self._entry["index"]
        dimensions = self.variable.dimensions
        region: list[Any] = [
            slice(None) if dimension == "time" else slice(size)
            for dimension, size in zip(dimensions, self.shape, strict=True)
        ]
        if dimensions[:1] == ("seed",):
            region[0] = seeds
        stored_dimensions = self._cases.zarr_array(name).metadata.dimension_names or ()
        if "seed" in stored_dimensions and "seed" not in dimensions:
            region.insert(0, 0)  # In the Dataset, each seed has a copy of the case's one ODE.
        # A model's variable or measure may have more axes in other cases.
        region += [0] * (len(stored_dimensions) - len(index) - len(region))
        values = self._cases.read(name, index, region)
        if "time" in dimensions:
            values = values.take(self._entry["records"], axis=dimensions.index("time"))
        return values

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        name = variable_name(self._path)
        if name is None:
            return np.asarray(self._coordinate()[key])
        if self.variable.dimensions[:1] != ("seed",):
            return np.asarray(self._read(name, slice(None))[key])
        if not key or key[0] is Ellipsis:
            key = (slice(None), *key)
        seeds = range(self.shape[0])[key[0]]
        if isinstance(seeds, int):
            return np.asarray(self._read(name, slice(seeds, seeds + 1))[0, *key[1:]])
        rows = slice(seeds.start, seeds.stop, seeds.step)
        return np.asarray(self._read(name, rows)[:, *key[1:]])
