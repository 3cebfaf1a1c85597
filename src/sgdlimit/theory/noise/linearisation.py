"""The ODE linearised along its solution: how a small deviation X moves over a short time.

X obeys dX = Dψ X dt + Σ^½ dB. Here Dψ is the Jacobian of the drift ψ, and Σ is the covariance of
one step of SGD divided by its time δt. X has every distinct entry of the overlaps and of any
variables, since noise breaks the start's symmetry. Over a short time, X makes the *transition*
X → AX + N(0, W), where

    A′ = Dψ A  and  W′ = Dψ W + W Dψᵀ + Σ,  from A = I and W = 0.

`Linearisation` gives Dψ and Σ at one state. They are costly, so `transitions` finds them only at a
few *nodes* in each step of the ODE's solver, and interpolates. Σ is a closed form where
`closed_covariance.py` has one, and is otherwise sampled. There are two estimates of Σ, and of Dψ
too where it is not exact, so that `fluctuations.py` can tell its error from their gap.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.interpolate import BarycentricInterpolator
from scipy.linalg import block_diag

from sgdlimit.problem import activations
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory import sizes
from sgdlimit.theory.drift.jacobian import Jacobian, Measure, entry_scales, perturbed_jacobian
from sgdlimit.theory.drift.many_states import sampled_rates
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import recognition, risk, sobol
from sgdlimit.theory.noise.closed_covariance import closed_covariance
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import sliding
from sgdlimit.theory.solving.trajectory import Step, explicit_steps

_NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2  # As shares of a step.
_END_INSET = 1e-6  # The share of a step by which its first and last nodes are moved into it.
# A step is halved, at most so often, until its nodes give the square of the schedule's factor at
# these other shares to within the tolerance.
_MAX_HALVINGS, _TEST_SHARES, _SCHEDULE_TOLERANCE = 20, np.array([0.05, 0.3, 0.7, 0.95]), 1e-5
_MIN_TRANSITIONS, _MAX_TRANSITIONS = 4, 10**5  # In one piece, for its Dψ alone.
_SPARE_STEPS = 2000  # The solver may take so many beyond those that the horizon accounts for.
_COVARIANCE_POINTS = 2**13  # For each of the two estimates of Σ.
# Their rates are found for so many numbers at a time, which stay in the processor's cache.
_RATES_AT_ONCE, _MIN_POINTS_AT_ONCE = 2**17, 512
# The terms of Σ's closed form cancel where learning ends. Σ is sampled after all if rounding could
# change a variance by this share, which is about the error of sampling.
_MAX_ROUNDING_SHARE = 1e-2
# The points are spread wider, at most so often, while one has over this share of Σ's trace.
_MAX_WIDENINGS, _MAX_POINT_SHARE = 2, 0.04
# The longest transition, as a share of the time for which a deviation lasts. That is 1/‖Dψ‖, or the
# time since ψ last changed abruptly. The largest deviation in between is then known to within 1%.
_MAX_TRANSITION_SHARE = 1 / 16
# Matrices are stacked along a first axis: one or two Dψ and then the two Σ, or likewise A and W.
_LINEAR, _NOISES = slice(None, -2), slice(-2, None)


def _polynomial_degree(model: Model) -> int:
    """Return the higher degree of the students' and the teachers' activation. One that is not a
    polynomial counts as 0."""
    both = recognition.activations_of(graph_of(model))
    return max(*(len(activations.coefficients(sigma)) for sigma in both), 1) - 1


def _points_towards(
    normals: Array, shares: Array, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Return new points and their probabilities, which reach further where the old ones mattered.

    `normals` has the old points, and `shares` has each one's share of the sum that they gave. A
    coordinate's new variance is its mean square, weighted by those shares, and at least 1. That is
    the cross-entropy method of importance sampling.
    """
    count, dimensions = normals.shape
    variances = np.maximum(shares @ normals**2, 1)
    standard, _ = sobol.weighted_normals(dimensions, count, generator, variance=1)
    exponents = standard**2 @ (1 - variances) / 2
    probabilities = np.exp(exponents - exponents.max())
    return standard * np.sqrt(variances), probabilities / probabilities.sum()


