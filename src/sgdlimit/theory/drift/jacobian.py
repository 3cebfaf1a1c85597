"""Derivatives in the ODE's state, by central differences: the Jacobian Dψ, and measures' gradients.

Fixed points, fluctuations and optimal schedules all need them. The *state* is a flat array, whose
*entries* are the overlaps Ω and any variables, and the drift ψ is its rate. A *step* in this file
is how far a difference moves one entry. Three things constrain it:

- The overlaps of real weights lie in the *cone* of positive semidefinite matrices. Only an *exact*
  ψ, which is an analytic closed form, has a value outside it. A closed form with signs of fields
  has square roots at the cone's edge, so its steps must be short beside the distance to that edge.
- A step must not cross a jump of ψ. Those lie at the zeros of *switches*, which are functions of
  the state such as b in the equation `decay = abs(b)`. See `switches.py`.
- A *rough* ψ is a mean over sampled points of something that jumps. It has a tiny jump for each
  point, so it needs a wide step.
"""

import numpy as np

from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import bands, measures_need_bands
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.drift import errors, many_states
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import risk
from sgdlimit.theory.means.factored_averager import FactoredAverager
from sgdlimit.theory.means.measures import methods
from sgdlimit.theory.means.measures.closed import ClosedMeasure
from sgdlimit.theory.means.quadrature import points
from sgdlimit.theory.means.step_means import default_point_count

STEP = 1e-5  # The differences are then good to about 1e-10.
WIDE_STEP = 1e-2  # This spans many of the small jumps of a rough ψ.
LARGE_ENTRY = 4  # Above this size, an entry's steps and errors are relative to it.
_MIN_STEP_SHARE = 1e-4  # A step shrinks with the least Q_jj, but not below this share of itself.
_CONE_MARGIN = 2  # Differences are centred so many steps inside the cone, to leave room to spare.
# Near the cone's edge, a closed form's step shrinks so that so many steps fit before that edge.
_STEPS_TO_EDGE = 100
_MIN_SHARE_AT_EDGE = 1e-2  # It keeps this share of its length, or rounding would swamp it.
_MIN_TEACHER_SHARE = 1e-8  # An eigenvalue of P that is below this share of the largest counts as 0.
_MAX_SWITCH_MOVE = 4  # A switch may move by so many steps, in units of its pole's or bend's width.
_MAX_HALVINGS = 40  # So many take a step that would cross a jump on both sides below rounding.
_JUST_ABOVE = 1e-3  # On a jump, a difference's lower point is this share of a step above it.


def entry_scales(state: Array) -> Array:
    """Return the factor on each entry's steps and errors, which is 1 unless the entry is large."""
    return np.asarray(np.maximum(np.abs(state) / LARGE_ENTRY, 1))


def into_cone(drift: Drift, states: Array, margin: float = 0) -> Array:
    """Return a state, or states over (entry, state), moved into the cone by at least the margin.

    Every student's Q_jj is raised by just enough that no eigenvalue of Ω is below the margin. That
    cannot be reached if an eigenvalue of the teachers' P is itself below the margin.
    """
    if states.ndim == 1:
        omega = drift.omega(states)
    else:
        omega = many_states.field_covariances(drift, drift.band_omegas_at_states(states)).T
    # Ω − margin is in the cone if and only if Q − margin − M (P − margin)⁻¹ Mᵀ is.
    k = drift.model.k
    variances, axes = np.linalg.eigh(omega[..., -k:, -k:].reshape(-1, k, k)[0])
    is_kept = variances > _MIN_TEACHER_SHARE * variances[-1]
    room = np.maximum(variances - margin, variances / 2)[is_kept]
    in_span = omega[..., :-k, -k:] @ (axes[:, is_kept] / np.sqrt(room))
    outside_span = omega[..., :-k, :-k] - in_span @ in_span.swapaxes(-1, -2)
    shortfall = np.maximum(margin - np.linalg.eigvalsh(outside_span)[..., 0], 0)
    # With a spectrum, Ω adds up the overlaps of each band of input coordinates, times the band's
    # eigenvalue. Only the band with the largest is changed, and the state holds it times a scale.
    eigenvalues = bands(drift.model).eigenvalues
    band = eigenvalues.argmax()
    rise = shortfall * drift.entries.band_scales[band] / eigenvalues[band]
    moved = states.copy()
    moved[drift.entries.length_places()[band]] += rise
    return moved


def centre_and_step(drift: Drift, state: Array, step: float) -> tuple[Array, float]:
    """Return the state on which to centre differences, and their step, which is at most this one.

    An exact ψ has a value outside the cone too, and needs no change. For any other ψ, the centre is
    moved a few steps into the cone.
    """
    if drift.accuracy == "exact":
        return state, step
    return _inside_cone(drift, state, step, drift.has_closed_form)


def _inside_cone(drift: Drift, state: Array, step: float, is_closed: bool) -> tuple[Array, float]:
    """Return `centre_and_step` for a function of the state that has values only in the cone."""
    omega = drift.omega(state)
    share = min(max(omega.diagonal()[: -drift.model.k].min(), _MIN_STEP_SHARE), 1)
    if is_closed:
        distance = np.linalg.eigvalsh(omega)[0]
        share = min(share, max(distance / (_STEPS_TO_EDGE * STEP), _MIN_SHARE_AT_EDGE))
    return into_cone(drift, state, margin=_CONE_MARGIN * share * step), share * step


