"""Making a sampled drift ψ as accurate as a call needs.

ψ is the mean of a step of SGD. Where that has no closed form, it is a mean over Sobol' points, in
several independent sets called *scrambles*. The ODE is solved with all of them together, which is a
drift's `perturbation` 0. It is also solved with each alone, as the *perturbed* solves 1, 2, …, and
the spread of those solutions gives the error.

A solver asks for ψ hundreds of times, which is too often for millions of points. But what more
points would add to ψ is small, and changes slowly along the solution. So that *correction* is found
at a few states, called *nodes*, for each scramble, and is interpolated in time. The error that is
left is still random, with the mean 0 in each scramble, so the spread still measures it. Each
`Round` solves again with a correction from more points, until the error is small enough.

That spread cannot show a narrow peak or a rare event that no point has hit. A survey of the
integrand (`means/quadrature/surveys.py`) finds the size of such *missed* parts. They are added to
the correction of half of the scrambles, and taken from that of the others, to widen the spread.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from sgdlimit.problem.model import Model
from sgdlimit.problem.schedules import Interval
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.errors import perturbed_drifts
from sgdlimit.theory.drift.jacobian import entry_scales
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import recognition, risk
from sgdlimit.theory.means.quadrature import points, roughness
from sgdlimit.theory.means.quadrature.surveys import Fault
from sgdlimit.theory.means.step_means import SamplingAverager, default_point_count, step_integrand
from sgdlimit.theory.progress import Report, ignore_progress
from sgdlimit.theory.solving.budget import StalledError
from sgdlimit.theory.solving.trajectory import LOOSER, Step, solver_steps, states_along

SMOOTH_ERROR, ERROR_WITH_JUMPS = 1e-5, 1e-4  # The errors that are wanted unless a call names one.
# The numbers below trade time for accuracy. They are tuned, and not derived.
_MAX_OPERATIONS = 2.5e11  # The arithmetic of one correction.
_MAX_NUMBERS = 2**24  # The coordinates of the points in one scramble.
_NODE_SPACING = 0.05  # The next node is where the state has moved by this share of its size.
_MIN_NODES = 4  # An interval in which the state hardly moves still gets about so many nodes.
_NODE_CANDIDATES = 8  # The times in each of the solver's steps at which a node may be placed.
# The correction's points for each point of the solver's own ψ. The correction of a rough ψ, which
# jitters as the state changes, is less smooth, and so it is left less to do.
_POINTS_PER_SOLVER_POINT = {"sampled": 64, "rough": 8}
_MAX_POINT_GROWTH = 32  # The factor on the number of points from one round to the next.
_FIRST_PERTURBATIONS = 3  # If so many show twice the wanted error, the others are not solved.
CONVERGENCE_ORDER = 0.7  # The error is taken to fall as this power of the number of points.
_SPARE_POINT_FACTOR = 3  # A round asks for this many times the points that the order predicts.
_POINT_FACTOR_AT_STATE = 16  # `refined_at_state` takes up to this many times the default points.
_MAX_MEASURE_POINTS = 2**22  # In one scramble, for the measures at all recorded times together.
# With several inputs, the measures get more points than that: up to so many for each time.
_MAX_RAISED_POINTS = 2**18
_STEPS_BEFORE_A_CHECK = 32  # A solve is checked for a cause after so many, and at each doubling.
_MAX_JITTER = 1e-6  # In one scramble's ψ, over the state's size. The solver cannot ignore more.
_EVERY_FAULT = frozenset(Fault) - {Fault.NONE}


class _TurnedRoughError(Exception):
    """Ends a solve whose ψ was smooth at first, but has become rough."""


_Solved = TypeVar("_Solved")


class _Once(Generic[_Solved]):
    """A solve that is made at most once, even if it stalls or turns rough. Those are the slowest
    solves of all, so a later call raises the same error at once."""

    def __init__(self, solve: Callable[[], _Solved]) -> None:
        self._solve = functools.cache(solve)
        self._failure: Exception | None = None

    def __call__(self) -> _Solved:
        if self._failure:
            raise self._failure
        try:
            return self._solve()
        except (_TurnedRoughError, StalledError) as failure:
            self._failure = failure
            raise


class _Node(NamedTuple):
    interval: Interval
    t: float
    state: Array


def _floor_to_power_of_2(number: float) -> int:
    return int(2 ** math.floor(math.log2(max(number, 1))))


def _missed_parts(
    drift: Drift,
    nodes: Sequence[tuple[float, Array]],
    point_count: int,
    refused: Container[int] = _EVERY_FAULT,
) -> Array:
    """Return what so many points in each scramble could miss of ψ, at each time and state.

    The result is over (node, scramble, entry). One of the model's equations that has one of the
    `refused` faults, such as a pole, raises a ValueError.
    """
    # ψ is linear in its means. So a drift whose averager gives the missed part of each mean, in
    # place of the mean, gives the missed part of ψ.
    probe = drift.changed(correction=None, perturbation=0)
    assert isinstance(probe.averager, SamplingAverager)
    probe.averager = averager = probe.averager.missed(point_count, refused)
    # Only the parts' sizes are known. Each pair of scrambles gets its own pattern of signs, once as
    # it is and once reversed, so that the parts cancel in the mean.
    by_pattern = []
    for pattern in range(points.SCRAMBLES // 2):
        averager.sign_pattern = pattern
        by_pattern.append([probe.bounded(state, t).value for t, state in nodes])
    return np.concatenate([by_pattern, np.negative(by_pattern)]).swapaxes(0, 1)


def require_means(drift: Drift, state: Array, t: float = 0) -> None:
    """Raise a ValueError that names the equation, if one of them has no mean at this state."""
    if drift.is_sampled:
        _missed_parts(drift, [(t, state)], default_point_count(drift.model))


def _check_slow_solve(drift: Drift, state: Array, t: float) -> None:
    """Raise if the solver's steps are short because an equation has a pole, or because ψ is
    *rough*: it jitters as the state changes, since sampled points cross a jump one by one."""
    _missed_parts(drift, [(t, state)], default_point_count(drift.model), refused={Fault.POLE})
    if drift.accuracy != "rough":
        one_scramble = drift.changed(correction=None, perturbation=1)
        psi = one_scramble(state, t)
        size = max(np.abs(state).max(), 1)
        direction = size * psi / (np.abs(psi).max() or 1)
        nearby = np.array([one_scramble(state + move * direction, t) for move in roughness.OFFSETS])
        if roughness.jitter(nearby).max() > _MAX_JITTER * max(size, np.abs(psi).max()):
            raise _TurnedRoughError


def _solve_with_checks(drift: Drift, horizon: float) -> list[Step]:
    """Return the solver's steps up to the horizon. If they become many, look for the cause."""
    steps: list[Step] = []
    with np.errstate(all="ignore"):
        for step in solver_steps(drift, horizon, TOLERANCES[drift.accuracy]):
            steps.append(step.frozen())
            if len(steps) >= _STEPS_BEFORE_A_CHECK and len(steps).bit_count() == 1:
                t = min(step.end, horizon)
                (state,) = steps[-1].states(np.array([t]))
                _check_slow_solve(drift, state, step.interval.inside(t))
    return steps


