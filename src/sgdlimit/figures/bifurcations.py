"""Branches of fixed points, as a panel's series."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.figures.charts import Series, Style
from sgdlimit.problem.state import Array

LEGEND_KEY: Sequence[tuple[Style, str]] = (
    ("line", "stable"),
    ("dashed", "unstable"),
    ("points", "reached"),
)
# Branches that part as a square root gain 2.4 times as much in their first step as in their second.
_MOST_STEEPENING = 4


class Junction(NamedTuple):
    """The value of x at which a branch ends on another. Both are given by their rows."""

    x: float
    row: int
    other: int


class _Segment(NamedTuple):
    x: tuple[float, float]
    y: tuple[float, float]
    place: int  # It has the stability that its branch has at this place among the x.


def _joining(x: Array, heights: Array, junction: Junction, is_risk: bool) -> _Segment | None:
    """Return the segment from a branch's last value to the other branch's line, or at a fold to the
    middle between the two.

    Two points meet only up to a symmetry, which can change anything but the risk. So there is no
    segment if the branches are not seen to head for each other.
    """
    own, other = heights[junction.row], heights[junction.other]
    after = int(np.searchsorted(x, junction.x))
    for here, there in (after, after - 1), (after - 1, after):
        if 0 < after < len(x) and np.isfinite(own[here]) and np.isnan(own[there]):
            break
    else:
        return None
    share, inner = (junction.x - x[here]) / (x[there] - x[here]), 2 * here - there
    if not is_risk and 0 <= inner < len(x):
        gap, next_gap = np.abs(own - other)[[here, inner]]
        lengths = abs(junction.x - x[here]) / abs(x[inner] - x[here])
        if gap > _MOST_STEEPENING * abs(next_gap - gap) * max(lengths, 1):
            return None
    if np.isnan(other[there]):
        height = (own[here] + other[here]) / 2
    else:
        first = own[here] if np.isnan(other[here]) else other[here]
        height = first + share * (other[there] - first)
    return (
        _Segment((x[here], junction.x), (own[here], height), here) if np.isfinite(height) else None
    )


def _segments(x: Array, y: Array, changes: Sequence[float]) -> list[_Segment]:
    """Cut a branch into two segments between each two values, at which its stability may change: at
    any of `changes` that lies there, and otherwise halfway."""
    segments = []
    for left in np.flatnonzero(np.isfinite(y[:-1] + y[1:])).tolist():
        xs, ys = x[left : left + 2], y[left : left + 2]
        cut = next((each for each in changes if xs[0] <= each <= xs[1]), xs.mean())
        height = float(np.interp(cut, xs, ys))
        segments += [
            _Segment((xs[0], cut), (ys[0], height), left),
            _Segment((cut, xs[1]), (height, ys[1]), left + 1),
        ]
    return segments


def _level_mark(x: Array, y: Array) -> list[_Segment]:
    """Return a short level line for each value of a branch that has no segment."""
    middles = np.concatenate([x[:1], (x[:-1] + x[1:]) / 2, x[-1:]])
    places = np.flatnonzero(np.isfinite(y)).tolist()
    return [_Segment((middles[i], middles[i + 1]), (y[i], y[i]), i) for i in places]


def _line(segments: list[_Segment]) -> Array:
    """Join segments into rows of x and y, with NaN between any two that do not touch."""
    corners: list[tuple[float, float]] = []
    for first, last in sorted(sorted(zip(each.x, each.y, strict=True)) for each in segments):
        if not corners or corners[-1] != first:
            corners += [(first[0], np.nan), first] if corners else [first]
        corners.append(last)
    return np.transpose(corners)


def branch_series(
    x: Array,
    numbers: Array,
    heights: Array,
    unstable: Array,
    reached: Array,
    junctions: Sequence[Junction],
    is_risk: bool,
) -> list[Series]:
    """Return each branch's solid and dashed lines, and the dots. `heights`, `unstable` and
    `reached` are over (point, x)."""
    lines, x = [], x.astype(float)
    for row, (number, y) in enumerate(zip(numbers, heights, strict=True)):
        segments = _segments(x, y, [each.x for each in junctions if each.other == row])
        ends = (_joining(x, heights, each, is_risk) for each in junctions if each.row == row)
        segments = [*segments, *filter(None, ends)] or _level_mark(x, y)
        styles: dict[Style, Array] = {"line": unstable[row] == 0, "dashed": unstable[row] > 0}
        for style, has_style in styles.items():
            if shown := [each for each in segments if has_style[each.place]]:
                xs, ys = _line(shown)
                lines.append(Series(f"point {number}", xs, ys, style, row))
    where = np.nonzero(reached)
    return [*lines, Series("reached", x[where[1]], heights[where], "points", listed=False)]
