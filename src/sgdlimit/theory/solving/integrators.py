"""SciPy's steps along a smooth ψ. They are explicit, until the problem turns out to be stiff.

It is *stiff* once the steps are short only because a mode that has died away would otherwise blow
up. That is so on any long plateau or floor. An implicit method has no such limit, but needs Dψ.

The work that one solve of an ODE may take, and the line to blame when it fails.
"""

import collections
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import BDF, DOP853, LSODA, RK45

from sgdlimit.problem.formulas import printing
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.starts import soundness
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.jacobian import LARGE
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.drift.switches import at_one_sample, levels_of

# The solver's steps in one stretch of time, by the accuracy of ψ. A sampled ψ is far dearer.
MOST_STEPS = {"exact": 200_000, "bounded": 50_000, "sampled": 10_000, "rough": 10_000}
_WINDOW = 50  # The solver's pace is taken over so many steps.
_SLOW_WINDOWS = 3
_REMEMBERED, _REMEMBERED_ENTRIES = 48, 2**20  # Of the latest states at which ψ was asked for.
_ABRUPT = 1e-3  # The share of itself by which a line changes among those, if it is the cause.


class StalledError(ValueError):
    """The solver cannot get past some time."""


class Budget:
    """It counts the steps of a solve, and refuses the solve once they are too many, or once they
    have long been so short that they would be."""

    def __init__(self, drift: Drift, length: float, most: int | None = None) -> None:
        self._drift, self._length, self._most = drift, length, most or MOST_STEPS[drift.accuracy]
        self.steps, self._times = 0, [0.0]
        count = min(_REMEMBERED, _REMEMBERED_ENTRIES // len(drift.start) + 2)
        self._latest = collections.deque[tuple[float, Array, Array]](maxlen=count)
        self.furthest = 0.0  # The latest time at which ψ was asked for, since a caller reset it.

    def note(self, t: float, state: Array, psi: Array) -> None:
        """Remember a value of ψ, at the model's time t."""
        self._latest.append((t, state.copy(), psi))
        self.furthest = max(self.furthest, t)

    @property
    def recent_gain(self) -> float:
        """The time that the last whole window of steps covered. It is infinite before the first."""
        return self._times[-1] - self._times[-2] if len(self._times) > 1 else np.inf

    def spend(self, since: float) -> None:
        """Count a step, which has come this far from the stretch's beginning."""
        self.steps += 1
        if self.steps % _WINDOW:
            return
        self._times.append(since)
        gains = np.diff(self._times[-_SLOW_WINDOWS - 1 :])
        is_steady = len(gains) == _SLOW_WINDOWS and gains.max() <= 3 * gains.min()
        # Steps grow with the time, so the pace is held only against the time so far.
        ahead = min(max(since, 1), self._length - since)
        if self.steps >= self._most or (is_steady and _WINDOW * ahead > self._most * gains.max()):
            raise self.refusal(f"within its budget of {self._most:,} steps")

    def refusal(self, reason: str) -> StalledError:
        """An error that names the line which changes most among the latest states."""
        times, states, rates = (np.array(each) for each in zip(*self._latest, strict=True))
        graph, is_finite = graph_of(self._drift.model), np.isfinite(states).all(axis=1)
        names = [name for name in graph.lines if not name.endswith("(0)") and name != "risk"]
        lines = [graph.line(name) for name in names]
        values = at_one_sample(self._drift, lines, states[is_finite].T, times[is_finite])
        changes = np.array([_relative_change(each) for each in values])
        if not np.isinf(changes).any():  # A polynomial only passes on the changes of others.
            changes *= [bool(levels_of(graph, [line])) for line in lines]
        if changes.max() > _ABRUPT:
            name = names[np.argmax(changes >= changes.max() / 2)]
        else:
            spreads = np.nan_to_num(np.ptp(rates[is_finite], axis=0), nan=np.inf)
            name = self._drift.line_of(int(spreads.argmax()))
        fault = "has no value" if np.isinf(changes.max()) else "changes too abruptly"
        return StalledError(
            f"the ODE's solver cannot get past t = {times[is_finite][-1]:.6g} {reason}: the line "
            f"{name} = {printing.as_text(graph.lines[name])} {fault} there"
        )


def _relative_change(values: Array) -> float:
    """The largest range of an entry over its size. It is infinite if a value is missing."""
    if not np.isfinite(values).all():
        return np.inf
    return float(np.ptp(values, axis=1).max() / (np.abs(values).max() or 1))


_STEPS_A_CHECK = 8
_STIFF = 1.5  # A step times Dψ's largest eigenvalue. DOP853 is unstable past 6.
_CRAWL = 10  # The windows of steps that are left, and the decay times in each, if it crawls.
_MOST_DENSE_ENTRIES = 2500
_OUTSIDE_THE_CONE = 1e-3
_MOVED = 3e-2  # Dψ is found again once the state has moved by this share of its largest entry.
_STEPS_TO_A_STALL = 100
_LONG = 1e5
_LOOSEST = 1e-7
_SUDDEN = 1e6  # A state that would double this often in the time so far is about to blow up.
_ONE_LSODA = threading.RLock()  # Before SciPy 1.17, it can solve only one problem at a time.


class Point(NamedTuple):
    """A state `y`, at the time `t` since a stretch began."""

    t: float
    y: Array


class Problem(NamedTuple):
    """One stretch of an ODE. Its times count from the stretch's beginning."""

    drift: Drift
    stretch: Interval
    needed: float  # How far the solution is wanted.
    tolerance: float  # The relative one.
    absolute: float  # The absolute tolerance of explicit steps.
    budget: Budget
    may_be_implicit: bool = True

    def psi(self, since: float, state: Array) -> Array:
        """The drift as SciPy's solvers take it."""
        t = self.stretch.inside(self.stretch.begin + since)
        rates = self.drift(state, t)
        self.budget.note(t, state, rates)
        return rates


def is_explicit(solver: Any) -> bool:
    return isinstance(solver, DOP853 | RK45)


def explicit_method(drift: Drift) -> Any:
    """DOP853's large weights of both signs would magnify the small jumps of a rough ψ."""
    return RK45 if drift.accuracy == "rough" else DOP853


def _entry_sizes(state: Array) -> Array:
    """Return the scale of each entry's differences. The entries share one, but a large entry, such
    as a clock's, has its own."""
    sizes = np.abs(state)
    return np.asarray(np.maximum(sizes, np.clip(sizes.max(), 1e-3, LARGE)))


class FastestRate:
    """The size of Dψ's largest eigenvalue, by a power iteration that goes on from call to call."""

    def __init__(self, drift: Drift) -> None:
        self._drift = drift
        self._direction = np.cos(np.arange(len(drift.start))) * drift.is_free

    def __call__(self, state: Array, t: float) -> float:
        psi, steps = self._drift(state, t), 1e-6 * _entry_sizes(state)
        for _ in range(2):
            moved = state + steps * self._direction / (np.linalg.norm(self._direction) or 1)
            self._direction = np.nan_to_num(self._drift(moved, t) - psi) / steps
        return float(np.linalg.norm(self._direction))


class _ReusedJacobian:
    """Dψ for LSODA, which asks for it every few steps, though on a plateau it hardly changes.

    It only guides Newton's iterations. So the last one serves until the state has moved, or until
    LSODA goes back in time, which it does when those iterations have failed.
    """

    def __init__(self, drift: Drift) -> None:
        self._drift, self._asked_at = drift, np.inf
        self._state = self._rates = drift.start

    def __call__(self, t: float, state: Array) -> Array:
        size = max(np.abs(state).max(), 1e-3)
        if t <= self._asked_at or np.abs(state - self._state).max() > _MOVED * size:
            self._state, step, psi = state.copy(), 1e-8 * size, self._drift(state, t)
            moved = (state + step * unit for unit in np.eye(len(state)))
            self._rates = np.transpose([self._drift(each, t) - psi for each in moved]) / step
        self._asked_at = t
        return self._rates


def _is_worth_implicit_steps(drift: Drift, explicit: Any, rate: float, horizon: float) -> bool:
    steps_left = (horizon - explicit.t) / explicit.step_size
    if explicit.step_size * rate < _STIFF or steps_left < 50:
        return False
    if len(drift.start) > _MOST_DENSE_ENTRIES:
        return bool(drift.decay_rates().max() > rate / 4)
    return bool(steps_left > len(drift.start))


def _implicit_steps(problem: Problem, last: Point, horizon: float) -> Iterator[Any]:
    """Implicit steps for the next while, and only while all goes well.

    Their order is lower, so they need a tighter tolerance for the same error. But ψ's rounding adds
    up along a continuum of fixed points, and a tolerance below that would keep the steps short.

    LSODA decides for itself whether to use Dψ. Near a fixed point its errors can be too small for
    it to see the stiffness, and it then repeats one short step for good. So it is ended once it has
    long done without Dψ, which its stiff method asks for at least every 20 steps. SciPy's BDF,
    which is slower but always uses Dψ, then goes on.
    """
    drift, psi, tolerance = problem.drift, problem.psi, problem.tolerance
    end = min(max(100 * last.t, _LONG), horizon)
    tolerance *= np.clip(end / _LONG, 1, max(_LOOSEST / tolerance, 1)) / 10
    options: dict[str, Any] = {"rtol": tolerance, "atol": tolerance / 10}
    if len(drift.start) > _MOST_DENSE_ENTRIES:  # Decay's diagonal stands for Dψ.
        options |= {"jac": lambda *_: -drift.decay_rates()[None], "lband": 0, "uband": 0}
    elif drift.accuracy == "exact" and not drift.reads_time:
        options["jac"] = _ReusedJacobian(drift)
    with _ONE_LSODA, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "lsoda")
        solver = LSODA(psi, last.t, last.y.copy(), end, **options)
        steps_without_jacobian = 0
        while solver.status == "running":
            if isinstance(solver, LSODA) and steps_without_jacobian == _STEPS_TO_A_STALL:
                if "lband" in options or drift.accuracy != "exact":
                    return
                solver = BDF(psi, solver.t, solver.y.copy(), end, **options)
            jacobians = solver.njev
            solver.step()
            steps_without_jacobian = steps_without_jacobian + 1 if solver.njev == jacobians else 0
            if solver.status == "failed" or drift.has_diverged(solver.y):
                return
            yield solver