def _perturbed_steps(drift: Drift, horizon: float) -> list[Step]:
    tolerance = LOOSER[drift.accuracy] * TOLERANCES[drift.accuracy]
    steps = solver_steps(drift, horizon, tolerance) if horizon else ()
    with np.errstate(all="ignore"):
        return [step.frozen() for step in steps]


def _is_node_due(last: _Node, node: _Node, end: float, density: int) -> bool:
    """Return whether the state or the time has moved far enough since the last node. No node is
    due just before the interval's `end`, where it would bend the spline."""
    move = np.abs(node.state - last.state).max() / max(np.abs(last.state).max(), 1)
    has_moved = move > _NODE_SPACING / density
    has_waited = node.t - last.t > (end - node.interval.begin) / (_MIN_NODES * density)
    return bool(has_moved or has_waited) and end - node.t > (node.t - last.t) / 2


def choose_nodes(drift: Drift, steps: list[Step], horizon: float, density: int = 1) -> list[_Node]:
    """Return nodes along the solution, with both ends of each interval, or none if it diverges.
    They are `density` times as close as is usual."""
    nodes: list[_Node] = []
    with np.errstate(all="ignore"):
        for step in steps:
            interval, end = step.interval, min(step.interval.end, horizon)
            has_arrived = step.solver.t >= end - interval.begin
            t = np.linspace(step.begin, end if has_arrived else step.end, _NODE_CANDIDATES + 1)
            for node in map(_Node, itertools.repeat(interval), t, step.states(t)):
                last = nodes[-1] if nodes and nodes[-1].interval == interval else None
                is_end = has_arrived and node.t == t[-1]
                if last is None or (
                    node.t > last.t and (is_end or _is_node_due(last, node, end, density))
                ):
                    nodes.append(node)
    is_whole = nodes and nodes[-1].t == horizon and not drift.has_diverged(nodes[-1].state)
    return nodes if is_whole else []


def _corrections(drift: Drift, nodes: Sequence[tuple[float, Array]], point_count: int) -> Array:
    """Return what so many points in each scramble would add to ψ, plus or minus what they could
    miss, over (node, scramble, entry). Each node is a time and a state."""
    corrections = _missed_parts(drift, nodes, point_count)
    if point_count > default_point_count(drift.model):
        for scramble, coarse in enumerate(perturbed_drifts(drift.changed(correction=None))):
            fine = coarse.changed(point_count=point_count)
            assert isinstance(fine.averager, SamplingAverager)
            for number, (t, state) in enumerate(nodes):
                # Errors that differ from node to node partly cancel along the solution.
                fine.averager.turn_number = number
                corrections[number, scramble] += fine(state, t) - coarse(state, t)
    return corrections


