"""The tables of `sgdlimit plan`: what each study will cost, and how long a whole run will take.

The cost model in `costs/` gives seconds on a fixed reference machine. A short timed run gives this
machine's *slowness*, which is its time over the reference machine's, and the estimates are scaled
by that. Where an earlier run has logged a job's real time in its `events`, the prediction of the
wall time uses that instead.

A study's *jobs* are the processes that Snakemake starts for it. Those that compute cut their work
into *tasks*, which run side by side. A *case* is one model, start and dimension of a study.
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
from sgdlimit.execution.tasks import MissingRuns, is_bundled
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts import Start
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.studies import Study

# Times on the reference machine.
_BENCHMARK_SECONDS = 0.05  # The runs in `_measure_slowness`.
_STUDY_SECONDS = 8  # Starting all of a study's jobs, and drawing its figures.
_JOB_START_SECONDS = 1  # Starting one job that imports NumPy.
_CLUSTER_START_SECONDS = 2.5
_PLOT_SECONDS = 4
_INSTANT_JOB = JobTime(0.1)  # A job that only writes the settings, or publishes.
_REPORT_JOB = JobTime(1.5)

_MIN_WORK_SHARE = 0.9  # A job's logged time is used only if it did this share of its estimate.
_MIN_CASES_FOR_A_GRID = 200  # From here on, the plan suggests `layout: grid`.
_FILES_PER_CASE = 65  # Roughly, in the default layout.


def _measure_slowness() -> float:
    """Return this machine's time for some steps of SGD, over the reference machine's."""
    # Any small case would do, but this is the one that `_BENCHMARK_SECONDS` is the time of.
    model = Model(p=8, k=4, gamma=8, noise=0.01)
    case = Case(model=model, start=Start("fixed"), d=10**4, steps=(0, 10**5), odes=())
    timings = []
    for _ in range(3):  # The first may compile.
        began = time.process_time()
        Batch(case, range(8), kept=False, shared={}).run()
        timings.append(time.process_time() - began)
    return min(timings) / _BENCHMARK_SECONDS


def _distinct_cases(cases: Sequence[Case]) -> list[Case]:
    """Return, of each set of cases that share a cache key, the one with the most seeds."""
    by_key: dict[str, Case] = {}
    for case in cases:
        key = case.identity.key
        if key not in by_key or case.seeds >= by_key[key].seeds:
            by_key[key] = case
    return list(by_key.values())


def _computing_job(tasks: Tasks, slowness: float, usable_cores: int) -> JobTime:
    """Return the time of a job that starts, starts a cluster if it needs one, and runs tasks."""
    serial = _JOB_START_SECONDS + (_CLUSTER_START_SECONDS if tasks.work > QUICK_SECONDS else 0)
    scaled = Tasks(slowness * tasks.work, slowness * tasks.longest)
    return JobTime(slowness * serial, (scaled,), usable_cores)


def _estimated_jobs(study: Study, jobs: Jobs, slowness: float) -> dict[str, JobTime]:
    """Return the cost model's time for each job that is not instant, by the name of its log."""
    cases = _distinct_cases(study.cases)
    ode_seconds = batches.ode_seconds_by_case(cases, study.layout)
    # The ODEs of a grid's small cases are solved with their runs, and not by `integrate`.
    pairs = zip(cases, ode_seconds, strict=True)
    unbundled = [seconds for case, seconds in pairs if not is_bundled(case, study.layout)]
    run_seconds = sum(durations.run_seconds(case, case.seeds) for case in cases)
    simulate_seconds = run_seconds + sum(ode_seconds) - sum(unbundled)
    integrate_tasks = Tasks(sum(unbundled), max(unbundled, default=0))
    simulate_tasks = Tasks(simulate_seconds / jobs.count, jobs.longest_group_seconds)
    store_seconds = sum(durations.storing_seconds(case, study.layout) for case in study.cases)
    workers = 1 if jobs.needs_gpus else jobs.cores_to_simulate()  # The plan is for one GPU.
    simulate = _computing_job(simulate_tasks, slowness, workers)
    return {
        "integrate": _computing_job(integrate_tasks, slowness, jobs.cores_to_integrate()),
        **{f"simulate-{part}": simulate for part in jobs.parts},
        "aggregate": JobTime(slowness * (_JOB_START_SECONDS + store_seconds)),
        "plot": JobTime(slowness * _PLOT_SECONDS),
    }


def _measured_job(
    log: Sequence[events.Event], estimated: JobTime, slowness: float
) -> JobTime | None:
    """Return a job's time as its log gives it, or None if the job did not finish or found much of
    its work in the cache."""
    rounds = [event for event in log if event.kind == "tasks"]
    # The log's estimates are in the reference machine's seconds, so this must be too.
    whole_work = sum(tasks.work for tasks in estimated.tasks) / slowness
    did_the_work = sum(event.estimate for event in rounds) >= _MIN_WORK_SHARE * whole_work
    if not (log and log[-1].kind == "finished" and did_the_work):
        return None
    measured = tuple(Tasks(event.work, event.longest) for event in rounds)
    workers = max((event.workers for event in rounds), default=1)
    serial = max(log[-1].seconds - parallel_seconds(measured, workers), 0)
    return JobTime(serial, measured, estimated.usable_cores)


