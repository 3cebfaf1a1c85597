"""Trials of a case's theory: of solving its ODEs, and of predicting its fluctuations.

ψ is an ODE's right side. The solver solves each ODE once, and then again more loosely with each
*perturbed* ψ, to find its error. A trial makes one such loose solve, or its beginning. A *sampled*
ψ is a mean over points in several *scrambles*, and `theory.solving.refinement` adds points to it in
*rounds*, at a few states called *nodes*. A trial measures the first error and the cost of a point,
and plays those rounds through. A *control* is an ODE that is wrong on purpose.

The solver is slow to import, so only a plan that needs this module imports it.
"""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sgdlimit.costs import durations
from sgdlimit.costs.trials import cpu_seconds, warm_seconds
from sgdlimit.runs import solutions
from sgdlimit.runs.case import Case
from sgdlimit.theory import sizes
from sgdlimit.theory.drift.errors import perturbed_drifts
from sgdlimit.theory.drift.flows import drift_for_ode
from sgdlimit.theory.drift.jacobian import entry_scales
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import risk
from sgdlimit.theory.means.quadrature.points import SCRAMBLES, cached_scramble
from sgdlimit.theory.means.step_means import default_point_count
from sgdlimit.theory.odes import CONTROLS
from sgdlimit.theory.solving import refinement, trajectory
from sgdlimit.theory.solving.trajectory import LOOSER, Step

_SECONDS = 0.2  # A solve is ended after this long.
_MIN_STEPS = 3  # Unless it has had fewer steps, since the first ones are too short to go by.
_SOLVER_ORDER = 8  # The number of steps grows as this root of the accuracy.
_PATH_FACTOR = 1.3  # On the main solve, which also finds the states between its steps.
# A control needs only a small share of its gap from the true ODE, which takes about the time of so
# many first rounds.
_ROUNDS_OF_A_CONTROL = 2
_UNCACHED_FACTOR = 1.3  # On the cost of a correction's points, which outgrow the CPU's caches.
_POINT_FACTOR = 8  # The cost of a point is timed with this many times the default points.
_NODES_PER_STEP = 4  # At which a prediction linearises the ODE.
_TIMED_NORMALS = 2**16
_PATH_COST_IN_NORMALS = 1.5  # Of one entry of one path in one of a prediction's steps.


class _Solve(NamedTuple):
    """A solve that may have been ended early, with its time as it would be for the whole."""

    steps: list[Step]
    reached: float  # The time t at which it ended.
    factor: float  # The whole solve's steps over those that were taken.
    seconds: float


def _timed_solve(solver_steps: Iterable[Step], horizon: float) -> _Solve:
    steps: list[Step] = []
    began, factor = time.thread_time(), 1.0
    for step in solver_steps:
        steps.append(step.frozen())
        is_late = len(steps) >= _MIN_STEPS and time.thread_time() - began > _SECONDS
        if is_late and step.end < horizon:
            # Steps grow about as t does, once that is past the ODE's shortest time scale.
            unit = 1 / sizes.fastest_band_rate(step.drift.model)
            t, length = step.end, max(x.end - x.begin for x in steps[-_MIN_STEPS:])
            factor += (unit + t) / length * math.log((unit + horizon) / (unit + t)) / len(steps)
            break
    reached = min(steps[-1].end, horizon) if steps else 0
    return _Solve(steps, reached, factor, factor * (time.thread_time() - began))


def _loose_solve(drift: Drift, horizon: float) -> _Solve:
    drift(drift.start)  # This may derive or compile something.
    tolerance = LOOSER[drift.accuracy] * TOLERANCES[drift.accuracy]
    return _timed_solve(trajectory.solver_steps(drift, horizon, tolerance), horizon)


def _main_solve_factor(drift: Drift) -> float:
    """Return the cost of the main solve over that of a loose one with the same ψ."""
    return float(_PATH_FACTOR * LOOSER[drift.accuracy] ** (1 / _SOLVER_ORDER))


