"""SciPy's steps along a smooth drift ψ. They are explicit, until the problem turns out to be stiff.

It is *stiff* once the steps are short only because a mode that has died away would otherwise blow
up. That is so on any long plateau or floor of the risk. An implicit method has no such limit, but
needs the Jacobian Dψ. `smooth_steps` switches between the two, and `trajectory.py` calls it for
each part of a solution in which ψ does not change abruptly.
"""

import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import BDF, DOP853, LSODA, RK45

from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.starts import soundness
from sgdlimit.problem.state import Array
from sgdlimit.theory import time_scales
from sgdlimit.theory.drift.jacobian import LARGE_ENTRY
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.solving.budget import DriftHistory, StepBudget
from sgdlimit.theory.solving.rounding import RoundingFilter

STIFF_STEP = 1.5  # A step times Dψ's largest eigenvalue. DOP853 is unstable past 6.
MAX_DENSE_ENTRIES = 2500  # For a larger state, the weight decay stands in for Dψ.
_STEPS_PER_STIFFNESS_CHECK = 8
_MIN_STEPS_SAVED = 50  # With fewer explicit steps left, a change of method is not worth its cost.
# A solver's *pace* is the time that its last window of 50 steps covered. It is crawling if so many
# paces are left, and a pace is so many times 1/‖Dψ‖.
_CRAWLING = 10
_MAX_JACOBIAN_MOVE = 3e-2  # Dψ is reused until the state moves by this share of its largest entry.
_MAX_STEPS_WITHOUT_JACOBIAN = 100  # After so many, LSODA is taken to have stalled.
# After this time, the tolerance of implicit steps grows with the time, to a tenth of the second.
_LONG_TIME, _MAX_IMPLICIT_TOLERANCE = 1e5, 1e-7
_NEGATIVE_EIGENVALUE_TOLERANCE = 1e-3  # For the overlaps, as a share of their largest eigenvalue.
_BLOW_UP_RATE = 1e6  # A state that would double this often in the time so far is blowing up.
_LSODA_LOCK = threading.RLock()  # Before SciPy 1.17, LSODA can solve only one problem at a time.


class Point(NamedTuple):
    """A state `y`, at the time `t` since an interval began."""

    t: float
    y: Array


class Problem(NamedTuple):
    """An ODE in one interval of time. The solver's clock is 0 at the interval's beginning."""

    drift: Drift
    interval: Interval
    needed: float  # The solver's time up to which the solution is wanted.
    relative_tolerance: float
    absolute_tolerance: float  # Only explicit steps use this one.
    budget: StepBudget
    history: DriftHistory
    filter: RoundingFilter | None  # The intervals of one solve share it.
    may_be_implicit: bool = True

    def psi(self, elapsed: float, state: Array) -> Array:
        """Return the drift, with its arguments as SciPy's solvers give them."""
        t = self.interval.inside(self.interval.begin + elapsed)
        rates = self.filter.rates(self.drift, state, t) if self.filter else self.drift(state, t)
        self.history.add(t, state, rates)
        return rates

    def count_step(self, elapsed: float) -> None:
        """Count a step against the budget, and raise a `StalledError` if that is used up."""
        if self.filter:
            self.filter.end_step()
        if not self.budget.spend(elapsed):
            raise self.history.refusal(f"within its budget of {self.budget.max_steps:,} steps")


def is_explicit(solver: Any) -> bool:
    return isinstance(solver, DOP853 | RK45)


def explicit_method(drift: Drift) -> Any:
    """Return SciPy's class for explicit steps. DOP853's large weights of both signs would magnify
    the small jumps of a rough ψ."""
    return RK45 if drift.accuracy == "rough" else DOP853


class FastestRate:
    """The size of Dψ's largest eigenvalue, by a power iteration that goes on from call to call."""

    def __init__(self, drift: Drift) -> None:
        self._drift = drift
        # The cosines are an arbitrary first direction with no symmetry, the same in every call.
        self._direction = np.where(drift.entries.is_free, np.cos(np.arange(len(drift.start))), 0)

    def __call__(self, state: Array, t: float) -> float:
        # The entries' differences share one scale, but a large entry such as a clock has its own.
        sizes = np.abs(state)
        steps = 1e-6 * np.maximum(sizes, np.clip(sizes.max(), 1e-3, LARGE_ENTRY))
        psi = self._drift(state, t)
        for _ in range(2):
            moved = state + steps * self._direction / (np.linalg.norm(self._direction) or 1)
            self._direction = np.nan_to_num(self._drift(moved, t) - psi) / steps
        return float(np.linalg.norm(self._direction))


