"""The state of learning, as named *blocks*, whose order the engines, the theory and stores share.

There are p students and k teachers. The blocks Q (p × p) and M (p × k) are the *overlaps*: the
inner products of the weights over d, among the students and with the teachers. Then come the
*variables*, which steps change beside the weights, such as the second layer a. With a spectrum, a
state may also hold the overlaps within each *band* of coordinates that share an eigenvalue.

A wide network's students are often of a few *kinds*, within which they are alike. A *compact* state
then holds three small arrays in place of Q: `kind`, which is each student's; `Q_own`, which is Q_jj
for each kind; and `Q_between`, which is Q_jl for two different students of each pair of kinds. All
but `kind` may have leading axes, such as time.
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
DIVERGENCE_LIMIT = 1e8
VARIABLE_DIVERGENCE_LIMIT = 1e30


@dataclass(frozen=True)
class Block:
    """A named array of the state, with its dimensions and its description in results."""

    name: str
    dimensions: tuple[str, ...]
    meaning: str


Q = Block("Q", ("student", "student2"), "student-student overlaps Q")
M = Block("M", ("student", "teacher"), "student-teacher overlaps M")
SECOND_LAYER = Block("a", ("student",), "student's second layer a")

BLOCKS = (Q, M, SECOND_LAYER)
# With a spectrum, results can also keep these. W_n is the weights on band n.
BAND_BLOCKS = (
    Block("Q_band", ("band", *Q.dimensions), "each band's student-student overlaps W_nᵀW_n/d"),
    Block("M_band", ("band", *M.dimensions), "each band's student-teacher overlaps W_nᵀW*_n/d"),
)
OVERLAPS = (Q.name, M.name)  # The blocks whose distance from the ODE is a run's error.
COMPACT_PARTS = ("Q_between", "Q_own", "kind")  # What a compact state has in place of Q.


def divergence_limit(name: str) -> float:
    """Return the size from which an entry of Q, M or a variable counts as diverged."""
    is_built_in = any(block.name == name for block in BLOCKS)
    return DIVERGENCE_LIMIT if is_built_in else VARIABLE_DIVERGENCE_LIMIT


@dataclass(frozen=True)
class Layout:
    """Where each block lies in a flat state. The blocks follow one another, each row by row."""

    p: int
    k: int
    variables: tuple[tuple[str, tuple[int, ...]], ...] = ()  # The name and the shape of each.
    kept_bands: int = 0  # The number of bands, if the state holds their overlaps.

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each block, in the order of the flat state."""
        p, k, bands = self.p, self.k, self.kept_bands
        band_shapes = {"Q_band": (bands, p, p), "M_band": (bands, p, k)} if bands else {}
        return {"Q": (p, p), "M": (p, k), **dict(self.variables), **band_shapes}

    @cached_property
    def offsets(self) -> dict[str, int]:
        """The index of each block's first entry in the flat state."""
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
        if np.abs(flat).max(initial=0) < min(limit for _, _, limit in self.limited_parts):
            return np.zeros(flat.shape[:-1], bool)  # This is far quicker for many short states.
        is_bounded = [  # A NaN fails the comparison, and so counts as diverged.
            np.abs(flat[..., first : first + size]).max(axis=-1) < limit
            for first, size, limit in self.limited_parts
        ]
        return np.asarray(~np.all(is_bounded, axis=0))

    def unpack(self, flat: Array) -> Arrays:
        """Split flat states, which lie along the last axis, into their blocks."""
        blocks = {}
        for name, shape in self.shapes.items():
            first = self.offsets[name]
            entries = flat[..., first : first + math.prod(shape)]
            blocks[name] = entries.reshape((*flat.shape[:-1], *shape))
        return blocks

    def pack(self, blocks: Arrays) -> Array:
        """Join blocks into flat states along a last axis. This is the inverse of `unpack`."""
        parts = []
        for name, shape in self.shapes.items():
            leading = blocks[name].shape[: blocks[name].ndim - len(shape)]
            parts.append(blocks[name].reshape(*leading, -1))
        return np.concatenate(parts, axis=-1)


def select_times(states: Arrays, index: int | slice | Array) -> Arrays:
    """Return the states at this index of their first axis. They may be compact or not."""
    return {name: block if name == "kind" else block[index] for name, block in states.items()}


def with_whole_Q(state: Arrays) -> Arrays:
    """Return a compact state with its p × p matrix Q written out, and any other state as it is."""
    if "Q" in state:
        return state
    kind = state["kind"]
    students = np.arange(len(kind))
    Q = state["Q_between"].take(kind, axis=-1).take(kind, axis=-2)
    Q[..., students, students] = state["Q_own"][..., kind]
    return {"Q": Q} | {name: block for name, block in state.items() if name not in COMPACT_PARTS}


def distance_to_compact_Q(Q: Array, state: Arrays) -> Array:
    """Return the largest entry of |Q − a compact state's Q|, for each matrix along Q's leading
    axes. One kind's rows are compared at a time, so the compact Q is never written out."""
    kinds = state["kind"]
    largest = np.zeros(Q.shape[:-2])
    for kind in range(state["Q_own"].shape[-1]):
        rows = np.flatnonzero(kinds == kind)
        gaps = Q[..., rows, :]  # This is a copy, so Q is left alone.
        gaps -= state["Q_between"][..., kind : kind + 1, :].take(kinds, axis=-1)
        gaps[..., np.arange(len(rows)), rows] = Q[..., rows, rows] - state["Q_own"][..., kind, None]
        largest = np.maximum(largest, np.abs(gaps, out=gaps).max(axis=(-2, -1)))
    return largest
