"""What a study costs, and how it is cut into jobs. None of this depends on the cache's state."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from sgdlimit import cost, starts
from sgdlimit.case import Case
from sgdlimit.data.cache import Span, batches

# Writing, reading and summing up: for each case in a store, and for each byte.
_CASE_SECONDS = 0.2
_BYTE_SECONDS = 1.5e-8
_CASE_BYTES = 150_000


def shared_ode_seconds(case: Case) -> float:
    return 0 if starts.is_random(case.start) or not case.odes else cost.ode_seconds(case)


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


@dataclass
class Job:
    """The batches of one `simulate` job."""

    batches: list[tuple[Case, Span]] = field(default_factory=list)
    seconds: float = 0
    longest: float = 0

    def minutes(self, threads: int) -> int:
        """Run time to ask for: twice the estimate, and time to start."""
        return math.ceil(2 * (self.seconds / threads + self.longest) / 60) + 10


def jobs(cases: Sequence[Case], most_hours: float) -> list[Job]:
    """Jobs of about equal cost: each batch, longest first, goes to the job with the least."""
    work = [(span_seconds(case, span), case, span) for case in cases for span in batches(case)]
    count = math.ceil(sum(seconds for seconds, *_ in work) / 3600 / most_hours)
    found = [Job() for _ in range(max(1, min(count, len(work))))]
    loads = [(0.0, index) for index in range(len(found))]
    for seconds, case, span in sorted(work, key=lambda item: -item[0]):
        job = found[index := loads[0][1]]
        job.batches.append((case, span))
        job.seconds, job.longest = job.seconds + seconds, max(job.longest, seconds)
        heapq.heapreplace(loads, (job.seconds, index))
    return found


def megabytes(cases: Sequence[Case], workers: int) -> int:
    """Memory to ask for: the workers', and their parent's."""
    worker = cost.PROCESS_BYTES + max(map(cost.batch_bytes, cases))
    return math.ceil((cost.PROCESS_BYTES + workers * worker) / 1e6)
