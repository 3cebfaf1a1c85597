"""The risk floor: the mean over the last quarter of a run, if the quarter before agrees."""

from collections.abc import Sequence

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.model import Array

DRIFT_TOLERANCE = 0.05


def floor(result: Result) -> Array:
    """Replicates of the floor."""
    return bootstrap.mean(result.case, result.mean_risk(0.75, 1))


def stationarity(results: Sequence[Result], name: str = "stationary") -> Claim:
    """That the risk has stopped moving, judged on the case that is furthest from showing it."""
    ratios = [floor(r) / bootstrap.mean(r.case, r.mean_risk(0.5, 0.75)) for r in results]
    edges = [bootstrap.interval(x, [r.case])[1:] for x, r in zip(ratios, results, strict=True)]
    worst = int(np.argmax(np.abs(np.array(edges) - 1).max(axis=1)))
    return judge(
        name,
        "The risk is stationary: its means over the last two quarters of a run are equal.",
        ratios[worst],
        results,
        1.0,
        DRIFT_TOLERANCE,
        note=f"The ratio is furthest from 1 at {results[worst].case}.",
    )


def doubt(stationary: Claim) -> str:
    """Why a floor cannot be read, if it cannot."""
    if stationary.verdict == "confirmed":
        return ""
    return f"the risk may still be moving: its last two quarters' ratio is {stationary.measured}"
