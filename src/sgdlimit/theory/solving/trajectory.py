"""The states that a drift leads to at given times, and its path between them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.drift import TOLERANCES, Drift
from sgdlimit.theory.progress import Report, unwatched
from sgdlimit.theory.solving import methods, paths, sliding, stepping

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
        self._fastest_rate = methods.FastestRate(drift)
        self._pieces: list[tuple[float, float, Array, float, float]] = []
        self._rate, self._changed_at = 0.0, np.nan

    def add(self, step: stepping.Step) -> None:
        solver, has_changed = step.solver, step.changed_at != self._changed_at
        if step.drift is not self._drift:
            self._drift, self._fastest_rate = step.drift, methods.FastestRate(step.drift)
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


def states(
    drift: Drift,
    t: Array,
    looser: float = 1,
    report: Report = unwatched,
    recorder: PathRecorder | None = None,
) -> States:
    """Solve the ODE, and return its state at each of the sorted times."""
    steps = stepping.steps(drift, t[-1], looser * TOLERANCES[drift.accuracy])
    return states_along(steps, drift, t, report, recorder)


def states_along(
    steps: Iterable[stepping.Step],
    drift: Drift,
    t: Array,
    report: Report = unwatched,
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
