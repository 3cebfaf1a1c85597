"""Solutions of the ODE dΩ/dt = ψ(Ω) for a model's overlaps Ω, with their measures and errors.

The errors come from solving again. Each further solve has a looser tolerance, and a *perturbed*
drift ψ. That samples other points, and is moved by the full size of each error that has a bound. An
exact ψ has no such error but its rounding. The gaps to those solutions then estimate the error.

A *measure* is a function of the state, such as the risk. Where the means of a step of SGD come from
closed forms or from averages of the activations, its ODE is solved directly. Any other step is
sampled, and `refinement.py` adds points until the solution is accurate enough.
"""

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
from sgdlimit.theory.drift.errors import perturbed_drifts
from sgdlimit.theory.drift.flows import drift_for_ode
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.averages.protocol import Bounded
from sgdlimit.theory.odes import CONTROLS
from sgdlimit.theory.progress import Report, ignore_progress, part_of
from sgdlimit.theory.sizes import fastest_band_rate
from sgdlimit.theory.solving import paths, refinement
from sgdlimit.theory.solving.trajectory import LOOSER, PathRecorder, States, states_along, states_at

_TIMING_ERRORS = 8  # A margin on the state's error from where ψ's abrupt changes were placed.
_ENTRIES_AT_ONCE = 2**22  # Whole matrices Q are unpacked for so many of their entries at a time.
# A control is an ODE that is wrong on purpose. Runs are about as far from it as the full ODE is, so
# an error of this share of that gap cannot show. The gap is found at a tolerance so much looser.
_CONTROL_ERROR_SHARE, _CONTROL_GAP_LOOSER = 0.01, 100


class Solution(NamedTuple):
    arrays: Arrays  # See `solve`.
    path: paths.Path | None  # There is one if it was asked for, and the last time is above 0.


class Wanted(NamedTuple):
    """The arguments `t`, `wanted_error` and `horizon` of one call of `solve`."""

    t: Array
    error: float | None = None
    horizon: float | None = None


def _largest(values: Array | float) -> float:
    """Return the largest size of a value. The NaNs at times after a divergence do not count."""
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0.0))


class _SampledOdes:
    """The ODEs of a model whose step is sampled, from one start and up to one horizon.

    Runs in each dimension d have the same ODEs, but may want them at other times and to other
    errors. This keeps the work that they can share.
    """

    def __init__(self, model: Model, start: Overlaps, horizon: float) -> None:
        self._model, self._start, self._horizon = model, start, horizon
        self._refinement = functools.cache(self._new_refinement)
        self._rough_solution = functools.cache(self._solve_roughly)

    def _new_refinement(self, ode: str) -> refinement.Refinement:
        return refinement.Refinement(drift_for_ode(self._model, self._start, ode), self._horizon)

    def _solve_roughly(self, ode: str) -> Arrays:
        """Return the blocks of a quick and inaccurate solution of this ODE, at a few times."""
        drift = drift_for_ode(self._model, self._start, ode).with_one_scramble()
        t = np.linspace(0, self._horizon, 9)
        return drift.entries.unpack(states_at(drift, t, looser=_CONTROL_GAP_LOOSER).values)

    def solution(self, ode: str, wanted_error: float | None, report: Report) -> refinement.Round:
        rounds = self._refinement(ode)
        if wanted_error and self._horizon and ode in CONTROLS:
            control, full = self._rough_solution(ode), self._rough_solution("full")
            gap = max(_largest(control[name] - full[name]) for name in OVERLAPS)
            wanted_error = max(wanted_error, _CONTROL_ERROR_SHARE * gap)
        return rounds.solution(wanted_error, report)


_LAST_USED = threading.local()  # A drift writes to arrays of its own, so threads cannot share one.


