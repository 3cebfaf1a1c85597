"""How a study's runs are cut into pieces of work. The cuts do not depend on what the cache holds.

A *case* is one model, start and dimension. A *span* is a range of its seeds, whose states are
either all *kept* or all dropped once they are measured. A *batch* is a span whose runs take their
steps together, in whole *groups* of the size that the engine needs. In a study with `layout: grid`,
small cases are instead run many at a time and cached in one file, as a *bundle*. A *task* is a
piece of work that one worker does alone. The thresholds here are choices that affect only speed.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from sgdlimit.costs import durations, memory
from sgdlimit.kernels.lanes import FLOAT_BYTES
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.runs import solutions
from sgdlimit.runs.case import Case, Span

# Each worker gets about this many tasks or bundles, so that all finish at about the same time.
_TASKS_PER_WORKER = 3
_BUNDLES_PER_WORKER = 4
_MIN_TASK_SECONDS = 1  # For a shorter task, starting a batch and saving it cost too much.
# A case is small enough to be bundled if it is below both of these.
_SMALL_CASE_SECONDS = 2
_SMALL_CASE_BYTES = 8 * 2**20
# A bundle ends once it reaches either of these.
_FULL_BUNDLE_SECONDS = 20
_FULL_BUNDLE_BYTES = 64 * 2**20
_SHARED_ODE_FACTOR = 0.05  # The cost of an ODE that a neighbour has solved, over that of a new one.


class BatchedSpan(NamedTuple):
    """A span of seeds, cut into batches of `size`. The last batch may be smaller."""

    span: Span
    size: int

    @property
    def batch_count(self) -> int:
        return len(self.span.seeds[:: self.size])

    def batch(self, number: int) -> Span:
        first = self.span.first + number * self.size
        return Span(first, min(first + self.size, self.span.stop), self.span.kept)

    def batches(self) -> Iterator[Span]:
        return map(self.batch, range(self.batch_count))


def batch_size(case: Case, kept: bool) -> int:
    """Return the largest power of two of seeds within the engine's limits, or else one group."""
    limits = case.backend.batch_limits
    one_Q_bytes = FLOAT_BYTES * case.model.p**2
    seed_bytes = memory.result_bytes(case, kept) + memory.state_bytes(case) + one_Q_bytes
    max_seeds = min(
        limits.seconds / durations.seed_seconds(case), limits.memory / seed_bytes, limits.seeds
    )
    exponent = max(int(max_seeds).bit_length() - 1, 0)
    return max(case.backend.group, 1 << exponent)


def _round_up_to_groups(case: Case, seeds: int) -> int:
    return math.ceil(seeds / case.backend.group) * case.backend.group


def batched_spans(case: Case) -> list[BatchedSpan]:
    """Return the span of the groups that hold the first `case.keep` seeds, and that of the rest.
    An empty span is left out. A group that lay in both spans would be run twice."""
    kept = min(case.seeds, _round_up_to_groups(case, case.keep))
    spans = Span(0, kept, kept=True), Span(kept, case.seeds, kept=False)
    return [BatchedSpan(span, batch_size(case, span.kept)) for span in spans if span.seeds]


def batches(case: Case) -> Iterator[Span]:
    for batched in batched_spans(case):
        yield from batched.batches()


def longest_task_seconds(total: float, workers: int) -> float:
    """Return how long one task of this `total` of work may be, so that the other workers are not
    left waiting for it at the end."""
    if workers == 1:
        return math.inf
    return max(total / workers / _TASKS_PER_WORKER, _MIN_TASK_SECONDS)


def split_batch(case: Case, span: Span, count: float) -> list[Span]:
    """Cut a batch into about `count` pieces of whole groups, unless it is for a GPU, which only a
    whole batch fills."""
    if case.device == "cuda":
        return [span]
    size = _round_up_to_groups(case, math.ceil(len(span.seeds) / max(math.ceil(count), 1)))
    return list(BatchedSpan(span, size).batches())


def span_seconds(case: Case, span: Span) -> float:
    return durations.run_seconds(case, len(span.seeds))