def _explain(drift: Drift, state: Array) -> None:
    """Raise if a solution that ends at this state has not truly diverged."""
    eigenvalues = np.linalg.eigvalsh(drift.omega(state))
    if eigenvalues[0] < -_OUTSIDE_THE_CONE * eigenvalues[-1]:
        raise ValueError(
            "numerical errors took the ODE to overlaps that no weights have; lower the last time"
        )
    soundness.check_activations_finite(drift.model, 1.1 * drift.omega(state))


def _explain_failure(problem: Problem, solver: Any) -> None:
    """The solver's steps have shrunk to nothing. Raise unless that is because the state is blowing
    up."""
    _explain(problem.drift, solver.y)
    growth = solver.y @ problem.psi(solver.t, solver.y)
    if not growth * solver.t > _SUDDEN * (solver.y @ solver.y):
        raise problem.budget.refusal("though the solution has not diverged")


def smooth_steps(problem: Problem, last: Point, stop: float | None) -> Iterator[Any]:
    """SciPy's solver after each of its steps from this point, up to the time that is needed. They
    end sooner at any `stop`, or where the solution diverges.

    A trial step may leave the semidefinite cone, and give NaN. Only the explicit solver rejects
    such a step, so only it can say that the solution has diverged.
    """
    drift, stretch, tolerance = problem.drift, problem.stretch, problem.tolerance
    if not np.isfinite(problem.psi(*last)).all():  # The solver would loop.
        _explain(drift, last.y)
        if stretch.begin + last.t:
            raise problem.budget.refusal("where ψ is not finite")
        raise ValueError("ψ is not finite at the start: σ or a rate overflows at these overlaps")
    # The last step may pass the horizon, so that a longer solution begins with the same steps.
    end = stretch.end - stretch.begin if stop is None else stop
    needed, fastest_rate = min(problem.needed, end), FastestRate(drift)
    # The wiggles of explicit steps on a stiff ψ can pass for events, each of which starts the
    # solver afresh before it has seen the stiffness. Its slow pace then shows that.
    gain = problem.budget.recent_gain
    is_stiff = problem.may_be_implicit and stop is None and _CRAWL * gain < needed - last.t
    is_stiff = is_stiff and gain * fastest_rate(last.y, stretch.begin + last.t) > _CRAWL
    while last.t < needed:
        for implicit in _implicit_steps(problem, last, needed) if is_stiff else ():
            yield implicit
            last = Point(implicit.t, implicit.y.copy())
        if last.t >= needed:
            return
        first_step, is_stiff = None if stop is None else stop - last.t, False
        solver = explicit_method(drift)(
            problem.psi, *last, end, rtol=tolerance, atol=problem.absolute, first_step=first_step
        )
        while not is_stiff:
            solver.step()
            if solver.status == "failed":
                _explain_failure(problem, solver)
                return
            yield solver
            if solver.t >= needed:
                return
            if drift.has_diverged(solver.y):
                _explain(drift, solver.y)
                return
            if problem.may_be_implicit and problem.budget.steps % _STEPS_A_CHECK == 0:
                rate = fastest_rate(solver.y, stretch.begin + solver.t)
                is_stiff = _is_worth_implicit_steps(drift, solver, rate, needed)
        last = Point(solver.t, solver.y)
