"""Intervals from resampling seeds.

A *replicate* array has the estimate at index 0 of its first axis, and resamples after it. Any
formula applied to replicate arrays gives the replicates of that formula.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import digest

RESAMPLES = 1000
_MOST_POOLS = 1024
_MISSED = 0.05


class Estimate(NamedTuple):
    """A value and its interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


def _resamples(case: Case) -> Array:
    """The places, among the replicates, of the resamples in which the case's seeds are drawn."""
    drawn = range(RESAMPLES) if case.resampled is None else case.resampled
    return np.arange(drawn.start + 1, drawn.stop + 1)


def _picks(stream: str, resamples: int, n: int) -> Array:
    """Drawing n-1 of n makes a mean's variance unbiased. A case always gets the same picks."""
    numbers = np.random.RandomState(int(digest(stream)[:8], 16))
    return numbers.randint(n, size=(resamples, max(n - 1, 1)))


@functools.lru_cache(maxsize=256)
def _counts(stream: str, resamples: int, n: int) -> Array:
    """How often each of n is picked in each resample. A study's claims ask for them many times."""
    picks = _picks(stream, resamples, n) + n * np.arange(resamples)[:, None]
    counts = np.bincount(picks.ravel(), minlength=resamples * n)
    return counts.reshape(resamples, n).astype(np.uint8)


def _replicates(case: Case, estimate: Array, of_resamples: Array) -> Array:
    found = np.repeat(estimate[None], RESAMPLES + 1, axis=0)
    found[_resamples(case)] = of_resamples
    return found


def mean(case: Case, values: Array) -> Array:
    """Replicates of the mean over seeds. Past 1024 seeds, pools of them are resampled."""
    pools = min(len(values), _MOST_POOLS)
    edges = np.arange(pools + 1) * len(values) // pools
    sums = np.add.reduceat(values.reshape(len(values), -1), edges[:-1])
    counts = _counts(case.identity.stream(-1), len(_resamples(case)), pools)
    weights = np.vstack([np.ones(pools), counts])
    means = weights @ sums / (weights @ np.diff(edges))[:, None]
    return _replicates(case, means[0], means[1:]).reshape(RESAMPLES + 1, *values.shape[1:])


def median(case: Case, values: Array) -> Array:
    """Replicates of the median over seeds, which may include infinities."""
    picks = _picks(case.identity.stream(-1), len(_resamples(case)), len(values))
    of_resamples = np.array([np.median(values[each]) for each in picks])
    return _replicates(case, np.asarray(np.median(values)), of_resamples)


def mean_error(result: Result, ode: str = "full", blocks: Sequence[str] = OVERLAPS) -> Array:
    """Replicates of the mean of the runs' errors."""
    return mean(result.case, result.error(ode, blocks))


def confidence(analyses: int) -> float:
    """The level of an interval.

    Where a study has several interim analyses, each gets an equal share of the 5% that may miss.
    The intervals of all of them then hold at once, so it does not matter which is the last.
    """
    return 1 - _MISSED / analyses


def critical_value(cases: Sequence[Case]) -> float:
    """How many of them make half of an interval: Student's t, for the fewest seeds that went in."""
    from scipy.special import stdtrit

    level = confidence(max(case.analyses for case in cases))
    return float(stdtrit(min(case.seeds for case in cases) - 1, (1 + level) / 2))


def interval(replicates: Array, cases: Sequence[Case]) -> Estimate:
    """The estimate, give or take so many standard deviations of its resamples."""
    half = critical_value(cases) * replicates[1:].std(ddof=1)
    value = float(replicates[0])
    return Estimate(value, float(value - half), float(value + half))


def regress(
    y: Sequence[Array], *x: Sequence[float] | Array, groups: Sequence[Hashable] | None = None
) -> Array:
    """Least squares of the replicates `y` on the columns `x`, with an intercept for each group.

    Returns the replicates of each slope, and then of each intercept. They are NaN if the columns
    cannot be told apart.
    """
    groups = groups or [0] * len(y)
    indicators = [[group == each for group in groups] for each in dict.fromkeys(groups)]
    design = np.array([*x, *indicators], dtype=float).T
    if np.linalg.matrix_rank(design) < design.shape[1]:
        return np.full((design.shape[1], RESAMPLES + 1), np.nan)
    fitted: Array = np.linalg.pinv(design) @ np.array(y)
    return fitted


def slope(
    y: Sequence[Array], *x: Sequence[float] | Array, groups: Sequence[Hashable] | None = None
) -> Array:
    """Replicates of the slope of `y` in the first of the columns `x`."""
    first: Array = regress(y, *x, groups=groups)[0]
    return first


def exponent(
    means: Sequence[Array], *x: Sequence[float], groups: Sequence[Hashable] | None = None
) -> Array:
    """Replicates of b in ``mean ∝ x[0]^b``. Further columns get exponents of their own."""
    return slope([np.log(mean) for mean in means], *map(np.log, x), groups=groups)


def deterministic_exponent(
    values: Sequence[float] | Array,
    x: Sequence[float] | Array,
    groups: Sequence[Hashable] | None = None,
) -> float:
    """The same fit, of values that no seed enters."""
    return float(slope(list(np.log(values)[:, None]), np.log(x), groups=groups)[0])
