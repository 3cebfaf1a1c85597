"""Where more seeds narrow the undecided claims most, for what they cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array

Judge = Callable[[Sequence[Result]], Iterable[Claim]]

_CASES_AT_ONCE = 25  # They share the resamples.
# An estimate near an edge asks for any number, and may yet move. So the variance is
# asked to fall by at most this factor, or by the second if there will be no later analysis.
_MOST_SHORTFALL, _MOST_LAST_SHORTFALL = 4, 16
_MOST_GROWTH = 4  # Of one case's seeds, over that factor.


def _listed(claims: Iterable[Claim]) -> list[Claim]:
    return [each for claim in claims for each in claim.with_its_parts()]


def _variances(
    judge: Judge, results: Sequence[Result], places: Sequence[int], probed: Sequence[int]
) -> Array:
    """Over (claim, case): what each of the `probed` cases adds to the claims at these `places`.

    The claims are judged again with only one case drawn in each resample.
    """
    found = np.zeros((len(places), len(results)))
    for first in range(0, len(probed), _CASES_AT_ONCE):
        some = probed[first : first + _CASES_AT_ONCE]
        share = bootstrap.RESAMPLES // len(some)
        turns = {number: range(i * share, (i + 1) * share) for i, number in enumerate(some)}
        in_turn = [
            replace(result, case=replace(result.case, resampled=turns.get(number, range(0))))
            for number, result in enumerate(results)
        ]
        claims = _listed(judge(in_turn))
        for row, place in enumerate(places):
            if sampling := claims[place].sampling:
                for number, turn in turns.items():
                    found[row, number] = sampling.resamples[1:][turn].var()
    return np.nan_to_num(found, posinf=0)


def wanted_seeds(
    judge: Judge, results: Sequence[Result], costs: Array, is_last: bool = False
) -> Array:
    """For each case, the seeds that should decide the claims. `costs` are those of one seed.

    A claim's variance is Σ s²/n over its cases. For a given cost, that is least with n in
    proportion to s/√cost (Neyman's allocation).
    """
    seeds = np.array([result.case.seeds for result in results], float)
    claims = list(judge(results))
    short = {id(each) for claim in claims for each in claim.short_of_seeds()}
    undecided = {place: each for place, each in enumerate(_listed(claims)) if id(each) in short}
    used = {case for each in undecided.values() if each.sampling for case in each.sampling.cases}
    probed = [number for number, result in enumerate(results) if result.case in used]
    wanted, most = seeds, _MOST_LAST_SHORTFALL if is_last else _MOST_SHORTFALL
    by_case = _variances(judge, results, list(undecided), probed)
    for claim, variances in zip(undecided.values(), by_case, strict=True):
        if variances.any():
            aim = variances.sum() / min(claim.shortfall, most)
            spreads = np.sqrt(variances * seeds)
            best = spreads / np.sqrt(costs) * (spreads @ np.sqrt(costs)) / aim
            wanted = np.maximum(wanted, best)
    return np.asarray(np.minimum(wanted, _MOST_GROWTH * most * seeds))
