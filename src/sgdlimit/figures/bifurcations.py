"""Turn branches of an ODE's fixed points into the series of a bifurcation diagram.

A *branch* follows one fixed point while a parameter x takes rising values. Its *height* is the
quantity that is plotted, and is NaN where the branch does not exist. A branch is solid where it is
stable and dashed where it is not. At a *junction*, which lies between two values of x, it ends on
another branch. The Python API's plot of fixed points uses `branch_series`.
"""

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
# How many times as fast a gap between branches may close at a junction as one step before it.
# Branches that part as a square root gain 2.4 times as much in their first step as in their second.
_MAX_STEEPENING = 4


class Junction(NamedTuple):
    """The value of x at which the branch `row` ends on the branch `other`. Both are rows of the
    array of heights."""

    x: float
    row: int
    other: int


class _Segment(NamedTuple):
    """A straight piece of a branch, given by its two ends."""

    x: tuple[float, float]
    y: tuple[float, float]
    column: int  # The piece has the stability that its branch has at this index of x.


def _segment_to_junction(
    x: Array, heights: Array, junction: Junction, is_risk: bool
) -> _Segment | None:
    """Return the segment from a branch's last value to the other branch's line, or at a fold to the
    middle between the two.

    Two fixed points meet only up to a symmetry, which can change any height but the risk. So unless
    the height `is_risk`, this returns None if the gap between the branches changes too slowly to
    close. It also does so if the branch does not end beside the junction, or the other is absent.
    """
    branch, other = heights[junction.row], heights[junction.other]
    after = int(np.searchsorted(x, junction.x))
    # Of the indices of x on the junction's two sides, the branch exists at `last` only.
    for last, beyond in (after, after - 1), (after - 1, after):
        if 0 < after < len(x) and np.isfinite(branch[last]) and np.isnan(branch[beyond]):
            break
    else:
        return None
    share = (junction.x - x[last]) / (x[beyond] - x[last])
    inner = 2 * last - beyond  # The neighbour of `last` that is further from the junction.
    if not is_risk and 0 <= inner < len(x):
        gap, next_gap = np.abs(branch - other)[[last, inner]]
        relative_length = abs(junction.x - x[last]) / abs(x[inner] - x[last])
        if gap > _MAX_STEEPENING * abs(next_gap - gap) * max(relative_length, 1):
            return None
    if np.isnan(other[beyond]):  # This is a fold, where both branches end.
        height = (branch[last] + other[last]) / 2
    else:
        first = branch[last] if np.isnan(other[last]) else other[last]
        height = first + share * (other[beyond] - first)
    if not np.isfinite(height):
        return None
    return _Segment((x[last], junction.x), (branch[last], height), last)


def _segments(x: Array, y: Array, changes: Sequence[float]) -> list[_Segment]:
    """Return two segments of a branch between each two neighbouring values of x, since its
    stability may change there. They meet at any of `changes` that lies between, or else halfway."""
    segments = []
    for left in np.flatnonzero(np.isfinite(y[:-1] + y[1:])).tolist():
        xs, ys = x[left : left + 2], y[left : left + 2]
        cut = next((change for change in changes if xs[0] <= change <= xs[1]), xs.mean())
        height = float(np.interp(cut, xs, ys))
        segments += [
            _Segment((xs[0], cut), (ys[0], height), left),
            _Segment((cut, xs[1]), (height, ys[1]), left + 1),
        ]
    return segments


def _short_dashes(x: Array, y: Array, segments: list[_Segment]) -> list[_Segment]:
    """Return a short horizontal segment at each value of a branch that is on none of `segments`."""
    middles = np.concatenate([x[:1], (x[:-1] + x[1:]) / 2, x[-1:]])
    columns = {*np.flatnonzero(np.isfinite(y)).tolist()} - {segment.column for segment in segments}
    return [_Segment((middles[i], middles[i + 1]), (y[i], y[i]), i) for i in columns]


def _polyline(segments: list[_Segment]) -> Array:
    """Join segments into a row of x and a row of y, with NaN between any two that do not touch."""
    corners: list[tuple[float, float]] = []
    ends = (sorted(zip(segment.x, segment.y, strict=True)) for segment in segments)
    for first, last in sorted(ends):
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
    """Return each branch's solid and dashed lines, and a dot wherever `reached` is true.

    `heights`, `unstable` and `reached` are over (branch, x). `unstable` is above 0 where a point is
    unstable. `numbers` are the branches' numbers in the legend.
    """
    lines = []
    x = x.astype(float)
    for row, (number, y) in enumerate(zip(numbers, heights, strict=True)):
        segments = _segments(x, y, [junction.x for junction in junctions if junction.other == row])
        ends = (
            _segment_to_junction(x, heights, junction, is_risk)
            for junction in junctions
            if junction.row == row
        )
        segments += filter(None, ends)
        segments += _short_dashes(x, y, segments)
        styles: dict[Style, Array] = {"line": unstable[row] == 0, "dashed": unstable[row] > 0}
        for style, has_style in styles.items():
            if shown := [segment for segment in segments if has_style[segment.column]]:
                xs, ys = _polyline(shown)
                lines.append(Series(f"point {number}", xs, ys, style, row))
    where = np.nonzero(reached)
    return [*lines, Series("reached", x[where[1]], heights[where], "points", listed=False)]
