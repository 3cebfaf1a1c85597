"""The tables of `sgdlimit plan`: what each study will cost, and how long a whole run will take.

The times of the ODEs and the runs come from `costs.forecast`, for the seeds that `auto` is expected
to end with. The rest of a job's time is a fixed estimate, which is scaled by this machine's
*slowness*: its time over a reference machine's. Where an earlier run has logged a job's real time
in its `events`, the prediction of the wall time uses that instead.

A study's *jobs* are the processes that Snakemake starts for it. Those that compute cut their work
into *tasks*, which run side by side. A *case* is one model, start and dimension of a study.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tabulate import tabulate

from sgdlimit import checks
from sgdlimit.config import canonical
from sgdlimit.config.schema import Config
from sgdlimit.costs import batches, durations, memory
from sgdlimit.costs.forecast import Forecast, Machine
from sgdlimit.costs.jobs import (
    QUICK_SECONDS,
    SNAKEMAKE_START_SECONDS,
    Jobs,
    JobTime,
    StudyJobs,
    Tasks,
    cpu_seconds,
    critical_path_seconds,
    one_core_seconds,
    parallel_seconds,
    serial_seconds,
    wall_seconds,
)
from sgdlimit.execution import events, sequential
from sgdlimit.execution.tasks import MissingRuns
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.runs.case import Case
from sgdlimit.storage.cache_index import CachedCase, CacheIndex
from sgdlimit.studies import Study

# Times on the reference machine.
_JOB_START_SECONDS = 0.6  # Starting one job that imports NumPy, and reading its study.
_SOLVER_IMPORT_SECONDS = 0.6
_CLUSTER_START_SECONDS = 3
_KERNEL_SECONDS = 0.4  # Compiling one model's steps, or its means.
_JUDGING_SECONDS = 0.3  # Judging a study's claims once.
_JUDGING_SECONDS_PER_CASE = {"cases": 0.02, "grid": 0.002}  # By layout: a grid is read in tiles.
_PLOT_SECONDS, _PLOT_SECONDS_PER_CASE = 2.7, 0.03
_MAX_PLOTTED_CASES = 200  # Roughly. Figures leave out further panels and curves.
_REPORT_SECONDS = 2
# The shares of `durations.storing_seconds` that it takes to cache a study's results, to write their
# store, and to read them once.
_CACHING_SHARE, _WRITING_SHARE, _READING_SHARE = 0.15, 0.4, 0.2
_INSTANT_JOB = JobTime(0.05)  # A job that only writes the settings, or publishes.

_MIN_WORK_SHARE = 0.9  # A job's logged time is used only if it did this share of its estimate.
_MIN_CASES_FOR_A_GRID = 200  # From here on, the plan suggests `layout: grid`.
_FILES_PER_CASE = 65  # Roughly, in the default layout.


def _distinct_cases(cases: Sequence[Case]) -> list[Case]:
    """Return, of each set of cases that share a cache key, the one with the most seeds."""
    by_key: dict[str, Case] = {}
    for case in cases:
        key = case.identity.key
        if key not in by_key or case.seeds >= by_key[key].seeds:
            by_key[key] = case
    return list(by_key.values())


def _measured_job(
    log: Sequence[events.Event], estimated: JobTime, whole_work: float
) -> JobTime | None:
    """Return a job's time as its log gives it, or None if the job did not finish or found much of
    its work in the cache. `whole_work` is the fixed estimate of its tasks from an empty cache."""
    rounds = [event for event in log if event.kind == "tasks"]
    did_the_work = sum(event.estimate for event in rounds) >= _MIN_WORK_SHARE * whole_work
    if not (log and log[-1].kind == "finished" and did_the_work):
        return None
    measured = tuple(Tasks(event.work, event.longest) for event in rounds)
    workers = max((event.workers for event in rounds), default=1)
    serial = max(log[-1].seconds - parallel_seconds(measured, workers), 0)
    return JobTime(serial, measured, estimated.usable_cores)


def _duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:,.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:,.1f} min"
    return f"{seconds / 3600:,.1f} h"


class StudyPlan:
    """What the named study will cost on this machine, if its jobs may take so many CPU hours."""

    def __init__(self, name: str, study: Study, max_job_hours: float, machine: Machine) -> None:
        self._name, self._study, self._slowness = name, study, machine.python_slowness
        self._jobs = Jobs(study.cases, max_job_hours, study.spare_seconds)
        self._first_cases = _distinct_cases(study.cases)
        self._last_cases = sequential.expected_cases(study)
        self._cases = _distinct_cases(self._last_cases)  # Those whose runs are made.
        self._forecast = Forecast(self._cases, study.layout, machine)
        self._estimated_jobs = self._estimate_jobs()

    def _is_integrated(self, case: Case) -> bool:
        """Return whether `integrate` solves the case's ODEs. A grid's small cases solve theirs with
        their runs, and so does each seed that has its own."""
        return case.seeds_share_odes and not batches.is_bundled(case, self._study.layout)

    @cached_property
    def _fixed_work(self) -> dict[str, float]:
        """The fixed estimates of the tasks of `integrate`, and of the first tasks of one job
        `simulate`. A job decides by those whether it needs a cluster, and logs them."""
        cases = self._first_cases
        integrated = batches.ode_groups(filter(self._is_integrated, cases))
        run_seconds = sum(durations.run_seconds(case, case.seeds) for case in cases)
        return {
            "integrate": sum(group.seconds for group in integrated),
            "simulate": run_seconds / self._jobs.count,
        }

    def _computing_job(
        self, cases: Sequence[Case], tasks: Tasks, serial: float, usable_cores: int
    ) -> JobTime:
        """Return the time of a job that starts, compiles these cases' kernels, runs its tasks, and
        spends `serial` seconds of the reference machine on anything else."""
        compiling = _KERNEL_SECONDS * len({graph_of(case.model) for case in cases})
        tasks = tasks._replace(work=tasks.work + self._slowness * compiling)
        return JobTime(self._slowness * (_JOB_START_SECONDS + serial), (tasks,), usable_cores)

    def _estimate_jobs(self) -> dict[str, JobTime]:
        """Return the time of each job that is not instant, by the name of its log."""
        study, jobs, cases, forecast = self._study, self._jobs, self._cases, self._forecast
        integrated = list(filter(self._is_integrated, cases))
        ode_seconds = list(map(forecast.shared_ode_seconds, integrated))
        integrate = self._computing_job(
            integrated,
            Tasks(sum(ode_seconds), max(ode_seconds, default=0)),
            _SOLVER_IMPORT_SECONDS if integrated else 0,
            jobs.cores_to_integrate(),
        )

        storing = sum(durations.storing_seconds(case, study.layout) for case in self._last_cases)
        judging = _JUDGING_SECONDS + _JUDGING_SECONDS_PER_CASE[study.layout] * len(study.cases)
        # With `auto`, the job reads and judges its results, and again after adding seeds.
        analyses = (study.analyses > 1) + (self._last_cases != study.cases)
        serial = _CACHING_SHARE * storing + analyses * (judging + _READING_SHARE * storing)
        serial += _CLUSTER_START_SECONDS if self._fixed_work["simulate"] > QUICK_SECONDS else 0
        work = sum(map(self._computing_seconds, cases)) - sum(ode_seconds)
        longest = max(forecast.run_seconds(x, min(x.seeds, x.backend.group)) for x in cases)
        workers = 1 if jobs.needs_gpus else jobs.cores_to_simulate()  # The plan is for one GPU.
        simulate = self._computing_job(cases, Tasks(work / jobs.count, longest), serial, workers)

        plotting = _PLOT_SECONDS + _PLOT_SECONDS_PER_CASE * min(len(cases), _MAX_PLOTTED_CASES)
        aggregating = _JOB_START_SECONDS + judging + _WRITING_SHARE * storing
        return {
            "integrate": integrate,
            **{f"simulate-{part}": simulate for part in jobs.parts},
            "aggregate": JobTime(self._slowness * aggregating),
            "plot": JobTime(self._slowness * (plotting + _READING_SHARE * storing)),
        }

    def _computing_seconds(self, case: Case) -> float:
        forecast = self._forecast
        return forecast.shared_ode_seconds(case) + forecast.run_seconds(case, case.seeds)

    def _in_order(self, times: dict[str, JobTime], priority: int) -> StudyJobs:
        """Return all of the study's jobs, with a list for each rule in the order in which they run.
        As in the Snakefile, figures have no priority, and fill the idle cores."""
        *first_jobs, plot = times.values()
        integrate, *simulate, aggregate = (job._replace(priority=priority) for job in first_jobs)
        settings = publish = [_INSTANT_JOB]
        return [settings, [integrate], simulate, [aggregate], publish, [plot], publish]

    @property
    def estimated_chain(self) -> StudyJobs:
        """The estimated times of the study's jobs from an empty cache."""
        return self._in_order(self._estimated_jobs, priority=0)

    def job_chain(self, priority: int) -> tuple[StudyJobs, bool]:
        """Return the times of the study's jobs from an empty cache, as an earlier run logged them
        if it did, and whether all those times were measured so."""
        logs = Path("logs", self._name, canonical.version(self._study))
        times, all_measured = {}, True
        for job, estimated in self._estimated_jobs.items():
            log, rule = events.read(logs / f"{job}.jsonl"), job.partition("-")[0]
            measured = _measured_job(log, estimated, self._fixed_work.get(rule, 0))
            times[job] = measured or estimated
            all_measured &= measured is not None
        return self._in_order(times, priority), all_measured

    def _cached_seconds(self, cache_index: CacheIndex) -> float:
        """Return the time of the ODEs and the runs that the cache holds. A case's first seeds stand
        for any that `auto` adds."""
        first_cases = {case.identity.key: case for case in self._first_cases}
        total = 0.0
        for case in self._cases:
            first = first_cases[case.identity.key]
            cached = CachedCase(cache_index, first)
            total += self._forecast.shared_ode_seconds(case) if cached.odes.on_disk.exists() else 0
            spans = [batched.span for batched in batches.batched_spans(first)]
            gaps = (gap for span in spans for gap in cached.missing(span))
            missing = sum(MissingRuns(first, span, cached.odes, x).seconds for span, x in gaps)
            whole = sum(batches.span_seconds(first, span) for span in spans)
            total += max(1 - missing / whole, 0) * self._forecast.run_seconds(case, case.seeds)
        return total

    def cost_row(self, cache_index: CacheIndex) -> dict[str, str]:
        """Return the study's cells in the table of costs, by their headings."""
        cases, forecast, layout = self._last_cases, self._forecast, self._study.layout
        seconds, cached = cpu_seconds(self.estimated_chain), self._cached_seconds(cache_index)
        batch_seconds = (
            forecast.run_seconds(case, len(batched.batch(0).seeds))
            for case in self._cases
            for batched in batches.batched_spans(case)
        )
        longest = max(*batch_seconds, *map(forecast.shared_ode_seconds, self._cases))
        worker_bytes = memory.PROCESS_BYTES + max(batches.batch_bytes(case) for case in cases)
        return {
            "study": self._name,
            "cases": f"{len(cases):,}",
            "runs": f"{sum(case.seeds for case in cases):,}",
            "steps": f"{sum(case.seeds * case.steps[-1] for case in cases):.3g}",
            "CPU time": _duration_text(seconds),
            "cached": f"{cached / sum(map(self._computing_seconds, self._cases)):.0%}",
            "CPU left": _duration_text(seconds - cached),
            "longest batch": _duration_text(longest),
            "memory": f"{worker_bytes / 1e9:.2g} GB a core",
            "disk": f"{sum(memory.disk_bytes(case, layout) for case in cases) / 1e6:,.0f} MB",
        }


