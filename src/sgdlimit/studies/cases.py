"""The times at which a study records its runs."""

import math

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.runs.case import nearest_steps
from sgdlimit.values.types import MAX_RECORDS

_ROUNDING = 1e-9


def gap_count(horizon: float, gap: float) -> int:
    if horizon / gap >= MAX_RECORDS:
        raise ValueError(f"record_every gives over {MAX_RECORDS:,} records, which is the limit")
    return math.ceil(horizon / gap * (1 - _ROUNDING))


def every(gap: float, horizon: float) -> Array:
    """The multiples of the gap, and the horizon if it is not one."""
    times = gap * np.arange(gap_count(horizon, gap) + 1)
    if times[-1] > horizon * (1 + _ROUNDING):
        times[-1] = horizon
    return times


def spaced(spacing: str, count: int, horizon: float) -> Array:
    if spacing == "linear":
        return np.linspace(0, horizon, count)
    fractions = np.geomspace(1, 1e-4, count - 1)[::-1]
    return np.asarray(horizon * np.concatenate([[0], fractions]))


def distinct_steps(times: Array, dt: float) -> tuple[int, ...]:
    return tuple(dict.fromkeys(nearest_steps(times, dt)))