class _SampledOde:
    """The costs and the first error of a sampled ODE, from solves with two of its scrambles."""

    def __init__(self, drift: Drift, horizon: float) -> None:
        self._drift, self._first_count = drift, default_point_count(drift.model)
        first, second = perturbed_drifts(drift)[:2]
        solve = _loose_solve(first, horizon)
        other = _loose_solve(second, solve.reached)
        nodes = refinement.choose_nodes(first, solve.steps, solve.reached)
        self._node_count = round(len(nodes) * math.sqrt(solve.factor))  # The state soon slows.
        t = np.linspace(0, other.reached, 9)
        states, other_states = (
            drift.entries.totals(trajectory.states_along(x.steps, drift, t).values)
            for x in (solve, other)
        )
        gap = np.nanmax(np.abs(states - other_states) / np.nanmax(entry_scales(states), axis=0))
        self._first_error = drift.averager.error_from([gap / math.sqrt(2)])

        self._solve_seconds = solve.seconds
        self._call_seconds = warm_seconds(lambda: first(drift.start))
        self._survey_seconds = warm_seconds(lambda: refinement.require_means(drift, drift.start))
        count = _POINT_FACTOR * self._first_count
        finer = first.changed(point_count=count)
        cached_scramble.cache_clear()  # An earlier trial may have made these points.
        with_new_points, again = (cpu_seconds(lambda: finer(drift.start)) for _ in range(2))
        self._making_seconds = max(with_new_points - again, 0) / count  # For each point.
        self._point_seconds = max(again - self._call_seconds, 0) / (count - self._first_count)

    def _round_seconds(self, count: int) -> float:
        """Return the time of a round with so many points in each scramble."""
        solver_count = refinement.solver_point_count(self._drift, count)

        def solve_seconds(points: int) -> float:
            further = (points - self._first_count) * self._point_seconds
            return self._solve_seconds * (1 + further / self._call_seconds)

        seconds = _main_solve_factor(self._drift) * solve_seconds(SCRAMBLES * solver_count)
        seconds += SCRAMBLES * solve_seconds(solver_count) + self._node_count * self._survey_seconds
        if count > self._first_count:
            per_point = self._making_seconds + self._node_count * self._point_seconds
            seconds += SCRAMBLES * count * per_point * _UNCACHED_FACTOR
        return seconds

    def refine(self, wanted_error: float) -> tuple[float, int]:
        """Return the time of all the rounds, and the points in each scramble of the last."""
        model, count, error = self._drift.model, self._first_count, self._first_error
        # A solution that diverges has no nodes, and is not refined.
        max_count = refinement.max_point_count(model, self._node_count) if self._node_count else 0
        seconds = self._round_seconds(count)
        while error > wanted_error and count < max_count:
            excess = error / wanted_error
            needed = refinement.needed_point_count(model, self._node_count, count, excess)
            error *= (count / min(needed, max_count)) ** refinement.CONVERGENCE_ORDER
            count = min(needed, max_count)
            seconds += self._round_seconds(count)
        return seconds, count


def solving_seconds(case: Case, measures_seconds: float) -> float:
    """Return the time of all the case's ODEs for one start, if the measures at one state take so
    many seconds. Only the first ODE is tried, and stands for the others."""
    horizon = float(case.time[-1])
    drift = drift_for_ode(case.model, case.first_overlaps(0), case.odes[0])
    at_records = len(case.steps) * measures_seconds
    if not drift.is_sampled:
        loose = _loose_solve(drift, horizon)
        others = max(len(perturbed_drifts(drift)), 1)
        first = loose.seconds * (_main_solve_factor(drift) + others) + (1 + others) * at_records
        fixed_first = durations.one_ode_seconds(case, case.odes[0])
        return first * durations.solving_seconds(case) / fixed_first
    sampled, total = _SampledOde(drift, horizon), 0.0
    for ode in case.odes:
        if ode in CONTROLS:
            seconds, count = sampled.refine(wanted_error=math.inf)
            seconds *= _ROUNDS_OF_A_CONTROL
        else:
            seconds, count = sampled.refine(solutions.wanted_error(case, ode))
        more_points = refinement.measure_point_count(case.model, count, len(case.steps)) or 0
        total += seconds + at_records * (1 + SCRAMBLES + more_points / risk.DEFAULT_POINT_COUNT)
    return total


def predicting_seconds(case: Case) -> float:
    """Return the time of all the case's predicted fluctuations. Each solves the ODE twice,
    linearises it at some nodes, and samples paths between those."""
    from sgdlimit.theory.noise.linearisation import Linearisation

    model, records, horizon = case.model, len(case.steps), float(case.time[-1])
    linear = Linearisation(model, case.first_overlaps(0))
    drift, generator = linear.drift, np.random.default_rng(0)
    drift(drift.start)  # This may derive or compile something.
    steps = trajectory.explicit_steps(drift, horizon, max_steps=10**6)
    solve = _timed_solve(steps, horizon)
    state, t = solve.steps[0].solver.y, solve.steps[0].end

    covariance = warm_seconds(lambda: linear.covariance_estimates(state, t, [generator] * 2))
    jacobians = warm_seconds(lambda: linear.jacobian(state, t))
    jacobians *= 1 if drift.accuracy == "exact" else 2
    node_count = 1 + _NODES_PER_STEP * len(solve.steps) * solve.factor
    gradient = warm_seconds(lambda: linear.risk_gradient(state, t))

    normal = warm_seconds(lambda: generator.standard_normal(_TIMED_NORMALS)) / _TIMED_NORMALS
    numbers = solutions.prediction_paths(case) * len(state)
    numbers_in_all_steps = numbers * sizes.prediction_steps(model, records, horizon)
    each = 3 * solve.seconds + node_count * (covariance + jacobians) + records * gradient
    return len(case.predictions) * (each + _PATH_COST_IN_NORMALS * normal * numbers_in_all_steps)
