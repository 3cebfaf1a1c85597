"""The state of learning, as named blocks. Engines, theory and stores share their order."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Arrays by their name, such as "Q", or by their path in a store, such as "runs/risk".
Arrays: TypeAlias = dict[str, Array]

# A run, or an ODE, has diverged once an entry of its state is larger than this, or is not a number.
DIVERGED = 1e8


@dataclass(frozen=True)
class Block:
    name: str
    dimensions: tuple[str, ...]
    meaning: str


Q = Block("Q", ("student", "student2"), "student-student overlaps Q")
M = Block("M", ("student", "teacher"), "student-teacher overlaps M")
SECOND_LAYER = Block("a", ("student",), "student's second layer a")

BLOCKS = (Q, M, SECOND_LAYER)
# With a spectrum, these can be kept too.
BAND_BLOCKS = (
    Block("Q_band", ("band", *Q.dimensions), "each band's student-student overlaps W_nᵀW_n/d"),
    Block("M_band", ("band", *M.dimensions), "each band's student-teacher overlaps W_nᵀW*_n/d"),
)
OVERLAPS = (Q.name, M.name)  # The blocks whose distance from the ODE is a run's error.


class Layout:
    """Where each block lies in a flat state. The blocks follow one another, each row by row."""

    def __init__(self, p: int, k: int, layered: bool, kept_bands: int = 0) -> None:
        sizes = {"student": p, "student2": p, "teacher": k, "band": kept_bands}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.offsets: dict[str, int] = {}
        self.size = 0
        for block in *BLOCKS, *BAND_BLOCKS:
            self.offsets[block.name] = self.size
            shape = tuple(sizes[dimension] for dimension in block.dimensions)
            if all(shape) and (layered or block is not SECOND_LAYER):
                self.shapes[block.name] = shape
                self.size += math.prod(shape)

    def largest_entry(self, flat: Array) -> Array:
        """Of each state. A band's own overlaps do not count, since they may be of any size."""
        return np.asarray(np.abs(flat[..., : self.offsets["Q_band"]]).max(axis=-1))

    def unpack(self, flat: Array) -> Arrays:
        """The blocks of the states along the last axis."""
        blocks = {}
        for name, shape in self.shapes.items():
            first = self.offsets[name]
            entries = flat[..., first : first + math.prod(shape)]
            blocks[name] = entries.reshape(*flat.shape[:-1], *shape)
        return blocks

    def pack(self, blocks: Arrays) -> Array:
        """The inverse of `unpack`."""
        parts = []
        for name, shape in self.shapes.items():
            leading = blocks[name].shape[: -len(shape)]
            parts.append(blocks[name].reshape(*leading, -1))
        return np.concatenate(parts, axis=-1)
