"""The ODE's state: the entries of the blocks that a start's symmetry leaves distinct."""

import functools
import math

import numpy as np

from sgdlimit.problem.language import probes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import DIVERGENCE_LIMIT, Array, Arrays, divergence_limit, with_whole_Q
from sgdlimit.theory.symmetry import Reduction, alike

_ORDINARY_OCTAVES = 3  # A variable whose size is within so many powers of 2 of 1 has the unit 1.


def _units(model: Model) -> Array:
    """What each band's overlaps are multiplied by in a state, so that its entries count alike.

    Times its eigenvalue, a band is its part of the fields' covariance. On the sphere, its part of
    the students' lengths counts too.
    """
    eigenvalues = bands(model).eigenvalues
    if model.spherical:
        return np.maximum(eigenvalues, 1)
    return np.where(eigenvalues > 0, eigenvalues, 1)


def variable_units(model: Model, start: Overlaps, variables: Arrays) -> dict[str, float]:
    """What each variable is divided by in a state, so that its entries are of order 1.

    A unit is a power of 2. It comes from the larger of the variable's start and how far typical
    samples would move it, in a unit of α or in the time that it takes to relax.
    """
    graph, sizes = graph_of(model), {x: float(np.abs(y).max()) for x, y in variables.items()}
    if graph.changes:
        state = {"Q": start.Q, "M": start.M} | variables
        samples = probes.samples(model, state, start.P.diagonal())
    for name, change in graph.changes.items():
        with np.errstate(all="ignore"):
            (before,) = probes.evaluate(model, [change], samples)
            speed = np.sqrt(np.mean(before**2))
            shift = 1e-3 * (sizes[name] or speed)
            near, far = (
                probes.evaluate(model, [change], samples | {name: samples[name] + x})[0]
                for x in (shift, 2 * shift)
            )
            # A jump shows in only one of the two slopes, and is no relaxation.
            slope = min(np.sqrt(np.mean(x**2)) / shift for x in (near - before, far - near))
            reach = speed / max(slope, 1)
        if reach < divergence_limit(name):
            sizes[name] = max(sizes[name], float(reach))
    powers = {name: round(math.log2(size or 1)) for name, size in sizes.items()}
    return {name: 2.0**x if abs(x) > _ORDINARY_OCTAVES else 1.0 for name, x in powers.items()}


