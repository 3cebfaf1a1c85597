"""The ODE's state: the entries of the blocks that a start's symmetry leaves distinct."""

from collections.abc import Callable

import numpy as np

from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.symmetry import Reduction, alike


class Entries:
    """The blocks keep their order. With no symmetry, the entries are the lower triangle of Q, then
    M, each row by row, and then any a."""

    def __init__(self, start: Arrays, symmetric: bool, divisor: Callable[[int], float]) -> None:
        p, k = start["M"].shape
        classes = [[j] for j in range(p)]
        if symmetric:
            classes = alike(start["Q"], start["M"], start.get("a"))
        self.reduction = reduction = Reduction(classes, start["Q"], k, divisor)
        kept = reduction.students
        distinct = np.zeros((len(kept), len(kept)), bool)
        distinct[reduction.sources(kept)] = True
        # Among the kept students: those that have an entry of Q, and those with a row of M and a.
        self.pairs = np.argwhere(distinct)
        self.rows = np.unique(reduction.rows(kept))

        # Where each distinct entry is in the state.
        self.overlap_count = len(self.pairs) + len(self.rows) * k
        self._Q_at = np.zeros((len(kept), len(kept)), int)
        self._Q_at[distinct] = np.arange(len(self.pairs))
        self._M_at = np.zeros((len(kept), k), int)
        self._M_at[self.rows] = np.arange(len(self.pairs), self.overlap_count).reshape(-1, k)
        self._a_at = np.zeros(len(kept), int)
        self._a_at[self.rows] = self.overlap_count + np.arange(len(self.rows))

        self._p, self.layered = p, "a" in start
        self._of_kept = self._places(kept)
        self.start = self.of_whole(start)

    def _places(self, students: Array) -> dict[str, Array]:
        rows = self.reduction.rows(students)
        places = {"Q": self._Q_at[self.reduction.sources(students)], "M": self._M_at[rows]}
        if self.layered:
            places["a"] = self._a_at[rows]
        return places

    def pack(self, Q_at_pairs: Array, M: Array, a: Array | None) -> Array:
        """A state, from Q's entry for each of `pairs`, and the kept students' M and a.

        Any further axes of these follow the state's.
        """
        further_axes = Q_at_pairs.shape[1:]
        parts = [Q_at_pairs, M[self.rows].reshape(-1, *further_axes)]
        if a is not None:
            parts.append(a[self.rows])
        return np.concatenate(parts)

    def of_kept_students(self, state: Array) -> Arrays:
        return {name: state[places] for name, places in self._of_kept.items()}

    def second_layer(self, state: Array) -> Array | None:
        """Of the kept students."""
        return state[self._of_kept["a"]] if self.layered else None

    def of_whole(self, blocks: Arrays) -> Array:
        """The state, from the whole blocks."""
        kept = self.reduction.students
        first, second = kept[self.pairs.T]
        layer = blocks["a"][kept] if self.layered else None
        return self.pack(blocks["Q"][first, second], blocks["M"][kept], layer)

    def unpack(self, states: Array) -> Arrays:
        """The whole blocks, from states along the last axis."""
        everyone = self._places(np.arange(self._p))
        return {name: states[..., places] for name, places in everyone.items()}
