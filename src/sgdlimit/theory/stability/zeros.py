"""Two ways to find a *zero* of the drift ψ: a state at which the ODE stands still.

`find_zero` uses Newton's method from a guess, and so finds saddles as well as stable points. It is
SciPy's trust-region search for the least |ψ|². Three things make that harder than usual:

- The overlaps Ω of real weights lie in the *cone* of positive semidefinite matrices, and many zeros
  are on its boundary. Unless ψ is exact, it has no value outside. So the search continues ψ
  linearly beyond the boundary, and a zero that is well outside is rejected.
- Zeros often form a continuum, along which the Jacobian Dψ is singular. The search takes Newton's
  step of least length, which does not move along the continuum, so it finds the guess's own zero.
- ψ has a numerical error. A state counts as a zero if ψ is within that error of 0, and the state's
  own error is then that of ψ times the inverse of Dψ.

`resting_point` follows the ODE until it slows down, and finishes with Newton's method. The exact
solution keeps any symmetry of its start, so it can end on a saddle, where runs of SGD in a large
dimension sit for a long time. Rounding or sampling would break the symmetry, and lead past that
saddle. So entries that start equal are kept equal, until their rates differ by more than ψ's error.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.errors import entry_errors
from sgdlimit.theory.drift.jacobian import Jacobian, into_cone
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.solving import sliding
from sgdlimit.theory.solving.trajectory import LOOSER, states_at

# Newton's method.
_MAX_EVALUATIONS, _MAX_SAMPLED_EVALUATIONS = 100, 30  # Of ψ, in one search.
_MIN_PROGRESS = 1e-3  # A step that lowers |ψ|² by less than this share ends the search.
_MAX_ENTRY = 1e6  # The search stays below this, since many a ψ dies away as the weights grow.
_MAX_SEARCHES = 3  # A search that ends outside the cone is begun again from inside.
# A zero may lie outside the cone by the first of these, and by its error too, up to the second.
_CONE_TOLERANCE, _MAX_CONE_ERROR = 1e-6, 1e-2
# A singular value of Dψ that is below this share of the largest is along a continuum of zeros.
_SINGULAR_TOLERANCE = 1e-8

# Following the ODE. It is solved for one span of time after another.
_FIRST_SPAN, _SPAN_GROWTH = 4, 4
_LAST_TIME = 10**4  # At an effective learning rate of 1 or more.
_CHECKED_SHARES = np.arange(1, 9) / 8  # The symmetry is checked at these shares of each span.
_NEAR, _VERY_NEAR = 0.05, 1e-4  # Distances, as shares of a state's size.
_ERRORS_TO_BREAK_SYMMETRY = 4  # Two rates are different if they differ by so many of ψ's errors.


class Zero(NamedTuple):
    state: Array
    error: float  # The largest error of an entry of the state.
    growth_rates: Array | None = None  # The real parts of Dψ's eigenvalues, in falling order.


def size_of(state: Array) -> float:
    """Return the size of a state's largest entry, or 1 if that is larger."""
    return float(np.abs(state).max(initial=1))


def _nearest_with_a_value(drift: Drift, state: Array) -> Array:
    """Return the state itself if ψ is exact, and otherwise move it into the cone."""
    return state if drift.accuracy == "exact" else into_cone(drift, state)


