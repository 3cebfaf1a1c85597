"""How a small deviation X from the ODE moves over a short time: X → AX + N(0, W).

A′ = Dψ A and W′ = Dψ W + W Dψᵀ + Σ, from A = I and W = 0.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import BarycentricInterpolator

from sgdlimit.problem.schedules import Stretch
from sgdlimit.problem.state import DIVERGED, Array
from sgdlimit.theory import jacobian
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.linear import Linearisation
from sgdlimit.theory.stepping import TOLERANCES, explicit_method, in_stretch, rounding_of_time

_NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2  # Where in a step Dψ and Σ are evaluated.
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


def _mean_path(drift: Drift, stretch: Stretch, first: Array, length: float) -> Any:
    """SciPy's solution for this long from the stretch's beginning, which is its time 0.

    With a schedule, a last entry sums its square. The steps then follow it even where ψ is 0.
    """
    psi = in_stretch(drift, stretch)

    def rates(since: float, state: Array) -> Array:
        if not drift.reads_time:
            return psi(since, state)
        _, schedule = drift.of_time(stretch.inside(stretch.begin + since))
        return np.append(psi(since, state[:-1]), schedule**2)

    tolerance = max(TOLERANCES[drift.accuracy], rounding_of_time(drift, stretch, first))
    path = solve_ivp(
        rates,
        (0, length),
        np.append(first, [0] * drift.reads_time),
        explicit_method(drift),
        rtol=max(tolerance, 1e-9),
        atol=max(tolerance, 1e-11),
        dense_output=True,
    )
    if np.abs(path.y[: len(first)]).max() >= DIVERGED or not path.success:
        raise ValueError("the ODE cannot be solved up to the last time, so it has no fluctuations")
    return path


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


def transitions(linear: Linearisation, t: Array, feedback: bool) -> Iterator[Transition]:
    """Short ones that land on each of the times. Without `feedback`, Dψ is taken as 0.

    Dψ and Σ are interpolated within each step of the ODE's solver.
    """
    if t[-1] == 0:
        return
    drift, generator = linear.drift, np.random.default_rng(0)
    jacobians = [linear.jacobian]
    if drift.accuracy != "exact":
        jacobians.append(jacobian.replicate(drift))

    def coefficients(path: Any, stretch: Stretch, since: float) -> Array:
        state, time = path.sol(since)[: len(drift.start)], stretch.inside(stretch.begin + since)
        noises = [linear.step_covariance(state, _POINTS, generator, time) for _ in range(2)]
        rates = [each(state, time) for each in jacobians] if feedback else [0 * noises[0]]
        return np.array([*rates, *noises])

    first = drift.start
    for stretch in drift.stretches(t[-1]):
        end = min(stretch.end, t[-1])
        path = _mean_path(drift, stretch, first, end - stretch.begin)
        edges = np.unique([*np.minimum(stretch.begin + path.t[:-1], end), end])
        yield from _along(functools.partial(coefficients, path, stretch), edges, t)
        first = path.y[: len(first), -1]


def _along(coefficients: Callable[[float], Array], edges: Array, t: Array) -> Iterator[Transition]:
    """Through the solver's steps between these edges, from the first of which `coefficients`
    counts its time."""
    known = [coefficients(0)]
    for first, last in itertools.pairwise(edges):
        known = [known[-1], *map(coefficients, first - edges[0] + (last - first) * _NODES[1:])]
        coefficients_at = _interpolated(known, first, last)
        rate = max(np.linalg.norm(each[0], 2) for each in known[::2])
        stops = np.unique([first, *t[(t > first) & (t < last)], last])
        for stop, next_stop in itertools.pairwise(stops):
            next_wanted = min(t[np.searchsorted(t, next_stop)], edges[-1]) - edges[0]
            steps_a_time = max(max(rate, 1 / next_wanted) / _STRIDE, 4 / (last - first))
            count = math.ceil((next_stop - stop) * steps_a_time)
            for begin, end in itertools.pairwise(np.linspace(stop, next_stop, count + 1)):
                yield _transition(coefficients_at, begin, end)
