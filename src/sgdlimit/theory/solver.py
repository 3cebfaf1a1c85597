"""Solutions of dΩ̄/dt = ψ(Ω̄), with their errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.equations import measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import DIVERGED, Array, Arrays
from sgdlimit.theory import flows, paths, recognition, stepping
from sgdlimit.theory.averages import sampling
from sgdlimit.theory.averages.protocol import Bounded
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.progress import Report, part_of, unwatched
from sgdlimit.theory.risk import measures, rounding_error
from sgdlimit.theory.sizes import fastest_band

# A replicate is solved at this many times the tolerance.
_LOOSER = {"exact": 100, "bounded": 10, "sampled": 3, "rough": 3}
_ROUNDINGS = 8  # The solver may miss the end of a stretch by so many roundings of its time.
_PIECES_A_RATE = 8
_ENTRIES_AT_ONCE = 2**22


class States(NamedTuple):
    values: Array  # Over (time, entry). They are NaN once the solution has diverged.
    diverged_at: float  # It is NaN if the solution has not diverged.
    is_explicit: bool = True  # If so, a shorter solution takes the same steps.
    rounding: float = 0.0  # The error from the rounding of a schedule's times.


class Solution(NamedTuple):
    arrays: Arrays
    path: paths.Path | None  # If it was asked for, and the last time is above 0.


class PathRecorder:
    """It is shown each of the solver's steps."""

    def __init__(self, drift: Drift) -> None:
        self._entries, self._fastest_rate = drift.entries, stepping.FastestRate(drift)
        self._pieces: list[tuple[float, float, Array, float, float]] = []
        self._rate, self._stretch = 0.0, (np.nan, np.nan)

    def add(self, step: stepping.Step) -> None:
        solver, is_new_stretch = step.solver, step.stretch != self._stretch
        if is_new_stretch or len(self._pieces) % _PIECES_A_RATE == 0:
            rates = [
                self._fastest_rate(solver.y, step.stretch.inside(step.end))
                for _ in range(1 + is_new_stretch)
            ]
            self._rate, self._stretch = max(rates), step.stretch
        length = solver.t - solver.t_old
        states = solver.dense_output()(solver.t_old + length * (paths.NODES + 1) / 2).T
        overlaps = self._entries.totals(states)[:, : self._entries.in_a_band]
        begin = step.stretch.begin
        self._pieces.append(
            (begin + solver.t_old, length, paths.FROM_NODES @ overlaps, self._rate, begin)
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
    """The solution at each of the sorted times."""
    found = np.full((len(t), len(drift.start)), np.nan)
    done = int(np.searchsorted(t, 0, side="right"))
    found[:done] = drift.start
    if done == len(t):
        return States(found, np.nan)
    last, is_explicit, rounding = 0.0, True, {}
    with np.errstate(all="ignore"):
        for step in stepping.steps(drift, t[-1], looser * stepping.TOLERANCES[drift.accuracy]):
            last = min(step.end, t[-1])
            is_explicit &= step.is_explicit
            if recorder:
                recorder.add(step)
            if step.stretch not in rounding:
                rounding[step.stretch] = stepping.rounding_of_time(
                    drift, step.stretch, step.solver.y
                )
            if (reached := step.count_reached(t)) > done:
                found[done:reached] = step.states(t[done:reached])
                done = reached
            report(np.log1p(last) / np.log1p(t[-1]))  # Steps grow about as the time does.
    if len(lost := np.flatnonzero(np.isnan(found[:done]).any(axis=1))):
        raise ValueError(f"the ODE's solver finds no value at t = {t[lost[0]]:g}")
    bounded = np.logical_and.accumulate(np.abs(found).max(axis=1) < DIVERGED)
    found[~bounded] = np.nan
    return States(found, np.nan if bounded[-1] else last, is_explicit, sum(rounding.values()))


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
    form: str = "whole",
    keeps_path: bool = False,
) -> Solution:
    """Q, M, any variables and each measure over time; each measure's error; `diverged_at`;
    `solver_error`.

    That covers the state, and the risk between two networks. It comes from the largest gap to the
    solutions of the drift's replicates, or else of the drift itself, at a looser tolerance.
    The `form` of the overlaps is "whole", "compact", or "with_bands" for each band's too.
    """
    drift = flows.for_ode(model, start, ode, threads)
    report(0.0)
    recorder = PathRecorder(drift) if keeps_path else None
    fine = states(drift, t, report=part_of(report, 0, 2), recorder=recorder)
    replicates, others = drift.replicates() or [drift], []
    for number, replicate in enumerate(replicates):
        of_replicate = part_of(part_of(report, 1, 2), number, len(replicates))
        others.append(states(replicate, t, _LOOSER[drift.accuracy], of_replicate).values)
    return Solution(
        _judged(drift, start, t, fine, others, form), recorder.path() if recorder else None
    )


