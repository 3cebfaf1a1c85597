"""Making a sampled drift as accurate as a call needs.

A solver asks for ψ hundreds of times, which is too often for millions of points. But what more
points would add to ψ is small, and changes slowly along the solution. So that *correction* is found
at a few states, for each set of points, and is interpolated in time. What it leaves has the mean 0,
so the spread of the sets' solutions still measures the whole error.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.schedules import Stretch
from sgdlimit.problem.state import DIVERGED, Array
from sgdlimit.theory import recognition, risk, stepping
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.means import step_integrand, usual_points
from sgdlimit.theory.progress import Report, unwatched
from sgdlimit.theory.quadrature import points
from sgdlimit.theory.trajectory import LOOSER, states

SMOOTH_ERROR, ERROR_WITH_JUMPS = 1e-5, 1e-4  # Unless a call wants another.
_MOST_OPERATIONS = 2.5e11  # For one correction.
_MOST_NUMBERS = 2**24  # In one set of points.
_MOVE = 0.05  # The next node is where the state has moved by this share of its size.
_CANDIDATES = 8  # For nodes, in each of the solver's steps.
# The correction's points for each of the solver's own. That of a rough ψ changes less smoothly.
_POINTS_A_SOLVER_POINT = {"sampled": 64, "rough": 8}
_LARGE = 4  # An entry of a state.
_MOST_GROWTH = 32  # Of the points, before the error is found again.
_RATE = 0.7  # The error is taken to fall as this power of the points.


class _Node(NamedTuple):
    stretch: Stretch
    t: float
    state: Array


def _power_of_two(most: float) -> int:
    return int(2 ** math.floor(math.log2(max(most, 1))))


def _nodes(drift: Drift, horizon: float) -> list[_Node]:
    """States along the solution, with both ends of each stretch. It has none if it diverges."""
    found: list[_Node] = []
    with np.errstate(all="ignore"):
        for step in stepping.steps(drift, horizon, stepping.TOLERANCES[drift.accuracy]):
            stretch, end = step.stretch, min(step.stretch.end, horizon)
            has_arrived = step.solver.t >= end - stretch.begin
            t = np.linspace(
                stretch.begin + step.solver.t_old, end if has_arrived else step.end, _CANDIDATES + 1
            )
            for node in map(_Node, itertools.repeat(stretch), t, step.states(t)):
                last = found[-1] if found and found[-1].stretch == stretch else None
                is_last = has_arrived and node.t == t[-1]
                if last is None or (node.t > last.t and (is_last or _is_far(last, node, end))):
                    found.append(node)
    is_whole = found and found[-1].t == horizon and np.abs(found[-1].state).max() < DIVERGED
    return found if is_whole else []


def _is_far(last: _Node, node: _Node, end: float) -> bool:
    """Whether a node is due. None is made just before the end, where it would bend the spline."""
    has_moved = np.abs(node.state - last.state).max() > _MOVE * max(np.abs(last.state).max(), 1)
    has_waited = node.t - last.t > (end - node.stretch.begin) / 4
    return bool(has_moved or has_waited) and end - node.t > (node.t - last.t) / 2


def _corrections(drift: Drift, nodes: Sequence[tuple[float, Array]], count: int) -> Array:
    """What so many points in a set would add to ψ, over (node, set, entry)."""
    found = []
    for usual in drift.changed(correction=None).replicates():
        finer = usual.changed(points=count)
        found.append([finer(state, t) - usual(state, t) for t, state in nodes])
    return np.swapaxes(found, 0, 1)


class _Correction:
    """A spline in each stretch."""

    def __init__(self, drift: Drift, nodes: list[_Node], count: int) -> None:
        from scipy.interpolate import CubicSpline  # It is slow to import, and most ODEs need none.

        self.count, self._splines, self._ends = count, [], []
        values = _corrections(drift, [(x.stretch.inside(x.t), x.state) for x in nodes], count)
        for stretch, group in itertools.groupby(range(len(nodes)), lambda i: nodes[i].stretch):
            some = list(group)
            t = [nodes[i].t for i in some]
            self._splines.append(CubicSpline(t, values[some], bc_type="natural"))
            self._ends.append(stretch.end)

    def __call__(self, t: float) -> Array:
        spline = self._splines[min(bisect.bisect_left(self._ends, t), len(self._ends) - 1)]
        return np.asarray(spline(min(t, spline.x[-1])))


def _error(drift: Drift, nodes: list[_Node]) -> float:
    """That of its solution. An entry that grows large counts by its relative error."""
    t, totals = np.array([x.t for x in nodes]), drift.entries.totals
    solution = totals(np.array([x.state for x in nodes]))
    sizes = np.maximum(np.abs(solution).max(axis=0) / _LARGE, 1)
    others = (states(each, t, LOOSER[drift.accuracy]).values for each in drift.replicates())
    return drift.means.error_from([np.abs((totals(x) - solution) / sizes).max() for x in others])


def along_solution(
    drift: Drift, horizon: float, wanted: float | None, report: Report = unwatched
) -> Drift:
    """The drift with enough points for its solution to have the `wanted` error up to the horizon,
    or else with as many as can be afforded."""
    of, usual = step_integrand(drift.model), usual_points(drift.model)
    has_jumps = of.has_jumps or drift.accuracy == "rough"
    wanted = wanted or (ERROR_WITH_JUMPS if has_jumps else SMOOTH_ERROR)
    count = usual
    while horizon and (nodes := _nodes(drift, horizon)):
        affordable = _MOST_OPERATIONS / (points.SETS * len(nodes) * of.operations)
        most = _power_of_two(min(affordable, _MOST_NUMBERS / of.dimensions))
        if count >= most or not (error := _error(drift, nodes)) > wanted:
            break
        report(math.log(count / usual * 2) / math.log(most / usual * 4))
        growth = min(_power_of_two(3 * min(error / wanted, 1e6) ** (1 / _RATE)), _MOST_GROWTH)
        count = min(growth * count, most)
        drift = drift.changed(points=max(usual, count // _POINTS_A_SOLVER_POINT[drift.accuracy]))
        drift = drift.changed(correction=_Correction(drift, nodes, count))
    return drift


def at_state(drift: Drift, state: Array, t: float = 0) -> Drift:
    """The drift with more points near one state, if it is sampled."""
    if recognition.is_plain(drift.model):
        return drift
    most = _power_of_two(points.MOST_KEPT / step_integrand(drift.model).dimensions)
    usual = usual_points(drift.model)
    (each,) = _corrections(drift, [(t, state)], max(min(most, 16 * usual), usual))
    return drift.changed(correction=lambda _: each)


def points_for_measures(drift: Drift, records: int) -> int | None:
    """In each set, if the sampled measures of its solution can have more than those of a run."""
    if recognition.has_network_risk(drift.model) or not isinstance(drift.correction, _Correction):
        return None
    count = min(drift.correction.count, _power_of_two(2**22 / records))
    return count if count > risk.USUAL_POINTS else None
