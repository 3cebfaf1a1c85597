"""Where a claim's interval lies against what it allows, for a small drawing."""

import math
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import verdicts
from sgdlimit.analysis.claims import allowed

_MARGIN = 0.15  # Of the span of all that is drawn, on each side.


class Gauge(NamedTuple):
    """Each is a place from 0 to 100."""

    least: float
    most: float
    expected: float
    low: float
    estimate: float
    high: float


def positions(record: verdicts.Record) -> Gauge | None:
    keys = "expected", "tolerance", "low", "estimate", "high"
    expected, tolerance, *measured = numbers = verdicts.numbers(record, *keys)
    if not all(map(math.isfinite, numbers)):
        return None
    values = np.array([*allowed(expected, tolerance, record["bound"]), expected, *measured])
    finite = values[np.isfinite(values)]
    span = np.ptp(finite) or 1
    shares = 0.5 + (values - (finite.min() + finite.max()) / 2) / (span * (1 + 2 * _MARGIN))
    return Gauge(*(100 * shares.clip(0, 1)).round(2).tolist())
