"""Keeping the rounding of closed forms from moving a solution that should stay where it is.

The drift ψ is the ODE's right side, and each of its rates comes with a *bound* on its rounding
error. That rounding could do harm in two ways.

Entries of the state that start equal, such as those of identical students, are *tied*. A symmetry
may keep them equal for ever, on a plateau that any difference would make them leave. A closed form
adds up each entry's terms in its own order, so its rounding would be such a difference, and a
second solve with like rounding would not show the error. So the solver makes tied entries exactly
equal before it computes ψ, and then makes their rates equal too. A tie ends for good once those
rates differ by more than their bounds allow, and so no proof of a symmetry is needed.

Where learning ends, ψ is nothing but rounding. If a mean has the sign of a field in it, that is as
large as 1e-9, since the overlaps are then singular. It would keep the solver's steps short, and
would take a perceptron away from a teacher with which it starts parallel. So a rate counts as 0 if
it is well within its bound. The solution's error is estimated from a second, *perturbed* solve.
That one takes the whole bound off each rate's size, and so shows the error that this rule makes.
"""

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means.closed_averager import ClosedAverager
from sgdlimit.theory.solving.sliding import SlidingDrift

_NEGLIGIBLE_SHARE = 0.2  # A rate counts as 0 up to this share of its bound.
# The bounds come from the state's large entries. A small entry may have a far smaller rate that
# still matters, as an overlap does which starts at 1e-20 and grows. So if an entry has always been
# below this share of the largest, its bound is scaled down in proportion.
_SMALL_SHARE = 1e-2
# A bound changes erratically at singular overlaps, so the filter holds one for many steps. That is
# replaced by twice the latest bound once the latest is larger, or is smaller by this factor.
_BOUND_FALL = 1e4


def _relative_sizes(values: Array) -> Array:
    """Return the size of each entry as a share of the largest."""
    return np.asarray(np.abs(values) / (np.abs(values).max() or 1))


def _split_ties(leaders: Array, values: Array, tolerances: Array) -> Array:
    """Split groups of tied entries wherever their values differ by more than the tolerances.

    One member of each group is its *leader*. `leaders` has the index of each entry's leader, and so
    does the result.
    """
    order = np.lexsort([values, leaders])
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.diff(leaders[order]) != 0
    is_first[1:] |= ~(np.diff(values[order]) <= tolerances[order[1:]])
    new_leaders = np.empty_like(leaders)
    new_leaders[order] = order[is_first][np.cumsum(is_first) - 1]
    return new_leaders


def _shrunk(rates: Array, bounds: Array, is_perturbed: bool) -> Array:
    """Return the rates with the negligible ones set to 0.

    So that ψ stays continuous, a rate then rises to its full size at twice the negligible one. In a
    perturbed solve, every rate instead loses its whole bound, but does not change its sign.
    """
    sizes = np.abs(rates)
    new_sizes = sizes - bounds if is_perturbed else 2 * (sizes - _NEGLIGIBLE_SHARE * bounds)
    return np.asarray(np.copysign(np.clip(new_sizes, 0, sizes), rates))


class RoundingFilter:
    """The rates for one solve from a drift's start, with ties kept and negligible rates set to
    0."""

    def __init__(self, drift: Drift) -> None:
        count, self._tolerance = len(drift.start), TOLERANCES[drift.accuracy]
        self._leaders = _split_ties(np.zeros(count, int), drift.start, np.zeros(count))
        sizes = _relative_sizes(drift.start)
        # Each entry's largest relative size so far. One that starts at 0 counts as being as large
        # as the smallest that does not.
        self._peak_sizes = np.maximum(sizes, sizes.min(where=sizes > 0, initial=1))
        self._latest_bound: Array | float = 0.0
        self._held_bound: Array | None = None

    def end_step(self) -> Array:
        """Update the bound that is held, and return it. The solver calls this after each step."""
        latest, held = self._latest_bound, 0.0 if self._held_bound is None else self._held_bound
        is_close = (latest <= held) & (held <= _BOUND_FALL * latest)
        self._held_bound = np.where(is_close, held, 2 * latest)
        return self._held_bound

    def restart_at(self, state: Array) -> None:
        """End the ties that do not hold at this state, to which an event has led."""
        self._leaders = _split_ties(self._leaders, state, self._tolerance * np.abs(state))

    def rates(self, drift: Drift, state: Array, t: float) -> Array:
        """Return what the solver takes for `drift(state, t)`, and end the ties that this breaks."""
        if isinstance(drift, SlidingDrift):
            return drift(state, t)
        state = state[self._leaders]
        psi, bound = drift.bounded(state, t)
        if not np.isfinite(psi + bound).all():  # The solver rejects this trial.
            return psi * np.nan
        self._peak_sizes = np.maximum(self._peak_sizes, _relative_sizes(state))
        self._latest_bound = bound
        bound_scales = np.minimum(self._peak_sizes / _SMALL_SHARE, 1)
        if (self._leaders != np.arange(len(state))).any():
            tolerances = 2 * bound * np.maximum(bound_scales, _relative_sizes(psi))
            self._leaders = _split_ties(self._leaders, psi, tolerances)
        held_bound = self.end_step() if self._held_bound is None else self._held_bound
        rates = _shrunk(psi, bound_scales * held_bound, bool(drift.perturbation))[self._leaders]
        return drift.symmetrize(rates) if drift.symmetrize else rates


def rounding_filter(drift: Drift) -> RoundingFilter | None:
    """Return a new filter if all means of the drift's step are closed forms, and otherwise None.

    Other steps need none. The state of a factored step holds each set of equal entries only once.
    If the tied entries of a sampled step drift apart, its stated error shows that.
    """
    return RoundingFilter(drift) if isinstance(drift.averager, ClosedAverager) else None
