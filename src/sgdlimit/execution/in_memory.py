"""Running a study with no cache and no files."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from zarr.storage import MemoryStore

from sgdlimit.analysis.result import Result
from sgdlimit.costs import durations
from sgdlimit.costs.batches import batches, span_seconds
from sgdlimit.execution import sequential, tasks
from sgdlimit.execution.cluster import dask_internals
from sgdlimit.execution.cluster.execute import Pool, Task, execute
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case, Span
from sgdlimit.storage import contents, store
from sgdlimit.studies import Study
from sgdlimit.theory.progress import Report

# Gives a progress bar with this title, which appears after so many seconds.
Bars = Callable[[str, float], AbstractContextManager[Report]]


class _Runs:
    """The ODEs and the runs so far of each case, by its name."""

    def __init__(self, study: Study, pool: Pool | None, bars: Bars) -> None:
        self._pool, self._bars = pool, bars
        work = [
            Task(tasks.integrate_in_memory, (case,), durations.ode_seconds(case), str(case))
            for case in study.cases
        ]
        with bars("ODEs", 2) as report:
            solved = zip(study.cases, execute(work, pool, report), strict=True)
        self._shared = {case.identity.name: done.result for case, done in solved}
        self._parts: dict[str, list[Arrays]] = {name: [] for name in self._shared}

    def _further_spans(self, case: Case) -> list[Span]:
        done = sum(len(part["runs/risk"]) for part in self._parts[case.identity.name])
        return [x._replace(first=max(x.first, done)) for x in batches(case) if x.stop > done]

    def complete(self, cases: list[Case]) -> None:
        spans = [(case, span) for case in cases for span in self._further_spans(case)]
        work = []
        for case, span in spans:
            arguments = case, span, self._shared[case.identity.name]
            cost = span_seconds(case, span)
            work.append(Task(tasks.simulate_in_memory, arguments, cost, str(case)))
        if not work:
            return
        with self._bars("SGD", 0) as report:
            for (case, _), done in zip(spans, execute(work, self._pool, report), strict=True):
                self._parts[case.identity.name].append(done.result)

    def source(self, case: Case) -> tuple[Arrays, list[Arrays]]:
        return self._shared[case.identity.name], self._parts[case.identity.name]

    def results(self, cases: list[Case]) -> list[Result]:
        self.complete(cases)
        return [Result(case, contents.arrays(case, self.source)) for case in cases]


def run(study: Study, pool: Pool | None, bars: Bars) -> MemoryStore:
    """Run the study here, or on the workers of a user's own client, and return its store."""
    if pool is not None:
        pool.threads()  # This raises a clear error if the client is closed.
        dask_internals.stop_profilers(pool.client)
    runs, cases = _Runs(study, pool, bars), study.cases
    if study.analyses > 1:
        cases = [result.case for result in sequential.settle(study, runs.results)]
    else:
        runs.complete(cases)
    return store.in_memory(study.stored_settings(), cases, runs.source)