class _Correction:
    """The correction over (scramble, entry) as a function of time, by a spline in each interval."""

    def __init__(self, drift: Drift, nodes: list[_Node], point_count: int) -> None:
        from scipy.interpolate import CubicSpline  # It is slow to import, and most ODEs need none.

        self.point_count = point_count
        self._splines, self._ends = [], []
        inside = [(node.interval.inside(node.t), node.state) for node in nodes]
        values = _corrections(drift, inside, point_count)
        for interval, group in itertools.groupby(range(len(nodes)), lambda i: nodes[i].interval):
            indices = list(group)
            t = [nodes[i].t for i in indices]
            self._splines.append(CubicSpline(t, values[indices], bc_type="natural"))
            self._ends.append(interval.end)

    def __call__(self, t: float) -> Array:
        spline = self._splines[min(bisect.bisect_left(self._ends, t), len(self._ends) - 1)]
        return np.asarray(spline(min(t, spline.x[-1])))


def _affordable_point_counts(model: Model, node_count: int) -> tuple[int, int]:
    """Return the most points in each scramble that the time allows, and that memory allows too."""
    integrand = step_integrand(model)
    operations_per_point = points.SCRAMBLES * node_count * integrand.operations
    affordable = _floor_to_power_of_2(_MAX_OPERATIONS / operations_per_point)
    return affordable, min(affordable, _floor_to_power_of_2(_MAX_NUMBERS / integrand.dimensions))


def max_point_count(model: Model, node_count: int) -> int:
    """Return the points in each scramble from which on a round is not refined."""
    return 0 if step_integrand(model).is_cubic else _affordable_point_counts(model, node_count)[1]


def needed_point_count(model: Model, node_count: int, count: int, excess: float) -> int:
    """Return the points that the round after one with `count` asks for, if the error of that was
    `excess` times the wanted one. They may be more than `max_point_count`."""
    excess = min(excess, 1e6)  # The cap only keeps the power finite.
    growth = _floor_to_power_of_2(_SPARE_POINT_FACTOR * excess ** (1 / CONVERGENCE_ORDER))
    affordable, _ = _affordable_point_counts(model, node_count)
    return min(min(growth, _MAX_POINT_GROWTH) * count, affordable)


def solver_point_count(drift: Drift, point_count: int) -> int:
    """Return the points of the solver's own ψ, beside a correction from so many."""
    solver_points = point_count // _POINTS_PER_SOLVER_POINT[drift.accuracy]
    return max(default_point_count(drift.model), solver_points)


class Round:
    """The solution up to a horizon, with a correction from `point_count` points in each scramble.

    It has the corrected `drift` and the solver's `steps`. The perturbed solves are made only when
    they are asked for.
    """

    def __init__(self, drift: Drift, horizon: float, point_count: int) -> None:
        self._horizon, self._point_count = horizon, point_count
        self.steps = _solve_with_checks(drift, horizon) if horizon else []
        self._nodes = choose_nodes(drift, self.steps, horizon)
        if self._nodes and drift.correction is None:
            # This correction has only the missed parts. They cancel, so the steps still hold.
            drift = drift.changed(correction=_Correction(drift, self._nodes, point_count))
        self.drift = drift
        self._perturbed_solves = [
            _Once(functools.partial(_perturbed_steps, other, horizon))
            for other in perturbed_drifts(drift)
        ]
        self._next_rounds: dict[int, _Once[Round]] = {}  # By the number of points that was needed.

    def perturbed_steps(self, count: int = points.SCRAMBLES) -> list[list[Step]]:
        """Return the solver's steps for each of the first so many perturbed solves."""
        return [solve() for solve in self._perturbed_solves[:count]]

    def _error(self, count: int) -> float:
        """Estimate the solution's error from so many perturbed solves. An entry that grows large
        counts by its relative error."""
        t = np.array([node.t for node in self._nodes])
        totals = self.drift.entries.totals  # It adds up the bands of the inputs' spectrum.
        solution = totals(np.array([node.state for node in self._nodes]))
        scales = entry_scales(solution).max(axis=0)
        others = (
            states_along(steps, self.drift, t).values for steps in self.perturbed_steps(count)
        )
        gaps = [np.abs((totals(other) - solution) / scales).max() for other in others]
        return self.drift.averager.error_from(gaps)

    def refined(self, wanted_error: float | None, report: Report) -> "Round":
        """Return this round if it has the wanted error or the most points that can be afforded,
        and otherwise a later round that does. More points cannot help a solution that diverges or
        whose error is NaN, so that is returned as it is."""
        if not self._nodes:
            return self
        drift, count = self.drift, self._point_count
        integrand = step_integrand(drift.model)
        if count >= (max_count := max_point_count(drift.model, len(self._nodes))):
            return self
        # Progress counts doublings of the points, with one more at each end to avoid 0 and 1.
        default_count = default_point_count(drift.model)
        report((math.log2(count / default_count) + 1) / (math.log2(max_count / default_count) + 2))
        has_jumps = integrand.has_jumps or drift.accuracy == "rough"
        wanted_error = wanted_error or (ERROR_WITH_JUMPS if has_jumps else SMOOTH_ERROR)
        if not (error := self._error(_FIRST_PERTURBATIONS)) > 2 * wanted_error:
            error = self._error(points.SCRAMBLES)
        if not error > wanted_error:
            return self
        needed = needed_point_count(drift.model, len(self._nodes), count, error / wanted_error)
        if needed not in self._next_rounds:
            # If memory caps the points, the time goes to interpolating better.
            self._next_rounds[needed] = _Once(
                lambda: self._next_round(min(needed, max_count), doubles_nodes=needed > max_count)
            )
        return self._next_rounds[needed]().refined(wanted_error, report)

    def _next_round(self, point_count: int, doubles_nodes: bool) -> "Round":
        drift, nodes = self.drift, self._nodes
        if doubles_nodes:
            nodes = choose_nodes(drift, self.steps, self._horizon, density=2)
        drift = drift.changed(point_count=solver_point_count(drift, point_count))
        drift = drift.changed(correction=_Correction(drift, nodes, point_count))
        return Round(drift, self._horizon, point_count)


