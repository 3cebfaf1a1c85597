"""The mean errors that the theory predicts at the simulated sizes, with no SGD."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result


class Predicted(NamedTuple):
    value: float
    numerical: float  # The half-width of its own error.


def constant(result: Result, prediction: str = "prediction", dt: float | None = None) -> Predicted:
    """The mean error over √δt, by default at the case's own δt. Its own error is from sampling
    paths, and from the quadrature."""
    value = float(result.predicted("running_error_mean", prediction)[-1])
    value -= result.predicted_shortfall(dt or result.case.dt, prediction)
    of_paths = result.predicted("error_se", prediction) / result.predicted("error_mean", prediction)
    of_quadrature = result.predicted("std_relative_error", prediction)
    return Predicted(value, value * math.hypot(1.96 * of_paths, of_quadrature))


def exponent(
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
        value, numerical = constant(result, dt=step)
        # The fit is linear, so fitting each source's error alone gives its part of the fit's.
        errors = [numerical / value if source is result.case else 0 for source in sources]
        rows.append(np.array([np.log(value * math.sqrt(step)), *errors]))
    found, *moves = bootstrap.slope(rows, *map(np.log, x), groups=groups)
    return Predicted(float(found), math.hypot(*moves))
