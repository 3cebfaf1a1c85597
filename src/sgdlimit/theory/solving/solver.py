"""Solutions of dΩ̄/dt = ψ(Ω̄), with their errors."""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem import starts
from sgdlimit.problem.language.equations import measure_names
from sgdlimit.problem.model import Model, measures_need_bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import OVERLAPS, Array, Arrays
from sgdlimit.theory.drift import flows
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.odes import CONTROLS
from sgdlimit.theory.progress import Report, ignore_progress, part_of
from sgdlimit.theory.sizes import fastest_band_rate
from sgdlimit.theory.solving import paths, refinement
from sgdlimit.theory.solving.trajectory import LOOSER, PathRecorder, States, states_along, states_at

_ROUNDINGS = 8  # The solver may miss the end of a stretch by so many roundings of its time.
_ENTRIES_AT_ONCE = 2**22
# Runs are about as far from a control as the full ODE is, so an error this small cannot show.
_SHARE_OF_A_CONTROLS_GAP = 0.01
_ROUGHLY = 100  # The factor on the solver's tolerance when that gap is found.


class Solution(NamedTuple):
    arrays: Arrays
    path: paths.Path | None  # If it was asked for, and the last time is above 0.


def _largest(values: Array | float) -> float:
    """Times after a divergence do not count."""
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0.0))


class _SampledOdes:
    """The ODEs of a model whose step is sampled, from one start and up to one horizon. Cases that
    differ only in d have the same ones, and want other errors."""

    def __init__(self, model: Model, start: Overlaps, horizon: float) -> None:
        self._model, self._start, self._horizon = model, start, horizon
        self._refinement = functools.cache(self._new_refinement)
        self._overlaps = functools.cache(self._solved)

    def _new_refinement(self, ode: str) -> refinement.Refinement:
        return refinement.Refinement(
            flows.drift_for_ode(self._model, self._start, ode), self._horizon
        )

    def _solved(self, ode: str) -> Arrays:
        """Return a quick and rough solution of this ODE at a few times."""
        drift = flows.drift_for_ode(self._model, self._start, ode).with_one_set()
        t = np.linspace(0, self._horizon, 9)
        return drift.entries.unpack(states_at(drift, t, _ROUGHLY).values)

    def solution(self, ode: str, wanted_error: float | None, report: Report) -> refinement.Round:
        of_ode = self._refinement(ode)
        if wanted_error and self._horizon and ode in CONTROLS:
            own, full = self._overlaps(ode), self._overlaps("full")
            gap = max(_largest(own[name] - full[name]) for name in OVERLAPS)
            wanted_error = max(wanted_error, _SHARE_OF_A_CONTROLS_GAP * gap)
        return of_ode.solution(wanted_error, report)


_LAST = threading.local()  # A drift writes to arrays of its own, so threads cannot share one.


def _sampled_odes(model: Model, start: Overlaps, horizon: float) -> _SampledOdes:
    """Return the ones that this thread last used, if they are for the same problem."""
    arrays = band_overlaps.band_omegas(start), *starts.initial_variables(start, model).values()
    key = model, horizon, [each.tobytes() for each in arrays]
    if getattr(_LAST, "key", None) != key:
        _LAST.key, _LAST.odes = key, _SampledOdes(model, start, horizon)
    odes: _SampledOdes = _LAST.odes
    return odes


def solve(
    model: Model,
    start: Overlaps,
    t: Array,
    ode: str = "full",
    threads: int = 1,
    report: Report = ignore_progress,
    form: str = "whole",
    keeps_path: bool = False,
    wanted_error: float | None = None,
) -> Solution:
    """Q, M, any variables and each measure over time; each measure's error; `diverged_at`;
    `solver_error`. With variables, each has its own error too, and `overlap_error` is Q's and M's.

    `solver_error` covers the state, and the risk between two networks. It comes from the largest
    gap to the solutions of the drift's replicates, or else of the drift itself, at a looser
    tolerance.
    The `form` of the overlaps is "whole", "compact", or "with_bands" for each band's too. A step
    that is sampled gets more points until it has the `wanted_error`, as `refinement.py` describes.
    """
    report(0.0)
    if recognition.has_factored_step(model):
        drift = flows.drift_for_ode(model, start, ode, threads)
        recorder = PathRecorder(drift) if keeps_path else None
        fine = states_at(drift, t, report=part_of(report, 0, 2), recorder=recorder)
        replicates, others = drift.replicates() or [drift], []
        for number, replicate in enumerate(replicates):
            of_replicate = part_of(part_of(report, 1, 2), number, len(replicates))
            others.append(states_at(replicate, t, LOOSER[drift.accuracy], of_replicate).values)
    else:
        solved = _sampled_odes(model, start, float(t[-1])).solution(ode, wanted_error, report)
        drift, recorder = solved.drift, PathRecorder(solved.drift) if keeps_path else None
        fine = states_along(solved.steps, drift, t, recorder=recorder)
        others = [states_along(steps, drift, t).values for steps in solved.replicates_steps()]
        report(1.0)
    return Solution(
        _judged(drift, start, t, fine, others, form), recorder.path() if recorder else None
    )


