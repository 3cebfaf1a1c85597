"""Fixed points along a key of the model. A *branch* is one point as that key changes."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory import settling, zeros
from sgdlimit.theory.portraits import Portrait
from sgdlimit.theory.progress import Report, part_of, unwatched

_SEARCHES = 5  # Among the key's values, evenly spread.
# The shortest step, as a share of the gap between two values, by whether ψ is exact.
_SHORTEST = {True: 2.0**-20, False: 2.0**-8}
_LONGEST_MOVE = 0.1  # In one step, as a share of the state's size.
_ROUNDING, _SAME_RISK = 1e-6, 1e-12


class Branches:
    """`portrait_at` makes the model's portrait at any value of the key. Each of `found` maps the
    places among the sorted `values` at which a branch exists to its index in that portrait."""

    def __init__(self, portrait_at: Callable[[float], Portrait], values: Sequence[float]) -> None:
        self._portrait_at, self._values = functools.cache(portrait_at), values
        self.portraits = [self._portrait_at(value) for value in values]
        self.found: list[dict[int, int]] = []
        self.reached: list[int | None] = []  # The index that the start leads to, in each portrait.

    def _zero_at(self, value: float, state: Array) -> zeros.Zero | None:
        drift = self._portrait_at(value).drift
        return zeros.near(drift, np.where(drift.is_free, state, drift.start))

    def _step(self, state: Array, value: float, next_value: float) -> zeros.Zero | None:
        """The same branch's point at the next value. A short step that Newton's method can take
        back has not jumped to another branch. On a continuum, back is any point of the same
        risk."""
        ahead = self._zero_at(next_value, state)
        if ahead is None:
            return None
        move, size = np.abs(ahead.state - state).max(), settling.size_of(state)
        back = self._zero_at(value, ahead.state) if move <= _LONGEST_MOVE * size else None
        if back is None:
            return None
        has_returned = (
            np.abs(back.state - state).max() <= move / 4 + _ROUNDING * size + 2 * back.error
        )
        risks = self._portrait_at(value).risk(np.array([state, back.state]), 0)
        return ahead if has_returned or np.ptp(risks) <= _SAME_RISK + back.error else None

    def _continued(self, state: Array, value: float, last: float) -> zeros.Zero | None:
        """In steps that are halved while they fail. It is None if the branch ends on the way."""
        step = last - value
        shortest = abs(step) * _SHORTEST[self.portraits[0].drift.accuracy == "exact"]
        while abs(step) >= shortest:
            next_value = last if abs(last - value) <= abs(step) * (1 + 1e-9) else value + step
            if (ahead := self._step(state, value, next_value)) is None:
                step = (next_value - value) / 2
            elif next_value == last:
                return ahead
            else:
                state, value, step = ahead.state, next_value, 2 * step
        return None

    def _owner(self, place: int, index: int) -> dict[int, int] | None:
        return next((branch for branch in self.found if branch.get(place) == index), None)

    def _follow(self, place: int, index: int) -> None:
        """A new branch, in both directions, until it ends or meets a known one."""
        branch = {place: index}
        self.found.append(branch)
        for direction in 1, -1:
            here = place
            while 0 <= (there := here + direction) < len(self._values):
                state = self.portraits[here].points[branch[here]].state
                ahead = self._continued(state, self._values[here], self._values[there])
                found = self.portraits[there].add(ahead)
                if found is None or self._owner(there, found):
                    break
                here, branch[there] = there, found

    def _follow_new_points(self, place: int) -> None:
        for index in range(len(self.portraits[place].points)):
            if self._owner(place, index) is None:
                self._follow(place, index)

    def search(self, guesses: int, report: Report = unwatched) -> bool:
        """It returns whether each search had stopped finding new points."""
        count, is_complete = len(self._values), True
        searched = np.unique(np.linspace(0, count - 1, _SEARCHES).round().astype(int)).tolist()
        for number, place in enumerate(searched):
            part = part_of(report, number, len(searched) + 1)
            is_complete &= self.portraits[place].search(guesses, part)
            self._follow_new_points(place)
        for place, portrait in enumerate(self.portraits):
            self.reached.append(portrait.add_reached())
            self._follow_new_points(place)
            part_of(report, len(searched), len(searched) + 1)(place / count)
        self.found.sort(key=lambda x: (min(x), self.portraits[min(x)].risk_of(x[min(x)])))
        return is_complete