def _minimise_drift(drift: Drift, guess: Array) -> Array:
    """Return the state at which a search from the guess for the least |ψ|² ends.

    The unknowns x are the state's coordinates along the directions in which it can change.
    """
    directions = drift.entries.free_directions()
    first_x = directions.T @ guess
    fixed_part = guess - directions @ first_x
    # Dψ only guides the search, so fewer sampled points will do for it where ψ is smooth.
    is_smoothly_sampled = drift.accuracy == "sampled" and not drift.perturbation
    jacobian_at = Jacobian(drift.with_one_scramble() if is_smoothly_sampled else drift)
    latest_jacobian = np.zeros((len(guess), len(guess)))
    # SciPy is given ψ in units of this size. Anything smaller is given as 0, which ends the search.
    negligible = TOLERANCES[drift.accuracy] / 100

    def residual(x: Array) -> Array:
        state = fixed_part + directions @ x
        if not np.abs(state).max() < _MAX_ENTRY:
            return np.full(len(guess), np.nan)  # SciPy then tries a shorter step.
        inside = _nearest_with_a_value(drift, state)
        psi = (drift(inside) + latest_jacobian @ (state - inside)) / negligible
        return np.zeros_like(psi) if np.linalg.norm(psi) < 1 else np.asarray(psi)

    def residual_jacobian(x: Array) -> Array:
        inside = _nearest_with_a_value(drift, fixed_part + directions @ x)
        latest_jacobian[:] = np.nan_to_num(jacobian_at(inside), posinf=0, neginf=0)
        return latest_jacobian @ directions / negligible

    first_residual = residual(first_x)
    if not np.isfinite(first_residual).all() or not first_residual.any():
        return guess
    result = least_squares(
        residual,
        first_x,
        residual_jacobian,
        method="dogbox",
        ftol=_MIN_PROGRESS,
        xtol=1e-15,
        max_nfev=_MAX_SAMPLED_EVALUATIONS if drift.is_sampled else _MAX_EVALUATIONS,
        tr_solver="lsmr",  # Where Dψ is singular, this gives the step of least length.
        tr_options={
            "atol": 1e-12,
            "btol": 1e-12,
            "conlim": 1 / _SINGULAR_TOLERANCE,
            "maxiter": 10 * len(guess),
        },
    )
    return _nearest_with_a_value(drift, fixed_part + directions @ result.x)


def _distance_outside_cone(drift: Drift, state: Array) -> float:
    """Return minus the least eigenvalue of any spectral band's Ω, scaled as it is in a state."""
    omegas = drift.band_omegas(state) * drift.entries.band_scales[:, None, None]
    return float(-np.linalg.eigvalsh(omegas).min())


def _smooth_zero(drift: Drift, guess: Array) -> Zero | None:
    """Return the zero that Newton's method finds, if it is in the cone to within its error."""
    state, entries = guess, drift.entries
    with np.errstate(all="ignore"):
        for _ in range(_MAX_SEARCHES):
            state = _minimise_drift(drift, state)
            residuals, psi_errors = np.abs(drift(state)), entry_errors(drift, state)
            if not residuals.max() <= psi_errors.max() + 10 * TOLERANCES[drift.accuracy]:
                return None
            directions = entries.free_directions()
            jacobian = Jacobian(drift)(state) @ directions
            if not np.isfinite(jacobian).all():
                return None
            # Each entry counts with the largest residual of the overlaps, or with its own.
            residuals = np.maximum(residuals, residuals[: entries.overlap_count].max())
            inverse = np.linalg.pinv(jacobian, _SINGULAR_TOLERANCE)
            error = (np.abs(inverse) @ (residuals + psi_errors)).max()
            distance = _distance_outside_cone(drift, state)
            if distance <= _CONE_TOLERANCE + min(error, _MAX_CONE_ERROR):
                rates = np.linalg.eigvals(directions.T @ jacobian).real
                return Zero(state, float(error), np.sort(rates)[::-1])
            if np.linalg.cond(jacobian) < 1 / _SINGULAR_TOLERANCE:  # The zero is isolated.
                return None
            state = into_cone(drift, state, distance / 2)  # A continuum may reach into the cone.
    return None


def find_zero(drift: Drift, guess: Array) -> Zero | None:
    """Return the zero that Newton's method finds from the guess, if any, however far it is.

    The guess may lie on a jump that *holds* the solution, since ψ points at it from both sides. The
    search is then for a zero of the *sliding* drift along it, at which the same jumps still hold.
    """
    try:
        drift_at_guess, guess = sliding.drift_onward(drift, guess, 0)
        if (zero := _smooth_zero(drift_at_guess, guess)) is None:
            return None
        state = zero.state
        if isinstance(drift_at_guess, sliding.SlidingDrift):  # Put it exactly on the jumps.
            jumps = drift_at_guess.jumps
            (state,) = jumps.beside(state, 0, np.zeros((1, len(jumps.rows))))
        drift_at_zero, state = sliding.drift_onward(drift, state, 0)
    except sliding.NoLimitError:
        return None
    held = drift_at_guess.held_switches(state, 0), drift_at_zero.held_switches(state, 0)
    return zero._replace(state=state) if drift_at_guess is drift or np.array_equal(*held) else None


