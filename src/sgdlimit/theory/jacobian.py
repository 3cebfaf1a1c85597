"""Dψ, by central differences."""

import numpy as np

from sgdlimit.problem.model import bands
from sgdlimit.problem.state import Array
from sgdlimit.theory import recognition
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.means import usual_points
from sgdlimit.theory.quadrature import points

STEP = 1e-5  # The differences are then good to about 1e-10.
WIDE_STEP = 1e-2  # It spans many of the small jumps of a rough ψ.


def inside(drift: Drift, state: Array, margin: float) -> Array:
    """The nearest state with longer students, from which no difference leaves the cone."""
    shortfall = max(margin - np.linalg.eigvalsh(drift.omega(state))[0], 0)
    eigenvalues = bands(drift.model).eigenvalues
    top, moved = eigenvalues.argmax(), state.copy()
    moved[drift.entries.lengths()[top]] += shortfall * drift.entries.units[top] / eigenvalues[top]
    return moved


def _differences(drift: Drift, state: Array, t: float, step: float) -> Array:
    if drift.accuracy != "exact":  # Such a ψ has no values outside the semidefinite cone.
        shortest = drift.omega(state).diagonal()[: -drift.model.k].min()
        step *= min(max(shortest, 1e-4), 1)
        state = inside(drift, state, 4 * step)
    steps = step * np.eye(len(state))
    found = np.zeros_like(steps)
    for entry in np.flatnonzero(drift.is_free):
        up, down = (drift.bounded(state + sign * steps[entry], t).value for sign in (1, -1))
        found[:, entry] = (up - down) / (2 * step)
    return found


class Jacobian:
    """`wider` multiplies its steps, so that its error can be judged.

    An entry that is not free has a column of zeros.
    """

    def __init__(self, drift: Drift, wider: float = 1) -> None:
        self._terms = [(drift, wider * STEP)]
        if drift.accuracy == "rough":
            self._terms = [(drift, wider * WIDE_STEP)]
            if recognition.is_plain(drift.model):  # Then only ψ_var is sampled.
                smooth = drift.changed(weights=drift.weights._replace(variance=0.0))
                sampled = drift.changed(weights=drift.weights.only_variance())
                self._terms = [(smooth, wider * STEP), (sampled, wider * WIDE_STEP)]

    def __call__(self, state: Array, t: float = 0) -> Array:
        return np.asarray(sum(_differences(drift, state, t, step) for drift, step in self._terms))


def replicate(drift: Drift) -> Jacobian:
    """A second Jacobian. Its gap to the drift's own is about that one's error, or more."""
    other = [*drift.replicates(), drift][0]
    if not recognition.is_plain(drift.model):  # One set, with half of the points of all.
        other = other.changed(points=points.SETS // 2 * usual_points(drift.model))
    return Jacobian(other, wider=4)
