"""The times of a study's jobs: as its last run measured them, or else from the cost model."""

from collections.abc import Sequence
from pathlib import Path

from sgdlimit.config import canonical
from sgdlimit.costs import bundles, durations
from sgdlimit.costs.jobs import QUICK_SECONDS, Jobs
from sgdlimit.costs.schedule import Chain, JobTime, Tasks, parallel_seconds
from sgdlimit.execution import events
from sgdlimit.runs.case import Case
from sgdlimit.studies import Study

# On the reference machine of `costs`.
_START_SECONDS = 1  # Of a job that imports NumPy.
_CLUSTER_SECONDS = 2.5
_PLOT_SECONDS = 4
_INSTANT = JobTime(0.1)
REPORT = JobTime(1.5)
_MOST_OF_THE_WORK = 0.9


def distinct(cases: Sequence[Case]) -> list[Case]:
    """Cases that differ only in their labels and seeds are computed once, with the most seeds."""
    found: dict[str, Case] = {}
    for case in cases:
        if case.seeds >= found.get(case.identity.key, case).seeds:
            found[case.identity.key] = case
    return list(found.values())


def _computing(tasks: Tasks, slowness: float, usable_cores: int) -> JobTime:
    serial = _START_SECONDS + (_CLUSTER_SECONDS if tasks.work > QUICK_SECONDS else 0)
    scaled = Tasks(slowness * tasks.work, slowness * tasks.longest)
    return JobTime(slowness * serial, (scaled,), usable_cores)


def _estimated(study: Study, jobs: Jobs, slowness: float) -> dict[str, JobTime]:
    """By the name of each job's log."""
    cases = distinct(study.cases)
    odes = bundles.ode_seconds(cases, study.layout)
    # Small cases of a grid solve their ODEs with their runs.
    is_bundled = [study.layout == "grid" and bundles.is_small(case) for case in cases]
    apart = [seconds for seconds, bundled in zip(odes, is_bundled, strict=True) if not bundled]
    runs = sum(durations.run_seconds(case, case.seeds) for case in cases) + sum(odes) - sum(apart)
    of_odes = Tasks(sum(apart), max(apart, default=0))
    of_runs = Tasks(runs / jobs.count, jobs.longest_group_seconds)
    storing = sum(durations.storing_seconds(case, study.layout) for case in study.cases)
    simulate = _computing(of_runs, slowness, jobs.cores_to_simulate())
    return {
        "integrate": _computing(of_odes, slowness, jobs.cores_to_integrate()),
        **{f"simulate-{part}": simulate for part in jobs.parts},
        "aggregate": JobTime(slowness * (_START_SECONDS + storing)),
        "plot": JobTime(slowness * _PLOT_SECONDS),
    }


def _measured(log: Sequence[events.Event], estimated: JobTime, slowness: float) -> JobTime | None:
    """None if the job did not finish, or found much of its work in the cache."""
    sets = [event for event in log if event.kind == "tasks"]
    whole_work = sum(each.work for each in estimated.tasks) / slowness
    did_the_work = sum(event.estimate for event in sets) >= _MOST_OF_THE_WORK * whole_work
    if not (log and log[-1].kind == "finished" and did_the_work):
        return None
    tasks = tuple(Tasks(event.work, event.longest) for event in sets)
    workers = max((event.workers for event in sets), default=1)
    serial = max(log[-1].seconds - parallel_seconds(tasks, workers), 0)
    return JobTime(serial, tasks, estimated.usable_cores)


def chain(
    name: str, study: Study, jobs: Jobs, slowness: float, priority: int
) -> tuple[Chain, bool]:
    """The study's jobs from an empty cache, and whether all their times are measured ones."""
    logs = Path("logs", name, canonical.version(study))
    times, are_measured = _estimated(study, jobs, slowness), True
    for job, estimated in times.items():
        measured = _measured(events.read(logs / f"{job}.jsonl"), estimated, slowness)
        are_measured &= measured is not None
        times[job] = (measured or estimated)._replace(priority=0 if job == "plot" else priority)
    integrate, *simulate, aggregate, plot = times.values()
    return [
        [_INSTANT],
        [integrate],
        simulate,
        [aggregate],
        [_INSTANT],
        [plot],
        [_INSTANT],
    ], are_measured
