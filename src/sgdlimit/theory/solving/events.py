"""Whether a step of the solver has passed over something abrupt.

A step samples ψ at only a few points, so it can miss a narrow pulse, and it cannot tell a jump that
holds the solution from one that lets it through. So the step's curve is searched for *landmarks*,
which are the points at which a level passes 0 or turns sharply, and ψ is held against the curve's
own slope at and between them. A landmark at which the two differ is an *event*. The solver takes a
step that ends just before it, follows that step's curve across it, and starts afresh.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.switches import Levels

_SAMPLES = 32  # In a step.
_ZOOM, _ROUNDS = 64, 7  # A gap that holds a landmark is cut into so many, so many times over.
_MOST_LANDMARKS = 256  # In a step.
_FLAT = 0.05  # A turn does not matter if its level changes by less than this share of itself.
_DEFECT = 30  # How far a good step's slope may be from ψ, in tolerances over the step's length.
_STENCIL = np.array([-2, -1, 1, 2]) / 1000, np.array([1, -8, 8, -1]) * 1000 / 12


class Curve(NamedTuple):
    """A polynomial that stands for the solution from the time `begin` to `end`."""

    states: Callable[[Array], Array]  # Over (entry, time).
    begin: float
    end: float

    def at(self, t: float) -> Array:
        return self.states(np.array([t]))[:, 0]

    def slope(self, t: float) -> Array:
        length, (offsets, weights) = self.end - self.begin, _STENCIL
        return np.asarray(self.states(t + length * offsets) @ weights / length)


class Landmark(NamedTuple):
    """It lies between two times that only rounding parts."""

    before: float
    after: float
    zeros: Array  # The rows of the levels that pass 0 here, and may have a jump or a kink there.


class Event(NamedTuple):
    time: float
    is_reached: bool  # Whether the curve is right up to it. If not, a shorter step must come first.


def _turns(values: Array, is_bend: Array) -> Array:
    """Which of the samples but the first and the last are at a sharp turn of some row."""
    rises = np.diff(values)
    sizes = np.maximum(np.abs(values[:, 1:-1]), is_bend[:, None])
    is_sharp = np.maximum(np.abs(rises[:, :-1]), np.abs(rises[:, 1:])) > _FLAT * sizes
    return np.asarray((is_sharp & (rises[:, :-1] * rises[:, 1:] < 0)).any(axis=0))


def _passes(values: Array, level: float) -> Array:
    """Over (row, gap between two samples), whether the row passes this level or loses its value."""
    return np.asarray(np.diff(np.nan_to_num(np.sign(values - level), nan=2)) != 0)


def landmarks(
    levels: Levels, values_at: Callable[[Array], Array], rows: Array, begin: float, end: float
) -> list[Landmark]:
    """The landmarks of these rows of the levels between two times, in their order. `values_at`
    gives all rows at some times. A bend counts only if its level changes by more than 1."""
    t = begin + (end - begin) * np.arange(-1, _SAMPLES + 2) / _SAMPLES
    values = values_at(t)
    rows = np.flatnonzero(rows & ~(levels.is_bend & (np.ptp(values, axis=1) < 1)))
    values, is_bend, turns = values[rows], levels.is_bend[rows], set[float]()
    for rounds_left in range(_ROUNDS, -1, -1):
        zeros, is_turn = _passes(values, 0), _turns(values, is_bend)
        ones = _passes(values[is_bend], -1) | _passes(values[is_bend], 1)
        is_crossed = np.asarray(zeros.any(axis=0) | ones.any(axis=0))
        turns.update(t[1:-1][is_turn].tolist())
        is_marked = is_crossed | np.append(is_turn, False) | np.append(False, is_turn)
        gaps = np.flatnonzero(is_marked & (t[1:] > begin) & (t[:-1] < end))[:_MOST_LANDMARKS]
        if not (len(gaps) and rounds_left):
            break
        added = np.linspace(t[gaps], t[gaps + 1], _ZOOM + 1)[1:-1].ravel()
        t, order = np.unique(np.append(t, added), return_index=True)
        values = np.hstack([values, values_at(added)[rows]])[:, order]
    marks = [Landmark(t[i], t[i + 1], rows[zeros[:, i] & ~is_bend]) for i in gaps if is_crossed[i]]
    marks += [Landmark(each, each, rows[:0]) for each in turns]
    return sorted((x for x in marks if begin < x.after <= end), key=lambda mark: mark.after)


class Watch(NamedTuple):
    """What the search for events needs. Its times are the solver's own."""

    psi: Callable[[float, Array], Array]
    levels: Levels
    model_time: Callable[[Array], Array]  # The model's time t, from the solver's.
    rows: Array  # Which rows of the levels are searched.
    tolerance: float

    def landmarks(self, curve: Curve, end: float) -> list[Landmark]:
        def values_at(t: Array) -> Array:
            return self.levels(curve.states(t), self.model_time(t))

        return landmarks(self.levels, values_at, self.rows, curve.begin, end)

    def _defect(self, curve: Curve, t: float, psi: Array | None = None) -> float:
        """The error that the curve gains in a unit of time, over what a step may have."""
        state = curve.at(t)
        gap = (self.psi(t, state) if psi is None else psi) - curve.slope(t)
        error = np.abs(gap / np.maximum(np.abs(state), 0.1)).max() / (_DEFECT * self.tolerance)
        return float(np.nan_to_num(error, nan=1e300))

    def _turns_back(self, curve: Curve, mark: Landmark, psi: Array) -> bool:
        """Whether ψ, just past a level's zero, points back at it."""
        state, t = curve.at(mark.after), self.model_time(np.array(mark.after)).item()
        _, gradients, clock_rates = self.levels.slopes(state, t)
        along_psi, along_curve = (
            (gradients @ direction + clock_rates)[mark.zeros]
            for direction in (psi, curve.slope(mark.after))
        )
        return bool((along_psi * along_curve < 0).any())

    def next_zero(self, line: Curve) -> float | None:
        """When a line that goes on from the solution meets its first landmark, if it also meets
        the zero of a level that reads no sample."""
        marks = self.landmarks(line, line.end)
        if any(not self.levels.reads_sample[mark.zeros].all() for mark in marks):
            return marks[0].after
        return None

    def first_event(self, curve: Curve, reach: float) -> Event | None:
        """The first event on a curve, which may be followed beyond its end up to `reach`. Any
        landmark in that part is an event, since the step has ended there in order to meet it."""
        marks, length = self.landmarks(curve, reach), curve.end - curve.begin
        last = curve.begin
        for count, mark in enumerate(marks, 1):
            so_far = mark.before - curve.begin
            if self._defect(curve, (last + mark.before) / 2) * so_far > 1:
                return Event(last if last > curve.begin else mark.after, False)
            psi = self.psi(mark.after, curve.at(mark.after))
            if (
                mark.after > curve.end
                or self._defect(curve, mark.after, psi) * length > 1
                or (len(mark.zeros) and self._turns_back(curve, mark, psi))
                or count == _MOST_LANDMARKS // 2
            ):
                return Event(mark.after, self._defect(curve, mark.before) * so_far <= 1)
            last = mark.after
        return None