def solve_each(
    model: Model, start: Overlaps, times: Sequence[Array], ode: str, form: str, keeps_path: bool
) -> list[Solution]:
    """What `solve` gives for each set of times, bit for bit. Where it can, it solves only once."""
    drift = flows.for_ode(model, start, ode)
    if len(times) > 1 and drift.accuracy == "exact" and not drift.is_scheduled:
        every = np.unique(np.concatenate(times))
        recorder = PathRecorder(drift) if keeps_path else None
        both = fine, rough = (
            states(drift, every, recorder=recorder),
            states(drift, every, _LOOSER["exact"]),
        )
        if all(each.is_explicit and np.isfinite(each.values).all() for each in both):
            found, path = [], recorder.path() if recorder else None
            for t in times:
                rows = np.searchsorted(every, t)
                own = States(fine.values[rows], np.nan)
                arrays = _judged(drift, start, t, own, [rough.values[rows]], form)
                found.append(Solution(arrays, path.until(t[-1]) if path and t[-1] else None))
            return found
    return [solve(model, start, t, ode, form=form, keeps_path=keeps_path) for t in times]


def _judged(
    drift: Drift,
    start: Overlaps,
    t: Array,
    solution: States,
    of_replicates: Sequence[Array],
    form: str,
) -> Arrays:
    model, entries, fine = drift.model, drift.entries, solution.values
    margin = 1 if drift.accuracy == "exact" else sampling.MARGIN
    pieces: dict[str, list[Bounded]] = {name: [] for name in measure_names(model)}
    state_gap, size, rounding, gaps = 0.0, 1.0, 0.0, dict.fromkeys(pieces, 0.0)
    at_once = max(_ENTRIES_AT_ONCE // model.p**2, 1)
    for some in (slice(first, first + at_once) for first in range(0, len(t), at_once)):
        state = entries.unpack(fine[some])
        size = max(size, *map(_largest, state.values()))
        rounding = max(rounding, rounding_error(model, start.P, state))
        for name, found in measures(model, start.P, state).items():
            pieces[name].append(found)
        for replicate in of_replicates:
            other = entries.unpack(replicate[some])
            state_gap = max(state_gap, *(_largest(other[x] - state[x]) for x in state))
            for name, found in measures(model, start.P, other).items():
                gaps[name] = max(gaps[name], _largest(found.value - pieces[name][-1].value))

    # The gaps can vanish by chance, as at a fixed point, so the solver's tolerance is added.
    tolerance = stepping.TOLERANCES[drift.accuracy] / 10 * min(t[-1] * fastest_band(model), 1)
    tolerance = tolerance * len(entries.units) + _ROUNDINGS * solution.rounding
    solver_error = margin * state_gap + tolerance * size
    results = entries.compact(entries.totals(fine)) if form == "compact" else entries.unpack(fine)
    if form == "with_bands":
        results |= entries.unpack_bands(fine)
    for name, each in pieces.items():
        values, bounds = map(np.concatenate, zip(*each, strict=True))
        error = margin * gaps[name] + _largest(np.where(np.isnan(values), 0, bounds))
        results[name] = values
        results[f"{name}_error"] = np.asarray(
            error + tolerance * max(_largest(values), 1) + rounding
        )
    for name, values in results.items():
        if values.ndim and name != "kind":  # Unlike NaN, infinity is not left out of a mean.
            values[np.isnan(values)] = np.inf
    if recognition.has_network_risk(model):
        solver_error = max(solver_error, float(results["risk_error"]))
    return results | {
        "solver_error": np.asarray(solver_error),
        "diverged_at": np.asarray(solution.diverged_at),
    }
