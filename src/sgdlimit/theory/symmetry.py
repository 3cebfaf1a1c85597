"""Students that a start treats alike stay alike under the ODE, so a few can stand for them all."""

from typing import Self

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays

# The drift couples at most four students: the two of an entry, and the two of a term of E².
_ENOUGH = 4


def alike(Q: Array, M: Array, variables: Arrays) -> list[list[int]]:
    """Sets of students that can be swapped with no change to the state, by exact comparison.

    Q and M have a first axis for the bands.
    """
    own_entries = np.column_stack([Q.diagonal(axis1=1, axis2=2).T, *M, *variables.values()])
    classes: dict[bytes, list[list[int]]] = {}
    for j in range(len(own_entries)):
        candidates = classes.setdefault(own_entries[j].tobytes(), [])
        for members in candidates:
            differ = (Q[:, j] != Q[:, members[0]]).any(axis=0)
            differ[[j, members[0]]] = False
            if not differ.any():
                members.append(j)
                break
        else:
            candidates.append([j])
    return [members for candidates in classes.values() for members in candidates]


class Reduction:
    """The students that stand for the rest, with the counts that make sums over them exact.

    One stands for a class of identical students. Of another class of n > 4, the first two stand for
    themselves, and the next two for the other n-2. In any class, every entry is a copy of one of
    the first two's, so neither rounding nor sampling can break the symmetry.
    """

    def __init__(self, classes: list[list[int]], Q: Array, k: int) -> None:
        p = sum(len(members) for members in classes)
        students: list[int] = []
        counts: list[float] = []  # How many students each stands for.
        crowds = []  # The places of each pair that stands for many, and how many those are.
        # For each student: where its twin is among `students`, and where another of its class is.
        twins, others = [0] * p, [0] * p
        for members in classes:
            at = len(students)
            first, last = members[0], members[-1]
            are_identical = first == last or (Q[:, first, last] == Q[:, first, first]).all()
            for j in members:
                twins[j], others[j] = at, at if are_identical else at + 1
            if are_identical:
                students.append(first)
                counts.append(len(members))
            elif len(members) > _ENOUGH:
                students += members[:_ENOUGH]
                rest = len(members) - 2
                counts += [1, 1, rest / 2, rest / 2]
                crowds.append((slice(at + 2, at + 4), rest))
            else:
                students += members
                counts += [1] * len(members)
        self.students, self._twin, self._other = map(np.array, (students, twins, others))
        # How often each kept unit counts in a sum over all units, and each pair in a double sum.
        self.counts = np.concatenate([counts, np.ones(k)])
        self.pair_counts = np.outer(self.counts, self.counts)
        for pair, n in crowds:
            self.pair_counts[pair, pair] = np.where(np.eye(2), n, n * (n - 1)) / 2

    @classmethod
    def keeping_all(cls, model: Model) -> Self:
        """Each student stands for itself."""
        alike = np.broadcast_to(0.0, (1, model.p, model.p))
        return cls([[j] for j in range(model.p)], alike, model.k)

    def sources(self, students: Array) -> tuple[Array, Array]:
        """For each entry of Q among these students, the row and column that hold its value."""
        twin = self._twin[students]
        row, column = np.broadcast_arrays(twin[:, None], twin)
        two_of_a_class = (row == column) & (students[:, None] != students)
        column = np.where(two_of_a_class, self._other[students], column)
        return np.maximum(row, column), np.minimum(row, column)

    def others(self, places: Array) -> Array:
        """For each of these kept students, the place of another of its class, or else its own."""
        found: Array = self._other[self.students[places]]
        return found

    def rows(self, students: Array) -> Array:
        """For each of these students, the row of M and the entry of a variable that holds its
        values."""
        found: Array = self._twin[students]
        return found
