"""The mean and the spread of values over seeds."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array


class Moments(NamedTuple):
    mean: Array
    spread: Array  # It is NaN for one seed.


class RunningMoments:
    """Of values that arrive some seeds at a time.

    Sums are of the gaps from the first seed, so that a small spread is not lost to rounding.
    """

    def __init__(self) -> None:
        self._count = 0
        self._origin = self._total = self._squares = np.zeros(())

    def add(self, values: Array) -> None:
        if self._count == 0:
            self._origin = np.where(np.isfinite(values[0]), values[0], 0)
        gaps = values - self._origin
        self._total = self._total + gaps.sum(axis=0)
        self._squares = self._squares + (gaps**2).sum(axis=0)
        self._count += len(values)

    def result(self) -> Moments:
        with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
            about_mean = np.maximum(self._squares - self._total**2 / self._count, 0)
        freedom = self._count - 1 if self._count > 1 else np.nan
        return Moments(self._origin + self._total / self._count, np.sqrt(about_mean / freedom))
