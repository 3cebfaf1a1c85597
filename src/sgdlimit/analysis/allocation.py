"""Choosing the cases in which more seeds narrow a study's undecided claims most, for their cost.

A study with `seeds: auto` asks for this after each interim analysis. A claim's estimate is any
function of its cases' seeds, so what each case adds to its variance is found by experiment: the
claims are judged again, with a bootstrap that redraws the seeds of only one case in each resample.
A claim's *parts* are unreported claims that must be decided before it can be.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array

# A study's claims from its cases' results. They must come in the same order at every call.
Judge = Callable[[Sequence[Result]], Iterable[Claim]]

_CASES_PER_JUDGING = 25  # This many cases divide the bootstrap's resamples among themselves.
# An estimate near the edge of its tolerance asks for any number of seeds, and may yet move. So its
# variance is asked to fall by at most the first factor, or the second if no analysis will follow.
_MAX_VARIANCE_FALL = 4
_MAX_LAST_VARIANCE_FALL = 16
_MAX_EXTRA_GROWTH = 4  # One case's seeds may grow by this many times that factor.


def _with_parts(claims: Iterable[Claim]) -> list[Claim]:
    return [part for claim in claims for part in claim.with_its_parts()]


def _variances_by_case(
    judge: Judge,
    results: Sequence[Result],
    claim_indices: Sequence[int],
    case_indices: Sequence[int],
) -> Array:
    """Return what each case adds to each chosen claim's variance, over (chosen claim, case).

    `claim_indices` count the claims with their parts. A case that is not in `case_indices` gets 0.
    """
    variances = np.zeros((len(claim_indices), len(results)))
    for first in range(0, len(case_indices), _CASES_PER_JUDGING):
        group = case_indices[first : first + _CASES_PER_JUDGING]
        share = bootstrap.RESAMPLES // len(group)
        # Each case of the group is redrawn in its own share of the resamples, and no other case is.
        turns = {case: range(i * share, (i + 1) * share) for i, case in enumerate(group)}
        taking_turns = [
            result.redrawn_only_in(turns.get(case, range(0))) for case, result in enumerate(results)
        ]
        claims = _with_parts(judge(taking_turns))
        for row, index in enumerate(claim_indices):
            if sampling := claims[index].sampling:
                for case, turn in turns.items():
                    variances[row, case] = sampling.resamples[1:][turn].var()
    return np.nan_to_num(variances, posinf=0)


def wanted_seeds(
    judge: Judge, results: Sequence[Result], costs: Array, is_last: bool = False
) -> Array:
    """Return the seeds that each case should have in all, unrounded, to decide the claims.

    `costs` has the cost of one seed in each case. `is_last` says that these are the last seeds that
    will be added. A claim's variance is Σ s²/n over its cases, where a case has n seeds and the
    spread s. For a given cost, that is least with n in proportion to s/√cost (Neyman's allocation).
    """
    seeds = np.array([result.case.seeds for result in results], float)
    claims = list(judge(results))
    short_ids = {id(part) for claim in claims for part in claim.short_of_seeds()}
    undecided = {i: claim for i, claim in enumerate(_with_parts(claims)) if id(claim) in short_ids}
    samplings = (claim.sampling for claim in undecided.values() if claim.sampling)
    used_cases = {case for sampling in samplings for case in sampling.cases}
    case_indices = [i for i, result in enumerate(results) if result.case in used_cases]
    max_fall = _MAX_LAST_VARIANCE_FALL if is_last else _MAX_VARIANCE_FALL
    wanted = seeds
    by_claim = _variances_by_case(judge, results, list(undecided), case_indices)
    for claim, variances in zip(undecided.values(), by_claim, strict=True):
        if variances.any():
            wanted_variance = variances.sum() / min(claim.shortfall, max_fall)
            spreads = np.sqrt(variances * seeds)
            cheapest = spreads / np.sqrt(costs) * (spreads @ np.sqrt(costs)) / wanted_variance
            wanted = np.maximum(wanted, cheapest)
    return np.asarray(np.minimum(wanted, _MAX_EXTRA_GROWTH * max_fall * seeds))
