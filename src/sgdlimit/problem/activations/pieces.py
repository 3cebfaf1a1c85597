"""Where an activation jumps or bends, found from its values.

The line is cut at *knots* into pieces, on each of which σ and σ′ are polynomials to within a
tolerance. Quadrature that stops at every knot is then accurate at any norm.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from sgdlimit.problem.activations import user_code
from sgdlimit.problem.activations.definitions import NAMES, AnyActivation, formula
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.formulas import feature_points
from sgdlimit.problem.state import Array

_DEGREE = 15
_TOLERANCE = 1e-11
_NARROWEST = 1e-13
_MOST_HALVES = 1000  # The most pieces that are halved at once.
_MOST_KNOTS = 128  # On each side of 0.
_NEAR = 16  # The |x| up to which a formula is searched for landmarks, or code on a grid.
_FINE_POINTS = 2**17  # In each unit of x, on that grid.
_STRETCH = 2**9  # Of its points, for which one cut is made.
_NARROW = 0.005
# The first cuts. No field of a run that has not diverged gets past the last.
_EDGES = np.concatenate([np.arange(64) / 8, 2.0 ** np.arange(3, 20)])

# Where a piece is sampled: densely, and almost up to its ends.
_SAMPLES = np.cos(np.linspace(np.pi, 0, 48)) * (1 - 1e-12)
_BASIS = chebyshev.chebvander(_SAMPLES, _DEGREE)
_FIT = np.linalg.pinv(_BASIS)


class SmoothPieces(NamedTuple):
    knots: Array
    reach: float  # Past this |x|, σ has more detail than the knots follow.
    jumps: Array  # The knots at which σ jumps.
    slope_jumps: Array  # The knots at which σ′ jumps.
    two_slopes: tuple[float, float] | None  # Left and right, if σ is two straight lines from 0.

    @property
    def has_narrow_piece(self) -> bool:
        """Whether it has a feature that could lie between the points of a sample."""
        return bool((np.diff(self.knots) < _NARROW).any())


def _sampled(activation: AnyActivation, low: Array, high: Array) -> tuple[Array, Array]:
    """Points in each of some pieces, and σ and σ′ there, along a new first axis."""
    x = ((high + low) / 2)[..., None] + ((high - low) / 2)[..., None] * _SAMPLES
    return x, np.array(values_and_slopes(activation, x))


def _misses(found: Array, fitted: Array, scale: Array) -> Array:
    """Whether each piece's fit is poor. One in which σ overflows is left as it is."""
    size = np.maximum(np.abs(found).max(axis=-1), scale[:, None])
    return np.asarray((np.abs(found - fitted).max(axis=-1) > _TOLERANCE * size).any(axis=0))


def _irregular_points(activation: AnyActivation, side: int, scale: Array) -> Array:
    """Return the worst |x| in each short stretch of a fine grid on which σ or σ′ is not smooth."""
    points = []
    for first in range(_NEAR):
        x = first + (np.arange(_FINE_POINTS + 4) - 1.5) / _FINE_POINTS
        values = np.array(values_and_slopes(activation, side * x))
        sizes = np.maximum(np.abs(values[:, 2:-2]), scale[:, None])
        misfit = np.nan_to_num(np.abs(np.diff(values, 4)) / sizes).max(axis=0).reshape(-1, _STRETCH)
        rough = np.flatnonzero(misfit.max(axis=1) > _TOLERANCE)
        points.append(x[2 + _STRETCH * rough + misfit[rough].argmax(axis=1)])
    return np.concatenate(points)[:_MOST_HALVES]


def _first_edges(activation: AnyActivation, side: int, scale: Array) -> Array:
    """Return the cuts that bring narrow features into view. A formula shows where it does anything.
    Python functions are searched on a fine grid, and at each number that their code holds."""
    if not isinstance(activation, str):
        numbers = np.abs(user_code.numbers_in(activation.source))
        numbers = numbers[numbers < _EDGES[-1]][:_MOST_HALVES]
        found = np.union1d(numbers, _irregular_points(activation, side, scale))
    elif activation in NAMES:
        return _EDGES
    else:
        try:
            found = feature_points.find([formula(activation)], lambda x: {"x": side * x}, _NEAR)
        except ValueError as error:
            raise ValueError(f"the activation {activation}: {error}") from None
    gaps = np.abs(found[:, None] - _EDGES).min(axis=1)
    return np.union1d(_EDGES, found[gaps > 1e-9])


