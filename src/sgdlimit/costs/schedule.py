"""How long a run of the workflow takes on so many cores, from the times of its jobs."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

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
Chain = Sequence[Sequence[JobTime]]


def wall_seconds(chains: Sequence[Chain], report: JobTime, cores: int) -> float:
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


def path_seconds(chain: Chain) -> float:
    """The critical path: the time of a study's jobs if each has all the cores that it can use."""
    return sum(max(job.seconds(job.usable_cores) for job in jobs) for jobs in chain)


def one_core_seconds(chain: Chain) -> float:
    return sum(job.seconds(1) for jobs in chain for job in jobs)


def serial_seconds(chain: Chain) -> float:
    """The sum of what each job does on one core, however many it has."""
    return sum(job.serial for jobs in chain for job in jobs)
