"""Where the ODE comes to rest, with the symmetry of its start kept.

The exact solution keeps that symmetry, so it can end on a saddle, on which runs at a large d sit
for a long time. Rounding or sampling would break the symmetry, and lead past the saddle. So entries
that start equal are *tied* together, until their rates differ by more than ψ's error.
"""

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.drift import Drift
from sgdlimit.theory.solving.trajectory import LOOSER, states
from sgdlimit.theory.stability import zeros

_FIRST_SPAN, _GROWTH = 4, 4
_LAST_TIME = 10**4
_TIMES = np.arange(1, 9) / 8  # As shares of each span.
_NEAR, _VERY_NEAR = 0.05, 1e-4  # Shares of a state's size.
_MARGIN = 4  # Times ψ's error.


class Ties:
    """Entries with one label move together, and those that are `still` do not move."""

    def __init__(self, first: Array) -> None:
        self._labels = np.unique(first, return_inverse=True)[1]
        self._still = np.ones(len(first), bool)

    def applied(self, changes: Array) -> Array:
        means = np.bincount(self._labels, changes) / np.bincount(self._labels)
        return np.where(self._still, 0, means[self._labels])

    def loosen(self, rates: Array, errors: Array) -> bool:
        """Undo those that these rates break by more than their errors. It returns whether there
        were any."""
        order = np.lexsort([rates, self._labels])
        gap_errors = np.maximum(errors[order][:-1], errors[order][1:])
        is_new = (np.diff(self._labels[order]) > 0) | (np.diff(rates[order]) > gap_errors)
        before = self._labels.max(), self._still.sum()
        self._labels[order] = np.append(0, np.cumsum(is_new))
        self._still &= ~np.isin(self._labels, self._labels[np.abs(rates) > errors])
        return bool(before != (self._labels.max(), self._still.sum()))


def size_of(state: Array) -> float:
    return float(np.abs(state).max(initial=1))


def resting_point(drift: Drift, first: Array) -> zeros.Zero | None:
    """It is None if the solution diverges, or goes on moving."""
    ties = Ties(first)
    quick = drift.with_one_set().changed(ties=ties.applied)
    # The part of a student outside the teachers' span shrinks at a rate of order γ_eff.
    last_time = _LAST_TIME / min(drift.model.gamma_eff, 1)
    state, span, found = first, _FIRST_SPAN, None
    searched = np.full_like(first, np.inf)  # Where the last search for a zero began.

    def loosen(state: Array) -> bool:
        return ties.loosen(drift(state), _MARGIN * drift.entry_errors(state))

    loosen(first)
    while span < _GROWTH * last_time:
        try:
            solved = states(quick.changed(start=state), span * _TIMES, LOOSER[drift.accuracy])
        except ValueError:  # It leads to where ψ has no value.
            return None
        path = [
            first + ties.applied(each - first) for each in solved.values if np.isfinite(each).all()
        ]
        if any(map(loosen, path)):
            continue
        if len(path) < len(_TIMES):
            return None
        state, span, size = path[-1], span * _GROWTH, size_of(path[-1])
        is_slow = np.abs(state - path[-2]).max() < _NEAR * size
        if is_slow and found is None and np.abs(state - searched).max() < _VERY_NEAR:
            continue  # A search from here has just failed.
        found, searched = (zeros.near(drift, state), state) if is_slow else (None, searched)
        distance = np.abs(found.state - state).max() if found else np.inf
        if found is None or distance > _NEAR * size:
            found = None
        elif distance < max(_VERY_NEAR * size, 10 * found.error):
            break
    return found
