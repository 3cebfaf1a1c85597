"""Solutions of dΩ̄/dt = ψ(Ω̄), with their errors."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import DIVERGED, Array, Arrays
from sgdlimit.theory import stepping
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import Report, part_of, unwatched
from sgdlimit.theory.risk import risk, rounding_error

# A rival is solved at this many times the tolerance.
_LOOSER = {"exact": 100, "bounded": 10, "sampled": 3, "rough": 3}


class States(NamedTuple):
    values: Array  # Over (time, entry). They are NaN once the solution has diverged.
    diverged_at: float  # Or NaN.


def states(drift: Drift, t: Array, looser: float = 1, report: Report = unwatched) -> States:
    """At each of the sorted times."""
    found = np.full((len(t), len(drift.start)), np.nan)
    done = int(np.searchsorted(t, 0, side="right"))
    found[:done] = drift.start
    if done == len(t):
        return States(found, np.nan)
    last = 0.0
    with np.errstate(all="ignore"):
        for solver in stepping.steps(drift, t[-1], looser * stepping.TOLERANCES[drift.accuracy]):
            last = solver.t
            reached = int(np.searchsorted(t, last, side="right"))
            if reached > done:
                found[done:reached] = solver.dense_output()(t[done:reached]).T
            done = reached
            report(np.log1p(last) / np.log1p(t[-1]))  # Steps grow about as the time does.
    bounded = np.abs(found).max(axis=1) < DIVERGED
    found[~bounded] = np.nan
    return States(found, np.nan if bounded[-1] else last)


def _largest(values: Array | float) -> float:
    """Times after a divergence do not count."""
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0.0))


def solve(
    model: Model,
    start: Overlaps,
    t: Array,
    ode: str = "full",
    threads: int = 1,
    report: Report = unwatched,
) -> Arrays:
    """Q, M, any a and the risk over time; `diverged_at`; `risk_error`; and `solver_error`.

    That covers all of them. It comes from the largest gap to the solutions of the drift's rivals,
    or else of the drift itself, at a looser tolerance.
    """
    drift = Drift(model, start, term_weights(model, ode), threads=threads)
    report(0.0)
    fine, diverged_at = states(drift, t, report=part_of(report, 0, 2))
    state = drift.entries.unpack(fine)
    risks = risk(model, start.P, state)

    rivals = drift.rivals() or [drift]
    margin = 1 if drift.accuracy == "exact" else sampling.MARGIN
    state_gap = risk_gap = 0.0
    for number, rival in enumerate(rivals):
        of_rival = part_of(part_of(report, 1, 2), number, len(rivals))
        other = states(rival, t, _LOOSER[drift.accuracy], of_rival).values
        other_risks = risk(model, start.P, drift.entries.unpack(other))
        state_gap = max(state_gap, _largest(other - fine))
        risk_gap = max(risk_gap, _largest(other_risks.value - risks.value))
    # The gaps can vanish by chance, as at a fixed point, so the solver's tolerance is added.
    tolerance = stepping.TOLERANCES[drift.accuracy] / 10 * min(t[-1], 1)
    state_error = margin * state_gap + tolerance * max(_largest(fine), 1)
    risk_error = margin * risk_gap + _largest(np.where(np.isnan(risks.value), 0, risks.error))
    risk_error += tolerance * max(_largest(risks.value), 1) + rounding_error(model, start.P, state)
    return state | {
        "risk": risks.value,
        "risk_error": np.asarray(risk_error),
        "solver_error": np.asarray(max(state_error, risk_error)),
        "diverged_at": np.asarray(diverged_at),
    }
