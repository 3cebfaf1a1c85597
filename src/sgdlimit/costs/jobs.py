"""A study's jobs in the workflow: how its work is cut into them, and how long they take together.

A study has jobs that `integrate` its ODEs, `simulate` its runs and store the results. `Jobs` shares
out the batches of runs, and says what each job asks a batch system for. `wall_seconds` then plays
Snakemake's scheduling through, to predict how long the whole workflow takes on so many cores.

A *span* is a range of one case's seeds, and a *batch* is a span whose runs step together. A job
shares its *tasks* among its *workers*, which have a core each.
"""

import functools
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgdlimit.costs import durations, memory
from sgdlimit.costs.batches import BatchedSpan, batch_bytes, batched_spans, ode_groups, span_seconds
from sgdlimit.runs.case import Case, Span

QUICK_SECONDS = 4  # Less work than this is not worth the start of a cluster, or of another worker.
_MAX_JOBS = 10_000  # For one study.
_BUDGET_SECONDS = 60  # A study that may add seeds gets enough cores to spend its budget in this.
_CORES_FOR_GPUS = 16  # Each GPU of this machine needs a worker, and their number is not known.
_GPU_WORKER_BYTES = 1.5e9  # On the host, for CUDA's libraries and the states that are copied there.

# These are rough times on the reference machine of `costs`.
SNAKEMAKE_START_SECONDS = 3  # Before its first job.
_LAUNCH_SECONDS = 0.1  # For Snakemake to start a job and see that it has ended.
_SECONDS_PER_WORKER = 0.1  # For a job to start and stop one more worker.


def _first_batch_seconds(pair: tuple[Case, BatchedSpan]) -> float:
    case, batched = pair
    return span_seconds(case, batched.batch(0))


def _minutes_to_request(total: float, longest: float, threads: int) -> int:
    """Return a job's time limit, from the seconds of all its tasks and of the longest. That is
    twice the estimate, and ten minutes to start."""
    return math.ceil(2 * (total / threads + longest) / 60) + 10


class Jobs:
    """A study's batches of runs, dealt in turn to `count` jobs of about `max_hours` of CPU time.

    The longest batches go first, so the jobs' costs differ by about one batch. No batch is listed
    until its job asks. A study that may add runs for some `spare_seconds` has one job, which sees
    all of its results.
    """

    def __init__(self, cases: Sequence[Case], max_hours: float, spare_seconds: float = 0) -> None:
        self._cases = cases
        self._spare_seconds = spare_seconds
        self.needs_gpus = cases[0].device == "cuda"
        self._spans = [(case, batched) for case in cases for batched in batched_spans(case)]
        self._spans.sort(key=_first_batch_seconds, reverse=True)
        self._run_seconds = sum(durations.run_seconds(case, case.seeds) for case in cases)
        batch_count = sum(batched.batch_count for _, batched in self._spans)
        needed = math.ceil(min(self._run_seconds / 3600 / max_hours, batch_count))
        self.count = 1 if spare_seconds else max(1, needed)
        if self.count > _MAX_JOBS:
            raise ValueError(
                f"it would be {self.count:,} jobs, and the limit is {_MAX_JOBS:,}; raise "
                "cluster.job_cpu_hours"
            )

    def batches(self, job: int, count: int) -> Iterator[tuple[Case, Span]]:
        """Yield the batches of one of `count` jobs, which are numbered from 0."""
        dealt = 0  # The batches of the earlier spans. Batch i of them all goes to job i % count.
        for case, batched in self._spans:
            for number in range((job - dealt) % count, batched.batch_count, count):
                yield case, batched.batch(number)
            dealt += batched.batch_count

    @property
    def parts(self) -> list[str]:
        """The names of the `simulate` jobs, such as "1of3"."""
        return [f"{index + 1}of{self.count}" for index in range(self.count)]

    @functools.cached_property
    def _ode_task_seconds(self) -> list[float]:
        shared = (case for case in self._cases if case.seeds_share_odes)
        return [group.seconds for group in ode_groups(shared)]

    def cores_to_integrate(self) -> int:
        """Return as many cores as the ODEs can use. Even a single wide ODE uses several."""
        return max(1, int(sum(self._ode_task_seconds) / QUICK_SECONDS))

    @property
    def longest_group_seconds(self) -> float:
        """The time of the slowest group of seeds. A group takes its steps together, so it cannot be
        cut into tasks."""
        return max(
            durations.run_seconds(case, min(case.seeds, case.backend.group)) for case in self._cases
        )

    def cores_to_simulate(self) -> int:
        if self.needs_gpus:
            return _CORES_FOR_GPUS
        usable = self._run_seconds / self.count / max(self.longest_group_seconds, QUICK_SECONDS)
        return math.ceil(max(usable, self._spare_seconds / _BUDGET_SECONDS))

    def minutes_to_integrate(self, threads: int) -> int:
        seconds = self._ode_task_seconds
        return _minutes_to_request(sum(seconds), max(seconds, default=0), threads)

    def minutes_to_simulate(self, workers: int) -> int:
        total = max(self._run_seconds, self._spare_seconds) / self.count
        return _minutes_to_request(total, _first_batch_seconds(self._spans[0]), workers)

    def minutes_to_store(self) -> int:
        total = sum(durations.storing_seconds(case) for case in self._cases)
        return _minutes_to_request(2 * total, longest=0, threads=1)

    def megabytes(self, workers: int) -> int:
        """Return the memory that a job asks for: its workers', and its own process's."""
        worker = memory.PROCESS_BYTES + max(batch_bytes(case) for case in self._cases)
        worker += _GPU_WORKER_BYTES if self.needs_gpus else 0
        return math.ceil((memory.PROCESS_BYTES + workers * worker) / 1e6)


