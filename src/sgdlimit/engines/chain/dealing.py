"""Runs in groups of lanes."""

import math

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.simd.lanes import WIDTH, aligned


def in_lanes(rows: Array) -> Array:
    """Deal one row for each seed into groups of lanes; copies of the last fill the last group."""
    groups = math.ceil(len(rows) / WIDTH)
    dealt = aligned(groups, rows.shape[1], dtype=rows.dtype)
    padded = rows[np.minimum(np.arange(groups * WIDTH), len(rows) - 1)]
    dealt[:] = padded.reshape(groups, WIDTH, -1).swapaxes(1, 2)
    return dealt


def by_run(records: Array, runs: int) -> Array:
    """From (group, record, entry, lane) to (run, record, entry)."""
    return np.moveaxis(records, 3, 1).reshape(-1, *records.shape[1:3])[:runs]
