"""Running a study for `sl.sweep`, with no Snakemake, no cache and no files.

The stages are those of the workflow. The ODEs of each *case* (one model, start and dimension) are
solved first. Its seeds are then run in batches and compared with those, and the results go into a
Zarr store in memory. A *span* is a range of seeds.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from zarr.storage import MemoryStore

from sgdlimit.analysis.result import Result
from sgdlimit.costs.batches import batches, ode_groups, span_seconds
from sgdlimit.execution import sequential, tasks
from sgdlimit.execution.cluster import dask_internals
from sgdlimit.execution.cluster.execute import Pool, Task, execute
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case, Span
from sgdlimit.storage import contents, store
from sgdlimit.studies import Study
from sgdlimit.theory.progress import Report

# Opens a progress bar, given its title and the seconds after which it is to appear.
OpenBar = Callable[[str, float], AbstractContextManager[Report]]
_ODE_BAR_DELAY_SECONDS = 2  # ODEs that are solved sooner show no bar.


class _Runs:
    """A study's ODEs, which are solved as this object is made, and its runs so far."""

    def __init__(self, study: Study, pool: Pool | None, open_bar: OpenBar) -> None:
        self._pool, self._open_bar = pool, open_bar
        groups = ode_groups(case for case in study.cases if case.seeds_share_odes)
        work = [
            Task(tasks.integrate_in_memory, (group.cases,), group.seconds, str(group.cases[0]))
            for group in groups
        ]
        # Both go by a case's name, which stays the same when the case is given more seeds.
        self._odes: dict[str, Arrays] = {case.identity.name: {} for case in study.cases}
        with open_bar("ODEs", _ODE_BAR_DELAY_SECONDS) as report:
            for group, done in zip(groups, execute(work, pool, report), strict=True):
                names = (case.identity.name for case in group.cases)
                self._odes.update(zip(names, done.result, strict=True))
        self._batches: dict[str, list[Arrays]] = {name: [] for name in self._odes}

    def _spans_to_run(self, case: Case) -> list[Span]:
        """Return the case's batches, without the seeds that have been run already."""
        done = sum(len(batch["runs/risk"]) for batch in self._batches[case.identity.name])
        unfinished = (span for span in batches(case) if span.stop > done)
        return [span._replace(first=max(span.first, done)) for span in unfinished]

    def run_missing_seeds(self, cases: list[Case]) -> None:
        spans = [(case, span) for case in cases for span in self._spans_to_run(case)]
        work = []
        for case, span in spans:
            arguments = case, span, self._odes[case.identity.name]
            cost = span_seconds(case, span)
            work.append(Task(tasks.simulate_in_memory, arguments, cost, str(case)))
        if not work:
            return
        with self._open_bar("SGD", 0) as report:
            for (case, _), done in zip(spans, execute(work, self._pool, report), strict=True):
                self._batches[case.identity.name].append(done.result)

    def source(self, case: Case) -> tuple[Arrays, list[Arrays]]:
        """Return the case's ODEs, and the results of its batches in the order of their seeds."""
        return self._odes[case.identity.name], self._batches[case.identity.name]

    def results(self, cases: list[Case]) -> list[Result]:
        self.run_missing_seeds(cases)
        return [Result(case, contents.arrays(case, self.source)) for case in cases]


def run(study: Study, pool: Pool | None, open_bar: OpenBar) -> MemoryStore:
    """Run the study in this process, or on a pool of the user's workers, and return its store."""
    if pool is not None:
        pool.threads()  # This raises a clear error if the client is closed.
        dask_internals.stop_profilers(pool.client)  # They can deadlock workers on Python 3.11.
    runs = _Runs(study, pool, open_bar)
    cases = study.cases
    if study.analyses > 1:  # With `seeds: auto`, seeds are added until the claims are decided.
        cases = [result.case for result in sequential.run_until_decided(study, runs.results)]
    else:
        runs.run_missing_seeds(cases)
    return store.in_memory(study.stored_settings(), cases, runs.source)
