"""The steps of an ODE's solver. They are explicit, until the problem turns out to be stiff.

It is *stiff* once the steps are short only because a mode that has died away would otherwise blow
up. That is so on any long plateau or floor. An implicit method has no such limit, but needs Dψ.

The solver starts afresh in each stretch of a schedule, with its clock at 0. So it never steps over
a jump or a pulse, and its steps can be as short after a late jump as after an early one.
"""

import bisect
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import BDF, DOP853, LSODA, RK45

from sgdlimit.problem import validation
from sgdlimit.problem.schedules import Stretch, functions_of_time
from sgdlimit.problem.state import DIVERGED, Array
from sgdlimit.theory.drift import Drift

# The solver need only stay below the error of ψ itself.
TOLERANCES = {"exact": 1e-12, "bounded": 1e-9, "sampled": 1e-7, "rough": 1e-5}
_STEPS_A_CHECK = 8
_STIFF = 1.5  # A step times Dψ's largest eigenvalue. DOP853 is unstable past 6.
_MOST_DENSE_ENTRIES = 2500
_OUTSIDE_THE_CONE = 1e-3
_MOVED = 3e-2  # Dψ is found again once the state has moved by this share of its largest entry.
_STEPS_TO_A_STALL = 100
_LONG = 1e5
_LOOSEST = 1e-7
_SUDDEN = 1e6  # A state that would double this often in the time so far is about to blow up.
_ONE_LSODA = threading.RLock()  # Before SciPy 1.17, it can solve only one problem at a time.


class _Point(NamedTuple):
    t: float
    y: Array


class Step(NamedTuple):
    """A step that the solver has just taken. It is valid until the solver takes the next."""

    stretch: Stretch
    solver: Any

    @property
    def end(self) -> float:
        return float(self.stretch.begin + self.solver.t)

    def count_reached(self, t: Array) -> int:
        """How many of the sorted times it has reached. They are compared in the solver's own
        clock, so that rounding cannot leave it just short of one."""
        return bisect.bisect_right(t, self.solver.t, key=lambda time: time - self.stretch.begin)

    @property
    def is_explicit(self) -> bool:
        return isinstance(self.solver, DOP853 | RK45)

    def states(self, t: Array) -> Array:
        """The solution at times inside the step, over (time, entry)."""
        return np.asarray(self.solver.dense_output()(t - self.stretch.begin).T)


def explicit_method(drift: Drift) -> Any:
    """DOP853's large weights of both signs would magnify the small jumps of a rough ψ."""
    return RK45 if drift.accuracy == "rough" else DOP853


def in_stretch(drift: Drift, stretch: Stretch) -> Callable[[float, Array], Array]:
    """ψ as SciPy's solvers take it, by the time since the stretch began."""
    return lambda since, state: drift(state, stretch.inside(stretch.begin + since))


def rounding_of_time(drift: Drift, stretch: Stretch, state: Array) -> float:
    """The error in a state that comes of the schedule's times being rounded. At a late and narrow
    pulse it is above the usual tolerance, which the solver's steps would then shrink to meet."""
    if not functions_of_time(drift.model):
        return 0.0
    first, last = (drift(state, stretch.inside(t)) for t in stretch)
    return float(np.nan_to_num(np.abs(last - first).max(), posinf=0) * np.spacing(stretch.end))


class FastestRate:
    """The size of Dψ's largest eigenvalue, by a power iteration that goes on from call to call."""

    def __init__(self, drift: Drift) -> None:
        self._drift = drift
        self._direction = np.cos(np.arange(len(drift.start))) * drift.is_free

    def __call__(self, state: Array, t: float) -> float:
        psi, step = self._drift(state, t), 1e-6 * max(np.abs(state).max(), 1e-3)
        for _ in range(2):
            moved = state + step * self._direction / (np.linalg.norm(self._direction) or 1)
            self._direction = np.nan_to_num(self._drift(moved, t) - psi) / step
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


