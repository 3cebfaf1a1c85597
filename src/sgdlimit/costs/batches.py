"""How a case's seeds are cut into batches. It does not depend on what the cache holds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sgdlimit.costs import durations, memory
from sgdlimit.runs.case import Case
from sgdlimit.runs.span import Span

_TASKS_OF_A_WORKER = 3  # So that the workers finish at about the same time.
_SHORTEST_TASK_SECONDS = 1  # Below this, starting a batch and saving it cost too much.


class Stretch(NamedTuple):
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


def stretches(case: Case) -> list[Stretch]:
    """The case's batches when nothing is cached: those that keep their states, and the rest."""
    # Whole groups are kept, since half of one would cost as much again.
    kept = min(case.seeds, _in_whole_groups(case.keep, case.backend.group))
    spans = Span(0, kept, kept=True), Span(kept, case.seeds, kept=False)
    return [Stretch(span, batch_size(case, span.kept)) for span in spans if span.seeds]


def batches(case: Case) -> Iterator[Span]:
    for stretch in stretches(case):
        for number in range(stretch.batch_count):
            yield stretch.batch(number)


def longest_task_seconds(total: float, workers: int) -> float:
    """How long a task may be, so that no one is the whole tail of this `total` of work."""
    if workers == 1:
        return math.inf
    return max(total / workers / _TASKS_OF_A_WORKER, _SHORTEST_TASK_SECONDS)


def pieces(case: Case, span: Span, count: float) -> list[Span]:
    """A batch in about so many pieces. Each is of whole groups, which take their steps together."""
    if case.device == "cuda":  # It takes a whole batch to fill a GPU.
        return [span]
    size = _in_whole_groups(
        math.ceil(len(span.seeds) / max(math.ceil(count), 1)), case.backend.group
    )
    stretch = Stretch(span, size)
    return [stretch.batch(number) for number in range(stretch.batch_count)]


def span_seconds(case: Case, span: Span) -> float:
    return durations.run_seconds(case, len(span.seeds))


def longest_batch_seconds(case: Case) -> float:
    return max(span_seconds(case, stretch.batch(0)) for stretch in stretches(case))


def batch_bytes(case: Case) -> float:
    """The memory that a batch needs, beyond the interpreter's."""
    kept = case.keep > 0
    seeds = min(batch_size(case, kept), _in_whole_groups(case.seeds, case.backend.group))
    each_run = 3 * memory.state_bytes(case) + 2 * memory.result_bytes(case, kept)
    solutions = (len(case.odes) + 3) * memory.ode_bytes(case)
    record = 6 * max(case.backend.group, 2) * memory.overlap_bytes(case) / len(case.steps)
    return seeds * each_run + solutions + record
