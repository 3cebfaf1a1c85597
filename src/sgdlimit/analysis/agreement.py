"""Whether runs from other code stray from the ODE as the theory predicts.

Two things are tested. The runs' mean error must be the predicted one, which catches too much noise
or too little. And the mean of n runs must be √n times nearer to the ODE than one run is, which
catches a small fault in the drift. Each variable is tested by itself, in its own units.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.state import OVERLAPS, Array, Arrays

_TOLERANCE = 0.1  # Of the ratio, for what finite steps add.
_STANDARD_ERRORS = 4
_UNLIKELY = 1e-3
_TRUE_RUNS_A_RUN = 8  # A mean of true runs counts as exact beside one of this many times fewer.


class Expected(NamedTuple):
    """What true runs would be like. Arrays have a first axis for the starts, if those differ."""

    means: Arrays  # Of Q, M and each variable that changes, over (record, …).
    errors: Array  # A sample of the largest gap from the means of Q and M, over (start, draw).
    spreads: Arrays  # Each variable's standard deviations.
    allowances: dict[str, float]  # How far each variable may be from its mean with no noise.
    # The means have a small error of their own, such as the shift of order δt that finite steps
    # bring. So that it does not show, the runs' mean counts as that of at most so many.
    most_runs: float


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


def overlap_gaps(states: Arrays, means: Arrays) -> Array:
    """Return the gaps of Q and M from these means, over (run, every entry at every record)."""
    gaps = np.concatenate([states[name] - means[name] for name in OVERLAPS], axis=-1)
    return gaps.reshape(len(gaps), -1)


def expected_from_runs(states: Arrays, allowances: dict[str, float]) -> Expected:
    """Return what these true runs lead one to expect. Each is over (start, run, record, …)."""
    starts, runs = states["Q"].shape[:2]
    with np.errstate(invalid="ignore"):
        means = {name: values.mean(axis=1) for name, values in states.items()}
        gaps = [np.abs(states[x] - means[x][:, None]).reshape(starts, runs, -1) for x in OVERLAPS]
        spreads = {name: states[name].std(axis=1, ddof=1) for name in allowances}
    errors = np.concatenate(gaps, axis=2).max(axis=2)
    return Expected(means, errors, spreads, allowances, starts * runs / _TRUE_RUNS_A_RUN)


def judged(states: Arrays, expected: Expected) -> dict[str, Any]:
    """Return `agrees`, and the numbers that decide it, for states over (run, record, …)."""
    with np.errstate(invalid="ignore"):
        deviations, errors = overlap_gaps(states, expected.means), expected.errors
        count, mean_error = len(deviations), errors.mean()
        ratio = np.abs(deviations).max(axis=1).mean() / mean_error
        standard_error = math.sqrt(errors.var(axis=1).mean() / count) / mean_error
        counted_runs = min(count, max(expected.most_runs, 1))
        bias = np.abs(deviations.mean(axis=0)).max() * math.sqrt(counted_runs)
        misfits = {}
        for name, allowance in expected.allowances.items():
            gaps = states[name] - expected.means[name]
            spreads = np.broadcast_to(expected.spreads[name], gaps.shape)
            gaps, spreads = (each.reshape(*gaps.shape[:2], -1) for each in (gaps, spreads))
            misfits[f"{name}_misfit"] = variable_misfit(
                gaps, spreads, allowance, expected.most_runs
            )
    p_value = (errors >= bias).mean()
    has_its_size = abs(ratio - 1) <= _TOLERANCE + _STANDARD_ERRORS * standard_error
    variables_fit = all(misfit <= 1 for misfit in misfits.values())
    return misfits | {
        "error_predicted": errors.mean(axis=1) * np.ones(count),
        "error_ratio": ratio,
        "error_ratio_se": standard_error,
        "bias_p_value": p_value,
        "agrees": bool(has_its_size and p_value >= _UNLIKELY and variables_fit),
    }
