"""The ODE's fixed points as one *key* of a model, such as γ, changes: a bifurcation diagram.

A *branch* is one fixed point, followed along the key's sorted values. A *place* is an index into
those values, and each place has a `Portrait` of the fixed points that are known there. Only a few
portraits are searched from many guesses. Each point that they have is then *continued* to the other
places: the key is changed in short steps, with Newton's method after each. Where a branch ends on
another one between two places, that *junction* is located too. `sl.fixed_points` calls this.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.progress import Report, ignore_progress, part_of
from sgdlimit.theory.stability import zeros
from sgdlimit.theory.stability.portraits import Portrait

_SEARCHED_PLACES = 5  # They are evenly spread.
# The shortest step of the key, as a share of the way to go, for a closed form and for any other.
_MIN_CLOSED_STEP, _MIN_OTHER_STEP = 2.0**-20, 2.0**-8
_SAME_RISK_TOLERANCE = 1e-12
_BISECTIONS = 8  # To locate where two branches merge.
# These are all shares of a state's size.
_MAX_MOVE = 0.1  # How far a point may move in one step.
_RETURN_TOLERANCE = 1e-6  # How far a step back may miss the point, however short the step was.
_MERGED_TOLERANCE = 1e-4  # Two branches that are this near have become one.
_JUNCTION_TOLERANCE = 0.05  # A branch that ends this near to another ends on it.


class _BranchPoint(NamedTuple):
    """A zero of the drift, with the value of the key at which it is one."""

    value: float
    zero: zeros.Zero


class Junction(NamedTuple):
    value: float  # The key's value at which a branch ends on another.
    other: int  # The number of that other branch.


class Branches:
    """The branches of a model. `portrait_at` makes its empty portrait at any value of the key.
    `search` fills the attributes.

    Attributes
    ----------
    portraits : the portrait at each place.
    point_indices : for each branch, the index of its point in the portrait at each of its places.
    reached : at each place, the index of the point to which the ODE from the start leads, if any.
    junctions : by a branch's number, and by -1 for its lower end or 1 for its upper one.
    """

    def __init__(self, portrait_at: Callable[[float], Portrait], values: Sequence[float]) -> None:
        self._portrait_at, self._values = functools.cache(portrait_at), values
        self.portraits = [self._portrait_at(value) for value in values]
        self.point_indices: list[dict[int, int]] = []
        self.reached: list[int | None] = []
        self.junctions: dict[tuple[int, int], Junction] = {}

    def search(self, guesses: int, report: Report = ignore_progress) -> bool:
        """Find the branches, and return whether each search had stopped finding new points. They
        are numbered by their first place, and then by their risk there."""
        count = len(self._values)
        is_complete = True
        spread = np.linspace(0, count - 1, _SEARCHED_PLACES)
        searched = np.unique(spread.round().astype(int)).tolist()
        for number, place in enumerate(searched):
            part = part_of(report, number, len(searched) + 1)
            is_complete &= self.portraits[place].search(guesses, part)
            self._follow_new_points(place)
        for place, portrait in enumerate(self.portraits):
            self.reached.append(portrait.add_reached())
            self._follow_new_points(place)
            part_of(report, len(searched), len(searched) + 1)(place / count)

        def first_place_and_risk(branch: dict[int, int]) -> tuple[int, float]:
            return min(branch), self.portraits[min(branch)].risk_of(branch[min(branch)])

        self.point_indices.sort(key=first_place_and_risk)
        self._find_junctions()
        return is_complete

    def ends(self) -> dict[str, tuple[str, Array, dict[str, str]]]:
        """Return the junctions as a Dataset's variables over `point`, which numbers the branches.
        They are NaN where a branch has no junction."""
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

    def _point_on(self, branch: dict[int, int], place: int) -> _BranchPoint:
        point = self.portraits[place].points[branch[place]]
        return _BranchPoint(self._values[place], zeros.Zero(point.state, point.error))

    def _state_in_units_at(self, point: _BranchPoint, value: float) -> Array:
        """Return the point's state in the units that the variables have at another value."""
        old, new = (self._portrait_at(at).drift.entries.units for at in (point.value, value))
        return np.asarray(point.zero.state * old / new)

    def _newton_from(self, point: _BranchPoint, value: float) -> _BranchPoint | None:
        """Return the zero that Newton's method finds from this point, at another value."""
        drift, guess = self._portrait_at(value).drift, self._state_in_units_at(point, value)
        zero = zeros.find_zero(drift, np.where(drift.entries.is_free, guess, drift.start))
        return None if zero is None else _BranchPoint(value, zero)

    def _step(self, point: _BranchPoint, next_value: float) -> _BranchPoint | None:
        """Return the same branch's point at the next value, or None if that is not found.

        A short move that Newton's method can take back has not jumped to another branch. On a
        continuum of fixed points, any point with the same risk counts as back.
        """
        if (ahead := self._newton_from(point, next_value)) is None:
            return None
        state, size = point.zero.state, zeros.size_of(point.zero.state)
        move = np.abs(self._state_in_units_at(ahead, point.value) - state).max()
        if move > _MAX_MOVE * size or (returned := self._newton_from(ahead, point.value)) is None:
            return None
        back = returned.zero
        allowed = move / 4 + _RETURN_TOLERANCE * size + 2 * back.error
        has_returned = np.abs(back.state - state).max() <= allowed
        risks = self._portrait_at(point.value).risk(np.array([state, back.state]), 0)
        return ahead if has_returned or np.ptp(risks) <= _SAME_RISK_TOLERANCE + back.error else None

    def _continue_to(self, point: _BranchPoint, last_value: float) -> _BranchPoint:
        """Return the branch's point at the last value, or its end if that comes first. A step that
        fails is halved, and one that succeeds is doubled."""
        step = last_value - point.value
        is_closed = self.portraits[0].drift.has_closed_form
        min_step = abs(step) * (_MIN_CLOSED_STEP if is_closed else _MIN_OTHER_STEP)
        while point.value != last_value and abs(step) >= min_step:
            is_last = abs(last_value - point.value) <= abs(step) * (1 + 1e-9)
            next_value = last_value if is_last else point.value + step
            if (ahead := self._step(point, next_value)) is None:
                step = (next_value - point.value) / 2
            else:
                point, step = ahead, 2 * step
        return point

    def _branch_through(self, place: int, index: int | None) -> dict[int, int] | None:
        """Return the branch that has this point of the portrait at this place, if any has."""
        return next((known for known in self.point_indices if known.get(place, -1) == index), None)

    def _follow_new_points(self, place: int) -> None:
        for index in range(len(self.portraits[place].points)):
            if self._branch_through(place, index) is None:
                self._add_branch(place, index)

    def _add_branch(self, place: int, index: int) -> None:
        """Follow a point in both directions, until its branch ends or meets a known one."""
        branch = {place: index}
        self.point_indices.append(branch)
        for direction in 1, -1:
            here = place
            while 0 <= (there := here + direction) < len(self._values):
                end = self._continue_to(self._point_on(branch, here), self._values[there])
                zero = end.zero if end.value == self._values[there] else None
                next_index = self.portraits[there].add(zero)
                if next_index is None or self._branch_through(there, next_index):
                    break
                here, branch[there] = there, next_index

    def _distance(self, point: _BranchPoint, other: _BranchPoint) -> float:
        """Return the gap between two points' signatures, which no symmetry changes, as a share of
        the first one's size."""
        signature, state = self._portrait_at(point.value).signature, point.zero.state
        gaps = signature(state) - signature(self._state_in_units_at(other, point.value))
        return float(np.abs(gaps).max() / zeros.size_of(state))

    def _locate_merge(self, apart: _BranchPoint, merged: _BranchPoint) -> _BranchPoint:
        """Return about the last point of a branch before it becomes another, by bisection. `apart`
        is on the first, and `merged` is on the second at a value at which they are one."""
        for _ in range(_BISECTIONS):
            middle = (apart.value + merged.value) / 2
            first, second = self._continue_to(apart, middle), self._continue_to(merged, middle)
            if first.value != middle:
                return first
            if second.value != middle:
                return second
            if self._distance(first, second) < _MERGED_TOLERANCE:
                merged = second
            else:
                apart = first
        return apart

    def _junction(self, number: int, here: int, there: int) -> Junction | None:
        """Return where the branch of this number ends on another, between its last place `here` and
        the neighbouring place `there`. Return None if it ends on none."""
        last = self._point_on(self.point_indices[number], here)
        end = self._continue_to(last, self._values[there])
        if end.value == self._values[there]:  # It has become another branch on the way.
            other = self._branch_through(there, self.portraits[there].index(end.zero))
            if other is None:
                return None
            end = self._locate_merge(last, self._point_on(other, there))
            return Junction(end.value, self.point_indices.index(other))
        distances = {}
        for other_number, other in enumerate(self.point_indices):
            if other_number != number and (here in other or there in other):
                nearby = self._point_on(other, here if here in other else there)
                distances[other_number] = self._distance(end, self._continue_to(nearby, end.value))
        nearest = min(distances, key=distances.__getitem__, default=None)
        if nearest is not None and distances[nearest] < _JUNCTION_TOLERANCE:
            return Junction(end.value, nearest)
        return None

    def _find_junctions(self) -> None:
        for number, branch in enumerate(self.point_indices):
            for direction, here in (-1, min(branch)), (1, max(branch)):
                is_inside = 0 <= here + direction < len(self._values)
                if is_inside and (junction := self._junction(number, here, here + direction)):
                    self.junctions[number, direction] = junction
