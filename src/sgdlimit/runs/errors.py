"""How far a run of SGD is from its ODE.

The *distance* in a block of the state (Q, M or a variable) is the largest entry of |SGD − ODE| at
one time. A *peak* is the largest distance between two recorded times, which are called *records*.
A run's *error* is the largest of its distances and peaks. A run that has diverged has an infinite
risk and error from then on, so that no mean over runs can leave it out.
"""

from collections.abc import Sequence

import numpy as np

from sgdlimit.problem.state import OVERLAPS, Array, Arrays, distance_to_compact_Q
from sgdlimit.runs import names


def _matrix_distance(matrix: Array, ode_matrix: Array) -> Array:
    """Return the largest entry of |SGD − ODE| over the last two axes."""
    with np.errstate(invalid="ignore"):  # Both may have diverged.
        return np.asarray(np.abs(matrix - ode_matrix).max(axis=(-2, -1)))


def distances(state: Arrays, ode_state: Arrays) -> Arrays:
    """Return the distances in Q and in M, by those names.

    The ODE's state may be compact, which means that it holds only the distinct entries of Q.
    """
    in_M = _matrix_distance(state["M"], ode_state["M"])
    if "Q" in ode_state:
        return {"Q": _matrix_distance(state["Q"], ode_state["Q"]), "M": in_M}
    return {"Q": distance_to_compact_Q(state["Q"], ode_state), "M": in_M}


def variable_distance(values: Array, ode_values: Array) -> Array:
    """Return the distance in a variable of any shape, over (run, record)."""
    with np.errstate(invalid="ignore"):  # Both may have diverged.
        gaps = np.abs(values - ode_values)
    return np.asarray(gaps.reshape(*gaps.shape[:2], -1).max(axis=2))


def error(distances: Sequence[Array]) -> Array:
    """Return each run's largest value in these arrays, which are over (run, record).

    A NaN comes from a divergence, and counts as infinity.
    """
    largest = np.max([distance.max(axis=1) for distance in distances], axis=0)
    return np.where(np.isnan(largest), np.inf, largest)


def run_errors(results: Arrays) -> Array:
    """Return each run's error in Q and M against the true ODE, from the results of a batch."""
    paths = [
        f"runs/{name}"
        for block in OVERLAPS
        for name in (names.distance(block, "full"), names.peak(block))
    ]
    return error([results[path] for path in paths if path in results])


def mean_step_error(estimates: Array) -> float:
    """Return the mean of the finite `estimates`, or 0 if every path has diverged.

    The engine "diffusion" approximates SGD in long steps, and estimates their error in each path.
    The largest says little: a rare path passes so near a saddle that any error sends it elsewhere.
    """
    finite = estimates[np.isfinite(estimates)]
    return float(finite.mean()) if len(finite) else 0.0


def diverged(risk: Array) -> Array:
    """Return whether each run has diverged, from the risk over (run, record).

    Older stores hold NaN in place of infinity, so both count.
    """
    return np.asarray(~np.isfinite(risk[:, -1]))


def diverged_at(risk: Array, time: Array) -> Array:
    """Return the first recorded time at which each run had diverged, or NaN if it never did."""
    return np.where(diverged(risk), time[np.isfinite(risk).argmin(axis=1)], np.nan)
