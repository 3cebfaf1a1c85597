"""Refusing, before it starts, a call of the API that this machine could not finish.

Each `require_` function estimates one kind of work, and raises a `ValueError` if it would take too
much time or memory. A model has p students and k teachers, and ψ is the right side of its ODE.
"""

import numpy as np

from sgdlimit import machine
from sgdlimit.costs import durations, memory
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes, timing

_MAX_HOURS_PER_CALL = 500
_NEWTON_STEPS = 30  # About how many it takes to find one fixed point.
_OPTIMIZATION_TRIALS = 30  # About how many schedules a search for the best one tries.
_MAX_PREDICTED_ENTRIES = 1000  # The distinct entries of Q and M whose fluctuations are predicted.


def _require_resources(what: str, seconds: float, size: float) -> None:
    machine.require_memory(what, size)
    if seconds > 3600 * _MAX_HOURS_PER_CALL:
        raise ValueError(
            f"{what} would take about {seconds / 3600:.2g} hours, and the limit for one call is "
            f"{_MAX_HOURS_PER_CALL}"
        )


def require_odes(model: Model, start: starts.AnyStart, t: Array, ode: str, count: int = 1) -> None:
    """Refuse `count` solutions of an ODE at the times t, if they cost too much."""
    distinct = durations.distinct_students(model, start)
    if isinstance(start, Overlaps) and model.spectrum is None:  # Its symmetry may leave this few.
        distinct = min(distinct, 4 * len(np.unique(start.M, axis=0)))
    seconds = durations.solution_seconds(model, distinct, len(t), float(t[-1]), ode)
    result_bytes = 4 * 8 * len(t) * len(bands(model).shares) * model.p * (model.p + model.k)
    what = f"the ODE at p={model.p}, k={model.k} up to t={t[-1]:g}"
    _require_resources(what, count * seconds, count * result_bytes + starts.bytes_to_build(model))


def require_runs(case: Case, seeds: int) -> None:
    """Refuse so many runs of SGD that keep their states, if they cost too much."""
    size = 2 * seeds * memory.result_bytes(case, kept=True)
    size += starts.bytes_to_build(case.model) + case.backend.group * memory.state_bytes(case)
    what = f"simulating {case} with the engine {case.engine!r}"
    _require_resources(what, durations.run_seconds(case, seeds), size)


def require_prediction(model: Model, records: int, horizon: float) -> None:
    """Refuse a prediction of fluctuations that has too large a state, or takes over an hour."""
    if (entries := sizes.entry_count(model)) > _MAX_PREDICTED_ENTRIES:
        raise ValueError(
            f"fluctuations are predicted for at most {_MAX_PREDICTED_ENTRIES} distinct entries of "
            f"Q and M (p = 40 at k = 4) in all bands, and p = {model.p}, k = {model.k} has "
            f"{entries:,}"
        )
    if (hours := timing.prediction_seconds(model, records, horizon) / 3600) > 1:
        raise ValueError(
            f"predicting fluctuations at {records:,} times up to t = {horizon:g} would take about "
            f"{hours:.2g} hours, and the limit is one; use fewer times or a lower horizon"
        )


def require_optimization(
    model: Model, start: starts.AnyStart, horizon: float, pieces: int, tables: int
) -> None:
    """Refuse a search for the best `tables` of so many `pieces`, if it costs too much.

    Each trial takes a finite difference of ψ in every entry of the state and in every table, at
    each of the 7 stages of each of the solver's steps.
    """
    distinct = durations.distinct_students(model, start)
    entries = sizes.entry_count(model, distinct)
    steps = pieces + horizon * sizes.fastest_band_rate(model)
    differences = _OPTIMIZATION_TRIALS * steps * 7 * (entries + tables)
    seconds = differences * timing.drift_seconds(model, distinct, "full")
    what = f"optimizing {pieces} pieces at p={model.p}, k={model.k} up to t={horizon:g}"
    _require_resources(what, seconds, 8 * (pieces + 20) * entries**2 + starts.bytes_to_build(model))


def require_search(model: Model, guesses: int, values: int) -> None:
    """Refuse a search for fixed points from so many `guesses`, at so many `values` of a parameter,
    if it costs too much. Each step of Newton's method takes two ψ for each entry of the state."""
    entries = sizes.entry_count(model)
    step_seconds = 2 * entries * timing.drift_seconds(model, model.p, "full") + 1e-9 * entries**3
    seconds = _NEWTON_STEPS * step_seconds * (guesses * min(values, 5) + 10 * values)
    _require_resources(
        f"a search for fixed points at p={model.p}, k={model.k}", seconds, 80 * entries**2
    )
