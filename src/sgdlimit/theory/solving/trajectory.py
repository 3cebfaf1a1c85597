"""The states that a drift leads to at given times, and its path between them.

The steps of an ODE's solver, from one abrupt change of ψ to the next.

The solver starts afresh in each stretch of a schedule, with its clock at 0. So it never steps over
a jump or a pulse in time, and its steps can be as short after a late jump as after an early one.
It also starts afresh at each event of the state, which `events.py` finds, and it may then slide
along a jump, as `sliding.py` describes.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.schedules import Interval, functions_of_time
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.progress import Report, ignore_progress
from sgdlimit.theory.solving import integrators, paths, sliding
from sgdlimit.theory.solving.events import Curve, Watch
from sgdlimit.theory.solving.integrators import Budget, Point, Problem

_SHORT = 0.98  # A step that heads for an event covers this share of the way.
_OVERHANG = 0.05  # Its curve is followed on for up to this share of its length.


class _Piece(NamedTuple):
    """A curve up to the time `t`, with what a `Step` asks of SciPy's solvers."""

    t_old: float
    t: float
    y: Array
    states: Callable[[Array], Array]

    def dense_output(self) -> Callable[[Array], Array]:
        return self.states


class Step(NamedTuple):
    """A step that the solver has just taken. It is valid until the solver takes the next."""

    stretch: Interval
    solver: Any
    drift: Drift  # The one that it follows, which may slide along some jumps.
    changed_at: float  # The time of the last event, or else the stretch's beginning.
    is_explicit: bool

    @property
    def begin(self) -> float:
        return float(self.stretch.begin + self.solver.t_old)

    @property
    def end(self) -> float:
        return float(self.stretch.begin + self.solver.t)

    def count_reached(self, t: Array) -> int:
        """How many of the sorted times it has reached. They are compared in the solver's own
        clock, so that rounding cannot leave it just short of one."""
        return bisect.bisect_right(t, self.solver.t, key=lambda time: time - self.stretch.begin)

    def states(self, t: Array) -> Array:
        """The solution at times inside the step, over (time, entry)."""
        return np.asarray(self.solver.dense_output()(t - self.stretch.begin).T)

    def kept(self) -> "Step":
        """A copy that stays valid."""
        solver = self.solver
        piece = _Piece(solver.t_old, solver.t, solver.y.copy(), solver.dense_output())
        return self._replace(solver=piece)

    def placing_error(self) -> float:
        """The error in a state from where the last abrupt change of ψ was taken to be."""
        is_at_event = self.changed_at > self.stretch.begin
        if is_at_event or isinstance(self.drift, sliding.SlidingDrift):
            return sliding.margin_of(self.drift) / 10
        return _rounding_of_time(self.drift, self.stretch, self.solver.y)


def _rounding_of_time(drift: Drift, stretch: Interval, state: Array) -> float:
    """The error in a state that comes of the schedule's times being rounded. At a late and narrow
    pulse it is above the usual tolerance, which the solver's steps would then shrink to meet."""
    if not functions_of_time(drift.model):
        return 0.0
    first, last = (drift(state, stretch.inside(t)) for t in stretch)
    return float(np.nan_to_num(np.abs(last - first).max(), posinf=0) * np.spacing(stretch.end))


def _plain_steps(problem: Problem, first: Array) -> Iterator[Step]:
    """The steps in a stretch, for a drift that has no levels."""
    stretch = problem.stretch
    for solver in integrators.smooth_steps(problem, Point(0, first), None):
        problem.budget.spend(solver.t)
        yield Step(stretch, solver, problem.drift, stretch.begin, integrators.is_explicit(solver))


