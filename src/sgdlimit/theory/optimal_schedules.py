"""The tables that make a measure least at the last time, by SciPy's L-BFGS-B."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from sgdlimit.problem import inputs, tables
from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.problem.tables import Schedule
from sgdlimit.theory import jacobian, risk, sensitivities
from sgdlimit.theory.drift import Drift
from sgdlimit.theory.odes import term_weights
from sgdlimit.theory.progress import Report, unwatched

# The search aims for the first slope. If it can get no further, it accepts the second.
_FLAT, _FLAT_ENOUGH = 1e-3, 3e-2
# By ψ's accuracy: a smaller measure counts as this large, since its numerical error would show.
_SMALLEST = {"exact": 1e-6, "bounded": 1e-4, "sampled": 1e-3, "rough": 1e-2}
_ROUNDS, _STEPS_A_ROUND = 30, 12
_WIGGLE = 0.05  # A share of a value's size.
# As shares of the measure: a round that gains less has stalled, and a probe that does finds
# nothing.
_LEAST_GAIN, _PROBES_GAIN = 1e-6, 1e-4
_CALMER_STARTS = 12


class Trial(NamedTuple):
    values: Array  # Over (table, stage).
    measure: float  # It is infinite if the solution diverges.
    gradient: Array


class Problem:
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
        self._model, self._start, self._measure = model, start, measure
        self._names, self._stages, self._horizon = list(bounds), stages, horizon
        self.low, self.high = np.transpose(list(bounds.values()))[..., None]
        self._beginnings = tables.beginnings(stages, time_of_alpha(model)) * time_of_alpha(model)
        self._P = risk.teacher_overlaps(model, start)
        first = np.abs(self.first_values()).mean(axis=1, keepdims=True)
        self._unit = np.where(first > 0, first, 1)  # The size of values that are all but 0.
        drift = self._drift(self.first_values())
        is_rough = jacobian.Measure(drift, self._P, measure).is_rough
        self.accuracy = "rough" if is_rough else drift.accuracy

    def first_values(self) -> Array:
        """The model's own, in the middle of each stage and within the bounds."""
        edges = np.append(self._beginnings, self._horizon) / time_of_alpha(self._model)
        middles = (edges[:-1] + edges[1:]) / 2
        known = inputs.parameters(self._model) | inputs.of_time(self._model, middles)
        own = [np.broadcast_to(known[name][0], len(edges) - 1) for name in self._names]
        return np.asarray(np.nan_to_num(own).clip(self.low, self.high))

    def with_values(self, model: Model, values: Array) -> Model:
        times = tables.describe(self._stages)
        found: dict[str, Any] = {
            name: tables.checked(times | {"value": row})
            for name, row in zip(self._names, values, strict=True)
        }
        schedule = found.pop("schedule", model.schedule)
        parameters = {**(model.parameters or {}), **found}
        return dataclasses.replace(model, schedule=schedule, parameters=parameters)

    def _drift(self, values: Array) -> Drift:
        """A smooth step that is sampled takes only one set of points, whose error hardly moves the
        best values."""
        model = self.with_values(self._model, values)
        drift = Drift(model, self._start, term_weights(model, "full"))
        return drift.with_one_set() if drift.accuracy == "sampled" else drift

    def sizes(self, values: Array) -> Array:
        """How much each value may be expected to change."""
        typical = np.abs(values).mean(axis=1, keepdims=True)
        typical = np.where(typical > self._unit / 1e6, typical, self._unit)
        return np.asarray(np.minimum((np.abs(values) + typical) / 2, self.high - self.low))

    def _moved(self, values: Array) -> list[sensitivities.Moved]:
        """Each step leads away from the nearer bound."""
        sizes = sensitivities.STEPS[self.accuracy] * self.sizes(values)
        steps = np.where(self.high - values > values - self.low, sizes, -sizes)
        only = np.eye(len(values))[..., None]
        return [
            sensitivities.Moved(self._drift(values + only[i] * steps), steps[i])
            for i in range(len(values))
        ]

    def trial(self, values: Array) -> Trial:
        values = values.clip(self.low, self.high)
        drift, moved, t = self._drift(values), self._moved(values), self._horizon
        if found := sensitivities.solve(drift, moved, self._beginnings, t):
            (state, crossings), measure = found, jacobian.Measure(drift, self._P, self._measure)
            value, last = measure(state, t).item(), measure.gradient(state, t)[drift.is_free]
            gradient = sensitivities.carried_back(last, crossings, values.shape[1])
            for row, (other, steps) in zip(gradient, moved, strict=True):  # It may read the tables.
                of_other = jacobian.Measure(other, self._P, self._measure)(state, t)
                row[-1] += (of_other - value) / steps[-1]
            if np.isfinite([value, *gradient.flat]).all():
                return Trial(values, value, gradient)
        return Trial(values, math.inf, np.zeros_like(values))

    def scale(self, trial: Trial) -> float:
        return max(abs(trial.measure), _SMALLEST[self.accuracy])

    def slope(self, trial: Trial) -> float:
        """The share of the measure that its gradient promises to save, if each value moves downhill
        by its size, or to its bound."""
        room = np.where(trial.gradient > 0, trial.values - self.low, self.high - trial.values)
        moves = np.minimum(room, self.sizes(trial.values))
        return float((np.abs(trial.gradient) * moves).sum() / self.scale(trial))

    def unread_by_steps(self, values: Array) -> Array:
        """Over (table, 1). Only the last value of such a table has an effect."""
        read = graph_of(self.with_values(self._model, values))
        names = {*read.of_time, *read.line("schedule").symbols}
        return np.array([[name not in names] for name in self._names])


