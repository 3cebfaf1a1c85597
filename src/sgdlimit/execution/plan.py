"""The tables of `sgdlimit plan`: the costs, scaled to this machine's speed.

The times of a study's jobs: as its last run measured them, or else from the cost model.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from sgdlimit import checks
from sgdlimit.config import canonical
from sgdlimit.config.schema import Config
from sgdlimit.costs import batches, durations, memory
from sgdlimit.costs.jobs import (
    QUICK_SECONDS,
    Jobs,
    JobTime,
    StudyJobs,
    Tasks,
    critical_path_seconds,
    one_core_seconds,
    parallel_seconds,
    serial_seconds,
    wall_seconds,
)
from sgdlimit.execution import events
from sgdlimit.execution.tasks import Missing
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts import Start
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.studies import Study

# On the reference machine of `costs`.
_START_SECONDS = 1  # Of a job that imports NumPy.
_CLUSTER_SECONDS = 2.5
_PLOT_SECONDS = 4
_INSTANT = JobTime(0.1)
REPORT_JOB = JobTime(1.5)
_MOST_OF_THE_WORK = 0.9


def distinct_cases(cases: Sequence[Case]) -> list[Case]:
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
    cases = distinct_cases(study.cases)
    odes = batches.ode_seconds_by_case(cases, study.layout)
    # Small cases of a grid solve their ODEs with their runs.
    is_bundled = [study.layout == "grid" and batches.is_small_case(case) for case in cases]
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


def job_chain(
    name: str, study: Study, jobs: Jobs, slowness: float, priority: int
) -> tuple[StudyJobs, bool]:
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


_STUDY_SECONDS = 8  # Starting a study's jobs, and drawing its figures.
_WORTH_A_GRID = 200  # Cases.
_FILES_A_CASE = 65
_YARDSTICK_SECONDS = 0.05  # What the runs in `_slowness` take on the reference machine.


def _slowness() -> float:
    """This machine's time for a step over the reference machine's."""
    model = Model(p=8, k=4, gamma=8, noise=0.01)
    case = Case(model=model, start=Start("fixed"), d=10**4, steps=(0, 10**5), odes=())
    timings = []
    for _ in range(3):  # The first may compile.
        began = time.process_time()
        Batch(case, range(8), kept=False, shared={}).run()
        timings.append(time.process_time() - began)
    return min(timings) / _YARDSTICK_SECONDS


def _duration(length: float) -> str:
    if length < 120:
        return f"{length:,.0f} s"
    if length < 7200:
        return f"{length / 60:,.1f} min"
    return f"{length / 3600:,.1f} h"


def _uncached_seconds(case: Case, of_odes: float, cache_index: CacheIndex) -> float:
    in_cache = CachedCase(cache_index, case)
    total = 0 if in_cache.odes.on_disk.exists() else of_odes
    for stretch in batches.batched_spans(case):
        gaps = in_cache.missing(stretch.span)
        total += sum(Missing(case, span, in_cache.odes, earlier).seconds for span, earlier in gaps)
    return total


def _row(study: Study, cache_index: CacheIndex, slowness: float) -> dict[str, str]:
    cases, distinct = study.cases, distinct_cases(study.cases)
    odes = batches.ode_seconds_by_case(distinct, study.layout)
    computing = sum(odes) + sum(durations.run_seconds(case, case.seeds) for case in distinct)
    uncached = sum(_uncached_seconds(*x, cache_index) for x in zip(distinct, odes, strict=True))
    rest = sum(durations.storing_seconds(case, study.layout) for case in cases) + _STUDY_SECONDS
    longest = max(*odes, *(batches.longest_batch_seconds(case) for case in cases))
    worker = memory.PROCESS_BYTES + max(batches.batch_bytes(case) for case in cases)
    return {
        "cases": f"{len(cases):,}",
        "runs": f"{sum(case.seeds for case in cases):,}",
        "steps": f"{sum(case.seeds * case.steps[-1] for case in cases):.3g}",
        "CPU time": _duration(slowness * (computing + rest)),
        "cached": f"{max(0, 1 - uncached / computing):.0%}",
        "CPU left": _duration(slowness * (uncached + rest)),
        "longest batch": _duration(slowness * longest),
        "memory": f"{worker / 1e9:.2g} GB a core",
        "disk": f"{sum(memory.disk_bytes(case, study.layout) for case in cases) / 1e6:,.0f} MB",
    }


def _wall_time(config: Config, cores: int, slowness: float) -> list[str]:
    """A table of where the time goes, and the prediction for one machine with so many cores."""
    chains, rows = [], []
    for place, (name, study) in enumerate(config.studies.items()):
        jobs = Jobs(study.cases, config.cluster.max_job_hours, study.spare_seconds)
        priority = len(config.studies) - place
        chain, is_measured = job_chain(name, study, jobs, slowness, priority)
        chains.append(chain)
        rows.append(
            {
                "study": name,
                "times": "measured" if is_measured else "estimated",
                "on one core": _duration(one_core_seconds(chain)),
                "serial part": _duration(serial_seconds(chain)),
                "critical path": _duration(critical_path_seconds(chain)),
                "most cores": str(max(job.usable_cores for rule in chain for job in rule)),
            }
        )
    seconds = wall_seconds(chains, REPORT_JOB, cores)
    return [
        "",
        tabulate(rows, headers="keys", tablefmt="plain", disable_numparse=True),
        f"From an empty cache, a run with --cores {cores} would take about {_duration(seconds)}.",
    ]


def table(config: Config, cores: int | None = None) -> str:
    slowness = _slowness()
    cache_index = CacheIndex(checks.path("cache", config.cache))
    rows = [
        {"study": name} | _row(study, cache_index, slowness)
        for name, study in config.studies.items()
    ]
    advice = [
        f"{name} has {len(study.cases):,} cases, which take about "
        f"{_FILES_A_CASE * len(study.cases):,} files. With 'layout: grid' it would take a few "
        "hundred, and less time."
        for name, study in config.studies.items()
        if study.layout != "grid" and len(study.cases) >= _WORTH_A_GRID
    ]
    if budgets := [x.spare_seconds for x in config.studies.values() if x.spare_seconds]:
        advice.append(
            "With 'seeds: auto', a row is for the first seeds. More are added until the claims are "
            f"decided, up to a CPU time of {_duration(slowness * sum(budgets))} in all."
        )
    text = tabulate(rows, headers="keys", tablefmt="plain", disable_numparse=True)
    return "\n".join([text, *advice, *(_wall_time(config, cores, slowness) if cores else [])])
