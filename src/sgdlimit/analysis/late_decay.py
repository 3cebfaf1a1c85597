"""The power of the samples by which the risk falls, over a run's last decades."""

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case


def is_late(case: Case, decades: float) -> Array:
    """For each record."""
    return np.asarray(case.samples >= case.samples[-1] / 10**decades)


def exponent(result: Result, decades: float) -> Array:
    """Replicates of that of the mean risk."""
    late = is_late(result.case, decades)
    means = bootstrap.mean(result.case, result.risk()[:, late])
    return bootstrap.exponent(list(means.T), list(result.case.samples[late]))


def exponent_of_ode(result: Result, decades: float) -> float:
    late = is_late(result.case, decades)
    return bootstrap.plain_exponent(result.ode("risk")[late], result.case.samples[late])
