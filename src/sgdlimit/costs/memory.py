"""How many bytes work takes."""

from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import bands
from sgdlimit.problem.starts import Start
from sgdlimit.runs.case import Case

PROCESS_BYTES = 5e8  # An interpreter with the libraries loaded.
_STORED_CASE_BYTES = 150_000  # Its small files.


def overlap_bytes(case: Case) -> int:
    """Q and M of one run at every record."""
    copies = 1 + len(bands(case.model).shares) if case.bands else 1
    return 8 * len(case.steps) * copies * case.model.p * (case.model.p + case.model.k)


def ode_bytes(case: Case) -> int:
    """One ODE at every record."""
    p, k = case.model.p, case.model.k
    if case.is_compact and isinstance(case.start, Start) and case.start.name == "fixed":
        return 8 * len(case.steps) * k * (p + k)
    return overlap_bytes(case)


def result_bytes(case: Case, kept: bool) -> int:
    """What one run leaves."""
    lines = map(graph_of(case.model).line, measure_names(case.model))
    measures = sum(line.size for line in lines) + len(case.observables)
    distances = (2 + len(case.compared_variables)) * len(case.odes) + 2 * case.is_checked
    of_every_run = 8 * len(case.steps) * (measures + distances)
    if case.resumable:
        of_every_run += state_bytes(case)
    if not kept:
        return of_every_run
    own_odes = len(case.odes) if case.has_random_start else 0
    return of_every_run + (1 + own_odes) * overlap_bytes(case)


def state_bytes(case: Case) -> int:
    """What the engine holds for one run."""
    return case.backend.state_bytes(case.model, case.d)


def cache_bytes(case: Case) -> int:
    kept = case.keep * result_bytes(case, kept=True)
    rest = (case.seeds - case.keep) * result_bytes(case, kept=False)
    return kept + rest + len(case.odes) * ode_bytes(case)


def disk_bytes(case: Case, layout: str = "cases") -> float:
    """Each result is in the cache and in the store."""
    return 2 * cache_bytes(case) + (0 if layout == "grid" else _STORED_CASE_BYTES)