def _probed(problem: Problem, first: Trial) -> Trial:
    """The slope is also small at a maximum, and where a table is far too small to have an effect.
    So each table is moved up and down in ever longer steps, until that makes things worse."""
    best, sizes = first, problem.sizes(first.values)
    for only, sign in itertools.product(np.eye(len(sizes))[..., None], (1, -1)):
        last, step = first, sign * _WIGGLE * only * sizes
        while last.measure <= best.measure + _LEAST_GAIN * problem.scale(best):
            values = (first.values + step).clip(problem.low, problem.high)
            if np.array_equal(values, last.values):
                break
            last, step = problem.trial(values), 8 * step
            best = min(best, last, key=lambda trial: trial.measure)
    return best


def _first_trial(problem: Problem) -> Trial:
    """If the model's own values diverge, they are halved until they do not."""
    for halvings in range(_CALMER_STARTS):
        trial = problem.trial(problem.first_values() / 2**halvings)
        if math.isfinite(trial.measure):
            return trial
    raise ValueError(
        "the ODE diverges, or the measure has no value, with the model's own values and with "
        "smaller ones; give the model values within the bounds from which the search can begin"
    )


def _curvatures(problem: Problem, trial: Trial) -> Array:
    """About the measure's second derivative in each value, and at least so much that Newton's step
    stays within the value's size.

    A table's values are moved up and down in turn, so that their effects on each other cancel.
    """
    sizes = problem.sizes(trial.values)
    steps = _WIGGLE * sizes * (-1) ** np.arange(sizes.shape[1])
    middle = trial.values.clip(problem.low + np.abs(steps), problem.high - np.abs(steps))
    found = np.abs(trial.gradient) / sizes
    for table, only in enumerate(np.eye(len(sizes))[..., None]):
        up, down = (problem.trial(middle + x * only * steps).gradient[table] for x in (1, -1))
        found[table] = np.maximum(found[table], np.abs((up - down) / (2 * steps[table])))
    return np.asarray(np.maximum(found, _LEAST_GAIN * problem.scale(trial) / sizes**2))


def _improved(problem: Problem, first: Trial) -> Trial:
    """One round, in units in which the measure and its curvatures are about 1. A measure far above
    the first counts by its logarithm, so that a step into an unstable range is just a bad step."""
    best, scale = first, problem.scale(first)
    units = np.sqrt(math.hypot(first.measure, scale) / _curvatures(problem, first))

    def objective(x: Array) -> tuple[float, Array]:
        nonlocal best
        values = first.values + x.reshape(units.shape) * units
        trial = problem.trial(values) if x.any() else first
        best = trial if trial.measure < best.measure else best
        if math.isinf(trial.measure):
            return math.asinh(first.measure / scale) + 1, 0 * x
        gradient = trial.gradient * units / math.hypot(trial.measure, scale)
        return math.asinh(trial.measure / scale), gradient.ravel()

    def stop_if_done(_: Array) -> None:
        if problem.slope(best) < _FLAT or problem.scale(best) < scale / 8:
            raise StopIteration

    bounds = Bounds(*(((x - first.values) / units).ravel() for x in (problem.low, problem.high)))
    options = {"maxfun": _STEPS_A_ROUND, "maxcor": _STEPS_A_ROUND, "maxls": 8, "ftol": 0, "gtol": 0}
    minimize(
        objective,
        np.zeros(units.size),
        method="L-BFGS-B",
        jac=True,
        bounds=bounds,
        callback=stop_if_done,
        options=options,
    )
    return best


def best_values(problem: Problem, report: Report = unwatched) -> Array:
    """Those of a local minimum, over (table, stage). It raises `ValueError` if it finds none."""
    with np.errstate(all="ignore"):
        best, has_ended = _first_trial(problem), False
        for _ in range(_ROUNDS):
            last, slope = best, problem.slope(best)
            report(math.log(max(slope, _FLAT)) / math.log(_FLAT))
            best = best if slope < _FLAT else _improved(problem, best)
            if last.measure - best.measure <= _LEAST_GAIN * problem.scale(best):
                last, best = best, _probed(problem, best)
                if last.measure - best.measure <= _PROBES_GAIN * problem.scale(best):
                    has_ended, best = True, last
                    break
    if not (has_ended and problem.slope(best) < _FLAT_ENOUGH):
        raise ValueError(
            f"the search has not converged: it reached {best.measure:.6g}, where changing the "
            f"values by 1% would still lower that by {problem.slope(best):.2g}%. Try narrower "
            "bounds, fewer pieces, or a model whose own values are nearer the best"
        )
    return np.where(problem.unread_by_steps(best.values), best.values[:, -1:], best.values)
