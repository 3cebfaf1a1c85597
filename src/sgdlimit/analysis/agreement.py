"""Whether runs from other code stray from the ODE as the theory predicts.

Two things are tested. The runs' mean error must be the predicted one, which catches too much noise
or too little. And the mean of n runs must be √n times nearer to the ODE than one run is, which
catches a small fault in the drift.
"""

import math
from typing import Any

import numpy as np

from sgdlimit.problem.state import Array

_TOLERANCE = 0.1  # Of the ratio, for what finite steps add.
_STANDARD_ERRORS = 4
_UNLIKELY = 1e-3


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
