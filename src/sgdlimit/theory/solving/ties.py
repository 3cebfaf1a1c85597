"""Keeping a start's symmetry against the rounding of closed forms.

Entries of the state that start equal, such as those of identical students, are *tied*. A symmetry
may keep them equal for ever, on a plateau that any difference would make them leave. A closed form
adds up each entry's terms in its own order, so its rounding would be such a difference, and a
second solve with the same rounding would not show the error.

So the solver takes the drift ψ where tied entries are exactly equal, and makes their rates equal
too. A tie ends for good once those rates differ by more than ψ's error, and so no proof of a
symmetry is needed.

A mean with a sign has the root of a rounding error where the overlaps are singular. That alone
would take a perceptron away from a teacher with which it starts parallel. So for such a ψ, an
entry also stays *still* until its rate is larger than ψ's error.
"""

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import errors
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means.step_means import ClosedAverager
from sgdlimit.theory.solving.sliding import SlidingDrift

_SMALL_SHARE = 1e-4  # An entry and its rate are small if they are below this share of the largest.


def _shares(values: Array) -> Array:
    return np.asarray(np.abs(values) / (np.abs(values).max() or 1))


def _split(leaders: Array, values: Array, tolerances: Array) -> Array:
    """Split groups of entries wherever their values differ by more than the tolerances. Each entry
    is given, and is returned, as the index of its group's *leader*, which is one of the members."""
    order = np.lexsort([values, leaders])
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.diff(leaders[order]) != 0
    is_first[1:] |= ~(np.diff(values[order]) <= tolerances[order[1:]])
    new_leaders = np.empty_like(leaders)
    new_leaders[order] = order[is_first][np.cumsum(is_first) - 1]
    return new_leaders


class Ties:
    """The ties that hold so far in one solve from a drift's start."""

    def __init__(self, drift: Drift) -> None:
        self._start, count = drift.start, len(drift.start)
        self._leaders = _split(np.zeros(count, int), drift.start, np.zeros(count))
        self._is_still = np.full(count, drift.averager.accuracy != "exact")
        self._tolerance = TOLERANCES[drift.accuracy]

    @property
    def any_holds(self) -> bool:
        return bool(self._is_still.any() or (self._leaders != np.arange(len(self._start))).any())

    def restart_at(self, state: Array) -> None:
        """End the ties that do not hold at this state, to which an event has led."""
        margins = self._tolerance * np.abs(state)
        self._leaders = _split(self._leaders, state, margins)
        self._is_still &= np.abs(state - self._start) <= margins

    def rates(self, drift: Drift, state: Array, t: float) -> Array:
        """Return `drift(state, t)` with the ties kept, after ending those that it breaks."""
        if isinstance(drift, SlidingDrift) or not self.any_holds:
            return drift(state, t)
        state = np.where(self._is_still, self._start, state[self._leaders])
        psi, bound = drift.bounded(state, t)
        if not np.isfinite(psi).all():  # The solver rejects this trial.
            return psi
        # The bound is that of the large entries. A small one may have a smaller rate that matters.
        sizes = np.maximum(_shares(state), _shares(psi))
        tolerances = 2 * bound * np.minimum(sizes / _SMALL_SHARE, 1)
        self._leaders = _split(self._leaders, psi, tolerances)
        self._is_still &= np.abs(psi) <= tolerances
        rates = (psi + errors.deliberate_error(drift, bound))[self._leaders]
        rates[self._is_still] = 0
        return drift.symmetrize(rates) if drift.symmetrize else rates


def ties_of(drift: Drift) -> Ties | None:
    """Return the ties of a drift's start, or None if it needs none kept. A factored step holds
    only distinct entries in its state, and a sampled one's stated error shows where ties part."""
    return Ties(drift) if isinstance(drift.averager, ClosedAverager) else None