class Linearisation:
    """Dψ, as the function `jacobian`, and Σ at any state of the `drift`, which has every entry."""

    def __init__(self, model: Model, start: Overlaps) -> None:
        self._model, self._P = model, risk.teacher_overlaps(model, start)
        weights = term_weights(model, "full")
        # A constant in the state would alter the solver's steps, and so the sampled paths.
        self.drift = Drift(model, start, weights, symmetric=False, keeps_constants=False)
        self.jacobian = Jacobian(self.drift)

    def largest_eigenvalue(self, state: Array) -> float:
        """Return the largest real part of an eigenvalue of Dψ."""
        return float(np.linalg.eigvals(self.jacobian(state)).real.max())

    def risk_gradient(self, state: Array, t: float) -> Array:
        return Measure(self.drift, self._P, "risk").gradient(state, t)

    def covariance_estimates(
        self, state: Array, t: float, generators: Iterable[np.random.Generator]
    ) -> Array:
        """Return two estimates of Σ, whose gap shows their error. If Σ is sampled, each takes its
        points from one of the two `generators`."""
        if closed := closed_covariance(self.drift, state, t):
            errors = np.diagonal(closed.error)
            if (errors <= _MAX_ROUNDING_SHARE * closed.value.diagonal()).all():
                return np.array([closed.value + np.diag(errors), closed.value - np.diag(errors)])
        return np.array([self.step_covariance(state, _COVARIANCE_POINTS, x, t) for x in generators])

    def step_covariance(
        self, state: Array, point_count: int, generator: np.random.Generator, t: float = 0
    ) -> Array:
        """Return Σ, the covariance of a step's change of the state divided by δt, from so many
        scrambled Sobol' points. The samples in a step's batch are independent."""
        model, eigenvalues = self._model, bands(self._model).eigenvalues
        input_count = graph_of(model).step.input_count
        field_count = len(eigenvalues) * (model.p + model.k) * input_count
        dimensions = field_count + inputs.normal_count(graph_of(model))
        inputs.check_sampled_dimensions(dimensions)
        # Each band of the inputs' spectrum gives an independent part of each input's fields.
        covariance = block_diag(*(eigenvalues[:, None, None] * self.drift.band_omegas(state)))
        values, vectors = np.linalg.eigh(covariance)
        # The points are most even in their first coordinates. The very first is the label's noise,
        # and the next ones get the largest variances of the fields.
        root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
        fields = slice(1, 1 + field_count)
        # A polynomial's moments lie in the tails, so the points are spread wider, and weighted.
        variance = 1 + 2 * _polynomial_degree(model) / field_count
        normals, probability = sobol.weighted_normals(
            dimensions, point_count, generator, variance, widened=fields
        )
        for widenings in range(_MAX_WIDENINGS + 1):
            parts = root @ normals.T[fields].reshape(len(root), -1)
            parts = parts.reshape(len(eigenvalues), -1, input_count, point_count)
            draws = np.delete(normals.T, fields, axis=0)
            deviations = np.empty((len(state), point_count))
            at_once = max(_RATES_AT_ONCE // len(state), _MIN_POINTS_AT_ONCE)
            for chunk in (slice(i, i + at_once) for i in range(0, point_count, at_once)):
                samples = parts[..., chunk], draws[:, chunk]
                deviations[:, chunk] = sampled_rates(self.drift, state[:, None], *samples, t)
            deviations -= (deviations @ probability)[:, None]
            deviations *= np.sqrt(probability)
            squares = np.einsum("ep,ep->p", deviations, deviations)
            if widenings == _MAX_WIDENINGS or not squares.max() > _MAX_POINT_SHARE * squares.sum():
                break
            # A few points make up Σ, so most of it may lie beyond them all.
            normals, probability = _points_towards(normals, squares / squares.sum(), generator)
        return np.asarray(deviations @ deviations.T / model.batch)


class Transition(NamedTuple):
    """X → AX + N(0, W), from the end of the previous transition up to the time `end`."""

    end: float
    A: Array  # Over (estimate, entry, entry). There are two estimates only if ψ is not exact.
    W: Array  # Over (estimate, entry, entry), with two estimates.


class _Piece(NamedTuple):
    """A part of one of the solver's steps, along which Dψ and Σ are smooth. Its times are on the
    solver's clock, which starts anew in each *interval* of time in which the schedule is smooth."""

    step: Step
    begin: float
    end: float

    def at(self, share: float) -> tuple[Array, float]:
        """Return the state and the model's time t at this share of the way. The ends are taken from
        just inside, since ψ may jump there."""
        interval, solver = self.step.interval, self.step.solver
        elapsed = self.begin + (self.end - self.begin) * np.clip(share, _END_INSET, 1 - _END_INSET)
        state = solver.dense_output()(np.array([elapsed]))[:, 0]
        return state, interval.inside(interval.begin + elapsed)


def _split_for_schedule(piece: _Piece, depth: int = 0) -> Iterator[_Piece]:
    """Yield the piece, cut up until its nodes resolve the schedule. Σ changes with the schedule
    even where ψ is 0, and the solver's steps are then long."""
    drift, interval = piece.step.drift, piece.step.interval
    if drift.reads_time and depth < _MAX_HALVINGS:
        elapsed = piece.begin + (piece.end - piece.begin) * np.append(_NODES, _TEST_SHARES)
        times = map(interval.inside, interval.begin + elapsed)
        squares = np.square([drift.time_values(t)[1] for t in times])
        fitted = BarycentricInterpolator(_NODES, squares[: len(_NODES)], rng=0)(_TEST_SHARES)
        if np.abs(fitted - squares[len(_NODES) :]).max() > _SCHEDULE_TOLERANCE * squares.max():
            middle = (piece.begin + piece.end) / 2
            for half in piece._replace(end=middle), piece._replace(begin=middle):
                yield from _split_for_schedule(half, depth + 1)
            return
    yield piece


def _solve_in_pieces(drift: Drift, horizon: float) -> list[_Piece]:
    """Return the ODE's solution up to the horizon, or raise a ValueError if it diverges sooner."""
    max_steps = _SPARE_STEPS + 4 * round(sizes.prediction_steps(drift.model, 0, horizon))
    pieces: list[_Piece] = []
    with np.errstate(all="ignore"):
        for step in explicit_steps(drift, horizon, max_steps):
            pieces += _split_for_schedule(_Piece(step.frozen(), step.solver.t_old, step.solver.t))
    is_whole = pieces and pieces[-1].end >= horizon - pieces[-1].step.interval.begin
    if not is_whole or drift.has_diverged(pieces[-1].at(1)[0]):
        raise ValueError("the ODE cannot be solved up to the last time, so it has no fluctuations")
    return pieces


def _coefficient_function(
    linear: Linearisation, drift: Drift, feedback: bool, generator: np.random.Generator
) -> Callable[[Array, float], Array]:
    """Return a function of the state and the time that gives the stack of Dψ and Σ. The drift may
    *slide* along a jump that ψ points at from both sides, so that SGD spends a share on each."""
    jacobians = [Jacobian(drift)]
    if drift.accuracy != "exact":
        jacobians.append(perturbed_jacobian(drift))

    def covariances(state: Array, t: float) -> Array:
        if not isinstance(drift, sliding.SlidingDrift):
            return linear.covariance_estimates(state, t, [generator, generator])
        # The steps on each side count by their shares, and the jumps undo a part of their noise.
        sides = drift.sides(state, t)
        seeds = [generator.integers(2**32) for _ in range(2)]  # All sides take the same points.
        below, *above = (
            linear.covariance_estimates(side, t, map(np.random.default_rng, seeds))
            for side in sides.states
        )
        mixed = below + np.tensordot(sides.shares(), np.array(above) - below, 1)
        return np.asarray(sides.projection() @ mixed @ sides.projection().T)

    def coefficients(state: Array, t: float) -> Array:
        noises = covariances(state, t)
        slopes = [jacobian(state, t) for jacobian in jacobians] if feedback else [0 * noises[0]]
        return np.array([*slopes, *noises])

    return coefficients


def _matrix_rates(coefficients: Array, matrices: Array) -> Array:
    """Return the stack of A′ and W′, from that of Dψ and Σ and that of A and W."""
    jacobians = coefficients[_LINEAR]
    rates = np.concatenate([jacobians @ matrices[_LINEAR], jacobians @ matrices[_NOISES]])
    rates[_NOISES] += rates[_NOISES].swapaxes(1, 2) + coefficients[_NOISES]
    return rates


def _runge_kutta_transition(coefficients: Array, begin: float, end: float) -> Transition:
    """Return one classical Runge-Kutta step, from the coefficients at its beginning, its middle and
    its end. It is short, so a solver's error control would be wasted."""
    left, middle, right = coefficients
    first, h = np.zeros_like(left), end - begin
    first[_LINEAR] = np.eye(first.shape[-1])
    k1 = _matrix_rates(left, first)
    k2 = _matrix_rates(middle, first + h / 2 * k1)
    k3 = _matrix_rates(middle, first + h / 2 * k2)
    k4 = _matrix_rates(right, first + h * k3)
    last = first + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return Transition(end, last[_LINEAR], last[_NOISES])


def _transitions_in(piece: _Piece, at_nodes: list[Array], t: Array) -> Iterator[Transition]:
    """Yield the transitions through a piece, from the stacks of Dψ and Σ at its nodes. One ends at
    each of the times `t` that lie in the piece."""
    interval, changed_at = piece.step.interval, piece.step.changed_at
    first, last = (min(interval.begin + time, interval.end) for time in (piece.begin, piece.end))
    if piece.end >= interval.end - interval.begin:  # Rounding must not leave it short of a record.
        last = interval.end
    if not first < last:
        return
    # The interpolation is in shares of the piece, which may be only a few roundings long.
    at_shares = BarycentricInterpolator(_NODES, np.array(at_nodes), rng=0)
    scales = entry_scales(piece.at(0.5)[0])
    rate = max(np.linalg.norm(stack[0] * scales / scales[:, None], 2) for stack in at_nodes[::2])
    if not rate * (last - first) / _MAX_TRANSITION_SHARE < _MAX_TRANSITIONS:
        raise ValueError(f"near t = {first:.3g}, Dψ is too large for the fluctuations to be found")
    stops = np.unique([first, *t[(t > first) & (t < last)], last])
    for stop, next_stop in itertools.pairwise(stops):
        age_at_next_record = min(t[np.searchsorted(t, next_stop)], interval.end) - changed_at
        density = max(rate, 1 / age_at_next_record) / _MAX_TRANSITION_SHARE
        density = max(density, _MIN_TRANSITIONS / (last - first))
        count = math.ceil((next_stop - stop) * density)
        for begin, end in itertools.pairwise(np.linspace(stop, next_stop, count + 1)):
            if begin < end:
                shares = (np.array([begin, (begin + end) / 2, end]) - first) / (last - first)
                yield _runge_kutta_transition(at_shares(shares), begin, end)


def transitions(linear: Linearisation, t: Array, feedback: bool) -> Iterator[Transition]:
    """Yield short transitions from the time 0 on, one of which ends at each sorted time above 0.
    Without `feedback`, Dψ is taken to be 0."""
    if t[-1] == 0:
        return
    generator = np.random.default_rng(0)
    previous: _Piece | None = None
    at_nodes: list[Array] = []
    across_jumps = np.eye(len(linear.drift.start))  # What jumps since the last transition do to X.
    has_had_noise = False
    for piece in _solve_in_pieces(linear.drift, t[-1]):
        step = piece.step
        before = previous.step if previous else None
        if not before or step.changed_at != before.changed_at or step.drift is not before.drift:
            # ψ has changed abruptly, so this piece cannot share a node with the previous one.
            coefficients = _coefficient_function(linear, step.drift, feedback, generator)
            at_nodes = [coefficients(*piece.at(0))]
            if previous and before and feedback and step.interval == before.interval:
                # A run that is ahead crosses a jump sooner, and the *saltation* matrix does that to
                # X. The earlier state tells it from which side the solution came.
                earlier, time = previous.at(0)[0], previous.at(1)[1]
                jump = sliding.saltation(before.drift, step.drift, earlier, before.solver.y, time)
                across_jumps = jump @ across_jumps
        at_nodes = [at_nodes[-1], *(coefficients(*piece.at(share)) for share in _NODES[1:])]
        # The deviation X is 0 until there is noise, so Dψ is taken to be 0 until then. The true one
        # may be infinite, as it is for a perceptron that starts on its teacher.
        has_had_noise = has_had_noise or any(stack[_NOISES].any() for stack in at_nodes)
        stacks = at_nodes if has_had_noise else [np.zeros_like(stack) for stack in at_nodes]
        for end, A, W in _transitions_in(piece, stacks, t):
            yield Transition(end, A @ across_jumps, W)
            across_jumps = np.eye(len(across_jumps))
        previous = piece
