"""Fixed points along a key of the model. A *branch* is one point as that key changes."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.progress import Report, ignore_progress, part_of
from sgdlimit.theory.stability import zeros
from sgdlimit.theory.stability.portraits import Portrait

_SEARCHES = 5  # Among the key's values, evenly spread.
# The shortest step, as a share of the gap between two values, by whether ψ is exact.
_SHORTEST = {True: 2.0**-20, False: 2.0**-8}
_LONGEST_MOVE = 0.1  # In one step, as a share of the state's size.
_ROUNDING, _SAME_RISK = 1e-6, 1e-12
# As shares of a state's size: a branch has become another within the first, and its end is on
# another within the second.
_MERGED, _MEETS = 1e-4, 0.05
_BISECTIONS = 8


class _Spot(NamedTuple):
    """A fixed point, with the value of the key at which it is one."""

    value: float
    zero: zeros.Zero


class Junction(NamedTuple):
    """Where a branch ends on another one, between two of the key's values."""

    value: float
    other: int


class Branches:
    """`portrait_at` makes the model's portrait at any value of the key. Each of `found` maps the
    places among the sorted `values` at which a branch exists to its index in that portrait."""

    def __init__(self, portrait_at: Callable[[float], Portrait], values: Sequence[float]) -> None:
        self._portrait_at, self._values = functools.cache(portrait_at), values
        self.portraits = [self._portrait_at(value) for value in values]
        self.point_indices: list[dict[int, int]] = []
        self.reached: list[int | None] = []  # The index that the start leads to, in each portrait.
        # By a branch's number, and by -1 for its lower end or 1 for its upper one.
        self.junctions: dict[tuple[int, int], Junction] = {}

    def _spot(self, branch: dict[int, int], place: int) -> _Spot:
        point = self.portraits[place].points[branch[place]]
        return _Spot(self._values[place], zeros.Zero(point.state, point.error))

    def _state_at(self, spot: _Spot, value: float) -> Array:
        """Return the spot's state in the units that the variables have at another value."""
        own, other = (self._portrait_at(x).drift.entries.units for x in (spot.value, value))
        return np.asarray(spot.zero.state * own / other)

    def _nearest(self, spot: _Spot, value: float) -> _Spot | None:
        drift = self._portrait_at(value).drift
        zero = zeros.find_zero(
            drift, np.where(drift.is_free, self._state_at(spot, value), drift.start)
        )
        return None if zero is None else _Spot(value, zero)

    def _step(self, spot: _Spot, next_value: float) -> _Spot | None:
        """Return the same branch's point at the next value. A short step that Newton's method can
        take back has not jumped to another branch. On a continuum, back is any point of the same
        risk."""
        if (ahead := self._nearest(spot, next_value)) is None:
            return None
        state, size = spot.zero.state, zeros.size_of(spot.zero.state)
        move = np.abs(self._state_at(ahead, spot.value) - state).max()
        if move > _LONGEST_MOVE * size or (returned := self._nearest(ahead, spot.value)) is None:
            return None
        back = returned.zero
        has_returned = (
            np.abs(back.state - state).max() <= move / 4 + _ROUNDING * size + 2 * back.error
        )
        risks = self._portrait_at(spot.value).risk(np.array([state, back.state]), 0)
        return ahead if has_returned or np.ptp(risks) <= _SAME_RISK + back.error else None

    def _continued(self, spot: _Spot, last: float) -> _Spot:
        """Follow a branch to the last value, or to its end if that comes first, in steps that are
        halved while they fail."""
        step = last - spot.value
        shortest = abs(step) * _SHORTEST[self.portraits[0].drift.accuracy == "exact"]
        while spot.value != last and abs(step) >= shortest:
            is_last = abs(last - spot.value) <= abs(step) * (1 + 1e-9)
            next_value = last if is_last else spot.value + step
            if (ahead := self._step(spot, next_value)) is None:
                step = (next_value - spot.value) / 2
            else:
                spot, step = ahead, 2 * step
        return spot

    def _distance(self, spot: _Spot, other: _Spot) -> float:
        """Return the gap between two points' signatures, as a share of their size."""
        portrait, state = self._portrait_at(spot.value), spot.zero.state
        gaps = portrait.signature(state) - portrait.signature(self._state_at(other, spot.value))
        return float(np.abs(gaps).max() / zeros.size_of(state))

    def _where_it_merges(self, spot: _Spot, other: _Spot) -> _Spot:
        """Return the last point of a branch that has become another by the other's value."""
        for _ in range(_BISECTIONS):
            middle = (spot.value + other.value) / 2
            own, others = self._continued(spot, middle), self._continued(other, middle)
            if own.value != middle:
                return own
            if others.value == middle and self._distance(own, others) < _MERGED:
                other = others
            elif others.value == middle:
                spot = own
            else:
                return others
        return spot

    def _junction(self, number: int, here: int, there: int) -> Junction | None:
        """Find where a branch ends between two neighbouring places, if that is on another."""
        first = self._spot(self.point_indices[number], here)
        end = self._continued(first, self._values[there])
        if end.value == self._values[there]:
            owner = self._owner(there, self.portraits[there].index(end.zero))
            if owner is None:
                return None
            end = self._where_it_merges(first, self._spot(owner, there))
            return Junction(end.value, self.point_indices.index(owner))
        distances = {
            other: self._distance(end, self._continued(self._spot(branch, place), end.value))
            for other, branch in enumerate(self.point_indices)
            for place in [x for x in (here, there) if x in branch][:1]
            if other != number
        }
        nearest = min(distances, key=distances.__getitem__, default=None)
        is_met = nearest is not None and distances[nearest] < _MEETS
        return Junction(end.value, nearest) if nearest is not None and is_met else None

    def _find_junctions(self) -> None:
        for number, branch in enumerate(self.point_indices):
            for direction, here in (-1, min(branch)), (1, max(branch)):
                is_inside = 0 <= here + direction < len(self._values)
                if is_inside and (junction := self._junction(number, here, here + direction)):
                    self.junctions[number, direction] = junction

    def ends(self) -> dict[str, tuple[str, Array, dict[str, str]]]:
        """Return the junctions as a Dataset's variables over `point`. They are NaN where a branch
        has none."""
        table = np.full((2, len(Junction._fields), len(self.point_indices)), np.nan)
        for (number, direction), junction in self.junctions.items():
            table[int(direction > 0), :, number] = junction
        meanings = {
            "born_at": "the key's value at which the point parts from another",
            "born_from": "the point that it parts from",
            "ends_at": "the key's value at which the point merges with another",
            "ends_on": "the point that it merges with",
        }
        rows = zip(meanings.items(), table.reshape(len(meanings), -1), strict=True)
        return {name: ("point", row, {"long_name": meaning}) for (name, meaning), row in rows}

    def _owner(self, place: int, index: int | None) -> dict[int, int] | None:
        return next(
            (branch for branch in self.point_indices if branch.get(place, -1) == index), None
        )

    def _follow(self, place: int, index: int) -> None:
        """A new branch, in both directions, until it ends or meets a known one."""
        branch = {place: index}
        self.point_indices.append(branch)
        for direction in 1, -1:
            here = place
            while 0 <= (there := here + direction) < len(self._values):
                end = self._continued(self._spot(branch, here), self._values[there])
                reached = end.zero if end.value == self._values[there] else None
                if (next_index := self.portraits[there].add(reached)) is None:
                    break
                if self._owner(there, next_index):
                    break
                here, branch[there] = there, next_index

    def _follow_new_points(self, place: int) -> None:
        for index in range(len(self.portraits[place].points)):
            if self._owner(place, index) is None:
                self._follow(place, index)

    def search(self, guesses: int, report: Report = ignore_progress) -> bool:
        """Find the branches, and return whether each search had stopped finding new points."""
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
        self.point_indices.sort(key=lambda x: (min(x), self.portraits[min(x)].risk_of(x[min(x)])))
        self._find_junctions()
        return is_complete
