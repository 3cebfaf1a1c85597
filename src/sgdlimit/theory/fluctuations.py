"""The law of X = (Ω - Ω̄)/√δt as δt → 0: dX = Dψ X dt + Σ^½ dB. No SGD run enters it."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import BarycentricInterpolator

from sgdlimit.model import DIVERGED, Array, Arrays, Model
from sgdlimit.starts import Overlaps
from sgdlimit.theory.linear import Linearisation
from sgdlimit.theory.ode import states, tolerance

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
_NODES = (1 - np.cos(np.linspace(0, np.pi, 5))) / 2  # Where in a stretch Dψ and Σ are evaluated.
_POINTS = 2**13  # In each of two independent rules for Σ.
_STRIDE = 0.25  # The most that ‖Dψ‖ times a time step may be.
# A Brownian path's maximum lies this many of a step's deviations above its maximum on a grid
# (Broadie, Glasserman and Kou, 1997). It is -ζ(½)/√(2π).
_OVERSHOOT = 0.5826


def _transitions(
    linear: Linearisation, t: Array, feedback: bool
) -> Iterator[tuple[float, Array, Array]]:
    """Short steps that land on each of the times: (end, A, W), where X → AX + N(0, W).

    W comes twice, from independent rules for Σ. Dψ and Σ are interpolated within each step of the
    ODE's solver, and A′ = Dψ A and W′ = Dψ W + W Dψᵀ + Σ get a classical Runge-Kutta step.
    """
    drift, numbers = linear.drift, np.random.default_rng(0)
    options = {
        "rtol": max(tolerance(drift), 1e-9),
        "atol": max(tolerance(drift), 1e-11),
        "dense_output": True,
    }
    path = solve_ivp(lambda _, y: drift(y), (0, t[-1]), drift.start, "DOP853", **options)
    if not (path.success and np.abs(path.y).max() < DIVERGED):
        raise ValueError("the ODE diverges before the last time, so it has no fluctuations")

    def coefficients(time: float) -> Array:
        state = path.sol(time)
        noise = [linear.step_covariance(state, _POINTS, numbers) for _ in range(2)]
        return np.array([linear.jacobian(state) * feedback, *noise])

    def slope(given: Array, now: Array) -> Array:
        change: Array = given[0] @ now
        change[1:] += change[1:].swapaxes(1, 2) + given[1:]
        return change

    known = [coefficients(0)]
    origin = np.array([1, 0, 0])[:, None, None] * np.eye(len(drift.start))
    for first, last in itertools.pairwise(path.t):
        nodes = first + (last - first) * _NODES
        known = [known[-1], *map(coefficients, nodes[1:])]
        at = BarycentricInterpolator(nodes, np.array(known), rng=0)
        rate = max(np.linalg.norm(each[0], 2) for each in known[::2])
        for a, b in itertools.pairwise(np.unique([first, *t[(t > first) & (t < last)], last])):
            count = math.ceil((b - a) * max(rate / _STRIDE, 4 / (last - first)))
            for begin, end in itertools.pairwise(np.linspace(a, b, count + 1)):
                h, (left, middle, right) = end - begin, at([begin, (begin + end) / 2, end])
                k1 = slope(left, origin)
                k2 = slope(middle, origin + h / 2 * k1)
                k3 = slope(middle, origin + h / 2 * k2)
                k4 = slope(right, origin + h * k3)
                step = origin + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
                yield end, step[0], step[1:]


def sample(
    model: Model,
    start: Overlaps,
    t: Array,
    paths: int,
    feedback: bool = True,
    between: bool = False,
) -> tuple[Arrays, Array]:
    """Moments of X at the times, and sampled paths' largest |X| over them.

    Without `feedback`, Dψ is left out, which is wrong. With `between`, the largest |X| is over all
    times, not only these, which must then be close together.
    """
    linear, times = Linearisation(model, start), np.unique(t)
    size, numbers = len(linear.drift.start), np.random.default_rng(1)
    X = np.zeros((size, paths))
    V, largest = np.zeros((2, size, size)), np.zeros(X.shape[1])
    variances, moments = np.zeros((len(times), 2, size + 1)), np.zeros((len(times), 2))
    means, omega = states(linear.drift, times)[0], slice(linear.drift.overlaps)
    for end, A, W in _transitions(linear, times, feedback) if t[-1] else ():
        V = A @ V @ A.T + W
        values, vectors = np.linalg.eigh(noise := W.mean(axis=0))
        # The symmetric root, unlike the eigenvectors, does not depend on the library's choices.
        X = A @ X + (vectors * np.sqrt(values.clip(0))) @ vectors.T @ numbers.standard_normal(
            X.shape
        )
        if between:
            reach = np.abs(X) + _OVERSHOOT * np.sqrt(noise.diagonal().clip(0))[:, None]
            largest = np.maximum(largest, reach[omega].max(axis=0))
        if times[record := np.searchsorted(times, end)] == end:
            distance, gradient = np.abs(X[omega]).max(axis=0), linear.risk_gradient(means[record])
            largest = np.maximum(largest, distance)
            variances[record] = np.column_stack([V.diagonal(0, 1, 2), V @ gradient @ gradient])
            moments[record] = distance.mean(), largest.mean()
    rows = np.searchsorted(times, t)
    spread, each = (
        np.sqrt(variances.mean(axis=1).clip(0))[rows],
        np.sqrt(variances.clip(0))[..., :-1],
    )
    spreads = {f"{name}_std": x for name, x in linear.drift.unpack(spread[:, :-1]).items()}
    rule_error = np.abs(each[:, 0] - each[:, 1]).max() / 2 / (each.max() or 1)
    return spreads | {
        "risk_std": spread[:, -1],
        "distance_mean": moments[rows, 0],
        "running_error_mean": moments[rows, 1],
        "error_mean": np.asarray(largest.mean()),
        "error_se": largest.std(ddof=1) / np.sqrt(len(largest)),
        "std_relative_error": rule_error,
    }, largest


def predict(model: Model, start: Overlaps, t: Array, paths: int, feedback: bool = True) -> Arrays:
    arrays, largest = sample(model, start, t, paths, feedback)
    return arrays | {
        "quantile": np.array(QUANTILES),
        "error_quantile": np.quantile(largest, QUANTILES),
    }