class Refinement:
    """The solutions of a sampled drift up to one horizon, for any wanted error. It keeps its
    rounds, so that a later call need not solve them again. That changes no result."""

    def __init__(self, drift: Drift, horizon: float) -> None:
        """Raise a ValueError if one of the model's equations has no mean."""
        first_time = drift.smooth_intervals(horizon)[0].inside(0) if horizon else 0
        require_means(drift, drift.start, first_time)
        self._drift = drift
        point_count = default_point_count(drift.model)
        self._first_round = _Once(lambda: Round(drift, horizon, point_count))
        self._first_rough_round = _Once(
            lambda: Round(drift.changed(turns_rough=True), horizon, point_count)
        )

    def solution(self, wanted_error: float | None, report: Report = ignore_progress) -> Round:
        """Return a round that has the wanted error, or else the best that can be afforded.

        A smooth ψ is solved again as a rough one if it turns rough, or if the solver stalls. Its
        sampling error can cause that where the fields' covariance is singular.
        """
        try:
            last_round = self._first_round().refined(wanted_error, report)
            # These are solved now only so that a stall in one of them is caught here too.
            last_round.perturbed_steps()
        except (_TurnedRoughError, StalledError):
            if self._drift.accuracy == "rough":
                raise
            last_round = self._first_rough_round().refined(wanted_error, report)
        return last_round


def refined_at_state(drift: Drift, state: Array, t: float = 0) -> Drift:
    """Return the drift with a constant correction from more points, which holds near one state. A
    drift whose step is not sampled as a whole is returned as it is."""
    if not drift.is_sampled:
        return drift
    default_count = default_point_count(drift.model)
    dimensions = step_integrand(drift.model).dimensions
    cached_count = _floor_to_power_of_2(points.MAX_CACHED_NUMBERS / dimensions)
    count = max(min(cached_count, _POINT_FACTOR_AT_STATE * default_count), default_count)
    (correction,) = _corrections(drift, [(t, state)], count)
    return drift.changed(correction=lambda _: correction)


def measure_point_count(model: Model, refined_count: int, records: int) -> int | None:
    """Return the points in each scramble for the sampled measures, at so many times, of a solution
    that was refined to `refined_count` points. Return None if those would be no more than the
    default, which the runs' measures get."""
    if recognition.has_network_risk(model) or refined_count == default_point_count(model):
        return None  # If the solution needed no refining, its measures get none.
    count = min(refined_count, _floor_to_power_of_2(_MAX_MEASURE_POINTS / records))
    if step_integrand(model).input_count > 1:  # In more dimensions, errors fall more slowly.
        count = max(count, min(4 * count, refined_count, _MAX_RAISED_POINTS))
    return count if count > risk.DEFAULT_POINT_COUNT else None


def point_count_for_measures(drift: Drift, records: int) -> int | None:
    """Return `measure_point_count` for the solution of this drift, or None if it is not sampled."""
    if not isinstance(drift.correction, _Correction):
        return None
    return measure_point_count(drift.model, drift.correction.point_count, records)
