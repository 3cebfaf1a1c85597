"""A zero of ψ near a state, by SciPy's trust-region form of Newton's method.

Where the ODE comes to rest, with the symmetry of its start kept.

The exact solution keeps that symmetry, so it can end on a saddle, on which runs at a large d sit
for a long time. Rounding or sampling would break the symmetry, and lead past the saddle. So entries
that start equal are *tied* together, until their rates differ by more than ψ's error.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import jacobian
from sgdlimit.theory.drift.jacobian import Jacobian
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import recognition
from sgdlimit.theory.solving import sliding
from sgdlimit.theory.solving.trajectory import LOOSER, states_at
from sgdlimit.theory.stability import zeros

_MOST_STEPS, _MOST_SAMPLED_STEPS = 100, 30
_MOVES_INSIDE, _RETURNS = 30, 3
_STALLED = 1e-3  # A step that lowers |ψ|² by less than this share ends the search.
# A singular value of Dψ below this share of the largest is along a continuum of zeros.
_FLAT = 1e-8
_LARGEST = 1e6  # An entry. Many a ψ dies away as the weights grow without bound.


class Zero(NamedTuple):
    state: Array
    error: float  # That of its entries.


def _in_the_cone(drift: Drift, state: Array) -> Array:
    """Only an exact ψ has true values outside the semidefinite cone."""
    for _ in range(0 if drift.accuracy == "exact" else _MOVES_INSIDE):
        state = jacobian.inside(drift, state, 0)
    return state


def _searched(drift: Drift, first: Array) -> Array:
    """Zeros often form a continuum, where Dψ is singular. LSMR gives the step of least length,
    which does not move along it, so the zero that is found is the first state's own."""
    # Dψ only guides the search, so one set of points will do for it where ψ is smooth.
    guide = drift.with_one_set() if drift.accuracy == "sampled" and not drift.replicate else drift
    directions, rates_at = drift.directions(), Jacobian(guide)
    rates, small = np.zeros((len(first), len(first))), TOLERANCES[drift.accuracy] / 100
    fixed = first - directions @ (directions.T @ first)

    def psi(x: Array) -> Array:
        """In units of `small`, below which it is 0. Outside the cone it goes on linearly."""
        state = fixed + directions @ x
        if not np.abs(state).max() < _LARGEST:
            return np.full(len(first), np.nan)
        inside = _in_the_cone(drift, state)
        found = (drift(inside) + rates @ (state - inside)) / small
        return np.asarray(found * (not np.linalg.norm(found) < 1))

    def derivative(x: Array) -> Array:
        rates[:] = np.nan_to_num(
            rates_at(_in_the_cone(drift, fixed + directions @ x)), posinf=0, neginf=0
        )
        return rates @ directions / small

    if not np.isfinite(at_first := psi(directions.T @ first)).all() or not at_first.any():
        return first
    found = least_squares(
        psi,
        directions.T @ first,
        derivative,
        method="dogbox",
        ftol=_STALLED,
        xtol=1e-15,
        max_nfev=_MOST_STEPS if recognition.has_factored_step(drift.model) else _MOST_SAMPLED_STEPS,
        tr_solver="lsmr",
        tr_options={"atol": 1e-12, "btol": 1e-12, "conlim": 1 / _FLAT, "maxiter": 10 * len(first)},
    )
    return _in_the_cone(drift, fixed + directions @ found.x)


def _shortfall(drift: Drift, state: Array) -> float:
    """How far it is outside the semidefinite cone."""
    bands = drift.band_omegas(state) * drift.entries.band_scales[:, None, None]
    return float(-np.linalg.eigvalsh(bands).min())


def _near(drift: Drift, first: Array) -> Zero | None:
    state = first
    with np.errstate(all="ignore"):
        for _ in range(_RETURNS):
            state = _searched(drift, state)
            residuals, errors = np.abs(drift(state)), drift.entry_errors(state)
            if not residuals.max() <= errors.max() + 10 * TOLERANCES[drift.accuracy]:
                return None
            rates = Jacobian(drift)(state) @ drift.directions()
            if not np.isfinite(rates).all():
                return None
            # Each entry counts with the largest residual of the overlaps, or with its own.
            residuals = np.maximum(residuals, residuals[: drift.entries.overlap_count].max())
            error = (np.abs(np.linalg.pinv(rates, _FLAT)) @ (residuals + errors)).max()
            if (shortfall := _shortfall(drift, state)) <= 1e-6 + min(error, 1e-2):
                return Zero(state, float(error))
            if np.linalg.cond(rates) < 1 / _FLAT:
                return None
            state = jacobian.inside(drift, state, shortfall)  # A continuum may reach into the cone.
    return None


def find_zero(drift: Drift, first: Array) -> Zero | None:
    """A state that weights can have, and at which ψ is 0 to within its own error. If the first
    state slides along some jumps of ψ, the zero is one of the drift along them."""
    try:
        along, first = sliding.drift_onward(drift, first, 0)
        zero = _near(along, first)
        if zero is None:
            return None
        state = zero.state
        if isinstance(along, sliding.SlidingDrift):
            (state,) = along.jumps.beside(state, 0, np.zeros((1, len(along.jumps.rows))))
        there, state = sliding.drift_onward(drift, state, 0)
    except sliding.NoLimit:
        return None
    is_held_alike = np.array_equal(there.decided_rows(state, 0), along.decided_rows(state, 0))
    return zero._replace(state=state) if is_held_alike or along is drift else None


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
            solved = states_at(quick.changed(start=state), span * _TIMES, LOOSER[drift.accuracy])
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
        found, searched = (zeros.find_zero(drift, state), state) if is_slow else (None, searched)
        distance = np.abs(found.state - state).max() if found else np.inf
        if found is None or distance > _NEAR * size:
            found = None
        elif distance < max(_VERY_NEAR * size, 10 * found.error):
            break
    return found