class _Symmetry:
    """Groups of a state's entries that stay equal, some of which do not move at all.

    At first, entries with the same value form a group, and no group moves. Groups are then split
    and set free as far as the rates that are seen demand.
    """

    def __init__(self, first_state: Array) -> None:
        self._groups = np.unique(first_state, return_inverse=True)[1]  # Each entry's group.
        self._is_still = np.ones(len(first_state), bool)

    def impose(self, changes: Array) -> Array:
        """Return the changes with each replaced by its group's mean, or by 0 if that is still."""
        means = np.bincount(self._groups, changes) / np.bincount(self._groups)
        return np.where(self._is_still, 0, means[self._groups])

    def relax(self, rates: Array, errors: Array) -> bool:
        """Split each group whose rates differ by more than their errors, and set free each in which
        a rate is larger than its error. Return whether anything changed."""
        before = self._groups.max(), self._is_still.sum()
        order = np.lexsort([rates, self._groups])  # By group, and within a group by rate.
        gap_errors = np.maximum(errors[order][:-1], errors[order][1:])
        starts_a_group = (np.diff(self._groups[order]) > 0) | (np.diff(rates[order]) > gap_errors)
        self._groups[order] = np.append(0, np.cumsum(starts_a_group))
        self._is_still &= ~np.isin(self._groups, self._groups[np.abs(rates) > errors])
        return bool(before != (self._groups.max(), self._is_still.sum()))


def resting_point(drift: Drift, first_state: Array) -> Zero | None:
    """Return the zero at which the ODE from this state comes to rest, with its symmetry kept.
    Return None if the solution diverges, is refused, or is not yet `_NEAR` a zero at the end."""
    symmetry = _Symmetry(first_state)
    quick_drift = drift.with_one_scramble().changed(symmetrize=symmetry.impose)
    # The part of a student outside the teachers' span shrinks at a rate of order γ_eff.
    last_time = _LAST_TIME / min(drift.model.gamma_eff, 1)

    def breaks_symmetry(state: Array) -> bool:
        return symmetry.relax(drift(state), _ERRORS_TO_BREAK_SYMMETRY * entry_errors(drift, state))

    breaks_symmetry(first_state)
    state, span, zero = first_state, _FIRST_SPAN, None
    last_guess = np.full_like(first_state, np.inf)  # Where Newton's method last began.
    while span < _SPAN_GROWTH * last_time:
        try:
            onward = quick_drift.changed(start=state)
            solution = states_at(onward, span * _CHECKED_SHARES, LOOSER[drift.accuracy]).values
        except ValueError:  # The solution leads to where ψ has no value.
            return None
        finite = (row for row in solution if np.isfinite(row).all())
        path = [first_state + symmetry.impose(row - first_state) for row in finite]
        if any(map(breaks_symmetry, path)):
            continue  # Solve the same span again, with less symmetry.
        if len(path) < len(_CHECKED_SHARES):  # It has diverged.
            return None
        state, size = path[-1], size_of(path[-1])
        span *= _SPAN_GROWTH
        if not np.abs(state - path[-2]).max() < _NEAR * size:  # It is still moving fast.
            zero = None
            continue
        if zero is None and np.abs(state - last_guess).max() < _VERY_NEAR:
            continue  # Newton's method has just failed from here.
        zero, last_guess = find_zero(drift, state), state
        distance = np.abs(zero.state - state).max() if zero else np.inf
        if zero is None or distance > _NEAR * size:
            zero = None
        elif distance < max(_VERY_NEAR * size, 10 * zero.error):  # The solution has arrived.
            break
    return zero
