"""Checking the Gaussian limit's promise against SGD itself.

The limit says that a run stays within C·√δt of its ODE. It fails where deviations are large enough
to feed on themselves, or where single steps are rare and large, as for steep polynomials. Nothing
in the limit shows that. But it improves as d grows, so a cheap d at which it holds vouches for all
larger ones.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgdlimit.runs import errors, solutions
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case

SEEDS = 1024
_SEEDS_AT_ONCE = 64
_STANDARD_ERRORS = 2.5


class Shares(NamedTuple):
    """The shares of `SEEDS` runs that agree with a probability."""

    least: float
    most: float


def agreeing(probability: float) -> Shares:
    margin = _STANDARD_ERRORS * math.sqrt(probability * (1 - probability) / SEEDS)
    return Shares(probability - margin, probability + margin)


def share_within(case: Case, error: float, least: float) -> float:
    """The share of runs whose error is at most this. It is 0 once it cannot reach the `least`."""
    case = replace(case, odes=("full",))
    shared, outside = solutions.shared(case), 0
    for first in range(0, SEEDS, _SEEDS_AT_ONCE):
        results = Batch(case, range(first, first + _SEEDS_AT_ONCE), False, shared).run()
        found = errors.error_in(results)
        outside += int(np.sum(found > error))
        if outside > (1 - least) * SEEDS:
            return 0.0
    return 1 - outside / SEEDS
