"""A measure of the ODE at the last time, as a function of the values of some tables.

Its gradient comes from `sensitivities`, whose cost does not grow with the number of values, or from
differences of whole solves, which are right wherever the ODE's own solver is.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.keys import tables, time_of_alpha
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift import jacobian
from sgdlimit.theory.drift.psi import Drift
from sgdlimit.theory.means import risk
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.optimal_control import sensitivities
from sgdlimit.theory.solving import refinement, trajectory

_ROUNDING = 4 * float(np.finfo(float).eps)
_WATCHED_TIMES = 8
# By ψ's accuracy, the factor on the solver's usual tolerance until the search needs all of it.
_LOOSER = {"exact": 1000, "bounded": 3, "sampled": 1, "rough": 1}
# A move shows if it changes the state by the first, or else the measure by this share of itself.
_VISIBLE_IN_STATE, _VISIBLE_IN_MEASURE = 1e-3, 1e-6
_GROWTH, _MOST_GROWTHS = 16, 24
_LEAST_SIZE = 1e-12  # As a share of a table's first size.
# The step of a difference is the first of these shares of a value's size that the error allows.
_DIFFERENCE_STEPS = (1e-3, 6e-3, 4e-2, 0.2)
_ERRORS_IN_A_DIFFERENCE = 30
# Budgets, in the solver's steps: of a search, and of one solve beside the first that succeeded.
MOST_STEPS, _MOST_SLOWDOWN, _SPARE_STEPS = 1_000_000, 30, 2000
_DEAR_STEP = 10  # A step that samples, or that looks for events, costs about as much as so many.


class Trial(NamedTuple):
    values: Array  # Over (table, stage).
    measure: float  # It is infinite if the solution diverges.
    gradient: Array
    curvatures: Array | None = None  # Differences give each value's second derivative too.


class Outcome(NamedTuple):
    """What the ODE's own solver gives."""

    measure: float  # It is infinite if the solution diverges, or the solver refuses.
    states: Array  # At some even times, in the units that the first values give the variables.
    meets_jumps: bool = False  # Whether it met an event of the state, or slid along a jump.


_DIVERGED = Outcome(math.inf, np.full(1, np.nan))


class _Watcher(trajectory.PathRecorder):
    """Counts the steps of a solve, up to a limit, and notes whether any met a jump."""

    def __init__(self, drift: Drift, most_steps: float) -> None:
        self._free, self._most_steps = drift, most_steps
        self.steps, self.meets_jumps = 0, False

    def add(self, step: trajectory.Step) -> None:
        self.steps += 1
        self.meets_jumps |= step.changed_at > step.stretch.begin or step.drift is not self._free
        if self.steps > self._most_steps:
            raise ValueError("the ODE's solver needs too many steps for some of the values")


