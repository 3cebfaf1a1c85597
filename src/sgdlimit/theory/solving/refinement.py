"""Making a sampled drift as accurate as a call needs.

A solver asks for ψ hundreds of times, which is too often for millions of points. But what more
points would add to ψ is small, and changes slowly along the solution. So that *correction* is found
at a few states, for each set of points, and is interpolated in time. What it leaves has the mean 0,
so the spread of the sets' solutions still measures the whole error.

That spread cannot show what no point has hit. So the most that the points could have missed is
added to the correction of half of the sets, and taken from that of the others.
"""

import bisect
import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.jacobian import LARGE
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.quadrature import points, roughness
from sgdlimit.theory.means.quadrature.surveys import Fault
from sgdlimit.theory.means.step_means import SamplingAverager, default_point_count, step_integrand
from sgdlimit.theory.progress import Report, ignore_progress
from sgdlimit.theory.solving import trajectory
from sgdlimit.theory.solving.integrators import StalledError
from sgdlimit.theory.solving.trajectory import LOOSER, Step, states_along

SMOOTH_ERROR, ERROR_WITH_JUMPS = 1e-5, 1e-4  # Unless a call wants another.
_MOST_OPERATIONS = 2.5e11  # For one correction.
_MOST_NUMBERS = 2**24  # In one set of points.
_MOVE = 0.05  # The next node is where the state has moved by this share of its size.
_CANDIDATES = 8  # For nodes, in each of the solver's steps.
# The correction's points for each of the solver's own. That of a rough ψ changes less smoothly.
_POINTS_A_SOLVER_POINT = {"sampled": 64, "rough": 8}
_MOST_GROWTH = 32  # Of the points, before the error is found again.
_FIRST_REPLICATES = 3  # If so many show twice the wanted error, the others are not solved.
_RATE = 0.7  # The error is taken to fall as this power of the points.
_STEPS_TO_A_CHECK = 32  # A solve is asked why it is slow after so many, and at each doubling.
_JITTER = 1e-6  # In one set's ψ, over the state's size. The solver's tolerance cannot ignore more.
_EVERY_FAULT = frozenset(Fault) - {Fault.NONE}


class _TurnedRoughError(Exception):
    """Ends a solve whose ψ was smooth at first, but has become rough."""


class _Node(NamedTuple):
    stretch: Interval
    t: float
    state: Array


def _power_of_two(most: float) -> int:
    return int(2 ** math.floor(math.log2(max(most, 1))))


