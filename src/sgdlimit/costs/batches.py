"""How a case's seeds are cut into batches. It does not depend on what the cache holds.

Small cases of a study with `layout: grid` are run many at a time, and cached in one file.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgdlimit.costs import durations, memory
from sgdlimit.runs.case import Case, Span

_TASKS_OF_A_WORKER = 3  # So that the workers finish at about the same time.
_SHORTEST_TASK_SECONDS = 1  # Below this, starting a batch and saving it cost too much.


class BatchedSpan(NamedTuple):
    """A span of seeds, in batches of `size` but for the last."""

    span: Span
    size: int

    @property
    def batch_count(self) -> int:
        return len(self.span.seeds[:: self.size])

    def batch(self, number: int) -> Span:
        first = self.span.first + number * self.size
        return Span(first, min(first + self.size, self.span.stop), self.span.kept)


def batch_size(case: Case, kept: bool) -> int:
    """The largest power of two of seeds within the engine's limits, or else one group."""
    limits = case.backend.batch_limits
    bytes_a_seed = memory.result_bytes(case, kept) + memory.state_bytes(case) + 8 * case.model.p**2
    fits = min(
        limits.seconds / durations.seed_seconds(case), limits.memory / bytes_a_seed, limits.seeds
    )
    exponent = max(int(fits).bit_length() - 1, 0)
    return max(case.backend.group, 1 << exponent)


def _in_whole_groups(seeds: int, group: int) -> int:
    return math.ceil(seeds / group) * group


def batched_spans(case: Case) -> list[BatchedSpan]:
    """The case's batches when nothing is cached: those that keep their states, and the rest."""
    # Whole groups are kept, since half of one would cost as much again.
    kept = min(case.seeds, _in_whole_groups(case.keep, case.backend.group))
    spans = Span(0, kept, kept=True), Span(kept, case.seeds, kept=False)
    return [BatchedSpan(span, batch_size(case, span.kept)) for span in spans if span.seeds]


def batches(case: Case) -> Iterator[Span]:
    for stretch in batched_spans(case):
        for number in range(stretch.batch_count):
            yield stretch.batch(number)


def longest_task_seconds(total: float, workers: int) -> float:
    """How long a task may be, so that no one is the whole tail of this `total` of work."""
    if workers == 1:
        return math.inf
    return max(total / workers / _TASKS_OF_A_WORKER, _SHORTEST_TASK_SECONDS)


def split_batch(case: Case, span: Span, count: float) -> list[Span]:
    """A batch in about so many pieces. Each is of whole groups, which take their steps together."""
    if case.device == "cuda":  # It takes a whole batch to fill a GPU.
        return [span]
    size = _in_whole_groups(
        math.ceil(len(span.seeds) / max(math.ceil(count), 1)), case.backend.group
    )
    stretch = BatchedSpan(span, size)
    return [stretch.batch(number) for number in range(stretch.batch_count)]


def span_seconds(case: Case, span: Span) -> float:
    return durations.run_seconds(case, len(span.seeds))


def longest_batch_seconds(case: Case) -> float:
    return max(span_seconds(case, stretch.batch(0)) for stretch in batched_spans(case))


def batch_bytes(case: Case) -> float:
    """The memory that a batch needs, beyond the interpreter's."""
    kept = case.keep > 0
    seeds = min(batch_size(case, kept), _in_whole_groups(case.seeds, case.backend.group))
    each_run = 3 * memory.state_bytes(case) + 2 * memory.result_bytes(case, kept)
    solutions = (len(case.odes) + 3) * memory.ode_bytes(case)
    record = 6 * max(case.backend.group, 2) * memory.overlap_bytes(case) / len(case.steps)
    return seeds * each_run + solutions + record


_SMALL_SECONDS = 2
_SMALL_BYTES = 2**23
_MOST_SECONDS = 20
_MOST_BYTES = 2**26
_SHARES_OF_A_WORKER = 4  # So that the workers finish at about the same time.
_SHARED_ODE = 0.05  # Of the cost of solving it alone.


def is_small_case(case: Case) -> bool:
    return (
        durations.computing_seconds(case) < _SMALL_SECONDS
        and memory.cache_bytes(case) < _SMALL_BYTES
    )


def ode_seconds_by_case(cases: Sequence[Case], layout: str) -> list[float]:
    """For each case. In a grid, small neighbours that differ only in d share the solver's work."""
    found, before = [], None
    for case in cases:
        is_shared = layout == "grid" and case.model == before and is_small_case(case)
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
