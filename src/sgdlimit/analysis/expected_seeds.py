"""How many seeds `seeds: auto` should come to, judged before any run is made.

`allocation.py` adds seeds from the spreads that runs show. Here a kind of study says what spreads
it expects of its costliest claims. An estimate's variance is Σ s²/n over its cases, where a case
has n seeds and the *spread* s. Only `sgdlimit plan` reads the outcome, and no run depends on it.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case

# The spread of the median of ln|Z| for a normal Z, which is one over twice its density there. Runs
# leave a saddle of the rate μ at the times (constant − ln|Z|)/μ.
ESCAPE_SPREAD = 1.17
# An estimate is seldom at the centre of its tolerance, and seeds are added with some to spare. So
# a decided claim's half-width is typically this share of its tolerance.
_FINAL_WIDTH_SHARE = 0.6


class PlannedEstimate(NamedTuple):
    """A claim's estimate as it is expected to be: each case's spread, and the claim's tolerance."""

    spreads: Mapping[Case, float]
    tolerance: float


def error_spread(entries: int) -> float:
    """Return the standard deviation of a run's error over its mean, in a block of so many entries.

    The largest |B| of one Brownian motion has 0.41. For the largest of several, it falls about as
    one over the logarithm of their number.
    """
    return 0.41 / (1 + math.log(entries) / 6)


def slope_in_log_d(
    cases: Sequence[Case],
    spreads: Sequence[float],
    tolerance: float,
    groups: Sequence[Hashable] | None = None,
) -> PlannedEstimate:
    """Return the estimate of a slope against ln d, of a quantity that has these spreads in the
    cases. Cases with one label in `groups` share an intercept."""
    log_d = np.log([float(case.d) for case in cases])
    numbers: dict[Hashable, int] = {}
    group = [numbers.setdefault(label, len(numbers)) for label in groups or [0] * len(cases)]
    centred = log_d - (np.bincount(group, log_d) / np.bincount(group))[group]
    weights = np.abs(centred) / (centred @ centred or 1)
    return PlannedEstimate(dict(zip(cases, weights * spreads, strict=True)), tolerance)


def _final_standard_error(cases: Sequence[Case], tolerance: float) -> float:
    return _FINAL_WIDTH_SHARE * tolerance / bootstrap.critical_value(cases)


def decided_by(case: Case, seeds: float) -> PlannedEstimate:
    """Return an estimate from one case that needs so many seeds."""
    return PlannedEstimate({case: math.sqrt(seeds) * _final_standard_error([case], 1)}, 1)


def seeds_to_decide(estimates: Iterable[PlannedEstimate], costs: Mapping[Case, float]) -> Array:
    """Return the seeds that each case of `costs` should have in all, unrounded, to decide these
    estimates. `costs` has the cost of one seed. They are shared out as in `allocation.py`."""
    wanted = {case: float(case.seeds) for case in costs}
    for spreads, tolerance in estimates:
        standard_error = _final_standard_error(list(spreads), tolerance)
        if sum(spread**2 / case.seeds for case, spread in spreads.items()) <= standard_error**2:
            continue
        total = sum(spread * math.sqrt(costs[case]) for case, spread in spreads.items())
        for case, spread in spreads.items():
            cheapest = spread / math.sqrt(costs[case]) * total / standard_error**2
            wanted[case] = max(wanted[case], cheapest)
    return np.array(list(wanted.values()))
