"""Keeping the rounding of closed forms from moving a solution that should stay where it is.

Entries of the state that start equal, such as those of identical students, are *tied*. A symmetry
may keep them equal for ever, on a plateau that any difference would make them leave. A closed form
adds up each entry's terms in its own order, so its rounding would be such a difference, and a
second solve with like rounding would not show the error. So the solver takes the drift ψ where tied
entries are exactly equal, and makes their rates equal too. A tie ends for good once those rates
differ by more than the bound on ψ's rounding, and so no proof of a symmetry is needed.

Where learning ends, ψ is rounding alone. With a sign in a mean, that is as large as 1e-9, since the
overlaps are then singular. It would keep the solver's steps short, and would take a perceptron away
from a teacher with which it starts parallel. So a rate counts as 0 if it is well within its bound.
The perturbed solve, which estimates the solution's error, takes the whole bound off each rate's
size, and so shows what this costs.
"""

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means.closed_averager import ClosedAverager
from sgdlimit.theory.solving.sliding import SlidingDrift

_NEGLIGIBLE_SHARE = 0.2  # A rate counts as 0 up to this share of its bound.
# ψ's bound is that of the state's large entries. One that has always been below this share of the
# largest may have a smaller rate that matters, as an overlap has which starts at 1e-20 and grows.
_SMALL_SHARE = 1e-2
# The bound is itself rough at singular overlaps, so the filter holds one for many steps. It takes
# twice the latest bound once that is larger, or is smaller by this factor.
_BOUND_FALL = 1e4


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


class RoundingFilter:
    """The rates for one solve from a drift's start, with their rounding held back."""

    def __init__(self, drift: Drift) -> None:
        count, self._tolerance = len(drift.start), TOLERANCES[drift.accuracy]
        self._leaders = _split(np.zeros(count, int), drift.start, np.zeros(count))
        shares = _shares(drift.start)
        # Each entry's largest share so far. One that starts at 0 counts as the smallest other.
        self._shares = np.maximum(shares, shares.min(where=shares > 0, initial=1))
        self._latest_bound: Array | float = 0.0
        self._held_bound: Array | None = None

    def end_step(self) -> Array:
        """Return the bound to hold from now on, after the solver has accepted a step."""
        latest, held = self._latest_bound, 0.0 if self._held_bound is None else self._held_bound
        is_close = (latest <= held) & (held <= _BOUND_FALL * latest)
        self._held_bound = np.where(is_close, held, 2 * latest)
        return self._held_bound

    def restart_at(self, state: Array) -> None:
        """End the ties that do not hold at this state, to which an event has led."""
        self._leaders = _split(self._leaders, state, self._tolerance * np.abs(state))

    def rates(self, drift: Drift, state: Array, t: float) -> Array:
        """Return what the solver takes for `drift(state, t)`, and end the ties that this breaks."""
        if isinstance(drift, SlidingDrift):
            return drift(state, t)
        state = state[self._leaders]
        psi, bound = drift.bounded(state, t)
        if not np.isfinite(psi + bound).all():  # The solver rejects this trial.
            return psi * np.nan
        self._shares = np.maximum(self._shares, _shares(state))
        self._latest_bound, factors = bound, np.minimum(self._shares / _SMALL_SHARE, 1)
        bounds = factors * (self.end_step() if self._held_bound is None else self._held_bound)
        if (self._leaders != np.arange(len(state))).any():
            tolerances = 2 * bound * np.maximum(factors, _shares(psi))
            self._leaders = _split(self._leaders, psi, tolerances)
        sizes = np.abs(psi)
        # Unless it is perturbed, a rate is whole again at twice that share, so ψ stays continuous.
        kept = sizes - bounds if drift.perturbation else 2 * (sizes - _NEGLIGIBLE_SHARE * bounds)
        rates = np.copysign(np.clip(kept, 0, sizes), psi)[self._leaders]
        return drift.symmetrize(rates) if drift.symmetrize else rates


def rounding_filter(drift: Drift) -> RoundingFilter | None:
    """Return a new filter if the drift's step is closed. A factored step holds only the distinct
    entries in its state, and a sampled one's stated error shows where ties part."""
    return RoundingFilter(drift) if isinstance(drift.averager, ClosedAverager) else None
