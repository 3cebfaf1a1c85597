"""Cutting the real line into pieces on which an activation σ is smooth, from σ's values alone.

The cuts are called *knots*. Between two knots, σ and σ′ are polynomials to within a tolerance, so
quadrature that stops at every knot is accurate however large a field's variance is. The theory also
reads from the knots where σ jumps or has a kink.

Each side of 0 is treated by itself. Its first cuts are a fixed grid, and any place where σ may have
a narrow feature. A piece that a Chebyshev polynomial does not fit is halved, again and again. Then
neighbours that one polynomial fits are merged, and the cuts that remain are the knots.

In this file `side` is −1 or 1, and `scale` holds the typical sizes of σ and of σ′.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from sgdlimit.problem.activations import NAMES, AnyActivation, formula, user_code
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.formulas import feature_points
from sgdlimit.problem.state import Array

_DEGREE = 15  # Of the polynomial on each piece.
_FIT_TOLERANCE = 1e-11  # Relative to the larger of a function's size on the piece and its `scale`.
_MIN_WIDTH = 1e-13  # A narrower piece is not halved. Beyond |x| = 1, this is relative to |x|.
_MAX_ACTIVE_PIECES = 1000  # It bounds the pieces halved at once, and the cuts from each search.
_MAX_KNOTS = 128  # The search on each side of 0 stops at the first knot past so many.
_NARROW_WIDTH = 0.005  # A narrower piece could lie between the points of a sample.
_SEARCH_END = 16  # Narrow features are searched for up to this |x|.
_GRID_POINTS_PER_UNIT = 2**17  # Python functions are searched on a grid that is this fine.
_GRID_POINTS_PER_CUT = 2**9  # At most one cut is made among so many of that grid's points.
# The cuts that every σ starts with: each eighth up to 8, and then each power of 2. No field of a
# run that has not diverged gets past the last.
_FIXED_CUTS = np.concatenate([np.arange(64) / 8, 2.0 ** np.arange(3, 20)])

# A piece is mapped to [−1, 1] and sampled at these points, which reach almost up to its ends.
_SAMPLE_POINTS = np.cos(np.linspace(np.pi, 0, 48)) * (1 - 1e-12)
_BASIS = chebyshev.chebvander(_SAMPLE_POINTS, _DEGREE)
_FIT = np.linalg.pinv(_BASIS)  # It maps the samples to the coefficients of their least-squares fit.


class SmoothPieces(NamedTuple):
    knots: Array  # They are sorted, and 0 is always one.
    reach: float  # Past this |x|, σ has more detail than the knots follow.
    jumps: Array  # The knots at which σ jumps.
    slope_jumps: Array  # The knots at which σ′ jumps.
    two_slopes: tuple[float, float] | None  # Left and right, if σ is two straight lines from 0.

    @property
    def has_narrow_piece(self) -> bool:
        """True if σ has a feature that could lie between the points of a sample."""
        return bool((np.diff(self.knots) < _NARROW_WIDTH).any())


def _sample_pieces(activation: AnyActivation, low: Array, high: Array) -> tuple[Array, Array]:
    """Return the points x in the pieces from `low` to `high`, over (piece, point), and σ and σ′
    there, over (function, piece, point)."""
    x = ((high + low) / 2)[..., None] + ((high - low) / 2)[..., None] * _SAMPLE_POINTS
    return x, np.array(values_and_slopes(activation, x))


def _is_poor_fit(values: Array, fitted: Array, scale: Array) -> Array:
    """Return for each piece whether the fit misses σ or σ′. A piece where σ overflows passes."""
    size = np.maximum(np.abs(values).max(axis=-1), scale[:, None])
    return np.asarray((np.abs(values - fitted).max(axis=-1) > _FIT_TOLERANCE * size).any(axis=0))


def _rough_points(activation: AnyActivation, side: int, scale: Array) -> Array:
    """Return the roughest |x| in each short interval of a fine grid where σ or σ′ is not smooth.

    Roughness is measured by fourth differences, which use two more points on each side. The grid is
    shifted by half a spacing, so that it misses round numbers.
    """
    points = []
    for unit in range(_SEARCH_END):
        x = unit + (np.arange(_GRID_POINTS_PER_UNIT + 4) - 1.5) / _GRID_POINTS_PER_UNIT
        values = np.array(values_and_slopes(activation, side * x))
        sizes = np.maximum(np.abs(values[:, 2:-2]), scale[:, None])
        roughness = np.nan_to_num(np.abs(np.diff(values, 4)) / sizes).max(axis=0)
        roughness = roughness.reshape(-1, _GRID_POINTS_PER_CUT)
        rough = np.flatnonzero(roughness.max(axis=1) > _FIT_TOLERANCE)
        points.append(x[2 + _GRID_POINTS_PER_CUT * rough + roughness[rough].argmax(axis=1)])
    return np.concatenate(points)[:_MAX_ACTIVE_PIECES]


def _first_cuts(activation: AnyActivation, side: int, scale: Array) -> Array:
    """Return the |x| of the fixed cuts, and of those that bring narrow features into view.

    A formula shows where it does anything. Python functions are searched on a fine grid, and are
    also cut at each number that their code holds.
    """
    if not isinstance(activation, str):
        numbers = np.abs(user_code.numbers_in(activation.source))
        numbers = numbers[numbers < _FIXED_CUTS[-1]][:_MAX_ACTIVE_PIECES]
        features = np.union1d(numbers, _rough_points(activation, side, scale))
    elif activation in NAMES:
        return _FIXED_CUTS
    else:
        try:
            sigma = formula(activation)
            features = feature_points.find([sigma], lambda x: {"x": side * x}, _SEARCH_END)
        except ValueError as error:
            raise ValueError(f"the activation {activation}: {error}") from None
    gaps = np.abs(features[:, None] - _FIXED_CUTS).min(axis=1)
    return np.union1d(_FIXED_CUTS, features[gaps > 1e-9])  # A nearer one would leave a sliver.


def _halve_until_smooth(activation: AnyActivation, side: int, scale: Array) -> tuple[Array, float]:
    """Return cuts from 0 outwards between which the fit is good, and the |x| up to which it is."""
    first_cuts = _first_cuts(activation, side, scale)
    cuts = [first_cuts]
    reach = np.inf
    low, high = first_cuts[:-1], first_cuts[1:]
    while len(low):
        _, values = _sample_pieces(activation, side * low, side * high)
        is_poor = _is_poor_fit(values, values @ _FIT.T @ _BASIS.T, scale)
        is_poor &= high - low > _MIN_WIDTH * np.maximum(high, 1)
        low, high = low[is_poor], high[is_poor]
        if len(low) > _MAX_ACTIVE_PIECES:
            reach = low[_MAX_ACTIVE_PIECES]
            low, high = low[:_MAX_ACTIVE_PIECES], high[:_MAX_ACTIVE_PIECES]
        middle = (low + high) / 2
        cuts.append(middle)
        low, high = np.sort([*low, *middle]), np.sort([*middle, *high])
    all_cuts = np.sort(np.concatenate(cuts))
    return side * all_cuts[all_cuts <= reach], reach


def _merge_neighbours(activation: AnyActivation, cuts: Array, scale: Array) -> list[float]:
    """Return the cuts that are still needed once neighbours that one polynomial fits are merged."""
    x, values = _sample_pieces(activation, cuts[:-1], cuts[1:])
    knots: list[float] = []
    first = 0
    for last in range(2, len(cuts)):
        # One polynomial is fitted from cut `first` to cut `last`, and tested on the pieces between.
        low, high = cuts[first], cuts[last]
        _, merged_values = _sample_pieces(activation, np.array(low), np.array(high))
        mapped_x = (2 * x[first:last].reshape(1, -1) - low - high) / (high - low)
        fitted = chebyshev.chebval(mapped_x, _FIT @ merged_values.T)
        actual = values[:, first:last].reshape(fitted.shape)
        if not np.isfinite(merged_values).all() or _is_poor_fit(actual, fitted, scale).item():
            first = last - 1
            # Halving leaves several of the narrowest pieces around a jump. One knot serves for all.
            previous = knots[-1] if knots else 0
            if abs(cuts[first] - previous) > 10 * _MIN_WIDTH * max(abs(high), 1):
                knots.append(cuts[first])
        if len(knots) > _MAX_KNOTS:
            break
    return knots


def _jumps_at(activation: AnyActivation, knots: Array, scale: Array) -> Array:
    """Return, over (function, knot), whether σ and σ′ jump there. Refuse a steep pole.

    A pair of points around each knot is compared with a pair that is 1000 times further out. Across
    a jump, the near pair keeps over half of the change. A pole is steep if the near pair has over
    3 times the size. The terms in `scale` keep rounding and small values from passing for either.
    """
    distances = np.outer([-1e-10, 1e-10, -1e-7, 1e-7], np.maximum(np.abs(knots), 1))
    around = np.array(values_and_slopes(activation, knots + distances))
    near, far = around[:, :2], around[:, 2:]
    is_unbounded = np.abs(near).max(axis=1) > 3 * np.abs(far).max(axis=1) + scale[:, None] + 1
    if is_unbounded.any():
        raise ValueError(
            f"the activation {activation} or its slope has no bound near x = "
            f"{knots[is_unbounded.any(axis=0)][0]:.6g}, and the theory needs one"
        )
    near_change = np.abs(near[:, 1] - near[:, 0])
    return np.asarray(near_change > 0.5 * np.abs(far[:, 1] - far[:, 0]) + 1e-9 * scale[:, None])


def _two_slopes(activation: AnyActivation, knots: Array) -> tuple[float, float] | None:
    """Return the slopes left and right of 0 if σ is two straight lines from there, as relu is."""
    x = np.outer([-1, 1], [1, 1e-9, 1e5])  # An ordinary, a tiny and a huge x on each side.
    values, slopes = values_and_slopes(activation, x)
    is_straight = np.allclose(values, x * slopes[:, :1], rtol=1e-14, atol=0)
    if len(knots) == 1 and is_straight and (slopes == slopes[:, :1]).all():
        return float(slopes[0, 0]), float(slopes[1, 0])
    return None


@functools.cache
def smooth_pieces(activation: AnyActivation) -> SmoothPieces:
    """Return σ's knots and what it does at them, or refuse a σ if it or σ′ has a steep pole."""
    with np.errstate(all="ignore"):
        sizes = np.abs(values_and_slopes(activation, np.linspace(-4, 4, 400)))
        scale = np.quantile(sizes, 0.9, axis=1)  # Unlike the maximum, it ignores a narrow spike.
        all_knots = [0.0]
        reach = np.inf
        for side in -1, 1:
            cuts, cuts_reach = _halve_until_smooth(activation, side, scale)
            side_knots = _merge_neighbours(activation, cuts, scale)
            knots_reach = abs(side_knots[-1]) if len(side_knots) > _MAX_KNOTS else np.inf
            reach = min(reach, cuts_reach, knots_reach)
            all_knots += side_knots
        knots = np.sort(all_knots)
        value_jumps, slope_jumps = _jumps_at(activation, knots, scale)
        two_slopes = _two_slopes(activation, knots)
        return SmoothPieces(knots, reach, knots[value_jumps], knots[slope_jumps], two_slopes)
