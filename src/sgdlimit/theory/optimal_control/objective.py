"""A measure of the ODE's last state, such as its risk, as a function of the values of some tables.

A *table* is the schedule, or a parameter of the model's equations, with one value in each *stage*
of time. All the *values* are an array over (table, stage). `optimal_schedules.py` searches for
those that make the measure least.

The gradient has two sources. That of `sensitivities.py` takes one pass through time for all the
values. Differences of whole solves are slow, but are right wherever the ODE's own solver is. A
user's values and measure may have any units. So each move of a value is a share of its *size*,
which is how much it may be expected to change, and the measure's error is measured.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.problem.keys import tables, time_of_alpha
from sgdlimit.problem.keys.tables import Schedule
from sgdlimit.problem.language import inputs
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.theory.drift.jacobian import Measure
from sgdlimit.theory.drift.psi import TOLERANCES, Drift
from sgdlimit.theory.means import risk
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.optimal_control import sensitivities
from sgdlimit.theory.solving import refinement
from sgdlimit.theory.solving.trajectory import Step, solver_steps, states_along

_ROUNDING = 4 * float(np.finfo(float).eps)
_KEPT_TIMES = 8  # A solve keeps the state at so many even times.
# By the drift's accuracy, the factor on the solver's tolerance until the search needs all of it.
_FIRST_LOOSENESS = {"exact": 1000, "bounded": 3, "sampled": 1, "rough": 1}
# A move has an effect if it changes the state by the first of these. If it does not change the
# state at all, it must change the measure by the second share of itself.
_MIN_STATE_EFFECT, _MIN_MEASURE_EFFECT = 1e-3, 1e-6
_MOVE_GROWTH, _MAX_MOVE_GROWTHS = 16, 24  # A move with no effect is lengthened, at most so often.
_MIN_SIZE = 1e-12  # As a share of a table's first size.
# The step of a difference is the first of these shares of a value's size at which the second
# difference is so many times the measure's error.
_DIFFERENCE_STEPS, _ERRORS_IN_A_DIFFERENCE = (1e-3, 6e-3, 4e-2, 0.2), 30
MAX_STEPS = 1_000_000  # A whole search's budget for `solve`, in steps of the ODE's solver.
_COSTLY_STEP = 10  # A step that samples, or that looks for events, counts as so many.
# One solve may take so many times the steps of the first that succeeded, and so many more.
_MAX_SLOWDOWN, _SPARE_STEPS = 30, 2000


class Trial(NamedTuple):
    """The measure and its gradient at some values."""

    values: Array
    measure: float  # It is infinite if the solution diverges.
    gradient: Array
    curvatures: Array | None = None  # Differences give each value's second derivative too.


class Outcome(NamedTuple):
    """What the ODE's own solver gives for some values."""

    measure: float  # It is infinite if the solution diverges, or the solver refuses.
    states: Array  # At some even times, with each variable scaled as it is at the first values.
    meets_jumps: bool = False  # True if it met an abrupt change of the drift with the state.


_DIVERGED = Outcome(math.inf, np.full(1, np.nan))


