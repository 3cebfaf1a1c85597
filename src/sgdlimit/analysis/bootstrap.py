"""Estimates and their intervals, from resampling each case's seeds with replacement.

A *bootstrap array* holds a statistic of the actual seeds at index 0 of its first axis, and the same
statistic of each of `RESAMPLES` resamples after that. Any formula that is applied to bootstrap
arrays gives the bootstrap array of that formula. So a study takes means with `mean`, does its own
arithmetic or fit on them, and gets an interval for the outcome from `interval`.

A case (one model, start and dimension) always gets the same resamples, so intervals are
reproducible, and two means over all of its seeds keep their correlation, as do two medians.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import digest

RESAMPLES = 1000
_MAX_POOLS = 1024  # With more seeds than this, a mean resamples pools of consecutive seeds.
_PICKS_AT_ONCE = 2**15  # So many stay in the processor's cache.
_MISS_RATE = 0.05  # The chance that a claim's interval misses the truth, at any of its analyses.


class Estimate(NamedTuple):
    """A value, and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


def _redrawn_resamples(case: Case) -> range:
    """Return the resamples in which the case's seeds are redrawn.

    That is all of them, unless `case.resampled` names only some. With those, `allocation.py` finds
    each case's own share of a variance, to choose where to add seeds.
    """
    return range(RESAMPLES) if case.resampled is None else case.resampled


def _picks(stream: str, resamples: int, n: int) -> Iterator[Array]:
    """Yield indices below n, from the random numbers named `stream`. They come a few resamples at a
    time, over (resample, pick).

    Each resample picks n − 1 of the n, which makes the variance of a mean unbiased.
    """
    generator = np.random.RandomState(int(digest(stream)[:8], 16))  # Its seed has 32 bits.
    at_once = max(_PICKS_AT_ONCE // n, 1)
    for first in range(0, resamples, at_once):
        yield generator.randint(n, size=(min(at_once, resamples - first), max(n - 1, 1)))


@functools.lru_cache(maxsize=256)  # A study's claims ask for the same counts many times.
def _pick_counts(stream: str, n: int) -> Array:
    """Return how often `_picks` takes each index, over (resample, index)."""
    counts = []
    for picks in _picks(stream, RESAMPLES, n):
        # Each resample gets its own range of n bins, so that one call counts them all.
        picks += n * np.arange(len(picks))[:, None]
        counts.append(np.bincount(picks.ravel(), minlength=len(picks) * n).astype(np.uint8))
    return np.concatenate(counts).reshape(RESAMPLES, n)


def _stream(case: Case) -> str:
    return case.identity.stream(-1)  # No run has the seed −1, so its stream is free.


def mean(case: Case, values: Array) -> Array:
    """Return the bootstrap array of the mean of `values` over their first axis, the seeds."""
    pool_count = min(len(values), _MAX_POOLS)
    edges = np.arange(pool_count + 1) * len(values) // pool_count
    pool_sums = np.add.reduceat(values.reshape(len(values), -1), edges[:-1], dtype=float)
    # A last column counts the seeds, since pools may differ in size.
    pool_sums = np.column_stack([pool_sums, np.diff(edges)])
    sums = np.repeat(pool_sums.sum(axis=0, keepdims=True), RESAMPLES + 1, axis=0)
    if redrawn := _redrawn_resamples(case):
        counts = _pick_counts(_stream(case), pool_count)[: len(redrawn)]
        sums[1:][redrawn.start : redrawn.stop] = counts.astype(float) @ pool_sums
    return np.asarray(sums[:, :-1] / sums[:, -1:]).reshape(RESAMPLES + 1, *values.shape[1:])


def median(case: Case, values: Array) -> Array:
    """Return the bootstrap array of the median of one value for each seed, infinite or not."""
    medians = np.full(RESAMPLES + 1, np.median(values))
    if redrawn := _redrawn_resamples(case):
        chunks = _picks(_stream(case), len(redrawn), len(values))
        by_chunk = [np.median(values[picks], axis=1) for picks in chunks]
        medians[1:][redrawn.start : redrawn.stop] = np.concatenate(by_chunk)
    return medians


def mean_error(result: Result, ode: str = "full", blocks: Sequence[str] = OVERLAPS) -> Array:
    """Return the bootstrap array of the mean of the runs' largest distances from an ODE."""
    return mean(result.case, result.error(ode, blocks))


def confidence(analyses: int) -> float:
    """Return the level of an interval, in a study that may be judged this many times.

    Each analysis gets an equal share of the 5% that may miss. The intervals of all of them then
    hold at once, so it does not matter which is the last.
    """
    return 1 - _MISS_RATE / analyses


def critical_value(cases: Sequence[Case]) -> float:
    """Return the standard errors in half of an interval: Student's t, for the fewest seeds."""
    from scipy.special import stdtrit

    level = confidence(max(case.analyses for case in cases))
    return float(stdtrit(min(case.seeds for case in cases) - 1, (1 + level) / 2))


def interval(resamples: Array, cases: Sequence[Case]) -> Estimate:
    """Return the estimate in a bootstrap array, with its interval. `cases` are those that went in.

    The interval is symmetric, and takes the resamples' standard deviation as the standard error.
    """
    half_width = critical_value(cases) * resamples[1:].std(ddof=1)
    value = float(resamples[0])
    return Estimate(value, float(value - half_width), float(value + half_width))


def regress(
    y: Sequence[Array], *x: Sequence[float] | Array, groups: Sequence[Hashable] | None = None
) -> Array:
    """Fit the points `y`, each a bootstrap array, to the columns `x` by least squares.

    `groups` labels the points, and each label has its own intercept. Return a bootstrap array for
    each slope, and then one for each intercept. All are NaN if the columns cannot be told apart.
    """
    groups = groups or [0] * len(y)
    indicators = [[group == label for group in groups] for label in dict.fromkeys(groups)]
    design = np.array([*x, *indicators], dtype=float).T
    if np.linalg.matrix_rank(design) < design.shape[1]:
        return np.full((design.shape[1], RESAMPLES + 1), np.nan)
    coefficients: Array = np.linalg.pinv(design) @ np.array(y)
    return coefficients


def slope(
    y: Sequence[Array], *x: Sequence[float] | Array, groups: Sequence[Hashable] | None = None
) -> Array:
    """Return the bootstrap array of the slope that `regress` finds in the first column of `x`."""
    first_slope: Array = regress(y, *x, groups=groups)[0]
    return first_slope


def exponent(
    means: Sequence[Array], *x: Sequence[float], groups: Sequence[Hashable] | None = None
) -> Array:
    """Fit the means to a product of powers of the columns `x`.

    Return the bootstrap array of the first column's exponent. `groups` is as in `regress`.
    """
    return slope([np.log(mean) for mean in means], *map(np.log, x), groups=groups)


def deterministic_exponent(
    values: Sequence[float] | Array,
    x: Sequence[float] | Array,
    groups: Sequence[Hashable] | None = None,
) -> float:
    """Return the fitted b in value ∝ x^b, for values that no seed enters, such as an ODE's."""
    return float(slope(list(np.log(values)[:, None]), np.log(x), groups=groups)[0])