def _halved(activation: AnyActivation, side: int, scale: Array) -> tuple[Array, float]:
    """Edges from 0 outwards, between which the fit is good, and the |x| up to which that holds."""
    first = _first_edges(activation, side, scale)
    edges, reach = [first], np.inf
    low, high = first[:-1], first[1:]
    while len(low):
        _, found = _sampled(activation, side * low, side * high)
        poor = _misses(found, found @ _FIT.T @ _BASIS.T, scale)
        poor &= high - low > _NARROWEST * np.maximum(high, 1)
        low, high = low[poor], high[poor]
        if len(low) > _MOST_HALVES:
            reach = low[_MOST_HALVES]
            low, high = low[:_MOST_HALVES], high[:_MOST_HALVES]
        middle = (low + high) / 2
        edges.append(middle)
        low, high = np.sort([*low, *middle]), np.sort([*middle, *high])
    every = np.sort(np.concatenate(edges))
    return side * every[every <= reach], reach


def _joined(activation: AnyActivation, edges: Array, scale: Array) -> list[float]:
    """The edges that are needed, once neighbours that one polynomial fits are joined."""
    x, found = _sampled(activation, edges[:-1], edges[1:])
    knots: list[float] = []
    first = 0
    for last in range(2, len(edges)):
        low, high = edges[first], edges[last]
        _, whole = _sampled(activation, np.array(low), np.array(high))
        inside = (2 * x[first:last].reshape(1, -1) - low - high) / (high - low)
        fitted = chebyshev.chebval(inside, _FIT @ whole.T)
        there = found[:, first:last].reshape(fitted.shape)
        if not np.isfinite(whole).all() or _misses(there, fitted, scale).item():
            first = last - 1
            if abs(edges[first] - (knots or [0])[-1]) > 10 * _NARROWEST * max(abs(high), 1):
                knots.append(edges[first])
        if len(knots) > _MOST_KNOTS:
            break
    return knots


def _jumping(activation: AnyActivation, knots: Array, scale: Array) -> Array:
    """Whether σ, and whether σ′, jumps at each knot."""
    distances = np.outer([-1e-10, 1e-10, -1e-7, 1e-7], np.maximum(np.abs(knots), 1))
    around = np.array(values_and_slopes(activation, knots + distances))
    near, far = around[:, :2], around[:, 2:]
    unbounded = np.abs(near).max(axis=1) > 3 * np.abs(far).max(axis=1) + scale[:, None] + 1
    if unbounded.any():
        raise ValueError(
            f"the activation {activation} or its slope has no bound near x = "
            f"{knots[unbounded.any(axis=0)][0]:.6g}, so SGD's steps have no variance"
        )
    gap = np.abs(near[:, 1] - near[:, 0])
    return np.asarray(gap > 0.5 * np.abs(far[:, 1] - far[:, 0]) + 1e-9 * scale[:, None])


def _two_slopes(activation: AnyActivation, knots: Array) -> tuple[float, float] | None:
    x = np.outer([-1, 1], [1, 1e-9, 1e5])
    values, slopes = values_and_slopes(activation, x)
    straight = np.allclose(values, x * slopes[:, :1], rtol=1e-14, atol=0)
    if len(knots) == 1 and straight and (slopes == slopes[:, :1]).all():
        return float(slopes[0, 0]), float(slopes[1, 0])
    return None


@functools.cache
def smooth_pieces(activation: AnyActivation) -> SmoothPieces:
    with np.errstate(all="ignore"):
        typical = np.abs(values_and_slopes(activation, np.linspace(-4, 4, 400)))
        scale = np.quantile(typical, 0.9, axis=1)
        found, reach = [0.0], np.inf
        for side in -1, 1:
            edges, followed = _halved(activation, side, scale)
            kept = _joined(activation, edges, scale)
            reach = min(reach, followed, abs(kept[-1]) if len(kept) > _MOST_KNOTS else np.inf)
            found += kept
        knots = np.sort(found)
        of_value, of_slope = _jumping(activation, knots, scale)
        return SmoothPieces(
            knots, reach, knots[of_value], knots[of_slope], _two_slopes(activation, knots)
        )