class _ReusedJacobian:
    """Dψ for LSODA, which asks for it every few steps, though on a plateau it hardly changes.

    Dψ only guides Newton's iterations. So the last one serves until the state has moved, or until
    LSODA goes back in time, which it does when those iterations have failed.
    """

    def __init__(self, problem: Problem) -> None:
        self._psi = problem.psi
        self._last_time = np.inf  # So the first call finds Dψ.
        self._state = self._matrix = problem.drift.start

    def __call__(self, t: float, state: Array) -> Array:
        size = max(np.abs(state).max(), 1e-3)
        if t <= self._last_time or np.abs(state - self._state).max() > _MAX_JACOBIAN_MOVE * size:
            self._state = state.copy()
            psi = self._psi(t, state)
            step = 1e-8 * size  # The root of rounding suits a one-sided difference.
            rises = [self._psi(t, state + step * axis) - psi for axis in np.eye(len(state))]
            self._matrix = np.transpose(rises) / step
        self._last_time = t
        return self._matrix


def decay_rates(drift: Drift, t: float) -> Array:
    """Return how fast weight decay alone shrinks each entry of the state. That is its part of the
    diagonal of −Dψ, and so it is the decay's term of −ψ at a state of ones."""
    entries, weights = drift.entries, drift.weights  # Each term of ψ has a weight.
    ones = np.ones(len(drift.start))  # With symmetry, it has only a few *kept* students' entries.
    decays = time_scales.weight_decays(drift.model, np.array([drift.alpha_at(t)]))
    first_layer, second_layer = (rates[drift.reduction.students, 0] for rates in decays)
    row_rates = weights.decay * first_layer[:, None] * entries.kept_rows(ones)
    a = entries.kept_variables(ones).get("a", np.zeros(1))  # The second layer, if there is one.
    a_rates = weights.variables * np.resize(second_layer, len(a)) * a
    return entries.pack_rates(row_rates, 0.0, {"a": a_rates})


def _is_worth_implicit_steps(problem: Problem, explicit: Any, rate: float, end: float) -> bool:
    """Return whether the explicit solver's steps are held back by this fastest rate, and are so
    many up to the end that Jacobians would pay."""
    drift = problem.drift
    steps_left = (end - explicit.t) / explicit.step_size
    if explicit.step_size * rate < STIFF_STEP or steps_left < _MIN_STEPS_SAVED:
        return False
    if len(drift.start) > MAX_DENSE_ENTRIES:  # The decay must then be a good part of the rate.
        t = problem.interval.inside(problem.interval.begin + explicit.t)
        return bool(decay_rates(drift, t).max() > rate / 4)
    return bool(steps_left > len(drift.start))  # Dψ costs one value of ψ for each entry.


def _implicit_steps(problem: Problem, last: Point, horizon: float) -> Iterator[Any]:
    """Yield SciPy's solver after each implicit step, for the next while and only while all is well.

    Their order is lower, so they need a tighter tolerance for the same error. But ψ's rounding adds
    up along a continuum of fixed points, and a tolerance below that would keep the steps short.

    LSODA decides for itself whether to use Dψ. Near a fixed point its errors can be too small for
    it to see the stiffness, and it then repeats one short step for good. So it is ended once it has
    long done without Dψ, which its stiff method asks for at least every 20 steps. SciPy's BDF,
    which is slower but always uses Dψ, then goes on.
    """
    drift, psi, interval = problem.drift, problem.psi, problem.interval
    end = min(max(100 * last.t, _LONG_TIME), horizon)  # The tolerance is chosen anew from there.
    tolerance = problem.relative_tolerance
    tolerance *= np.clip(end / _LONG_TIME, 1, max(_MAX_IMPLICIT_TOLERANCE / tolerance, 1)) / 10
    options: dict[str, Any] = {"rtol": tolerance, "atol": tolerance / 10}
    is_diagonal = len(drift.start) > MAX_DENSE_ENTRIES

    def diagonal(elapsed: float, state: Array) -> Array:
        return -decay_rates(drift, interval.inside(interval.begin + elapsed))[None]

    if is_diagonal:
        options |= {"jac": diagonal, "lband": 0, "uband": 0}
    elif drift.accuracy == "exact" and not drift.reads_time:
        options["jac"] = _ReusedJacobian(problem)
    with _LSODA_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "lsoda")
        solver = LSODA(psi, last.t, last.y.copy(), end, **options)
        steps_without_jacobian = 0
        while solver.status == "running":
            if isinstance(solver, LSODA) and steps_without_jacobian == _MAX_STEPS_WITHOUT_JACOBIAN:
                if is_diagonal or drift.accuracy != "exact":
                    return
                solver = BDF(psi, solver.t, solver.y.copy(), end, **options)
            jacobians = solver.njev
            solver.step()
            steps_without_jacobian = steps_without_jacobian + 1 if solver.njev == jacobians else 0
            if solver.status == "failed" or drift.has_diverged(solver.y):
                return
            yield solver