def _moves(drift: Drift, state: Array, t: float, step: float) -> tuple[Array, Array]:
    """Return the move up and the move down for each difference, over (entry, free entry).

    A move grows with its entry. It stays short beside the distance to a pole and beside the width
    of a smooth bend. It is 0 on a side where it would cross a jump or a kink.
    """
    is_free = drift.entries.is_free
    axes, lengths = np.eye(len(state))[:, is_free], step * entry_scales(state[is_free])
    if (switches := drift.switches) is None:
        return axes * lengths, axes * lengths
    values, gradients, _ = switches.slopes(state, t)
    # The mean over samples smooths a switch that reads the sample, and a drift that slides along a
    # jump takes care of that jump itself.
    matters = ~switches.reads_sample & ~drift.held_switches(state, t)
    is_pole = switches.is_pole & matters & (values != 0)
    widths = np.where(switches.is_bend, np.maximum(np.abs(values), 1), np.inf)
    widths[is_pole] = np.abs(values[is_pole])
    steepness = (np.abs(gradients[:, is_free]) / widths[:, None]).max(axis=0)
    lengths /= np.maximum(steepness * lengths / (_MAX_SWITCH_MOVE * step), 1)

    can_jump = matters & ~switches.is_bend
    has_side = can_jump & (np.abs(values) > 0)  # A switch that is 0 or NaN is on neither side.

    def stays_on_side(moves: Array) -> Array:
        moved = switches(state[:, None] + moves, t)[has_side]
        return np.asarray((np.sign(moved.T) == np.sign(values[has_side])).all(axis=1))

    halved = lengths.copy()
    for _ in range(_MAX_HALVINGS):
        may_rise, may_fall = stays_on_side(axes * halved), stays_on_side(-axes * halved)
        if not (is_hemmed_in := ~(may_rise | may_fall)).any():
            break
        halved[is_hemmed_in] /= 2
    # Exactly on a jump, ψ has a value of its own, so both points of the difference lie above it.
    # An entry that is still hemmed in by jumps is on them to within rounding.
    is_on_jump = is_hemmed_in | gradients[can_jump & (values == 0)][:, is_free].any(axis=0)
    moves = axes * np.where(is_hemmed_in, lengths, halved)
    up = np.where(is_on_jump | may_rise, moves, 0)
    down = np.where(is_on_jump, -_JUST_ABOVE * moves, np.where(may_fall, moves, 0))
    return up, down


def _differences(drift: Drift, state: Array, t: float, step: float) -> Array:
    state, step = centre_and_step(drift, state, step)
    up, down = _moves(drift, state, t, step)
    rates = many_states.rates(drift, state[:, None] + np.hstack([up, -down]), t)
    above, below = np.hsplit(rates, 2)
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
        elif isinstance(drift.averager, FactoredAverager):
            # Only ψ's variance term is then sampled, so the other terms keep the short step.
            smooth = drift.changed(weights=drift.weights._replace(variance=0.0))
            sampled = drift.changed(weights=drift.weights.only_variance())
            self._terms = [(smooth, step), (sampled, wide_step)]
        else:
            self._terms = [(drift, wide_step)]

    def __call__(self, state: Array, t: float = 0) -> Array:
        return np.asarray(sum(_differences(drift, state, t, step) for drift, step in self._terms))


def perturbed_jacobian(drift: Drift) -> Jacobian:
    """Return a second Jacobian, with other points and wider steps. Its gap to `Jacobian(drift)`
    estimates that one's error."""
    perturbed = errors.perturbed_drifts(drift)
    other = perturbed[0] if perturbed else drift
    if drift.is_sampled:
        # The drift averages several independent sets of points, and `other` has only one. That set
        # gets half as many points as they have together, or its own error would swamp the gap.
        other = other.changed(point_count=points.SCRAMBLES // 2 * default_point_count(drift.model))
    return Jacobian(other, step_factor=4)


class Measure:
    """A measure such as the risk, or a variable of one number, as a function of a drift's state.

    P has the teachers' overlaps, as `risk.teacher_overlaps` returns them.
    """

    def __init__(self, drift: Drift, P: Array, name: str) -> None:
        self._drift, self._P, self._name = drift, P, name
        self.is_rough = risk.is_rough(drift.model, P, name)
        method = name in graph_of(drift.model) and methods.method_for(drift.model, name)
        self._has_closed_signs = isinstance(method, ClosedMeasure) and method.means.has_signs

    def _blocks(self, states: Array) -> Arrays:
        entries, needs_bands = self._drift.entries, measures_need_bands(self._drift.model)
        return entries.unpack(states) | (entries.unpack_bands(states) if needs_bands else {})

    def __call__(self, states: Array, t: float) -> Array:
        """Return the measure at each of the states along the last axis."""
        drift, blocks = self._drift, self._blocks(states)
        values = risk.smooth_measure(drift.model, self._name, self._P, blocks, drift.alpha_at(t))
        return values.reshape(states.shape[:-1])

    def error(self, state: Array, t: float) -> float:
        """Return the numerical error of a line's mean at one state."""
        drift, name, blocks = self._drift, self._name, self._blocks(state)
        best = risk.measures(drift.model, self._P, blocks, drift.alpha_at(t), names=[name])
        value, error = best[name]
        return float(np.max(np.abs(self(state, t) - value) + error))

    def gradient(self, state: Array, t: float) -> Array:
        step = WIDE_STEP if self.is_rough else STEP
        if self._has_closed_signs and not self.is_rough:
            state, step = _inside_cone(self._drift, state, step, is_closed=True)
        lengths = step * entry_scales(state)
        up, down = self(np.array([state + np.diag(lengths), state - np.diag(lengths)]), t)
        return np.asarray((up - down) / (2 * lengths))
