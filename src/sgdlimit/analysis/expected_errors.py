"""How far runs should be from their ODE at the simulated sizes, from the theory and with no SGD.

A run's *error* is its largest distance from the ODE. With δt for the time of one step, the mean
error in the overlaps is about C·√δt. The first half of this file gives the predicted constant C,
and the exponents that follow from it.

A variable, such as a trained bias, may have no noise, and is even then not exactly on its ODE. The
second half gives that distance, which is called its *allowance*, in the variable's own units.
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

_MIN_ALLOWED_STEPS = 8  # An allowance covers at least the distance of this many steps.
_MAX_TIME_SCALES = 32  # A variable that grew for more time scales than this would have diverged.


class Predicted(NamedTuple):
    """A number that the theory predicts."""

    value: float
    numerical: float  # The half-width of its own numerical error.


def error_constant(
    result: Result, prediction: str = "prediction", dt: float | None = None
) -> Predicted:
    """Return the predicted mean error over √δt, at `dt` or else at the case's own δt.

    `prediction` names a group of the result. The numerical error comes from sampling the
    prediction's paths, and from its quadrature.
    """
    value = float(result.predicted("running_error_mean", prediction)[-1])
    value -= result.predicted_shortfall(dt or result.case.dt, prediction)
    standard_error = result.predicted("error_se", prediction)
    sampling_share = standard_error / result.predicted("error_mean", prediction)
    quadrature_share = result.predicted("std_relative_error", prediction)
    return Predicted(value, value * math.hypot(1.96 * sampling_share, quadrature_share))


def error_exponent(
    predicting: Sequence[Result],
    dt: Sequence[float],
    *x: Sequence[float],
    groups: Sequence[Hashable] | None = None,
) -> Predicted:
    """Return the exponent of x[0] that `bootstrap.exponent` should find in some cases' mean errors.

    Each case has its δt in `dt`, and in `predicting` a result that holds the prediction of its
    constant. Cases that differ only in d may share that result, and then share its error too.
    """
    sources = list(dict.fromkeys(result.case for result in predicting))
    rows = []
    for result, case_dt in zip(predicting, dt, strict=True):
        constant, numerical = error_constant(result, dt=case_dt)
        # The fit is linear, so fitting each source's error alone gives its part of the fit's error.
        errors = [numerical / constant if source is result.case else 0 for source in sources]
        rows.append(np.array([np.log(constant * math.sqrt(case_dt)), *errors]))
    exponent, *error_parts = bootstrap.slope(rows, *map(np.log, x), groups=groups)
    return Predicted(float(exponent), math.hypot(*error_parts))


def rounding_allowance(case: Case, ode_values: Array) -> float:
    """Return the most that rounding at every step can move a variable with these ODE values."""
    return float(np.finfo(float).eps * case.steps[-1] * np.abs(ode_values).max())


def _step_allowance(case: Case, name: str, ode_values: Array) -> float:
    """Return how far a few steps move a variable, whose ODE has these values over (record, …).

    That covers the terms of order δt: chatter along a jump in its rate, a jump that falls between
    two steps, and the error of Euler's method. The last grows by about one step for each of the
    model's time scales that passes, and by two for each swing of the variable across its range.
    """
    model, horizon = case.model, case.time[-1]
    moves = np.abs(np.diff(ode_values.reshape(len(ode_values), -1), axis=0))
    mean_steps = moves / np.diff(case.steps).clip(1)[:, None]
    probed_step = time_scales.change_size(model, horizon, name) / case.d
    one_step = max(mean_steps.max(initial=0), probed_step)
    swings = moves.sum(axis=0).max() / (np.ptp(ode_values, axis=0).max() or 1)
    scales_passed = min(time_scales.speed(model, horizon) * horizon, _MAX_TIME_SCALES)
    return float((_MIN_ALLOWED_STEPS + scales_passed + 2 * swings) * one_step)


def noiseless_allowance(case: Case, name: str, ode_values: Array, stated_error: float) -> float:
    """Return a variable's allowance: its ODE's stated error, plus rounding, plus a few steps."""
    rounding = rounding_allowance(case, ode_values)
    return stated_error + rounding + _step_allowance(case, name, ode_values)


def variable_allowance(result: Result, name: str) -> float:
    """Return the allowance of one variable in a study's case."""
    return noiseless_allowance(result.case, name, result.ode(name), result.stated_error(name))
