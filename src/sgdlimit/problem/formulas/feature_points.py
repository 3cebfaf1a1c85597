"""Where a formula in one variable does something, however briefly.

A *landmark* is a point at which some part of the formula turns, or passes -1, 0 or 1. Every jump
and kink is one, and each function does its bending within that range of its argument. Between two
landmarks no part turns, so a pulse cannot hide there from a solver that looks at both ends.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Call, Formula, nodes
from sgdlimit.problem.state import Array, Arrays

MOST = 100_000
SAME_POINT_TOLERANCE = 4e-15  # Two points that differ by less than this share are one.
_SAMPLES = 16  # In each gap between the points that are known so far.
_OCTAVES = 64  # Below the end, in which the search starts with a point each.
_ROUNDING = 1e-14
_NONE = np.empty(0)

_Curve: TypeAlias = Callable[[Array], Array]


def _parts(formulas: Iterable[Formula]) -> Iterator[Formula]:
    """The parts that vary, each after its own parts. The gap that min or max watches is one too."""
    for part in nodes(formulas):
        if isinstance(part, Call) and part.symbols:
            if part.name in ("min", "max"):
                yield Call("-", part.operands)
            yield part


def _subdivided(points: Array, counts: Array | int) -> Array:
    """The points, with each gap cut into so many equal ones."""
    places = np.concatenate([[0], np.cumsum(np.broadcast_to(counts, len(points) - 1))])
    return np.asarray(np.interp(np.arange(places[-1] + 1), places, points))


def _turns(curve: _Curve, x: Array) -> Array:
    """Its peaks and troughs, by ternary search around each sample at which it changes direction."""
    y = curve(x)
    rises = np.diff(y)
    moving = np.flatnonzero(np.abs(rises) > _ROUNDING * np.abs(y[1:]))
    directions = np.sign(rises[moving])
    turning = np.flatnonzero(np.diff(directions))
    low, high = x[moving[turning]], x[moving[turning + 1] + 1]
    while (high - low > SAME_POINT_TOLERANCE * high).any():
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        is_beyond = directions[turning] * (curve(right) - curve(left)) > 0
        low, high = np.where(is_beyond, left, low), np.where(is_beyond, high, right)
    return np.asarray((low + high) / 2)


def _sides(y: Array) -> Array:
    return np.array([y < -1, y < 0, y > 0, y > 1, np.isnan(y)])


def _crossings(curve: _Curve, x: Array) -> Array:
    """Where it passes -1, 0 or 1, or stops having a value, by bisection."""
    sides = _sides(curve(x))
    tests, gaps = np.nonzero(sides[:, 1:] != sides[:, :-1])
    low, high = x[gaps], x[gaps + 1]
    for _ in range(56 if len(gaps) else 0):
        middle = (low + high) / 2
        side = np.choose(tests, _sides(curve(middle)))
        is_beyond = side == sides[tests, gaps]
        low, high = np.where(is_beyond, middle, low), np.where(is_beyond, high, middle)
    return np.asarray(high[low > 0])


def find(
    formulas: Iterable[Formula], inputs: Callable[[Array], Arrays], end: float, jumps: Array = _NONE
) -> Array:
    """The sorted landmarks x in (0, end). The formulas' `inputs` at x are smooth between these
    `jumps`, which are landmarks too."""

    def curve_of(part: Formula) -> _Curve:
        return lambda x: arrays.evaluate(part, inputs(x))

    # The search goes past the end, so that a turn just before it has samples on both sides.
    octaves = np.concatenate([[0], end * 2.0 ** np.arange(-_OCTAVES, 1), [end * 1.125]])
    first_points, found = np.union1d(octaves, jumps * (1 - SAME_POINT_TOLERANCE)), jumps
    with np.errstate(all="ignore"):
        for part in dict.fromkeys(_parts(formulas)):
            points, curve = np.union1d(first_points, found), curve_of(part)
            if isinstance(part, Call) and part.name in ("sin", "cos"):
                phases = np.abs(np.diff(curve_of(part.operands[0])(points)))
                counts = np.ceil(np.nan_to_num(phases / np.pi, posinf=0)).clip(1)
                _check_count(counts.sum())
                points = _subdivided(points, counts)
            samples = _subdivided(points, _SAMPLES)
            turns = _turns(curve, samples)
            crossings = _crossings(curve, np.union1d(samples, turns))
            # A turn is found only roughly, so it gives way to a kink or a jump at the same place.
            found = distinct(np.union1d(found, crossings))
            found = np.union1d(found, turns[_is_far(turns, found)])
            _check_count(len(found))
    return found[found < end * (1 - SAME_POINT_TOLERANCE)]


def distinct(points: Array) -> Array:
    """Sorted positive points, less each that only rounding parts from the one before."""
    return np.asarray(points[np.diff(points, prepend=0) > SAME_POINT_TOLERANCE * points])


def _is_far(points: Array, others: Array) -> Array:
    margin = 10 * SAME_POINT_TOLERANCE * points
    return np.asarray(others.searchsorted(points - margin) == others.searchsorted(points + margin))


def _check_count(count: float) -> None:
    if count > MOST:
        raise ValueError(f"it turns or jumps over {MOST:,} times, which is the limit")