class _WatchedSteps:
    """The steps in a stretch, each of which is searched for events before it is given out."""

    def __init__(self, problem: Problem, first: Array) -> None:
        self._free, self._stretch = problem, problem.stretch
        self._length = self._stretch.end - self._stretch.begin
        self._margin = sliding.margin_of(problem.drift)
        self._last = Point(0, first)  # The end of the steps that have been given out.
        self._stop: float | None = None  # Just short of an event that lies ahead.
        self._changed_at, self._has_diverged = 0.0, False

    def _model_time(self, since: Array | float) -> Array:
        first, last = (self._stretch.inside(each) for each in (0, np.inf))
        return np.asarray(np.clip(self._stretch.begin + since, first, last))

    def _begin_afresh(self) -> None:
        """Choose the drift that the solution now follows, and the levels to search."""
        free, t = self._free, self._model_time(self._last.t).item()
        drift, state = sliding.drift_onward(free.drift, self._last.y, t)
        assert drift.switches is not None
        problem, rows = free._replace(drift=drift), ~drift.decided_rows(state, t)
        if isinstance(drift, sliding.SlidingDrift):
            looser = self._margin / TOLERANCES[drift.accuracy]
            problem = problem._replace(
                tolerance=free.tolerance * looser, absolute=free.absolute * looser
            )
        if state is not self._last.y:  # It was moved onto a jump, or across one.
            self._last, self._changed_at = Point(self._last.t, state), self._last.t
        self._problem = problem
        self._watch = Watch(problem.psi, drift.switches, self._model_time, rows, problem.tolerance)

    def _given_out(self, curve: Curve, end: float, is_explicit: bool) -> Step:
        self._last = Point(end, curve.at(end))
        piece, stretch = _Piece(curve.begin, *self._last, curve.states), self._stretch
        changed_at = stretch.begin + self._changed_at
        return Step(stretch, piece, self._problem.drift, changed_at, is_explicit)

    def _is_at_hand(self, curve: Curve, t: float) -> bool:
        """Whether the way to this time on a curve is too short to be worth a step."""
        move = np.abs(curve.at(t) - self._last.y) / np.maximum(np.abs(self._last.y), 1)
        return bool(move.max() < self._margin / 10 or t - curve.begin < 1e3 * np.spacing(t))

    def _meet(self, curve: Curve, t: float, is_reached: bool, is_explicit: bool) -> Iterator[Step]:
        """Follow the curve to an event at this time, or else plan a step that ends just short."""
        if is_reached or self._is_at_hand(curve, t):
            yield self._given_out(curve, t, is_explicit)
            self._stop, self._changed_at = None, t
        else:
            self._stop = curve.begin + _SHORT * (t - curve.begin)

    def _line_ahead(self, end: float) -> Curve:
        (t, state), psi = self._last, self._problem.psi(*self._last)
        return Curve(lambda times: state[:, None] + np.outer(psi, times - t), t, end)

    def _until_a_change(self) -> Iterator[Step]:
        """The steps up to where the solver must start afresh, or the solution diverges."""
        problem, budget, first, stop = self._problem, self._free.budget, self._last.t, self._stop
        self._stop = None
        for solver in integrators.smooth_steps(problem, self._last, stop):
            budget.spend(solver.t_old)
            tried = budget.furthest - self._stretch.begin
            is_explicit, length = integrators.is_explicit(solver), solver.t - solver.t_old
            curve = Curve(solver.dense_output(), solver.t_old, solver.t)
            is_at_stop = solver.t == stop
            reach = min(solver.t + _OVERHANG * length * is_at_stop, self._length)
            event = self._watch.first_event(curve, reach)
            if event and (event.is_reached or event.time <= curve.end):
                yield from self._meet(curve, *event, is_explicit)
                return
            yield self._given_out(curve, curve.end, is_explicit)
            if self._last.t >= problem.needed:
                return
            drift, t = problem.drift, self._model_time(curve.end).item()
            if isinstance(drift, sliding.SlidingDrift) and drift.is_over(self._last.y, t):
                return
            # A longer step has failed, or this one has fallen short. A jump ahead may be why.
            ahead = min(2 * curve.end - first if is_at_stop else tried, self._length)
            if is_explicit and ahead > curve.end + _OVERHANG * length:
                line = self._line_ahead(ahead)
                if (zero := self._watch.next_zero(line)) is not None:
                    yield from self._meet(line, zero, False, True)
                    return
            budget.furthest = 0.0
        self._has_diverged = self._last.t != stop

    def __iter__(self) -> Iterator[Step]:
        while self._last.t < self._free.needed and not self._has_diverged:
            self._begin_afresh()
            self._free.budget.furthest = 0.0
            yield from self._until_a_change()


def _through(
    drift: Drift, stretches: list[Interval], problem_in: Callable[[Interval, float], Problem]
) -> Iterator[Step]:
    """The steps in each stretch in turn. `problem_in` is told the error from the rounding of the
    stretch's times."""
    state = drift.start
    for stretch in stretches:
        problem, is_through = problem_in(stretch, _rounding_of_time(drift, stretch, state)), False
        for step in (_WatchedSteps if drift.switches else _plain_steps)(problem, state):
            yield step
            state, is_through = step.solver.y.copy(), step.solver.t >= stretch.end - stretch.begin
        if not is_through or drift.has_diverged(state):
            return


def solver_steps(drift: Drift, horizon: float, tolerance: float) -> Iterator[Step]:
    """The solver's steps up to the horizon. They end sooner only if the solution diverges."""

    def problem_in(stretch: Interval, rounding: float) -> Problem:
        # A replicate's looser tolerance stays looser, so that the stated error covers the rounding.
        relative = tolerance * max(rounding / TOLERANCES[drift.accuracy], 1)
        needed = min(stretch.end, horizon) - stretch.begin
        return Problem(drift, stretch, needed, relative, relative / 10, Budget(drift, needed))

    return _through(drift, drift.stretches(horizon), problem_in)