def _sampled_odes(model: Model, start: Overlaps, horizon: float) -> _SampledOdes:
    """Return the ODEs that this thread last used if they are for this problem, or else new ones."""
    arrays = band_overlaps.band_omegas(start), *starts.initial_variables(start, model).values()
    key = model, horizon, [array.tobytes() for array in arrays]
    if getattr(_LAST_USED, "key", None) != key:
        _LAST_USED.key, _LAST_USED.odes = key, _SampledOdes(model, start, horizon)
    odes: _SampledOdes = _LAST_USED.odes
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
    horizon: float | None = None,
) -> Solution:
    """Solve the ODE of this name at the sorted times `t`.

    The solution's `arrays` are:

    - Q, M, any variables and each measure, over time. They are infinite after a divergence. The
      `form` of the overlaps is "whole", "compact" as in `problem/state.py`, or "with_bands" for
      those of each band of the inputs' spectrum too.
    - `<measure>_error` for each measure, and `diverged_at`, which is NaN with no divergence.
    - `solver_error`, which covers the state, and the risk if that is the gap between two networks.
    - With variables, `<variable>_error` for each, and `overlap_error` for Q and M alone.

    A step that is sampled gets more points until its solution has the `wanted_error`, up to
    the `horizon`. That is the last time by default, and may be later.
    """
    report(0.0)
    drift = drift_for_ode(model, start, ode, threads)
    if not drift.is_sampled:
        recorder = PathRecorder(drift) if keeps_path else None
        states = states_at(drift, t, report=part_of(report, 0, 2), recorder=recorder)
        others = perturbed_drifts(drift) or [drift.changed(perturbation=1)]
        perturbed = []
        for number, other in enumerate(others):
            part = part_of(part_of(report, 1, 2), number, len(others))
            perturbed.append(states_at(other, t, LOOSER[drift.accuracy], part).values)
    else:
        odes = _sampled_odes(model, start, max(float(t[-1]), horizon or 0))
        solved = odes.solution(ode, wanted_error, report)
        drift = solved.drift
        recorder = PathRecorder(drift) if keeps_path else None
        states = states_along(solved.steps, drift, t, recorder=recorder)
        perturbed = [states_along(steps, drift, t).values for steps in solved.perturbed_steps()]
        report(1.0)
    arrays = _results(drift, start, t, states, perturbed, form)
    return Solution(arrays, recorder.path() if recorder else None)


def has_steps_for_any_horizon(drift: Drift) -> bool:
    """Return whether the solver's explicit steps do not depend on the horizon, so that one solve
    serves any times. That holds along an exact and smooth ψ."""
    return drift.accuracy == "exact" and not drift.reads_time and not drift.switches


def _solve_up_to_the_latest(
    drift: Drift, start: Overlaps, times: Sequence[Array], form: str, keeps_path: bool
) -> list[Solution] | None:
    """Return the solution at each set of times from one solve, or None if that may change a bit."""
    if not has_steps_for_any_horizon(drift):
        return None
    all_times = np.unique(np.concatenate(times))
    recorder = PathRecorder(drift) if keeps_path else None
    tight = states_at(drift, all_times, recorder=recorder)
    loose = states_at(drift.changed(perturbation=1), all_times, LOOSER["exact"])
    if not all(each.is_explicit and np.isfinite(each.values).all() for each in (tight, loose)):
        return None
    path = recorder.path() if recorder else None
    solutions = []
    for t in times:
        rows = np.searchsorted(all_times, t)
        states = States(tight.values[rows], diverged_at=np.nan)
        arrays = _results(drift, start, t, states, [loose.values[rows]], form)
        solutions.append(Solution(arrays, path.until(t[-1]) if path and t[-1] else None))
    return solutions


def solve_each(
    model: Model,
    start: Overlaps,
    wanted: Sequence[Wanted],
    ode: str = "full",
    threads: int = 1,
    report: Report = ignore_progress,
    form: str = "whole",
    keeps_path: bool = False,
) -> list[Solution]:
    """Return what `solve` gives for each of the `wanted`, bit for bit, with no work done twice.
    Those that have the same solution get the same arrays, and not copies."""
    drift = drift_for_ode(model, start, ode, threads) if len(wanted) > 1 else None
    # Only a sampled ODE depends on more than its times.
    keys = [(x.t.tobytes(), x[1:] if drift and drift.is_sampled else ()) for x in wanted]
    distinct = dict(zip(keys, wanted, strict=True))
    solutions = None
    if drift and len(distinct) > 1:
        times = [each.t for each in distinct.values()]
        solutions = _solve_up_to_the_latest(drift, start, times, form, keeps_path)
    if solutions is None:
        solutions = []
        for number, (t, error, horizon) in enumerate(distinct.values()):
            part = part_of(report, number, len(distinct))
            solved = solve(model, start, t, ode, threads, part, form, keeps_path, error, horizon)
            solutions.append(solved)
    by_key = dict(zip(distinct, solutions, strict=True))
    return [by_key[key] for key in keys]


class _Comparison(NamedTuple):
    """A solution's measures, and the largest values over time of all that its errors come from.
    The dictionaries are by the name of a measure, or of a block of the state such as Q."""

    measures: dict[str, list[Bounded]]  # The values and their bounds, for each chunk of times.
    sizes: dict[str, float]  # Each block's largest entry, or its unit if that is larger.
    gaps: dict[str, list[float]]  # Each block's and measure's gap to each perturbed solution.
    jumps: dict[str, float]  # How far a measure differs on the two sides of a jump of ψ.
    rounding: float  # The rounding error of the risk.


