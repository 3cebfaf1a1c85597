"""How far a variable may be from its ODE with no noise at all, in the variable's own units."""

import numpy as np

from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory import time_scales

_FEWEST_STEPS = 8
_MOST_TIME_SCALES = 32  # A variable that grew for longer than this would have diverged.


def rounding(case: Case, ode_values: Array) -> float:
    """The most that rounding each step can add up to."""
    return float(np.finfo(float).eps * case.steps[-1] * np.abs(ode_values).max())


def few_steps(case: Case, name: str, ode_values: Array) -> float:
    """How far a few steps move a variable, whose ODE has these values over (record, …).

    That covers the terms of order δt: chatter along a jump, a jump that falls between two steps,
    and the error of Euler's method, which gains about a step for each time scale and each swing.
    """
    model, horizon = case.model, case.time[-1]
    moves = np.abs(np.diff(ode_values.reshape(len(ode_values), -1), axis=0))
    between_records = moves / np.diff(case.steps).clip(1)[:, None]
    probed = time_scales.change_size(model, horizon, name) / case.d
    one_step = max(between_records.max(initial=0), probed)
    swings = moves.sum(axis=0).max() / (np.ptp(ode_values, axis=0).max() or 1)
    scales_passed = min(time_scales.speed(model, horizon) * horizon, _MOST_TIME_SCALES)
    return float((_FEWEST_STEPS + scales_passed + 2 * swings) * one_step)


def without_noise(case: Case, name: str, ode_values: Array, stated_error: float) -> float:
    """The sum of the ODE's own error, of rounding, and of a few steps."""
    return stated_error + rounding(case, ode_values) + few_steps(case, name, ode_values)


def in_result(result: Result, name: str) -> float:
    """`without_noise` for one variable of a study's case."""
    return without_noise(result.case, name, result.ode(name), result.stated_error(name))
