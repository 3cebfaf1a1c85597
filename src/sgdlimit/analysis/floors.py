"""The risk floor: the mean over the last quarter of a run, if the quarter before agrees."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, joined_reasons, judge
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.diagnostics import LARGE_SHARE

DRIFT_TOLERANCE = 0.05


def floor(result: Result) -> Array:
    """Replicates of the floor."""
    return bootstrap.mean(result.case, result.mean_risk(0.75, 1))


def ode_floor(result: Result) -> float:
    """The ODE's mean risk over the same times."""
    return float(result.ode("risk")[result.window(0.75, 1)].mean())


def _stationary(result: Result, tolerance: float) -> Claim:
    late = floor(result)
    is_blurred = result.risk_error > LARGE_SHARE * late[0] > 0
    return judge(
        "stationary",
        "The risk is stationary: its means over the last two quarters of a run are equal.",
        late / bootstrap.mean(result.case, result.mean_risk(0.5, 0.75)),
        [result],
        1.0,
        tolerance,
        diagnostic="the risk's numerical error is over a twentieth of it" if is_blurred else "",
        note=f"The ratio is furthest from 1 at {result.case}.",
    )


def stationarity(results: Sequence[Result], tolerance: float = DRIFT_TOLERANCE) -> Claim:
    """That the risk has stopped moving, judged on the case that is furthest from showing it."""
    each = [_stationary(result, tolerance) for result in results]
    gaps = [np.maximum(abs(x.measured.low - 1), abs(x.measured.high - 1)) for x in each]
    return replace(
        each[int(np.argmax(gaps))],
        diagnostic=next((claim.diagnostic for claim in each if claim.diagnostic), ""),
        outside_theorem=joined_reasons(claim.outside_theorem for claim in each),
        sampling=None,
        parts=each,
    )


def once(stationary: Claim) -> dict[str, Any]:
    """The options of `judge` for a claim on floors, which can be read once this is confirmed."""
    moving = f"the risk may still be moving: its last two quarters' ratio is {stationary.measured}"
    moving += "; lengthen the horizon"
    diagnostic = "" if stationary.verdict == "confirmed" else stationary.diagnostic or moving
    return {"diagnostic": diagnostic, "parts": [stationary]}


def exponent_of_odes(
    results: Sequence[Result], x: Sequence[float], groups: Sequence[Hashable] | None = None
) -> float:
    """That of `x` in the ODEs' floors."""
    return bootstrap.plain_exponent([ode_floor(each) for each in results], x, groups)