class Objective:
    """`bounds` has the least and the largest value of each table, by the name of a parameter or by
    "schedule". They all have the stages of `stages`, and the `horizon` is in t."""

    def __init__(
        self,
        model: Model,
        start: Overlaps,
        measure: str,
        bounds: Mapping[str, tuple[float, float]],
        stages: Schedule,
        horizon: float,
    ) -> None:
        self._model, self._start, self.name = model, start, measure
        self._names, self._stages, self._horizon = list(bounds), stages, horizon
        self.low, self.high = np.transpose(list(bounds.values()))[..., None]
        self._beginnings = tables.stage_starts(stages, time_of_alpha(model)) * time_of_alpha(model)
        self._P = risk.teacher_overlaps(model, start)
        first = np.abs(self.first_values()).mean(axis=1, keepdims=True)
        self._first_sizes = np.where(first > 0, first, np.minimum(self.high - self.low, 1))
        self._typical = self._first_sizes.copy()
        drift = self._drift(self.first_values())
        refinement.require_means(drift, drift.start)
        is_rough = jacobian.Measure(drift, self._P, measure).is_rough
        self._accuracy = "rough" if is_rough else drift.accuracy
        self.by_differences = False  # Whether trials take differences of whole solves.
        self._units = drift.entries.units
        self._looser = _LOOSER[drift.accuracy]
        self.error = 0.0  # The numerical error of a solve's measure, at the last calibration.
        self.failure: ValueError | None = None  # The last refusal of the ODE's solver.
        is_dear = drift.switches is not None or drift.accuracy != "exact"
        self.most_steps = MOST_STEPS // (_DEAR_STEP if is_dear else 1)
        self._steps = 0  # The solver's steps so far.
        self.steps_of_a_solve = 0  # Those of the first solve that succeeded.
        self._first_difference: dict[tuple[int, ...], int] = {}

    def first_values(self) -> Array:
        """Return the model's own values, in the middle of each stage and within the bounds."""
        edges = np.append(self._beginnings, self._horizon) / time_of_alpha(self._model)
        middles = (edges[:-1] + edges[1:]) / 2
        known = inputs.parameters(self._model) | inputs.time_values(self._model, middles)
        own = [np.broadcast_to(known[name][0], len(edges) - 1) for name in self._names]
        return self.clipped(np.nan_to_num(own))

    def clipped(self, values: Array) -> Array:
        return np.asarray(values.clip(self.low, self.high))

    def with_values(self, model: Model, values: Array) -> Model:
        times = tables.describe(self._stages)
        new: dict[str, Any] = {
            name: tables.as_schedule(times | {"value": row})
            for name, row in zip(self._names, values, strict=True)
        }
        schedule = new.pop("schedule", model.schedule)
        parameters = {**(model.parameters or {}), **new}
        return dataclasses.replace(model, schedule=schedule, parameters=parameters)

    def unread_by_steps(self, values: Array) -> Array:
        """Say, over (table, 1), which tables no step reads. Only their last value has an effect."""
        graph = graph_of(self.with_values(self._model, values))
        names = {*graph.time_inputs, *graph.line("schedule").symbols}
        return np.array([[name not in names] for name in self._names])

    def _drift(self, values: Array) -> Drift:
        """A smooth step that is sampled takes only one set of points, whose error hardly moves the
        best values."""
        model = self.with_values(self._model, values)
        drift = Drift(model, self._start, term_weights(model, "full"))
        return drift.with_one_set() if drift.accuracy == "sampled" else drift

    def sizes(self, values: Array) -> Array:
        """Return how much each value may be expected to change."""
        return np.asarray(np.minimum((np.abs(values) + self._typical) / 2, self.high - self.low))

    def inward(self, values: Array) -> Array:
        """Return the sign of the way from each value to its farther bound."""
        return np.where(self.high - values > values - self.low, 1.0, -1.0)

    def solve(self, values: Array, looser: float = 1) -> Outcome:
        """Solve the ODE for these values. A solve that takes far longer than the first is given up,
        and counts as diverged."""
        if self._steps > self.most_steps:
            raise ValueError(
                f"the search has not converged in {self.most_steps:,} steps of the ODE's solver; "
                "try fewer pieces"
            )
        try:
            return self._solved(self._drift(self.clipped(values)), looser * self._looser)
        except ValueError as error:
            self.failure = error
            return _DIVERGED

    def _solved(self, drift: Drift, looser: float) -> Outcome:
        times = np.linspace(0, self._horizon, _WATCHED_TIMES + 1)[1:]
        watcher = _Watcher(
            drift, _MOST_SLOWDOWN * (self.steps_of_a_solve or math.inf) + _SPARE_STEPS
        )
        try:
            states = trajectory.states_at(drift, times, looser, recorder=watcher).values
        finally:
            self._steps += watcher.steps
        if not np.isfinite(states).all():
            return _DIVERGED
        value = jacobian.Measure(drift, self._P, self.name)(states[-1], times[-1]).item()
        if not math.isfinite(value):
            return _DIVERGED
        self.steps_of_a_solve = self.steps_of_a_solve or watcher.steps
        return Outcome(value, states * drift.entries.units / self._units, watcher.meets_jumps)

    def tighten(self) -> bool:
        """Solve as accurately as the solver can from now on, and say whether that is a change."""
        was_loose, self._looser = self._looser > 1, 1
        self.steps_of_a_solve *= 1 + 2 * was_loose
        return was_loose

    def calibrate(self, values: Array) -> Outcome:
        """Measure the numerical error and the tables' sizes near these values, which must have a
        solution. Return that solution."""
        # Near its least tolerance the solver's error is erratic, and a small gap may be chance.
        factor = 20 if self._accuracy == "exact" and self._looser == 1 else 4
        outcome, looser = self.solve(values), self.solve(values, factor)
        drift = self._drift(values)
        last = outcome.states[-1] * self._units / drift.entries.units
        measure = jacobian.Measure(drift, self._P, self.name)
        terms = np.nansum(np.abs(measure.gradient(last, self._horizon) * last))
        gap = abs(looser.measure - outcome.measure) if math.isfinite(looser.measure) else 0
        self.error = gap + _ROUNDING * (abs(outcome.measure) + float(terms))
        self._typical = np.array([[self._size(i, values, outcome)] for i in range(len(values))])
        self._first_difference.clear()
        return outcome

    def _size(self, table: int, values: Array, outcome: Outcome) -> float:
        """Return the mean size of a table's values. If they are too small to have an effect, return
        the least move that has one."""
        first, width = self._first_sizes[table].item(), (self.high - self.low)[table].item()
        own = size = max(np.abs(values[table]).mean(), _LEAST_SIZE * first)
        direction = np.eye(len(values))[table, :, None] * self.inward(values)
        for _ in range(_MOST_GROWTHS):
            other = self.solve(values + size * direction)
            if math.isinf(other.measure):
                return float(max(size / _GROWTH, own))
            if shift := np.abs(other.states - outcome.states).max():
                is_visible = shift > _VISIBLE_IN_STATE
            else:
                change = abs(other.measure - outcome.measure)
                is_visible = change > _VISIBLE_IN_MEASURE * abs(outcome.measure)
            if is_visible:
                return float(size)
            if size >= width:
                break
            size = min(_GROWTH * size, width)
        return float(max(own, first))

    def trial(self, values: Array) -> Trial:
        """Return the measure and its gradient. This raises `sensitivities.UnfitError` if the
        sensitivities cannot be followed."""
        values = self.clipped(values)
        trial = self._differenced(values) if self.by_differences else self._carried_back(values)
        if trial and np.isfinite([trial.measure, *trial.gradient.flat]).all():
            return trial
        return Trial(values, math.inf, np.zeros_like(values))

    def _carried_back(self, values: Array) -> Trial | None:
        sizes = self.sizes(values)
        steps = sensitivities.STEPS[self._accuracy] * sizes * self.inward(values)
        drift, t = self._drift(values), self._horizon
        others = (self._drift(values + only * steps) for only in np.eye(len(values))[..., None])
        moved = [  # The variables keep their units, so that all the drifts can share a state.
            sensitivities.Moved(other.changed(entries=drift.entries, start=drift.start), shares)
            for other, shares in zip(others, steps / sizes, strict=True)
        ]
        if (solution := sensitivities.solve(drift, moved, self._beginnings, t)) is None:
            return None
        (state, crossings), measure = solution, jacobian.Measure(drift, self._P, self.name)
        value, last = measure(state, t).item(), measure.gradient(state, t)[drift.is_free]
        gradient = sensitivities.carried_back(last, crossings, values.shape[1])
        for row, (other, shares) in zip(gradient, moved, strict=True):  # It may read the tables.
            row[-1] += (jacobian.Measure(other, self._P, self.name)(state, t) - value) / shares[-1]
        return Trial(values, value, gradient / sizes)

    def parabola(self, values: Array, middle: float, move: Array) -> tuple[float, float]:
        """Return the measure's first and second derivative in multiples of a move away from the
        nearer bounds. `middle` is the measure at the values."""
        ahead = self.solve(values + move).measure - middle
        if np.array_equal(self.clipped(values - move), values - move):
            behind = self.solve(values - move).measure - middle
            if math.isfinite(behind):
                return (ahead - behind) / 2, ahead + behind
        further = self.solve(values + 2 * move).measure - middle
        return 2 * ahead - further / 2, further - 2 * ahead

    def _differenced(self, values: Array) -> Trial | None:
        """Each value's step is lengthened until its second difference stands clear of the error."""
        if math.isinf(middle := self.solve(values).measure):
            return None
        gradient, curvatures = np.zeros_like(values), np.zeros_like(values)
        sizes = self.sizes(values) * self.inward(values)
        is_idle = self.unread_by_steps(values) & (np.arange(values.shape[1])[::-1] > 0)
        for place in map(tuple, np.argwhere(~is_idle)):
            for number in range(self._first_difference.get(place, 0), len(_DIFFERENCE_STEPS)):
                move = np.zeros_like(values)
                move[place] = step = _DIFFERENCE_STEPS[number] * sizes[place]
                first, second = self.parabola(values, middle, move)
                if not math.isfinite(first + second):
                    break
                self._first_difference[place] = number
                gradient[place] = first / step * (abs(first) > self.error)
                curvatures[place] = max(abs(second) - 4 * self.error, 0) / step**2
                if abs(second) > _ERRORS_IN_A_DIFFERENCE * self.error:
                    break
            if place not in self._first_difference:
                return None
        return Trial(values, middle, gradient, curvatures)
