"""The steps at which an engine stops, and the distance from the ODE that it measures there.

At a *record* a run's state is stored. At a *check* only its distance from the ODE is measured: the
largest absolute difference in any entry of the overlaps Q, and that in M. The largest such
distances between two records are the *peaks*, from which a run's error over all steps follows.
`runs/supremum.py` chooses the checks. Q is p × p and M is p × k, and a *flat* state begins with the
two end to end. The functions that take `Buffer`s are kernel code, as `sgdlimit.kernels` describes.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.primitives import Buffer, Index, Value, Variable, loop, minimum, where
from sgdlimit.problem.state import Array
from sgdlimit.theory.solving.paths import Places

PASS, CHECK, RECORD = range(3)  # What is done at a stop. PASS does nothing.
# Empty arrays for stops with no check. They have the usual axes, so that one kernel serves both.
_NO_REFERENCES = np.zeros((1, 0, 0))
_NO_PLACES = Places(*(np.zeros((0,) * axes, np.int64) for axes in (1, 2, 1, 2)))


class Stops(NamedTuple):
    """The steps at which one call of an engine stops, and what it does at each."""

    gaps: Array  # The number of steps before each stop, since the one before.
    actions: Array
    # The ODE's distinct entries at the checks, over (run, check, entry). Runs may share one row.
    references: Array = _NO_REFERENCES
    places: Places = _NO_PLACES  # Where each entry of Q and M is among those distinct ones.

    @classmethod
    def passing(cls, steps: int) -> "Stops":
        """Return a single stop after so many steps, at which nothing is done."""
        return cls(np.array([steps]), np.array([PASS]))

    @classmethod
    def recording(cls, gaps: Array) -> "Stops":
        """Return a record after each gap."""
        return cls(gaps, np.full(len(gaps), RECORD))

    def count_of(self, action: int) -> int:
        return int(np.count_nonzero(self.actions == action))


class Entry(NamedTuple):
    """One of a run's overlaps. Its `part` is "Q_own" on Q's diagonal, "Q" above it, or "M"."""

    part: Literal["Q_own", "Q", "M"]
    row: Index
    column: Index
    value: Value


def _each_entry(Q: Buffer, M: Buffer, p: Index, k: Index) -> Iterator[Entry]:
    for j in loop(p):
        yield Entry("Q_own", j, j, Q[j, j])
        for l in loop(j + 1, p):
            yield Entry("Q", j, l, Q[j, l])
        for r in loop(k):
            yield Entry("M", j, r, M[j, r])


def each_entry_of_state(state: Buffer, p: Index, k: Index) -> Iterator[Entry]:
    """Loop over the entries of a flat state's M and of its Q's upper triangle."""
    return _each_entry(state.reshape(p, p), state[p * p :].reshape(p, k), p, k)


def raise_peaks(peaks: Buffer, entries: Iterable[Entry], reference: Buffer, places: Any) -> None:
    """Raise the two `peaks` to the distances of Q and of M from the ODE's `reference` entries.

    `places` has the arrays of a `Places`. Students that are alike in the ODE share a `kind`, which
    decides where their entries of Q are in `reference`.
    """
    kind, between, diagonal, M_places = places
    Q_peak, M_peak = Variable("Q_peak", peaks[0]), Variable("M_peak", peaks[1])
    for part, j, l, value in entries:
        if part == "M":
            peak, place = M_peak, M_places[j, l]
        else:
            peak, place = Q_peak, between[kind[j], kind[l]] if part == "Q" else diagonal[kind[j]]
        # Unlike `maximum`, this choice is one instruction on x86.
        distance, so_far = abs(value - reference[place]), peak.value
        peak.value = where(distance > so_far, distance, so_far)
    peaks[0], peaks[1] = Q_peak.value, M_peak.value


@Kernel
def raise_peaks_to_omega(peaks: Buffer, omega: Buffer, reference: Buffer, *places: Buffer) -> None:
    """Raise the two `peaks` to the distances of Ω = [Q M; Mᵀ P], read from its upper triangle."""
    p, k = places[-1].shape
    M = omega.flat()[p:].reshape(*omega.shape)  # This view is Ω from its column p on.
    raise_peaks(peaks, _each_entry(omega, M, p, k), reference, places)


@Kernel
def _raise_peaks_at_checks(
    states: Buffer,
    checks: Buffer,
    intervals: Buffer,
    references: Buffer,
    peaks: Buffer,
    *places: Buffer,
) -> None:
    """Raise the peaks for each check, whose stop is in `checks` and interval in `intervals`."""
    for run in loop(states.length):
        ode = references[minimum(run, references.length - 1)]  # The runs may share one.
        for i in loop(checks.length):
            entries = each_entry_of_state(states[run, checks[i]], *places[-1].shape)
            raise_peaks(peaks[run, intervals[i]], entries, ode[i], places)


def peaks_of_states(states: Array, stops: Stops) -> Array:
    """Return the peaks before each record and after the last, over (run, interval, Q or M).

    `states` has the flat state at every stop, over (run, stop, entry).
    """
    checks = np.flatnonzero(stops.actions == CHECK)
    intervals = np.cumsum(stops.actions == RECORD)[checks]
    peaks = np.zeros((len(states), stops.count_of(RECORD) + 1, 2))
    if len(checks):
        _raise_peaks_at_checks(
            np.ascontiguousarray(states), checks, intervals, stops.references, peaks, *stops.places
        )
    return peaks
