"""Refusing, before it starts, a call of the API that this machine could not finish."""

import numpy as np

from sgdlimit import machine
from sgdlimit.costs import durations, memory
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes, timing

_MOST_HOURS_A_CALL = 500
_NEWTON_STEPS = 30
_TRIALS = 30  # Of a usual search for the best schedule.
_MOST_PREDICTED_ENTRIES = 1000


def _require(what: str, time: float, size: float) -> None:
    machine.require_memory(what, size)
    if time > 3600 * _MOST_HOURS_A_CALL:
        raise ValueError(
            f"{what} would take about {time / 3600:.2g} hours, and the limit for one call is "
            f"{_MOST_HOURS_A_CALL}"
        )


def require_odes(model: Model, start: starts.AnyStart, t: Array, ode: str, count: int = 1) -> None:
    distinct = durations.distinct_students(model, start)
    if isinstance(start, Overlaps) and model.spectrum is None:  # Its symmetry may leave this few.
        distinct = min(distinct, 4 * len(np.unique(start.M, axis=0)))
    time = durations.solution_seconds(model, distinct, len(t), float(t[-1]), ode)
    results = 4 * 8 * len(t) * len(bands(model).shares) * model.p * (model.p + model.k)
    what = f"the ODE at p={model.p}, k={model.k} up to t={t[-1]:g}"
    _require(what, count * time, count * results + starts.bytes_to_build(model))


def require_runs(case: Case, seeds: int) -> None:
    size = 2 * seeds * memory.result_bytes(case, kept=True)
    size += starts.bytes_to_build(case.model) + case.backend.group * memory.state_bytes(case)
    what = f"simulating {case} with the engine {case.engine!r}"
    _require(what, durations.run_seconds(case, seeds), size)


def require_prediction(model: Model, records: int, horizon: float) -> None:
    if (n := sizes.entry_count(model)) > _MOST_PREDICTED_ENTRIES:
        raise ValueError(
            f"fluctuations are predicted for at most {_MOST_PREDICTED_ENTRIES} distinct entries of "
            f"Q and M (p = 40 at k = 4) in all bands, and p = {model.p}, k = {model.k} has {n:,}"
        )
    if (hours := timing.prediction_seconds(model, records, horizon) / 3600) > 1:
        raise ValueError(
            f"predicting fluctuations at {records:,} times up to t = {horizon:g} would take about "
            f"{hours:.2g} hours, and the limit is one; use fewer times or a lower horizon"
        )


def require_optimization(
    model: Model, start: starts.AnyStart, horizon: float, pieces: int, tables: int
) -> None:
    """Each trial takes a difference of ψ in every entry and table, at each stage of each step."""
    distinct = durations.distinct_students(model, start)
    entries = sizes.entry_count(model, distinct)
    steps = pieces + horizon * sizes.fastest_band_rate(model)
    differences = _TRIALS * steps * 7 * (entries + tables)
    time = differences * timing.drift_seconds(model, distinct, "full")
    what = f"optimizing {pieces} pieces at p={model.p}, k={model.k} up to t={horizon:g}"
    _require(what, time, 8 * (pieces + 20) * entries**2 + starts.bytes_to_build(model))


def require_search(model: Model, guesses: int, values: int) -> None:
    """For fixed points. Each step of Newton's method takes two ψ for each entry."""
    entries = sizes.entry_count(model)
    a_step = 2 * entries * timing.drift_seconds(model, model.p, "full") + 1e-9 * entries**3
    time = _NEWTON_STEPS * a_step * (guesses * min(values, 5) + 10 * values)
    _require(f"a search for fixed points at p={model.p}, k={model.k}", time, 80 * entries**2)