def _refuse_false_divergence(drift: Drift, state: Array) -> None:
    """Raise if a solution ends at this state because of numerical errors, or because the activation
    has no value there, and not because it has truly diverged."""
    eigenvalues = np.linalg.eigvalsh(drift.omega(state))
    if eigenvalues[0] < -_NEGATIVE_EIGENVALUE_TOLERANCE * eigenvalues[-1]:
        raise ValueError(
            "numerical errors took the ODE to overlaps that no weights have; lower the last time"
        )
    # The overlaps at which the solver failed lie a little beyond its last state.
    soundness.check_activations_finite(drift.model, 1.1 * drift.omega(state))


def _require_blow_up(problem: Problem, solver: Any) -> None:
    """Raise for a solver whose steps have shrunk to nothing, unless the state is blowing up."""
    _refuse_false_divergence(problem.drift, solver.y)
    growth = solver.y @ problem.psi(solver.t, solver.y)
    if not growth * solver.t > _BLOW_UP_RATE * (solver.y @ solver.y):
        raise problem.history.refusal("though the solution has not diverged")


def smooth_steps(problem: Problem, last: Point, stop: float | None) -> Iterator[Any]:
    """Yield SciPy's solver after each of its steps from the `last` point, up to the time that is
    needed. The steps end sooner at any `stop`, or where the solution diverges.

    A trial step may reach overlaps that no weights have, and give NaN. Only the explicit solver
    rejects such a step, so only it can say that the solution has diverged.
    """
    drift, interval = problem.drift, problem.interval
    if not np.isfinite(problem.psi(*last)).all():  # The solver would loop.
        _refuse_false_divergence(drift, last.y)
        if interval.begin + last.t:
            raise problem.history.refusal("where ψ is not finite")
        raise ValueError("ψ is not finite at the start: σ or a rate overflows at these overlaps")
    # An explicit step may pass the horizon, so that a longer solution begins with the same ones.
    end = interval.end - interval.begin if stop is None else stop
    needed = min(problem.needed, end)
    fastest_rate = FastestRate(drift)
    tolerances = {"rtol": problem.relative_tolerance, "atol": problem.absolute_tolerance}
    # The wiggles of explicit steps on a stiff ψ can pass for events, each of which starts the
    # solver afresh before it has seen the stiffness. Its slow pace then shows that.
    pace = problem.budget.pace
    is_stiff = problem.may_be_implicit and stop is None and _CRAWLING * pace < needed - last.t
    is_stiff = is_stiff and pace * fastest_rate(last.y, interval.begin + last.t) > _CRAWLING
    while last.t < needed:
        if is_stiff:
            for implicit in _implicit_steps(problem, last, needed):
                yield implicit
                last = Point(implicit.t, implicit.y.copy())
            if last.t >= needed:
                return
            is_stiff = False
        first_step = None if stop is None else stop - last.t
        solver = explicit_method(drift)(
            problem.psi, *last, end, first_step=first_step, **tolerances
        )
        while not is_stiff:
            solver.step()
            if solver.status == "failed":
                _require_blow_up(problem, solver)
                return
            yield solver
            if solver.t >= needed:
                return
            if drift.has_diverged(solver.y):
                _refuse_false_divergence(drift, solver.y)
                return
            if problem.may_be_implicit and problem.budget.steps % _STEPS_PER_STIFFNESS_CHECK == 0:
                rate = fastest_rate(solver.y, interval.begin + solver.t)
                is_stiff = _is_worth_implicit_steps(problem, solver, rate, needed)
        last = Point(solver.t, solver.y)
