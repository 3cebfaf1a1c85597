"""`seeds: auto`: adding seeds until a study's claims are decided, or its budget is spent."""

from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit.analysis import allocation
from sgdlimit.analysis.result import Result
from sgdlimit.costs import durations, memory
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies import Study

_SEEDS_AT_ONCE = 8
_MOST_BYTES = 2**31  # Of all runs, which are judged in memory.


def _bytes_of_seed(study: Study, case: Case) -> int:
    return memory.result_bytes(case, kept=study.keep is None)


def _further_seeds(study: Study, results: Sequence[Result], is_last: bool) -> Array:
    """For each case, within the budget."""
    cases = [result.case for result in results]
    seeds = np.array([case.seeds for case in cases])
    costs = np.array([durations.seed_seconds(case) for case in cases])
    sizes = np.array([_bytes_of_seed(study, case) for case in cases])
    with np.errstate(all="ignore"):  # Diverged runs are infinite.
        more = allocation.wanted_seeds(study.claims, results, costs, is_last) - seeds
    more = np.ceil(more / _SEEDS_AT_ONCE)
    if not more.any():
        return np.zeros_like(seeds)
    seconds_left = 60 * study.budget_minutes - costs @ seeds
    bytes_left = _MOST_BYTES - sizes @ seeds
    affordable = min(seconds_left / (costs @ more), bytes_left / (sizes @ more)) / _SEEDS_AT_ONCE
    share = np.clip(affordable, 0, 1)
    return np.asarray(np.floor(share * more).astype(int) * _SEEDS_AT_ONCE)


def settle(study: Study, run: Callable[[list[Case]], list[Result]]) -> list[Result]:
    """The results at the last analysis. `run` gives those of cases that are new, or have more
    seeds."""
    results = run(study.cases)
    for analysis in range(2, study.analyses + 1):
        more = _further_seeds(study, results, is_last=analysis == study.analyses)
        if not more.any():
            break
        raised = {
            number: study.with_seeds(result.case, result.case.seeds + int(more[number]))
            for number, result in enumerate(results)
            if more[number]
        }
        for number, result in zip(raised, run(list(raised.values())), strict=True):
            results[number] = result
    return results
