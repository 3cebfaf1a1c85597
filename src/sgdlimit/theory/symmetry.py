"""Students that a start treats alike stay alike under the ODE, so a few can stand for them all."""

import numpy as np

from sgdlimit.model import Array

# The drift couples at most four students: the two of an entry, and the two of a term of E².
_ENOUGH = 4


def _classes(Q: Array, M: Array) -> list[list[int]]:
    """Sets of students that can be swapped with no change to Q or M, by exact comparison."""
    classes: dict[bytes, list[list[int]]] = {}
    for j in range(len(Q)):
        candidates = classes.setdefault(Q[j, j].tobytes() + M[j].tobytes(), [])
        for members in candidates:
            differ = Q[j] != Q[members[0]]
            differ[[j, members[0]]] = False
            if not differ.any():
                members.append(j)
                break
        else:
            candidates.append([j])
    return [members for candidates in classes.values() for members in candidates]


class Reduction:
    """The students that stand for the rest, with the weights that make sums over them exact.

    Of a class of n > 4, the first two stand for themselves, and the next two for the other n-2.
    Only the drift of the first two is then right, and every other entry is a copy of one of theirs.
    """

    def __init__(self, Q: Array, M: Array, symmetric: bool) -> None:
        p = len(Q)
        students: list[int] = []
        count: list[float] = []
        blocks = []
        # For each student: where its twin is among `students`, and where another of its class is.
        self._twin, self._other = np.empty(p, int), np.empty(p, int)
        for members in _classes(Q, M) if symmetric else [[j] for j in range(p)]:
            at = len(students)
            if len(members) > _ENOUGH:
                self._twin[members], self._other[members] = at, at + 1
                students += members[:_ENOUGH]
                count += [1, 1, len(members) / 2 - 1, len(members) / 2 - 1]
                blocks.append((slice(at + 2, at + 4), len(members) - 2))
            else:
                for place, member in enumerate(members, at):
                    self._twin[member] = self._other[member] = place
                students += members
                count += [1] * len(members)
        self.students = np.array(students)
        # The residual is Σ_a weight_a σ(λ_a), and its square Σ_ab pair_weight_ab σ(λ_a) σ(λ_b).
        self.weight = np.r_[np.divide(count, -p), np.full(M.shape[1], 1 / M.shape[1])]
        self.pair_weight = np.outer(self.weight, self.weight)
        for block, n in blocks:
            self.pair_weight[block, block] = np.where(np.eye(2), n, n * (n - 1)) / (2 * p * p)

    def sources(self, students: Array) -> tuple[Array, Array]:
        """For each entry of Q among these students, the row and column that hold its value."""
        twin = self._twin[students]
        row, column = np.broadcast_arrays(twin[:, None], twin)
        alike = (row == column) & (students[:, None] != students)
        column = np.where(alike, self._other[students], column)
        return np.maximum(row, column), np.minimum(row, column)

    def rows(self, students: Array) -> Array:
        """For each of these students, the row of M that holds its values."""
        found: Array = self._twin[students]
        return found
