"""*Trials*: short pieces of a case's real work, which are timed on this machine for the plan.

The fixed model in `durations` cannot know how many steps an ODE's solver will take, how many points
a sampled mean will need, or how fast a user's equations run here. `runs` and `odes` measure those,
in a fraction of a second each. No job, batch or result depends on a trial.
"""

import functools
import time
from collections.abc import Callable

_MAX_GROWTH = 16  # Of the amount of work, from one timing to the next.


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return max(time.thread_time() - began, 1e-9)


def warm_seconds(work: Callable[[], object]) -> float:
    """Return the time of a second call, since the first may derive or compile something."""
    work()
    return cpu_seconds(work)


def seconds_per_unit(work: Callable[[int], object], max_units: int, seconds: float) -> float:
    """Return the time of one unit of some work, from as many as take about so many `seconds`.

    `work` is called with growing numbers of units, which add up to at most `max_units`, or to 2.
    Each number is run twice, since any call may be the first to need some kernel.
    """
    units, units_left = 1, max_units
    while True:
        taken = warm_seconds(functools.partial(work, units))
        units_left -= 2 * units
        more = min(int(units * min(seconds / taken, _MAX_GROWTH)), units_left // 2)
        if more < 2 * units:
            return taken / units
        units = more
