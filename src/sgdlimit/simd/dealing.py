"""Rows, such as runs, in groups of lanes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgdlimit.simd.lanes import WIDTH, aligned


def in_lanes(rows: NDArray[Any], width: int = WIDTH) -> NDArray[Any]:
    """From (row, entry) to (group, entry, lane). Copies of the last row fill the last group."""
    groups = math.ceil(len(rows) / width)
    dealt = aligned(groups, rows.shape[1], dtype=rows.dtype, width=width)
    padded = rows[np.minimum(np.arange(groups * width), len(rows) - 1)]
    dealt[:] = padded.reshape(groups, width, -1).swapaxes(1, 2)
    return dealt


def by_row(dealt: NDArray[Any], rows: int) -> NDArray[Any]:
    """The inverse, from (group, ..., lane) to (row, ...)."""
    return np.moveaxis(dealt, -1, 1).reshape(-1, *dealt.shape[1:-1])[:rows]
