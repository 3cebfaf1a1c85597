"""`seeds: auto`: adding seeds until a study's claims are decided, or its budget is spent.

A *claim* is a statement of the theory, which is *decided* once the runs confirm or refute it. This
is a group sequential design: the claims are judged at up to `study.analyses` *analyses*. After each
but the last, `analysis.allocation` says how many seeds each case (one model, start and dimension)
should have, and the cases get as many of them as time and memory allow.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit.analysis import allocation, expected_seeds
from sgdlimit.analysis.result import Result
from sgdlimit.costs import durations, memory
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies import Study

_GROUP_SEEDS = 8  # Seeds are added in groups of this many.
_MAX_RESULT_BYTES = 2**31  # For all of a study's runs together, since they are judged in memory.


def _seed_seconds(cases: Sequence[Case]) -> Array:
    return np.array([durations.seed_seconds(case) for case in cases])


def _affordable_additions(study: Study, cases: Sequence[Case], wanted: Array) -> Array:
    """Return how many seeds to add to each case, of those that are `wanted` in all.

    If the budget cannot pay for all that are wanted, every case's addition is cut by one factor,
    and then rounded down to whole groups.
    """
    seeds = np.array([case.seeds for case in cases])
    groups = np.ceil((wanted - seeds) / _GROUP_SEEDS)
    if not groups.any():
        return np.zeros_like(seeds)
    seed_seconds = _seed_seconds(cases)
    keeps_all_states = study.keep is None  # Otherwise, only the first `keep` seeds store theirs.
    seed_bytes = np.array([memory.result_bytes(case, keeps_all_states) for case in cases])
    seconds_left = 60 * study.budget_minutes - seed_seconds @ seeds
    bytes_left = _MAX_RESULT_BYTES - seed_bytes @ seeds
    wanted_seconds = _GROUP_SEEDS * (seed_seconds @ groups)
    wanted_bytes = _GROUP_SEEDS * (seed_bytes @ groups)
    affordable_share = np.clip(min(seconds_left / wanted_seconds, bytes_left / wanted_bytes), 0, 1)
    return np.asarray(np.floor(affordable_share * groups).astype(int) * _GROUP_SEEDS)


def seeds_to_add(study: Study, results: Sequence[Result], is_last: bool) -> Array:
    """Return how many seeds to add to each case before the next analysis, which may be the last."""
    cases = [result.case for result in results]
    with np.errstate(all="ignore"):  # Diverged runs are infinite.
        wanted = allocation.wanted_seeds(study.claims, results, _seed_seconds(cases), is_last)
    return _affordable_additions(study, cases, wanted)


def expected_cases(study: Study) -> list[Case]:
    """Return the study's cases with the seeds that they are expected to end with."""
    cases = study.cases
    if study.analyses == 1:
        return cases
    costs = dict(zip(cases, _seed_seconds(cases), strict=True))
    wanted = expected_seeds.seeds_to_decide(study.planned_estimates(), costs).round()
    pairs = zip(cases, _affordable_additions(study, cases, wanted), strict=True)
    return [study.with_seeds(case, case.seeds + int(added)) for case, added in pairs]


def run_until_decided(study: Study, run: Callable[[list[Case]], list[Result]]) -> list[Result]:
    """Return each case's result at the analysis after which no seeds are added.

    `run` returns the results of some cases. It is given all of them first, and after that only
    those that have gained seeds.
    """
    results = run(study.cases)
    for analysis in range(2, study.analyses + 1):
        added = seeds_to_add(study, results, is_last=analysis == study.analyses)
        if not added.any():
            break
        grown = {
            number: study.with_seeds(result.case, result.case.seeds + int(added[number]))
            for number, result in enumerate(results)
            if added[number]
        }
        for number, result in zip(grown, run(list(grown.values())), strict=True):
            results[number] = result
    return results
