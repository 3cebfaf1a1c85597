"""The risk floor: the mean over the last quarter of a run, if the quarter before agrees."""

from collections.abc import Sequence

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.doubts import LARGE_SHARE

DRIFT_TOLERANCE = 0.05


def floor(result: Result) -> Array:
    """Replicates of the floor."""
    return bootstrap.mean(result.case, result.mean_risk(0.75, 1))


def of_ode(result: Result) -> float:
    """The ODE's mean risk over the same times."""
    return float(result.ode("risk")[result.window(0.75, 1)].mean())


def stationarity(results: Sequence[Result]) -> Claim:
    """That the risk has stopped moving, judged on the case that is furthest from showing it."""
    ratios, gaps = [], []
    for result in results:
        ratio = floor(result) / bootstrap.mean(result.case, result.mean_risk(0.5, 0.75))
        interval = bootstrap.interval(ratio, [result.case])
        ratios.append(ratio)
        gaps.append(np.maximum(abs(interval.low - 1), abs(interval.high - 1)))
    worst = int(np.argmax(gaps))
    blurred = any(each.risk_error > LARGE_SHARE * floor(each)[0] > 0 for each in results)
    return judge(
        "stationary",
        "The risk is stationary: its means over the last two quarters of a run are equal.",
        ratios[worst],
        results,
        1.0,
        DRIFT_TOLERANCE,
        doubt="the risk's numerical error is over a twentieth of it" if blurred else "",
        note=f"The ratio is furthest from 1 at {results[worst].case}.",
    )


def doubt(stationary: Claim) -> str:
    """Why a floor cannot be read, if it cannot."""
    if stationary.verdict == "confirmed":
        return ""
    return (
        stationary.doubt
        or f"the risk may still be moving: its last two quarters' ratio is {stationary.measured}"
    )
