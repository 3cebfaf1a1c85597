"""Solutions of dΩ̄/dt = ψ(Ω̄), with their errors."""

from typing import NamedTuple

import numpy as np

from sgdlimit.problem import algorithm
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import DIVERGED, Array, Arrays
from sgdlimit.theory import stepping
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.effort import fastest_band
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import Report, part_of, unwatched
from sgdlimit.theory.risk import measures, rounding_error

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
            last = min(solver.t, t[-1])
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
    keeps_bands: bool = False,
) -> Arrays:
    """Q, M, any a and each measure over time; each measure's error; `diverged_at`; `solver_error`.

    That covers Q, M and a, and the risk between two networks. It comes from the largest gap to the
    solutions of the drift's rivals, or else of the drift itself, at a looser tolerance.
    """
    drift = Drift(model, start, term_weights(model, ode), threads=threads)
    entries = drift.entries
    report(0.0)
    fine, diverged_at = states(drift, t, report=part_of(report, 0, 2))
    state = entries.unpack(fine)
    measured = measures(model, start.P, state)

    rivals = drift.rivals() or [drift]
    margin = 1 if drift.accuracy == "exact" else sampling.MARGIN
    state_gap, gaps = 0.0, dict.fromkeys(measured, 0.0)
    for number, rival in enumerate(rivals):
        of_rival = part_of(part_of(report, 1, 2), number, len(rivals))
        other = states(rival, t, _LOOSER[drift.accuracy], of_rival).values
        state_gap = max(state_gap, _largest(entries.totals(other - fine)))
        for name, found in measures(model, start.P, entries.unpack(other)).items():
            gaps[name] = max(gaps[name], _largest(found.value - measured[name].value))

    # The gaps can vanish by chance, as at a fixed point, so the solver's tolerance is added.
    tolerance = stepping.TOLERANCES[drift.accuracy] / 10 * min(t[-1] * fastest_band(model), 1)
    tolerance *= len(entries.units)
    solver_error = margin * state_gap + tolerance * max(_largest(entries.totals(fine)), 1)
    rounding = rounding_error(model, start.P, state)
    results = state | (entries.unpack_bands(fine) if keeps_bands else {})
    for name, (values, bounds) in measured.items():
        error = margin * gaps[name] + _largest(np.where(np.isnan(values), 0, bounds))
        results[name] = values
        results[f"{name}_error"] = np.asarray(
            error + tolerance * max(_largest(values), 1) + rounding
        )
    if algorithm.of(model).has_network_risk:
        solver_error = max(solver_error, float(results["risk_error"]))
    return results | {
        "solver_error": np.asarray(solver_error),
        "diverged_at": np.asarray(diverged_at),
    }
