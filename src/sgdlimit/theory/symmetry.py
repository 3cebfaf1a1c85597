"""Reducing a wide student to a few of its units, by the symmetry of its start.

Call two student units *interchangeable* if swapping them leaves the overlaps Q (among students) and
M (between students and teachers) and all variables as they are. For a model that
`recognition.is_reducible`, they stay so under the ODE, and identical students stay identical. So a
few students of each such class can stand for all of it, if sums over students count each of those
few the right number of times. The ODE's cost then does not grow with the number p of students.
`drift/entries.py` lays out a state from a `Reduction`, and the step's averager takes its counts.
"""

from typing import Self

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays

# An entry of the drift couples at most four students: the two of the entry itself, and the two of
# a term in the squared residual.
_KEPT_PER_CLASS = 4


def interchangeable_classes(Q: Array, M: Array, variables: Arrays) -> list[list[int]]:
    """Return the classes of students that can be swapped with no change at all to the state.

    Q and M have a first axis for the bands of the inputs' spectrum, and variables for the students.
    """
    # Only students whose own entries (Q_jj, the row of M, and the variables) agree can be swapped.
    own_entries = np.column_stack([Q.diagonal(axis1=1, axis2=2).T, *M, *variables.values()])
    classes: dict[bytes, list[list[int]]] = {}
    for j in range(len(own_entries)):
        candidates = classes.setdefault(own_entries[j].tobytes(), [])
        for members in candidates:
            differs = (Q[:, j] != Q[:, members[0]]).any(axis=0)
            differs[[j, members[0]]] = False
            if not differs.any():
                members.append(j)
                break
        else:
            candidates.append([j])
    return [members for candidates in classes.values() for members in candidates]


class Reduction:
    """The students that are *kept* to stand for the rest, with the counts that make sums exact.

    A class of students with identical weights keeps one. Any other class of n > 4 keeps four: the
    first two stand for themselves, and the next two for the other n − 2. Every entry of a class is
    a copy of an entry of its first two, so neither rounding nor sampling can break the symmetry.

    `students` lists the kept students, and a *place* is an index into that list. `counts` says how
    often each kept student, and then each of the k teachers, counts in a sum over all units.
    `pair_counts` says the same of each pair in a double sum.
    """

    def __init__(self, classes: list[list[int]], Q: Array, k: int) -> None:
        p = sum(len(members) for members in classes)
        students: list[int] = []
        counts: list[float] = []
        crowds = []  # The places of each pair that stands for many students, and their number.
        # For each of the p students: the places of the first and the second kept one of its class.
        firsts, seconds = [0] * p, [0] * p
        for members in classes:
            place = len(students)
            first, last = members[0], members[-1]
            are_identical = first == last or (Q[:, first, last] == Q[:, first, first]).all()
            for j in members:
                firsts[j], seconds[j] = place, place if are_identical else place + 1
            if are_identical:
                students.append(first)
                counts.append(len(members))
            elif len(members) > _KEPT_PER_CLASS:
                students += members[:_KEPT_PER_CLASS]
                rest = len(members) - 2
                counts += [1, 1, rest / 2, rest / 2]
                crowds.append((slice(place + 2, place + 4), rest))
            else:
                students += members
                counts += [1] * len(members)
        self.students, self._firsts, self._seconds = map(np.array, (students, firsts, seconds))
        self.counts = np.concatenate([counts, np.ones(k)])
        self._unit_places = np.concatenate([firsts, len(students) + np.arange(k)])
        self.pair_counts = np.outer(self.counts, self.counts)
        for pair, n in crowds:  # Among n students, n pairs have j = l, and n(n − 1) do not.
            self.pair_counts[pair, pair] = np.where(np.eye(2), n, n * (n - 1)) / 2

    @classmethod
    def keeping_all(cls, model: Model) -> Self:
        """Return the reduction in which each student stands only for itself."""
        unread_Q = np.broadcast_to(0.0, (1, model.p, model.p))
        return cls([[j] for j in range(model.p)], unread_Q, model.k)

    def Q_sources(self, students: Array) -> tuple[Array, Array]:
        """Return, for each entry of Q among these students, the row and the column that hold its
        value in the lower triangle of the kept students' Q."""
        firsts = self._firsts[students]
        row, column = np.broadcast_arrays(firsts[:, None], firsts)
        is_within_class = (row == column) & (students[:, None] != students)
        column = np.where(is_within_class, self._seconds[students], column)
        return np.maximum(row, column), np.minimum(row, column)

    def representatives(self, students: Array) -> Array:
        """Return, for each of these students, the place of the first kept student of its class.
        That one holds the class's row of M and its entry of each variable."""
        return np.asarray(self._firsts[students])

    def whole_omegas(self, omegas: Array) -> Array:
        """Return the overlaps of all units, from those of the kept students and the teachers. Both
        are over (unit, unit, state)."""
        p, units = len(self._firsts), self._unit_places
        whole: Array = omegas[units[:, None], units]
        whole[:p, :p] = omegas[self.Q_sources(np.arange(p))]
        return whole

    def stand_ins(self) -> Array:
        """Return a matrix over (unit, kept unit), with a 1 where the kept unit stands for the unit
        in a sum. In each class, the last kept student stands for all those that are not kept."""
        kept, firsts = len(self.students), self._firsts[self.students]
        places = self._unit_places.copy()
        places[: len(self._firsts)] = np.searchsorted(firsts, self._firsts, side="right") - 1
        places[self.students] = np.arange(kept)
        return np.asarray(np.eye(len(self.counts))[places])

    def classmates(self, places: Array) -> Array:
        """Return, for the kept student at each of these places, the place of the second of its
        class, or of the first if the class keeps only one."""
        return np.asarray(self._seconds[self.students[places]])
