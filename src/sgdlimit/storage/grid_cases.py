"""A store of format 2, read case by case. Each case then has the arrays that it has in format 1."""

import json
import math
from typing import Any

import numpy as np
import zarr

from sgdlimit.problem.state import Array
from sgdlimit.runs import description
from sgdlimit.storage import grid, variables
from sgdlimit.storage.alignment import variable_name
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.verified import VerifiedStore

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
