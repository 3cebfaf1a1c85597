"""How a study is cut into jobs, and what each asks a batch system for.

How long a run of the workflow takes on so many cores, from the times of its jobs.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgdlimit.costs import durations, memory
from sgdlimit.costs.batches import BatchedSpan, batch_bytes, batched_spans, span_seconds
from sgdlimit.runs.case import Case, Span

QUICK_SECONDS = 4  # Less work than this is not worth the start of a cluster, or of another worker.
_MOST_JOBS = 10_000
_SECONDS_FOR_A_BUDGET = 60  # A study that may add seeds gets the cores to spend its budget in this.
_CORES_FOR_GPUS = 16  # Each GPU needs a worker, and their number is not known here.


def _first_batch_seconds(pair: tuple[Case, BatchedSpan]) -> float:
    case, stretch = pair
    return span_seconds(case, stretch.batch(0))


def _minutes(total: float, longest: float, threads: int) -> int:
    """Run time to ask for: twice the estimate, and time to start."""
    return math.ceil(2 * (total / threads + longest) / 60) + 10


class Jobs:
    """A study's batches, assigned to `simulate` jobs in turn, the longest first.

    The jobs' costs then differ by about one batch, and no batch is listed until its job asks.
    A study that may add runs for some `spare_seconds` has one job, which sees all of its results.
    """

    def __init__(self, cases: Sequence[Case], most_hours: float, spare_seconds: float = 0) -> None:
        self._cases = cases
        self._stretches = [(case, stretch) for case in cases for stretch in batched_spans(case)]
        self._stretches.sort(key=_first_batch_seconds, reverse=True)
        self._seconds = sum(durations.run_seconds(case, case.seeds) for case in cases)
        batch_count = sum(stretch.batch_count for _, stretch in self._stretches)
        self._first_seconds, self._spare_seconds = self._seconds, spare_seconds
        self.count = max(1, math.ceil(min(self._seconds / 3600 / most_hours, batch_count)))
        if spare_seconds:
            self._seconds, self.count = max(self._seconds, spare_seconds), 1
        if self.count > _MOST_JOBS:
            raise ValueError(
                f"it would be {self.count:,} jobs, and the limit is {_MOST_JOBS:,}; raise "
                "cluster.job_cpu_hours"
            )

    def batches(self, job: int, count: int) -> Iterator[tuple[Case, Span]]:
        """Those of one of `count` jobs, which are numbered from 0."""
        assigned = 0
        for case, stretch in self._stretches:
            for number in range((job - assigned) % count, stretch.batch_count, count):
                yield case, stretch.batch(number)
            assigned += stretch.batch_count

    @property
    def parts(self) -> list[str]:
        """The names of the `simulate` jobs."""
        return [f"{index + 1}of{self.count}" for index in range(self.count)]

    def cores_to_integrate(self) -> int:
        """As many as its work can use. A single wide ODE uses them too."""
        return max(1, int(sum(map(durations.shared_ode_seconds, self._cases)) / QUICK_SECONDS))

    @property
    def longest_group_seconds(self) -> float:
        """A group of seeds takes its steps together, so it cannot be cut into tasks."""
        return max(durations.run_seconds(x, min(x.seeds, x.backend.group)) for x in self._cases)

    def cores_to_simulate(self) -> int:
        """As many as one job's work can use."""
        if self._cases[0].device == "cuda":
            return _CORES_FOR_GPUS
        usable = self._first_seconds / self.count / max(self.longest_group_seconds, QUICK_SECONDS)
        return math.ceil(max(usable, self._spare_seconds / _SECONDS_FOR_A_BUDGET))

    def minutes_to_integrate(self, threads: int) -> int:
        each = [durations.shared_ode_seconds(case) for case in self._cases]
        return _minutes(sum(each), max(each), threads)

    def minutes_to_simulate(self, threads: int) -> int:
        longest = _first_batch_seconds(self._stretches[0])
        return _minutes(self._seconds / self.count, longest, threads)

    def minutes_to_store(self) -> int:
        total = sum(durations.storing_seconds(case) for case in self._cases)
        return _minutes(2 * total, longest=0, threads=1)

    def megabytes(self, workers: int) -> int:
        """Memory to ask for: the workers', and their parent's."""
        worker = memory.PROCESS_BYTES + max(batch_bytes(case) for case in self._cases)
        return math.ceil((memory.PROCESS_BYTES + workers * worker) / 1e6)


_START_SECONDS = 3  # Snakemake's own, before its first job.
_LAUNCH_SECONDS = 0.1  # For it to start a job and see that it has ended.
_SECONDS_A_WORKER = 0.1  # For a job to start and stop one more.


class Tasks(NamedTuple):
    """Tasks that may run side by side: the sum of their times, and the longest piece that cannot
    be cut."""

    work: float
    longest: float

    def seconds(self, workers: int) -> float:
        return max(self.work / workers, self.longest)


def parallel_seconds(tasks: Sequence[Tasks], workers: int) -> float:
    """The part of a job's time that depends on the number of its workers."""
    return _SECONDS_A_WORKER * (workers - 1) + sum(each.seconds(workers) for each in tasks)


class JobTime(NamedTuple):
    """A job has a `serial` part, and sets of tasks that it runs one set after another."""

    serial: float
    tasks: tuple[Tasks, ...] = ()
    usable_cores: int = 1
    priority: int = 0

    def seconds(self, cores: int) -> float:
        workers = min(cores, self.usable_cores)
        return _LAUNCH_SECONDS + self.serial + parallel_seconds(self.tasks, workers)


# A study's jobs, rule by rule. Those of a rule wait for all those of the rule before.
StudyJobs = Sequence[Sequence[JobTime]]


def wall_seconds(chains: Sequence[StudyJobs], report: JobTime, cores: int) -> float:
    """As in Snakemake, a job waits until the cores that it asks for are free, and higher priorities
    go first."""
    now, free = 0.0, cores
    rules_left = [list(chain) for chain in chains]
    unfinished = [0] * len(chains)
    ready: list[tuple[JobTime, int]] = []
    running: list[tuple[float, int, int]] = []  # Each job's end, its cores and its study.
    while True:
        for study, rules in enumerate(rules_left):
            if rules and not unfinished[study]:
                unfinished[study] = len(rules[0])
                ready += [(job, study) for job in rules.pop(0)]
        for job, study in sorted(ready, key=lambda each: -each[0].priority):
            if (asked := min(job.usable_cores, cores)) <= free:
                ready.remove((job, study))
                free -= asked
                heapq.heappush(running, (now + job.seconds(cores), asked, study))
        if not running:
            return _START_SECONDS + now + report.seconds(cores)
        now, asked, study = heapq.heappop(running)
        free += asked
        unfinished[study] -= 1


def critical_path_seconds(chain: StudyJobs) -> float:
    """The critical path: the time of a study's jobs if each has all the cores that it can use."""
    return sum(max(job.seconds(job.usable_cores) for job in jobs) for jobs in chain)


def one_core_seconds(chain: StudyJobs) -> float:
    return sum(job.seconds(1) for jobs in chain for job in jobs)


def serial_seconds(chain: StudyJobs) -> float:
    """The sum of what each job does on one core, however many it has."""
    return sum(job.serial for jobs in chain for job in jobs)
