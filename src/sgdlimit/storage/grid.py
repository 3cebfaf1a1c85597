"""Writing format 2, in which the store is one Dataset. docs/data.md gives the format.

A store of format 2, read case by case. Each case then has the arrays that it has in format 1.
"""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from sgdlimit.problem.state import Array
from sgdlimit.runs import description
from sgdlimit.storage import contents, grid, provenance, variables
from sgdlimit.storage.alignment import Alignment, Column, is_a_copy, variable_name
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.groups import fill_value, storage_options
from sgdlimit.storage.verified import VerifiedStore

FORMAT = 2
INDEX = ".cases.json"  # What it takes to give each case its own arrays again.
_BLOCK_BYTES = 2**25
_CHUNK_BYTES = 2**23


def _block_shape(alignment: Alignment) -> tuple[int, ...]:
    """Cases that are small share their chunks. All of a block's variables are held at once."""
    sizes, cases = alignment.sizes, alignment.cases
    of_a_state = sizes["student"] * (sizes["student"] + sizes["teacher"])
    if all(case.is_compact for case in cases):
        of_a_state = sizes["student_kind"] ** 2 + sizes["student"] * sizes["teacher"]
    if any(case.bands for case in cases):
        of_a_state *= 1 + sizes["band"]
    odes = max(len(case.odes) for case in cases)
    keep = max(case.keep for case in cases)
    states = keep + odes * (keep if any(case.has_random_start for case in cases) else 1)
    of_a_record = sizes["seed"] * (1 + 2 * odes) + states * of_a_state
    return alignment.block_shape(_BLOCK_BYTES / (8 * sizes["record"] * of_a_record))