class Tasks(NamedTuple):
    """The seconds of one *round* of tasks, which may run side by side."""

    work: float  # Their sum.
    longest: float  # The longest piece that cannot be cut.

    def seconds(self, workers: int) -> float:
        return max(self.work / workers, self.longest)


def parallel_seconds(rounds: Sequence[Tasks], workers: int) -> float:
    """Return the part of a job's time that depends on its number of workers. The job runs these
    rounds of tasks one after another."""
    return _SECONDS_PER_WORKER * (workers - 1) + sum(tasks.seconds(workers) for tasks in rounds)


class JobTime(NamedTuple):
    """What decides how long one job takes, and when it starts."""

    serial: float  # The seconds that it spends on one core, however many it has.
    tasks: tuple[Tasks, ...] = ()  # Its rounds of tasks, which run one after another.
    usable_cores: int = 1
    priority: int = 0

    def seconds(self, cores: int) -> float:
        workers = min(cores, self.usable_cores)
        return _LAUNCH_SECONDS + self.serial + parallel_seconds(self.tasks, workers)


# A study's jobs, rule by rule. A rule's jobs wait for all those of the rule before.
StudyJobs = Sequence[Sequence[JobTime]]


def wall_seconds(studies: Sequence[StudyJobs], report: JobTime, cores: int) -> float:
    """Return how long these studies and then the report take on so many cores.

    As in Snakemake, a job waits until the cores that it asks for are free, and jobs of a higher
    priority go first.
    """
    now = 0.0
    free = cores
    rules_left = [list(rules) for rules in studies]
    unfinished = [0] * len(studies)  # The jobs of each study's present rule that have not ended.
    ready: list[tuple[JobTime, int]] = []  # Each job that waits only for cores, and its study.
    running: list[tuple[float, int, int]] = []  # Each job's end, its cores and its study.
    while True:
        for study, rules in enumerate(rules_left):
            if rules and not unfinished[study]:
                unfinished[study] = len(rules[0])
                ready += [(job, study) for job in rules.pop(0)]
        for job, study in sorted(ready, key=lambda pair: -pair[0].priority):
            if (job_cores := min(job.usable_cores, cores)) <= free:
                ready.remove((job, study))
                free -= job_cores
                heapq.heappush(running, (now + job.seconds(cores), job_cores, study))
        if not running:
            return SNAKEMAKE_START_SECONDS + now + report.seconds(cores)
        now, job_cores, study = heapq.heappop(running)
        free += job_cores
        unfinished[study] -= 1


def critical_path_seconds(study: StudyJobs) -> float:
    """Return the time of a study's jobs if each has all the cores that it can use."""
    return sum(max(job.seconds(job.usable_cores) for job in jobs) for jobs in study)


def one_core_seconds(study: StudyJobs) -> float:
    return sum(job.seconds(1) for jobs in study for job in jobs)


def cpu_seconds(study: StudyJobs) -> float:
    """Return the CPU time of a study's jobs, which leaves out the waits for their launches."""
    return sum(job.serial + parallel_seconds(job.tasks, 1) for jobs in study for job in jobs)


def serial_seconds(study: StudyJobs) -> float:
    """Return the time that a study's jobs spend on one core, however many they have."""
    return sum(job.serial for jobs in study for job in jobs)