class Entries:
    """With no symmetry, a band's entries are the lower triangle of Q and then M, each row by row.

    A state has those of each band in turn, and then any variables, each over its unit. Its *totals*
    are like the state of one band, and hold the fields' covariance. With no spectrum, the two are
    the same.
    """

    def __init__(
        self,
        model: Model,
        Q: Array,
        M: Array,
        variables: Arrays,
        symmetric: bool,
        variable_units: dict[str, float],
    ) -> None:
        """Q and M have a first axis for the bands. If `symmetric`, each variable has an entry
        for each student."""
        self._p, k = model.p, model.k
        classes = alike(Q, M, variables) if symmetric else [[j] for j in range(model.p)]
        self.reduction = reduction = Reduction(classes, Q, k)
        kept = reduction.students
        distinct = np.zeros((len(kept), len(kept)), bool)
        sources = reduction.sources(kept)
        distinct[sources] = True
        # Among the kept students: those that have an entry of Q, and those with a row of M.
        self.pairs = np.ascontiguousarray(np.argwhere(distinct))
        self.rows = np.unique(reduction.rows(kept))

        self.variables, self.has_bands = tuple(variables), model.spectrum is not None
        self._holds_lengths = model.spherical and len(bands(model).shares) == 1
        self.band_scales = _units(model)
        self._to_totals = bands(model).eigenvalues / self.band_scales
        self.in_a_band = len(self.pairs) + len(self.rows) * k
        self.overlap_count = len(self.band_scales) * self.in_a_band

        # Where each distinct entry is in a band.
        self._Q_at = np.zeros((len(kept), len(kept)), int)
        self._Q_at[distinct] = np.arange(len(self.pairs))
        self._M_at = np.zeros((len(kept), k), int)
        self._M_at[self.rows] = np.arange(len(self.pairs), self.in_a_band).reshape(-1, k)
        self._row_at = np.hstack(self._places(kept))
        # Where each distinct entry is in the kept students' rows, and each of Q's mirror image.
        places, (j, l) = np.arange(self._row_at.size).reshape(len(kept), -1), self.pairs.T
        self._in_rows = np.concatenate([places[j, l], places[self.rows, len(kept) :].ravel()])
        self._mirrored_in_rows = places[l, j]
        # Where each variable's entries are, among those that follow the bands. With symmetry they
        # are the kept students', of which only some are distinct.
        self._shapes = {name: values.shape for name, values in variables.items()}
        self._symmetric, self.variable_places, first = symmetric, {}, 0
        own = np.searchsorted(self.rows, reduction.rows(kept))
        for name, values in variables.items():
            self.variable_places[name] = first + (own if symmetric else np.arange(values.size))
            first += len(self.rows) if symmetric else values.size
        self.variable_units = variable_units
        self.start = self.from_blocks(Q, M, variables)
        self.units = np.ones(len(self.start))  # Each entry's unit, which is 1 for an overlap.
        self.limits = np.full(len(self.start), DIVERGENCE_LIMIT)  # Each entry's limit, in its unit.
        for name, places in self.variable_places.items():
            self.units[self.overlap_count + places] = variable_units[name]
            self.limits[self.overlap_count + places] = divergence_limit(name) / variable_units[name]

    def _places(self, students: Array) -> tuple[Array, Array]:
        """Where these students' entries of Q and of M are in a band."""
        return self._Q_at[self.reduction.sources(students)], self._M_at[
            self.reduction.rows(students)
        ]

    def _pack(self, of_bands: Array, variables: Arrays) -> Array:
        """A state, from each band's distinct entries and the kept students' variables. A variable
        that is not given is 0. Any further axes follow the state's."""
        further_axes = of_bands.shape[2:]
        if self.has_bands:
            of_bands = (of_bands.T * self.band_scales).T
        parts = [of_bands.reshape(-1, *further_axes)]
        for name, places in self.variable_places.items():
            values = np.empty((len(places), *further_axes))
            values[:] = variables.get(name, 0.0) / self.variable_units[name]
            parts.append(values[self.rows] if self._symmetric else values)
        return np.concatenate(parts) if self.variables else parts[0]

    def from_blocks(self, Q: Array, M: Array, variables: Arrays) -> Array:
        """The state, from each band's whole blocks."""
        kept = self.reduction.students
        first, second = kept[self.pairs.T]
        of_bands = np.hstack([Q[:, first, second], M[:, kept[self.rows]].reshape(len(M), -1)])
        which = kept if self._symmetric else ...
        return self._pack(of_bands, {name: variables[name][which] for name in self.variables})

    def kept_rows(self, state: Array) -> Array:
        """The kept students' rows [Q M] in each band. The state may have further axes."""
        of_bands = state[: self.overlap_count].reshape(len(self.band_scales), -1, *state.shape[1:])
        if self.has_bands:
            of_bands = (of_bands.T / self.band_scales).T
        return of_bands.take(self._row_at, axis=1)

    def kept_variables(self, state: Array) -> Arrays:
        return {
            name: state[self.overlap_count + places] * self.variable_units[name]
            for name, places in self.variable_places.items()
        }

    def squared_length_rates(self, rows: Array, of_rows: Array, of_pairs: Array | float) -> Array:
        own = np.arange(rows.shape[1])
        besides = np.broadcast_to(of_pairs, (len(rows), len(self.pairs), *of_rows.shape[3:]))[
            :, self._row_at[own, own]
        ]
        return np.asarray((2 * of_rows[:, own, own] + besides).sum(axis=0))

    def pack_rates(self, of_rows: Array, of_pairs: Array | float, of_variables: Arrays) -> Array:
        flat = of_rows.reshape(len(of_rows), -1, *of_rows.shape[3:])
        of_bands = flat.take(self._in_rows, axis=1)
        of_Q = of_bands[:, : len(self.pairs)]
        of_Q += flat.take(self._mirrored_in_rows, axis=1)
        of_Q += of_pairs
        if self._holds_lengths:  # Only rounding is left of their rates.
            of_Q[:, self.lengths()[0]] = 0
        return self._pack(of_bands, of_variables)

    def lengths(self) -> Array:
        """Where each Q_jj is in a state, over (band, student)."""
        j, l = self.pairs.T
        return np.add.outer(
            np.arange(len(self.band_scales)) * self.in_a_band, np.flatnonzero(j == l)
        )

    # The methods below take states along the last axis.

    def _by_band(self, states: Array) -> Array:
        return states[..., : self.overlap_count].reshape(*states.shape[:-1], -1, self.in_a_band)

    def totals(self, states: Array) -> Array:
        if not self.has_bands:
            return states
        overlaps = self._to_totals @ self._by_band(states)
        return np.concatenate([overlaps, states[..., self.overlap_count :]], axis=-1)

    @functools.cached_property
    def _compact_places(self) -> tuple[Array, Arrays, Arrays]:
        """Each student's kind, and where in the totals the compact overlaps and the variables
        are."""
        Q_at, M_at = np.split(self._row_at, [len(self._row_at)], axis=1)
        kinds = np.searchsorted(self.rows, self.reduction.rows(np.arange(self._p)))
        between = Q_at[self.rows][:, self.rows]
        np.fill_diagonal(between, Q_at[self.rows, self.reduction.others(self.rows)])
        own, variables = Q_at[self.rows, self.rows], {}
        for name, at in self.variable_places.items():
            places = at[self.rows][kinds] if self._symmetric else at.reshape(self._shapes[name])
            variables[name] = self.in_a_band + places
        return kinds, {"Q_between": between, "Q_own": own, "M": M_at[self.rows][kinds]}, variables

    def compact(self, totals: Array) -> Arrays:
        """M and any variables, with Q by the students' kinds, as `problem/state.py` describes."""
        kinds, overlaps, variables = self._compact_places
        blocks = {name: totals[..., places] for name, places in overlaps.items()} | {"kind": kinds}
        for name, places in variables.items():
            blocks[name] = totals[..., places] * self.variable_units[name]
        return blocks

    def unpack_totals(self, totals: Array) -> Arrays:
        """The whole Q, M and any variables."""
        return with_whole_Q(self.compact(totals))

    def unpack(self, states: Array) -> Arrays:
        return self.unpack_totals(self.totals(states))

    @functools.cached_property
    def _all_places(self) -> tuple[Array, Array]:
        return self._places(np.arange(self._p))

    def unpack_bands(self, states: Array) -> Arrays:
        """Each band's own overlaps."""
        Q_at, M_at = self._all_places
        of_bands = self._by_band(states) / self.band_scales[:, None]
        return {"Q_band": of_bands[..., Q_at], "M_band": of_bands[..., M_at]}
