"""Finding the places where a formula in one variable jumps, turns or bends, even very briefly.

A *feature point* is one at which some *part*, the result of an operation, has a peak or a trough,
or passes −1, 0 or 1. Every jump and kink is one, and tanh and the like bend while their arguments
are in that range. Between two feature points no part turns, so a pulse cannot hide there from a
solver that looks at both ends. Schedules (formulas in the time) and activations are searched so.

The parts are searched from the innermost outwards, each between the points that are known so far.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Call, Formula, nodes
from sgdlimit.problem.state import Array, Arrays

SAME_POINT_TOLERANCE = 4e-15  # Two points whose relative distance is less than this are one.
_MAX_POINTS = 100_000  # In the whole search, which goes an eighth past the end.
_SAMPLES_PER_GAP = 16  # Between each two neighbours among the points that are known so far.
_OCTAVES = 64  # The search starts with a point in each of this many octaves below the end.
_FLAT_TOLERANCE = 1e-14  # A smaller relative change between two samples may be rounding.
_BISECTIONS = 56  # They narrow a gap down to rounding.
_NO_JUMPS = np.empty(0)

_Curve: TypeAlias = Callable[[Array], Array]


def _varying_parts(formulas: Iterable[Formula]) -> Iterator[Call]:
    """Yield each operation that reads a symbol, after its own operands.

    min(x, y) and max(x, y) have their kinks where x − y is 0, so that is yielded too.
    """
    for part in nodes(formulas):
        if isinstance(part, Call) and part.symbols:
            if part.name in ("min", "max"):
                yield Call("-", part.operands)
            yield part


def _subdivide(points: Array, counts: Array | int) -> Array:
    """Return the sorted points, with each gap between them cut into `counts` equal ones."""
    places = np.concatenate([[0], np.cumsum(np.broadcast_to(counts, len(points) - 1))])
    return np.asarray(np.interp(np.arange(places[-1] + 1), places, points))


def _turning_points(curve: _Curve, x: Array) -> Array:
    """Return the curve's peaks and troughs, by ternary search wherever its samples at x turn."""
    y = curve(x)
    rises = np.diff(y)
    moving = np.flatnonzero(np.abs(rises) > _FLAT_TOLERANCE * np.abs(y[1:]))
    directions = np.sign(rises[moving])
    turning = np.flatnonzero(np.diff(directions))
    # A turn lies between the start of one moving gap and the end of the next, past any flat ones.
    low = x[moving[turning]]
    high = x[moving[turning + 1] + 1]
    while (high - low > SAME_POINT_TOLERANCE * high).any():
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        is_beyond = directions[turning] * (curve(right) - curve(left)) > 0
        low, high = np.where(is_beyond, left, low), np.where(is_beyond, high, right)
    return np.asarray((low + high) / 2)


def _sides(y: Array) -> Array:
    """Return, over (test, value), the tests that change as y passes −1, 0 or 1, or becomes NaN."""
    return np.array([y < -1, y < 0, y > 0, y > 1, np.isnan(y)])


def _crossings(curve: _Curve, x: Array) -> Array:
    """Return where the curve passes −1, 0 or 1, or loses its value, by bisection between the x."""
    sides = _sides(curve(x))
    tests, gaps = np.nonzero(sides[:, 1:] != sides[:, :-1])
    low, high = x[gaps], x[gaps + 1]
    for _ in range(_BISECTIONS if len(gaps) else 0):
        middle = (low + high) / 2
        side = np.choose(tests, _sides(curve(middle)))
        is_beyond = side == sides[tests, gaps]
        low, high = np.where(is_beyond, middle, low), np.where(is_beyond, high, middle)
    return np.asarray(high[low > 0])  # A crossing at 0 itself is outside the range.


def find(
    formulas: Iterable[Formula],
    inputs: Callable[[Array], Arrays],
    end: float,
    jumps: Array = _NO_JUMPS,
) -> Array:
    """Return the formulas' feature points x in (0, end), sorted.

    `inputs(x)` gives the values of the formulas' symbols. They must be smooth between the `jumps`,
    which count as feature points too. A formula with too many points is refused.
    """

    def curve_of(part: Formula) -> _Curve:
        return lambda x: arrays.evaluate(part, inputs(x))

    # The search goes past the end, so that a turn just before it has samples on both sides.
    octaves = np.concatenate([[0], end * 2.0 ** np.arange(-_OCTAVES, 1), [end * 1.125]])
    just_before_jumps = jumps * (1 - SAME_POINT_TOLERANCE)
    first_points = np.union1d(octaves, just_before_jumps)
    features = jumps
    with np.errstate(all="ignore"):
        for part in dict.fromkeys(_varying_parts(formulas)):
            points = np.union1d(first_points, features)
            curve = curve_of(part)
            if part.name in ("sin", "cos"):
                # Each gap is cut into about as many as it holds half periods.
                phases = np.abs(np.diff(curve_of(part.operands[0])(points)))
                counts = np.ceil(np.nan_to_num(phases / np.pi, posinf=0)).clip(1)
                _check_count(counts.sum())
                points = _subdivide(points, counts)
            samples = _subdivide(points, _SAMPLES_PER_GAP)
            turns = _turning_points(curve, samples[1:])  # No search could narrow down to x = 0.
            crossings = _crossings(curve, np.union1d(samples, turns))
            # A turn is found only roughly, so it gives way to a kink or a jump at the same place.
            features = distinct(np.union1d(features, crossings))
            features = np.union1d(features, turns[_is_far(turns, features)])
            _check_count(len(features))
    return features[features < end * (1 - SAME_POINT_TOLERANCE)]


def distinct(points: Array) -> Array:
    """Return sorted positive points, less each that only rounding parts from the one before."""
    return np.asarray(points[np.diff(points, prepend=0) > SAME_POINT_TOLERANCE * points])


def _is_far(points: Array, others: Array) -> Array:
    """Return for each point whether all the sorted `others` are over ten tolerances from it."""
    margin = 10 * SAME_POINT_TOLERANCE * points
    return np.asarray(others.searchsorted(points - margin) == others.searchsorted(points + margin))


def _check_count(count: float) -> None:
    if count > _MAX_POINTS:
        raise ValueError(f"it turns or jumps over {_MAX_POINTS:,} times, which is the limit")
