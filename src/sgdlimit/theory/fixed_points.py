"""Zeros of ψ."""

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.linear import Linearisation

_SMALL_DRIFT = 1e-14
_MOST_STEPS = 200
_MOST_HALVINGS = 30


def _newton_step(linear: Linearisation, state: Array) -> Array | None:
    """A state at which |ψ| is smaller, if there is one in Newton's direction."""
    psi, jacobian = linear.drift(state), linear.jacobian(state)
    if not np.isfinite(jacobian).all():
        return None
    step = np.linalg.lstsq(jacobian, psi, rcond=1e-8)[0]
    for halvings in range(_MOST_HALVINGS):
        trial: Array = state - step / 2**halvings
        if np.linalg.norm(linear.drift(trial)) < np.linalg.norm(psi):
            return trial
    return None


def fixed_point(linear: Linearisation) -> Array:
    """A zero of ψ near the start, by Newton's method.

    Zeros often form a continuum, where Dψ is singular. The least-norm step does not move along it,
    so the zero that is found is the guess's own. SciPy's root finders do move along it.
    """
    state = linear.drift.start
    with np.errstate(all="ignore"):
        for _ in range(_MOST_STEPS):
            size = np.linalg.norm(linear.drift(state))
            if size < _SMALL_DRIFT:
                return state
            better = _newton_step(linear, state)
            if better is None:
                break
            state = better
    raise ValueError(f"found no fixed point near this guess: |ψ| stopped falling at {size:.2g}")


def plateau_guess(model: Model) -> Overlaps:
    """The symmetric plateau of erf at p = k and P = I, as γ_eff → 0 (Saad and Solla, 1995)."""
    p, k = model.p, model.k
    Q = np.full((p, p), 1 / (2 * k - 1))
    M = np.full((p, k), (k * (2 * k - 1)) ** -0.5)
    return Overlaps(Q, M)
