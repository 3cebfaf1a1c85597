"""The steps of the ODE's solver across every abrupt change of the drift ψ, and the states on them.

The solver starts afresh in each *interval* in which ψ is smooth in the time, with its own clock at
0. So it never steps over a jump or a pulse of a schedule, and its steps can be as short after a
late jump as after an early one. It also starts afresh at each *event*, where ψ changes abruptly
with the state. `events.py` finds those, at the zeros of functions of the state called *switches*.
If ψ points at a jump from both sides, the solution then *slides* along it, which *holds* its switch
at 0 (see `sliding.py`). A state within a small *margin* of a jump counts as on it.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.schedules import Interval, functions_of_time
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.progress import Report, ignore_progress
from sgdlimit.theory.sizes import fastest_band_rate
from sgdlimit.theory.solving import integrators, paths, sliding
from sgdlimit.theory.solving.budget import MAX_STEPS, DriftHistory, StepBudget
from sgdlimit.theory.solving.events import Curve, EventFinder
from sgdlimit.theory.solving.integrators import Point, Problem
from sgdlimit.theory.solving.rounding import rounding_filter

# By ψ's accuracy, the factor on the tolerance of a solve that only serves to estimate an error.
LOOSER = {"exact": 100, "bounded": 10, "sampled": 3, "rough": 3}
_APPROACH = 0.98  # A step that heads for an event covers this share of the way.
_OVERHANG = 0.05  # Its curve is then followed on for up to this share of its length.
_PIECES_PER_FASTEST_RATE = 8  # A path's fastest rate is found anew after so many pieces.


class _FinishedStep(NamedTuple):
    """A curve from the time `t_old` to `t`, where it has the state `y`. It stands in for one of
    SciPy's solvers that has just taken that step."""

    t_old: float
    t: float
    y: Array
    states: Callable[[Array], Array]

    def dense_output(self) -> Callable[[Array], Array]:
        return self.states


class Step(NamedTuple):
    """A step that the solver has just taken. It is valid only until the solver takes the next."""

    interval: Interval
    solver: Any  # SciPy's, or a `_FinishedStep`. Its times count from the interval's beginning.
    drift: Drift  # The drift that the step follows, which may slide along some jumps.
    changed_at: float  # The time of the last event, or else of the interval's beginning.
    is_explicit: bool

    @property
    def begin(self) -> float:
        return float(self.interval.begin + self.solver.t_old)

    @property
    def end(self) -> float:
        return float(self.interval.begin + self.solver.t)

    @property
    def has_met_a_jump(self) -> bool:
        """True if the step comes after an event in its interval, or slides along a jump."""
        return self.changed_at > self.interval.begin or isinstance(self.drift, sliding.SlidingDrift)

    def count_reached(self, t: Array) -> int:
        """Return how many of the sorted times the step has reached. They are compared on the
        solver's own clock, so that rounding cannot leave it just short of one."""
        return bisect.bisect_right(t, self.solver.t, key=lambda time: time - self.interval.begin)

    def states(self, t: Array) -> Array:
        """Return the solution at times inside the step, over (time, entry)."""
        return np.asarray(self.solver.dense_output()(t - self.interval.begin).T)

    def frozen(self) -> "Step":
        """Return a copy that stays valid when the solver goes on."""
        solver = self.solver
        finished = _FinishedStep(solver.t_old, solver.t, solver.y.copy(), solver.dense_output())
        return self._replace(solver=finished)

    def timing_error(self) -> float:
        """Return the state's error from where exactly the last abrupt change of ψ was placed."""
        if self.has_met_a_jump:
            return sliding.margin_of(self.drift) / 10
        return _time_rounding_error(self.drift, self.interval, self.solver.y)


def _time_rounding_error(drift: Drift, interval: Interval, state: Array) -> float:
    """Return the state's error from the rounding of the times at which a schedule is read. At a
    late and narrow pulse it is above the usual tolerance, which steps would shrink to meet."""
    if not functions_of_time(drift.model):
        return 0.0
    first, last = (drift(state, interval.inside(t)) for t in interval)
    return float(np.nan_to_num(np.abs(last - first).max(), posinf=0) * np.spacing(interval.end))


