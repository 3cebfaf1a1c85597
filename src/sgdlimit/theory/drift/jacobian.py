"""Derivatives in the ODE's state, by central differences: the Jacobian Dψ, and measures' gradients.

Fixed points, fluctuations and optimal schedules all need them. The care here goes into the steps of
the differences. The overlaps Ω of real weights lie in the *cone* of positive semidefinite matrices,
and a drift ψ that is not a closed form has no value outside it. A step must not cross a jump of ψ
either. And a *rough* ψ, which is sampled from a step that jumps, needs a wide step.
"""

import numpy as np

from sgdlimit.problem.model import bands, measures_need_bands
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import errors, many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.quadrature import points
from sgdlimit.theory.means.step_means import default_point_count

STEP = 1e-5  # The differences are then good to about 1e-10.
WIDE_STEP = 1e-2  # This spans many of the small jumps of a rough ψ.
LARGE_ENTRY = 4  # Above this size, an entry's steps and errors are relative to it.
_MAX_HALVINGS = 40  # Of a step that would cross a jump on both sides.


def entry_scales(state: Array) -> Array:
    """Return the factor on each entry's steps and errors, which is 1 unless the entry is large."""
    return np.asarray(np.maximum(np.abs(state) / LARGE_ENTRY, 1))


def into_cone(drift: Drift, state: Array, margin: float) -> Array:
    """Return the state with each student's Q_jj raised by as much as the least eigenvalue of Ω is
    below the margin. That takes it into the cone, or nearer to it."""
    shortfall = max(margin - np.linalg.eigvalsh(drift.omega(state))[0], 0)
    entries, eigenvalues = drift.entries, bands(drift.model).eigenvalues
    top, moved = eigenvalues.argmax(), state.copy()
    moved[entries.length_places()[top]] += shortfall * entries.band_scales[top] / eigenvalues[top]
    return moved


def centre_and_step(drift: Drift, state: Array, step: float) -> tuple[Array, float]:
    """Return a state near this one, and a step of at most this size, such that ψ still has a value
    when any entry of that state is moved by that step."""
    if drift.accuracy == "exact":
        return state, step
    shortest = drift.omega(state).diagonal()[: -drift.model.k].min()
    step *= min(max(shortest, 1e-4), 1)
    return into_cone(drift, state, 4 * step), step


def _moves(drift: Drift, state: Array, t: float, step: float) -> tuple[Array, Array]:
    """Return the move up and the move down for each difference, over (entry, free entry).

    A move grows with its entry. It stays short beside the distance to a pole and the width of a
    bend, and it is left out on a side where it would cross a jump or a kink. `switches.py` defines
    those.
    """
    is_free = drift.entries.is_free
    axes, lengths = np.eye(len(state))[:, is_free], step * entry_scales(state[is_free])
    if (switches := drift.switches) is None:
        return axes * lengths, axes * lengths
    values, gradients, _ = switches.slopes(state, t)
    matters = ~switches.reads_sample & ~drift.held_switches(state, t)
    is_pole = switches.is_pole & matters & (values != 0)
    widths = np.where(switches.is_bend, np.maximum(np.abs(values), 1), np.inf)
    widths[is_pole] = np.abs(values[is_pole])
    steepness = (np.abs(gradients[:, is_free]) / widths[:, None]).max(axis=0)
    lengths /= np.maximum(steepness * lengths / (LARGE_ENTRY * step), 1)

    can_jump = matters & ~switches.is_bend
    rows = can_jump & (values != 0)

    def keep_their_signs(moves: Array) -> Array:
        return np.asarray((switches(state[:, None] + moves, t)[rows].T * values[rows] > 0).all(1))

    for _ in range(_MAX_HALVINGS):
        may_rise, may_fall = keep_their_signs(axes * lengths), keep_their_signs(-axes * lengths)
        if not (is_hemmed_in := ~(may_rise | may_fall)).any():
            break
        lengths[is_hemmed_in] /= 2
    # Exactly on a jump, ψ has a value of its own. Both points of the difference then lie above it.
    is_on_jump = gradients[can_jump & (values == 0)][:, is_free].any(axis=0)
    up, down = is_on_jump | may_rise | is_hemmed_in, np.where(is_on_jump, -1e-3, may_fall)
    return axes * lengths * up, axes * lengths * down


def _differences(drift: Drift, state: Array, t: float, step: float) -> Array:
    state, step = centre_and_step(drift, state, step)
    up, down = _moves(drift, state, t, step)
    above, below = (many_states.rates(drift, state[:, None] + moves, t) for moves in (up, -down))
    matrix = np.zeros((len(state), len(state)))
    matrix[:, drift.entries.is_free] = (above - below) / (up + down).sum(axis=0)
    return matrix


class Jacobian:
    """Dψ as a function of the state and the time. An entry that cannot change has a column of 0.

    `step_factor` multiplies the steps of the differences, so that their error can be judged.
    """

    def __init__(self, drift: Drift, step_factor: float = 1) -> None:
        step, wide_step = step_factor * STEP, step_factor * WIDE_STEP
        if drift.accuracy != "rough":
            self._terms = [(drift, step)]
        elif recognition.has_factored_step(drift.model):  # Only the variance term is sampled.
            smooth = drift.changed(weights=drift.weights._replace(variance=0.0))
            sampled = drift.changed(weights=drift.weights.only_variance())
            self._terms = [(smooth, step), (sampled, wide_step)]
        else:
            self._terms = [(drift, wide_step)]

    def __call__(self, state: Array, t: float = 0) -> Array:
        return np.asarray(sum(_differences(drift, state, t, step) for drift, step in self._terms))


def perturbed_jacobian(drift: Drift) -> Jacobian:
    """Return a second Jacobian, with other points and wider steps. Its gap to `Jacobian(drift)` is
    about as large as that one's error, or larger."""
    other = [*errors.perturbed_drifts(drift), drift][0]
    if not recognition.has_factored_step(drift.model):  # One scramble, with half of all the points.
        other = other.changed(point_count=points.SCRAMBLES // 2 * default_point_count(drift.model))
    return Jacobian(other, step_factor=4)


class Measure:
    """A measure such as the risk, or a variable of one number, as a function of a drift's state.

    P has the teachers' overlaps, as `risk.teacher_overlaps` returns them.
    """

    def __init__(self, drift: Drift, P: Array, name: str) -> None:
        self._drift, self._P, self._name = drift, P, name
        self.is_rough = risk.is_rough(drift.model, P, name)

    def __call__(self, states: Array, t: float) -> Array:
        """Return the measure at each of the states along the last axis."""
        drift = self._drift
        blocks = drift.entries.unpack(states)
        if measures_need_bands(drift.model):
            blocks |= drift.entries.unpack_bands(states)
        values = risk.smooth_measure(drift.model, self._name, self._P, blocks, drift.alpha_at(t))
        return values.reshape(states.shape[:-1])

    def gradient(self, state: Array, t: float) -> Array:
        lengths = (WIDE_STEP if self.is_rough else STEP) * entry_scales(state)
        up, down = self(np.array([state + np.diag(lengths), state - np.diag(lengths)]), t)
        return np.asarray((up - down) / (2 * lengths))
