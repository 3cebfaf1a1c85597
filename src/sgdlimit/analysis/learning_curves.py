"""The risk floor: the mean over the last quarter of a run, if the quarter before agrees.

The power of the samples by which the risk falls, over a run's last decades.

When runs first reach a level.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, joined_reasons, judge
from sgdlimit.analysis.result import Result
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.diagnostics import LARGE_SHARE

DRIFT_TOLERANCE = 0.05


def floor(result: Result) -> Array:
    """Replicates of the floor."""
    return bootstrap.mean(result.case, result.window_mean(0.75, 1))


def ode_floor(result: Result) -> float:
    """The ODE's mean risk over the same times."""
    return float(result.ode("risk")[result.window(0.75, 1)].mean())


def _stationary(result: Result, tolerance: float) -> Claim:
    late = floor(result)
    is_blurred = result.risk_error > LARGE_SHARE * late[0] > 0
    return judge(
        "stationary",
        "The risk is stationary: its means over the last two quarters of a run are equal.",
        late / bootstrap.mean(result.case, result.window_mean(0.5, 0.75)),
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


def if_stationary(stationary: Claim) -> dict[str, Any]:
    """The options of `judge` for a claim on floors, which can be read once this is confirmed."""
    moving = f"the risk may still be moving: its last two quarters' ratio is {stationary.measured}"
    moving += "; lengthen the horizon"
    diagnostic = "" if stationary.verdict == "confirmed" else stationary.diagnostic or moving
    return {"diagnostic": diagnostic, "parts": [stationary]}


def ode_floor_exponent(
    results: Sequence[Result], x: Sequence[float], groups: Sequence[Hashable] | None = None
) -> float:
    """That of `x` in the ODEs' floors."""
    return bootstrap.deterministic_exponent([ode_floor(each) for each in results], x, groups)


def is_late(case: Case, decades: float) -> Array:
    """For each record."""
    return np.asarray(case.samples >= case.samples[-1] / 10**decades)


def decay_exponent(result: Result, decades: float) -> Array:
    """Replicates of that of the mean risk."""
    late = is_late(result.case, decades)
    means = bootstrap.mean(result.case, result.risk()[:, late])
    return bootstrap.exponent(list(means.T), list(result.case.samples[late]))


def ode_decay_exponent(result: Result, decades: float) -> float:
    late = is_late(result.case, decades)
    return bootstrap.deterministic_exponent(result.ode("risk")[late], result.case.samples[late])


def interpolated_passage_steps(risk: Array, steps: ArrayLike, target: float) -> Array:
    """For each row, the step at which it first falls to `target`, or infinity if it never does.

    Between two records, the logarithm of the risk is taken to be linear.
    """
    below = risk <= target
    after = below.argmax(axis=1)
    before = np.maximum(after - 1, 0)
    runs = np.arange(len(risk))
    with np.errstate(divide="ignore", invalid="ignore"):
        share = np.log(risk[runs, before] / target) / np.log(risk[runs, before] / risk[runs, after])
    share[after == 0] = 0
    at = np.array(steps)
    crossing = at[before] + share * (at[after] - at[before])
    return np.where(below.any(axis=1), crossing, np.inf)


def never_crossed_note(
    results: Sequence[Result], passages: Callable[[Result], Array] = Result.passage_steps
) -> str:
    """A claim's note on the runs that never made their passage."""
    counts = (
        f"{np.isinf(passages(result)).sum()} of {result.case.seeds} at d = {result.case.d:.7g}"
        for result in results
    )
    return f"Runs that never got there: {', '.join(counts)}."