class Objective:
    """The measure at the `horizon`, which is a time t, as a function of the values.

    `bounds` has the least and the largest value of each table, by the name of a parameter or by
    "schedule". All the tables have the stages of `stages`.

    Attributes
    ----------
    name : the measure's name.
    low, high : the bounds, over (table, 1).
    by_differences : whether `trial` takes differences of whole solves. The search sets this.
    error : the numerical error of a solve's measure, as `calibrate` last found it.
    failure : the last refusal of the ODE's solver, if there was one.
    max_steps, steps_per_solve : the search's budget, and the steps of the first good solve.
    """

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
        self._table_names, self._stages, self._horizon = list(bounds), stages, horizon
        self.low, self.high = np.transpose(list(bounds.values()))[..., None]
        time = time_of_alpha(model)
        self._stage_starts = tables.stage_starts(stages, time) * time
        self._P = risk.teacher_overlaps(model, start)
        means = np.abs(self.first_values()).mean(axis=1, keepdims=True)
        self._first_table_sizes = np.where(means > 0, means, np.minimum(self.high - self.low, 1))
        self._table_sizes = self._first_table_sizes.copy()

        drift = self._drift(self.first_values())
        refinement.require_means(drift, drift.start)
        self._accuracy = "rough" if self._measure(drift).is_rough else drift.accuracy
        self._first_units = drift.entries.units  # A state's scales, which vary with the values.
        self._looseness = _FIRST_LOOSENESS[drift.accuracy]
        self.by_differences = False
        self.error = 0.0
        self.failure: ValueError | None = None
        is_costly = drift.switches is not None or not drift.has_closed_form
        self.max_steps = MAX_STEPS // (_COSTLY_STEP if is_costly else 1)
        self._steps_so_far = self.steps_per_solve = 0
        # By a value's (table, stage), the index of the last of `_DIFFERENCE_STEPS` that it took.
        self._difference_steps: dict[tuple[int, ...], int] = {}

    def first_values(self) -> Array:
        """Return the model's own values, in the middle of each stage and within the bounds."""
        edges = np.append(self._stage_starts, self._horizon) / time_of_alpha(self._model)
        middles = (edges[:-1] + edges[1:]) / 2
        known = inputs.parameters(self._model) | inputs.time_values(self._model, middles)
        values = [np.broadcast_to(known[name][0], len(middles)) for name in self._table_names]
        return self.clip(np.nan_to_num(values))

    def clip(self, values: Array) -> Array:
        return np.asarray(values.clip(self.low, self.high))

    def sizes(self, values: Array) -> Array:
        """Return how much each value may be expected to change."""
        return np.asarray(np.minimum((abs(values) + self._table_sizes) / 2, self.high - self.low))

    def inward(self, values: Array) -> Array:
        """Return the sign of the way from each value to its farther bound."""
        return np.where(self.high - values > values - self.low, 1.0, -1.0)

    def with_values(self, model: Model, values: Array) -> Model:
        """Return the model with these values in its tables."""
        times = tables.describe(self._stages)
        new_tables: dict[str, Any] = {
            name: tables.as_schedule(times | {"value": row})
            for name, row in zip(self._table_names, values, strict=True)
        }
        schedule = new_tables.pop("schedule", model.schedule)
        parameters = {**(model.parameters or {}), **new_tables}
        return dataclasses.replace(model, schedule=schedule, parameters=parameters)

    def unread_by_steps(self, values: Array) -> Array:
        """Return a mask, over (table, 1), of the tables that only the measure reads. Only the last
        value of such a table has an effect."""
        graph = graph_of(self.with_values(self._model, values))
        read = {*graph.time_inputs, *graph.line("schedule").symbols}
        return np.array([[name not in read] for name in self._table_names])

    def _drift(self, values: Array) -> Drift:
        """Return the drift for these values. If it is sampled and smooth, it takes only one
        of its sets of points, whose error hardly moves the best values."""
        model = self.with_values(self._model, values)
        drift = Drift(model, self._start, term_weights(model, "full"))
        return drift.with_one_scramble() if drift.accuracy == "sampled" else drift

    def _measure(self, drift: Drift) -> Measure:
        return Measure(drift, self._P, self.name)

    def solve(self, values: Array, looser: float = 1) -> Outcome:
        """Solve the ODE for these values, at `looser` times the present tolerance. A solve that
        fails, or that takes far longer than the first, counts as diverged."""
        if self._steps_so_far > self.max_steps:
            raise ValueError(
                f"the search has not converged in {self.max_steps:,} steps of the ODE's solver; "
                "try fewer pieces"
            )
        try:
            return self._outcome(self._drift(self.clip(values)), looser * self._looseness)
        except ValueError as error:
            self.failure = error
            return _DIVERGED

    def _outcome(self, drift: Drift, looser: float) -> Outcome:
        times = np.linspace(0, self._horizon, _KEPT_TIMES + 1)[1:]
        max_steps = _MAX_SLOWDOWN * (self.steps_per_solve or math.inf) + _SPARE_STEPS
        has_met_a_jump: list[bool] = []  # For each step.

        def counted_steps() -> Iterator[Step]:
            for step in solver_steps(drift, times[-1], looser * TOLERANCES[drift.accuracy]):
                self._steps_so_far += 1
                has_met_a_jump.append(step.has_met_a_jump)
                if len(has_met_a_jump) > max_steps:
                    raise ValueError("the ODE's solver needs too many steps for some of the values")
                yield step

        states = states_along(counted_steps(), drift, times).values
        if not np.isfinite(states).all():
            return _DIVERGED
        measure = self._measure(drift)(states[-1], times[-1]).item()
        if not math.isfinite(measure):
            return _DIVERGED
        self.steps_per_solve = self.steps_per_solve or len(has_met_a_jump)
        states = states * drift.entries.units / self._first_units
        return Outcome(measure, states, any(has_met_a_jump))

    def tighten(self) -> bool:
        """Solve as accurately as the solver can from now on, and return whether that is new."""
        if self._looseness == 1:
            return False
        self._looseness = 1
        self.steps_per_solve *= 3  # A tighter solve takes more steps. The factor is rough.
        return True

    def calibrate(self, values: Array) -> Outcome:
        """Find the measure's numerical `error` and the tables' sizes near these values, and return
        the solution for them, which must not diverge."""
        # Near its least tolerance the solver's error is erratic, and a small gap may be chance.
        looser = 20 if self._accuracy == "exact" and self._looseness == 1 else 4
        outcome, loose = self.solve(values), self.solve(values, looser)
        gap = abs(loose.measure - outcome.measure) if math.isfinite(loose.measure) else 0
        drift = self._drift(values)
        last = outcome.states[-1] * self._first_units / drift.entries.units
        # The rounding of each entry of the last state enters the measure by this much of itself.
        terms = np.nansum(np.abs(self._measure(drift).gradient(last, self._horizon) * last))
        self.error = gap + _ROUNDING * (abs(outcome.measure) + float(terms))
        sizes = [[self._table_size(table, values, outcome)] for table in range(len(values))]
        self._table_sizes = np.array(sizes)
        self._difference_steps.clear()
        return outcome

    def _table_size(self, table: int, values: Array, outcome: Outcome) -> float:
        """Return the mean size of a table's values. If they are too small to have an effect on the
        outcome, return the least move that has one."""
        first_size = self._first_table_sizes[table].item()
        width = (self.high - self.low)[table].item()
        mean_size = move = max(np.abs(values[table]).mean(), _MIN_SIZE * first_size)
        direction = np.eye(len(values))[table, :, None] * self.inward(values)
        for _ in range(_MAX_MOVE_GROWTHS):
            moved = self.solve(values + move * direction)
            if math.isinf(moved.measure):
                return float(max(move / _MOVE_GROWTH, mean_size))
            if state_change := np.abs(moved.states - outcome.states).max():
                has_effect = state_change > _MIN_STATE_EFFECT
            else:
                measure_change = abs(moved.measure - outcome.measure)
                has_effect = measure_change > _MIN_MEASURE_EFFECT * abs(outcome.measure)
            if has_effect:
                return float(move)
            if move >= width:
                break
            move = min(_MOVE_GROWTH * move, width)
        return float(max(mean_size, first_size))

    def trial(self, values: Array) -> Trial:
        """Return the measure and its gradient. Raise a `sensitivities.SensitivityError` if the
        sensitivities cannot be followed."""
        values = self.clip(values)
        method = self._trial_by_differences if self.by_differences else self._trial_by_sensitivities
        trial = method(values)
        if trial and np.isfinite([trial.measure, *trial.gradient.flat]).all():
            return trial
        return Trial(values, math.inf, np.zeros_like(values))

    def _trial_by_sensitivities(self, values: Array) -> Trial | None:
        """Carry the measure's gradient back through each stage's derivatives. The nudges are given
        as shares of the sizes, so that gradient is in units of the sizes until the last line."""
        sizes, drift, t = self.sizes(values), self._drift(values), self._horizon
        nudges = sensitivities.DIFFERENCE_STEPS[self._accuracy] * sizes * self.inward(values)
        nudged = []
        for mask, shares in zip(np.eye(len(values))[..., None], nudges / sizes, strict=True):
            # The variables keep their units, so that all the drifts can share a state.
            other = self._drift(values + mask * nudges)
            other = other.changed(entries=drift.entries, start=drift.start)
            nudged.append(sensitivities.NudgedTable(other, shares))
        if (solution := sensitivities.solve(drift, nudged, self._stage_starts, t)) is None:
            return None
        state, derivatives = solution
        measure_at = self._measure(drift)
        measure = measure_at(state, t).item()
        last_gradient = measure_at.gradient(state, t)[drift.entries.is_free]
        gradient = sensitivities.carry_back(last_gradient, derivatives, values.shape[1])
        # The measure may also read a table's last value directly.
        for row, (other, shares) in zip(gradient, nudged, strict=True):
            row[-1] += (self._measure(other)(state, t) - measure) / shares[-1]
        return Trial(values, measure, gradient / sizes)

    def derivatives_along(self, values: Array, measure: float, move: Array) -> tuple[float, float]:
        """Return the measure's first and second derivative in multiples of a move away from the
        nearer bounds, from a parabola through two more solves. `measure` is that at the values."""
        ahead = self.solve(values + move).measure - measure
        if np.array_equal(self.clip(values - move), values - move):
            behind = self.solve(values - move).measure - measure
            if math.isfinite(behind):
                return (ahead - behind) / 2, ahead + behind
        further = self.solve(values + 2 * move).measure - measure
        return 2 * ahead - further / 2, further - 2 * ahead

    def _trial_by_differences(self, values: Array) -> Trial | None:
        """Difference each value in turn. Its step is lengthened until the second difference stands
        clear of the numerical error."""
        if math.isinf(measure := self.solve(values).measure):
            return None
        gradient, curvatures = np.zeros_like(values), np.zeros_like(values)
        sizes = self.sizes(values) * self.inward(values)
        is_before_last_stage = np.arange(values.shape[1]) < values.shape[1] - 1
        has_no_effect = self.unread_by_steps(values) & is_before_last_stage
        for place in map(tuple, np.argwhere(~has_no_effect)):
            for index in range(self._difference_steps.get(place, 0), len(_DIFFERENCE_STEPS)):
                move = np.zeros_like(values)
                move[place] = step = _DIFFERENCE_STEPS[index] * sizes[place]
                first, second = self.derivatives_along(values, measure, move)
                if not math.isfinite(first + second):
                    break
                self._difference_steps[place] = index
                gradient[place] = first / step if abs(first) > self.error else 0
                # A second difference adds up the errors of its solves with the weights 1, 2 and 1.
                curvatures[place] = max(abs(second) - 4 * self.error, 0) / step**2
                if abs(second) > _ERRORS_IN_A_DIFFERENCE * self.error:
                    break
            if place not in self._difference_steps:
                return None
        return Trial(values, measure, gradient, curvatures)