def _table_text(rows: list[dict[str, str]]) -> str:
    return tabulate(rows, headers="keys", tablefmt="plain", disable_numparse=True)


class Plan:
    """What a config's studies will cost on this machine."""

    def __init__(self, config: Config) -> None:
        self._config, self._machine = config, Machine()
        self._report = JobTime(self._machine.python_slowness * _REPORT_SECONDS)
        self.studies = {
            name: StudyPlan(name, study, config.cluster.max_job_hours, self._machine)
            for name, study in config.studies.items()
        }

    @property
    def total_seconds(self) -> float:
        """The estimated CPU time of a whole run from an empty cache."""
        chains = [study.estimated_chain for study in self.studies.values()]
        once = self._machine.python_slowness * SNAKEMAKE_START_SECONDS + self._report.serial
        return once + sum(map(cpu_seconds, chains))

    def costs_text(self) -> str:
        """Return a table of each study's costs, their total, and any advice."""
        config = self._config
        cache_index = CacheIndex(checks.path("cache", config.cache))
        table = _table_text([study.cost_row(cache_index) for study in self.studies.values()])
        total = (
            f"From an empty cache, that is about {_duration_text(self.total_seconds)} of CPU time."
        )
        advice = [
            f"{name} has {len(study.cases):,} cases, which take about "
            f"{_FILES_PER_CASE * len(study.cases):,} files. With 'layout: grid' it would take a "
            "few hundred, and less time."
            for name, study in config.studies.items()
            if study.layout != "grid" and len(study.cases) >= _MIN_CASES_FOR_A_GRID
        ]
        if budget := sum(study.spare_seconds for study in config.studies.values()):
            limit = _duration_text(self._machine.kernel_slowness * budget)
            advice.append(
                "With 'seeds: auto', a row has the seeds that should decide the claims. A claim at "
                f"the edge of its tolerance takes more, up to a CPU time of about {limit} in all."
            )
        return "\n".join([table, total, *advice])

    def wall_time_text(self, cores: int) -> str:
        """Return a table of where each study's time goes, and a run's time on so many cores."""
        chains, rows = [], []
        for number, (name, study) in enumerate(self.studies.items()):
            chain, all_measured = study.job_chain(priority=len(self.studies) - number)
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
        time = _duration_text(wall_seconds(chains, self._report, cores))
        prediction = f"From an empty cache, a run with --cores {cores} would take about {time}."
        return f"{_table_text(rows)}\n{prediction}"


def table(config: Config, cores: int | None = None) -> str:
    """Return the plan: each study's costs, any advice, and with `cores` the time of a whole run."""
    plan = Plan(config)
    return f"{plan.costs_text()}\n\n{plan.wall_time_text(cores)}" if cores else plan.costs_text()