def _steps_without_events(problem: Problem, first: Array) -> Iterator[Step]:
    """Yield the steps through an interval from its first state, for a drift with no switches."""
    interval = problem.interval
    for solver in integrators.smooth_steps(problem, Point(0, first), stop=None):
        problem.count_step(solver.t)
        yield Step(interval, solver, problem.drift, interval.begin, integrators.is_explicit(solver))


class _StepsWithEvents:
    """The steps through an interval, each of which is searched for events before it is accepted."""

    def __init__(self, problem: Problem, first: Array) -> None:
        self._free_problem = problem  # Its drift does not slide.
        self._interval = problem.interval
        self._length = self._interval.end - self._interval.begin
        self._margin = sliding.margin_of(problem.drift)
        self._last = Point(0, first)  # The end of the steps that have been accepted.
        self._stop: float | None = None  # A time just short of an event that lies ahead.
        self._changed_at = 0.0
        self._has_diverged = False

    def __iter__(self) -> Iterator[Step]:
        while self._last.t < self._free_problem.needed and not self._has_diverged:
            self._start_afresh()
            yield from self._steps_until_a_restart()

    def _model_time(self, elapsed: Array | float) -> Array:
        first, last = (self._interval.inside(t) for t in (0, np.inf))
        return np.asarray(np.clip(self._interval.begin + elapsed, first, last))

    def _start_afresh(self) -> None:
        """Choose the drift that the solution now follows, and the switches to search."""
        problem = self._free_problem
        t = self._model_time(self._last.t).item()
        drift, state = sliding.drift_onward(problem.drift, self._last.y, t)
        assert drift.switches is not None
        if isinstance(drift, sliding.SlidingDrift):
            # A sliding drift is no more accurate than the margin to which its jumps are found.
            looser = self._margin / TOLERANCES[drift.accuracy]
            problem = problem._replace(
                drift=drift,
                relative_tolerance=problem.relative_tolerance * looser,
                absolute_tolerance=problem.absolute_tolerance * looser,
            )
        if state is not self._last.y:  # It was moved onto a jump, or across one.
            self._last, self._changed_at = Point(self._last.t, state), self._last.t
        if problem.filter:
            problem.filter.restart_at(state)
        self._problem = problem
        is_searched = ~drift.held_switches(state, t)
        self._events = EventFinder(
            problem.psi, drift.switches, self._model_time, is_searched, problem.relative_tolerance
        )
        problem.history.latest_time = 0.0

    def _accept(self, curve: Curve, end: float, is_explicit: bool) -> Step:
        """Return the curve up to this time as a step, and move on to its end."""
        self._last = Point(end, curve.at(end))
        finished = _FinishedStep(curve.begin, *self._last, curve.states)
        changed_at = self._interval.begin + self._changed_at
        return Step(self._interval, finished, self._problem.drift, changed_at, is_explicit)

    def _is_at_hand(self, curve: Curve, t: float) -> bool:
        """Return whether the way to this time on a curve is too short to be worth a step."""
        move = np.abs(curve.at(t) - self._last.y) / np.maximum(np.abs(self._last.y), 1)
        return bool(move.max() < self._margin / 10 or t - curve.begin < 1e3 * np.spacing(t))

    def _approach_event(
        self, curve: Curve, t: float, is_reached: bool, is_explicit: bool
    ) -> Iterator[Step]:
        """Yield the curve up to an event at this time, if it `is_reached`, which means that it is
        accurate that far, or if the event is very near. Else plan a step that ends just short."""
        if is_reached or self._is_at_hand(curve, t):
            yield self._accept(curve, t, is_explicit)
            self._stop, self._changed_at = None, t
        else:
            self._stop = curve.begin + _APPROACH * (t - curve.begin)

    def _tangent_until(self, end: float) -> Curve:
        t, state = self._last
        psi = self._problem.psi(t, state)
        return Curve(lambda times: state[:, None] + np.outer(psi, times - t), t, end)

    def _steps_until_a_restart(self) -> Iterator[Step]:
        """Yield the steps up to where the solver must start afresh, or the solution diverges."""
        problem, first, stop = self._problem, self._last.t, self._stop
        self._stop = None
        for solver in integrators.smooth_steps(problem, self._last, stop):
            problem.count_step(solver.t_old)  # An event may yet cut the step short.
            # How far the step's trials went. Each call of `problem.psi` notes its time there.
            tried = problem.history.latest_time - self._interval.begin
            is_explicit = integrators.is_explicit(solver)
            overhang = _OVERHANG * (solver.t - solver.t_old)
            curve = Curve(solver.dense_output(), solver.t_old, solver.t)
            is_at_stop = solver.t == stop
            reach = min(solver.t + overhang if is_at_stop else solver.t, self._length)
            event = self._events.first_event(curve, reach)
            if event and (event.is_reached or event.time <= curve.end):
                yield from self._approach_event(curve, *event, is_explicit)
                return
            yield self._accept(curve, curve.end, is_explicit)
            if self._last.t >= problem.needed:
                return
            drift, t = problem.drift, self._model_time(curve.end).item()
            if isinstance(drift, sliding.SlidingDrift) and drift.stops_sliding(self._last.y, t):
                return
            # If a longer step has failed, or this one has fallen short, a jump ahead may be why.
            ahead = min(2 * curve.end - first if is_at_stop else tried, self._length)
            if is_explicit and ahead > curve.end + overhang:
                tangent = self._tangent_until(ahead)
                if (zero := self._events.next_zero(tangent)) is not None:
                    yield from self._approach_event(
                        tangent, zero, is_reached=False, is_explicit=True
                    )
                    return
            problem.history.latest_time = 0.0
        self._has_diverged = self._last.t != stop


