"""Finding out whether a step of the ODE's solver has passed over something abrupt.

A step samples the drift ψ at only a few points. So it can miss a narrow pulse, and it cannot tell a
jump that holds the solution from one that lets it through. ψ can change abruptly only near the zero
of a *switch*, which is a function of the state such as b in the model's equation `decay = abs(b)`.
`drift/switches.py` finds them, and each is a *row* of their values.

So a step's curve is searched for *breakpoints*: the times at which a switch passes 0 or turns
sharply, or at which that of a *bend* passes ±1, where a smooth function such as tanh(b) levels off.
ψ is then compared with the curve's own slope, at and between the breakpoints. A breakpoint at which
the two differ is an *event*. `trajectory.py` takes a step that ends just before it, follows that
step's curve across it, and starts the solver afresh.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.switches import Switches

_SAMPLES_PER_STEP = 32
# A gap between samples that holds a breakpoint is cut into so many parts, so many times over.
_SUBDIVISIONS, _ZOOMS = 64, 7
_MAX_BREAKPOINTS = 256  # In one step.
_MIN_SHARP_TURN = 0.05  # The share of itself by which a switch must change beside a turn.
_MAX_DEFECT = 30  # How far a good step's slope may be from ψ, in tolerances over the step's length.
# The offsets and the weights of a central difference of fourth order, in units of a curve's length.
_STENCIL = np.array([-2, -1, 1, 2]) / 1000, np.array([1, -8, 8, -1]) * 1000 / 12


class Curve(NamedTuple):
    """A polynomial that stands for the solution from the time `begin` to `end`."""

    states: Callable[[Array], Array]  # It takes times, and returns an array over (entry, time).
    begin: float
    end: float

    def at(self, t: float) -> Array:
        return self.states(np.array([t]))[:, 0]

    def slope(self, t: float) -> Array:
        offsets, weights = _STENCIL
        length = self.end - self.begin
        return np.asarray(self.states(t + length * offsets) @ weights / length)


class Breakpoint(NamedTuple):
    """A breakpoint, which lies between two times that differ by no more than rounding."""

    before: float
    after: float
    zeros: Array  # The rows of the switches that pass 0 here, and at which ψ may jump or kink.


class Event(NamedTuple):
    time: float
    is_reached: bool  # Whether the curve is right up to it. If not, a shorter step must come first.


def _sharp_turns(values: Array, is_bend: Array) -> Array:
    """Return whether some row of the values turns sharply, at each sample but the two outermost."""
    rises = np.diff(values)
    sizes = np.maximum(np.abs(values[:, 1:-1]), is_bend[:, None])
    is_sharp = np.maximum(np.abs(rises[:, :-1]), np.abs(rises[:, 1:])) > _MIN_SHARP_TURN * sizes
    return np.asarray((is_sharp & (rises[:, :-1] * rises[:, 1:] < 0)).any(axis=0))


def _crossings(values: Array, threshold: float) -> Array:
    """Return, over (row, gap between two samples), whether the row passes the threshold there, or
    loses its value. A NaN counts as a sign of its own, 2."""
    return np.asarray(np.diff(np.nan_to_num(np.sign(values - threshold), nan=2)) != 0)


def find_breakpoints(
    switches: Switches,
    values_at: Callable[[Array], Array],
    is_searched: Array,
    begin: float,
    end: float,
) -> list[Breakpoint]:
    """Return the breakpoints between two times, in their order.

    `values_at` takes times, and returns all rows of the switches over (row, time). Only the rows in
    the mask `is_searched` count, and a bend counts only if its switch changes by more than 1.
    """
    t = begin + (end - begin) * np.arange(-1, _SAMPLES_PER_STEP + 2) / _SAMPLES_PER_STEP
    values = values_at(t)
    rows = np.flatnonzero(is_searched & ~(switches.is_bend & (np.ptp(values, axis=1) < 1)))
    values, is_bend = values[rows], switches.is_bend[rows]
    turn_times = set[float]()
    for zooms_left in range(_ZOOMS, -1, -1):
        is_turn = _sharp_turns(values, is_bend)
        passes_zero = _crossings(values, 0)
        passes_one = _crossings(values[is_bend], -1) | _crossings(values[is_bend], 1)
        has_crossing = np.asarray(passes_zero.any(axis=0) | passes_one.any(axis=0))
        turn_times.update(t[1:-1][is_turn].tolist())
        needs_zoom = has_crossing | np.append(is_turn, False) | np.append(False, is_turn)
        gaps = np.flatnonzero(needs_zoom & (t[1:] > begin) & (t[:-1] < end))[:_MAX_BREAKPOINTS]
        if not (len(gaps) and zooms_left):
            break
        new_times = np.linspace(t[gaps], t[gaps + 1], _SUBDIVISIONS + 1)[1:-1].ravel()
        t, order = np.unique(np.append(t, new_times), return_index=True)
        values = np.hstack([values, values_at(new_times)[rows]])[:, order]
    points = [
        Breakpoint(t[i], t[i + 1], rows[passes_zero[:, i] & ~is_bend])
        for i in gaps
        if has_crossing[i]
    ]
    points += [Breakpoint(time, time, rows[:0]) for time in turn_times]
    inside = (point for point in points if begin < point.after <= end)
    return sorted(inside, key=lambda point: point.after)


class EventFinder(NamedTuple):
    """The search for events along the curves of one solver. All times are on the solver's clock."""

    psi: Callable[[float, Array], Array]
    switches: Switches
    model_time: Callable[[Array], Array]  # It turns the solver's time into the model's time t.
    is_searched: Array  # A mask over the rows of the switches.
    tolerance: float  # The solver's relative tolerance.

    def _breakpoints(self, curve: Curve, end: float) -> list[Breakpoint]:
        def values_at(t: Array) -> Array:
            return self.switches(curve.states(t), self.model_time(t))

        return find_breakpoints(self.switches, values_at, self.is_searched, curve.begin, end)

    def _defect(self, curve: Curve, t: float, psi: Array | None = None) -> float:
        """Return the error that the curve gains in a unit of time at t, over the error that one
        step may have. `psi` is ψ there, if that is already known."""
        state = curve.at(t)
        gap = (self.psi(t, state) if psi is None else psi) - curve.slope(t)
        sizes = np.maximum(np.abs(state), 0.1)  # The absolute tolerance is 0.1 of the relative one.
        error = np.abs(gap / sizes).max() / (_MAX_DEFECT * self.tolerance)
        return float(np.nan_to_num(error, nan=1e300))

    def _points_back(self, curve: Curve, point: Breakpoint, psi: Array) -> bool:
        """Return whether ψ, just past the zero of a switch, points back at that zero."""
        state = curve.at(point.after)
        t = self.model_time(np.array(point.after)).item()
        _, gradients, time_derivatives = self.switches.slopes(state, t)
        along_psi, along_curve = (
            (gradients @ direction + time_derivatives)[point.zeros]
            for direction in (psi, curve.slope(point.after))
        )
        return bool((along_psi * along_curve < 0).any())

    def next_zero(self, tangent: Curve) -> float | None:
        """Look ahead for a jump along the solution's tangent, and return its first breakpoint's
        time. Return None if only switches that read the random input, which ψ averages, pass 0."""
        points = self._breakpoints(tangent, tangent.end)
        if any(not self.switches.reads_sample[point.zeros].all() for point in points):
            return points[0].after
        return None

    def first_event(self, curve: Curve, reach: float) -> Event | None:
        """Return the first event on a curve, which may be followed past its end up to `reach`. Any
        breakpoint in that part is an event, since the step has ended there in order to meet it."""
        length, previous = curve.end - curve.begin, curve.begin
        for count, point in enumerate(self._breakpoints(curve, reach), 1):
            so_far = point.before - curve.begin
            if self._defect(curve, (previous + point.before) / 2) * so_far > 1:
                return Event(previous if previous > curve.begin else point.after, is_reached=False)
            psi = self.psi(point.after, curve.at(point.after))
            if (
                point.after > curve.end
                or self._defect(curve, point.after, psi) * length > 1
                or (len(point.zeros) and self._points_back(curve, point, psi))
                or count == _MAX_BREAKPOINTS // 2  # Later ones may have been left out.
            ):
                is_reached = self._defect(curve, point.before) * so_far <= 1
                return Event(point.after, is_reached)
            previous = point.after
        return None
