"""Small cases of a study with `layout: grid` are run many at a time, and cached in one file."""

from collections.abc import Iterator, Sequence

from sgdlimit.costs import durations, memory
from sgdlimit.runs.case import Case

_SMALL_SECONDS = 2
_SMALL_BYTES = 2**23
_MOST_SECONDS = 20
_MOST_BYTES = 2**26
_SHARES_OF_A_WORKER = 4  # So that the workers finish at about the same time.
_SHARED_ODE = 0.05  # Of the cost of solving it alone.


def is_small(case: Case) -> bool:
    return (
        durations.computing_seconds(case) < _SMALL_SECONDS
        and memory.cache_bytes(case) < _SMALL_BYTES
    )


def ode_seconds(cases: Sequence[Case], layout: str) -> list[float]:
    """For each case. In a grid, small neighbours that differ only in d share the solver's work."""
    found, before = [], None
    for case in cases:
        is_shared = layout == "grid" and case.model == before and is_small(case)
        found.append(durations.shared_ode_seconds(case) * (_SHARED_ODE if is_shared else 1))
        before = case.model
    return found


def bundles(cases: Sequence[Case], workers: int) -> Iterator[slice]:
    """Neighbours stay together, since they are later read together."""
    costs = [durations.computing_seconds(case) for case in cases]
    even = max(sum(costs) / workers / _SHARES_OF_A_WORKER, _SMALL_SECONDS)
    first, time, size = 0, 0.0, 0.0
    for number, case in enumerate(cases):
        time += costs[number]
        size += memory.cache_bytes(case)
        if time >= min(even, _MOST_SECONDS) or size >= _MOST_BYTES or number == len(cases) - 1:
            yield slice(first, number + 1)
            first, time, size = number + 1, 0.0, 0.0
