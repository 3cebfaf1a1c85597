"""Zeros of ψ."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, measures_need_bands
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory import jacobian, recognition, refinement
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.jacobian import Jacobian
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.stepping import TOLERANCES
from sgdlimit.theory.trajectory import states

_MOST_STEPS = 200
_MOST_HALVINGS = 30
# A singular value of Dψ below this share of the largest is along a continuum of zeros.
_FLAT = 1e-8
SETTLING_TIME = 10
_TIME_TO_THE_END = 10**4


class FixedPoint(NamedTuple):
    blocks: Arrays
    error: float  # The error of the blocks.
    eigenvalues: Array  # Dψ's, by falling real part.
    eigenvalue_error: float

    @property
    def is_stable(self) -> bool:
        return bool(self.eigenvalues[0].real <= self.eigenvalue_error + 1e-8)


def _possible(drift: Drift, state: Array) -> Array:
    """A sampled ψ has false zeros outside the semidefinite cone, so such a state is moved into
    it."""
    if not (recognition.is_plain(drift.model) or drift.model.spherical):
        for _ in range(_MOST_HALVINGS if np.isfinite(state).all() else 0):
            state = jacobian.inside(drift, state, 0)
    return state


def _newton_step(drift: Drift, rates: Array, state: Array) -> Array | None:
    """A state at which |ψ| is smaller, if there is one in Newton's direction.

    Zeros often form a continuum, where Dψ is singular. The step of least length does not move along
    it, so the zero that is found is the guess's own.
    """
    psi = drift(state)
    if not np.isfinite(rates).all():
        return None
    directions = drift.directions()
    step = directions @ np.linalg.lstsq(rates @ directions, psi, rcond=_FLAT)[0]
    for halvings in range(_MOST_HALVINGS):
        trial = _possible(drift, state - step / 2**halvings)
        if np.linalg.norm(drift(trial)) < np.linalg.norm(psi):
            return trial
    return None


def _zero(drift: Drift, state: Array) -> tuple[Array, float]:
    """A state near this one at which ψ is 0 to within its own error, and that state's error."""
    rates_at, tolerance = Jacobian(drift), TOLERANCES[drift.accuracy]
    for _ in range(_MOST_STEPS):
        if np.linalg.norm(drift(state)) < tolerance / 100:
            break
        better = _newton_step(drift, rates_at(state), state)
        if better is None:
            break
        state = better
    size, error = np.abs(drift(state)).max(), drift.error(state)
    if not size <= error + 10 * tolerance:
        raise ValueError(f"found no fixed point near this guess: |ψ| stopped falling at {size:.2g}")
    sensitivity = np.linalg.norm(
        np.linalg.pinv(rates_at(state) @ drift.directions(), _FLAT), np.inf
    )
    return state, float(sensitivity * (size + error))


def _described(drift: Drift, state: Array, error: float) -> FixedPoint:
    """Dψ is over all entries, since a mode that breaks the symmetry is what ends a plateau."""
    whole = drift.unreduced()
    blocks = drift.entries.unpack(state)
    of_bands = drift.entries.unpack_bands(state)
    at = whole.entries.from_blocks(of_bands["Q_band"], of_bands["M_band"], blocks)
    if np.linalg.eigvalsh(whole.omega(at))[0] < -1e-6 - error:
        raise ValueError("the zero of ψ near this guess is not positive semidefinite; try another")
    free = whole.directions()
    eigenvalues = np.sort_complex(np.linalg.eigvals(free.T @ Jacobian(whole)(at) @ free))[::-1]
    others = np.linalg.eigvals(free.T @ jacobian.replicate(whole)(at) @ free)
    gaps = np.abs(eigenvalues[:, None] - others).min(axis=1)
    if measures_need_bands(drift.model):
        blocks |= of_bands
    return FixedPoint(blocks, error, eigenvalues, float(2 * gaps.max()))


def near(model: Model, guess: Overlaps, ode: str = "full", settle: float = 0) -> FixedPoint:
    """The zero by Newton's method, from the guess or from where the ODE takes that in the time
    `settle`."""
    drift = Drift(model, guess, term_weights(model, ode))
    if drift.reads_time:
        raise ValueError(
            "a schedule, or a line that reads the time, makes ψ change with time, so it has no "
            "fixed point"
        )
    state = drift.start
    if settle:
        (settled,) = states(drift, np.array([settle]), looser=100).values
        state = settled if np.isfinite(settled).all() else state
    with np.errstate(all="ignore"):
        state, error = _zero(drift, state)
        if (finer := refinement.at_state(drift, state)) is not drift:
            state, error = _zero(finer, state)
        return _described(drift, state, error)


def symmetric_guess(model: Model) -> Overlaps:
    """The symmetric plateau of erf at p = k and P = I, as γ_eff → 0 (Saad and Solla, 1995)."""
    p, k = model.p, model.k
    Q = np.full((p, p), 1 / (2 * k - 1))
    M = np.full((p, k), (k * (2 * k - 1)) ** -0.5)
    return starts.placed(Overlaps(Q, M), model)


def random_at_infinite_d(model: Model) -> Overlaps:
    return starts.placed(Overlaps(np.eye(model.p), np.zeros((model.p, model.k))), model)


def end_of_symmetric_solution(model: Model) -> FixedPoint:
    """Where the ODE goes from the random start at d = ∞, which treats all students alike.

    At a finite γ_eff they need not be identical there, as they are on the `plateau`.
    """
    # The part of a student outside the teachers' span shrinks at a rate of order γ_eff.
    time = _TIME_TO_THE_END / min(model.gamma_eff, 1)
    return near(model, random_at_infinite_d(model), settle=time)


def plateau(model: Model, ode: str = "full") -> FixedPoint:
    """The saddle on which all students are alike. If there is none, it is a stable point."""
    # With one teacher, the symmetric guess is that teacher: a minimum, however large γ is.
    first = near(model, symmetric_guess(model), ode) if model.k > 1 else None
    if first is not None and not first.is_stable:
        return first
    try:
        second = near(model, random_at_infinite_d(model), ode, settle=SETTLING_TIME)
        if np.abs(second.blocks["M"]).max() < 1e-6 and not second.is_stable:
            return second
    except ValueError:
        pass
    return first or near(model, symmetric_guess(model), ode)
