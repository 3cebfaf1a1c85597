"""The mean errors that the theory predicts at the simulated sizes, with no SGD.

How far a variable may be from its ODE with no noise at all, in the variable's own units.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.theory import time_scales


class Predicted(NamedTuple):
    value: float
    numerical: float  # The half-width of its own error.


def error_constant(
    result: Result, prediction: str = "prediction", dt: float | None = None
) -> Predicted:
    """The mean error over √δt, by default at the case's own δt. Its own error is from sampling
    paths, and from the quadrature."""
    value = float(result.predicted("running_error_mean", prediction)[-1])
    value -= result.predicted_shortfall(dt or result.case.dt, prediction)
    of_paths = result.predicted("error_se", prediction) / result.predicted("error_mean", prediction)
    of_quadrature = result.predicted("std_relative_error", prediction)
    return Predicted(value, value * math.hypot(1.96 * of_paths, of_quadrature))


def error_exponent(
    predicting: Sequence[Result],
    dt: Sequence[float],
    *x: Sequence[float],
    groups: Sequence[Hashable] | None = None,
) -> Predicted:
    """What `bootstrap.exponent` should find in the mean errors of some cases.

    Each of those has its step in `dt`, and has its constant predicted in `predicting`.
    """
    sources = list(dict.fromkeys(result.case for result in predicting))
    rows = []
    for result, step in zip(predicting, dt, strict=True):
        value, numerical = error_constant(result, dt=step)
        # The fit is linear, so fitting each source's error alone gives its part of the fit's.
        errors = [numerical / value if source is result.case else 0 for source in sources]
        rows.append(np.array([np.log(value * math.sqrt(step)), *errors]))
    found, *moves = bootstrap.slope(rows, *map(np.log, x), groups=groups)
    return Predicted(float(found), math.hypot(*moves))


_FEWEST_STEPS = 8
_MOST_TIME_SCALES = 32  # A variable that grew for longer than this would have diverged.


def rounding_allowance(case: Case, ode_values: Array) -> float:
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


def noiseless_allowance(case: Case, name: str, ode_values: Array, stated_error: float) -> float:
    """The sum of the ODE's own error, of rounding, and of a few steps."""
    return stated_error + rounding_allowance(case, ode_values) + few_steps(case, name, ode_values)


def variable_allowance(result: Result, name: str) -> float:
    """`without_noise` for one variable of a study's case."""
    return noiseless_allowance(result.case, name, result.ode(name), result.stated_error(name))
