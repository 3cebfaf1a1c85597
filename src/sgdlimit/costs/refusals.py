"""Refusing, before it starts, a call of the API that this machine could not finish.

Each `require_` function estimates one kind of work, and raises a `ValueError` if it would take too
much time or memory. A model has p students and k teachers, and ψ is the right side of its ODE,
whose name is "full". An *entry* is one number of that ODE's state, such as an overlap in Q or M. A
*band* is a set of the input's coordinates that share one variance. The estimates are rough, and the
factors that have no name are allowances that are not derived.
"""

import numpy as np

from sgdlimit import machine
from sgdlimit.costs import durations, memory
from sgdlimit.kernels.lanes import FLOAT_BYTES
from sgdlimit.problem import starts
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes, timing

_MAX_HOURS_PER_CALL = 500
_NEWTON_STEPS = 30  # About how many it takes to find one fixed point.
_SEARCHED_VALUES = 5  # At most this many of a parameter's values are searched from every guess.
_OPTIMIZATION_TRIALS = 30  # About how many schedules a search for the best one tries.
_SOLVER_STAGES = 7  # The evaluations of ψ in one of that search's steps of the ODE.
_MAX_PREDICTED_ENTRIES = 1000  # The distinct entries of Q and M whose fluctuations are predicted.


def _require_resources(what: str, seconds: float, size: float) -> None:
    machine.require_memory(what, size)
    if seconds > 3600 * _MAX_HOURS_PER_CALL:
        raise ValueError(
            f"{what} would take about {seconds / 3600:.3g} hours, and the limit for one call is "
            f"{_MAX_HOURS_PER_CALL}"
        )


def require_odes(model: Model, start: starts.AnyStart, t: Array, ode: str, count: int = 1) -> None:
    """Check the cost of `count` solutions of an ODE at the times t."""
    distinct = durations.distinct_students(model, start)
    if isinstance(start, Overlaps) and model.spectrum is None:
        classes = len(np.unique(start.M, axis=0))  # Students with equal rows of M may be alike.
        distinct = min(distinct, durations.STUDENTS_PER_CLASS * classes)
    seconds = durations.solution_seconds(model, distinct, len(t), float(t[-1]), ode)
    overlaps = len(t) * len(bands(model).shares) * model.p * (model.p + model.k)
    result_bytes = 4 * FLOAT_BYTES * overlaps
    what = f"the ODE at p={model.p}, k={model.k} up to t={t[-1]:g}"
    _require_resources(what, count * seconds, count * result_bytes + starts.bytes_to_build(model))


def require_runs(case: Case, seeds: int) -> None:
    """Check the cost of so many runs of SGD that keep their states."""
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
            f"{hours:.3g} hours, and the limit is one; use fewer times or a lower horizon"
        )


def require_optimization(
    model: Model, start: starts.AnyStart, horizon: float, pieces: int, tables: int
) -> None:
    """Check the cost of a search for the best `tables` of so many `pieces`.

    A table is a value that changes with time, such as a schedule, and is constant in each piece.
    Each trial takes a finite difference of ψ in every entry of the state and in every table, at
    each stage of each of the solver's steps.
    """
    distinct = durations.distinct_students(model, start)
    entries = sizes.entry_count(model, distinct)
    steps = pieces + horizon * sizes.fastest_band_rate(model)
    differences = _OPTIMIZATION_TRIALS * steps * _SOLVER_STAGES * (entries + tables)
    seconds = differences * timing.drift_seconds(model, distinct, "full")
    what = f"optimizing {pieces} pieces at p={model.p}, k={model.k} up to t={horizon:g}"
    matrix_bytes = FLOAT_BYTES * entries**2
    _require_resources(what, seconds, (pieces + 20) * matrix_bytes + starts.bytes_to_build(model))


def require_search(model: Model, guesses: int, values: int) -> None:
    """Check the cost of a search for fixed points from `guesses` starts, at `values` values of a
    parameter. Each of Newton's steps takes two ψ for each entry, and solves a linear system."""
    entries = sizes.entry_count(model)
    step_seconds = 2 * entries * timing.drift_seconds(model, model.p, "full") + 1e-9 * entries**3
    # The points that the guesses lead to, perhaps 10, are then followed through all the values.
    solves = guesses * min(values, _SEARCHED_VALUES) + 10 * values
    what = f"a search for fixed points at p={model.p}, k={model.k}"
    _require_resources(what, _NEWTON_STEPS * step_seconds * solves, 10 * FLOAT_BYTES * entries**2)