def _implicit_steps(
    drift: Drift, stretch: Stretch, last: _Point, horizon: float, tolerance: float
) -> Iterator[Any]:
    """Implicit steps for the next while, and only while all goes well.

    Their order is lower, so they need a tighter tolerance for the same error. But ψ's rounding adds
    up along a continuum of fixed points, and a tolerance below that would keep the steps short.

    LSODA decides for itself whether to use Dψ. Near a fixed point its errors can be too small for
    it to see the stiffness, and it then repeats one short step for good. So it is ended once it has
    long done without Dψ, which its stiff method asks for at least every 20 steps. SciPy's BDF,
    which is slower but always uses Dψ, then goes on.
    """
    end = min(max(100 * last.t, _LONG), horizon)
    tolerance *= np.clip(end / _LONG, 1, max(_LOOSEST / tolerance, 1)) / 10
    options: dict[str, Any] = {"rtol": tolerance, "atol": tolerance / 10}
    if len(drift.start) > _MOST_DENSE_ENTRIES:  # Decay's diagonal stands for Dψ.
        options |= {"jac": lambda *_: -drift.decay_rates()[None], "lband": 0, "uband": 0}
    elif drift.accuracy == "exact" and not drift.reads_time:
        options["jac"] = _ReusedJacobian(drift)
    psi = in_stretch(drift, stretch)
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
            if solver.status == "failed" or not np.abs(solver.y).max() < DIVERGED:
                return
            yield solver


def _explain(drift: Drift, state: Array) -> None:
    """Raise if a solution that ends at this state has not truly diverged."""
    eigenvalues = np.linalg.eigvalsh(drift.omega(state))
    if eigenvalues[0] < -_OUTSIDE_THE_CONE * eigenvalues[-1]:
        raise ValueError(
            "numerical errors took the ODE to overlaps that no weights have; lower the last time"
        )
    validation.check_norms(drift.model, 1.1 * drift.omega(state))


def _explain_failure(drift: Drift, stretch: Stretch, solver: Any) -> None:
    """The solver's steps have shrunk to nothing. Raise unless that is because the state is blowing
    up."""
    _explain(drift, solver.y)
    growth = solver.y @ in_stretch(drift, stretch)(solver.t, solver.y)
    if not growth * solver.t > _SUDDEN * (solver.y @ solver.y):
        raise ValueError(
            f"the ODE's solver cannot get past t = {stretch.begin + solver.t:.6g}, though the "
            "solution has not diverged: ψ changes too abruptly there, or has no value"
        )


def _steps_in(
    drift: Drift, stretch: Stretch, first: Array, horizon: float, tolerance: float
) -> Iterator[Any]:
    """SciPy's solver after each of its steps. Its times count from the stretch's beginning.

    A trial step may leave the semidefinite cone, and give NaN. Only the explicit solver rejects
    such a step, so only it can say that the solution has diverged.
    """
    psi = in_stretch(drift, stretch)
    if not np.isfinite(psi(0, first)).all():  # The solver would loop.
        _explain(drift, first)
        where = f"t = {stretch.begin:g}" if stretch.begin else "the start"
        raise ValueError(f"ψ is not finite at {where}: σ or a rate overflows at these overlaps")
    # A replicate's looser tolerance stays looser, so that the stated error covers this.
    tolerance *= max(rounding_of_time(drift, stretch, first) / TOLERANCES[drift.accuracy], 1)
    # The last step may pass the horizon, so that a longer solution begins with the same steps.
    length, needed = stretch.end - stretch.begin, min(stretch.end, horizon) - stretch.begin
    last, fastest_rate = _Point(0, first), FastestRate(drift)
    while last.t < needed:
        solver = explicit_method(drift)(
            psi, last.t, last.y, length, rtol=tolerance, atol=tolerance / 10
        )
        for count in itertools.count(1):
            solver.step()
            if solver.status == "failed":
                _explain_failure(drift, stretch, solver)
                return
            yield solver
            if solver.t >= needed:
                return
            if np.abs(solver.y).max() >= DIVERGED:
                _explain(drift, solver.y)
                return
            if count % _STEPS_A_CHECK == 0:
                rate = fastest_rate(solver.y, stretch.begin + solver.t)
                if _is_worth_implicit_steps(drift, solver, rate, needed):
                    break
        last = _Point(solver.t, solver.y)
        for implicit in _implicit_steps(drift, stretch, last, needed, tolerance):
            yield implicit
            last = _Point(implicit.t, implicit.y.copy())


def steps(drift: Drift, horizon: float, tolerance: float) -> Iterator[Step]:
    """The solver's steps up to the horizon. They end sooner only if the solution diverges."""
    state = drift.start
    for stretch in drift.stretches(horizon):
        is_through = False
        for solver in _steps_in(drift, stretch, state, horizon, tolerance):
            yield Step(stretch, solver)
            state, is_through = solver.y.copy(), solver.t >= stretch.end - stretch.begin
        if not is_through or np.abs(state).max() >= DIVERGED:
            return