def explicit_steps(drift: Drift, horizon: float, most: int) -> Iterator[Step]:
    """Fewer and rougher steps that end at the horizon, with at most so many in a stretch. None is
    implicit, so each is short beside the time 1/‖Dψ‖."""

    def problem_in(stretch: Interval, rounding: float) -> Problem:
        least, length = max(TOLERANCES[drift.accuracy], rounding), stretch.end - stretch.begin
        tolerances, budget = (max(least, 1e-9), max(least, 1e-11)), Budget(drift, length, most)
        return Problem(drift, stretch, length, *tolerances, budget, may_be_implicit=False)

    stretches = [x._replace(end=min(x.end, horizon)) for x in drift.stretches(horizon)]
    return _through(drift, stretches, problem_in)


# A replicate is solved at this many times the tolerance.
LOOSER = {"exact": 100, "bounded": 10, "sampled": 3, "rough": 3}
_PIECES_A_RATE = 8


class States(NamedTuple):
    values: Array  # Over (time, entry). They are NaN once the solution has diverged.
    diverged_at: float  # It is NaN if the solution has not diverged.
    is_explicit: bool = True  # If so, a shorter solution takes the same steps.
    rounding: float = 0.0  # The error from placing the abrupt changes of ψ, in time or in a level.
    # Where it slides, the states just below and just above its jumps, over (side, time, entry).
    sides: Array | None = None


class PathRecorder:
    """It is shown each of the solver's steps."""

    def __init__(self, drift: Drift) -> None:
        self._entries, self._drift = drift.entries, drift
        self._fastest_rate = integrators.FastestRate(drift)
        self._pieces: list[tuple[float, float, Array, float, float]] = []
        self._rate, self._changed_at = 0.0, np.nan

    def add(self, step: Step) -> None:
        solver, has_changed = step.solver, step.changed_at != self._changed_at
        if step.drift is not self._drift:
            self._drift, self._fastest_rate = step.drift, integrators.FastestRate(step.drift)
        if has_changed or len(self._pieces) % _PIECES_A_RATE == 0:
            t = step.stretch.inside(step.end)
            rates = [self._fastest_rate(solver.y, t) for _ in range(1 + has_changed)]
            self._rate, self._changed_at = max(rates), step.changed_at
        length = solver.t - solver.t_old
        states = solver.dense_output()(solver.t_old + length * (paths.NODES + 1) / 2).T
        overlaps = self._entries.totals(states)[:, : self._entries.in_a_band]
        self._pieces.append(
            (step.begin, length, paths.FROM_NODES @ overlaps, self._rate, step.changed_at)
        )

    def path(self) -> paths.Path | None:
        if not self._pieces:
            return None
        places = self._entries.compact(np.arange(len(self._entries.totals(self._entries.start))))
        in_order = paths.Places(*(np.ascontiguousarray(places[x]) for x in paths.Places._fields))
        return paths.Path._make([*map(np.array, zip(*self._pieces, strict=True)), in_order])


def states_at(
    drift: Drift,
    t: Array,
    looser: float = 1,
    report: Report = ignore_progress,
    recorder: PathRecorder | None = None,
) -> States:
    """Solve the ODE, and return its state at each of the sorted times."""
    steps = solver_steps(drift, t[-1], looser * TOLERANCES[drift.accuracy])
    return states_along(steps, drift, t, report, recorder)


def states_along(
    steps: Iterable[Step],
    drift: Drift,
    t: Array,
    report: Report = ignore_progress,
    recorder: PathRecorder | None = None,
) -> States:
    """Return the state at each of the sorted times, from the solver's steps up to the last."""
    found = np.full((len(t), len(drift.start)), np.nan)
    done = int(np.searchsorted(t, 0, side="right"))
    found[:done] = drift.start
    if done == len(t):
        return States(found, np.nan)
    last, is_explicit, rounding, sides = 0.0, True, {}, {}
    with np.errstate(all="ignore"):
        for step in steps:
            last = min(step.end, t[-1])
            is_explicit &= step.is_explicit
            if recorder:
                recorder.add(step)
            if step.changed_at not in rounding:
                rounding[step.changed_at] = step.placing_error()
            if (reached := step.count_reached(t)) > done:
                found[done:reached] = step.states(t[done:reached])
                if isinstance(step.drift, sliding.SlidingDrift):
                    for i in range(done, reached):
                        sides[i] = step.drift.jumps.both_sides(found[i], step.stretch.inside(t[i]))
                done = reached
            report(np.log1p(last) / np.log1p(t[-1]))  # Steps grow about as the time does.
    if len(lost := np.flatnonzero(np.isnan(found[:done]).any(axis=1))):
        raise ValueError(f"the ODE's solver finds no value at t = {t[lost[0]]:g}")
    bounded = np.logical_and.accumulate(~drift.has_diverged(found))
    found[~bounded] = np.nan
    beside = (
        np.stack([sides.get(i, [x, x]) for i, x in enumerate(found)], axis=1) if sides else None
    )
    diverged_at = np.nan if bounded[-1] else last
    return States(found, diverged_at, is_explicit, sum(rounding.values()), beside)
