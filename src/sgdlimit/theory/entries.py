"""The ODE's state: the entries of the blocks that a start's symmetry leaves distinct."""

import numpy as np

from sgdlimit.problem import compact
from sgdlimit.problem.model import Model, bands, update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.symmetry import Reduction, alike


def _units(model: Model) -> Array:
    """What each band's overlaps are multiplied by in a state, so that its entries count alike.

    Times its eigenvalue, a band is its part of the fields' covariance. On the sphere, its part of
    the students' lengths counts too.
    """
    eigenvalues = bands(model).eigenvalues
    if update(model).on_sphere:
        return np.maximum(eigenvalues, 1)
    return np.where(eigenvalues > 0, eigenvalues, 1)


class Entries:
    """With no symmetry, a band's entries are the lower triangle of Q and then M, each row by row.

    A state has those of each band in turn, and then any a. Its *totals* are like the state of one
    band, and hold the fields' covariance. With no spectrum, the two are the same.
    """

    def __init__(self, model: Model, Q: Array, M: Array, a: Array | None, symmetric: bool) -> None:
        """Q and M have a first axis for the bands."""
        self._p, k = model.p, model.k
        classes = alike(Q, M, a) if symmetric else [[j] for j in range(model.p)]
        self.reduction = reduction = Reduction(classes, Q, k, update(model).divisor)
        kept = reduction.students
        distinct = np.zeros((len(kept), len(kept)), bool)
        sources = reduction.sources(kept)
        distinct[sources] = True
        # Among the kept students: those that have an entry of Q, and those with a row of M and a.
        self.pairs = np.argwhere(distinct)
        self.rows = np.unique(reduction.rows(kept))

        self.layered, self.has_bands = a is not None, model.spectrum is not None
        self.units = _units(model)
        self._to_totals = bands(model).eigenvalues / self.units
        self.in_a_band = len(self.pairs) + len(self.rows) * k
        self.overlap_count = len(self.units) * self.in_a_band

        # Where each distinct entry is in a band, and each of a among those that follow the bands.
        self._Q_at = np.zeros((len(kept), len(kept)), int)
        self._Q_at[distinct] = np.arange(len(self.pairs))
        self._M_at = np.zeros((len(kept), k), int)
        self._M_at[self.rows] = np.arange(len(self.pairs), self.in_a_band).reshape(-1, k)
        self._a_at = np.zeros(len(kept), int)
        self._a_at[self.rows] = np.arange(len(self.rows))
        rows = reduction.rows(kept)
        self._of_kept = self._Q_at[sources], self._M_at[rows], self._a_at[rows]
        self.start = self.of_whole(Q, M, a)

    def _places(self, students: Array) -> tuple[Array, Array, Array]:
        """Of Q, M and a."""
        rows = self.reduction.rows(students)
        return self._Q_at[self.reduction.sources(students)], self._M_at[rows], self._a_at[rows]

    def pack(self, Q_at_pairs: Array, M: Array, a: Array | None) -> Array:
        """A state, from each band's entry of Q for each of `pairs`, and the kept students' M and a.

        Any further axes of these follow the state's.
        """
        further_axes = Q_at_pairs.shape[2:]
        of_M = M[:, self.rows].reshape(len(M), -1, *further_axes)
        of_bands = np.concatenate([Q_at_pairs, of_M], axis=1)
        if self.has_bands:
            of_bands = (of_bands.T * self.units).T
        overlaps = of_bands.reshape(-1, *further_axes)
        return overlaps if a is None else np.concatenate([overlaps, a[self.rows]])

    def of_kept_students(self, state: Array) -> Arrays:
        """Each band's own Q and M, and any a. The state may have further axes."""
        Q_at, M_at, a_at = self._of_kept
        of_bands = state[: self.overlap_count].reshape(len(self.units), -1, *state.shape[1:])
        if self.has_bands:
            of_bands = (of_bands.T / self.units).T
        blocks = {"Q": of_bands[:, Q_at], "M": of_bands[:, M_at]}
        if self.layered:
            blocks["a"] = state[self.overlap_count + a_at]
        return blocks

    def of_whole(self, Q: Array, M: Array, a: Array | None) -> Array:
        """The state, from each band's whole blocks."""
        kept = self.reduction.students
        first, second = kept[self.pairs.T]
        return self.pack(Q[:, first, second], M[:, kept], None if a is None else a[kept])

    def lengths(self) -> Array:
        """Where each Q_jj is in a state, over (band, student)."""
        j, l = self.pairs.T
        return np.add.outer(np.arange(len(self.units)) * self.in_a_band, np.flatnonzero(j == l))

    # The methods below take states along the last axis.

    def _by_band(self, states: Array) -> Array:
        return states[..., : self.overlap_count].reshape(*states.shape[:-1], -1, self.in_a_band)

    def totals(self, states: Array) -> Array:
        if not self.has_bands:
            return states
        overlaps = self._to_totals @ self._by_band(states)
        return np.concatenate([overlaps, states[..., self.overlap_count :]], axis=-1)

    def compact(self, totals: Array) -> Arrays:
        """M and any a, with Q by the students' kinds, as `problem/compact.py` describes."""
        Q_at, M_at, a_at = self._of_kept
        kinds = np.searchsorted(self.rows, self.reduction.rows(np.arange(self._p)))
        between = Q_at[self.rows][:, self.rows]
        np.fill_diagonal(between, Q_at[self.rows, self.reduction.others(self.rows)])
        blocks = {
            "Q_between": totals[..., between],
            "Q_own": totals[..., Q_at[self.rows, self.rows]],
            "kind": kinds,
            "M": totals[..., M_at[self.rows][kinds]],
        }
        if self.layered:
            blocks["a"] = totals[..., self.in_a_band + a_at[self.rows][kinds]]
        return blocks

    def unpack_totals(self, totals: Array) -> Arrays:
        """The whole Q, M and any a."""
        return compact.whole(self.compact(totals))

    def unpack(self, states: Array) -> Arrays:
        return self.unpack_totals(self.totals(states))

    def unpack_bands(self, states: Array) -> Arrays:
        """Each band's own overlaps."""
        Q_at, M_at, _ = self._places(np.arange(self._p))
        of_bands = self._by_band(states) / self.units[:, None]
        return {"Q_band": of_bands[..., Q_at], "M_band": of_bands[..., M_at]}