class _Writer:
    def __init__(self, root: zarr.Group, alignment: Alignment) -> None:
        self._root, self._alignment = root, alignment
        self.block_shape = _block_shape(alignment)
        self._shares_chunks = math.prod(self.block_shape) > 1
        self._most_kept = max(1, *(case.keep for case in alignment.cases))
        self._arrays: dict[str, tuple[Column, Any]] = {}
        self._held: dict[str, Any] = {}  # The present block's chunks.
        self.quantiles: Array | None = None
        # For each case: its arrays' paths, shapes and types.
        self.inventories: dict[int, tuple[tuple[str, tuple[int, ...], str], ...]] = {}

    def _create(self, name: str, number: int, piece: contents.Piece) -> None:
        column = self._alignment.column(number, piece.path, piece.shape)
        inner = list(column.shape)
        if column.has_seeds and not piece.path.startswith("runs/"):
            inner[0] = self._most_kept
        if column.has_seeds and not self._shares_chunks:
            inner[0] = min(inner[0], max(_CHUNK_BYTES // (8 * math.prod(inner[1:])), 1))
        array = self._root.create_array(
            name,
            shape=self._alignment.shape + column.shape,
            chunks=(*self.block_shape, *inner),
            dimension_names=self._alignment.dimensions + column.dimensions,
            attributes={"long_name": column.meaning},
            **storage_options(piece.values.dtype),
        )
        self._arrays[name] = column, array

    def _add(self, name: str, number: int, piece: contents.Piece) -> None:
        if name not in self._arrays:
            self._create(name, number, piece)
        column, array = self._arrays[name]
        values = self._alignment.aligned(number, column, np.asarray(piece.values))
        inside = [slice(size) for size in values.shape]
        if column.has_seeds:
            inside[0] = slice(piece.first, piece.first + len(values))
        index = self._alignment.indices[number]
        if not self._shares_chunks:
            array[*index, *inside] = values
            return
        if name not in self._held:
            self._held[name] = np.full(array.chunks, fill_value(values.dtype), values.dtype)
        in_block = (at % size for at, size in zip(index, self.block_shape, strict=True))
        self._held[name][*in_block, *inside] = values

    def write_block(self, block: tuple[slice, ...], source: contents.Source) -> None:
        numbers = self._alignment.numbers_in(block)
        for number in sorted(numbers[numbers >= 0].tolist()):
            inventory = {}
            for piece in contents.pieces(self._alignment.cases[number], source):
                inventory[piece.path] = piece.path, piece.shape, piece.values.dtype.str
                if piece.path.endswith("/quantile"):
                    self.quantiles = piece.values
                elif (name := variable_name(piece.path)) and not is_a_copy(piece.path):
                    self._add(name, number, piece)
            self.inventories[number] = tuple(inventory.values())
        for name, chunk in self._held.items():
            _, array = self._arrays[name]
            inner = map(slice, chunk.shape[len(block) :])
            array[*block, *inner] = chunk[*map(slice, numbers.shape), ...]
        self._held = {}


def _index(alignment: Alignment, writer: _Writer) -> dict[str, Any]:
    kinds = {each: number for number, each in enumerate(dict.fromkeys(writer.inventories.values()))}
    cases = {
        case.identity.name: {
            "parameters": description.parameters(case),
            "case": description.describe(case),
            "index": alignment.indices[number],
            "records": np.unique(alignment.records[number], return_index=True)[1].tolist(),
            "inventory": kinds[writer.inventories[number]],
        }
        for number, case in enumerate(alignment.cases)
    }
    return {"inventories": list(kinds), "cases": cases}


def write(
    path: Path, study: Mapping[str, Any], alignment: Alignment, source: contents.Source
) -> None:
    import xarray as xr

    writer = _Writer(zarr.create_group(path, zarr_format=3), alignment)
    for block in alignment.blocks(writer.block_shape):
        writer.write_block(block, source)
    attributes = {"format_version": FORMAT, "provenance": provenance.study_json(study)}
    coordinates = xr.Dataset(coords=alignment.coordinates(), attrs=attributes)
    if writer.quantiles is not None:
        coordinates = coordinates.merge(variables.dataset({"quantile": writer.quantiles}, {}))
    with warnings.catch_warnings():  # xarray wants this, though Zarr's standard has yet to add it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        coordinates.to_zarr(path, mode="a", consolidated=True, zarr_format=3)
    (path / INDEX).write_text(json.dumps(_index(alignment, writer)), encoding="utf-8")


_MOST_HELD_BYTES = 2**28


class GridCases:
    def __init__(self, store: VerifiedStore) -> None:
        try:
            index = json.loads(store.read(grid.INDEX) or b"")
        except ValueError:
            raise DamagedError(store.root / grid.INDEX) from None
        self.entries: dict[str, dict[str, Any]] = index["cases"]
        self._inventories = [
            {path: (tuple(shape), np.dtype(kind)) for path, shape, kind in each}
            for each in index["inventories"]
        ]
        self._root = zarr.open_group(store, mode="r", use_consolidated=False)
        self._arrays: dict[str, Any] = {}
        self._chunks: dict[tuple[str, tuple[int, ...]], Array] = {}

    def arrays(self, case: str) -> dict[str, "CaseArray"]:
        """By their paths."""
        entry = self.entries[case]
        inventory = self._inventories[entry["inventory"]].items()
        return {path: CaseArray(self, entry, path, *form) for path, form in inventory}

    def array(self, name: str) -> Any:
        if name not in self._arrays:
            self._arrays[name] = self._root[name]
        return self._arrays[name]

    def at(self, name: str, index: list[int]) -> Any:
        """A variable at one case, if the case shares its chunk. The latest chunks are held."""
        array = self.array(name)
        shape = array.chunks[: len(index)]
        if math.prod(shape) == 1:
            return None
        block = tuple(at // size for at, size in zip(index, shape, strict=True))
        chunk = self._chunks.get((name, block))
        if chunk is None:
            chunk = array.blocks[*block, *[0] * (array.ndim - len(block))]
            if sum(each.nbytes for each in list(self._chunks.values())) > _MOST_HELD_BYTES:
                self._chunks = {}
            self._chunks[name, block] = chunk
        return chunk[*(at % size for at, size in zip(index, shape, strict=True)), ...]


class CaseArray:
    """It takes whole numbers and slices as indices, and reads only the seeds that are asked for."""

    def __init__(
        self,
        cases: GridCases,
        entry: dict[str, Any],
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._cases, self._entry, self._path = cases, entry, path
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    @property
    def variable(self) -> variables.Variable:
        name, case = self._path.rpartition("/")[2], self._entry["case"]
        model = None
        if {"equations", "measures"} & set(case["model"]):
            model = description.described_model(case)
        return variables.describe(name, self.ndim, model, case.get("observables"))

    def _coordinate(self) -> Array:
        name = self._path.rpartition("/")[2]
        if name == "seed":
            return np.arange(self.shape[0])
        if name == "quantile":
            return np.asarray(self._cases.array(name)[...])
        steps = np.array(self._entry["case"]["steps"])
        return steps if name == "step" else steps * self._entry["parameters"]["dt"]

    def _rows(self, name: str, rows: slice) -> Array:
        """These of its first axis if that is the seed, and otherwise all of it."""
        index, dimensions = self._entry["index"], self.variable.dimensions
        array = self._cases.array(name)
        inside: list[Any] = [
            slice(None) if dimension == "time" else slice(size)
            for dimension, size in zip(dimensions, self.shape, strict=True)
        ]
        if dimensions[:1] == ("seed",):
            inside[0] = rows
        if array.ndim > len(index) + self.ndim:  # Each of its seeds has a copy of the one ODE.
            inside.insert(0, 0)
        held = self._cases.at(name, index)
        values = np.array(array[*index, *inside] if held is None else held[*inside, ...])
        if "time" in dimensions:
            values = values.take(self._entry["records"], axis=dimensions.index("time"))
        return values

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        name = variable_name(self._path)
        if name is None:
            return np.asarray(self._coordinate()[key])
        if self.variable.dimensions[:1] != ("seed",):
            return np.asarray(self._rows(name, slice(None))[key])
        if not key or key[0] is Ellipsis:
            key = (slice(None), *key)
        seeds = range(self.shape[0])[key[0]]
        if isinstance(seeds, int):
            return np.asarray(self._rows(name, slice(seeds, seeds + 1))[0, *key[1:]])
        rows = slice(seeds.start, seeds.stop, seeds.step)
        return np.asarray(self._rows(name, rows)[:, *key[1:]])