def solve_each(
    model: Model,
    start: Overlaps,
    times: Sequence[Array],
    ode: str,
    form: str,
    keeps_path: bool,
    wanted_errors: Sequence[float],
) -> list[Solution]:
    """What `solve` gives for each set of times, bit for bit. Where it can, it solves only once."""
    drift = flows.drift_for_ode(model, start, ode)
    if len(times) > 1 and drift.accuracy == "exact" and not (drift.reads_time or drift.switches):
        every = np.unique(np.concatenate(times))
        recorder = PathRecorder(drift) if keeps_path else None
        both = fine, rough = (
            states_at(drift, every, recorder=recorder),
            states_at(drift, every, LOOSER["exact"]),
        )
        if all(each.is_explicit and np.isfinite(each.values).all() for each in both):
            found, path = [], recorder.path() if recorder else None
            for t in times:
                rows = np.searchsorted(every, t)
                own = States(fine.values[rows], np.nan)
                arrays = _judged(drift, start, t, own, [rough.values[rows]], form)
                found.append(Solution(arrays, path.until(t[-1]) if path and t[-1] else None))
            return found
    return [
        solve(model, start, t, ode, form=form, keeps_path=keeps_path, wanted_error=wanted)
        for t, wanted in zip(times, wanted_errors, strict=True)
    ]


def _judged(
    drift: Drift,
    start: Overlaps,
    t: Array,
    solution: States,
    of_replicates: Sequence[Array],
    form: str,
) -> Arrays:
    model, entries, fine = drift.model, drift.entries, solution.values
    P, alpha = risk.teacher_overlaps(model, start), drift.alpha_at(t)
    count = refinement.points_for_measures(drift, len(t))

    def measured(
        flat: Array, some: slice, count: int = risk.DEFAULT_POINT_COUNT
    ) -> dict[str, Bounded]:
        of_bands = entries.unpack_bands(flat[some]) if measures_need_bands(model) else {}
        return risk.measures(model, P, entries.unpack(flat[some]) | of_bands, alpha[some], count)

    pieces: dict[str, list[Bounded]] = {name: [] for name in measure_names(model)}
    sizes, rounding = dict.fromkeys(OVERLAPS, 1.0) | entries.variable_units, 0.0
    gaps = {name: [0.0] * len(of_replicates) for name in (*pieces, *sizes)}
    jumps = dict.fromkeys(pieces, 0.0)
    at_once = max(_ENTRIES_AT_ONCE // model.p**2, 1)
    for some in (slice(first, first + at_once) for first in range(0, len(t), at_once)):
        state, usual = entries.unpack(fine[some]), measured(fine, some)
        sizes = {name: max(size, _largest(state[name])) for name, size in sizes.items()}
        rounding = max(rounding, risk.rounding_error(model, P, state, alpha[some]))
        for name, found in (measured(fine, some, count) if count else usual).items():
            pieces[name].append(found)
        # A run that slides is on either side of its jump, where a measure may have other values.
        for side in () if solution.sides is None else solution.sides:
            for name, there in measured(side, some).items():
                jumps[name] = max(jumps[name], _largest(there.value - usual[name].value))
        for number, replicate in enumerate(of_replicates):
            other = entries.unpack(replicate[some])
            new = {
                x: _largest(y.value - usual[x].value) for x, y in measured(replicate, some).items()
            }
            new |= {name: _largest(other[name] - state[name]) for name in sizes}
            for name, gap in new.items():
                gaps[name][number] = max(gaps[name][number], gap)

    # The gaps can vanish by chance, as at a fixed point, so the solver's tolerance is added.
    tolerance = TOLERANCES[drift.accuracy] / 10 * min(t[-1] * fastest_band_rate(model), 1)
    tolerance = tolerance * len(entries.band_scales) + _ROUNDINGS * solution.rounding

    def error_of(*blocks: str) -> float:
        largest_gaps = np.max([gaps[name] for name in blocks], axis=0).tolist()
        return drift.means.error_from(largest_gaps) + tolerance * max(sizes[x] for x in blocks)

    solver_error = error_of(*sizes)
    results = entries.compact(entries.totals(fine)) if form == "compact" else entries.unpack(fine)
    if form == "with_bands":
        results |= entries.unpack_bands(fine)
    for name, each in pieces.items():
        values, bounds = map(np.concatenate, zip(*each, strict=True))
        error = drift.means.error_from(gaps[name]) + _largest(np.where(np.isnan(values), 0, bounds))
        results[name] = values
        results[f"{name}_error"] = np.asarray(
            error + tolerance * max(_largest(values), 1) + rounding + jumps[name]
        )
    for name, values in results.items():
        if values.ndim and name != "kind":  # Unlike NaN, infinity is not left out of a mean.
            values[np.isnan(values)] = np.inf
    if recognition.has_network_risk(model):
        solver_error = max(solver_error, float(results["risk_error"]))
    if variables := list(entries.variable_units):
        results |= {f"{name}_error": np.asarray(error_of(name)) for name in variables}
        results["overlap_error"] = np.asarray(error_of(*OVERLAPS))
    return results | {
        "solver_error": np.asarray(solver_error),
        "diverged_at": np.asarray(solution.diverged_at),
    }
