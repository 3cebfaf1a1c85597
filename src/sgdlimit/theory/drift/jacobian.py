"""Dψ, and the gradient of a measure, by central differences."""

import numpy as np

from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import bands, measures_need_bands
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.quadrature import points, roughness
from sgdlimit.theory.means.quadrature.integrand import integrand_for
from sgdlimit.theory.means.step_means import default_point_count

STEP = 1e-5  # The differences are then good to about 1e-10.
WIDE_STEP = 1e-2  # It spans many of the small jumps of a rough ψ.
LARGE = 4  # An entry, or the slope of a level, above which a step is scaled to suit it.
_MOST_HALVINGS = 40


def inside(drift: Drift, state: Array, margin: float) -> Array:
    """The nearest state with longer students, from which no difference leaves the cone."""
    shortfall = max(margin - np.linalg.eigvalsh(drift.omega(state))[0], 0)
    eigenvalues = bands(drift.model).eigenvalues
    top, moved = eigenvalues.argmax(), state.copy()
    moved[drift.entries.lengths()[top]] += (
        shortfall * drift.entries.band_scales[top] / eigenvalues[top]
    )
    return moved


def for_differences(drift: Drift, state: Array, step: float) -> tuple[Array, float]:
    """A state near this one, and a step by which any of its entries can be moved."""
    if drift.accuracy == "exact":
        return state, step
    # Any other ψ has no values outside the semidefinite cone.
    shortest = drift.omega(state).diagonal()[: -drift.model.k].min()
    step *= min(max(shortest, 1e-4), 1)
    return inside(drift, state, 4 * step), step


def _steps(drift: Drift, state: Array, t: float, step: float) -> tuple[Array, Array]:
    """How far each free entry is moved up and down, over (entry, free entry).

    A step grows with its entry. It stays short beside the distance to a pole and the width of a
    bend, and it is left out on a side where it would cross a jump or a kink.
    """
    units = np.eye(len(state))[:, drift.is_free]
    lengths = step * np.maximum(np.abs(state[drift.is_free]) / LARGE, 1)
    if (levels := drift.switches) is None:
        return units * lengths, units * lengths
    values, gradients, _ = levels.slopes(state, t)
    is_searched = ~drift.decided_rows(state, t)
    is_pole = levels.is_pole & ~levels.reads_sample & is_searched & (values != 0)
    widths = np.where(levels.is_bend, np.maximum(np.abs(values), 1), np.inf)
    widths[is_pole] = np.abs(values[is_pole])
    steepness = (np.abs(gradients[:, drift.is_free]) / widths[:, None]).max(axis=0)
    lengths /= np.maximum(steepness * lengths / (LARGE * step), 1)
    can_jump = ~levels.is_bend & ~levels.reads_sample & is_searched
    rows = can_jump & (values != 0)
    for _ in range(_MOST_HALVINGS):
        may_rise, may_fall = (
            (levels(state[:, None] + x * units * lengths, t)[rows].T * values[rows] > 0).all(axis=1)
            for x in (1, -1)
        )
        if not (is_hemmed_in := ~(may_rise | may_fall)).any():
            break
        lengths[is_hemmed_in] /= 2
    # Exactly on a jump, ψ has a value of its own. Both points of the difference then lie above it.
    is_on_jump = gradients[can_jump & (values == 0)][:, drift.is_free].any(axis=0)
    up, down = is_on_jump | may_rise | is_hemmed_in, np.where(is_on_jump, -1e-3, may_fall)
    return units * lengths * up, units * lengths * down


def _differences(drift: Drift, state: Array, t: float, step: float) -> Array:
    state, step = for_differences(drift, state, step)
    up, down = _steps(drift, state, t, step)
    above, below = (many_states.rates(drift, state[:, None] + x, t) for x in (up, -down))
    rates = np.zeros((len(state), len(state)))
    rates[:, drift.is_free] = (above - below) / (up + down).sum(axis=0)
    return rates


class Jacobian:
    """`wider` multiplies its steps, so that its error can be judged.

    An entry that is not free has a column of zeros.
    """

    def __init__(self, drift: Drift, wider: float = 1) -> None:
        self._terms = [(drift, wider * STEP)]
        if drift.accuracy == "rough":
            self._terms = [(drift, wider * WIDE_STEP)]
            if recognition.has_factored_step(drift.model):  # Then only ψ_var is sampled.
                smooth = drift.changed(weights=drift.weights._replace(variance=0.0))
                sampled = drift.changed(weights=drift.weights.only_variance())
                self._terms = [(smooth, wider * STEP), (sampled, wider * WIDE_STEP)]

    def __call__(self, state: Array, t: float = 0) -> Array:
        return np.asarray(sum(_differences(drift, state, t, step) for drift, step in self._terms))


def replicate(drift: Drift) -> Jacobian:
    """A second Jacobian. Its gap to the drift's own is about that one's error, or more."""
    other = [*drift.replicates(), drift][0]
    if not recognition.has_factored_step(drift.model):  # One set, with half of the points of all.
        other = other.changed(points=points.SCRAMBLES // 2 * default_point_count(drift.model))
    return Jacobian(other, wider=4)


class Measure:
    """A measure or a variable of one number, as a function of a drift's state. P is as
    `risk.measures` takes it."""

    def __init__(self, drift: Drift, P: Array, name: str) -> None:
        self._drift, self._P, self._name = drift, P, name
        graph = graph_of(drift.model)
        is_sampled = (
            name in graph
            and drift.model.equations
            and not recognition.squared_combination(graph, name)
        )
        self.is_rough = bool(
            is_sampled
            and roughness.is_rough(drift.model, integrand_for(graph, (graph.line(name),)))
        )

    def __call__(self, states: Array, t: float) -> Array:
        """The states are along the last axis."""
        drift = self._drift
        blocks = drift.entries.unpack(states)
        if measures_need_bands(drift.model):
            blocks |= drift.entries.unpack_bands(states)
        found = risk.smooth_measure(drift.model, self._name, self._P, blocks, drift.alpha_at(t))
        return found.reshape(states.shape[:-1])

    def gradient(self, state: Array, t: float) -> Array:
        lengths = (WIDE_STEP if self.is_rough else STEP) * np.maximum(np.abs(state) / LARGE, 1)
        up, down = self(np.array([state + np.diag(lengths), state - np.diag(lengths)]), t)
        return np.asarray((up - down) / (2 * lengths))
