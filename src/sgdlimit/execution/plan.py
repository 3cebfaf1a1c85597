"""The tables of `sgdlimit plan`: the costs, scaled to this machine's speed."""

import time

from tabulate import tabulate

from sgdlimit import checks
from sgdlimit.config.schema import Config
from sgdlimit.costs import batches, bundles, durations, memory, schedule
from sgdlimit.costs.jobs import Jobs
from sgdlimit.execution import job_times
from sgdlimit.execution.cluster.tasks import Missing
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.starts import Start
from sgdlimit.runs.batch import Batch
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.studies import Study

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
    for stretch in batches.stretches(case):
        gaps = in_cache.missing(stretch.span)
        total += sum(Missing(case, span, in_cache.odes, earlier).seconds for span, earlier in gaps)
    return total


def _row(study: Study, cache_index: CacheIndex, slowness: float) -> dict[str, str]:
    cases, distinct = study.cases, job_times.distinct(study.cases)
    odes = bundles.ode_seconds(distinct, study.layout)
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
        jobs = Jobs(study.cases, config.cluster.hours_for_a_job, study.spare_seconds)
        priority = len(config.studies) - place
        chain, is_measured = job_times.chain(name, study, jobs, slowness, priority)
        chains.append(chain)
        rows.append(
            {
                "study": name,
                "times": "measured" if is_measured else "estimated",
                "on one core": _duration(schedule.one_core_seconds(chain)),
                "serial part": _duration(schedule.serial_seconds(chain)),
                "critical path": _duration(schedule.path_seconds(chain)),
                "most cores": str(max(job.usable_cores for rule in chain for job in rule)),
            }
        )
    seconds = schedule.wall_seconds(chains, job_times.REPORT, cores)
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
