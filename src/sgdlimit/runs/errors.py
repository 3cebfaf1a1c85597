"""How far a run is from its ODE. Every error that sgdlimit reports comes from here."""

from collections.abc import Sequence

import numpy as np

from sgdlimit.problem.state import OVERLAPS, Array, Arrays, distance_to_compact_Q
from sgdlimit.runs import names


def distance(block: Array, of_ode: Array) -> Array:
    """The largest entry of |SGD − ODE| in a matrix, which is over the last two axes."""
    with np.errstate(invalid="ignore"):  # Both may have diverged.
        return np.asarray(np.abs(block - of_ode).max(axis=(-2, -1)))


def distances(state: Arrays, of_ode: Arrays) -> Arrays:
    """The distance in Q and that in M. The ODE's state may be compact."""
    of_M = distance(state["M"], of_ode["M"])
    if "Q" in of_ode:
        return {"Q": distance(state["Q"], of_ode["Q"]), "M": of_M}
    return {"Q": distance_to_compact_Q(state["Q"], of_ode), "M": of_M}


def variable_distance(values: Array, ode_values: Array) -> Array:
    """The largest entry of |SGD − ODE| in a variable, over (run, record)."""
    with np.errstate(invalid="ignore"):  # Both may have diverged.
        gaps = np.abs(values - ode_values)
    return np.asarray(gaps.reshape(*gaps.shape[:2], -1).max(axis=2))


def error(distances: Sequence[Array]) -> Array:
    """For each run, the largest of its distances. Divergence makes it infinite.

    Each of `distances` is over (run, record).
    """
    largest = np.max([each.max(axis=1) for each in distances], axis=0)
    return np.where(np.isnan(largest), np.inf, largest)


def run_errors(results: Arrays) -> Array:
    """For each run of a batch, from its distances at the records and its peaks between them."""
    paths = [
        f"runs/{x}"
        for block in OVERLAPS
        for x in (names.distance(block, "full"), names.peak(block))
    ]
    return error([results[path] for path in paths if path in results])


def mean_step_error(estimates: Array) -> float:
    """The mean of the diffusion's estimates, over the runs that have not diverged.

    The largest says little: a rare path passes so near a saddle that any error sends it elsewhere.
    """
    finite = estimates[np.isfinite(estimates)]
    return float(finite.mean()) if len(finite) else 0.0


def diverged(risk: Array) -> Array:
    """For each run, from its risk over (run, record). Older stores hold NaN for infinity."""
    return np.asarray(~np.isfinite(risk[:, -1]))


def diverged_at(risk: Array, time: Array) -> Array:
    """For each run, the first recorded time at which it had diverged, or NaN."""
    return np.where(diverged(risk), time[np.isfinite(risk).argmin(axis=1)], np.nan)
