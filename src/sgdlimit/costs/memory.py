"""How many bytes work takes."""

from sgdlimit.problem.equations import graph_of, measure_names
from sgdlimit.problem.model import bands
from sgdlimit.problem.starts import Start
from sgdlimit.runs.case import Case

OF_PROCESS = 5e8  # An interpreter with the libraries loaded.
_OF_STORED_CASE = 150_000  # Its small files.


def of_overlaps(case: Case) -> int:
    """Q and M of one run at every record."""
    copies = 1 + len(bands(case.model).shares) if case.bands else 1
    return 8 * len(case.steps) * copies * case.model.p * (case.model.p + case.model.k)


def of_ode(case: Case) -> int:
    """One ODE at every record."""
    p, k = case.model.p, case.model.k
    if case.is_compact and isinstance(case.start, Start) and case.start.name == "fixed":
        return 8 * len(case.steps) * k * (p + k)
    return of_overlaps(case)


def of_results(case: Case, kept: bool) -> int:
    """What one run leaves."""
    lines = map(graph_of(case.model).line, measure_names(case.model))
    measures = sum(line.size for line in lines) + len(case.observables)
    of_every_run = 8 * len(case.steps) * (measures + 2 * (len(case.odes) + case.is_checked))
    if case.resumable:
        of_every_run += of_state(case)
    if not kept:
        return of_every_run
    own_odes = len(case.odes) if case.has_random_start else 0
    return of_every_run + (1 + own_odes) * of_overlaps(case)


def of_state(case: Case) -> int:
    """What the engine holds for one run."""
    return case.backend.state_bytes(case.model, case.d)


def in_cache(case: Case) -> int:
    kept = case.keep * of_results(case, kept=True)
    rest = (case.seeds - case.keep) * of_results(case, kept=False)
    return kept + rest + len(case.odes) * of_ode(case)


def on_disk(case: Case, layout: str = "cases") -> float:
    """Each result is in the cache and in the store."""
    return 2 * in_cache(case) + (0 if layout == "grid" else _OF_STORED_CASE)
