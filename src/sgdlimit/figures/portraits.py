"""Branches of fixed points, as a panel's series."""

from collections.abc import Sequence

import numpy as np

from sgdlimit.figures.charts import Series, Style
from sgdlimit.problem.state import Array

KEY: Sequence[tuple[Style, str]] = (
    ("line", "stable"),
    ("dashed", "unstable"),
    ("points", "reached"),
)


def _with_middles(values: Array) -> Array:
    middles = (values[:-1] + values[1:]) / 2
    return np.insert(values.astype(float), range(1, len(values)), middles)


def series(
    x: Array, numbers: Array, heights: Array, unstable: Array, reached: Array
) -> list[Series]:
    """The last three are over (point, x). A line changes its style halfway between two values, and
    a branch that exists at only one is a short level line."""
    found, fine = [], _with_middles(x)
    for colour, (number, y, counts) in enumerate(zip(numbers, heights, unstable, strict=True)):
        label, curve = f"point {number}", _with_middles(y)
        if np.isfinite(y).sum() == 1:
            curve = np.full(len(fine), np.nanmax(y))
        styles: dict[Style, Array] = {"line": counts == 0, "dashed": counts > 0}
        for style, is_so in styles.items():
            shown = np.where(_with_middles(is_so.astype(float)) > 0, curve, np.nan)
            found += [Series(label, fine, shown, style, colour)] if np.isfinite(shown).any() else []
    where = np.nonzero(reached)
    return [*found, Series("reached", x[where[1]], heights[where], "points", listed=False)]
