"""A *check* measures a run's distance from its ODE at a step that is not recorded."""

from typing import Any, NamedTuple

import numpy as np

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.primitives import Buffer, Variable, loop, maximum, minimum
from sgdlimit.problem.state import Array
from sgdlimit.theory.solving.paths import Places

PASS, CHECK, RECORD = range(3)
NO_PLACES = Places(*(np.zeros((0,) * axes, np.int64) for axes in (1, 2, 1, 2)))


class Stops(NamedTuple):
    """The steps at which one call of an engine stops, and what it does at each."""

    gaps: Array  # The steps before each stop.
    actions: Array
    references: Array = np.zeros(
        (1, 0, 0)
    )  # The ODE, over (one or each run, check, distinct entry).
    places: Places = NO_PLACES

    def count_of(self, action: int) -> int:
        return int(np.count_nonzero(self.actions == action))


def _raise_peaks(peaks: Buffer, Q: Buffer, M: Buffer, reference: Buffer, places: Any) -> None:
    """It reads only Q's upper triangle."""
    kind, between, own, of_M = places
    p, k = of_M.shape
    for j in loop(p):
        in_Q = Variable("in_Q", abs(Q[j, j] - reference[own[kind[j]]]))
        for l in loop(j + 1, p):
            in_Q.value = maximum(in_Q.value, abs(Q[j, l] - reference[between[kind[j], kind[l]]]))
        peaks[0] = maximum(peaks[0], in_Q.value)
        for r in loop(k):
            peaks[1] = maximum(peaks[1], abs(M[j, r] - reference[of_M[j, r]]))


def raise_peaks(peaks: Buffer, flat: Buffer, reference: Buffer, places: Any) -> None:
    """Raise the two peaks to a flat state's distances from the reference, in Q and in M."""
    p, k = places[-1].shape
    _raise_peaks(peaks, flat.reshape(p, p), flat[p * p :].reshape(p, k), reference, places)


@Kernel
def raise_peaks_to_omega(peaks: Buffer, omega: Buffer, reference: Buffer, *places: Buffer) -> None:
    """The same for the upper triangle of Ω."""
    M = omega.flat()[places[-1].length :].reshape(*omega.shape)
    _raise_peaks(peaks, omega, M, reference, places)


@Kernel
def _peaks_of_states(
    states: Buffer,
    stops: Buffer,
    intervals: Buffer,
    references: Buffer,
    out: Buffer,
    *places: Buffer,
) -> None:
    for run in loop(states.length):
        own_references = references[minimum(run, references.length - 1)]
        for check in loop(stops.length):
            raise_peaks(
                out[run, intervals[check]], states[run, stops[check]], own_references[check], places
            )


def peaks_of_states(states: Array, stops: Stops) -> Array:
    """What `Runs.visit` gives as its peaks, from the states at all of the stops."""
    checks = np.flatnonzero(stops.actions == CHECK)
    intervals = np.cumsum(stops.actions == RECORD)[checks]
    peaks = np.zeros((len(states), stops.count_of(RECORD) + 1, 2))
    if len(checks):
        _peaks_of_states(
            np.ascontiguousarray(states), checks, intervals, stops.references, peaks, *stops.places
        )
    return peaks