def job_chain(
    name: str, study: Study, jobs: Jobs, slowness: float, priority: int
) -> tuple[StudyJobs, bool]:
    """Return the times of the named study's jobs from an empty cache, with a list for each rule in
    the order in which they run, and whether all those times were measured."""
    logs = Path("logs", name, canonical.version(study))
    times = _estimated_jobs(study, jobs, slowness)
    all_measured = True
    for job, estimated in times.items():
        measured = _measured_job(events.read(logs / f"{job}.jsonl"), estimated, slowness)
        if measured is None:
            all_measured = False
        # As in the Snakefile, figures have no priority, and fill the idle cores.
        times[job] = (measured or estimated)._replace(priority=0 if job == "plot" else priority)
    integrate, *simulate, aggregate, plot = times.values()
    settings = publish = [_INSTANT_JOB]
    return [settings, [integrate], simulate, [aggregate], publish, [plot], publish], all_measured


def _duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:,.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:,.1f} min"
    return f"{seconds / 3600:,.1f} h"


def _uncached_seconds(case: Case, ode_seconds: float, cache_index: CacheIndex) -> float:
    """Return the cost of whatever the cache lacks of the case's ODEs and runs."""
    cached = CachedCase(cache_index, case)
    total = 0 if cached.odes.on_disk.exists() else ode_seconds
    for batched in batches.batched_spans(case):
        gaps = cached.missing(batched.span)
        total += sum(
            MissingRuns(case, span, cached.odes, earlier).seconds for span, earlier in gaps
        )
    return total


def _cost_row(study: Study, cache_index: CacheIndex, slowness: float) -> dict[str, str]:
    """Return a study's cells in the table of costs, by their headings."""
    cases = study.cases
    distinct = _distinct_cases(study.cases)
    ode_seconds = batches.ode_seconds_by_case(distinct, study.layout)
    computing = sum(ode_seconds) + sum(durations.run_seconds(case, case.seeds) for case in distinct)
    pairs = zip(distinct, ode_seconds, strict=True)
    uncached = sum(_uncached_seconds(case, seconds, cache_index) for case, seconds in pairs)
    overhead = sum(durations.storing_seconds(case, study.layout) for case in cases) + _STUDY_SECONDS
    longest = max(*ode_seconds, *(batches.longest_batch_seconds(case) for case in cases))
    worker_bytes = memory.PROCESS_BYTES + max(batches.batch_bytes(case) for case in cases)
    return {
        "cases": f"{len(cases):,}",
        "runs": f"{sum(case.seeds for case in cases):,}",
        "steps": f"{sum(case.seeds * case.steps[-1] for case in cases):.3g}",
        "CPU time": _duration_text(slowness * (computing + overhead)),
        "cached": f"{max(0, 1 - uncached / computing):.0%}",
        "CPU left": _duration_text(slowness * (uncached + overhead)),
        "longest batch": _duration_text(slowness * longest),
        "memory": f"{worker_bytes / 1e9:.2g} GB a core",
        "disk": f"{sum(memory.disk_bytes(case, study.layout) for case in cases) / 1e6:,.0f} MB",
    }


def _table_text(rows: list[dict[str, str]]) -> str:
    return tabulate(rows, headers="keys", tablefmt="plain", disable_numparse=True)


def _wall_time_text(config: Config, cores: int, slowness: float) -> str:
    """Return a table of where each study's time goes, and the time of a run on so many cores."""
    chains, rows = [], []
    for number, (name, study) in enumerate(config.studies.items()):
        jobs = Jobs(study.cases, config.cluster.max_job_hours, study.spare_seconds)
        priority = len(config.studies) - number
        chain, all_measured = job_chain(name, study, jobs, slowness, priority)
        chains.append(chain)
        rows.append(
            {
                "study": name,
                "times": "measured" if all_measured else "estimated",
                "on one core": _duration_text(one_core_seconds(chain)),
                "serial part": _duration_text(serial_seconds(chain)),
                "critical path": _duration_text(critical_path_seconds(chain)),
                "most cores": str(max(job.usable_cores for rule in chain for job in rule)),
            }
        )
    wall_time = _duration_text(wall_seconds(chains, _REPORT_JOB, cores))
    prediction = f"From an empty cache, a run with --cores {cores} would take about {wall_time}."
    return f"{_table_text(rows)}\n{prediction}"


def table(config: Config, cores: int | None = None) -> str:
    """Return the plan: each study's costs, any advice, and with `cores` the time of a whole run."""
    slowness = _measure_slowness()
    cache_index = CacheIndex(checks.path("cache", config.cache))
    rows = [
        {"study": name} | _cost_row(study, cache_index, slowness)
        for name, study in config.studies.items()
    ]
    advice = [
        f"{name} has {len(study.cases):,} cases, which take about "
        f"{_FILES_PER_CASE * len(study.cases):,} files. With 'layout: grid' it would take a few "
        "hundred, and less time."
        for name, study in config.studies.items()
        if study.layout != "grid" and len(study.cases) >= _MIN_CASES_FOR_A_GRID
    ]
    if budget := sum(study.spare_seconds for study in config.studies.values()):
        advice.append(
            "With 'seeds: auto', a row is for the first seeds. More are added until the claims are "
            f"decided, up to a CPU time of {_duration_text(slowness * budget)} in all."
        )
    costs = "\n".join([_table_text(rows), *advice])
    return f"{costs}\n\n{_wall_time_text(config, cores, slowness)}" if cores else costs
