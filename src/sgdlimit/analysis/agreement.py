"""Testing whether runs of SGD from other code stray from the ODE just as true runs would.

This gives `agrees` in `sl.compare(runs=…)`. A run's *error* is its largest distance from the ODE,
in any entry of the overlaps Q and M at any recorded time. Two things are tested. The runs' mean
error must be the predicted one, which catches too much noise or too little. And the mean of n runs
must be √n times nearer to the ODE than one run is, which catches a small fault in the drift.

Each variable, such as a trained bias, is tested by itself and in its own units.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.state import OVERLAPS, Array, Arrays

_SIZE_TOLERANCE = 0.1  # Finite steps may change the size of the noise by this share.
_MAX_STANDARD_ERRORS = 4  # The mean error may be off by this many, beyond that tolerance.
_FALSE_ALARM_RATE = 1e-3  # For the test of bias, and for each of a variable's two tests.
_TRUE_RUNS_PER_RUN = 8  # A mean of true runs counts as exact beside one of this many times fewer.


class Expected(NamedTuple):
    """What true runs would be like. With one start, only `errors` needs an axis for it."""

    means: Arrays  # Those of Q, M and each variable that changes, over (start, record, …).
    errors: Array  # A sample of the largest gap from the means of Q and M, over (start, draw).
    spreads: Arrays  # Each variable's standard deviations.
    allowances: dict[str, float]  # How far each variable may be from its mean with no noise.
    # The means have a small error of their own, such as the shift that finite steps bring. So that
    # it does not fail right code, the mean of the tested runs counts as that of at most this many.
    max_runs: float


def variable_misfit(deviations: Array, spreads: Array, allowance: float, max_runs: float) -> float:
    """Return a variable's distance from its ODE, over the most that true runs would have.

    `deviations` and their predicted standard deviations, `spreads`, are over (run, record, entry).
    At every record and entry, the runs' mean is held against a normal quantile and their root mean
    square against one of χ², with Bonferroni's correction. A variable may have no noise, so each
    limit is raised by `allowance`.
    """
    from scipy.special import chdtri, ndtri

    if not np.isfinite(deviations).all():
        return math.inf
    count = len(deviations)
    chance = _FALSE_ALARM_RATE / deviations[0].size
    # Noise outlasts its prediction where a variable comes to slide along a jump in its rate, so
    # each record takes the largest spread so far.
    spread = np.maximum.accumulate(np.sqrt((spreads**2).mean(axis=0))) * (1 + _SIZE_TOLERANCE)
    max_mean = -ndtri(chance / 2) * spread / math.sqrt(min(count, max(max_runs, 1)))
    max_rms = math.sqrt(chdtri(count, chance) / count) * spread
    measured = np.array([np.abs(deviations.mean(axis=0)), np.sqrt((deviations**2).mean(axis=0))])
    allowed = np.array([max_mean, max_rms]) + allowance
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.where(measured > 0, measured / allowed, 0).max())


def overlap_gaps(states: Arrays, means: Arrays) -> Array:
    """Return the gaps of Q and M from these means, over (run, every entry at every record)."""
    gaps = np.concatenate([states[name] - means[name] for name in OVERLAPS], axis=-1)
    return gaps.reshape(len(gaps), -1)


def expected_from_runs(states: Arrays, allowances: dict[str, float]) -> Expected:
    """Return what to expect, from true runs whose states are over (start, run, record, …)."""
    start_count, run_count = states["Q"].shape[:2]
    with np.errstate(invalid="ignore"):
        means = {name: values.mean(axis=1) for name, values in states.items()}
        gaps = overlap_gaps(states, {name: means[name][:, None] for name in OVERLAPS})
        spreads = {name: states[name].std(axis=1, ddof=1) for name in allowances}
    errors = np.abs(gaps).reshape(start_count, run_count, -1).max(axis=2)
    max_runs = start_count * run_count / _TRUE_RUNS_PER_RUN
    return Expected(means, errors, spreads, allowances, max_runs)


def judge_runs(states: Arrays, expected: Expected) -> dict[str, Any]:
    """Return `agrees`, and the numbers that decide it, for states over (run, record, …)."""
    with np.errstate(invalid="ignore"):
        deviations = overlap_gaps(states, expected.means)
        count = len(deviations)
        true_errors = expected.errors
        true_mean_error = true_errors.mean()
        ratio = np.abs(deviations).max(axis=1).mean() / true_mean_error
        standard_error = math.sqrt(true_errors.var(axis=1).mean() / count) / true_mean_error
        # With Gaussian deviations, √n times the mean of n true runs has the law of one true run.
        counted_runs = min(count, max(expected.max_runs, 1))
        scaled_bias = np.abs(deviations.mean(axis=0)).max() * math.sqrt(counted_runs)
        misfits = {}
        for name, allowance in expected.allowances.items():
            gaps = states[name] - expected.means[name]
            spreads = np.broadcast_to(expected.spreads[name], gaps.shape)
            shape = *gaps.shape[:2], -1
            misfits[f"{name}_misfit"] = variable_misfit(
                gaps.reshape(shape), spreads.reshape(shape), allowance, expected.max_runs
            )
    p_value = (true_errors >= scaled_bias).mean()
    size_fits = abs(ratio - 1) <= _SIZE_TOLERANCE + _MAX_STANDARD_ERRORS * standard_error
    variables_fit = all(misfit <= 1 for misfit in misfits.values())
    return misfits | {
        "error_predicted": np.full(count, true_errors.mean(axis=1)),
        "error_ratio": ratio,
        "error_ratio_se": standard_error,
        "bias_p_value": p_value,
        "agrees": bool(size_fits and p_value >= _FALSE_ALARM_RATE and variables_fit),
    }
