"""The state of learning, as named blocks. Engines, theory and stores share their order.

States whose students are of a few *kinds*, within which they are alike. Q is then small.

`kind` is each student's. `Q_own` is Q_jj for each kind, and `Q_between` is Q_jl for two different
students of each pair of kinds. All but `kind` may have leading axes, such as time.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Arrays by their name, such as "Q", or by their path in a store, such as "runs/risk".
Arrays: TypeAlias = dict[str, Array]

# A run, or an ODE, has diverged once an entry of its state reaches its limit, or is not a number.
# The first limit is for the overlaps and the second layer. A user's variable may have any unit.
DIVERGENCE_LIMIT, VARIABLE_DIVERGENCE_LIMIT = 1e8, 1e30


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


def divergence_limit(name: str) -> float:
    """Return the size from which an entry of this block or variable counts as diverged."""
    return (
        DIVERGENCE_LIMIT
        if any(block.name == name for block in BLOCKS)
        else VARIABLE_DIVERGENCE_LIMIT
    )


@dataclass(frozen=True)
class Layout:
    """Where each block lies in a flat state. The blocks follow one another, each row by row."""

    p: int
    k: int
    variables: tuple[tuple[str, tuple[int, ...]], ...] = ()  # Each one's name and shape.
    kept_bands: int = 0

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        p, k, bands = self.p, self.k, self.kept_bands
        of_bands = {"Q_band": (bands, p, p), "M_band": (bands, p, k)} if bands else {}
        return {"Q": (p, p), "M": (p, k), **dict(self.variables), **of_bands}

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = map(math.prod, self.shapes.values())
        return dict(zip(self.shapes, itertools.accumulate(sizes, initial=0), strict=False))

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def limited_parts(self) -> list[tuple[int, int, float]]:
        """The offset, the size and the divergence limit of the overlaps and of each variable. A
        band's own overlaps have no limit, since they may be of any size."""
        return [(0, self.p * (self.p + self.k), DIVERGENCE_LIMIT)] + [
            (self.offsets[name], math.prod(shape), divergence_limit(name))
            for name, shape in self.variables
        ]

    def has_diverged(self, flat: Array) -> Array:
        """Return whether each state along the last axis has diverged."""
        is_bounded = [
            np.abs(flat[..., first : first + size]).max(axis=-1) < limit
            for first, size, limit in self.limited_parts
        ]
        return np.asarray(~np.all(is_bounded, axis=0))

    def unpack(self, flat: Array) -> Arrays:
        """The blocks of the states along the last axis."""
        blocks = {}
        for name, shape in self.shapes.items():
            first = self.offsets[name]
            entries = flat[..., first : first + math.prod(shape)]
            blocks[name] = entries.reshape((*flat.shape[:-1], *shape))
        return blocks

    def pack(self, blocks: Arrays) -> Array:
        """The inverse of `unpack`."""
        parts = []
        for name, shape in self.shapes.items():
            leading = blocks[name].shape[: blocks[name].ndim - len(shape)]
            parts.append(blocks[name].reshape(*leading, -1))
        return np.concatenate(parts, axis=-1)


COMPACT_PARTS = ("Q_between", "Q_own", "kind")


def select_times(state: Arrays, index: int | slice | Array) -> Arrays:
    """Some of the first leading axis. Any state may be given."""
    return {name: x if name == "kind" else x[index] for name, x in state.items()}


def with_whole_Q(state: Arrays) -> Arrays:
    """The state with its whole Q. One that has it already is left as it is."""
    if "Q" in state:
        return state
    kind, own = state["kind"], np.arange(len(state["kind"]))
    Q = state["Q_between"].take(kind, axis=-1).take(kind, axis=-2)
    Q[..., own, own] = state["Q_own"][..., kind]
    return {"Q": Q} | {name: x for name, x in state.items() if name not in COMPACT_PARTS}


def distance_to_compact_Q(Q: Array, state: Arrays) -> Array:
    """The largest entry of |Q − the state's Q|, which is never written out."""
    kind, largest = state["kind"], np.zeros(Q.shape[:-2])
    for each in range(state["Q_own"].shape[-1]):
        rows = np.flatnonzero(kind == each)
        gaps = Q[..., rows, :]
        gaps -= state["Q_between"][..., each : each + 1, :].take(kind, axis=-1)
        gaps[..., np.arange(len(rows)), rows] = Q[..., rows, rows] - state["Q_own"][..., each, None]
        largest = np.maximum(largest, np.abs(gaps, out=gaps).max(axis=(-2, -1)))
    return largest