def _compare(
    drift: Drift, start: Overlaps, t: Array, states: States, perturbed: Sequence[Array]
) -> _Comparison:
    """Measure a solution, and compare it with the states of the perturbed solves."""
    model, entries = drift.model, drift.entries
    P = risk.teacher_overlaps(model, start)
    alpha = drift.alpha_at(t)
    more_points = refinement.point_count_for_measures(drift, len(t))

    def measure(
        flat: Array, chunk: slice, point_count: int = risk.DEFAULT_POINT_COUNT
    ) -> dict[str, Bounded]:
        bands = entries.unpack_bands(flat[chunk]) if measures_need_bands(model) else {}
        return risk.measures(
            model, P, entries.unpack(flat[chunk]) | bands, alpha[chunk], point_count
        )

    measures: dict[str, list[Bounded]] = {name: [] for name in measure_names(model)}
    sizes = dict.fromkeys(OVERLAPS, 1.0) | entries.variable_units
    rounding = 0.0
    gaps = {name: [0.0] * len(perturbed) for name in (*measures, *sizes)}
    jumps = dict.fromkeys(measures, 0.0)
    at_once = max(_ENTRIES_AT_ONCE // model.p**2, 1)
    for chunk in (slice(first, first + at_once) for first in range(0, len(t), at_once)):
        # Gaps are between measures from the same default points, whose own error then cancels.
        baseline = measure(states.values, chunk)
        blocks = entries.unpack(states.values[chunk])
        sizes = {name: max(size, _largest(blocks[name])) for name, size in sizes.items()}
        rounding = max(rounding, risk.rounding_error(model, P, blocks, alpha[chunk]))
        best = measure(states.values, chunk, more_points) if more_points else baseline
        for name, values in best.items():
            measures[name].append(values)
        # Where ψ points at its jump from both sides, the ODE stays on it, but a run is beside it.
        for side in () if states.sides is None else states.sides:
            for name, beside in measure(side, chunk).items():
                jumps[name] = max(jumps[name], _largest(beside.value - baseline[name].value))
        for number, other in enumerate(perturbed):
            other_blocks = entries.unpack(other[chunk])
            differences = {name: other_blocks[name] - blocks[name] for name in sizes}
            for name, values in measure(other, chunk).items():
                differences[name] = values.value - baseline[name].value
            for name, difference in differences.items():
                gaps[name][number] = max(gaps[name][number], _largest(difference))
    return _Comparison(measures, sizes, gaps, jumps, rounding)


def _results(
    drift: Drift, start: Overlaps, t: Array, states: States, perturbed: Sequence[Array], form: str
) -> Arrays:
    """Return the arrays that `solve` describes."""
    model, entries, error_from = drift.model, drift.entries, drift.averager.error_from
    measures, sizes, gaps, jumps, rounding = _compare(drift, start, t, states, perturbed)
    # The gaps can vanish by chance, as at a fixed point, so the solver's absolute tolerance is
    # added, for each band. It counts for less if the solution has had little time to move.
    tolerance = TOLERANCES[drift.accuracy] / 10 * min(t[-1] * fastest_band_rate(model), 1)
    tolerance = tolerance * len(entries.band_scales) + _TIMING_ERRORS * states.timing_error

    def error_of(*blocks: str) -> float:
        largest_gaps = np.max([gaps[name] for name in blocks], axis=0).tolist()
        return error_from(largest_gaps) + tolerance * max(sizes[name] for name in blocks)

    flat = states.values
    results = entries.compact(entries.totals(flat)) if form == "compact" else entries.unpack(flat)
    if form == "with_bands":
        results |= entries.unpack_bands(flat)
    for name, chunks in measures.items():
        values, bounds = map(np.concatenate, zip(*chunks, strict=True))
        error = error_from(gaps[name]) + _largest(np.where(np.isnan(values), 0, bounds))
        error = error + tolerance * max(_largest(values), 1) + rounding + jumps[name]
        results |= {name: values, f"{name}_error": np.asarray(error)}
    for name, values in results.items():
        if values.ndim and name != "kind":  # That array numbers the classes of like students.
            values[np.isnan(values)] = np.inf  # Unlike NaN, infinity is not left out of a mean.
    solver_error = error_of(*sizes)
    if recognition.has_network_risk(model):
        solver_error = max(solver_error, float(results["risk_error"]))
    if entries.variable_units:
        results |= {f"{name}_error": np.asarray(error_of(name)) for name in entries.variable_units}
        results["overlap_error"] = np.asarray(error_of(*OVERLAPS))
    return results | {
        "solver_error": np.asarray(solver_error),
        "diverged_at": np.asarray(states.diverged_at),
    }
