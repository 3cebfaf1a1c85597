"""The ODE near a state: Dψ, and the covariance Σ of a step.

A state here is every distinct entry of Q, M and any variables, since noise breaks the start's
symmetry.

How a small deviation X from the ODE moves over a short time: X → AX + N(0, W).

A′ = Dψ A and W′ = Dψ W + W Dψᵀ + Σ, from A = I and W = 0.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.interpolate import BarycentricInterpolator
from scipy.linalg import block_diag
from scipy.special import ndtri
from scipy.stats import qmc

from sgdlimit.problem import activations
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory import sizes
from sgdlimit.theory.drift import jacobian
from sgdlimit.theory.drift.jacobian import Jacobian, Measure
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import risk
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.solving import sliding, trajectory
from sgdlimit.theory.solving.trajectory import Step


def _polynomial_degree(model: Model) -> int:
    """The higher of the student's and the teacher's, or 0 if neither is a polynomial."""
    counts = [
        len(activations.coefficients(x)) for x in (model.activation, teacher_activation(model))
    ]
    return max(*counts, 1) - 1


class Linearisation:
    def __init__(self, model: Model, start: Overlaps, ode: str = "full") -> None:
        self._model, self._P = model, risk.teacher_overlaps(model, start)
        self.drift = Drift(model, start, term_weights(model, ode), symmetric=False)
        self.jacobian = Jacobian(self.drift)

    def largest_eigenvalue(self, state: Array) -> float:
        """The largest real part among Dψ's."""
        return float(np.linalg.eigvals(self.jacobian(state)).real.max())

    def risk_gradient(self, state: Array, t: float) -> Array:
        return Measure(self.drift, self._P, "risk").gradient(state, t)

    def _inputs(
        self, omega: Array, points: int, generator: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """The fields, the draws' normals and the probability of each of some scrambled Sobol'
        points."""
        values, vectors = np.linalg.eigh(omega)
        # The points are most even in their first coordinates, so they get the largest variances.
        root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
        count = len(root) + inputs.normal_count(graph_of(self._model))
        normals = ndtri(qmc.Sobol(count, rng=generator).random(points) + 2.0**-31).T
        coordinates = normals[1 : 1 + len(root)]
        of_draws = np.vstack([normals[:1], normals[1 + len(root) :]])
        # A polynomial's moments lie in the tails, so the points are spread wider, and weighted.
        widened = 1 + 2 * _polynomial_degree(self._model) / len(root)
        probability = np.exp((1 - widened) / 2 * (coordinates**2).sum(axis=0))
        return np.sqrt(widened) * root @ coordinates, of_draws, probability / probability.sum()

    def step_covariance(
        self, state: Array, points: int, generator: np.random.Generator, t: float = 0
    ) -> Array:
        """Σ = Cov[(Ω' - Ω)/δt]. The samples of a step are independent."""
        eigenvalues, units = bands(self._model).eigenvalues, self._model.p + self._model.k
        draws = inputs.normal_count(graph_of(self._model))
        inputs.check_sampled_dimensions(len(eigenvalues) * units + draws)
        # Each band gives an independent part of the fields.
        covariances = eigenvalues[:, None, None] * self.drift.band_omegas(state)
        parts, of_draws, probability = self._inputs(block_diag(*covariances), points, generator)
        parts = parts.reshape(len(eigenvalues), -1, points)
        rates = self.drift.sampled_rates(state[:, None], parts, of_draws, t)
        deviations = (rates - (rates @ probability)[:, None]) * np.sqrt(probability)
        return np.asarray(deviations @ deviations.T / self._model.batch)


_NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2  # Where in a step Dψ and Σ are evaluated.
_BETWEEN_NODES = np.array([0.05, 0.3, 0.7, 0.95])
_INSIDE = 1e-6  # The share of a step by which its first and last nodes are moved into it.
_SCHEDULE_ERROR, _MOST_HALVINGS = 1e-5, 20
_MOST_TRANSITIONS = 10**5  # In one of the solver's steps.
_SPARE_STEPS = 2000  # Of the solver, beyond those that the horizon alone accounts for.
_POINTS = 2**13  # In each of two independent replicates for Σ.
# The most that a time step may be, over the time for which a deviation lasts: 1/‖Dψ‖, or the time
# since the stretch began. The largest deviation between the steps is then known to within 1%.
_STRIDE = 1 / 16
# Matrices are stacked: Dψ and then the two Σ, or A and then the two W. Where ψ is not exact, each
# of the two replicates has a Dψ and an A of its own.
_LINEAR = slice(None, -2)
_NOISES = slice(-2, None)


class Transition(NamedTuple):
    end: float
    A: Array  # There is one, or one for each replicate where ψ is not exact.
    W: Array  # There is one for each of Σ's two replicates.


class _Piece(NamedTuple):
    """A part of the ODE's solution, along which Dψ and Σ are smooth."""

    step: Step
    begin: float
    end: float

    def at(self, share: float) -> tuple[Array, float]:
        """The state and the time at this share of the way. The ends are taken from just inside,
        since ψ may jump there."""
        stretch, solver = self.step.stretch, self.step.solver
        since = self.begin + (self.end - self.begin) * np.clip(share, _INSIDE, 1 - _INSIDE)
        return solver.dense_output()(np.array([since]))[:, 0], stretch.inside(stretch.begin + since)


def _following_the_schedule(piece: _Piece, depth: int = 0) -> Iterator[_Piece]:
    """The piece, cut up until its nodes resolve the schedule. Σ changes with the schedule even
    where ψ is 0, and the solver's steps are long."""
    drift, stretch = piece.step.drift, piece.step.stretch
    if drift.reads_time and depth < _MOST_HALVINGS:
        since = piece.begin + (piece.end - piece.begin) * np.append(_NODES, _BETWEEN_NODES)
        squares = np.square([drift.of_time(stretch.inside(stretch.begin + x))[1] for x in since])
        fitted = BarycentricInterpolator(_NODES, squares[: len(_NODES)], rng=0)(_BETWEEN_NODES)
        if np.abs(fitted - squares[len(_NODES) :]).max() > _SCHEDULE_ERROR * squares.max():
            middle = (piece.begin + piece.end) / 2
            for half in piece._replace(end=middle), piece._replace(begin=middle):
                yield from _following_the_schedule(half, depth + 1)
            return
    yield piece


def _pieces(drift: Drift, horizon: float) -> list[_Piece]:
    """The solution up to the horizon."""
    most = _SPARE_STEPS + 4 * round(sizes.prediction_steps(drift.model, 0, horizon))
    pieces: list[_Piece] = []
    with np.errstate(all="ignore"):
        for step in trajectory.explicit_steps(drift, horizon, most):
            pieces += _following_the_schedule(_Piece(step.kept(), step.solver.t_old, step.solver.t))
    is_whole = pieces and pieces[-1].end >= horizon - pieces[-1].step.stretch.begin
    if not is_whole or drift.has_diverged(pieces[-1].at(1)[0]):
        raise ValueError("the ODE cannot be solved up to the last time, so it has no fluctuations")
    return pieces


def _slope(coefficients: Array, now: Array) -> Array:
    rates = coefficients[_LINEAR]
    change = np.concatenate([rates @ now[_LINEAR], rates @ now[_NOISES]])
    change[_NOISES] += change[_NOISES].swapaxes(1, 2) + coefficients[_NOISES]
    return change


def _transition(
    coefficients_at: Callable[[list[float]], Array], begin: float, end: float
) -> Transition:
    """One classical Runge-Kutta step. It is short, so a solver's error control would be wasted."""
    left, middle, right = coefficients_at([begin, (begin + end) / 2, end])
    origin = np.zeros_like(left)
    origin[_LINEAR] = np.eye(origin.shape[-1])
    h = end - begin
    k1 = _slope(left, origin)
    k2 = _slope(middle, origin + h / 2 * k1)
    k3 = _slope(middle, origin + h / 2 * k2)
    k4 = _slope(right, origin + h * k3)
    moved = origin + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return Transition(end, moved[_LINEAR], moved[_NOISES])


def _interpolated(known: list[Array], first: float, last: float) -> Callable[[list[float]], Array]:
    """Dψ and Σ inside a step, from their values at its nodes. The step may be only a few roundings
    long."""
    by_share = BarycentricInterpolator(_NODES, np.array(known), rng=0)
    return lambda times: by_share((np.array(times) - first) / (last - first))


def _coefficients(
    linear: Linearisation, drift: Drift, feedback: bool, generator: np.random.Generator
) -> Callable[[Array, float], Array]:
    """Dψ and Σ at a state and a time, for a drift that may slide along some jumps."""
    jacobians = [jacobian.Jacobian(drift)]
    if drift.accuracy != "exact":
        jacobians.append(jacobian.replicate(drift))

    def noise(state: Array, t: float) -> Array:
        if not isinstance(drift, sliding.SlidingDrift):
            return linear.step_covariance(state, _POINTS, generator, t)
        # The steps on each side count by their shares, and the jumps undo a part of their noise.
        sides, seed = drift.sides(state, t), generator.integers(2**32)
        below, *above = (
            linear.step_covariance(each, _POINTS, np.random.default_rng(seed), t)
            for each in sides.states
        )
        mixed = below + np.tensordot(sides.shares(), np.array(above) - below, 1)
        return np.asarray(sides.projection() @ mixed @ sides.projection().T)

    def coefficients(state: Array, t: float) -> Array:
        noises = [noise(state, t) for _ in range(2)]
        rates = [each(state, t) for each in jacobians] if feedback else [0 * noises[0]]
        return np.array([*rates, *noises])

    return coefficients


def transitions(linear: Linearisation, t: Array, feedback: bool) -> Iterator[Transition]:
    """Short ones that land on each of the times. Without `feedback`, Dψ is taken as 0.

    Dψ and Σ are interpolated within each step of the ODE's solver.
    """
    if t[-1] == 0:
        return
    generator, last, known = np.random.default_rng(0), None, list[Array]()
    across = np.eye(len(linear.drift.start))  # What the jumps since the last transition do to X.
    for piece in _pieces(linear.drift, t[-1]):
        step = piece.step
        if not last or step.changed_at != last.step.changed_at or step.drift is not last.step.drift:
            coefficients = _coefficients(linear, step.drift, feedback, generator)
            known = [coefficients(*piece.at(0))]
            if last and feedback and step.stretch == last.step.stretch:
                earlier, state, time = last.at(0)[0], last.step.solver.y, last.at(1)[1]
                jump = sliding.saltation(last.step.drift, step.drift, earlier, state, time)
                across = jump @ across
        known, last = [known[-1], *(coefficients(*piece.at(x)) for x in _NODES[1:])], piece
        for end, A, W in _along(piece, known, t):
            yield Transition(end, A @ across, W)
            across = np.eye(len(across))


def _along(piece: _Piece, known: list[Array], t: Array) -> Iterator[Transition]:
    """The transitions through a piece, from Dψ and Σ at its nodes."""
    stretch, changed_at = piece.step.stretch, piece.step.changed_at
    first, last = (min(stretch.begin + since, stretch.end) for since in (piece.begin, piece.end))
    if piece.end >= stretch.end - stretch.begin:  # Rounding must not leave it short of a record.
        last = stretch.end
    if not first < last:
        return
    coefficients_at = _interpolated(known, first, last)
    lengths = np.maximum(np.abs(piece.at(0.5)[0]) / jacobian.LARGE, 1)
    rate = max(np.linalg.norm(each[0] * lengths / lengths[:, None], 2) for each in known[::2])
    if not rate * (last - first) / _STRIDE < _MOST_TRANSITIONS:
        raise ValueError(f"near t = {first:.3g}, Dψ is too large for the fluctuations to be found")
    stops = np.unique([first, *t[(t > first) & (t < last)], last])
    for stop, next_stop in itertools.pairwise(stops):
        next_wanted = min(t[np.searchsorted(t, next_stop)], stretch.end) - changed_at
        steps_a_time = max(max(rate, 1 / next_wanted) / _STRIDE, 4 / (last - first))
        count = math.ceil((next_stop - stop) * steps_a_time)
        for begin, end in itertools.pairwise(np.linspace(stop, next_stop, count + 1)):
            if begin < end:
                yield _transition(coefficients_at, begin, end)
