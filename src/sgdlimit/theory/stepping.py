"""The steps of an ODE's solver. They are explicit, until the problem turns out to be stiff.

It is *stiff* once the steps are short only because a mode that has died away would otherwise blow
up. That is so on any long plateau or floor. An implicit method has no such limit, but needs Dψ.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.integrate import BDF, DOP853

from sgdlimit.problem import soundness
from sgdlimit.problem.state import DIVERGED, Array
from sgdlimit.theory.drift import Drift

# The solver need only stay below the error of ψ itself.
TOLERANCES = {"exact": 1e-12, "bounded": 1e-9, "sampled": 1e-7, "rough": 1e-5}
_STEPS_A_CHECK = 8
_STIFF = 1.5  # A step times Dψ's largest eigenvalue. DOP853 is unstable past 6.
_MOST_DENSE_ENTRIES = 2500


class _FastestRate:
    """The size of Dψ's largest eigenvalue, by a power iteration that goes on from call to call."""

    def __init__(self, drift: Drift) -> None:
        self._drift = drift
        self._direction = np.cos(np.arange(len(drift.start)))

    def __call__(self, state: Array) -> float:
        psi, step = self._drift(state), 1e-6 * max(np.abs(state).max(), 1e-3)
        for _ in range(2):
            moved = state + step * self._direction / (np.linalg.norm(self._direction) or 1)
            self._direction = np.nan_to_num(self._drift(moved) - psi) / step
        return float(np.linalg.norm(self._direction))


def _implicit(drift: Drift, explicit: Any, rate: float, tolerance: float) -> Any | None:
    """A solver to go on with, if that would cost less."""
    entries = len(drift.start)
    steps_left = (explicit.t_bound - explicit.t) / explicit.step_size
    if explicit.step_size * rate < _STIFF or steps_left < 50:
        return None
    # Its order is lower, so it needs a tighter tolerance for the same error.
    options: dict[str, Any] = {"rtol": tolerance / 10, "atol": tolerance / 100}
    if drift.decay_rates().max() > rate / 4 and entries > _MOST_DENSE_ENTRIES:
        options["jac"] = sparse.diags_array(-drift.decay_rates(), format="csc")
    elif entries > _MOST_DENSE_ENTRIES or steps_left < entries:
        return None
    return BDF(lambda _, state: drift(state), explicit.t, explicit.y, explicit.t_bound, **options)


def _explain(drift: Drift, state: Array) -> None:
    """Raise if it is σ that is not finite near this state."""
    soundness.check_norms(drift.model, 1.1 * drift.omega(state))


def steps(drift: Drift, horizon: float, tolerance: float) -> Iterator[Any]:
    """SciPy's solver after each of its steps, up to the horizon or until the solution diverges.

    A trial step may leave the semidefinite cone. It then gives NaN, and the solver rejects it.
    """
    if not np.isfinite(drift(drift.start)).all():  # The solver would loop.
        _explain(drift, drift.start)
        raise ValueError("ψ is not finite at the start: σ or a rate overflows at these overlaps")
    options = {"rtol": tolerance, "atol": tolerance / 10}
    solver = DOP853(lambda _, state: drift(state), 0, drift.start, horizon, **options)
    fastest_rate, count = _FastestRate(drift), 0
    while solver.status == "running" and np.abs(solver.y).max() < DIVERGED:
        solver.step()
        if solver.status == "failed":  # Its steps shrank to nothing, as before a pole.
            _explain(drift, solver.y)
            return
        yield solver
        count += 1
        if count % _STEPS_A_CHECK == 0 and isinstance(solver, DOP853):
            solver = _implicit(drift, solver, fastest_rate(solver.y), tolerance) or solver