def _steps_through(
    drift: Drift, intervals: list[Interval], problem_in: Callable[[Interval, float], Problem]
) -> Iterator[Step]:
    """Yield the steps through each interval in turn. `problem_in` is given an interval, and the
    error that comes of the rounding of its times."""
    steps_in = _StepsWithEvents if drift.switches else _steps_without_events
    state = drift.start
    for interval in intervals:
        problem = problem_in(interval, _time_rounding_error(drift, interval, state))
        is_through = False
        for step in steps_in(problem, state):
            yield step
            state = step.solver.y.copy()
            is_through = step.solver.t >= interval.end - interval.begin
        if not is_through or drift.has_diverged(state):
            return


def solver_steps(drift: Drift, horizon: float, tolerance: float) -> Iterator[Step]:
    """Yield the solver's steps up to the horizon. They end sooner if the solution diverges, and
    raise a ValueError if the solver cannot go on for any other reason."""

    rate_filter = rounding_filter(drift)

    def problem_in(interval: Interval, rounding: float) -> Problem:
        # A looser tolerance stays looser, so that the gap between two solves covers the rounding.
        relative = tolerance * max(rounding / TOLERANCES[drift.accuracy], 1)
        needed = min(interval.end, horizon) - interval.begin
        budget = StepBudget(needed, MAX_STEPS[drift.accuracy], 1 / fastest_band_rate(drift.model))
        tolerances, history = (relative, relative / 10), DriftHistory(drift)
        return Problem(drift, interval, needed, *tolerances, budget, history, rate_filter)

    return _steps_through(drift, drift.smooth_intervals(horizon), problem_in)


def explicit_steps(drift: Drift, horizon: float, max_steps: int) -> Iterator[Step]:
    """Yield fewer and less accurate steps that end at the horizon, with at most so many in an
    interval. None is implicit, so each is short beside the time 1/‖Dψ‖ of ψ's fastest mode."""

    rate_filter = rounding_filter(drift)

    def problem_in(interval: Interval, rounding: float) -> Problem:
        length = interval.end - interval.begin
        floor = max(TOLERANCES[drift.accuracy], rounding)
        tolerances = max(floor, 1e-9), max(floor, 1e-11)  # The relative and the absolute one.
        budget, history = StepBudget(length, max_steps), DriftHistory(drift)
        return Problem(
            drift,
            interval,
            length,
            *tolerances,
            budget,
            history,
            rate_filter,
            may_be_implicit=False,
        )

    intervals = [
        interval._replace(end=min(interval.end, horizon))
        for interval in drift.smooth_intervals(horizon)
    ]
    return _steps_through(drift, intervals, problem_in)


