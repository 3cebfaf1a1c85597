"""Taking out of the cache what the first release got wrong, and nothing else."""

import sys

from sgdlimit.problem.state import Arrays
from sgdlimit.runs import corrections, solutions
from sgdlimit.runs.case import Case
from sgdlimit.runs.span import Span
from sgdlimit.storage.shelf import Listing, Shelf


def _holds(case: Case, shared: Arrays | None, first_batch: Arrays | None) -> bool:
    if shared and corrections.is_of_first_release(shared):
        return corrections.odes_hold(case, shared, solutions.solve(case))
    if shared or not first_batch or not corrections.is_of_first_release(first_batch):
        return True
    first_run = {path: values[0] for path, values in first_batch.items()}
    if case.has_random_start and not corrections.odes_hold(case, first_run, solutions.solve(case)):
        return False
    return corrections.risks_hold(case, first_batch, "sgd", "runs/risk")


def audit(listing: Listing, case: Case) -> None:
    """A case's first kept runs, or its ODEs, stand for all of its runs."""
    if not corrections.may_be_wrong(case):
        return
    shelf = Shelf(listing, case)
    ((_, held),) = shelf.cover(Span(0, 1, kept=True))
    if not _holds(case, shelf.odes.read(), held.entry.read() if held else None):
        print(f"an earlier sgdlimit got {case} wrong; it will be computed again", file=sys.stderr)
        shelf.clear()
