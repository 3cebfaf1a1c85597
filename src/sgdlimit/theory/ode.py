"""Solutions of dΩ̄/dt = ψ(Ω̄)."""

import numpy as np
from scipy.integrate import DOP853

from sgdlimit.model import DIVERGED, Array, Model
from sgdlimit.starts import Overlaps
from sgdlimit.theory.drift import Drift, risk

TOLERANCE = 1e-12


def states(drift: Drift, t: Array, tolerance: float = TOLERANCE) -> Array:
    """The state at each of the sorted times. It is NaN from where the solution diverges."""
    found = np.full((len(t), len(drift.start)), np.nan)
    done = int(np.searchsorted(t, 0, side="right"))
    found[:done] = drift.start
    # A trial step may leave the semidefinite cone. It then gives NaN, and the solver rejects it.
    with np.errstate(all="ignore"):
        solver = DOP853(
            lambda _, y: drift(y), 0, drift.start, t[-1], rtol=tolerance, atol=tolerance / 10
        )
        while done < len(t):
            solver.step()
            if solver.status == "failed":
                break
            reached = int(np.searchsorted(t, solver.t, side="right"))
            if reached > done:
                found[done:reached] = solver.dense_output()(t[done:reached]).T
            done = reached
            if not np.abs(solver.y).max() < DIVERGED:
                break
    found[~(np.abs(found).max(axis=1) < DIVERGED)] = np.nan
    return found


def solve(
    model: Model, start: Overlaps, t: Array, ode: str = "full", threads: int = 1
) -> dict[str, Array]:
    """Q, M and the risk over time, and `solver_error`.

    That is the largest gap to a solution at a hundred times the tolerance, so it overstates the
    error of the solution that is returned.
    """
    drift = Drift(model, start.Q, start.M, start.P, ode, threads)
    fine, coarse = states(drift, t), states(drift, t, 100 * TOLERANCE)
    Q, M = drift.unpack(fine)
    return {
        "Q": Q,
        "M": M,
        "risk": risk(model, Q, M, start.P),
        "solver_error": np.fmax.reduce(np.abs(fine - coarse), axis=None, initial=0.0),
    }
