"""What a study costs, and how it is cut into jobs. None of this depends on the cache's state."""

import math
from collections.abc import Iterator, Sequence

from sgdlimit import cost
from sgdlimit.case import Case
from sgdlimit.data.cache import Span, stretches

# Writing, reading and summing up: for each case in a store, and for each byte.
_CASE_SECONDS = 0.2
_BYTE_SECONDS = 1.5e-8
_CASE_BYTES = 150_000
_MOST_JOBS = 10_000


def shared_ode_seconds(case: Case) -> float:
    return cost.ode_seconds(case) if case.shares_odes else 0


def disk_bytes(case: Case) -> float:
    """Each result is in the cache and in the store."""
    runs = case.keep * cost.result_bytes(case, True)
    runs += (case.seeds - case.keep) * cost.result_bytes(case, False)
    return 2 * (runs + len(case.odes) * cost.overlap_bytes(case)) + _CASE_BYTES


def storing_seconds(case: Case) -> float:
    return _CASE_SECONDS + _BYTE_SECONDS * disk_bytes(case)


def case_seconds(case: Case) -> float:
    return cost.seconds(case, case.seeds) + shared_ode_seconds(case) + storing_seconds(case)


def span_seconds(case: Case, span: Span) -> float:
    return cost.seconds(case, span.stop - span.first)


def longest_batch_seconds(case: Case) -> float:
    return max(span_seconds(case, stretch.batch(0)) for stretch in stretches(case))


class Jobs:
    """A study's batches, dealt out to `simulate` jobs like cards, the longest first.

    The jobs' costs then differ by about one batch, and no batch is listed until its job asks.
    """

    def __init__(self, cases: Sequence[Case], most_hours: float) -> None:
        stretched = [(case, stretch) for case in cases for stretch in stretches(case)]
        self._stretches = sorted(stretched, key=lambda x: -span_seconds(x[0], x[1].batch(0)))
        self.seconds = sum(cost.seconds(case, case.seeds) for case in cases)
        self.longest = longest_batch_seconds(self._stretches[0][0])
        batches = sum(stretch.batch_count for _, stretch in stretched)
        self.count = max(1, math.ceil(min(self.seconds / 3600 / most_hours, batches)))
        if self.count > _MOST_JOBS:
            raise ValueError(
                f"it would be {self.count:,} jobs, and the limit is {_MOST_JOBS:,}; raise "
                "cluster.job_cpu_hours"
            )

    def batches(self, job: int, count: int) -> Iterator[tuple[Case, Span]]:
        """Those of one of `count` jobs, which are numbered from 0."""
        dealt = 0
        for case, stretch in self._stretches:
            for number in range((job - dealt) % count, stretch.batch_count, count):
                yield case, stretch.batch(number)
            dealt += stretch.batch_count


def minutes(seconds: float, longest: float, threads: int) -> int:
    """Run time to ask for: twice the estimate, and time to start."""
    return math.ceil(2 * (seconds / threads + longest) / 60) + 10


def megabytes(cases: Sequence[Case], workers: int) -> int:
    """Memory to ask for: the workers', and their parent's."""
    worker = cost.PROCESS_BYTES + max(map(cost.batch_bytes, cases))
    return math.ceil((cost.PROCESS_BYTES + workers * worker) / 1e6)
