"""Running a study with no cache and no files."""

from zarr.storage import MemoryStore

from sgdlimit.costs import seconds
from sgdlimit.costs.batches import batches, span_seconds
from sgdlimit.execution.cluster import tasks
from sgdlimit.execution.cluster.execute import Task, execute
from sgdlimit.execution.cluster.pool import Pool
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.storage import store
from sgdlimit.studies import Study

_WORTH_A_BAR = 2  # Seconds of ODEs.


def _shared_solutions(cases: list[Case], pool: Pool | None, progress: bool) -> dict[Case, Arrays]:
    work = [
        Task(tasks.integrate_in_memory, (case,), seconds.of_odes(case), str(case)) for case in cases
    ]
    slow = sum(task.seconds for task in work) > _WORTH_A_BAR
    return dict(zip(cases, execute(work, "ODEs", pool, progress and slow), strict=True))


def run(study: Study, pool: Pool | None, progress: bool) -> MemoryStore:
    cases = study.cases
    shared = _shared_solutions(cases, pool, progress)
    spans = [(case, span) for case in cases for span in batches(case)]
    work = []
    for case, span in spans:
        arguments = case, span, shared[case]
        work.append(Task(tasks.simulate_in_memory, arguments, span_seconds(case, span), str(case)))
    parts: dict[Case, list[Arrays]] = {case: [] for case in cases}
    for (case, _), results in zip(spans, execute(work, "SGD", pool, progress), strict=True):
        parts[case].append(results)
    return store.in_memory(study.stored(), cases, lambda case: (shared[case], parts.pop(case)))
