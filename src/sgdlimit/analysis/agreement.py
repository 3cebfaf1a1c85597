"""Whether runs from other code stray from the ODE as the theory predicts.

Two things are tested. The runs' mean error must be the predicted one, which catches too much noise
or too little. And the mean of n runs must be √n times nearer to the ODE than one run is, which
catches a small fault in the drift. Each variable is tested by itself, in its own units.
"""

import math
from typing import Any

import numpy as np

from sgdlimit.problem.state import Array

_TOLERANCE = 0.1  # Of the ratio, for what finite steps add.
_STANDARD_ERRORS = 4
_UNLIKELY = 1e-3


def variable_misfit(
    deviations: Array, spreads: Array, without_noise: float, most_runs: float
) -> float:
    """A variable's distance from its ODE, over the most that true runs would have.

    `deviations` and their predicted standard deviations, `spreads`, are over (run, record, entry).
    The runs' mean and their root mean square are both tested, at every record and entry. A variable
    may have no noise, so each test also allows the distance `without_noise`.
    """
    from scipy.special import chdtri, ndtri

    if not np.isfinite(deviations).all():
        return math.inf
    count, chance = len(deviations), _UNLIKELY / deviations[0].size
    # Noise outlasts its prediction where a variable comes to slide along a jump.
    spread = np.maximum.accumulate(np.sqrt((spreads**2).mean(axis=0))) * (1 + _TOLERANCE)
    most_mean = -ndtri(chance / 2) * spread / math.sqrt(min(count, max(most_runs, 1)))
    most_size = math.sqrt(chdtri(count, chance) / count) * spread
    measured = np.array([np.abs(deviations.mean(axis=0)), np.sqrt((deviations**2).mean(axis=0))])
    allowed = np.array([most_mean, most_size]) + without_noise
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(measured > 0, measured / allowed, 0).max())


def judged(deviations: Array, predicted: Array, most_runs: float) -> dict[str, Any]:
    """`deviations` from the ODE are over (run, every entry at every record). `predicted` has a
    sample of the error's law for each run, or one for all.

    Finite steps shift the mean by an amount of order δt, which the theory leaves out. So that it
    does not show, the mean counts as that of at most `most_runs`.
    """
    count, expected = len(deviations), predicted.mean()
    ratio = np.abs(deviations).max(axis=1).mean() / expected
    standard_error = math.sqrt(predicted.var(axis=1).mean() / count) / expected
    of_the_mean = np.abs(deviations.mean(axis=0)).max() * math.sqrt(min(count, max(most_runs, 1)))
    p_value = (predicted >= of_the_mean).mean()
    has_its_size = abs(ratio - 1) <= _TOLERANCE + _STANDARD_ERRORS * standard_error
    return {
        "error_predicted": predicted.mean(axis=1) * np.ones(count),
        "error_ratio": ratio,
        "error_ratio_se": standard_error,
        "bias_p_value": p_value,
        "agrees": bool(has_its_size and p_value >= _UNLIKELY),
    }