def _unseen(
    drift: Drift,
    nodes: Sequence[tuple[float, Array]],
    count: int,
    refused: Container[int] = _EVERY_FAULT,
) -> Array:
    """Return what so many points in a set could miss of ψ, over (node, set, entry), with signs that
    cancel over the sets. ψ is linear in its means, so the drift itself can assemble this."""
    probe = drift.changed(correction=None, replicate=0)
    assert isinstance(probe.means, SamplingAverager)
    probe.means = means = probe.means.missed(count, refused)
    patterns = []
    for pattern in range(points.SCRAMBLES // 2):
        means.sign_pattern = pattern
        patterns.append([probe.bounded(state, t).value for t, state in nodes])
    return np.concatenate([patterns, np.negative(patterns)]).swapaxes(0, 1)


def require_means(drift: Drift, state: Array, t: float = 0) -> None:
    """Raise a ValueError that names the line, if a line of the step has no mean at this state."""
    if not recognition.has_factored_step(drift.model):
        _unseen(drift, [(t, state)], default_point_count(drift.model))


def _check_slow_solve(drift: Drift, state: Array, t: float) -> None:
    """Raise if the solver's steps are short because a line has a pole, or because ψ is rough."""
    _unseen(drift, [(t, state)], default_point_count(drift.model), refused={Fault.POLE})
    if drift.accuracy != "rough":
        one_set, size = drift.changed(correction=None, replicate=1), max(np.abs(state).max(), 1)
        psi = one_set(state, t)
        direction = size * psi / (np.abs(psi).max() or 1)
        values = np.array([one_set(state + move * direction, t) for move in roughness.OFFSETS])
        if roughness.jitter(values).max() > _JITTER * max(size, np.abs(psi).max()):
            raise _TurnedRoughError


def _checked_steps(drift: Drift, horizon: float) -> list[Step]:
    """Return the solver's steps up to the horizon. If they are many, ask why."""
    steps: list[Step] = []
    with np.errstate(all="ignore"):
        for step in trajectory.solver_steps(drift, horizon, TOLERANCES[drift.accuracy]):
            steps.append(step.kept())
            if len(steps) >= _STEPS_TO_A_CHECK and len(steps).bit_count() == 1:
                t = min(step.end, horizon)
                _check_slow_solve(drift, steps[-1].states(np.array([t]))[0], step.stretch.inside(t))
    return steps


def _nodes(drift: Drift, steps: list[Step], horizon: float, density: int = 1) -> list[_Node]:
    """Return states along the solution, with both ends of each stretch, or none if it diverges.
    They are `density` times as close as is usual."""
    nodes: list[_Node] = []
    with np.errstate(all="ignore"):
        for step in steps:
            stretch, end = step.stretch, min(step.stretch.end, horizon)
            has_arrived = step.solver.t >= end - stretch.begin
            t = np.linspace(step.begin, end if has_arrived else step.end, _CANDIDATES + 1)
            for node in map(_Node, itertools.repeat(stretch), t, step.states(t)):
                last = nodes[-1] if nodes and nodes[-1].stretch == stretch else None
                is_last = has_arrived and node.t == t[-1]
                if last is None or (
                    node.t > last.t and (is_last or _is_far(last, node, end, density))
                ):
                    nodes.append(node)
    is_whole = nodes and nodes[-1].t == horizon and not drift.has_diverged(nodes[-1].state)
    return nodes if is_whole else []


def _is_far(last: _Node, node: _Node, end: float, density: int) -> bool:
    """Whether a node is due. None is made just before the end, where it would bend the spline."""
    move = np.abs(node.state - last.state).max() / max(np.abs(last.state).max(), 1)
    has_moved = move > _MOVE / density
    has_waited = node.t - last.t > (end - node.stretch.begin) / (4 * density)
    return bool(has_moved or has_waited) and end - node.t > (node.t - last.t) / 2


def _corrections(drift: Drift, nodes: Sequence[tuple[float, Array]], count: int) -> Array:
    """Return what so many points in a set would add to ψ, plus or minus what they could miss, over
    (node, set, entry)."""
    corrections = _unseen(drift, nodes, count)
    if count > default_point_count(drift.model):
        for number, usual in enumerate(drift.changed(correction=None).replicates()):
            finer = usual.changed(points=count)
            corrections[:, number] += [finer(state, t) - usual(state, t) for t, state in nodes]
    return corrections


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


class Round:
    """The solution up to a horizon with `count` points in each set. It has the solver's `steps`,
    and solves the replicates when they are asked for."""

    def __init__(self, drift: Drift, horizon: float, count: int) -> None:
        self._horizon, self._count = horizon, count
        self.steps = _checked_steps(drift, horizon) if horizon else []
        self._nodes = _nodes(drift, self.steps, horizon)
        if self._nodes and drift.correction is None:
            # This correction cancels over the sets, so the steps still hold.
            drift = drift.changed(correction=_Correction(drift, self._nodes, count))
        self.drift = drift
        self._replicates_steps: list[list[Step]] = []
        self._finer: dict[int, Round] = {}

    def replicates_steps(self, how_many: int = points.SCRAMBLES) -> list[list[Step]]:
        """Return the solver's steps for each of the first so many replicates."""
        tolerance = LOOSER[self.drift.accuracy] * TOLERANCES[self.drift.accuracy]
        for replicate in self.drift.replicates()[len(self._replicates_steps) : how_many]:
            steps = (
                trajectory.solver_steps(replicate, self._horizon, tolerance)
                if self._horizon
                else ()
            )
            with np.errstate(all="ignore"):
                self._replicates_steps.append([step.kept() for step in steps])
        return self._replicates_steps[:how_many]

    def _error(self, replicates: int) -> float:
        """Estimate the solution's error from so many replicates. An entry that grows large counts
        by its relative error."""
        t, totals = np.array([x.t for x in self._nodes]), self.drift.entries.totals
        solution = totals(np.array([x.state for x in self._nodes]))
        sizes = np.maximum(np.abs(solution).max(axis=0) / LARGE, 1)
        others = (states_along(x, self.drift, t).values for x in self.replicates_steps(replicates))
        gaps = [np.abs((totals(other) - solution) / sizes).max() for other in others]
        return self.drift.means.error_from(gaps)

    def refined(self, wanted: float | None, report: Report) -> "Round":
        """Return this round if it has the `wanted` error or the most points that can be afforded,
        and otherwise a later round that does."""
        if not self._nodes:
            return self
        drift, count = self.drift, self._count
        integrand, usual = step_integrand(drift.model), default_point_count(drift.model)
        operations_a_point = points.SCRAMBLES * len(self._nodes) * integrand.operations
        affordable = _power_of_two(_MOST_OPERATIONS / operations_a_point)
        most = min(affordable, _power_of_two(_MOST_NUMBERS / integrand.dimensions))
        if count >= most:
            return self
        report(math.log(count / usual * 2) / math.log(most / usual * 4))
        has_jumps = integrand.has_jumps or drift.accuracy == "rough"
        wanted = wanted or (ERROR_WITH_JUMPS if has_jumps else SMOOTH_ERROR)
        if not (error := self._error(_FIRST_REPLICATES)) > 2 * wanted:
            error = self._error(points.SCRAMBLES)
        if not error > wanted:
            return self
        growth = min(_power_of_two(3 * min(error / wanted, 1e6) ** (1 / _RATE)), _MOST_GROWTH)
        needed = min(growth * count, affordable)
        if needed not in self._finer:
            count, nodes = min(needed, most), self._nodes
            if count < needed:  # Memory caps the points, so the time goes to interpolating better.
                nodes = _nodes(drift, self.steps, self._horizon, density=2)
            finer = drift.changed(
                points=max(usual, count // _POINTS_A_SOLVER_POINT[drift.accuracy])
            )
            finer = finer.changed(correction=_Correction(finer, nodes, count))
            self._finer[needed] = Round(finer, self._horizon, count)
        return self._finer[needed].refined(wanted, report)


class Refinement:
    """The solutions of a sampled drift up to one horizon, for any wanted error. It keeps its
    rounds, so that a later call need not solve them again. That changes no result."""

    def __init__(self, drift: Drift, horizon: float) -> None:
        """Raise a ValueError if a line has no mean."""
        require_means(drift, drift.start, drift.stretches(horizon)[0].inside(0) if horizon else 0)
        self._drift, self._horizon = drift, horizon
        self._first_rounds: dict[bool, Round] = {}  # By whether ψ is taken to turn rough.

    def _first_round(self, turned_rough: bool) -> Round:
        if turned_rough not in self._first_rounds:
            drift = self._drift.changed(turned_rough=True) if turned_rough else self._drift
            count = default_point_count(drift.model)
            self._first_rounds[turned_rough] = Round(drift, self._horizon, count)
        return self._first_rounds[turned_rough]

    def solution(self, wanted: float | None, report: Report = ignore_progress) -> Round:
        """Return a round that has the `wanted` error, if any can.

        A smooth ψ is solved again as a rough one if it turns rough, or if the solver stalls. Its
        sampling error can cause that where the fields' covariance is singular.
        """
        try:
            solved = self._first_round(turned_rough=False).refined(wanted, report)
            solved.replicates_steps()
        except (_TurnedRoughError, StalledError):
            if self._drift.accuracy == "rough":
                raise
            solved = self._first_round(turned_rough=True).refined(wanted, report)
        return solved


def refined_at_state(drift: Drift, state: Array, t: float = 0) -> Drift:
    """The drift with more points near one state, if it is sampled."""
    if recognition.has_factored_step(drift.model):
        return drift
    most = _power_of_two(points.MAX_CACHED_NUMBERS / step_integrand(drift.model).dimensions)
    usual = default_point_count(drift.model)
    (each,) = _corrections(drift, [(t, state)], max(min(most, 16 * usual), usual))
    return drift.changed(correction=lambda _: each)


def points_for_measures(drift: Drift, records: int) -> int | None:
    """In each set, if the sampled measures of its solution can have more than those of a run."""
    if recognition.has_network_risk(drift.model) or not isinstance(drift.correction, _Correction):
        return None
    if drift.correction.count == default_point_count(drift.model):
        return None
    count = min(drift.correction.count, _power_of_two(2**22 / records))
    return count if count > risk.DEFAULT_POINT_COUNT else None
