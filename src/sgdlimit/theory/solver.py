"""Solutions of dΩ̄/dt = ψ(Ω̄)."""

from typing import NamedTuple

import numpy as np
from scipy.integrate import DOP853

from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import DIVERGED, Array, Arrays
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.risk import risk


class States(NamedTuple):
    values: Array  # Over (time, entry). They are NaN once the solution has diverged.
    diverged_at: float  # Or NaN.


def tolerance(drift: Drift) -> float:
    """With quadrature, the solver need only stay below the rule's own error."""
    return 1e-12 if drift.exact else 1e-7


def states(drift: Drift, t: Array, looser: float = 1) -> States:
    """At each of the sorted times."""
    found = np.full((len(t), len(drift.start)), np.nan)
    done = int(np.searchsorted(t, 0, side="right"))
    found[:done] = drift.start
    rtol = looser * tolerance(drift)
    # A trial step may leave the semidefinite cone. It then gives NaN, and the solver rejects it.
    with np.errstate(all="ignore"):
        if done < len(t) and not np.isfinite(drift(drift.start)).all():  # The solver would loop.
            raise ValueError(
                "ψ is not finite at the start: σ or a rate overflows at these overlaps"
            )
        solver = DOP853(lambda _, y: drift(y), 0, drift.start, t[-1], rtol=rtol, atol=rtol / 10)
        while done < len(t) and np.abs(solver.y).max() < DIVERGED:
            solver.step()
            if solver.status == "failed":  # Its steps shrank to nothing, as before a pole.
                break
            reached = int(np.searchsorted(t, solver.t, side="right"))
            if reached > done:
                found[done:reached] = solver.dense_output()(t[done:reached]).T
            done = reached
    bounded = np.abs(found).max(axis=1) < DIVERGED
    found[~bounded] = np.nan
    return States(found, np.nan if bounded[-1] else solver.t)


def rivals(model: Model, start: Overlaps, ode: str) -> list[Drift]:
    """The drift from independent, smaller rules. Its largest gap to them overstates its error."""
    return [Drift(model, start, ode, rule=rule) for rule in (1, 2, 3)]


def solve(model: Model, start: Overlaps, t: Array, ode: str = "full", threads: int = 1) -> Arrays:
    """Q, M, any a and the risk over time; `diverged_at`; and `solver_error`.

    That is the largest gap to a solution at a hundred times the tolerance, or with quadrature to
    those of the `rivals`, so it overstates the error of the solution that is returned.
    """
    drift = Drift(model, start, ode, threads=threads)
    fine, diverged_at = states(drift, t)
    if drift.exact:
        others = [states(drift, t, looser=100).values]
    else:
        others = [states(rival, t).values for rival in rivals(model, start, ode)]
    state = drift.entries.unpack(fine)
    return state | {
        "risk": risk(model, start.P, state),
        "solver_error": np.fmax.reduce(np.abs(fine - others), axis=None, initial=0.0),
        "diverged_at": np.asarray(diverged_at),
    }
