"""The `limits` block of a config, which catches a mistyped value before it costs anything."""

import math
from collections.abc import Callable, Iterable, Sequence

from sgdlimit.costs import batches, durations, memory
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import Case
from sgdlimit.studies import Study
from sgdlimit.values.blocks import Settings
from sgdlimit.values.kinds import Count, Positive

_RECORDS_A_CASE = 1000


def _cpu_hours(case: Case) -> float:
    return durations.case_seconds(case) / 3600


def _run_hours(case: Case) -> float:
    return durations.run_seconds(case, 1) / 3600


def _memory_gb(case: Case) -> float:
    return (batches.batch_bytes(case) + memory.PROCESS_BYTES) / 1e9


def _disk_gb(case: Case) -> float:
    return memory.disk_bytes(case) / 1e9


def _check(
    key: str,
    limit: float,
    total: Callable[[Iterable[float]], float],
    measure: Callable[[Case], float],
    cases: Sequence[Case],
) -> None:
    needed = total(measure(case) for case in cases)
    if needed > limit:
        worst = max(cases, key=measure)
        raise ValueError(
            f"it needs about {needed:.3g} {key}, past limits.{key} = {limit:g}. The costliest "
            f"case is {worst}, with {worst.seeds:,} runs of {worst.steps[-1]:.3g} steps"
        )


class Limits(Settings):
    """A study that is estimated to pass one of these is refused. Raise them if you mean it."""

    cases: Count = 10_000
    """Cases in a study. A case counts once for each 1000 of its records."""
    cpu_hours: Positive = 10_000
    """CPU time of a study."""
    run_hours: Positive = 500
    """Time of one batch, which no number of cores can shorten."""
    memory_gb: Positive = 32
    """Memory of one worker."""
    disk_gb: Positive = 500
    """Disk space of a study, in the cache and the results together."""

    def check(self, study: Study) -> None:
        """List the study's cases, which checks them too, and refuse it if they cost too much."""
        size = study.estimated_case_count() * math.ceil(study.record_count() / _RECORDS_A_CASE)
        if size > self.cases:
            raise ValueError(f"it counts as {size:,} cases, past limits.cases = {self.cases:,}")
        if study.spare_seconds > 3600 * self.cpu_hours:
            raise ValueError(f"budget_minutes is past limits.cpu_hours = {self.cpu_hours:g}")
        cases = study.cases
        _check("cpu_hours", self.cpu_hours, sum, _cpu_hours, cases)
        _check("run_hours", self.run_hours, max, _run_hours, cases)
        _check("memory_gb", self.memory_gb, max, _memory_gb, cases)
        _check("disk_gb", self.disk_gb, sum, _disk_gb, cases)
        for case in cases:
            if reason := diagnostics.reason_not_to_run(case):
                raise ValueError(f"at {case}, {reason}")