class PathRecorder:
    """Builds the `paths.Path` of a solution, with a polynomial piece for each added step."""

    def __init__(self, drift: Drift) -> None:
        self._entries, self._drift = drift.entries, drift
        self._fastest_rate = integrators.FastestRate(drift)
        self._pieces: list[tuple[float, float, Array, float, float]] = []
        self._rate, self._changed_at = 0.0, np.nan

    def add(self, step: Step) -> None:
        solver = step.solver
        has_changed = step.changed_at != self._changed_at
        if step.drift is not self._drift:
            self._drift, self._fastest_rate = step.drift, integrators.FastestRate(step.drift)
        if has_changed or len(self._pieces) % _PIECES_PER_FASTEST_RATE == 0:
            t = step.interval.inside(step.end)
            # After an abrupt change, the power iteration needs longer to find its direction.
            rates = [self._fastest_rate(solver.y, t) for _ in range(2 if has_changed else 1)]
            self._rate, self._changed_at = max(rates), step.changed_at
        length = solver.t - solver.t_old
        states = solver.dense_output()(solver.t_old + length * (paths.NODES + 1) / 2).T
        overlaps = self._entries.totals(states)[:, : self._entries.per_band]  # Summed over bands.
        coefficients = paths.COEFFICIENTS_FROM_VALUES @ overlaps
        self._pieces.append((step.begin, length, coefficients, self._rate, step.changed_at))

    def path(self) -> paths.Path | None:
        """Return the path so far, or None if no step was added."""
        if not self._pieces:
            return None
        entries = self._entries
        # Unpacking the entries' own indices shows where each block, such as M, is in a state.
        blocks = entries.compact(np.arange(len(entries.totals(entries.start))))
        places = paths.Places(
            *(np.ascontiguousarray(blocks[name]) for name in paths.Places._fields)
        )
        return paths.Path._make([*map(np.array, zip(*self._pieces, strict=True)), places])


class States(NamedTuple):
    """A solution at some times."""

    values: Array  # Over (time, entry). They are NaN once the solution has diverged.
    diverged_at: float  # It is NaN if the solution has not diverged.
    is_explicit: bool = True  # If every step was explicit, a shorter solve takes the same steps.
    timing_error: float = 0.0  # The error from where exactly ψ's abrupt changes were placed.
    # If the solution ever slides, the states just below and just above its jumps, over (side, time,
    # entry). At a time at which it does not, both are the state itself.
    sides: Array | None = None


def states_at(
    drift: Drift,
    t: Array,
    looser: float = 1,
    report: Report = ignore_progress,
    recorder: PathRecorder | None = None,
) -> States:
    """Solve the ODE at `looser` times its usual tolerance, and return its states at the sorted
    times `t`. Any `recorder` is given each step."""
    steps = solver_steps(drift, t[-1], looser * TOLERANCES[drift.accuracy])
    return states_along(steps, drift, t, report, recorder)


def states_along(
    steps: Iterable[Step],
    drift: Drift,
    t: Array,
    report: Report = ignore_progress,
    recorder: PathRecorder | None = None,
) -> States:
    """Return the states at the sorted times `t`, from the solver's steps up to the last of them."""
    states = np.full((len(t), len(drift.start)), np.nan)
    done = int(np.searchsorted(t, 0, side="right"))
    states[:done] = drift.start
    if done == len(t):
        return States(states, np.nan)
    last_time, is_explicit = 0.0, True
    timing_errors: dict[float, float] = {}  # By the time of each abrupt change.
    sides_by_record: dict[int, Array] = {}
    with np.errstate(all="ignore"):
        for step in steps:
            last_time = min(step.end, t[-1])
            is_explicit &= step.is_explicit
            if recorder:
                recorder.add(step)
            if step.changed_at not in timing_errors:
                timing_errors[step.changed_at] = step.timing_error()
            if (reached := step.count_reached(t)) > done:
                states[done:reached] = step.states(t[done:reached])
                if isinstance(step.drift, sliding.SlidingDrift):
                    for i in range(done, reached):
                        time = step.interval.inside(t[i])
                        sides_by_record[i] = step.drift.jumps.both_sides(states[i], time)
                done = reached
            report(np.log1p(last_time) / np.log1p(t[-1]))  # Steps grow about as the time does.
    if len(missing := np.flatnonzero(np.isnan(states[:done]).any(axis=1))):
        raise ValueError(f"the ODE's solver finds no value at t = {t[missing[0]]:g}")
    is_bounded = np.logical_and.accumulate(~drift.has_diverged(states))
    states[~is_bounded] = np.nan
    sides = None
    if sides_by_record:
        pairs = [sides_by_record.get(i, [state, state]) for i, state in enumerate(states)]
        sides = np.stack(pairs, axis=1)
    diverged_at = np.nan if is_bounded[-1] else last_time
    return States(states, diverged_at, is_explicit, sum(timing_errors.values()), sides)