def batch_bytes(case: Case) -> float:
    """Return the memory that a batch needs beyond the interpreter's: for its runs, for the ODEs,
    and for measuring one record. The small factors are rough allowances for temporary copies."""
    kept = case.keep > 0
    seeds = min(batch_size(case, kept), _round_up_to_groups(case, case.seeds))
    run_bytes = 3 * memory.state_bytes(case) + 2 * memory.result_bytes(case, kept)
    ode_bytes = (len(case.odes) + 3) * memory.ode_bytes(case)
    record_bytes = 6 * max(case.backend.group, 2) * memory.overlap_bytes(case) / len(case.steps)
    return seeds * run_bytes + ode_bytes + record_bytes


def is_bundled(case: Case, layout: str) -> bool:
    """Return whether a study of this layout runs the case in a bundle, as a grid's small ones."""
    return (
        layout == "grid"
        and durations.computing_seconds(case) < _SMALL_CASE_SECONDS
        and memory.cache_bytes(case) < _SMALL_CASE_BYTES
    )


class OdeGroup(NamedTuple):
    """Cases whose ODEs are solved in one task, because one solve serves them all."""

    cases: list[Case]
    seconds: float


def ode_groups(cases: Iterable[Case]) -> list[OdeGroup]:
    """Return the tasks that solve the ODEs of these cases, whose seeds must share them."""
    return [
        OdeGroup(group, sum(_seconds_in_group(group)))
        for group in solutions.groups_with_one_solve(cases)
    ]


def _seconds_in_group(group: Sequence[Case]) -> list[float]:
    """Return each case's part of an `OdeGroup`'s time. The first pays for the solve, and each pays
    for its own predictions."""
    first, *others = map(durations.ode_seconds, group)
    if not others:
        return [first]
    saved = (1 - _SHARED_ODE_FACTOR) * durations.solving_seconds(group[0])
    return [first, *(max(seconds - saved, 0) for seconds in others)]


def ode_seconds_by_case(cases: Sequence[Case], layout: str) -> list[float]:
    """Return the time of the ODEs that each case's seeds share, which is short if another case's
    solve serves it too. In a grid, small neighbours with one model may share theirs."""
    from sgdlimit.theory.drift.flows import drift_for_ode
    from sgdlimit.theory.solving.solver import has_steps_for_any_horizon

    can_share: dict[Hashable, bool] = {}  # By a model's graph and schedule.
    seconds = dict.fromkeys(cases, 0.0)
    for group in solutions.groups_with_one_solve(x for x in cases if x.seeds_share_odes):
        seconds.update(zip(group, _seconds_in_group(group), strict=True))
    for previous, case in itertools.pairwise(cases):
        if case.model != previous.model or not seconds[case] or not is_bundled(case, layout):
            continue
        if (key := (graph_of(case.model), case.model.schedule)) not in can_share:
            drift = drift_for_ode(case.model, case.first_overlaps(0), case.odes[0])
            can_share[key] = has_steps_for_any_horizon(drift)
        if can_share[key]:
            shared = _SHARED_ODE_FACTOR * durations.shared_ode_seconds(case)
            seconds[case] = min(seconds[case], shared)
    return [seconds[case] for case in cases]


def bundles(cases: Sequence[Case], workers: int) -> Iterator[slice]:
    """Yield the slice of the cases for each bundle. Neighbours stay together, since they are later
    read together."""
    case_seconds = [durations.computing_seconds(case) for case in cases]
    even_share = max(sum(case_seconds) / workers / _BUNDLES_PER_WORKER, _SMALL_CASE_SECONDS)
    first, seconds, size = 0, 0.0, 0.0
    for number, case in enumerate(cases):
        seconds += case_seconds[number]
        size += memory.cache_bytes(case)
        is_full = seconds >= min(even_share, _FULL_BUNDLE_SECONDS) or size >= _FULL_BUNDLE_BYTES
        if is_full or number == len(cases) - 1:
            yield slice(first, number + 1)
            first, seconds, size = number + 1, 0.0, 0.0
